"""A *run*: a scan and its followers in one nest, `for tile of columns: for step: ...`, on any target.

A follower that reduces over a column gives a partial result for each tile, and an ordinary stage adds those up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import normalize
from tex.autoschedule.common.graph import (
    Stored,
    TensorAccess,
    ceil_div,
    described,
    live_stages,
    readers_of,
    unplaced_stages,
)
from tex.autoschedule.common.plan import Plan, rearranged
from tex.autoschedule.scans.cells import Cell, Column, find_cell, inline_large_stages
from tex.autoschedule.scans.readers import Follower, as_follower, copy_rows, find_followers, needs_any
from tex.dtype import INT32
from tex.schedule.analysis.scans import find_runs
from tex.schedule.scans.chunks import why_not_in_chunks
from tex.schedule.scans.rewrites import has_one_shape
from tex.schedule.scans.updates import Update, as_update
from tex.te.recurrence import ScanOp
from tex.te.tensor import Operation, Tensor
from tex.tir.axis import AxisKind, IterVar
from tex.tir.expr import Expr, Var
from tex.tir.indices import with_values

SHARED_BYTES = 32 << 10  # which a block of any GPU has
STEP = Var("step", INT32)

Tiles = Mapping[Column, int]  # how much of each column one tile has


@dataclass(eq=False)
class Member:
    """A follower on its way into the nest. `outer` and `inner` have its loops over the tiles, and those inside one."""

    tensor: Tensor
    follower: Follower
    outer: dict[Column, IterVar] = field(default_factory=dict)
    inner: dict[Column, IterVar] = field(default_factory=dict)
    tile: IterVar = field(init=False)  # all of `outer`, fused
    step: IterVar = field(init=False)


class Operand(NamedTuple):
    """A read that several `readers` make alike, as one of them makes it."""

    stage: Stored
    access: TensorAccess
    readers: list[Tensor]


def scans_to_carry(plan: Plan, suits: Callable[[Cell], bool]) -> Iterator[Cell]:
    """Yield each scan that `suits` a target, from the last one back, also those that are added meanwhile."""
    waiting: dict[Operation, bool] = {}
    while True:
        for stage in live_stages(plan):
            if isinstance(scan := stage.op, ScanOp) and scan not in waiting and stage.attachment is None:
                waiting[scan] = _is_wanted(plan, scan, suits)
        if (last := _next_scan(plan, {x for x, is_left in waiting.items() if is_left})) is None:
            return
        waiting[last] = False
        if (cell := find_cell(plan, last, unplaced_stages(plan))) is not None:
            plan.paragraph()
            yield cell


def _is_wanted(plan: Plan, scan: ScanOp, suits: Callable[[Cell], bool]) -> bool:
    cell = find_cell(plan, scan, unplaced_stages(plan))
    if cell is None or (scan in plan.schedule.outputs and not has_one_shape(scan)):
        return False
    is_small = cell.bytes_kept(common_columns(cell)) <= SHARED_BYTES
    if is_wanted := plan.choose(cell.tensor, "carry", suits(cell), [True, False] if is_small else []):
        inline_large_stages(plan, scan)
    return is_wanted


def _next_scan(plan: Plan, waiting: Container[Operation]) -> ScanOp | None:
    """Find a waiting scan that no other needs. Of several, that with the most readers should have them inside."""
    last, needed = list[ScanOp](), set[Operation]()
    for stage in reversed(live_stages(plan)):
        is_left = stage.op in waiting and stage.attachment is None
        if isinstance(stage.op, ScanOp) and is_left and stage.origin_op not in needed:
            last.append(stage.op)
        if is_left or stage.origin_op in needed:
            needed.update(x.op for x in stage.op.input_tensors)
    return max(last, key=lambda x: len(readers_of(plan, x.outputs)), default=None)


def common_columns(cell: Cell) -> list[Column]:
    return [x for x in cell.columns() if all(y.origin in x.axes for y in cell.updates)]


class Run:
    """A scan with its `followers`, among which are the `copies` that store its rows for all other readers."""

    def __init__(
        self, plan: Plan, cell: Cell, largest_stored: int, is_chunked: bool = False, fuses: bool = True
    ) -> None:
        """Find the followers. Those that need another reader get a second scan, rather than many bytes of states."""
        self.plan, self.cell, s = plan, cell, plan.schedule
        readers = readers_of(plan, cell.scan.outputs)
        found = find_followers(plan, cell, unplaced_stages(plan), readers) if fuses else []
        found = [x for x in found if not is_chunked or _fits_chunks(x)]
        if found and not plan.choose(cell.tensor, "fuse", True, [False]):
            found = []
        late = [x.stage.tensor for x in found if needs_any(plan, s[x.stage.origin], readers, [cell.scan])]
        self.followers = [x for x in found if x.stage.tensor not in late]
        others = [x for x in readers if all(x.origin_op is not y.stage.origin for y in self.followers)]
        is_large = cell.expands and cell.nbytes > largest_stored
        if (
            self.followers
            and 0 < len(late) == len(others)
            and plan.choose(cell.tensor, "again", is_large, [True, False])
        ):
            plan.recompute(cell.tensor, late)
            others = []
        in_runs = find_runs(plan.schedule.stages)
        # The rows that only other runs read may lie in any order.
        self.is_private = cell.scan not in plan.schedule.outputs and {x.origin_op for x in others} <= in_runs
        if cell.scan in plan.schedule.outputs:
            self.copies, cache = [cell.tensor], plan.cache_write(cell.tensor, "local").op
            assert isinstance(cache, ScanOp)
            self.cell = replace(cell, scan=cache)
        else:
            self.copies = copy_rows(plan, cell.scan, others, "global")
        self.followers += (as_follower(plan, x, self.cell.scan) for x in self.copies)
        stages = [x.stage for x in self.followers]
        self.columns = [x for x in self.cell.columns(stages) if all(y.origin in x.axes for y in stages)]
        self.chunks: Column | None = None
        self.chunk_size = 0

    @property
    def stages(self) -> list[Stored]:
        return [*self.cell.stepping, *(x.stage for x in self.followers)]

    def time_of(self, stage: Stored) -> IterVar:
        paces = {x.stage.origin: x.pace.axis for x in self.followers}
        return paces[stage.origin] if stage.origin in paces else self.cell.times[stage.origin]

    def reducers_of(self, column: Column) -> int:
        """Count the followers that reduce over a column in each step."""
        axes = (column.axes.get(x.stage.origin) for x in self.followers if not x.sums_steps)
        return sum(x is not None and x.kind is AxisKind.REDUCE for x in axes)

    def by_cost(self, lanes: int) -> list[Column]:
        """Order the columns by how well vectors or threads would run along them, the best first."""

        def cost(column: Column) -> tuple[float, int]:
            strided = int(column is self.chunks) * 100
            for stage in (x for x in self.stages if x.origin in column.axes):
                axis, time = column.axes[stage.origin], self.time_of(stage)
                moving = (x for x in self.cell.operands(stage) if x.depends_on(time))
                strided += sum(abs(x.stride(axis)) > 1 for x in moving if not isinstance(x.tensor.op, ScanOp))
                is_stored = stage not in self.cell.stages and not (self.is_private and stage.tensor in self.copies)
                wide = [x for x in stage.op.axis if stage.extents[x] > 1]
                strided += is_stored and time.kind is axis.kind is AxisKind.SPATIAL and axis is not wide[-1]
            waste = max(lanes / column.extent, 1)
            return (2 + min(strided, 8) + self.reducers_of(column) / 2) * waste, -column.extent

        return sorted(self.columns, key=cost)

    def with_reduced_columns(self, tiles: dict[Column, int], room: int) -> dict[Column, int]:
        """Complete some tiles. They take up to `room` elements of the columns that are reduced, and one of the rest."""
        tiles = dict(tiles)
        for column in sorted((x for x in self.columns if x not in tiles), key=lambda x: x.extent):
            count = ceil_div(column.extent, max(room, 1))
            tiles[column] = ceil_div(column.extent, count) if count and self.reducers_of(column) else 1
            room //= tiles[column]
        return {x: tiles[x] for x in self.columns}

    def in_steps(self, stage: Stored, index: Poly) -> Expr:
        """Write an index in the run's own terms, `STEP` and a variable for each column, where the stage has those."""
        values: dict[Var, Expr] = {x.axes[stage.origin].var: x.var for x in self.columns if stage.origin in x.axes}
        for _, _, pace in (x for x in self.followers if x.stage is stage):
            values[pace.axis.var] = pace.axis.dom.min + pace.offset + STEP * pace.sign
        values |= {stage.op.axis[0].var: STEP} if stage in self.cell.updates else {}
        return normalize(with_values(index.expr(), values), Facts()).expr()

    def operands(self, stages: Sequence[Stored]) -> list[Operand]:
        """List the tensors that some of its stages each read in one place, together where that is the same place."""
        found: dict[object, Operand] = {}
        for stage in stages:
            for access in self.cell.single_operands(stage):
                place = access.tensor, *(self.in_steps(stage, x) for x in access.indices)
                found.setdefault(place, Operand(stage, access, [])).readers.append(stage.tensor)
        return list(found.values())

    def cut_into_chunks(self, size: int) -> None:
        self.chunks, self.chunk_size = Column({}, ceil_div(self.cell.length + 1, size)), size
        self.columns.insert(0, self.chunks)

    def members(
        self, tiles: Tiles, lane: Column | None, adapt: Callable[[Member], None] = lambda _: None
    ) -> list[Member]:
        """Give each follower its loops over tiles and steps. `adapt` may rewrite one, once it reduces over no tiles."""
        plan, members = self.plan, [Member(x.stage.tensor, x) for x in self.followers]
        for member in members:
            axes = {x: x.axes[member.tensor.op] for x in tiles if x is not self.chunks}
            if self.is_private and member.tensor in self.copies and lane in axes:
                axes = with_lane_last(plan, member, axes, lane)
            for column in (x for x in axes if axes[x].kind is AxisKind.REDUCE):
                self._factor(member, column, axes[column], tiles[column])
            spatial = {
                x: plan[member.tensor].op.axis.index(axis) for x, axis in axes.items() if axis.kind is AxisKind.SPATIAL
            }
            outer = {x: plan[member.tensor].op.axis.index(axis) for x, axis in member.outer.items()}
            adapt(member)
            own = plan[member.tensor].op.axis
            member.outer = {x: own[n] for x, n in outer.items()}
            member.step = plan[member.tensor].follow(member.follower.scan.output(0))
            for column, place in spatial.items():
                self._split(member, column, own[place], tiles[column])
        if self.chunks is not None:
            self._in_chunks(members, self.chunks, tiles[self.chunks])
        for member in members:
            first = [*(member.outer[x] for x in tiles if x in member.outer), member.step]
            last = [member.inner[lane]] if lane is not None and lane in member.inner else []
            rest = [x for x in plan.schedule[member.tensor].leaf_iter_vars if x not in {*first, *last}]
            plan[member.tensor].reorder(*first, *sorted(rest, key=lambda x: x.kind is AxisKind.REDUCE), *last)
        return members

    def _split(self, member: Member, column: Column, axis: IterVar, size: int) -> None:
        if size == 1:
            member.outer[column] = axis
        elif column.size is not None and size >= column.size and column is not self.chunks:
            member.inner[column] = axis
        else:
            member.outer[column], member.inner[column] = self.plan[member.tensor].split(axis, size)

    def _factor(self, member: Member, column: Column, axis: IterVar, size: int) -> None:
        self._split(member, column, axis, size)
        if column in member.outer:
            member.tensor = self.plan.rfactor(member.tensor, member.outer[column], 0)
            op = self.plan[member.tensor].op
            member.outer[column] = op.axis[0]
            member.inner = {x: next(y for y in op.reduce_axis if y.var is own.var) for x, own in member.inner.items()}

    def _in_chunks(self, members: Sequence[Member], chunks: Column, size: int) -> None:
        """Put the last of the three scans in the place of this one. Its first column counts the chunks."""
        plan, (old,) = self.plan, self.cell.updates
        scan = plan.in_chunks(self.cell.tensor, self.chunk_size)[-1].op
        assert isinstance(scan, ScanOp)
        stages = [described(plan, x) for x in scan.input_tensors]
        self.cell = Cell(scan, stages, {x.origin: x.op.axis[0] for x in stages})
        for column in self.columns:
            place = 1 if column is chunks else old.op.axis.index(column.axes[old.origin]) + 1
            column.axes |= {x.origin: x.op.axis[place] for x in stages}
        for member in members:
            chunk, member.step = plan[member.tensor].split(member.step, self.chunk_size)
            if size == 1 and not member.outer:  # alone around the steps, the loop would be taken for one of theirs
                chunk, _ = plan[member.tensor].split(chunk, 1)
            self._split(member, chunks, chunk, size)

    def share_loops(self, members: Sequence[Member], mark: Callable[[Member], None]) -> Member:
        """Fuse the loops over tiles, `mark` that loop, and carry the scan. Return the leader."""
        plan, leader = self.plan, members[-1]
        for member in members:
            outer = [x for x in plan.schedule[member.tensor].leaf_iter_vars if x in set(member.outer.values())]
            member.tile = plan[member.tensor].fused(outer) if outer else plan[member.tensor].fuse()
        mark(leader)
        for member in members[:-1]:
            plan[member.tensor].compute_with(leader.tensor, leader.step)
        plan[self.cell.tensor].carry_along(leader.tensor, leader.step)
        return leader


