"""A sink too wide for registers takes a loop on the host, which stores the large stages for some rows at a time."""

from __future__ import annotations

import math

from tex.autoschedule.common.graph import Stored, ceil_div
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.common.sweeps import LONG, MODEST_BYTES, length
from tex.autoschedule.gpu.blocks import THREADS
from tex.autoschedule.gpu.sweeps.jobs import Job
from tex.autoschedule.gpu.sweeps.weighted import multiply_weights
from tex.base.chips import Chip
from tex.te.tensor import Operation, reads_in
from tex.tir.axis import IterVar
from tex.tir.gpu.layouts import CHUNK_BYTES

_TILE = 128  # rows, of which a slab has a multiple
BESIDE_A_SLAB = MODEST_BYTES * 3 // 4  # of scratch memory for a product's copies, such as its operands' pieces


def _rows_of_a_slab(job: Job) -> int:
    """Choose a slab whose float32 elements take half of what is modest, which leaves room for their pieces."""
    each = 4 * math.prod(length(x) for n, x in job.space.extents.items() if n != job.rows)
    if (columns := job.space.extents[job.columns]).variables:  # which may turn out long, whatever their hint
        each *= ceil_div(LONG, length(columns))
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
    features = job.space.own_axes(sink)
    if len(features) == len(sums.op.reduce_axis) == 1 and job.space.reduces(sink, job.columns):
        axes = dict(zip(sink.op.axis, sums.op.axis, strict=True))
        multiply_weights(plan, chip, sums.tensor, axes[job.axis(sink, job.rows)], axes[features[0]])
    return [x.op for x in made]


def _same_row(reader: Stored, sink: Stored, row: IterVar) -> IterVar | None:
    """Find the axis by which an elementwise stage takes the rows of a sink, and nothing else that is large."""
    reads = [x for part in reader.expressions for x in reads_in(part)]
    if reader.op.reduce_axis or reader.op.num_outputs > 1 or reader.calls_out or len(reads) > 1 or not reader.is_whole:
        return None
    index = next(i for i, x in zip(reads[0].indices, sink.op.axis, strict=True) if x is row)
    is_apart = sum(not x.variables.isdisjoint(index.variables) for x in reads[0].indices) == 1
    return next((x for x in reader.op.axis if is_apart and x.var is index and x.dom.extent is row.dom.extent), None)
