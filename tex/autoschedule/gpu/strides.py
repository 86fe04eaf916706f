"""How a stage's loops go through memory: which is the fastest, and how many neighbours one access can move."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tex.arith.facts import Facts
from tex.arith.hints import guess, is_foreseen
from tex.arith.poly import integer
from tex.arith.simplify import normalize
from tex.autoschedule.common.graph import Stored, TensorAccess
from tex.dtype import INT32
from tex.tir.axis import IterVar
from tex.tir.buffer import product
from tex.tir.expr import LT, ZERO, Expr, FloorDiv, FloorMod, IntImm, Var
from tex.tir.indices import with_values
from tex.tir.queries.conditions import compare_indices, conjoin

WIDEST = 16  # bytes of one access
SECTOR = 32  # bytes, the least that memory moves
LINE = 128  # bytes, which the first cache serves in one cycle
_UNKNOWN = 1 << 10  # a size that has no hint
_FAR = 1 << 40  # a stride that data decides


def size(extents: Iterable[Expr]) -> int:
    """Multiply some extents. All those without hints together count as one long one."""
    values = [guess(x, unknown=-1) for x in extents]
    return math.prod(max(x, 1) for x in values) * (_UNKNOWN if -1 in values else 1)


def count(stage: Stored, axes: Iterable[IterVar]) -> int:
    """Count the iterations of some axes in one run of a stage."""
    return size(axis.dom.extent for axis in axes if stage.extents[axis] > 1)


def is_fixed(axes: Iterable[IterVar]) -> bool:
    return all(isinstance(axis.dom.extent, IntImm) for axis in axes)


def are_foreseen(axes: Iterable[IterVar]) -> bool:
    return all(is_foreseen(axis.dom.extent) for axis in axes)


def power_of_two(least: float) -> int:
    return 1 << max(math.ceil(least) - 1, 0).bit_length()


def stride(access: TensorAccess, axis: IterVar) -> int:
    """Count the elements between an axis's first two iterations."""
    if any(axis.var in atom.variables and atom.reads for atom in access.offset.atoms):
        return _FAR
    moving = access.offset.select(lambda atoms, _: any(axis.var in x.variables for x in atoms)).expr()
    sizes = {var for extent in access.tensor.shape for var in extent.variables}
    others: dict[Var, Expr] = {var: integer(guess(var, _UNKNOWN) if var in sizes else 0) for var in moving.variables}
    first, second = (with_values(moving, others | {axis.var: integer(n)}) for n in (0, 1))
    step = normalize(second - first, Facts()).value
    return _FAR if step is None else abs(step)


def largest_reads(stage: Stored) -> list[TensorAccess]:
    """List the reads that make most of a stage's traffic, from the largest down."""

    def traffic(x: TensorAccess) -> int:
        reads = count(stage, filter(x.depends_on, stage.op.root_axes))
        return min(reads, size(x.tensor.shape)) * x.tensor.dtype.itemsize

    reads = sorted(stage.accesses, key=traffic, reverse=True)
    return [x for x in reads if 4 * traffic(x) >= traffic(reads[0])]


def in_memory_order(stage: Stored, axes: Iterable[IterVar]) -> list[IterVar]:
    """Sort axes so that the stage's largest read moves least along the last. Those that do not move it come first."""
    reads = largest_reads(stage)[:1]
    return sorted(axes, key=lambda axis: [stage.extents[axis] > 1, *(-(stride(x, axis) or _FAR) for x in reads)])


def run_length(stage: Stored, axes: Sequence[IterVar]) -> int:
    """Count the iterations of the last of these axes, and of those before it that go on from there in memory."""
    reads, length, end = largest_reads(stage)[:1], 1, _FAR
    for axis in reversed(axes):
        if (step := max((stride(x, axis) for x in reads), default=0)) > end:
            break
        length, end = length * count(stage, [axis]), step * count(stage, [axis]) or end
    return length


def widest_element(stage: Stored) -> int:
    """Count the bytes of the widest element that a stage moves in bulk."""
    own = () if stage.op.reduce_axis else stage.op.outputs
    return max((x.dtype.itemsize for x in (*own, *(x.tensor for x in largest_reads(stage)))), default=4)


def aligned_lanes(stage: Stored, axes: Sequence[IterVar], itemsize: int = 0) -> int:
    """Count the iterations of these axes, once fused, that each large read can serve with a single access."""
    lanes = WIDEST // (itemsize or widest_element(stage))
    if any(x.dtype.lanes > 1 for x in stage.op.outputs):
        return 1
    while lanes > 1 and not all(is_aligned(stage, x, axes, lanes) for x in largest_reads(stage)):
        lanes //= 2
    return max(lanes, 1)


def is_aligned(stage: Stored, access: TensorAccess, axes: Sequence[IterVar], lanes: int) -> bool:
    """Tell whether a read is of one element for all the lanes, or of a run that starts at a multiple of its length."""
    vector, lane = Var("vector", INT32), Var("lane", INT32)
    runs = conjoin(compare_indices(LT, ZERO, axis.dom.extent) for axis in axes)
    facts = Facts().assuming(runs).within_axes(x for x in stage.op.root_axes if x not in set(axes))
    facts = facts.within_extents({vector: integer(1 << 26), lane: integer(lanes)})
    rest, values = vector * lanes + lane, dict[Var, Expr]()
    for n, axis in enumerate(axes, 1):
        inside = product([x.dom.extent for x in axes[n:]])
        values[axis.var], rest = axis.dom.min + FloorDiv(rest, inside), FloorMod(rest, inside)
    step, start = normalize(with_values(access.offset.expr(), values), facts).split(lane)
    starts_a_run = all(n % lanes == 0 for n in (start.constant, *start.terms.values()))
    return not start.mentions({lane}) and (step.value == 0 or (step.value == 1 and starts_a_run))
