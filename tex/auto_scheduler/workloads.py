"""A workload is a function that declares a graph. Its key is the function's name and its arguments, as JSON."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar, overload

from tex.autoschedule.common.choices import Config
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.schedule import plan_for
from tex.autotvm.workloads import args_to_workload, deserialize_args, serialize_args
from tex.errors import ArgumentError, suggest
from tex.schedule.schedule import Schedule
from tex.target.target import Target
from tex.te.tensor import ComputeOp, PlaceholderOp, Tensor, producers_first
from tex.tune.measure.samples import count_operations
from tex.tune.structure import Structure

F = TypeVar("F", bound=Callable[..., Any])

_workloads: dict[str, Callable[..., Any]] = {}


@overload
def register_workload(func_name: F, f: None = None, override: bool = False) -> F: ...
@overload
def register_workload(func_name: str, f: F, override: bool = False) -> F: ...
@overload
def register_workload(func_name: str, f: None = None, override: bool = False) -> Callable[[F], F]: ...
def register_workload(func_name: Any, f: Any = None, override: bool = False) -> Any:
    """Register a function that returns a graph's inputs and outputs as one list.

    Args:
        func_name: its name in logs; or the function itself, which then has its own name.
        f: the function. Without it, the result is a decorator.
        override: accepted as in TVM. A name may always be registered again, as when a cell reruns.
    """
    if callable(func_name):
        func_name, f = func_name.__name__, func_name
    if f is None:
        return partial(register_workload, func_name)
    _workloads[func_name] = f
    return f


def _name_of(func: Any) -> str:
    return next((name for name, f in _workloads.items() if f is func), getattr(func, "__name__", func))


def make_workload_key(func: Callable[..., Sequence[Tensor]] | str, args: Sequence[Any]) -> str:
    """Make the key under which a workload's trials are logged.

    Args:
        func: the workload's function, or its name.
        args: its arguments.
    """
    if not isinstance(args, list | tuple):
        raise ArgumentError(
            f"args must be a tuple of the workload's arguments, not {args!r}", fix="write a single argument as (n,)"
        )
    return json.dumps(args_to_workload(args, _name_of(func)))


def declare(func: Any, args: Sequence[Any]) -> Any:
    """Call a workload's function, which may be given by its name."""
    if not callable(func) and (not isinstance(func, str) or func not in _workloads):
        fix = suggest(func, _workloads) if _workloads else "decorate it with @auto_scheduler.register_workload"
        raise ArgumentError(f"there is no workload {func!r}", fix=fix, kind="unknown-name")
    return (func if callable(func) else _workloads[func])(*deserialize_args(args))


class State(NamedTuple):
    """One schedule of a workload, as a config for a target."""

    target: Target
    config: Config
    structure: Structure | None = None  # of the graph that it was found for


class ComputeDAG:
    """The graph of a workload.

    Args:
        compute_or_sche: its tensors, or its key.
    """

    def __init__(self, compute_or_sche: Sequence[Tensor] | str | None) -> None:
        tensors = compute_or_sche
        if isinstance(tensors, str):
            try:
                name, *args = serialize_args(json.loads(tensors))
            except (ValueError, TypeError):
                raise ArgumentError(
                    f"{tensors!r} is not the key of a workload",
                    fix="give the tensors, or what make_workload_key returns",
                ) from None
            tensors = declare(name, args)
        if not isinstance(tensors, list | tuple) or not all(isinstance(x, Tensor) for x in tensors):
            raise ArgumentError(f"a workload is a list of tensors, not {tensors!r}", fix="return [A, B, C]")
        self.tensors: list[Tensor] = list(tensors)
        self.inputs = [x for x in self.tensors if isinstance(x.op, PlaceholderOp)]
        self.outputs = [x for x in self.tensors if x not in self.inputs]
        self.ops, self.flop_ct = producers_first(x.op for x in tensors), float(count_operations(self.outputs, {}))

    def _plan(self, state: State) -> Plan:
        return plan_for(self.outputs, state.target, False, state.config)

    def apply_steps_from_state(self, state: State, layout_rewrite: object = None) -> tuple[Schedule, list[Tensor]]:
        """Make a state's schedule, and return it with its arguments.

        Args:
            state: the `state` of a trial's input.
            layout_rewrite: accepted as in TVM, with no effect.
        """
        return self._plan(state).schedule, list(self.tensors)

    def print_python_code_from_state(self, state: State) -> str:
        """Write a state's schedule as Python.

        Args:
            state: the `state` of a trial's input.
        """
        return self._plan(state).script()

    def __str__(self) -> str:
        return "".join(
            f"{op.name}({', '.join(x.name for x in op.axis)}) = {', '.join(map(str, op.body))}\n"
            if isinstance(op, ComputeOp)
            else f"{op.name} = {type(op).__name__.removesuffix('Op').upper()} {list(op.shape)}\n"
            for op in self.ops
        )
