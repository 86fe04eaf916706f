"""Take out of a gradient's sum the factors that do not vary, and share what is left between the gradients.

Y[n, c, p] = X[n, c, p] * Scale[n, c] * Gamma[c]

T[n, c] = sum(dY[n, c, p] * X[n, c, p], axis=p);    dScale = T * Gamma;    dGamma[c] = sum(T * Scale, axis=n)
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from functools import reduce

from tex.arith.facts import Facts
from tex.arith.hints import guess_size, outgrows
from tex.arith.simplify import simplify
from tex.te.autodiff.derivatives import Flow
from tex.te.autodiff.stages import stage_over
from tex.te.tensor import Tensor, read_tensor, reads_in
from tex.tir.api import reduction
from tex.tir.axis import AxisKind, Range, new_axis
from tex.tir.expr import TRUE, ZERO, Div, Expr, Mul, Var
from tex.tir.indices import with_values
from tex.tir.queries.conditions import conjoin

_MANY_TERMS = 8
_MOST_FACTORS = 16


class PartialSums:
    """The sums that the reads of one expression have in common."""

    def __init__(self, domains: Mapping[Var, Range]) -> None:
        self._domains = dict(domains)
        self._made: dict[tuple[frozenset[Var], tuple[int, ...]], Tensor] = {}

    def summed(
        self, flow: Flow, indices: Collection[Expr], shape: Collection[Expr], name: str
    ) -> tuple[Flow, dict[Var, Range]]:
        """Sum a read's gradient over variables that its `indices` lack, if that pays. Return those that remain."""
        if flow.guard is not TRUE or not self._is_a_box:
            return flow, self._domains
        factors, divisors = _factors(flow.value)
        free = frozenset(var for var in self._domains if not any(var in x.variables for x in indices))
        outside = [free - x.variables for x in (*factors, *divisors) if x.reads]
        shared = [over for over, _ in self._made if over <= free and self._key(over, factors) in self._made]
        choices = [x for x in (*shared, *outside) if all(x.isdisjoint(y.variables) for y in divisors)]
        over = max(choices, key=self._count, default=frozenset[Var]())
        inner = [x for x in factors if not over.isdisjoint(x.variables)]
        own = [var for var in self._domains if var not in over and any(var in x.variables for x in inner)]
        shapes = [read_tensor(read).shape for x in inner for read in reads_in(x)]
        largest = max(map(guess_size, shapes), default=0)
        is_small = largest and self._count(own) <= max(largest // _MANY_TERMS, guess_size(shape))
        may_grow = all(outgrows((self._domains[var].extent for var in own), x) for x in (*shapes, shape))
        if self._count(over) < _MANY_TERMS or not is_small or may_grow:
            return flow, self._domains
        if (key := self._key(over, factors)) not in self._made:
            axes = {var: new_axis(var.name, dom, AxisKind.REDUCE) for var, dom in self._domains.items() if var in over}
            term = with_values(reduce(operator.mul, inner), {var: axis.var for var, axis in axes.items()})
            extents = {var: self._domains[var].extent for var in own}
            self._made[key] = stage_over(extents, [reduction.sum(term, axis=[*axes.values()])], name)[0]
        value = reduce(operator.mul, [x for x in factors if over.isdisjoint(x.variables)], self._made[key](*own))
        rest = {var: dom for var, dom in self._domains.items() if var not in over}
        has_terms = simplify(conjoin(dom.extent > 0 for var, dom in self._domains.items() if var in over), Facts())
        return Flow(has_terms, reduce(operator.truediv, divisors, value)), rest

    @property
    def _is_a_box(self) -> bool:
        extents = (dom.extent for dom in self._domains.values() if dom.min is ZERO)
        return sum(not x.reads and x.variables.isdisjoint(self._domains) for x in extents) == len(self._domains)

    def _count(self, variables: Collection[Var]) -> int:
        return guess_size([self._domains[var].extent for var in variables])

    @staticmethod
    def _key(over: frozenset[Var], factors: list[Expr]) -> tuple[frozenset[Var], tuple[int, ...]]:
        return over, tuple(sorted(id(x) for x in factors if not over.isdisjoint(x.variables)))


def _factors(value: Expr) -> tuple[list[Expr], list[Expr]]:
    """Split a value into factors and divisors. A later quotient stays whole, as it may keep them in range."""
    factors, divisors, stack = list[Expr](), list[Expr](), [(value, True)]
    while stack:
        match stack.pop():
            case Mul(a, b), is_first if len(factors) + len(stack) < _MOST_FACTORS:
                stack += [(b, False), (a, is_first)]
            case Div(a, b), True:
                divisors.insert(0, b)
                stack.append((a, True))
            case x, _:
                factors.append(x)
    return factors, divisors
