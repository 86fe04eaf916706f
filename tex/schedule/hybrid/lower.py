"""From the stage of a kernel to its loops, with all that must be checked on the way."""

from __future__ import annotations

from functools import partial

from tex.arith.facts import Facts
from tex.arith.simplify import simplify
from tex.errors import Kind, ScheduleError, Span, warn
from tex.schedule.analysis.accesses import find_accesses
from tex.schedule.analysis.in_bounds import Doubt
from tex.schedule.analysis.races import Race, find_races, is_concurrent
from tex.schedule.analysis.verdicts import Verdict, split_requirements
from tex.schedule.gpu.barriers import BarrierPlacer
from tex.schedule.gpu.launches import form_kernel
from tex.schedule.hints import Lookahead
from tex.schedule.hybrid.copies import find_lost_writes
from tex.schedule.hybrid.fills import expand_fills
from tex.schedule.hybrid.launches import map_launches
from tex.schedule.hybrid.limits import check_access, take_requirements
from tex.schedule.hybrid.loops import ScheduledLoops
from tex.schedule.hybrid.order import find_swap
from tex.schedule.hybrid.scatters import AtomicStore, accumulates, only_stores, stores_rows
from tex.schedule.hybrid.stage import HybridStage
from tex.schedule.hybrid.totals import never_crowded, with_wide_totals
from tex.schedule.lower.checked_accesses import Checks, with_tests
from tex.schedule.lower.prefetch import with_prefetch
from tex.te.hybrid.nodes import Assert, Located, as_plain_statements
from tex.tir.axis import IterVar
from tex.tir.expr import FALSE, ZERO, Add, Var
from tex.tir.indices import with_values
from tex.tir.queries.conditions import conjoin
from tex.tir.queries.kernels import hardware_loops, tag_of
from tex.tir.stmt import For, ForKind, IfThenElse, Stmt, rewrite_statements, statements

_OWN_ELEMENTS = (
    "give each iteration elements of its own, declare its scratch values inside the loop, or keep it in order"
)


