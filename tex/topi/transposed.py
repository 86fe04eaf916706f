"""Transposed convolutions, which undo the shape of a convolution with the same stride and padding.

Each is a direct convolution of the dilated image with the flipped filter. The filter is
[channels, filters / groups, *directions]. `output_padding` adds to the far end, and is less than the stride.
"""

from __future__ import annotations

from typing import Any

from tex.te.declare import reduce_axis
from tex.te.tensor import Tensor
from tex.tir.expr import ZERO, Expr
from tex.topi.convolution import check_channels
from tex.topi.margins import dilate, with_margins
from tex.topi.operands import check_layout, check_not_negative, share, whole_number
from tex.topi.windows import Place, Windows, each_direction, paddings


def _transposed(
    directions: str,
    image: Tensor,
    weights: Tensor,
    stride: Any,
    padding: Any,
    dtype: str | None,
    extra: Any,
    groups: int,
) -> Tensor:
    rank, layout = len(directions), f"NC{directions}"
    name = f"conv{rank}d_transpose_{layout.lower()}"
    channels = check_layout(name, image, layout, layout)["C"]
    kernel = check_layout(name, weights, f"IO{directions}", f"IO{directions}")
    check_channels(image, channels, weights, kernel["I"])
    groups = whole_number(groups, "groups")
    per_group = share(channels, groups, f"the {channels} channels of {image.name} do not make {groups} groups")
    strides, extras = each_direction(stride, "the stride", rank), each_direction(extra, "output_padding", rank, 0)
    spread = dilate(image, [1, 1, *strides], name="data_dilate")

    reach = weights.shape[2:]
    before: list[Expr] = [ZERO, ZERO]
    after = before.copy()
    for extent, span, step, more, low, high in zip(
        spread.shape[2:], reach, strides, extras, *paddings(padding, reach), strict=True
    ):
        check_not_negative(step - 1 - more, f"an output_padding of {more} is not less than the stride, {step}")
        check_not_negative(
            extent + span - 2 + more - low - high, f"a padding of {padding} leaves nothing of the result"
        )
        before.append(span - 1 - low)
        after.append(span - 1 - high + more)
    padded = with_margins(spread, before, after, 0, "data_pad")
    windows = Windows(padded, layout, {x: kernel[x] for x in directions}, 1, 0, 1)
    rc = reduce_axis((0, per_group), "rc")

    def factors(at: Place) -> tuple[Expr, Expr]:
        group, own = (0, at["C"]) if groups == 1 else (at["C"] // kernel["O"], at["C"] % kernel["O"])
        channel, flipped = group * per_group + rc, (kernel[x] - 1 - windows.taps[x] for x in directions)
        return windows.pixel(at, C=channel), weights(channel, own, *flipped)

    return windows.total(name, {"C": kernel["O"] * groups}, {"C": rc}, factors, dtype, groups=groups)


def conv1d_transpose_ncw(
    data: Tensor, kernel: Tensor, stride: Any, padding: Any, out_dtype: str | None = None, output_padding: Any = 0
) -> Tensor:
    return _transposed("W", data, kernel, stride, padding, out_dtype, output_padding, 1)


def conv2d_transpose_nchw(
    Input: Tensor, Filter: Tensor, strides: Any, padding: Any, out_dtype: str | None = None, output_padding: Any = 0
) -> Tensor:
    return _transposed("HW", Input, Filter, strides, padding, out_dtype, output_padding, 1)


def conv3d_transpose_ncdhw(
    Input: Tensor, Filter: Tensor, strides: Any, padding: Any, out_dtype: str | None = None, output_padding: Any = 0
) -> Tensor:
    return _transposed("DHW", Input, Filter, strides, padding, out_dtype, output_padding, 1)


def group_conv1d_transpose_ncw(
    data: Tensor, kernel: Tensor, stride: Any, padding: Any, out_dtype: str | None, output_padding: Any, groups: int
) -> Tensor:
    return _transposed("W", data, kernel, stride, padding, out_dtype, output_padding, groups)


def group_conv2d_transpose_nchw(
    data: Tensor, kernel: Tensor, stride: Any, padding: Any, out_dtype: str | None, output_padding: Any, groups: int
) -> Tensor:
    return _transposed("HW", data, kernel, stride, padding, out_dtype, output_padding, groups)


def group_conv3d_transpose_ncdhw(
    data: Tensor, kernel: Tensor, strides: Any, padding: Any, out_dtype: str | None, output_padding: Any, groups: int
) -> Tensor:
    return _transposed("DHW", data, kernel, strides, padding, out_dtype, output_padding, groups)
