"""A product as a GPU computes it, whether of two matrices or of a convolution's filters and its windows.

A block computes a tile of the result. It walks the reduction in steps: its threads fetch a slice of each operand into
shared memory together, while they add the slices of the step before to the sums in their own registers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tex.schedule.schedule import Schedule
from tex.schedule.stage import Stage
from tex.te.declare import thread_axis
from tex.te.tensor import Tensor
from tex.tir.axis import IterVar
from tex.tir.expr import ONE, Expr, IntImm
from tex.topi.graphs import Graph, accumulator, ceil_div, estimate

ENOUGH_BLOCKS = 128  # about one for each multiprocessor of a large GPU
THREADS = 256  # in a block, which every device allows


class Operand(NamedTuple):
    """A matrix that is yet to be stored: `copy` is a stage, whose axes `outer` and `k` become its two dimensions."""

    copy: Tensor
    outer: IterVar  # the rows of the left operand, or the columns of the right
    k: IterVar
    ends_in_k: bool  # in the memory that it comes from
    lanes: int  # how many neighbours there are sure to be aligned alike


class Product(NamedTuple):
    """sums[i, j] += left[i, k] * right[k, j], with loops `i` and `j` in the output's stage."""

    schedule: Schedule
    out: Tensor
    i: IterVar
    j: IterVar
    sums: Tensor
    left: Operand
    right: Operand
    sizes: tuple[list[Expr], list[Expr], list[Expr]]  # the factors of m, n and k


def _lanes(tensor: Tensor, row: list[Expr]) -> int:
    """What divides the row, of 16 bytes."""
    length = math.prod(x.value for x in row if isinstance(x, IntImm))
    return math.gcd(length, 16 // tensor.dtype.itemsize)


def fused(stage: Stage, axes: list[IterVar]) -> IterVar:
    return stage.fuse(*axes) if len(axes) > 1 else axes[0]


def of_matrices(graph: Graph) -> Product:
    s, sums = graph.schedule, accumulator(graph)

    def operand(tensor: Tensor, ends_in_k: bool) -> Operand:
        copy = s.cache_read(tensor, "shared", [sums])
        outer, k = s[copy].op.axis[:: 1 if ends_in_k else -1]
        return Operand(copy, outer, k, ends_in_k, _lanes(tensor, tensor.shape[1:]))

    ends = not graph.attrs["transpose_a"], graph.attrs["transpose_b"]
    (i, j), (k,) = s[graph.output].op.axis, s[sums].op.reduce_axis
    left, right = map(operand, graph.operands, ends)
    return Product(s, graph.output, i, j, sums, left, right, ([i.dom.extent], [j.dom.extent], [k.dom.extent]))


def is_one_product(graph: Graph) -> bool:
    """Whether a convolution has several filters, pixels and terms, and no groups."""
    (n, f, y, x), taps = graph.core.op.axis, graph.core.op.reduce_axis
    return graph.attrs["groups"] == 1 and all(any(x.dom.extent is not ONE for x in xs) for xs in ([f], [n, y, x], taps))


def of_convolution(graph: Graph) -> Product:
    """The filters are the rows, and all pixels of the batch the columns. The windows exist only in shared memory."""
    s, core, (image, weights) = graph.schedule, graph.core, graph.operands
    taps = [axis.dom.extent for axis in core.op.reduce_axis]
    count = sum(extent is not ONE for extent in taps)

    def operand(tensor: Tensor, ends_in_k: bool, lanes: int) -> Operand:
        stage = s[copy := s.reindex(tensor, core)]
        k, outer = fused(stage, stage.op.axis[:count]), fused(stage, stage.op.axis[count:])
        return Operand(copy, outer, k, ends_in_k, lanes)

    def as_matrix(stage: Stage) -> tuple[IterVar, IterVar]:
        n, f, y, x = stage.op.axis
        stage.reorder(f, n, y, x)
        return f, stage.fuse(n, y, x)

    left, right = operand(weights, True, _lanes(weights, taps)), operand(image, False, 1)
    as_matrix(s[core])
    sums, (n, f, y, x) = accumulator(graph), core.shape
    return Product(s, graph.output, *as_matrix(s[graph.output]), sums, left, right, ([f], [n, y, x], taps))


def in_shared_memory(s: Schedule, operand: Operand, *order: IterVar) -> Tensor:
    """`cache_write` stores a stage in the order of its loops."""
    s[operand.copy].reorder(*order)
    shared: Tensor = s.cache_write(operand.copy, "shared")
    s[operand.copy].compute_inline()
    s[shared].double_buffer()
    return shared


def on_plain_cores(product: Product) -> Schedule:
    """16 × 16 threads, each with up to four patches of 4 × 4 sums."""
    s, out, sums = product.schedule, product.out, product.sums
    m, n, _ = (math.prod(estimate(extent, 1024 if len(x) == 1 else 32) for extent in x) for x in product.sizes)
    patches = ceil_div(m, 64) * ceil_div(n, 64) // ENOUGH_BLOCKS
    height = 128 if patches >= 2 and m > 64 else 64
    width = 128 if patches >= 2 * height // 64 else 64

    # Virtual threads set a thread's patches apart, so that neighbouring threads read neighbouring shared memory.
    i_block, j_block, i, j = s[out].tile(product.i, product.j, height, width)
    i_patch, j_patch, i, j = s[out].tile(i, j, 64, 64)
    i_thread, j_thread, i, j = s[out].tile(i, j, 4, 4)
    thread = s[out].fuse(i_thread, j_thread)
    s[out].bind(s[out].fuse(i_block, j_block), thread_axis("blockIdx.x"))
    s[out].bind(i_patch, thread_axis("vthread", name="vy"))
    s[out].bind(j_patch, thread_axis("vthread", name="vx"))
    s[out].bind(thread, thread_axis("threadIdx.x"))
    s[out].unroll(i)
    s[out].vectorize(j)

    s[sums].compute_at(s[out], thread)
    step, k = s[sums].split(fused(s[sums], s[sums].op.reduce_axis), 64 // max(sums.dtype.itemsize, 4))
    s[sums].reorder(step, k, *s[sums].op.axis)
    for axis in (k, *s[sums].op.axis):
        s[sums].unroll(axis)

    for operand in (product.left, product.right):
        if operand.ends_in_k:  # as [i // 4, k, i % 4], so that one wide load reads four rows
            groups, rows = s[operand.copy].split(operand.outer, 4)
            shared = in_shared_memory(s, operand, groups, operand.k, rows)
        else:
            shared = in_shared_memory(s, operand, operand.k, operand.outer)
        own = s.cache_read(shared, "local", [operand.copy])
        s[own].compute_at(s[sums], k)
        s[own].vectorize(s[own].op.axis[-1])
        s[shared].compute_at(s[sums], step)
        fetch_together(s[shared], 1 if operand.ends_in_k else min(operand.lanes, 4), {"threadIdx.x": THREADS})
    return s


def fetch_together(stage: Stage, lanes: int, threads: dict[str, int], axes: Sequence[IterVar] = ()) -> None:
    """Deal a stage's elements out to the block's `threads`, from x up: `lanes` at a time, neighbours to neighbours."""
    rest = stage.fuse(*axes or stage.op.axis)
    if lanes > 1:
        rest, vector = stage.split(rest, lanes)
        stage.vectorize(vector)
    for tag, count in threads.items():
        rest, thread = stage.split(rest, count)
        stage.bind(thread, thread_axis(tag))
    stage.unroll(rest)
