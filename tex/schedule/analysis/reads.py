"""Whether every read is in bounds. Reads are checked on the tensors as declared, so no schedule can hide one."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import simplify
from tex.errors import ExpressionError
from tex.schedule.analysis.in_bounds import Blame, Doubt, Place, check_in_bounds
from tex.schedule.analysis.scans import find_feeders
from tex.schedule.analysis.verdicts import Verdict
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, Operation, Tensor, producers_first, read_tensor
from tex.tir import expr as e
from tex.tir.axis import Range
from tex.tir.buffer import Buffer
from tex.tir.expr import Expr, ProducerLoad, Var
from tex.tir.function import Requirement
from tex.tir.indices import with_values
from tex.tir.queries.conditions import evaluated_children, is_inside

if TYPE_CHECKING:
    from tex.schedule.schedule import Schedule

_MOST_VISITS = 20_000  # of one rule's nodes: shared ones are visited once for each set of conditions around them

Subscript = tuple[Tensor, int, int]  # a tensor, its dimension, and the id of an index there


class _Visit(NamedTuple):
    """A node of the rule of `op`, where it is evaluated."""

    op: ComputeOp
    node: Expr
    place: Place
    loops: Place  # the same, without its conditions

    def within(self, var: Var, dom: Range) -> _Visit:
        return self._replace(place=self.place.within(var, dom), loops=self.loops.within(var, dom))


class _Rules:
    """A checker of the reads in rules."""

    def __init__(self, arguments: Mapping[Tensor, Buffer], facts: Facts, trusts_data: bool = True) -> None:
        self._arguments, self._facts, self._trusts_data = arguments, facts, trusts_data

    def strays(self, op: ComputeOp) -> Iterator[tuple[ProducerLoad, ExpressionError]]:
        for read, visit in _outermost(self._reads(self._start(op, None), ())):
            verdicts = self._check(read, visit, self.limits(read_tensor(read)))
            yield from ((read, x) for x in verdicts if isinstance(x, ExpressionError))

    def unproved_tensors(self, op: ComputeOp) -> set[Tensor]:
        reads = _outermost(self._reads(self._start(op, None), ()))
        return {read_tensor(x) for x, visit in reads if [*self._check(x, visit, self.limits(read_tensor(x)))]}

    def _start(self, op: ComputeOp, scan: ScanOp | None) -> _Visit:
        visit = _Visit(op, e.TRUE, Place({}, (), self._facts), Place({}, (), self._facts, is_exact=False))
        for number, axis in enumerate(op.axis):
            visit = visit.within(axis.var, axis.dom if scan is None or number else scan.scan_axis.dom)
        return visit

    def _reads(self, start: _Visit, feeders: Collection[Operation]) -> list[tuple[ProducerLoad, _Visit]]:
        """List each read once for every set of conditions around it. Past a budget, shared values forget theirs."""
        stack, found = list(_roots(start, {}))[::-1], []
        seen: dict[tuple[int, int], _Visit] = {}  # holds the visits, so that their ids stay theirs
        met: set[Expr] = set()
        while stack:
            visit = stack.pop()
            if not (x := visit.node).reads:
                continue
            is_spent = len(seen) > _MOST_VISITS
            visit = visit._replace(place=visit.loops) if is_spent and x in met else visit
            earlier = seen.get(key := (id(x), id(visit.place.conditions)))
            if earlier is not None and earlier.place.is_exact >= visit.place.is_exact:
                continue
            seen[key] = visit
            met.add(x)
            if isinstance(x, ProducerLoad):
                found.append((x, visit))
                if isinstance(op := read_tensor(x).op, ComputeOp) and op in feeders:
                    whole, values = self._start(op, None), {a.var: i for a, i in zip(op.axis, x.indices, strict=True)}
                    stack += (
                        _roots(whole._replace(place=whole.loops), {})
                        if is_spent
                        else _roots(visit._replace(op=op), values)
                    )
            for child, condition in reversed(evaluated_children(x)):
                place = visit.place.assuming(condition) if child.reads and condition is not e.TRUE else visit.place
                stack.append(visit._replace(node=child, place=place))
        return found

    def limits(self, tensor: Tensor) -> list[Expr]:
        """Give what each index must be less than. That is the shape, unless an argument is broadcast."""
        if (buffer := self._arguments.get(tensor)) is None or not buffer.broadcasts:
            return tensor.shape
        return [e.Select(e.EQ(extent, e.ONE), e.const(2**31 - 1, extent.dtype), extent) for extent in buffer.shape]

    def _check(self, read: ProducerLoad, visit: _Visit, limits: Sequence[Expr]) -> Iterator[Verdict | Doubt]:
        op, tensor = visit.op, read_tensor(read)
        at, fix = op.span, f"make the shape of {op.name} fit, or guard the read with te.if_then_else"
        if _is_padding(tensor.op):
            at = tensor.op.span
            fix = f"declare {tensor.name} with room for its padding on both sides, or make {op.name} smaller"
        if any(isinstance(x, e.IntImm) and x.value < 0 for x in read.indices):
            fix = f"negative indices do not wrap: for the last along dimension d, write {tensor.name}.shape[d] - 1"
        blame = Blame(lambda: f"{op.name} reads {read}, outside the shape {tensor.shape} of {tensor.name}", at, fix)
        return check_in_bounds(read.indices, limits, visit.place, self._facts, blame, self._trusts_data)


class Reads(_Rules):
    """The `verdicts` on a program's reads. Those that have none are `unproved`."""

    def __init__(self, schedule: Schedule, arguments: Mapping[Tensor, Buffer], facts: Facts, trusts_data: bool) -> None:
        """Check a scan's update at the steps that it takes, and its feeders at the elements that it then needs."""
        super().__init__(arguments, facts, trusts_data)
        self.unproved_scans: dict[ScanOp, None] = {}  # the scans that may read a row of their own too early
        self.verdicts: list[Verdict] = []
        self._suspects: set[Operation] = set()  # with a read that is undecided
        self._doubted: set[tuple[Tensor, int]] = set()  # the dimensions in which some read is undecided
        ops = self._declared = dict.fromkeys(producers_first(schedule.outputs))
        feeders = find_feeders({op: op for op in ops}, {*schedule.outputs, *(tensor.op for tensor in arguments)})
        scans = {tensor.op: op for op in ops if isinstance(op, ScanOp) for tensor in op.update}
        for op in (op for op in ops if isinstance(op, ComputeOp) and op not in feeders):
            scan = scans.get(op)
            for read, visit in _outermost(self._reads(self._start(op, scan), feeders)):
                for verdict in self._check(read, visit, self.limits(read_tensor(read))):
                    if isinstance(verdict, Doubt):
                        self._suspects.add(visit.op)
                        self._doubted.add((read_tensor(read), verdict.dimension))
                    else:
                        self.verdicts.append(verdict)
                if scan is not None:
                    self.verdicts += self._check_row_exists(read, visit, scan, op.axis[0].var)

    def unproved(self, op: Operation) -> set[Subscript]:
        """Find the subscripts to test as a stage runs.

        A rule that the schedule has rewritten may hold the reads of any suspect, so it is looked at anew.
        """
        if not self._suspects or not isinstance(op, ComputeOp) or (op in self._declared and op not in self._suspects):
            return set()
        found = set()
        for read, visit in self._reads(self._start(op, None), ()):
            limits, anywhere = self.limits(read_tensor(read)), visit.place._replace(is_exact=False)
            for doubt in self._check(read, visit._replace(place=anywhere), limits):
                assert isinstance(doubt, Doubt)
                tensor, dimension = read_tensor(read), doubt.dimension
                if (tensor, dimension) in self._doubted or tensor.op not in self._declared:
                    found.add((tensor, dimension, id(read.indices[dimension])))
        return found

    def _check_row_exists(self, read: ProducerLoad, visit: _Visit, scan: ScanOp, step: Var) -> Iterator[Verdict]:
        """Check that a read of a scan's own tensor is of a row that exists already."""
        rows = dict.fromkeys(scan.state_placeholder, step.as_expr()) | dict.fromkeys(scan.update, step + 1)
        if (done := rows.get(read_tensor(read))) is None:
            return
        what = f"{visit.op.name} reads {read}, a row that its scan has not computed yet"
        fix = "at step t, read the state at t - 1 or earlier; for this step's row of another state, read its update"
        for verdict in self._check(read, visit, [done]):
            if isinstance(verdict, Doubt):
                self.unproved_scans[scan] = None
            elif isinstance(verdict, Requirement):
                yield verdict._replace(message=(what, *verdict.message[1:]), advice=fix, at=visit.op.span)
            else:
                yield ExpressionError(what, at=visit.op.span, why=verdict.why, fix=fix, kind="bad-scan")


