"""Direct convolutions. As in deep learning generally, the filter is not flipped.

`windows.py` explains the layouts, and the forms of `stride`, `padding` and `dilation`.
"""

from __future__ import annotations

from typing import Any

from tex.errors import ExpressionError
from tex.te.declare import reduce_axis
from tex.te.tensor import Tensor
from tex.tir.expr import Expr
from tex.topi.ops.libraries import by_cudnn, is_wanted
from tex.topi.ops.operands import (
    check_layout,
    check_rank,
    check_shape,
    check_tensor,
    differ,
    share,
    whole_number,
    without_rewritten_layouts,
)
from tex.topi.ops.windows import FilterWindows, IndexByLetter, paddings, read


def convolve(
    directions: str,
    image: Tensor,
    weights: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    layout: str,
    kernel_layout: str | None,
    dtype: str | None,
) -> Tensor:
    """Declare a convolution in any rank and layout.

    By default the filter is [O, I, *directions] if the image's layout starts with NC, else [*directions, I, O].
    """
    name = f"conv{len(directions)}d_{str(layout).lower()}"
    channels = check_layout(name, image, layout, f"NC{directions}")["C"]
    usual = f"OI{directions}" if layout.startswith("NC") else f"{directions}IO"
    own = kernel_layout or usual
    kernel = check_layout(name, weights, own, usual)
    groups = whole_number(groups, "groups")
    check_channels(image, channels, weights, kernel["I"], groups)
    per_group = share(kernel["O"], groups, f"the {kernel['O']} filters of {weights.name} do not make {groups} groups")
    windows = FilterWindows(image, layout, {x: kernel[x] for x in directions}, stride, padding, dilation)
    rc = reduce_axis((0, kernel["I"]), "rc")

    def factors(at: IndexByLetter) -> tuple[Expr, Expr]:
        channel = rc if groups == 1 else at["C"] // per_group * kernel["I"] + rc
        return windows.pixel(at, C=channel), read(weights, own, {"O": at["C"], "I": rc, **windows.reduce_axes})

    name += "" if own == usual else f"_{own.lower()}"
    direct = windows.total(name, {"C": kernel["O"]}, {"C": rc}, factors, dtype, groups=groups)
    if (layout, own) == ("NCHW", "OIHW") and is_wanted("cudnn"):
        return by_cudnn(direct, image, weights, paddings(padding, windows.reach), *windows.strides, *windows.steps)
    return direct


def check_channels(image: Tensor, channels: Expr, weights: Tensor, expected: Expr, groups: int = 1) -> None:
    if differ(channels, expected * groups):
        raise ExpressionError(
            f"{image.name} has {channels} channels, but {weights.name} expects {expected * groups}",
            why=f"it has {expected} in each of {groups} groups" if groups > 1 else "",
            fix="check the filter's layout, and groups",
            kind="bad-shape",
        )


@without_rewritten_layouts
def conv(
    inp: Tensor,
    filt: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    data_layout: str,
    kernel_layout: str = "",
    out_dtype: str | None = None,
) -> Tensor:
    """Convolve in one, two or three directions, as many as `data_layout` has.

    Args:
        inp: the image.
        filt: the filters.
        stride: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        groups: the number of groups. A filter reads only the channels of its own.
        data_layout: a letter for each dimension of the image: N, C and the directions.
        kernel_layout: a letter for each dimension of the filter: O, I and the directions. By default O and I come first
            if the image's N and C do, and otherwise I and O come last.
        out_dtype: the type of the sums and of the result. None means that of the image.
    """
    directions = "DHW"[-max(len(str(data_layout)) - 2, 1) :]
    return convolve(directions, inp, filt, stride, padding, dilation, groups, data_layout, kernel_layout, out_dtype)


