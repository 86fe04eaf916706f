"""What `mma` asks for: a block's tile of a product, on tensor cores. And what `in_registers` asks for."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any, get_args

from tex.base.chips import REGISTERS, Family
from tex.dtype import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from tex.errors import ScheduleError, Span, suggest, user_line
from tex.tir.axis import AxisKind, IterVar
from tex.tir.gpu.instructions import WARPGROUP
from tex.tir.gpu.layouts import Fragments

SIDE = 16  # of which a warp's rows and columns are multiples
_MOST_SUMS = 192  # in a thread, which has 255 registers
_OTHER_REGISTERS = 32  # that it needs at least, of its share of a block's
_MOST_WARPS, _WIDEST_WARPGROUP = 32, 256


@dataclass(frozen=True, eq=False)
class Tile:
    """The loops over rows, columns and terms that become one product, of `layout.shape` sums and `depth` terms."""

    loops: tuple[IterVar, IterVar, IterVar]
    layout: Fragments
    depth: int
    family: Family
    allows_tf32: bool
    flush_every: int | None
    flush_from: int
    holds_left: bool  # in registers
    span: Span

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.layout.shape, self.depth


@dataclass(frozen=True, eq=False)
class RegisterTile:
    """The loops over the rows and the columns that each thread runs for its own part of a product's tile."""

    sides: tuple[IterVar | None, IterVar | None]
    layout: Fragments
    span: Span

    @property
    def spatial_sides(self) -> list[IterVar | None]:
        return [x if x is not None and x.kind is AxisKind.SPATIAL else None for x in self.sides]


def sums_of(left: DType, right: DType) -> DType | None:
    """Find the type in which tensor cores sum the products of two operands, if they take those."""
    if left is right and left in (FLOAT16, BFLOAT16, FLOAT32):
        return FLOAT32
    return INT32 if {left, right} <= {INT8, UINT8} else None


def refusal(name: str, why: str, fix: str, at: Span | None = None) -> ScheduleError:
    what = f"tensor cores cannot compute {name}"
    return ScheduleError(what, at=at or user_line(), why=why, fix=fix, kind="bad-fragment")


def whole_numbers(values: Any, count: int, what: str, least: int = 1) -> tuple[int, ...]:
    is_proper = isinstance(values, tuple | list) and len(values) == count
    if not is_proper or not all(isinstance(x, numbers.Integral) and int(x) >= least for x in values):
        wanted, given = (f"{count} whole numbers", values) if count > 1 else ("a whole number", values[0])
        raise ScheduleError(
            f"{what} must be {wanted} of at least {least}, not {given!r}",
            fix="pass such Python ints; a te.var or a float will not do",
            kind="wrong-type",
        )
    return tuple(map(int, values))


def checked_layout(name: str, rows: int, columns: int, warps: Any, family: str) -> Fragments:
    """Share a tile among a grid of warps, or say why they cannot hold it."""
    if family not in get_args(Family):
        fix = suggest(family, get_args(Family))
        raise ScheduleError(f"unknown instruction {family!r}", fix=fix, kind="unknown-name")
    down, across = whole_numbers(warps, 2, "warps")
    layout = Fragments((rows, columns), (down, across))
    if rows % (SIDE * down) or columns % (SIDE * across):
        why = f"{down} × {across} warps cannot share {rows} × {columns} sums in pieces of {SIDE} × {SIDE}"
        raise refusal(name, why, f"use a multiple of {SIDE * down} rows, and of {SIDE * across} columns")
    if down * across > _MOST_WARPS:
        raise refusal(name, f"a block has at most {_MOST_WARPS} warps, not {down} × {across}", "use fewer warps")
    room = min(_MOST_SUMS, REGISTERS // layout.threads - _OTHER_REGISTERS)
    if (each := rows * columns // layout.threads) > room:
        why = f"each thread would hold {each} sums, and its registers have room for {room}"
        raise refusal(name, why, "use a smaller tile" + ", or more warps" * (room == _MOST_SUMS))
    if family == "wgmma" and (down % WARPGROUP or layout.warp_width > _WIDEST_WARPGROUP):
        why = f"wgmma takes {WARPGROUP} warps, one below the other, with at most {_WIDEST_WARPGROUP} columns"
        raise refusal(name, why, "use warps such as (4, 1) or (8, 1)")
    return layout
