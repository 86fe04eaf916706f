"""Schedules for CUDA and OpenCL. Copy one and change it: they use nothing but the ordinary primitives.

In both, a block computes a tile of the output. It walks the reduction in steps: its threads fetch a slice of each
operand into shared memory together, and then each thread adds to a small tile of sums in its own registers. A block
has at most 256 threads, which every device allows.
"""

from __future__ import annotations

import math
from typing import Any

from tex.schedule.schedule import Schedule
from tex.schedule.stage import Stage
from tex.te.declare import thread_axis
from tex.topi.convolution import conv2d_nchw
from tex.topi.graphs import accumulator, ceil_div, estimate, even_tile, prepare
from tex.topi.plain import for_gpu

__all__ = ["conv2d_nchw", "schedule_conv2d_nchw", "schedule_matmul"]  # TVM has the operator here too

schedule_injective = schedule_elemwise = schedule_broadcast = schedule_reduce = schedule_softmax = for_gpu

_ENOUGH_BLOCKS = 256  # to keep a large GPU busy


def _fetch_together(stage: Stage, **threads: int) -> None:
    """Deal a shared stage's elements out to the block's threads, neighbours to neighbours."""
    rest = stage.fuse(*stage.op.axis)
    for axis, count in threads.items():
        rest, thread = stage.split(rest, count)
        stage.bind(thread, thread_axis(f"threadIdx.{axis}"))
    stage.unroll(rest)


def schedule_matmul(outs: Any) -> Schedule:
    """16 × 16 threads, each with one or four patches of 4 × 4 sums."""
    graph = prepare(outs, "matmul")
    s, out = graph.schedule, graph.output
    height, width = map(estimate, out.shape)
    patches = 2 if ceil_div(height, 128) * ceil_div(width, 128) >= _ENOUGH_BLOCKS else 1
    sums = accumulator(graph)

    # Virtual threads set a thread's patches apart, so that neighbouring threads read neighbouring shared memory.
    i, j = s[out].op.axis
    i_block, j_block, i, j = s[out].tile(i, j, 64 * patches, 64 * patches)
    i_patch, j_patch, i, j = s[out].tile(i, j, 64, 64)
    i_thread, j_thread, i, j = s[out].tile(i, j, 4, 4)
    s[out].bind(s[out].fuse(i_block, j_block), thread_axis("blockIdx.x"))
    s[out].bind(i_patch, thread_axis("vthread", name="vy"))
    s[out].bind(j_patch, thread_axis("vthread", name="vx"))
    s[out].bind(i_thread, thread_axis("threadIdx.y"))
    s[out].bind(j_thread, thread_axis("threadIdx.x"))

    s[sums].compute_at(s[out], j_thread)
    step, k = s[sums].split(s[sums].op.reduce_axis[0], 64 // max(graph.core.dtype.itemsize, 4))
    s[sums].reorder(step, k, *s[sums].op.axis)
    s[sums].unroll(k)

    for operand in dict.fromkeys(graph.operands):
        shared = s.cache_read(operand, "shared", [sums])
        s[shared].compute_at(s[sums], step)
        _fetch_together(s[shared], x=16, y=16)
    return s


def schedule_conv2d_nchw(outs: Any) -> Schedule:
    """A direct convolution. Threads stand side by side along a row, and each has a few rows of a few filters."""
    graph = prepare(outs, "conv2d_nchw")
    s, out, (image, weights) = graph.schedule, graph.output, graph.operands
    batch, filters, height, width = (estimate(extent, 64) for extent in out.shape)
    taps, groups = math.prod(estimate(extent, 3) for extent in weights.shape[2:]), graph.attrs["groups"]
    most_filters = 32 if taps <= 49 else 8
    filter_tile = even_tile(filters, most_filters, 4) if groups == 1 else math.gcd(most_filters, filters // groups)
    threads_x, threads_z = even_tile(width, 16), ceil_div(filter_tile, 4)
    threads_y = even_tile(height, max(2, 8 // threads_z))
    blocks = batch * ceil_div(filters, filter_tile) * ceil_div(height, threads_y) * ceil_div(width, threads_x)
    rows = even_tile(ceil_div(height, threads_y), min(4, ceil_div(blocks, _ENOUGH_BLOCKS)))
    sums = accumulator(graph)

    n, f, y, x = s[out].op.axis
    f_block, f = s[out].split(f, filter_tile)
    y_block, x_block, y, x_thread = s[out].tile(y, x, threads_y * rows, threads_x)
    f_thread, f = s[out].split(f, nparts=threads_z)
    y_thread, y = s[out].split(y, nparts=threads_y)
    s[out].reorder(f_block, n, y_block, x_block, f_thread, y_thread, x_thread, f, y)
    s[out].bind(f_block, thread_axis("blockIdx.y"))
    s[out].bind(s[out].fuse(n, y_block, x_block), thread_axis("blockIdx.x"))
    s[out].bind(f_thread, thread_axis("threadIdx.z"))
    s[out].bind(y_thread, thread_axis("threadIdx.y"))
    s[out].bind(x_thread, thread_axis("threadIdx.x"))

    s[sums].compute_at(s[out], x_thread)
    rc, ry, rx = s[sums].op.reduce_axis
    spread = math.prod(estimate(stride, 2) for stride in graph.attrs["strides"])
    step, rc = s[sums].split(rc, max(1, min(16 // spread, 72 // taps)))
    s[sums].reorder(step, rc, ry, rx, *s[sums].op.axis)
    s[sums].unroll(ry)
    s[sums].unroll(rx)

    for operand in (image, weights):
        shared = s.cache_read(operand, "shared", [sums])
        s[shared].compute_at(s[sums], step)
        _fetch_together(s[shared], x=threads_x, y=threads_y, z=threads_z)
    return s
