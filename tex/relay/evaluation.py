"""Calling a Relay function from Python. It is compiled at the first call with each set of shapes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tex.errors import ArgumentError
from tex.relay.build_module import bind_params_by_name, build, main_of, value_for
from tex.relay.expr import Function, Var, as_expr, bind
from tex.relay.ty import TupleType, Type
from tex.runtime.deploy.executor import Executor
from tex.runtime.devices.device import Device
from tex.runtime.ndarray import NDArray
from tex.target.target import Target
from tex.tir.function import IRModule
from tex.topi.ops.operands import check_choice


@dataclass(frozen=True)
class FunctionEvaluator:
    mod: IRModule | None
    device: Device | None
    target: Target
    params: Mapping[str, Any]

    def evaluate(self, expr: object = None, binds: Mapping[Var, object] | None = None) -> Any:
        """Make a function, by default the module's "main", ready to call; or compute any other expression."""
        whole = bind(main_of(self.mod) if expr is None else as_expr(expr, "what is evaluated"), binds or {})
        compiled = _Compiled(bind_params_by_name(whole.as_function(), self.params), self)
        return compiled if isinstance(whole, Function) else compiled()


class _Compiled:
    """A function that takes its arguments by position or by name, and returns a new array, or for a tuple a list."""

    def __init__(self, function: Function, evaluator: FunctionEvaluator) -> None:
        self._function, self._evaluator = function, evaluator
        self._versions: dict[tuple[Type, ...], tuple[Executor, Type]] = {}

    def __call__(self, *args: Any, **named: Any) -> Any:
        params = self._function.params
        rest = [x.name_hint for x in params[len(args) :]]
        if len(args) > len(params) or sorted(named) != sorted(rest):
            given = ", ".join([f"{len(args)} argument(s)", *named])
            what = f"the function takes ({', '.join(x.name_hint for x in params)}), but it is given {given}"
            raise ArgumentError(what, fix="give each parameter once, by position or by name", kind="argument-mismatch")
        values = list(map(value_for, params, [*args, *map(named.get, rest)]))
        if (types := tuple(x.checked_type for x in values)) not in self._versions:
            self._versions[types] = self._compile(types)
        executor, result = self._versions[types]
        for position, value in enumerate(values):
            executor.set_input(position, value.data)
        executor.run()
        outputs = map(executor.get_output, range(executor.get_num_outputs()))
        return _nested(result, (x.copyto(x.device) for x in outputs))

    def _compile(self, types: tuple[Type, ...]) -> tuple[Executor, Type]:
        params = [Var(x.name_hint, kind) for x, kind in zip(self._function.params, types, strict=True)]
        function, device = Function(params, self._function(*params)), self._evaluator.device
        model = build(function, self._evaluator.target)
        return model.executor(device) if device else model.executor(), function.ret_type


def _nested(kind: Type, arrays: Iterator[NDArray]) -> Any:
    return [_nested(field, arrays) for field in kind.fields] if isinstance(kind, TupleType) else next(arrays)


def create_executor(
    kind: str = "debug",
    mod: IRModule | None = None,
    device: Device | None = None,
    target: Any = "llvm",
    params: Mapping[str, Any] | None = None,
    *,
    ctx: Device | None = None,
) -> FunctionEvaluator:
    """Make an evaluator of Relay's expressions. Every `kind` compiles, and in the same way."""
    check_choice("kind of executor", kind, ["debug", "graph", "vm", "aot"])
    return FunctionEvaluator(mod, device or ctx, Target(target), params or {})
