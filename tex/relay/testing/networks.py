"""What the convolutional networks share."""

from __future__ import annotations

from typing import Any

from tex.relay.expr import Expr, Var
from tex.relay.operator import get
from tex.relay.operators.layers import bias_add, relu
from tex.relay.testing import layers


def conv(x: Expr, name: str, channels: int, size: Any, stride: int = 1, padding: Any = 0, **options: Any) -> Any:
    shape = size if isinstance(size, tuple) else (size, size)
    return layers.conv2d(
        x, name=name, channels=channels, kernel_size=shape, strides=(stride, stride), padding=padding, **options
    )


def conv_with_bias(x: Expr, name: str, channels: int, size: int, stride: int = 1, padding: int = 0) -> Any:
    return bias_add(conv(x, name, channels, size, stride, padding), Var(f"{name}_bias"))


def norm_and_relu(x: Expr, name: str, **options: Any) -> Any:
    return relu(layers.batch_norm_infer(x, name=f"{name}_bn", **options))


def pool(kind: str, x: Expr, size: int, stride: int, padding: int = 0, **options: Any) -> Any:
    return get(f"nn.{kind}_pool2d")(x, (size, size), (stride, stride), padding=(padding, padding), **options)
