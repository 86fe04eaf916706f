"""Put a barrier between a write of shared data and another stage's read of it, and before it is overwritten.

for k in range(n):              for k in range(n):
    S[tx] = A[k, tx]                S[tx] = A[k, tx]
    B[tx] += S[7 - tx]    =>        barrier()
                                    B[tx] += S[7 - tx]
                                    barrier()

This runs on the nest as it was built, where guards cover single stores: a barrier never lands under one.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from tex.errors import ScheduleError
from tex.tir.buffer import Buffer
from tex.tir.expr import ONE, BufferLoad, Expr, IntImm, Var
from tex.tir.node import find
from tex.tir.stmt import (
    NOTHING,
    Allocate,
    AttrStmt,
    Barrier,
    BufferStore,
    Evaluate,
    For,
    IfThenElse,
    LetStmt,
    SeqStmt,
    Stmt,
    ThreadReduce,
    buffers_written,
    kernel_parts,
    map_kernels,
    parts_of,
    seq,
    statements,
)

Accesses = dict[tuple[Buffer, str], None]  # an ordered set of (buffer, "read" or "write")


class _Guarded(NamedTuple):
    stmt: Stmt
    head: Accesses  # those that may happen before its first barrier
    tail: Accesses  # and after its last
    synchronizes: bool  # whether it is sure to pass a barrier


def insert_barriers(stmt: Stmt, unwatched: Collection[Buffer]) -> Stmt:
    def in_kernel(kernel: For) -> Stmt:
        threads = {loop.loop_var for loop in kernel_parts(kernel)[0] if loop.level == "threadIdx"}
        return _guarded(kernel, threads, unwatched).stmt if threads else kernel

    return map_kernels(stmt, in_kernel)


def _hazards(earlier: Accesses, later: Accesses) -> tuple[Buffer, ...]:
    return tuple({x: None for x, mode in later if (x, "read" if mode == "write" else "write") in earlier})


def _guarded(stmt: Stmt, threads: set[Var], unwatched: Collection[Buffer]) -> _Guarded:
    def inside_of(part: Stmt) -> _Guarded:
        return _guarded(part, threads, unwatched)

    match stmt:
        case SeqStmt(parts):
            return _in_order(list(map(inside_of, parts)))
        case Barrier():
            return _Guarded(stmt, {}, {}, True)
        case For(_, _, extent, _, body):
            inside = inside_of(body)
            if extent is not ONE and not stmt.level and (carried := _hazards(inside.tail, inside.head)):
                inside = _Guarded(seq([inside.stmt, Barrier(carried)]), inside.head, {}, True)
            runs = isinstance(extent, IntImm) and extent.value > 0
            return _Guarded(stmt.replace(body=inside.stmt), inside.head, inside.tail, inside.synchronizes and runs)
        case Allocate(body=body) | AttrStmt(body=body) | LetStmt(body=body) if not _is_one_store(stmt):
            inside = inside_of(body)
            inside = inside._replace(stmt=stmt.replace(body=inside.stmt))
            return _after_reads(stmt.value, inside, unwatched) if isinstance(stmt, LetStmt) else inside
        case IfThenElse(condition, yes, no) if not (
            condition.reads or threads & condition.variables or _is_one_store(yes)
        ):
            first, second = inside_of(yes), inside_of(NOTHING if no is None else no)
            both = IfThenElse(condition, first.stmt, None if no is None else second.stmt)
            return _Guarded(both, first.head | second.head, first.tail | second.tail, False)
    accesses = _accesses(stmt, unwatched)
    return _Guarded(stmt, accesses, accesses, False)


def _accesses(stmt: Stmt, unwatched: Collection[Buffer]) -> Accesses:
    """An element that a store also reads is the thread's own."""
    own = {BufferLoad(x.buffer, x.indices) for x in statements(stmt) if isinstance(x, BufferStore)}
    modes = [(x.buffer, "read") for x in find(stmt, BufferLoad) if x not in own]
    modes += [(buffer, "write") for buffer in buffers_written(stmt)]
    return {(buffer, mode): None for buffer, mode in modes if buffer.scope != "local" and buffer not in unwatched}


def _after_reads(value: Expr, inside: _Guarded, unwatched: Collection[Buffer]) -> _Guarded:
    reads = _accesses(Evaluate(value), unwatched)
    return inside._replace(head=reads | inside.head, tail=inside.tail if inside.synchronizes else reads | inside.tail)


def _is_one_store(stmt: Stmt) -> bool:
    """Or those of a tuple, which `store_all` names first."""
    while isinstance(stmt, LetStmt):
        stmt = stmt.body
    return all(isinstance(part, BufferStore) and isinstance(part.value, Var) for part in parts_of(stmt)) or isinstance(
        stmt, BufferStore
    )


def _in_order(parts: list[_Guarded]) -> _Guarded:
    out: list[Stmt] = []
    head: Accesses = {}
    pending: Accesses = {}
    synchronized = False
    for part in parts:
        if hazards := _hazards(pending, part.head):
            out.append(Barrier(hazards))
            pending, synchronized = {}, True
        out.append(part.stmt)
        head = head if synchronized else head | part.head
        pending = part.tail if part.synchronizes else pending | part.tail
        synchronized |= part.synchronizes
    return _Guarded(seq(out), head, pending, synchronized)


def find_divergent_barriers(stmt: Stmt) -> Iterator[ScheduleError]:
    """In a schedule, only a loop whose extent is read from a tensor can run differently in two threads of a block."""
    everything = statements(stmt)
    varying = {x.loop_var for x in everything if isinstance(x, For) and x.level == "threadIdx"}
    for named in (x for x in reversed(everything) if isinstance(x, LetStmt) and varying & x.value.variables):
        varying.add(named.var)
    for outer in (x for x in everything if isinstance(x, For | IfThenElse)):
        if varying & (control := outer.extent if isinstance(outer, For) else outer.condition).variables:
            for wait in (part for part in statements(outer) if isinstance(part, Barrier | ThreadReduce)):
                buffers = wait.buffers if isinstance(wait, Barrier) else [wait.accumulators[0].buffer]
                place = outer.loop_var.name if isinstance(outer, For) else f"`if {control}`"
                yield ScheduleError(
                    f"the threads cannot wait for {buffers[0].name if buffers else 'each other'} inside {place}",
                    at=buffers[0].span if buffers else None,
                    why=f"`{control}` differs from thread to thread, so some would never come",
                    fix=f"compute {buffers[0].name} outside it, or make it local"
                    if buffers
                    else "move the barrier out",
                    kind="divergent-barrier",
                )
                return
