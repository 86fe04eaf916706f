"""The operation that a kernel becomes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tex.te.hybrid.nodes import as_plain_statements
from tex.te.opaque import OpaqueOp
from tex.te.tensor import Tensor
from tex.tir.axis import IterVar
from tex.tir.buffer import Buffer
from tex.tir.expr import Var
from tex.tir.stmt import For, Stmt, buffers_read, statements


class HybridOp(OpaqueOp):
    """`kernel` is the body with its lines, fills and assertions. The loops of `hints` keep their order if they race."""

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
        self.kernel, self.hints = kernel, frozenset(hints)
        loops = (stmt for stmt in reversed(statements(kernel)) if isinstance(stmt, For))
        self.loops = {axes[loop.loop_var]: loop for loop in loops if loop.loop_var in axes}

    @property
    def axis(self) -> list[IterVar]:
        """Each loop before those inside it and, as in TVM, after those that follow it."""
        return list(self.loops)

    @property
    def root_axes(self) -> list[IterVar]:
        return self.axis

    @property
    def reduce_axis(self) -> list[IterVar]:
        return []
