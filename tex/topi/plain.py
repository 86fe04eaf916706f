"""Schedules that are right for any graph of `te.compute`, and keep the machine busy, but use no caches.

They serve the operators whose speed is that of memory: elementwise ones, reductions, softmax and pooling.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from tex.schedule.schedule import Schedule, create_schedule
from tex.schedule.stage import Stage
from tex.te.declare import thread_axis
from tex.te.tensor import ComputeOp
from tex.tir.axis import IterVar
from tex.topi.graphs import estimate

_THREADS = 128  # in a block
_VECTOR = 16  # elements; tex cuts it to the machine's width
_WORTH_SHARING = 1 << 14  # steps, below which waking the CPU's threads costs more than it saves


def _count(axes: Iterable[IterVar]) -> int:
    return math.prod(estimate(axis.dom.extent) for axis in axes)


def _stored_stages(s: Schedule) -> list[Stage]:
    """Inline all but the reductions, the outputs and what other kinds of operation read. Return the rest."""
    computes = [stage for stage in s.stages if isinstance(stage.op, ComputeOp)]
    stored = {*s.outputs, *(x.op for stage in s.stages if stage not in computes for x in stage.op.input_tensors)}
    for stage in computes:
        if isinstance(op := stage.op, ComputeOp) and op.reduction is None and op not in stored:
            stage.compute_inline()
    return [stage for stage in computes if not stage.is_inlined]


def for_cpu(outs: Any) -> Schedule:
    """Rows go to threads, and vectors run along the rows of whatever is not a reduction."""
    s = create_schedule(outs)
    for stage in _stored_stages(s):
        outer = stage.op.axis
        if outer and not stage.op.reduce_axis:
            pieces, lanes = stage.split(outer.pop(), _VECTOR)
            stage.vectorize(lanes)
            outer = outer if _count(outer) > 1 else [*outer, pieces]
        if outer and _count(stage.leaf_iter_vars) >= _WORTH_SHARING:
            stage.parallel(stage.fuse(*outer))
    return s


def for_gpu(outs: Any) -> Schedule:
    """A thread for each element; or a block for each, where the reductions are long and few."""
    s = create_schedule(outs)
    for stage in _stored_stages(s):
        elements = stage.fuse(*stage.op.axis)
        if _count(stage.op.reduce_axis) >= max(_THREADS, _count(stage.op.axis) // 16):
            block, (_, thread) = elements, stage.split(stage.fuse(*stage.op.reduce_axis), _THREADS)
        else:
            block, thread = stage.split(elements, _THREADS)
        stage.bind(block, thread_axis("blockIdx.x"))
        stage.bind(thread, thread_axis("threadIdx.x"))
    return s
