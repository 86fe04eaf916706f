"""The kernels of a Relay function, as tasks for TVM's two tuners."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tex.auto_scheduler.tasks import KernelSearchTask, SearchTask
from tex.autotvm.kernels import KernelTask
from tex.autotvm.task import Task
from tex.errors import ArgumentError
from tex.graph.model.tuning import Kernel, kernels_of
from tex.relay.build_module import graph_of
from tex.relay.expr import Function
from tex.relay.operator import Operator
from tex.runtime.files import AnyPath, as_path, write
from tex.target.target import Target
from tex.tir.function import IRModule

Params = Mapping[str, Any] | None
Program = IRModule | Function


def _kernels(programs: Iterable[tuple[Program, Params]], target: Any, target_host: Any) -> list[Kernel]:
    with Target(target, target_host) as chosen:
        return kernels_of([graph_of(*x) for x in programs], chosen)


def extract_from_program(
    mod: Program, params: Params, target: Any, target_host: Any = None, ops: Iterable[Operator] | None = None
) -> list[Task]:
    """List the distinct kernels that `relay.build` makes of a function, as tasks of AutoTVM.

    Args:
        mod: the function, or a module with one named "main".
        params: the parameters that are constants, as `relay.build` is given them.
        target: the target to build for.
        target_host: the target of a GPU's host code.
        ops: operators such as `relay.op.get("nn.conv2d")`, for the kernels of their kind; by default all products.
    """
    return extract_from_multiple_program([mod], [params], target, target_host, ops)


def extract_from_multiple_program(
    mods: Sequence[Program],
    params: Sequence[Params],
    target: Any,
    target_host: Any = None,
    ops: Iterable[Operator] | None = None,
) -> list[Task]:
    """List the distinct kernels of several functions, as tasks of AutoTVM.

    Args:
        mods: the functions, or modules.
        params: the constants of each.
        target: the target to build for.
        target_host: the target of a GPU's host code.
        ops: operators, as in `extract_from_program`.
    """
    if not isinstance(mods, list | tuple) or not isinstance(params, list | tuple) or len(mods) != len(params):
        raise ArgumentError("mods and params must be lists of one length", fix="give a dict, or None, for each module")
    kinds = {"conv", "dense"} if ops is None else {*map(_kind_of, ops if isinstance(ops, Iterable) else [ops])}
    kernels = _kernels(zip(mods, params, strict=True), target, target_host)
    return [KernelTask(x.kind, x.task) for x in kernels if x.kind in kinds]


def _kind_of(op: object) -> str:
    if not isinstance(op, Operator):
        raise ArgumentError(f"{op!r} is not an operator of Relay", fix='write, for example, relay.op.get("nn.conv2d")')
    if op.name.startswith("nn.conv"):
        return "conv"
    return "dense" if op.name.endswith(("dense", "matmul")) else "reduction"


def extract_tasks(
    mod: Program,
    params: Params,
    target: Any,
    target_host: Any = None,
    hardware_params: object = None,
    include_simple_tasks: bool = False,
    dump_workload_to_dag_log: AnyPath | None = None,
    opt_level: int = 3,
    other_targets: object = None,
) -> tuple[list[SearchTask], list[int]]:
    """List the distinct kernels that `relay.build` makes of a function, as `SearchTask`s, and how often each is used.

    Args:
        mod: the function, or a module with one named "main".
        params: the parameters that are constants, as `relay.build` is given them.
        target: the target to build for.
        target_host: the target of a GPU's host code.
        hardware_params: accepted as in TVM, with no effect.
        include_simple_tasks: whether kernels with no reduction are listed too.
        dump_workload_to_dag_log: a file to write each task's key and graph to, as JSON.
        opt_level: accepted as in TVM, with no effect.
        other_targets: accepted as in TVM, with no effect.
    """
    kernels = _kernels([(mod, params)], target, target_host)
    kernels = [x for x in kernels if include_simple_tasks or x.kind != "elementwise"]
    tasks: list[SearchTask] = [KernelSearchTask(x.kind, x.task) for x in kernels]
    if dump_workload_to_dag_log is not None:
        write(as_path(dump_workload_to_dag_log), json.dumps({x.workload_key: str(x.compute_dag) for x in tasks}))
    return tasks, [x.uses for x in kernels]
