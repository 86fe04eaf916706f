"""Schedules that can be drawn, but would not compute what was declared. Each check yields its refusals."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tex.arith.facts import Facts
from tex.arith.isl.examples import at_point, find_point
from tex.arith.isl.failures import Points
from tex.arith.poly import Poly
from tex.arith.simplify import simplify, simplify_index
from tex.dtype import INT32
from tex.errors import ScheduleError, Span, stage_in_code
from tex.schedule.lower.bounds import Bounds
from tex.schedule.lower.placement import Placed
from tex.schedule.relations import descendants
from tex.tir.axis import AxisKind, IterVar
from tex.tir.expr import EQ, LT, ONE, Expr, Var
from tex.tir.indices import with_values
from tex.tir.queries.conditions import is_inside
from tex.tir.stmt import ForKind


def find_problems(bounds: Mapping[Placed, Bounds]) -> list[ScheduleError]:
    checks = (
        check_reductions_are_ordered,
        check_copies_are_whole,
        check_reduction_threads_agree,
        check_dynamic_extents,
    )
    return [problem for stage, known in bounds.items() for check in checks for problem in check(stage, known)]


def _line_of(stage: Placed, axis: IterVar) -> Span:
    step = stage.stage.last_step(axis)
    return step.span if step else stage.op.span


def lines_of_bindings(bounds: Mapping[Placed, Bounds]) -> dict[str, dict[str, Span]]:
    """Find, for each root stage and each tag of its kernel, the line that bound the longest loop."""
    bound = [(stage, leaf, x.loops) for stage, x in bounds.items() for leaf in x.loops.threads]
    lines: dict[str, dict[str, Span]] = {}
    for stage, leaf, loops in sorted(bound, key=lambda x: -(Poly.of(x[2].extents[x[1]]).value or 0)):
        root = stage.path()[0][0] if stage.parent else stage
        lines.setdefault(root.name, {}).setdefault(loops.threads[leaf].tag, _line_of(stage, leaf))
    return lines


def check_reductions_are_ordered(stage: Placed, bounds: Bounds) -> Iterator[ScheduleError]:
    """Refuse iterations that update one element at once, unless they are threads of one block."""
    loops = bounds.loops
    for leaf in loops.leaves:
        thread, mark = loops.threads.get(leaf), stage.stage.marks.get(leaf)
        if leaf.kind is AxisKind.SPATIAL or loops.extents[leaf] is ONE or thread in loops.reduction_threads:
            continue
        if thread is not None:
            what = f"cannot bind {leaf.name} of {stage.name} to {thread.tag}"
        elif mark is ForKind.PARALLEL:
            what = f"cannot run {leaf.name} of {stage.name} in parallel"
        elif mark is ForKind.VECTORIZED:
            what = f"cannot vectorize {leaf.name} of {stage.name}"
        else:
            continue
        if not (reason := _clash(stage, bounds, leaf) or (thread is not None and _cannot_start(stage, bounds, leaf))):
            continue
        at = _line_of(stage, leaf)
        if leaf.kind is AxisKind.MIXED:
            why = f"{leaf.name} is partly a reduce axis, so {reason}"
            fix = "leave the reduce axes out of the fuse, and use the spatial loop that it then gives"
            yield ScheduleError(what, at=at, why=why, fix=fix, kind="mixed-axis")
        else:
            why = f"{leaf.name} is a reduce axis, so {reason}"
            fix = "use a spatial axis; "
            if thread is not None:
                fix += "or a threadIdx, whose threads can share a reduction; "
            fix += f"or call s.rfactor({stage.name}, {leaf.name}) first, whose result has it as a spatial axis"
            yield ScheduleError(what, at=at, why=why, fix=fix, kind="reduction-race")


def _clash(stage: Placed, bounds: Bounds, leaf: IterVar) -> str:
    """Describe two iterations of `leaf` that update one element, unless there are proved to be none."""
    loops, facts = bounds.loops, bounds.outside
    first = {x: Var(x.name, INT32) for x in loops.leaves}
    in_step = [] if leaf in loops.threads else loops.leaves[: loops.leaves.index(leaf)]  # threads wait for no loop
    second = {x: Var(x.name, INT32) for x in loops.leaves} | {x: first[x] for x in in_step}
    extents = {var: loops.extents[x] for iteration in (first, second) for x, var in iteration.items()}
    inside = facts.within_extents(extents)
    a, b = loops.at(first), loops.at(second)
    meet = [*a.guards, *b.guards, *(EQ(a.positions[axis], b.positions[axis]) for axis in stage.op.axis)]
    conditions = [is_inside([*extents], [*extents.values()]), LT(first[leaf], second[leaf])]
    found = find_point(Points([*extents], [*conditions, *(simplify(x, inside) for x in meet)]), facts)
    if (example := found.example) is None:
        return (
            "" if found.is_empty else f"it cannot be proved that its iterations update different parts of {stage.name}"
        )

    def shown(x: Expr) -> str:
        return str(simplify_index(at_point(x, example), Facts()))

    one, other = (f"{leaf.name}={shown(x.values.get(leaf.var, x.positions[leaf]))}" for x in (a, b))
    element = ", ".join(shown(a.values[axis.var]) for axis in stage.op.axis)
    return f"{one} and {other} both update {stage.name}[{element or '()'}]"


def _cannot_start(stage: Placed, bounds: Bounds, leaf: IterVar) -> str:
    """Say why a bound loop is refused although its threads keep apart. Each must start its own sums, and only those."""
    loops = bounds.loops
    if leaf.kind is AxisKind.REDUCE:
        return f"each of its iterations would start the elements of {stage.name} anew"
    if loops.reduction_threads or (stage.parent is not None and stage.is_result):
        return f"each thread would keep a partial result for every element of {stage.name}, and store them all"
    for axis in loops.mixed_axes(AxisKind.REDUCE):
        if not bounds.outside.is_nonnegative(Poly.of(loops.extents[axis]) - 1):
            return f"no thread would start the elements of {stage.name} if {axis.name} were empty"
    return ""


def check_copies_are_whole(stage: Placed, bounds: Bounds) -> Iterator[ScheduleError]:
    """Refuse a binding that would fill only a part of a block's or a thread's own copy of a stage."""
    for leaf, thread in stage.stage.bindings.items():
        if leaf not in bounds.loops.threads and bounds.loops.extents[leaf] is not ONE:
            is_block = "block" in thread.thread_tag
            owner = "block" if is_block else "thread"
            yield ScheduleError(
                f"cannot bind {leaf.name} of {stage.name} to {thread.thread_tag}",
                at=_line_of(stage, leaf),
                why=f"{stage.name} is {stage.scope}: each {owner} has its own copy, and would fill only a part of it",
                fix="remove this bind, or "
                + (
                    "compute the stage at the root"
                    if is_block
                    else f'call {stage_in_code(stage.name)}.set_scope("shared")'
                ),
                kind="wrong-scope",
            )


def check_reduction_threads_agree(stage: Placed, bounds: Bounds) -> Iterator[ScheduleError]:
    """Refuse threads that share a reduction but compute different elements."""
    for leaf, thread in bounds.loops.threads.items():
        if leaf.kind is AxisKind.REDUCE and any(thread in dom.min.variables for dom in bounds.loops.region.values()):
            yield ScheduleError(
                f"cannot reduce {stage.name} across {thread.tag}",
                at=_line_of(stage, leaf),
                why=f"its reader also binds {thread.tag}, so each of those threads wants different elements",
                fix=f'bind {leaf.name} to another thread axis, or call {stage_in_code(stage.name)}.set_scope("shared")',
                kind="thread-conflict",
            )


def check_dynamic_extents(stage: Placed, bounds: Bounds) -> Iterator[ScheduleError]:
    """Refuse an extent from a tensor that is needed at the launch, or before it can be read."""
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
