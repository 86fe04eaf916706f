"""Normalizations, and softmax with its kin."""

from __future__ import annotations

from collections.abc import Callable

from tex.frontend.onnx.operators.movement import flatten, reshaped
from tex.frontend.onnx.operators.signatures import Ints, Translator
from tex.frontend.onnx.protos import dtype_of
from tex.frontend.onnx.sizes import are_equal
from tex.frontend.onnx.values import converted, in_single_precision, map_elements, require, shape_of
from tex.te.declare import compute
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import if_then_else, rsqrt, sqrt
from tex.topi.ops.indexing import one_hot
from tex.topi.ops.joining import repeat
from tex.topi.ops.movement import flip
from tex.topi.ops.nn import normalization
from tex.topi.ops.nn.exponentials import log_softmax, softmax
from tex.topi.ops.operands import dimension_of
from tex.topi.ops.reductions import argmax
from tex.topi.ops.statistics import norm, rows_of


def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Tensor]:
    """Normalize each channel. Where `spatial` is 0 the statistics have another shape, which is refused."""
    training, rate = bool(training_mode), 1 - momentum if training_mode else None
    results = normalization.batch_norm(x, scale, bias, mean, variance, 1, epsilon, training=training, momentum=rate)
    return results if training else results[:1]


def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return normalization.instance_norm(x, scale, bias, list(range(2, x.ndim)), epsilon, channel_axis=1)


def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, opset: int
) -> Tensor:
    """Normalize groups of channels. Before opset 21, `scale` and `bias` have a value for each group."""
    if opset < 21:
        scale, bias = (repeat(y, shape_of(x)[1] // num_groups, 0) for y in (scale, bias))
    return normalization.group_norm(_stashed(x, stash_type), scale, bias, num_groups, 1, [*range(2, x.ndim)], epsilon)


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """Convert `x` to the type that its statistics are asked for in, if that is wider."""
    dtype = dtype_of(stash_type, "its stash")
    return converted(x, dtype) if dtype.is_float and dtype.bits > x.dtype.bits else x


def _affine(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    operands = [x, scale] if bias is None else [x, scale, bias]
    result = map_elements("affine", lambda y, factor, *shift: sum(shift, y * factor), *operands)
    require(are_equal(shape_of(result), shape_of(x)), f"its scale or its bias does not broadcast to {x.shape}")
    return result


def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> list[Tensor]:
    """Normalize each row. The further results are each row's mean and the reciprocal of its deviation."""
    x, axes = _stashed(x, stash_type), list(range(dimension_of(x, axis), x.ndim))
    result = _affine(normalization.layer_norm(x, None, None, axes, epsilon), scale, bias)
    if outputs == 1:
        return [result]
    rows, elements = rows_of("statistics", x, axes)
    mean, _, variance = rows.moments(elements)
    statistics = mean, lambda *row: rsqrt(variance(*row) + epsilon)
    return [result, *(rows.result(y, dtype_of(stash_type, "its stash"), True) for y in statistics)]


def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    axes = list(range(dimension_of(x, axis), x.ndim))
    return _affine(normalization.rms_norm(_stashed(x, stash_type), None, axes, epsilon), scale, None)


def mean_variance_normalization(x: Tensor, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    """Standardize by distances from the mean. Most opsets use E[x²] - E[x]², which a large mean ruins."""
    rows, elements = rows_of("standardize", x, list(axes) or None)
    _, distance, variance = rows.moments(elements)
    return compute(x.shape, lambda *i: distance(*i) / (sqrt(rows.broadcast(variance)(*i)) + epsilon), "T_standardize")


def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    lengths = norm(x, axis, True, p)
    return map_elements("normalize", lambda y, length: y / if_then_else(length.equal(0), 1, length), x, lengths)


def lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    """Normalize across channels. A window of even size has more after its centre, where topi's has more before."""
    result = normalization.lrn(x if size % 2 else flip(x, 1), size, 1, alpha, beta, bias)
    return result if size % 2 else flip(result, 1)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return one_hot(argmax(x, axis), 1, 0, x.shape[axis], axis, x.dtype)


def _by_rows(function: Callable[[Tensor, int], Tensor]) -> Translator:
    def translate(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        """Apply the function to each row. Before opset 13, that is all the dimensions from `axis` on."""
        n = dimension_of(x, (-1 if opset >= 13 else 1) if axis is None else axis)
        if opset >= 13 or n == x.ndim - 1:
            return function(x, n)
        return reshaped(function(flatten(x, axis=n), 1), shape_of(x))

    return translate


OPERATORS: dict[str, Translator] = {
    "BatchNormalization": batch_norm,
    "GroupNormalization": group_norm,
    "Hardmax": _by_rows(_hardmax),
    "InstanceNormalization": instance_norm,
    "LayerNormalization": in_single_precision(layer_norm),
    "LogSoftmax": _by_rows(log_softmax),
    "LpNormalization": in_single_precision(lp_normalization),
    "LRN": lrn,
    "MeanVarianceNormalization": mean_variance_normalization,
    "RMSNormalization": in_single_precision(rms_norm),
    "Softmax": _by_rows(softmax),
}
