"""A product on tensor cores.

A block has a tile of the result in its registers. It walks the terms in steps of 128 bytes, and copies each operand's
part of the later steps into swizzled shared memory meanwhile. Its results leave through shared memory, so that they
are stored in whole rows, and the stage after the product is computed on their way out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from tex.arith.poly import Poly
from tex.autoschedule.common.graph import ceil_div, work
from tex.autoschedule.common.plan import Plan, PlannedStage, rearranged
from tex.autoschedule.gpu.blocks import THREADS, add_partial_sums, in_blocks, split_reduction
from tex.autoschedule.gpu.epilogues import Epilogue
from tex.autoschedule.gpu.feeds import Feed, Way, choose_feeds, describe, uses_copy_engine
from tex.autoschedule.gpu.matrices import Orders, Product, Side, as_matrices, as_matrix, matrix_loops, result_lanes
from tex.autoschedule.gpu.rounds import choose_rounds, padding_of
from tex.autoschedule.gpu.tilings import Tiling, Work, tilings
from tex.base.chips import WARP, Chip, Family
from tex.dtype import FLOAT32, HALVES
from tex.schedule.pieces import products_of
from tex.te.tensor import Tensor, read_tensor
from tex.tir.axis import IterVar
from tex.tir.gpu.layouts import CHUNK_BYTES, ROW_BYTES

_CHUNKS = ROW_BYTES // CHUNK_BYTES
_SQUARE = 64  # the side of a tile that a block transposes
_STEPS_OF_HALVES = 256  # between two flushes, whose truncation is below the rounding of a half
_LIGHT_EPILOGUE = 4  # operations, which are worth a copy for each of a thread's sums


class Method(NamedTuple):
    """One way to run a product on tensor cores, with its tilings and the cycles of each."""

    feeds: tuple[Feed, Feed]
    orders: Orders
    in_pieces: bool
    tilings: dict[Tiling, float]

    @property
    def cycles(self) -> float:
        return sum(x.cycles for x in self.feeds) + min(self.tilings.values())


def find_methods(
    product: Product, chip: Chip, family: Family, in_pieces: bool, out: Tensor, budget: int
) -> list[Method]:
    """List the best method for each kind of feeds, from the quickest down. `budget` is the bytes of scratch memory."""
    methods: dict[str, Method] = {}
    itemsize = 2 if in_pieces else product.left.dtype.itemsize
    for left, right, orders in choose_feeds(product, chip, in_pieces):
        spare = budget - left.scratch_bytes - right.scratch_bytes
        if describe([left, right]) in methods or spare < 0 or len(methods) > 3:
            continue
        batch, rows, columns, terms = product.padded_sizes(orders)
        inputs = sum(
            feed.scratch_bytes or sum(map(product.bytes_of, side.tensors))
            for feed, side in ((left, product.left), (right, product.right))
        )
        steps, result_itemsize = ceil_div(terms * itemsize, ROW_BYTES), 4 if in_pieces else out.dtype.itemsize
        count = len(products_of(product.left.dtype, product.right.dtype)) if in_pieces else 1
        ends = left.ends_in_k, right.ends_in_k
        own = tilings(Work(batch, rows, columns, steps, ends, inputs, result_itemsize, spare, count), chip, family)
        if own:
            methods[describe([left, right])] = Method((left, right), orders, in_pieces, own)
    return sorted(methods.values(), key=lambda x: x.cycles)


def on_tensor_cores(plan: Plan, product: Product, chip: Chip, methods: Sequence[Method], epilogue: Epilogue) -> Method:
    """Schedule a product and its epilogue by the first of the methods or by that of the knobs."""
    anchor, out = epilogue.anchor.tensor, epilogue.last.tensor
    choose = partial(plan.choose, anchor)
    by_name = {describe(x.feeds): x for x in methods}
    method = by_name[choose("feeds", next(iter(by_name)), by_name)]
    tiling, feeds, operands = _chosen(method.tilings, choose), method.feeds, (product.left, product.right)
    left, right, sums, result = as_matrices(plan, product, anchor, method.orders, [x.ends_in_k for x in feeds])
    if anchor is not out:
        plan[anchor].compute_inline()
    fallbacks = [as_matrix(plan, x.tensor, product, method.orders) for x in epilogue.fallbacks]
    matrices, inlined = [left, right], [result]
    sources = [_source(*x) for x in zip(operands, matrices, feeds, strict=True)]
    if method.in_pieces:
        *pieces, scaled, plain = plan.in_pieces(sums, *sources)
        sources, fallbacks, inlined, sums = pieces[:2], [plain, *fallbacks], [left, right, sums, result], scaled
        matrices = [pieces.pop(2) if x.way is Way.PACKED else y for x, y in zip(feeds, sources, strict=True)]
    depth = ROW_BYTES // matrices[0].dtype.itemsize
    flushes = _flushes(product, method, tiling, depth, is_half=out.dtype in HALVES)
    lanes = result_lanes(product, method.orders, epilogue.lanes(CHUNK_BYTES // out.dtype.itemsize))

    if tiling.splits > 1:
        tiled = split_reduction(plan, sums, depth, tiling.splits)
        total, sums = sums, plan.cache_write(tiled, "local")
        *batch, i, j = plan[tiled].op.axis
        staged = None
    else:
        tiled, (batch, i, j) = out, matrix_loops(plan[out], epilogue.loops(plan), product, method.orders)
        is_light = anchor is out or (not fallbacks and work(epilogue.last.expressions) <= _LIGHT_EPILOGUE)
        if method.in_pieces:
            staged = plan.cache_read(sums, "shared", [inlined[2], plain])
        else:
            is_direct = is_light and out.dtype.itemsize >= 4 and lanes > 1
            staged = inlined.pop() if choose("staged", not is_direct, [True, bool(fallbacks)]) else None
    for tensor in inlined:
        plan[tensor].compute_inline()

    step = _multiply(plan[sums], tiling, depth, flushes, is_tf32=matrices[0].dtype is FLOAT32)
    may_stay = tiling.splits == 1 and not fallbacks
    for matrix, source, feed in zip(matrices, sources, feeds, strict=True):
        plan.paragraph()
        shared = _in_shared_memory(plan, matrix, source, feed, sums, method.in_pieces)
        plan[shared].compute_at(sums, step)
        steps = ceil_div(product.padded_sizes(method.orders)[-1], depth * tiling.splits)
        if uses_copy_engine(plan, chip, anchor, shared, tiling, steps):
            plan[shared].bulk_copy()
        else:
            _fetch(plan[shared], feed, tiling.threads)
            may_stay = False

    plan.paragraph()
    rounds, width = (
        choose_rounds(plan, chip, product, method.orders, tiling, anchor, staged) if may_stay else (1, tiling.columns)
    )
    block, i, j = in_blocks(plan[tiled], batch, i, j, tiling.rows, tiling.columns, rounds)
    plan[sums].compute_at(tiled, block)
    if staged is None:
        plan[tiled].vectorize(plan[tiled].distribute(i, j, sums))
    else:
        if width < tiling.columns:
            block, j = plan[out].split(j, width)
            plan[out].reorder(block, i)
            plan[out].unroll(block)
        _through_shared_memory(plan, staged, sums, tiling).compute_at(out, block)
        chunk = _store_rows(plan[out], i, j, min(lanes, CHUNK_BYTES // staged.dtype.itemsize), tiling.threads)
        if fallbacks:  # which test the sums one by one, and so from registers
            own = plan.cache_read(staged, "local", plan.readers_of(staged))
            plan[own].compute_at(out, chunk)
            plan[own].vectorize(plan[own].op.axis[-1])
        for tensor in fallbacks:
            plan[tensor].compute_at(out, chunk)
            plan[tensor].unroll(plan[tensor].op.axis[-1])
    if tiling.splits > 1:
        plan.paragraph()
        batch, i, j = matrix_loops(plan[out], epilogue.loops(plan), product, method.orders)
        is_large = product.count(product.op.axis) >= 1 << 17
        add_partial_sums(plan, plan[out], [*batch, i, j], min(lanes, 4) if is_large else 1, [total, *fallbacks])
    return method


def _source(operand: Side, matrix: Tensor, feed: Feed) -> Tensor:
    """Find the tensor that a kernel before the product would store: the one that is packed, or the matrix."""
    return read_tensor(operand.copied) if feed.way is Way.PACKED and operand.copied is not None else matrix


def _chosen(timed: dict[Tiling, float], choose: Any) -> Tiling:
    """Make a knob of each part of a tiling. Each offers the quickest that agrees with the knobs before it."""
    options = list(timed)
    for aspect in ("label", "splits", "stages"):
        values = [getattr(x, aspect) for x in options]
        value = choose("tile" if aspect == "label" else aspect, values[0], values)
        options = [x for x in options if getattr(x, aspect) == value]
    return options[0]


def _flushes(product: Product, method: Method, tiling: Tiling, depth: int, is_half: bool) -> dict[str, int]:
    """Say when the sums are flushed.

    Truncation errs in proportion to the terms between two flushes, and ordinary additions to the root of all of them.
    """
    if not method.in_pieces:
        return {"flush_every": _STEPS_OF_HALVES} if is_half and product.left.dtype in HALVES else {}
    terms = product.padded_sizes(method.orders)[-1]
    flushes = {"flush_every": max(1, min(round(4 * math.sqrt(terms) / depth), 8))}
    if all(Poly.of(axis.dom.extent).value is not None for axis in product.terms):
        small = len(products_of(product.left.dtype, product.right.dtype)) - 1
        flushes["flush_from"] = small * ceil_div(ceil_div(terms, depth), tiling.splits)
    return flushes


def _multiply(sums: PlannedStage, tiling: Tiling, depth: int, flushes: dict[str, int], is_tf32: bool) -> IterVar:
    """Make the loop over the steps, and return it."""
    (*batch, i, j), (*steps, k) = sums.op.axis, sums.op.reduce_axis
    if tiling.splits == 1:
        steps[len(steps) :], k = (parts := sums.split(k, depth))[:1], parts[1]
    sums.reorder(*batch, *steps, i, j, k)
    step, options = sums.fused(steps), flushes | ({"tf32": True} if is_tf32 else {})
    sums.mma(i, j, k, (tiling.rows, tiling.columns, depth), tiling.warps, tiling.family, **options)  # type: ignore[arg-type]
    sums.pipeline(step, tiling.stages)
    return step


def _through_shared_memory(plan: Plan, staged: Tensor, sums: Tensor, tiling: Tiling) -> PlannedStage:
    """Have each thread put its sums into shared memory, whose rows are padded to start in different banks."""
    stage, (*_, i, j) = plan[staged], plan[staged].op.axis
    stage.set_scope("shared")
    stage.storage_align(i, ROW_BYTES // staged.dtype.itemsize, padding_of(staged))
    stage.vectorize(stage.distribute(i, j, sums))
    return stage


def _store_rows(stage: PlannedStage, i: IterVar, j: IterVar, lanes: int, threads: int) -> IterVar:
    """Deal a tile out to the threads, `lanes` at a time, and return the loop that each thread has one of those in."""
    if lanes > 1:
        j, vector = stage.split(j, lanes)
        stage.vectorize(vector)
    _, thread = stage.split(stage.fuse(i, j), threads)
    stage.bind(thread, "threadIdx.x")
    return thread


def _in_shared_memory(plan: Plan, matrix: Tensor, source: Tensor, feed: Feed, sums: Tensor, has_pieces: bool) -> Tensor:
    """Make the kernel that a feed needs before the product, and return the stage that fills shared memory."""
    if feed.way is Way.STORED:
        _store_matrix(plan, matrix, feed.transposes, has_pieces)
        return plan.cache_read(matrix, "shared", [sums])
    if feed.way is Way.PACKED:
        copy = plan[source if has_pieces else plan.cache_read(source, "global", [matrix])]
        pieces, others = copy.op.axis[:has_pieces], copy.op.axis[has_pieces:]
        last = others.pop(feed.dimension)
        copy.reorder(*pieces, *others, last)
        packed = rearranged(plan, copy.tensor, [*pieces, copy.fused(others), last], "global")
        _store_matrix(plan, packed, feed.transposes, has_pieces)
    plan[matrix].set_scope("shared")
    return matrix


def _store_matrix(plan: Plan, matrix: Tensor, transposes: bool, has_pieces: bool) -> None:
    """Schedule the kernel that stores a matrix with aligned rows. A thread makes all the pieces of its numbers."""
    square = plan.cache_write(matrix, "shared") if transposes else None
    stage, lanes = plan[matrix], CHUNK_BYTES // matrix.dtype.itemsize
    *batch, i, j = stage.op.axis[has_pieces:]
    pieces = stage.op.axis[:has_pieces]
    stage.storage_align(i, lanes, 0)
    if square is None:
        j, vector = stage.split(j, lanes)
        stage.reorder(*batch, i, j, *pieces, vector)
        block, thread = stage.split(stage.fuse(*batch, i, j), THREADS)
    else:
        i_block, j_block, i, j = stage.tile(i, j, _SQUARE, _CHUNKS * lanes)
        j, vector = stage.split(j, lanes)
        stage.reorder(*batch, i_block, j_block, i, j, *pieces, vector)
        block, (_, thread) = stage.fuse(*batch, i_block, j_block), stage.split(stage.fuse(i, j), THREADS)
        plan[square].compute_at(matrix, block)
        _fetch(plan[square], Feed(Way.COMPUTED, True, Orders().terms, transposes=True), THREADS, has_pieces)
    stage.bind(block, "blockIdx.x")
    stage.bind(thread, "threadIdx.x")
    for piece in pieces:
        stage.unroll(piece)
    stage.vectorize(vector)


def _fetch(stage: PlannedStage, feed: Feed, threads: int, has_pieces: bool = False) -> None:
    """Have the threads fill a swizzled tile, a chunk each. They follow its rows, or else the memory that they read."""
    (*_, row, column), lanes = stage.op.axis, feed.chunk_bytes // stage.tensor.dtype.itemsize
    chunks = ROW_BYTES // feed.chunk_bytes
    panel, column = stage.split(column, chunks * lanes)
    chunk, vector = stage.split(column, lanes)
    if feed.way is Way.COMPUTED and feed.transposes:
        turn, row = stage.split(row, WARP)
        more, chunk = stage.split(chunk, min(threads // WARP, chunks))
        turns, together = [turn, panel, more], [chunk, row]
    else:
        turn, row = stage.split(row, threads // chunks)
        turns, together = [turn, panel], [row, chunk]
    pieces = stage.op.axis[:has_pieces]
    stage.reorder(*turns, *together, *pieces, vector)
    stage.bind(stage.fuse(*together), "threadIdx.x")
    for loop in (*turns, *pieces):
        stage.unroll(loop)
    stage.vectorize(vector)
    stage.swizzle()
