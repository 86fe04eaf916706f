"""Whether some reductions can take one pass over their terms, although the later ones need the first's result.

sum(exp(S[j] - M) / L * V[j])    =>    sum(exp(S[j] - M) * V[j]) / L

A factor that is the same in all terms moves out. What a term then still needs must be the first result, an extremum,
from which `te/separation.py` must separate it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tex.arith.facts import Facts
from tex.arith.simplify import normalize, simplify_index
from tex.dtype import FLOAT16
from tex.errors import ScheduleError
from tex.schedule.matrices import is_regular, seeing_through
from tex.schedule.stage import Stage
from tex.te.tensor import ComputeOp, Operation, read_tensor, reads_in
from tex.tir import expr as e
from tex.tir.api.reduction import plain_reducer
from tex.tir.expr import ONE, ZERO, Expr, ProducerLoad, Reduce, const, map_reads
from tex.tir.indices import with_values
from tex.tir.queries.conditions import conjoin

if TYPE_CHECKING:
    from tex.te.separation import Separation


class _Moved(NamedTuple):
    """A part of a term that is the same in all of them, and so can wait for the result."""

    apply: Callable[[Expr, Expr], Expr]
    value: Expr
    guard: Expr  # of the terms that have it


class Link(NamedTuple):
    """One reduction of a chain, whose term has lost the parts that `moved`, and is written in the chain's `j`."""

    op: ComputeOp
    term: Expr
    where: Expr
    moved: list[_Moved]
    extremum: ProducerLoad | None = None  # the read of the first reduction, if the term still has it
    separation: Separation | None = None

    @property
    def whole(self) -> Reduce:
        assert self.op.reduction is not None
        return self.op.reduction


def refusal(
    stage: Stage, why: str, fix: str = "leave it out of the chain, so that it takes a pass of its own"
) -> ScheduleError:
    return ScheduleError(f"cannot chain {stage.name}", why=why, fix=fix, kind="bad-chain")


def _is_elementwise(stage: Stage) -> bool:
    return isinstance(stage.op, ComputeOp) and stage.op.reduction is None and not stage.op.body[0].calls_out


