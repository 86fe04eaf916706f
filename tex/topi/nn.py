"""The operators of neural networks, under TVM's names."""

from tex.topi.blocked import conv2d_NCHWc, dense_pack, unpack_NCHWc_to_nchw
from tex.topi.convolution import (
    conv,
    conv1d,
    conv1d_ncw,
    conv1d_nwc,
    conv2d_hwcn,
    conv2d_nchw,
    conv2d_nhwc,
    conv3d_ncdhw,
    conv3d_ndhwc,
    depthwise_conv2d_nchw,
    depthwise_conv2d_nhwc,
    group_conv1d_ncw,
    group_conv1d_nwc,
    group_conv2d_nchw,
    group_conv2d_nhwc,
    locally_connected,
)
from tex.topi.layers import dense, leaky_relu, log_softmax, relu, softmax
from tex.topi.linear import batch_matmul, bilinear
from tex.topi.linear import nn_matmul as matmul
from tex.topi.margins import dilate, mirror_pad, pad
from tex.topi.pooling import global_pool, pool1d, pool2d, pool3d
from tex.topi.transposed import (
    conv1d_transpose_ncw,
    conv2d_transpose_nchw,
    conv3d_transpose_ncdhw,
    group_conv1d_transpose_ncw,
    group_conv2d_transpose_nchw,
    group_conv3d_transpose_ncdhw,
)
from tex.topi.windows import get_pad_tuple, get_pad_tuple1d, get_pad_tuple3d
from tex.topi.winograd import (
    conv2d_winograd_nchw,
    conv2d_winograd_nchw_without_weight_transform,
    conv2d_winograd_weight_transform,
)

__all__ = [
    "batch_matmul",
    "bilinear",
    "conv",
    "conv1d",
    "conv1d_ncw",
    "conv1d_nwc",
    "conv1d_transpose_ncw",
    "conv2d_NCHWc",
    "conv2d_hwcn",
    "conv2d_nchw",
    "conv2d_nhwc",
    "conv2d_transpose_nchw",
    "conv2d_winograd_nchw",
    "conv2d_winograd_nchw_without_weight_transform",
    "conv2d_winograd_weight_transform",
    "conv3d_ncdhw",
    "conv3d_ndhwc",
    "conv3d_transpose_ncdhw",
    "dense",
    "dense_pack",
    "depthwise_conv2d_nchw",
    "depthwise_conv2d_nhwc",
    "dilate",
    "get_pad_tuple",
    "get_pad_tuple1d",
    "get_pad_tuple3d",
    "global_pool",
    "group_conv1d_ncw",
    "group_conv1d_nwc",
    "group_conv1d_transpose_ncw",
    "group_conv2d_nchw",
    "group_conv2d_nhwc",
    "group_conv2d_transpose_nchw",
    "group_conv3d_transpose_ncdhw",
    "leaky_relu",
    "locally_connected",
    "log_softmax",
    "matmul",
    "mirror_pad",
    "pad",
    "pool1d",
    "pool2d",
    "pool3d",
    "relu",
    "softmax",
    "unpack_NCHWc_to_nchw",
]
