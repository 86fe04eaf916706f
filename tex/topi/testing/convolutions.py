"""Convolutions and products. Floats are summed in float64, and the result has the input's dtype."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tex.topi.ops.operands import check_choice

Array: TypeAlias = NDArray[Any]


def exact(x: Array) -> Array:
    return x.astype(np.int64 if x.dtype.kind in "biu" else np.float64)


def _pad_widths(padding: Any, reach: Any) -> Array:
    """Return a row for each direction, of the padding before and that after."""
    if isinstance(padding, str):
        check_choice("padding", padding.upper(), ["SAME", "VALID"])
        padding = [*(x // 2 for x in reach), *((x - 1) // 2 for x in reach)] if padding.upper() == "SAME" else 0
    return np.resize(padding, (2, len(reach))).T


def dilate_python(input_np: Array, strides: Any, dilation_value: Any = 0.0, out_dtype: Any = None) -> Array:
    result = np.full((np.array(input_np.shape) - 1) * strides + 1, dilation_value, out_dtype or input_np.dtype)
    result[tuple(slice(None, None, step) for step in strides)] = input_np
    return result


def conv2d_nchw_python(
    a_np: Array, w_np: Array, stride: Any, padding: Any, groups: int = 1, dilation: Any = 1
) -> Array:
    """Compute what `topi.nn.conv2d_nchw` does, in any number of directions."""
    rank = a_np.ndim - 2
    reach = (np.array(w_np.shape[2:]) - 1) * np.resize(dilation, rank) + 1
    padded = np.pad(exact(a_np), [(0, 0), (0, 0), *_pad_widths(padding, reach)])
    steps: Any = [slice(None, None, step) for step in (*np.resize(stride, rank), *np.resize(dilation, rank))]
    windows = sliding_window_view(padded, tuple(reach), tuple(range(2, 2 + rank)))[(..., *steps)]
    pairs = zip(np.split(windows, groups, axis=1), np.split(exact(w_np), groups), strict=True)
    parts = [np.tensordot(x, w, ([1, *range(-rank, 0)],) * 2) for x, w in pairs]
    return np.moveaxis(np.concatenate(parts, axis=-1), -1, 1).astype(a_np.dtype, order="C")


def conv2d_nhwc_python(a_np: Array, w_np: Array, stride: Any, padding: Any, groups: int = 1) -> Array:
    """Compute what `topi.nn.conv2d_nhwc` does, in any number of directions."""
    image, weights = np.moveaxis(a_np, -1, 1), np.moveaxis(w_np, (-1, -2), (0, 1))
    return np.moveaxis(conv2d_nchw_python(image, weights, stride, padding, groups), 1, -1).copy()


conv3d_ncdhw_python, conv3d_ndhwc_python = conv2d_nchw_python, conv2d_nhwc_python


def conv2d_hwcn_python(a_np: Array, w_np: Array, stride: Any, padding: Any) -> Array:
    return np.moveaxis(conv2d_nhwc_python(np.moveaxis(a_np, -1, 0), w_np, stride, padding), 0, -1).copy()


def group_conv1d_ncw_python(
    a_np: Array, w_np: Array, stride: Any, padding: Any, dilation: Any = 1, groups: int = 1
) -> Array:
    return conv2d_nchw_python(a_np, w_np, stride, padding, groups, dilation)


conv1d_ncw_python = group_conv1d_ncw_python


def depthwise_conv2d_python_nchw(input_np: Array, filter_np: Array, stride: Any, padding: Any) -> Array:
    return conv2d_nchw_python(input_np, filter_np.reshape(-1, 1, *filter_np.shape[2:]), stride, padding, len(filter_np))


def depthwise_conv2d_python_nhwc(input_np: Array, filter_np: Array, stride: Any, padding: Any) -> Array:
    weights = filter_np.reshape(*filter_np.shape[:2], 1, -1)
    return conv2d_nhwc_python(input_np, weights, stride, padding, filter_np.shape[2])


def conv2d_transpose_nchw_python(
    a_np: Array, w_np: Array, stride: Any, padding: Any, output_padding: Any = 0, groups: int = 1
) -> Array:
    """Compute a transposed convolution in any number of directions: each tap adds its share of the whole image."""
    sizes, kernel = np.array(a_np.shape[2:]), w_np.shape[2:]
    steps = np.resize(stride, len(kernel))
    extents = (sizes - 1) * steps + kernel + np.resize(output_padding, len(kernel))
    image = exact(a_np).reshape(len(a_np), groups, -1, *sizes)
    weights = exact(w_np).reshape(groups, -1, *w_np.shape[1:])
    whole = np.zeros((len(a_np), groups, w_np.shape[1], *extents), np.result_type(image, weights))
    for tap in np.ndindex(kernel):
        places: Any = map(slice, tap, tap + (sizes - 1) * steps + 1, steps)
        whole[(..., *places)] += np.einsum("ngc...,gcf->ngf...", image, weights[(..., *tap)])
    before, after = _pad_widths(padding, kernel).T
    kept: Any = (..., *map(slice, before, extents - after))
    return np.asarray(whole.reshape(len(a_np), -1, *extents)[kept]).astype(a_np.dtype)


conv1d_transpose_ncw_python = group_conv1d_transpose_ncw_python = conv2d_transpose_nchw_python
conv3d_transpose_ncdhw_python = conv2d_transpose_nchw_python


def conv2d_transpose_nhwc_python(
    a_nhwc: Array, weight: Array, weight_format: str, stride: Any, padding: Any, output_padding: Any = (0, 0)
) -> Array:
    check_choice("weight_format", weight_format, ["HWIO", "HWOI", "OIHW", "IOHW"])
    image, weights = np.moveaxis(a_nhwc, -1, 1), weight.transpose([weight_format.index(x) for x in "IOHW"])
    return np.moveaxis(conv2d_transpose_nchw_python(image, weights, stride, padding, output_padding), 1, -1).copy()


def batch_matmul(x: Array, y: Array, out_dtype: Any = None, trans_x: bool = False, trans_y: bool = True) -> Array:
    product: Array = exact(x.swapaxes(1, 2) if trans_x else x) @ exact(y.swapaxes(1, 2) if trans_y else y)
    return product.astype(out_dtype or x.dtype)


def dense(
    x: Array, y: Array, bias: Any, use_bias: bool = False, use_relu: bool = False, out_dtype: Any = None
) -> Array:
    rows: Array = exact(x) @ exact(y).T + (bias if use_bias else 0)
    return (rows.clip(0) if use_relu else rows).astype(out_dtype or x.dtype)


def deformable_conv2d_nchw_python(
    a_np: Array,
    offset_np: Array,
    w_np: Array,
    stride: Any,
    padding: Any,
    dilation: Any,
    deformable_groups: int,
    groups: int,
) -> Array:
    """Compute what `topi.nn.deformable_conv2d_nchw` does. A pixel's weight falls with its distance from the tap."""
    (batch, channels, *sides), (filters, depth, *taps), places = a_np.shape, w_np.shape, offset_np.shape[2:]
    strides, steps = np.resize(stride, 2), np.resize(dilation, 2)
    before = _pad_widths(padding, (np.array(taps) - 1) * steps + 1)[:, 0]
    offsets, grid = exact(offset_np).reshape(batch, deformable_groups, *taps, 2, *places), np.indices([*taps, *places])
    weights = []
    for d in range(2):
        place = (grid[2 + d] * strides[d] + grid[d] * steps[d] - before[d] + offsets[:, :, :, :, d])[..., None]
        weights.append(np.where(place < 0, 0, (1 - abs(place - np.arange(sides[d]))).clip(0)))
    image = exact(a_np).reshape(batch, deformable_groups, channels // deformable_groups, *sides)
    samples = np.einsum("ngijyxp,ngijyxq,ngcpq->ngcijyx", *weights, image, optimize=True)
    samples = samples.reshape(batch, groups, depth, *taps, *places)
    sums = np.einsum("ngcijyx,gfcij->ngfyx", samples, w_np.reshape(groups, filters // groups, depth, *taps))
    return np.asarray(sums.reshape(batch, filters, *places), a_np.dtype)


def deformable_conv2d_nhwc_python(
    a_np: Array,
    offset_np: Array,
    w_np: Array,
    stride: Any,
    padding: Any,
    dilation: Any,
    deformable_groups: int,
    groups: int,
) -> Array:
    operands = a_np.transpose(0, 3, 1, 2), offset_np.transpose(0, 3, 1, 2), w_np.transpose(3, 2, 0, 1)
    result = deformable_conv2d_nchw_python(*operands, stride, padding, dilation, deformable_groups, groups)
    return result.transpose(0, 2, 3, 1)
