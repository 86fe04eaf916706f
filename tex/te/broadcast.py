"""How shapes meet in an elementwise function, which is as NumPy's do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from tex.arith.poly import Poly
from tex.errors import ExpressionError, user_line
from tex.tir.expr import ONE, Expr, IntImm


class Shaped(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> list[Expr]: ...


def own_indices(shape: Sequence[Expr], indices: Sequence[Expr]) -> list[Expr | int]:
    """Where an operand of this shape is read, for the element of the result at `indices`."""
    last = indices[len(indices) - len(shape) :]
    return [0 if _is_one(extent) else index for extent, index in zip(shape, last, strict=True)]


def _is_one(extent: Expr) -> bool:
    return isinstance(extent, IntImm) and extent.value == 1


def common_shape(tensors: Sequence[Shaped]) -> list[Expr]:
    shape: list[Expr] = [ONE] * max(len(tensor.shape) for tensor in tensors)
    for tensor in tensors:
        for dimension, extent in enumerate(tensor.shape, len(shape) - len(tensor.shape)):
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
