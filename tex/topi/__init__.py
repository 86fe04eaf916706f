"""Operators, each a plain `te.compute`, and readable schedules for them."""

from tex.topi import cuda, generic, nn, testing, utils, x86
from tex.topi.convolution import conv2d_nchw
from tex.topi.linear import matmul

__all__ = ["conv2d_nchw", "cuda", "generic", "matmul", "nn", "testing", "utils", "x86"]
