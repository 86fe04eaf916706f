"""The register tile of a reduction: which axis runs along the vectors, and how many rows of them a tile has.

Every candidate is priced in cycles on a core that starts two loads and two vector operations in each.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tex.autoschedule.graph import Access, Stored, ceil_div, work
from tex.autoschedule.machine import Machine
from tex.tir.axis import IterVar
from tex.tir.expr import IntImm

_LATENCY = 4  # cycles, before a sum can take its next term
_MOST_VECTORS, _MOST_ROWS = 8, 12
_SPARE_REGISTERS = 2  # with fewer, GCC keeps some sums on the stack
_MOST_LINES = 128  # that a tile may take from as many rows of an operand, before they push each other out of the cache


class Dimension(NamedTuple):
    """Neighbouring spatial axes that every read takes as one, such as the pixels of a 1 × 1 convolution."""

    places: range
    axes: list[IterVar]
    extent: int

    def moves(self, access: Access) -> bool:
        return any(map(access.depends_on, self.axes))


class Tile(NamedTuple):
    cycles: float
    along: Dimension | None  # or else the vectors run along the last reduce axis
    vectors: int
    across: Dimension | None
    rows: int
    packed: tuple[Access, ...]


def dimensions(stages: Sequence[Stored]) -> list[Dimension]:
    """Those of the first stage, which the others have too."""

    def joins(n: int) -> bool:
        pairs = ((access, *stage.op.axis[n - 1 : n + 1]) for stage in stages for access in stage.accesses)
        is_static = all(isinstance(axis.dom.extent, IntImm) and first.extents[axis] > 1 for axis in first.op.axis[n - 1 : n + 1])
        return is_static and all(_is_one_run(*pair) for pair in pairs)

    first = stages[0]
    starts = [n for n in range(len(first.op.axis)) if not (n and joins(n))]
    spans = map(range, starts, [*starts[1:], len(first.op.axis)])
    groups = ((span, first.op.axis[span.start : span.stop]) for span in spans)
    return [Dimension(span, axes, math.prod(first.extents[axis] for axis in axes)) for span, axes in groups]


def _is_one_run(access: Access, outer: IterVar, inner: IterVar) -> bool:
    if not access.depends_on(outer) and not access.depends_on(inner):
        return True
    first, second = access.dimension_of(outer), access.dimension_of(inner)
    return first is not None and second == first + 1 and access.tensor.shape[first + 1] is inner.dom.extent


def choose_tile(core: Stored, out: Stored, dims: list[Dimension], packable: Sequence[Access], machine: Machine) -> Tile:
    return min(_Pricing(core, out, dims, packable, machine).candidates(), key=lambda tile: tile.cycles)


def _pieces(extent: int, size: int) -> list[tuple[int, int]]:
    """How many tiles there are of each size."""
    return [(extent // size, size), *[(1, extent % size)] * bool(extent % size)]


class _Pricing:
    def __init__(self, core: Stored, out: Stored, dims: list[Dimension], packable: Sequence[Access], machine: Machine) -> None:
        self.core, self.dims, self.packable, self.machine = core, dims, packable, machine
        self.lanes = machine.vector_bits // max(core.bits, out.bits)
        self.depth = math.prod(core.extents[axis] for axis in core.op.reduce_axis)
        self.size = math.prod(dim.extent for dim in dims)
        self.operations = max(1, work(core.terms))
        self.finishing = 1.5 + (work(out.terms) if out is not core else 0) / 2

    def candidates(self) -> Iterator[Tile]:
        yield Tile(self.core.steps * max(_LATENCY, self.operations), None, 0, None, 1, ())  # no vectors at all
        wide = [dim for dim in self.dims if dim.extent > 1]
        for along in [*wide, *[None] * (self.core.may_reassociate and bool(self.core.op.reduce_axis))]:
            for across in (None, *(dim for dim in wide if dim is not along)):
                for packs in (False, True) if along and across and self.packable else (False,):
                    yield from self._shapes(along, across, packs)

    def _shapes(self, along: Dimension | None, across: Dimension | None, packs: bool) -> Iterator[Tile]:
        axis = along.axes[-1] if along else self.core.op.reduce_axis[-1]
        length, height = along.extent if along else self.core.extents[axis], across.extent if across else 1
        packed = tuple(x for x in self.packable if along and across and packs and self._can_pack(x, along, across))
        reads = [(x.depends_on(axis), bool(across and across.moves(x)), self._load(x, axis, x in packed)) for x in self.core.accesses]
        held = any(is_vector and not is_per_row for is_vector, is_per_row, _ in reads)
        setup = sum(self._packing(x, axis) for x in packed)
        count = ceil_div(length, self.lanes)

        def step(vectors: int, rows: int) -> float:
            loads = sum(cost * (vectors if a else 1) * (rows if b else 1) for a, b, cost in reads)
            return max(self.operations * vectors * rows / 2, loads / 2, _LATENCY) + loads / 10 + 0.5

        for vectors in range(1, min(count, _MOST_VECTORS) + 1):
            for rows in range(2, min(height, _MOST_ROWS) + 1) if across else [1]:
                sums = vectors * rows * self.core.op.num_outputs
                if sums + (vectors if held and rows > 1 else 1) + _SPARE_REGISTERS > self.machine.registers:
                    break
                tiles = [(m * n, a, b) for m, a in _pieces(count, vectors) for n, b in _pieces(height, rows)]
                if along is None:
                    summing = sum(n * step(a, b) for n, a, b in tiles) * self.depth / length
                    cycles = self.size / height * (summing + height * (vectors + 1.5 * self.lanes))
                else:
                    is_last = all(dim.extent == 1 for dim in self.dims[self.dims.index(along) + 1 :])
                    finishing = self.finishing * (1 if is_last else self.lanes)
                    cycles = sum(n * (self.depth * step(a, b) + a * b * finishing) for n, a, b in tiles)
                    cycles *= self.size / (length * height)
                yield Tile(cycles + setup, along, vectors, across, rows, packed)

    def _can_pack(self, access: Access, along: Dimension, across: Dimension) -> bool:
        places = [access.dimension_of(axis) for axis in along.axes]
        return None not in places and not across.moves(access)

    def _load(self, access: Access, axis: IterVar, is_packed: bool) -> float:
        """The price of one vector of `access`, in loads."""
        stride = abs(access.stride(axis))
        if is_packed or not stride:
            return 1
        if stride > 1:
            return 3 * stride if stride <= 4 else 2 * self.lanes
        lines = math.prod(self.core.extents[k] for k in self.core.op.reduce_axis if abs(access.stride(k)) > 4 * self.lanes)
        return 1.2 if lines <= _MOST_LINES else 8  # some straddle two lines; or all miss the cache

    def _packing(self, access: Access, axis: IterVar) -> float:
        elements = math.prod(extent for x, extent in self.core.extents.items() if access.depends_on(x))
        return elements * (4 / self.lanes if access.stride(axis) == 1 else 1.5)
