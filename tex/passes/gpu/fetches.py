"""The statements that fill shared memory before a barrier, and their halves: the loads, and the stores."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tex.arith.poly import integer
from tex.tir.buffer import Buffer
from tex.tir.expr import ZERO, BufferLoad, Expr, IntImm
from tex.tir.gpu.instructions import CopyBox
from tex.tir.queries.memory import buffers_read, buffers_written
from tex.tir.stmt import Barrier, BufferStore, For, ForKind, IfThenElse, SeqStmt, Stmt, map_bodies, parts_of, seq

_MOST_BYTES = 32 * 4  # of a thread's 255 registers; more would crowd out its sums


class Halves(NamedTuple):
    arrays: list[Buffer]
    loads: Stmt  # into those
    stores: Stmt


def around_fetch(stmt: Stmt) -> tuple[tuple[Stmt, ...], Stmt, tuple[Stmt, ...]]:
    """Cut `stmt` into what comes before the fetches of its first barrier, those fetches, and the rest."""
    parts = parts_of(stmt)
    start = end = next((place for place, part in enumerate(parts) if isinstance(part, Barrier)), 0)
    while start and _is_fetch(parts[start - 1]):
        start -= 1
    return parts[:start], seq(parts[start:end]), parts[end:]


def _is_fetch(stmt: Stmt) -> bool:
    """Whether `stmt` only fills shared memory from global memory, so that it may run at any time."""
    if stmt.calls_out or not isinstance(stmt, For | IfThenElse | BufferStore):
        return isinstance(stmt, CopyBox)
    written, read = ({x.scope for x in buffers} for buffers in (buffers_written(stmt), buffers_read(stmt)))
    return written == {"shared"} and read <= {"global"}


def through_registers(fetch: Stmt) -> Halves | None:
    """Cut a fetch in two, unless what it loads is not of a fixed and small size."""
    if not fetch.reads or not _is_regular(fetch):
        return None
    stores = list(_stores(fetch, 1, False))
    if (
        sum(
            count * (x.buffer.dtype.itemsize if is_packed else max(x.buffer.dtype.itemsize, 4))
            for x, count, is_packed in stores
        )
        > _MOST_BYTES
    ):
        return None
    arrays: dict[Stmt, Buffer] = {
        x: Buffer(f"{x.buffer.name}.next", x.buffer.dtype, (integer(count),), "local", span=x.buffer.span)
        for x, count, _ in stores
    }
    return Halves(list(arrays.values()), *(_half(fetch, arrays, ZERO, loads) for loads in (True, False)))


def _is_regular(stmt: Stmt) -> bool:
    """Whether `stmt` stores a fixed number of values, to places that no data chooses."""
    match stmt:
        case For(_, start, IntImm(), _, body):
            return start is ZERO and _is_regular(body)
        case IfThenElse(condition, body, None):
            return not condition.reads and _is_regular(body)
        case SeqStmt(parts):
            return all(map(_is_regular, parts))
    return isinstance(stmt, BufferStore) and not any(x.reads for x in stmt.indices)


def _stores(stmt: Stmt, count: int, is_vector: bool) -> Iterator[tuple[BufferStore, int, bool]]:
    """List each store, with the times that it runs, and whether narrow elements of it can share a register."""
    if isinstance(stmt, BufferStore):
        yield stmt, count, is_vector
    if isinstance(stmt, For):
        count, is_vector = count * int(stmt.extent), stmt.kind is ForKind.VECTORIZED
    for part in stmt.bodies:
        yield from _stores(part, count, is_vector)


def _half(stmt: Stmt, arrays: dict[Stmt, Buffer], index: Expr, loads: bool) -> Stmt:
    """Make the half of a fetch that loads the arrays, or the half that stores them, unrolled to stay in registers."""
    match stmt:
        case BufferStore(value=value) if loads:
            return BufferStore(arrays[stmt], value, (index,))
        case BufferStore():
            return stmt.replace(value=BufferLoad(arrays[stmt], (index,)))
        case For(var, _, extent, kind, body):
            kind = kind if kind is ForKind.VECTORIZED else ForKind.UNROLLED
            return stmt.replace(kind=kind, body=_half(body, arrays, index * extent + var, loads))
    return map_bodies(stmt, lambda part: _half(part, arrays, index, loads))
