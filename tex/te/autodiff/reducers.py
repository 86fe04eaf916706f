"""The gradient of each term of a reduction, and of its init, from that of its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tex.arith.extremes import highest
from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.dtype import INT64
from tex.errors import ExpressionError
from tex.te.autodiff.derivatives import only_where
from tex.te.autodiff.stages import stage_like
from tex.te.tensor import ComputeOp
from tex.tir import expr as e
from tex.tir.api import reduction
from tex.tir.api.intrinsics import if_then_else, isnan, max_value
from tex.tir.expr import CommReducer, Expr, Reduce, Var, const


def through_reduction(op: ComputeOp, part: int, grad: Expr) -> tuple[Expr, Expr]:
    """Return the gradients of a reduction's term and of its init.

    `grad` is that of output `part`, at the axes of `op`. The first result may use its reduce axes too.
    """
    whole = op.body[part]
    assert isinstance(whole, Reduce)
    combiner = whole.combiner
    result, operands = combiner.result[part], {id(combiner.lhs[part]), id(combiner.rhs[part])}
    chosen = result.children[1:] if isinstance(result, e.Select) else result.children
    if {*map(id, chosen)} == operands:
        match result:
            case e.Add():
                return grad, grad
            case e.Mul():
                return _through_product(op, whole, grad)
            case e.Min() | e.Max() | e.Select():
                place = _place(whole)
                winner = _winner(op, whole, place)
                return only_where(winner.equal(place), grad), only_where(winner < 0, grad)
    raise ExpressionError(
        f"the derivative of the reducer {combiner.name} is not known",
        at=op.span,
        why="those of a sum, a product and a choice of one term are",
        fix=f"write {op.name} with those, or make it a tex.Custom with a bprop",
        kind="no-gradient",
    )


def _through_product(op: ComputeOp, whole: Reduce, grad: Expr) -> tuple[Expr, Expr]:
    """Give each factor the product of the others. Dividing it out of the result would fail at a zero."""
    term, one = whole.source[whole.value_index], const(1, whole.dtype)

    def reduced(name: str, reducer: Callable[..., Any], value: Expr) -> Expr:
        body = reducer(value, axis=list(whole.axis), where=whole.condition)
        return stage_like(op, [body], name)[0](*op.axis)

    product = reduction.comm_reducer(lambda a, b: a * b, lambda dtype: const(1, dtype), "prod")
    rest = reduced("nonzero", product, if_then_else(term.equal(0), one, term))
    zeros = reduced("zeros", reduction.sum, term.equal(0).astype("int32"))
    others = if_then_else(term.equal(0), only_where(zeros.equal(1), rest), only_where(zeros.equal(0), rest / term))
    init = whole.init[whole.value_index] if whole.init else one
    return grad * init * others, grad * only_where(zeros.equal(0), rest)


def _place(whole: Reduce) -> Expr:
    """Number the terms of a reduction, in the order of its loops."""
    place: Expr = const(0, INT64)
    facts = Facts()
    for axis in whole.axis:  # whose extent may depend on those before it
        most = highest(Poly.of(axis.dom.extent), facts.loops.keys(), facts).expr()
        place, facts = place * most + (axis.var - axis.dom.min), facts.within(axis.var, *axis.dom)
    is_narrow = whole.dtype.bits <= 32 and not any(axis.dom.extent.reads for axis in whole.axis[1:])
    return place.astype("int32" if is_narrow else INT64)


def _winner(op: ComputeOp, whole: Reduce, place: Expr) -> Expr:
    """Find the place of the chosen term, or -1 for the init. Of equal extremes, it is the first.

    To compare each term with the result instead would miss one that is rounded otherwise when it is computed again.
    """
    old, part = whole.combiner, whole.value_index
    left, right, a, b = Var("x", place.dtype), Var("y", place.dtype), old.lhs[part], old.rhs[part]
    if isinstance(result := old.result[part], e.Select):
        kind, keeps_left = CommReducer, result.condition if result.true_value is a else e.negate(result.condition)
    else:
        beats, ties = a > b if isinstance(result, e.Max) else a < b, a.equal(b) | isnan(a)
        kind, keeps_left = reduction.AnyOrder, beats | (isnan(a) & ~isnan(b)) | (ties & (left < right))
    results = *old.result, if_then_else(keeps_left, left, right)
    combiner = kind(
        old.name, (*old.lhs, left), (*old.rhs, right), results, (*old.identity_element, max_value(place.dtype))
    )
    init: Sequence[Expr] = (*whole.init, const(-1, place.dtype)) if whole.init else ()
    body = [
        Reduce(combiner, (*whole.source, place), whole.axis, whole.condition, tuple(init), n)
        for n in range(len(results))
    ]
    return stage_like(op, body, "winner")[-1](*op.axis)
