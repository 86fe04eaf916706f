"""Products of float32 weights and halves, in which the threads cut the weights to pieces in their registers.

An ordinary product in pieces first stores a copy of each operand. That would double the memory of a slab. And it would
treble the traffic of a decoding step, in which a few heads' weights meet all the values that they share.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tex.autoschedule.common.graph import Stored, ceil_div, described, estimate, unplaced_stages
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.common.sweeps import length
from tex.autoschedule.gpu.blocks import fetch_together, in_blocks, split_reduction
from tex.autoschedule.gpu.chip import working_instructions
from tex.autoschedule.gpu.matrices import Orders, as_matrices, find_product
from tex.autoschedule.gpu.strides import are_foreseen
from tex.autoschedule.gpu.sweeps.kernel import is_box
from tex.autoschedule.gpu.sweeps.tensor_cores import fetch_operand
from tex.base.chips import WARP, Chip
from tex.dtype import FLOAT32, HALVES
from tex.schedule.matrices import seeing_through
from tex.schedule.weighted_sums import weighted_sum
from tex.te.fallbacks import is_fallback
from tex.te.tensor import Tensor, read_tensor, reads_in
from tex.tir.axis import IterVar
from tex.tir.gpu.layouts import CHUNK_BYTES

_DEPTH = _FEW_ROWS = 64  # terms of a step; rows of the smaller tile
_LEAST_TERMS, _LEAST_COLUMNS = 512, 32  # of a product with few rows
_LEAST_STEPS, _MOST_SLOTS = 4, 3


def schedule_few_weights(plan: Plan, chip: Chip, stages: list[Stored]) -> list[Stored]:
    """Schedule the products of a few rows of weights, and return the stages that are left."""
    is_changed = False
    for stage in (x for x in stages if chip.arch >= 80 and x.op.reduce_axis and x.is_whole and not is_fallback(x.op)):
        if stage.calls_out or not stage.may_reassociate or not any(x.tensor.dtype in HALVES for x in stage.accesses):
            continue
        op = seeing_through(stage.op, [x for x in plan.schedule.stages if x.is_inlined])
        if (product := find_product(op, range(len(op.axis)))) is None or not product.is_sum_of_products:
            continue
        (_, rows, columns, _), values = product.sizes, product.right.copied
        terms = math.prod(length(x.dom.extent) for x in product.terms)
        is_mixed = product.left.dtype is op.body[0].dtype is FLOAT32 and product.right.dtype in HALVES
        is_in_rows = values is not None and product.offset_of(values).slope(product.right.own[-1].var) == 1
        is_skinny = 1 < rows < min(_FEW_ROWS // 2, columns) and terms >= _LEAST_TERMS and columns >= _LEAST_COLUMNS
        if is_mixed and is_in_rows and is_skinny and plan.choose(stage.tensor, "few_weights", True, [False]):
            plan.paragraph()
            left, right, sums, result = as_matrices(plan, product, stage.tensor, Orders(), (True, False))
            for tensor in [result] if stage.is_result else [result, stage.tensor]:
                plan[tensor].compute_inline()
            multiply_weights(plan, chip, sums, plan[sums].op.axis[-2], plan[sums].op.axis[-1], [left, right])
            is_changed = True
    return unplaced_stages(plan) if is_changed else stages


def multiply_weights(
    plan: Plan, chip: Chip, sums: Tensor, row: IterVar, column: IterVar, inlined: Sequence[Tensor] = ()
) -> None:
    """Schedule a stage if it is such a product, and else leave it as it is. Its fetches compute those `inlined`."""
    op = described(plan, sums).expanded
    (k,), found = op.reduce_axis, weighted_sum(op, column)
    if found is None or found.weight.dtype is not FLOAT32 or chip.arch < 80 or row.var in found.read.variables:
        return
    sides = {row.var, column.var}
    reads = [x for x in dict.fromkeys(reads_in(op.body[0])) if k.var in x.variables and x.variables & sides]
    tiles = {x: [n for n, at in enumerate(x.indices) if at.variables & {*sides, k.var}] for x in reads}
    are_boxes = len({x.producer for x in reads}) == len(reads) and all(
        is_box(x.indices, [*sides, k.var]) for x in reads
    )
    height = _FEW_ROWS if estimate(row) <= _FEW_ROWS else 2 * _FEW_ROWS
    width = _DEPTH if estimate(column) <= _DEPTH else min((256, 192, 128), key=lambda x: -estimate(column) % x)
    nbytes = sum((width if x is found.read else height + 8) * (_DEPTH + 8) * x.dtype.itemsize for x in reads)
    slots, family = min(chip.shared_bytes // max(nbytes, 1), _MOST_SLOTS), next(working_instructions(chip), None)
    if not are_boxes or found.read not in tiles or slots < 2 or family is None:
        return

    batch, threads = [x for x in op.axis if x is not row and x is not column], 2 * height
    blocks = math.prod(map(estimate, batch)) * ceil_div(estimate(row), height) * ceil_div(estimate(column), width)
    room = chip.processors * (4 if height == _FEW_ROWS else 1)
    parts = min(room // blocks, length(k.dom.extent) // (_LEAST_STEPS * _DEPTH))
    if is_split := parts > 1 and are_foreseen(op.axis):
        batch.insert(0, plan[sums := split_reduction(plan, sums, _DEPTH, parts)].op.axis[0])
    stage, out = plan[plan.cache_write(sums, "local", wide=True)], plan[sums]
    own = dict(zip(out.op.axis, stage.op.axis, strict=True))
    out.reorder(*batch, row, column)
    block, i, j = in_blocks(out, batch, row, column, height, width)
    step, terms = stage.op.reduce_axis if is_split else stage.split(stage.op.reduce_axis[0], _DEPTH)
    stage.reorder(*(own[x] for x in batch), step, own[row], own[column], terms)
    shape, warps = (height, width, _DEPTH), (threads // WARP, 1)
    stage.mma(own[row], own[column], terms, shape, warps, family, tf32=chip.allows_tf32, left_in_registers=True)
    stage.pipeline(step, slots)
    stage.compute_at(sums, block)
    out.vectorize(out.distribute(i, j, stage.tensor))
    copies = {x: plan[plan.cache_read(read_tensor(x), "shared", [stage.tensor], indirect=True)] for x in tiles}
    for tensor in inlined:
        plan[tensor].compute_inline()
    for read, shared in copies.items():
        shared.compute_at(stage.tensor, step)
        if read is found.read:
            fetch_operand(plan, chip, family, sums, shared.tensor, tiles[read], threads)
        else:  # so padded that the lanes' rows start in different banks
            shared.storage_align(shared.op.axis[tiles[read][0]], WARP, 8 if k.var in read.indices[-1].variables else 4)
            fetch_together(shared, CHUNK_BYTES // read.dtype.itemsize, {"threadIdx.x": threads})
