"""Interleave the work of virtual threads, as if they ran in lockstep.

for v in virtual_threads(2):          L = allocate([2, 4])
    L = allocate([4])                 for k in range(4):
    for k in range(4):          =>        S[k] = A[k]
        S[k] = A[k]                       for v in unrolled(2):
        L[k] = S[k] * v                       L[v, k] = S[k] * v

What does not depend on the virtual thread is done once, which is the point of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tex.tir.buffer import Buffer
from tex.tir.expr import Expr, Var
from tex.tir.stmt import (
    Allocate,
    For,
    ForKind,
    IfThenElse,
    SeqStmt,
    Stmt,
    buffers_allocated,
    buffers_read,
    buffers_written,
    map_bodies,
    move_buffers,
    rewrite_statements,
)


def interleave_virtual_threads(stmt: Stmt) -> Stmt:
    return rewrite_statements(stmt, lambda x: _interleaved(x) if isinstance(x, For) and x.level == "vthread" else x)


def _interleaved(loop: For) -> Stmt:
    var = loop.loop_var
    copies = {buffer: replace(buffer, shape=(loop.extent, *buffer.shape)) for buffer in _varying_buffers(loop)}

    def sunk(stmt: Stmt) -> Stmt:
        if var not in stmt.variables:
            return stmt
        return map_bodies(stmt, sunk) if _is_uniform(stmt, var) else loop.replace(kind=ForKind.UNROLLED, body=stmt)

    return sunk(move_buffers(loop.body, copies, lambda _, indices: (var, *indices)))


def _is_uniform(stmt: Stmt, var: Var) -> bool:
    """Whether all virtual threads take the same way into the statements inside `stmt`."""
    is_control = isinstance(stmt, SeqStmt | Allocate | IfThenElse | For)
    stays_innermost = isinstance(stmt, For) and stmt.kind is ForKind.VECTORIZED
    controls = [child for child in stmt.children if isinstance(child, Expr)]
    return is_control and not stays_innermost and not any(var in x.variables or x.reads for x in controls)


def _units(stmt: Stmt, var: Var) -> Iterator[Stmt]:
    if _is_uniform(stmt, var):
        yield from (unit for child in stmt.children if isinstance(child, Stmt) for unit in _units(child, var))
    else:
        yield stmt


def _varying_buffers(loop: For) -> dict[Buffer, None]:
    """The private buffers whose contents differ between virtual threads."""
    private = [buffer for buffer in buffers_allocated(loop) if buffer.scope != "shared"]
    units = [(unit, buffers_read(unit), buffers_written(unit)) for unit in _units(loop.body, loop.loop_var)]
    varying: dict[Buffer, None] = {}
    while True:
        before = len(varying)
        for unit, read, written in units:
            if loop.loop_var in unit.variables or not varying.keys().isdisjoint(read | written):
                varying |= {buffer: None for buffer in written if buffer in private}
        if len(varying) == before:
            return varying
