"""Operators that move elements and do no arithmetic on them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tex.errors import ExpressionError, suggest
from tex.te.declare import compute
from tex.te.tensor import Tensor
from tex.tir.expr import ONE, Expr, Max, Min, binary
from tex.tir.indices import as_index, as_shape
from tex.topi.operands import check_tensor, differ, dimension_of, ravel_index, several, unravel_index
from tex.topi.tag import BROADCAST, INJECTIVE


def broadcast_to(data: Tensor, shape: Sequence[Any]) -> Tensor:
    check_tensor("broadcast_to", data)
    extents = as_shape(shape, "T_broadcast_to")
    new = len(extents) - data.ndim
    if new < 0 or any(a is not ONE and differ(a, b) for a, b in zip(data.shape, extents[new:], strict=True)):
        raise ExpressionError(f"cannot broadcast {data.name} {data.shape} to {extents}", kind="bad-shape")

    def element(*indices: Expr) -> Expr:
        return data(*(0 if extent is ONE else i for extent, i in zip(data.shape, indices[new:], strict=True)))

    result: Tensor = compute(extents, element, "T_broadcast_to", BROADCAST)
    return result


def transpose(a: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Dimension n of the result is `axes[n]` of `a`. By default they are reversed."""
    check_tensor("transpose", a)
    every = list(range(a.ndim))
    order = [dimension_of(a, axis) for axis in several(axes)] or every[::-1]
    if sorted(order) != every:
        raise ExpressionError(f"{axes!r} does not name each dimension of {a.name} once", kind="bad-shape")
    shape = [a.shape[dimension] for dimension in order]
    result: Tensor = compute(shape, lambda *i: a(*(i[order.index(n)] for n in every)), "T_transpose", INJECTIVE)
    return result


def reshape(a: Tensor, newshape: Sequence[Any]) -> Tensor:
    """The same elements, in row-major order."""
    check_tensor("reshape", a)
    shape = as_shape(newshape, "T_reshape")
    if differ(math.prod(a.shape, start=ONE), math.prod(shape, start=ONE)):
        raise ExpressionError(f"cannot reshape {a.name} {a.shape} to {shape}, of another size", kind="bad-shape")
    result: Tensor = compute(
        shape, lambda *i: a(*unravel_index(ravel_index(i, shape), a.shape)), "T_reshape", INJECTIVE
    )
    return result


def take(a: Tensor, indices: Tensor, axis: int | None = None, batch_dims: int = 0, mode: str = "clip") -> Tensor:
    """Gather along `axis`, or from the flattened tensor. The first `batch_dims` dimensions are common to both.

    An index outside the range is moved to its nearer end ("clip"), wrapped around ("wrap"), or not allowed ("fast").
    """
    check_tensor("take", a)
    check_tensor("take", indices)
    if mode not in (modes := ("clip", "wrap", "fast")):
        raise ExpressionError(f"unknown mode {mode!r}", fix=suggest(mode, modes), kind="unknown-name")
    first, end = (0, a.ndim) if axis is None else (dimension_of(a, axis), dimension_of(a, axis) + 1)
    if batch_dims not in range(min(first, indices.ndim) + 1):
        raise ExpressionError(f"batch_dims must be from 0 to {min(first, indices.ndim)}, not {batch_dims!r}")
    extents, after = a.shape[first:end], first + indices.ndim - batch_dims
    count = math.prod(extents, start=ONE)

    def element(*i: Expr) -> Expr:
        index = as_index(indices(*i[:batch_dims], *i[first:after]), "an index of take")
        if mode != "fast":
            index = index % count if mode == "wrap" else binary(Min, binary(Max, index, 0), count - 1)
        return a(*i[:first], *unravel_index(index, extents), *i[after:])

    shape = [*a.shape[:first], *indices.shape[batch_dims:], *a.shape[end:]]
    result: Tensor = compute(shape, element, "T_take", INJECTIVE)
    return result
