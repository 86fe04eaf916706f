"""Operators that move elements and do no arithmetic on them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import simplify_index
from tex.dtype import INT32
from tex.errors import ExpressionError
from tex.te.declare import compute
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import ceildiv
from tex.tir.expr import ONE, ZERO, Expr, IntImm, Max, Min, binary, convert
from tex.tir.indices import as_index, as_shape
from tex.tir.tracing import is_known
from tex.topi.ops.operands import (
    check_choice,
    check_layout,
    check_shape,
    check_tensor,
    clamp,
    differ,
    dimension_of,
    dimensions_of,
    new_dimension,
    per_direction,
    ravel_index,
    replaced,
    several,
    share,
    simplified,
    unravel_index,
    whole_number,
)
from tex.topi.ops.windows import read, window_counts
from tex.topi.tag import BROADCAST, INJECTIVE


def broadcast_to(data: Tensor, shape: Sequence[Any]) -> Tensor:
    """Repeat a tensor until it has a shape, as NumPy's broadcasting does.

    Args:
        data: the tensor.
        shape: the shape of the result.
    """
    check_tensor("broadcast_to", data)
    extents = as_shape(shape, "T_broadcast_to")
    new = len(extents) - data.ndim
    if new < 0 or any(a is not ONE and differ(a, b) for a, b in zip(data.shape, extents[new:], strict=True)):
        raise ExpressionError(
            f"cannot broadcast {data.name} {data.shape} to {extents}",
            fix="keep each of its extents that is not 1, and add dimensions only in front",
            kind="bad-shape",
        )

    def element(*indices: Expr) -> Expr:
        return data(*(0 if extent is ONE else i for extent, i in zip(data.shape, indices[new:], strict=True)))

    return compute(extents, element, "T_broadcast_to", BROADCAST)


def transpose(a: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Put the dimensions in another order.

    Args:
        a: the tensor.
        axes: for each dimension of the result, that of `a`. By default they are reversed.
    """
    check_tensor("transpose", a)
    every = list(range(a.ndim))
    order = [dimension_of(a, axis) for axis in several(axes)] or every[::-1]
    if sorted(order) != every:
        raise ExpressionError(
            f"{axes!r} does not name each dimension of {a.name} once",
            fix=f"give a permutation of {every}",
            kind="bad-shape",
        )
    shape = [a.shape[dimension] for dimension in order]
    return compute(shape, lambda *i: a(*(i[order.index(n)] for n in every)), "T_transpose", INJECTIVE)


def reshape(a: Tensor, newshape: Sequence[Any]) -> Tensor:
    """Give the same elements, in row-major order, another shape.

    Args:
        a: the tensor.
        newshape: a shape with as many elements.
    """
    check_tensor("reshape", a)
    shape = as_shape(newshape, "T_reshape")
    if differ(math.prod(a.shape, start=ONE), math.prod(shape, start=ONE)):
        raise ExpressionError(
            f"cannot reshape {a.name} {a.shape} to {shape}, of another size",
            fix="choose extents whose product is its number of elements",
            kind="bad-shape",
        )
    runs = list(itertools.pairwise([(0, 0), *_common_cuts(a.shape, shape), (a.ndim, len(shape))]))

    def element(*i: Expr) -> Expr:
        parts = (unravel_index(ravel_index(i[k:end], shape[k:end]), a.shape[n:stop]) for (n, k), (stop, end) in runs)
        return a(*itertools.chain(*parts))

    return compute(shape, element, "T_reshape", INJECTIVE)


def _common_cuts(old: Sequence[Expr], new: Sequence[Expr]) -> list[tuple[int, int]]:
    """Find where two shapes have as many elements so far, so that no index is divided by an extent that only passes.

    With constant shapes, the simplifier finds that out.
    """
    if not any(x.variables for x in (*old, *new)):
        return []
    counts = [[simplified(math.prod(x[:n], start=ONE)) for n in range(1, len(x))] for x in (old, new)]
    places = [{count: n for n, count in enumerate(own, 1) if count is not ZERO} for own in counts]
    return [(n, places[1][count]) for count, n in places[0].items() if count in places[1]]


def _repeated(a: Tensor, shape: Sequence[Any], new: Collection[int], name: str) -> Tensor:
    """Repeat `a` along those dimensions of `shape` that it lacks."""
    return compute(shape, lambda *i: a(*(x for n, x in enumerate(i) if n not in new)), name, BROADCAST)


def expand_dims(a: Tensor, axis: int, num_newaxis: int = 1) -> Tensor:
    """Insert dimensions of extent 1.

    Args:
        a: the tensor.
        axis: where they stand, with -1 for last.
        num_newaxis: how many.
    """
    check_tensor("expand_dims", a)
    n, count = new_dimension(a, axis), whole_number(num_newaxis, "num_newaxis", 0)
    return _repeated(a, [*a.shape[:n], *[1] * count, *a.shape[n:]], range(n, n + count), "T_expand_dims")


