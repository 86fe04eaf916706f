"""Checking and reading the operands of operators."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from tex.arith.poly import Poly
from tex.errors import ExpressionError, user_line
from tex.te.tensor import Tensor
from tex.tir.expr import ZERO, Expr, IntImm
from tex.tir.indices import as_index


def check_tensor(operator: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        fix = "an array enters a program as a te.placeholder; for single elements, use the functions of te"
        raise ExpressionError(f"{operator} needs a tensor, not {type(tensor).__name__}", fix=fix, kind="wrong-type")


def several(value: Any) -> list[Any]:
    """The items of a list, a tuple or a NumPy array. Anything else is one item, and None is none."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def dimension_of(tensor: Tensor, axis: Any) -> int:
    """The number of a dimension, which may be given counting back from the end."""
    if not isinstance(axis, Integral | IntImm) or not -tensor.ndim <= int(axis) < tensor.ndim:
        what = f"{tensor.name} has {tensor.ndim} dimension(s), and no axis {axis!r}"
        raise ExpressionError(what, fix="give the number of a dimension, from 0 or back from -1", kind="bad-shape")
    return int(axis) % tensor.ndim


def check_rank(operator: str, tensor: object, layout: str) -> None:
    """`layout` names the dimensions, as in "[m, k]"."""
    if not isinstance(tensor, Tensor) or tensor.ndim != layout.count(",") + 1:
        given = f"{tensor.name} has shape {tensor.shape}" if isinstance(tensor, Tensor) else f"it is given {tensor!r}"
        raise ExpressionError(
            f"{operator} needs a tensor of shape {layout}, but {given}", at=user_line(), kind="bad-shape"
        )


def differ(a: Expr, b: Expr) -> bool:
    """Whether two extents differ whatever the sizes are."""
    return bool((Poly.of(a) - Poly.of(b)).value)


def per_direction(value: Any, what: str, least: int, lengths: tuple[int, ...] = (1, 2)) -> list[Expr]:
    """One number for all directions, or one for each, repeated to the longest of `lengths`. They may be symbolic."""
    parts = [as_index(x, what) for x in several(value)]
    if len(parts) not in lengths or any(isinstance(x, IntImm) and x.value < least for x in parts):
        wanted = f"{' or '.join(map(str, lengths))} number(s) of at least {least}"
        raise ExpressionError(f"{what} must be {wanted}, not {value!r}", at=user_line())
    return parts * (max(lengths) // max(len(parts), 1))


def get_const_int(expr: Any) -> int:
    """A constant extent as a Python int."""
    return int(*get_const_tuple([as_index(expr, "a constant")]))


def get_const_tuple(in_tuple: Iterable[Any]) -> tuple[Any, ...]:
    """A shape with its constant extents as Python ints. Symbolic ones stay as they are."""
    values = ((x, Poly.of(x).value if isinstance(x, Expr) and x.dtype.is_integer else None) for x in in_tuple)
    return tuple(x if value is None else value for x, value in values)


def ravel_index(indices: Sequence[Any], shape: Sequence[Any]) -> Expr:
    """An element's position in row-major order."""
    if len(indices) != len(shape):
        raise ExpressionError(f"{len(indices)} index(es) do not fit the shape {shape}", kind="index-count")
    position: Expr = ZERO
    for index, extent in zip(indices, shape, strict=True):
        position = position * extent + index
    return position


def unravel_index(idx: Any, shape: Sequence[Any]) -> list[Any]:
    """The indices of the element at a position in row-major order."""
    inner = []
    for extent in reversed(shape[1:]):
        idx, index = idx // extent, idx % extent
        inner.append(index)
    return [idx, *reversed(inner)] if shape else []
