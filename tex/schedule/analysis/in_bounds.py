"""Whether one access stays inside its tensor.

Each subscript is proved, refuted by an example, or left as a condition on the sizes for the call to check. Failing all
that it is a `Doubt`, which must be tested as the kernel runs.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from itertools import islice, product
from math import prod
from typing import NamedTuple

from tex.arith.facts import Facts, opposite
from tex.arith.isl.examples import has_no_point
from tex.arith.isl.failures import Points, Undecided, decide
from tex.arith.poly import Poly, integer
from tex.arith.simplify import normalize, simplify, simplify_index
from tex.dtype import INT32, INT64
from tex.errors import ExpressionError, Span
from tex.schedule.analysis.verdicts import Verdict, as_text, required, within
from tex.schedule.analysis.wrapping import with_wrapping
from tex.tir import expr as e
from tex.tir.axis import Range
from tex.tir.expr import Expr, Var
from tex.tir.indices import with_values
from tex.tir.node import Recursion, descend, walk
from tex.tir.queries.conditions import INDEX_STEPS, compare_indices, conjoin, is_inside

_MOST_CONDITIONS = 32
_LARGEST_CONDITION = 1_000  # nodes
_MOST_CORNERS = 16


class Place(NamedTuple):
    """The loops and conditions around an access, and the facts that hold there."""

    ranges: Mapping[Var, Range]
    conditions: tuple[Expr, ...]
    known: Facts
    is_exact: bool = True  # if not, some condition is left out, and a bad point may never be reached

    def within(self, var: Var, dom: Range) -> Place:
        return self._replace(ranges={**self.ranges, var: dom}, known=self.known.within(var, *dom))

    def assuming(self, condition: Expr) -> Place:
        """Add a condition.

        One on data is only `known`; a huge one is left out, as are the outermost of a long chain.
        """
        part = descend(_on_indices(condition, True))
        if next(islice(walk(part), _LARGEST_CONDITION, None), None) is not None:
            return self._replace(is_exact=False)
        kept = self.conditions if part is e.TRUE else (*self.conditions[1 - _MOST_CONDITIONS :], part)
        is_exact = self.is_exact and not condition.reads and len(self.conditions) < _MOST_CONDITIONS
        known = self.known.assuming(part)
        return Place(self.ranges, kept, known.assuming(_on_values(condition, known)), is_exact)

    def depends_on_data(self, x: Expr) -> bool:
        """Tell whether `x` reads a tensor, by itself or through the limits of a loop."""
        limits = (limit for var in x.variables & self.ranges.keys() for limit in self.ranges[var])
        return x.reads or any(map(self.depends_on_data, limits))


def _on_indices(x: Expr, holds: bool) -> Recursion[Expr]:
    """Find what follows from `x`, or from its opposite, without reading a tensor."""
    if isinstance(x, e.Not):
        return (yield _on_indices(x.a, not holds))  # type: ignore[no-any-return]
    if not x.reads:
        return x if holds else opposite(x)
    if not isinstance(x, e.And | e.Or):
        return e.TRUE
    known: dict[bool, Expr] = vars(x).setdefault("on_indices", {})  # each link of a chain is asked for in turn
    if holds not in known:
        kind = e.And if isinstance(x, e.And) == holds else e.Or
        known[holds] = e.fold(kind((yield _on_indices(x.a, holds)), (yield _on_indices(x.b, holds))))
    return known[holds]


def _on_values(condition: Expr, known: Facts) -> Expr:
    """Restate a condition's comparisons of stored integers as ones of indices. Only a few nodes are looked at."""
    found, stack = [], [(condition, True)]
    for _ in range(_MOST_CONDITIONS):
        match stack.pop() if stack else None:
            case e.Not(a), holds:
                stack.append((a, not holds))
            case (e.And(a, b), True as holds) | (e.Or(a, b), False as holds):
                stack += [(a, holds), (b, holds)]
            case e.Compare(a, b) as x, holds if x.reads and a.dtype in (INT32, INT64):
                exact = compare_indices(type(x), _as_stored(a, known), _as_stored(b, known))
                found.append(exact if holds else opposite(exact))
    return conjoin(found)


