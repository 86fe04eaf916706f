"""Operators that read where another tensor says, and those that compute from the indices themselves."""

from __future__ import annotations

import math
from typing import Any

from tex.dtype import FLOAT32, FLOAT64, HALVES, UINT64, as_dtype, promote
from tex.errors import ExpressionError
from tex.te.declare import compute
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import all, ceildiv, if_then_else
from tex.tir.expr import ONE, Expr, Max, binary, cast, convert
from tex.tir.indices import as_index
from tex.topi.ops.operands import (
    check_choice,
    check_shape,
    check_tensor,
    clamp,
    dimension_of,
    divisor_for,
    new_dimension,
    real_number,
    replaced,
    unless_empty,
    unravel_index,
    whole_number,
)
from tex.topi.tag import INJECTIVE


def take(a: Tensor, indices: Tensor, axis: int | None = None, batch_dims: int = 0, mode: str = "clip") -> Tensor:
    """Gather whole slices of a tensor.

    Args:
        a: the tensor.
        indices: a tensor of integers, whose dimensions take the place of `axis`.
        axis: the dimension that they index, or None for the flattened tensor.
        batch_dims: how many of the first dimensions the tensor and the indices have in common.
        mode: an index outside the range is moved to its nearer end ("clip"), wrapped around ("wrap"), or an error
            ("fast").
    """
    check_tensor("take", a)
    check_tensor("take", indices)
    check_choice("mode", mode, ["clip", "wrap", "fast"])
    first, end = (0, a.ndim) if axis is None else (dimension_of(a, axis), dimension_of(a, axis) + 1)
    if (batch_dims := whole_number(batch_dims, "batch_dims", None)) not in range(min(first, indices.ndim) + 1):
        raise ExpressionError(
            f"batch_dims must be from 0 to {min(first, indices.ndim)}, not {batch_dims!r}",
            fix="count only the leading dimensions that both tensors share",
        )
    check_shape("take", indices, [*a.shape[:batch_dims], *indices.shape[batch_dims:]])
    extents, after = a.shape[first:end], first + indices.ndim - batch_dims
    count = math.prod(extents, start=ONE)

    def element(*i: Expr) -> Expr:
        given = indices(*i[:batch_dims], *i[first:after])
        index = given if given.dtype is UINT64 else as_index(given, "an index of take")  # 2⁶³ is not negative
        if mode != "fast":
            index = index % divisor_for(count) if mode == "wrap" else clamp(index, 0, divisor_for(count) - 1)
        value = a(*i[:first], *unravel_index(as_index(index, "an index of take"), extents), *i[after:])
        return value if mode == "fast" else unless_empty(a, value)

    shape = [*a.shape[:first], *indices.shape[batch_dims:], *a.shape[end:]]
    return compute(shape, element, "T_take", INJECTIVE)


def from_start(given: Expr, extent: Any, operator: str) -> Expr:
    """Make a negative index count from the end. One that is outside stays as it is, for the read's error to show."""
    index = as_index(given, f"an index of {operator}")
    return if_then_else(all(index < 0, index >= -extent), index + extent, index) if given.dtype.kind == "int" else index


def gather(data: Tensor, axis: int, indices: Tensor) -> Tensor:
    """Gather single elements, as NumPy's `take_along_axis` does.

    Args:
        data: the tensor.
        axis: the dimension that is indexed.
        indices: integers in the shape of the result. Each replaces its own index along `axis`.
    """
    check_tensor("gather", data)
    check_tensor("gather", indices)
    n = dimension_of(data, axis)
    if indices.ndim != data.ndim:
        what = f"gather needs as many dimensions in {indices.name} {indices.shape} as in {data.name} {data.shape}"
        raise ExpressionError(what, fix="use topi.take to gather whole slices", kind="bad-shape")

    def element(*i: Expr) -> Expr:
        return data(*replaced(i, n, from_start(indices(*i), data.shape[n], "gather")))

    return compute(indices.shape, element, "T_gather", INJECTIVE)


