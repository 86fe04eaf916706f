"""Schedules for the CPU. Copy one and change it: they use nothing but the ordinary primitives.

Both keep a tile of sums in vector registers, and feed it from data that stays in the cache. Tile sizes come
from the current target, or else from this machine.
"""

from __future__ import annotations

from tex.autoschedule.common.graph import ceil_div
from tex.dtype import HALVES
from tex.runtime.call.library import num_threads
from tex.schedule.schedule import Schedule, TensorsOrOps, create_schedule
from tex.target.instruction_sets import InstructionSet
from tex.target.target import Target
from tex.te.tensor import Tensor
from tex.tir.expr import ONE
from tex.topi.schedules.automatic import NAMES, for_cpu
from tex.topi.schedules.fused import FusedProduct, estimate, even_tile, fuse, packed_copy

globals().update(dict.fromkeys(NAMES, for_cpu))


def _machine() -> InstructionSet:
    target = Target.current()
    return (target if target and target.kind.device == "cpu" else Target("c")).instruction_set


def _lanes(tensor: Tensor) -> int:
    return _machine().vector_bits // (32 if tensor.dtype in HALVES else tensor.dtype.bits)


def _tile_rows(vectors: int) -> int:
    """Count the rows of sums that fit the registers, beside one row of the panel and one scalar."""
    return min((_machine().registers - vectors - 1) // vectors, 14)


def _strips(panels: int, rows: int) -> int:
    """Choose in how many tasks to divide each panel's work, so that no thread idles. Each packs the panel again."""
    return 1 if num_threads() == 1 else min(ceil_div(2 * num_threads(), panels), rows)


def schedule_matmul(outs: TensorsOrOps) -> Schedule:
    """Schedule a matrix product for the CPU.

    Each task packs a panel of the right operand's columns, and passes the left one's rows over it.

    Args:
        outs: the result of `matmul`, or the last of the elementwise stages after it.
    """
    if any(stage.op.tag == "cblas" for stage in create_schedule(outs).stages):
        return for_cpu(outs)  # what is left is elementwise
    fused = fuse(outs, "matmul")
    if fused.output.ndim > 2:
        return for_cpu(outs)
    s, out, (_, right) = fused.plan.schedule, fused.output, fused.operands
    height, width = map(estimate, out.shape)
    vectors = min(_machine().registers // 8, ceil_div(width, _lanes(fused.anchor)))
    rows, columns = _tile_rows(vectors), vectors * _lanes(fused.anchor)
    sums = fused.accumulator()
    panel = packed_copy(s, right, sums, order=(1, 0) if fused.attrs["transpose_b"] else (0, 1))

    i, j = s[out].op.axis
    i_tile, j_tile, i, j = s[out].tile(i, j, rows, columns)
    strip, i_tile = s[out].split(i_tile, nparts=_strips(ceil_div(width, columns), ceil_div(height, rows)))
    s[out].reorder(j_tile, strip, i_tile)
    task = s[out].fuse(j_tile, strip)
    s[out].parallel(task)
    s[out].unroll(i)
    s[out].vectorize(j)

    s[panel].compute_at(s[out], task)
    s[panel].vectorize(s[panel].op.axis[1])

    s[sums].compute_at(s[out], i_tile)
    (i, j), (k,) = s[sums].op.axis, s[sums].op.reduce_axis
    s[sums].reorder(k, i, j)
    s[sums].unroll(i)
    s[sums].vectorize(j)
    return s


def schedule_conv2d_nchw(outs: TensorsOrOps) -> Schedule:
    """Schedule a direct convolution for the CPU.

    Vectors run along the image's rows where those fill them well, and otherwise across the filters.

    Args:
        outs: the result of `conv2d_nchw`, or the last of the elementwise stages after it.
    """
    fused = fuse(outs, "conv2d_nchw")
    s, (image, _) = fused.plan.schedule, fused.operands
    if fused.attrs["is_padded"]:  # once, so that the inner loops have no condition
        n, c, _, x = s[image].op.axis
        s[image].compute_root()
        s[image].parallel(s[image].fuse(n, c))
        s[image].vectorize(x)
    (_, filters, _, width), lanes = map(estimate, fused.anchor.shape), _lanes(fused.anchor)

    def filter_tile(most: int) -> int:
        """Pick a number of filters that never straddles two groups, which read different channels."""
        groups = fused.attrs["groups"]
        return min(most, filters) if groups == 1 else max(n for n in range(1, most + 1) if filters // groups % n == 0)

    rows_fill_vectors = fused.attrs["strides"][1] is ONE and width >= 0.85 * ceil_div(width, lanes) * lanes > lanes
    if rows_fill_vectors or filter_tile(2 * lanes) < lanes // 2:
        vectors = even_tile(ceil_div(width, lanes), _machine().registers // 8)
        _along_rows(fused, filter_tile(_tile_rows(vectors)), vectors)
    else:
        _across_filters(fused, filter_tile(2 * lanes))
    return s


def _across_filters(fused: FusedProduct, filter_tile: int) -> None:
    s, out, (_, weights) = fused.plan.schedule, fused.output, fused.operands
    batch, filters, height, width = map(estimate, out.shape)
    n, f, y, x = s[fused.anchor].op.axis
    s[fused.anchor].reorder(n, y, x, f)  # the order of the loops is the layout of the cache: filters last
    sums = fused.accumulator()
    panel = packed_copy(s, weights, sums, order=(1, 2, 3, 0))

    n, f, y, x = s[out].op.axis
    f_tile, f = s[out].split(f, filter_tile)
    x_tile, x = s[out].split(x, even_tile(width, _tile_rows(vectors=2)))
    s[out].reorder(f_tile, n, y, x_tile, f, x)
    strip, _ = s[out].split(s[out].fuse(n, y), nparts=_strips(ceil_div(filters, filter_tile), batch * height))
    task = s[out].fuse(f_tile, strip)
    s[out].parallel(task)

    s[panel].compute_at(s[out], task)
    s[panel].vectorize(s[panel].op.axis[3])

    s[sums].compute_at(s[out], x_tile)
    _, _, x, f = s[sums].op.axis
    s[sums].reorder(*s[sums].op.reduce_axis, x, f)
    s[sums].unroll(x)
    s[sums].vectorize(f)


def _along_rows(fused: FusedProduct, filter_tile: int, vectors: int) -> None:
    s, out = fused.plan.schedule, fused.output
    sums = fused.accumulator()

    n, f, y, x = s[out].op.axis
    f_tile, f = s[out].split(f, filter_tile)
    y_tile, x_tile, y, x = s[out].tile(y, x, min(_tile_rows(vectors) // filter_tile, 4), vectors * _lanes(fused.anchor))
    # Without groups every filter reads the same pixels, so those stay in the cache while the filters change.
    outer = (n, y_tile, x_tile, f_tile) if fused.attrs["groups"] == 1 else (n, f_tile, y_tile, x_tile)
    s[out].reorder(*outer, f, y, x)
    s[out].parallel(s[out].fuse(*outer[:2]))
    s[out].vectorize(x)

    s[sums].compute_at(s[out], outer[-1])
    _, f, y, x = s[sums].op.axis
    s[sums].reorder(*s[sums].op.reduce_axis, f, y, x)
    s[sums].unroll(f)
    s[sums].unroll(y)
    s[sums].vectorize(x)