class LoweredKernel:
    """A kernel's `body` on its stand-in buffers, and the `verdicts`: its refusals, and what the call must check."""

    def __init__(self, stage: HybridStage, facts: Facts, checks: Checks) -> None:
        self.stage, op, self._trusts = stage, stage.op, checks.trusts_data
        required, body = take_requirements(op.name, op.kernel)
        required += split_requirements(stage)
        self._assumed = conjoin(requirement.condition for requirement in required)
        found = [
            x
            for access in find_accesses(self._as_called(body))
            for x in check_access(op.name, access, facts, checks.trusts_data)
        ]
        self.verdicts: list[Verdict] = [*required, *(x for x in found if not isinstance(x, Doubt))]
        self._lines = _lines_of_loops(body)
        self._threads_are_safe = True

        is_bound = bool(hardware_loops(body)) or any("Idx" in x.thread_tag for x in stage.bindings.values())
        is_tested = checks.tests_all or any(isinstance(x, Doubt | Assert) for x in (*found, *statements(body)))
        lowered = partial(self._lowered, body, facts, checks if is_tested else None, is_bound)
        self.body = lowered(may_be_crowded=not is_bound)  # not every GPU has float64
        if not is_bound and (is_short := simplify(never_crowded(body), facts)) is not FALSE:
            self.body = IfThenElse(is_short, lowered(may_be_crowded=False), self.body)

    def _lowered(self, body: Stmt, facts: Facts, checks: Checks | None, is_bound: bool, may_be_crowded: bool) -> Stmt:
        stage, op = self.stage, self.stage.op
        is_enclosed = any(stage.band_of(leaf) is None for leaf in stage.bindings)
        runs_at_once = is_bound or ForKind.PARALLEL in stage.marks.values()
        body, self._wide = with_wide_totals(body, op.output_buffers, runs_at_once, may_be_crowded)
        body = expand_fills(body, op.output_buffers, is_bound and not is_enclosed, runs_at_once and not is_bound, facts)
        self._loops = ScheduledLoops(stage, body, facts)
        if in_doubt := self._check_order(facts):
            self._loops = ScheduledLoops(stage, body, facts, as_written=in_doubt)
        body = self._without_races(rewrite_statements(self._loops.body, _virtual_in_order), facts)
        if is_bound:
            body = map_launches(body, facts, self._kernel)
        if checks is not None:
            body = with_tests(op.name, body, checks, op.span, lambda _: True)  # also what an assertion was to prevent
        return rewrite_statements(as_plain_statements(body), lambda x: _from_zero(self._with_prefetches(x)))

    def _with_prefetches(self, loop: Stmt) -> Stmt:
        """Start a loop's body with what it asks the cache for, which the checks need not see."""
        if not isinstance(loop, For) or (leaf := self._loops.leaves.get(loop.loop_var)) is None:
            return loop
        op = self.stage.op
        buffers = dict(
            zip([*op.inputs, *self.stage.origin_op.outputs], [*op.input_buffers, *op.output_buffers], strict=True)
        )
        hints = (x for x in self.stage.hints.get(leaf, ()) if isinstance(x, Lookahead) and x.tensor in buffers)
        for hint in hints:
            buffer = self._wide.get(buffers[hint.tensor], buffers[hint.tensor])
            loop = loop.replace(body=with_prefetch(buffer, loop.loop_var, hint, loop.body))
        return loop

    def _as_called(self, stmt: Stmt) -> Stmt:
        """Put a statement under the assertions about sizes, which analyses then take for granted."""
        return IfThenElse(self._assumed, stmt)

    def _refuse(self, is_certain: bool, action: str, at: Span, why: str, fix: str, kind: Kind) -> None:
        """Note a refusal. What could not be decided is the user's own risk under `checked=False`."""
        if not is_certain:
            fix += "; or, if you know that it cannot happen, build with checked=False"
        if is_certain or not self._trusts:
            self.verdicts.append(ScheduleError(f"cannot {action}", at=at, why=why, fix=fix, kind=kind))

    def _check_order(self, facts: Facts) -> list[IterVar | None]:
        """Check each reordered band, and return those that keep the source's order for lack of a proof."""
        accesses = find_accesses(self._as_called(self._loops.body)) if self.stage.reordered else []
        in_doubt = []
        for head, at in self.stage.reordered.items():
            band = self._loops.bands[head]
            if (swap := find_swap(band, accesses, facts)) is None:
                continue
            is_certain, why = swap
            if is_certain or any(self.stage.band_of(leaf) is head for leaf in self.stage.bindings):
                action = f"put the loops of {self.stage.name} in the order {', '.join(x.name for x in band.variables)}"
                fix = "keep the order of the source; or, for a sum that may be reassociated, loop with reduce(...)"
                self._refuse(is_certain, action, at, why, fix, "broken-dependence")
            else:
                warn(f"the loops of {self.stage.name} keep their order: {why}\n  at:  {at}")
                in_doubt.append(head)
        return in_doubt

    def _without_races(self, body: Stmt, facts: Facts) -> Stmt:
        """Let a scatter run at once. Any other loop that may race keeps its order, unless it is bound or sure to."""
        in_order: set[Var] = set()
        atomic: set[Stmt] = set()
        for race in find_races(self._as_called(body), facts, is_concurrent):
            loop, leaf = race.loop, self._loops.leaves.get(race.loop.loop_var)
            is_hint = leaf is not None and leaf in self.stage.op.hints and self.stage.last_step(leaf) is None
            if accumulates(race.accesses) and loop.kind is ForKind.VECTORIZED:
                in_order.add(loop.loop_var)
            elif accumulates(race.accesses):
                atomic.update(x.statement for x in race.accesses)
            elif only_stores(race.accesses):
                in_order.update([loop.loop_var] if not loop.is_hardware and stores_rows(loop, race.accesses) else [])
            elif loop.is_hardware or (race.is_certain and not is_hint):
                self._refuse_race(race, _OWN_ELEMENTS)
            elif loop.loop_var not in in_order:
                name = f"{loop.loop_var.name} of {self.stage.name}"
                warn(f"{name} keeps its order: {race.why}\n  at:  {self._line(loop)}")
                in_order.add(loop.loop_var)

        def settled(stmt: Stmt) -> Stmt:
            if isinstance(stmt, For) and stmt.loop_var in in_order:
                return stmt.replace(kind=ForKind.SERIAL)
            return AtomicStore(*stmt.fields()) if stmt in atomic else stmt

        return rewrite_statements(body, settled)

    def _refuse_race(self, race: Race, fix: str, note: str = "") -> None:
        loop = f"{race.loop.loop_var.name} of {self.stage.name}"
        if race.loop.is_hardware:
            self._threads_are_safe, action = False, f"bind {loop} to {tag_of(race.loop)}"
        else:
            action = f"run {loop} in parallel" if race.loop.kind is ForKind.PARALLEL else f"vectorize {loop}"
        self._refuse(race.is_certain, action, self._line(race.loop), race.why + note, fix, "data-race")

    def _line(self, loop: For) -> Span:
        """Find the line at which a loop got its mark."""
        if (leaf := self._loops.leaves.get(loop.loop_var)) is not None and (step := self.stage.last_step(leaf)):
            return step.span
        return self._lines.get(loop.loop_var if leaf is None else leaf.var, self.stage.op.span)

    def _kernel(self, stmt: Stmt, facts: Facts) -> Stmt:
        """Form one GPU kernel, and check how its bound loops work together. Each is safe by itself."""
        at = self._line(hardware_loops(stmt)[-1])
        _check_tags_are_not_nested(stmt, at)
        if race := next(find_lost_writes(self._as_called(stmt), facts), None):
            owner = "thread" if race.buffer.scope == "local" else "block"
            memory = "shared or global" if race.loop.level == "threadIdx" else "global"
            fix = f"allocate {race.buffer.name} in {memory} memory, outside the loop"
            self._refuse_race(race, fix, f"; but each {owner} has its own {race.buffer.name}")
        kernel = form_kernel(stmt, facts, self.stage.name, at, is_sequential=True)
        races = list(find_races(self._as_called(kernel), facts, lambda loop: loop.is_hardware))
        if exchanged := {race.buffer for race in races if race.loop.level == "threadIdx"}:
            kernel = BarrierPlacer(kernel, exchanged.__contains__, is_sequential=True).kernel
        for race in (race for race in races if race.loop.level == "blockIdx" and self._threads_are_safe):
            *earlier, loop = (x for x in hardware_loops(stmt) if tag_of(x) == tag_of(race.loop))
            are_atomic = accumulates(race.accesses) and all(isinstance(x.statement, AtomicStore) for x in race.accesses)
            if are_atomic or (only_stores(race.accesses) and not earlier):
                continue
            fix = "move the later loop out of the one around both, and let no shared or local tensor serve both"
            self._refuse_race(race._replace(loop=loop), fix, "; and blocks cannot wait for each other")
        return kernel


