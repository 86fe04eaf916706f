"""Blocks that stay for several *rounds*, and take a tile in each.

The copy engine then fetches a tile's first steps while the results of the one before are stored. Those can no longer
leave through the pipeline's memory, so they go a few columns at a time, through what is left beside it.
"""

from __future__ import annotations

from tex.autoschedule.common.graph import ceil_div
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.gpu.matrices import Orders, Product
from tex.autoschedule.gpu.tilings import Tiling
from tex.base.chips import Chip
from tex.te.tensor import Tensor
from tex.tir.gpu.layouts import CHUNK_BYTES, ROW_BYTES, SWIZZLE_BYTES

_MOST_STEPS = 32  # of a tile whose first fetch is worth hiding
_SPARE_BYTES = 2 * SWIZZLE_BYTES  # for the mbarriers, and for aligning each buffer


def choose_rounds(
    plan: Plan, chip: Chip, product: Product, orders: Orders, tiling: Tiling, anchor: Tensor, staged: Tensor | None
) -> tuple[int, int]:
    """Pick the rounds of a block, and how many columns of a tile are `staged` at a time."""
    batch, rows, columns, terms = product.padded_sizes(orders)
    tiles = batch * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns)
    slots_bytes = tiling.stages * (tiling.rows + tiling.columns) * ROW_BYTES + _SPARE_BYTES
    width = tiling.columns if staged is None else _width(tiling, staged, chip.shared_bytes - slots_bytes)
    if not width or tiles == 1 or not product.has_foreseen_size:
        return 1, tiling.columns
    is_alone = 2 * slots_bytes > chip.shared_bytes  # or else another block computes while this one starts
    is_short = terms * product.left.dtype.itemsize <= _MOST_STEPS * ROW_BYTES
    waves = ceil_div(tiles, chip.processors)
    rounds = plan.choose(anchor, "rounds", waves if is_alone and is_short else 1, [1, 2, waves])
    return rounds, width if rounds > 1 else tiling.columns


def padding_of(staged: Tensor) -> int:
    """Give the elements after each row of staged results, so that the next starts in other banks."""
    return max(8, CHUNK_BYTES // staged.dtype.itemsize)


def _width(tiling: Tiling, staged: Tensor, room: int) -> int:
    """Find the most columns that fit, or 0. A part of a tile must have whole rows of 128 bytes, and all the warps."""
    unit = ROW_BYTES // staged.dtype.itemsize
    parts = [x for x in range(unit, tiling.columns, unit) if tiling.columns % x == 0 and tiling.warps[1] == 1]
    most = room // (tiling.rows * staged.dtype.itemsize) - padding_of(staged)
    return max((x for x in (*parts, tiling.columns) if ceil_div(x, unit) * unit <= most), default=0)