def find_stray_reads(op: ComputeOp) -> Iterator[tuple[ProducerLoad, ExpressionError]]:
    """Yield the reads of one rule that are proved to leave their tensor, each with its refusal."""
    return _Rules({}, Facts()).strays(op)


def unproved_tensors(op: ComputeOp) -> set[Tensor]:
    """Find the tensors that one rule is not proved to stay inside, for all data and sizes."""
    return _Rules({}, Facts(), trusts_data=False).unproved_tensors(op)


def _is_padding(op: Operation) -> bool:
    """Tell whether a rule reads a tensor at some indices, and is a constant at the others. Its shape is then free."""
    match op:
        case ComputeOp(body=[e.Select(condition, yes, no)]):
            return not condition.reads and yes.reads != no.reads
    return False


def _roots(at: _Visit, values: Mapping[Var, Expr]) -> Iterator[_Visit]:
    """Yield the parts of the rule of `at.op`, with these values for those of its spatial axes that have one."""
    reduction = at.op.reduction
    yield from (at._replace(node=with_values(x, values)) for x in (at.op.body if reduction is None else reduction.init))
    for axis in sorted(at.op.reduce_axis, key=lambda axis: axis.var.serial):  # an axis's limits predate it
        dom = Range(*(with_values(limit, values) for limit in axis.dom))
        yield from (at._replace(node=limit) for limit in dom)
        var = Var(axis.name, axis.var.dtype) if axis.var in at.place.ranges else axis.var  # stages may share an axis
        at, values = at.within(var, dom), {**values, axis.var: var}
    for term in () if reduction is None else reduction.source:
        yield at._replace(node=with_values(e.Select(reduction.condition, term, e.const(0, term.dtype)), values))  # type: ignore[union-attr]


