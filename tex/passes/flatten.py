"""Give every access one index, the element's offset in its buffer.

A[i, j]    =>    A[i * 8 + j]        for A of shape [4, 8]
"""

from __future__ import annotations

from functools import reduce

from tex.tir.buffer import Buffer, row_major
from tex.tir.expr import Add, BufferLoad, Expr, Mul
from tex.tir.node import Node, rewrite
from tex.tir.stmt import BufferStore, Stmt, is_expr


def flatten_buffers(stmt: Stmt) -> Stmt:
    def flattened(node: Node) -> Node:
        if isinstance(node, BufferLoad | BufferStore):
            return node.replace(indices=(_offset(node.buffer, node.indices),))
        return node

    return rewrite(stmt, flattened, lambda node: is_expr(node) and not node.reads)


def _offset(buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
    if buffer.strides is None:
        return row_major(indices, buffer.shape)
    steps: list[Expr] = [*map(Mul, indices, buffer.strides)]
    return reduce(Add, steps)
