"""A quick way to a sum that is right only for ordinary data, beside the plain way, and the test that chooses.

    result = plain[i] if is_unusual else quick[i]

`plain` is a *fallback*: a sum whose `where` holds just where it is read. Lowering skips it elsewhere, and the scheduler
spends no code on its speed. The tests compare magnitudes as integers, which is quicker than as floats.
"""

from __future__ import annotations

import math

from tex.dtype import as_dtype
from tex.te.tensor import ComputeOp, Operation, Tensor
from tex.tir.api import reduction
from tex.tir.api.intrinsics import reinterpret
from tex.tir.axis import AxisKind, Range, new_axis
from tex.tir.expr import ZERO, Expr, Select, const
from tex.tir.halves import widened

FALLBACK = {"is_fallback": True}  # the attributes of such a stage
QUICK = {"is_quick": True}  # those of a sum whose `where` only spares work, so that it may zero one factor instead
_BIASES = {32: 127, 64: 1023}  # of the exponent, by the bits of a float


def is_fallback(op: Operation) -> bool:
    return op.attrs.get("is_fallback") is True


def is_quick(op: Operation) -> bool:
    return op.attrs.get("is_quick") is True


def magnitude_of(x: Expr) -> Expr:
    """Return an integer that grows with the magnitude of a float, by `octaves(1)` as that doubles.

    NaN has the largest.
    """
    value = widened(x)
    bits = as_dtype(f"int{value.dtype.bits}")
    return reinterpret(bits, value) & const(bits.limits[1], bits)


def octaves(count: int, magnitude: Expr) -> Expr:
    return const(count << {32: 23, 64: 52}[magnitude.dtype.bits], magnitude.dtype)


def power_of_two(exponent: int, magnitude: Expr) -> Expr:
    """Return the magnitude of 2 ** exponent, or the nearest that is finite, in the type of `magnitude`."""
    bias = _BIASES[magnitude.dtype.bits]
    return octaves(bias + max(-bias, min(exponent, bias)), magnitude)


def largest_factor(magnitude: Expr, factors: int) -> Expr:
    """Return the largest magnitude, of the same type, at which a product of so many factors is sure to be finite."""
    return power_of_two(_BIASES[magnitude.dtype.bits] // factors, magnitude)


def is_not_finite(magnitude: Expr) -> Expr:
    return magnitude >= octaves(2 * _BIASES[magnitude.dtype.bits] + 1, magnitude)


def peak_of(tensor: Tensor, is_divisor: bool = False) -> ComputeOp:
    """Declare the largest magnitude in a tensor. A divisor's 0 counts as an infinity."""
    axes = [new_axis(f"ax{n}", Range(ZERO, extent), AxisKind.REDUCE) for n, extent in enumerate(tensor.shape)]
    x = tensor(*axes)
    magnitude = magnitude_of(Select(x == 0, const(math.inf, x.dtype), x) if is_divisor else x)
    return ComputeOp(f"{tensor.name}.peak", [], [reduction.max(magnitude, axis=axes) if axes else magnitude])
