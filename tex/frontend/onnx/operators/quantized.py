"""Integers that stand for real numbers, as `(values - zero) * scale`, and the conversions to them and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tex.arith.facts import Facts
from tex.arith.simplify import normalize
from tex.dtype import FLOAT32, INT32, UINT8, DType
from tex.frontend.onnx.operators.signatures import Translator
from tex.frontend.onnx.protos import dtype_of
from tex.frontend.onnx.sizes import are_equal, size
from tex.frontend.onnx.values import array_in, map_elements, require, shape_of
from tex.te.declare import compute
from tex.te.tensor import ComputeOp, Tensor, offset_of, read_tensor
from tex.tir.api import reduction
from tex.tir.api.intrinsics import ceildiv, if_then_else, nearbyint
from tex.tir.expr import ONE, Expr, ProducerLoad, const
from tex.topi.ops import reductions
from tex.topi.ops.operands import dimension_of, ravel_index, real_type


class Quantized(NamedTuple):
    """A scale and a zero point have the rank of the values, and are broadcast to them. None stands for 1, or for 0."""

    values: Tensor
    scale: Tensor | None
    zero: Tensor | None

    def moved(self, move: Callable[[Tensor], Tensor]) -> Quantized:
        """Move the dimensions of all three alike."""
        return Quantized(move(self.values), *(None if x is None else move(x) for x in self[1:]))

    def is_uniform_along(self, dimensions: Sequence[int]) -> bool:
        return all(x.shape[n] is ONE for x in self[1:] if x is not None for n in dimensions)


class DequantizedOp(ComputeOp):
    """Real numbers that remember their integers, which a product may take in their place."""

    def __init__(self, op: ComputeOp, source: Quantized) -> None:
        super().__init__(op.name, op.axis, op.body, op.tag)
        self.source = source


def unless_zero(zero: Tensor | None) -> Tensor | None:
    """Leave out a zero point that is known to be 0 throughout."""
    array = None if zero is None else array_in(zero)
    return zero if array is None or np.any(array) else None


def _check_shape(x: Tensor, shape: Sequence[Expr], purpose: str) -> None:
    fits = are_equal(shape_of(x), [*map(size, shape)])
    require(fits, f"{purpose} needs {x.name} to have shape {shape}, but it has {x.shape}")


def spread(numbers: Tensor, x: Tensor, axis: int = 0, block_size: int = 0) -> Tensor:
    """Shape scales or zero points so that they broadcast to `x`.

    There is one for all, one for each index of an axis, or one for each block along it. Even a single one stays a
    tensor, and is no literal, so that layers which differ only in their scales share a kernel.
    """
    if all(extent is ONE for extent in numbers.shape):
        return compute([1] * x.ndim, lambda *_: numbers(*[0] * numbers.ndim), numbers.name)
    axis = dimension_of(x, axis)
    require(block_size >= 0, "its block_size must not be negative")
    if not block_size:
        _check_shape(numbers, [x.shape[axis]], f"quantizing {x.shape} along axis {axis}")
        return compute(
            [y if n == axis else 1 for n, y in enumerate(x.shape)], lambda *i: numbers(i[axis]), numbers.name
        )
    blocks = [ceildiv(y, block_size) if n == axis else y for n, y in enumerate(x.shape)]
    _check_shape(numbers, blocks, f"quantizing {x.shape} in blocks of {block_size} along axis {axis}")
    return compute(x.shape, lambda *i: numbers(*i[:axis], i[axis] // block_size, *i[axis + 1 :]), numbers.name)


def along(values: Tensor, scale: Tensor | None, zero: Tensor | None, axis: int = 0, block_size: int = 0) -> Quantized:
    return Quantized(values, *(None if x is None else spread(x, values, axis, block_size) for x in (scale, zero)))


def rounded(steps: Expr, zero: Expr | None, dtype: DType) -> Expr:
    """Round ties to even before the zero point is added, which may be odd. The conversion saturates."""
    return (nearbyint(steps) if zero is None else nearbyint(steps) + zero.astype(steps.dtype)).astype(dtype)


def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """Divide in the type of the scale, or in `precision`. `saturate` is for floats of 8 bits, which tex lacks."""
    dtype = dtype_of(output_dtype, "its result") if output_dtype else UINT8 if zero is None else zero.dtype
    require(dtype.is_integer and dtype.bits <= 16, f"it gives integers of 8 or 16 bits, not {dtype}")
    require(zero is None or zero.dtype is dtype, f"its zero point must be {dtype}, as its result is")
    exact = dtype_of(precision, "its precision") if precision else scale.dtype
    wide = real_type(exact)
    exact = exact if exact.is_float else wide

    def rule(x: Expr, scale: Expr, zero: Expr | None = None) -> Expr:
        steps = x.astype(exact).astype(wide) / scale.astype(exact).astype(wide)
        return rounded(steps.astype(exact).astype(wide), zero, dtype)

    return map_elements("quantize", rule, *filter(None, along(x, scale, unless_zero(zero), axis, block_size)))


def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    dtype = dtype_of(output_dtype, "its result") if output_dtype else scale.dtype
    require(x.dtype.is_integer and dtype.is_float, f"it takes integers to floats, not {x.dtype} to {dtype}")
    require(zero is None or zero.dtype is x.dtype, f"its zero point must be {x.dtype}, as its operand is")

    def rule(x: Expr, scale: Expr, zero: Expr | None = None) -> Expr:
        steps = x if zero is None else x.astype(INT32) - zero.astype(INT32)
        return (steps.astype(FLOAT32) * scale.astype(FLOAT32)).astype(dtype)

    source = along(x, scale, unless_zero(zero), axis, block_size)
    op = map_elements("dequantize", rule, *filter(None, source)).op
    assert isinstance(op, ComputeOp)
    return DequantizedOp(op, source).output(0)


def _unmoved(x: Tensor) -> Tensor:
    """Go back through transposes and reshapes, to where the same elements lie in memory."""
    op = x.op
    if not isinstance(op, ComputeOp) or not isinstance(read := op.body[x.value_index], ProducerLoad):
        return x
    source, own, facts = read_tensor(read), [axis.var for axis in op.axis], Facts().within_axes(op.axis)
    is_reshape = normalize(offset_of(read) - ravel_index(own, x.shape), facts).value == 0
    is_transpose = len(read.indices) == len(own) and {*read.indices} == {*own}
    is_whole = normalize(math.prod(source.shape, start=ONE) - math.prod(x.shape, start=ONE), facts).value == 0
    return _unmoved(source) if is_whole and (is_reshape or is_transpose) else x


def quantize_dynamically(x: Tensor) -> list[Tensor]:
    """Spread a range that holds 0 and all of `x` over the bytes. If all is 0, the scale is 1."""
    require(x.dtype is FLOAT32, f"it takes float32, not {x.dtype}")
    least, greatest = reductions.min(source := _unmoved(x)), reductions.max(source)

    def parameters() -> tuple[Expr, Expr]:
        low, high = reduction.min(least(), 0), reduction.max(greatest(), 0)
        scale = if_then_else(low.equal(high), const(1, FLOAT32), (high - low) / 255)
        return scale, rounded(-low / scale, None, UINT8)

    scale, zero = compute((), parameters, "T_scale")
    return [quantize(x, scale, zero), scale, zero]


OPERATORS: dict[str, Translator] = {
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLinear": quantize_dynamically,
    "QuantizeLinear": quantize,
}
