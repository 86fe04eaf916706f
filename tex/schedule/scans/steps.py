"""The loop over the steps of a scan that stands at the root."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tex.arith.facts import Facts
from tex.dtype import INT32
from tex.errors import ScheduleError
from tex.schedule.analysis.races import find_races
from tex.schedule.gpu.launches import form_kernel
from tex.schedule.hints import Alternation, with_pragmas
from tex.schedule.loops import Loops
from tex.schedule.stage import Stage
from tex.te.recurrence import ScanOp
from tex.tir.axis import AxisKind, IterVar
from tex.tir.expr import EQ, ZERO, Var
from tex.tir.indices import with_values
from tex.tir.queries.conditions import compare_indices, conjoin
from tex.tir.queries.memory import buffers_written
from tex.tir.stmt import Barrier, For, ForKind, IfThenElse, Stmt, guard, loop, seq


def loop_over_steps(stage: Stage, scan: ScanOp, cell: Sequence[Stmt], facts: Facts) -> Stmt:
    """Repeat the `cell`, which has the loops of each stage that runs in every step."""
    if stage.kernel_threads is None:
        return _repeated(stage, scan, seq(cell), facts)
    step = seq(x for part in cell for x in (part, _barrier_after(part)))
    return form_kernel(_repeated(stage, scan, step, facts), facts, stage.name, scan.span)


def _barrier_after(part: Stmt) -> Barrier:
    return Barrier(tuple(buffer for buffer in buffers_written(part) if buffer.scope == "global"))


def _repeated(stage: Stage, scan: ScanOp, step: Stmt, facts: Facts) -> Stmt:
    axis = scan.scan_axis
    if not stage.relations:  # the loop is then the first index of the update, as the user wrote it
        time = Var(scan.update[0].op.axis[0].name, INT32)
        body = with_values(step, {axis.var: time})
        return with_pragmas(
            stage.hints, axis, For(time, axis.dom.min, axis.dom.extent, stage.marks.get(axis, ForKind.SERIAL), body)
        )
    loops = Loops(stage, {axis: axis.dom}, {}, {}, facts)
    point = loops.at(loops.variables)
    body = guard(conjoin(point.guards), with_values(step, point.values))
    for leaf in reversed(loops.leaves):
        body = loop(loops.variables[leaf], loops.extents[leaf], body, stage.marks.get(leaf, ForKind.SERIAL))
        body = with_pragmas(stage.hints, leaf, body)
    return body


def with_alternation(stage: Stage, leaf: IterVar, scan: ScanOp | None, body: Stmt) -> Stmt:
    """Give a serial loop that alternates a second form, which runs backwards."""
    if (hint := next((x for x in stage.hints.get(leaf, ()) if isinstance(x, Alternation)), None)) is None:
        return body
    if scan is None:
        what = f"{leaf.name} cannot alternate, as {stage.name} does not stand in the loop over a scan's steps"
        fix = "alternate a stage in the cell of a scan that is not carried"
        raise ScheduleError(what, at=hint.span, fix=fix, kind="bad-scan")
    if not isinstance(body, For) or body.kind is not ForKind.SERIAL or leaf.kind is not AxisKind.SPATIAL:
        return body
    var = Var(body.loop_var.name, body.loop_var.dtype)
    backwards = loop(var, body.extent, with_values(body.body, {body.loop_var: body.min + body.extent - 1 - var}))
    return IfThenElse(compare_indices(EQ, scan.scan_axis.var % 2, ZERO), body, backwards)


def check_blocks_keep_apart(scan: ScanOp, kernel: Stmt, facts: Facts, trusts: bool) -> Iterator[ScheduleError]:
    """Refuse blocks that need each other's steps, for which nothing makes them wait within one launch."""
    for race in find_races(kernel, facts, lambda loop: loop.level == "blockIdx"):
        what = f"the blocks of {scan.name} cannot run all its steps in one kernel"
        fix = "remove env_threads, so that each step is a launch; or use the threads of a single block"
        if not race.is_certain:
            fix += "; or, if you know that each block keeps to its own part, build with checked=False"
        if race.is_certain or not trusts:
            yield ScheduleError(what, at=scan.span, why=race.why, fix=fix, kind="bad-scan")
