"""The reductions of a band, which share their loops so that the band is read as seldom as can be.

Along a row, each lane takes its share of the terms. Across rows, a vector of results takes one term from each.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from tex.arith.poly import Poly
from tex.autoschedule.common.graph import Stored, described
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.common.plan import Plan
from tex.te.tensor import Tensor
from tex.tir.axis import IterVar

_CHAINS = 8  # vectors of sums, which hide the time that each waits for its last term
_MOST_JOINED = 4
_LAST_LANES = 4  # which are added one by one
_TERMS_OF_A_CHAIN = 4  # at least, to repay adding it to the others


def joined(plan: Plan, tensors: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """Give reductions over the same ranges one stage. Map each stage that now has loops to the first that it took."""
    made, rest = {}, list(tensors)
    while rest:
        group = [rest.pop(0)]
        for x in list(rest):
            if len(group) < _MOST_JOINED and not plan.schedule.why_apart([plan.schedule[y] for y in (*group, x)]):
                group.append(rest.pop(next(n for n, y in enumerate(rest) if y is x)))
        made[plan.compute_together(group) if group[1:] else group[0]] = group[0]
        for x in group if group[1:] else []:
            plan[x].compute_inline()
    return made


def _run_of(stage: Stored) -> list[IterVar]:
    """List the last reduce axes, as far as they make one run through memory. A term may be the same along it."""
    run = stage.op.reduce_axis[-1:]
    if not stage.takes_any_order or {x.stride(run[0]) for x in stage.accesses} - {0} != {1}:
        return []
    for axis in reversed(stage.op.reduce_axis[:-1]):
        extent = Poly.of(run[0].dom.extent).value
        if extent is None or any(x.stride(axis) != x.stride(run[0]) * extent for x in stage.accesses):
            break
        run.insert(0, axis)
    return run


def by_lanes(plan: Plan, stages: Sequence[Stored], machine: Machine) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Factor each reduction along rows into one for each lane, and then for fewer. Yield those with it."""
    for stage in stages:
        run, lanes, tensor = _run_of(stage), machine.vector_bits // stage.bits, stage.tensor
        if not run or (length := math.prod(stage.extents[x] for x in run)) < lanes:
            continue
        vectors = 1
        while vectors < _CHAINS // 2 and length >= 2 * vectors * lanes * _TERMS_OF_A_CHAIN:
            vectors *= 2
        parts = [plan.rfactor(tensor, plan[tensor].split(plan[tensor].fused(run), vectors * lanes)[1], -1)]
        for fewer in (x for x in dict.fromkeys([lanes, min(lanes, _LAST_LANES)]) if x < vectors * lanes):
            parts.append(plan.rfactor(tensor, plan[tensor].split(plan[tensor].op.reduce_axis[0], fewer)[1], -1))
        yield tensor, parts


def across_rows(plan: Plan, tensor: Tensor, loops: Mapping[IterVar, IterVar], machine: Machine) -> None:
    """Keep a tile of results along the last axis in registers. `loops` has what is left of each axis that is cut."""
    stage = described(plan, tensor)
    *rows, last = (loops.get(x, x) for x in stage.op.axis)
    width = machine.vector_bits // stage.bits * max(_CHAINS // len(stage.op.body), 2)
    if stage.extents[stage.op.axis[-1]] > width:
        tiles, last = plan[tensor].split(last, width)
        rows.append(tiles)
    plan[tensor].reorder(*rows, *stage.op.reduce_axis, last)
    plan[tensor].vectorize(last)


def is_across_rows(stage: Stored) -> bool:
    return bool(stage.op.axis) and {x.stride(stage.op.axis[-1]) for x in stage.accesses} - {0} == {1}
