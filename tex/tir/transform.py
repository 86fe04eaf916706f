"""Users' own passes, and the context that adds them to `tex.lower` and `tex.build`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from tex.base.lazy_imports import export
from tex.errors import ArgumentError, suggest
from tex.tir.function import IRModule, PrimFunc

export(__name__)

__all__ = ["Apply", "Pass", "PassContext", "PrimFuncPass", "Sequential", "prim_func_pass"]

_OPTIONS = ("tir.add_lower_pass", "tir.UnrollLoop", "tir.disable_vectorize", "tex.buffer_defaults")
# TVM's switches for work that tex always does, or never does.
_WITHOUT_EFFECT = (
    "tir.LoopPartition tir.InjectDoubleBuffer tir.Simplify tir.noalias tir.is_entry_func tir.disable_assert "
    "tir.instrument_bound_checkers tir.HoistIfThenElse tir.enable_equiv_terms_in_cse_tir "
    "tir.detect_global_barrier tir.disable_cse_tir tir.disable_storage_rewrite tir.use_async_copy tir.merge_static_smem"
)
_UNROLL_OPTIONS = ("auto_max_step", "auto_max_depth", "auto_max_extent", "explicit_unroll", "unroll_local_access")

_entered: ContextVar[tuple[PassContext, ...]] = ContextVar("pass_contexts", default=())


class Pass:
    """A step that is called on a module, and returns a new one."""

    def __init__(self, name: str, opt_level: int) -> None:
        self.name, self.opt_level = name, opt_level

    def __call__(self, mod: IRModule) -> IRModule:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"pass({self.name}, opt_level={self.opt_level})"


class PrimFuncPass(Pass):
    def __init__(
        self, transform: Callable[[PrimFunc, IRModule, PassContext], PrimFunc], name: str, opt_level: int
    ) -> None:
        super().__init__(name, opt_level)
        self._transform = transform

    def __call__(self, mod: IRModule) -> IRModule:
        if not isinstance(mod, IRModule):
            raise ArgumentError(
                f"the pass {self.name} takes what tex.lower returns, not {type(mod).__name__}",
                fix="pass tex.lower(s, args)",
            )
        functions = {name: self._transform(function, mod, PassContext.current()) for name, function in mod.items()}
        if others := [type(x).__name__ for x in functions.values() if not isinstance(x, PrimFunc)]:
            raise ArgumentError(f"the pass {self.name} returned {others[0]}", fix="return f.with_body(body)")
        return IRModule(functions)


class Sequential(Pass):
    """A pass that runs others in turn, but for those that the current context turns off."""

    def __init__(self, passes: Iterable[Pass] = (), opt_level: int = 0, name: str = "sequential") -> None:
        super().__init__(name, opt_level)
        self.passes = list(passes)
        if others := [x for x in self.passes if not isinstance(x, Pass)]:
            raise ArgumentError(
                f"{others[0]!r} is not a pass", fix="decorate it with @tir.transform.prim_func_pass(opt_level=0)"
            )

    def __call__(self, mod: IRModule) -> IRModule:
        for step in filter(PassContext.current().enables, self.passes):
            mod = step(mod)
        return mod


def prim_func_pass(pass_func: Any = None, opt_level: int = 0, name: str | None = None, required: object = None) -> Any:
    """Make a pass of a function, or of a class with a method `transform_function`.

    Args:
        pass_func: `f(func, mod, ctx)`, which returns the new function. Without it, this is a decorator.
        opt_level: the least level of a `PassContext` at which it runs.
        name: its name, by default that of the function.
        required: accepted as in TVM, with no effect.
    """
    if pass_func is None:
        return lambda f: prim_func_pass(f, opt_level, name)
    if not callable(pass_func):
        raise ArgumentError(
            f"a pass is made of a function, not of {pass_func!r}", fix="decorate a function of (f, mod, ctx)"
        )
    label = name or getattr(pass_func, "__name__", "pass")
    if isinstance(pass_func, type):
        return lambda *args, **named: PrimFuncPass(pass_func(*args, **named).transform_function, label, opt_level)
    return PrimFuncPass(pass_func, label, opt_level)


def Apply(ftransform: Callable[[PrimFunc], PrimFunc]) -> Pass:
    """Make a pass that applies a function to each function of a module.

    Args:
        ftransform: a function from a `PrimFunc` to the new one.
    """
    return PrimFuncPass(lambda function, *_: ftransform(function), "Apply", 0)


class PassContext:
    """The settings of `tex.lower` and `tex.build` inside a `with` block.

    Args:
        opt_level: users' passes of a higher level are left out.
        required_pass: the names of passes that run whatever their level.
        disabled_pass: the names of passes that do not run.
        instruments: must be None: tex has no pass instruments.
        config: options by name. `{"tir.add_lower_pass": [(phase, my_pass)]}` has lowering run those passes too.
    """

    def __init__(
        self,
        opt_level: int = 2,
        required_pass: Iterable[str] | None = None,
        disabled_pass: Iterable[str] | None = None,
        instruments: None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self.opt_level, self.config = opt_level, dict(config or {})
        self.required_pass, self.disabled_pass = list(required_pass or ()), list(disabled_pass or ())
        if instruments:
            raise ArgumentError("tex has no pass instruments", fix="add a pass that prints its function")
        known = *_OPTIONS, *_WITHOUT_EFFECT.split()
        if keys := [key for key in self.config if key not in known and not str(key).startswith("relay.")]:
            raise ArgumentError(f"unknown option {keys[0]!r}", fix=suggest(keys[0], _OPTIONS), kind="unknown-name")
        if keys := [key for key in self.config.get("tir.UnrollLoop", {}) if key not in _UNROLL_OPTIONS]:
            fix = suggest(keys[0], _UNROLL_OPTIONS)
            raise ArgumentError(f"tir.UnrollLoop has no option {keys[0]!r}", fix=fix, kind="unknown-name")
        entries = self.config.get("tir.add_lower_pass", [])
        if not isinstance(entries, list | tuple) or not all(
            isinstance(x, list | tuple) and len(x) == 2 and isinstance(x[0], int) for x in entries
        ):
            raise ArgumentError("tir.add_lower_pass must be a list of (phase, pass)", fix="write [(1, my_pass)]")
        self.lower_passes = Sequential(step for _, step in sorted(entries, key=lambda entry: entry[0]))

    def enables(self, step: Pass) -> bool:
        return step.name not in self.disabled_pass and (
            step.opt_level <= self.opt_level or step.name in self.required_pass
        )

    @staticmethod
    def current() -> PassContext:
        return _entered.get()[-1] if _entered.get() else PassContext()

    def __enter__(self) -> PassContext:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])
