"""Resizing images.

Where a pixel falls in the source is worked out as a ratio of integers. So no rounding error picks the wrong neighbour,
and at constant sizes the reads are affine, which lets a schedule bound them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from tex.dtype import FLOAT32, FLOAT64, INT64
from tex.errors import ExpressionError
from tex.te.tensor import Tensor
from tex.tir.expr import Expr, IntImm, Max, binary, cast
from tex.tir.intrinsics import all, ceildiv, if_then_else
from tex.topi.blocked import spatial_dimensions
from tex.topi.operands import check_choice, check_shape, clamp, declare, real_number, replaced, several
from tex.topi.tag import INJECTIVE
from tex.topi.windows import each_direction

_ROI_STEPS = 10**6  # the limits of a region are rounded to so many parts of the image
_METHODS = {
    "nearest_neighbor": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "trilinear": "linear",
    "cubic": "cubic",
    "bicubic": "cubic",
}


class _Line(NamedTuple):
    """Pixel x of the result is at (slope × x + offset) / divisor in the source."""

    slope: Expr
    offset: Expr
    divisor: Expr

    def at(self, x: Expr) -> Expr:
        """The dividend."""
        return self.slope * x + self.offset


def _line(mode: str, old: Expr, new: Expr, start: int, end: int) -> _Line:
    old, new = cast(old, INT64), cast(new, INT64)
    zero, gaps = old * 0, binary(Max, new - 1, 1)
    lines = {
        "half_pixel": (2 * old, old - new, 2 * new),
        "pytorch_half_pixel": (2 * old, if_then_else(new > 1, old - new, zero), 2 * new),
        "tf_half_pixel_for_nn": (2 * old, old, 2 * new),
        "asymmetric": (old, zero, new),
        "align_corners": (old - 1, zero, gaps),
        "tf_crop_and_resize": (
            (old - 1) * 2 * (end - start),
            (old - 1) * if_then_else(new > 1, gaps * 2 * start, start + end),
            gaps * 2 * _ROI_STEPS,
        ),
    }
    check_choice("coordinate_transformation_mode", mode, lines)
    parts = lines[mode]
    common = math.gcd(*map(int, parts)) if {type(x) for x in parts} == {IntImm} else 1
    return _Line(*(x // common for x in parts))


_ROUNDINGS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "floor": lambda a, b: a // b,
    "ceil": ceildiv,
    "round": lambda a, b: (2 * a + b) // (2 * b),
    "round_prefer_ceil": lambda a, b: (2 * a + b) // (2 * b),
    "round_prefer_floor": lambda a, b: ceildiv(2 * a - b, 2 * b),
}


def _cubic_weights(t: Expr, alpha: float) -> list[Expr]:
    """Keys's kernel, at the four pixels around a point that is `t` past the second."""
    near = [((alpha + 2) * d - (alpha + 3)) * d * d + 1 for d in (t, 1 - t)]
    return [alpha * t * (1 - t) * (1 - t), *near, alpha * t * t * (1 - t)]


def _mixed(samples: Iterable[Expr], weights: Sequence[Expr], normalizes: bool) -> Expr:
    total: Expr = reduce(add, (x * w for x, w in zip(samples, weights, strict=True)))
    return total / reduce(add, weights) if normalizes else total


