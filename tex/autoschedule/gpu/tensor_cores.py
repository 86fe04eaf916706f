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
from tex.autoschedule.common.plan import Plan, PlannedStage
from tex.autoschedule.gpu.blocks import add_partial_sums, in_blocks, split_reduction
from tex.autoschedule.gpu.epilogues import Epilogue
from tex.autoschedule.gpu.feeds import Feed, Way, choose_feeds, describe, uses_copy_engine
from tex.autoschedule.gpu.matrices import Orders, Product, as_matrices, as_matrix, matrix_loops, result_lanes
from tex.autoschedule.gpu.operands import fetch_chunks, in_shared_memory, source_of
from tex.autoschedule.gpu.rounds import choose_rounds, padding_of
from tex.autoschedule.gpu.tilings import Tiling, Work, tilings
from tex.base.chips import Chip, Family
from tex.dtype import FLOAT32, HALVES
from tex.schedule.pieces import products_of
from tex.te.tensor import Tensor
from tex.tir.axis import IterVar
from tex.tir.gpu.layouts import CHUNK_BYTES, ROW_BYTES

STEPS_OF_HALVES = 256  # between two flushes, whose truncation is below the rounding of a half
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
    product: Product, chip: Chip, family: Family, in_pieces: bool, epilogue: Epilogue, budget: int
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
        steps, ends = ceil_div(terms * itemsize, ROW_BYTES), (left.ends_in_k, right.ends_in_k)
        result, staged = (4 if in_pieces else x.tensor.dtype.itemsize for x in (epilogue.last, epilogue.anchor))
        count = len(products_of(product.left.dtype, product.right.dtype)) if in_pieces else 1
        job = Work(batch, rows, columns, steps, ends, inputs, result, staged, spare * product.has_foreseen_size, count)
        own = tilings(job, chip, family)
        if own:
            methods[describe([left, right])] = Method((left, right), orders, in_pieces, own)
    return sorted(methods.values(), key=lambda x: x.cycles)


def on_tensor_cores(plan: Plan, product: Product, chip: Chip, methods: Sequence[Method], epilogue: Epilogue) -> Method:
    """Schedule a product and its epilogue by the first of the methods or by that of the knobs."""
    by_name = {describe(x.feeds): x for x in methods}
    method = by_name[plan.choose(epilogue.anchor.tensor, "feeds", next(iter(by_name)), by_name)]
    kernel = _Kernel(plan, product, chip, method, epilogue)
    if kernel.tiling.splits > 1:
        kernel.with_partial_sums()
    else:
        kernel.with_its_epilogue()
    return method


