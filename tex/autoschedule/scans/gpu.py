"""Scans on GPUs, in which all steps are one launch.

Each thread takes some columns through all the steps, with their state in its registers. It fetches the operands of
several steps at once, so that it waits for memory less often. A cell that mixes many elements, as a recurrent layer
does, gets a block for each column instead, and keeps its state in shared memory.

A backward pass needs the states of the forward scan, last row first. Large ones are kept only at *checkpoints*, and
each thread computes the few rows between two of those again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import normalize
from tex.autoschedule.common.graph import Stored, ceil_div, unplaced_stages
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.scans.cells import Cell, Column, size_of
from tex.autoschedule.scans.readers import copy_rows
from tex.autoschedule.scans.runs import (
    Member,
    Run,
    can_run_in_chunks,
    common_columns,
    fits_chunks,
    scans_to_carry,
    update_of,
)
from tex.base.chips import WARP, Chip
from tex.dtype import INT32
from tex.te.fallbacks import is_fallback
from tex.te.recurrence import ScanOp
from tex.te.tensor import Operation, Tensor
from tex.tir.axis import IterVar
from tex.tir.expr import Expr, Var
from tex.tir.indices import with_values

_REGISTERS = 64  # for one thread's states
_SHARED = 4096  # elements for one block's stages
_MOST_TERMS = 1 << 17  # in a block's step, which then takes as long as a few launches would
_AHEAD = 8  # steps whose operands are fetched together
_LEAST_CHUNKED = 512  # steps
_BETWEEN = 16  # steps from one checkpoint to the next
_LARGEST_STORED = 64 << 20  # bytes of states
_TAGS = "threadIdx.x", "threadIdx.y", "threadIdx.z"


def carry_scans(plan: Plan, stages: list[Stored], chip: Chip) -> list[Stored]:
    """Schedule the scans that have columns or are small, with their readers, and return the stages that are left."""
    is_changed = False
    for cell in scans_to_carry(plan, partial(_suits, chip)):
        (_InThreads if _fits_a_thread(cell) else _in_blocks)(plan, cell, chip)
        is_changed = True
    return unplaced_stages(plan) if is_changed else stages


def _size(cell: Cell, columns: Sequence[Column]) -> float:
    sizes = (cell.size_of(x, columns) for x in cell.stepping)
    return sum(math.inf if x is None else x for x in sizes)


def _fits_a_thread(cell: Cell) -> bool:
    """Tell whether a thread should take a whole column: if that has no work for several, or the columns are many."""
    columns = common_columns(cell)
    widest = max(cell.size_of(x, columns) or _REGISTERS for x in cell.stepping if not is_fallback(x.op))
    is_many = math.prod(x.extent for x in columns) >= WARP * widest
    return _size(cell, columns) <= 2 * _REGISTERS and (widest <= 4 or is_many)


def _suits(chip: Chip, cell: Cell) -> bool:
    columns = common_columns(cell)
    count = math.prod(x.extent for x in columns)
    terms = sum(x.steps for x in cell.stepping) // count * ceil_div(count, 4 * chip.processors)
    return _fits_a_thread(cell) or (_size(cell, columns) <= _SHARED and terms <= _MOST_TERMS)


def _bind_blocks(plan: Plan, leader: Member) -> None:
    plan[leader.tensor].bind(leader.tile, "blockIdx.x")


def _in_blocks(plan: Plan, cell: Cell, chip: Chip) -> None:
    run = Run(plan, cell, lambda _: False)
    members = run.members(dict.fromkeys(run.columns, 1), None)
    run.share_loops(members, partial(_bind_blocks, plan))
    plan[run.cell.tensor].set_scope("shared")
    widest = max(run.cell.size_of(x, run.columns) or 1 for x in run.cell.stages)
    threads = min(ceil_div(widest, WARP) * WARP, 512, chip.block_threads)
    loops = {x.tensor: run.cell.inner_axes(x, run.columns) for x in run.cell.stages}
    for member in members:
        loops[member.tensor] = [x for x in plan[member.tensor].leaves if x not in {member.tile, member.step}]
    for tensor, axes in ((x, axes) for x, axes in loops.items() if axes):
        stage = plan[tensor]
        stage.reorder(*(x for x in stage.leaves if x not in set(axes)), *axes)
        stage.bind(stage.split(stage.fused(axes), threads)[1], "threadIdx.x")


class _InThreads:
    def __init__(self, plan: Plan, cell: Cell, chip: Chip) -> None:
        self.plan, self.chip = plan, chip
        chunk = self._chunk(cell)
        self.run = run = Run(plan, cell, fits_chunks) if chunk else Run(plan, cell)
        if chunk:
            run.cut_into_chunks(chunk)
        self.threads = self._threads(cell.tensor)
        size = sum(run.cell.size_of(x, run.columns) or 1 for x in run.cell.updates)
        self.tiles = run.with_reduced_columns(self.threads, _REGISTERS // size)
        held = size * math.prod(n for x, n in self.tiles.items() if x not in self.threads)
        pick = max(min(_AHEAD, 2 * _REGISTERS // (held * len(run.followers))), 1)
        self.ahead = plan.choose(cell.tensor, "ahead", pick, [1, 2, 4, _AHEAD])
        earlier = [x for x, _ in run.earlier_scans(_fits_a_thread) if self._takes_checkpoints(x)]
        self._recomputed = {x.scan for x in earlier}
        strips = [self._strip(x) for x in earlier]
        caches = [x for own in run.followers for x in self._operands(own.stage, own.pace.axis)]
        members = run.members(self.tiles, next(iter(self.threads), None))
        caches += (x for own in run.cell.stepping for x in self._operands(own, run.cell.times[own.origin]))
        for member in members:
            chunks = member.step
            if strips:
                chunks, member.step = plan[member.tensor].split(member.step, _BETWEEN)
            groups = self._bind(member)
        leader = run.share_loops(members, partial(_bind_blocks, plan))
        plan[run.cell.tensor].set_scope("local")
        for stage in (x for x in run.cell.stages if not is_fallback(x.op)):
            self._unroll(stage.tensor, stage.op.axis, self._extents(stage, run.cell.times[stage.origin], 1))
        for cache, moves in caches:
            plan[cache].compute_at(leader.tensor, groups if moves else leader.tile)
        for strip in strips:
            plan[strip].compute_at(leader.tensor, chunks)

    def _chunk(self, cell: Cell) -> int:
        """Choose how many steps a chunk has, or 0. Chunks double the work, so the columns must be far too few."""
        if cell.length < _LEAST_CHUNKED or not can_run_in_chunks(cell):
            return 0
        columns = math.prod(x.extent for x in common_columns(cell))
        even = max(math.isqrt(cell.length) // 2, cell.length * columns // self.chip.threads)
        size = 1 << max(even, 16).bit_length()
        is_few = columns * 16 <= self.chip.threads and size * 8 <= cell.length
        if not self.plan.choose(cell.tensor, "chunks", is_few, [True, False]):
            return 0
        return self.plan.choose(cell.tensor, "chunk", size, [size // 4, size // 2, size * 2])

    def _takes_checkpoints(self, other: Cell) -> bool:
        """Tell whether to compute an earlier scan again in chunks, as each step reads just its row from the end."""
        run, step = self.run, Var("step", INT32)
        times: dict[Operation, Expr] = {x.origin: step for x in run.cell.updates}
        times |= {x.stage.origin: x.pace.axis.dom.min + x.pace.offset + step * x.pace.sign for x in run.followers}
        if update_of(other) is None or other.length < 2 * _BETWEEN:
            return False
        for stage in (*run.cell.stages, *(x.stage for x in run.followers)):
            for row in (x.indices[0].expr() for x in stage.accesses if x.tensor.op is other.scan):
                moved = with_values(row, {run.time_of(stage).var: times.get(stage.origin, row)})
                if stage.origin not in times or normalize(moved + step - other.scan.shape[0], Facts()).value != -1:
                    return False
        (update,), states = other.updates, size_of(other.tensor)
        if other.size_of(update, run.columns_of(other) or ()) != 1:
            return False
        is_large = states * other.tensor.dtype.itemsize > _LARGEST_STORED
        expands = all(4 * size_of(x.tensor) <= states for x in other.operands(update))
        return self.plan.choose(other.tensor, "checkpoints", is_large and expands, [True, False])

    def _strip(self, other: Cell) -> Tensor:
        """Add the stage that holds one chunk of an earlier scan's rows, and carry the scan of that chunk along it."""
        plan, run, (update,) = self.plan, self.run, other.updates
        places = [update.op.axis.index(x.axes[update.origin]) + 1 for x in run.columns_of(other) or ()]
        held = [n for n, x in zip(places, run.columns, strict=True) if x not in self.threads and self.tiles[x] > 1]
        scan = run.own_run_of(other)
        readers = run.readers_of(scan)
        rows = plan.checkpoint(scan.output(0), _BETWEEN)[-1]
        assert isinstance(rows.op, ScanOp)
        (strip,) = copy_rows(plan, rows.op, readers, "local")
        steps = plan[strip].split(plan[strip].follow(rows), 4)[1]
        plan[strip].unroll(steps)
        plan[rows].carry_along(strip, steps)
        plan[rows].set_scope("local")
        for tensor, n in product([*rows.op.input_tensors, strip], held):
            plan[tensor].unroll(plan[tensor].op.axis[n])
        return strip

    def _threads(self, name: Tensor) -> dict[Column, int]:
        """Choose the columns for a block's threads. A follower that reduces over them is quickest in a single warp."""
        run, threads = self.run, dict[Column, int]()
        ranked = run.by_cost(WARP)
        ranked = [*ranked[:1], *(x for x in ranked[1:] if not run.reducers_of(x))]
        count = math.prod(x.extent for x in ranked)
        pick = next((x for x in (128, 64) if count >= 2 * x * self.chip.processors), WARP)
        pick = WARP if ranked and run.reducers_of(ranked[0]) else pick
        room = min(self.plan.choose(name, "threads", pick, [WARP, 64, 128, 256]), self.chip.block_threads)
        for column in ranked[:2]:
            if (size := min(column.extent, room)) > 1:
                threads[column], room = size, room // size
        return threads

    def _bind(self, member: Member) -> IterVar:
        """Bind a member's threads and unroll its other loops. Return its loop over groups of steps."""
        stage = self.plan[member.tensor]
        for column, tag in zip(self.threads, _TAGS, strict=False):
            stage.bind(member.inner[column], tag)
        for column in (x for x in member.inner if x not in self.threads):
            stage.unroll(member.inner[column])
        outer = member.step
        if self.ahead > 1:
            outer, member.step = stage.split(member.step, self.ahead)
            stage.unroll(member.step)
        return outer

    def _extents(self, stage: Stored, time: IterVar, steps: int) -> dict[IterVar, int]:
        """Find how far one thread moves along each axis of a stage, in so many steps. A symbolic axis has no end."""
        sizes = {x: Poly.of(x.dom.extent).value or 1 << 20 for x in stage.op.root_axes}
        own = {
            x.axes[stage.origin]: 1 if x in self.threads else n for x, n in self.tiles.items() if stage.origin in x.axes
        }
        return sizes | own | {time: steps}

    def _unroll(self, tensor: Tensor, axes: Sequence[IterVar], extents: Mapping[IterVar, int]) -> None:
        if math.prod(extents.values()) <= 4 * _REGISTERS:
            for axis in (x for x in (*axes, *self.plan[tensor].op.reduce_axis) if extents[x] > 1):
                self.plan[tensor].unroll(axis)

    def _operands(self, stage: Stored, time: IterVar) -> Iterator[tuple[Tensor, bool]]:
        """Add caches for what a stage reads, and yield each with whether it moves on with the steps."""
        plan, extents = self.plan, self._extents(stage, time, self.ahead)
        is_chunked = self.run.chunks is not None and stage.origin not in self.run.chunks.axes
        lanes = {x.axes[stage.origin].var for x in self.threads if stage.origin in x.axes}
        for tensor in () if is_fallback(stage.op) else dict.fromkeys(x.tensor for x in self.run.cell.operands(stage)):
            first, *others = (x for x in stage.accesses if x.tensor is tensor)
            spans = [_span(x, extents) for x in first.indices]
            if (
                others
                or None in spans
                or tensor.op in self._recomputed
                or (is_chunked and self.run.chunks in self.threads)
            ):
                continue
            size, moves = math.prod(x or 1 for x in spans), first.depends_on(time)
            is_common = moves and not first.offset.mentions(lanes) and size > self.ahead and len(self.threads) == 1
            if size > (16 * _REGISTERS if is_common else 2 * self.ahead if moves else _REGISTERS // 2):
                continue
            cache = plan.cache_read(tensor, "shared" if is_common else "local", [stage.tensor], indirect=True)
            axes = plan[cache].op.axis
            if is_common:
                plan[cache].bind(plan[cache].split(plan[cache].fused(axes), max(self.threads.values()))[1], _TAGS[0])
            else:
                for axis in (x for x, span in zip(axes, spans, strict=True) if span != 1):
                    plan[cache].unroll(axis)
            yield cache, moves


def _span(index: Poly, extents: Mapping[IterVar, int]) -> int | None:
    """Count the indices between an index's least and greatest value, if it is affine."""
    slopes = [index.slope(axis.var) for axis in extents]
    if None in slopes or index.expr().reads:
        return None
    return 1 + sum(abs(slope or 0) * (extent - 1) for slope, extent in zip(slopes, extents.values(), strict=True))