def _check_tags_are_not_nested(stmt: Stmt, at: Span) -> None:
    for outer in hardware_loops(stmt):
        if inner := next((x for x in hardware_loops(outer.body) if tag_of(x) == tag_of(outer)), None):
            raise ScheduleError(
                f"cannot bind {inner.loop_var.name} to {tag_of(inner)}, which already runs a loop around it",
                at=at,
                why="one index cannot take two values at once",
                fix="bind one of them to another thread axis",
                kind="thread-conflict",
            )


def _lines_of_loops(kernel: Stmt) -> dict[Var, Span]:
    sources = (stmt for stmt in reversed(statements(kernel)) if isinstance(stmt, Located))
    return {loop.loop_var: source.span for source in sources for loop in statements(source) if isinstance(loop, For)}


def _virtual_in_order(stmt: Stmt) -> Stmt:
    """Make a virtual thread one more unrolled loop, which needs no check."""
    is_virtual = isinstance(stmt, For) and stmt.level and not stmt.is_hardware
    return stmt.replace(kind=ForKind.UNROLLED) if is_virtual else stmt


def _from_zero(stmt: Stmt) -> Stmt:
    if not isinstance(stmt, For) or stmt.min is ZERO:
        return stmt
    return stmt.replace(min=ZERO, body=with_values(stmt.body, {stmt.loop_var: Add(stmt.min, stmt.loop_var)}))
