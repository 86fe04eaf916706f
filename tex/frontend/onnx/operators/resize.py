"""Resizing, one dimension at a time. Which pixels each one is made of, and their weights, are worked out at import."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tex.dtype import FLOAT32, FLOAT64
from tex.frontend.onnx.operators.indexing import gather, lookup
from tex.frontend.onnx.operators.signatures import Floats, Ints, Translator
from tex.frontend.onnx.values import Array, converted, known, map_elements, require, shape_of
from tex.te.declare import reduce_axis
from tex.te.tensor import Tensor
from tex.tir.expr import Expr, cast
from tex.tir.intrinsics import if_then_else, nearbyint
from tex.tir.reduction import sum
from tex.topi.joining import repeat
from tex.topi.operands import check_choice, declare, dimensions_of, replaced
from tex.topi.tag import INJECTIVE

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}
_MOST_UNROLLED = 4  # taps; a wider filter is a reduction


class _Stretch(NamedTuple):
    """A dimension goes from `old` pixels to `new`. `scale` is their ratio before `new` is rounded."""

    old: int
    new: int
    scale: Fraction

    def sources(self, mode: str, start: float, end: float) -> Array:
        """Where each new pixel is among the old. Dividing last keeps whole numbers and halves exact."""
        old, new, scale = self
        x, (up, down) = np.arange(new, dtype="float64"), map(float, scale.as_integer_ratio())
        centres = (x + 0.5) * down / up - 0.5
        across = x * (old - 1) / max(new - 1, 1)
        sources: dict[str, Array] = {
            "half_pixel": centres,
            "half_pixel_symmetric": centres + float(old - new / scale) / 2,
            "pytorch_half_pixel": centres if new > 1 else x,
            "tf_half_pixel_for_nn": centres + 0.5,
            "asymmetric": x * down / up,
            "align_corners": across,
            "tf_crop_and_resize": start * (old - 1) + (end - start) * (across if new > 1 else x + (old - 1) / 2),
        }
        check_choice("coordinate_transformation_mode", mode, sources)
        return sources[mode]


def _stretches(extents: Ints, scales: Floats, sizes: Ints, policy: str) -> list[_Stretch]:
    require(len(scales) + len(sizes) == len(extents) and not (scales and sizes), "it needs a scale or a size an axis")
    require(all(x > 0 for x in (*extents, *scales, *sizes)), "its extents, scales and sizes must be positive")
    check_choice("keep_aspect_ratio_policy", policy, ["stretch", "not_larger", "not_smaller"])
    if scales:
        return [_Stretch(n, int(np.float32(n * x)), Fraction(x)) for n, x in zip(extents, scales, strict=True)]
    ratios = list(map(Fraction, sizes, extents))
    if policy != "stretch":
        ratios = [min(ratios) if policy == "not_larger" else max(ratios)] * len(ratios)
    return [_Stretch(n, math.floor(n * x + Fraction(1, 2)), x) for n, x in zip(extents, ratios, strict=True)]


def _nearest(x: Tensor, n: int, places: Array) -> Tensor:
    extent = shape_of(x)[n]
    places, copies = places.clip(0, extent - 1).astype("int64"), len(places) // extent
    if np.array_equal(places, np.arange(extent).repeat(copies)):
        return repeat(x, copies, n)
    return gather(x, known(places), axis=n)


def _filter(sources: Array, cubic: float | None, width: float) -> tuple[Array, Array]:
    """The pixels around each source, and their weights: a triangle or else Keys's kernel, stretched by `width`."""
    reach = math.ceil((1 if cubic is None else 2) * width)
    places = np.floor(sources)[:, None] + np.arange(1 - reach, reach + 1)
    d = abs(places - sources[:, None]) / width
    if cubic is None:
        return places, np.maximum(1 - d, 0)
    near, far = ((cubic + 2) * d - (cubic + 3)) * d * d + 1, cubic * (d - 1) * (d - 2) ** 2
    return places, np.select([d <= 1, d < 2], [near, far])


def _blended(x: Tensor, n: int, places: Array, weights: Array) -> Tensor:
    """Pixel y is the mean of those at `places[y]`, by `weights[y]`. The image's edge repeats."""
    place = lookup(places.T.clip(0, shape_of(x)[n] - 1).astype("int64"))
    totals = weights.sum(axis=1)
    weight = known((weights.T / np.where(totals, totals, 1)).astype(str(x.dtype)), "weights")
    count = places.shape[1]

    def blend(*i: Expr) -> Any:
        def term(tap: Any) -> Expr:
            return x(*replaced(i, n, place(tap, i[n]))) * weight(tap, i[n])

        if count <= _MOST_UNROLLED:
            return functools.reduce(operator.add, map(term, range(count)))
        return sum(term(tap := reduce_axis((0, count), "tap")), axis=tap)

    return declare(replaced(x.shape, n, len(places)), blend, "T_resize")


def _masked(x: Tensor, n: int, is_inside: Array, fill: float) -> Tensor:
    mask = known(is_inside, "inside")
    return declare(x.shape, lambda *i: if_then_else(mask(i[n]), x(*i), cast(fill, x.dtype)), "T_crop", INJECTIVE)


def resize(
    x: Tensor,
    roi: Floats = (),
    scales: Floats = (),
    sizes: Ints = (),
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    if opset < 11:  # which has no roi, so the second operand is the scales
        return upsample(x, roi, mode=mode)
    check_choice("mode", mode, ["nearest", "linear", "cubic"])
    check_choice("nearest_mode", nearest_mode, _ROUNDINGS)
    dimensions = dimensions_of(x, axes) or list(range(x.ndim))
    stretches = _stretches([shape_of(x)[n] for n in dimensions], scales, sizes, keep_aspect_ratio_policy)
    crops, rank = coordinate_transformation_mode == "tf_crop_and_resize", len(dimensions)
    limits = roi if crops and roi else [0.0] * rank + [1.0] * rank
    y = x if mode == "nearest" or x.dtype is FLOAT64 else converted(x, FLOAT32)
    for n, stretch, start, end in zip(dimensions, stretches, limits[:rank], limits[rank:], strict=True):
        if stretch.scale == 1 and (start, end) == (0, 1):
            continue
        sources = stretch.sources(coordinate_transformation_mode, start, end)
        if mode == "nearest":
            y = _nearest(y, n, _ROUNDINGS[nearest_mode](sources))
        else:
            width = max(float(1 / stretch.scale), 1) if antialias else 1
            places, weights = _filter(sources, cubic_coeff_a if mode == "cubic" else None, width)
            y = _blended(y, n, places, weights * ((places >= 0) & (places < stretch.old) | (not exclude_outside)))
        if crops:
            y = _masked(y, n, (sources >= 0) & (sources <= stretch.old - 1), extrapolation_value)
    return converted(y if x.dtype.is_float or y.dtype is x.dtype else map_elements("round", nearbyint, y), x.dtype)


def upsample(x: Tensor, scales: Floats, *, mode: str = "nearest") -> Tensor:
    """As ONNX Runtime does, the nearest pixel is the one before when enlarging, and the one after when shrinking."""
    require(len(scales) == x.ndim, f"{scales} does not have a scale for each dimension of {x.shape}")
    for n, scale in enumerate(scales):
        rounding = "floor" if scale >= 1 else "ceil"
        options: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        x = resize(x, scales=[scale], axes=[n], mode=mode, opset=11, **options)
    return x


OPERATORS: dict[str, Translator] = {"Resize": resize, "Upsample": upsample}
