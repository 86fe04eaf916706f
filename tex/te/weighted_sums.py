"""Recognise a sum of weights times the elements of a tensor of halves, which is what tensor cores take from registers.

sum(exp(S[i, j]) * V[j, c] * 0.5)        weight: exp(S[i, j]) * 0.5        read: V[j, c]
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from tex.dtype import BFLOAT16, FLOAT32, HALVES
from tex.te.tensor import ComputeOp
from tex.tir.api.reduction import plain_reducer
from tex.tir.axis import IterVar
from tex.tir.expr import Add, Cast, Expr, Mul, ProducerLoad, Var, const


class WeightedSum(NamedTuple):
    """The two factors of a term. The weight has the type of the read, or else it is float32."""

    weight: Expr
    read: ProducerLoad


def weighted_sum(op: ComputeOp, columns: IterVar) -> WeightedSum | str:
    """Find the read that varies along `columns` and the weight that does not, or say why there are none."""
    whole = op.reduction
    if whole is None or plain_reducer(whole.combiner) is not Add or whole.init or whole.dtype is not FLOAT32:
        return "it is no sum of float32, from 0"
    factors = list(_factors(whole.source[0], columns.var))
    match [x for x in factors if columns.var in x.variables]:
        case [Cast(_, ProducerLoad() as read)] if read.dtype in HALVES and whole.combiner.identity_element[0] is _ZERO:
            weight = reduce(operator.mul, [x for x in factors if columns.var not in x.variables] or [const(1, FLOAT32)])
        case _:
            return f"its term has no single factor along {columns.name} that is an element of a tensor of halves"
    if isinstance(weight, Cast) and weight.value.dtype is read.dtype:
        return WeightedSum(weight.value, read)
    if read.dtype is BFLOAT16:
        return WeightedSum(weight, read)
    return f"its weight `{weight}` may lie outside the range of {read.dtype}"


_ZERO = const(0, FLOAT32)


def _factors(x: Expr, along: Var) -> Iterator[Expr]:
    if isinstance(x, Mul) and along in x.variables:
        yield from _factors(x.a, along)
        yield from _factors(x.b, along)
    else:
        yield x
