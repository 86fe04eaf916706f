"""Running sums and products.

They are plain reductions and not a `te.scan`, so that every element can be computed in parallel. To keep the work
linear, the axis is cut into blocks: each element reduces the start of its own block, and takes the rest from the
running total of the blocks, which is found in the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tex.te.declare import reduce_axis
from tex.te.tensor import Tensor
from tex.tir.expr import ONE, Expr, IntImm
from tex.tir.intrinsics import ceildiv
from tex.tir.reduction import Reducer, sum
from tex.topi.movement import reshape
from tex.topi.operands import check_tensor, declare, dimension_of, replaced
from tex.topi.reductions import product

_BLOCK = 16
_LEVELS = 5  # of blocks, at most. They leave 2,048 totals of the longest axis that an int32 counts


def _running(reducer: Reducer, x: Tensor, n: int, exclusive: bool, levels: int, name: str) -> Tensor:
    extent = x.shape[n]
    is_last = not levels or (isinstance(extent, IntImm) and extent.value <= _BLOCK)
    k, j = reduce_axis((0, extent if is_last else _BLOCK), "k"), reduce_axis((0, _BLOCK), "j")

    def block_total(*i: Expr) -> Any:
        place = i[n] * _BLOCK + j
        return reducer(x(*replaced(i, n, place)), axis=j, where=place < extent)

    def element(*i: Expr) -> Any:
        place = k if is_last else i[n] // _BLOCK * _BLOCK + k
        start = None if is_last else before(*replaced(i, n, i[n] // _BLOCK))
        return reducer(
            x(*replaced(i, n, place)), axis=k, where=place < i[n] if exclusive else place <= i[n], init=start
        )

    if not is_last:
        totals = declare(replaced(x.shape, n, ceildiv(extent, _BLOCK)), block_total, f"{name}_blocks")
        before = _running(reducer, totals, n, True, levels - 1, f"{name}_before")
    return declare(x.shape, element, name)


def _cumulative(reducer: Reducer) -> Callable[..., Tensor]:
    def apply(data: Tensor, axis: int | None = None, dtype: object = None, exclusive: bool | None = None) -> Tensor:
        """Along `axis`, or through the flattened tensor. With `exclusive`, each element leaves itself out."""
        check_tensor(f"cum{reducer.name}", data)
        if axis is None:
            data, axis = reshape(data, [math.prod(data.shape, start=ONE)]), 0
        terms = data.astype(dtype) if dtype else data
        return _running(reducer, terms, dimension_of(data, axis), bool(exclusive), _LEVELS, f"T_cum{reducer.name}")

    return apply


cumsum, cumprod = _cumulative(sum), _cumulative(product)
