"""Narrow a loop to the iterations in which some term is not masked.

for tile in range(n // 64):                            for tile in range(i // 64 + 1):
    for j in range(tile * 64, tile * 64 + 64):   =>        for j in range(tile * 64, tile * 64 + 64):
        L[i] += exp(S[i, j] if j <= i else -inf)               L[i] += exp(S[i, j] if j <= i else -inf)

The *support* of a value is where it may differ from some constant. It follows the value through arithmetic and through
the stages that it reads, and errs to the larger side.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from tex.arith.extremes import highest
from tex.arith.facts import Facts, opposite, slack
from tex.arith.poly import Poly
from tex.arith.simplify import maximum, minimum, normalize
from tex.dtype import INT32
from tex.errors import ScheduleError, Span
from tex.schedule.lower.bounds import Bounds
from tex.schedule.lower.placement import Placed
from tex.schedule.lower.storage import Storage
from tex.te.tensor import Operation, read_tensor
from tex.tir import expr as e
from tex.tir.expr import Expr, Reduce, Var
from tex.tir.indices import with_values
from tex.tir.queries.conditions import disjoin
from tex.tir.stmt import For

_NEVER = Poly.number(-1)


class _Support(NamedTuple):
    """A value is `outside` wherever one of the `slacks` is negative."""

    slacks: tuple[Poly, ...]
    outside: float


def without_masked(whole: For, stage: Placed, place: int, bounds: Mapping[Placed, Bounds], storage: Storage) -> For:
    """Narrow loop `place` of a stage, if that was asked for, to what it or any stage that shares the loop needs."""
    members = stage.companions if stage.shared and place < stage.shared.depth else [stage]
    skips = [skip for x in members if (skip := x.stage.masked.get(x.stage.leaf_iter_vars[place]))]
    if not skips:
        return whole
    _check_nothing_is_left_out(members, place, bounds, skips[0].span)
    supports, facts = _Supports(bounds), bounds[stage].loops.enter(bounds[stage].outside, place)
    tests = (x.skips_unless.get(x.stage.leaf_iter_vars[place], e.FALSE) for x in members)
    count, unless = Poly.of(whole.extent), storage.lower(disjoin(tests))
    margin = count * Poly.of(e.cast(unless, INT32))  # which makes any range the whole
    firsts, lasts = zip(*(_range(supports.of_terms(x, place), whole, margin, facts) for x in members), strict=True)
    first, last = reduce(lambda a, b: minimum(a, b, facts), firsts), reduce(lambda a, b: maximum(a, b, facts), lasts)
    return whole.replace(min=first.expr(), extent=maximum(last - first + 1, Poly.number(0), facts).expr())


def _check_nothing_is_left_out(
    members: Sequence[Placed], place: int, bounds: Mapping[Placed, Bounds], at: Span
) -> None:
    """Refuse to skip in a loop whose iterations do more than add terms."""

    def refusal(member: Placed, why: str, fix: str) -> ScheduleError:
        what = f"cannot skip in {member.stage.leaf_iter_vars[place].name} of {member.name}"
        return ScheduleError(what, at=at, why=why, fix=fix)

    for member in members:
        if member.op.reduction is None or place < bounds[member].loops.first_reduction:
            why = "each of its iterations has elements of its own to write"
            raise refusal(member, why, "give a reduce loop, or reorder this one inside one")
        for result in (x for x in bounds if x.is_result and dict(x.path()).get(member, 0) > place):
            why = f"{result.name} is computed in that loop, and all of it is wanted"
            raise refusal(member, why, f"compute it at the root, and attach s.recompute({result.name}, readers)")


def _range(slacks: Iterable[Poly], whole: For, margin: Poly, facts: Facts) -> tuple[Poly, Poly]:
    """Find the first and the last iteration at which no slack is negative, and go `margin` further at both ends."""
    zero, count = Poly.number(0), Poly.of(whole.extent)
    first, last = zero, count - 1
    for room in slacks:
        if step := room.slope(whole.loop_var):
            reach = normalize(room.split(whole.loop_var)[1].expr() // abs(step), facts)
            if step > 0:
                first = maximum(first, minimum(-reach, count, facts) - margin, facts)
            else:
                last = minimum(last, maximum(reach, zero - 1, facts) + margin, facts)
    return first, last


class _Supports:
    def __init__(self, bounds: Mapping[Placed, Bounds]) -> None:
        self._bounds = bounds
        self._attached: dict[Operation, Placed] = {x.stage.origin_op: x for x in bounds if x.parent is not None}
        self._known: dict[Expr, _Support | None] = {}

    def of_terms(self, stage: Placed, place: int) -> list[Poly]:
        """Bound the slacks of a reduction's terms over an iteration of loop `place`, and over a block's threads."""
        known, whole = self._bounds[stage], stage.op.reduction
        assert whole is not None
        facts = known.loops.enter(known.outside.within_extents(known.loops.thread_extents))
        threads = (x for x in known.kernel.values() if x.level != "blockIdx")
        running = {*[*known.loops.variables.values()][place + 1 :], *threads} & facts.loops.keys()
        values = known.loops.at(known.loops.variables).values
        slacks = (normalize(with_values(x.expr(), values), facts) for x in self._slacks_of_terms(whole))
        return [x for x in (highest(x, running, facts) for x in slacks) if not x.expr().reads]

    def _slacks_of_terms(self, whole: Reduce) -> list[Poly]:
        term, (nothing, *others) = self._of(whole.source[0]), whole.combiner.identity_element
        is_nothing = term is not None and not others and isinstance(nothing, e.Const) and term.outside == nothing.value
        return [*_slacks(whole.condition), *(term.slacks if term and is_nothing else ())]

    def _of(self, x: Expr) -> _Support | None:
        if x not in self._known:
            self._known[x] = self._find(x)
        return self._known[x]

    def _find(self, x: Expr) -> _Support | None:
        match x:
            case e.Const(_, value):
                return _Support((_NEVER,), value)
            case e.Select(condition, yes, no):
                return _of_choice(condition, self._of(yes), self._of(no))
            case e.Cast(dtype, value) if (own := self._of(value)) and (not own.outside or dtype.is_float):
                return own if not own.outside or math.isinf(own.outside) else None
            case e.Call(_, "exp" | "exp2", [power]) if (own := self._of(power)) and own.outside == -math.inf:
                return own._replace(outside=0)
            case e.Add(a, b) | e.Sub(a, b):
                return _of_sum(self._of(a), _times(self._of(b), -1 if isinstance(x, e.Sub) else 1))
            case e.Mul(a, e.Const(_, factor)) | e.Mul(e.Const(_, factor), a) | e.Div(a, e.Const(_, factor)) if factor:
                return _times(self._of(a), math.copysign(1, factor))
            case e.Mul(a, b) | e.Div(a, b):
                zeros = [y for y in map(self._of, (a, b) if isinstance(x, e.Mul) else (a,)) if y and not y.outside]
                if zeros and not self._may_blow_up(x):
                    return _Support(tuple(room for y in zeros for room in y.slacks), 0)
            case e.ProducerLoad() if (stage := self._attached.get(read_tensor(x).op)) and stage.op.num_outputs == 1:
                return self._of_element(stage, dict(zip((axis.var for axis in stage.op.axis), x.indices, strict=True)))
        return None

    def _may_blow_up(self, product: Expr) -> bool:
        """Whether a mask may itself put an infinity into a product, as in `p * log(p)`, so that its 0 gives NaN."""
        for x in (parts := [product]):
            match x:
                case e.Div(_, pole) | e.Call(_, "log" | "log2" | "log10" | "rsqrt" | "pow", [pole, *_]):
                    if (own := self._of(pole)) and own.slacks and not own.outside:
                        return True
            inner = [y for y in x.children if isinstance(y, Expr) and y.dtype.is_float]
            if isinstance(x, e.ProducerLoad) and (stage := self._attached.get(read_tensor(x).op)):
                inner = [] if stage.op.reduction is not None else list(stage.op.body)
            if any(own and own.slacks and math.isinf(own.outside) for own in map(self._of, inner)):
                return True
            parts += (y for y in inner if not (self._of(y) or any(y is z for z in parts)))
        return False

    def _of_element(self, stage: Placed, indices: Mapping[Var, Expr]) -> _Support | None:
        if (whole := stage.op.reduction) is None:
            own = self._of(stage.op.body[0])
        elif isinstance(nothing := whole.combiner.identity_element[0], e.Const) and not whole.init:
            facts, terms = Facts().within_axes(stage.op.root_axes), {axis.var for axis in whole.axis}
            own = _Support(tuple(highest(x, terms, facts) for x in self._slacks_of_terms(whole)), nothing.value)
        else:
            return None
        return own and own._replace(slacks=tuple(Poly.of(with_values(x.expr(), indices)) for x in own.slacks))


def _slacks(condition: Expr, holds: bool = True) -> list[Poly]:
    """List slacks that are not negative if a condition holds, or else if it fails."""
    if isinstance(condition, e.Not):
        return _slacks(condition.a, not holds)
    if isinstance(condition, e.And if holds else e.Or):
        return [*_slacks(condition.a, holds), *_slacks(condition.b, holds)]
    room = slack(condition if holds else opposite(condition))
    return [] if room is None else _without_extremes(room)


def _without_extremes(room: Poly) -> list[Poly]:
    """Make two slacks of one that subtracts a maximum, such as an absolute value."""
    for atom in room.atoms:
        factor, rest = room.split(atom)
        if isinstance(atom, e.Max) and (factor.value or 0) < 0:
            return [y for x in (atom.a, atom.b) for y in _without_extremes(rest + factor * Poly.of(x))]
    return [room]


def _of_choice(condition: Expr, yes: _Support | None, no: _Support | None) -> _Support | None:
    for kept, other, holds in ((yes, no, True), (no, yes, False)):
        if other is not None and other.slacks == (_NEVER,):
            more = kept.slacks if kept and kept.outside == other.outside else ()
            if found := (*_slacks(condition, holds), *more):
                return _Support(found, other.outside)
    return _of_both(yes, no)


def _of_sum(a: _Support | None, b: _Support | None) -> _Support | None:
    """An infinite term decides a sum, and otherwise both must be 0."""
    infinite = next((x for x in (a, b) if x and math.isinf(x.outside)), None)
    return infinite or (_of_both(a, b) if a and not a.outside else None)


def _of_both(a: _Support | None, b: _Support | None) -> _Support | None:
    if a is None or b is None or a.outside != b.outside:
        return None
    if (_NEVER,) in (a.slacks, b.slacks):
        return a if b.slacks == (_NEVER,) else b
    return _Support(tuple(x for x in a.slacks if any((x - y).value == 0 for y in b.slacks)), a.outside)


def _times(own: _Support | None, sign: float) -> _Support | None:
    is_kept = own is not None and (not own.outside or math.isinf(own.outside))
    return own._replace(outside=own.outside * sign) if own and is_kept else None
