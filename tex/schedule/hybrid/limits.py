"""Whether a kernel stays in bounds and its assertions hold, which is settled before it runs if possible."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce

from tex.arith.facts import Facts, opposite
from tex.schedule.analysis.accesses import Access
from tex.schedule.analysis.in_bounds import Blame, Doubt, Place, check_in_bounds
from tex.schedule.analysis.verdicts import Verdict
from tex.te.hybrid.nodes import Assert, Fill, Located
from tex.tir import expr as e
from tex.tir.axis import Range
from tex.tir.expr import BufferLoad, Expr
from tex.tir.function import Requirement
from tex.tir.queries.memory import buffers_allocated
from tex.tir.stmt import NOTHING, For, IfThenElse, Stmt, map_bodies

_SATISFY = "pass sizes for which the assertion holds, or mend it"


def take_requirements(name: str, kernel: Stmt) -> tuple[list[Requirement], Stmt]:
    """Separate what a kernel asks of the sizes alone from the rest of it."""
    required = []

    def without(stmt: Stmt, skipped: Expr) -> Stmt:
        match stmt:
            case Assert(condition, message, span) if not condition.reads:
                required.append(Requirement(e.fold(e.Or(skipped, condition)), (f"{message}, at {span}",), _SATISFY))
                return NOTHING
            case IfThenElse(condition, yes, no) if not condition.reads:
                yes = without(yes, e.fold(e.Or(skipped, opposite(condition))))
                return IfThenElse(condition, yes, no and without(no, e.fold(e.Or(skipped, condition))))
            case For() | IfThenElse():
                return stmt
        return map_bodies(stmt, lambda part: without(part, skipped))

    rest = without(kernel, e.FALSE)
    for buffer in buffers_allocated(kernel):
        for extent in (extent for extent in buffer.shape if extent.variables):
            what = f"{buffer.name} of {name} would have the negative extent {extent} = "
            required.append(Requirement(e.GE(extent, e.ZERO), (what, extent), "pass larger sizes"))
    return required, rest


def check_access(name: str, access: Access, facts: Facts, trusts_data: bool) -> Iterator[Verdict | Doubt]:
    around, place = [stmt for stmt, _ in access.path], Place({}, (), facts)
    if any(isinstance(stmt, Fill) for stmt in around):
        return
    for loop in access.loops:
        place = place.within(loop.loop_var, Range(loop.min, loop.extent))
    place = reduce(Place.assuming, access.conditions, place)
    span = next(stmt.span for stmt in reversed(around) if isinstance(stmt, Located))
    blame = Blame(partial(_outside, name, access), span, "mend the loop's limits, or add an `if`")
    yield from check_in_bounds(access.indices, access.buffer.shape, place, facts, blame, trusts_data)


def _outside(name: str, access: Access) -> str:
    buffer, element = access.buffer, BufferLoad(access.buffer, access.indices)
    return f"{name} {access.verb} {element}, outside the shape {list(buffer.shape)} of {buffer.name}"
