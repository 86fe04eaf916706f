"""Pooling and resizing. Each is separable, and is done one direction at a time."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tex.topi.ops.operands import check_choice
from tex.topi.testing.convolutions import Array, exact


def _directions(layout: str) -> list[int]:
    return [n for n, letter in enumerate(re.sub("[0-9]", "", layout)) if letter in "DHW"]


def _reduce(
    x: Array, axis: int, windows: Iterable[Sequence[int]], reduce: Callable[..., Any], empty: float = 0
) -> Array:
    """Reduce each window, a list of places along `axis`. Those outside `x` are left out."""
    parts = (x.take(np.array([i for i in window if 0 <= i < x.shape[axis]], int), axis) for window in windows)
    return np.stack([reduce(part, axis) if part.shape[axis] else part.sum(axis) + empty for part in parts], axis)


def _bins(start: int, length: int, count: int) -> list[range]:
    return [range(start + i * length // count, start + math.ceil((i + 1) * length / count)) for i in range(count)]


def poolnd_python(
    np_data: Array,
    kernel: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int],
    padding_before: Sequence[int],
    padding_after: Sequence[int],
    pool_type: str,
    count_include_pad: bool = True,
    ceil_mode: bool = False,
    dtype: Any = "float32",
    layout: str | None = None,
) -> Array:
    """Pool in any number of directions. With no `layout`, the batch and the channels come first."""
    check_choice("pool_type", pool_type, ["max", "avg"])
    x, counts = exact(np_data), np.ones([1] * np_data.ndim)
    least = np.iinfo(dtype).min if np.dtype(dtype).kind in "iu" else -np.inf
    axes = _directions(layout) if layout else range(2, x.ndim)
    for axis, taps, stride, step, before, after in zip(
        axes, kernel, strides, dilation, padding_before, padding_after, strict=True
    ):
        extent, reach = x.shape[axis], (taps - 1) * step + 1
        end = extent + after - reach + (stride if ceil_mode else 1)
        windows = [range(start, start + reach, step) for start in range(-before, end, stride)]
        counted = range(-before, extent + after) if count_include_pad else range(extent)
        sizes = [max(sum(i in counted for i in window), 1) for window in windows]
        counts = counts * np.reshape(sizes, [-1] + [1] * (x.ndim - axis - 1))
        x = _reduce(x, axis, windows, np.max, least) if pool_type == "max" else _reduce(x, axis, windows, np.sum)
    return (x if pool_type == "max" else x / counts).astype(dtype)


def pool_grad_nchw(
    a_np: Array,
    out_grad_np: Array,
    pool_size: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    pool_type: str,
    ceil_mode: bool,
    count_include_pad: bool = True,
) -> Array:
    """Share each window's gradient among its pixels, or give it to the first maximum. `padding` has four widths."""
    check_choice("pool_type", pool_type, ["max", "avg"])
    total = np.zeros(a_np.shape)
    for n, c, *window in np.ndindex(out_grad_np.shape):
        cuts, count = [], 1
        for d, extent in enumerate(a_np.shape[2:]):
            start = window[d] * strides[d] - padding[d]
            cuts.append(slice(max(start, 0), max(start + pool_size[d], 0)))
            count *= min(start + pool_size[d], extent + padding[d + 2]) - start
        pixels, shares, given = a_np[n, c][*cuts], total[n, c][*cuts], out_grad_np[n, c][*window]
        if pixels.size and pool_type == "max":
            shares.flat[pixels.argmax()] += given
        elif pixels.size:
            shares += given / (count if count_include_pad else pixels.size)
    return total.astype(a_np.dtype)


def adaptive_pool(np_data: Array, out_size: Any, pool_type: str, layout: str) -> Array:
    check_choice("pool_type", pool_type, ["max", "avg"])
    x, counts, axes = exact(np_data), np.ones(np_data.shape), _directions(layout)
    for axis, count in zip(axes, np.resize(out_size, len(axes)), strict=True):
        windows = _bins(0, x.shape[axis], count)
        x, counts = (
            _reduce(x, axis, windows, np.max if pool_type == "max" else np.sum),
            _reduce(counts, axis, windows, np.sum),
        )
    return (x if pool_type == "max" else x / counts).astype(np_data.dtype)


def _interpolate(x: Array, axis: int, positions: Any, is_cubic: bool = False) -> Array:
    """Sample `x` along `axis`, where the pixels at the edges go on for ever."""
    at = np.array(positions, float)[:, None]
    places = np.floor(at).astype(int) + (np.arange(-1, 3) if is_cubic else np.arange(2))
    d = abs(places - at)
    weights = np.where(d < 1, 1.5 * d**3 - 2.5 * d**2 + 1, -0.5 * (d - 1) * (d - 2) ** 2) if is_cubic else 1 - d
    samples: Array = (x.swapaxes(axis, -1).take(places, -1, mode="clip") * weights).sum(-1)
    return samples.swapaxes(axis, -1)


