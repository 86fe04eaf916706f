"""Operators that move elements to places that are known at import."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tex.frontend.onnx.operators.signatures import Ints, Sizes, Translator
from tex.frontend.onnx.sizes import (
    Size,
    as_hinted,
    assume,
    is_proved,
    is_true_at_hints,
    larger,
    product,
    quotient,
    size,
    smaller,
)
from tex.frontend.onnx.values import (
    array_in,
    broadcast_shape,
    element,
    filled,
    is_static,
    known,
    number_in,
    require,
    settled,
    shape_of,
)
from tex.te.declare import compute
from tex.te.tensor import Tensor
from tex.tir.api import intrinsics as scalar
from tex.tir.expr import Expr, convert
from tex.topi.ops import joining, movement, padding
from tex.topi.ops.operands import check_choice, dimension_of, dimensions_of
from tex.topi.tag import BROADCAST, INJECTIVE

_FAR = 10**9  # a limit of a slice from which an exporter means "to the end"


def reshaped(x: Tensor, shape: Sizes) -> Tensor:
    require(product(shape) == product(shape_of(x)), f"cannot reshape {x.shape} to {shape}, of another size")
    shape = [size(extent) for extent in shape]
    if (array := array_in(x)) is not None and is_static(shape):
        return known(array.reshape(shape), x.name, x.dtype)
    return x if shape == shape_of(x) else movement.reshape(x, shape)


def reshape(x: Tensor, shape: Sizes, *, allowzero: int = 0) -> Tensor:
    """Reshape `x`. An extent of 0 is that of `x` unless `allowzero`, and one of -1 is what the others leave."""
    old, shape = shape_of(x), list(shape)
    for n, extent in enumerate(shape):
        require(extent >= (-1 if isinstance(extent, int) else 0), f"{shape} is no shape")
        if not allowzero and extent == 0:
            shape[n] = old[n]
        elif (
            not allowzero
            and isinstance(extent, Expr)
            and n < x.ndim
            and size(quotient(old[n], extent) * extent) != old[n]
        ):
            what = f"an extent of 0 in {shape} would stand for that of {old}"
            require(scalar.any(extent > 0, old[n] <= 0), what)
    require(shape.count(-1) <= 1, f"{shape} is no shape")
    if -1 in shape:
        others = product([extent for extent in shape if extent != -1])
        shape[shape.index(-1)] = quotient(product(old), 1 if others == 0 else others)
    return reshaped(x, shape)


def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    require(-x.ndim <= axis <= x.ndim, f"a tensor of shape {x.shape} has no axis {axis}")
    return reshaped(x, [product(shape_of(x)[:axis]), product(shape_of(x)[axis:])])


def squeeze(x: Tensor, axes: Ints = ()) -> Tensor:
    shape = shape_of(x)
    gone = dimensions_of(x, axes) or [n for n, extent in enumerate(shape) if as_hinted(extent == 1)]
    for n in gone:
        require(shape[n] == 1, f"cannot squeeze axis {n} of {shape}: it is not 1")
    return (
        movement.squeeze(settled(x), gone)
        if 0 not in shape
        else filled([y for n, y in enumerate(shape) if n not in gone], 0, x.dtype)
    )


def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    rank = x.ndim + len(axes)
    new = {axis % rank for axis in axes if -rank <= axis < rank}
    require(len(new) == len(axes), f"{axes} are not distinct axes of a tensor of rank {rank}")
    extents = iter(x.shape)
    shape = [1 if n in new else next(extents) for n in range(rank)]
    return compute(shape, lambda *i: x(*(i[n] for n in range(rank) if n not in new)), "T_unsqueeze", INJECTIVE)


def expand(x: Tensor, shape: Sizes) -> Tensor:
    whole = broadcast_shape(shape_of(x), shape)
    if (array := array_in(x)) is not None and is_static(whole):
        return known(np.broadcast_to(array, whole), x.name, x.dtype)
    return x if whole == shape_of(x) else compute(whole, lambda *i: element(x, *i), "T_broadcast_to", BROADCAST)


def tile(x: Tensor, repeats: Sizes) -> Tensor:
    require(len(repeats) == x.ndim, f"{repeats} does not have a number for each dimension of {x.shape}")
    for count in repeats:
        require(count >= 0, f"it cannot make {count} copies")
    return joining.tile(x, repeats) if repeats else x


def concat(*parts: Tensor, axis: int) -> Tensor:
    kept = [x for x in parts if shape_of(x)[dimension_of(x, axis)] != 0] or parts[:1]
    return kept[0] if len(kept) == 1 else joining.concatenate(kept, axis)


class Span(NamedTuple):
    """Evenly spaced indices."""

    start: Size
    length: Size
    step: int = 1


def sliced(x: Tensor, spans: Mapping[int, Span]) -> Tensor:
    """Take the elements at these indices in some dimensions, and all of them in the others."""
    every = [Span(0, extent) for extent in shape_of(x)]
    kept = [spans.get(n, whole) for n, whole in enumerate(every)]
    kept = [Span(size(start), size(length), 1 if size(length) in (0, 1) else step) for start, length, step in kept]

    def rule(*indices: Expr) -> Expr:
        return x(*(own.start + i * own.step for i, own in zip(indices, kept, strict=True)))

    return x if kept == every else compute([own.length for own in kept], rule, "T_slice", INJECTIVE)


def _span(extent: Size, start: Size, end: Size, step: int) -> Span:
    """Find the indices of a slice, whose limits count from the end if they are negative, and stop at the edges."""
    require(step, "a step must not be 0")

    def place(limit: Size, least: Size, most: Size) -> Size:
        if isinstance(limit, int) and abs(limit) >= _FAR and assume(extent < abs(limit), f"{limit} stands for the end"):
            return most if limit > 0 else smaller(least, most)
        return smaller(larger(limit + extent if as_hinted(limit < 0) else limit, least), most)

    last = extent if step > 0 else extent - 1
    first, stop = place(start, 0, last), place(end, 0 if step > 0 else -1, last)
    length = larger(((stop - first if step > 0 else first - stop) - 1) // abs(step) + 1, 0)
    is_one_row = len(range(_FAR)[start:end:step]) == 1 if is_static([start, end]) else is_proved(length <= 1)
    if is_one_row and isinstance(length, Expr) and is_true_at_hints(length == 1):  # which then broadcasts, as it should
        assume(length == 1, f"it takes one element, which an extent of {extent} must have")
    return Span(first, length, step)


def slice_(x: Tensor, starts: Sizes, ends: Sizes, axes: Ints = (), steps: Ints = ()) -> Tensor:
    limits = zip(
        dimensions_of(x, list(axes or range(len(starts)))), starts, ends, steps or [1] * len(starts), strict=True
    )
    return sliced(x, {n: _span(shape_of(x)[n], *own) for n, *own in limits})


def split(x: Tensor, split: Sizes = (), *, axis: int = 0, num_outputs: int = 0, outputs: int) -> list[Tensor]:
    """Cut `x` along an axis. Without `split`, the parts are equal but for the last."""
    extent, count = shape_of(x)[n := dimension_of(x, axis)], num_outputs or outputs
    for condition in [sum(split) == extent, *(length >= 0 for length in split)] if split else ():
        require(condition, f"{split} does not split an extent of {extent}")
    lengths = split or [size((extent + count - 1) // count)] * count
    cuts = [smaller(cut, extent) for cut in itertools.accumulate(lengths, initial=0)]
    return [sliced(x, {n: Span(start, end - start)}) for start, end in itertools.pairwise([*cuts[:-1], extent])]


def pad(
    x: Tensor,
    pads: Sizes,
    constant_value: Tensor | None = None,
    axes: Ints = (),
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Tensor:
    """Pad `x`. Negative pads crop, before any others are filled."""
    check_choice("mode", mode, ["constant", "reflect", "edge", "wrap"])
    dimensions = dimensions_of(x, axes) or list(range(x.ndim))
    require(len(pads) == 2 * len(dimensions), f"{pads} does not have two numbers for each of {len(dimensions)} axes")
    before, after = (list[Size]([0] * x.ndim) for _ in range(2))
    for k, n in enumerate(dimensions):
        before[n], after[n] = pads[k :: len(dimensions)]
    if all(width == 0 for width in before + after):
        return x
    for extent, low, high in zip(shape_of(x), before, after, strict=True):
        require(extent + low + high >= 0, f"{pads} crops more than {x.shape} has")
    if mode == "constant":
        fill: Any = value if constant_value is None or 0 in shape_of(constant_value) else number_in(constant_value)
        return padding.pad_or_crop(x, [*map(convert, before)], [*map(convert, after)], fill, "T_pad")
    starts = [larger(-width, 0) for width in before]
    lengths = [
        extent + smaller(high, 0) - start for extent, high, start in zip(shape_of(x), after, starts, strict=True)
    ]
    x = sliced(x, {n: Span(start, larger(lengths[n], 0)) for n, start in enumerate(starts)})
    before, after = ([larger(width, 0) for width in side] for side in (before, after))
    if mode == "reflect":
        return padding.mirror_pad(x, before, after, "REFLECT")
    return padding.repeat_pad(x, before, after, mode)


def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return movement.depth_to_space(x, blocksize, mode=mode)


def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    check_choice("mode", mode, ["DCR", "CRD"])
    blocks = movement.space_to_depth(x, blocksize)
    if mode == "DCR":
        return blocks
    area, channels = blocksize**2, x.shape[1]
    return compute(blocks.shape, lambda n, c, *i: blocks(n, c % area * channels + c // area, *i), "T_crd", INJECTIVE)


OPERATORS: dict[str, Translator] = {
    "Concat": concat,
    "DepthToSpace": depth_to_space,
    "Expand": expand,
    "Flatten": flatten,
    "Pad": pad,
    "Reshape": reshape,
    "Slice": slice_,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Squeeze": squeeze,
    "Tile": tile,
    "Transpose": lambda x, *, perm=None: movement.transpose(x, perm),
    "Unsqueeze": unsqueeze,
}
