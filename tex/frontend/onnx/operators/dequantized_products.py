"""MatMul, Gemm and Conv. If both operands are dequantized, as in a file of the QDQ form, they multiply the bytes.

MatMul(DequantizeLinear(a, s), DequantizeLinear(b, t))    =>    MatMulInteger(a, b) * (s * t)
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from tex.dtype import FLOAT32, INT8, UINT8
from tex.frontend.onnx.operators import products, windows
from tex.frontend.onnx.operators.integer_products import by_channel, convolve, multiply, scales_of
from tex.frontend.onnx.operators.quantized import DequantizedOp, Quantized
from tex.frontend.onnx.operators.safe_softmax import choosing_last
from tex.frontend.onnx.operators.signatures import Translator, Window
from tex.frontend.onnx.values import in_single_precision, map_elements
from tex.te.tensor import Tensor
from tex.tir.expr import ONE, IntImm
from tex.topi.ops.movement import transpose

_MOST_TERMS = 2**31 // 255**2  # whose sum cannot overflow


def _bytes_under(x: Tensor, terms: Sequence[int], uniform: Sequence[int]) -> Quantized | None:
    """Find the bytes that `x` was dequantized from, if its scale can leave a sum over the dimensions `terms`."""
    if (
        not isinstance(x.op, DequantizedOp)
        or x.op.source.values.dtype not in (INT8, UINT8)
        or x.ndim < 2
        or x.dtype is not FLOAT32
    ):
        return None
    count = math.prod((x.shape[n] for n in terms), start=ONE)
    is_safe = isinstance(count, IntImm) and count.value <= _MOST_TERMS
    return x.op.source if is_safe and x.op.source.is_uniform_along(uniform) else None


def _scaled(total: Tensor, scales: Tensor) -> Tensor:
    return map_elements("dequantize", lambda x, scale: x.astype(FLOAT32) * scale, total, scales)


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """Multiply the bytes themselves, if both operands are dequantized."""
    terms = [-2 if transpose_a else -1], [-1 if transpose_b else -2]
    left, right = (_bytes_under(x, k, k) for x, k in zip((a, b), terms, strict=True))
    if left is None or right is None:
        return products.matmul(a, b, transpose_a, transpose_b)
    left, right = left.moved(transpose) if transpose_a else left, right.moved(transpose) if transpose_b else right
    return _scaled(multiply(left, right), scales_of(left, right))


def conv(x: Tensor, weights: Tensor, bias: Tensor | None = None, *, window: Window, group: int = 1) -> Tensor:
    """Convolve the bytes themselves, if both operands are dequantized."""
    terms = range(1, weights.ndim)
    image, filters = _bytes_under(x, [], range(x.ndim)), _bytes_under(weights, terms, terms)
    if image is None or filters is None:
        return windows.conv(x, weights, bias, window=window, group=group)
    return windows.with_bias(
        _scaled(convolve(image, filters, window, group), by_channel(scales_of(image, filters))), bias
    )


OPERATORS: dict[str, Translator] = {
    "Conv": in_single_precision(conv),
    "Gemm": in_single_precision(partial(products.gemm, multiply=matmul)),
    "MatMul": choosing_last(matmul),
}
