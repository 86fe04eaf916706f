"""Nodes that only the last passes for a CPU make, once loops have become vectors."""

from __future__ import annotations

from tex.dtype import INT32, DType
from tex.tir.expr import BufferLoad, Expr


class Shuffle(Expr):
    """The lanes of `a` and then of `b` are numbered from 0, and `picks` lists those of the result."""

    a: Expr
    b: Expr
    picks: tuple[int, ...]

    def _infer_dtype(self) -> DType:
        return self.a.dtype


class WordLoad(BufferLoad):
    """The four bytes from an element on, as one int32. A vector of them has a stride of 4."""

    def _infer_dtype(self) -> DType:
        return INT32.with_lanes(self.indices[0].dtype.lanes)
