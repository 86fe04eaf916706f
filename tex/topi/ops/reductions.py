"""Reductions over some of a tensor's dimensions. `axis` is one, a list, or None for all; it may count from the end."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tex.arith.poly import Poly
from tex.dtype import INT32
from tex.errors import ExpressionError
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.api import intrinsics as scalar, reduction
from tex.tir.api.reduction import AnyOrder, Reducer, comm_reducer
from tex.tir.axis import IterVar
from tex.tir.expr import FALSE, ONE, TRUE, Expr, const
from tex.tir.indices import as_shape
from tex.topi.ops.elementwise import each
from tex.topi.ops.operands import check_tensor, get_const_tuple, ravel_index, reduced_dimensions
from tex.topi.tag import BROADCAST, COMM_REDUCE, COMM_REDUCE_IDX


def _reduce(
    name: str, data: Tensor, axis: Any, keepdims: bool, tag: str, rule: Callable[[Expr, list[IterVar]], Any]
) -> Any:
    """Declare a reduction of `data`, whose `rule` takes an element and the reduce axes."""
    axes = {n: reduce_axis((0, data.shape[n]), f"k{n}") for n in reduced_dimensions(name, data, axis)}
    kept = [dimension for dimension in range(data.ndim) if keepdims or dimension not in axes]

    def element(*indices: Expr) -> Any:
        place = dict(zip(kept, indices, strict=True)) | axes
        return rule(data(*(place[dimension] for dimension in range(data.ndim))), list(axes.values()))

    shape = [1 if dimension in axes else data.shape[dimension] for dimension in kept]
    return compute(shape, element, f"{data.name}_red", tag, None, [f"ax{n}" for n in range(len(kept))])


def _operator(reducer: Reducer, prepare: Callable[[Expr], Expr] = operator.pos) -> Callable[..., Tensor]:
    def apply(data: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        """Reduce a tensor over some of its dimensions.

        Args:
            data: the tensor.
            axis: a dimension, a list of them, or None for all. A negative one counts from the end.
            keepdims: whether the reduced dimensions stay, with an extent of 1.
        """
        result: Tensor = _reduce(
            reducer.name, data, axis, keepdims, COMM_REDUCE, lambda x, axes: reducer(prepare(x), axis=axes)
        )
        return result

    return apply


sum, min, max = map(_operator, [reduction.sum, reduction.min, reduction.max])
product = comm_reducer(operator.mul, lambda dtype: const(1, dtype), "prod")
prod = _operator(product)
all = _operator(comm_reducer(scalar.all, lambda _: TRUE, "all"), scalar.as_condition)
any = _operator(comm_reducer(scalar.any, lambda _: FALSE, "any"), scalar.as_condition)


def collapse_sum(data: Tensor, target_shape: Any) -> Tensor:
    """Sum a tensor down to a shape that broadcasts to its own, which undoes `broadcast_to` in a gradient.

    Args:
        data: the tensor.
        target_shape: the shape of the result. From the last dimension back, each extent is that of `data`, or 1.
    """
    check_tensor("collapse_sum", data)
    shape = as_shape(target_shape, "collapse_sum")
    kept = [n for n in range(-len(shape), 0) if shape[n] is not ONE]
    if builtins.any(n < -data.ndim or Poly.of(shape[n] - data.shape[n]).value != 0 for n in kept):
        what = f"collapse_sum cannot sum {data.name} {data.shape} down to {list(shape)}"
        raise ExpressionError(what, fix="from the back, give each dimension its own extent or 1", kind="bad-shape")
    axes = {n: reduce_axis((0, data.shape[n]), f"k{n + data.ndim}") for n in range(-data.ndim, 0) if n not in kept}

    def element(*i: Expr) -> Expr:
        term = data(*(axes[n] if n in axes else i[n] for n in range(-data.ndim, 0)))
        return reduction.sum(term, axis=list(axes.values())) if axes else term

    return compute(shape, element, f"{data.name}_red", COMM_REDUCE if axes else BROADCAST)


def _position_of(extreme: Reducer, beats: Callable[[Any, Any], Any]) -> Callable[..., Tensor]:
    name = f"arg{extreme.name}"

    def apply(data: Tensor, axis: Any = None, keepdims: bool = False, select_last_index: bool = False) -> Tensor:
        """Find the position of the extreme element, as an int32.

        It is counted through all of `axis` in row-major order. As in NumPy, NaN beats every number.

        Args:
            data: the tensor.
            axis: a dimension, a list of them, or None for all. A negative one counts from the end.
            keepdims: whether the reduced dimensions stay, with an extent of 1.
            select_last_index: whether a tie goes to the last position, rather than the first.
        """

        def wins(a: Expr, b: Expr) -> Expr:
            return scalar.any(beats(a, b), scalar.all(a != a, b == b)) if a.dtype.is_float else beats(a, b)

        def combine(x: Sequence[Expr], y: Sequence[Expr]) -> list[Expr]:
            """Keep the better of two (position, value). Ties go by position, so the order of steps does not matter."""
            is_nearer = x[0] > y[0] if select_last_index else x[0] < y[0]
            keeps_x = scalar.any(wins(x[1], y[1]), scalar.all(~wins(y[1], x[1]), is_nearer))
            return [scalar.if_then_else(keeps_x, a, b) for a, b in zip(x, y, strict=True)]

        def candidate(x: Expr, axes: list[IterVar]) -> Any:
            if 0 in get_const_tuple(k.dom.extent for k in axes):
                raise ExpressionError(
                    f"{name} needs an element, but {data.name} is {data.shape}",
                    fix="reduce over axes that are not empty",
                    kind="bad-shape",
                )
            position = ravel_index(axes, [k.dom.extent for k in axes]).astype(INT32)
            return reducer((position, x), axis=axes)

        nowhere = -1 if select_last_index else scalar.max_value(INT32)
        reducer = comm_reducer(combine, lambda _, dtype: (nowhere, extreme.fidentity(dtype)), name)
        reducer.kind = AnyOrder
        position, _ = _reduce(name, data, axis, keepdims, COMM_REDUCE_IDX, candidate)
        return each(name, operator.pos, position)  # a tensor of its own, so that the values are no output

    return apply


argmin, argmax = _position_of(reduction.min, operator.lt), _position_of(reduction.max, operator.gt)
