"""The two layouts that tensor cores ask for: of operands in shared memory, and of sums in registers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tex.base.chips import WARP
from tex.dtype import DType
from tex.errors import Span
from tex.tir.buffer import Buffer, product, row_major
from tex.tir.expr import Add, Expr, FloorDiv, FloorMod, Mul, const
from tex.tir.gpu.wmma import MATRIX_BYTES

CHUNK_BYTES, ROW_BYTES, SWIZZLE_BYTES = 16, 128, 1024
ROWS, COLUMNS = 0, 1  # the sides of a tile


@dataclass(frozen=True, eq=False, repr=False)
class Swizzled(Buffer):
    """Shared memory in which eight rows' chunks of one column lie in different banks, and so do those of one row.

    The last dimension is cut into *panels* with rows of 128 bytes, which lie one after the other. Chunk `c` of row `r`
    is then stored at `c ^ (r % 8)`. That last step is left to `passes/gpu/swizzles.py`, since no proof can see past it.
    """

    @property
    def panel_width(self) -> int:
        return ROW_BYTES // self.dtype.itemsize

    def offset(self, indices: Sequence[Expr]) -> Expr:
        (*row, column), rows, width = indices, self.shape[:-1], const(self.panel_width)
        within_panels = Add(Mul(FloorDiv(column, width), product(rows)), row_major(row, rows))
        return Add(Mul(within_panels, width), FloorMod(column, width))


def alignment_of(buffer: Buffer) -> int:
    """Give the bytes at a multiple of which a shared buffer starts, for the sake of tensor cores."""
    return SWIZZLE_BYTES if isinstance(buffer, Swizzled) else MATRIX_BYTES


class Digit(NamedTuple):
    """The part `index // step % extent` of a row's or a column's index, which picks a thread or a register."""

    name: str
    dimension: int
    step: int
    extent: int

    def of(self, indices: Mapping[int, Expr]) -> Expr:
        return FloorMod(FloorDiv(indices[self.dimension], const(self.step)), const(self.extent))


@dataclass(frozen=True)
class Fragments:
    """A matrix of sums in the registers of a block, whose warps stand in a grid of `warps`, column by column.

    The warps of a column take 16 rows in turn. Of each tile of 16 × 8, lane `l` holds the columns `2 * (l % 4)` and
    the next, in the rows `l // 4` and `l // 4 + 8`.
    """

    shape: tuple[int, int]
    warps: tuple[int, int]

    @property
    def threads(self) -> int:
        return self.warps[0] * self.warps[1] * WARP

    @property
    def warp_width(self) -> int:
        return self.shape[1] // self.warps[1]

    @property
    def thread_digits(self) -> list[Digit]:
        """The digits of the number of the thread that holds an element, from the highest down."""
        down, across = self.warps
        warp = Digit("warp_column", 1, self.warp_width, across), Digit("warp_row", 0, 16, down)
        return [*warp, Digit("lane_row", 0, 1, 8), Digit("lane_column", 1, 2, 4)]

    @property
    def register_digits(self) -> list[Digit]:
        """The digits of an element's place among that thread's registers."""
        turn = 16 * self.warps[0]
        tile = Digit("tile_row", 0, turn, self.shape[0] // turn), Digit("tile_column", 1, 8, self.warp_width // 8)
        return [*tile, Digit("half", 0, 8, 2), Digit("neighbour", 1, 1, 2)]

    def digits_of_thread(self, thread: Expr) -> dict[Digit, Expr]:
        values, step = dict[Digit, Expr](), 1
        for digit in reversed(self.thread_digits):
            values[digit] = FloorMod(FloorDiv(thread, const(step)), const(digit.extent))
            step *= digit.extent
        return values

    def buffer(
        self, name: str, dtype: DType, sides: Sequence[int] = (ROWS, COLUMNS), span: Span | None = None
    ) -> Distributed:
        shape = tuple(const(self.shape[n]) for n in sides)
        return Distributed(name, dtype, shape, "local", span=span, layout=self, sides=tuple(sides))

    def element(self, thread: Expr, register: Sequence[Expr]) -> tuple[Expr, Expr]:
        """Find the row and the column that a thread has in the register with these digits."""
        digits = self.digits_of_thread(thread) | dict(zip(self.register_digits, register, strict=True))
        indices: list[Expr] = [const(0), const(0)]
        for digit, value in digits.items():
            indices[digit.dimension] = Add(indices[digit.dimension], Mul(value, const(digit.step)))
        return indices[0], indices[1]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Distributed(Buffer):
    """A matrix of which each thread of a block holds a part, until `passes/gpu/products.py` makes that its array."""

    layout: Fragments
    sides: tuple[int, ...] = (ROWS, COLUMNS)  # that it has. With one, each thread holds the rows or columns that it has

    def another(self, role: str, **changes: Any) -> Distributed:
        """Make a second buffer like this one."""
        return replace(self, name=f"{self.name}.{role}", **changes)
