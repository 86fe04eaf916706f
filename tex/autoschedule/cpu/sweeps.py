"""The CPU's sweeps over a large intermediate, which exists only as one tile in the first cache.

for strip of rows, in parallel:
    transpose the operands of those rows
    for tile of columns, unless it is masked:
        compute the large stages, and let each sink add their terms

This file makes those loops, and `sweep_tiles.py` what stands in them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from tex.autoschedule.common.graph import Stored, inline_cheap_stages, live_stages, unplaced_stages
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.common.nests import OuterLoop, parallelize
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.common.sweeps import (
    MODEST_BYTES,
    Digits,
    Space,
    Sweep,
    bytes_of,
    find_spaces,
    find_sweeps,
    length,
    skip_masked_tiles,
    split_merged_axes,
    take_large_stages,
)
from tex.autoschedule.cpu.sweep_tiles import Member, Place, SweepTile, wide_axis
from tex.te.tensor import Operation, Tensor
from tex.tir.axis import AxisKind, IterVar

_EVEN = 4  # tasks for each thread, from which it matters little how they divide
_FEW_ROWS = 4
_LEAST_SAVING = 12  # of the scratch memory, beside a stored intermediate


class Prospect(NamedTuple):
    """What sweeps would make of a graph, before any of it is scheduled."""

    stages: list[Stored]  # that have loops
    swept: set[Operation]
    takes_one_sweep: bool  # whether some space does


def _large_spaces(plan: Plan, stages: list[Stored], machine: Machine) -> tuple[list[Stored], list[Space]]:
    """Find the spaces whose stages, of which there are usually several, would crowd the cache."""
    stages = split_merged_axes(plan, stages, least_bytes := machine.cache_bytes // 2)
    return stages, list(find_spaces(stages, least_bytes))


def prospect_of(outputs: Sequence[Operation], machine: Machine) -> Prospect:
    stored = inline_cheap_stages(plan := Plan(outputs))
    stages, spaces = _large_spaces(plan, stored, machine)
    swept: set[Operation] = {x.op for space in spaces for x in (*space.large, *space.sinks, *space.diagonals)}
    swept |= {x.op for x in stored} - {x.op for x in stages}  # which have handed their sums to a sink
    is_single = any(not x.is_better_stored and len(find_sweeps(plan, x, stages)) == 1 for x in spaces)
    return Prospect(stored, swept, is_single)


def schedule_sweeps(plan: Plan, stages: list[Stored], machine: Machine) -> tuple[list[Stored], set[Operation]]:
    """Schedule the spaces among these stages. Return the stages that are left, and those that must go row by row."""
    by_rows = set[Operation]()
    placed: list[Operation] = []
    stages, spaces = _large_spaces(plan, stages, machine)
    for space in spaces:
        has_few_rows = _has_few_rows(plan, space, stages)
        is_swept = not space.is_better_stored and not has_few_rows
        if not plan.choose([*space.sinks][-1].tensor, "sweep", is_swept, [True, False]):
            by_rows.update(x.origin for x in (*space.large, *space.sinks) if has_few_rows)
            continue
        for sweeps in _joined(plan, space, find_sweeps(plan, space, stages), machine):
            plan.paragraph()
            sweeper = _Sweeper(plan, space, sweeps, machine)
            placed += (x.op for x in (sweeper.roll() if sweeps[0].is_chain else sweeper.add_up()))
        for diagonal in space.diagonals:
            plan.paragraph()
            placed.append(_add_up_diagonals(plan, space, diagonal, machine).op)
        for picker in space.pickers:
            plan.paragraph()
            _schedule_picker(plan, space, picker, machine)
            placed.append(picker.origin)
    return unplaced_stages(plan, placed) if placed else stages, by_rows


def _has_few_rows(plan: Plan, space: Space, stages: list[Stored]) -> bool:
    """Whether a chain's rows would leave its vectors nearly empty, as those of a decoder's step do.

    With no sweep, its stages are computed a few whole rows at a time inside the last, and so are not stored either.
    """
    if (
        space.pickers
        or space.diagonals
        or min(length(space.extents[n]) for n in (space.rows, space.columns)) > _FEW_ROWS
    ):
        return False
    first, *others = find_sweeps(plan, space, stages)
    return first.is_chain and not others and length(space.extents[space.across(first.along)]) <= _FEW_ROWS


def _joined(plan: Plan, space: Space, sweeps: Sequence[Sweep], machine: Machine) -> list[list[Sweep]]:
    """Let the sinks over the rows share a sweep with those over the columns. The strips keep the larger ones apart."""
    joined = []
    for _, level in groupby(sweeps, key=lambda x: x.level):
        own = list(level)
        plain = sorted((x for x in own if not x.is_chain), key=lambda x: -sum(bytes_of(y.tensor) for y in x.sinks))
        sinks = [x for sweep in plain for x in sweep.sinks]
        if len(plain) == 2 and all(
            wide_axis(space, x, machine) is not None and x.takes_any_order for x in plain[1].sinks
        ):
            # Each part has sums of its own, and each thread a second copy of those at hand, to keep them accurate.
            parts, nbytes = _parts(space, sinks, machine), sum(bytes_of(x.tensor) for x in plain[1].sinks)
            batch = math.prod(length(space.extents[n]) for n in space.batch)
            partial = (parts * nbytes if parts > 1 else 0) + machine.threads * nbytes // batch
            is_small = partial <= max(space.nbytes // _LEAST_SAVING, MODEST_BYTES)
            if plan.choose(sinks[-1].tensor, "both_sides", is_small, [True, False]):
                joined.append(plain)
                own = [x for x in own if x.is_chain]
        joined += [[x] for x in own]
    return joined


def _parts(space: Space, sinks: Sequence[Stored], machine: Machine) -> int:
    """Into how many parts the strips must fall to keep the threads busy, if some sinks add them all up."""
    tasks = 1
    for n in space.batch:
        every = [space.sinks[x][n] for x in sinks]
        finest = max(every, key=len)
        for place, digit in enumerate(finest):
            is_kept = all(x[min(place, len(x) - 1)].kind is AxisKind.SPATIAL for x in every)
            tasks *= length(digit.dom.extent) if is_kept else 1
    return 1 if tasks >= _EVEN * machine.threads else machine.threads // math.gcd(tasks, machine.threads)


def _add_up_diagonals(plan: Plan, space: Space, sums: Stored, machine: Machine) -> Tensor:
    """Give each thread a part of the terms, and return the stage that sums those. A tile has whole columns."""
    space, tensor = replace(space, sinks={sums: space.diagonals[sums]}), sums.tensor
    along = space.columns if space.reduces(sums, space.columns) else space.rows
    tile = SweepTile(plan, space, [sums], space.across(along), machine)
    (diagonal,), (column,) = (space.sinks[sums][n] for n in (space.across(along), along))
    tiles, column = plan[tensor].split(column, tile.width)
    parts, tiles = plan[tensor].split(tiles, nparts=machine.threads)
    stage = plan[tensor := plan.rfactor(tensor, parts, 0)]
    tasks, (*batch, tiles, column) = [x for x in stage.op.axis if x is not diagonal], stage.op.reduce_axis
    stage.reorder(*tasks, *batch, tiles, column, diagonal)
    outer = [stage.fused(tasks), *batch]
    if machine.threads > 1:
        stage.parallel(outer[0])
    tile.fill([Member(tensor, diagonal, column, None)], Place(tensor, outer[-1]), Place(tensor, tiles), len(outer) + 1)
    return tensor


def _schedule_picker(plan: Plan, space: Space, picker: Stored, machine: Machine) -> None:
    parallelize(plan, picker.tensor, [OuterLoop(x, picker.extents[x]) for x in picker.op.axis], machine.threads)
    innermost, *_ = plan.schedule[picker.tensor].leaf_iter_vars[-1:] or [plan[picker.tensor].fuse()]
    for tensor in take_large_stages(plan, space, [picker.tensor]):
        plan[tensor].compute_at(picker.tensor, innermost)


class _Sweeper:
    """The builder of one sweep, whose strips run across what its first sinks reduce."""

    def __init__(self, plan: Plan, space: Space, sweeps: Sequence[Sweep], machine: Machine) -> None:
        self.plan, self.space, self.machine = plan, space, machine
        self.sinks = [x for sweep in sweeps for x in sweep.sinks]
        self.rows, self.columns = space.across(sweeps[0].along), sweeps[0].along
        self.parts = _parts(space, self.sinks, machine) if len(sweeps) > 1 else 1
        self.tile = SweepTile(plan, space, self.sinks, self.rows, machine)

    def roll(self) -> list[Tensor]:
        """Chain the sinks, and return what finishes them. That has the strips, and the chain is attached there."""
        plan, s = self.plan, self.plan.schedule
        rolled = plan.chain([x.tensor for x in self.sinks], self.tile.width)
        live, outer = {x.origin_op for x in live_stages(plan)}, {}
        for sink in (x for x in self.sinks if x.origin in live):
            strip, _ = plan[sink.tensor].split(self.space.sinks[sink][self.rows][0], self.tile.height)
            outer[sink.tensor] = [*self._batch_loops(sink.tensor, self.space.sinks[sink]), strip]
        strips = self._share(outer, len(next(iter(outer.values()))))[-1]
        for tensor in outer:
            plan[tensor].vectorize(s[tensor].leaf_iter_vars[-1])
        tiles = Place(rolled[-1], s[rolled[-1]].leaf_iter_vars[0])
        plan[tiles.tensor].compute_at(*strips)
        skip_masked_tiles(plan, self.space, self.sinks, *tiles)
        members = []
        for tensor, sink in zip(rolled, self.sinks, strict=True):
            own = dict(zip(sink.op.axis, plan[tensor].op.axis, strict=True))
            row, wide = self.space.sinks[sink][self.rows][0], wide_axis(self.space, sink, self.machine)
            members.append(
                Member(tensor, own[row], plan[tensor].op.reduce_axis[-1], None if wide is None else own[wide])
            )
        self.tile.fill(members, strips, tiles, shared=1)
        return list(outer)

    def add_up(self) -> list[Tensor]:
        """Run the sinks themselves in the strips and the tiles, and return the stages that do."""
        members, outer = [], {}
        for sink in self.sinks:
            member, outer[member.tensor] = self._member(sink)
            members.append(member)
        *others, strips, tiles = self._share(outer, len(outer[members[0].tensor]) - 1)
        if self._may_skip(members, len(others) + 2):
            skip_masked_tiles(self.plan, self.space, self.sinks, *tiles)
        self.tile.fill(members, strips, tiles, shared=len(others) + 2)
        return list(outer)

    def _may_skip(self, members: Sequence[Member], depth: int) -> bool:
        shared = (self.plan.schedule[x.tensor].leaf_iter_vars[:depth] for x in members)
        return all(any(x.kind is AxisKind.REDUCE for x in loops) for loops in shared)

    def _member(self, sink: Stored) -> tuple[Member, list[IterVar]]:
        """Split a sink's loops, or those of the stage that takes over its terms. Return the outer ones too."""
        plan, tensor, wide = self.plan, sink.tensor, wide_axis(self.space, sink, self.machine)
        same = {x: x for x in sink.op.root_axes}  # each axis, as the member has it
        along = self.space.sinks[sink][self.rows][0] if wide is None else wide  # which its vectors run
        if along.kind is AxisKind.SPATIAL and along is not [x for x in sink.op.axis if sink.extents[x] > 1][-1]:
            plan[tensor].reorder(*(order := sorted(sink.op.axis, key=lambda x: x is along)))
            tensor = plan.cache_write(tensor, "global")
            same |= zip(order, plan[tensor].op.axis, strict=True)
        digits = {n: [same[x] for x in own] for n, own in self.space.sinks[sink].items()}
        (row,), (column,) = digits[self.rows], digits[self.columns]
        if row.kind is AxisKind.REDUCE and column.kind is AxisKind.REDUCE:  # each row gets a sum of its own
            row = plan[tensor := plan.rfactor(tensor, row, 0)].op.axis[0]
        strip, row = plan[tensor].split(row, self.tile.height)
        strips = [strip] if self.parts == 1 else [*plan[tensor].split(strip, self.parts)][::-1]
        if self.parts > 1 and row.kind is AxisKind.REDUCE:
            op = plan[tensor := plan.rfactor(tensor, strips[0], 0)].op
            strips, row = [op.axis[0], op.reduce_axis[-2]], op.reduce_axis[-1]
        tile, column = plan[tensor].split(column, self.tile.width)
        member = Member(tensor, row, column, None if wide is None else same[wide])
        return member, [*self._batch_loops(tensor, digits), *strips, tile]

    def _batch_loops(self, tensor: Tensor, digits: Digits) -> list[IterVar]:
        """List a stage's loops over the batch, in groups where another sink takes it so."""
        loops: list[IterVar] = []
        for n in self.space.batch:
            finest = max((self.space.sinks[x][n] for x in self.sinks), key=len)
            is_whole = len(digits[n]) < len(finest)
            loops += self.plan[tensor].split(digits[n][0], finest[1].dom.extent) if is_whole else digits[n]
        return loops

    def _share(self, outer: Mapping[Tensor, list[IterVar]], most: int) -> list[Place]:
        """Run stages in the same outer loops. Of the first `most`, those that none of them reduces are the tasks."""
        plan, (*followers, leader) = self.plan, outer
        free = [n for n in range(most) if all(x[n].kind is AxisKind.SPATIAL for x in outer.values())]
        for tensor, loops in outer.items():
            tasks, rest = [loops[n] for n in free], [x for n, x in enumerate(loops) if n not in free]
            inner = [x for x in plan.schedule[tensor].leaf_iter_vars if x not in set(loops)]
            plan[tensor].reorder(*tasks, *rest, *inner)
            shared = [plan[tensor].fused(tasks), *rest] if tasks else rest
        if free and self.machine.threads > 1:
            plan[leader].parallel(shared[0])
        for tensor in followers:
            plan[tensor].compute_with(leader, shared[-1])
        return [Place(leader, x) for x in shared]
