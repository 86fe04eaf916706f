"""Deformable convolutions: each tap samples the image at a place of its own, and a product mixes the samples."""

from __future__ import annotations

import builtins
from typing import Any

from tex.dtype import INT32
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import all, floor, if_then_else
from tex.tir.api.reduction import sum
from tex.tir.expr import Expr
from tex.topi.ops.linear import times
from tex.topi.ops.movement import transpose
from tex.topi.ops.nn.convolution import check_channels
from tex.topi.ops.operands import check_rank, check_shape, divisor_for, share, whole_number, working_type
from tex.topi.ops.windows import FilterWindows, paddings


def deformable_conv2d_nchw(
    data: Tensor,
    offset: Tensor,
    kernel: Tensor,
    strides: Any,
    padding: Any,
    dilation: Any = 1,
    deformable_groups: int = 1,
    groups: int = 1,
    out_dtype: str | None = None,
) -> Tensor:
    """Convolve an image with taps that offsets move, and that read between its pixels.

    A tap above the first row or left of the first column reads 0. One beyond the last fades to 0 over a pixel.

    Args:
        data: [N, C, H, W].
        offset: [N, deformable_groups × the filter's taps × 2, the result's H, its W]. A tap's step down comes before
            its step to the right.
        kernel: [F, C / groups, the filter's H, its W].
        strides: a number, or one for each direction.
        padding: likewise, or the widths before and then those after.
        dilation: the distance between the taps, before they move.
        deformable_groups: how many groups of neighbouring channels have offsets of their own.
        groups: how many groups the channels and the filters make, as in `group_conv2d_nchw`.
        out_dtype: the type of the result, or None for that of `data`.
    """
    name = "deformable_conv2d"
    check_rank(name, data, "[N, C, H, W]")
    check_rank(name, kernel, "[F, C, H, W]")
    dtype, _ = working_type(name, data), working_type(name, offset)
    (batch, channels, height, width), (filters, depth, *taps) = data.shape, kernel.shape
    groups, sets = whole_number(groups, "groups"), whole_number(deformable_groups, "deformable_groups")
    check_channels(data, channels, kernel, depth, groups)
    per_group = share(filters, groups, f"the {filters} filters of {kernel.name} do not make {groups} groups")
    per_set = share(channels, sets, f"the {channels} channels of {data.name} do not make {sets} deformable groups")
    windows = FilterWindows(data, "NCHW", dict(zip("HW", taps, strict=True)), strides, padding, dilation)
    before, places = paddings(padding, windows.reach)[0], [windows.extents[x] for x in "HW"]
    check_shape(name, offset, [batch, sets * taps[0] * taps[1] * 2, *places])

    def sample(n: Expr, c: Expr, i: Expr, j: Expr, y: Expr, x: Expr) -> Expr:
        tap = ((c // divisor_for(per_set) if sets > 1 else 0) * taps[0] + i) * taps[1] + j

        def around(d: int, start: Expr) -> list[tuple[Expr, Expr]]:
            """List the places on either side of the tap in one direction, each with its weight."""
            step = offset[n, tap * 2 + d, y, x].astype(dtype)
            first = start - before[d] + floor(step).astype(INT32)
            return [(first, 1 - (step - floor(step))), (first + 1, step - floor(step))]

        def pixel(p: Expr, q: Expr) -> Expr:
            return if_then_else(is_inside(p, q), data[n, c, p, q].astype(dtype), 0)

        rows = around(0, y * windows.strides[0] + i * windows.steps[0])
        columns = around(1, x * windows.strides[1] + j * windows.steps[1])
        mean = builtins.sum(pixel(p, q) * (u * v) for p, u in rows for q, v in columns)
        return if_then_else(is_inside(rows[0][0], columns[0][0]), mean, 0).astype(out_dtype or data.dtype)

    def is_inside(p: Expr, q: Expr) -> Expr:
        return all(p >= 0, p < height, q >= 0, q < width)

    def element(n: Expr, f: Expr, y: Expr, x: Expr) -> Expr:
        c = rc if groups == 1 else f // divisor_for(per_group) * depth + rc
        return sum(times(samples[n, c, ry, rx, y, x], kernel[f, rc, ry, rx], samples.dtype), axis=[rc, ry, rx])

    rc, (ry, rx) = reduce_axis((0, depth), "rc"), windows.reduce_axes.values()
    samples = compute([batch, channels, *taps, *places], sample, "T_deformable_samples")
    return compute([batch, filters, *places], element, "deformable_conv2d_nchw", "deformable_conv2d_nchw")


def deformable_conv2d_nhwc(
    data: Tensor,
    offset: Tensor,
    kernel: Tensor,
    strides: Any,
    padding: Any,
    dilation: Any = 1,
    deformable_groups: int = 1,
    groups: int = 1,
    out_dtype: str | None = None,
) -> Tensor:
    """Compute `deformable_conv2d_nchw`, with the channels last.

    Args:
        data: [N, H, W, C].
        offset: [N, the result's H, its W, deformable_groups × the filter's taps × 2].
        kernel: [the filter's H, its W, C / groups, F].
        strides: a number, or one for each direction.
        padding: likewise, or the widths before and then those after.
        dilation: the distance between the taps, before they move.
        deformable_groups: how many groups of neighbouring channels have offsets of their own.
        groups: how many groups the channels and the filters make.
        out_dtype: the type of the result, or None for that of `data`.
    """
    for x, layout in (data, "[N, H, W, C]"), (offset, "[N, H, W, offsets]"), (kernel, "[H, W, C, F]"):
        check_rank("deformable_conv2d", x, layout)
    operands = transpose(data, (0, 3, 1, 2)), transpose(offset, (0, 3, 1, 2)), transpose(kernel, (3, 2, 0, 1))
    result = deformable_conv2d_nchw(*operands, strides, padding, dilation, deformable_groups, groups, out_dtype)
    return transpose(result, (0, 2, 3, 1))
