"""Whether every element of an argument is written. One that may be left partly unwritten is refused."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce

from tex.arith.facts import Facts
from tex.arith.isl.failures import Points, find_failure, never_fails
from tex.errors import ScheduleError
from tex.schedule.analysis.verdicts import Verdict, as_text, required, within
from tex.schedule.lower.bounds import Bounds
from tex.schedule.lower.placement import Placed
from tex.te.tensor import Operation
from tex.tir import expr as e
from tex.tir.axis import AxisKind, Range
from tex.tir.expr import Expr, ProducerLoad, Var
from tex.tir.indices import with_values
from tex.tir.queries.conditions import compare_indices, conjoin, conjuncts


def check_arguments_are_written(
    bounds: Mapping[Placed, Bounds], arguments: Iterable[Operation], facts: Facts
) -> Iterator[Verdict]:
    """Check each attached argument, which computes only what its readers need, although its caller wants all."""
    given = set(arguments)
    for stage in bounds:
        if stage.parent is None or (attachment := stage.stage.position) is None or stage.stage.origin_op not in given:
            continue
        axes = {axis.var: axis.dom for axis in stage.op.axis}
        elements = Points([*axes], within(axes))
        whole_readers = (reader for reader in stage.readers if reader.stage.origin_op in given)
        covers = [_written(stage, bounds), *(_read(stage, reader) for reader in whole_readers)]
        if any(never_fails(elements, cover, facts) for cover in covers):
            continue
        parent, _, span = attachment
        what = f"{stage.name} is an argument, but where it is computed, in {parent.name}, only a part is needed"
        fix = f"compute {stage.name} at the root, or leave it out of args"
        exact, *sufficient = (find_failure(elements, cover, facts) for cover in covers)
        by_size = [
            x for x in (exact, *sufficient) if x and x.example is None and is_known_at_call(x.when, stage, bounds)
        ]
        if exact and exact.example is not None:
            why = f"nothing writes its element at {as_text(exact.example) or '()'}"
        elif by_size:
            yield required(by_size[0], what, fix)
            continue
        else:
            why = "which part depends on data or on an index that is not affine, so elements may be left unwritten"
        yield ScheduleError(what, at=span, why=why, fix=fix, kind="partly-written")


def loops_around(stage: Placed, bounds: Mapping[Placed, Bounds]) -> dict[Var, Range]:
    """Give the ranges of a stage's threads, of the steps of its scan, and of other stages' loops around it."""
    loops: dict[Var, Range] = {var: Range(e.ZERO, extent) for var, extent in bounds[stage].live.items()}
    if (scan := stage.root.scan) is not None:
        loops[scan.scan_axis.var] = scan.scan_axis.dom
    for outer, leaf in stage.loops_around():
        around = bounds[outer].loops
        if leaf not in around.threads:
            loops[around.variables[leaf]] = Range(e.ZERO, around.extents[leaf])
    return loops


def is_known_at_call(condition: Expr, stage: Placed, bounds: Mapping[Placed, Bounds]) -> bool:
    """Tell whether a condition mentions no extent that `stage`, or one around it, reads from a tensor."""
    stages = (stage, *(outer for outer, _ in stage.path()))
    return condition.variables.isdisjoint(var for x in stages for var in bounds[x].loops.dynamic.values())


def _written(stage: Placed, bounds: Mapping[Placed, Bounds]) -> Points:
    """Describe the iterations of the loops around `stage` whose region holds a given element."""
    known, loops = bounds[stage], loops_around(stage, bounds)
    region = {axis.var: dom for axis, dom in known.loops.region.items()}
    root = bounds[stage.root].loops
    launched = [compare_indices(e.LT, e.ZERO, root.extents[x]) for x in root.threads if x.kind is AxisKind.SPATIAL]
    return Points([*loops], [*conjuncts(known.precondition), *launched, *within(loops), *within(region)])


def _read(stage: Placed, reader: Placed) -> Points:
    """Describe the points of `reader` that read a given element, which is therefore written.

    That is less than `_written` finds, but it stays affine when loops are split or fused by variables.
    """
    ranges = {axis.var: axis.dom for axis in reader.op.axis} | {x.var: dom for x, dom in reader.reductions.items()}
    own = {var: Var(var.name, var.dtype) for var in ranges}  # two stages may share an axis

    def is_element(read: ProducerLoad) -> Expr:
        pairs = zip(stage.op.axis, read.indices, strict=True)
        return conjoin(compare_indices(e.EQ, axis.var, with_values(index, own)) for axis, index in pairs)

    is_read = reduce(e.Or, map(is_element, stage.readers[reader]))
    return Points([*own.values()], [*(with_values(x, own) for x in within(ranges)), is_read])
