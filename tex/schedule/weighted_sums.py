"""The factors of a sum's term, sorted by whether they vary along an axis.

sum(P[i, j] * (H[j, c] / L[j]) if j <= i else 0)      along c:  H[j, c];   the rest:  P[i, j] / L[j], where j <= i

Along the reduce axis, the rest can wait for the result, which is what `factor_out` does. Along the result's columns it
is a *weight*, which tensor cores take from registers.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator
from functools import reduce
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.dtype import FLOAT32, HALVES
from tex.schedule.analysis.reads import unproved_tensors
from tex.schedule.matrices import narrowed, on_own_axes, without_round_trips
from tex.te.tensor import ComputeOp, Operation, read_tensor
from tex.tir.api.reduction import plain_reducer
from tex.tir.axis import IterVar
from tex.tir.expr import Add, Div, Expr, Mul, ProducerLoad, Reduce, Select, Var, const, fold
from tex.tir.queries.conditions import conjoin, conjuncts

_Step = tuple[Callable[[Expr, Expr], Expr], Expr]  # a multiplication or a division, and what by


class Factors(NamedTuple):
    """A term: the product of the `varying` factors and of the `rest`, where its `conditions` hold."""

    varying: list[Expr]
    rest: list[_Step]
    conditions: list[Expr]

    def scaled(self, x: Expr) -> Expr:
        return reduce(lambda total, step: step[0](total, step[1]), self.rest, x)


def factors_of(whole: Reduce | None, along: Collection[Var]) -> Factors | None:
    """Sort the factors of a plain sum of floats. Return None for any other reduction."""
    if whole is None or plain_reducer(whole.combiner) is not Add or not whole.dtype.is_float:
        return None
    term, conditions, zero = without_round_trips(whole.source[0]), conjuncts(whole.condition), const(0, whole.dtype)
    while isinstance(term, Select) and term.false_value is zero:
        conditions += conjuncts(term.condition)
        term = term.true_value

    def steps(x: Expr) -> Iterator[_Step]:
        if isinstance(x, Mul) and not x.variables.isdisjoint(along):
            yield from (step for part in (x.a, x.b) for step in steps(part))
        elif isinstance(x, Div) and not x.variables.isdisjoint(along) and x.b.variables.isdisjoint(along):
            yield from (*steps(x.a), (operator.truediv, x.b))
        else:
            yield operator.mul, x

    found = list(steps(term))
    varying = [x for _, x in found if not x.variables.isdisjoint(along)]
    rest = sorted((x for x in found if x[1].variables.isdisjoint(along)), key=lambda x: x[0] is not operator.mul)
    return Factors(varying, rest, conditions) if whole.combiner.identity_element[0] is zero else None


def half_read(x: Expr) -> ProducerLoad | None:
    """Find the element of a tensor of halves that a float32 value widens."""
    read = narrowed(x)
    return read if x.dtype is FLOAT32 and isinstance(read, ProducerLoad) and read.dtype in HALVES else None


class WeightedSum(NamedTuple):
    """The sum of `weight * read` where some `conditions` hold. The weight has the read's type, or else float32."""

    weight: Expr
    read: ProducerLoad
    conditions: list[Expr]


def weighted_sum(op: ComputeOp, columns: IterVar) -> WeightedSum | None:
    """Find the read of halves that varies along `columns`, if all the rest of the term does not."""
    found = factors_of(op.reduction, [columns.var])
    if found is None or op.reduction is None or op.reduction.init or len(found.varying) != 1:
        return None
    if (read := half_read(found.varying[0])) is None or any(columns.var in x.variables for x in found.conditions):
        return None
    has_factor = bool(found.rest) and found.rest[0][0] is operator.mul
    weight = found._replace(rest=found.rest[has_factor:]).scaled(found.rest[0][1] if has_factor else const(1, FLOAT32))
    return WeightedSum(narrowed(weight) if narrowed(weight).dtype is read.dtype else weight, read, found.conditions)


def factored(op: ComputeOp, name: str) -> tuple[Operation, Expr] | None:
    """Make the sum of just what varies from term to term, and the rule that gives it the rest."""
    terms, whole = [axis.var for axis in op.reduce_axis], op.reduction
    if whole is None or (found := factors_of(whole, terms)) is None or not found.varying:
        return None
    inner = [x for x in found.conditions if not x.variables.isdisjoint(terms)]
    if found.rest and (
        inner or not all(Facts().proves_less(Poly.number(0), Poly.of(x.dom.extent)) for x in op.reduce_axis)
    ):
        return None  # with no terms it must be 0, whatever the rest is
    outer = conjoin(x for x in found.conditions if x.variables.isdisjoint(terms))
    bare = whole.replace(source=(reduce(operator.mul, found.varying),), condition=conjoin(inner), init=())
    if unproved_tensors(ComputeOp(name, op.axis, [bare])) - unproved_tensors(op):
        return None  # a condition guards a read
    sums = on_own_axes(ComputeOp(name, op.axis, [bare]))
    total = reduce(operator.add, whole.init, fold(Select(outer, found.scaled(sums), const(0, whole.dtype))))
    return read_tensor(sums).op, total
