"""What one kernel of a sweep has to do, and how much of the chip that fills."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tex.arith.facts import slack
from tex.arith.hints import degrees, is_foreseen, outgrows
from tex.arith.poly import Poly
from tex.autoschedule.common.graph import Stored, ceil_div
from tex.autoschedule.common.sweeps import Space, Sweep, bytes_of, length
from tex.schedule.gpu.fragments import conditions_of_a_value
from tex.te.tensor import Tensor
from tex.tir.axis import AxisKind, IterVar
from tex.tir.expr import Select
from tex.tir.node import find

_WAVES = 2  # of blocks, that a reduction is split into if its rows are too few
_LEAST_TILES = 4  # in each of its parts


class Tiling(NamedTuple):
    rows: int
    columns: int
    threads: int

    @property
    def label(self) -> str:
        return f"{self.rows}x{self.columns} by {self.threads}"


class Job(NamedTuple):
    """Sinks that reduce the same dimensions of a space. A block takes some rows, and walks the `columns` in tiles."""

    space: Space
    sinks: list[Stored]
    columns: int
    is_chain: bool

    @property
    def rows(self) -> int:
        return self.space.across(self.columns)

    @property
    def large(self) -> list[Stored]:
        """The large stages that the sinks need, producers first."""
        needed = set(self.sinks)
        for stage in reversed(self.space.large):
            needed |= {stage} if not needed.isdisjoint(stage.readers) else set()
        return [x for x in self.space.large if x in needed]

    def axis(self, stage: Stored, side: int) -> IterVar:
        return (self.space.sinks.get(stage) or self.space.large[stage])[side][0]

    def batch(self, sink: Stored) -> list[IterVar]:
        return [x for n in self.space.batch for x in self.space.sinks[sink][n]]

    def width(self, sink: Stored) -> int:
        """Count a sink's results in each row."""
        return math.prod(length(x.dom.extent) for x in self.space.own_axes(sink))

    def size(self, side: int) -> int:
        return length(self.space.extents[side])

    @property
    def kept(self) -> list[IterVar]:
        """The axes of the batch that each have blocks of their own."""
        is_total = self.space.reduces(self.sinks[0], self.rows)
        return [x for x in self.batch(self.sinks[0]) if is_total or x.kind is AxisKind.SPATIAL]

    def blocks(self, tiling: Tiling) -> int:
        return math.prod(length(x.dom.extent) for x in self.kept) * ceil_div(self.size(self.rows), tiling.rows)

    @property
    def may_split_columns(self) -> bool:
        """Whether the number of rows is known well enough, and their partial results grow no faster than an operand."""
        rows = [x.dom.extent for x in (*self.kept, self.axis(self.sinks[0], self.rows))]
        parts = [*rows, self.space.extents[self.columns]]
        is_bounded = not degrees(rows) or not all(outgrows(parts, x.shape) for x in self._operands)
        return is_bounded and all(map(is_foreseen, rows))

    @property
    def _operands(self) -> set[Tensor]:
        reads = {x.tensor for stage in (*self.large, *self.sinks) for x in stage.accesses}
        return reads - {x.tensor for x in self.large}

    @property
    def trend(self) -> int:
        """Tell whether masks leave later rows more columns, as 1, or fewer, as -1. Under a window they do neither."""
        total = 0
        for stage in (*self.large, *self.sinks):
            row, column = (self.axis(stage, n).var for n in (self.rows, self.columns))
            limits = (x for part in stage.expressions for y in find(part, Select) for x in conditions_of_a_value(y)[1])
            slopes = (room.slope(row) or 0 for x in limits if (room := slack(x)) is not None and room.slope(column))
            total += sum((x > 0) - (x < 0) for x in slopes)
        return (total > 0) - (total < 0)

    def part(self, tiling: Tiling, least: int) -> int | None:
        """Choose how many columns a block takes, if there would be less than `least` blocks with all."""
        blocks, tiles = self.blocks(tiling), ceil_div(self.size(self.columns), tiling.columns)
        if blocks >= least or not self.may_split_columns or not all(x.takes_any_order for x in self.sinks):
            return None
        each = max(ceil_div(tiles, ceil_div(_WAVES * least, blocks)), _LEAST_TILES)
        return each * tiling.columns if each < tiles else None

    def may_split_chain(self, tiling: Tiling) -> bool:
        """Tell whether the results of each tile take no more memory than the operands."""
        tiles = ceil_div(self.size(self.columns), tiling.columns)
        partial = tiles * sum(bytes_of(x.tensor) for x in self.sinks)
        return self.is_chain and self.may_split_columns and partial <= sum(map(bytes_of, self._operands))


def is_constant(axis: IterVar) -> bool:
    return Poly.of(axis.dom.extent).value is not None


def find_jobs(space: Space, sweeps: Sequence[Sweep]) -> list[Job] | None:
    """Group the sinks of each sweep by what they reduce. There are no jobs if those of a chain differ."""
    jobs = []
    for sweep in sweeps:
        groups = list(_alike(space, sweep.sinks))
        if sweep.is_chain and len(groups) > 1:
            return None
        jobs += [Job(space, x, sweep.along, sweep.is_chain) for x in groups]
    return jobs


def _alike(space: Space, sinks: Sequence[Stored]) -> Iterator[list[Stored]]:
    groups: dict[object, list[Stored]] = {}
    for sink in sinks:
        kinds = tuple(tuple(x.kind for x in space.sinks[sink][n]) for n in space.extents)
        groups.setdefault(kinds, []).append(sink)
    return iter(groups.values())