def conv1d(
    data: Tensor,
    kernel: Tensor,
    strides: Any = 1,
    padding: Any = "VALID",
    dilation: Any = 1,
    groups: int = 1,
    data_layout: str = "NCW",
    kernel_layout: str = "",
    out_dtype: str | None = None,
) -> Tensor:
    """Convolve in one direction, in any layout.

    Args:
        data: the image.
        kernel: the filters.
        strides: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        groups: the number of groups. A filter reads only the channels of its own.
        data_layout: a letter for each dimension of the image: N, C and the directions.
        kernel_layout: a letter for each dimension of the filter: O, I and the directions. By default O and I come first
            if the image's N and C do, and otherwise I and O come last.
        out_dtype: the type of the sums and of the result. None means that of the image.
    """
    return convolve("W", data, kernel, strides, padding, dilation, groups, data_layout, kernel_layout, out_dtype)


def conv1d_ncw(
    data: Tensor,
    kernel: Tensor,
    strides: Any = 1,
    padding: Any = "VALID",
    dilation: Any = 1,
    out_dtype: str | None = None,
) -> Tensor:
    """Convolve [batch, channels, width] with [filters, channels, taps].

    Args:
        data: the image.
        kernel: the filters.
        strides: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        out_dtype: the type of the sums and of the result. None means that of the image.
    """
    return convolve("W", data, kernel, strides, padding, dilation, 1, "NCW", "OIW", out_dtype)


def conv1d_nwc(
    data: Tensor,
    kernel: Tensor,
    strides: Any = 1,
    padding: Any = "VALID",
    dilation: Any = 1,
    out_dtype: str | None = None,
) -> Tensor:
    """Convolve [batch, width, channels] with [taps, channels, filters].

    Args:
        data: the image.
        kernel: the filters.
        strides: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        out_dtype: the type of the sums and of the result. None means that of the image.
    """
    return convolve("W", data, kernel, strides, padding, dilation, 1, "NWC", "WIO", out_dtype)


def group_conv1d_ncw(
    data: Tensor,
    kernel: Tensor,
    strides: Any = 1,
    padding: Any = "VALID",
    dilation: Any = 1,
    groups: int = 1,
    out_dtype: str | None = None,
) -> Tensor:
    """Convolve [batch, channels, width] with [filters, channels / groups, taps].

    Args:
        data: the image.
        kernel: the filters.
        strides: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        groups: the number of groups. A filter reads only the channels of its own.
        out_dtype: the type of the sums and of the result. None means that of the image.
    """
    return convolve("W", data, kernel, strides, padding, dilation, groups, "NCW", "OIW", out_dtype)


def group_conv1d_nwc(
    data: Tensor,
    kernel: Tensor,
    strides: Any = 1,
    padding: Any = "VALID",
    dilation: Any = 1,
    groups: int = 1,
    out_dtype: str | None = None,
) -> Tensor:
    """Convolve [batch, width, channels] with [taps, channels / groups, filters].

    Args:
        data: the image.
        kernel: the filters.
        strides: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        groups: the number of groups. A filter reads only the channels of its own.
        out_dtype: the type of the sums and of the result. None means that of the image.
    """
    return convolve("W", data, kernel, strides, padding, dilation, groups, "NWC", "WIO", out_dtype)


def conv2d(
    input: Tensor,
    filter: Tensor,
    strides: Any,
    padding: Any,
    dilation: Any = 1,
    data_layout: str = "NCHW",
    kernel_layout: str | None = "",
    out_dtype: str | None = None,
    *,
    layout: str | None = None,
) -> Tensor:
    """Convolve in two directions, in any layout.

    As in TVM's earlier versions, `out_dtype` may come straight after `data_layout`.

    Args:
        input: the image.
        filter: the filters.
        strides: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        data_layout: a letter for each dimension of the image: N, C and the directions.
        kernel_layout: a letter for each dimension of the filter: O, I and the directions. By default O and I come first
            if the image's N and C do, and otherwise I and O come last.
        out_dtype: the type of the sums and of the result. None means that of the image.
        layout: the old name of `data_layout`.
    """
    layout = str(layout or data_layout)
    if kernel_layout and not str(kernel_layout).isupper():
        kernel_layout, out_dtype = "", kernel_layout
    return convolve("HW", input, filter, strides, padding, dilation, 1, layout, kernel_layout, out_dtype)


