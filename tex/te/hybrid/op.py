"""The operation that a kernel becomes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from tex.te.hybrid.nodes import as_plain_statements
from tex.te.opaque import OpaqueOp
from tex.te.tensor import Operation, Tensor, read_tensor
from tex.tir.axis import IterVar
from tex.tir.buffer import Buffer
from tex.tir.expr import BufferLoad, Cast, Expr, ProducerLoad, Var
from tex.tir.indices import with_values
from tex.tir.node import Node, rewrite
from tex.tir.queries.memory import buffers_read
from tex.tir.stmt import For, Stmt, statements


class HybridOp(OpaqueOp):
    """The operation that a call of a `te.hybrid.script` declares.

    `kernel` is the body with its lines, fills and assertions. The loops of `hints` keep their order if they race.
    """

    def __init__(
        self,
        name: str,
        inputs: Mapping[Buffer, Tensor],
        outputs: Sequence[Buffer],
        kernel: Stmt,
        axes: Mapping[Var, IterVar],
        hints: Sequence[IterVar],
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        read = {buffer: inputs[buffer] for buffer in inputs if buffer in buffers_read(kernel)}
        super().__init__(name, [*read.values()], [*read], outputs, as_plain_statements(kernel), "HybridOp", attrs)
        self.kernel, self.hints = kernel, dict.fromkeys(hints)
        loops = (stmt for stmt in reversed(statements(kernel)) if isinstance(stmt, For))
        self.loops = {axes[loop.loop_var]: loop for loop in loops if loop.loop_var in axes}

    def with_inlined(self, rules: Mapping[Tensor, Operation]) -> HybridOp:
        """Make a copy that has the rules of these tensors, which are no reductions, where this one reads them."""
        tensors = dict(zip(self.input_buffers, self.inputs, strict=True))
        buffers = {tensor: buffer for buffer, tensor in tensors.items()}

        def element(tensor: Tensor, indices: Sequence[Expr]) -> Expr:
            if tensor not in rules:
                buffer = buffers.setdefault(tensor, Buffer(tensor.name, tensor.dtype, tuple(tensor.shape)))
                tensors[buffer] = tensor
                return BufferLoad(buffer, tuple(indices))
            values = {axis.var: index for axis, index in zip(rules[tensor].axis, indices, strict=True)}
            value = rewrite(with_values(rules[tensor].body[tensor.value_index], values), in_rule)
            return Cast(value.dtype, value) if value.dtype.is_integer else value  # which wraps, as a store would

        def in_rule(node: Node) -> Node:
            return cached(read_tensor(node), node.indices) if isinstance(node, ProducerLoad) else node

        def in_kernel(node: Node) -> Node:
            is_inlined = isinstance(node, BufferLoad) and tensors.get(node.buffer) in rules
            return cached(tensors[node.buffer], node.indices) if is_inlined else node  # type: ignore[attr-defined]

        cached = cache(element)
        kernel, axes = rewrite(self.kernel, in_kernel), {axis.var: axis for axis in self.loops}
        copy = HybridOp(self.name, tensors, self.output_buffers, kernel, axes, [*self.hints], self.attrs)
        copy.span = self.span
        return copy

    @property
    def axis(self) -> list[IterVar]:
        """The loops: each loop before those inside it and, as in TVM, after those that follow it."""
        return list(self.loops)

    @property
    def root_axes(self) -> list[IterVar]:
        return self.axis

    @property
    def reduce_axis(self) -> list[IterVar]:
        return []
