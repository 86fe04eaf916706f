"""Store predicates: what one means at an iteration, and that it leaves no element out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tex.arith.facts import Facts
from tex.arith.isl.failures import Points, find_failure, never_fails
from tex.errors import ScheduleError
from tex.schedule.analysis.verdicts import Verdict, as_text, required, within
from tex.schedule.loops import Point
from tex.schedule.lower.bounds import Bounds
from tex.schedule.lower.coverage import is_known_at_call, loops_around
from tex.schedule.lower.placement import Placed
from tex.tir.axis import Range
from tex.tir.expr import ONE, TRUE, ZERO, Expr, Max, ThreadVar, Var
from tex.tir.indices import with_values
from tex.tir.node import find
from tex.tir.queries.conditions import conjoin, conjuncts, is_inside


def store_predicate(stage: Placed, bounds: Bounds, point: Point) -> Expr:
    """Give the parts of a stage's predicate that `point` can decide.

    Those on a thread index that the stage does not use are left out: they choose among threads that would all store
    the same, and `live` has chosen already. So are those on the reduction threads of a local stage, where each needs
    the result in its own copy.
    """
    if (predicate := stage.stage.store_predicate) is None:
        return TRUE
    values = {axis.var: position for axis, position in point.positions.items()} | point.values
    for var in find(predicate, ThreadVar):
        index = bounds.kernel.get(id(var) if var.tag == "vthread" else var.tag)
        if index is not None and index in bounds.live:
            values[var] = index
    open_axes = {axis.var for axis in bounds.loops.extents} | set(find(predicate, ThreadVar))
    parts = (part for part in conjuncts(predicate) if part.variables.isdisjoint(open_axes - values.keys()))
    threads = bounds.loops.reduction_threads if stage.scope == "local" else {}
    return conjoin(x for x in (with_values(part, values) for part in parts) if x.variables.isdisjoint(threads))


def check_store_predicates(bounds: Mapping[Placed, Bounds], facts: Facts) -> Iterator[Verdict]:
    """Check that some reduction thread stores at every iteration, and every element even if its reduction is empty."""
    for stage in (stage for stage in bounds if stage.stage.store_predicate is not None):
        loops = bounds[stage].loops
        for point in (loops.elements()[1], loops.at(loops.variables)):
            yield from _check_stored(stage, bounds, point, facts)


def _check_stored(stage: Placed, bounds: Mapping[Placed, Bounds], point: Point, facts: Facts) -> Iterator[Verdict]:
    known, loops = bounds[stage], bounds[stage].loops
    # The first thread runs even if there is nothing to reduce.
    threads: dict[Var, Range] = {var: Range(ZERO, Max(extent, ONE)) for var, extent in loops.reduction_threads.items()}
    own = {var: Range(ZERO, loops.extents[axis]) for axis, var in point.positions.items() if isinstance(var, Var)}
    others = {var: dom for var, dom in (loops_around(stage, bounds) | own).items() if var not in threads}
    guards = [*point.guards, is_inside([point.values[axis.var] for axis in stage.op.axis], stage.op.shape)]
    iterations = Points([*others], [*within(others), *(x for x in guards if x.variables.isdisjoint(threads))])
    storing = Points([*threads], [*within(threads), store_predicate(stage, known, point)])
    if never_fails(iterations, storing, facts):
        return
    subject = f"the store predicate `{stage.stage.store_predicate}`"
    what = f"{subject} leaves part of {stage.name} uncomputed"
    failure = find_failure(iterations, storing, facts)
    if failure is not None and failure.example is not None:
        why = f"no thread stores when {as_text(failure.example)}" if failure.example else "no thread stores"
    elif failure is not None and is_known_at_call(failure.when, stage, bounds):
        yield required(failure, what, "choose a predicate that holds in some thread at these sizes too")
        return
    else:
        what = f"{subject} may leave part of {stage.name} uncomputed"
        why = "whether it does depends on data, or on arithmetic that is not affine"
    fix = "use it only to choose among the threads that a reduce axis is bound to, or remove it"
    yield ScheduleError(what, at=stage.op.span, why=why, fix=fix, kind="partly-written")
