"""Buffers: the memory that holds a tensor, or the part of it that a stage computes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from tex.dtype import DType
from tex.errors import Span
from tex.tir.expr import ONE, Expr, Mul

SCOPES = ("global", "shared", "local")


@dataclass(frozen=True, eq=False)
class Buffer:
    """Row-major, unless `strides` (in elements) say otherwise."""

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    scope: str = "global"
    strides: tuple[Expr, ...] | None = None
    span: Span | None = None  # the line that made the tensor

    @property
    def size(self) -> Expr:
        """The number of elements, as index arithmetic."""
        return reduce(Mul, self.shape) if self.shape else ONE

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"
