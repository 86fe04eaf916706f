"""The operators of neural networks, under TVM's names."""

from tex.topi.convolution import conv2d_nchw, group_conv2d_nchw
from tex.topi.linear import nn_matmul as matmul

__all__ = ["conv2d_nchw", "group_conv2d_nchw", "matmul"]
