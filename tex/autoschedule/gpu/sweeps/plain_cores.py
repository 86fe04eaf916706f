"""A sweep on plain cores, for any types, algebra and GPU. Each thread has a few whole rows.

So a row's reductions need no other thread, and all threads of a warp read the same element of a column's operand.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from tex.autoschedule.common.sweeps import length
from tex.autoschedule.gpu.blocks import fetch_together
from tex.autoschedule.gpu.sweeps.jobs import Job, Tiling, is_constant
from tex.autoschedule.gpu.sweeps.kernel import COLUMN, ROW, Kernel, Operand, Place, innermost
from tex.base.chips import WARP, Chip
from tex.te.tensor import Tensor
from tex.tir.axis import IterVar
from tex.tir.gpu.layouts import CHUNK_BYTES

_MOST_WORDS = 176  # of a thread's 255 registers, for its sums and its tile
_WIDEST = 288  # words of one row, of which some then lie in the cache
_DEEPEST = 256  # terms of a large reduction, from which stored products are much quicker
_FEW = 8  # features, which are unrolled, and of which a thread keeps its rows' in registers
_UNROLLED_TERMS = 4
_MOST_SHARED = 100 << 10  # bytes, which leave room for a second block
_PATCHES = (4, 8), (2, 16), (2, 8), (1, 16), (1, 8)  # the rows and the columns of a thread
_TILINGS = [Tiling(threads * rows, columns, threads) for threads in (128, 64, 32) for rows, columns in _PATCHES]


def depth_of(job: Job) -> int:
    """Count the terms that all large reductions take for one element."""
    return sum(
        math.prod(length(x.dom.extent) for x in stage.op.reduce_axis) for stage in job.large if stage.op.reduce_axis
    )


def find_tilings(chip: Chip, job: Job, may_spill: bool) -> list[Tiling]:
    """List the tilings that fit. Those that fill the chip come first, and among them those with the most rows."""
    axes = [x for sink in job.sinks for x in job.space.own_axes(sink)] + [
        x for y in job.large for x in y.op.reduce_axis
    ]
    products = sum(bool(x.op.reduce_axis) for x in job.large)
    if not all(map(is_constant, axes)) or depth_of(job) > _DEEPEST * max(products, 1):
        return []
    word = max(x.bits for x in (*job.large, *job.sinks)) // 32 or 1
    width, depth = sum(map(job.width, job.sinks)), depth_of(job)

    def fits(tiling: Tiling) -> bool:
        words = word * tiling.rows // tiling.threads * (width + tiling.columns * (products + 1))
        shared = (
            4
            * word
            * (
                (tiling.rows * (depth > _FEW) + 2 * tiling.columns) * (depth + 4 * products)
                + 2 * tiling.columns * width
            )
        )
        is_last_resort = may_spill and tiling[:2] == (tiling.threads, 8) and words <= _WIDEST
        return (
            (words <= _MOST_WORDS or is_last_resort)
            and shared <= min(chip.shared_bytes, _MOST_SHARED)
            and tiling.threads <= chip.block_threads
        )

    def merit(tiling: Tiling) -> float:
        can_split = job.may_split_columns and not job.is_chain and tiling.rows <= job.size(job.rows)
        return (1 if can_split else min(job.blocks(tiling) / chip.processors, 1)) * (tiling.threads > WARP)

    return sorted(filter(fits, _TILINGS), key=lambda x: -merit(x))


def on_plain_cores(kernel: Kernel) -> None:
    plan, tiling, leader = kernel.plan, kernel.tiling, kernel.roots[-1]
    for root in kernel.roots:
        stage, (block, row, features) = plan[root], kernel.in_blocks(root)
        thread, row = stage.split(row, tiling.rows // tiling.threads)
        stage.bind(thread, "threadIdx.x")
        for loop in (row, *features):
            stage.unroll(loop)
    for root in kernel.roots[:-1]:
        plan[root].compute_with(leader, thread)
    tile, columns = kernel.in_tiles((leader, thread))
    steps = {}
    for tensor in (*kernel.inside, *kernel.members):
        column = columns[tensor] if tensor in columns else kernel.axis(tensor, COLUMN)
        steps[tensor] = _inner_loops(kernel, tensor, [] if column is None else [column])
    for operand in [x for x in kernel.operands() if x.has(ROW) != x.has(COLUMN)]:
        plan.paragraph()
        if operand.has(COLUMN):
            stage = plan[plan.cache_read(operand.tensor, "shared", operand.readers, indirect=True)]
            stage.compute_at(*tile)
            fetch_together(stage, 1, {"threadIdx.x": tiling.threads})
        elif _features_of(kernel, operand) > _FEW:
            _share_rows(kernel, operand, (leader, block), steps)
        else:
            stage = plan[plan.cache_read(operand.tensor, "local", operand.readers, indirect=True)]
            stage.compute_at(leader, thread)
            for loop in stage.op.axis:
                stage.unroll(loop)


def _share_rows(kernel: Kernel, operand: Operand, block: Place, steps: Mapping[Tensor, IterVar | None]) -> None:
    """Keep a block's rows in shared memory. Those of each thread lie together, and start a chunk after its neighbour's.

    So the threads of a warp take different banks as they each read a chunk, for a step of their terms.
    """
    plan, tiling, rows = kernel.plan, kernel.tiling, operand.dimension(ROW)
    stage = copy = plan[plan.cache_read(operand.tensor, "shared", operand.readers, indirect=True)]
    lanes, each = max(CHUNK_BYTES // operand.tensor.dtype.itemsize, 1), tiling.rows // tiling.threads
    has_rows_first = rows < operand.tensor.ndim - 1
    for reader in operand.readers if has_rows_first else ():
        if (step := steps.get(reader)) is not None:
            own = plan[plan.cache_read(copy.tensor, "local", [reader], indirect=True)]
            own.compute_at(reader, step)
            own.unroll(own.op.axis[rows])
            own.vectorize(own.op.axis[-1])
    if has_rows_first and each > 1:
        copy.split(copy.op.axis[rows], each)
        stage = plan[plan.cache_write(copy.tensor, "shared")]
        copy.compute_inline()
    stage.compute_at(*block)
    if has_rows_first:
        stage.storage_align(stage.op.axis[rows], 2 * lanes, lanes)
    fetch_together(stage, 1, {"threadIdx.x": tiling.threads})


def _inner_loops(kernel: Kernel, tensor: Tensor, columns: list[IterVar]) -> IterVar | None:
    """Unroll a stage over a thread's tile, so that its arrays are registers. Return its loop over steps, if any."""
    stage, rows, features = kernel.plan[tensor], kernel.axes(tensor, [ROW]), kernel.axes(tensor, kernel.features)
    step = None
    if tensor not in kernel.large or not features:
        order = [*columns, *features, *rows]
        innermost(kernel.plan, tensor, order)
    elif math.prod(length(x.dom.extent) for x in features) <= _FEW:
        innermost(kernel.plan, tensor, order := [*columns, *rows, *features])
    else:
        step, k = stage.split(features[-1], _UNROLLED_TERMS)
        innermost(kernel.plan, tensor, [*features[:-1], step, *(order := [*columns, k, *rows])])
    for loop in order:
        stage.unroll(loop)
    return step


def _features_of(kernel: Kernel, operand: Operand) -> int:
    """Count the elements of an operand that one row needs."""
    moving = [x for x in kernel.features if operand.has(x)]
    return max(math.prod(length(x.dom.extent) for x in kernel.axes(reader, moving)) for reader in operand.readers)
