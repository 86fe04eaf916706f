"""The operators of neural networks, under TVM's names."""

from tex.topi.convolution import conv2d_hwcn, conv2d_nchw, conv2d_nhwc, get_pad_tuple, group_conv2d_nchw
from tex.topi.layers import dense, leaky_relu, log_softmax, relu, softmax
from tex.topi.linear import nn_matmul as matmul
from tex.topi.movement import pad
from tex.topi.pooling import global_pool, pool1d, pool2d, pool3d

__all__ = [
    "conv2d_hwcn",
    "conv2d_nchw",
    "conv2d_nhwc",
    "dense",
    "get_pad_tuple",
    "global_pool",
    "group_conv2d_nchw",
    "leaky_relu",
    "log_softmax",
    "matmul",
    "pad",
    "pool1d",
    "pool2d",
    "pool3d",
    "relu",
    "softmax",
]
