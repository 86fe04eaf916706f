"""Resizing, one dimension at a time.

Which pixels each one is made of, and their weights, are worked out at import, unless the dimension varies.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from tex.arith.poly import Poly
from tex.arith.simplify import normalize
from tex.dtype import FLOAT32, FLOAT64, INT32, INT64
from tex.frontend.onnx.formulas import as_size, dimensions_under
from tex.frontend.onnx.operators.indexing import Lookup, lookup
from tex.frontend.onnx.operators.signatures import Floats, Ints, Sizes, Translator
from tex.frontend.onnx.sizes import Size, assumptions, is_proved
from tex.frontend.onnx.values import array_in, converted, fixed, known, map_elements, require, shape_of, static
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import if_then_else, nearbyint
from tex.tir.api.reduction import sum
from tex.tir.expr import Expr, cast, const, convert
from tex.topi.ops.joining import repeat
from tex.topi.ops.nn.resampling import ROUNDINGS, Filter, Line, source_line
from tex.topi.ops.operands import check_choice, clamp, dimensions_of, real_type, replaced
from tex.topi.tag import INJECTIVE

_MOST_UNROLLED = 4  # taps; a wider filter is a reduction
_TIE_STEPS = 1 << 19  # in a pixel. As in ONNX Runtime, a position within half a step of a tie is one


class _Stretch(NamedTuple):
    """A dimension goes from `old` pixels to `new`. `scale` is their ratio before `new` is rounded, if that is fixed."""

    old: Size
    new: Size
    scale: Fraction | None


def _stretches(extents: Sizes, scales: Floats, sizes: Sizes, policy: str) -> list[_Stretch]:
    require(len(scales) + len(sizes) == len(extents) and not (scales and sizes), "it needs a scale or a size an axis")
    changed = [(old, new) for old, new in zip(extents, scales or sizes, strict=True) if new != (1 if scales else old)]
    for x in itertools.chain(*changed):
        require(x > 0, "its extents, scales and sizes must be positive")
    check_choice("keep_aspect_ratio_policy", policy, ["stretch", "not_larger", "not_smaller"])
    if scales:
        return [_Stretch(n, _scaled(n, x), Fraction(x)) for n, x in zip(extents, scales, strict=True)]
    if policy == "stretch":
        return [_Stretch(old, new, _ratio(new, old)) for old, new in zip(extents, sizes, strict=True)]
    ratios = map(Fraction, fixed(sizes, "its sizes"), fixed(extents, "the aspect ratio that it keeps"))
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [_Stretch(n, math.floor(n * ratio + Fraction(1, 2)), ratio) for n in extents]


def _scaled(extent: Size, scale: float) -> Size:
    """Multiply in float32, and round down."""
    if scale == 1 or isinstance(extent, int):
        return extent if scale == 1 else int(np.float32(extent * scale))
    if (new := as_size((cast(extent, FLOAT32) * scale).astype(INT64))) is None:
        fixed([extent], f"an extent that it scales by {scale:g}")
    return new


def _ratio(new: Size, old: Size) -> Fraction | None:
    """Divide two extents, if the result is the same for all sizes."""
    if new == old:
        return Fraction(1)
    a, b = (math.gcd(p.constant, *p.terms.values()) for p in (Poly.of(convert(x)) for x in (new, old)))
    return Fraction(a, b) if is_proved(new * b == old * a) else None


def _table(shape: Sizes, rule: Callable[..., Expr]) -> Tensor:
    table = compute(shape, lambda *i: rule(*i), "table")
    return table if dimensions_under(table) else known(static(table, "table"))


def _read_from(places: Tensor, extent: Size) -> Lookup:
    """Read a table of places. The clamp changes none, but proves that they need no test."""
    array = array_in(places)
    return (lambda *i: clamp(places(*i), 0, extent - 1)) if array is None else lookup(array)


def _nearest(x: Tensor, n: int, size: Size, pixel: Callable[[Expr], Expr]) -> Tensor:
    table = _table([size], lambda y: pixel(y).astype(INT32))
    places, extent = array_in(table), shape_of(x)[n]
    copies = max(int(_ratio(size, extent) or 1), 1)
    if places is None:
        (y,) = table.op.axis
        repeats = normalize(pixel(y.var) - y.var // copies, assumptions().facts.within_axes([y])).value == 0
    else:
        repeats = np.array_equal(places, np.arange(size) // copies)
    if repeats and is_proved(size == extent * copies):
        return repeat(x, copies, n)
    place = _read_from(table, extent)
    return compute(replaced(x.shape, n, size), lambda *i: x(*replaced(i, n, place(i[n]))), "T_resize", INJECTIVE)


def _in_float32(line: Line, x: Expr, rounding: str, mode: str) -> Expr:
    """The nearest pixel, where ONNX Runtime and PyTorch find it: they divide by the scale in float32.

    A scale is only the float32 next to the one that was meant. Exactly, 1 / 0.33333334 would come before pixel 3.
    """
    centre = 0.5 if mode in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel") else 0
    position = (line.at(x).astype(FLOAT64) / line.divisor + centre).astype(FLOAT32).astype(FLOAT64) - centre
    steps = const(_TIE_STEPS if rounding.startswith("round") else 1 << 32, INT64)
    return clamp(ROUNDINGS[rounding](nearbyint(position * steps).astype(INT64), steps), 0, line.extent - 1)


def _blended(x: Tensor, n: int, size: Size, line: Line, kernel: Filter) -> Tensor:
    def share(tap: Expr, y: Expr) -> Expr:
        total = reduce(operator.add, (weights(each, y) for each in range(kernel.taps)))
        return (weights(tap, y) / if_then_else(total.equal(0), 1, total)).astype(x.dtype)

    place = _read_from(_table((kernel.taps, size), lambda tap, y: kernel.place(line, y, tap).astype(INT32)), x.shape[n])
    weights = _table((kernel.taps, size), lambda tap, y: kernel.weight(line, y, tap, FLOAT64))
    weight = _table((kernel.taps, size), share)

    def blend(*i: Expr) -> Expr:
        def term(tap: Any) -> Expr:
            return kernel.term(line, x(*replaced(i, n, place(tap, i[n]))), weight(tap, i[n]))

        if kernel.taps <= _MOST_UNROLLED:
            return reduce(operator.add, map(term, range(kernel.taps)))
        return sum(term(tap := reduce_axis((0, kernel.taps), "tap")), axis=tap)

    return compute(replaced(x.shape, n, size), blend, "T_resize")


def _masked(x: Tensor, n: int, line: Line, fill: float) -> Tensor:
    return compute(x.shape, lambda *i: if_then_else(line.is_inside(i[n]), x(*i), cast(fill, x.dtype)), "T_crop")


def resize(
    x: Tensor,
    roi: Floats = (),
    scales: Floats = (),
    sizes: Sizes = (),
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
    check_choice("nearest_mode", nearest_mode, ROUNDINGS)
    dimensions = dimensions_of(x, axes) or list(range(x.ndim))
    stretches = _stretches([shape_of(x)[n] for n in dimensions], scales, sizes, keep_aspect_ratio_policy)
    crops, rank = coordinate_transformation_mode == "tf_crop_and_resize", len(dimensions)
    limits = roi if crops and roi else [0.0] * rank + [1.0] * rank
    y = x if mode == "nearest" else converted(x, real_type(x.dtype))
    for n, (old, new, scale), *ends in zip(dimensions, stretches, limits[:rank], limits[rank:], strict=True):
        if scale == 1 and ends == [0, 1]:
            continue
        line = source_line(coordinate_transformation_mode, old, new, ends, scale)
        if mode != "nearest":
            if antialias and scale is None:
                fixed([old, new], "the width of its filter")
            width = max(float(1 / scale), 1) if antialias and scale else 1
            kernel = Filter(cubic_coeff_a if mode == "cubic" else None, bool(exclude_outside), width)
            y = _blended(y, n, new, line, kernel)
        else:
            is_rounded = scales and isinstance(old, int)  # the scales of an extent that varies are exact
            pixel = partial(_in_float32, line, mode=coordinate_transformation_mode) if is_rounded else line.nearest
            y = _nearest(y, n, new, partial(pixel, rounding=nearest_mode))
        y = _masked(y, n, line, extrapolation_value) if crops else y
    return y if x.dtype.is_float or y.dtype is x.dtype else map_elements("round", nearbyint, y)


def upsample(x: Tensor, scales: Floats, *, mode: str = "nearest") -> Tensor:
    """Resize by scales. As in ONNX Runtime, the nearest pixel is the one before, or when shrinking the one after."""
    require(len(scales) == x.ndim, f"{scales} does not have a scale for each dimension of {x.shape}")
    if mode != "nearest":
        return resize(x, scales=scales, mode=mode, coordinate_transformation_mode="asymmetric", opset=11)
    for n, scale in enumerate(scales):
        rounding = "floor" if scale >= 1 else "ceil"
        options: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        x = resize(x, scales=[scale], axes=[n], opset=11, **options)
    return x


OPERATORS: dict[str, Translator] = {"Resize": resize, "Upsample": upsample}
