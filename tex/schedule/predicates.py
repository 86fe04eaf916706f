"""Store predicates: what one means at an iteration, and that it leaves no element out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tex.arith.facts import Facts
from tex.arith.isl.failures import Points, find_failure
from tex.errors import ScheduleError
from tex.schedule.bounds import Bounds
from tex.schedule.loops import Point, with_values
from tex.schedule.placement import Placed
from tex.tir.axis import AxisKind
from tex.tir.conditions import conjoin, conjuncts, is_inside
from tex.tir.expr import TRUE, Expr, ThreadVar, Var
from tex.tir.node import find


def store_predicate(stage: Placed, bounds: Bounds, point: Point) -> Expr:
    """The parts of the predicate that `point` can decide.

    Those on a thread index that the stage does not use are left out: they choose among threads that would all store
    the same, and `live` has chosen already.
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
    return with_values(conjoin(parts), values)


def check_store_predicates(bounds: Mapping[Placed, Bounds], facts: Facts) -> Iterator[ScheduleError]:
    """At every iteration, some thread of those that share the reduction must store."""
    for stage, known in bounds.items():
        loops = known.loops
        if stage.stage.store_predicate is None:
            continue
        point = loops.at(loops.variables)
        team = {var: loops.extents[leaf] for leaf, var in loops.threads.items() if leaf.kind is AxisKind.REDUCE}
        extents = dict[Var, Expr](known.live.items())
        extents |= {var: loops.extents[leaf] for leaf, var in loops.variables.items()}
        others = {var: extent for var, extent in extents.items() if var not in team}
        guards = [guard for guard in point.guards if guard.variables.isdisjoint(team)]
        iterations = Points([*others], [is_inside([*others], [*others.values()]), *guards])
        storing = Points([*team], [is_inside([*team], [*team.values()]), store_predicate(stage, known, point)])
        if (failure := find_failure(iterations, storing, facts)) is not None and failure.example is not None:
            example = ", ".join(f"{thing} = {value}" for thing, value in failure.example.items())
            yield ScheduleError(
                f"the store predicate `{stage.stage.store_predicate}` leaves part of {stage.name} uncomputed",
                at=stage.op.span,
                why=f"no thread stores{' when ' * bool(example)}{example}",
                fix="use it only to choose among the threads that a reduce axis is bound to, or remove it",
                kind="partly-written",
            )
