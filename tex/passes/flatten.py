"""Give every access one index, the element's offset in its buffer.

A[i, j]    =>    A[i * 8 + j]        for A of shape [4, 8]
"""

from __future__ import annotations

from tex.tir.buffer import Buffer
from tex.tir.expr import ZERO, Add, BufferLoad, Expr, Mul
from tex.tir.node import Node, rewrite
from tex.tir.stmt import BufferStore, Stmt, is_expr


def flatten_buffers(stmt: Stmt) -> Stmt:
    def flattened(node: Node) -> Node:
        if isinstance(node, BufferLoad | BufferStore):
            return node.replace(indices=(_offset(node.buffer, node.indices),))
        return node

    return rewrite(stmt, flattened, lambda node: is_expr(node) and not node.reads)


def _offset(buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
    offset: Expr = ZERO
    for dimension, index in enumerate(indices):
        if buffer.strides is None:
            offset = Add(Mul(offset, buffer.shape[dimension]), index)
        else:
            offset = Add(offset, Mul(index, buffer.strides[dimension]))
    return offset
