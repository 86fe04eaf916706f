"""That every read is inside its tensor, and that every element of an argument is written.

Each claim is proved, refuted by an example, left as a condition for the call to check, or undecided. An undecided read
(a gathered index, say) builds, as in TVM, but an argument that may be left partly unwritten is refused. Reads are
checked on the tensors as declared, so no schedule can hide one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import islice, product
from typing import NamedTuple

from tex.arith.facts import Facts, opposite
from tex.arith.isl.failures import Failure, Points, find_failure, never_fails
from tex.arith.poly import Poly, integer
from tex.arith.simplify import normalize, simplify, simplify_index
from tex.errors import ExpressionError, ScheduleError, Span, TexError
from tex.schedule.bounds import Bounds
from tex.schedule.loops import with_values
from tex.schedule.placement import Placed
from tex.schedule.scans import find_feeders
from tex.schedule.schedule import Schedule
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, Operation, Tensor, producers_first, read_tensor
from tex.tir import expr as e
from tex.tir.axis import AxisKind, Range
from tex.tir.buffer import Buffer
from tex.tir.conditions import compare_indices, conjoin, conjuncts, evaluated_children, is_inside
from tex.tir.expr import Expr, ProducerLoad, Var
from tex.tir.function import Requirement
from tex.tir.node import find

Verdict = TexError | Requirement

_MOST_VISITS = 20_000  # of one rule's nodes: shared ones are visited once for each set of conditions around them
_DEEPEST_CONDITION = 32


def within(ranges: Mapping[Var, Range]) -> list[Expr]:
    return [is_inside([e.Sub(var, dom.min)], [dom.extent]) for var, dom in ranges.items()]


def required(failure: Failure, what: str, involved: Iterable[Expr], axes: Iterable[Var]) -> Requirement:
    sizes = {var: None for x in (failure.when, *involved) for var in find(x, Var) if var.dtype.is_integer}
    shown = [var for var in sizes if var not in set(axes)]
    values = [word for place, var in enumerate(shown) for word in (", " if place else " when ", f"{var.name} = ", var)]
    return Requirement(opposite(failure.when), (what, *values))


def as_text(example: Mapping[Expr, object]) -> str:
    return ", ".join(f"{thing} = {value}" for thing, value in example.items())


# Reads


class _Visit(NamedTuple):
    """A node of the rule of `op`, where it is evaluated."""

    op: ComputeOp
    node: Expr
    ranges: Mapping[Var, Range]
    conditions: tuple[Expr, ...]
    known: Facts

    def within(self, var: Var, dom: Range) -> _Visit:
        return self._replace(ranges={**self.ranges, var: dom}, known=self.known.within(var, *dom))


def check_reads(schedule: Schedule, arguments: Mapping[Tensor, Buffer], facts: Facts) -> Iterator[Verdict]:
    """A scan's update is checked at the steps that it takes, and its feeders at the elements that it then needs."""
    ops = producers_first(schedule.outputs)
    feeders = find_feeders({op: op for op in ops}, {*schedule.outputs, *(tensor.op for tensor in arguments)})
    scans = {tensor.op: op for op in ops if isinstance(op, ScanOp) for tensor in op.update}
    for op in (op for op in ops if isinstance(op, ComputeOp) and op not in feeders):
        start, rows = _Visit(op, e.TRUE, {}, (), facts), dict[Tensor, Expr]()
        for axis in op.axis:
            start = start.within(axis.var, scans[op].scan_axis.dom if op in scans and not start.ranges else axis.dom)
        if op in scans:  # of a scan's own tensors, only some rows exist yet
            rows = dict.fromkeys(scans[op].state_placeholder, op.axis[0].var) | dict.fromkeys(
                scans[op].update, op.axis[0] + 1
            )
        for visit in islice(_visits(start, feeders), _MOST_VISITS):
            if isinstance(read := visit.node, ProducerLoad):
                yield from _check_read(read, visit, _limits(read_tensor(read), arguments), facts)
                if (done := rows.get(read_tensor(read))) is not None:
                    yield from map(partial(_too_early, visit), _check_read(read, visit, [done], facts))


def _limits(tensor: Tensor, arguments: Mapping[Tensor, Buffer]) -> list[Expr]:
    if tensor not in arguments or not arguments[tensor].broadcasts:
        return tensor.shape
    return [
        e.Select(e.EQ(extent, e.ONE), e.const(2**31 - 1, extent.dtype), extent) for extent in arguments[tensor].shape
    ]


