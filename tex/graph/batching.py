"""One graph for a whole batch of samples. Only what depends on a batched input gets an axis for them.

    U[j] = exp(W[j])                 U[j] = exp(W[j])
    Y[j] = X[j] * U[j]       =>      Y[b, j] = X[b, j] * U[j]

The axis comes first, but second in a scan, whose first counts the steps.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tex.dtype import INT32
from tex.graph.redeclaring import redeclared
from tex.graph.saving import inside_scans
from tex.te.declare import compute, placeholder
from tex.te.hybrid.nodes import Fill, Located
from tex.te.hybrid.op import HybridOp
from tex.te.opaque import ExternOp
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, Operation, Tensor, producers_first, read_tensor
from tex.tir.axis import AxisKind, IterVar, Range, new_axis
from tex.tir.buffer import Buffer
from tex.tir.expr import ZERO, BufferLoad, Expr, ProducerLoad, Var
from tex.tir.node import Node, rewrite
from tex.tir.stmt import (
    Allocate,
    BufferStore,
    For,
    SeqStmt,
    Stmt,
    allocate,
    loop,
    map_bodies,
    rewrite_statements,
    statements,
)


def can_batch(outputs: Sequence[Tensor], mapped: Collection[Tensor]) -> bool:
    """Whether no foreign code lies between the `mapped` inputs and the outputs. It knows of just one sample."""
    varying = _varying(producers_first(x.op for x in outputs), mapped)
    return not any(isinstance(op, ExternOp) or (isinstance(op, HybridOp) and op.body.calls_out) for op in varying)


def batched(outputs: Sequence[Tensor], mapped: Collection[Tensor], size: Expr) -> tuple[list[Tensor], list[Tensor]]:
    """Declare the outputs for `size` samples, and give them with the new inputs that stand for the `mapped` ones."""
    ops = producers_first(x.op for x in (*mapped, *outputs))
    batch, varying = (
        _Batch(size, inside_scans(ops) | {op for op in ops if isinstance(op, ScanOp)}),
        _varying(ops, mapped),
    )
    for op in (op for op in ops if op in varying):
        batch.copies |= zip(op.outputs, batch.declare(op), strict=True)
    return [*map(batch.samples_first, outputs)], [batch.copies[x] for x in mapped]


def _varying(ops: Sequence[Operation], mapped: Collection[Tensor]) -> set[Operation]:
    """Find the operations that differ between samples. All the parts of a scan do if one does."""
    varying, count = {x.op for x in mapped}, 0
    while count < (count := len(varying)):
        for op in ops:
            if any(x.op in varying for x in op.input_tensors):
                varying |= {op, *(x.op for x in op.parts)} if isinstance(op, ScanOp) else {op}
    return varying


class _Batch:
    def __init__(self, size: Expr, in_scans: Collection[Operation]) -> None:
        self._size, self._in_scans = size, in_scans
        self.copies: dict[Tensor, Tensor] = {}

    def _with_sample(self, op: Operation, entries: Sequence[Expr], own: Expr) -> tuple[Expr, ...]:
        """Put the samples' index or extent among those of an operation's tensors."""
        place = int(op in self._in_scans and not isinstance(op, HybridOp))
        return (*entries[:place], own, *entries[place:])

    def _element(self, x: Tensor, indices: Sequence[Expr], sample: Expr) -> Expr:
        if x not in self.copies:
            return ProducerLoad(x, tuple(indices))
        return ProducerLoad(self.copies[x], self._with_sample(x.op, indices, sample))

    def samples_first(self, x: Tensor) -> Tensor:
        if x in self.copies and x.op not in self._in_scans:
            return self.copies[x]
        return compute([self._size, *x.shape], lambda b, *i: self._element(x, i, b), f"{x.name}.samples")

    def declare(self, op: Operation) -> Sequence[Tensor]:
        match op:
            case ComputeOp():
                sample = Var("sample", INT32)
                extents = {sample: self._size} | {axis.var: axis.dom.extent for axis in op.axis}
                order = self._with_sample(op, [axis.var for axis in op.axis], sample)
                own = {var: extents[var] for var in order if isinstance(var, Var)}
                attrs = {name: x for name, x in op.attrs.items() if name != "gradient"}  # which is one sample's
                return redeclared(op, own, lambda x: self._element(read_tensor(x), x.indices, sample), attrs)
            case ScanOp():
                groups = op.init, op.update, op.state_placeholder
                init, update, state = ([self.copies[x] for x in group] for group in groups)
                return ScanOp(op.name, init, update, state, [], op.tag, op.attrs).outputs
            case HybridOp():
                return self._kernel(op).outputs
        return [placeholder(self._with_sample(op, x.shape, self._size), x.dtype, x.name) for x in op.outputs]

    def _kernel(self, op: HybridOp) -> HybridOp:
        """Put a loop over the samples around each of a kernel's outermost nests."""
        axes, given = {axis.var: axis for axis in op.loops}, dict(zip(op.input_buffers, op.inputs, strict=True))
        buffers: dict[Buffer, Buffer] = {}

        def widened(old: Buffer) -> Buffer:
            return buffers.setdefault(old, replace(old, shape=(self._size, *old.shape)))

        def for_sample(stmt: Stmt, sample: Var) -> Stmt:
            def rule(node: Node) -> Node:
                if isinstance(node, BufferLoad | BufferStore) and node.buffer in buffers:
                    return node.replace(buffer=buffers[node.buffer], indices=(sample, *node.indices))
                return node

            return rewrite(stmt, rule)

        def spelled_out(stmt: Stmt) -> Stmt:
            """Turn a fill into loops, if it is to set only one sample."""
            if not isinstance(stmt, Fill) or stmt.store.buffer not in buffers:
                return stmt
            loops = stmt.as_loops()
            own = (x for x in statements(loops) if isinstance(x, For))
            axes.update({x.loop_var: IterVar(Range(x.min, x.extent), x.loop_var, AxisKind.SPATIAL) for x in own})
            return loops

        def distributed(stmt: Stmt) -> Stmt:
            match stmt:
                case Located() | SeqStmt():
                    return map_bodies(stmt, distributed)
                case Allocate(own, _, body) if all(x.scope == "global" for x in own):
                    return allocate([*map(widened, own)], distributed(body))
                case Fill():
                    return for_sample(stmt, Var("sample", INT32))
            axis = new_axis("sample", Range(ZERO, self._size), AxisKind.SPATIAL)
            axes[axis.var] = axis
            return loop(axis.var, self._size, for_sample(rewrite_statements(stmt, spelled_out), axis.var))

        inputs = {widened(old): self.samples_first(x) for old, x in given.items() if x in self.copies}
        inputs |= {old: x for old, x in given.items() if x not in self.copies}
        outputs = [*map(widened, op.output_buffers)]
        made = HybridOp(op.name, inputs, outputs, distributed(op.kernel), axes, [*op.hints], op.attrs)
        made.span = op.span
        return made
