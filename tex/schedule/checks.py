"""Schedules that can be drawn, but would not compute what was declared. Each check yields its refusals."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tex.arith.facts import Facts
from tex.arith.poly import integer
from tex.arith.simplify import simplify, simplify_index
from tex.errors import ScheduleError, Span
from tex.schedule.bounds import Bounds
from tex.schedule.loops import Loops, with_values
from tex.schedule.placement import Placed
from tex.schedule.relations import descendants
from tex.tir.axis import AxisKind, IterVar
from tex.tir.conditions import conjoin
from tex.tir.expr import FALSE, LT, ONE, ZERO, IntImm
from tex.tir.stmt import ForKind


def find_problems(bounds: Mapping[Placed, Bounds]) -> list[ScheduleError]:
    checks = (check_reductions_are_ordered, check_copies_are_whole, check_teams_agree, check_dynamic_extents)
    return [problem for stage, known in bounds.items() for check in checks for problem in check(stage, known)]


def _line_of(stage: Placed, axis: IterVar) -> Span:
    step = stage.stage.last_step(axis)
    return step.span if step else stage.op.span


def check_reductions_are_ordered(stage: Placed, bounds: Bounds) -> Iterator[ScheduleError]:
    """The iterations of a reduce loop update the same element, so only the threads of one block may share it."""
    for leaf in bounds.loops.leaves:
        if leaf.kind is AxisKind.SPATIAL or bounds.loops.extents[leaf] is ONE:
            continue
        thread, mark = bounds.loops.threads.get(leaf), stage.stage.marks.get(leaf)
        if thread is not None and (thread.level != "threadIdx" or leaf.kind is AxisKind.MIXED):
            what = f"cannot bind {leaf.name} of {stage.name} to {thread.tag}"
        elif thread is None and mark is ForKind.PARALLEL:
            what = f"cannot run {leaf.name} of {stage.name} in parallel"
        elif thread is None and mark is ForKind.VECTORIZED:
            what = f"cannot vectorize {leaf.name} of {stage.name}"
        else:
            continue
        at, clash = _line_of(stage, leaf), _clash(stage, bounds.loops, leaf)
        if leaf.kind is AxisKind.MIXED:
            why = f"{leaf.name} is partly a reduce axis, so {clash}"
            fix = "leave the reduce axes out of the fuse, and use the spatial loop that it then gives"
            yield ScheduleError(what, at=at, why=why, fix=fix, kind="mixed-axis")
        else:
            why = f"{leaf.name} is a reduce axis, so {clash}"
            fix = "use a spatial axis; " + "or a threadIdx, whose threads can share a reduction; " * (
                thread is not None
            )
            fix += f"or call s.rfactor({stage.name}, {leaf.name}) first, whose result has it as a spatial axis"
            yield ScheduleError(what, at=at, why=why, fix=fix, kind="reduction-race")


def _clash(stage: Placed, loops: Loops, leaf: IterVar) -> str:
    """Two iterations of `leaf` that update one element, with the other loops at 0. Failing that, the general fact."""

    def iteration(position: int) -> tuple[str, str] | None:
        point = loops.at(dict.fromkeys(loops.leaves, ZERO) | {leaf: integer(position)})
        if simplify(conjoin([LT(integer(position), loops.extents[leaf]), *point.guards]), Facts()) is FALSE:
            return None
        value = simplify_index(point.values.get(leaf.var, integer(position)), Facts())
        element = ", ".join(str(simplify_index(point.values[axis.var], Facts())) for axis in stage.op.axis)
        return f"{leaf.name}={value}", f"{stage.name}[{element or '()'}]"

    # A fused loop comes back to an element after one step, or after a whole pass of one of its parts.
    steps = [1, *(extent.value for extent in loops.extents.values() if isinstance(extent, IntImm) and extent.value > 1)]
    if first := iteration(0):
        for second in filter(None, map(iteration, steps)):
            if second[1] == first[1]:
                return f"{first[0]} and {second[0]} both update {first[1]}"
    return f"its iterations may update the same element of {stage.name} at once"


def check_copies_are_whole(stage: Placed, bounds: Bounds) -> Iterator[ScheduleError]:
    """Each block has its own copy of an attached stage, and each thread its own copy of a local one."""
    for leaf, thread in stage.stage.bindings.items():
        if leaf not in bounds.loops.threads and bounds.loops.extents[leaf] is not ONE:
            is_block = "block" in thread.thread_tag
            owner = "block" if is_block else "thread"
            yield ScheduleError(
                f"cannot bind {leaf.name} of {stage.name} to {thread.thread_tag}",
                at=_line_of(stage, leaf),
                why=f"{stage.name} is {stage.scope}: each {owner} has its own copy, and would fill only a part of it",
                fix="remove this bind, or "
                + ("compute the stage at the root" if is_block else f'call s[{stage.name}].set_scope("shared")'),
                kind="wrong-scope",
            )


def check_teams_agree(stage: Placed, bounds: Bounds) -> Iterator[ScheduleError]:
    """The threads that share a reduction must all be computing the same elements."""
    for leaf, thread in bounds.loops.threads.items():
        if leaf.kind is AxisKind.REDUCE and any(thread in dom.min.variables for dom in bounds.loops.region.values()):
            yield ScheduleError(
                f"cannot reduce {stage.name} across {thread.tag}",
                at=_line_of(stage, leaf),
                why=f"its reader also binds {thread.tag}, so each of those threads wants different elements",
                fix=f'bind {leaf.name} to another thread axis, or call s[{stage.name}].set_scope("shared")',
                kind="thread-conflict",
            )


def check_dynamic_extents(stage: Placed, bounds: Bounds) -> Iterator[ScheduleError]:
    """An extent that is read from a tensor must be known before its loops start, and not at the launch."""
    loops = bounds.loops
    starts = ((place, *entry) for place in range(len(loops.leaves)) for entry in loops.set_before(place).items())
    for place, axis, extent in starts:
        value = with_values(loops.reductions[axis].extent, loops.before(place).values)
        late = [x for x in loops.extents if x.var in value.variables]
        bound = [x for x in loops.threads if x in descendants(loops.relations, [axis])]
        if late or any(extent in loops.extents[leaf].variables for leaf in bound):
            yield ScheduleError(
                f"the extent of {axis.name} of {stage.name} is not known in time",
                at=stage.op.span,
                why=f"it is `{loops.reductions[axis].extent}`, which is read from a tensor as the kernel runs",
                fix=f"keep the loops of {late[0].name} outside those of {axis.name}"
                if late
                else f"split {axis.name} by a constant factor, and bind the inner loop",
                kind="dynamic-extent",
            )
