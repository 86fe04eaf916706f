"""Separate a term from the extremum that it is measured against, so that a sum can follow that extremum as it moves.

Let `r` be the greatest `a(j)`, and `t = Σ g(r, j)`. If `g(r', j) = g(r, j) · h(r, r')` for every `j`, then a sum
that was taken with an unfinished `r` is corrected by the factor `h`:

    g                              h
    exp((a - r) * scale) * v       exp((r - r') * scale)
    (x / r) ** 2, a = |x|          (r / r') ** 2

That is exact in real numbers. In floats it is safe only if `r` first meets its own terms, as `a - r` or `a / r`. Each
term then lies between its value at `r = a` and its final one, so it overflows no more than it did. `exp(a) / exp(r)`
is not of that kind: an early `r` of -200 would make it 0 / 0.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import sympy

from tex.tir import expr as e
from tex.tir.expr import Expr, ProducerLoad, Reduce, Var, const
from tex.tir.node import Node, find, rewrite, walk
from tex.tir.queries.conditions import conjuncts

_MOST_CONDITIONS = 4  # each doubles the cases to prove
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    e.Add: operator.add,
    e.FusedAdd: operator.add,
    e.Sub: operator.sub,
    e.Mul: operator.mul,
    e.Div: operator.truediv,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "exp": sympy.exp,
    "exp2": lambda x: 2**x,
    "fabs": sympy.Abs,
    "sqrt": sympy.sqrt,
    "pow": operator.pow,
}


class Inseparable(Exception):
    """The reason why no correction exists."""


class Separation(NamedTuple):
    """How a term follows its extremum."""

    factor: Callable[[Expr, Expr], Expr]  # h, of the old extremum and the new one
    is_shift: bool  # whether the term has `a - r`, or else `x / r`
    reference: Expr  # the extremum as the term takes it, which may guard against an infinite one

    def is_degenerate(self, extremum: Expr, identity: Expr) -> Expr:
        """Make the condition under which the extremum's own terms give NaN, as ∞ - ∞ or 0 / 0."""
        return e.EQ(extremum, identity) if self.is_shift else e.LE(extremum, const(0, extremum.dtype))

    def usable(self, extremum: Expr, identity: Expr) -> Expr:
        """Replace a degenerate extremum by one that makes each of its terms 0."""
        return e.Select(self.is_degenerate(extremum, identity), const(int(not self.is_shift), extremum.dtype), extremum)


def separate(term: Expr, where: Expr, extremum: ProducerLoad, of: Reduce) -> Separation:
    """Derive and prove the correction of a term that reads `extremum`, the reduction `of` over the same axis."""
    j, (identity,) = of.axis[0].var, of.combiner.identity_element
    term, reference = _without_guard(term, extremum, identity)
    algebra, found = _Algebra(extremum), set()
    for case in _cases(term, extremum):
        own, a = (_in_case(x, dict.fromkeys(conjuncts(where), True) | case) for x in (term, of.source[0]))
        if (g := algebra.of(own)) == 0:
            continue
        meetings = _meetings(own, extremum)
        is_shift = not any(isinstance(x, e.Div) for x in meetings)
        found.add((algebra.ratio(g, own, j, is_shift), is_shift))
        holds = {x for condition, value in {where: True, **case}.items() if value for x in conjuncts(condition)}
        if not holds.issuperset(conjuncts(of.condition)):
            raise Inseparable(f"it has terms that {extremum.producer.name} leaves out")
        for meeting in meetings:
            if not algebra.cancels(meeting, a, is_shift):
                name = extremum.producer.name
                raise Inseparable(
                    f"`{meeting}` does not set {name} against its own terms, so it could overflow or drift"
                )
        if not is_shift and not (algebra.of(a).is_nonnegative and identity is const(-math.inf, identity.dtype)):
            raise Inseparable(f"{extremum.producer.name} may pass through 0 on its way, and it is divided by")
    if len(found) != 1:
        raise Inseparable("its terms would need different corrections" if found else "all of its terms are 0")
    ((h, is_shift),) = found

    def factor(old: Expr, new: Expr) -> Expr:
        old, new = old.astype(term.dtype), new.astype(term.dtype)
        return algebra.expr(h, old - new if is_shift else old / new)

    return Separation(factor, is_shift, reference)


def _has(x: Node, extremum: Expr) -> bool:
    return any(y is extremum for y in walk(x, lambda y: not y.reads))


def _without_guard(term: Expr, extremum: Expr, identity: Expr) -> tuple[Expr, Expr]:
    """Take `r if r != -inf else 0` for `r`, and return that guarded form too."""
    is_finite = {
        kind(extremum, identity) for kind in (e.NE, e.GT if identity is const(-math.inf, identity.dtype) else e.LT)
    }
    for x in find(term, e.Select):
        is_guard = x.condition is e.EQ(extremum, identity) and x.false_value is extremum
        if is_guard or (x.condition in is_finite and x.true_value is extremum):
            if _has(rewrite(term, lambda y: identity if y is x else y), extremum):  # noqa: B023
                raise Inseparable(f"it uses both `{extremum}` and `{x}`")
            return rewrite(term, lambda y: extremum if y is x else y), x  # noqa: B023
    return term, extremum


def _cases(term: Expr, extremum: Expr) -> Iterator[dict[Expr, bool]]:
    """Yield each way that the conditions can fall between the extremum and the term's value."""
    conditions = list({x.condition: None for x in find(term, e.Select) if _has(x, extremum)})
    if (tested := next((x for x in conditions if _has(x, extremum)), None)) is not None:
        raise Inseparable(f"the condition `{tested}` needs the finished result")
    if len(conditions) > _MOST_CONDITIONS:
        raise Inseparable(f"it has more than {_MOST_CONDITIONS} conditions")
    for values in product((True, False), repeat=len(conditions)):
        yield dict(zip(conditions, values, strict=True))


