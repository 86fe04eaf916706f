"""Fetch the shared stages of a loop's later steps while this step computes.

                                 for k in range(2): start(S[k] = A[k]); commit()
for k in range(n):               for k in range(n):
    S = A[k]                         wait(all but 1); barrier()
    barrier()              =>        if k + 2 < n: start(S[(k + 2) % 3] = A[k + 2])
    L += f(S)                        commit()
    barrier()                        L += f(S[k % 3])
                                 barrier()

A buffer has `slots`, here three. A step's one barrier says both that its own slot is full, and that nobody still reads
the slot that it refills. Plain copies run in the background where the device can do that. Other fetches load into
registers before the step's work, and store after it.

Products that run in the background are started before the fetch. Given a third slot they go on into the next step,
and the fetches run one step less far ahead.

The copy engine's boxes start right after the barrier, and each step then waits for its own.

With a single slot, the next step's part waits in registers. Global memory takes hundreds of cycles to answer, and the
CUDA compiler starts no load before its own step.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce

from tex.arith.facts import Facts
from tex.arith.poly import Poly, integer
from tex.errors import ScheduleError
from tex.passes.common.context import map_in_context
from tex.passes.common.simplify import simplify_statements
from tex.passes.gpu.background_copies import in_background
from tex.passes.gpu.boxes import Boxes, start_a_round_early
from tex.passes.gpu.fetches import around_fetch, through_registers
from tex.tir.buffer import Buffer
from tex.tir.expr import LT, ONE, ZERO, Add, BufferLoad, Expr, Index, Min, Select, Sub
from tex.tir.gpu.instructions import Commit, CopyBox, Wait
from tex.tir.gpu.layouts import alignment_of
from tex.tir.node import Node, find, rewrite_originals, substitute
from tex.tir.queries.kernels import has_barrier, kernel_parts, steps_of
from tex.tir.queries.memory import buffers_allocated, buffers_read, buffers_written, move_buffers
from tex.tir.stmt import (
    NOTHING,
    Allocate,
    Barrier,
    For,
    ForKind,
    IfThenElse,
    SeqStmt,
    Stmt,
    allocate,
    guard,
    is_expr,
    nest,
    parts_of,
    rewrite_statements,
    seq,
    statements,
)


def pipeline_fetches(stmt: Stmt, facts: Facts, most_bytes: int, has_background_copies: bool) -> Stmt:
    """Pipeline each loop that can be. `double_buffer` has no effect where shared memory would pass `most_bytes`."""
    if not isinstance(stmt, For) or not stmt.is_hardware:
        return map_in_context(stmt, facts, lambda x, y: pipeline_fetches(x, y, most_bytes, has_background_copies))
    if not any(x.scope == "shared" for x in buffers_allocated(stmt)):
        return stmt
    return _Pipeliner(stmt, most_bytes, has_background_copies).pipelined(facts)


class _Pipeliner:
    def __init__(self, kernel: For, most_bytes: int, has_background_copies: bool) -> None:
        self._kernel, self._has_background_copies = kernel, has_background_copies
        self._slotted: dict[Buffer, Buffer] = {}
        self._mbarriers: list[Buffer] = []
        sizes = [_slot_bytes(x) for x in buffers_allocated(kernel) if x.scope == "shared"]
        self._room = 0 if None in sizes else most_bytes - sum(filter(None, sizes))

    def pipelined(self, facts: Facts) -> Stmt:
        loops, shared = kernel_parts(self._kernel)
        assert isinstance(shared, Allocate)
        facts = reduce(lambda known, x: known.within(x.loop_var, x.min, x.extent), loops, facts)
        body = rewrite_statements(self._visit(shared.body, facts), self._with_the_first_step)
        body = rewrite_statements(body, self._in_its_own_step)
        buffers = [self._slotted.get(x, x) for x in (*shared.buffers, *self._mbarriers)]
        known = dict(zip(shared.buffers, shared.sizes, strict=True))
        return nest(loops, Allocate(tuple(buffers), tuple(known.get(x, x.size) for x in buffers), body))

    def _in_its_own_step(self, stmt: Stmt) -> Stmt:
        if not isinstance(stmt, CopyBox):
            return _loads_first(stmt)
        return seq([(boxes := self._boxes([stmt], 1)).starting, boxes.landing])

    def _with_the_first_step(self, stmt: Stmt) -> Stmt:
        """Let the boxes before a pipeline land while its first steps are fetched, if nothing else needs them."""
        parts = parts_of(stmt)
        copies = [x for x in parts if isinstance(x, CopyBox)]
        if not copies or not isinstance(stmt, SeqStmt):
            return stmt
        filled, first = {x.to.buffer for x in copies}, parts.index(copies[0])
        later = steps_of(seq(x for x in parts[first:] if x not in copies))
        reader = next((x for x in later if not filled.isdisjoint(buffers_read(x))), None)
        is_movable = all(isinstance(x, CopyBox) for x in parts[first : parts.index(copies[-1])])
        if not isinstance(reader, For) or reader.kind is not ForKind.PIPELINED or not is_movable:
            return stmt
        boxes = self._boxes(copies, 1)
        changes = dict[Node, Stmt].fromkeys(copies, NOTHING) | {
            copies[0]: boxes.starting,
            reader: seq([boxes.landing, reader]),
        }
        return rewrite_originals(stmt, changes.get, is_expr)

    def _boxes(self, copies: Sequence[CopyBox], slots: int) -> Boxes:
        self._mbarriers.append((boxes := Boxes(copies, slots)).mbarriers)
        return boxes

    def _visit(self, stmt: Stmt, facts: Facts) -> Stmt:
        stmt = map_in_context(stmt, facts, self._visit)
        if not isinstance(stmt, For) or stmt.level or not has_barrier(stmt):
            return stmt
        if (early := start_a_round_early(stmt)) is not stmt:
            return simplify_statements(early, facts)
        before, fetch, rest = around_fetch(stmt.body)
        filled = buffers_written(fetch)
        slots, obstacle = max((x.slots for x in filled), default=1), self._obstacle(stmt, before, filled, rest)
        if stmt.kind is ForKind.PIPELINED and obstacle:
            at = next((x.span for x in buffers_written(stmt) if x.slots > 1), None)
            fix = "attach to it only shared stages of constant size that read global memory"
            raise ScheduleError(
                f"cannot pipeline {stmt.loop_var.name}", at=at, why=obstacle, fix=fix, kind="bad-schedule"
            )
        more_bytes = (slots - 1) * sum(_slot_bytes(x) or 0 for x in filled)
        if slots > 1 and not obstacle and (stmt.kind is ForKind.PIPELINED or more_bytes <= self._room):
            self._room -= more_bytes
            return simplify_statements(self._in_slots(stmt, fetch, rest, slots, facts), facts)
        return stmt if before or _writes_global(stmt) else _one_step_ahead(stmt, fetch, rest, facts)

    def _obstacle(self, loop: For, before: Sequence[Stmt], filled: Collection[Buffer], rest: Sequence[Stmt]) -> str:
        """Say why the fetches of a loop cannot go to slots of their own, if they cannot."""
        if before or not filled:
            return "its steps do not begin by filling shared stages from global memory"
        if _writes_global(loop):
            return "it writes global memory, which a later step may read"
        for x in filled:
            if _slot_bytes(x) is None:
                return f"the size of {x.name} is not a constant"
            if x in buffers_written(seq(rest)) or _count_uses(loop, x) < _count_uses(self._kernel, x):
                return f"{x.name} is filled twice in a step, or read outside the loop"
        return ""

    def _in_slots(self, loop: For, fetch: Stmt, rest: Sequence[Stmt], slots: int, facts: Facts) -> Stmt:
        var, inside = loop.loop_var, facts.within(loop.loop_var, loop.min, loop.extent)
        slotted = {x: replace(x, shape=(integer(slots * int(_slot_size(x))),), slots=1) for x in buffers_written(fetch)}
        self._slotted |= slotted

        def in_slot(part: Stmt) -> Stmt:
            slot = Sub(var, loop.min) % slots
            return move_buffers(part, slotted, lambda old, at: (slot * _slot_size(old) + at[0],))

        def later(part: Stmt) -> Stmt:
            step = Add(var, integer(ahead))
            return guard(LT(step, loop.end), substitute(part, {var: Index(var.dtype, step)}))

        first, *work = rest
        last = [work.pop()] if work and isinstance(work[-1], Barrier) else []
        started, awaited = _around_products(work)
        refilled = {x for part in work for x in buffers_written(part) if x.scope == "shared"}
        overlaps = bool(started) and slots > 2 and not refilled
        ahead = slots - 2 if overlaps else slots - 1
        if overlaps:
            last.insert(0, finish := awaited[0])
            awaited = [finish.replace(pending=1), *(_after(finish, x) for x in awaited[1:])]

        fetches = parts_of(in_slot(fetch))
        if bulk := [x for x in fetches if isinstance(x, CopyBox)]:
            engine, number = self._boxes(bulk, slots), Sub(var, loop.min)
            opening, boxes, landing = engine.opening, engine.start(number), engine.wait(number)
            last += [engine.closing] if last and isinstance(last[-1], Barrier) else [first, engine.closing]
        else:
            opening = boxes = landing = NOTHING
        by_threads = (x for x in fetches if not isinstance(x, CopyBox))
        parts = {x: in_background(x, inside) if self._has_background_copies else None for x in by_threads}
        copies, others = seq(filter(None, parts.values())), seq(x for x, copy in parts.items() if copy is None)
        arrays, loads, stores = (None if started else through_registers(others)) or ([], NOTHING, others)
        commit, wait = (Commit("copies"), Wait("copies", ahead - 1)) if copies is not NOTHING else (NOTHING, NOTHING)
        protected = (x for barrier in (first, *last) if isinstance(barrier, Barrier) for x in barrier.buffers)
        early = [later(seq([copies, loads])), commit]
        if started:
            steps = [in_slot(seq(started)), *early, later(stores), in_slot(seq(awaited))]
        else:
            steps = [*early, in_slot(seq(awaited)), later(stores)]
        barrier = Barrier(tuple(dict.fromkeys(protected)))
        step = seq([wait, barrier, later(boxes), landing, allocate(arrays, seq(steps))])
        fill = seq([guard(LT(var, loop.end), seq([boxes, copies, others])), commit])
        prologue = For(var, loop.min, integer(ahead), ForKind.UNROLLED, fill)
        return seq([opening, prologue, loop.replace(body=step), *last])


def _around_products(work: Sequence[Stmt]) -> tuple[list[Stmt], list[Stmt]]:
    """Cut a step's work where it first waits for products. With no such place, all of it comes second."""
    place = next((n for n, x in enumerate(work) if isinstance(x, Wait) and x.queue == "products"), 0)
    return [*work[:place]], [*work[place:]]


