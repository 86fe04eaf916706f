"""Reductions, the positions of extremes, and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tex.dtype import FLOAT64, INT64
from tex.frontend.onnx.operators.signatures import Int, Ints, Translator
from tex.frontend.onnx.values import converted, in_single_precision, map_elements, require, shape_of
from tex.te.tensor import Tensor
from tex.tir import intrinsics as scalar
from tex.tir.expr import Expr
from tex.topi import cumulative, reductions
from tex.topi.movement import flip, squeeze
from tex.topi.operands import dimension_of, dimensions_of

Reduction = Callable[[Tensor, Ints, bool], Tensor]  # of a tensor over some dimensions, which it may keep


def _over(reduction: Callable[..., Tensor]) -> Reduction:
    """Over no dimensions there is nothing to do, where topi would take them all."""
    return lambda x, dimensions, keep: reduction(x, list(dimensions), keep) if dimensions else x


total, product, largest, least = map(_over, [reductions.sum, reductions.prod, reductions.max, reductions.min])


def mean(x: Tensor, dimensions: Ints, keep: bool) -> Tensor:
    count = math.prod(shape_of(x)[n] for n in dimensions)
    return map_elements("mean", lambda y: scalar.truncdiv(y, count), total(x, dimensions, keep))


def _real(function: Callable[[Expr], Expr], x: Tensor) -> Tensor:
    """A function of floats. Integers are taken as doubles, which hold more of them."""
    return map_elements("finish", function, x if x.dtype.is_float else converted(x, FLOAT64))


def sum_of_squares(x: Tensor, dimensions: Ints, keep: bool) -> Tensor:
    return total(map_elements("square", lambda y: y * y, x), dimensions, keep)


def norm(x: Tensor, dimensions: Ints, keep: bool, p: float) -> Tensor:
    if p == 1:
        return total(map_elements("abs", abs, x), dimensions, keep)
    if p == 2:
        return _real(scalar.sqrt, sum_of_squares(x, dimensions, keep))
    return _real(lambda y: y ** (1 / p), total(_real(lambda y: abs(y) ** p, x), dimensions, keep))


def log_sum_exp(x: Tensor, dimensions: Ints, keep: bool) -> Tensor:
    """The largest element is taken out first, if it is finite, so that no exponential overflows."""
    peak = _real(lambda y: scalar.if_then_else(scalar.isfinite(y), y, 0), largest(x, dimensions, True))
    powers = map_elements("exp", lambda y, top: scalar.exp(y - top), x, peak)
    result = map_elements("log", lambda y, top: scalar.log(y) + top, total(powers, dimensions, True), peak)
    return result if keep else squeeze(result, list(dimensions))


def _operator(reduction: Reduction) -> Translator:
    def translate(x: Tensor, axes: Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        every = [] if noop_with_empty_axes else list(range(x.ndim))
        return reduction(x, dimensions_of(x, axes) or every, bool(keepdims))

    return in_single_precision(translate)


def _position(find: Callable[..., Tensor]) -> Translator:
    def translate(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        require(shape_of(x)[dimension_of(x, axis)], "its axis has no elements")
        return converted(find(x, axis, bool(keepdims), bool(select_last_index)), INT64)

    return translate


def _running(accumulate: Callable[..., Tensor]) -> Translator:
    def translate(x: Tensor, axis: Int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        result = accumulate(flip(x, axis) if reverse else x, axis, exclusive=bool(exclusive))
        return flip(result, axis) if reverse else result

    return in_single_precision(translate)


OPERATORS: dict[str, Translator] = {
    "ArgMax": _position(reductions.argmax),
    "ArgMin": _position(reductions.argmin),
    "CumProd": _running(cumulative.cumprod),
    "CumSum": _running(cumulative.cumsum),
    "ReduceL1": _operator(partial(norm, p=1)),
    "ReduceL2": _operator(partial(norm, p=2)),
    "ReduceLogSum": _operator(lambda *how: _real(scalar.log, total(*how))),
    "ReduceLogSumExp": _operator(log_sum_exp),
    "ReduceMax": _operator(largest),
    "ReduceMean": _operator(mean),
    "ReduceMin": _operator(least),
    "ReduceProd": _operator(product),
    "ReduceSum": _operator(total),
    "ReduceSumSquare": _operator(sum_of_squares),
}
