"""What the schedules of products share: blocks in the cache's order, threads that fetch, and a split reduction."""

from __future__ import annotations

from collections.abc import Sequence

from tex.arith.poly import Poly
from tex.autoschedule.common.graph import ceil_div
from tex.autoschedule.common.plan import Plan, PlannedStage
from tex.te.tensor import Tensor
from tex.tir.axis import IterVar

THREADS = 256  # in a block, which every device allows
_BANDS = 8, 9, 7, 10, 6, 12, 11, 13, 5, 4, 3, 2  # rows of tiles that run together, from the best down
_MANY = 1 << 20  # rows or columns, for which a symbolic extent is taken


def in_blocks(
    stage: PlannedStage, batch: Sequence[IterVar], i: IterVar, j: IterVar, height: int, width: int, rounds: int = 1
) -> tuple[IterVar, IterVar, IterVar]:
    """Give each tile a block, and return the loops over the blocks, and over the rows and the columns of a tile.

    The blocks go through a band of rows, column by column, so that those that run together share their operands.
    With several `rounds`, a block takes a tile in each, and the first loop is over those.
    """
    down, across = (Poly.of(x.dom.extent).value for x in (i, j))
    i_block, j_block, i, j = stage.tile(i, j, height, width)
    blocks, rows = [i_block, j_block], ceil_div(down or _MANY, height)
    if ceil_div(across or _MANY, width) > _BANDS[0] and rows > 1:
        uneven = rows if rounds > 1 else min(rows, _BANDS[0])  # the blocks past the last row end at once
        band, i_block = stage.split(i_block, next((x for x in _BANDS if rows % x == 0), uneven))
        stage.reorder(*(blocks := [band, j_block, i_block]))
    tile = block = stage.fuse(*batch, *blocks)
    if rounds > 1:
        tile, block = stage.split(block, nparts=rounds)
        stage.reorder(block, tile)
    stage.bind(block, "blockIdx.x")
    return tile, i, j


def fetch_together(stage: PlannedStage, lanes: int, threads: dict[str, int], axes: Sequence[IterVar] = ()) -> None:
    """Deal a stage's elements out to the block's `threads`, from x up: `lanes` at a time, neighbours to neighbours."""
    rest = stage.fuse(*axes or stage.op.axis)
    if lanes > 1:
        rest, vector = stage.split(rest, lanes)
        stage.vectorize(vector)
    for tag, count in threads.items():
        rest, thread = stage.split(rest, count)
        stage.bind(thread, tag)
    stage.unroll(rest)


def split_reduction(plan: Plan, sums: Tensor, depth: int, splits: int) -> Tensor:
    """Let several blocks take the steps of a reduction in turn, and return their partial sums, block by block."""
    step, _ = plan[sums].split(plan[sums].op.reduce_axis[-1], depth)
    return plan.rfactor(sums, plan[sums].split(step, splits)[1], 0)


def add_partial_sums(
    plan: Plan, out: PlannedStage, loops: Sequence[IterVar], lanes: int, attached: Sequence[Tensor]
) -> None:
    """Schedule the kernel that adds partial sums, and goes on to `out`. Its threads follow the matrix's memory."""
    *outer, j = loops
    if lanes > 1:
        j, vector = out.split(j, lanes)
        out.vectorize(vector)
    block, thread = out.split(out.fuse(*outer, j), THREADS // 2)
    out.bind(block, "blockIdx.x")
    out.bind(thread, "threadIdx.x")
    for tensor in attached:
        plan[tensor].compute_at(out.tensor, thread)
    total = plan[attached[0]]
    turn, some = total.split(total.op.reduce_axis[0], 8)  # whose loads are in flight together
    total.reorder(turn, some, *total.op.axis)
    total.unroll(some)
    total.vectorize(total.op.axis[-1])