def _outermost(reads: list[tuple[ProducerLoad, _Visit]]) -> list[tuple[ProducerLoad, _Visit]]:
    """Keep the least and the greatest of the subscripts in one place that differ only by a constant."""
    alike: dict[object, list[tuple[int, int]]] = {}
    for number, (read, (op, _, place, _)) in enumerate(reads):
        for dimension, p in enumerate(map(Poly.of, read.indices)):
            where = op, id(place.ranges), id(place.conditions), place.is_exact
            key = where, read.producer, dimension, frozenset(p.terms.items())
            alike.setdefault(key, []).append((p.constant, number))
    kept = {pick(group, key=itemgetter(0))[1] for group in alike.values() for pick in (min, max)}
    return [reads[number] for number in sorted(kept)]


def with_guarded_reads(x: Expr, rows_done: Mapping[Tensor, Expr] | None = None, facts: Facts | None = None) -> Expr:
    """Make `x` safe to evaluate where its value is not wanted: a read outside a tensor gives 0.

    A scan's state ends at `rows_done`, since other threads are writing the next row. A read that `facts` prove inside
    stays as it is, so that a product is still one.
    """

    def guarded(read: ProducerLoad) -> Expr:
        tensor = read_tensor(read)
        shape = (rows_done[tensor], *tensor.shape[1:]) if rows_done and tensor in rows_done else tensor.shape
        inside = is_inside(read.indices, shape)
        is_safe = facts is not None and not inside.reads and simplify(inside, facts) is e.TRUE
        return read if is_safe else e.Select(inside, read, e.const(0, read.dtype))

    return e.map_reads(x, guarded)
