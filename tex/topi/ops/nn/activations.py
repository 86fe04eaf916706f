"""Activation functions, on one element. `layers.py` and the importers apply them to tensors, through `rounded_once`."""

from __future__ import annotations

import math
from typing import Any

from tex.tir.api.intrinsics import erf, exp, if_then_else, log1p, sigmoid, tanh
from tex.tir.expr import Expr, Max, binary, call_math, cast
from tex.topi.ops.operands import check_choice, clamp


def expm1(x: Expr) -> Expr:
    """Compute exp(x) - 1, which does not cancel near 0."""
    return call_math("expm1", x)


def relu(x: Expr) -> Expr:
    return binary(Max, x, cast(0, x.dtype))


def leaky_relu(x: Expr, *, alpha: Any = 0.01) -> Expr:
    return if_then_else(x > 0, x, x * cast(alpha, x.dtype))


def thresholded_relu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return if_then_else(x > alpha, x, 0)


def elu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return if_then_else(x > 0, x, alpha * expm1(x))


def celu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return if_then_else(x > 0, x, alpha * expm1(x / alpha))


def selu(x: Expr, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Expr:
    return gamma * elu(x, alpha=alpha)


def gelu(x: Expr, *, approximate: str = "none") -> Expr:
    check_choice("approximation", approximate, ["none", "tanh"])
    if approximate == "none":
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
    return 0.5 * x * (1 + tanh((x + 0.044715 * x * x * x) * math.sqrt(2 / math.pi)))


def softplus(x: Expr) -> Expr:
    """Compute log(1 + exp(x)), whose exponential cannot overflow."""
    return if_then_else(x > 0, x, 0) + log1p(exp(if_then_else(x > 0, -x, x)))


def softsign(x: Expr) -> Expr:
    return x / (1 + abs(x))


def mish(x: Expr) -> Expr:
    return x * tanh(softplus(x))


def swish(x: Expr, *, alpha: float = 1.0) -> Expr:
    return x * sigmoid(alpha * x)


def hard_sigmoid(x: Expr, *, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return clamp(alpha * x + beta, 0, 1)


def hard_swish(x: Expr) -> Expr:
    return x * clamp(x + 3, 0, 6) / 6
