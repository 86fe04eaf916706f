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

from tex.arith.poly import Poly
from tex.autoschedule.common.graph import Stored, ceil_div, unplaced_stages
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.scans.cells import Cell, Column
from tex.autoschedule.scans.earlier import Earlier, find_earlier
from tex.autoschedule.scans.readers import copy_rows
from tex.autoschedule.scans.runs import (
    SHARED_BYTES,
    STEP,
    Member,
    Operand,
    Run,
    can_run_in_chunks,
    common_columns,
    scans_to_carry,
    update_of,
)
from tex.base.chips import WARP, Chip
from tex.te.fallbacks import is_fallback
from tex.te.recurrence import ScanOp
from tex.te.tensor import Tensor
from tex.tir.axis import IterVar

_REGISTERS = 64  # for one thread's states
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


def _fits_a_thread(cell: Cell) -> bool:
    """Tell whether a thread should take a whole column: if that has no work for several, or the columns are many."""
    columns = common_columns(cell)
    widest = max(cell.size_of(x, columns) or _REGISTERS for x in cell.stepping if not is_fallback(x.op))
    is_many = math.prod(x.extent for x in columns) >= WARP * widest
    return cell.bytes_kept(columns) <= 16 * _REGISTERS and (widest <= 4 or is_many)


def _suits(chip: Chip, cell: Cell) -> bool:
    columns = common_columns(cell)
    count = math.prod(x.extent for x in columns)
    terms = sum(x.steps for x in cell.stepping) // count * ceil_div(count, 4 * chip.processors)
    return _fits_a_thread(cell) or (cell.bytes_kept(columns) <= SHARED_BYTES and terms <= _MOST_TERMS)


def _bind_blocks(plan: Plan, leader: Member) -> None:
    plan[leader.tensor].bind(leader.tile, "blockIdx.x")


def _in_blocks(plan: Plan, cell: Cell, chip: Chip) -> None:
    run = Run(plan, cell, _LARGEST_STORED, fuses=False)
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
        self.plan, self.chip, self._shared_bytes = plan, chip, 0
        chunk = self._chunk(cell)
        self.run = run = Run(plan, cell, _LARGEST_STORED, bool(chunk))
        if chunk:
            run.cut_into_chunks(chunk)
        self.threads = self._threads(cell.tensor)
        size = sum(run.cell.size_of(x, run.columns) or 1 for x in run.cell.updates)
        self.tiles = run.with_reduced_columns(self.threads, _REGISTERS // size)
        held = size * math.prod(n for x, n in self.tiles.items() if x not in self.threads)
        pick = max(min(_AHEAD, 2 * _REGISTERS // (held * len(run.followers))), 1)
        self.ahead = plan.choose(cell.tensor, "ahead", pick, [1, 2, 4, _AHEAD])
        earlier = [x for x in find_earlier(run, _fits_a_thread) if self._takes_checkpoints(x)]
        operands = run.operands([x.stage for x in run.followers] if chunk else run.stages)
        operands = [x for x in operands if all(x.access.tensor is not y.cell.tensor for y in earlier)]
        strips = [self._strip(x) for x in earlier]
        caches = [] if run.chunks in self.threads else [*self._caches(operands)]
        members = run.members(self.tiles, next(iter(self.threads), None))
        caches += self._caches(run.operands(run.cell.stepping if chunk else []))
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

    def _offset(self, earlier: Earlier) -> int | None:
        """Find by how many rows from its end the steps read an earlier scan, if all read one row and go backwards."""
        run, other = self.run, earlier.cell
        reads = ((x, y) for x in (*run.cell.stages, *run.stages) for y in x.accesses if y.tensor is other.tensor)
        offsets = {Poly.of(other.scan.shape[0] - 1 - STEP - run.in_steps(x, y.indices[0])).value for x, y in reads}
        return offsets.pop() if len(offsets) == 1 else None

    def _takes_checkpoints(self, earlier: Earlier) -> bool:
        other = earlier.cell
        if update_of(other) is None or other.length < 2 * _BETWEEN or self._offset(earlier) is None:
            return False
        if any(Poly.of(x).value != 1 for n, x in enumerate(other.scan.shape) if n and n not in earlier.places):
            return False
        return self.plan.choose(
            other.tensor, "checkpoints", other.expands and other.nbytes > _LARGEST_STORED, [True, False]
        )

    def _strip(self, earlier: Earlier) -> Tensor:
        """Add the stage that holds one chunk of an earlier scan's rows, and carry the scan of that chunk along it."""
        plan, columns, (scan, readers) = self.plan, zip(earlier.places, self.run.columns, strict=True), earlier.take()
        held = [n + 1 for n, x in columns if x not in self.threads and self.tiles[x] > 1]
        rows = plan.checkpoint(scan.output(0), _BETWEEN, (self._offset(earlier) or 0) % _BETWEEN)[-1]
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

    def _caches(self, operands: Sequence[Operand]) -> Iterator[tuple[Tensor, bool]]:
        """Add a cache for each operand of which little is needed at a time. Yield it with whether the steps move it."""
        plan = self.plan
        for stage, access, readers in operands:
            time = self.run.time_of(stage)
            spans = [_span(x, self._extents(stage, time, self.ahead)) for x in access.indices]
            size, moves = math.prod(x or math.inf for x in spans), access.depends_on(time)
            is_own = any(access.depends_on(x.axes[stage.origin]) for x in self.threads if stage.origin in x.axes)
            is_common = moves and not is_own and size > self.ahead and len(self.threads) == 1
            room = (SHARED_BYTES // 2 - self._shared_bytes) // access.tensor.dtype.itemsize
            if size > (min(room, 16 * _REGISTERS) if is_common else 2 * self.ahead if moves else _REGISTERS // 2):
                continue
            self._shared_bytes += int(size) * access.tensor.dtype.itemsize * is_common
            cache = plan.cache_read(access.tensor, "shared" if is_common else "local", readers, indirect=True)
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
