"""VGG: five stages of 3 × 3 convolutions, and three dense layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tex.errors import ArgumentError
from tex.relay.expr import Expr, Function, var
from tex.relay.operators.layers import batch_flatten, relu, softmax
from tex.relay.testing.init import Workload, create_workload
from tex.relay.testing.layers import dense_add_bias
from tex.relay.testing.networks import conv_with_bias, norm_and_relu, pool

_CONVOLUTIONS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}  # by the layers
_WIDTHS = (64, 128, 256, 512, 512)


def get_net(
    batch_size: int,
    image_shape: Sequence[int],
    num_classes: int,
    dtype: str,
    num_layers: int = 11,
    batch_norm: bool = False,
) -> Function:
    if num_layers not in _CONVOLUTIONS:
        raise ArgumentError(f"there is no VGG of {num_layers} layers", fix="use 11, 13, 16 or 19")
    x: Any = var("data", shape=(batch_size, *image_shape), dtype=dtype)
    for stage, (count, width) in enumerate(zip(_CONVOLUTIONS[num_layers], _WIDTHS, strict=True), 1):
        for name in (f"conv{stage}_{n + 1}" for n in range(count)):
            x = conv_with_bias(x, name, width, 3, padding=1)
            x = norm_and_relu(x, name) if batch_norm else relu(x)
        x = pool("max", x, 2, 2)
    x = batch_flatten(x)
    for name in ("fc6", "fc7"):
        x = relu(dense_add_bias(x, units=4096, name=name))
    shares: Expr = softmax(dense_add_bias(x, units=num_classes, name="fc8"))
    return shares.as_function()


def get_workload(
    batch_size: int,
    num_classes: int = 1000,
    image_shape: Sequence[int] = (3, 224, 224),
    dtype: str = "float32",
    num_layers: int = 11,
    batch_norm: bool = False,
) -> Workload:
    return create_workload(get_net(batch_size, image_shape, num_classes, dtype, num_layers, batch_norm))
