"""Take out of a sum what keeps it from being the plain product of two operands.

sum(A[i, k] * B[j, k] * 0.125, init=C[i, j])    =>    sum(A[i, k] * B[j, k]) * 0.125 + C[i, j]

A constant comes out of an operand too, but only where the product cannot overflow without it.
"""

from __future__ import annotations

import operator
from functools import reduce
from typing import NamedTuple

from tex.dtype import FLOAT16
from tex.tir.api.reduction import plain_reducer
from tex.tir.expr import Add, Cast, Const, Expr, Mul, Reduce, Select, const

_LARGEST_SCALE = 2.0**16  # and the inverse of the least


class BareSum(NamedTuple):
    """A reduction, and what is left to do to it."""

    whole: Reduce
    scales: tuple[Expr, ...] = ()
    init: tuple[Expr, ...] = ()

    def finished(self, total: Expr) -> Expr:
        return reduce(operator.add, self.init, reduce(operator.mul, self.scales, total))


def bare_sum(whole: Reduce) -> BareSum:
    (term,), (zero,) = whole.source, whole.combiner.identity_element
    if plain_reducer(whole.combiner) is not Add or zero is not const(0, term.dtype):
        return BareSum(whole)
    term, scales = _without_scale(term)
    if isinstance(term, Mul):
        (a, of_a), (b, of_b) = _without_scale(term.a), _without_scale(term.b)
        if term.dtype.is_integer or (_is_float16(a) and _is_float16(b)):
            term, scales = Mul(a, b), (*of_a, *of_b, *scales)
    return BareSum(whole.replace(source=(term,), init=()), scales, whole.init)


def _without_scale(x: Expr) -> tuple[Expr, tuple[Expr, ...]]:
    match x:
        case Mul(rest, Const() as c) | Mul(Const() as c, rest) if 1 / _LARGEST_SCALE <= abs(c.value) <= _LARGEST_SCALE:
            return rest, (c,)
    return x, ()


def _is_float16(x: Expr) -> bool:
    """Tell whether a value is a widened float16, or padding beside one."""
    if isinstance(x, Select):
        return _is_float16(x.true_value) and x.false_value is const(0, x.dtype)
    return isinstance(x, Cast) and x.value.dtype is FLOAT16
