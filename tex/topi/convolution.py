"""Convolutions. As in deep learning generally, the filter is not flipped."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tex.errors import ExpressionError, user_line
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.axis import IterVar
from tex.tir.expr import ZERO, Expr, IntImm
from tex.tir.reduction import sum
from tex.topi.movement import pad
from tex.topi.operands import check_rank, differ, get_const_tuple, per_direction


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
    filters, group_channels, rows, columns = Filter.shape
    _check_groups(Input, Filter, groups)
    image, down, across = _slide(Input, "NCHW", rows, columns, stride, padding, dilation)
    dtype = out_dtype or Input.dtype
    rc, ry, rx = reduce_axis((0, group_channels), "rc"), reduce_axis((0, rows), "ry"), reduce_axis((0, columns), "rx")

    def element(n: Expr, f: Expr, y: Expr, x: Expr) -> Any:
        channel = rc if groups == 1 else f // (filters // groups) * group_channels + rc
        pixel = image[n, channel, down.at(y, ry), across.at(x, rx)]
        return sum(pixel.astype(dtype) * Filter[f, rc, ry, rx].astype(dtype), axis=[rc, ry, rx])

    shape = Input.shape[0], filters, down.extent, across.extent
    is_padded = any(a is not b for a, b in zip(image.shape, Input.shape, strict=True))
    attrs = {"groups": int(groups), "strides": (down.stride, across.stride), "is_padded": is_padded}
    attrs["reach"] = [way.at(ZERO, tap.dom.extent - 1) + 1 for way, tap in ((down, ry), (across, rx))]
    result: Tensor = compute(shape, element, "conv2d_nchw", tag="conv2d_nchw", attrs=attrs)
    return result


def group_conv2d_nchw(
    Input: Tensor, Filter: Tensor, stride: Any, padding: Any, dilation: Any, groups: int, out_dtype: str | None = None
) -> Tensor:
    """`conv2d_nchw`, with the arguments in the order of TVM's grouped convolution."""
    return conv2d_nchw(Input, Filter, stride, padding, dilation, out_dtype, groups)


def conv2d_nhwc(
    Input: Tensor, Filter: Tensor, stride: Any, padding: Any, dilation: Any, out_dtype: str | None = None
) -> Tensor:
    """For images of [batch, height, width, channels], and a `Filter` of [rows, columns, channels, filters]."""
    return _filters_last("NHWC", Input, Filter, stride, padding, dilation, out_dtype)


def conv2d_hwcn(
    Input: Tensor, Filter: Tensor, stride: Any, padding: Any, dilation: Any, out_dtype: str | None = None
) -> Tensor:
    """For images of [height, width, channels, batch], and a `Filter` of [rows, columns, channels, filters]."""
    return _filters_last("HWCN", Input, Filter, stride, padding, dilation, out_dtype)


def _filters_last(
    layout: str, data: Tensor, weights: Tensor, stride: Any, padding: Any, dilation: Any, dtype: str | None
) -> Tensor:
    name, dtype = f"conv2d_{layout.lower()}", dtype or getattr(data, "dtype", None)
    check_rank(name, data, f"[{', '.join(layout)}]")
    check_rank(name, weights, "[rows, columns, channels, filters]")
    extents, (rows, columns, channels, filters) = dict(zip(layout, data.shape, strict=True)), weights.shape
    if differ(extents["C"], channels):
        what = f"{data.name} has {extents['C']} channels, but {weights.name} expects {channels}"
        raise ExpressionError(what, kind="bad-shape")
    image, down, across = _slide(data, layout, rows, columns, stride, padding, dilation)
    ry, rx, rc = reduce_axis((0, rows), "ry"), reduce_axis((0, columns), "rx"), reduce_axis((0, channels), "rc")

    def element(*indices: Expr) -> Any:
        own = dict(zip(layout, indices, strict=True))
        read = {"N": own["N"], "C": rc, "H": down.at(own["H"], ry), "W": across.at(own["W"], rx)}
        pixel = image(*map(read.get, layout))
        return sum(pixel.astype(dtype) * weights[ry, rx, rc, own["C"]].astype(dtype), axis=[ry, rx, rc])

    extents |= {"C": filters, "H": down.extent, "W": across.extent}
    result: Tensor = compute(list(extents.values()), element, name, name, None, list(layout.lower()))
    return result


class _Windows(NamedTuple):
    """The places of the filter along one dimension of the padded image."""

    extent: Expr  # how many there are
    stride: Expr
    dilation: Expr

    def at(self, window: Expr, tap: Expr | IterVar) -> Expr:
        return window * self.stride + tap * self.dilation


def _slide(
    image: Tensor, layout: str, rows: Expr, columns: Expr, stride: Any, padding: Any, dilation: Any
) -> tuple[Tensor, _Windows, _Windows]:
    """The padded image, and the windows down and across it.

    The padding is always a stage of its own, as in TVM, whose schedules begin by inlining it.
    """
    stride_y, stride_x = per_direction(stride, "the stride", 1)
    step_y, step_x = per_direction(dilation, "the dilation", 1)
    reach_y, reach_x = (rows - 1) * step_y + 1, (columns - 1) * step_x + 1
    top, left, bottom, right = _paddings(padding, reach_y, reach_x)
    before, after = ([{"H": y, "W": x}.get(letter, 0) for letter in layout] for y, x in [(top, left), (bottom, right)])
    padded = pad(image, before, after, 0, "pad_temp")
    room_y, room_x = padded.shape[layout.index("H")] - reach_y, padded.shape[layout.index("W")] - reach_x
    if any(isinstance(room, IntImm) and room.value < 0 for room in (room_y, room_x)):
        what = f"the filter reaches over {reach_y} × {reach_x}, which is more than {image.name} with its padding"
        raise ExpressionError(what, at=user_line(), kind="bad-shape")
    down, across = (
        _Windows(room_y // stride_y + 1, stride_y, step_y),
        _Windows(room_x // stride_x + 1, stride_x, step_x),
    )
    return padded, down, across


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


def get_pad_tuple(padding: Any, kernel: Sequence[Any]) -> tuple[Any, ...]:
    """Top, left, bottom and right, for a filter that reaches over `kernel`."""
    return get_const_tuple(_paddings(padding, *per_direction(kernel, "the kernel", 1)))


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