def gather_nd(a: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """Gather slices by several indices each.

    Args:
        a: the tensor.
        indices: integers. `indices[:, *i]` are the first indices into `a`, after the batch.
        batch_dims: how many of the first dimensions `a` and `i` have in common.
    """
    check_tensor("gather_nd", a)
    check_tensor("gather_nd", indices)
    count = whole_number(indices.shape[dimension_of(indices, 0)], f"the first extent of {indices.name}", 0)
    common, places = whole_number(batch_dims, "batch_dims", 0), indices.ndim - 1
    if common > places or common + count > a.ndim:
        what = f"{indices.name} {indices.shape}, with batch_dims={common}, has too many indices for {a.name} {a.shape}"
        raise ExpressionError(
            what, fix="make the first extent of the indices at most the number of dimensions left", kind="bad-shape"
        )
    check_shape("gather_nd", a, [*indices.shape[1 : 1 + common], *a.shape[common:]])

    def element(*i: Expr) -> Expr:
        chosen = (from_start(indices(n, *i[:places]), a.shape[common + n], "gather_nd") for n in range(count))
        return a(*i[:common], *chosen, *i[places:])

    return compute([*indices.shape[1:], *a.shape[common + count :]], element, "T_gather_nd", INJECTIVE)


def one_hot(indices: Tensor, on_value: Any, off_value: Any, depth: Any, axis: int, dtype: object) -> Tensor:
    """Add a dimension in which each index marks one place.

    Args:
        indices: the places to mark.
        on_value: the value at a marked place.
        off_value: the value elsewhere.
        depth: the extent of the new dimension.
        axis: where it stands, with -1 for last.
        dtype: the type of the result.
    """
    check_tensor("one_hot", indices)
    n, (on, off) = new_dimension(indices, axis), (cast(x, as_dtype(dtype)) for x in (on_value, off_value))

    def element(*i: Expr) -> Expr:
        return if_then_else(indices(*replaced(i, n)).equal(i[n]), on, off)

    return compute([*indices.shape[:n], depth, *indices.shape[n:]], element, "T_one_hot", INJECTIVE)


def sequence_mask(data: Tensor, valid_length: Tensor, mask_value: Any = 0, axis: int = 0) -> Tensor:
    """Fill each sequence of a batch past its length.

    Args:
        data: the tensor.
        valid_length: the length of each sequence.
        mask_value: the value to fill with.
        axis: which of the first two dimensions runs along a sequence. The other is the batch.
    """
    check_tensor("sequence_mask", data)
    if (axis := whole_number(axis, "the axis of sequence_mask", None)) not in (0, 1):
        raise ExpressionError(
            f"the axis of sequence_mask must be 0 or 1, not {axis!r}",
            fix="give the dimension of the steps, which is one of the first two",
            kind="bad-shape",
        )
    dimension_of(data, 1)
    check_shape("sequence_mask", valid_length, [data.shape[1 - axis]])

    def element(*i: Expr) -> Expr:
        return if_then_else(i[axis] < valid_length(i[1 - axis]), data(*i), cast(mask_value, data.dtype))

    return compute(data.shape, element, "T_sequence_mask", INJECTIVE)


def trilu(data: Tensor, k: Any, upper: bool) -> Tensor:
    """Keep a triangle of each matrix, and make the rest zero.

    Args:
        data: a tensor whose last two dimensions are the matrices.
        k: the diagonal that bounds the triangle. The main one is 0, and those above it are positive.
        upper: whether to keep what is on and above it, rather than on and below.
    """
    check_tensor("trilu", data)
    dimension_of(data, -2)
    diagonal = as_index(k, "the diagonal")

    def element(*i: Expr) -> Expr:
        is_kept = i[-1] - i[-2] >= diagonal if upper else i[-1] - i[-2] <= diagonal
        return if_then_else(is_kept, data(*i), cast(0, data.dtype))

    return compute(data.shape, element, "T_trilu", INJECTIVE)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: object = "float32") -> Tensor:
    """Declare evenly spaced numbers, as NumPy's `arange` does.

    The limits may be symbolic if they and the step are whole numbers.

    Args:
        start: the first number; or without `stop`, the end of a range that starts at 0.
        stop: the end, which is left out.
        step: the distance between two neighbours, a constant.
        dtype: the type of the result.
    """
    start, stop = (0, start) if stop is None else (start, stop)
    kind, stride = as_dtype(dtype), real_number(step, "the step of arange")
    if not stride:
        raise ExpressionError(
            "the step of arange cannot be 0", fix="give a positive or a negative step", kind="bad-shape"
        )
    if any(convert(x).dtype.is_float for x in (start, stop, step)):
        first, last = (real_number(x, "a limit of arange with floats") for x in (start, stop))
        count: Any = max(math.ceil((last - first) / stride), 0)
        steps = FLOAT32 if kind in (FLOAT32, *HALVES) else FLOAT64
        return compute(count, lambda i: cast(cast(first, steps) + cast(i, steps) * stride, kind), "T_arange", INJECTIVE)
    count = binary(Max, ceildiv(stop - start, step) if stride > 0 else ceildiv(start - stop, -step), 0)
    wide = promote(count.dtype, as_index(stop, "a limit of arange").dtype)  # a short range may still pass 2³¹
    return compute(count, lambda i: cast(start + cast(i, wide) * step, kind), "T_arange", INJECTIVE)
