"""Operators whose parameters changed between TVM's versions."""

from __future__ import annotations

from typing import Any

from tex.errors import ExpressionError, suggest
from tex.te.tensor import Tensor
from tex.topi.convolution import conv2d_hwcn, conv2d_nchw, conv2d_nhwc
from tex.topi.pooling import pool2d

_CONVOLUTIONS = {"NCHW": ("OIHW", conv2d_nchw), "NHWC": ("HWIO", conv2d_nhwc), "HWCN": ("HWIO", conv2d_hwcn)}


def conv2d(
    input: Tensor,
    filter: Tensor,
    strides: Any,
    padding: Any,
    dilation: Any,
    data_layout: str = "NCHW",
    kernel_layout: str | None = "",
    out_dtype: str | None = None,
    *,
    layout: str | None = None,
) -> Tensor:
    """`layout` is the old name of `data_layout`, and `out_dtype` used to come straight after it."""
    layout = str(layout or data_layout)
    if kernel_layout and not str(kernel_layout).isupper():
        kernel_layout, out_dtype = "", kernel_layout
    if layout not in _CONVOLUTIONS:
        raise ExpressionError(f"unknown layout {layout!r}", fix=suggest(layout, _CONVOLUTIONS), kind="unknown-name")
    own_layout, convolve = _CONVOLUTIONS[layout]
    if kernel_layout and kernel_layout != own_layout:
        what = f"the filter of a convolution in {layout} must be {own_layout}, not {kernel_layout}"
        raise ExpressionError(what, fix="rearrange it with topi.transpose", kind="bad-shape")
    result: Tensor = convolve(input, filter, strides, padding, dilation, out_dtype)
    return result


def pool(
    data: Tensor,
    kernel: Any,
    stride: Any,
    padding: Any,
    pool_type: str,
    ceil_mode: bool = False,
    layout: str = "NCHW",
    count_include_pad: bool = True,
) -> Tensor:
    return pool2d(data, kernel, stride, 1, padding, pool_type, ceil_mode, layout, count_include_pad)
