"""Buffers: the memory that holds a tensor, or the part of it that a stage computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

from tex.dtype import DType
from tex.errors import ScheduleError, Span, suggest
from tex.tir.expr import ONE, ZERO, Add, Expr, Mul

SCOPES = ("global", "shared", "local")
# tex decides by itself which shared memory is dynamic; and the lanes of a warp can exchange values through any.
_ALSO_SHARED = ("shared.dyn", "warp")
# A local array becomes fragments once tensor cores work on it, and the calls say of which kind.
_FRAGMENTS = ("wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator")


def checked_scope(scope: object) -> str:
    if scope in _ALSO_SHARED:
        return "shared"
    if scope in _FRAGMENTS:
        return "local"
    if not isinstance(scope, str) or scope not in SCOPES:
        fix = suggest(scope, (*SCOPES, "warp", *_FRAGMENTS))
        raise ScheduleError(f"unknown storage scope {scope!r}", fix=fix, kind="unknown-name")
    return scope


def product(extents: Sequence[Expr]) -> Expr:
    return reduce(Mul, extents) if extents else ONE


def row_major(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """Return the offset of an element in row-major order."""
    offset: Expr = ZERO
    for index, extent in zip(indices, shape, strict=True):
        offset = Add(Mul(offset, extent), index)
    return offset


@dataclass(frozen=True, eq=False)
class Buffer:
    """The memory of a tensor, which is row-major unless `strides` (in elements) say otherwise."""

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    scope: str = "global"
    strides: tuple[Expr, ...] | None = None
    span: Span | None = None  # the line that made the tensor
    broadcasts: bool = False  # whether a dimension of extent 1 may be read at any index
    slots: int = field(default=1, kw_only=True)  # how many of it a pipeline is asked to fill in turn
    is_cold: bool = field(default=False, kw_only=True)  # whether it is used too seldom to deserve registers
    # The shape that its stage gave it, which passes leave alone; empty unless `storage_align` can pad it.
    paddable_shape: tuple[Expr, ...] = field(default=(), kw_only=True)

    @property
    def size(self) -> Expr:
        """The number of elements, as index arithmetic."""
        return product(self.shape)

    @property
    def element_strides(self) -> tuple[Expr, ...]:
        """The given `strides`, or those that row-major order implies."""
        return self.strides or tuple(product(self.shape[n + 1 :]) for n in range(len(self.shape)))

    def offset(self, indices: Sequence[Expr]) -> Expr:
        """Return how many elements the one at `indices` is from the start."""
        if self.strides is None:
            return row_major(indices, self.shape)
        steps: list[Expr] = [*map(Mul, indices, self.strides)]
        return reduce(Add, steps)

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"
