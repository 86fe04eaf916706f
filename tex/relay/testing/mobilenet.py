"""MobileNet: pairs of a depthwise 3 × 3 convolution and a 1 × 1 one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tex.relay.expr import Expr, Function, var
from tex.relay.operator import get
from tex.relay.operators.layers import batch_flatten, softmax
from tex.relay.testing.init import Workload, create_workload
from tex.relay.testing.layers import conv_kernel_layout, dense_add_bias
from tex.relay.testing.networks import conv, norm_and_relu

_BLOCKS = [
    (64, 1),
    (128, 2),
    (128, 1),
    (256, 2),
    (256, 1),
    (512, 2),
    *[(512, 1)] * 5,
    (1024, 2),
    (1024, 1),
]  # channels, stride


def mobile_net(
    num_classes: int = 1000,
    data_shape: Sequence[int] = (1, 3, 224, 224),
    dtype: str = "float32",
    *,
    layout: str = "NCHW",
) -> Function:
    def layer(x: Expr, name: str, channels: int, size: int, stride: int, groups: int = 1) -> Any:
        layouts = {"data_layout": layout, "kernel_layout": conv_kernel_layout(layout, groups > 1)}
        x = conv(x, name, channels, size, stride, size // 2, groups=groups, **layouts)
        return norm_and_relu(x, name, axis=layout.index("C"))

    x = layer(var("data", shape=data_shape, dtype=dtype), "conv_block_1", width := 32, 3, 2)
    for n, (channels, stride) in enumerate(_BLOCKS, 1):
        x = layer(x, f"separable_conv_block_{n}_depthwise", width, 3, stride, groups=width)
        x = layer(x, f"separable_conv_block_{n}_pointwise", width := channels, 1, 1)
    x = batch_flatten(get("nn.global_avg_pool2d")(x, layout))
    shares: Expr = softmax(dense_add_bias(x, units=num_classes, name="fc"))
    return shares.as_function()


def get_workload(
    batch_size: int = 1,
    num_classes: int = 1000,
    image_shape: Sequence[int] = (3, 224, 224),
    dtype: str = "float32",
    layout: str = "NCHW",
) -> Workload:
    return create_workload(mobile_net(num_classes, (batch_size, *image_shape), dtype, layout=layout))
