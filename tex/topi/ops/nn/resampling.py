"""Resizing images.

Where a pixel falls in the source is worked out as a ratio of integers. So no rounding error picks the wrong neighbour,
and at constant sizes the reads are affine, which lets a schedule bound them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

from tex.dtype import FLOAT64, INT64, DType
from tex.errors import ExpressionError
from tex.te.declare import compute
from tex.te.declared_by import adapts_to_sizes
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import all, ceildiv, if_then_else, isnan
from tex.tir.expr import Expr, IntImm, Max, Min, binary, cast, const, convert
from tex.topi.ops.nn.blocked import spatial_dimensions
from tex.topi.ops.operands import check_choice, check_shape, clamp, real_number, real_type, replaced, several
from tex.topi.ops.statistics import square
from tex.topi.ops.windows import each_direction
from tex.topi.tag import INJECTIVE

_ROI_STEPS = 10**6  # the limits of a region are rounded to so many parts of the image
_METHODS = {
    "nearest_neighbor": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "trilinear": "linear",
    "cubic": "cubic",
    "bicubic": "cubic",
}


class Line(NamedTuple):
    """A map of one dimension: pixel x of the result is at (slope × x + offset) / divisor in a source of `extent`."""

    extent: Expr
    slope: Expr
    offset: Expr
    divisor: Expr

    def at(self, x: Expr) -> Expr:
        """Return the dividend of pixel x's position."""
        return self.slope * x + self.offset

    def is_inside(self, x: Expr) -> Expr:
        return all(self.at(x) >= 0, self.at(x) <= (self.extent - 1) * self.divisor)

    @property
    def may_meet_a_pixel(self) -> bool:
        """Whether some x might be just on a pixel of the source. It errs towards yes."""
        is_known = {type(x) for x in (self.slope, self.offset, self.divisor)} == {IntImm}
        return not is_known or int(self.offset) % math.gcd(int(self.slope), int(self.divisor)) == 0

    def nearest(self, x: Expr, rounding: str) -> Expr:
        return clamp(ROUNDINGS[rounding](self.at(x), self.divisor), 0, self.extent - 1)


