"""The reductions of a band, which share their loops so that the band is read as seldom as can be.

Along a row, each lane takes its share of the terms. Across rows, a vector of results takes one term from each.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tex.autoschedule.common.graph import Stored, described
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.cpu.dimensions import run_of
from tex.te.tensor import Tensor
from tex.tir.axis import IterVar

_CHAINS = 8  # vectors of sums, which hide the time that each waits for its last term
_MOST_JOINED = 4
_LAST_LANES = 4  # which are added one by one
_TERMS_OF_A_CHAIN = 4  # at least, to repay adding it to the others


def joined(plan: Plan, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Give reductions over the same ranges one stage, and list the stages that now have loops."""
    made, rest, s = [], list(tensors), plan.schedule
    while rest:
        group = rest[:1]
        for x in rest[1:]:
            group += [] if len(group) == _MOST_JOINED or s.why_apart([s[y] for y in (*group, x)]) else [x]
        made.append(plan.compute_together(group) if group[1:] else group[0])
        for x in group if group[1:] else []:
            plan[x].compute_inline()
        rest = [x for x in rest if x not in group]
    return made


def by_lanes(plan: Plan, stages: Sequence[Stored], machine: Machine) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Factor each reduction along rows into one for each lane, and then for fewer. Yield those with it."""
    for stage in stages:
        run, lanes, tensor = run_of(stage), machine.vector_bits // stage.bits, stage.tensor
        if not run or (length := math.prod(stage.extents[x] for x in run)) < lanes:
            continue
        vectors = 1
        while vectors < _CHAINS // 2 and length >= 2 * vectors * lanes * _TERMS_OF_A_CHAIN:
            vectors *= 2
        parts = [plan.rfactor(tensor, plan[tensor].split(plan[tensor].fused(run), vectors * lanes)[1], -1)]
        for fewer in (x for x in dict.fromkeys([lanes, min(lanes, _LAST_LANES)]) if x < vectors * lanes):
            parts.append(plan.rfactor(tensor, plan[tensor].split(plan[tensor].op.reduce_axis[0], fewer)[1], -1))
        yield tensor, parts


def across_rows(
    plan: Plan, tensor: Tensor, machine: Machine, steps: Sequence[IterVar] = (), terms: Sequence[IterVar] = ()
) -> None:
    """Keep a tile of results along the last axis in registers. Its reduce loops may be split: `steps` come early."""
    stage = described(plan, tensor)
    *rows, last = stage.op.axis
    width = machine.vector_bits // stage.bits * max(_CHAINS // len(stage.op.body), 2)
    if stage.extents[last] > width:
        tiles, last = plan[tensor].split(last, width)
        rows.append(tiles)
    plan[tensor].reorder(*rows[:1], *steps, *rows[1:], *(terms or stage.op.reduce_axis), last)
    plan[tensor].vectorize(last)


def is_across_rows(stage: Stored) -> bool:
    return bool(stage.op.axis) and {x.stride(stage.op.axis[-1]) for x in stage.accesses} - {0} == {1}
