"""Checking and reading the operands of operators."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tex.arith.poly import Poly
from tex.errors import ExpressionError, user_line
from tex.te.tensor import Tensor, as_index
from tex.tir.expr import Expr, IntImm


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
    parts = [as_index(x, what) for x in (value if isinstance(value, list | tuple) else [value])]
    if len(parts) not in lengths or any(isinstance(x, IntImm) and x.value < least for x in parts):
        wanted = f"{' or '.join(map(str, lengths))} number(s) of at least {least}"
        raise ExpressionError(f"{what} must be {wanted}, not {value!r}", at=user_line())
    return parts * (max(lengths) // len(parts))


def get_const_int(expr: Any) -> int:
    """A constant extent as a Python int."""
    return int(as_index(expr, "a constant"))


def get_const_tuple(in_tuple: Iterable[Any]) -> tuple[Any, ...]:
    """A shape with its constant extents as Python ints. Symbolic ones stay as they are."""
    return tuple(x.value if isinstance(x, IntImm) else x for x in in_tuple)
