"""Kernels in which each thread computes a few neighbouring elements by itself."""

from __future__ import annotations

from tex.autoschedule.common.graph import Stored
from tex.autoschedule.common.plan import Plan, PlannedStage
from tex.autoschedule.gpu.blocks import THREADS
from tex.autoschedule.gpu.strides import WIDEST, count, widest_element
from tex.base.chips import WARP, Chip
from tex.tir.axis import IterVar

_BUSY = 1 / 8  # of the threads that a chip holds, which are enough if each moves 16 bytes at a time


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


def schedule_one_by_one(plan: Plan, chip: Chip, anchor: Stored, out: Stored) -> None:
    """Give each element a thread, which runs the loops of a reduction as they are written."""
    sums = plan.cache_write(out.tensor, "local", wide=True) if anchor is out else anchor.tensor
    stage = plan[out.tensor]
    thread = bind_threads(stage, stage.fuse(*out.op.axis), block_size(plan, out, chip, count(out, out.op.axis)))
    plan[sums].compute_at(out.tensor, thread)