class Links:
    """Some reductions, each with its term in the form that one pass needs. It refuses those that have none."""

    def __init__(self, stages: Sequence[Stage], every: Sequence[Stage]) -> None:
        if len(stages) < 2:
            raise ScheduleError(
                "a chain takes the tensors of at least two stages",
                fix="list the first reduction, and those that need its result",
                kind="bad-chain",
            )
        self.first, self._every = stages[0], every
        self._later: set[Operation] = {x.origin_op for x in stages}  # with all that needs one of them
        for stage in every:
            if any(x.op in self._later for x in stage.op.input_tensors):
                self._later.add(stage.origin_op)
        between = [x for x in every if x.origin_op in self._later and _is_elementwise(x)]
        ops = {x: seeing_through(self._checked(x), between) for x in stages}
        self.j = ops[self.first].reduce_axis[0]
        self.links: dict[Stage, Link] = {}
        for stage, op in ops.items():
            self.links[stage] = link = self._link(stage, op)
            late = (
                read_tensor(x).op for part in (*link.whole.init, *(y.value for y in link.moved)) for x in reads_in(part)
            )
            if outside := [x for x in late if x in self._later and not any(x is y.origin_op for y in stages)]:
                raise refusal(stage, f"it needs {outside[0].name}, which needs a finished result itself")

    def _checked(self, stage: Stage) -> ComputeOp:
        op, first = stage.op, self.first.op
        assert isinstance(op, ComputeOp)
        if op.reduction is None or len(op.reduce_axis) != 1 or not is_regular(op) or op.num_outputs > 1:
            raise refusal(stage, "it is no reduction with one result, over one axis whose limits are fixed")
        if (
            plain_reducer(op.reduction.combiner) is None
            or not op.reduction.dtype.is_float
            or op.reduction.dtype.lanes > 1
        ):
            raise refusal(stage, "it is no sum, maximum or minimum of floats")
        if any(
            normalize(x - y, Facts()).value != 0
            for x, y in zip(op.reduce_axis[0].dom, first.reduce_axis[0].dom, strict=True)
        ):
            raise refusal(stage, f"its range is not that of {self.first.name}")
        if stage.relations or stage.position or stage.leader:
            raise refusal(stage, "it has been scheduled already", "call s.chain first, and schedule what it returns")
        return op

    def _reads_later(self, x: Expr, but: Operation | None = None) -> bool:
        return any((op := read_tensor(read).op) in self._later and op is not but for read in reads_in(x))

    def _link(self, stage: Stage, op: ComputeOp) -> Link:
        from tex.te.separation import Inseparable  # sympy takes long to load

        assert op.reduction is not None
        renamed = {op.reduce_axis[0].var: self.j.var}
        term, where = (with_values(x, renamed) for x in (op.reduction.source[0], op.reduction.condition))
        link = Link(op, term, where, [])
        if self._reads_later(where):
            raise refusal(stage, f"its condition `{where}` needs a finished result")
        if plain_reducer(op.reduction.combiner) is not e.Add:
            return self._without_addends(stage, link)
        is_extremum = stage is not self.first and plain_reducer(self.links[self.first].whole.combiner) is not e.Add
        try:
            return self._separated(self._without_factors(stage, link, self.first.origin_op if is_extremum else None))
        except Inseparable as reason:
            try:
                return self._without_factors(stage, link, None)
            except ScheduleError:
                raise refusal(stage, f"no factor corrects its sum when {self.first.name} changes: {reason}") from None

    def _without_addends(self, stage: Stage, link: Link) -> Link:
        """Take `max(x[j] - r)` for `max(x[j]) - r`, which rounds alike."""
        match link.term:
            case term if not self._reads_later(term):
                return link
            case e.Add(term, late) | e.Sub(term, late) if self.j.var not in late.variables:
                apply = operator.add if isinstance(link.term, e.Add) else operator.sub
                moved = _Moved(apply, late, link.where)
                return self._without_addends(stage, link._replace(term=term, moved=[moved, *link.moved]))
        raise refusal(stage, f"`{link.term}` needs a finished result, and is compared before that is known")

    def _without_factors(self, stage: Stage, link: Link, kept: Operation | None) -> Link:
        """Move out the factors that read any result of the chain but `kept`."""
        moved: list[_Moved] = []

        def rest(x: Expr, guard: Expr, apply: Callable[[Expr, Expr], Expr] = operator.mul) -> Expr:
            if not self._reads_later(x, kept):
                return x
            if self.j.var not in x.variables:
                if any(set(reads_in(x)) & set(reads_in(other.value)) for other in moved):
                    raise refusal(stage, f"each term has `{x}` twice, and could overflow without it")
                moved.append(_Moved(apply, x, guard))
                return const(1, x.dtype)
            match x if apply is operator.mul else None:
                case e.Mul(a, b) | e.Div(a, b):
                    a, b = rest(a, guard), rest(b, guard, operator.mul if isinstance(x, e.Mul) else operator.truediv)
                    one = const(1, x.dtype)
                    return a if b is one else b if a is one and isinstance(x, e.Mul) else x.replace(a=a, b=b)
                case e.Select(test, yes, no) if no is const(0, x.dtype) and not self._reads_later(test):
                    return e.Select(test, rest(yes, conjoin([guard, test])), no)
                case e.Cast(dtype, value) if value.dtype.is_float:
                    if self._reads_later(value := rest(value, guard)) or dtype is not FLOAT16:  # or it may overflow
                        return e.Cast(dtype, value)
            raise refusal(stage, f"`{x}` needs a finished result, which is no factor of the term")

        return link._replace(term=rest(link.term, link.where), moved=moved)

    def _separated(self, link: Link) -> Link:
        from tex.te.separation import Inseparable, separate, with_scales_outside

        def plainly(read: ProducerLoad) -> ProducerLoad:
            is_first = read_tensor(read).op is self.first.origin_op
            return read.replace(indices=tuple(simplify_index(x, Facts()) for x in read.indices)) if is_first else read

        term = map_reads(link.term, plainly)
        reads = {x: None for x in reads_in(term) if read_tensor(x).op is self.first.origin_op}
        if not reads:
            return link
        first, (extremum, *others) = self.first.op, reads
        assert isinstance(first, ComputeOp)
        extents: dict[Expr, Expr] = {ZERO: ONE} | {x.var: x.dom.extent for x in link.op.axis}
        axes = [x for x in extremum.indices if x is not ZERO]
        is_plain = all(extents.get(x) is y for x, y in zip(extremum.indices, first.shape, strict=True))
        if others or not is_plain or len(set(axes)) < len(axes):
            raise Inseparable(f"it must read {first.name} once, at indices that are its own axes")
        link = link._replace(term=with_scales_outside(term, extremum))
        values = {axis.var: index for axis, index in zip(first.axis, extremum.indices, strict=True)}
        seen = [x for x in self._every if _is_elementwise(x)]
        own = link.whole.replace(source=(link.term,), axis=(self.j,), condition=link.where, init=())
        whole, of = (seeing_through(x, seen).body[0] for x in (link.op.with_body([own]), first))
        assert isinstance(whole, Reduce)
        assert isinstance(of, Reduce)
        separation = separate(whole.source[0], whole.condition, extremum, with_values(of, values))
        return link._replace(extremum=extremum, separation=separation)
