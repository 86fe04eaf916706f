"""Reduce across threads: by shuffles where they are neighbouring lanes of warps, and else as a tree in shared memory.

                                        x += shfl_down(x, 2, 4)
x[()] = sum(x[()], across=[tx])   =>    x += shfl_down(x, 1, 4)                                 for 4 threads
                                        x = shfl(x, 0, 4)

                                        tree[tx] = x[()]; barrier()
                                        if tx < 2: tree[tx] += tree[tx + 4]; barrier()
                                  =>    if tx < 2: tree[tx] += tree[tx + 2]; barrier()          for 6 threads
                                        if tx < 1: tree[tx] += tree[tx + 1]; barrier()
                                        x[()] = tree[0]; barrier()

A group is the threads that make one result. One of several warps shuffles within each, and passes just their
results through shared memory.
"""

from __future__ import annotations

from tex.arith.poly import integer
from tex.dtype import INT32
from tex.tir.buffer import Buffer
from tex.tir.expr import LT, ONE, ZERO, Add, And, BufferLoad, Expr, FloorDiv, FloorMod, IntImm, Mul, Var
from tex.tir.gpu.instructions import shuffled
from tex.tir.queries.kernels import kernel_parts, map_kernels
from tex.tir.stmt import (
    Barrier,
    For,
    ForKind,
    LetStmt,
    Stmt,
    ThreadReduce,
    allocate,
    guard,
    rewrite_statements,
    seq,
    store_all,
)


def lower_thread_reductions(stmt: Stmt, most_threads: int, warp_size: int) -> Stmt:
    def in_kernel(kernel: For) -> Stmt:
        threads = [loop for loop in kernel_parts(kernel)[0] if loop.level == "threadIdx"]

        def lowered(x: Stmt) -> Stmt:
            if not isinstance(x, ThreadReduce):
                return x
            return _shuffled(x, threads, warp_size) or _tree(x, threads, most_threads)

        return rewrite_statements(kernel, lowered)

    return map_kernels(stmt, in_kernel)


def _shuffled(reduction: ThreadReduce, threads: list[For], warp_size: int) -> Stmt | None:
    """Reduce by shuffles, if the block is whole warps, and each group is a run of whole warps or divides one."""
    across, sums = set(reduction.threads), reduction.accumulators
    wide = [loop for loop in threads if loop.extent is not ONE]
    own = [loop for loop in wide if loop.loop_var in across]
    if warp_size == 1 or not own or own != wide[-len(own) :] or not all(isinstance(x.extent, IntImm) for x in wide):
        return None
    (member, members), (group, groups) = _linear(own), _linear(wide[: -len(own)])
    width = min(int(members), warp_size)
    if int(members * groups) % warp_size or warp_size % width or int(members) % width:
        return None

    def from_lane(how: str, number: int) -> list[Expr]:
        return [shuffled(how, x, number, width) for x in sums]

    names = [Var(f"{x.buffer.name}.other", x.dtype) for x in sums]
    steps: list[Stmt] = []
    for level in reversed(range(width.bit_length() - 1)):
        step = store_all(sums, reduction.combiner.combine(sums, names))
        for name, value in zip(names, from_lane("shfl_down", 1 << level), strict=True):
            step = LetStmt(name, value, step)  # every lane shuffles once, whatever the combiner chooses
        steps.append(step)
    if int(members) == width:
        return seq([*steps, store_all(sums, from_lane("shfl", 0))])

    warps, warp = integer(int(members) // width), Var("warp", INT32)
    scratch = tuple(Buffer(f"{x.buffer.name}.shared", x.dtype, (groups, warps), "shared") for x in sums)

    def slot(place: Expr) -> list[BufferLoad]:
        return [BufferLoad(buffer, (group, place)) for buffer in scratch]

    publish = guard(LT(FloorMod(member, integer(width)), ONE), store_all(slot(FloorDiv(member, integer(width))), sums))
    others = For(warp, ONE, warps - 1, ForKind.UNROLLED, store_all(sums, reduction.combiner.combine(sums, slot(warp))))
    steps += [publish, Barrier(scratch), store_all(sums, slot(ZERO)), others, Barrier(scratch)]
    return allocate(scratch, seq(steps))


def _linear(loops: list[For]) -> tuple[Expr, Expr]:
    """Give a thread's number among those that `loops` span, and how many they are."""
    number: Expr = ZERO
    count: Expr = ONE
    for loop in loops:
        number, count = Add(Mul(number, loop.extent), loop.loop_var), count * loop.extent
    return number, count


def _tree(reduction: ThreadReduce, threads: list[For], most_threads: int) -> Stmt:
    across = set(reduction.threads)
    member, members = _linear([loop for loop in threads if loop.loop_var in across])
    group, groups = _linear([loop for loop in threads if loop.loop_var not in across])
    order = 1 if threads[-1].loop_var in across else -1  # so that neighbouring threads take neighbouring banks
    scratch = tuple(
        Buffer(f"{x.buffer.name}.shared", x.dtype, (groups, members)[::order], "shared", span=x.buffer.span)
        for x in reduction.accumulators
    )

    def slot(place: Expr) -> list[BufferLoad]:
        return [BufferLoad(buffer, (group, place)[::order]) for buffer in scratch]

    steps = [store_all(slot(member), reduction.accumulators)]
    largest = members.value if isinstance(members, IntImm) else most_threads
    for level in reversed(range((largest - 1).bit_length())):
        distance = integer(1 << level)
        partner = Add(member, distance)
        combined = store_all(slot(member), reduction.combiner.combine(slot(member), slot(partner)))
        steps.append(guard(And(LT(partner, members), LT(member, distance)), combined))
    steps.append(store_all(reduction.accumulators, slot(ZERO)))
    return allocate(scratch, seq(part for step in steps for part in (step, Barrier(scratch))))
