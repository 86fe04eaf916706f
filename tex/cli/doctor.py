"""`tex doctor` and `tex backends`: what this machine has, and how to get the rest."""

from __future__ import annotations

import platform
import shlex
import shutil
from argparse import Namespace
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from tex import __version__
from tex.base.extras import install_line
from tex.cli.backends import ABSENT, TARGETS, default_backend
from tex.cli.console import Console
from tex.errors import DeviceError, TexError, ToolchainError
from tex.runtime.backends.cuda import compiler as cuda_compiler
from tex.runtime.backends.cuda.devices import real_device
from tex.runtime.backends.cuda.toolkits import fitting_extra
from tex.runtime.devices.device import device
from tex.runtime.toolchain.linking import Language, find_compiler
from tex.target.target import Target
from tex.tune.keys import device_key

_EXTRAS = {
    "cc": ("ziglang",),
    "opencl": ("pyopencl",),
    "cuda": ("nvidia.cu13",),
    "cuda12": ("nvidia.cuda_nvrtc",),
    "pycuda": ("pycuda",),
    "hlsl": ("wgpu",),
    "tune": ("xgboost", "matplotlib"),
    "cluster": ("distributed",),
    "serve": ("fastapi", "uvicorn"),
    "onnx": ("onnx",),
    "torch": ("torch",),
    "tensorflow": ("tensorflow",),
    "notebook": ("jupyterlab", "jupytext"),
}


class _Finding(NamedTuple):
    name: str
    found: bool
    detail: str
    fix: str = ""


def doctor(flags: Namespace, console: Console) -> None:
    compilers: dict[str, Callable[[], str]] = {
        "C": partial(_compiler, "c"),
        "C++": partial(_compiler, "c++"),
        "LLVM IR": partial(_compiler, "llvm"),
        "CUDA": lambda: cuda_compiler.find_compiler().name,
        "HLSL": _shader_compiler,
    }
    unfitting = {"cuda", "cuda12"} - {fitting_extra()}
    sections = {
        "compilers": [_look(name, probe) for name, probe in compilers.items()],
        "devices": [_look(kind, partial(_device, kind)) for kind in ("cpu", "cuda", "opencl", "rocm", "hlsl")],
        "extras": [_look(extra, partial(_extra, extra)) for extra in _EXTRAS if extra not in unfitting],
    }
    versions = {"tex": __version__, "python": platform.python_version()}
    text = [f"tex {versions['tex']} on Python {versions['python']}"]
    text += (f"{title}\n{_table(findings)}" for title, findings in sections.items())
    console.result("\n\n".join(text), versions | {x: [y._asdict() for y in own] for x, own in sections.items()})


def backends(flags: Namespace, console: Console) -> None:
    findings = [_look(name, partial(_device, Target(target).kind.device)) for name, target in TARGETS.items()]
    findings += (_Finding(name, False, f"tex writes no code for {owner}") for name, owner in ABSENT.items())
    usual = default_backend().name
    text = f"{_table(findings)}\n\nThe default here is {usual}. `tex source` needs no device."
    console.result(text, {"backends": [x._asdict() for x in findings], "default": usual})


def _look(name: str, probe: Callable[[], str]) -> _Finding:
    try:
        return _Finding(name, True, probe())
    except TexError as error:
        return _Finding(name, False, error.what, error.fix or error.why)


def _table(findings: Iterable[_Finding]) -> str:
    rows = []
    for x in findings:
        rows.append(f"  {x.name:15}{'yes' if x.found else 'no':5}{x.detail}")
        if x.fix:
            rows.append(f"{'':22}fix: {x.fix}")
    return "\n".join(rows)


def _compiler(language: Language) -> str:
    compiler = find_compiler(language)
    return "{}: {}".format(shlex.join(compiler.command), compiler.version.strip().partition("\n")[0])


def _shader_compiler() -> str:
    if not (path := shutil.which("glslangValidator")):
        raise ToolchainError("glslangValidator was not found", fix="apt install glslang-tools")
    return path


def _device(kind: str) -> str:
    if kind == "cpu":
        return f"{device_key(Target('c'))}, {Target('c').instruction_set.name}"
    if kind == "rocm":
        raise DeviceError("kernels run only in an emulator", fix="for an AMD GPU, use `tex compile` and hipcc")
    if kind == "cuda" and real_device(0) is None:
        fix = f"install NVIDIA's driver, {install_line(fitting_extra())}, and leave TEX_CUDA unset"
        raise DeviceError("no GPU is in use, so kernels run in an emulator", fix=fix)
    return device(kind).device_name


def _extra(extra: str) -> str:
    if missing := [x for x in _EXTRAS[extra] if not (find_spec(x.partition(".")[0]) and find_spec(x))]:
        raise ToolchainError(f"it lacks {' and '.join(missing)}", fix=install_line(extra))
    return ", ".join(_EXTRAS[extra])
