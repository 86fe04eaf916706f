"""Reducers: `sum`, `min`, `max`, and the means to make others."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, overload

from tex.dtype import DType
from tex.errors import ExpressionError, warn
from tex.tir.api.intrinsics import as_condition
from tex.tir.axis import AxisKind, IterVar
from tex.tir.expr import (
    TRUE,
    Add,
    AxisVar,
    CommReducer,
    Expr,
    ExprLike,
    Max,
    Min,
    Read,
    Reduce,
    Var,
    binary,
    cast,
    const,
    convert,
)
from tex.tir.indices import as_list
from tex.tir.node import walk
from tex.tir.symbolic import FOR_TENSORS


class AnyOrder(CommReducer):
    """A reducer whose result is known not to depend on the order of its terms, although its form does not show that."""


class _NoSuchOption(ExpressionError, TypeError):
    """An option of NumPy's or PyTorch's reductions, which is also the TypeError that Python would raise."""


class Reducer:
    """A reduction such as `te.sum`, which also combines expressions elementwise."""

    kind = CommReducer  # of its combiners

    def __init__(self, fcombine: Callable[[Any, Any], Any], fidentity: Callable[..., Any], name: str) -> None:
        self.fcombine, self.fidentity, self.name = fcombine, fidentity, name

    @overload
    def __call__(self, expr: ExprLike, *more: Any, axis: Any = ..., where: Any = ..., init: Any = ...) -> Expr: ...
    @overload
    def __call__(self, expr: Sequence[ExprLike], *more: Any, **named: Any) -> tuple[Expr, ...]: ...
    def __call__(
        self, expr: Any, *more: Any, axis: Any = None, where: Any = None, init: Any = None, **_others: Any
    ) -> Any:
        """Reduce an expression over axes; or combine several expressions, as in `te.max(a, b)`.

        A reduction must be the whole rule of its `te.compute`.

        Args:
            expr: the term. For a reducer of tuples, it is a tuple.
            more: the other expressions to combine; or `axis`, `where` and `init` by position.
            axis: a `te.reduce_axis`, or a list of them.
            where: a condition. Terms at which it fails are left out.
            init: a value to start from, in place of the identity.
        """
        for name in _others:
            raise _NoSuchOption(f"te.{self.name} takes no {name}=", fix=self._usage, kind="bad-reduction")
        if not getattr(expr, "is_element", True) and self.name in FOR_TENSORS:
            raise ExpressionError(
                f"te.{self.name} takes elements, and {expr.name} is a whole tensor",
                fix=f"use {FOR_TENSORS[self.name].format(x=expr.name)}, or {self._usage} inside te.compute",
                kind="index-count",
            )
        if axis is None and more:
            if not isinstance(more[0], IterVar | list | tuple):
                return self._combine(expr, *more)
            axis, more = more[0], more[1:]
        if axis is None or len(more) > 2:
            raise ExpressionError(
                f"te.{self.name} needs the axis to reduce over, or a list of them",
                fix=self._usage,
                kind="bad-reduction",
            )
        where, init = (*more, *(where, init)[len(more) :])
        return self._reduce(expr, as_list(axis), where, init)

    @property
    def _usage(self) -> str:
        return f"declare k = te.reduce_axis((0, n)), and write te.{self.name}(..., axis=k)"

    def _combine(self, *operands: ExprLike) -> Any:
        if self.name == "sum" and isinstance(
            operands[1], AxisVar
        ):  # te.max(x, i) has a use, but te.sum(x, i) is a slip
            raise self._not_a_reduce_axis(operands[1])
        if self.name == "sum" and [*map(type, operands[1:])] == [int] and convert(operands[0]).reads:
            warn(f"te.sum({operands[0]}, {operands[1]}) only adds {operands[1]}. To sum along an axis, {self._usage}")
        return reduce(self.fcombine, operands)

    def _reduce(self, expr: Any, axes: Sequence[Any], where: Any, init: Any) -> Expr | tuple[Expr, ...]:
        for axis in axes:
            if not isinstance(axis, IterVar) or axis.kind is not AxisKind.REDUCE:
                raise self._not_a_reduce_axis(axis)
        if any(isinstance(x, IterVar) and x.kind is AxisKind.REDUCE for x in (where, init)):
            raise ExpressionError(
                f"te.{self.name} takes several axes as one list", fix="write axis=[k, l]", kind="bad-reduction"
            )
        if len(set(axes)) < len(axes):
            raise ExpressionError(
                f"te.{self.name} is given one axis twice", fix="list each axis once", kind="bad-reduction"
            )
        is_tuple = isinstance(expr, list | tuple)
        source = tuple(map(convert, as_list(expr)))
        dtypes = [part.dtype for part in source]

        def typed(what: str, values: Any) -> tuple[Expr, ...]:
            if len(as_list(values)) != len(dtypes):
                raise ExpressionError(
                    f"{what} of {self.name} must have {len(dtypes)} part(s)",
                    fix="give a value for each part of the reducer's tuple",
                    kind="bad-reduction",
                )
            return tuple(map(cast, as_list(values), dtypes))

        lhs, rhs = (tuple(Var(side, dtype) for dtype in dtypes) for side in "xy")
        result = typed("the result", self.fcombine(lhs, rhs) if is_tuple else self.fcombine(lhs[0], rhs[0]))
        _check_takes(self.fidentity, len(dtypes), f"fidentity of {self.name}", "the dtype of each part")
        combiner = self.kind(self.name, lhs, rhs, result, typed("the identity", self.fidentity(*dtypes)))
        _check_is_closed(combiner)
        condition = TRUE if where is None else as_condition(where)
        start = () if init is None else typed("the init", init)
        parts = tuple(Reduce(combiner, source, tuple(axes), condition, start, index) for index in range(len(source)))
        return parts if is_tuple else parts[0]

    def _not_a_reduce_axis(self, axis: object) -> ExpressionError:
        return ExpressionError(
            f"te.{self.name} cannot reduce over {getattr(axis, 'name', axis)}, which is not a reduce axis",
            fix="declare the axis with te.reduce_axis((0, n), name=...)",
            kind="not-a-reduce-axis",
        )


def _check_takes(function: Callable[..., Any], count: int, name: str, meaning: str) -> None:
    try:
        inspect.signature(function).bind(*range(count))
    except ValueError:  # a built-in may not tell
        pass
    except TypeError as error:
        what = f"{name} must take {count} argument(s): {meaning}"
        raise ExpressionError(
            what,
            why=str(error),
            fix="write fcombine as lambda a, b: ..., and fidentity as lambda dtype: ...",
            kind="bad-reduction",
        ) from None


def _check_is_closed(combiner: CommReducer) -> None:
    """Refuse a reducer that uses an element or an axis, which threads and `rfactor` do not have at hand."""
    for part in (*combiner.result, *combiner.identity_element):
        if strays := [x for x in walk(part) if isinstance(x, Read | AxisVar)]:
            raise ExpressionError(
                f"the reducer {combiner.name} uses {strays[-1]}",
                why="fcombine and fidentity may use only their arguments, constants and scalars from te.var",
                fix="pass that value as one more part of a tuple, or as init=; or make it a te.var",
                kind="bad-reduction",
            )


def comm_reducer(fcombine: Callable[[Any, Any], Any], fidentity: Callable[..., Any], name: str = "reduce") -> Reducer:
    """Make a reducer of your own, which is then used as `te.sum` is.

    Args:
        fcombine: a commutative, associative function of two values, or of two tuples of them.
        fidentity: a function from the dtype of each part to the value, or the tuple, that changes nothing.
        name: the name that printed programs and errors show.
    """
    if not callable(fcombine) or not callable(fidentity):
        raise ExpressionError(
            f"fcombine and fidentity of {name} must both be functions",
            fix="write fcombine as lambda a, b: ..., and fidentity as lambda dtype: ...",
            kind="bad-reduction",
        )
    _check_takes(fcombine, 2, f"fcombine of {name}", "the two values, or tuples, to combine")
    return Reducer(fcombine, fidentity, name)


def plain_reducer(combiner: CommReducer) -> type[Expr] | None:
    """Return Add, Min or Max if that is all that a reducer does, whatever it is called."""
    first, *others = combiner.result
    is_plain = (
        not others and isinstance(first, Add | Min | Max) and {first.a, first.b} == {*combiner.lhs, *combiner.rhs}
    )
    return type(first) if is_plain else None


def adding_parts(combiner: CommReducer) -> list[int]:
    """Return the numbers of the parts that are plain sums, on which no other part depends."""
    parts = []
    for number, (result, *operands) in enumerate(zip(combiner.result, combiner.lhs, combiner.rhs, strict=True)):
        is_sum = isinstance(result, Add) and {*map(id, result.children)} == {*map(id, operands)}
        if is_sum and all(x is result or x.variables.isdisjoint(operands) for x in combiner.result):
            parts.append(number)
    return parts


def _extremes(dtype: DType) -> tuple[float, float]:
    return (-math.inf, math.inf) if dtype.is_float else dtype.limits


sum = comm_reducer(lambda x, y: binary(Add, x, y), lambda dtype: const(0, dtype), "sum")
min = comm_reducer(lambda x, y: binary(Min, x, y), lambda dtype: const(_extremes(dtype)[1], dtype), "min")
max = comm_reducer(lambda x, y: binary(Max, x, y), lambda dtype: const(_extremes(dtype)[0], dtype), "max")
