"""Replace each loop marked `unroll` with copies of its body.

for i in unrolled(2):    =>    B[0] = A[0]
    B[i] = A[i]                B[1] = A[1]

A loop whose extent is symbolic, or whose copies would swamp the C compiler, stays a loop.
"""

from __future__ import annotations

from tex.arith.poly import integer
from tex.tir.expr import Add, Index, IntImm
from tex.tir.node import substitute
from tex.tir.stmt import BufferStore, Evaluate, For, ForKind, Stmt, rewrite_statements, seq

_MOST_STORES = 1024


def unroll_loops(stmt: Stmt) -> Stmt:
    return rewrite_statements(stmt, _unrolled)


def _unrolled(stmt: Stmt) -> Stmt:
    if not isinstance(stmt, For) or not expands(stmt):
        return stmt
    var, values = stmt.loop_var, (Add(stmt.min, integer(step)) for step in range(int(stmt.extent)))
    return seq(substitute(stmt.body, {var: Index(var.dtype, value)}) for value in values)


def expands(loop: For) -> bool:
    return _copies(loop, unrolled_size(loop.body)) > 1 if loop.kind is ForKind.UNROLLED else False


def _copies(loop: For, size: int) -> int:
    fits = isinstance(loop.extent, IntImm) and loop.extent.value * size <= _MOST_STORES
    return int(loop.extent) if loop.kind is ForKind.UNROLLED and fits else 1


def unrolled_size(stmt: Stmt) -> int:
    """How many stores `stmt` will have once it is unrolled."""
    size = isinstance(stmt, BufferStore | Evaluate) + sum(
        unrolled_size(x) for x in stmt.children if isinstance(x, Stmt)
    )
    return size * _copies(stmt, size) if isinstance(stmt, For) else size
