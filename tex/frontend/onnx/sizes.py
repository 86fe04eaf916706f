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
from typing import Any, TypeAlias

from tex.arith.facts import Facts, opposite
from tex.arith.poly import Poly, integer
from tex.arith.simplify import normalize, simplify
from tex.tir import expr as e
from tex.tir.expr import FALSE, TRUE, Expr, HintedSize, Var
from tex.tir.indices import with_values
from tex.tir.node import find, rewrite, walk
from tex.tir.queries.conditions import conjuncts, is_index_comparison
from tex.topi.ops.operands import assuming_by

Size: TypeAlias = Any  # an int, or an expression of the dimensions that vary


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
        return normalize(with_values(x, self._values), self.facts)

    def simplified(self, x: Expr) -> Expr:
        return simplify(with_values(x, self._values), self.facts)

    def assume(self, condition: Expr, what: str) -> bool:
        """Take a condition for granted, unless it is impossible. `what` is the complaint of a call that breaks it."""
        return all(self._assume(self.simplified(part), what) for part in conjuncts(condition))

    def _assume(self, condition: Expr, what: str) -> bool:
        if isinstance(condition, e.IntImm):
            return condition is TRUE
        if not _is_possible(condition, self.facts):
            return False
        if isinstance(condition, e.EQ) and is_index_comparison(condition):
            difference = Poly.of(condition.a) - Poly.of(condition.b)
            if choices := _choices_that_cancel(difference, self.facts):
                self._has_chosen = True
                return all(self.assume(x, what) for x in choices)
            if solutions := list(_solutions(difference)):
                self._replace(*max(solutions, key=lambda solution: self._preference(*solution)))
                return True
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


def _is_possible(condition: Expr, facts: Facts) -> bool:
    """Whether a condition might hold with no size of 0. A model that needs one is taken to be faulty."""
    for var in find(condition, Var):
        facts = facts.assuming(e.GE(var, e.ONE))
    return simplify(condition, facts) is not FALSE


def _choices_that_cancel(p: Poly, facts: Facts) -> list[Expr] | None:
    """Find a side for each min and max such that `p` is 0, and return the conditions for those."""
    choices = [x for x in walk(p.expr()) if isinstance(x, e.Min | e.Max)]
    if not choices:
        return [] if p.value == 0 else None
    choice = choices[0]
    for side, other in (choice.a, choice.b), (choice.b, choice.a):
        condition = (e.LE if isinstance(choice, e.Min) else e.GE)(side, other)
        if _is_possible(condition, facts):
            inner = facts.assuming(condition)
            rest = _choices_that_cancel(normalize(replacing(p.expr(), choice, side), inner), inner)
            if rest is not None:
                return [condition, *rest]
    return None


def _solutions(p: Poly) -> Iterator[tuple[Var, Poly]]:
    """Solve p == 0 for each variable that needs no division. The factors that all its terms share are not 0."""
    p = p.exact_div(math.gcd(p.constant, *p.terms.values()))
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
    hints: dict[Var, Expr] = {x: integer(x.hint) for x in find(comparison, HintedSize)}
    likely = sorted(cases, key=lambda case: simplify(with_values(case, hints), Facts()) is not TRUE)
    what = "the model makes a choice by its sizes, and only the way that it takes at the hints is compiled"
    return cases[next((case for case in likely if assume(case, what)), likely[0])]
