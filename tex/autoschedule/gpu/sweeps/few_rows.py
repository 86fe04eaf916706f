"""A chain over a few long rows, as in a step of decoding. It takes the split form, so that its tiles fill the chip.

for each tile of each row, a warp:      the tile's maximum, its weights in shared memory, and its part of each sum
for each result, a team:                the parts, corrected and added up, and the stage after them

Rows that share their values, as some heads do, go to the same warp, so that the values are read once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from tex.autoschedule.common.graph import Stored, ceil_div, unplaced_stages
from tex.autoschedule.common.paces import pace
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.common.sweeps import length
from tex.autoschedule.gpu.blocks import fetch_together
from tex.autoschedule.gpu.reductions import IN_FLIGHT, Team, bind_rows, can_share_terms
from tex.autoschedule.gpu.strides import aligned_lanes, are_foreseen, count, is_fixed, largest_reads, power_of_two
from tex.base.chips import WARP, Chip
from tex.errors import ScheduleError
from tex.schedule.chains.links import Links
from tex.te.tensor import Tensor
from tex.tir.api.reduction import plain_reducer
from tex.tir.expr import Max, Min
from tex.tir.node import are_same

_LEAST_TERMS = 1024
_LEAST_WIDTH, _MOST_WIDTH = WARP, 256  # of a row's results
_MOST_TOGETHER = 4  # rows, for which plain cores keep up with memory
_TILES = 256, 128, 64, 32
_WARPS, _WORDS_IN_FLIGHT = 12, 32  # on each multiprocessor, and in each thread, which keep memory busy
_ACROSS = 8  # results of a block, which fill a sector


class _Chain(NamedTuple):
    """An extremum and the reductions that follow it. The last has one more axis, along which its values lie."""

    stages: list[Stored]
    together: list[int]  # along each axis of the rows, how many share their values


def schedule_few_rows(plan: Plan, chip: Chip, stages: list[Stored]) -> list[Stored]:
    """Schedule such chains, and return the stages that are left."""
    for origin in [x.origin for x in stages if _may_start(x)]:
        first = next((x for x in stages if x.origin is origin), None)
        if first is None or (chain := _chain_from(plan, first, stages)) is None:
            continue
        anchor, groups = chain.stages[-1].tensor, count(first, first.op.axis) // math.prod(chain.together)
        if groups < chip.processors and plan.choose(anchor, "few_rows", True, [False]):
            terms = length(first.op.reduce_axis[0].dom.extent)
            pick = next((x for x in _TILES if groups * terms >= x * _WARPS * chip.processors), _TILES[-2])
            plan.paragraph()
            parts = _schedule_tiles(plan, chain, plan.choose(anchor, "terms_of_a_warp", pick, _TILES))
            plan.paragraph()
            _schedule_totals(plan, chain, parts)
            stages = unplaced_stages(plan)
    return stages


def _is_plain(stage: Stored) -> bool:
    has_one_axis = len(stage.op.reduce_axis) == len(stage.op.body) == 1
    return has_one_axis and can_share_terms(stage) and stage.is_whole and not stage.calls_out


def _may_start(stage: Stored) -> bool:
    if (whole := stage.op.reduction) is None or not _is_plain(stage) or not whole.dtype.is_float:
        return False
    is_long = are_foreseen(stage.op.axis) and length(whole.axis[0].dom.extent) >= _LEAST_TERMS
    return is_long and plain_reducer(whole.combiner) in (Max, Min)


def _chain_from(plan: Plan, first: Stored, stages: Sequence[Stored]) -> _Chain | None:
    """Find the reductions that need an extremum, if nothing else needs the steps between them."""
    reached, rows = [first], first.op.shape
    for stage in reached:
        if stage is first or stage.op.reduction is None:
            reached += (x for x in stage.readers if x not in reached)
    sums = [x for x in stages if x in reached[1:] and x.op.reduction is not None]
    wide = [x for x in sums if len(x.op.axis) > len(rows)]
    are_alike = all(_is_plain(x) and are_same(x.op.shape[: len(rows)], rows) for x in sums)
    is_stored = any(x.is_result and x.steps >= first.steps for x in reached if x.op.reduction is None)
    if not are_alike or is_stored or [len(x.op.axis) for x in wide] != [len(rows) + 1]:
        return None
    (last,), feature = wide, wide[0].op.axis[-1]
    values = next((x for x in largest_reads(last) if x.stride(feature) == 1), None)
    if values is None or not is_fixed([feature]) or not _LEAST_WIDTH <= last.extents[feature] <= _MOST_WIDTH:
        return None
    together = [pace(values, x).period if values.depends_on(x) else last.extents[x] for x in last.op.axis[:-1]]
    chain = [first, *(x for x in sums if x is not last), last]
    with suppress(ScheduleError):
        Links([plan.schedule[x.tensor] for x in stages if x in chain], plan.schedule.stages)
        return _Chain(chain, together) if math.prod(together) <= _MOST_TOGETHER else None
    return None


def _schedule_tiles(plan: Plan, chain: _Chain, tile: int) -> list[Tensor]:
    """Make the kernel that gives each tile its own results, and return those."""
    s, last, team = plan.schedule, chain.stages[-1], Team(WARP, 1)
    *_, leader = parts = plan.chain([x.tensor for x in chain.stages], tile, True)
    inside = [x.origin_op.output(0) for x in s.stages if x.attach_stage is s[leader]]
    sums = plan.cache_write(leader, "local", wide=True)
    width = last.extents[last.op.axis[-1]]
    lanes = min(aligned_lanes(last, last.op.axis[-1:]), power_of_two(width / WARP))
    each = lanes * ceil_div(width, lanes * WARP)  # results of a thread in each row
    for part in parts:
        stage = plan[part]
        tiles, *rows = stage.op.axis[: len(chain.together) + 1]
        cuts = [stage.split(x, n) if n > 1 else (x,) for x, n in zip(rows, chain.together, strict=True)]
        outer, inner = [*(x[0] for x in cuts), tiles], [y for x in cuts for y in x[1:]]
        if part is leader:
            thread, own = stage.split(stage.op.axis[-1], each)
            stage.reorder(*outer, thread, *inner, own)
            stage.bind(thread, "threadIdx.x")
            stage.vectorize(own)
        else:
            stage.reorder(*outer, *inner)
        stage.bind(block := stage.fused(outer), "blockIdx.x")
        for loop in (*inner, *(team.deal(stage, k)[0] for k in stage.op.reduce_axis)):
            stage.unroll(loop)
    for part in parts[:-1]:
        plan[part].compute_with(leader, block)
    for stage in map(plan.__getitem__, inside):
        stage.compute_at(leader, block)
        if stage.op.shape[-1] is not last.op.reduce_axis[0].dom.extent or stage.op.reduce_axis:
            for loop in (*stage.op.axis, *(team.deal(stage, k)[0] for k in stage.op.reduce_axis)):
                stage.unroll(loop)
        else:
            stage.set_scope("shared")
            fetch_together(stage, 1, {"threadIdx.x": WARP})
    stage, words = plan[sums], each * largest_reads(last)[0].tensor.dtype.itemsize / 4
    stage.compute_at(leader, thread)
    step, k = stage.split(stage.op.reduce_axis[0], min(power_of_two(_WORDS_IN_FLIGHT / words), 4 * IN_FLIGHT))
    stage.reorder(step, k, *stage.op.axis)
    for loop in (k, *stage.op.axis[:-1]):
        stage.unroll(loop)
    stage.vectorize(stage.op.axis[-1])
    return parts


def _schedule_totals(plan: Plan, chain: _Chain, parts: Sequence[Tensor]) -> None:
    """Add the parts up in one kernel, if one elementwise stage takes all the totals. Otherwise leave them."""
    for stage in (x for x in chain.stages if not x.is_result):
        plan[stage.tensor].compute_inline()
    totals = [x for x in unplaced_stages(plan) if any(y.tensor in parts for y in x.accesses)]
    out, *others = dict.fromkeys(y for x in totals for y in x.readers if y not in totals)
    is_as_large = count(out, out.op.axis) == count(chain.stages[-1], chain.stages[-1].op.axis)
    is_simple = out.op.reduction is None and out.is_whole and not out.calls_out
    if others or not is_simple or not is_as_large or any(x.is_result for x in totals):
        return
    team, root = Team(WARP, 1, "threadIdx.y"), plan[out.tensor]
    element = bind_rows(root, root.fuse(*root.op.axis), team, _ACROSS)
    for total in (plan[x.tensor] for x in totals):
        total.compute_at(out.tensor, element)
        total.unroll(total.split(team.deal(total, total.op.reduce_axis[0])[0], IN_FLIGHT)[1])
