"""Operators in which the data says what to read: the largest elements, and the points of a grid."""

from __future__ import annotations

from tex.dtype import INT64
from tex.frontend.onnx.operators.signatures import Number, Translator
from tex.frontend.onnx.values import require, unsupported
from tex.te.declare import compute
from tex.te.tensor import Tensor
from tex.tir.expr import const
from tex.topi.ops.movement import transpose
from tex.topi.ops.nn import sampling
from tex.topi.ops.operands import dimension_of, replaced
from tex.topi.ops.sorting import topk


def top_k(x: Tensor, k: Number, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """Take `k` elements. They are in order even if they need not be `sorted`."""
    require(k >= 0, f"its k is {k}")
    if k == 0:  # which topi takes for all
        shape = replaced(x.shape, dimension_of(x, axis), 0)
        nothing = compute(shape, lambda *_: const(0, INT64), "T_topk")
        return [nothing.astype(x.dtype), nothing]
    require(k > 0, "a k that varies must not be 0")
    return list(topk(x, k, axis, is_ascend=not largest))


def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    require(x.ndim == grid.ndim >= 3, f"it cannot sample {x.shape} at a grid of {grid.shape}")
    if x.ndim > 5:
        raise unsupported("it samples in more than three directions")
    method = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    points = transpose(grid, (0, x.ndim - 1, *range(1, x.ndim - 1)))
    return sampling.grid_sample(x, points, method, f"NC{'DHW'[2 - x.ndim :]}", padding_mode, align_corners)


OPERATORS: dict[str, Translator] = {"GridSample": grid_sample, "TopK": top_k}