def conv2d_nchw(
    Input: Tensor,
    Filter: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    out_dtype: str | None = None,
    groups: int = 1,
) -> Tensor:
    """Convolve [batch, channels, height, width] with [filters, channels / groups, rows, columns].

    Every size and number but `groups` may be symbolic.

    Args:
        Input: the image.
        Filter: the filters.
        stride: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, (vertical, horizontal), (top, left, bottom, right), "VALID" or
            "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        out_dtype: the type of the sums and of the result. None means that of the image.
        groups: the number of groups. A filter reads only the channels of its own.
    """
    return convolve("HW", Input, Filter, stride, padding, dilation, groups, "NCHW", "OIHW", out_dtype)


@without_rewritten_layouts
def conv2d_nhwc(
    Input: Tensor, Filter: Tensor, stride: Any, padding: Any, dilation: Any = 1, out_dtype: str | None = "float32"
) -> Tensor:
    """Convolve [batch, height, width, channels] with [rows, columns, channels, filters].

    Args:
        Input: the image.
        Filter: the filters.
        stride: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        out_dtype: the type of the sums and of the result. None means that of the image.
    """
    return convolve("HW", Input, Filter, stride, padding, dilation, 1, "NHWC", "HWIO", out_dtype)


def conv2d_hwcn(
    Input: Tensor, Filter: Tensor, stride: Any, padding: Any, dilation: Any = 1, out_dtype: str | None = None
) -> Tensor:
    """Convolve [height, width, channels, batch] with [rows, columns, channels, filters].

    Args:
        Input: the image.
        Filter: the filters.
        stride: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        out_dtype: the type of the sums and of the result. None means that of the image.
    """
    return convolve("HW", Input, Filter, stride, padding, dilation, 1, "HWCN", "HWIO", out_dtype)


def group_conv2d_nchw(
    Input: Tensor,
    Filter: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    groups: int = 1,
    out_dtype: str | None = None,
) -> Tensor:
    """Convolve [batch, channels, height, width] with [filters, channels / groups, rows, columns].

    Args:
        Input: the image.
        Filter: the filters.
        stride: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        groups: the number of groups. A filter reads only the channels of its own.
        out_dtype: the type of the sums and of the result. None means that of the image.
    """
    return convolve("HW", Input, Filter, stride, padding, dilation, groups, "NCHW", "OIHW", out_dtype)


def group_conv2d_nhwc(
    Input: Tensor,
    Filter: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    groups: int = 1,
    out_dtype: str | None = None,
) -> Tensor:
    """Convolve [batch, height, width, channels] with [rows, columns, channels / groups, filters].

    Args:
        Input: the image.
        Filter: the filters.
        stride: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        groups: the number of groups. A filter reads only the channels of its own.
        out_dtype: the type of the sums and of the result. None means that of the image.
    """
    return convolve("HW", Input, Filter, stride, padding, dilation, groups, "NHWC", "HWIO", out_dtype)


def conv3d_ncdhw(
    Input: Tensor,
    Filter: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    groups: int = 1,
    out_dtype: str | None = None,
) -> Tensor:
    """Convolve [batch, channels, depth, height, width] with [filters, channels / groups, planes, rows, columns].

    Args:
        Input: the image.
        Filter: the filters.
        stride: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        groups: the number of groups. A filter reads only the channels of its own.
        out_dtype: the type of the sums and of the result. None means that of the image.
    """
    return convolve("DHW", Input, Filter, stride, padding, dilation, groups, "NCDHW", "OIDHW", out_dtype)


@without_rewritten_layouts
def conv3d_ndhwc(
    Input: Tensor,
    Filter: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    groups: int = 1,
    out_dtype: str | None = "float32",
) -> Tensor:
    """Convolve [batch, depth, height, width, channels] with [planes, rows, columns, channels / groups, filters].

    Args:
        Input: the image.
        Filter: the filters.
        stride: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        groups: the number of groups. A filter reads only the channels of its own.
        out_dtype: the type of the sums and of the result. None means that of the image.
    """
    return convolve("DHW", Input, Filter, stride, padding, dilation, groups, "NDHWC", "DHWIO", out_dtype)


