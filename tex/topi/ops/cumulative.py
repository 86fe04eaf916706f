"""Running sums and products.

They are plain reductions and not a `te.scan`, so that every element can be computed in parallel. To keep the work
linear, the axis is cut into blocks: each element reduces the start of its own block, and takes the rest from the
running total of the blocks, which is found in the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tex.dtype import FLOAT32, INT32, as_dtype
from tex.te.declare import compute, reduce_axis
from tex.te.declared_by import adapts_to_sizes
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import ceildiv, exp2, if_then_else, isfinite, log2, nearbyint
from tex.tir.api.reduction import Reducer, sum
from tex.tir.expr import ONE, Expr, IntImm
from tex.topi.ops.elementwise import converted, each
from tex.topi.ops.movement import reshape
from tex.topi.ops.operands import check_tensor, clamp, dimension_of, replaced, wide_type
from tex.topi.ops.reductions import product
from tex.topi.tag import INJECTIVE

_BLOCK = 16
_LEVELS = 5  # of blocks, at most. They leave 2,048 totals of the longest axis that an int32 counts


@adapts_to_sizes
def _running(reducer: Reducer, x: Tensor, n: int, exclusive: bool, levels: int, name: str) -> Tensor:
    extent = x.shape[n]
    is_last = not levels or (isinstance(extent, IntImm) and extent.value <= _BLOCK)
    k, j = reduce_axis((0, extent if is_last else _BLOCK), "k"), reduce_axis((0, _BLOCK), "j")

    def block_total(*i: Expr) -> Expr:
        place = i[n] * _BLOCK + j
        return reducer(x(*replaced(i, n, place)), axis=j, where=place < extent)

    def element(*i: Expr) -> Expr:
        place = k if is_last else i[n] // _BLOCK * _BLOCK + k
        start = None if is_last else before(*replaced(i, n, i[n] // _BLOCK))
        return reducer(
            x(*replaced(i, n, place)), axis=k, where=place < i[n] if exclusive else place <= i[n], init=start
        )

    if not is_last:
        totals = compute(replaced(x.shape, n, ceildiv(extent, _BLOCK)), block_total, f"{name}_blocks")
        before = _running(reducer, totals, n, True, levels - 1, f"{name}_before")
    return compute(x.shape, element, name)


def _running_sum(x: Tensor, n: int, exclusive: bool) -> Tensor:
    return _running(sum, x, n, exclusive, _LEVELS, "T_cumsum")


def _running_product(x: Tensor, n: int, exclusive: bool) -> Tensor:
    """Declare the running products, scaled so that no block's product overflows.

    One may where no running product does, as after a zero, and 0 × inf is NaN.

    So floats are scaled by powers of two, which loses nothing, such that all their running products are near 1.
    """
    if not x.dtype.is_float:
        return _running(product, x, n, exclusive, _LEVELS, "T_cumprod")
    sizes = each("cumprod_sizes", lambda y: if_then_else(isfinite(log2(abs(y))), log2(abs(y)), 0), x)
    exponents = each("cumprod_exponents", lambda y: nearbyint(y).astype(INT32), _running_sum(sizes, n, False))

    def before(*i: Expr) -> Expr:
        return if_then_else(i[n] > 0, exponents(*replaced(i, n, i[n] - 1)), 0)

    scaled = compute(x.shape, lambda *i: _ldexp(x(*i), before(*i) - exponents(*i)), "T_cumprod_scaled", INJECTIVE)
    near_one = _running(product, scaled, n, exclusive, _LEVELS, "T_cumprod_near_one")
    exponent = before if exclusive else exponents
    return compute(x.shape, lambda *i: _ldexp(near_one(*i), exponent(*i)), "T_cumprod", INJECTIVE)


def _ldexp(x: Expr, exponent: Expr) -> Expr:
    """Compute x × 2 ^ exponent, by two factors that are neither 0 nor infinite."""
    most = 2 * (126 if x.dtype is FLOAT32 else 1022)
    exponent = clamp(exponent, -most, most)
    return x * exp2((exponent // 2).astype(x.dtype)) * exp2((exponent - exponent // 2).astype(x.dtype))


def _cumulative(name: str, run: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., Tensor]:
    def apply(data: Tensor, axis: int | None = None, dtype: object = None, exclusive: bool | None = None) -> Tensor:
        """Compute the running totals of a tensor.

        Args:
            data: the tensor.
            axis: the dimension to run along, or None for the flattened tensor.
            dtype: the type of the result, by default that of `data`.
            exclusive: whether each total leaves its own element out.
        """
        check_tensor(name, data)
        if axis is None:
            data, axis = reshape(data, [math.prod(data.shape, start=ONE)]), 0
        result = as_dtype(dtype or data.dtype)
        return converted(run(converted(data, wide_type(result)), dimension_of(data, axis), bool(exclusive)), result)

    return apply


cumsum, cumprod = _cumulative("cumsum", _running_sum), _cumulative("cumprod", _running_product)
