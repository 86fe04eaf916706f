"""Elementwise functions of whole tensors, whose shapes meet as NumPy's do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tex.arith.poly import Poly
from tex.errors import ExpressionError, user_line
from tex.te.declare import compute
from tex.te.tensor import Tensor
from tex.tir.expr import ONE, Expr, IntImm, convert


def broadcast(name: str, function: Callable[..., Any], *operands: Any) -> Tensor:
    """The tensor of `function` on the operands' elements. Numbers and expressions go to it as they are."""
    for operand in operands:
        if not isinstance(operand, Tensor):
            convert(operand)  # only to refuse the rest: a number must keep its precision until it meets a dtype
    shape = _common_shape([x for x in operands if isinstance(x, Tensor)])

    def element(x: Any, indices: Sequence[Expr]) -> Any:
        if not isinstance(x, Tensor):
            return x
        own = indices[len(indices) - x.ndim :]
        return x(*(0 if _is_one(extent) else index for extent, index in zip(x.shape, own, strict=True)))

    names = [f"ax{dimension}" for dimension in range(len(shape))]
    result: Tensor = compute(
        shape, lambda *indices: function(*(element(x, indices) for x in operands)), name, "broadcast", None, names
    )
    return result


def _is_one(extent: Expr) -> bool:
    return isinstance(extent, IntImm) and extent.value == 1


def _common_shape(tensors: Sequence[Tensor]) -> list[Expr]:
    shape: list[Expr] = [ONE] * max(tensor.ndim for tensor in tensors)
    for tensor in tensors:
        for dimension, extent in enumerate(tensor.shape, len(shape) - tensor.ndim):
            if _is_one(shape[dimension]):
                shape[dimension] = extent
            elif not _is_one(extent) and (Poly.of(extent) - Poly.of(shape[dimension])).value != 0:
                raise ExpressionError(
                    f"cannot broadcast {' with '.join(f'{x.name} {x.shape}' for x in tensors)}",
                    at=user_line(),
                    why=f"the extents {shape[dimension]} and {extent} are not known to be equal, and neither is 1",
                    kind="bad-shape",
                )
    return shape
