"""One kernel for a stage and the reductions over its rows, as in a softmax, a norm and their gradients.

A team of threads takes each row. It reads the row into registers once, and makes every pass over it there. A row that
is too long for that, or whose length is symbolic, is read again in each pass, from the cache.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import normalize
from tex.autoschedule.common.graph import Stored, TensorAccess, ceil_div, unplaced_stages
from tex.autoschedule.common.plan import Plan, PlannedStage
from tex.autoschedule.gpu.blocks import THREADS
from tex.autoschedule.gpu.patches import has_reuse
from tex.autoschedule.gpu.reductions import (
    IN_FLIGHT,
    TEAMS,
    Team,
    bind_rows,
    can_share_terms,
    fused_from_inside,
    fused_terms,
    runs_along_terms,
    share_terms,
    team_size,
)
from tex.autoschedule.gpu.strides import (
    aligned_lanes,
    are_foreseen,
    count,
    in_memory_order,
    largest_reads,
    power_of_two,
    size,
)
from tex.base.chips import WARP, Chip
from tex.te.tensor import Tensor
from tex.tir.axis import IterVar
from tex.tir.buffer import product, row_major
from tex.tir.expr import ONE, Expr, FloorDiv, FloorMod, IntImm
from tex.tir.node import are_same

_MOST_MEMBERS = 32
_FEW_VALUES = 32  # of a thread, which leave it registers enough for half of all warps to be resident
_MOST_VALUES, _MOST_IN_A_BLOCK = 96, 40 << 10
_LONG_ROW = 128 << 10  # bytes, which take one multiprocessor longer than another launch would

# Where a tensor's rows lie: for each index of a row, its dimension, and how many elements of that one row has.
Cut = tuple[tuple[int, int], ...]


def _row_of(cut: Cut, indices: Sequence[Expr]) -> list[Expr]:
    return [indices[dimension] // group for dimension, group in cut]


def _columns_of(cut: Cut, indices: Sequence[Expr], shape: Sequence[Expr]) -> tuple[Expr, Expr]:
    """Give an element's place in its row, and the row's length."""
    groups = dict(cut)
    places = [FloorMod(x, ONE * groups[n]) if n in groups else x for n, x in enumerate(indices)]
    extents = [ONE * groups.get(n, x) for n, x in enumerate(shape)]
    return row_major(places, extents), product(extents)


def _are_equal(a: Expr, b: Expr, stage: Stored) -> bool:
    return normalize(a - b, Facts().within_axes(stage.op.root_axes)).value == 0


def _own_indices(stage: Stored) -> list[Expr]:
    return [axis.var for axis in stage.op.axis]


class Rows:
    """A `root` stage, and the producers that can be computed row by row inside it.

    Those are its `statistics`, which have one element for each row, and the elementwise `steps` between them.
    Producers that others read too are left out, unless they are `shared` statistics.
    """

    def __init__(self, root: Stored, cut: Cut, stages: Sequence[Stored], shared: bool = False) -> None:
        self.root, self.cuts = root, {root: cut}
        self.shape = [root.op.shape[n] if group == 1 else root.op.shape[n] // group for n, group in cut]
        for stage in reversed(stages[: stages.index(root)]):
            inside = [x for x in stage.readers if x in self.cuts]
            if not inside or stage.is_result or stage.calls_out or len(self.cuts) > _MOST_MEMBERS:
                continue
            cuts = {self.cut_of(x, reader) for reader in inside for x in self.reads(reader, stage.origin.outputs)}
            if len(cuts) == 1 and (own := cuts.pop()) is not None:
                is_statistic = self._is_statistic(stage, own)
                is_own = len(inside) == len(stage.readers) or (shared and is_statistic)
                if is_own and (stage.op.reduction is None or (is_statistic and _can_be_shared(stage))):
                    self.cuts[stage] = own
        members = [x for x in stages if x in self.cuts and x is not root]
        self.statistics = [x for x in members if self._is_statistic(x, self.cuts[x])]
        self.steps = [x for x in members if x not in self.statistics]
        self.reductions = [x for x in self.statistics if x.op.reduction is not None]
        self.has_whole_rows = not self._is_statistic(root, cut)

    @staticmethod
    def reads(reader: Stored, tensors: Collection[Tensor]) -> list[TensorAccess]:
        return [x for x in reader.accesses if x.tensor in tensors]

    @staticmethod
    def _is_statistic(stage: Stored, cut: Cut) -> bool:
        return all(x is ONE or (n, 1) in cut for n, x in enumerate(stage.op.shape))

    @property
    def passes(self) -> list[Stored]:
        """The stages that go through a row."""
        return [*self.reductions, *self.steps, *([self.root] if self.has_whole_rows else [])]

    @property
    def count(self) -> int:
        cut = self.cuts[self.root]
        return ceil_div(count(self.root, (self.root.op.axis[n] for n, _ in cut)), math.prod(group for _, group in cut))

    @property
    def longest(self) -> Stored:
        return max(self.reductions, key=lambda x: x.num_terms)

    @property
    def length(self) -> int:
        """The iterations of the longest pass through one row."""
        return max(size([self.place_in_row(x)[1]]) for x in self.passes)

    @property
    def itemsize(self) -> int:
        """The bytes of the widest element that it moves in bulk through global memory."""
        made = {x.origin for x in self.cuts}
        moved = [x.tensor for stage in self.passes for x in largest_reads(stage) if x.tensor.op not in made]
        return max((x.dtype.itemsize for x in (*moved, *[self.root.tensor] * self.has_whole_rows)), default=4)

    def cut_of(self, access: TensorAccess, reader: Stored) -> Cut | None:
        """Find where a tensor has its rows, if a read of it keeps to the reader's own."""
        cut, indices = [], [x.expr() for x in access.indices]
        for own, extent in zip(_row_of(self.cuts[reader], _own_indices(reader)), self.shape, strict=True):
            for n, (index, whole) in enumerate(zip(indices, access.tensor.shape, strict=True)):
                group = 1 if _are_equal(whole, extent, reader) else Poly.of(whole // extent).value
                if group and _are_equal(whole, extent * group, reader) and _are_equal(index // group, own, reader):
                    cut.append((n, group))
                    break
        return tuple(cut) if len(dict(cut)) == len(self.shape) else None

    def columns(self, stage: Stored) -> list[IterVar]:
        """List the axes along which a pass goes through its row, in their order."""
        if stage.op.reduce_axis:
            return in_memory_order(stage, stage.op.reduce_axis)
        return [
            axis for n, axis in enumerate(stage.op.axis) if (n, 1) not in self.cuts[stage] and stage.extents[axis] > 1
        ]

    def place_in_row(self, stage: Stored) -> tuple[Expr, Expr]:
        """Give the number of a pass's iteration in its row, and how many those are."""
        if not stage.op.reduce_axis:
            return _columns_of(self.cuts[stage], _own_indices(stage), stage.op.shape)
        extents = [k.dom.extent for k in self.columns(stage)]
        return row_major([k.var - k.dom.min for k in self.columns(stage)], extents), product(extents)

    def cut_in_step(self, reader: Stored, tensor: Tensor) -> Cut | None:
        """Find where a tensor has its rows, if a pass reads just the element of it that is at its own place."""
        access, *others = self.reads(reader, [tensor])
        is_for_all_rows = not any(access.depends_on(reader.op.axis[n]) for n, _ in self.cuts[reader])
        if others or (cut := () if is_for_all_rows else self.cut_of(access, reader)) is None:
            return None
        theirs = _columns_of(cut, [x.expr() for x in access.indices], tensor.shape)
        return cut if all(map(_are_equal, theirs, self.place_in_row(reader), [reader] * 2)) else None


def _can_be_shared(stage: Stored) -> bool:
    return can_share_terms(stage) and not has_reuse(stage)


def _possible_cuts(root: Stored, stages: Sequence[Stored]) -> Iterator[Cut]:
    """Yield the ways in which a stage's reads of smaller stages cut it into rows; and last, into single elements."""
    dimensions: dict[Expr | None, int] = {axis.var: n for n, axis in enumerate(root.op.axis)}
    made = {x.origin for x in stages}

    def part(index: Poly) -> tuple[int, int] | None:
        match index.only_atom:
            case FloorDiv(x, IntImm(_, group)) if x in dimensions:
                whole = Poly.of(root.op.shape[dimensions[x]]).value
                return (dimensions[x], group) if whole and group > 0 and whole % group == 0 else None
            case x:
                return (dimensions[x], 1) if x in dimensions else None

    single = tuple((n, 1) for n, extent in enumerate(root.op.shape) if extent is not ONE)
    for access in (x for x in root.accesses if x.tensor.op in made):
        parts = [part(x) for x, extent in zip(access.indices, access.tensor.shape, strict=True) if extent is not ONE]
        if len(cut := dict(filter(None, parts))) == len(parts) and tuple(sorted(cut.items())) != single:
            yield tuple(sorted(cut.items()))
    yield single


def find_rows(chip: Chip, root: Stored, stages: Sequence[Stored], shared: bool = False) -> Rows | None:
    """Find the rows of a stage, if one kernel for all their passes beats a kernel for each."""
    is_empty = any(Poly.of(x).value == 0 for x in root.op.shape)
    if is_empty or (root.op.reduction is not None and not (shared and _can_be_shared(root))):
        return None
    for cut in dict.fromkeys(_possible_cuts(root, stages)):
        rows = Rows(root, cut, stages, shared)
        if rows.reductions and len(rows.passes) + (root.op.reduction is not None) > 1:
            length, is_along = rows.length * rows.itemsize, runs_along_terms(rows.longest)
            has_many = rows.count >= 0.75 * chip.processors * (1 if is_along else WARP)
            has_known_length = are_foreseen(x for stage in rows.passes for x in rows.columns(stage))
            if has_many or (has_known_length and length * (1 if is_along else WARP) <= _LONG_ROW):
                return rows
    return None


class _Held(NamedTuple):
    """An input whose rows are worth registers, as several passes read them."""

    tensor: Tensor
    cut: Cut
    readers: list[Stored]


def _inputs_to_hold(rows: Rows) -> Iterator[_Held]:
    made = {x for stage in rows.cuts for x in stage.origin.outputs}
    for tensor in dict.fromkeys(x.tensor for stage in rows.passes for x in stage.accesses if x.tensor not in made):
        cuts = {x: rows.cut_in_step(x, tensor) for x in rows.passes if rows.reads(x, [tensor])}
        cut = next((x for x in cuts.values() if x is not None), None)
        if cut or (cut is not None and [*cuts] != [rows.root]):  # all rows share the others, which stay in the cache
            yield _Held(tensor, cut or (), [x for x in cuts if cuts[x] == cut])


def _fit_registers(rows: Rows) -> bool:
    """Whether all passes have one fixed length, and each thread needs only its own elements of each step."""
    lengths = {Poly.of(rows.place_in_row(x)[1]).value for x in rows.passes}
    reads = ((x, reader) for x in rows.steps for reader in x.readers)
    in_step = all(reader in rows.passes and rows.cut_in_step(reader, x.tensor) is not None for x, reader in reads)
    is_plain = all(x.is_whole and x.tensor.dtype.lanes == 1 for x in rows.cuts) and all(
        len(x.op.body) == 1 for x in rows.steps
    )
    return len(lengths) == 1 and all(lengths) and in_step and is_plain


def _team_for(chip: Chip, rows: Rows, is_along: bool, arrays: int) -> Team:
    """Pick the threads of a row, which hold so many `arrays` of it in their registers."""
    longest, length = rows.longest, rows.length
    if not is_along:
        threads = power_of_two(length * max(arrays, 1) / _FEW_VALUES)
        return Team(min(threads, chip.block_threads // WARP), 1, "threadIdx.y")
    bulky = (x for x in rows.passes if _reads_in_bulk(rows, x) or x is longest)
    lanes = min(aligned_lanes(x, rows.columns(x), rows.itemsize) for x in bulky)
    if not are_foreseen(longest.op.reduce_axis):
        return Team(THREADS // 2, lanes)
    lanes = math.gcd(lanes, length) if arrays else lanes
    most_reads = max(_FEW_VALUES // (arrays * lanes), 2) if arrays else 2 * IN_FLIGHT
    return Team(team_size(chip, rows.count, ceil_div(length, lanes), lanes * rows.itemsize, most_reads), lanes)


def _can_hold(rows: Rows, team: Team, arrays: int) -> bool:
    """Whether a team has the registers for a row. Where an axis runs through several, no thread may pass an end."""
    values, is_grouped = rows.length * arrays, any(group > 1 for cut in rows.cuts.values() for _, group in cut)
    has_room = values <= min(_MOST_VALUES * team.threads, _MOST_IN_A_BLOCK // (1 if team.is_along else WARP))
    return arrays > 0 and has_room and not (is_grouped and rows.length % (team.threads * team.lanes))


def schedule_rows(plan: Plan, chip: Chip, rows: Rows) -> None:
    root, held = rows.root, list(_inputs_to_hold(rows)) if _fit_registers(rows) else []
    arrays = max(len(rows.steps) + sum(root in x.readers or not rows.steps for x in held), 1) if held else 0
    is_along = plan.choose(root.tensor, "block_for_each", runs_along_terms(rows.longest), [True, False])
    team = _team_for(chip, rows, is_along, arrays)
    if not (in_registers := plan.choose(root.tensor, "in_registers", _can_hold(rows, team, arrays), [False])):
        for step in rows.steps:
            plan[step.tensor].compute_inline()
        stages = unplaced_stages(plan)
        rows = Rows(next(x for x in stages if x.origin is root.origin), rows.cuts[root], stages)
        team = _team_for(chip, rows, is_along, 0)
    if is_along:
        others = (x for x in TEAMS if not in_registers or _can_hold(rows, team._replace(threads=x), arrays))
        team = team._replace(threads=plan.choose(root.tensor, "threads", team.threads, others))

    stage = plan[root.tensor]
    outer, inner = _cut_loops(stage, rows.cuts[rows.root])
    row = bind_rows(stage, stage.fuse(*outer), team, 1 if is_along else WARP)
    if rows.has_whole_rows:
        turn, lane = team.deal(stage, fused_from_inside(stage, inner))
        stage.unroll(turn if in_registers else stage.split(turn, IN_FLIGHT)[1])
        if lane is not None:
            stage.vectorize(lane)
    attached = [x.tensor for x in rows.statistics]
    if in_registers:
        copies = {plan.cache_read(x.tensor, "local", [y.tensor for y in x.readers], indirect=True): x.cut for x in held}
        copies |= {x.tensor: rows.cuts[x] for x in rows.steps}
        attached += [_in_registers(plan, tensor, cut, team) for tensor, cut in copies.items()]
    for x in rows.reductions:
        if in_registers:
            for loop in team.deal(plan[x.tensor], fused_terms(plan[x.tensor], x)):
                if loop is not None:
                    plan[x.tensor].unroll(loop)
        else:
            share_terms(plan, x, team)
    for tensor in attached:
        plan[tensor].compute_at(root.tensor, row)


def _reads_in_bulk(rows: Rows, stage: Stored) -> bool:
    return any(x.depends_on(axis) for x in largest_reads(stage) for axis in rows.columns(stage))


def _cut_loops(stage: PlannedStage, cut: Cut) -> tuple[list[IterVar], list[IterVar]]:
    """Put the loops over a stage's rows outside those along them, and return both."""
    groups, outer, inner = dict(cut), {}, []
    for n, axis in enumerate(stage.op.axis):
        if groups.get(n) == 1 or axis.dom.extent is ONE:
            outer[n] = axis
        elif n not in groups:
            inner.append(axis)
        else:
            outer[n], rest = stage.split(axis, groups[n])
            inner.append(rest)
    if not are_same([*outer.values(), *inner], stage.leaves):
        stage.reorder(*outer.values(), *inner)
    return list(outer.values()), inner


def _in_registers(plan: Plan, tensor: Tensor, cut: Cut, team: Team) -> Tensor:
    """Store each row as [turn, thread and lane], of which a thread's own elements are a box."""
    stage = plan[tensor]
    stage.split(fused_from_inside(stage, _cut_loops(stage, cut)[1]), team.threads * team.lanes)
    own = plan[plan.cache_write(tensor, "local")]
    plan[tensor].compute_inline()
    own.unroll(own.op.axis[-2])
    own.vectorize(own.op.axis[-1])
    return own.tensor
