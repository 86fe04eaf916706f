"""Copies of a graph's operations that read other tensors."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from tex.schedule.analysis.reads import find_stray_reads
from tex.schedule.analysis.scans import find_cells, find_feeders
from tex.schedule.schedule import create_schedule
from tex.te.opaque import OpaqueOp
from tex.te.recurrence import ScanOp, scan
from tex.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first, read_tensor
from tex.tir.axis import IterVar, Range
from tex.tir.expr import Expr, ProducerLoad, Reduce, map_reads
from tex.tir.indices import as_list


def reading(op: Operation, copies: Mapping[Tensor, Tensor]) -> Operation:
    """Make a copy of `op` that reads `copies[x]` for each such `x`."""
    if isinstance(op, ComputeOp):
        return op.with_body(body_reading(op, lambda x: x.replace(producer=copies.get(read_tensor(x), x.producer))))
    if isinstance(op, ScanOp):
        parts = ([copies.get(x, x) for x in own] for own in (op.init, op.update, op.state_placeholder))
        new: Operation = as_list(scan(*parts, name=op.name, tag=op.tag, attrs=op.attrs))[0].op
        new.span = op.span
        return new
    assert isinstance(op, OpaqueOp | PlaceholderOp)
    other = copy.copy(op)
    other.outputs = tuple(Tensor(other, x.value_index, x.shape, x.dtype) for x in op.outputs)
    if isinstance(other, OpaqueOp):
        other.inputs = [copies.get(x, x) for x in other.inputs]
    return other


def body_reading(op: ComputeOp, replace: Callable[[ProducerLoad], Expr]) -> list[Expr]:
    """Replace each read in a rule, and in the limits of its reduce axes."""
    body = [map_reads(part, replace) for part in op.body]
    if not any(limit.reads for k in op.reduce_axis for limit in k.dom):
        return body
    axes = tuple(IterVar(Range(*(map_reads(x, replace) for x in k.dom)), k.var, k.kind) for k in op.reduce_axis)
    return [part.replace(axis=axes) for part in body if isinstance(part, Reduce)]


def find_steps(outputs: Sequence[Tensor]) -> set[Operation]:
    """Find what has a meaning only in the steps of a scan: its cell, and a rule like `X[t - 1]` with its readers."""
    ops, results = producers_first(x.op for x in outputs), {x.op for x in outputs}
    if not any(isinstance(x, ScanOp) for x in ops):
        return set()
    steps = set(find_cells(create_schedule(outputs).stages, results))
    feeders = find_feeders({op: op for op in ops}, results)
    for op in (op for op in ops if op in feeders and isinstance(op, ComputeOp)):
        if any(x.op in steps for x in op.input_tensors) or any(find_stray_reads(op)):
            steps.add(op)
    return steps


def readers_of(ops: Iterable[Operation]) -> dict[Operation, list[Operation]]:
    readers = defaultdict(list)
    for op in ops:
        for producer in dict.fromkeys(x.op for x in op.input_tensors):
            readers[producer].append(op)
    return readers