def _in_case(root: Expr, case: Mapping[Expr, bool]) -> Expr:
    holds = {x for condition, value in case.items() if value for x in conjuncts(condition)}

    def chosen(x: Node) -> Node:
        if isinstance(x, e.Select) and holds.issuperset(conjuncts(x.condition)):
            return x.true_value
        return x.false_value if isinstance(x, e.Select) and x.condition in case else x

    return rewrite(root, chosen, lambda x: isinstance(x, ProducerLoad | e.Compare))


def _meetings(term: Expr, extremum: Expr) -> list[Expr]:
    """List the first operations on the extremum that may round it."""
    return [
        x
        for x in find(term, Expr)
        if not _is_exactly(x, extremum) and any(_is_exactly(y, extremum) for y in x.children)
    ]


def _is_exactly(x: Node, extremum: Expr) -> bool:
    """Whether a value is the extremum, but for its sign and a wider type."""
    match x:
        case e.Cast(_, value) if _is_widening(x):
            return _is_exactly(value, extremum)
        case e.Mul(value, e.Const(_, -1)):
            return _is_exactly(value, extremum)
    return x is extremum


def _is_widening(x: e.Cast) -> bool:
    return x.dtype.is_float and x.value.dtype.is_float and x.dtype.bits > x.value.dtype.bits


def with_scales_outside(term: Expr, extremum: Expr) -> Expr:
    """Write `(a - r) * c` for `a * c - r * c`, whose products could overflow while `r` is still very low."""

    def rule(x: Node) -> Node:
        match x:
            case e.Sub(e.Mul(a, c), e.Mul(b, d)) if c is d and meet(a, b):
                return (a - b) * c
            case e.Sub(e.Mul(c, a), e.Mul(d, b)) if c is d and meet(a, b):
                return (a - b) * c
            case e.Sub(e.Div(a, c), e.Div(b, d)) if c is d and meet(a, b):
                return (a - b) / c
        return x

    def meet(a: Expr, b: Expr) -> bool:
        return _has(a, extremum) != _has(b, extremum)

    return rewrite(term, rule)


class _Algebra:
    """Expressions as sympy's, in which each part that is not arithmetic is a symbol. Masks and products stay out."""

    def __init__(self, extremum: ProducerLoad) -> None:
        self.r, self._change = sympy.Dummy("r", positive=True), sympy.Dummy("change", positive=True)
        self._extremum, self._symbols = extremum, dict[Expr, Any]({extremum: self.r})

    def of(self, x: Expr) -> Any:
        match x:
            case e.Const(_, value) if not math.isnan(value):
                return sympy.Rational(value) if math.isfinite(value) else sympy.oo * int(math.copysign(1, value))
            case e.Cast(dtype, value) if _is_widening(x) or (dtype.is_float and _has(value, self._extremum)):
                return self.of(value)
            case e.Binary(a, b) if type(x) in _ARITHMETIC and x.dtype.is_float:
                return _ARITHMETIC[type(x)](self.of(a), self.of(b))
            case e.Call(_, name, args) if name in _FUNCTIONS and not isinstance(x, e.Read) and not x.calls_out:
                return _FUNCTIONS[name](*map(self.of, args))
        if x is not self._extremum and _has(x, self._extremum):
            raise Inseparable(f"`{x}` is no product of a part that has `{self._extremum}` and one that has not")
        return self._symbols.setdefault(x, sympy.Dummy(real=True, nonzero=True))

    def varies(self, value: Any, j: Var) -> bool:
        return any(j in x.variables and symbol in value.free_symbols for x, symbol in self._symbols.items())

    def cancels(self, meeting: Expr, a: Expr, is_shift: bool) -> bool:
        """Whether a difference is 0, or else a quotient is ±1, when the extremum is the term `a`."""
        is_plain = isinstance(meeting, e.Add | e.Sub if is_shift else e.Div)
        return is_plain and sympy.simplify(self.of(meeting).subs(self.r, self.of(a)) ** 2) == (0 if is_shift else 1)

    def ratio(self, g: Any, term: Expr, j: Var, is_shift: bool) -> Any:
        """Find g(r') / g(r) as a function of the change, which is `r - r'` for a shift, and otherwise `r / r'`."""
        h = sympy.simplify(g / g.subs(self.r, self.r + self._change if is_shift else self.r * self._change))
        if self.r not in h.free_symbols and not self.varies(h, j):
            self.expr(h, const(1, term.dtype))
            return h.xreplace({self._change: sympy.Symbol("change")})
        raise Inseparable(f"`{term}` is no product of a part that has `{self._extremum}` and one that has not")

    def expr(self, value: Any, change: Expr) -> Expr:
        """Turn a correction back into an expression."""
        if value.is_number and value.is_finite and value.is_real:
            return const(float(value), change.dtype)
        if value.is_Symbol:
            return next((x.astype(change.dtype) for x, own in self._symbols.items() if own == value), change)
        args = [self.expr(x, change) for x in value.args]
        if value.is_Add or value.is_Mul:
            return reduce(operator.add if value.is_Add else operator.mul, args)
        if value.is_Pow:
            return 1 / args[0] if value.exp == -1 else e.power(*args)
        if value.func in (sympy.exp, sympy.Abs):
            return e.call_math("exp" if value.func is sympy.exp else "fabs", *args)
        raise Inseparable(f"its correction, {value}, cannot be computed")
