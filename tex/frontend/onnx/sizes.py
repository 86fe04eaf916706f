"""Extents that are numbers or expressions, and what a model takes for granted of them.

A translator states what it needs, and need not know which kind it has. What is not proved, the call checks:

    heads × 64 == 768                =>    true or false now
    total == past + length           =>    `total` is replaced by `past + length`, in the inputs too
    min(length, 512) == length       =>    each call requires length <= 512

The last two also simplify nodes that came before, so the model is then translated again.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from tex.arith.facts import Facts, opposite
from tex.arith.poly import Poly, integer
from tex.arith.simplify import normalize, simplify
from tex.tir import expr as e
from tex.tir.expr import FALSE, TRUE, Expr, HintedSize, Var
from tex.tir.indices import with_values
from tex.tir.node import find, rewrite, walk
from tex.tir.queries.conditions import conjoin, conjuncts, is_index_comparison
from tex.topi.ops.operands import assuming_by

Size: TypeAlias = Any  # an int, or an expression of the dimensions that vary

_MOST_CHOICES = 6  # the mins and maxes of an expression whose cases are worth listing


class Assumptions:
    """What one translation of a model has taken for granted. The `kept` variables are the last to be replaced."""

    def __init__(self, kept: Collection[Var] = ()) -> None:
        self.where = ""  # the node that is being translated
        self.requirements: dict[Expr, str] = {}
        self.facts = Facts()
        self._values: dict[Var, Expr] = {}
        self._kept = kept
        self._has_replaced = self._has_chosen = False

    @contextmanager
    def in_force(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with assuming_by(self.assume):
                yield
        finally:
            _current.reset(token)

    def start_again(self) -> bool:
        """Prepare for another translation, if that would know more than the last did at its start."""
        has_learned = self._has_replaced or self._has_chosen
        if self._has_replaced:
            self.requirements, self.facts = {}, Facts()
        self._has_replaced = self._has_chosen = False
        return has_learned

    def normalized(self, x: Expr) -> Poly:
        return _without_choices(with_values(x, self._values), self.facts)

    def simplified(self, x: Expr) -> Expr:
        return simplify(with_values(x, self._values), self.facts)

    def assume(self, condition: Expr, what: str) -> bool:
        """Take a condition for granted, unless it is impossible. `what` is the complaint of a call that breaks it."""
        return all(self._assume(part, what) for part in conjuncts(condition))

    def _assume(self, stated: Expr, what: str) -> bool:
        if isinstance(condition := self.simplified(stated), e.IntImm):
            return condition is TRUE
        if not _is_possible(condition, self.facts):
            return False
        if isinstance(stated, e.EQ) and is_index_comparison(stated):
            a, b = self.normalized(stated.a), self.normalized(stated.b)
            if (a - b).value == 0:
                return True
            if (case := _case_that_solves(e.EQ(a.expr(), b.expr()), self.facts)) is not None:
                self._has_chosen |= case is not TRUE
                return self.assume(case, what)
            if solutions := list(_solutions(a - b)):
                self._replace(*max(solutions, key=lambda solution: self._preference(*solution)))
                return True
        if isinstance(condition, e.LT) and isinstance(condition.b, e.IntImm):  # as a person states a limit
            condition = e.LE(condition.a, integer(condition.b.value - 1))
        self.requirements.setdefault(condition, f"{self.where}: {what}")
        self.facts = self.facts.assuming(condition)
        return True

    def _preference(self, var: Var, value: Poly) -> tuple[bool, bool, int]:
        """Rank the ways to solve an equation: `total` is `past + length`, and a later name gives way to an earlier."""
        return self.facts.is_nonnegative(value), var not in self._kept, var.serial

    def _replace(self, var: Var, value: Poly) -> None:
        new = {var: value.expr()}
        self._values = {old: with_values(x, new) for old, x in self._values.items()} | new
        self._has_replaced = True


_current: ContextVar[Assumptions] = ContextVar("assumptions")


def assumptions() -> Assumptions:
    return _current.get(None) or Assumptions()


def _unless_empty(condition: Expr, facts: Facts) -> Expr:
    """Simplify a condition for the calls in which none of its sizes is 0."""
    for var in find(condition, Var):
        facts = facts.assuming(e.GE(var, e.ONE))
    return simplify(condition, facts)


def _is_possible(condition: Expr, facts: Facts) -> bool:
    """Whether a condition might hold with no size of 0. A model that needs one is taken to be faulty."""
    return _unless_empty(condition, facts) is not FALSE


def is_true_at_hints(condition: Expr) -> bool:
    hints: dict[Var, Expr] = {x: integer(x.hint) for x in find(condition, HintedSize)}
    return simplify(with_values(condition, hints), Facts()) is TRUE


class _Case(NamedTuple):
    """An expression with no min or max, for the sizes that meet a condition."""

    value: Expr
    condition: Expr
    facts: Facts


def _choices_in(x: Expr) -> list[e.Min | e.Max]:
    return [part for part in walk(x) if isinstance(part, e.Min | e.Max)]


def _cases(x: Expr, facts: Facts, condition: Expr = TRUE) -> Iterator[_Case]:
    """Take each side of each min and max. The cases cover all sizes, and overlap where two sides are equal."""
    if not (choices := _choices_in(x)):
        yield _Case(x, condition, facts)
    for choice in choices[:1]:
        sides = [(choice.a, choice.b), (choice.b, choice.a)]
        ways = {simplify((e.LE if isinstance(choice, e.Min) else e.GE)(a, b), facts): a for a, b in sides}
        for own in [TRUE] if any(way is TRUE for way in ways) else (way for way in ways if way is not FALSE):
            yield from _cases(replacing(x, choice, ways[own]), facts.assuming(own), conjoin([condition, own]))


def _in_quotients(x: Expr) -> Expr:
    """Write a remainder by its quotient, which shows that `n + -n % 4` is the multiple `(n + 3) // 4 * 4`."""
    if not isinstance(x, e.FloorDiv | e.FloorMod) or not isinstance(x.b, e.IntImm) or x.b.value < 1:
        return x
    a, b = Poly.of(x.a), x.b.value
    multiples = a.select(lambda _, coefficient: coefficient % b == 0)
    rest = a - multiples
    sign = -1 if max(rest.terms.values(), default=0) < 0 else 1
    whole = multiples.exact_div(b) + Poly.atom(e.FloorDiv((rest if sign > 0 else -rest + (b - 1)).expr(), x.b)) * sign
    return (whole if isinstance(x, e.FloorDiv) else a - whole * b).expr()


@lru_cache(256)
def _without_choices(x: Expr, facts: Facts) -> Poly:
    """Find one polynomial for all cases, if there is such: `min(n, 3) + max(n - 3, 0)` is `n`."""
    p = normalize(rewrite(normalize(x, facts).expr(), _in_quotients), facts)
    cases = list(_cases(p.expr(), facts)) if 1 < len(_choices_in(p.expr())) <= _MOST_CHOICES else []
    values = (own for own, *_ in cases if all(normalize(e.Sub(own, y.value), y.facts).value == 0 for y in cases))
    return next((normalize(value, facts) for value in values), p)


def _case_that_solves(equation: e.EQ, facts: Facts) -> Expr | None:
    """Find a side for each min and max with which an equation holds, not just as 0 == 0. Return their condition."""
    cases = _cases(equation, facts) if 0 < len(_choices_in(equation)) <= _MOST_CHOICES else ()
    found = [
        condition
        for value, condition, own in cases
        if simplify(value, own) is TRUE and _is_possible(condition, facts) and not _is_empty_under(equation, own)
    ]
    return max(found, key=is_true_at_hints, default=None)


def _is_empty_under(equation: e.EQ, facts: Facts) -> bool:
    return equation.b is not e.ZERO and any(normalize(side, facts).value == 0 for side in (equation.a, equation.b))


def _solutions(p: Poly) -> Iterator[tuple[Var, Poly]]:
    """Solve p == 0 for each variable that needs no division. The factors that all its terms share are not 0."""
    p = p.exact_div(math.gcd(p.constant, *p.terms.values()) or 1)
    for atom in p.atoms:
        factor, rest = p.split(atom)
        p = factor if rest.value == 0 else p
    for var in (atom for atom in p.atoms if isinstance(atom, Var)):
        factor, rest = p.split(var)
        if factor.value in (1, -1) and not rest.mentions({var}):
            yield var, -rest * factor


def replacing(x: Expr, part: Expr, new: Expr) -> Expr:
    return rewrite(x, lambda node: new if node is part else node)


def size(x: Size) -> Size:
    """Put an extent in its normal form, in which equal ones mostly compare as equal. A constant is an int."""
    if not isinstance(x, Expr) or isinstance(x, e.IntImm):
        return int(x)
    p = assumptions().normalized(x)
    return p.expr() if p.value is None else p.value


def _expression(x: Size) -> Expr:
    return x if isinstance(x, Expr) else integer(int(x))


def smaller(a: Size, b: Size) -> Size:
    return size(e.Min(_expression(a), _expression(b)))


def larger(a: Size, b: Size) -> Size:
    return size(e.Max(_expression(a), _expression(b)))


def product(extents: Sequence[Size]) -> Size:
    return size(math.prod(extents))


def quotient(a: Size, b: Size) -> Size:
    """Divide and round down. A quotient of polynomials that is exact holds even where both are 0."""
    whole, rest = Poly.of(_expression(a)).divide(Poly.of(_expression(b)))
    return size(whole.expr() if rest.value == 0 else a // b)


def is_proved(condition: Any) -> bool:
    """Whether a condition holds for all the sizes that a call may have."""
    return assumptions().simplified(condition) is TRUE if isinstance(condition, Expr) else bool(condition)


def assume(condition: Any, what: str) -> bool:
    """Tell whether a condition can hold. If that depends on the sizes, a call that breaks it is refused with `what`."""
    return assumptions().assume(condition, what) if isinstance(condition, Expr) else bool(condition)


def are_equal(shape: Sequence[Size], other: Sequence[Size]) -> bool:
    """Tell whether two shapes can be equal, and assume that they are."""
    what = f"the shapes {list(shape)} and {list(other)} must be equal"
    return len(shape) == len(other) and all(assume(a == b, what) for a, b in zip(shape, other, strict=True))


def as_usual(condition: Expr) -> Expr:
    """Settle a comparison whose outcome only a size of 0 would change, and assume that outcome. Others stay."""
    if not is_index_comparison(condition):
        return condition
    outcome, what = _unless_empty(condition, assumptions().facts), "the model works a size out in another way for 0"
    is_settled = isinstance(outcome, e.IntImm) and assume(condition if outcome is TRUE else opposite(condition), what)
    return outcome if is_settled else condition


def as_hinted(x: Any) -> Any:
    """Settle each comparison of sizes in `x` as it comes out at the hints, and assume that it does so in every call."""
    while isinstance(x, Expr):
        x = assumptions().simplified(x)
        comparisons = [part for part in find(x, e.Compare) if is_index_comparison(part)]
        if not comparisons:
            return bool(x.value) if x is TRUE or x is FALSE else x
        first = min(comparisons, key=lambda part: isinstance(part, e.EQ | e.NE))  # a sign often settles the others
        x = replacing(x, first, TRUE if _settle(first) else FALSE)
    return x


def _settle(comparison: e.Compare) -> bool:
    a, b, kind = comparison.a, comparison.b, type(comparison)
    if isinstance(comparison, e.EQ | e.NE):
        cases = {e.GT(a, b): kind is e.NE, e.LT(a, b): kind is e.NE, e.EQ(a, b): kind is e.EQ}
    else:
        cases = {comparison: True, opposite(comparison): False}  # type: ignore[dict-item]
    likely = sorted(cases, key=is_true_at_hints, reverse=True)
    what = "the model makes a choice by its sizes, and only the way that it takes at the hints is compiled"
    return cases[next((case for case in likely if assume(case, what)), likely[0])]
