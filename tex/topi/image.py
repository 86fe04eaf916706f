"""Operators on images, under TVM's names."""

from tex.topi.ops.nn.resampling import resize1d as resize1d, resize2d as resize2d, resize3d as resize3d
from tex.topi.ops.nn.sampling import grid_sample as grid_sample
