"""What `args` leaves out: something that the program uses, or all that it computes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from tex.errors import ArgumentError, user_line
from tex.schedule.lower.placement import Placement
from tex.schedule.relations import Split
from tex.te.tensor import Operation, PlaceholderOp, Tensor, read_tensor, reads_in
from tex.tir.expr import AxisVar, Expr, ThreadVar, Var
from tex.tir.function import PrimFunc
from tex.tir.node import find
from tex.tir.queries.memory import buffers_written


def find_missing_arguments(
    program: Placement, given: Iterable[Tensor], missing: Collection[Tensor], known: set[Var]
) -> Iterator[ArgumentError]:
    """Make an error for each use of a `missing` input, or of a variable that is not `known` from a call."""
    known = known | {x.stage.host_loop.number for x in program.stages if x.stage.host_loop}
    for stage in program.stages:
        parts = stage.expressions
        yield from _missing_inputs(stage.name, (read_tensor(x) for part in parts for x in reads_in(part)), missing)
        sizes = [x.size for x in stage.stage.relations if isinstance(x, Split)]
        own = {axis.var for axis in stage.op.root_axes}
        own |= {stage.root.scan.scan_axis.var} if stage.root.scan else set()
        yield from _unknown_variables(stage.op, [*parts, *stage.op.shape, *sizes], known | own)
        if (predicate := stage.stage.store_predicate) is not None:
            own = {axis.var for axis in stage.stage.all_iter_vars} | set(find(predicate, ThreadVar))
            yield from _unknown_variables(stage.op, [predicate], known | own)
    for composite in program.composites:
        yield from _missing_inputs(composite.name, composite.op.input_tensors, missing)
    for tensor in (*given, *(x for stage in program.composites for x in stage.origin_op.outputs)):
        yield from _unknown_variables(tensor.op, tensor.shape, known)


def check_gives_back_a_result(function: PrimFunc) -> None:
    """Refuse a function that has no output. External code may have effects of its own, so it counts as one.

    `lower` does not ask, since programs for TVM often give it only their inputs.
    """
    written = list(buffers_written(function.body))
    has_output = any(isinstance(x, Tensor) and not isinstance(x.op, PlaceholderOp) for x in function.declared)
    if written and not has_output and not function.body.calls_out and set(written).isdisjoint(function.params):
        raise ArgumentError(
            f"{written[-1].name} is computed but is not in args, so the function would give nothing back",
            why="a function writes only to the computed tensors in args, and a placeholder is only read",
            fix=f"add {written[-1].name} to args",
            kind="missing-argument",
        )


def _missing_inputs(reader: str, tensors: Iterable[Tensor], missing: Collection[Tensor]) -> Iterator[ArgumentError]:
    for tensor in (tensor for tensor in tensors if tensor in missing):
        what = f"{reader} reads {tensor.name}, which is not in args"
        yield ArgumentError(what, at=user_line(), fix=f"add {tensor.name} to args", kind="missing-argument")


def _unknown_variables(op: Operation, parts: Iterable[Expr], known: set[Var]) -> Iterator[ArgumentError]:
    for part in (part for part in parts if not part.variables <= known):
        for var in (var for var in find(part, Var) if var not in known):
            if isinstance(var, AxisVar | ThreadVar):
                fix = "use only the stage's own axes here"
            else:
                fix = f"add {var.name} to args, and pass its value in the call"
            what = f"{op.name} uses {var.name}, which no argument determines"
            yield ArgumentError(what, at=op.span, fix=fix, kind="undetermined-variable")