def expand_like(a: Tensor, shape_like: Tensor, axis: Sequence[int]) -> Tensor:
    """Undo the shape of a reduction, by repeating its result.

    Args:
        a: the result.
        shape_like: a tensor with the shape from before the reduction.
        axis: the dimensions that were reduced.
    """
    check_tensor("expand_like", shape_like)
    new = dimensions_of(shape_like, axis)
    check_shape("expand_like", a, [extent for n, extent in enumerate(shape_like.shape) if n not in new])
    return _repeated(a, shape_like.shape, new, "T_expand_like")


def squeeze(a: Tensor, axis: Any = None) -> Tensor:
    """Drop dimensions of extent 1.

    Args:
        a: the tensor.
        axis: a dimension or a list of them, or None for all that are known to have that extent.
    """
    check_tensor("squeeze", a)
    asked = range(a.ndim) if axis is None else dimensions_of(a, axis)
    gone = [n for n in asked if is_known(Poly.of(a.shape[n]).expr().equal(1))]
    if axis is not None and (wide := [n for n in asked if n not in gone]):
        raise ExpressionError(
            f"cannot squeeze axis {wide[0]} of {a.name} {a.shape}: it is not 1",
            fix="name only axes of extent 1, or slice that one first",
            kind="bad-shape",
        )
    kept = [n for n in range(a.ndim) if n not in gone]

    def element(*i: Expr) -> Expr:
        return a(*(0 if n in gone else i[kept.index(n)] for n in range(a.ndim)))

    return compute([a.shape[n] for n in kept], element, "T_squeeze", INJECTIVE)


def flatten(data: Tensor) -> Tensor:
    """Keep the first dimension, and join the rest.

    Args:
        data: the tensor.
    """
    check_tensor("flatten", data)
    batch, rest = data.shape[dimension_of(data, 0)], data.shape[1:]
    shape = batch, math.prod(rest, start=ONE)
    return compute(shape, lambda n, i: data(n, *unravel_index(i, rest)), "T_flatten", INJECTIVE)


def flip(a: Tensor, axis: int = 0) -> Tensor:
    """Reverse a tensor along one dimension.

    Args:
        a: the tensor.
        axis: the dimension.
    """
    check_tensor("flip", a)
    n = dimension_of(a, axis)
    return compute(a.shape, lambda *i: a(*replaced(i, n, a.shape[n] - 1 - i[n])), "T_flip", INJECTIVE)


def strided_slice(
    a: Tensor,
    begin: Sequence[Any],
    end: Sequence[Any],
    strides: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    slice_mode: str = "end",
    assume_inbound: bool = True,
) -> Tensor:
    """Slice as Python's `a[begin:end:stride]` does, in several dimensions.

    Args:
        a: the tensor.
        begin: the start in each.
        end: the end in each.
        strides: the step in each, a constant.
        axes: the dimensions, by default the first ones.
        slice_mode: with "size", `end` has the lengths, where -1 means all the rest, and the strides are ignored.
        assume_inbound: whether a symbolic limit, which counts from the start, is left for the call to check. Otherwise
            it is moved into the range.
    """
    check_tensor("strided_slice", a)
    check_choice("slice_mode", slice_mode, ["end", "size"])
    limits = [several(begin), several(end), several(strides) if slice_mode == "end" else []]
    dimensions = range(a.ndim) if axes is None else dimensions_of(a, axes)
    if max(map(len, limits)) > len(dimensions):
        what = f"strided_slice is given limits for {max(map(len, limits))} axes, but has {len(dimensions)} to slice"
        raise ExpressionError(what, fix="give at most one begin, end and stride for each axis", kind="bad-shape")
    starts: list[Expr] = [ZERO] * a.ndim
    shape, steps = a.shape, [1] * a.ndim
    for n, first, last, step in itertools.zip_longest(dimensions, *limits):
        steps[n] = 1 if step is None else whole_number(step, "a stride of strided_slice", None)
        if not steps[n]:
            raise ExpressionError(
                "a stride of strided_slice cannot be 0", fix="use 1 to take every element", kind="bad-shape"
            )
        ends = (ZERO, shape[n]) if steps[n] > 0 else (-ONE, shape[n] - 1)
        usual_start, usual_stop = ends if steps[n] > 0 else ends[::-1]
        starts[n] = usual_start if first is None else _limit(first, shape[n], ends, assume_inbound)
        if slice_mode == "size" and last is not None:
            is_open = is_known(Poly.of(size := as_index(last, "a size")).expr() < 0)
            stop = shape[n] if is_open else binary(Min, starts[n] + size, shape[n])
        else:
            stop = usual_stop if last is None else _limit(last, shape[n], ends, assume_inbound)
        span = stop - starts[n] if steps[n] > 0 else starts[n] - stop
        shape[n] = simplify_index(ceildiv(binary(Max, span, 0), abs(steps[n])), Facts())

    def element(*indices: Expr) -> Expr:
        return a(*(start + i * step for i, start, step in zip(indices, starts, steps, strict=True)))

    return compute(shape, element, "T_strided_slice", INJECTIVE)


