"""Operators that read or write where another tensor says, and those that compute from the indices themselves."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tex.arith.poly import Poly
from tex.dtype import INT32, INT64
from tex.frontend.onnx import sizes
from tex.frontend.onnx.folding import Array
from tex.frontend.onnx.formulas import as_size, dimensions_under, progression
from tex.frontend.onnx.operators.movement import Span, reshaped
from tex.frontend.onnx.operators.signatures import Known, Number, Translator
from tex.frontend.onnx.sizes import Size, as_usual
from tex.frontend.onnx.values import (
    array_in,
    converted,
    element,
    fixed,
    formulas_at,
    inputs_under,
    is_static,
    known,
    number_in,
    require,
    shape_of,
    static,
)
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.api import reduction
from tex.tir.api.intrinsics import all, any, choose, if_then_else
from tex.tir.api.reduction import Reducer
from tex.tir.expr import TRUE, ZERO, Expr, Var, convert
from tex.tir.indices import as_index, with_values
from tex.topi.ops import indexing
from tex.topi.ops.movement import transpose
from tex.topi.ops.operands import check_choice, clamp, dimension_of, new_dimension, ravel_index, replaced, wide_type
from tex.topi.ops.reductions import product
from tex.topi.tag import INJECTIVE

Lookup = Callable[..., Expr]  # from a place in a tensor of indices to the index there


def _from_start(indices: Array, extent: Any) -> Array:
    """Check and normalize known indices, of which the negative ones count from the end."""
    require(indices.dtype.kind in "iu", f"indices must be integers, not {indices.dtype}")
    require(np.all((-np.asarray(extent) <= indices) & (indices < extent)), f"an index is outside the extent {extent}")
    return np.where(indices < 0, indices + extent, indices).astype("int64")


def lookup(table: Array) -> Lookup:
    """Turn known indices into arithmetic, which a schedule can bound, if they rise evenly; or else into reads."""
    if not table.size:
        return lambda *_: ZERO
    if evenly := progression(table):
        return lambda *i: as_index(evenly(*i), "an index")
    last = int(table.max())
    stored = known(table, "indices", INT32 if INT32.holds(last) else INT64)
    return lambda *i: clamp(stored(*i), 0, last)  # which changes none, but proves that they need no test


def _check_known(indices: Tensor, extents: Sequence[Size]) -> None:
    """Refuse now what every call would. The last dimension of the indices goes through the `extents`, if several."""
    if (array := array_in(indices)) is None or not array.size:
        return
    require(array.dtype.kind in "iu", f"indices must be integers, not {array.dtype}")
    for own, extent in zip(array.reshape(-1, len(extents)).T, extents, strict=True):
        require(max(int(own.max()), -1 - int(own.min())) < extent, f"an index is outside the extent {extent}")


def _places(indices: Tensor, extent: Size) -> Lookup:
    """Count from the start of `extent` with indices of which the negative ones count from its end."""
    _check_known(indices, [extent])
    if (array := array_in(indices)) is not None:
        if isinstance(extent, int):
            return lookup(_from_start(array, extent))
        if np.all(array >= 0):
            return lookup(array.astype("int64"))
        if np.all(array < 0):
            beyond = lookup(array.astype("int64") - (least := int(array.min())))
            return lambda *i: extent + least + beyond(*i)
    elif not inputs_under(indices) and (place := _rising(indices, extent)):
        return place
    return lambda *i: indexing.from_start(indices(*i), extent, "Gather")


def _loops_over(shape: Sequence[Size]) -> tuple[list[Expr], dict[Var, Expr]]:
    """Make an index for each dimension, and give the extents of those that are variables."""
    indices: list[Expr] = [ZERO if extent == 1 else Var(f"u{n}", INT32) for n, extent in enumerate(shape)]
    return indices, {i: convert(extent) for i, extent in zip(indices, shape, strict=True) if isinstance(i, Var)}


def _evenly(index: Expr, loops: Mapping[Var, Expr], extent: Size) -> tuple[Size, dict[Var, int]] | None:
    """Find the start of an index and its step in each loop, if it rises evenly. It must then stay inside `extent`."""
    slopes = {var: Poly.of(index).slope(var) for var in loops if var in index.variables}
    steps = {var: step for var, step in slopes.items() if step is not None and step > 0}
    if len(steps) < len(slopes) or (start := as_size(with_values(index, dict.fromkeys(steps, ZERO)))) is None:
        return None
    start = start + extent if not steps and sizes.is_proved(start < 0) else start
    if not sizes.is_proved(start >= 0) and not (isinstance(start, Expr) and as_usual(start >= 0) is TRUE):
        return None
    last = sizes.size(start + sum((loops[var] - 1) * step for var, step in steps.items()))
    unless_empty = (count <= 0 for count in loops.values() if not sizes.is_proved(any(count > 0, last < extent)))
    require(any(last < extent, *unless_empty), f"the index {last} is outside the extent {extent}")
    return start, steps


def _rising(indices: Tensor, extent: Size) -> Lookup | None:
    """Turn indices such as the positions `past + i` into arithmetic, which is checked before any kernel runs."""
    place, loops = _loops_over(shape_of(indices))
    parts = formulas_at(indices, "indices", [place], loops) if indices.dtype.is_integer else None
    if parts is None or (found := _evenly(parts[0], loops, extent)) is None:
        return None
    start, steps = found
    return lambda *i: convert(
        sum((own * steps[x] for own, x in zip(i, place, strict=True) if isinstance(x, Var) and x in steps), start)
    )


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    n = dimension_of(x, axis)
    index, end = _places(indices, shape_of(x)[n]), n + indices.ndim
    shape = replaced(x.shape, n, *indices.shape)
    return compute(shape, lambda *i: x(*i[:n], index(*i[n:end]), *i[end:]), "T_gather", INJECTIVE)


def _check_fits(x: Tensor, shape: Sequence[Size], n: int) -> None:
    what = f"indices of shape {shape} do not fit a tensor of shape {x.shape}"
    require(len(shape) == x.ndim, what)
    for own, extent in zip(replaced(shape, n), replaced(shape_of(x), n), strict=True):
        require(own <= extent, what)


def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    _check_fits(x, shape_of(indices), n := dimension_of(x, axis))
    _check_known(indices, [shape_of(x)[n]])
    return indexing.gather(x, n, indices)


def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    """Gather by indices whose parts lie along the last dimension, where topi has them along the first."""
    fixed(indices.shape[-1:], "the number of parts of an index")
    result = indexing.gather_nd(x, transpose(indices, [-1, *range(indices.ndim - 1)]), batch_dims)
    _check_known(indices, shape_of(x)[batch_dims:][: shape_of(indices)[-1]])
    return result


def compress(x: Tensor, condition: Array, *, axis: int | None = None) -> Tensor:
    x = reshaped(x, [sizes.product(shape_of(x))]) if axis is None else x
    return gather(x, known(np.flatnonzero(condition)), axis=axis or 0)


_REDUCERS = {"add": reduction.sum, "mean": reduction.sum, "mul": product, "max": reduction.max, "min": reduction.min}
_MOST_JOINED = 32  # updates of one place, in one stage


def _scattered(x: Tensor, places: Array, updates: Tensor, how: str) -> Tensor:
    """Copy `x`, with `updates[u]` put at the first indices `places[u]`, or combined with what is there.

    The places are known, so this is a gather, by a table of the update that each place takes. Of several, that is the
    last, or else their reduction.
    """
    depth, reducer = places.shape[1], _REDUCERS.get(how)
    extents = fixed(x.shape[:depth], "the extents that it scatters into")
    targets = _from_start(places, extents) @ np.array([math.prod(extents[n + 1 :]) for n in range(depth)], "int64")
    if not targets.size:
        return x
    counts = np.bincount(targets, minlength=math.prod(extents))
    if reducer is not None:
        dtype = INT64 if how == "mean" and not x.dtype.is_float else wide_type(x.dtype)
        x, updates = converted(x, dtype), converted(updates, dtype)
        while len(np.unique(targets)) < len(targets):
            targets, updates = _joined(targets, updates, reducer)
    table = np.full(len(counts), -1)
    np.maximum.at(table, targets, np.arange(len(targets)))
    sources, terms = known(table, "sources"), known(counts + 1, "counts")

    def rule(*i: Expr) -> Expr:
        source = sources(place := ravel_index(i[:depth], extents))
        new = updates(clamp(source, 0, len(targets) - 1), *i[depth:])
        new = new if reducer is None else reducer.fcombine(x(*i), new)
        if how == "mean":
            new = new / terms(place) if x.dtype.is_float else new // terms(place)
        return if_then_else(source < 0, x(*i), new)

    return compute(x.shape, rule, "T_scatter", INJECTIVE)


def _joined(targets: Array, updates: Tensor, reducer: Reducer) -> tuple[Array, Tensor]:
    """Make fewer updates that have the same effect. Each is the reduction of several that share a target."""
    order = np.argsort(targets, kind="stable")
    ordered = targets[order]
    columns = (np.arange(len(order)) - np.searchsorted(ordered, ordered)) % _MOST_JOINED
    rows = np.cumsum(columns == 0) - 1
    table = np.full((rows[-1] + 1, columns.max() + 1), -1)
    table[rows, columns] = order
    sources, k = known(table, "sources"), reduce_axis((0, table.shape[1]), "k")

    def rule(row: Expr, *i: Expr) -> Any:
        return reducer(updates(clamp(sources(row, k), 0, len(order) - 1), *i), axis=k, where=sources(row, k) >= 0)

    return ordered[columns == 0], compute([len(table), *updates.shape[1:]], rule, "T_scatter_joined")


def _into_slice(x: Tensor, indices: Tensor, updates: Tensor, how: str) -> Tensor | None:
    """Scatter at indices that go through a box, as those of `x[:, 1:n:2] = updates` do. Any others give None."""
    *counts, depth = shape_of(indices)
    update, loops = _loops_over(counts)
    parts = formulas_at(indices, "indices", [[*update, n] for n in range(depth)], loops)
    spans: list[tuple[Var | None, Span]] = []
    for part, extent in zip(parts or (), shape_of(x), strict=False):
        if (found := _evenly(part, loops, extent)) is None or len(found[1]) > 1:
            return None
        var, step = next(iter(found[1].items()), (None, 1))
        spans.append((var, Span(found[0], 1 if var is None else loops[var], step)))
    if parts is None or Counter(var for var, _ in spans if var is not None) != Counter(iter(loops)):
        return None

    def rule(*i: Expr) -> Expr:
        place, hits = dict[Var, Expr](), []
        for index, (var, (start, length, step)) in zip(i, spans, strict=False):
            hits += [index >= start, index < start + length * step, ((index - start) % step).equal(0)]
            place |= {} if var is None else {var: (index - start) // step}
        new = updates(*(with_values(u, place) for u in update), *i[depth:])
        return if_then_else(all(True, *hits), new if how == "none" else _REDUCERS[how].fcombine(x(*i), new), x(*i))

    return compute(x.shape, rule, "T_scatter", INJECTIVE)


def scatter_nd(x: Tensor, indices: Known, updates: Tensor, *, reduction: str = "none") -> Tensor:
    check_choice("reduction", reduction, ["none", *_REDUCERS])
    *places, _ = shape_of(indices)
    (depth,) = fixed(indices.shape[-1:], "the number of parts of an index")
    rest, count = shape_of(x)[depth:], sizes.product(places)
    fits = depth <= x.ndim and sizes.are_equal(shape_of(updates), [*places, *rest])
    require(fits, f"indices of shape {indices.shape} do not put {updates.shape} into {x.shape}")
    varies = dimensions_under(indices) or not is_static(shape_of(x)[:depth])
    if varies and reduction != "mean" and (result := _into_slice(x, indices, updates, reduction)) is not None:
        return result
    return _scattered(x, static(indices, "indices").reshape(count, depth), reshaped(updates, [count, *rest]), reduction)


def scatter_elements(x: Tensor, indices: Known, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    _check_fits(x, shape_of(indices), n := dimension_of(x, axis))
    require(indices.dtype.is_integer, f"indices must be integers, not {indices.dtype}")

    def part(*i: Expr) -> Expr:
        return choose(i[-1], [y.astype(INT64) for y in replaced(i[:-1], n, element(indices, *i[:-1]))])

    return scatter_nd(x, compute([*indices.shape, x.ndim], part, "places"), updates, reduction=reduction)


def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    batch, time = dimension_of(x, batch_axis), dimension_of(x, time_axis)
    require(sizes.are_equal(shape_of(lengths), [shape_of(x)[batch]]), f"{lengths.shape} lengths do not fit {x.shape}")

    def rule(*i: Expr) -> Expr:
        """Read one element. An impossible length is taken for the index, so that the read reports it."""
        length = lengths(i[batch])
        reversed_index = if_then_else(i[time] < length, length - 1 - i[time], i[time])
        return x(*replaced(i, time, if_then_else(all(length >= 0, length <= x.shape[time]), reversed_index, length)))

    return compute(x.shape, rule, "T_reverse_sequence", INJECTIVE)


def one_hot(indices: Tensor, depth: Number, values: Tensor, *, axis: int = -1) -> Tensor:
    require(
        sizes.are_equal(shape_of(values), [2]), f"it needs an off and an on value, not a tensor of shape {values.shape}"
    )
    n, depth = new_dimension(indices, axis), sizes.size(depth)

    def rule(*i: Expr) -> Expr:
        index = element(indices, *replaced(i, n)).astype(INT64)
        return if_then_else(if_then_else(index < 0, index + depth, index).equal(i[n]), values(1), values(0))

    return compute([*indices.shape[:n], depth, *indices.shape[n:]], rule, "T_one_hot", INJECTIVE)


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
