"""Kernels in which each thread computes a few neighbouring elements by itself."""

from __future__ import annotations

from tex.autoschedule.common.graph import Stored, unplaced_stages
from tex.autoschedule.common.plan import Plan, PlannedStage
from tex.autoschedule.gpu.blocks import THREADS
from tex.autoschedule.gpu.strides import WIDEST, count, is_fixed, widest_element
from tex.base.chips import WARP, Chip
from tex.tir.axis import IterVar

_BUSY = 1 / 8  # of the threads that a chip holds, which are enough if each moves 16 bytes at a time
_SMALL, _FEW_TERMS = 1 << 16, 64  # steps of a stage, and of a thread, that take less time than a launch
_MOST_ARRAYS = 8  # of a kernel, which every device allows


def block_size(plan: Plan, out: Stored, chip: Chip, threads: int) -> int:
    """Choose the size of the blocks for so many threads in all, such that every multiprocessor gets some."""
    pick = next((x for x in (THREADS, 128, 64) if threads >= 2 * x * chip.processors), 64)
    return plan.choose(out.tensor, "threads", pick, [WARP, 64, 128, THREADS])


def bind_threads(stage: PlannedStage, loop: IterVar, threads: int) -> IterVar:
    """Give each iteration of a loop a thread of its own, and return the loop over a block's threads."""
    block, thread = stage.split(loop, threads)
    stage.bind(block, "blockIdx.x")
    stage.bind(thread, "threadIdx.x")
    return thread


def schedule_elementwise(plan: Plan, chip: Chip, out: Stored) -> None:
    """Give each thread 16 bytes of a stage. Its reads are as wide if they are aligned, and else in flight together."""
    stage, elements = plan[out.tensor], count(out, out.op.axis)
    loop = stage.fuse(*out.op.axis)
    lanes = 1 if out.calls_out or out.tensor.dtype.lanes > 1 else WIDEST // widest_element(out)
    if lanes > 1 and plan.choose(out.tensor, "wide", elements >= _BUSY * chip.threads, [True, False]):
        loop, vector = stage.split(loop, lanes)
        stage.vectorize(vector)
        elements //= lanes
    bind_threads(stage, loop, block_size(plan, out, chip, elements))


def _is_small(x: Stored) -> bool:
    is_plain = len(x.op.body) == 1 and x.is_whole and not x.calls_out and is_fixed(x.op.root_axes)
    return is_plain and all(map(int, x.op.shape)) and x.steps <= _SMALL and x.num_terms <= _FEW_TERMS


def _share_a_launch(group: list[Stored]) -> bool:
    arrays = {x.tensor for stage in group for x in stage.accesses} | {x.tensor for x in group}
    return len({tuple(map(int, x.op.shape)) for x in group}) == 1 and len(arrays) <= _MOST_ARRAYS


def schedule_small_results(plan: Plan, chip: Chip, stages: list[Stored]) -> list[Stored]:
    """Give the small results of one shape, such as a norm's two gradients, one launch. Return the other stages."""
    read = {x.op for stage in plan.schedule.stages for x in stage.input_tensors}
    groups: list[list[Stored]] = []
    for x in (x for x in stages if x.origin not in read and _is_small(x)):
        if any(y.op.reduction is not None and y.only_reader is x for y in stages):  # whose kernel it joins
            continue
        if (group := next((own for own in groups if _share_a_launch([*own, x])), None)) is None:
            groups.append(group := [])
        group.append(x)
    groups = [x for x in groups if len(x) > 1]
    for *others, leader in groups:
        plan.paragraph()
        threads, loops = block_size(plan, leader, chip, count(leader, leader.op.axis)), {}
        for x in (*others, leader):
            sums = plan.cache_write(x.tensor, "local", wide=True) if x.op.reduction is not None else None
            loops[x] = bind_threads(plan[x.tensor], plan[x.tensor].fuse(*plan[x.tensor].op.axis), threads)
            if sums is not None:
                plan[sums].compute_at(x.tensor, loops[x])
        for x in others:
            plan[x.tensor].compute_with(leader.tensor, loops[leader])
    return unplaced_stages(plan) if groups else stages


def schedule_one_by_one(plan: Plan, chip: Chip, anchor: Stored, out: Stored) -> None:
    """Give each element a thread, which runs the loops of a reduction as they are written."""
    sums = plan.cache_write(out.tensor, "local", wide=True) if anchor is out else anchor.tensor
    stage = plan[out.tensor]
    thread = bind_threads(stage, stage.fuse(*out.op.axis), block_size(plan, out, chip, count(out, out.op.axis)))
    plan[sums].compute_at(out.tensor, thread)
