"""Layers that declare their own weights, and name them after the layer: "conv0" has "conv0_weight"."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tex.relay.expr import Expr, Var
from tex.relay.operator import Operator
from tex.relay.operators import convolutions, layers


def _declared(name: str, **weights: Expr | None) -> list[Expr]:
    return [Var(f"{name}_{role}") if given is None else given for role, given in weights.items()]


def _with_weight(convolution: Operator) -> Callable[..., Any]:
    def layer(data: Expr, weight: Expr | None = None, *, name: str = "conv", **options: Any) -> Any:
        return convolution(data, *_declared(name, weight=weight), **options)

    return layer


conv2d, conv3d = _with_weight(convolutions.conv2d), _with_weight(convolutions.conv3d)
conv2d_transpose = _with_weight(convolutions.conv2d_transpose)


def batch_norm_infer(
    data: Expr,
    gamma: Expr | None = None,
    beta: Expr | None = None,
    moving_mean: Expr | None = None,
    moving_var: Expr | None = None,
    *,
    name: str = "bn",
    **options: Any,
) -> Any:
    weights = _declared(name, gamma=gamma, beta=beta, moving_mean=moving_mean, moving_var=moving_var)
    return layers.batch_norm(data, *weights, **options)[0]


def dense_add_bias(
    data: Expr,
    weight: Expr | None = None,
    bias: Expr | None = None,
    units: int | None = None,
    *,
    name: str = "fc",
    **options: Any,
) -> Any:
    weight, bias = _declared(name, weight=weight, bias=bias)
    return layers.bias_add(layers.dense(data, weight, units, **options), bias, axis=-1)


def conv_kernel_layout(data_layout: str, is_depthwise: bool = False) -> str:
    return "OIHW" if data_layout == "NCHW" else "HWOI" if is_depthwise else "HWIO"
