"""Stages that read by rows what they write by columns. Both go through memory in whole sectors.

Where rows are aligned, each thread turns a square in its registers, with 16 bytes to an access. Otherwise each block
turns one in shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from tex.arith.poly import Poly
from tex.autoschedule.common.graph import Stored, TensorAccess
from tex.autoschedule.common.plan import Plan, PlannedStage
from tex.autoschedule.gpu.blocks import THREADS, fetch_together
from tex.autoschedule.gpu.strides import (
    LINE,
    WIDEST,
    are_foreseen,
    count,
    is_fixed,
    largest_reads,
    power_of_two,
    widest_element,
)
from tex.base.chips import WARP
from tex.tir.axis import IterVar
from tex.tir.buffer import product
from tex.tir.expr import ONE

_LEAST_WIDTH = 8  # of the result's rows. Narrower ones are gathered from as few runs
_THREADS_ACROSS = 8  # of a warp, each with a square, which together write a line


class Transposed(NamedTuple):
    """A read whose rows run along the stage's axes `down`, while the stage's own run along `across`."""

    read: TensorAccess
    places: dict[IterVar, int]  # the dimension of the read that has each axis
    down: list[IterVar]
    across: list[IterVar]


def find_transposed(out: Stored) -> Transposed | None:
    """Find a large read that has the stage's axes for indices, in another order."""
    axes = [x for x in out.op.axis if x.dom.extent is not ONE]
    if len(axes) < 2 or len(out.op.body) > 1 or out.tensor.dtype.lanes > 1 or out.calls_out or not out.is_whole:
        return None
    for read in largest_reads(out):
        places = {axis: n for axis in axes if (n := read.dimension_of(axis)) is not None}
        is_plain = all(n in places.values() or x.value is not None for n, x in enumerate(read.indices))
        is_alone = sum(x.tensor is read.tensor for x in out.accesses) == 1
        fastest = max(places, key=places.__getitem__, default=axes[-1])
        if is_plain and is_alone and axes[-1] in places and fastest is not axes[-1]:
            down, across = (_side(read, places, axes, last) for last in (fastest, axes[-1]))
            if count(out, across) >= _LEAST_WIDTH:
                return Transposed(read, places, down, across)
    return None


def _side(read: TensorAccess, places: Mapping[IterVar, int], axes: Sequence[IterVar], last: IterVar) -> list[IterVar]:
    """List the axes up to `last` that are one run of memory, both in the stage and in what it reads."""
    side = [last]
    for axis in reversed([*takewhile(lambda x: x is not last, axes)]):
        is_whole = read.tensor.shape[places[side[0]]] is side[0].dom.extent and is_fixed(side)
        if places.get(axis) != places[side[0]] - 1 or not is_whole:
            break
        side.insert(0, axis)
    return side


def schedule_transposed(plan: Plan, out: Stored, found: Transposed) -> None:
    read, places, down, across = found
    height, width, itemsize = count(out, down), count(out, across), widest_element(out)
    pitch = Poly.of(product(read.tensor.shape[places[down[0]] :])).value or 1
    lanes = math.gcd(WIDEST // itemsize, height, width, pitch) if is_fixed([*down, *across]) else 1
    in_registers = plan.choose(out.tensor, "in_registers", lanes > 1 and lanes * itemsize >= WIDEST // 2, [False])

    copy = plan.cache_read(read.tensor, "local", [out.tensor], indirect=True)
    sides = [[plan[copy].op.axis[places[x]] for x in side] for side in (across, down)]
    _side_by_side(plan[copy], *sides)
    square = plan[plan.cache_write(copy, "local" if in_registers else "shared")]
    plan[copy].compute_inline()

    stage = plan[out.tensor]
    *others, y, x = _side_by_side(stage, down, across)
    if in_registers:
        y, x, row, column = stage.tile(y, x, lanes, lanes)
        stage.unroll(row)
        stage.vectorize(column)
        threads_across = min(_THREADS_ACROSS, power_of_two(width / lanes))
        threads_down = min(THREADS // 2 // threads_across, power_of_two(height / lanes))
        y_block, x_block, y, x = stage.tile(y, x, threads_down, THREADS // 2 // threads_down)
        stage.bind(stage.fuse(*others, y_block, x_block), "blockIdx.x")
        stage.bind(thread := stage.fuse(y, x), "threadIdx.x")
        square.compute_at(out.tensor, thread)
        square.unroll(square.op.axis[-2])
        square.vectorize(square.op.axis[-1])
        return
    side = max(LINE // itemsize, WARP)
    tall = min(side, height) if are_foreseen(down) else side
    y_block, x_block, y, x = stage.tile(y, x, tall, side * power_of_two(side / 2 / tall))
    stage.bind(block := stage.fuse(*others, y_block, x_block), "blockIdx.x")
    fetch_together(stage, 1, {"threadIdx.x": THREADS}, [y, x])
    square.compute_at(out.tensor, block)
    fetch_together(square, 1, {"threadIdx.x": THREADS})
    word = max(4 // itemsize, 1)  # an odd number of them in a row puts a column's elements in different banks
    square.storage_align(square.op.axis[-2], 2 * word, word)


def _side_by_side(stage: PlannedStage, first: Sequence[IterVar], second: Sequence[IterVar]) -> list[IterVar]:
    """Make one loop of each of two sets of axes, inside all others, and return the stage's loops."""
    others = [x for x in stage.op.axis if x not in {*first, *second}]
    stage.reorder(*others, *first, *second)
    return [*others, stage.fused(first), stage.fused(second)]