class _Kernel:
    """The stages of a product's kernel. `sums` is on the tensor cores, and the `matrices` come from their `sources`."""

    def __init__(self, plan: Plan, product: Product, chip: Chip, method: Method, epilogue: Epilogue) -> None:
        self.plan, self.product, self.chip, self.method, self.epilogue = plan, product, chip, method, epilogue
        self.anchor, self.out, feeds = epilogue.anchor.tensor, epilogue.last.tensor, method.feeds
        self.tiling = _chosen(method.tilings, partial(plan.choose, self.anchor))
        self.plain = as_matrices(plan, product, self.anchor, method.orders, [x.ends_in_k for x in feeds])
        if self.anchor is not self.out:
            plan[self.anchor].compute_inline()
        self.fallbacks = [as_matrix(plan, x.tensor, product, method.orders) for x in epilogue.fallbacks]
        self.matrices, self.sums = [self.plain.left, self.plain.right], self.plain.sums
        self.sources = [source_of(*x) for x in zip((product.left, product.right), self.matrices, feeds, strict=True)]
        if method.in_pieces:
            *pieces, self.sums, unusual = plan.in_pieces(self.sums, *self.sources)
            self.sources, self.fallbacks = pieces[:2], [unusual, *self.fallbacks]
            packed = iter(pieces[2:])
            self.matrices = [next(packed) if x.way is Way.PACKED else y for x, y in zip(feeds, pieces, strict=False)]
        self.depth = ROW_BYTES // self.matrices[0].dtype.itemsize
        self.lanes = result_lanes(product, method.orders, epilogue.lanes(CHUNK_BYTES // self.out.dtype.itemsize))

    def with_partial_sums(self) -> None:
        plan, tiling = self.plan, self.tiling
        partial_sums = split_reduction(plan, self.sums, self.depth, tiling.splits)
        sums = plan.cache_write(partial_sums, "local")
        self._multiply(sums, staged=None)
        *batch, i, j = (stage := plan[partial_sums]).op.axis
        block, i, j = in_blocks(stage, batch, i, j, tiling.rows, tiling.columns)
        plan[sums].compute_at(partial_sums, block)
        stage.vectorize(stage.distribute(i, j, sums))

        plan.paragraph()
        batch, i, j = self._loops_of_results()
        lanes = min(self.lanes, 4) if self.product.count(self.product.op.axis) >= 1 << 17 else 1
        add_partial_sums(plan, plan[self.out], [*batch, i, j], lanes, [self.sums, *self.fallbacks])

    def with_its_epilogue(self) -> None:
        plan, tiling, out, staged = self.plan, self.tiling, self.plan[self.out], self._staged()
        rounds, width = 1, tiling.columns
        if self._multiply(self.sums, staged) and not self.fallbacks:
            orders = self.method.orders
            rounds, width = choose_rounds(plan, self.chip, self.product, orders, tiling, self.anchor, staged)
        block, i, j = in_blocks(out, *self._loops_of_results(), tiling.rows, tiling.columns, rounds)
        plan[self.sums].compute_at(self.out, block)
        if staged is None:
            out.vectorize(out.distribute(i, j, self.sums))
            return
        if width < tiling.columns:
            block, j = out.split(j, width)
            out.reorder(block, i)
            out.unroll(block)
        _through_shared_memory(plan, staged, self.sums, tiling).compute_at(self.out, block)
        chunk = _store_rows(out, i, j, min(self.lanes, CHUNK_BYTES // staged.dtype.itemsize), tiling.threads)
        if self.fallbacks:  # which test the sums one by one, and so from registers
            own = plan[plan.cache_read(staged, "local", plan.readers_of(staged))]
            own.compute_at(self.out, chunk)
            own.vectorize(own.op.axis[-1])
        for tensor in self.fallbacks:
            plan[tensor].compute_at(self.out, chunk)
            plan[tensor].unroll(plan[tensor].op.axis[-1])

    def _loops_of_results(self) -> tuple[list[IterVar], IterVar, IterVar]:
        return matrix_loops(self.plan[self.out], self.epilogue.loops(self.plan), self.product, self.method.orders)

    def _staged(self) -> Tensor | None:
        """Find the stage that takes the results through shared memory. Wide ones may be stored from the registers."""
        if self.method.in_pieces:
            return self.plan.cache_read(self.sums, "shared", self.plan.readers_of(self.sums))
        last, has_fallbacks = self.epilogue.last, bool(self.fallbacks)
        is_light = self.anchor is self.out or (not has_fallbacks and work(last.expressions) <= _LIGHT_EPILOGUE)
        is_direct = is_light and self.out.dtype.itemsize >= 4 and self.lanes > 1
        is_staged = self.plan.choose(self.anchor, "staged", not is_direct, [True, has_fallbacks])
        return self.plain.result if is_staged else None

    def _multiply(self, sums: Tensor, staged: Tensor | None) -> bool:
        """Make the loop over the steps, with its fetches. Tell whether the copy engine does all of those."""
        plan, tiling, method = self.plan, self.tiling, self.method
        for tensor in self.plain if method.in_pieces else [self.plain.result]:
            if tensor is not staged:
                plan[tensor].compute_inline()
        flushes = _flushes(self.product, method, tiling, self.depth, is_half=self.out.dtype in HALVES)
        step = _in_steps(plan[sums], tiling, self.depth, flushes, is_tf32=self.matrices[0].dtype is FLOAT32)
        steps, by_engine = ceil_div(self.product.padded_sizes(method.orders)[-1], self.depth * tiling.splits), []
        for matrix, source, feed in zip(self.matrices, self.sources, method.feeds, strict=True):
            plan.paragraph()
            shared = in_shared_memory(plan, matrix, source, feed, sums, method.in_pieces)
            plan[shared].compute_at(sums, step)
            by_engine.append(uses_copy_engine(plan, self.chip, self.anchor, shared, tiling, steps))
            if by_engine[-1]:
                plan[shared].bulk_copy()
            else:
                fetch_chunks(plan[shared], feed, tiling.threads)
        plan.paragraph()
        return all(by_engine)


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
        return {"flush_every": STEPS_OF_HALVES} if is_half and product.left.dtype in HALVES else {}
    terms = product.padded_sizes(method.orders)[-1]
    flushes = {"flush_every": max(1, min(round(4 * math.sqrt(terms) / depth), 8))}
    if all(Poly.of(axis.dom.extent).value is not None for axis in product.terms):
        small = len(products_of(product.left.dtype, product.right.dtype)) - 1
        flushes["flush_from"] = small * ceil_div(ceil_div(terms, depth), tiling.splits)
    return flushes


def _in_steps(sums: PlannedStage, tiling: Tiling, depth: int, flushes: dict[str, int], is_tf32: bool) -> IterVar:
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
