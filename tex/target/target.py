"""Targets: what to generate code for, parsed from strings such as "llvm -mcpu=core-avx2" or "cuda -arch=sm_80"."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from tex.base.cached_property import cached_property
from tex.dtype import FOREIGN_DEVICES, UNTESTABLE_DEVICES
from tex.errors import TargetError, suggest, user_line
from tex.target.instruction_sets import InstructionSet, choose_instruction_set
from tex.tir.api.current_target import entered_targets
from tex.tir.function import PrimFunc
from tex.tir.stmt import Stmt


class TargetKind(NamedTuple):
    name: str
    keys: tuple[str, ...]
    device: str
    options: tuple[str, ...]
    lineage: tuple[str, ...]  # the names under which it looks for the rules of intrinsics
    passes: tuple[Callable[[Stmt], Stmt], ...] = ()
    build: Callable[[PrimFunc, Target], Any] | None = None  # instead of tex's own code generation


_COMMON = ("keys", "libs", "model", "device", "tag")
_PROCESSOR = ("mcpu", "march", "mattr", "mtriple", "target", "num-cores")
_CPU = (*_COMMON, *_PROCESSOR, "opt-level", "mfloat-abi", "system-lib", "mabi", "runtime", "link-params", "fast-math")
_LIMITS = ("max_num_threads", "max_threads_per_block", "max_shared_memory_per_block", "thread_warp_size")
_GPU = (*_COMMON, *_LIMITS, "deterministic")
_CUDA = (*_GPU, "arch", "registers_per_block", "tf32", "copy_engine")
_KINDS = {
    "c": TargetKind("c", ("cpu",), "cpu", _CPU, ("llvm", "default")),
    "llvm": TargetKind("llvm", ("cpu",), "cpu", _CPU, ("llvm", "default")),
    "stackvm": TargetKind("stackvm", ("cpu",), "cpu", _CPU, ("llvm", "default")),
    "cuda": TargetKind("cuda", ("cuda", "gpu"), "cuda", _CUDA, ("cuda", "default")),
    "opencl": TargetKind("opencl", ("opencl", "gpu"), "opencl", _GPU, ("opencl", "default")),
    "rocm": TargetKind("rocm", ("rocm", "gpu"), "rocm", (*_GPU, "mcpu", "mtriple", "mattr"), ("rocm", "default")),
    "hip": TargetKind("hip", ("rocm", "gpu"), "rocm", (*_GPU, "mcpu", "mtriple", "mattr"), ("rocm", "default")),
    "hlsl": TargetKind("hlsl", ("hlsl", "gpu"), "hlsl", _GPU, ("hlsl", "default")),
}
default_options: dict[str, dict[str, str]] = {}  # for the targets of a kind that do not give them
_NUMBERS = (*_LIMITS, "registers_per_block", "num-cores", "opt-level")
# A pattern for each family of NVIDIA's products, as tags name them. Any other gets code for the device that is present.
_ARCHITECTURES = {
    "h[12]00": "sm_90",
    "geforce-rtx-40.*|l40?s?": "sm_89",
    "geforce-rtx-30.*|rtx-a.*|a(2|10g?|16|40)": "sm_86",
    "a100|a30": "sm_80",
    "geforce-rtx-20.*|quadro-rtx-.*|titan-rtx|t4": "sm_75",
    "v100|titan-v": "sm_70",
}


class Target:
    """What code is built for.

    In a `with` block, it is the default of `tex.build` and of topi's schedules.

    Args:
        target: a kind with its options, such as "cuda -arch=sm_80"; a dict of those, or its JSON; or another target.
        host: the CPU that launches a GPU's kernels.
    """

    def __init__(self, target: Target | str | Mapping[str, Any], host: Target | str | None = None) -> None:
        name, options = _parsed(str(target) if isinstance(target, Target) else target)
        own_host = target.host if isinstance(target, Target) else options.pop("host", None)
        self.host: Target | None = Target(chosen) if (chosen := host or own_host) else None
        if name in FOREIGN_DEVICES and name not in _KINDS:
            fix = f"use one of {', '.join(_KINDS)}"
            why = (
                "its toolchain is not at hand to test with, so there is no code for it"
                if name in UNTESTABLE_DEVICES
                else ""
            )
            raise TargetError(f"tex does not have the target {name}", why=why, fix=fix, kind="not-supported")
        if name not in _KINDS:
            raise TargetError(
                f"unknown target {name!r}", at=user_line(), fix=suggest(name.lower(), _KINDS), kind="unknown-name"
            )
        self.kind = _KINDS[name]
        options = default_options.get(name, {}) | options
        self.attrs = {key: self._checked(key, value) for key, value in options.items()}
        if self.host is not None and self.host.kind.device != "cpu":
            raise TargetError(f"the host must be a CPU, not {self.host}", at=user_line(), fix='use "llvm"')

    def _checked(self, key: str, value: Any) -> Any:
        if key not in self.kind.options:
            what = f"the target {self.kind.name} has no option -{key}"
            raise TargetError(what, at=user_line(), fix=suggest(key, self.kind.options), kind="unknown-name")
        value = int(value) if isinstance(value, bool) else value
        value = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        if key in _NUMBERS and not value.isdecimal():
            raise TargetError(
                f"-{key} must be a whole number, not {value!r}",
                at=user_line(),
                fix="write it in digits, or leave it out",
            )
        if key == "arch" and not re.fullmatch(r"sm_\d{2,3}[af]?", value):
            raise TargetError(
                f"-arch must look like sm_80, not {value!r}",
                at=user_line(),
                fix='write, for example, "cuda -arch=sm_90"',
            )
        return int(value) if key in _NUMBERS else value

    def with_host(self, host: Target | str | None = None) -> Target:
        """Make the same target with another host.

        Args:
            host: the CPU that launches a GPU's kernels.
        """
        return Target(self, host)

    def export(self) -> dict[str, Any]:
        """Describe the target as a dict that JSON can hold, and from which `Target` makes it again."""
        lists: dict[str, Any] = {key: self._list(key) for key in ("keys", "libs", "mattr") if key in self.attrs}
        return {"kind": self.kind.name, **self.attrs, **lists, **({"host": self.host.export()} if self.host else {})}

    @staticmethod
    def canon_target(target: Any) -> Target | None:
        return None if target is None else Target(target)

    @staticmethod
    def canon_target_and_host(target: Any, target_host: Any = None) -> tuple[Target | None, Target | None]:
        joined = None if target is None else Target(target, target_host)
        return joined, joined and joined.host

    def _list(self, key: str) -> list[str]:
        return [word for word in self.attrs.get(key, "").split(",") if word]

    @property
    def keys(self) -> list[str]:
        return self._list("keys") or list(self.kind.keys)

    target_name = property(lambda self: self.kind.name)
    model = property(lambda self: self.attrs.get("model", "unknown"))
    device_name = property(lambda self: self.attrs.get("device", ""))

    @property
    def libs(self) -> list[str]:
        return self._list("libs")

    @property
    def mattr(self) -> list[str]:
        return self._list("mattr")

    @property
    def mcpu(self) -> str:
        return str(self.attrs.get("mcpu") or self.attrs.get("march", ""))

    @property
    def arch(self) -> str:
        return str(self.attrs.get("arch", ""))

    @property
    def is_deterministic(self) -> bool:
        """Whether automatic schedules must give the same bits in every run, which rules out atomic sums of floats."""
        return self._is_on("deterministic")

    @property
    def allows_tf32(self) -> bool:
        """Whether automatic schedules may cut the operands of a float32 product to 11 bits."""
        return self._is_on("tf32")

    @property
    def allows_copy_engine(self) -> bool:
        """Whether kernels may use the copy engine. They then take tensor maps, which only tex's launches make."""
        return self.kind.device == "cuda" and self._is_on("copy_engine", "1")

    def _is_on(self, option: str, default: str = "0") -> bool:
        return self.attrs.get(option, default).lower() not in ("0", "false")

    @property
    def max_num_threads(self) -> int:
        """The most threads that a schedule may put in a block on any device of this kind."""
        return int(self.attrs.get("max_num_threads", 1024 if self.kind.device == "cuda" else 256))

    @property
    def max_shared_memory_per_block(self) -> int:
        """The most bytes that a block may share on any device of this kind."""
        return int(self.attrs.get("max_shared_memory_per_block", (48 if self.kind.device == "cuda" else 16) << 10))

    @property
    def thread_warp_size(self) -> int:
        is_rdna = re.match(r"gfx1\d{3}", self.mcpu)  # AMD's graphics cards, which have half the lanes
        usual = {"cuda": 32, "rocm": 32 if is_rdna else 64}.get(self.kind.device, 1)
        return int(self.attrs.get("thread_warp_size", usual))

    @cached_property
    def instruction_set(self) -> InstructionSet:
        """The instructions that CPU code may use: all that this machine has, unless the options ask for less."""
        return choose_instruction_set(self.mcpu, self.mattr, self.attrs.get("mtriple") or self.attrs.get("target", ""))

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        """Give the target of the innermost `with` block.

        Args:
            allow_none: whether to return None outside all blocks, and not raise.
        """
        if not entered_targets.get() and not allow_none:
            raise TargetError(
                "no target is set", at=user_line(), fix='run this inside `with tex.target.Target("llvm"):`'
            )
        return entered_targets.get()[-1] if entered_targets.get() else None

    def __enter__(self) -> Target:
        entered_targets.set((*entered_targets.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        entered_targets.set(entered_targets.get()[:-1])

    def __str__(self) -> str:
        return shlex.join([self.kind.name, *(f"-{key}={value}" for key, value in self.attrs.items())])

    __repr__ = __str__


def register_target(
    name: str,
    like: str = "llvm",
    *,
    options: Iterable[str] = (),
    passes: Iterable[Callable[[Stmt], Stmt]] = (),
    build: Callable[[PrimFunc, Target], Any] | None = None,
) -> None:
    """Add a kind of target, which may also have its own rules for intrinsics.

    Args:
        name: the word that names it.
        like: the target that it is otherwise the same as.
        options: the names of more options that it accepts.
        passes: more passes, each a function from a statement to a statement.
        build: a back end of its own. It is given the checked loops and the target, and `tex.build` returns whatever it
            does.
    """
    base, own = Target(like).kind, tuple(passes)
    if not isinstance(name, str) or not name.isidentifier() or name in ("c", "llvm", "cuda", "opencl", "default"):
        raise TargetError(f"{name!r} cannot be the name of a new target", fix="choose a word that is not yet in use")
    if not all(map(callable, own if build is None else (*own, build))):
        raise TargetError(
            f"the passes and the build of {name} must be functions",
            fix="pass the functions themselves, without calling them",
        )
    keys, lineage = (name, *base.keys), (name, *base.lineage)
    all_options = *base.options, *options
    add_kind(TargetKind(name, keys, base.device, all_options, lineage, own + base.passes, build or base.build))


def add_kind(kind: TargetKind) -> None:
    _KINDS[kind.name] = kind


def _untagged(target: str) -> str:
    """Spell out the kind and the options of a tag, such as "nvidia/geforce-rtx-3080". Other text stays as it is."""
    if (tag := re.fullmatch(r"nvidia/(?:nvidia-)?([\w.-]+)", target)) is None:
        return target
    known = (f" -arch={arch}" for family, arch in _ARCHITECTURES.items() if re.fullmatch(family, tag[1]))
    return f"cuda -tag={target}{next(known, '')}"


def _parsed(target: object) -> tuple[str, dict[str, Any]]:
    if isinstance(target, str) and target.lstrip().startswith("{"):
        try:
            target = json.loads(target)
        except ValueError as error:
            raise TargetError(f"{target!r} is not JSON", why=str(error), fix='write {"kind": "llvm"}') from None
    if isinstance(target, Mapping):
        given = {key: value for key, value in target.items() if value not in ("", None, [])}
        if "kind" not in given and "tag" not in given:
            raise TargetError(f"the target {target!r} has no kind", at=user_line(), fix='add "kind": "llvm", say')
        name, tagged = (str(given.pop("kind")), {}) if "kind" in given else _parsed(given["tag"])
        return name, tagged | given
    try:
        name, *words = shlex.split(_untagged(target)) if isinstance(target, str) else []
    except ValueError:
        raise TargetError(f"{target!r} is not a target", at=user_line(), fix=suggest(target, _KINDS)) from None
    options: dict[str, Any] = {}
    for word in words:
        key, has_value, value = word.lstrip("-").partition("=")
        if word.startswith("-") or not options:
            options[key] = value if has_value else "1"
        else:  # "-mcpu skylake"
            options[next(reversed(options))] = word
    return name, options


def cuda(model: str = "unknown", arch: str | None = None, options: str | list[str] | None = None) -> Target:
    """Make a target for CUDA.

    Args:
        model: the GPU's name, for `-model`.
        arch: its architecture, such as "sm_80".
        options: more options, in a text or a list.
    """
    words = options.split() if isinstance(options, str) else options or []
    given = {"model": None if model == "unknown" else model, "arch": arch}
    return Target(" ".join(["cuda", *(f"-{key}={value}" for key, value in given.items() if value), *words]))
