"""A product on plain cores, in any algebra.

A block computes a tile of the result. It walks the reduction in steps: its threads fetch a slice of each operand into
shared memory together, while they add the slices of the step before to the sums in their own registers.
"""

from __future__ import annotations

import math
from functools import partial

from tex.arith.poly import Poly
from tex.autoschedule.common.graph import ceil_div
from tex.autoschedule.common.plan import Plan, rearranged
from tex.autoschedule.gpu.blocks import add_partial_sums, fetch_together, in_blocks, split_reduction
from tex.autoschedule.gpu.epilogues import Epilogue
from tex.autoschedule.gpu.feeds import fastest_axis
from tex.autoschedule.gpu.matrices import Orders, Product, Side, as_matrices, as_matrix, matrix_loops, result_lanes
from tex.autoschedule.gpu.tilings import cycles_of_a_pass, split_counts
from tex.base.chips import Chip
from tex.schedule.rewrites import only_read
from tex.te.tensor import ComputeOp, Operation, Tensor, read_tensor

_SHARE_OF_PEAK = 0.6
_LEAST_STEPS = 8  # of a block that shares a reduction
_SQUARES = (4, 16), (4, 8), (2, 8), (1, 8)  # the sums of a patch and the threads along each side of a block
_ENOUGH = 0.75  # blocks for each multiprocessor


def cycles_on_plain_cores(product: Product, chip: Chip) -> float:
    batch, rows, columns, terms = product.sizes
    padded = batch * ceil_div(rows, 32) * ceil_div(columns, 32) * 32 * 32 * terms
    return cycles_of_a_pass(chip, 0) + padded / (_SHARE_OF_PEAK * chip.plain_rate * chip.processors)


