"""Activations, and the fully connected layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tex.dtype import promote
from tex.te.declare import compute
from tex.te.tensor import Tensor
from tex.tir.expr import Expr
from tex.topi.ops.elementwise import each, rounded_once
from tex.topi.ops.linear import nn_matmul
from tex.topi.ops.nn import activations
from tex.topi.ops.operands import (
    check_layout,
    check_shape,
    check_tensor,
    dimension_of,
    wide_type,
    without_rewritten_layouts,
    working_type,
)
from tex.topi.tag import BROADCAST


def relu(x: Tensor) -> Tensor:
    """Replace each negative element by 0.

    Args:
        x: the tensor.
    """
    return each("relu", activations.relu, x)


def leaky_relu(x: Tensor, alpha: Any) -> Tensor:
    """Scale each negative element.

    Args:
        x: the tensor.
        alpha: the factor.
    """
    return each("leaky_relu", rounded_once(lambda value: activations.leaky_relu(value, alpha=alpha)), x)


def prelu(x: Tensor, slope: Tensor, axis: int = 1) -> Tensor:
    """Scale each negative element by a factor of its channel's.

    Args:
        x: the tensor.
        slope: a vector with the factor of each channel.
        axis: the dimension of the channels.
    """
    check_tensor("prelu", x)
    check_shape("prelu", slope, [x.shape[n := dimension_of(x, axis)]])
    dtype = promote(x.dtype, slope.dtype)
    return compute(
        x.shape, lambda *i: activations.leaky_relu(x(*i).astype(dtype), alpha=slope(i[n])), "T_prelu", BROADCAST
    )


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """Compute x Φ(x) of each element, where Φ is the normal distribution function.

    Args:
        x: the tensor.
        approximate: "none", or "tanh" for the approximation by that function.
    """
    working_type("gelu", x)
    return each("gelu", rounded_once(lambda value: activations.gelu(value, approximate=approximate)), x)


def _scale_shift(layout: str) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    def scale_shift(Input: Tensor, Scale: Tensor, Shift: Tensor) -> Tensor:
        """Multiply each channel by a number, and add another.

        Args:
            Input: the image.
            Scale: a vector with each channel's factor.
            Shift: a vector with what is added to each.
        """
        channels, n = check_layout("scale_shift", Input, layout, layout)["C"], layout.index("C")
        check_shape("scale_shift", Scale, [channels])
        check_shape("scale_shift", Shift, [channels])
        dtype = promote(Input.dtype, promote(Scale.dtype, Shift.dtype))

        def element(*i: Expr) -> Expr:
            return (Input(*i).astype(wide_type(dtype)) * Scale(i[n]) + Shift(i[n])).astype(dtype)

        return compute(Input.shape, element, "ScaleShift", BROADCAST)

    return scale_shift


scale_shift_nchw, scale_shift_nhwc = _scale_shift("NCHW"), _scale_shift("NHWC")


@without_rewritten_layouts
def dense(data: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: str | None = None) -> Tensor:
    """Apply a fully connected layer, which the schedules of `matmul` take.

    Args:
        data: [..., batch, inputs].
        weight: [..., outputs, inputs].
        bias: a vector that is added to each row of the result.
        out_dtype: the type of the sums and of the result.
    """
    return nn_matmul(data, weight, bias, out_dtype, transpose_b=True)