def _as_stored(x: Expr, known: Facts) -> Expr:
    """Make an index that equals the value `x`. Arithmetic that may have wrapped is one atom in it, in normal form."""
    if isinstance(x, e.Cast) and x.dtype is INT64 and x.value.dtype is INT32:
        return _as_stored(x.value, known)
    steps = walk(x, lambda node: not isinstance(node, INDEX_STEPS))
    fits = all(x.dtype.holds(end) for step in steps for end in known.interval(Poly.of(step)))  # type: ignore[arg-type]
    return simplify_index(x if fits else e.Cast(x.dtype, Poly.of(x).expr()), known)


class Blame(NamedTuple):
    what: Callable[[], str]  # most accesses are fine, and need no text
    at: Span
    fix: str


class Doubt(NamedTuple):
    dimension: int


def check_in_bounds(
    indices: Sequence[Expr], limits: Sequence[Expr], place: Place, facts: Facts, blame: Blame, trusts_data: bool
) -> Iterator[Verdict | Doubt]:
    """Judge each subscript that is not proved. With `trusts_data`, one that depends on data gets no verdict at all."""
    for dimension, (index, extent) in enumerate(zip(map(with_wrapping, indices), limits, strict=False)):
        if _is_proved(index, extent, place.known):
            continue
        if place.depends_on_data(index):
            if not trusts_data and not _is_guarded(index, extent, place.known):
                yield Doubt(dimension)
            continue
        # Any access to an empty tensor is outside it. For `i % n` and its kin, nothing else can go wrong.
        if _is_proved(index, extent, place.known.assuming(conjoin(e.GE(x, e.ONE) for x in limits))):
            index = e.ZERO
        if place.is_exact and (yield from _decide(index, extent, dimension, place, facts, blame)):
            continue
        outside = [*within(place.ranges), *place.conditions, e.Not(is_inside([index], [extent]))]
        if not has_no_point(Points([*place.ranges], [simplify(x, facts) for x in outside]), facts):
            yield Doubt(dimension)


def _is_proved(index: Expr, extent: Expr, known: Facts) -> bool:
    p = normalize(index, known)
    return known.is_nonnegative(p) and known.proves_less(p, Poly.of(extent))


def _is_guarded(index: Expr, extent: Expr, known: Facts) -> bool:
    """Tell whether conditions keep an index's value in bounds, and it is too small to have wrapped to there."""
    (low, high), period = known.interval(Poly.of(index)), 1 << index.dtype.bits
    cannot_wrap = high < period and low + period >= known.interval(Poly.of(extent))[1]
    return cannot_wrap and _is_proved(_as_stored(index, known), extent, known)


def _decide(
    index: Expr, extent: Expr, dimension: int, place: Place, facts: Facts, blame: Blame
) -> Generator[Verdict, None, bool]:
    """Yield isl's verdicts on a subscript, and return whether they are the whole truth."""
    involved = [index, extent]
    p, place = _over_remainders(normalize(index, place.known), extent, place)
    index, ranges, ends = p.expr(), place.ranges, _ends(p, place.ranges)
    safe = e.Or(e.Not(conjoin(place.conditions)), is_inside([index], [extent]))
    is_whole = prod(map(len, ends.values())) <= _MOST_CORNERS
    is_whole &= all(_is_monotone(p, var) and _is_free(var, extent, place) for var in ends)
    for choice in islice(product(*ends.values()), _MOST_CORNERS):
        corner = dict(zip(ends, choice, strict=True))
        *domain, good = (simplify(with_values(x, corner), facts) for x in (*within(ranges), safe))
        try:
            failure = decide(Points([var for var in ranges if var not in corner], domain), Points([], [good]), facts)
        except Undecided:
            is_whole = False
            continue
        if failure is not None and failure.example is None:
            what = f"{blame.what()}, in dimension {dimension}"
            yield required(failure, what, blame.fix, involved, ranges)._replace(at=blame.at)
        elif failure is not None and failure.example is not None:
            numbers = {x: integer(value) for x, value in failure.example.items() if isinstance(x, Var)}
            value, *others = (
                simplify_index(with_values(with_values(x, corner), numbers), facts) for x in (index, *corner)
            )
            example = as_text({**failure.example, **dict(zip(corner, others, strict=True))})
            why = f"index {dimension} is {value}" + (f" when {example}" if example else "")
            yield ExpressionError(blame.what(), at=blame.at, why=why, fix=blame.fix, kind="read-out-of-bounds")
            return True
    return is_whole


