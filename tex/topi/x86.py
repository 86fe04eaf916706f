"""Schedules for the CPU. Copy one and change it: they use nothing but the ordinary primitives.

Both keep a tile of sums in vector registers, and feed it from a packed panel that stays in the cache. Tile sizes come
from the current target, or else from this machine.
"""

from __future__ import annotations

import math
from typing import Any

from tex.runtime.library import num_threads
from tex.schedule.schedule import Schedule
from tex.target.cpu import InstructionSet
from tex.target.target import Target
from tex.te.tensor import Tensor
from tex.topi.graphs import Graph, accumulator, ceil_div, estimate, even_tile, packed_copy, prepare


def _machine() -> InstructionSet:
    target = Target.current()
    return (target if target and target.kind.device == "cpu" else Target("c")).instruction_set


def _lanes(tensor: Tensor) -> int:
    return _machine().vector_bits // tensor.dtype.bits


def _tile_rows(vectors: int) -> int:
    """Each step loads one row of the panel and one scalar. All other registers can hold rows of sums."""
    return min((_machine().registers - vectors - 1) // vectors, 14)


def _strips(panels: int, rows: int) -> int:
    """In how many tasks to divide each panel's work, so that no thread idles. Each task packs the panel again."""
    return 1 if num_threads() == 1 else min(ceil_div(2 * num_threads(), panels), rows)


def schedule_matmul(outs: Any) -> Schedule:
    """Each task packs a panel of the right operand's columns, and passes the left one's rows over it."""
    graph = prepare(outs, "matmul")
    s, out, (_, right) = graph.schedule, graph.output, graph.operands
    height, width = map(estimate, out.shape)
    vectors = min(_machine().registers // 8, ceil_div(width, _lanes(graph.core)))
    rows, columns = _tile_rows(vectors), vectors * _lanes(graph.core)
    sums = accumulator(graph)
    panel = packed_copy(s, right, sums, order=(1, 0) if graph.attrs["transpose_b"] else (0, 1))

    i_tile, j_tile, i, j = s[out].tile(*s[out].op.axis, rows, columns)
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


def schedule_conv2d_nchw(outs: Any) -> Schedule:
    """Vectors run across filters, which suits any width and stride; or along the rows, if a group has few filters."""
    graph = prepare(outs, "conv2d_nchw")
    s, (image, _) = graph.schedule, graph.operands
    if graph.attrs["is_padded"]:  # once, so that the inner loops have no condition
        n, c, _, x = s[image].op.axis
        s[image].compute_root()
        s[image].parallel(s[image].fuse(n, c))
        s[image].vectorize(x)
    filters, groups, lanes = estimate(graph.core.shape[1]), graph.attrs["groups"], _lanes(graph.core)
    filter_tile = min(2 * lanes, filters) if groups == 1 else math.gcd(2 * lanes, filters // groups)
    if filter_tile >= lanes // 2:
        _across_filters(graph, filter_tile)
    else:
        _along_rows(graph)
    return s


def _across_filters(graph: Graph, filter_tile: int) -> None:
    s, out, (_, weights) = graph.schedule, graph.output, graph.operands
    batch, filters, height, width = map(estimate, out.shape)
    n, f, y, x = s[graph.core].op.axis
    s[graph.core].reorder(n, y, x, f)  # the order of the loops is the layout of the cache: filters last
    sums = accumulator(graph)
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


def _along_rows(graph: Graph) -> None:
    s, out = graph.schedule, graph.output
    sums = accumulator(graph)

    n, f, y, x = s[out].op.axis
    _, x_tile, y, x = s[out].tile(y, x, 4, 2 * _lanes(graph.core))
    s[out].parallel(s[out].fuse(n, f))
    s[out].vectorize(x)

    s[sums].compute_at(s[out], x_tile)
    _, _, y, x = s[sums].op.axis
    s[sums].reorder(*s[sums].op.reduce_axis, y, x)
    s[sums].unroll(y)
    s[sums].vectorize(x)
