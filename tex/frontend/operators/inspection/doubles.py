"""A graph declared again with float64 for every float: its tensors, its constants, and what it casts to.

Code that tex cannot see into, such as a call of C, still gets the dtypes that it was written for.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tex.dtype import FLOAT64, DType
from tex.graph.model.rebuilding import reading
from tex.te.declare import compute, placeholder
from tex.te.hybrid.op import HybridOp
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first, read_tensor
from tex.tir import expr as e
from tex.tir.api.rules import MATH
from tex.tir.axis import IterVar, Range
from tex.tir.buffer import Buffer
from tex.tir.node import N, Node, rewrite_originals
from tex.tir.stmt import Allocate, BufferStore


def in_float64(inputs: Sequence[Tensor | e.Var], outputs: Sequence[Tensor]) -> tuple[list[Any], list[Tensor]]:
    """Return the inputs and the outputs of the wide graph."""
    wide = _Doubles()
    for op in producers_first(x.op for x in (*inputs, *outputs) if isinstance(x, Tensor)):
        wide.copies |= zip(op.outputs, wide.outputs_of(op), strict=True)
    return [wide.copies[x] if isinstance(x, Tensor) else wide.of(x) for x in inputs], [wide.copies[x] for x in outputs]


def _wide(dtype: DType) -> DType:
    return FLOAT64.with_lanes(dtype.lanes) if dtype.is_float else dtype


def _converted(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else compute(x.shape, lambda *i: x(*i).astype(dtype), x.name)


class _Doubles:
    def __init__(self) -> None:
        self.copies: dict[Any, Any] = {}  # of tensors, buffers, variables and reducers

    def outputs_of(self, op: Operation) -> Sequence[Tensor]:
        copies = self.copies
        if isinstance(op, PlaceholderOp):
            return [placeholder(op.shape, _wide(op.dtype), op.name)]
        if isinstance(op, ComputeOp):
            axes = {x: IterVar(Range(*map(self.of, x.dom)), x.var, x.kind) for x in op.reduce_axis}
            body = [self.of(x) for x in op.body]
            return op.with_body([x.replace(axis=(*axes.values(),)) for x in body] if axes else body).outputs
        if isinstance(op, ScanOp):
            groups = op.init, op.update, op.state_placeholder
            init, update, state = ([copies.get(x) or self.outputs_of(x.op)[0] for x in own] for own in groups)
            return ScanOp(op.name, init, update, state, [], op.tag, op.attrs).outputs
        if isinstance(op, HybridOp) and not op.kernel.calls_out:
            inputs = {self._buffer(buffer): copies[x] for buffer, x in zip(op.input_buffers, op.inputs, strict=True)}
            results, loops = [*map(self._buffer, op.output_buffers)], {x.var: x for x in op.loops}
            return HybridOp(op.name, inputs, results, self.of(op.kernel), loops, [*op.hints], op.attrs).outputs
        narrow = reading(op, {x: _converted(copies[x], x.dtype) for x in op.input_tensors})
        return [_converted(x, _wide(x.dtype)) for x in narrow.outputs]

    def of(self, root: N) -> N:
        return rewrite_originals(root, self._rule)

    def _rule(self, old: Any, node: Node) -> Node:
        match node:
            case e.FloatImm(dtype) | e.Cast(dtype) if dtype.is_float:
                return node.replace(dtype=_wide(dtype))
            case e.Var(name, dtype) if dtype.is_float:
                return self.copies.setdefault(node, e.Var(name, _wide(dtype)))  # type: ignore[no-any-return]
            case e.Call(dtype, name) if type(node) is e.Call and name in MATH:
                return node.replace(dtype=_wide(dtype))
            case e.Call(dtype, _, args):
                narrow = (x if x.dtype is y.dtype else e.cast(x, y.dtype) for x, y in zip(args, old.args, strict=True))
                call = node.replace(args=tuple(narrow))
                return e.cast(call, _wide(dtype)) if dtype.is_float else call
            case e.ProducerLoad():
                return node.replace(producer=self.copies[read_tensor(node)])
            case e.Reduce(combiner):
                return node.replace(combiner=self._reducer(combiner))
            case e.BufferLoad(buffer=buffer) | BufferStore(buffer=buffer):
                return node.replace(buffer=self._buffer(buffer))
            case Allocate(buffers):
                return node.replace(buffers=tuple(map(self._buffer, buffers)))
        return node

    def _buffer(self, buffer: Buffer) -> Buffer:
        return self.copies.setdefault(buffer, replace(buffer, dtype=_wide(buffer.dtype)))  # type: ignore[no-any-return]

    def _reducer(self, old: e.CommReducer) -> e.CommReducer:
        parts: Any = (tuple(map(self.of, x)) for x in (old.lhs, old.rhs, old.result, old.identity_element))
        return self.copies.setdefault(old, type(old)(old.name, *parts))  # type: ignore[no-any-return]
