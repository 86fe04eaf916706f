"""What users give as an index, an extent or a shape, as expressions; and one thing or several, as a list."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from tex.dtype import BOOL, INT32, INT64
from tex.errors import ExpressionError
from tex.tir.expr import Expr, Index, IntImm, Operand, Var, cast, convert
from tex.tir.node import N, substitute


def as_list(value: Any) -> list[Any]:
    """Read an argument that takes one thing, or several, as a list."""
    return list(value) if isinstance(value, list | tuple) else [value]


def as_index(value: object, what: str) -> Expr:
    """Return `value` as an int32 or int64 expression."""
    if value is None or isinstance(value, str | list | tuple):
        raise ExpressionError(
            f"{what} must be an integer, not {value!r}",
            fix="pass one whole number or integer expression",
            kind="wrong-type",
        )
    index = convert(value)
    if not (index.dtype.is_integer or index.dtype is BOOL) or index.dtype.lanes > 1:
        raise ExpressionError(
            f"{what} must be an integer, but `{index}` is {index.dtype}",
            fix='divide with //, or convert with .astype("int32")',
            kind="wrong-type",
        )
    return cast(index, INT32 if all(map(INT32.holds, index.dtype.limits)) else INT64)


def as_extent(value: object, what: str) -> Expr:
    """Return a size as an expression. A float counts as its whole part, as in TVM."""
    if isinstance(value, numbers.Real) and abs(float(value)) < 2**63:
        value = int(value)  # type: ignore[call-overload]
    return as_index(value, what)


def as_shape(shape: Any, name: str) -> list[Expr]:
    if hasattr(shape, "tolist"):  # NumPy's
        shape = shape.tolist()
    is_sequence = isinstance(shape, Iterable) and not isinstance(shape, Operand | str)
    extents = [as_extent(x, f"an extent of {name}") for x in (shape if is_sequence else [shape])]
    for extent in extents:
        if extent.reads or (isinstance(extent, IntImm) and extent.value < 0):
            raise ExpressionError(
                f"{name} cannot have the extent {extent}",
                why="an extent is never negative, and it is known before the kernel runs",
                fix="use a number that is not negative, or an expression of te.vars",
                kind="bad-shape",
            )
    return extents


def with_values(x: N, values: Mapping[Var, Expr]) -> N:
    """Replace each variable of `x` by index arithmetic, which stays exact even where `x` uses it as a value."""

    def as_value(var: Var, index: Expr) -> Expr:
        return index if isinstance(index, Var) and index.dtype is var.dtype else Index(var.dtype, index)

    return substitute(x, {var: as_value(var, index) for var, index in values.items() if var in x.variables})
