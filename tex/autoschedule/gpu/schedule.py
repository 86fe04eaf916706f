"""Schedules for GPUs. Sweeps go first, then contractions, the stages that share rows, and each stage that is left."""

from __future__ import annotations

from collections.abc import Collection

from tex.autoschedule.common.epilogues import find_anchors
from tex.autoschedule.common.graph import Stored, inline_cheap_stages, unplaced_stages
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.gpu.contractions import schedule_contraction
from tex.autoschedule.gpu.elementwise import schedule_elementwise, schedule_one_by_one, schedule_small_results
from tex.autoschedule.gpu.patches import follows, has_reuse, schedule_patches, split_among_threads
from tex.autoschedule.gpu.reductions import (
    can_share_terms,
    ragged_axis,
    runs_along_terms,
    schedule_across_results,
    schedule_along_terms,
    schedule_ragged,
    split_over_blocks,
)
from tex.autoschedule.gpu.rows import find_rows, schedule_rows
from tex.autoschedule.gpu.strides import count
from tex.autoschedule.gpu.sweeps.few_rows import schedule_few_rows
from tex.autoschedule.gpu.sweeps.schedule import schedule_sweeps
from tex.autoschedule.gpu.sweeps.slabs import BESIDE_A_SLAB
from tex.autoschedule.gpu.sweeps.weighted import schedule_few_weights
from tex.autoschedule.gpu.traffic import (
    inline_copies,
    inline_what_is_cheaper_to_repeat,
    join_partial_results,
    join_passes,
    join_searches,
    join_statistics,
)
from tex.autoschedule.gpu.transposes import find_transposed, schedule_transposed
from tex.autoschedule.scans.gpu import carry_scans
from tex.base.chips import Chip
from tex.te.fallbacks import is_fallback
from tex.te.tensor import Operation

_FEW_TERMS = 16


def schedule_for_gpu(plan: Plan, chip: Chip) -> None:
    stages, slabs = schedule_sweeps(plan, chip, carry_scans(plan, inline_cheap_stages(plan), chip))
    stages = schedule_few_rows(plan, chip, stages)
    _schedule_contractions(plan, chip, schedule_few_weights(plan, chip, stages), slabs)
    _schedule_rows(plan, chip, join_statistics(plan, chip, inline_copies(plan)))
    _split_reductions(plan, chip, join_searches(plan, inline_what_is_cheaper_to_repeat(plan)))
    _schedule_the_rest(plan, chip, schedule_small_results(plan, chip, join_passes(plan, unplaced_stages(plan))))


def _schedule_contractions(plan: Plan, chip: Chip, stages: list[Stored], slabs: Collection[Operation]) -> None:
    anchors, done = find_anchors(stages), set[Stored]()
    for out in (x for x in reversed(stages) if x not in done and not is_fallback(x.op)):
        plan.paragraph()
        done.add(anchor := anchors.get(out, out))
        others, most_scratch = [x for x in stages if x not in anchors], BESIDE_A_SLAB if out.origin in slabs else None
        done.update(schedule_contraction(plan, chip, anchor, out, others, most_scratch) or ())


def _schedule_rows(plan: Plan, chip: Chip, stages: list[Stored]) -> None:
    done = set[Stored]()
    for root in (x for x in reversed(stages) if x not in done):
        if (rows := find_rows(chip, root, stages)) is not None:
            plan.paragraph()
            schedule_rows(plan, chip, rows)
            done.update(rows.cuts)


def _split_reductions(plan: Plan, chip: Chip, stages: list[Stored]) -> None:
    plan.paragraph()
    whole = [x for x in stages if can_share_terms(x) and x.is_whole and not x.calls_out]
    for stage in filter(has_reuse, whole):
        split_among_threads(plan, chip, stage)
    partial = (split_over_blocks(plan, chip, x) for x in whole if not has_reuse(x))
    join_partial_results(plan, [x for x in partial if x is not None])


def _takes_patches(stage: Stored) -> bool:
    if stage.op.reduction is None or not stage.is_regular or not stage.is_whole or stage.calls_out:
        return False
    is_short = count(stage, stage.op.reduce_axis) <= _FEW_TERMS and not runs_along_terms(stage)
    return stage.tensor.dtype.lanes == 1 and (has_reuse(stage) or is_short)


def _schedule_the_rest(plan: Plan, chip: Chip, stages: list[Stored]) -> None:
    anchors, done = find_anchors(stages), set[Stored]()
    for out in (x for x in reversed(stages) if x not in done):
        plan.paragraph()
        sums = [out] if out.op.reduce_axis else [x for x in stages if follows(x, out)]
        sums = [x for x in sums if _takes_patches(x)]
        if not all(is_fallback(x.op) for x in sums):
            schedule_patches(plan, chip, out, sums)
            done.update(sums)
            continue
        done.add(anchor := anchors.get(out, out))
        if anchor.op.reduction is None:
            if (transposed := find_transposed(out)) is not None:
                schedule_transposed(plan, out, transposed)
            else:
                schedule_elementwise(plan, chip, out)
        elif can_share_terms(anchor) and runs_along_terms(anchor):
            schedule_along_terms(plan, chip, anchor, out)
        elif can_share_terms(anchor) and anchor.is_whole:
            schedule_across_results(plan, chip, anchor, out)
        elif (ragged := ragged_axis(anchor)) is not None:
            schedule_ragged(plan, chip, anchor, out, ragged)
        else:
            schedule_one_by_one(plan, chip, anchor, out)
