"""SqueezeNet: modules that squeeze the channels, and expand them again by two convolutions side by side."""

from __future__ import annotations

from collections.abc import Sequence

from tex.relay.expr import Expr, Function, var
from tex.relay.operator import get
from tex.relay.operators.layers import batch_flatten, relu, softmax
from tex.relay.testing.init import Workload, create_workload
from tex.relay.testing.networks import conv_with_bias, pool
from tex.topi.ops.operands import check_choice

# By the version: the channels and the size of the first convolution, and the modules that a pooling comes before.
_VERSIONS = {"1.0": (96, 7, (0, 3, 7)), "1.1": (64, 3, (0, 2, 4))}
_SQUEEZED = (16, 16, 32, 32, 48, 48, 64, 64)


def get_net(batch_size: int, image_shape: Sequence[int], num_classes: int, version: str, dtype: str) -> Function:
    check_choice("version", version, list(_VERSIONS))
    width, size, pooled = _VERSIONS[version]
    x = relu(
        conv_with_bias(var("data", shape=(batch_size, *image_shape), dtype=dtype), "conv1", width, size, 2, size // 2)
    )
    for n, channels in enumerate(_SQUEEZED):
        x = relu(conv_with_bias(pool("max", x, 3, 2) if n in pooled else x, f"fire{n + 1}_input", channels, 1))
        sides = [relu(conv_with_bias(x, f"fire{n + 1}_{k}x{k}", 4 * channels, k, padding=k // 2)) for k in (1, 3)]
        x = get("concatenate")(sides, 1)
    x = get("nn.global_avg_pool2d")(relu(conv_with_bias(x, "conv_final", num_classes, 1)))
    shares: Expr = softmax(batch_flatten(x))
    return shares.as_function()


def get_workload(
    batch_size: int = 1,
    num_classes: int = 1000,
    version: str = "1.0",
    image_shape: Sequence[int] = (3, 224, 224),
    dtype: str = "float32",
) -> Workload:
    return create_workload(get_net(batch_size, image_shape, num_classes, version, dtype))
