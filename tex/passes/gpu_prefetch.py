"""Load the next step's part of a shared buffer into registers while this step computes.

                                 R = A[0, tx]
for k in range(n):               for k in range(n):
    S[tx] = A[k, tx]                 S[tx] = R
    barrier()              =>        barrier()
    L += S[7 - tx]                   R = A[min(k + 1, n - 1), tx]
    barrier()                        L += S[7 - tx]
                                     barrier()

Global memory takes hundreds of cycles to answer, and the CUDA compiler starts no load before its own step.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from tex.tir.buffer import Buffer
from tex.tir.expr import LT, ONE, ZERO, Add, BufferLoad, Expr, Index, IntImm, Min, Select, Sub
from tex.tir.node import find, substitute
from tex.tir.stmt import (
    Barrier,
    BufferStore,
    For,
    ForKind,
    IfThenElse,
    SeqStmt,
    Stmt,
    allocate,
    buffers_read,
    buffers_written,
    guard,
    map_bodies,
    parts_of,
    rewrite_statements,
    seq,
    statements,
)

_MOST_REGISTERS = 32  # of a thread's 255; more would crowd out its sums


def prefetch_shared_buffers(stmt: Stmt) -> Stmt:
    stmt = rewrite_statements(stmt, lambda x: _prefetched(x) if isinstance(x, For) and not x.level else x)
    return rewrite_statements(stmt, _loads_first)


def _prefetched(loop: For) -> Stmt:
    before, fetch, rest = _around_fetch(loop.body)
    arrays = {} if before else _registers_for(fetch)
    if not arrays or any(buffer.scope == "global" for buffer in buffers_written(loop)):
        return loop
    var, loads = loop.loop_var, _half(fetch, arrays, (), loads=True)
    first = guard(LT(ZERO, loop.extent), substitute(loads, {var: Index(var.dtype, loop.min)}))
    # The last step loads its own part again. Under a branch instead, ptxas would move the loads after the sums.
    following = Min(Add(var, ONE), Sub(Add(loop.min, loop.extent), ONE))
    ahead = substitute(loads, {var: Index(var.dtype, following)})
    body = seq([_half(fetch, arrays, (), loads=False), rest[0], ahead, *rest[1:]])
    return allocate(list(arrays.values()), seq([first, loop.replace(body=body)]))


def _loads_first(stmt: Stmt) -> Stmt:
    """With no step to run ahead of, at least start all loads at once. A branch makes each wait for the one before."""
    before, fetch, rest = _around_fetch(stmt)
    loops = [part for part in statements(fetch) if isinstance(part, For)]
    if not any(find(loop.body, IfThenElse) or find(loop.body, Select) for loop in loops):
        return stmt
    arrays = _registers_for(fetch)
    halves = (_half(fetch, arrays, (), loads) for loads in (True, False))
    return seq([*before, allocate(list(arrays.values()), seq(halves)), *rest]) if arrays else stmt


def _around_fetch(stmt: Stmt) -> tuple[tuple[Stmt, ...], Stmt, tuple[Stmt, ...]]:
    """The plain fetches that lead up to the first barrier, between the statements before and after them."""
    parts = parts_of(stmt)
    start = end = next((place for place, part in enumerate(parts) if isinstance(part, Barrier)), 0)
    while start and _is_plain_fetch(parts[start - 1]):
        start -= 1
    return parts[:start], seq(parts[start:end]), parts[end:]


def _registers_for(fetch: Stmt) -> dict[Stmt, Buffer]:
    """An array for each store, or none if they would be too large."""
    arrays = dict(_arrays(fetch, ()))
    count = sum(math.prod(map(int, x.shape)) * max(x.dtype.itemsize // 4, 1) for x in arrays.values())
    return arrays if count <= _MOST_REGISTERS else {}


def _is_plain_fetch(stmt: Stmt) -> bool:
    """Whether it only copies a fixed number of values from global to shared memory, to places that no data chooses."""
    match stmt:
        case For(_, start, IntImm(), _, body):
            return start is ZERO and _is_plain_fetch(body)
        case IfThenElse(condition, body, None):
            return not condition.reads and _is_plain_fetch(body)
        case SeqStmt(parts):
            return all(map(_is_plain_fetch, parts))
        case BufferStore(buffer, value, indices) if buffer.scope == "shared" and not any(x.reads for x in indices):
            return {source.scope for source in buffers_read(value)} == {"global"}
    return False


def _arrays(stmt: Stmt, extents: tuple[Expr, ...]) -> Iterator[tuple[Stmt, Buffer]]:
    """For each store, an array with an element for each time that it runs."""
    if isinstance(stmt, BufferStore):
        yield stmt, Buffer(f"{stmt.buffer.name}.next", stmt.buffer.dtype, extents, "local", span=stmt.buffer.span)
    for part in (child for child in stmt.children if isinstance(child, Stmt)):
        yield from _arrays(part, (*extents, stmt.extent) if isinstance(stmt, For) else extents)


def _half(stmt: Stmt, arrays: dict[Stmt, Buffer], indices: tuple[Expr, ...], loads: bool) -> Stmt:
    """The half of a fetch that loads the arrays, or the half that stores them. Unrolling keeps them in registers."""
    match stmt:
        case BufferStore(value=value) if loads:
            return BufferStore(arrays[stmt], value, indices)
        case BufferStore():
            return stmt.replace(value=BufferLoad(arrays[stmt], indices))
        case For(var, body=body):
            return stmt.replace(kind=ForKind.UNROLLED, body=_half(body, arrays, (*indices, var), loads))
    return map_bodies(stmt, lambda part: _half(part, arrays, indices, loads))
