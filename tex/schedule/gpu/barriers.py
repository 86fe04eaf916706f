"""Put a barrier between a write of shared data and another thread's read of it, and before it is overwritten.

for k in range(n):              for k in range(n):
    S[tx] = A[k, tx]                S[tx] = A[k, tx]
    B[tx] += S[7 - tx]    =>        barrier()
                                    B[tx] += S[7 - tx]
                                    barrier()

It needs a kernel whose guards cover single stores or steps: a barrier never lands under one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tex.te.hybrid.nodes import Located
from tex.tir import stmt as s
from tex.tir.buffer import Buffer
from tex.tir.expr import EQ, LT, ONE, BufferLoad, Expr, IntImm, Var
from tex.tir.node import find, walk
from tex.tir.queries.conditions import conjuncts
from tex.tir.queries.kernels import kernel_parts
from tex.tir.queries.memory import buffers_read, buffers_written, foreign_loads
from tex.tir.stmt import NOTHING, Barrier, BufferStore, For, IfThenElse, LetStmt, Stmt, seq

Accesses = dict[tuple[Buffer, str], None]  # an ordered set of (buffer, "read" or "write")


class _Part(NamedTuple):
    """A statement with its barriers."""

    stmt: Stmt
    head: Accesses  # those that may happen before its first barrier
    tail: Accesses  # and after its last
    synchronizes: bool = False  # whether it is sure to pass a barrier


class BarrierPlacer:
    """The `kernel` with barriers for the buffers that are watched.

    One that `is_sequential` means what it does when run in order, so its writes also wait for earlier writes.
    `unprotected` has the shared buffers that may need a barrier under a condition, which not all threads would reach.
    """

    def __init__(self, kernel: Stmt, is_watched: Callable[[Buffer], bool], is_sequential: bool = False) -> None:
        assert isinstance(kernel, For)
        self._threads = {loop.loop_var for loop in kernel_parts(kernel)[0] if loop.level == "threadIdx"}
        self._is_watched, self._is_sequential = is_watched, is_sequential
        self.unprotected: dict[Buffer, Expr] = {}
        self.kernel = self._place(kernel).stmt if self._threads else kernel

    def _place(self, stmt: Stmt) -> _Part:
        match stmt:
            case s.SeqStmt(parts):
                return self._in_order([*map(self._place, parts)])
            case Barrier():
                return _Part(stmt, {}, {}, True)
            case For(_, start, extent, _, body):
                inside = self._place(body)
                if extent is not ONE and not stmt.level and (carried := self._hazards(inside.tail, inside.head)):
                    inside = _Part(seq([inside.stmt, Barrier(carried)]), inside.head, {}, True)
                always = inside.synchronizes and isinstance(extent, IntImm) and extent.value > 0
                return self._after_reading(
                    _Part(stmt.replace(body=inside.stmt), inside.head, inside.tail, always), start, extent
                )
            case s.Allocate(body=body) | s.AttrStmt(body=body) | Located(body=body):
                inside = self._place(body)
                return inside._replace(stmt=stmt.replace(body=inside.stmt))
            case LetStmt(_, value, body) if not _is_one_store(stmt):
                inside = self._place(body)
                inside = (
                    self._in_order([self._reading(value), inside])
                    if self._is_sequential
                    else self._after_reading(inside, value)
                )
                return inside._replace(stmt=stmt.replace(body=inside.stmt))
            case IfThenElse(condition, yes, no) if self._is_uniform(condition) and not _is_one_store(yes):
                test = self._reading(condition)
                first, second = (self._in_order([test, self._place(branch)]) for branch in (yes, no or NOTHING))
                both = IfThenElse(condition, first.stmt, None if no is None else second.stmt)
                return _Part(both, first.head | second.head, first.tail | second.tail)
            case IfThenElse(condition) | s.While(condition) if not self._picks_one_thread(condition):
                for part in (x for x in stmt.bodies if not _is_one_store(x)):
                    self.unprotected |= dict.fromkeys(_exchanged(part, self._place(part).stmt), condition)
        accesses = self._accesses(stmt)
        return _Part(stmt, accesses, accesses)

    def _in_order(self, parts: list[_Part]) -> _Part:
        out: list[Stmt] = []
        head: Accesses = {}
        pending: Accesses = {}
        synchronized = False
        for part in parts:
            if hazards := self._hazards(pending, part.head):
                out.append(Barrier(hazards))
                pending, synchronized = {}, True
            out.append(part.stmt)
            head = head if synchronized else head | part.head
            pending = part.tail if part.synchronizes else pending | part.tail
            synchronized |= part.synchronizes
        return _Part(seq(out), head, pending, synchronized)

    def _hazards(self, earlier: Accesses, later: Accesses) -> tuple[Buffer, ...]:
        rivals = {"read": ["write"], "write": ["read", "write"] if self._is_sequential else ["read"]}
        return tuple({x: None for x, mode in later if any((x, rival) in earlier for rival in rivals[mode])})

    def _accesses(self, stmt: Stmt) -> Accesses:
        modes = [(x.buffer, "read") for x in foreign_loads(stmt)]
        modes += [(buffer, "write") for buffer in buffers_written(stmt)]
        return {(buffer, mode): None for buffer, mode in modes if self._is_watched(buffer)}

    def _reading(self, *values: Expr) -> _Part:
        reads = self._accesses(seq(s.Evaluate(x) for x in values if x.reads))
        return _Part(NOTHING, reads, reads)

    def _after_reading(self, part: _Part, *values: Expr) -> _Part:
        reads = self._reading(*values).head
        return part._replace(head=reads | part.head, tail=part.tail if part.synchronizes else reads | part.tail)

    def _is_uniform(self, condition: Expr) -> bool:
        is_private = condition.calls_out or any(buffer.scope == "local" for buffer in buffers_read(condition))
        return not is_private and self._threads.isdisjoint(condition.variables)

    def _picks_one_thread(self, condition: Expr) -> bool:
        tests = (x for x in conjuncts(condition) if isinstance(x, EQ) or (isinstance(x, LT) and x.b is ONE))
        return self._threads <= {var for test in tests for var in test.variables}


def _exchanged(part: Stmt, with_barriers: Stmt) -> Iterator[Buffer]:
    """Yield the shared buffers that `part` would wait for if all threads ran it, and that it uses at several places."""
    waits = find(with_barriers, Barrier)
    for buffer in dict.fromkeys(x for wait in waits for x in wait.buffers if x.scope == "shared"):
        uses = (x for x in walk(part) if isinstance(x, BufferLoad | BufferStore) and x.buffer is buffer)
        if len({tuple(map(id, use.indices)) for use in uses}) > 1:
            yield buffer


def _is_one_store(stmt: Stmt) -> bool:
    """Tell whether `stmt` is one store, or those of a tuple, whose values `store_all` names first."""
    while isinstance(stmt, LetStmt):
        stmt = stmt.body
    is_tuple = all(isinstance(part, BufferStore) and isinstance(part.value, Var) for part in s.parts_of(stmt))
    return is_tuple or isinstance(stmt, BufferStore)