def _resizing(letters: str) -> Callable[..., Tensor]:
    rank = len(letters)

    def resize(
        data: Tensor,
        roi: Sequence[float] | None,
        size: Any,
        layout: str = f"NC{letters}",
        method: str = "linear",
        coordinate_transformation_mode: str = "half_pixel",
        rounding_method: str = "",
        bicubic_alpha: float = -0.5,
        bicubic_exclude: int = 0,
        extrapolation_value: Any = 0.0,
        out_dtype: str | None = None,
        output_shape: Any = None,
    ) -> Tensor:
        """Pixels past the edge repeat it. With `bicubic_exclude` they are left out, and the rest weigh more.

        Only the mode "tf_crop_and_resize" reads `roi`, which has the starts and then the ends, from 0 to 1.
        It gives `extrapolation_value` outside the image.
        """
        dimensions, mode = spatial_dimensions(f"resize{rank}d", data, layout, letters), coordinate_transformation_mode
        check_choice("method", str(method).lower(), _METHODS)
        how, rounding = _METHODS[method.lower()], rounding_method or ("round" if mode == "align_corners" else "floor")
        check_choice("rounding_method", rounding, _ROUNDINGS)
        crops, alpha = mode == "tf_crop_and_resize", real_number(bicubic_alpha, "bicubic_alpha")
        limits = [
            round(real_number(x, "a limit of roi") * _ROI_STEPS) for x in (several(roi) if crops else [0, 0] * rank)
        ]
        if len(limits) != 2 * rank:
            raise ExpressionError(f"roi must have {rank} start(s) and then as many ends, not {roi!r}", kind="bad-shape")
        sizes = dict(zip(dimensions, each_direction(size, "the size", rank), strict=True))
        lines = {n: _line(mode, data.shape[n], sizes[n], *limits[k::rank]) for k, n in enumerate(dimensions)}
        dtype = FLOAT64 if FLOAT64 in (data.dtype, out_dtype) else FLOAT32

        def sample(i: Sequence[Expr], remaining: Sequence[int]) -> Expr:
            """Interpolate along the first of the `remaining` dimensions, between samples along the others."""
            if not remaining:
                return data(*i) if how == "nearest" else data(*i).astype(dtype)
            n, line = remaining[0], lines[remaining[0]]

            def at(place: Expr) -> Expr:
                return sample(replaced(i, n, clamp(place, 0, data.shape[n] - 1)), remaining[1:])

            if how == "nearest":
                return at(_ROUNDINGS[rounding](line.at(i[n]), line.divisor))
            whole, t = line.at(i[n]) // line.divisor, cast(line.at(i[n]) % line.divisor, dtype) / line.divisor
            places, weights = [whole, whole + 1], [1 - t, t]
            if how == "cubic":
                places, weights = [whole + step for step in range(-1, 3)], _cubic_weights(t, alpha)
            if excludes := how == "cubic" and bool(bicubic_exclude):
                weights = [w * all(x >= 0, x < data.shape[n]) for x, w in zip(places, weights, strict=True)]
            if data.dtype.is_float:
                return _mixed(map(at, places), weights, excludes)
            base = at(whole)  # so that a flat area stays exact: 254.99998 would be cut to 254
            return base + _mixed((at(x) - base for x in places), weights, excludes)

        def element(*i: Expr) -> Expr:
            value = sample(i, dimensions).astype(out_dtype or data.dtype)
            inside = [all(x.at(i[n]) >= 0, x.at(i[n]) <= (data.shape[n] - 1) * x.divisor) for n, x in lines.items()]
            return if_then_else(all(*inside), value, cast(extrapolation_value, value.dtype)) if crops else value

        result = declare([sizes.get(n, extent) for n, extent in enumerate(data.shape)], element, "resize", INJECTIVE)
        check_shape("resize", result, several(output_shape) or result.shape, "leave output_shape out")
        return result

    return resize


resize1d, resize2d, resize3d = map(_resizing, ["W", "HW", "DHW"])


def as_mode(mode: str | bool, align_corners: bool | None = None) -> str:
    """Before the mode there was `align_corners`, in the same place."""
    given = mode if align_corners is None else bool(align_corners)
    return ("align_corners" if given else "asymmetric") if isinstance(given, bool) else given


def _scaled(data: Tensor, layout: str, letters: str, scales: Sequence[Any], output_shape: Any) -> list[Any]:
    dimensions = spatial_dimensions("upsampling", data, layout, letters)
    if len(given := several(output_shape)) == data.ndim:
        return [given[n] for n in dimensions]
    ratios = [Fraction(real_number(x, "a scale of upsampling")).limit_denominator(1 << 12) for x in scales]
    pairs = zip(dimensions, ratios, strict=True)
    return [(data.shape[n] * x.numerator + x.denominator // 2) // x.denominator for n, x in pairs]


def upsampling(
    data: Tensor,
    scale_h: float,
    scale_w: float,
    layout: str = "NCHW",
    method: str = "nearest_neighbor",
    align_corners: bool = False,
    output_shape: Any = None,
) -> Tensor:
    """`resize2d` by two factors, in the mode "align_corners" or else "asymmetric"."""
    size = _scaled(data, layout, "HW", [scale_h, scale_w], output_shape)
    return resize2d(data, None, size, layout, method, as_mode(bool(align_corners)), output_shape=output_shape)


def upsampling3d(
    data: Tensor,
    scale_d: float,
    scale_h: float,
    scale_w: float,
    layout: str = "NCDHW",
    method: str = "nearest_neighbor",
    coordinate_transformation_mode: str = "half_pixel",
    output_shape: Any = None,
) -> Tensor:
    size = _scaled(data, layout, "DHW", [scale_d, scale_h, scale_w], output_shape)
    return resize3d(data, None, size, layout, method, coordinate_transformation_mode, output_shape=output_shape)
