"""The stages of one kernel of a sweep, and its loops over blocks and tiles, whichever cores it runs on.

for block of rows:                          the *roots* store the results, and share this loop
    for tile of columns, unless masked:     the *members* reduce, and share this one
        the stages *inside*: the large ones, and those that a chain adds

Each axis of these stages has a *place*, which is its value in terms of the kernel's own row, column and batch.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.poly import Poly, integer
from tex.arith.simplify import normalize
from tex.autoschedule.common.graph import Stored, described, live_stages
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.common.sweeps import skip_masked_tiles, take_large_stages
from tex.autoschedule.gpu.sweeps.jobs import Job, Tiling
from tex.dtype import INT32
from tex.te.fallbacks import is_fallback
from tex.te.tensor import PlaceholderOp, Tensor, read_tensor, reads_in
from tex.tir.axis import AxisKind, IterVar
from tex.tir.expr import ONE, ZERO, Expr, ProducerLoad, Var
from tex.tir.indices import with_values

ROW, COLUMN, TILE = (Var(x, INT32) for x in ("row", "column", "tile"))
_HEADS_TOGETHER = 16  # whose operands stay in the L2 cache
Place = tuple[Tensor, IterVar]  # to attach at
Places = dict[Var, Expr]


class Operand(NamedTuple):
    """A tensor that some stages of a kernel read, all at the same `indices`, which are in terms of places."""

    tensor: Tensor
    indices: tuple[Expr, ...]
    readers: list[Tensor]

    def has(self, place: Var) -> bool:
        return any(place in x.variables for x in self.indices)

    def dimension(self, place: Var) -> int:
        return next(n for n, x in enumerate(self.indices) if place in x.variables)


def is_box(indices: Sequence[Expr], moving: Collection[Var]) -> bool:
    """Tell whether each of these variables steps through a dimension of its own, or through none."""
    found = [(var, n) for n, x in enumerate(indices) for var in moving if var in x.variables]
    are_apart = len({var for var, _ in found}) == len({n for _, n in found}) == len(found)
    return are_apart and not any(x.reads for x in indices) and all(Poly.of(indices[n]).slope(x) == 1 for x, n in found)


class Kernel:
    """A job's stages, rewritten for its tiling. Nothing is attached yet."""

    def __init__(self, plan: Plan, job: Job, tiling: Tiling, stages: Sequence[Stored], part: int | None) -> None:
        """Each block takes all the columns, or a `part` of so many. That of a chain is one tile."""
        self.plan, self.job, self.tiling, self.is_split = plan, job, tiling, job.is_chain and part is not None
        self.places: dict[Tensor, Places] = {}
        self.batch = [Var("batch", INT32) for _ in job.batch(job.sinks[0])] + [TILE]
        self.features = [
            Var("feature", INT32) for _ in range(max(len(x.op.root_axes) for x in (*job.sinks, *job.large)))
        ]
        self._facts = Facts().within(COLUMN, ZERO, integer(tiling.columns)) if job.is_chain else Facts()
        sinks = [x.tensor for x in job.sinks]
        for sink in job.sinks:
            axes = *job.batch(sink), job.axis(sink, job.rows), job.axis(sink, job.columns), *job.space.own_axes(sink)
            places = *self.batch[:-1], ROW, COLUMN, *self.features
            self.places[sink.tensor] = {axis.var: x for axis, x in zip(axes, places, strict=False)}
        self.members: list[Tensor] = []
        self.inside: list[Tensor] = []
        if job.is_chain:
            self.roots = self._chain(sinks)
        else:
            self.roots = [self._partial(x, part) for x in sinks]
            self.members = [self._cached(x) for x in self.roots]
        if self.roots == sinks:
            self._take_epilogues(stages)
        live = {x.origin_op for x in live_stages(plan)}
        self.roots, self.members = ([x for x in own if x.op in live] for own in (self.roots, self.members))
        self.large = take_large_stages(plan, job.space, [*self.members, *self.inside])
        self.inside = sorted([*self.inside, *self.large], key=lambda x: plan.schedule.stages.index(plan.schedule[x]))
        self._follow_reads()

    def axis(self, tensor: Tensor, place: Var) -> IterVar | None:
        """Find the axis of a stage that moves with a place."""
        own = self.places[tensor]
        return next((x for x in self.plan[tensor].op.root_axes if place in own.get(x.var, ZERO).variables), None)

    def axes(self, tensor: Tensor, places: Sequence[Var]) -> list[IterVar]:
        return [axis for x in places if (axis := self.axis(tensor, x)) is not None]

    def follow(self, new: Tensor, old: Tensor, skip: int = 0) -> Tensor:
        """Give a stage the places of another, whose spatial axes it has after its first `skip`."""
        pairs = zip(self.plan[new].op.axis[skip:], self.plan[old].op.axis, strict=True)
        self.places[new] = self.places[old] | {a.var: self.places[old].get(b.var, ZERO) for a, b in pairs}
        return new

    def _cached(self, root: Tensor) -> Tensor:
        return self.follow(self.plan.cache_write(root, "local", wide=True), root)

    def _chain(self, sinks: list[Tensor]) -> list[Tensor]:
        plan, s = self.plan, self.plan.schedule
        members = plan.chain(sinks, self.tiling.columns, self.is_split)
        self.inside = [x.origin_op.output(0) for x in s.stages if x.attach_stage is s[members[-1]]]
        for member, sink in zip(members, sinks, strict=True):
            op = plan[self.follow(member, sink, skip=self.is_split)].op
            loops = [*op.axis[: self.is_split], *op.reduce_axis]
            self.places[member] |= {axis.var: x for axis, x in zip(loops, (TILE, COLUMN), strict=False)}
        self.members = [self._cached(x) for x in members if plan[x].op.reduce_axis] if self.is_split else members
        return members if self.is_split else sinks

    def _partial(self, tensor: Tensor, part: int | None) -> Tensor:
        """Give each row its own result, and each part of the columns. Later kernels combine those."""
        plan, places = self.plan, self.places[tensor]
        if self.job.space.reduces(self.job.sinks[0], self.job.rows):
            for place in (ROW, *self.batch[-2::-1]):
                if (axis := self.axis(tensor, place)) is not None and axis.kind is AxisKind.REDUCE:
                    self.places[tensor := plan.rfactor(tensor, axis, 0)] = places
        if part is not None:
            outer, inner = plan[tensor].split(self.axes(tensor, [COLUMN])[0], part)
            self.places[tensor := plan.rfactor(tensor, outer, 0)] = places | {outer.var: TILE, inner.var: COLUMN}
        return tensor

    def _take_epilogues(self, stages: Sequence[Stored]) -> None:
        """Make a root of each elementwise stage that needs only this kernel's results, and what the kernel needs."""
        plan, before, live = self.plan, set(self.job.sinks), {x.origin_op for x in live_stages(self.plan)}
        for stage in reversed(stages):
            before |= {stage} if not before.isdisjoint(stage.readers) else set()
        ready = {x.tensor for x in before - {*self.job.space.large, *self.job.sinks}}
        for stage in (x for x in stages if x.origin in live and x not in before and _is_elementwise(x)):
            if plan.schedule[stage.tensor].bindings:
                continue
            reads = [x for part in stage.expressions for x in reads_in(part)]
            own = [x for x in reads if read_tensor(x) in self.roots]
            others = [read_tensor(x) for x in reads if read_tensor(x) not in self.roots]
            is_ready = all(x in ready or isinstance(x.op, PlaceholderOp) for x in others)
            if own and is_ready and (places := self._places_of_reader(stage, own)) is not None:
                for root in dict.fromkeys(map(read_tensor, own)):
                    plan[plan.recompute(root, [stage.tensor])].compute_inline()
                self.places[stage.tensor] = places
                self.roots.append(stage.tensor)

    def _places_of_reader(self, stage: Stored, reads: Sequence[ProducerLoad]) -> Places | None:
        """Find the places of a stage's axes, if it takes the roots element by element."""
        axes, places = {x.var: x for x in stage.op.axis if x.dom.extent is not ONE}, Places()
        for read in reads:
            pairs = zip(read.indices, self.plan[read_tensor(read)].op.axis, strict=True)
            for index, axis in (x for x in pairs if x[1].dom.extent is not ONE):
                place = self.places[read_tensor(read)][axis.var]
                if not isinstance(index, Var) or index not in axes or axes[index].dom.extent is not axis.dom.extent:
                    return None
                if places.setdefault(index, place) is not place:
                    return None
        return places if len(set(places.values())) == len(axes) else None

    def _follow_reads(self) -> None:
        """Find the places of the stages inside, from their readers'."""
        for reader in (*self.roots, *self.members, *reversed(self.inside)):
            for read in self._reads(reader):
                if (tensor := read_tensor(read)) in self.inside and tensor not in self.places:
                    op = self.plan[tensor].op
                    places = {x.var: at for x, at in zip(op.axis, self.placed(reader, read), strict=True)}
                    terms = self.features if tensor in self.large else [COLUMN]
                    self.places[tensor] = places | {x.var: at for x, at in zip(op.reduce_axis, terms, strict=False)}

    def placed(self, reader: Tensor, read: ProducerLoad) -> tuple[Expr, ...]:
        """Write the indices of a read in terms of places."""
        values = {x.var: ZERO for x in self.plan[reader].op.root_axes if x.dom.extent is ONE} | self.places[reader]
        return tuple(normalize(with_values(x, values), self._facts).expr() for x in read.indices)

    def operands(self, reads: Mapping[Tensor, Sequence[ProducerLoad]] | None = None) -> Iterator[Operand]:
        """Yield the boxes of other tensors that the kernel reads. A stage that reads one at two places has none."""
        found: dict[tuple[Tensor, tuple[int, ...]], Operand] = {}
        for reader, own in (reads or {x: self._reads(x) for x in (*self.inside, *self.members)}).items():
            unplaced = {x.var for x in self.plan[reader].op.root_axes}
            for tensor in dict.fromkeys(x for x in map(read_tensor, own) if x not in self.places):
                indices, *others = (self.placed(reader, x) for x in dict.fromkeys(own) if x.producer is tensor)
                is_placed = not others and all(x.variables.isdisjoint(unplaced) for x in indices)
                if is_placed and is_box(indices, [ROW, COLUMN, *self.features]):
                    key = tensor, (*map(id, indices),)
                    found.setdefault(key, Operand(tensor, indices, [])).readers.append(reader)
        return iter(found.values())

    def _reads(self, tensor: Tensor) -> list[ProducerLoad]:
        return [x for part in described(self.plan, tensor).expressions for x in reads_in(part)]

    def in_blocks(self, root: Tensor) -> tuple[IterVar, IterVar, list[IterVar]]:
        """Make a root's loop over blocks. Return that, the loop over a block's rows, and its features."""
        stage, (row,), features = self.plan[root], self.axes(root, [ROW]), self.axes(root, self.features)
        batch = self.axes(root, [TILE, *self.batch[:-1]])
        units = [x for x in stage.op.axis if x not in {*batch, row, *features}]
        outer, row = stage.split(row, self.tiling.rows)
        blocks = [*batch, *units, outer]
        stage.reorder(*blocks, row, *features)
        counts = [Poly.of(x.dom.extent).value for x in batch]
        if self.job.trend and batch and None not in counts:  # the longest blocks of several heads start together
            count = math.prod(filter(None, counts))
            together = max(x for x in range(1, _HEADS_TOGETHER + 1) if count % x == 0)
            section, head = stage.split(stage.fused([*batch, *units]), together)
            stage.reorder(*(blocks := [section, outer, head]))
        stage.bind(block := stage.fused(blocks), "blockIdx.x")
        if self.job.trend > 0 and root is self.roots[-1]:
            stage.reverse_blocks()
        return block, row, features

    def in_tiles(self, at: Place) -> tuple[Place, dict[Tensor, IterVar | None]]:
        """Attach the members, and make their loop over tiles. Return that, and their loops over its columns."""
        plan, leader = self.plan, self.members[-1]
        columns = {x: self.axis(x, COLUMN) for x in self.members}
        if self.is_split:
            for tensor in (*self.members, *self.inside):
                plan[tensor].compute_at(*at)
            return at, columns
        tiles = plan[leader].op.reduce_axis[0]
        for member in () if self.job.is_chain else self.members:
            stage, batch = plan[member], [x for x in self.axes(member, self.batch) if x.kind is AxisKind.REDUCE]
            (column,) = self.axes(member, [COLUMN])
            tiles, columns[member] = stage.split(column, self.tiling.columns)
            stage.reorder(*batch, tiles, *(x for x in plan.schedule[member].leaf_iter_vars if x not in {*batch, tiles}))
        for member in () if self.job.is_chain else self.members[:-1]:
            plan[member].compute_with(leader, tiles)
        plan[leader].compute_at(*at)
        skip_masked_tiles(plan, self.job.space, self.job.sinks, leader, tiles)
        for tensor in self.large:
            plan[tensor].compute_at(leader, tiles)
        return (leader, tiles), columns


def innermost(plan: Plan, tensor: Tensor, loops: Sequence[IterVar]) -> None:
    """Move some loops inside all the others of a stage."""
    leaves = plan.schedule[tensor].leaf_iter_vars
    order = [*(x for x in leaves if x not in set(loops)), *loops]
    if any(a is not b for a, b in zip(order, leaves, strict=True)):
        plan[tensor].reorder(*order)


def _is_elementwise(stage: Stored) -> bool:
    is_simple = stage.op.reduction is None and stage.op.num_outputs == 1 and stage.tensor.dtype.lanes == 1
    return is_simple and stage.is_whole and not stage.calls_out and not is_fallback(stage.op)
