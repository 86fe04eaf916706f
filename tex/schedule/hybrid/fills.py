"""A kernel's tensors start as zeros. Write those only where a read, or the caller, could see them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tex.arith.facts import Facts
from tex.arith.isl.failures import Points, never_fails
from tex.arith.poly import Poly, integer
from tex.dtype import INT32, INT64
from tex.schedule.analysis.accesses import Access, are_equal, find_accesses, fork, precedes
from tex.schedule.relations import ceil_div
from tex.te.hybrid.nodes import Fill
from tex.tir import expr as e
from tex.tir.buffer import Buffer
from tex.tir.expr import BufferLoad, Expr, ThreadVar, Var
from tex.tir.indices import with_values
from tex.tir.queries.conditions import conjoin, conjuncts, disjoin, is_inside
from tex.tir.stmt import NOTHING, Evaluate, For, ForKind, IfThenElse, SeqStmt, Stmt, guard, loop, map_bodies

_MOST_WRITES = 64  # that one question may combine
_THREADS = 128  # in a block that fills
_WORTH_SHARING = 1 << 16  # elements, for the CPU's threads


def expand_fills(kernel: Stmt, outputs: Collection[Buffer], on_device: bool, is_parallel: bool, facts: Facts) -> Stmt:
    """Write out the fills that are needed. Where the kernel has threads, so does a fill that no loop encloses."""
    at_the_end = [Evaluate(BufferLoad(x, tuple(Var("any", INT64) for _ in x.shape))) for x in outputs]
    accesses = find_accesses(SeqStmt((kernel, *at_the_end)))

    def is_needed(fill: Fill) -> bool:
        own = [x for x in accesses if x.buffer is fill.store.buffer and all(stmt is not fill for stmt, _ in x.path)]
        writes = sure_writes(own)
        return not all(is_written_first(x, writes, x.allocation_depth(), facts) for x in own if x.value is None)

    def expanded(stmt: Stmt, is_alone: bool) -> Stmt:
        if not isinstance(stmt, Fill):
            return map_bodies(stmt, lambda part: expanded(part, is_alone and not isinstance(stmt, For)))
        if not is_needed(stmt):
            return NOTHING
        if not is_alone or stmt.store.buffer.scope != "global":
            return stmt.as_loops()
        return _by_threads(stmt) if on_device else _in_parallel(stmt)

    return expanded(kernel, on_device or is_parallel)


def sure_writes(accesses: Sequence[Access]) -> list[Access]:
    """Pick out the writes. Where both sides of an `if` write one element, so does the `if`, whatever it tests."""
    writes = [x for x in accesses if x.value is not None]
    for late in writes if len(writes) <= _MOST_WRITES else ():  # which grows, for the sake of `elif`
        for early in (x for x in writes if x.place < late.place and x.conditions and late.conditions):
            stmt, _ = late.path[fork(early, late)]
            parts = ([*x.indices, *x.variables, *x.conditions[:-1]] for x in (early, late))
            if isinstance(stmt, IfThenElse) and stmt.condition.reads and len({tuple(map(id, x)) for x in parts}) == 1:
                writes.append(replace(late, conditions=late.conditions[:-1]))
                break
    return writes


def is_written_first(read: Access, writes: Sequence[Access], depth: int, facts: Facts) -> bool:
    """Tell whether one of `writes` is proved to come before each such read, within an iteration of `depth` loops."""
    element = [Var("element", INT64) for _ in read.indices]
    known = {x: None for part in read.domain for x in conjuncts(part)}
    pairs = [(var, x) for var, x in zip(element, read.indices, strict=True) if not x.reads]
    domain = [*(x for x in known if not x.reads), is_inside(element, read.buffer.shape), *(e.EQ(*x) for x in pairs)]
    variables: list[Var] = []
    covers: list[Expr] = []
    for write in writes:
        for shared in (depth, max(depth, read.loops_above(fork(read, write)))):  # the same data, in the same iteration
            earlier = write.again(shared)
            conditions = [x for part in earlier.domain for x in conjuncts(part) if x not in known]
            cover = conjoin([*conditions, are_equal(earlier.indices, element), precedes(earlier, read)])
            if not cover.reads:
                variables += earlier.variables[shared:]
                covers.append(cover)
                break
    points = Points([*read.variables, *element], domain)
    return len(covers) <= _MOST_WRITES and never_fails(points, Points(variables, [disjoin(covers)]), facts)


def _in_parallel(fill: Fill) -> Stmt:
    loops, size = fill.as_loops(), Poly.of(fill.store.buffer.size).value
    return loops.replace(kind=ForKind.PARALLEL) if size is None or size > _WORTH_SHARING else loops


def _by_threads(fill: Fill) -> Stmt:
    buffer = fill.store.buffer
    block, thread = (ThreadVar(tag, INT32, tag) for tag in ("blockIdx.x", "threadIdx.x"))
    flat: Expr = e.Add(e.Mul(block, integer(_THREADS)), thread)
    divisors = (e.LT(e.ZERO, x) for x in buffer.shape[1:] if x.variables)  # which the test of races needs to hear
    runs, values = conjoin([e.LT(flat, buffer.size), *divisors]), {}
    for place, (var, extent) in reversed([*enumerate(fill.variables_and_extents)]):  # as in a fuse, which has no race
        values[var], flat = e.FloorMod(flat, extent) if place else flat, e.FloorDiv(flat, extent)
    body = loop(thread, integer(_THREADS), guard(runs, with_values(fill.store, values)), ForKind.THREAD_BINDING)
    return loop(block, ceil_div(buffer.size, integer(_THREADS)), body, ForKind.THREAD_BINDING)
