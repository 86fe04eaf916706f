"""Softmax and its logarithms. Each row's largest element is taken out first, so that no exponential overflows."""

from __future__ import annotations

from typing import Any

from tex.dtype import FLOAT32, DType
from tex.te.declare import compute
from tex.te.stops import stop_gradient
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import exp, if_then_else, isfinite, log1p
from tex.tir.api.reduction import max, sum
from tex.tir.expr import Expr
from tex.topi.ops.operands import check_tensor, dimension_of, wide_type
from tex.topi.ops.statistics import Rows, Rule, rows_of


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """Turn each row into positive shares that add up to 1: exp(x) / sum(exp(x)).

    Args:
        x: the tensor.
        axis: the dimension along which the results are normalized.
    """
    rows, shifted, dtype = _minus_row_max("softmax", x, axis)
    powers = compute(x.shape, lambda *i: exp(shifted(*i)), "T_softmax_exp")
    total = rows.broadcast(rows.reduce(sum, "expsum", powers))
    return compute(x.shape, lambda *i: (powers(*i) / total(*i)).astype(dtype), "T_softmax_norm", "softmax_output")


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """Compute the logarithm of `softmax`, which stays accurate where that is tiny.

    Args:
        x: the tensor.
        axis: the dimension along which the results are normalized.
    """
    rows, shifted, dtype = _minus_row_max("log_softmax", x, axis)
    excess = rows.broadcast(_log_of_total(rows, shifted))
    return compute(x.shape, lambda *i: (shifted(*i) - excess(*i)).astype(dtype), "T_log_softmax", "log_softmax_output")


def logsumexp(data: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    """Compute log(sum(exp(data))) over some dimensions, with no overflow.

    Args:
        data: the tensor.
        axis: a dimension, a list of them, or None for all. A negative one counts from the end.
        keepdims: whether the reduced dimensions stay, with an extent of 1.
    """
    rows, x = rows_of("logsumexp", data, axis)
    peak = stop_gradient(rows.reduce(max, "maxelem", x))
    shift = rows.each("shift", lambda *row: if_then_else(isfinite(peak(*row)), peak(*row), 0))
    excess = _log_of_total(rows, lambda *i: x(*i) - rows.broadcast(shift)(*i))
    return rows.result(lambda *row: shift(*row) + excess(*row), data.dtype, keepdims)


def _minus_row_max(name: str, x: Tensor, axis: int) -> tuple[Rows, Rule, DType]:
    """Return the rows, each element less its row's largest, and the type of the result."""
    check_tensor(name, x)
    rows = Rows(name, x.shape, [dimension_of(x, axis)])
    peak = rows.broadcast(stop_gradient(rows.reduce(max, "maxelem", x)))
    if x.dtype.is_float:
        return rows, lambda *i: x(*i).astype(wide_type(x.dtype)) - peak(*i), x.dtype
    unsigned = f"uint{x.dtype.bits}"  # which holds the distance between any two integers
    return rows, lambda *i: -(peak(*i).astype(unsigned) - x(*i).astype(unsigned)).astype(FLOAT32), FLOAT32


def _log_of_total(rows: Rows, shifted: Rule) -> Tensor:
    """Compute log(sum(exp(shifted))).

    A peak adds 1 to the sum, which is counted apart, or it would swamp the tiny terms.
    """

    def beyond_one(*i: Expr) -> Expr:
        return exp(shifted(*i)) - shifted(*i).equal(0).astype(shifted(*i).dtype)

    rest = rows.reduce(sum, "expsum", beyond_one)
    peaks = rows.reduce(sum, "peaks", lambda *i: shifted(*i).equal(0).astype(rest.dtype))
    return rows.each("log", lambda *row: log1p(peaks(*row) - 1 + rest(*row)))