def _resizing(usual_layout: str) -> Callable[..., Array]:
    def resize_python(
        data: Array,
        scale: Sequence[float],
        layout: str = usual_layout,
        method: str = "nearest_neighbor",
        coordinate_transformation_mode: str = "align_corners",
    ) -> Array:
        check_choice("method", method, ["nearest_neighbor", "linear", "cubic"])
        mode, x, half = coordinate_transformation_mode, exact(data), Fraction(1, 2)
        check_choice("coordinate_transformation_mode", mode, ["half_pixel", "align_corners", "asymmetric"])
        for axis, factor in zip(_directions(layout), scale, strict=True):
            old, new = x.shape[axis], round(x.shape[axis] * factor)
            ratio = Fraction(old - 1, max(new - 1, 1)) if mode == "align_corners" else Fraction(old, new)
            at = [(i + half) * ratio - half if mode == "half_pixel" else i * ratio for i in range(new)]
            if method == "nearest_neighbor":
                x = x.take([math.floor(p + half if mode == "align_corners" else p) for p in at], axis, mode="clip")
            else:
                x = _interpolate(x, axis, at, method == "cubic")
        return x.astype(data.dtype, order="C")

    return resize_python


resize1d_python, resize2d_python, resize3d_python = map(_resizing, ["NCW", "NCHW", "NCDHW"])


def upsampling_python(data: Array, scale: Sequence[float], layout: str = "NCHW") -> Array:
    return resize2d_python(data, scale, layout, "nearest_neighbor", "asymmetric")


def bilinear_resize_python(
    image: Array, out_size: Sequence[int], layout: str, coordinate_transformation_mode: str | bool = "align_corners"
) -> Array:
    """Resize an image linearly. The mode may also be a flag, for whether to align the corners."""
    mode = coordinate_transformation_mode
    mode = mode if isinstance(mode, str) else "align_corners" if mode else "asymmetric"
    scale = [new / image.shape[axis] for axis, new in zip(_directions(layout), out_size, strict=True)]
    return resize2d_python(image, scale, layout, "linear", mode)


def roi_pool_nchw_python(a_np: Array, rois_np: Array, pooled_size: Any, spatial_scale: float) -> Array:
    down, across = np.resize(pooled_size, 2)
    result = np.zeros((len(rois_np), a_np.shape[1], down, across), a_np.dtype)
    for pooled, roi in zip(result, rois_np, strict=True):
        left, top, right, bottom = (int(x + math.copysign(0.5, x)) for x in roi[1:] * spatial_scale)
        rows = _reduce(a_np[int(roi[0])], 1, _bins(top, max(bottom - top + 1, 1), down), np.max)
        pooled[:] = _reduce(rows, 2, _bins(left, max(right - left + 1, 1), across), np.max)
    return result


def roi_align_nchw_python(
    a_np: Array, rois_np: Array, pooled_size: Any, spatial_scale: float, sample_ratio: int, mode: Any = b"avg"
) -> Array:
    is_mean, sizes = mode in ("avg", b"avg", 0), np.resize(pooled_size, 2)
    result = np.zeros((len(rois_np), a_np.shape[1], *sizes), a_np.dtype)
    for pooled, roi in zip(result, rois_np, strict=True):
        x, (left, top, right, bottom) = exact(a_np[int(roi[0])]), roi[1:] * spatial_scale
        for axis, first, last, bins in (1, top, bottom, sizes[0]), (2, left, right, sizes[1]):
            length = max(last - first, 1)
            count = bins * (sample_ratio if sample_ratio > 0 else math.ceil(length / bins))
            at = first + (np.arange(count) + 0.5) * length / count
            inside = (at >= -1) & (at <= x.shape[axis])
            x = _interpolate(x, axis, at) * (inside[:, None] if axis == 1 else inside)
        grids = x.reshape(len(x), sizes[0], -1, sizes[1], x.shape[2] // sizes[1])
        pooled[:] = grids.mean((2, 4)) if is_mean else grids.max((2, 4))
    return result


def roi_align_nhwc_python(
    a_np: Array, rois_np: Array, pooled_size: Any, spatial_scale: float, sample_ratio: int, mode: Any = b"avg"
) -> Array:
    pooled = roi_align_nchw_python(np.moveaxis(a_np, -1, 1), rois_np, pooled_size, spatial_scale, sample_ratio, mode)
    return np.moveaxis(pooled, 1, -1).copy()
