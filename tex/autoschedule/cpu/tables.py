"""Tables from which data picks elements, alike for all channels, as it picks the pixels that a sampler reads.

Y[c, i] = X[c, pick[i]]      =>      turned[p, c] = X[c, p];    Y'[i, c] = turned[pick[i], c];    Y[c, i] = Y'[i, c]

With the channels last, each pick is one load of a vector, and its index is computed and tested once.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from tex.arith.hints import guess_size, is_foreseen
from tex.autoschedule.common.graph import FAR, Stored, TensorAccess, estimate, readers_of, unplaced_stages
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.common.plan import Plan, rearranged
from tex.te.autodiff.scatters import updates_of
from tex.te.fallbacks import is_fallback
from tex.te.hybrid.op import HybridOp
from tex.te.tensor import Operation, Tensor, read_tensor, reads_in
from tex.tir.axis import IterVar
from tex.tir.expr import Var

_LEAST_READS = 2  # of each element of a table, to repay turning it


def picks_along(access: TensorAccess, axis: IterVar) -> bool:
    """Whether data chooses anew at each step of an axis."""
    return any(atom.reads and axis.var in atom.variables for atom in access.offset.atoms)


def outgrows_the_cache(table: Tensor, machine: Machine) -> bool:
    """Whether its rows are worth prefetching. One of unknown size is taken to be large."""
    return guess_size(table.shape, unknown=FAR) * table.dtype.itemsize > machine.cache_bytes


def _channels(stage: Stored, machine: Machine) -> IterVar | None:
    """Find an axis, long enough for vectors, that shares the picks along the last axis of a table or the stage."""
    tables = [
        x
        for x in stage.accesses
        if any(atom.reads for index in x.indices[-1:] for atom in index.atoms)
        or any(picks_along(x, axis) for axis in stage.op.axis[-1:])
    ]
    if not tables or not stage.is_regular or not stage.is_whole or is_fallback(stage.op) or stage.op.num_outputs > 1:
        return None
    if not all(is_foreseen(n) for x in tables for n in x.tensor.shape):
        return None
    axes = (
        x for x in (*stage.op.axis, *stage.op.reduce_axis[-1:]) if 2 * estimate(x) * stage.bits >= machine.vector_bits
    )
    shared = (x for x in axes if all(y.dimension_of(x) is not None and not picks_along(y, x) for y in tables))
    if (axis := max(shared, key=estimate, default=None)) is None:
        return None
    copied = {x.tensor: guess_size(x.tensor.shape) for x in tables if x.stride(axis) != 1}
    return axis if stage.steps * len(tables) >= _LEAST_READS * sum(copied.values()) else None


def _crossed_by_scatters(plan: Plan, machine: Machine) -> Iterator[tuple[Tensor, int, Tensor]]:
    """Yield each operand that a scatter reads across as it adds to a row, with that dimension and the scatter."""
    for stage in plan.schedule.stages:
        places: dict[Tensor, int] = {}
        for domains, indices, added in updates_of(stage.op) or []:
            if not any(x.reads for x in indices) or not isinstance(row := indices[-1], Var) or row not in domains:
                continue
            if 2 * guess_size([domains[row].extent]) * added.value.dtype.bits >= machine.vector_bits:
                reads = (x for x in reads_in(added.value) if x.indices and row not in x.indices[-1].variables)
                places |= {read_tensor(x): n for x in reads for n, index in enumerate(x.indices) if index is row}
        yield from ((x, place, stage.origin_op.output(0)) for x, place in places.items())


def _turn(plan: Plan, tensor: Tensor, place: int, readers: list[Tensor], is_movable: bool) -> None:
    """Put one dimension of a tensor last: in a copy, or where it is computed if nothing else reads it."""
    s = plan.schedule
    is_theirs = is_movable and tensor.op not in s.outputs and {*readers_of(plan, [tensor])} == {s[x] for x in readers}
    if not is_theirs or any(isinstance(s[x].op, HybridOp) and tensor not in s[x].op.input_tensors for x in readers):
        tensor = plan.cache_read(tensor, "global", readers, indirect=True)
    axes = plan[tensor].op.axis
    rearranged(plan, tensor, sorted(axes, key=lambda x: x is axes[place]), "global")
    for kernel in (x for x in readers if isinstance(s[x].op, HybridOp)):
        plan[kernel].inline(s[tensor])


def turn_tables(plan: Plan, stages: list[Stored], but: Collection[Operation], machine: Machine) -> list[Stored]:
    """Give the stages that pick from tables or add to them operands with their channels last. Return all stages."""
    readers: dict[tuple[Tensor, int], dict[Tensor, None]] = defaultdict(dict)
    elementwise = []
    for stage in (x for x in stages if x.op not in but and not x.keeps_order):
        if (axis := _channels(stage, machine)) is None:
            continue
        crossed = (x for x in stage.accesses if x.stride(axis) != 1)
        places = {x.tensor: place for x in crossed if (place := x.dimension_of(axis)) is not None}
        is_turned = stage.op.reduction is None and axis is not stage.op.axis[-1]
        if (places or is_turned) and plan.choose(stage.tensor, "turned", True, [False]):
            for tensor, place in places.items():
                readers[tensor, place][stage.tensor] = None
            elementwise += [(stage, axis)] * is_turned
    for tensor, place, scatter in _crossed_by_scatters(plan, machine):
        readers[tensor, place][scatter] = None
    sums = {x.tensor for x in stages if x.op not in but and x.may_reassociate and x.is_whole and x.op is x.origin}
    sums -= {x for own in readers.values() for x in own}
    ways = Counter(tensor for tensor, _ in readers)
    for (tensor, place), own in readers.items():
        _turn(plan, tensor, place, [*own], tensor in sums and ways[tensor] == 1 and not is_fallback(tensor.op))
    turned = set()
    for stage, axis in elementwise:
        axes = plan[stage.tensor].op.axis
        plan[stage.tensor].reorder(*sorted(axes, key=lambda x: x is axis))
        turned.add(plan.cache_write(stage.tensor, "global").op)
        plan[stage.tensor].reorder(*axes)
    stages = unplaced_stages(plan) if readers or turned else stages
    for stage in (x for x in stages if x.origin in turned):
        stage.is_result = True  # so that it stays whole: inside its copy's loops it would have single channels
    return stages
