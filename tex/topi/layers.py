"""Activations, and the fully connected layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.expr import Expr, Max, binary, cast
from tex.tir.intrinsics import exp, if_then_else, log
from tex.tir.reduction import Reducer, max, sum
from tex.topi.elementwise import each
from tex.topi.linear import nn_matmul
from tex.topi.operands import check_tensor, dimension_of


def relu(x: Tensor) -> Tensor:
    return each("relu", lambda value: binary(Max, value, cast(0, x.dtype)), x)


def leaky_relu(x: Tensor, alpha: Any) -> Tensor:
    return each("leaky_relu", lambda value: if_then_else(value > 0, value, value * cast(alpha, x.dtype)), x)


def dense(data: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: str | None = None) -> Tensor:
    """`data` is [batch, inputs] and `weight` is [outputs, inputs]. The schedules of `matmul` take it."""
    return nn_matmul(data, weight, bias, out_dtype, transpose_b=True)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """Each row's largest element is subtracted first, so that no exponential overflows."""
    largest = _of_each_row(max, x, axis, "T_softmax_maxelem")
    powers = compute(x.shape, lambda *i: exp(x(*i) - largest(*i)), "T_softmax_exp")
    total = _of_each_row(sum, powers, axis, "T_softmax_expsum")
    result: Tensor = compute(x.shape, lambda *i: powers(*i) / total(*i), "T_softmax_norm", "softmax_output")
    return result


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    largest = _of_each_row(max, x, axis, "T_softmax_maxelem")
    powers = compute(x.shape, lambda *i: exp(x(*i) - largest(*i)), "T_softmax_exp")
    total = _of_each_row(sum, powers, axis, "T_softmax_expsum")
    result: Tensor = compute(
        x.shape, lambda *i: x(*i) - largest(*i) - log(total(*i)), "T_log_softmax", "log_softmax_output"
    )
    return result


def _of_each_row(reducer: Reducer, x: Tensor, axis: int, name: str) -> Callable[..., Expr]:
    """Reduce along `axis`. The function returned takes the indices of an element, and reads its row's result."""
    check_tensor("softmax", x)
    n = dimension_of(x, axis)
    k = reduce_axis((0, x.shape[n]), "k")
    rows = compute(x.shape[:n] + x.shape[n + 1 :], lambda *i: reducer(x(*i[:n], k, *i[n:]), axis=k), name)
    return lambda *i: rows(*i[:n], *i[n + 1 :])
