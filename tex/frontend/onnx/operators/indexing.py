"""Operators that read or write where another tensor says, and those that compute from the indices themselves."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tex.dtype import FLOAT32, INT64, promote
from tex.frontend.onnx.operators.movement import reshaped
from tex.frontend.onnx.operators.signatures import Int, Translator
from tex.frontend.onnx.values import (
    Array,
    array_in,
    converted,
    element,
    known,
    map_elements,
    number_in,
    require,
    shape_of,
)
from tex.te.tensor import Tensor
from tex.tir.expr import ZERO, Expr, Max, Min, binary
from tex.tir.indices import as_index
from tex.tir.intrinsics import if_then_else
from tex.topi import indexing
from tex.topi.operands import check_choice, clamp, declare, dimension_of, new_dimension, ravel_index, replaced
from tex.topi.tag import INJECTIVE

Lookup = Callable[..., Expr]  # from a place in a tensor of indices to the index there


def _from_start(indices: Array, extent: Any) -> Array:
    """Known indices, of which the negative ones count from the end."""
    require(indices.dtype.kind in "iu", f"indices must be integers, not {indices.dtype}")
    require(np.all((-np.asarray(extent) <= indices) & (indices < extent)), f"an index is outside the extent {extent}")
    return np.where(indices < 0, indices + extent, indices).astype("int64")


def lookup(table: Array) -> Lookup:
    """Known indices that rise evenly become arithmetic, which a schedule can bound. Others are read from memory."""
    if not table.size:
        return lambda *_: ZERO
    first = int(table.flat[0])
    steps = [int(table.take(min(1, extent - 1), n).flat[0]) - first for n, extent in enumerate(table.shape)]

    def evenly(*i: Any) -> Any:
        return sum((index * step for index, step in zip(i, steps, strict=True)), first)

    if np.all(evenly(*np.indices(table.shape, sparse=True)) == table):
        return lambda *i: as_index(evenly(*i), "an index")
    return known(table.astype("int32" if table.max() < 2**31 else "int64"), "indices")


def _inside(indices: Tensor, extent: int, *part: int) -> Lookup:
    """The indices into a dimension, at `part` of their last one. Only those that come from data need a clamp."""
    if (array := array_in(indices)) is not None:
        return lookup(_from_start(array[..., part[0]] if part else array, extent))
    require(extent, "it reads from a dimension that has no elements")

    def inside(*i: Expr) -> Expr:
        index = as_index(indices(*i, *part), "an index")
        return clamp(if_then_else(index < 0, index + extent, index), 0, extent - 1)

    return inside


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    n = dimension_of(x, axis)
    index, end = _inside(indices, shape_of(x)[n]), n + indices.ndim
    shape = replaced(x.shape, n, *indices.shape)
    return declare(shape, lambda *i: x(*i[:n], index(*i[n:end]), *i[end:]), "T_gather", INJECTIVE)


def _check_fits(x: Tensor, shape: list[int], n: int) -> None:
    fits = len(shape) == x.ndim and np.all(np.less_equal(replaced(shape, n), replaced(shape_of(x), n)))
    require(fits, f"indices of shape {shape} do not fit a tensor of shape {x.shape}")


def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    n = dimension_of(x, axis)
    _check_fits(x, shape_of(indices), n)
    index = _inside(indices, shape_of(x)[n])
    return declare(indices.shape, lambda *i: x(*replaced(i, n, index(*i))), "T_gather_elements", INJECTIVE)


def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    *places, depth = shape_of(indices)
    batch, rank = shape_of(x)[:batch_dims], len(places)
    fits = 0 <= batch_dims <= x.ndim - depth and places[:batch_dims] == batch
    require(fits, f"indices of shape {indices.shape} do not fit {x.shape} with batch_dims={batch_dims}")
    parts = [_inside(indices, shape_of(x)[batch_dims + n], n) for n in range(depth)]

    def chosen(*i: Expr) -> Expr:
        return x(*i[:batch_dims], *(index(*i[:rank]) for index in parts), *i[rank:])

    return declare([*places, *x.shape[batch_dims + depth :]], chosen, "T_gather_nd", INJECTIVE)


def compress(x: Tensor, condition: Array, *, axis: int | None = None) -> Tensor:
    x = reshaped(x, [math.prod(shape_of(x))]) if axis is None else x
    return gather(x, known(np.flatnonzero(condition)), axis=axis or 0)


_UPDATES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "none": lambda _, new: new,
    "add": operator.add,
    "mean": operator.add,
    "mul": operator.mul,
    "max": lambda old, new: binary(Max, old, new),
    "min": lambda old, new: binary(Min, old, new),
}


def _scattered(x: Tensor, places: Array, updates: Tensor, reduction: str) -> Tensor:
    """`x`, with `updates[u]` put at the first indices `places[u]`.

    The places are known, so this is a gather: each round has a table of the update, if any, that each place takes.
    """
    check_choice("reduction", reduction, _UPDATES)
    depth, update = places.shape[1], _UPDATES[reduction]
    extents = shape_of(x)[:depth]
    targets = _from_start(places, extents) @ np.array([math.prod(extents[n + 1 :]) for n in range(depth)], "int64")

    def after(old: Tensor, sources: Tensor) -> Tensor:
        def rule(*i: Expr) -> Expr:
            source = sources(ravel_index(i[:depth], extents))
            return if_then_else(source < 0, old(*i), update(old(*i), updates(binary(Max, source, 0), *i[depth:])))

        return declare(x.shape, rule, "T_scatter", INJECTIVE)

    left, result = np.arange(len(targets)), x
    if reduction == "mean":  # whose sum needs room
        result = converted(x, promote(x.dtype, FLOAT32 if x.dtype.is_float else INT64))
    while left.size:
        taken, first = np.unique(targets[left], return_index=True)
        table = np.full(math.prod(extents), -1, "int64")
        table[taken] = left[first]
        result, left = after(result, known(table, "sources")), np.delete(left, first)
    if reduction == "mean":
        counts = 1 + np.bincount(targets, minlength=math.prod(extents)).reshape(extents + [1] * (x.ndim - depth))
        result = map_elements(
            "mean", operator.truediv if x.dtype.is_float else operator.floordiv, result, known(counts)
        )
    return converted(result, x.dtype)


def scatter_nd(x: Tensor, indices: Array, updates: Tensor, *, reduction: str = "none") -> Tensor:
    *places, depth = indices.shape
    rest, count = shape_of(x)[depth:], math.prod(places)
    fits = depth <= x.ndim and shape_of(updates) == [*places, *rest]
    require(fits, f"indices of shape {list(indices.shape)} do not put {updates.shape} into {x.shape}")
    return _scattered(x, indices.reshape(count, depth), reshaped(updates, [count, *rest]), reduction)


def scatter_elements(x: Tensor, indices: Array, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    n = dimension_of(x, axis)
    _check_fits(x, list(indices.shape), n)
    places = np.stack(replaced(list(np.indices(indices.shape)), n, indices), axis=-1)
    return scatter_nd(x, places, updates, reduction=reduction)


def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    batch, time = dimension_of(x, batch_axis), dimension_of(x, time_axis)
    require(shape_of(lengths) == [shape_of(x)[batch]], f"{lengths.shape} lengths do not fit {x.shape}")

    def rule(*i: Expr) -> Expr:
        length = clamp(lengths(i[batch]), 0, x.shape[time])
        return x(*replaced(i, time, if_then_else(i[time] < length, length - 1 - i[time], i[time])))

    return declare(x.shape, rule, "T_reverse_sequence", INJECTIVE)


def one_hot(indices: Tensor, depth: Int, values: Tensor, *, axis: int = -1) -> Tensor:
    require(shape_of(values) == [2], f"it needs an off and an on value, not a tensor of shape {values.shape}")
    n = new_dimension(indices, axis)

    def rule(*i: Expr) -> Expr:
        index = element(indices, *replaced(i, n)).astype(INT64)
        return if_then_else(if_then_else(index < 0, index + depth, index).equal(i[n]), values(1), values(0))

    return declare([*indices.shape[:n], depth, *indices.shape[n:]], rule, "T_one_hot", INJECTIVE)


def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return indexing.trilu(x, 0 if k is None else number_in(k), bool(upper))


OPERATORS: dict[str, Translator] = {
    "Compress": compress,
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "OneHot": one_hot,
    "ReverseSequence": reverse_sequence,
    "Scatter": scatter_elements,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "Trilu": trilu,
}
