"""Put a barrier between a write of shared data and another stage's read of it, and before it is overwritten.

for k in range(n):              for k in range(n):
    S[tx] = A[k, tx]                S[tx] = A[k, tx]
    B[tx] += S[7 - tx]    =>        barrier()
                                    B[tx] += S[7 - tx]
                                    barrier()

This runs on the nest as it was built, where guards cover single stores: a barrier never lands under one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tex.errors import ScheduleError
from tex.tir.buffer import Buffer
from tex.tir.expr import ONE, IntImm, Var
from tex.tir.stmt import (
    Allocate,
    Barrier,
    For,
    LetStmt,
    SeqStmt,
    Stmt,
    ThreadReduce,
    buffers_read,
    buffers_written,
    kernel_parts,
    map_kernels,
    seq,
    statements,
)

Accesses = dict[tuple[Buffer, str], None]  # an ordered set of (buffer, "read" or "write")


class _Guarded(NamedTuple):
    stmt: Stmt
    head: Accesses  # those that may happen before its first barrier
    tail: Accesses  # and after its last
    synchronizes: bool  # whether it is sure to pass a barrier


def insert_barriers(stmt: Stmt) -> Stmt:
    def in_kernel(kernel: For) -> Stmt:
        has_threads = any(loop.level == "threadIdx" for loop in kernel_parts(kernel)[0])
        return _guarded(kernel).stmt if has_threads else kernel

    return map_kernels(stmt, in_kernel)


def _hazards(earlier: Accesses, later: Accesses) -> tuple[Buffer, ...]:
    return tuple({x: None for x, mode in later if (x, "read" if mode == "write" else "write") in earlier})


def _guarded(stmt: Stmt) -> _Guarded:
    match stmt:
        case SeqStmt(parts):
            return _in_order(list(map(_guarded, parts)))
        case For(_, _, extent, _, body):
            inside = _guarded(body)
            if extent is not ONE and not stmt.level and (carried := _hazards(inside.tail, inside.head)):
                inside = _Guarded(seq([inside.stmt, Barrier(carried)]), inside.head, {}, True)
            runs = isinstance(extent, IntImm) and extent.value > 0
            return _Guarded(stmt.replace(body=inside.stmt), inside.head, inside.tail, inside.synchronizes and runs)
        case Allocate(body=body) | LetStmt(body=body) if isinstance(stmt, Allocate) or _has_loop(body):
            inside = _guarded(body)
            return inside._replace(stmt=stmt.replace(body=inside.stmt))
    # One stage's store. What it reads of its own buffers, the same thread wrote.
    written = buffers_written(stmt)
    modes = {**dict.fromkeys(buffers_read(stmt), "read"), **dict.fromkeys(written, "write")}
    accesses: Accesses = {(buffer, mode): None for buffer, mode in modes.items() if buffer.scope != "local"}
    return _Guarded(stmt, accesses, accesses, False)


def _has_loop(stmt: Stmt) -> bool:
    return any(isinstance(part, For) for part in statements(stmt))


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
    """Only a loop whose extent is read from a tensor can run differently in two threads of a block."""
    everything = statements(stmt)
    threads = {x.loop_var for x in everything if isinstance(x, For) and x.level == "threadIdx"}
    varying: set[Var] = {x.var for x in everything if isinstance(x, LetStmt) and threads & x.value.variables}
    for loop in everything:
        if isinstance(loop, For) and varying & loop.extent.variables:
            for wait in (part for part in statements(loop) if isinstance(part, Barrier | ThreadReduce)):
                buffer = wait.buffers[0] if isinstance(wait, Barrier) else wait.accumulators[0].buffer
                yield ScheduleError(
                    f"the threads cannot wait for {buffer.name} inside {loop.loop_var.name}",
                    at=buffer.span,
                    why="that loop's extent is read from a tensor, and differs from thread to thread",
                    fix=f"compute {buffer.name} outside that loop, or make it local",
                    kind="divergent-barrier",
                )
                return
