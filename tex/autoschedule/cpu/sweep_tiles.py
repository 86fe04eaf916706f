"""What stands in a tile of a sweep on the CPU.

The large stages lie as [column, row], with vectors along the rows. So a row's maximum and sum take whole vectors, the
operands of the rows are transposed once for a strip, and those of the columns are read in place. A sink that has a wide
axis of its own runs its vectors along that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tex.autoschedule.common.graph import Stored, TensorAccess, ceil_div, described
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.common.plan import Plan, rearranged
from tex.autoschedule.common.sweeps import Space, length, take_large_stages
from tex.autoschedule.cpu.tables import picks_along
from tex.autoschedule.cpu.tiles import is_gathered
from tex.schedule.relations import ancestors
from tex.te.tensor import Tensor
from tex.tir.axis import AxisKind, IterVar
from tex.tir.node import are_same

_TILE_BYTES = 16 << 10  # of one large stage, so that two fit the first cache
_DEEP = 256  # terms
_DEEP_TILE = 192, 96  # which the registers' tiles divide. A deep operand of the columns then passes by seldom.
_MOST_IDLE = 1.1  # the work that the threads have time for, over the work that there is
_FAR_BYTES = 1024  # between the terms of an operand, from which they crowd a few of the cache's sets


class Place(NamedTuple):
    tensor: Tensor
    axis: IterVar


class Member(NamedTuple):
    """A sink's stage, with its loops over a tile's rows and columns, and the axis of its own that has vectors."""

    tensor: Tensor
    row: IterVar
    column: IterVar
    wide: IterVar | None


def _lanes(space: Space, machine: Machine) -> int:
    return machine.vector_bits // max(x.bits for x in space.sinks)


def wide_axis(space: Space, sink: Stored, machine: Machine) -> IterVar | None:
    """Pick an axis of a sink's own that is long enough for vectors."""
    long = [x for x in space.own_axes(sink) if 2 * length(x.dom.extent) >= _lanes(space, machine)]
    return (
        long[-1]
        if long and sink.op.num_outputs == 1 and space.reduces(sink, space.rows) != space.reduces(sink, space.columns)
        else None
    )


def _is_picked_by_rows(stage: Stored, row: IterVar, column: IterVar) -> bool:
    """Whether each row reads a table where data says, and all columns do so alike."""
    rows, columns = (any(picks_along(x, axis) for x in stage.accesses) for axis in (row, column))
    return rows and not columns and stage.op.reduction is None