def with_lane_last(plan: Plan, member: Member, axes: Mapping[Column, IterVar], lane: Column) -> dict[Column, IterVar]:
    """Store a member with its lanes as neighbours, and give its new axes."""
    own = plan[member.tensor].op.axis
    if axes[lane] is own[-1]:
        return dict(axes)
    order = sorted(own, key=lambda x: x is axes[lane])
    member.tensor = rearranged(plan, member.tensor, order, plan.schedule[member.tensor].scope)
    return {x: plan[member.tensor].op.axis[order.index(axis)] for x, axis in axes.items()}


def update_of(cell: Cell) -> Update | None:
    """Describe a cell that is a single update of each element by itself."""
    update = as_update(cell.scan, cell.stepping[0].expanded) if len(cell.stepping) == 1 else ""
    return None if isinstance(update, str) else update


def can_run_in_chunks(cell: Cell) -> bool:
    return (update := update_of(cell)) is not None and not why_not_in_chunks(update)


def _fits_chunks(follower: Follower) -> bool:
    """Tell whether a follower needs just the row of its own step, which is then in its own chunk."""
    pace = follower.pace
    return not follower.sums_steps and not pace.lag and follower.stage.extents[pace.axis] > 1


def count_tiles(tiles: Tiles) -> int:
    return math.prod(ceil_div(column.extent, size) for column, size in tiles.items())