def _after(finish: Stmt, part: Stmt) -> Stmt:
    """Make `part` wait for the products, in the branch that touches their sums."""
    if buffers_written(finish).keys().isdisjoint(buffers_read(part) | buffers_written(part)):
        return part
    if isinstance(part, IfThenElse) and part.else_case is None and not part.condition.reads:
        return part.replace(then_case=_after(finish, part.then_case))
    return seq([finish, part])


def _one_step_ahead(loop: For, fetch: Stmt, rest: Sequence[Stmt], facts: Facts) -> Stmt:
    if (halves := through_registers(fetch)) is None:
        return loop
    (arrays, loads, stores), var = halves, loop.loop_var
    first = guard(LT(ZERO, loop.extent), substitute(loads, {var: Index(var.dtype, loop.min)}))
    # The last step loads its own part again. Under a branch instead, ptxas would move the loads after the sums.
    ahead = substitute(loads, {var: Index(var.dtype, Min(Add(var, ONE), Sub(loop.end, ONE)))})
    body = seq([stores, rest[0], ahead, *rest[1:]])
    return simplify_statements(allocate(arrays, seq([first, loop.replace(body=body)])), facts)


def _loads_first(stmt: Stmt) -> Stmt:
    """Start all loads of a fetch at once, where no step lies ahead. A branch makes each wait for the one before."""
    before, fetch, rest = around_fetch(stmt)
    loops = [part for part in statements(fetch) if isinstance(part, For)]
    has_branches = any(find(loop.body, IfThenElse) or find(loop.body, Select) for loop in loops)
    if not has_branches or (halves := through_registers(fetch)) is None:
        return stmt
    return seq([*before, allocate(halves.arrays, seq([halves.loads, halves.stores])), *rest])


def _writes_global(stmt: Stmt) -> bool:
    return any(x.scope == "global" for x in buffers_written(stmt))


def _count_uses(stmt: Stmt, buffer: Buffer) -> int:
    return sum(load.buffer is buffer for load in find(stmt, BufferLoad))


def _slot_bytes(buffer: Buffer) -> int | None:
    """Give a buffer's size, rounded up so that each slot is as aligned as the first."""
    count, unit = Poly.of(buffer.size).value, alignment_of(buffer)
    return None if count is None else -(-count * buffer.dtype.itemsize // unit) * unit


def _slot_size(buffer: Buffer) -> Expr:
    return integer((_slot_bytes(buffer) or 0) // buffer.dtype.itemsize)