def _too_early(visit: _Visit, verdict: Verdict) -> Verdict:
    what = f"{visit.op.name} reads {visit.node}, a row that its scan has not computed yet"
    if isinstance(verdict, Requirement):
        return verdict._replace(message=(what, *verdict.message[1:]))
    fix = "at step t, read the state at t - 1 or earlier; for this step's row of another state, read its update"
    return ExpressionError(what, at=visit.op.span, why=verdict.why, fix=fix, kind="bad-scan")


def _roots(at: _Visit, values: Mapping[Var, Expr]) -> Iterator[_Visit]:
    """The parts of the rule of `at.op`, where its spatial axes have these values, or else stand for themselves."""
    reduction = at.op.reduction
    yield from (at._replace(node=with_values(x, values)) for x in (at.op.body if reduction is None else reduction.init))
    for axis in sorted(at.op.reduce_axis, key=lambda axis: axis.var.serial):  # an axis's limits predate it
        dom = Range(*(with_values(limit, values) for limit in axis.dom))
        yield from (at._replace(node=limit) for limit in dom)
        var = Var(axis.name, axis.var.dtype) if axis.var in at.ranges else axis.var  # two stages may share an axis
        at, values = at.within(var, dom), {**values, axis.var: var}
    for term in () if reduction is None else reduction.source:
        yield at._replace(node=with_values(e.Select(reduction.condition, term, e.const(0, term.dtype)), values))  # type: ignore[union-attr]


def _visits(start: _Visit, feeders: Collection[Operation]) -> Iterator[_Visit]:
    """Each node that reads, once for each set of conditions around it."""
    stack = list(_roots(start, {}))[::-1]
    seen: dict[tuple[int, int], _Visit] = {}  # holds the visits, so that their ids stay theirs
    while stack:
        _, x, _, conditions, known = visit = stack.pop()
        if (
            not x.reads
            or len(conditions) > _DEEPEST_CONDITION
            or seen.setdefault((id(x), id(conditions)), visit) is not visit
        ):
            continue
        yield visit
        if isinstance(x, ProducerLoad) and isinstance(op := read_tensor(x).op, ComputeOp) and op in feeders:
            stack += _roots(visit._replace(op=op), {axis.var: i for axis, i in zip(op.axis, x.indices, strict=True)})
        for child, condition in reversed(_with_conditions(x)):
            if condition is e.TRUE:
                stack.append(visit._replace(node=child))
            elif child.reads and not condition.reads:  # a condition on data leaves its branches undecided
                stack.append(
                    visit._replace(node=child, conditions=(*conditions, condition), known=known.assuming(condition))
                )


def _with_conditions(x: Expr) -> list[tuple[Expr, Expr]]:
    return [(child, opposite(y.a) if isinstance(y, e.Not) else y) for child, y in evaluated_children(x)]


def _check_read(read: ProducerLoad, visit: _Visit, limits: Sequence[Expr], facts: Facts) -> Iterator[Verdict]:
    op, tensor = visit.op, read_tensor(read)
    blame = Blame(
        lambda: f"{op.name} reads {read}, outside the shape {tensor.shape} of {tensor.name}",
        op.span,
        f"make the shape of {op.name} fit, or guard the read with te.if_then_else",
    )
    return check_inside(read.indices, limits, Place(visit.ranges, visit.conditions, visit.known), facts, blame)


class Place(NamedTuple):
    """The loops and conditions around an access, and the facts that hold there."""

    ranges: Mapping[Var, Range]
    conditions: tuple[Expr, ...]
    known: Facts


class Blame(NamedTuple):
    what: Callable[[], str]  # most accesses are fine, and need no text
    at: Span
    fix: str


def check_inside(
    indices: Sequence[Expr], limits: Sequence[Expr], place: Place, facts: Facts, blame: Blame
) -> Iterator[Verdict]:
    ranges, conditions, known = place
    for dimension, (index, extent) in enumerate(zip(indices, limits, strict=False)):
        p = normalize(index, known)
        if index.reads or (known.is_nonnegative(p) and known.proves_less(p, Poly.of(extent))):
            continue
        what = blame.what()
        safe = e.Or(e.Not(conjoin(conditions)), is_inside([index], [extent]))
        for ends in _endpoints(p, ranges):
            *domain, good = (simplify(with_values(x, ends), facts) for x in (*within(ranges), safe))
            failure = find_failure(
                Points([var for var in ranges if var not in ends], domain), Points([], [good]), facts
            )
            if failure is not None and failure.example is None:
                yield required(failure, f"{what}, in dimension {dimension}", [index, extent], ranges)
            elif failure is not None and failure.example is not None:
                numbers = {x: integer(value) for x, value in failure.example.items() if isinstance(x, Var)}
                value, *others = (
                    simplify_index(with_values(with_values(x, ends), numbers), facts) for x in (index, *ends)
                )
                example = as_text({**failure.example, **dict(zip(ends, others, strict=True))})
                why = f"index {dimension} is {value}" + f" when {example}" * bool(example)
                yield ExpressionError(what, at=blame.at, why=why, fix=blame.fix, kind="read-out-of-bounds")
                return


