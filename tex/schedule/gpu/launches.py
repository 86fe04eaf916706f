"""Form GPU kernels: all hardware loops at the top, each index once, and guards where the bound loops stood.

for bx in blocks(n):                     for bx in blocks(n):
    B[bx, 0] = 0                             for tx in threads(8):
    for tx in threads(8):         =>             if tx < 1: B[bx, 0] = 0
        C[bx, tx] = 0                            C[bx, tx] = 0

A *step* is a statement that one guard covers. A schedule's nest has its guards from bound inference, and needs only
`within_threads`. `form_kernel` finds them for statements that users wrote, and for the steps of a scan.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import reduce

from tex.arith.extremes import highest, is_unbounded
from tex.arith.facts import Facts, opposite
from tex.arith.poly import Poly
from tex.arith.simplify import maximum
from tex.dtype import BOOL, INT32
from tex.errors import ScheduleError, Span
from tex.tir import expr as e, stmt as s
from tex.tir.axis import BLOCK_TAGS, THREAD_TAGS
from tex.tir.buffer import Buffer
from tex.tir.expr import Expr, ThreadVar, Var
from tex.tir.indices import with_values
from tex.tir.queries.conditions import compare_indices, conjoin
from tex.tir.queries.kernels import hardware_loops, tag_of
from tex.tir.queries.memory import buffers_allocated, buffers_read, buffers_written, free_names, move_buffers
from tex.tir.stmt import For, IfThenElse, LetStmt, Stmt, allocate, guard, map_bodies

_OUTERMOST_FIRST = (*reversed(BLOCK_TAGS), *reversed(THREAD_TAGS), "vthread")


def within_threads(extents: Mapping[ThreadVar, Collection[Expr]], body: Stmt, facts: Facts) -> Stmt:
    """Put `body` inside one loop for each index, over the largest of its extents."""
    for var in sorted(extents, key=lambda var: _OUTERMOST_FIRST.index(var.tag))[::-1]:
        extent = reduce(lambda a, b: maximum(a, b, facts), map(Poly.of, extents[var]))
        body = s.loop(var, extent.expr(), body, s.ForKind.THREAD_BINDING)
    return body


def gather_kernels(stmt: Stmt, name: str, at: Span, waiting: tuple[Buffer, ...] = ()) -> Stmt:
    """Form a kernel of each outermost loop over threads. Shared and local buffers move into those that use them."""
    if isinstance(stmt, For) and stmt.level and hardware_loops(stmt):
        used = free_names(stmt)
        return form_kernel(allocate([buffer for buffer in waiting if buffer in used], stmt), Facts(), name, at)
    if isinstance(stmt, s.Allocate) and hardware_loops(stmt):
        on_chip = tuple(buffer for buffer in stmt.buffers if buffer.scope != "global")
        rest = gather_kernels(stmt.body, name, at, waiting + on_chip)
        return allocate([buffer for buffer in stmt.buffers if buffer in free_names(rest)], rest)
    return map_bodies(stmt, lambda part: gather_kernels(part, name, at, waiting))


def form_kernel(stmt: Stmt, facts: Facts, name: str, at: Span, is_sequential: bool = False) -> Stmt:
    """Make one kernel of a statement that has bound loops. What it allocates in global memory becomes each thread's.

    Ordinarily each thread runs the statement for itself, as in CUDA. One that `is_sequential` means what it does when
    run in order, as a hybrid kernel does. Its steps are the largest statements without a bound loop, and its conditions
    move into their guards, so that a barrier can stand between any two.
    """
    former = _KernelFormer(stmt, facts, name, at, is_sequential)
    private = {x: replace(x, scope="local") for x in buffers_allocated(stmt) if x.scope == "global"}
    return within_threads(former.extents, former.flattened(move_buffers(stmt, private), {}), facts)


def runs_once(step: Stmt, tag: str) -> bool:
    """Tell whether only index 0 of `tag` runs a step outside its loops, since the others would see its writes."""
    common = ("global", "shared") if tag.startswith("threadIdx") else ("global",)
    return any(x.scope in common for x in buffers_written(step) if x not in buffers_allocated(step))


class _KernelFormer:
    """One index for each tag in a kernel, with the distinct `extents` that the launch must cover."""

    def __init__(self, stmt: Stmt, facts: Facts, name: str, at: Span, is_sequential: bool) -> None:
        self._name, self._at, self._is_sequential = name, at, is_sequential
        self._outside, self._host_loops = free_names(stmt), facts.loops.keys()
        self._indices = {tag: ThreadVar(tag, INT32, tag) for tag in map(tag_of, hardware_loops(stmt))}
        self.extents: dict[ThreadVar, dict[Expr, None]] = {index: {} for index in self._indices.values()}
        self._measure(stmt, frozenset(), facts)

    def _measure(self, stmt: Stmt, live: frozenset[ThreadVar], facts: Facts) -> None:
        if not stmt.bodies and not isinstance(stmt, s.Barrier):
            for index in self.extents.keys() - live:  # there is work even if the loops over it are empty
                self.extents[index][e.ONE] = None
        if isinstance(stmt, For) and hardware_loops(stmt):
            if stmt.is_hardware:
                live |= {index := self._indices[tag_of(stmt)]}
                self.extents[index][self._largest_extent(stmt, facts)] = None
            facts = facts.within(stmt.loop_var, stmt.min, stmt.extent)
        for body in stmt.bodies:
            self._measure(body, live, facts)

    def _largest_extent(self, threads: For, facts: Facts) -> Expr:
        most = highest(Poly.of(threads.extent), facts.loops.keys() - self._host_loops, facts).expr()
        may_change = threads.extent.reads and not self._is_sequential  # each guard would read it anew
        if may_change or is_unbounded(most) or not all(var in self._outside for var in most.variables):
            raise ScheduleError(
                f"the extent of {tag_of(threads)} in {self._name} is not known at the launch",
                at=self._at,
                why=f"it is `{threads.extent}`",
                fix="split the loop by a constant and bind the inner one; or bind the most threads, and add an `if`",
                kind="dynamic-extent",
            )
        return most

    def flattened(self, stmt: Stmt, guards: Mapping[Expr, Expr]) -> Stmt:
        """Replace bound loops by guards. `guards` has those so far, each under its index or its condition."""
        runs = conjoin(guards.values())
        absent = [index for index in self.extents if index not in guards]
        match stmt:
            case s.Barrier() | s.ThreadReduce():
                return stmt
            case For(var, start, extent, _, body) if stmt.is_hardware:
                index = self._indices[tag_of(stmt)]
                is_whole = [*self.extents[index]] == [Poly.of(extent).expr()] and not self._is_sequential
                test = e.TRUE if is_whole else compare_indices(e.LT, index, extent)
                value: Expr = index if start is e.ZERO else e.Add(start, index)
                return self.flattened(with_values(body, {var: value}), {**guards, index: test})
            case _ if self._is_step(stmt, bool(absent)):
                return guard(conjoin([runs, *(e.LT(x, e.ONE) for x in absent if runs_once(stmt, x.tag))]), stmt)
            case IfThenElse(condition) if self._is_sequential and condition.reads:
                chosen = Var("chosen", BOOL)
                return self.flattened(LetStmt(chosen, condition, stmt.replace(condition=chosen)), guards)
            case IfThenElse(condition, yes, no) if self._is_sequential:
                sides = (condition, yes), (opposite(condition), no or s.NOTHING)
                return s.seq(self.flattened(side, {**guards, test: test}) for test, side in sides)
            case LetStmt(var, value, body) if self._is_sequential:
                value = e.fold(e.Select(runs, value, e.const(0, var.dtype)))
                return LetStmt(var, value, self.flattened(body, guards))
        inside = map_bodies(stmt, lambda part: self.flattened(part, guards))
        reads = any(x.reads for x in stmt.children if isinstance(x, Expr))
        return guard(runs, inside) if reads and isinstance(stmt, IfThenElse | LetStmt | s.While) else inside

    def _is_step(self, stmt: Stmt, lacks_an_index: bool) -> bool:
        if hardware_loops(stmt):
            return False
        if self._is_sequential:
            return not (lacks_an_index and isinstance(stmt, s.SeqStmt))
        return not stmt.bodies or not (lacks_an_index or _may_wait(stmt))


def _may_wait(stmt: Stmt) -> bool:
    """Tell whether `stmt` holds a barrier or may be given one, which the threads past its extent must pass too."""
    waits = any(isinstance(part, s.Barrier | s.ThreadReduce) for part in s.statements(stmt))
    return waits or any(buffer.scope == "shared" for buffer in buffers_read(stmt) | buffers_written(stmt))