def _ends(p: Poly, ranges: Mapping[Var, Range]) -> dict[Var, tuple[Expr, Expr]]:
    """Find the ends of each `y` in terms such as `y * stride` and `y // m`, which are not affine but extreme there."""
    bent = [x for monomial in p.terms for x in monomial if len(monomial) > 1 or _hides_a_product(x)]
    return {
        var: (dom.min, e.Sub(e.Add(dom.min, dom.extent), e.ONE))
        for var, dom in ranges.items()
        if any(var in x.variables for x in bent) and all(limit.variables.isdisjoint(ranges) for limit in dom)
    }


def _hides_a_product(x: Expr) -> bool:
    """Tell whether an atom multiplies or divides by a variable."""
    if not isinstance(x, e.FloorDiv | e.Div | e.Min | e.Max):
        return False
    inner = (monomial for side in (x.a, x.b) for monomial in Poly.of(side).terms)
    is_quotient = isinstance(x, e.FloorDiv | e.Div) and bool(x.b.variables)
    return is_quotient or any(len(monomial) > 1 or _hides_a_product(monomial[0]) for monomial in inner)


def _is_monotone(p: Poly, var: Var) -> bool:
    """Tell whether `p` only rises or only falls with `var`, wherever the others stand. This errs towards no."""
    atoms = [atom for atom in p.atoms if var in atom.variables]
    if len(atoms) != 1 or p.split(atoms[0])[0].mentions({var}):
        return not atoms
    match atoms[0]:
        case e.FloorDiv(a, b) | e.Div(a, b) | e.Min(a, b) | e.Max(a, b) if var not in b.variables:
            return _is_monotone(Poly.of(a), var)
        case e.Min(a, b) | e.Max(a, b) if var not in a.variables:
            return _is_monotone(Poly.of(b), var)
    return atoms[0] is var


def _is_free(var: Var, extent: Expr, place: Place) -> bool:
    """Tell whether `var` affects nothing but the index."""
    limits = (limit for dom in place.ranges.values() for limit in dom)
    return all(var not in x.variables for x in (extent, *place.conditions, *limits))


def _over_remainders(p: Poly, extent: Expr, place: Place) -> tuple[Poly, Place]:
    """Loop over the values of `(i + c) % m` instead of `i`. They run on from the first one, and wrap around."""
    for atom in p.atoms:
        moving = [var for var in place.ranges if var in atom.variables]
        if not isinstance(atom, e.FloorMod) or len(moving) != 1 or not atom.b.variables:
            continue
        var, m = moving[0], atom.b
        (start, count), (step, rest) = place.ranges[var], Poly.of(atom.a).split(var)
        others = [m, rest.expr(), *(x for x in p.atoms if x is not atom)]
        if step.value not in (1, -1) or any(var in x.variables for x in others) or not _is_free(var, extent, place):
            continue
        least = step * (Poly.of(start) + (Poly.of(count) - 1 if step.value < 0 else 0)) + rest
        r, first, period = Var(str(atom), INT64), e.FloorMod(least.expr(), m), e.Max(m, e.Sub(e.ZERO, m))
        low, high = e.Min(e.Add(m, e.ONE), e.ZERO), e.Max(m, e.ONE)
        is_reached = e.Or(is_inside([e.Sub(r, first)], [count]), e.LT(e.Add(e.Sub(r, first), period), count))
        ranges = {**place.ranges, r: Range(low, e.Sub(high, low))}
        place = place._replace(ranges=ranges, conditions=(*place.conditions, is_reached))
        factor, other_terms = p.split(atom)
        p = factor * Poly.atom(r) + other_terms
    return p, place
