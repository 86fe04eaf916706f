"""Schedules for GPUs. Copy one and change it: they use nothing but the ordinary primitives.

In each, a block computes a tile of the output. It walks the reduction in steps: its threads fetch a slice of each
operand into shared memory together, and then each thread adds to a small tile of sums in its own registers. A block
has at most 256 threads, which every device allows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import wraps
from typing import NamedTuple

from tex.autoschedule.common.graph import ceil_div
from tex.base.chips import ANY_CHIP
from tex.schedule.schedule import Schedule, TensorsOrOps, create_schedule
from tex.schedule.stage import Stage
from tex.te.declare import thread_axis
from tex.te.tensor import Tensor
from tex.topi.schedules.automatic import NAMES, for_gpu, for_tensor_cores
from tex.topi.schedules.fused import FusedProduct, estimate, even_tile, fuse

__all__ = [
    "schedule_conv2d_nchw",
    "schedule_conv2d_nchw_implicit_gemm",
    "schedule_conv2d_nchw_tensorcore",
    "schedule_matmul",
    "schedule_matmul_tensorcore",
]

globals().update(dict.fromkeys(NAMES, for_gpu))

_Scheduler = Callable[[TensorsOrOps], Schedule]

_PATCH_BYTES = 16 << 10  # of input, in one step of a convolution
_STEP_WEIGHTS = 1152  # likewise: two channels of 64 filters of 3 × 3
# The most filters and rows of a thread, and threads of a block, from the best to the last resort.
_CONV2D_TILES = (8, 8, 256), (4, 8, 256), (4, 4, 256), (4, 2, 256), (4, 2, 128), (4, 1, 64)


def _unless_in_a_library(schedule: _Scheduler) -> _Scheduler:
    """Leave a graph to the automatic scheduler if `-libs` has sent its product to a library."""

    @wraps(schedule)
    def chosen(outs: TensorsOrOps) -> Schedule:
        is_gone = any(stage.op.tag == "library" for stage in create_schedule(outs).stages)
        return for_gpu(outs) if is_gone else schedule(outs)

    return chosen


def _interleaved_copy(s: Schedule, tensor: Tensor, reader: Tensor, rows: int) -> Tensor:
    """Add a shared copy that holds [i, k] at [i // rows, k, i % rows], so that one wide load reads several rows.

    `cache_read` keeps a tensor's layout, but `cache_write` takes that of the loops. So read, reorder, and write.
    """
    copy = s.cache_read(tensor, "shared", [reader])
    first, *others = s[copy].op.axis
    outer, inner = s[copy].split(first, rows)
    s[copy].reorder(outer, *others, inner)
    interleaved = s.cache_write(copy, "shared")
    s[copy].compute_inline()
    return interleaved


def _fetch_together(stage: Stage, threads: int, outer_axes: int = 0, slice_size: int = 0) -> None:
    """Deal a shared stage's elements out to the block's threads, neighbours to neighbours.

    The axes after the first `outer_axes` make a slice. A thread has the same place in each, so it finds that once.
    """
    place = stage.fuse(*stage.op.axis[outer_axes:])
    if outer_axes:
        slices = stage.fuse(*stage.op.axis[:outer_axes])
        if threads >= 2 * slice_size:
            slices, at_once = stage.split(slices, threads // slice_size)
            place = stage.fuse(at_once, place)
        stage.unroll(slices)
    step, thread = stage.split(place, threads)
    stage.bind(thread, thread_axis("threadIdx.x"))
    stage.unroll(step)


@_unless_in_a_library
def schedule_matmul(outs: TensorsOrOps) -> Schedule:
    """Schedule a matrix product for a GPU, as `tex.jit` would.

    Under a CUDA target it uses tensor cores where they are quicker. Outside any target it suits every GPU.

    Args:
        outs: the result of `matmul`, or the last of the elementwise stages after it.
    """
    return for_gpu(fuse(outs, "matmul").output)


@_unless_in_a_library
def schedule_matmul_tensorcore(outs: TensorsOrOps) -> Schedule:
    """Schedule a matrix product for NVIDIA's tensor cores.

    Args:
        outs: the result of `matmul`, or the last of the elementwise stages after it.
    """
    return for_tensor_cores(fuse(outs, "matmul").output)


@_unless_in_a_library
def schedule_conv2d_nchw_implicit_gemm(outs: TensorsOrOps) -> Schedule:
    """Schedule a convolution for a GPU as `tex.jit` would, which is as the product of its filters and its windows.

    The windows exist only in shared memory.

    Args:
        outs: the result of `conv2d_nchw`, or the last of the elementwise stages after it.
    """
    return for_gpu(fuse(outs, "conv2d_nchw").output)


@_unless_in_a_library
def schedule_conv2d_nchw_tensorcore(outs: TensorsOrOps) -> Schedule:
    """Schedule a convolution for NVIDIA's tensor cores, as the matrix product of its filters and its windows.

    Args:
        outs: the result of `conv2d_nchw`, or the last of the elementwise stages after it.
    """
    return for_tensor_cores(fuse(outs, "conv2d_nchw").output)


class _Tiles(NamedTuple):
    filters: int  # of one thread
    rows: int
    threads: tuple[int, int, int, int]  # of one block, along n, f, y and x
    patch: int  # the pixels that a block reads from one channel of one image
    channels: int  # of one step


def _conv2d_tiles(fused: FusedProduct) -> _Tiles:
    """Pick the largest tiles that fit in shared memory and still make enough blocks."""
    image, weights = fused.operands
    batch, filters, height, width = shape = list(map(estimate, fused.output.shape, (1, 64, 64, 64)))
    stride_y, stride_x = (estimate(stride, 2) for stride in fused.attrs["strides"])
    reach_y, reach_x = (estimate(reach, 3) for reach in fused.attrs["reach"])
    filter_area, groups = math.prod(estimate(extent, 3) for extent in weights.shape[2:]), fused.attrs["groups"]
    room = _PATCH_BYTES // image.dtype.itemsize

    for most_filters, most_rows, most_threads in _CONV2D_TILES:
        most = 8 * most_filters if filter_area <= 49 else 8
        filter_tile = even_tile(filters, most, most_filters) if groups == 1 else math.gcd(most, filters // groups)
        threads_f, rows = ceil_div(filter_tile, most_filters), even_tile(height, most_rows)
        threads_x = even_tile(width, min(64, most_threads // threads_f))
        threads_y = even_tile(ceil_div(height, rows), most_threads // (threads_f * threads_x))
        threads_n = even_tile(batch, most_threads // (threads_f * threads_x * threads_y))
        patch = ((threads_y * rows - 1) * stride_y + reach_y) * ((threads_x - 1) * stride_x + reach_x)
        blocks = math.prod(map(ceil_div, shape, (threads_n, filter_tile, threads_y * rows, threads_x)))
        if blocks >= ANY_CHIP.processors and threads_n * patch <= room:
            break

    channels = max(1, min(16, _STEP_WEIGHTS // (filter_tile * filter_area), room // (threads_n * patch)))
    channels = min(2 ** int(math.log2(channels)), estimate(weights.shape[1]))  # a power of two seldom leaves a tail
    return _Tiles(filter_tile // threads_f, rows, (threads_n, threads_f, threads_y, threads_x), patch, channels)


@_unless_in_a_library
def schedule_conv2d_nchw(outs: TensorsOrOps) -> Schedule:
    """Schedule a direct convolution for a GPU.

    Threads stand side by side along a row, and each has a few rows of a few filters.

    Args:
        outs: the result of `conv2d_nchw`, or the last of the elementwise stages after it.
    """
    fused = fuse(outs, "conv2d_nchw")
    s, out, (image, weights) = fused.plan.schedule, fused.output, fused.operands
    tiles, filter_area = _conv2d_tiles(fused), math.prod(estimate(extent, 3) for extent in weights.shape[2:])
    threads_n, threads_f, threads_y, threads_x = tiles.threads
    sums = fused.accumulator()

    n, f, y, x = s[out].op.axis
    n_block, f_block, n_thread, f = s[out].tile(n, f, threads_n, threads_f * tiles.filters)
    y_block, x_block, y, x_thread = s[out].tile(y, x, threads_y * tiles.rows, threads_x)
    f_thread, f = s[out].split(f, tiles.filters)
    y_thread, y = s[out].split(y, tiles.rows)
    s[out].reorder(f_block, n_block, y_block, x_block, f_thread, n_thread, y_thread, x_thread, f, y)
    thread = s[out].fuse(f_thread, n_thread, y_thread, x_thread)
    s[out].bind(f_block, thread_axis("blockIdx.y"))
    s[out].bind(s[out].fuse(n_block, y_block, x_block), thread_axis("blockIdx.x"))
    s[out].bind(thread, thread_axis("threadIdx.x"))

    s[sums].compute_at(s[out], thread)
    rc, ry, rx = s[sums].op.reduce_axis
    step, rc = s[sums].split(rc, tiles.channels)
    s[sums].reorder(step, rc, ry, rx, *s[sums].op.axis)
    for axis in (rc, ry, rx) if filter_area <= 9 else (rx,):  # a large filter, unrolled whole, runs out of registers
        s[sums].unroll(axis)

    pixels, filters = s.cache_read(image, "shared", [sums]), _interleaved_copy(s, weights, sums, tiles.filters)
    s[pixels].compute_at(s[sums], step)
    s[filters].compute_at(s[sums], step)
    _fetch_together(s[pixels], math.prod(tiles.threads), 2, tiles.patch)
    _fetch_together(s[filters], math.prod(tiles.threads), 1, tiles.channels * filter_area * tiles.filters)
    return s
