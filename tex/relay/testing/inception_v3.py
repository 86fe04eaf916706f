"""Inception, version 3: blocks whose branches have windows of different shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tex.relay.expr import Expr, Function, var
from tex.relay.operator import get
from tex.relay.operators.layers import batch_flatten, softmax
from tex.relay.testing.init import Workload, create_workload
from tex.relay.testing.layers import dense_add_bias
from tex.relay.testing.networks import conv, norm_and_relu, pool


class _Layers:
    """The layers of one network, which are numbered as they are made."""

    def __init__(self) -> None:
        self._count = 0

    def chain(self, x: Expr, *steps: tuple[int, Any], last_stride: int = 1, is_padded: bool = True) -> Any:
        """Apply convolutions, each given by its channels and its window. One with a stride has no padding."""
        for n, (channels, size) in enumerate(steps, 1):
            self._count += 1
            name, stride = f"conv{self._count}", last_stride if n == len(steps) else 1
            window = size if isinstance(size, tuple) else (size, size)
            padding = tuple(k // 2 if is_padded and stride == 1 else 0 for k in window)
            x = norm_and_relu(conv(x, name, channels, window, stride, padding), name, epsilon=2e-5, scale=False)
        return x

    def block(self, x: Expr, branches: Sequence[Sequence[tuple[int, Any]]], pooled: int) -> Any:
        return _joined(*(self.chain(x, *steps) for steps in branches), self._pooled(x, "avg", pooled))

    def halving(self, x: Expr, *branches: Sequence[tuple[int, Any]]) -> Any:
        return _joined(*(self.chain(x, *steps, last_stride=2) for steps in branches), pool("max", x, 3, 2))

    def forking(self, x: Expr, pooling: str) -> Any:
        stems = self.chain(x, (384, 1)), self.chain(x, (448, 1), (384, 3))
        forks = [self.chain(stem, (384, window)) for stem in stems for window in ((1, 3), (3, 1))]
        return _joined(self.chain(x, (320, 1)), *forks, self._pooled(x, pooling, 192))

    def _pooled(self, x: Expr, kind: str, channels: int) -> Any:
        options = {"count_include_pad": True} if kind == "avg" else {}
        return self.chain(pool(kind, x, 3, 1, 1, **options), (channels, 1))


def _joined(*branches: Expr) -> Any:
    return get("concatenate")(branches, 1)


def get_net(batch_size: int, num_classes: int, image_shape: Sequence[int], dtype: str) -> Function:
    net, row, column = _Layers(), (1, 7), (7, 1)
    x = net.chain(var("data", shape=(batch_size, *image_shape), dtype=dtype), (32, 3), last_stride=2)
    x = pool("max", net.chain(net.chain(x, (32, 3), is_padded=False), (64, 3)), 3, 2)
    x = pool("max", net.chain(x, (80, 1), (192, 3), is_padded=False), 3, 2)
    for pooled in (32, 64, 64):
        x = net.block(x, [[(64, 1)], [(48, 1), (64, 5)], [(64, 1), (96, 3), (96, 3)]], pooled)
    x = net.halving(x, [(384, 3)], [(64, 1), (96, 3), (96, 3)])
    for n in (128, 160, 160, 192):
        long: list[tuple[int, Any]] = [(n, 1), (n, column), (n, row), (n, column), (192, row)]
        x = net.block(x, [[(192, 1)], [(n, 1), (n, row), (192, column)], long], 192)
    x = net.halving(x, [(192, 1), (320, 3)], [(192, 1), (192, row), (192, column), (192, 3)])
    x = get("nn.global_avg_pool2d")(net.forking(net.forking(x, "avg"), "max"))
    shares: Expr = softmax(dense_add_bias(batch_flatten(x), units=num_classes, name="fc1"))
    return shares.as_function()


def get_workload(
    batch_size: int = 1, num_classes: int = 1000, image_shape: Sequence[int] = (3, 299, 299), dtype: str = "float32"
) -> Workload:
    return create_workload(get_net(batch_size, num_classes, image_shape, dtype))
