"""Reduce across threads as a tree in shared memory.

                                        team[tx] = x[()]; barrier()
                                        if tx < 2: team[tx] += team[tx + 4]; barrier()
x[()] = sum(x[()], across=[tx])   =>    if tx < 2: team[tx] += team[tx + 2]; barrier()      for 6 threads
                                        if tx < 1: team[tx] += team[tx + 1]; barrier()
                                        x[()] = team[0]; barrier()
"""

from __future__ import annotations

from tex.arith.poly import integer
from tex.tir.buffer import Buffer
from tex.tir.expr import LT, ONE, ZERO, Add, And, BufferLoad, Expr, IntImm, Mul
from tex.tir.stmt import (
    Barrier,
    For,
    Stmt,
    ThreadReduce,
    allocate,
    guard,
    kernel_parts,
    map_kernels,
    rewrite_statements,
    seq,
    store_all,
)


def lower_thread_reductions(stmt: Stmt, most_threads: int) -> Stmt:
    def in_kernel(kernel: For) -> Stmt:
        threads = [loop for loop in kernel_parts(kernel)[0] if loop.level == "threadIdx"]
        return rewrite_statements(
            kernel, lambda x: _tree(x, threads, most_threads) if isinstance(x, ThreadReduce) else x
        )

    return map_kernels(stmt, in_kernel)


def _linear(loops: list[For]) -> tuple[Expr, Expr]:
    """A thread's number among those that `loops` span, and how many they are."""
    number: Expr = ZERO
    count: Expr = ONE
    for loop in loops:
        number, count = Add(Mul(number, loop.extent), loop.loop_var), count * loop.extent
    return number, count


def _tree(reduction: ThreadReduce, threads: list[For], most_threads: int) -> Stmt:
    across = set(reduction.threads)
    member, members = _linear([loop for loop in threads if loop.loop_var in across])
    team, teams = _linear([loop for loop in threads if loop.loop_var not in across])
    scratch = tuple(
        Buffer(f"{x.buffer.name}.shared", x.dtype, (teams, members), "shared", span=x.buffer.span)
        for x in reduction.accumulators
    )

    def slot(place: Expr) -> list[BufferLoad]:
        return [BufferLoad(buffer, (team, place)) for buffer in scratch]

    steps = [store_all(slot(member), reduction.accumulators)]
    largest = members.value if isinstance(members, IntImm) else most_threads
    for level in reversed(range((largest - 1).bit_length())):
        distance = integer(1 << level)
        partner = Add(member, distance)
        combined = store_all(slot(member), reduction.combiner.combine(slot(member), slot(partner)))
        steps.append(guard(And(LT(partner, members), LT(member, distance)), combined))
    steps.append(store_all(reduction.accumulators, slot(ZERO)))
    return allocate(scratch, seq(part for step in steps for part in (step, Barrier(scratch))))
