"""A sink too wide for registers takes a loop on the host, which stores the large stages for some rows at a time."""

from __future__ import annotations

import math

from tex.autoschedule.common.graph import Stored, ceil_div, described, estimate
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.common.sweeps import MODEST_BYTES, length
from tex.autoschedule.gpu.blocks import THREADS, fetch_together, in_blocks
from tex.autoschedule.gpu.chip import working_instructions
from tex.autoschedule.gpu.sweeps.jobs import Job, is_constant
from tex.autoschedule.gpu.sweeps.kernel import is_box
from tex.autoschedule.gpu.sweeps.tensor_cores import fetch_operand
from tex.base.chips import WARP, Chip
from tex.dtype import FLOAT32
from tex.schedule.weighted_sums import weighted_sum
from tex.te.tensor import Operation, Tensor, read_tensor, reads_in
from tex.tir.axis import IterVar
from tex.tir.gpu.layouts import CHUNK_BYTES

_DEPTH = 64  # terms of a step
_TILE = 128  # rows, of which a slab has a multiple


def _rows_of_a_slab(job: Job) -> int:
    """Choose a slab whose float32 elements take half of what is modest, which leaves room for their pieces."""
    each = 4 * math.prod(length(x) for n, x in job.space.extents.items() if n != job.rows)
    return max(MODEST_BYTES // 2 // each // _TILE, 1) * _TILE


def in_slabs(plan: Plan, chip: Chip, job: Job) -> list[Operation]:
    """Rewrite a sink, and schedule the kernel that gathers its slabs. Return the new stages."""
    (sink,), through = job.sinks, [x.tensor for x in job.large]
    last, row = sink, job.axis(sink, job.rows)
    if (reader := sink.only_reader) is not None and (own := _same_row(reader, sink, row)) is not None:
        last, row, through = reader, own, [*through, sink.tensor]  # so that the sums are not stored whole
    rows = _rows_of_a_slab(job)
    rows = plan.choose(sink.tensor, "slab", rows, [_TILE, max(rows // 2, _TILE), rows * 2, rows * 4])
    made = plan.in_slabs(last.tensor, row, rows, through)
    stage, lanes = plan[last.tensor], CHUNK_BYTES // last.tensor.dtype.itemsize
    *outer, inner = stage.leaves[1:]
    if lanes > 1 and length(last.tensor.shape[-1]) % lanes == 0:
        inner, vector = stage.split(inner, lanes)
        stage.vectorize(vector)
    block, thread = stage.split(stage.fused([*outer, inner]), THREADS)
    stage.bind(block, "blockIdx.x")
    stage.bind(thread, "threadIdx.x")
    sums = plan[made[-1 if last is sink else -2]]
    if len(features := job.space.own_axes(sink)) == 1 and len(sums.op.reduce_axis) == 1:
        axes = dict(zip(sink.op.axis, sums.op.axis, strict=True))
        _with_weights_in_registers(plan, chip, sums.tensor, axes[job.axis(sink, job.rows)], axes[features[0]])
    return [x.op for x in made]


def _with_weights_in_registers(plan: Plan, chip: Chip, sums: Tensor, row: IterVar, column: IterVar) -> None:
    """Multiply float32 weights by halves, if that is what a stage does. Ordinary products would store their pieces."""
    op = described(plan, sums).expanded
    (k,), found = op.reduce_axis, weighted_sum(op, column)
    if found is None or found.weight.dtype is not FLOAT32 or chip.arch < 80 or row.var in found.read.variables:
        return
    reads = [
        x for x in dict.fromkeys(reads_in(op.body[0])) if k.var in x.variables and x.variables & {row.var, column.var}
    ]
    tiles = {x: [n for n, at in enumerate(x.indices) if at.variables & {row.var, column.var, k.var}] for x in reads}
    is_plain = len({x.producer for x in reads}) == len(reads) and all(
        is_box(x.indices, [row.var, column.var, k.var]) for x in reads
    )
    width = min((256, 192, 128), key=lambda x: -estimate(column) % x)
    nbytes = sum((width if x is found.read else _TILE + 8) * (_DEPTH + 8) * x.dtype.itemsize for x in reads)
    slots = min(chip.shared_bytes // max(nbytes, 1), 3)
    if (
        not is_plain
        or found.read not in tiles
        or slots < 2
        or (family := next(working_instructions(chip), None)) is None
    ):
        return

    batch = [x for x in op.axis if x is not row and x is not column]
    blocks = math.prod(map(estimate, batch)) * ceil_div(estimate(row), _TILE) * ceil_div(estimate(column), width)
    if (parts := chip.processors // blocks) > 1 and all(map(is_constant, op.root_axes)):
        outer, _ = plan[sums].split(k, ceil_div(estimate(k), parts * _DEPTH) * _DEPTH)
        batch.insert(0, plan[sums := plan.rfactor(sums, outer, 0)].op.axis[0])
    stage, out = plan[plan.cache_write(sums, "local", wide=True)], plan[sums]
    own = dict(zip(out.op.axis, stage.op.axis, strict=True))
    out.reorder(*batch, row, column)
    block, i, j = in_blocks(out, batch, row, column, _TILE, width)
    step, terms = stage.split(stage.op.reduce_axis[0], _DEPTH)
    stage.reorder(*(own[x] for x in batch), step, own[row], own[column], terms)
    warps, is_cut = (THREADS // WARP, 1), chip.allows_tf32
    stage.mma(own[row], own[column], terms, (_TILE, width, _DEPTH), warps, family, tf32=is_cut, left_in_registers=True)
    stage.pipeline(step, slots)
    stage.compute_at(sums, block)
    out.vectorize(out.distribute(i, j, stage.tensor))
    for read, dimensions in tiles.items():
        shared = plan[plan.cache_read(read_tensor(read), "shared", [stage.tensor], indirect=True)]
        shared.compute_at(stage.tensor, step)
        if read is found.read:
            fetch_operand(plan, chip, family, sums, shared.tensor, dimensions, THREADS)
        else:  # so padded that the lanes' rows start in different banks
            shared.storage_align(shared.op.axis[dimensions[0]], WARP, 8 if k.var in read.indices[-1].variables else 4)
            fetch_together(shared, CHUNK_BYTES // read.dtype.itemsize, {"threadIdx.x": THREADS})


def _same_row(reader: Stored, sink: Stored, row: IterVar) -> IterVar | None:
    """Find the axis by which an elementwise stage takes the rows of a sink, and nothing else that is large."""
    reads = [x for part in reader.expressions for x in reads_in(part)]
    if reader.op.reduce_axis or reader.op.num_outputs > 1 or reader.calls_out or len(reads) > 1 or not reader.is_whole:
        return None
    index = next(i for i, x in zip(reads[0].indices, sink.op.axis, strict=True) if x is row)
    is_apart = sum(not x.variables.isdisjoint(index.variables) for x in reads[0].indices) == 1
    return next((x for x in reader.op.axis if is_apart and x.var is index and x.dom.extent is row.dom.extent), None)