def _limit(given: Any, extent: Expr, ends: tuple[Expr, Expr], is_inside: bool) -> Expr:
    limit = as_index(given, "a limit of strided_slice")
    is_from_the_end = is_known(limit < 0)
    if not isinstance(limit, IntImm) and not is_from_the_end:
        return limit if is_inside else clamp(limit, *ends)
    if isinstance(limit, IntImm) and not INT32.holds(abs(limit.value) + 1):  # the usual way to say "to the end"
        return ends[1] if limit.value > 0 else ends[0]
    limit = convert(limit.value) if isinstance(limit, IntImm) else limit  # in 32 bits, whatever it was given in
    return binary(Max, extent + limit, ends[0]) if is_from_the_end else binary(Min, limit, ends[1])


def sliding_window(data: Tensor, axis: int, window_shape: Sequence[Any], strides: Sequence[Any]) -> Tensor:
    """Gather the windows that slide over a tensor.

    The dimensions from `axis` on count the windows, and as many more at the end run through one.

    Args:
        data: the tensor.
        axis: the first dimension that they slide along.
        window_shape: a window's extent in that dimension and each later one.
        strides: the step between two windows in each of those.
    """
    check_tensor("sliding_window", data)
    n = dimension_of(data, axis)
    window, steps = (
        per_direction(x, "the window and its strides", 1, (data.ndim - n,)) for x in (window_shape, strides)
    )

    def element(*i: Expr) -> Expr:
        ways = zip(i[n : data.ndim], steps, i[data.ndim :], strict=True)
        return data(*i[:n], *(place * step + tap for place, step, tap in ways))

    shape = [*data.shape[:n], *window_counts(data, data.shape[n:], window, steps), *window]
    return compute(shape, element, "T_sliding_window", INJECTIVE)


def depth_to_space(data: Tensor, block_size: int, layout: str = "NCHW", mode: str = "DCR") -> Tensor:
    """Spread channels over square blocks of pixels.

    Args:
        data: the image.
        block_size: the side of a block of pixels.
        layout: the order of the dimensions, such as "NCHW" or "NHWC".
        mode: whether a block's channels are far apart ("DCR") or adjacent ("CRD").
    """
    extents, size = check_layout("depth_to_space", data, layout, "NCHW"), whole_number(block_size, "block_size")
    check_choice("mode", mode, ["DCR", "CRD"])
    channels = share(extents["C"], size**2, f"the {extents['C']} channels of {data.name} do not fill blocks of {size}²")

    def element(*indices: Expr) -> Expr:
        at = dict(zip(layout, indices, strict=True))
        place = at["H"] % size * size + at["W"] % size
        channel = place * channels + at["C"] if mode == "DCR" else at["C"] * size**2 + place
        return read(data, layout, at | {"C": channel, "H": at["H"] // size, "W": at["W"] // size})

    extents |= {"C": channels, "H": extents["H"] * size, "W": extents["W"] * size}
    return compute(extents.values(), element, "depth_to_space", INJECTIVE)


def space_to_depth(data: Tensor, block_size: int, layout: str = "NCHW") -> Tensor:
    """Gather square blocks of pixels into channels, which undoes `depth_to_space` in its "DCR" mode.

    Args:
        data: the image.
        block_size: the side of a block of pixels.
        layout: the order of the dimensions, such as "NCHW" or "NHWC".
    """
    extents, size = check_layout("space_to_depth", data, layout, "NCHW"), whole_number(block_size, "block_size")
    what = f"{data.name} is {extents['H']} × {extents['W']}, which does not make whole blocks of {size}"
    channels = extents["C"]

    def element(*indices: Expr) -> Expr:
        at = dict(zip(layout, indices, strict=True))
        y, x, channel = unravel_index(at["C"], [size, size, channels])
        return read(data, layout, at | {"C": channel, "H": at["H"] * size + y, "W": at["W"] * size + x})

    extents |= {"C": channels * size**2} | {x: share(extents[x], size, what) for x in "HW"}
    return compute(extents.values(), element, "space_to_depth", INJECTIVE)