def depthwise_conv2d_nchw(
    Input: Tensor, Filter: Tensor, stride: Any, padding: Any, dilation: Any = 1, out_dtype: str | None = None
) -> Tensor:
    """Convolve each channel of an image in NCHW with filters of its own.

    Args:
        Input: the image.
        Filter: [channels, multiplier, rows, columns].
        stride: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        out_dtype: the type of the sums and of the result. None means that of the image.
    """
    return _depthwise(Input, Filter, stride, padding, dilation, "NCHW", "OIHW", out_dtype)


def depthwise_conv2d_nhwc(
    Input: Tensor,
    Filter: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    kernel_layout: str = "HWOI",
    out_dtype: str | None = None,
) -> Tensor:
    """Convolve each channel of an image in NHWC with filters of its own.

    Args:
        Input: the image.
        Filter: the filters.
        stride: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        kernel_layout: the filters' dimensions, where O is the channels and I the multiplier. As in TVM's earlier
            versions, `out_dtype` may stand in its place.
        out_dtype: the type of the sums and of the result. None means that of the image.
    """
    if not str(kernel_layout).isupper():
        kernel_layout, out_dtype = "HWOI", kernel_layout or out_dtype
    return _depthwise(Input, Filter, stride, padding, dilation, "NHWC", kernel_layout, out_dtype)


def _depthwise(
    image: Tensor, weights: Tensor, stride: Any, padding: Any, dilation: Any, layout: str, own: str, dtype: str | None
) -> Tensor:
    name = f"depthwise_conv2d_{layout.lower()}"
    channels, kernel = check_layout(name, image, layout, "NCHW")["C"], check_layout(name, weights, own, "OIHW")
    check_channels(image, channels, weights, kernel["O"])
    windows = FilterWindows(image, layout, {x: kernel[x] for x in "HW"}, stride, padding, dilation)
    multiplier = kernel["I"]

    def factors(at: IndexByLetter) -> tuple[Expr, Expr]:
        channel, copy = at["C"] // multiplier, at["C"] % multiplier
        return windows.pixel(at, C=channel), read(weights, own, {"O": channel, "I": copy, **windows.reduce_axes})

    return windows.total(name, {"C": channels * multiplier}, {}, factors, dtype)


def locally_connected(
    Input: Tensor, Filter: Tensor, stride: Any = 1, padding: Any = 0, dilation: Any = 1, out_dtype: str | None = None
) -> Tensor:
    """Convolve with weights that differ from window to window.

    Args:
        Input: an image in NCW, NCHW or NCDHW.
        Filter: for NCHW, [filters, channels, windows down, windows across, rows, columns].
        stride: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        out_dtype: the type of the sums and of the result. None means that of the image.
    """
    name = "locally_connected"
    check_tensor(name, Input)
    directions = "DHW"[-max(Input.ndim - 2, 1) :]
    channels = check_layout(name, Input, f"NC{directions}", f"NC{directions}")["C"]
    check_rank(name, Filter, f"[O, I, {', '.join([*(f'windows in {x}' for x in directions), *directions])}]")
    filters, kernel = Filter.shape[0], dict(zip(directions, Filter.shape[-len(directions) :], strict=True))
    windows = FilterWindows(Input, f"NC{directions}", kernel, stride, padding, dilation)
    check_shape(name, Filter, [filters, channels, *map(windows.extents.get, directions), *kernel.values()])
    rc = reduce_axis((0, channels), "rc")

    def factors(at: IndexByLetter) -> tuple[Expr, Expr]:
        return windows.pixel(at, C=rc), Filter(at["C"], rc, *map(at.get, directions), *windows.reduce_axes.values())

    return windows.total(name, {"C": filters}, {"C": rc}, factors, out_dtype)
