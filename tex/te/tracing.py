"""Calling a user's rule with symbols for its indices, and checking the expressions that it gives."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from tex.dtype import SCALAR_TYPES
from tex.errors import ExpressionError
from tex.tir import expr as e
from tex.tir.axis import AxisKind, IterVar, Range, new_axis
from tex.tir.expr import Expr, Reduce
from tex.tir.indices import as_shape
from tex.tir.node import find
from tex.tir.symbolic import foreign_index

_BAD_INDEX = "only integers, slices"  # so NumPy and TensorFlow begin, having dropped an expression's own refusal


def trace_rule(
    name: str, shape: Any, rule: Callable[..., Any], rest_names: Sequence[str] | None
) -> tuple[list[IterVar], list[Expr]]:
    """Call a rule, and return an axis for each dimension and an expression for each result."""
    extents = as_shape(shape, name)
    names = _axis_names(rule, len(extents), name, rest_names)
    axes = [new_axis(x, Range(e.ZERO, extent), AxisKind.SPATIAL) for x, extent in zip(names, extents, strict=True)]
    __tracebackhide__ = True
    token = e.is_in_rule.set(True)
    try:
        result = rule(*(axis.var for axis in axes))
    except (IndexError, TypeError) as error:
        if _BAD_INDEX in str(error).lower():
            raise foreign_index(f"the axes of {name}") from error
        raise
    finally:
        e.is_in_rule.reset(token)
    parts = result if isinstance(result, tuple | list) else [result]
    if not parts or any(part is None for part in parts):
        raise ExpressionError(f"the rule of {name} returns nothing", fix="return the element's value")
    body = [e.convert(part) for part in parts]
    _check_reductions(body, name)
    if odd := [part for part in body if (part.dtype if len(body) > 1 else part.dtype.element) not in SCALAR_TYPES]:
        raise ExpressionError(
            f"an element of {name} must be one number, not a {odd[0].dtype}",
            fix="return an expression of a type such as float32 or int32",
            kind="wrong-type",
        )
    _check_axes_are_its_own(name, axes, body)
    return axes, body


def _axis_names(rule: Callable[..., Any], count: int, name: str, rest_names: Sequence[str] | None) -> list[str]:
    """Name the axes after the rule's parameters. Those with defaults, past the last axis, keep their defaults."""
    if not callable(rule):
        raise ExpressionError(
            f"the rule of {name} must be a function of the indices, not {rule!r}",
            fix="write, for example, lambda i, j: A[i, j]",
        )
    try:
        signature = inspect.signature(rule)
        signature.bind(*range(count))
    except (TypeError, ValueError) as error:
        raise ExpressionError(
            f"{name} has {count} dimension(s), but its rule does not take {count} index(es)",
            why=str(error),
            fix="give the rule one parameter for each dimension, or *indices",
            kind="index-count",
        ) from None
    named = [x.name for x in signature.parameters.values() if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    named += rest_names or []
    return named[:count] + [f"i{position}" for position in range(len(named), count)]


def _check_axes_are_its_own(name: str, axes: Sequence[IterVar], body: Sequence[Expr]) -> None:
    """Refuse an axis outside its loop. A reduction's `init` is evaluated before its loops."""
    reduced, init = (body[0].axis, body[0].init) if isinstance(body[0], Reduce) else ((), ())
    spatial = {axis.var for axis in axes}
    every, parts = spatial | {axis.var for axis in reduced}, [*body, *(limit for x in reduced for limit in x.dom)]
    for part, own in [*((x, spatial) for x in init), *((x, every) for x in parts)]:
        if strays := [x for x in part.variables - own if isinstance(x, e.AxisVar)]:
            axis = min(strays, key=lambda x: x.serial).name
            raise ExpressionError(
                f"{name} uses the axis {axis} outside a reduction over it",
                why=f"{axis} is not an index of {name}, so it has no value there",
                fix=f"keep a reduce axis inside te.sum(..., axis={axis}); otherwise use the rule's own indices",
                kind="stray-axis",
            )


def _check_reductions(body: list[Expr], name: str) -> None:
    """Refuse a reduction that is not the whole body, and several results that are not parts of a single one."""
    for part in body:
        if any(inner is not part for inner in find(part, Reduce)):
            raise ExpressionError(
                f"{name} has a reduction inside a larger expression",
                why="a reduction must be the whole body of its compute",
                fix=f"give the reduction a te.compute of its own, and read that tensor in {name}",
                kind="nested-reduction",
            )
    wholes = {part.replace(value_index=0) if isinstance(part, Reduce) else None for part in body}
    if len(wholes) > 1:
        raise ExpressionError(
            f"the results of {name} are not parts of one reduction",
            fix="give each a te.compute of its own, or reduce a tuple with te.comm_reducer",
            kind="bad-reduction",
        )