def _endpoints(p: Poly, ranges: Mapping[Var, Range]) -> Iterator[dict[Var, Expr]]:
    """An index such as `y * stride` is not affine, but it is at its extremes when `y` is at one end or the other."""
    scaled = {atom for monomial in p.terms if len(monomial) > 1 for atom in monomial}
    ends = {
        var: (dom.min, e.Sub(e.Add(dom.min, dom.extent), e.ONE))
        for var, dom in ranges.items()
        if var in scaled and all(limit.variables.isdisjoint(ranges) for limit in dom)
    }
    return (dict(zip(ends, choice, strict=True)) for choice in islice(product(*ends.values()), 16))


# Writes


def check_arguments_are_written(
    bounds: Mapping[Placed, Bounds], arguments: Iterable[Operation], facts: Facts
) -> Iterator[Verdict]:
    """An attached stage computes only what its readers need, which may not be all that its caller does."""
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
        exact, *sufficient = (find_failure(elements, cover, facts) for cover in covers)
        by_size = [
            x for x in (exact, *sufficient) if x and x.example is None and is_known_at_call(x.when, stage, bounds)
        ]
        if exact and exact.example is not None:
            why = f"nothing writes its element at {as_text(exact.example) or '()'}"
        elif by_size:
            yield required(by_size[0], what, [], [])
            continue
        else:
            why = "which part depends on data or on an index that is not affine, so elements may be left unwritten"
        fix = f"compute {stage.name} at the root, or leave it out of args"
        yield ScheduleError(what, at=span, why=why, fix=fix, kind="partly-written")


def loops_around(stage: Placed, bounds: Mapping[Placed, Bounds]) -> dict[Var, Range]:
    """Its threads, the steps of its scan, and the loops of other stages that enclose it."""
    loops: dict[Var, Range] = {var: Range(e.ZERO, extent) for var, extent in bounds[stage].live.items()}
    if (scan := stage.root.scan) is not None:
        loops[scan.scan_axis.var] = scan.scan_axis.dom
    for outer, leaf in stage.loops_around():
        around = bounds[outer].loops
        if leaf not in around.threads:
            loops[around.variables[leaf]] = Range(e.ZERO, around.extents[leaf])
    return loops


def is_known_at_call(condition: Expr, stage: Placed, bounds: Mapping[Placed, Bounds]) -> bool:
    """Whether it mentions no extent that `stage`, or one around it, reads from a tensor."""
    stages = (stage, *(outer for outer, _ in stage.path()))
    return condition.variables.isdisjoint(var for x in stages for var in bounds[x].loops.dynamic.values())


def _written(stage: Placed, bounds: Mapping[Placed, Bounds]) -> Points:
    """The iterations of the loops around `stage` whose region holds a given element."""
    known, loops = bounds[stage], loops_around(stage, bounds)
    region = {axis.var: dom for axis, dom in known.loops.region.items()}
    root = bounds[stage.root].loops
    launched = [compare_indices(e.LT, e.ZERO, root.extents[x]) for x in root.threads if x.kind is AxisKind.SPATIAL]
    return Points([*loops], [*conjuncts(known.precondition), *launched, *within(loops), *within(region)])


def _read(stage: Placed, reader: Placed) -> Points:
    """The points of `reader` that read a given element, which is therefore written.

    That is less than `_written` finds, but it stays affine when loops are split or fused by variables.
    """
    ranges = {axis.var: axis.dom for axis in reader.op.axis} | {x.var: dom for x, dom in reader.reductions.items()}
    own = {var: Var(var.name, var.dtype) for var in ranges}  # two stages may share an axis

    def is_element(read: ProducerLoad) -> Expr:
        pairs = zip(stage.op.axis, read.indices, strict=True)
        return conjoin(compare_indices(e.EQ, axis.var, with_values(index, own)) for axis, index in pairs)

    is_read = reduce(e.Or, map(is_element, stage.readers[reader]))
    return Points([*own.values()], [*(with_values(x, own) for x in within(ranges)), is_read])