def source_line(mode: str, extent: Any, size: Any, roi: Sequence[Any] = (0, 1), scale: Fraction | None = None) -> Line:
    """Map a dimension that goes from `extent` pixels to `size`.

    `scale` is their ratio, if `size` was rounded from that.
    """
    old, new = cast(extent, INT64), cast(size, INT64)
    up, down = (new, old) if scale is None else (const(x, INT64) for x in scale.as_integer_ratio())
    start, end = (round(real_number(x, "a limit of roi") * _ROI_STEPS) for x in roi)
    zero, gaps = old * 0, binary(Max, new - 1, 1)
    lines = {
        "half_pixel": (2 * down, down - up, 2 * up),
        "half_pixel_symmetric": (2 * down, down - up + old * up - new * down, 2 * up),
        "pytorch_half_pixel": (2 * down, if_then_else(new > 1, down - up, zero), 2 * up),
        "tf_half_pixel_for_nn": (2 * down, down, 2 * up),
        "asymmetric": (down, zero, up),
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
    return Line(convert(extent), *(x // common for x in parts))


ROUNDINGS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "floor": lambda a, b: a // b,
    "ceil": ceildiv,
    "round": lambda a, b: (2 * a + b) // (2 * b),
    "round_prefer_ceil": lambda a, b: (2 * a + b) // (2 * b),
    "round_prefer_floor": lambda a, b: ceildiv(2 * a - b, 2 * b),
}


class Filter(NamedTuple):
    """A triangle, or with `alpha` Keys's cubic kernel, stretched by `width`. Its taps are numbered from 0.

    Pixels past the edge repeat it, unless it `excludes` them. The weights then add up to less than 1.
    """

    alpha: float | None
    excludes: bool
    width: float = 1

    @property
    def taps(self) -> int:
        return 2 * math.ceil((1 if self.alpha is None else 2) * self.width)

    def place(self, line: Line, x: Expr, tap: Any) -> Expr:
        """Return the pixel of the source that a tap of pixel `x` reads."""
        return clamp(line.at(x) // line.divisor + self.step(tap), 0, line.extent - 1)

    def weight(self, line: Line, x: Expr, tap: Any, dtype: DType) -> Expr:
        weight = self.weight_at(cast(line.at(x) % line.divisor, dtype) / line.divisor, tap)
        place = line.at(x) // line.divisor + self.step(tap)
        return if_then_else(all(place >= 0, place < line.extent), weight, 0) if self.excludes else weight

    def weight_at(self, past: Expr, tap: Any) -> Expr:
        """Weigh a tap of a position that is this fraction `past` a pixel."""
        step = convert(self.step(tap))
        d = if_then_else(step > 0, step - past, past - step) / self.width
        is_near = all(step >= 0, step <= 1) if self.width == 1 else d <= 1
        if (a := self.alpha) is None:
            return if_then_else(is_near, 1 - d, 0)
        # It is factored, so that it is exactly 0 at a distance of 1 or 2.
        return (d - 1) * if_then_else(is_near, (a + 2) * d * d - d - 1, a * square(binary(Min, d - 2, 0)))

    def term(self, line: Line, sample: Expr, weight: Expr) -> Expr:
        return weighed(sample, weight) if self.excludes or self.width != 1 or line.may_meet_a_pixel else sample * weight

    def step(self, tap: Any) -> Any:
        """Count the pixels from the one before a position to that of a tap."""
        return tap + 1 - self.taps // 2


def weighed(sample: Expr, weight: Expr) -> Expr:
    """Multiply a pixel by its weight, such that a weight of 0 hides even an infinity.

    It is read anyway, as vectors want.
    """
    product = sample * weight
    return if_then_else(all(isnan(product), weight.equal(0)), 0, product)


def _mixed(kernel: Filter, line: Line, samples: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
    total: Expr = reduce(add, map(partial(kernel.term, line), samples, weights))
    return total / reduce(add, weights) if kernel.excludes else total


def _resizing(letters: str) -> Callable[..., Tensor]:
    rank = len(letters)

    @adapts_to_sizes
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
        """Resize an image, whose pixels at the edges repeat for ever.

        Args:
            data: the image.
            roi: for the mode "tf_crop_and_resize", the starts and then the ends of the region, from 0 to 1.
            size: the size of the result: a number, or one for each direction.
            layout: a letter for each dimension of the image, such as "NCHW" or "NCHW16c".
            method: "nearest_neighbor", "linear" or "cubic".
            coordinate_transformation_mode: where a pixel of the result falls in the source, such as "half_pixel",
                "align_corners" or "asymmetric".
            rounding_method: how the nearest pixel is picked, such as "floor", "ceil" or "round". By default it is
                "round" in the mode "align_corners", and otherwise "floor".
            bicubic_alpha: the parameter of Keys's cubic kernel.
            bicubic_exclude: whether that kernel leaves out the pixels past the edge, so that the rest weigh more.
            extrapolation_value: the value where `roi` lies outside the image.
            out_dtype: the type of the result, by default that of the image.
            output_shape: the shape that the result must have, if it is given.
        """
        dimensions, mode = spatial_dimensions(f"resize{rank}d", data, layout, letters), coordinate_transformation_mode
        check_choice("method", str(method).lower(), _METHODS)
        how, rounding = _METHODS[method.lower()], rounding_method or ("round" if mode == "align_corners" else "floor")
        check_choice("rounding_method", rounding, ROUNDINGS)
        crops, alpha = mode == "tf_crop_and_resize", real_number(bicubic_alpha, "bicubic_alpha")
        if len(limits := several(roi) if crops else [0, 0] * rank) != 2 * rank:
            raise ExpressionError(
                f"roi must have {rank} start(s) and then as many ends, not {roi!r}",
                fix="list the starts and then the ends, one for each direction",
                kind="bad-shape",
            )
        sizes = dict(zip(dimensions, each_direction(size, "the size", rank), strict=True))
        lines = {n: source_line(mode, data.shape[n], sizes[n], limits[k::rank]) for k, n in enumerate(dimensions)}
        dtype = FLOAT64 if out_dtype == FLOAT64 else real_type(data.dtype)
        kernel = Filter(alpha, bool(bicubic_exclude)) if how == "cubic" else Filter(None, False)

        def sample(i: Sequence[Expr], remaining: Sequence[int]) -> Expr:
            """Interpolate along the first of the `remaining` dimensions, between samples along the others."""
            if not remaining:
                return data(*i) if how == "nearest" else data(*i).astype(dtype)
            n, line = remaining[0], lines[remaining[0]]

            def at(place: Expr) -> Expr:
                return sample(replaced(i, n, place), remaining[1:])

            if how == "nearest":
                return at(line.nearest(i[n], rounding))
            samples = [at(kernel.place(line, i[n], tap)) for tap in range(kernel.taps)]
            weights = [kernel.weight(line, i[n], tap, dtype) for tap in range(kernel.taps)]
            if data.dtype.is_float:
                return _mixed(kernel, line, samples, weights)
            base = samples[kernel.taps // 2 - 1]  # so that a flat area stays exact: 254.99998 would be cut to 254
            return base + _mixed(kernel, line, [x - base for x in samples], weights)

        def element(*i: Expr) -> Expr:
            value = sample(i, dimensions).astype(out_dtype or data.dtype)
            inside = all(*(line.is_inside(i[n]) for n, line in lines.items()))
            return if_then_else(inside, value, cast(extrapolation_value, value.dtype)) if crops else value

        result = compute([sizes.get(n, extent) for n, extent in enumerate(data.shape)], element, "resize", INJECTIVE)
        check_shape("resize", result, several(output_shape) or result.shape, "leave output_shape out")
        return result

    return resize


resize1d, resize2d, resize3d = map(_resizing, ["W", "HW", "DHW"])


def resize(
    data: Tensor,
    size: Any,
    layout: str = "NCHW",
    method: str = "bilinear",
    coordinate_transformation_mode: str | bool = "half_pixel",
    out_dtype: str | None = None,
    output_shape: Any = None,
    *,
    align_corners: bool | None = None,
) -> Tensor:
    """Resize an image in two directions, with the parameters of TVM's earlier versions.

    Args:
        data: the image.
        size: the size of the result: a number, or one for each direction.
        layout: a letter for each dimension of the image, such as "NCHW" or "NCHW16c".
        method: "nearest_neighbor", "linear" or "cubic".
        coordinate_transformation_mode: where a pixel of the result falls in the source, such as "half_pixel",
            "align_corners" or "asymmetric".
        out_dtype: the type of the result, by default that of the image.
        output_shape: the shape that the result must have, if it is given.
        align_corners: the oldest form of the mode: "align_corners" if true, and "asymmetric" if false. It may also
            stand in the mode's place.
    """
    mode = coordinate_transformation_mode if align_corners is None else bool(align_corners)
    if isinstance(mode, bool):
        mode = "align_corners" if mode else "asymmetric"
    return resize2d(data, None, size, layout, method, mode, out_dtype=out_dtype, output_shape=output_shape)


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
    """Resize an image by two factors.

    Args:
        data: the image.
        scale_h: the factor of the height.
        scale_w: the factor of the width.
        layout: a letter for each dimension of the image, such as "NCHW" or "NCHW16c".
        method: "nearest_neighbor", "linear" or "cubic".
        align_corners: whether the mode of `resize2d` is "align_corners", rather than "asymmetric".
        output_shape: the shape of the result, which takes the place of the factors.
    """
    size = _scaled(data, layout, "HW", [scale_h, scale_w], output_shape)
    return resize(data, size, layout, method, bool(align_corners), output_shape=output_shape)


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
    """Resize a volume by three factors.

    Args:
        data: the image.
        scale_d: the factor of the depth.
        scale_h: the factor of the height.
        scale_w: the factor of the width.
        layout: a letter for each dimension of the image, such as "NCHW" or "NCHW16c".
        method: "nearest_neighbor", "linear" or "cubic".
        coordinate_transformation_mode: where a pixel of the result falls in the source, such as "half_pixel",
            "align_corners" or "asymmetric".
        output_shape: the shape of the result, which takes the place of the factors.
    """
    size = _scaled(data, layout, "DHW", [scale_d, scale_h, scale_w], output_shape)
    return resize3d(data, None, size, layout, method, coordinate_transformation_mode, output_shape=output_shape)
