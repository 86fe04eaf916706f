"""Scans on the CPU. Each task takes all the steps of one tile of columns, with vectors along one of them.

A backward pass needs the states of the forward scan, last row first. Each task computes those of its own tile again,
into a *strip*, so that they are never stored whole.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from tex.autoschedule.common.graph import Stored, ceil_div, unplaced_stages
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.common.plan import Plan, rearranged
from tex.autoschedule.scans.cells import Cell, Column, find_cell, size_of
from tex.autoschedule.scans.earlier import Earlier, find_earlier
from tex.autoschedule.scans.readers import as_follower, copy_rows
from tex.autoschedule.scans.runs import (
    Member,
    Operand,
    Run,
    Tiles,
    can_run_in_chunks,
    common_columns,
    count_tiles,
    scans_to_carry,
    with_lane_last,
)
from tex.te.fallbacks import is_fallback
from tex.te.recurrence import ScanOp
from tex.te.tensor import Tensor
from tex.tir.axis import AxisKind, IterVar

_STATE_BYTES = 16 << 10  # of one tile, which stay in the first cache
_NARROW_STRIP, _WIDE_STRIP = 16, 64  # vectors in one of its rows. Between those, unrolled steps spill their registers
_LONGEST_STRIP = 5  # times the second cache, beyond which it is narrow
_SMALL_WEIGHTS = 1 << 13  # elements, of which each task can afford a copy
_SCALARS = 4  # columns side by side, without vectors. More would evict each other's rows from the cache
_SLIVER_BYTES, _STEPS_AHEAD = 1 << 10, 8  # of a row that is prefetched, and how early
_GATHER = 8  # operations on one element that take as long as gathering it
_WORTH_SHARING = 50_000  # operations
_LONGEST_SUM = 32  # terms of a product in a cell. A longer one is quicker in register tiles, one step after another
_LEAST_CHUNKED = 1 << 14  # steps
_CHUNK = 1024 + 16  # steps, which keep the chunks of one vector out of each other's places in the cache


def carry_scans(plan: Plan, stages: list[Stored], machine: Machine) -> list[Stored]:
    """Schedule the scans that have columns, with their readers, and return the stages that are left."""
    is_changed = False
    for cell in scans_to_carry(plan, partial(_suits, machine)):
        _Task(plan, cell, machine)
        is_changed = True
    return unplaced_stages(plan) if is_changed else stages


def _suits(machine: Machine, cell: Cell) -> bool:
    columns = common_columns(cell)
    if cell.bytes_kept(columns) > machine.cache_bytes:
        return False
    for stage in (x for x in cell.stepping if x.num_terms > _LONGEST_SUM and not is_fallback(x.op)):
        terms = (x for x in cell.operands(stage) if any(map(x.depends_on, stage.op.reduce_axis)))
        if any(not x.depends_on(cell.times[stage.origin]) for x in terms):
            return False
    return cell.work < _WORTH_SHARING or math.prod(x.extent for x in columns) >= machine.threads


class _Task:
    def __init__(self, plan: Plan, cell: Cell, machine: Machine) -> None:
        self.plan, self.machine = plan, machine
        self.lanes = machine.vector_bits // max(x.bits for x in cell.stepping)
        self.threads = machine.threads if cell.work * cell.length > _WORTH_SHARING else 1
        is_chunked = self._takes_chunks(cell)
        self.run = run = Run(plan, cell, machine.cache_bytes, is_chunked)
        if is_chunked:
            run.cut_into_chunks(plan.choose(cell.tensor, "chunk", _CHUNK, [_CHUNK // 4, _CHUNK * 4]))
        earlier = []
        for other in find_earlier(run, partial(_suits, machine)):
            if plan.choose(other.cell.tensor, "strips", other.cell.nbytes > machine.cache_bytes, [True, False]):
                other.bring_others()
                earlier.append(other)
        self.lane = self._lane()
        self.is_scalar = self._is_scalar(cell.tensor)
        self.tiles = self._tiles(cell.tensor, earlier)
        strips = [self._strips(x) for x in earlier]
        copies = [
            *self._transposed(
                run.cell,
                run.operands([x.stage for x in run.followers] if run.chunks else run.stages),
                self.tiles,
                self.lane,
            )
        ]
        self._partial: list[tuple[Tensor, Member]] = []
        members = run.members(self.tiles, self.lane, self._with_lanes_of_its_own)
        leader = run.share_loops(members, self._parallelize)
        self._prefetch(leader, {x: run.time_of(x) for x in run.stages if not run.chunks})
        for tensor, member in self._partial:
            plan[tensor].compute_at(member.tensor, member.step)
            self._in_squares(member)
        for member in members:
            self._vectorize_last(member.tensor, {member.tile, member.step}, self.lane in member.inner)
        copies += self._transposed(
            run.cell, run.operands(run.cell.stepping if run.chunks else []), self.tiles, self.lane
        )
        self._cell(run.cell, self.lane, self.tiles)
        for strip, own in strips:
            copies += [strip, *own]
        for tensor in copies:
            plan[tensor].compute_at(leader.tensor, leader.tile)

    def _takes_chunks(self, cell: Cell) -> bool:
        """Tell whether to cut the steps, which doubles the work, but gives it to more threads."""
        columns = math.prod(x.extent for x in common_columns(cell))
        if cell.length < _LEAST_CHUNKED or not can_run_in_chunks(cell):
            return False
        is_few = ceil_div(columns, self.lanes) * 2 < self.threads
        return self.plan.choose(cell.tensor, "chunks", is_few, [True, False])

    def _lane(self) -> Column | None:
        """Choose the column for the vectors, unless each stage has its own last axis for them."""
        run = self.run
        last = run.cell.updates[-1].op.axis[-1]
        is_mixed = last in set(run.cell.inner_axes(run.cell.updates[-1], run.columns))
        if not run.columns or (is_mixed and 2 * run.cell.updates[-1].extents[last] >= self.lanes):
            return None
        return run.by_cost(self.lanes)[0]

    def _is_scalar(self, name: Tensor) -> bool:
        """Tell whether vectors would spend more on gathering their lanes than they save. A few scalars then overlap."""
        run, lane = self.run, self.lane
        if lane is None:
            return False
        gathers = sum(abs(x) > 1 for x in self._strides(lane)) + (lane is run.chunks)
        each = run.cell.work // math.prod(x.extent for x in run.columns if x is not run.chunks)
        each *= math.prod(x.extent for x in run.columns if x is not lane and run.reducers_of(x))
        return gathers > 0 and self.plan.choose(name, "scalar", each < _GATHER * gathers, [True, False])

    def _tiles(self, name: Tensor, earlier: Sequence[Earlier]) -> dict[Column, int]:
        run, lanes, lane = self.run, self.lanes, self.lane
        size = sum(run.cell.size_of(x, run.columns) or lanes for x in run.cell.updates)
        room = _STATE_BYTES * 8 * lanes // self.machine.vector_bits // size  # elements
        if earlier:
            strip = sum(x.cell.nbytes for x in earlier) // math.prod(x.extent for x in run.columns)
            fitting = self.machine.cache_bytes // strip
            is_wide = fitting * _LONGEST_STRIP >= _WIDE_STRIP * lanes
            room = min(room, max(fitting, _WIDE_STRIP * lanes) if is_wide else _NARROW_STRIP * lanes)
        if lane is None:
            tiles = run.with_reduced_columns({}, room)
            widest = max(run.cell.size_of(x, run.columns) or 1 for x in run.cell.stepping)
            return self._with_joined_rows(tiles, run.columns, self.machine.registers // 2 * lanes // widest)
        if self.is_scalar:
            return run.with_reduced_columns({lane: self.plan.choose(name, "columns", _SCALARS, [1, 2, 8])}, room)
        tiles = run.with_reduced_columns({lane: lane.extent}, room // lanes)
        depth = math.prod(tiles.values()) // lane.extent
        most = room // depth
        if lane.size is None and depth > 1:
            most = min(most, 4 * lanes)  # the last tile has code of its own for each vector
        if lane is run.chunks or any(abs(x) > 1 for x in self._strides(lane)):
            most = lanes  # each lane has its own lines of the cache
        parts = ceil_div(lane.extent, max(most, lanes))
        while (tasks := count_tiles(tiles) * parts) % self.threads and tasks < 4 * self.threads:
            parts += 1
        width = ceil_div(ceil_div(lane.extent, parts), lanes) * lanes
        others = (lanes << n for n in range(9) if lanes << n < 2 * lane.extent)
        tiles[lane] = self.plan.choose(name, "columns", width, others)
        before = run.columns[: run.columns.index(lane)] if tiles[lane] >= lane.extent else []
        return self._with_joined_rows(tiles, before, most // tiles[lane])

    def _with_joined_rows(self, tiles: dict[Column, int], columns: Sequence[Column], most: int) -> dict[Column, int]:
        """Give a tile several short rows, for the prefetcher's sake and so that their steps overlap."""
        if not (free := [x for x in columns if tiles[x] == 1 and x is not self.run.chunks and x.size is not None]):
            return tiles
        rows, tasks = free[-1].extent, count_tiles(tiles)
        even = (n for n in range(min(most, rows), 1, -1) if not rows % n and not tasks // n % self.threads)
        return tiles | {free[-1]: next(even, 1)}

    def _strides(self, lane: Column) -> Iterator[int]:
        """Yield the stride along the lanes of each operand that changes from step to step."""
        for stage in (x for x in self.run.stages if x.origin in lane.axes):
            moving = (x for x in self.run.cell.operands(stage) if x.depends_on(self.run.time_of(stage)))
            yield from (x.stride(lane.axes[stage.origin]) for x in moving if not isinstance(x.tensor.op, ScanOp))

    def _parallelize(self, leader: Member) -> None:
        if self.threads > 1 and (count_tiles(self.tiles) > 1 or any(x.size is None for x in self.tiles)):
            self.plan[leader.tensor].parallel(leader.tile)

    def _prefetch(self, leader: Member, times: Mapping[Stored, IterVar]) -> None:
        """Ask early for large operands of which each step takes a sliver. The hardware follows no such stride."""
        if self.lane is None or self.is_scalar:
            return
        width = self.tiles[self.lane]
        reads = (x for stage, time in times.items() for x in stage.accesses if abs(x.stride(time)) > width)
        for tensor in {x.tensor: None for x in reads if not isinstance(x.tensor.op, ScanOp)}:
            size = tensor.dtype.itemsize
            if width * size <= _SLIVER_BYTES and size_of(tensor) * size > self.machine.cache_bytes // 2:
                self.plan[leader.tensor].prefetch(tensor, leader.step, _STEPS_AHEAD)

    def _with_lanes_of_its_own(self, member: Member) -> None:
        """Give a follower that reduces over the lanes a partial result for each, so that vectors can run there."""
        plan, lane = self.plan, self.lane
        if lane is None or lane not in member.inner:
            return
        axis = member.inner.pop(lane)
        if self.is_scalar:
            return
        if member.follower.is_rewritten and not member.follower.sums_steps:  # while it still makes its own reads
            plan[member.tensor].follow(member.follower.scan.output(0))
        if self.tiles[lane] > self.lanes:
            axis = plan[member.tensor].split(axis, self.lanes)[1]
        lanes = plan.rfactor(member.tensor, axis, -1)
        if member.follower.sums_steps:
            member.tensor, member.inner = lanes, {lane: plan[lanes].op.axis[-1]}
            return
        member.inner = {}
        op = plan[lanes].op
        plan[lanes].reorder(*op.reduce_axis, op.axis[-1])
        plan[lanes].vectorize(op.axis[-1])
        self._partial.append((lanes, member))

    def _in_squares(self, member: Member) -> None:
        """Add up the lanes of a vector of results at once, which are then transposed in registers."""
        stage = self.plan[member.tensor]
        if (last := stage.leaves[-1]) not in {member.tile, member.step}:
            (lanes,), (squares, rows) = stage.op.reduce_axis, stage.split(last, self.lanes)
            stage.reorder(squares, lanes, rows)
            stage.unroll(lanes)

    def _vectorize_last(self, tensor: Tensor, outer: set[IterVar], is_lane: bool) -> None:
        """Run vectors along the last spatial loop, inside those that reduce."""
        leaves = [x for x in self.plan.schedule[tensor].leaf_iter_vars if x not in outer]
        if spatial := [x for x in leaves if x.kind is AxisKind.SPATIAL]:
            if leaves[-1] is not spatial[-1]:
                self.plan[tensor].reorder(*(x for x in leaves if x is not spatial[-1]), spatial[-1])
            if not self.is_scalar:
                self.plan[tensor].vectorize(spatial[-1])
            elif self.lane is not None and is_lane:
                self.plan[tensor].unroll(spatial[-1])

    def _cell(self, cell: Cell, lane: Column | None, tiles: dict[Column, int]) -> None:
        for stage in (x for x in cell.stages if not is_fallback(x.op)):
            own = lane.axes.get(stage.origin) if lane else None
            if own is not None and own is not stage.op.axis[-1]:
                self.plan[stage.tensor].reorder(*sorted(stage.op.axis, key=lambda x: x is own))
            single = [x.axes[stage.origin] for x, size in tiles.items() if size == 1 and stage.origin in x.axes]
            has_lanes = own is not None and own not in set(single)
            if lane is None and stage.op.reduce_axis:  # a tile of sums in registers, which do not wait for each other
                joined = (x for x, size in tiles.items() if size > 1 and not self.run.reducers_of(x))
                rows = [x.axes[stage.origin] for x in joined if stage.origin in x.axes]
                self.plan[stage.tensor].reorder(*stage.op.reduce_axis, *rows, *cell.inner_axes(stage, tiles))
                for axis in rows if cell.inner_axes(stage, tiles) else ():
                    self.plan[stage.tensor].unroll(axis)
            self._vectorize_last(stage.tensor, {cell.times[stage.origin], *single}, has_lanes)

    def _transposed(
        self, cell: Cell, operands: Iterable[Operand], tiles: Tiles, lane: Column | None
    ) -> Iterator[Tensor]:
        """Copy the operands that are the same in every step, if their lanes are no neighbours."""
        plan = self.plan
        for stage, access, readers in () if self.is_scalar else operands:
            own = [x.axes[stage.origin] for x in tiles if stage.origin in x.axes]
            axis = lane.axes.get(stage.origin) if lane else None
            if stage in cell.stages and size_of(access.tensor) <= _SMALL_WEIGHTS:
                inner = cell.inner_axes(stage, tiles)
                own, axis = [*own, *inner, *stage.op.reduce_axis], inner[-1] if axis is None and inner else axis
            place = None if axis is None or access.stride(axis) == 1 else access.dimension_of(axis)
            if place is not None and all(x.only_atom in {y.var for y in own} for x in access.indices):
                copy = plan.cache_read(access.tensor, "local", readers, indirect=True)
                axes = plan[copy].op.axis
                yield rearranged(plan, copy, [*axes[:place], *axes[place + 1 :], axes[place]], "local")

    def _strips(self, earlier: Earlier) -> tuple[Tensor, list[Tensor]]:
        """Carry an earlier scan along the stages of its strips. Return their leader, and the copies of operands."""
        plan, run, places, (scan, own) = self.plan, self.run, earlier.places, earlier.take()
        strips = copy_rows(plan, scan, own, "local")
        found = find_cell(plan, scan, unplaced_stages(plan))
        assert found is not None
        cell, first = found, scan.update[0].op
        mine = {x.axes[first]: x for x in cell.columns() if first in x.axes}
        columns = [mine[first.axis[place]] for place in places]
        tiles = dict(zip(columns, self.tiles.values(), strict=True))
        lane = None if self.lane is None else columns[run.columns.index(self.lane)]
        members = [Member(x, as_follower(plan, x, scan)) for x in strips]
        for member in members:
            update = scan.update[member.tensor.op.input_tensors[0].value_index].op
            axes = {x: member.tensor.op.axis[update.axis.index(x.axes[update])] for x in columns}
            axes = axes if lane is None else with_lane_last(plan, member, axes, lane)
            member.step = plan[member.tensor].follow(cell.tensor)
            self._vectorize_last(
                member.tensor,
                {member.step, *(axes[x] for x in columns if tiles[x] == 1)},
                lane is not None and tiles[lane] > 1,
            )
        leader = members[-1]
        for member in members[:-1]:
            plan[member.tensor].compute_with(leader.tensor, leader.step)
        plan[cell.tensor].carry_along(leader.tensor, leader.step)
        self._cell(cell, lane, tiles)
        self._prefetch(leader, {x: cell.times[x.origin] for x in cell.stepping})
        operands = [Operand(x, access, [x.tensor]) for x in cell.stepping for access in cell.single_operands(x)]
        return leader.tensor, [*self._transposed(cell, operands, tiles, lane)]
