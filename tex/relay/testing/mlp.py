"""A perceptron with hidden layers of 128 and 64 units."""

from __future__ import annotations

from collections.abc import Sequence

from tex.relay.expr import Expr, Function, var
from tex.relay.operators.layers import batch_flatten, relu, softmax
from tex.relay.testing.init import Workload, create_workload
from tex.relay.testing.layers import dense_add_bias


def get_net(
    batch_size: int, num_classes: int = 10, image_shape: Sequence[int] = (1, 28, 28), dtype: str = "float32"
) -> Function:
    x = batch_flatten(var("data", shape=(batch_size, *image_shape), dtype=dtype))
    x = relu(dense_add_bias(x, units=128, name="fc1"))
    x = relu(dense_add_bias(x, units=64, name="fc2"))
    shares: Expr = softmax(dense_add_bias(x, units=num_classes, name="fc3"))
    return shares.as_function()


def get_workload(
    batch_size: int, num_classes: int = 10, image_shape: Sequence[int] = (1, 28, 28), dtype: str = "float32"
) -> Workload:
    return create_workload(get_net(batch_size, num_classes, image_shape, dtype))
