"""That a kernel stays inside its tensors, and that its assertions hold: before it runs if possible, or as it does."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce

from tex.arith.facts import Facts, opposite
from tex.dtype import INT64
from tex.errors import Span
from tex.schedule.accesses import Access
from tex.schedule.checked_reads import Checks
from tex.schedule.inside import Blame, Doubt, Place, check_inside
from tex.schedule.verdicts import Verdict
from tex.te.hybrid.nodes import Assert, Fill, Located
from tex.tir import expr as e
from tex.tir.axis import Range
from tex.tir.conditions import conjoin, is_inside
from tex.tir.expr import BufferLoad, Expr
from tex.tir.function import Requirement
from tex.tir.memory import buffers_allocated
from tex.tir.node import Node, rewrite
from tex.tir.stmt import NOTHING, BufferStore, Evaluate, For, IfThenElse, Stmt, guard, map_bodies


def take_requirements(name: str, kernel: Stmt) -> tuple[list[Requirement], Stmt]:
    """What the kernel asks of the sizes alone, and the kernel without the assertions that say so."""
    required = []

    def without(stmt: Stmt, skipped: Expr) -> Stmt:
        match stmt:
            case Assert(condition, message, span) if not condition.reads:
                required.append(Requirement(e.fold(e.Or(skipped, condition)), (f"{message}, at {span}",)))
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
            required.append(Requirement(e.GE(extent, e.ZERO), (what, extent)))
    return required, rest


def check_access(name: str, access: Access, facts: Facts) -> Iterator[Verdict | Doubt]:
    """One whose subscript depends on data gets no verdict."""
    around, place = [stmt for stmt, _ in access.path], Place({}, (), facts)
    if any(isinstance(stmt, Fill) for stmt in around):
        return
    for loop in access.loops:
        place = place.within(loop.loop_var, Range(loop.min, loop.extent))
    place = reduce(Place.assuming, access.conditions, place)
    span = next(stmt.span for stmt in reversed(around) if isinstance(stmt, Located))
    blame = Blame(partial(_outside, name, access), span, "mend the loop's limits, or add an `if`")
    yield from check_inside(access.indices, access.buffer.shape, place, facts, blame)


def _outside(name: str, access: Access) -> str:
    buffer, element = access.buffer, BufferLoad(access.buffer, access.indices)
    return f"{name} {access.verb} {element}, outside the shape {list(buffer.shape)} of {buffer.name}"


def with_tests(name: str, stmt: Stmt, checks: Checks, span: Span) -> Stmt:
    """Each access tests its subscripts, and is left out if they fail. Each assertion reports its failure."""

    def fault(access: BufferLoad | BufferStore, verb: str, dimension: int) -> Expr:
        buffer = access.buffer
        what = f"{name} {verb} {buffer.name} outside its shape {list(buffer.shape)}: index {dimension} was"
        return e.Fault(checks.site(what, span), e.Index(INT64, access.indices[dimension]))

    def tests(access: BufferLoad | BufferStore) -> Iterator[tuple[int, Expr]]:
        return enumerate(
            is_inside([x], [extent]) for x, extent in zip(access.indices, access.buffer.shape, strict=True)
        )

    def tested(node: Node) -> Node:
        if not isinstance(node, BufferLoad):
            return node
        is_safe = conjoin(e.Or(test, fault(node, "read", dimension)) for dimension, test in tests(node))
        return e.fold(e.Select(is_safe, node, e.const(0, node.dtype)))

    def visit(child: Node) -> Node:
        if isinstance(child, Stmt):
            return with_tests(name, child, checks, stmt.span if isinstance(stmt, Located) else span)
        return rewrite(child, tested, lambda node: not node.reads)

    result = stmt.map(visit)
    match result:
        case Assert(condition, message, at):
            return guard(e.negate(condition), Evaluate(e.Fault(checks.site(message, at))))
        case BufferStore() as store:
            for dimension, test in reversed(list(tests(store))):
                result = IfThenElse(test, result, Evaluate(fault(store, "wrote", dimension)))
    return result
