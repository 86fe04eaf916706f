"""Activations, and the fully connected layer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tex.dtype import FLOAT32, FLOAT64
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.expr import Expr, Max, binary, cast
from tex.tir.intrinsics import erf, exp, if_then_else, log, tanh
from tex.tir.reduction import Reducer, max, sum
from tex.topi.elementwise import each
from tex.topi.linear import nn_matmul
from tex.topi.operands import check_choice, check_layout, check_shape, check_tensor, declare, dimension_of, working_type
from tex.topi.tag import BROADCAST


def relu(x: Tensor) -> Tensor:
    return each("relu", lambda value: binary(Max, value, cast(0, x.dtype)), x)


def leaky_relu(x: Tensor, alpha: Any) -> Tensor:
    return each("leaky_relu", lambda value: if_then_else(value > 0, value, value * cast(alpha, x.dtype)), x)


def prelu(x: Tensor, slope: Tensor, axis: int = 1) -> Tensor:
    """`leaky_relu`, with a slope for each channel along `axis`."""
    check_tensor("prelu", x)
    check_shape("prelu", slope, [x.shape[n := dimension_of(x, axis)]])
    return declare(x.shape, lambda *i: if_then_else(x(*i) > 0, x(*i), x(*i) * slope(i[n])), "T_prelu", BROADCAST)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """x Φ(x), where Φ is the normal distribution function; or its approximation by "tanh"."""
    dtype = working_type("gelu", x)
    check_choice("approximation", approximate, ["none", "tanh"])

    def element(value: Expr) -> Expr:
        v = value.astype(dtype)
        odd = (
            erf(v * math.sqrt(0.5))
            if approximate == "none"
            else tanh((v + 0.044715 * v * v * v) * math.sqrt(2 / math.pi))
        )
        return (0.5 * v * (1 + odd)).astype(x.dtype)

    return each("gelu", element, x)


def _scale_shift(layout: str) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    def scale_shift(Input: Tensor, Scale: Tensor, Shift: Tensor) -> Tensor:
        """Multiply each channel by a number, and add another."""
        channels, n = check_layout("scale_shift", Input, layout, layout)["C"], layout.index("C")
        check_shape("scale_shift", Scale, [channels])
        check_shape("scale_shift", Shift, [channels])
        return declare(Input.shape, lambda *i: Input(*i) * Scale(i[n]) + Shift(i[n]), "ScaleShift", BROADCAST)

    return scale_shift


scale_shift_nchw, scale_shift_nhwc = _scale_shift("NCHW"), _scale_shift("NHWC")


def dense(data: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: str | None = None) -> Tensor:
    """`data` is [batch, inputs] and `weight` is [outputs, inputs]. The schedules of `matmul` take it."""
    return nn_matmul(data, weight, bias, out_dtype, transpose_b=True)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    _, powers, total = _exponentials(x, axis)
    return declare(x.shape, lambda *i: _like(x, powers(*i) / total(*i)), "T_softmax_norm", "softmax_output")


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    gap, _, total = _exponentials(x, axis)
    return declare(x.shape, lambda *i: _like(x, gap(*i) - log(total(*i))), "T_log_softmax", "log_softmax_output")


def _exponentials(x: Tensor, axis: int) -> tuple[Callable[..., Expr], Tensor, Callable[..., Expr]]:
    """Each element less its row's largest; the exponential of that, which cannot overflow; and its row's sum of those.

    They have at least 32 bits of float. A sum of halves would stop growing, and a difference of integers would wrap.
    """
    largest = _of_each_row(max, x, axis, "T_softmax_maxelem")
    dtype = FLOAT64 if x.dtype.element is FLOAT64 else FLOAT32

    def gap(*i: Expr) -> Expr:
        return x(*i).astype(dtype) - largest(*i).astype(dtype)

    powers = declare(x.shape, lambda *i: exp(gap(*i)), "T_softmax_exp")
    return gap, powers, _of_each_row(sum, powers, axis, "T_softmax_expsum")


def _like(x: Tensor, value: Expr) -> Expr:
    return value.astype(x.dtype) if x.dtype.is_float else value


def _of_each_row(reducer: Reducer, x: Tensor, axis: int, name: str) -> Callable[..., Expr]:
    """Reduce along `axis`. The function returned takes the indices of an element, and reads its row's result."""
    check_tensor("softmax", x)
    n = dimension_of(x, axis)
    k = reduce_axis((0, x.shape[n]), "k")
    rows = compute(x.shape[:n] + x.shape[n + 1 :], lambda *i: reducer(x(*i[:n], k, *i[n:]), axis=k), name)
    return lambda *i: rows(*i[:n], *i[n + 1 :])
