"""Convolutions. As in deep learning generally, the filter is not flipped."""

from __future__ import annotations

from typing import Any

from tex.errors import ExpressionError, user_line
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.expr import ZERO, Expr, IntImm, const
from tex.tir.intrinsics import all, if_then_else
from tex.tir.reduction import sum
from tex.topi.operands import check_rank, differ, per_direction


def conv2d_nchw(
    Input: Tensor,
    Filter: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    out_dtype: str | None = None,
    groups: int = 1,
) -> Tensor:
    """Convolve `Input` [batch, channels, height, width] with `Filter` [filters, channels / groups, rows, columns].

    `stride` and `dilation` are a number or (vertical, horizontal). So is `padding`, which may also be
    (top, left, bottom, right), "VALID" or "SAME". Every size and number but `groups` may be symbolic.
    """
    check_rank("conv2d_nchw", Input, "[batch, channels, height, width]")
    check_rank("conv2d_nchw", Filter, "[filters, channels, rows, columns]")
    batch, _, height, width = Input.shape
    filters, group_channels, rows, columns = Filter.shape
    _check_groups(Input, Filter, groups)
    stride_y, stride_x = per_direction(stride, "the stride", 1)
    step_y, step_x = per_direction(dilation, "the dilation", 1)
    reach_y, reach_x = (rows - 1) * step_y + 1, (columns - 1) * step_x + 1
    top, left, bottom, right = _paddings(padding, reach_y, reach_x)
    room_y, room_x = height + top + bottom - reach_y, width + left + right - reach_x
    if any(isinstance(room, IntImm) and room.value < 0 for room in (room_y, room_x)):
        what = f"the filter reaches over {reach_y} × {reach_x}, which is more than {Input.name} with its padding"
        raise ExpressionError(what, at=user_line(), kind="bad-shape")

    image = _padded(Input, top, left, bottom, right)
    dtype = out_dtype or Input.dtype
    rc, ry, rx = reduce_axis((0, group_channels), "rc"), reduce_axis((0, rows), "ry"), reduce_axis((0, columns), "rx")

    def element(n: Expr, f: Expr, y: Expr, x: Expr) -> Any:
        channel = rc if groups == 1 else f // (filters // groups) * group_channels + rc
        pixel = image[n, channel, y * stride_y + ry * step_y, x * stride_x + rx * step_x]
        return sum(pixel.astype(dtype) * Filter[f, rc, ry, rx].astype(dtype), axis=[rc, ry, rx])

    shape = batch, filters, room_y // stride_y + 1, room_x // stride_x + 1
    is_padded = any(margin is not ZERO for margin in (top, left, bottom, right))
    attrs = {"groups": int(groups), "strides": (stride_y, stride_x), "is_padded": is_padded}
    result: Tensor = compute(shape, element, "conv2d_nchw", tag="conv2d_nchw", attrs=attrs)
    return result


def group_conv2d_nchw(
    Input: Tensor, Filter: Tensor, stride: Any, padding: Any, dilation: Any, groups: int, out_dtype: str | None = None
) -> Tensor:
    """`conv2d_nchw`, with the arguments in the order of TVM's grouped convolution."""
    return conv2d_nchw(Input, Filter, stride, padding, dilation, out_dtype, groups)


def _check_groups(image: Tensor, weights: Tensor, groups: int) -> None:
    filters, group_channels = weights.shape[:2]
    if not hasattr(groups, "__index__") or groups < 1:
        raise ExpressionError(
            f"groups must be a whole number of at least 1, not {groups!r}", at=user_line(), kind="bad-shape"
        )
    if differ(image.shape[1], group_channels * groups):
        raise ExpressionError(
            f"{image.name} has {image.shape[1]} channels, but {weights.name} expects {group_channels * groups}",
            at=user_line(),
            why=f"it has {group_channels} in each of {groups} group(s)",
            kind="bad-shape",
        )
    if isinstance(filters, IntImm) and filters.value % groups:
        raise ExpressionError(
            f"the {filters} filters of {weights.name} do not make {groups} groups", at=user_line(), kind="bad-shape"
        )


def _paddings(padding: Any, reach_y: Expr, reach_x: Expr) -> list[Expr]:
    """Top, left, bottom and right. As in TVM, "SAME" ignores the stride, and an odd total has more in front."""
    if not isinstance(padding, str):
        return per_direction(padding, "the padding", 0, (1, 2, 4))
    if padding.upper() not in ("SAME", "VALID"):
        raise ExpressionError(
            f"unknown padding {padding!r}", at=user_line(), fix='use numbers, "SAME" or "VALID"', kind="unknown-name"
        )
    same = [reach_y // 2, reach_x // 2, (reach_y - 1) // 2, (reach_x - 1) // 2]
    return same if padding.upper() == "SAME" else [ZERO] * 4


def _padded(image: Tensor, top: Expr, left: Expr, bottom: Expr, right: Expr) -> Tensor:
    """Always a stage of its own, as in TVM, whose schedules begin by inlining it."""
    batch, channels, height, width = image.shape

    def element(n: Expr, c: Expr, y: Expr, x: Expr) -> Expr:
        edges = (top, y >= top), (bottom, y < height + top), (left, x >= left), (right, x < width + left)
        inside = all(True, *(condition for margin, condition in edges if margin is not ZERO))
        return if_then_else(inside, image[n, c, y - top, x - left], const(0, image.dtype))

    shape = batch, channels, height + top + bottom, width + left + right
    result: Tensor = compute(shape, element, "pad_temp", tag="injective,pad")
    return result
