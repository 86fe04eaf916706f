"""Products and convolutions of quantized bytes.

Processors multiply bytes four at a time, but a byte less its zero point is no byte. So the product is taken of the raw
bytes, and the zero points are taken out afterwards. The sums of constant weights are constants too.

    Σ (a - za) (b - zb)  =  Σ a b  -  za Σ b  -  zb Σ (a - za)
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from tex.dtype import FLOAT32, INT8, INT32, UINT8
from tex.frontend.onnx.operators import products, windows
from tex.frontend.onnx.operators.quantized import Quantized, along, rounded, spread, unless_zero
from tex.frontend.onnx.operators.signatures import Translator, Window
from tex.frontend.onnx.values import map_elements, number_in, require, widened
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.api import reduction
from tex.tir.expr import ONE, Expr, IntImm
from tex.topi.ops.movement import expand_dims, reshape, squeeze, transpose
from tex.topi.ops.nn import convolution
from tex.topi.ops.operands import differ
from tex.topi.ops.padding import pad


def _less(total: Tensor, zero: Tensor, sums: Tensor) -> Tensor:
    return map_elements("less_zero", lambda x, y, z: x - y.astype(INT32) * z, total, zero, sums)


def _sums(x: Tensor, zero: Tensor | None, dimensions: Sequence[int]) -> Tensor:
    """Sum bytes less their zero point over some dimensions, which stay."""
    k = {n: reduce_axis((0, x.shape[n]), f"k{n}") for n in dimensions}

    def rule(*indices: Expr) -> Expr:
        return reduction.sum(x(*(k.get(n, i) for n, i in enumerate(indices))).astype(INT32), axis=[*k.values()])

    sums = compute([1 if n in k else extent for n, extent in enumerate(x.shape)], rule, "T_sums")
    count = math.prod((x.shape[n].astype(INT32) for n in k), start=ONE)
    return sums if zero is None else map_elements("less_zero", lambda y, z: y - z.astype(INT32) * count, sums, zero)


def _check_bytes(*operands: Quantized) -> None:
    for x, _, zero in operands:
        require(x.dtype in (INT8, UINT8), f"it multiplies int8 or uint8, not {x.dtype}")
        require(zero is None or zero.dtype is x.dtype, f"the zero point of {x.name} must be {x.dtype} too")


def multiply(a: Quantized, b: Quantized) -> Tensor:
    """Multiply matrices whose zero points are the same for all terms."""
    _check_bytes(a, b)
    total = products.matmul(a.values, b.values, dtype=INT32)
    if a.zero is not None:
        total = _less(total, a.zero, _sums(b.values, None, [b.values.ndim - 2]))
    return total if b.zero is None else _less(total, b.zero, _sums(a.values, a.zero, [a.values.ndim - 1]))


def _taps_to_a_word(weights: Tensor, group: int, dilation: int) -> int:
    """Count the taps of 0 that fill the rows of a filter to fours, if it has as few channels as a photograph."""
    _, channels, *_, taps = (x.value if isinstance(x, IntImm) else 0 for x in weights.shape)
    return -taps % 4 if channels < 4 and taps > 1 and group == dilation == 1 else 0


def convolve(x: Quantized, w: Quantized, window: Window, group: int) -> Tensor:
    """Convolve an image that has one zero point, with which it is padded, and filters that may each have their own."""
    _check_bytes(x, w)
    _, taps, strides, dilations, before, after = zip(*windows.slides_of(x.values, w.values, window), strict=True)
    nothing, more = [0] * w.values.ndim, _taps_to_a_word(w.values, group, dilations[-1])
    weights = pad(w.values, nothing, [*nothing[1:], more], 0) if more else w.values
    fill = 0 if x.zero is None else number_in(x.zero)
    image = pad(x.values, [0, 0, *before], [0, 0, *after[:-1], after[-1] + more], fill, "pad_temp")
    layout = "NC" + "DHW"[-len(taps) :]
    total = convolution.conv(image, weights, strides, 0, dilations, group, layout, out_dtype="int32")
    if x.zero is not None:
        total = _less(total, x.zero, by_channel(_sums(w.values, None, range(1, w.values.ndim))))
    if w.zero is None:
        return total
    (batch, filters, *sizes), channels = total.shape, w.values.shape[1]
    pixels = _sums(reshape(image, [batch, group, channels, *image.shape[2:]]), x.zero and expand_dims(x.zero, 0), [2])
    k = [reduce_axis((0, count), f"r{n}") for n, count in enumerate(taps)]

    def window_sum(n: Expr, g: Expr, *i: Expr) -> Expr:
        pixel = (y * stride + r * step for y, r, stride, step in zip(i, k, strides, dilations, strict=True))
        return reduction.sum(pixels(n, g, 0, *pixel), axis=k)

    sums = compute([batch, group, *sizes], window_sum, "T_window_sums")
    if group > 1:
        sums = compute(total.shape, lambda n, f, *i, sums=sums: sums(n, f // (filters // group), *i), "T_repeat")
    return _less(total, by_channel(w.zero), sums)


def by_channel(x: Tensor) -> Tensor:
    """Move the numbers of the filters to where the result has its channels."""
    return transpose(x, [1, 0, *range(2, x.ndim)])


def _matrices(values: Tensor, scale: Tensor | None, zero: Tensor | None, summed: int) -> Quantized:
    """Take an operand of a product, whose terms run along the dimension `summed`, -1 or -2. A vector gets another."""
    require(values.ndim, "an operand has no dimensions")
    values, kept = values if values.ndim > 1 else expand_dims(values, -3 - summed), -3 - summed

    def shaped(x: Tensor) -> Tensor:
        if x.ndim < 2:
            return spread(x, values, kept)
        pairs = zip(x.shape[::-1], values.shape[::-1], strict=False)
        fits = (
            x.ndim <= values.ndim
            and x.shape[summed] is ONE
            and not any(m is not ONE and differ(m, n) for m, n in pairs)
        )
        require(fits, f"{x.shape} is not a number for each {'row' if summed == -1 else 'column'} of {values.shape}")
        return expand_dims(x, 0, values.ndim - x.ndim)

    return Quantized(values, *(None if x is None else shaped(x) for x in (scale, unless_zero(zero))))


def _without_new_dimensions(product: Tensor, a: Tensor, b: Tensor) -> Tensor:
    new = [n for n, x in ((-2, a), (-1, b)) if x.ndim == 1]
    return squeeze(product, new) if new else product


def _image(values: Tensor, scale: Tensor | None, zero: Tensor | None) -> Quantized:
    for x in filter(None, (scale, zero)):
        number_in(x)
    return along(values, scale, unless_zero(zero))


def scales_of(a: Quantized, b: Quantized) -> Tensor:
    return map_elements("scales", operator.mul, widened(a.scale), widened(b.scale))


def _requantized(total: Tensor, scales: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Bring sums to a result's scale and zero point. There is one of each, or one for each row of a matrix."""
    result = _matrices(total, scale, zero, -1)
    assert result.scale is not None
    factors = map_elements("factors", operator.truediv, scales, widened(result.scale))

    def rule(x: Expr, factor: Expr, own: Expr | None = None) -> Expr:
        return rounded(x.astype(FLOAT32) * factor, own, zero.dtype)

    return map_elements("requantize", rule, total, factors, *filter(None, [result.zero]))


def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return _without_new_dimensions(multiply(_matrices(a, None, a_zero, -1), _matrices(b, None, b_zero, -2)), a, b)


def q_linear_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    operands = _matrices(a, a_scale, a_zero, -1), _matrices(b, b_scale, b_zero, -2)
    return _without_new_dimensions(_requantized(multiply(*operands), scales_of(*operands), scale, zero), a, b)


def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, *, window: Window, group: int = 1
) -> Tensor:
    return convolve(_image(x, None, x_zero), along(w, None, unless_zero(w_zero)), window, group)


def q_linear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    window: Window,
    group: int = 1,
) -> Tensor:
    image, filters = _image(x, x_scale, x_zero), along(w, w_scale, unless_zero(w_zero))
    _image(x, scale, zero)
    total = windows.with_bias(convolve(image, filters, window, group), bias)
    return _requantized(total, by_channel(scales_of(image, filters)), scale, zero)


OPERATORS: dict[str, Translator] = {
    "ConvInteger": conv_integer,
    "MatMulInteger": matmul_integer,
    "QLinearConv": q_linear_conv,
    "QLinearMatMul": q_linear_matmul,
}
