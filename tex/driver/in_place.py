"""Which arguments of a call may be the same array."""

from __future__ import annotations

from tex.schedule.lower.placement import Placed, Placement
from tex.schedule.schedule import Schedule
from tex.te.tensor import ComputeOp, PlaceholderOp, Tensor, read_tensor, reads_in
from tex.tir.axis import IterVar
from tex.tir.buffer import Buffer
from tex.tir.expr import ONE, ZERO, Expr


def find_in_place_pairs(schedule: Schedule, program: Placement, buffers: dict[Tensor, Buffer]) -> dict[Buffer, Buffer]:
    """Find the inputs that may be the same array as an output: those that reach just that one, element by element.

    Each element of the input is then last needed by the very store that overwrites it, whatever the schedule.
    """
    stages, taken_whole = program.stages, {x for stage in program.composites for x in stage.op.input_tensors}
    taken_whole |= {x for stage in stages if stage.is_in_window for x in stage.tensors}
    readers: dict[Tensor, dict[Placed, bool]] = {}  # and whether they read only their own position
    for stage in stages:
        own = stage.op.axis
        for read in (read for part in stage.expressions for read in reads_in(part)):
            is_own = len(own) == len(read.indices) and all(map(_is_position, own, read.indices))
            entry = readers.setdefault(read_tensor(read), {})
            entry[stage] = entry.get(stage, True) and is_own and _is_pointwise(stage.op)
    sinks: dict[Tensor, set[Tensor | None]] = {}  # the arguments that a tensor reaches; None if not element by element

    def reached(tensor: Tensor) -> set[Tensor | None]:
        return {
            x
            for stage, is_own in readers.get(tensor, {}).items()
            for x in (sinks[stage.tensors[0]] if is_own else [None])
        } | ({None} if tensor in taken_whole else set())

    for stage in reversed(stages):
        tensor = stage.tensors[0]
        sinks[tensor] = reached(tensor) if tensor not in buffers else {tensor if stage.parent is None else None}
    inputs = (tensor for tensor in buffers if isinstance(tensor.op, PlaceholderOp))
    outputs = {tensor: found.pop() for tensor in inputs if len(found := reached(tensor)) == 1}

    def lie_alike(x: Tensor, y: Tensor) -> bool:
        is_plain = all(schedule.layout_of(z) is None and not buffers[z].broadcasts for z in (x, y))
        return is_plain and x.dtype is y.dtype

    return {buffers[x]: buffers[y] for x, y in outputs.items() if y is not None and lie_alike(x, y)}


def _is_position(axis: IterVar, index: Expr) -> bool:
    """Whether an index is the axis itself, or the 0 that broadcasting writes for an axis of one element."""
    return index is axis.var or (index is ZERO and axis.dom.extent is ONE)


def _is_pointwise(op: ComputeOp) -> bool:
    return op.reduction is None and op.num_outputs == 1
