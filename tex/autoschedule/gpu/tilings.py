"""The tiles of a product on tensor cores, and an estimate of each one's time, by which the scheduler picks.

The estimate follows hand-written kernels on an H200: the second-level cache feeds a multiprocessor about 36 bytes a
cycle, so a tile of 128 × 128 is slower than one of 128 × 256 wherever there are enough of those.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from tex.autoschedule.common.graph import ceil_div
from tex.base.chips import WARP, Chip, Family
from tex.tir.gpu.layouts import ROW_BYTES

_CACHE_RATE = 36  # bytes in a cycle, for one multiprocessor
_LATENCY = 1000  # cycles, of a read of global memory under load
_LAUNCH = 4000  # cycles
_BARRIER = 150  # cycles of a step in which a block's tensor cores wait
_SHARE_OF_PEAK = {"wgmma": 0.78, "mma": 0.85}  # that a well fed loop reaches
_SPARE_REGISTERS = {"wgmma": 56, "mma": 96}  # that a thread needs beside its sums
_MOST_SPLITS = 256

# The rows, the columns and the warps of each tile.
_TILES: dict[Family, Sequence[tuple[int, int, tuple[int, int]]]] = {
    "wgmma": [
        *((128, columns, (8, 1)) for columns in (256, 192, 128, 64, 32, 16)),
        *((256, columns, (8, 1)) for columns in (128, 64)),
        *((64, columns, (4, 1)) for columns in (128, 64, 32, 16)),
        (64, 256, (4, 2)),
    ],
    "mma": [
        (128, 256, (2, 4)),
        (256, 128, (4, 2)),
        (128, 128, (2, 2)),
        (128, 128, (4, 2)),
        (256, 64, (4, 1)),
        (64, 256, (1, 4)),
        (128, 64, (2, 2)),
        (64, 128, (2, 2)),
        (64, 64, (2, 2)),
        *((128, columns, (4, 1)) for columns in (32, 16)),
        *((rows, 128, (1, 4)) for rows in (32, 16)),
    ],
}


class Tiling(NamedTuple):
    family: Family
    rows: int
    columns: int
    warps: tuple[int, int]
    stages: int
    splits: int  # of the reduction, over blocks

    @property
    def threads(self) -> int:
        return self.warps[0] * self.warps[1] * WARP

    @property
    def label(self) -> str:
        return f"{self.rows}x{self.columns} by {self.warps[0]}x{self.warps[1]}"


class Work(NamedTuple):
    """A product, as far as its tiles depend on it. A step has 128 bytes of each row."""

    batch: int
    rows: int
    columns: int
    steps: int
    ends_in_k: tuple[bool, bool]
    input_bytes: int
    result_itemsize: int
    staged_itemsize: int  # of the results in shared memory, before the epilogue
    spare_bytes: int  # of scratch memory
    products: int = 1  # of pieces, in each step. Their sums are flushed into a second set of registers


def cycles_of_a_pass(chip: Chip, nbytes: float, is_launched: bool = True) -> float:
    """Estimate the time of a kernel that only moves bytes."""
    return (_LAUNCH if is_launched else 0) + nbytes / (0.8 * chip.memory_rate * chip.processors)


def split_counts(tiles: int, steps: int, partial_bytes: int, spare_bytes: int, chip: Chip) -> list[int]:
    """List the numbers of blocks that could share a tile's reduction, to fill the chip about once or a few times."""
    most = min(steps // 2, spare_bytes // max(partial_bytes, 1), _MOST_SPLITS)
    counts = (min(chip.processors * waves // tiles, most) for waves in (1, 2, 3, 4))
    return sorted({1, *(x for x in counts if x > 1)})


def tilings(work: Work, chip: Chip, family: Family) -> dict[Tiling, float]:
    """Estimate the cycles of each tiling that the chip has room for, and list them from the quickest down."""
    timed = ((x, _cycles(work, chip, x)) for x in _candidates(work, chip, family))
    return dict(sorted(((x, cycles) for x, cycles in timed if cycles), key=lambda entry: entry[1]))


def _candidates(work: Work, chip: Chip, family: Family) -> Iterator[Tiling]:
    depths = (3, 4, 6) if family == "wgmma" else (2, 3, 4) if chip.has_background_copies else (2,)
    for (rows, columns, warps), stages in product(_TILES[family], depths):
        widths = rows, columns // warps[1] if family == "wgmma" else columns
        if all(ends_in_k or width % 64 == 0 for ends_in_k, width in zip(work.ends_in_k, widths, strict=True)):
            tiles = work.batch * ceil_div(work.rows, rows) * ceil_div(work.columns, columns)
            partial_bytes = 4 * work.batch * work.rows * work.columns
            for splits in split_counts(tiles, work.steps, partial_bytes, work.spare_bytes, chip):
                yield Tiling(family, rows, columns, warps, stages, splits)


def _cycles(work: Work, chip: Chip, x: Tiling) -> float | None:
    area, step_bytes = x.rows * x.columns, (x.rows + x.columns) * ROW_BYTES
    itemsize = work.result_itemsize if x.splits == 1 else 4
    staged_bytes = x.rows * (x.columns * work.staged_itemsize + 32) if x.splits == 1 else 0
    shared_bytes = max(x.stages * step_bytes, staged_bytes)
    registers = area // x.threads * min(work.products, 2) + _SPARE_REGISTERS[x.family]
    if shared_bytes > chip.shared_bytes or registers > 255:
        return None
    blocks = work.batch * ceil_div(work.rows, x.rows) * ceil_div(work.columns, x.columns) * x.splits
    each = ceil_div(blocks, chip.processors)  # multiprocessor
    together = min(chip.resident_blocks(x.threads, registers, shared_bytes)[0], each)
    ahead = x.stages - (2 if x.family == "wgmma" else 1)

    multiplying = area * ROW_BYTES / 2 / chip.tensor_rate / _SHARE_OF_PEAK[x.family]
    if x.family == "mma":  # each warp reads its rows and its columns from shared memory, 128 bytes a cycle
        multiplying = max(multiplying, 1.3 * (x.rows * x.warps[1] + x.columns * x.warps[0]))
    fetching = (min(x.rows, work.rows) + min(x.columns, work.columns)) * ROW_BYTES / _CACHE_RATE
    step = max(multiplying, fetching, _LATENCY / ahead / together) + _BARRIER / together / ahead
    ends = (2 * _LATENCY + area * itemsize / _CACHE_RATE) / together
    busy = each * (ceil_div(work.steps, x.splits) * work.products * step + ends)

    result_bytes = work.batch * work.rows * work.columns * itemsize * x.splits
    memory = cycles_of_a_pass(chip, work.input_bytes + result_bytes, is_launched=False)
    adding = cycles_of_a_pass(chip, result_bytes / 2) if x.splits > 1 else 0  # mostly from the cache
    return _LAUNCH + max(busy, memory) + 0.1 * min(busy, memory) + adding