class SweepTile:
    """A tile of `height` rows and `width` columns."""

    def __init__(self, plan: Plan, space: Space, sinks: Sequence[Stored], rows: int, machine: Machine) -> None:
        self.plan, self.space, self.sinks, self.rows, self.machine = plan, space, sinks, rows, machine
        self.lanes, self.vectors = _lanes(space, machine), machine.registers // 8
        itemsize, panel = machine.vector_bits // self.lanes // 8, self.lanes * self.vectors
        least = panel if machine.registers > 16 else 3 * panel  # so that the sinks' tiles of registers divide it
        height, width = least, max(_TILE_BYTES // itemsize // least // least, 1) * least
        if space.depth >= _DEEP:
            fits = _DEEP_TILE[0] * space.depth * itemsize <= machine.cache_bytes
            count, batch = length(space.extents[rows]), math.prod(length(space.extents[n]) for n in space.batch)
            turns = ceil_div(batch * ceil_div(count, _DEEP_TILE[0]), machine.threads)
            is_even = turns * machine.threads * min(_DEEP_TILE[0], count) <= _MOST_IDLE * batch * count
            height, width = _DEEP_TILE[0] if fits and (is_even or machine.threads == 1) else least, _DEEP_TILE[1]
        if sinks[0] in space.diagonals:  # whose tiles have whole columns
            width = self.lanes
        self.height = plan.choose(sinks[-1].tensor, "strip", height, [least * n for n in (1, 2, 3, 4)])
        self.width = plan.choose(sinks[-1].tensor, "columns", width, [least * n // 2 for n in (1, 2, 3, 4, 8)])

    def fill(self, members: Sequence[Member], strips: Place, tiles: Place, shared: int) -> None:
        """Schedule all that is inside the members' first `shared` loops."""
        plan, s = self.plan, self.plan.schedule
        of_chain = [x.origin_op.output(0) for x in s.stages if x.attach_stage is s[tiles.tensor]]
        large = take_large_stages(plan, self.space, [*of_chain, *(x.tensor for x in members)])
        sides = {x: self._sides(stage) for x, stage in large.items()}
        if not of_chain and all(x.wide is not None for x in members):  # which take their elements one by one
            sides |= {x: sides[x][::-1] for x, stage in large.items() if _is_picked_by_rows(stage, *sides[x])}
        for tensor in of_chain:
            place, op = self.sinks[0].op.axis.index(self.space.sinks[self.sinks[0]][self.rows][0]), plan[tensor].op
            if op.axis[0].dom is tiles.axis.dom:  # it has one value for each row of each tile
                self._in_vectors(tensor, op.axis[place + 1])
            else:
                sides[tensor] = op.axis[place], op.axis[-1]
        stored = dict(self._store(tensor, *own, tiles) for tensor, own in sides.items())
        narrow = {
            x.tensor: (self._root(x.tensor, x.row), self._root(x.tensor, x.column)) for x in members if x.wide is None
        }
        self._copy_operands(stored | narrow, strips, tiles)
        for tensor, (row, column) in stored.items():
            if plan[tensor].op.reduce_axis:
                self._in_registers(
                    tensor, Member(tensor, column, plan[tensor].op.reduce_axis[-1], row), (self.width, self.height), 0
                )
            else:
                plan[tensor].vectorize(row)
        for member in members:
            self._add_terms(member, shared)

    def _root(self, tensor: Tensor, loop: IterVar) -> IterVar:
        """Find the axis that a loop is a part of."""
        stage = self.plan.schedule[tensor]
        return next(x for x in stage.op.root_axes if x in ancestors(stage.relations, [loop]))

    def _sides(self, stage: Stored) -> tuple[IterVar, IterVar]:
        digits = self.space.large[stage]
        return digits[self.rows][0], digits[self.space.across(self.rows)][0]

    def _store(
        self, tensor: Tensor, row: IterVar, column: IterVar, at: Place
    ) -> tuple[Tensor, tuple[IterVar, IterVar]]:
        """Keep a large stage's tile with its rows last. Return the stage that does, with its axes for the two sides."""
        plan = self.plan
        *others, _, _ = order = sorted(plan[tensor].op.axis, key=lambda x: 2 * (x is row) + (x is column))
        if not are_same(order, plan[tensor].op.axis):
            tensor = rearranged(plan, tensor, order, "local")
        plan[tensor].compute_at(*at)
        column, row = plan[tensor].op.axis[len(others) :]
        return tensor, (row, column)

    def _copy_operands(self, stored: dict[Tensor, tuple[IterVar, IterVar]], strips: Place, tiles: Place) -> None:
        """Transpose the operands whose rows are not neighbours, and close up those whose terms are far apart."""
        plan, uses = self.plan, dict[Tensor, list[tuple[Stored, TensorAccess]]]()
        for stage in (described(plan, x) for x in stored):
            for access in (x for x in stage.accesses if not plan.schedule[x.tensor].position):
                uses.setdefault(access.tensor, []).append((stage, access))
        for tensor, own in uses.items():
            (stage, access), readers = own[0], list({x.tensor: None for x, _ in own})
            row, column = stored[stage.tensor]
            places = {x.dimension_of(stored[reader.tensor][0]) for reader, x in own}
            if any(abs(x.stride(stored[reader.tensor][0])) > 1 for reader, x in own) and len(places - {None}) == 1:
                # One that is read by columns too, or where data says, is needed whole.
                is_whole = None in places or any(is_gathered(x) for _, x in own)
                place = None if is_whole else tiles if access.depends_on(column) else strips
                self._transpose(tensor, next(x for x in places if x is not None), readers, place)
            elif (
                len(own) == 1
                and column.kind is AxisKind.SPATIAL
                and not access.depends_on(row)
                and access.stride(column) == 1
                and any(abs(access.byte_stride(k)) >= _FAR_BYTES for k in stage.op.reduce_axis[-1:])
            ):
                copy = plan.cache_read(tensor, "local", readers, indirect=True)
                plan[copy].compute_at(*tiles)
                plan[copy].vectorize(plan[copy].op.axis[-1])

    def _transpose(self, tensor: Tensor, last: int, readers: list[Tensor], at: Place | None) -> None:
        """Give some readers a copy that has dimension `last` last. One that is attached is turned in registers."""
        plan, scope = self.plan, "local" if at else "global"
        axes = plan[copy := plan.cache_read(tensor, scope, readers, indirect=True)].op.axis
        turned = rearranged(plan, copy, sorted(axes, key=lambda x: x is axes[last]), scope)
        if at is not None:
            plan[turned].compute_at(*at)
            *_, rows, columns = plan[turned].tile(
                plan[turned].op.axis[-2], plan[turned].op.axis[-1], self.lanes, self.lanes
            )
            plan[turned].unroll(rows)
            plan[turned].vectorize(columns)

    def _add_terms(self, member: Member, shared: int) -> None:
        if member.wide is None:
            self._in_vectors(member.tensor, member.row, shared)
            return
        for access in described(self.plan, member.tensor).accesses:
            if abs(access.stride(member.wide)) > 1 and (last := access.dimension_of(member.wide)) is not None:
                self._transpose(access.tensor, last, [member.tensor], None)
        height, length_of_wide = self.height, length(member.wide.dom.extent)
        if member.row.kind is AxisKind.REDUCE:
            member, height = member._replace(row=member.column, column=member.row), self.width
        self._in_registers(member.tensor, member, (height, length_of_wide), shared)

    def _in_vectors(self, tensor: Tensor, row: IterVar, shared: int = 0) -> None:
        """Run a stage's terms outside a few vectors along the rows."""
        stage = self.plan[tensor]
        panels, lanes = stage.split(row, self.lanes * self.vectors)
        loops = [x for x in self.plan.schedule[tensor].leaf_iter_vars[shared:] if x is not lanes]
        stage.reorder(*sorted(loops, key=lambda x: (x.kind is AxisKind.REDUCE, x is panels)), lanes)
        stage.vectorize(lanes)

    def _in_registers(self, tensor: Tensor, member: Member, extents: tuple[int, int], shared: int) -> None:
        """Give a product a tile of registers, with vectors along `wide`. `extents` has the rows' and that axis's."""
        assert member.wide is not None
        stage, count = self.plan[tensor], ceil_div(extents[1], self.lanes)
        vectors = ceil_div(count, ceil_div(count, self.vectors + (count == self.vectors + 1)))
        most = min((self.machine.registers - vectors - 2) // vectors, 12)
        dividing = (n for n in range(most, 0, -1) if extents[0] % n == 0 and 2 * n * vectors >= self.machine.registers)
        panels, lanes = stage.split(member.wide, vectors * self.lanes)
        tiles, rows = stage.split(member.row, next(dividing, most))
        inner = {panels, lanes, tiles, rows, member.column}
        others = [x for x in self.plan.schedule[tensor].leaf_iter_vars[shared:] if x not in inner]
        spatial, terms = ([x for x in others if x.kind is kind] for kind in (AxisKind.SPATIAL, AxisKind.REDUCE))
        stage.reorder(*spatial, panels, tiles, *terms, member.column, rows, lanes)
        stage.unroll(rows)
        stage.vectorize(lanes)