def on_plain_cores(plan: Plan, product: Product, chip: Chip, epilogue: Epilogue, budget: int) -> None:
    """Schedule a product for blocks of up to 16 × 16 threads, each with up to four patches of up to 4 × 4 sums.

    Blocks may share a reduction within a `budget` of scratch memory.
    """
    anchor, out = epilogue.anchor.tensor, epilogue.last.tensor
    choose, (count, m, n, k), operands = partial(plan.choose, anchor), product.sizes, (product.left, product.right)
    itemsize = max(product.op.body[0].dtype.itemsize, *(x.dtype.itemsize for x in operands), 4)
    terms = choose("terms", 64 // itemsize, [16 // itemsize, 32 // itemsize, 128 // itemsize])

    def splits_of(tiles: int) -> list[int]:
        room = budget * product.has_foreseen_size
        return split_counts(tiles, 2 * k // (terms * _LEAST_STEPS), count * m * n * itemsize, room, chip)

    def fills(side: int, threads: int) -> bool:
        tiles = count * ceil_div(m, side * threads) * ceil_div(n, side * threads)
        return tiles * splits_of(tiles)[-1] >= _ENOUGH * chip.processors

    side, most = next((x for x in _SQUARES if fills(*x)), _SQUARES[-1])
    side, patches = choose("sums", side, [1, 2, 4]), count * ceil_div(m, 64) * ceil_div(n, 64) // chip.processors
    down = choose("patches_down", 2 if patches >= 2 and m > 64 else 1, [1, 2, 4])
    across = choose("patches_across", 2 if patches >= 2 * down and n > 64 else 1, [1, 2] if down < 4 else [1])
    threads_down = choose("threads_down", min(16 if m > 8 * side else 8 if m > 4 * side else 4, most), [4, 8, 16])
    threads_across = choose("threads_across", most if n > 8 * side else 8, [8, 16])
    height, width = side * threads_down, side * threads_across  # of the threads' patches, side by side
    counts = splits_of(tiles := count * ceil_div(m, down * height) * ceil_div(n, across * width))
    splits = choose("splits", counts[-1] if tiles < chip.processors else 1, counts)

    ends_in_k = [fastest_axis(product, x.value) in set(product.terms) for x in operands]
    left, right, sums, result = as_matrices(plan, product, anchor, Orders(), ends_in_k)
    for tensor in (result,) if anchor is out else (result, anchor):
        plan[tensor].compute_inline()
    fallbacks = [as_matrix(plan, x.tensor, product, Orders()) for x in epilogue.fallbacks]
    steady = [plan.reindex(x, sums) for x in _steady_inputs(plan[sums].op)]
    if splits > 1:
        tiled = split_reduction(plan, sums, terms, splits)
        total, sums = sums, plan.cache_write(tiled, "local")
        (*batch, i, j), (step, k_loop) = plan[tiled].op.axis, plan[sums].op.reduce_axis
    else:
        tiled, (batch, i, j) = out, matrix_loops(plan[out], epilogue.loops(plan), product, Orders())
        step, k_loop = plan[sums].split(plan[sums].op.reduce_axis[0], terms)

    # Virtual threads set a thread's patches apart, so that neighbouring threads read neighbouring shared memory.
    stage = plan[tiled]
    _, i, j = in_blocks(stage, batch, i, j, down * height, across * width)
    i_patch, j_patch, i, j = stage.tile(i, j, height, width)
    i_thread, j_thread, i, j = stage.tile(i, j, side, side)
    stage.bind(i_patch, "vthread", "vy")
    stage.bind(j_patch, "vthread", "vx")
    stage.bind(thread := stage.fuse(i_thread, j_thread), "threadIdx.x")
    stage.unroll(i)
    stage.vectorize(j)

    for tensor in (sums, *fallbacks) if splits == 1 else (sums,):
        plan[tensor].compute_at(tiled, thread)
    for tensor in steady:
        plan[tensor].compute_at(tiled, thread)
        for axis in plan[tensor].op.axis:
            plan[tensor].unroll(axis)
    plan[sums].reorder(step, k_loop, *plan[sums].op.axis)
    for axis in (k_loop, *plan[sums].op.axis[-2:]):
        plan[sums].unroll(axis)

    for matrix, operand, is_by_terms in zip((left, right), operands, ends_in_k, strict=True):
        shared = _in_groups_of_rows(plan, matrix, side, pads=matrix is right) if is_by_terms else matrix
        plan[shared].set_scope("shared")
        plan[shared].double_buffer()
        own = plan.cache_read(shared, "local", [matrix if is_by_terms else sums])
        plan[own].compute_at(sums, k_loop)
        plan[own].vectorize(plan[own].op.axis[-1])
        plan[shared].compute_at(sums, step)
        lanes = 1 if is_by_terms else _lanes(product, operand)
        fetch_together(plan[shared], lanes, {"threadIdx.x": threads_down * threads_across})
    if splits > 1:
        plan.paragraph()
        batch, i, j = matrix_loops(plan[out], epilogue.loops(plan), product, Orders())
        lanes = result_lanes(product, Orders(), epilogue.lanes(4)) if count * m * n >= 1 << 17 else 1
        add_partial_sums(plan, plan[out], [*batch, i, j], lanes, [total, *fallbacks])


def _steady_inputs(sums: Operation) -> list[Tensor]:
    """List the tensors of which all the terms of a sum read the same element, as those of a distance's gradient do."""
    assert isinstance(sums, ComputeOp)
    reads = (read for x in sums.input_tensors if (read := only_read(sums, x)) is not None)
    return [read_tensor(x) for x in reads if x.variables and sums.reduce_axis[0].var not in x.variables]


def _in_groups_of_rows(plan: Plan, matrix: Tensor, side: int, pads: bool) -> Tensor:
    """Store a matrix as [i // side, k, i % side], so that one wide load reads a patch's rows.

    Where neighbouring threads read neighbouring groups, padding puts those in other banks.
    """
    *batch, i, k = plan[matrix].op.axis
    groups, rows = plan[matrix].split(i, side)
    shared = rearranged(plan, matrix, [*batch, groups, k, rows], "shared")
    if pads:
        plan[shared].storage_align(plan[shared].op.axis[len(batch)], 32, side)
    return shared


def _lanes(product: Product, operand: Side) -> int:
    """Count the neighbours among an operand's rows that are sure to be aligned alike in its tensor, up to 4."""
    if (read := operand.copied) is None or operand.value is not read:
        return 1
    rest, length = product.offset_of(read), Poly.number(1)
    for axis in reversed(operand.own):
        step, others = rest.split(axis.var)
        if (step - length).value != 0:
            break
        rest, length = others, length * Poly.of(axis.dom.extent)
    return math.gcd(4, *(n for x in (rest, length) for n in (x.constant, *x.terms.values())))
