"""A schedule: one stage for each operation, and the primitives that add stages."""

from __future__ import annotations

import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING, overload

from tex.base.notebook_hooks import notebook_hook
from tex.errors import ScheduleError, no_attribute, stage_in_code, suggest, user_line
from tex.schedule.analysis.scans import cell_of
from tex.schedule.chains.operations import Chain
from tex.schedule.chains.slabs import Slabs
from tex.schedule.groups import StageGroup, gather
from tex.schedule.hints import redirected_hints
from tex.schedule.hybrid.stage import HybridStage
from tex.schedule.joins import differences, join
from tex.schedule.layouts import StorageLayout
from tex.schedule.leaves import AppliedPrimitive, names
from tex.schedule.lower.inline import Inliner
from tex.schedule.matrices import check_has_matrices, is_regular, matrix_stages, seeing_through
from tex.schedule.pieces import in_pieces
from tex.schedule.rewrites import copy_of, factor_reduction, gather_read, only_read, redirected, write_cache
from tex.schedule.scans import rewrites as scans
from tex.schedule.scans.checkpoints import from_checkpoints
from tex.schedule.scans.chunks import Replacement, in_chunks, why_not_in_chunks
from tex.schedule.scans.paces import Pace, find_pace
from tex.schedule.scans.updates import Update, as_update
from tex.schedule.stage import HostLoop, Stage
from tex.schedule.tensor_cores import whole_numbers
from tex.schedule.weighted_sums import factored
from tex.schedule.wide_sums import with_wide_sums
from tex.schedule.winograd import TRANSFORMS, as_convolution, winograd
from tex.te.fallbacks import is_not_finite, peak_of
from tex.te.hybrid.op import HybridOp
from tex.te.moved_axes import Move
from tex.te.opaque import OpaqueOp
from tex.te.recurrence import ScanOp
from tex.te.stops import stops_gradient
from tex.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first
from tex.tir.axis import AxisKind, IterVar
from tex.tir.buffer import checked_scope
from tex.tir.expr import Cast, Div, Expr, ProducerLoad, Rolled
from tex.tir.indices import as_list
from tex.tir.node import find
from tex.tir.queries.conditions import disjoin

TensorsOrOps = Operation | Tensor | Sequence[Operation | Tensor]  # an operation stands for its tensors


def _operation(value: object) -> Operation:
    if isinstance(value, Tensor):
        return value.op
    if isinstance(value, Operation):
        return value
    raise ScheduleError(f"expected a tensor or its operation, not {value!r}", fix="pass what te.compute returned")


def create_schedule(ops: TensorsOrOps) -> Schedule:
    """Make the default schedule, which computes each tensor in turn, with one loop for each axis.

    Args:
        ops: the output, as a tensor or its `op`, or a list of them. The schedule has all that they need.
    """
    return Schedule(map(_operation, as_list(ops)))


class Schedule:
    """The stages of a program: `s[T]` is that of tensor `T`, and `s["T.shared"]` finds one by its name.

    A rewrite gives a stage a new `op`, but every body goes on reading the tensors of the stages' `origin_op`s.
    """

    def __init__(self, outputs: Iterable[Operation]) -> None:
        self.outputs = list(outputs)
        self._stages: list[Stage] = []
        self.stage_map: dict[Operation, Stage] = {}
        self._peaks: dict[Tensor, Tensor] = {}  # the largest magnitude of each tensor that a stage has asked about
        for op in producers_first(self.outputs):
            self._insert(len(self._stages), (HybridStage if isinstance(op, HybridOp) else Stage)(op), None)
            if stops_gradient(op) and op not in self.outputs:
                self[op].compute_inline()

    @property
    def stages(self) -> list[Stage]:
        """All stages, with producers before their consumers."""
        return list(self._stages)

    def __getitem__(self, k: Operation | Tensor | str) -> Stage:
        if isinstance(k, str):
            return self._named(k)
        op = _operation(k)
        if op not in self.stage_map:
            raise ScheduleError(
                f"{op.name} is not part of this schedule",
                why=f"the schedule computes {', '.join(x.name for x in self.outputs)}, which can do without it",
                fix=f"pass {op.name}.op to te.create_schedule too; if it was declared anew, create the schedule anew",
                kind="not-in-schedule",
            )
        return self.stage_map[op]

    def _named(self, name: str) -> Stage:
        """Find a stage by the name that messages and printed loops give it, or one of its results."""
        found = [x for x in self._stages if name in (x.name, *(result.name for result in x.origin_op.outputs))]
        if len(found) == 1:
            return found[0]
        fix = "pass the tensor itself, as te.compute, cache_read or cache_write returned it"
        if found:
            raise ScheduleError(f"{len(found)} stages are named {name!r}", fix=fix)
        fix = f"{fix}; or for its name, {suggest(name, (x.name for x in self._stages))}"
        raise ScheduleError(f"no stage is named {name!r}", fix=fix, kind="not-in-schedule")

    def __repr__(self) -> str:
        return f"schedule({', '.join(stage.name for stage in self._stages)})"

    _repr_html_ = notebook_hook("schedules:picture_html")

    if not TYPE_CHECKING:  # which would then accept any attribute

        def __getattr__(self, name):
            raise no_attribute(self, name)

    def layout_of(self, tensor: Tensor) -> StorageLayout | None:
        return self.stage_map[tensor.op].layout if tensor.op in self.stage_map else None

    def normalize(self) -> Schedule:
        """Return the schedule itself: TVM needs this step before it infers bounds, and tex does not."""
        return self

    def create_group(self, outputs: TensorsOrOps, inputs: TensorsOrOps, include_inputs: bool = False) -> StageGroup:
        """Group the stages on the ways from some tensors to others, so that one `compute_at` places them all.

        Args:
            outputs: the tensors where the ways end.
            inputs: the tensors where they start.
            include_inputs: whether the stages of `inputs` belong to the group.
        """
        sources, wanted = ({self[x] for x in as_list(tensors)} for tensors in (inputs, outputs))
        reached = set(sources)
        for stage in self._stages:
            if any(self[x] in reached for x in stage.op.input_tensors):
                reached.add(stage)
        for stage in reversed(self._stages):
            if stage in wanted and stage not in sources:
                wanted.update(self[x] for x in stage.op.input_tensors)
        return gather((reached & wanted) - (set() if include_inputs else sources), self._stages)

    def cache_read(self, tensor: Tensor, scope: str, readers: TensorsOrOps, *, indirect: bool = False) -> Tensor:
        """Add a stage that copies a tensor for some of its readers, and return the copy.

        Args:
            tensor: what to copy.
            scope: the memory of the copy: "global", "shared" or "local".
            readers: the tensors that read the copy from now on.
            indirect: whether they also take the copy where they read the tensor through inlined stages.
        """
        tensor = self[tensor].origin_op.output(getattr(tensor, "value_index", 0))
        cache = Stage(copy_of(tensor, f"{tensor.name}.{checked_scope(scope)}"), checked_scope(scope))
        self._stand_in({tensor: cache.op.output(0)}, cache, readers, indirect, "cache")
        return cache.op.output(0)

    def recompute(self, tensor: Tensor, readers: TensorsOrOps) -> Tensor:
        """Add a stage that computes a tensor once more for some of its readers, and return its result.

        Each of the two can then be attached to its own readers, so that neither is stored whole.

        Args:
            tensor: what to compute again.
            readers: the tensors that read the new stage from now on, also where they read through inlined stages.
        """
        source = self[tensor]
        if isinstance(source.op, ScanOp):
            twin = self._twin_of_scan(source, source.op)
        else:
            op = self._compute_op(source, "recompute")
            twin = Stage(op.with_body(op.body))
        twin.op.name, twin.sums_in_blocks = f"{source.name}.again", source.sums_in_blocks
        pairs = zip(source.origin_op.outputs, twin.op.outputs, strict=True)
        self._stand_in(dict(pairs), twin, readers, True, "recompute")
        return twin.op.output(getattr(tensor, "value_index", 0))

    def _twin_of_scan(self, source: Stage, scan: ScanOp) -> Stage:
        """Add a copy of each stage of a scan's cell, and make the stage of a second scan of those."""
        twins, again = scans.twin_of(scan, cell_of(scan, self._stages), source.name)
        for stage, op in twins.items():
            self._insert(self._stages.index(source), twin := Stage(op), stage.group)
            twin.is_inlined, twin.sums_in_blocks = stage.is_inlined, stage.sums_in_blocks
        return Stage(again)

    def pace_of(self, stage: Stage, tensor: Tensor) -> Pace:
        """Find how a stage goes through the rows of a scan, and rewrite it if it reads some fixed row."""
        scan, op = self[tensor].op, self._compute_op(stage, "follow a scan with")
        if not isinstance(scan, ScanOp):
            raise ScheduleError(
                f"{stage.name} can follow only a scan, not {scan!r}", fix="pass what te.scan returned", kind="bad-scan"
            )
        expanded, between = self._expanded(op, ()), {self[scan]}
        if not (reads_it := any(x.op is scan for x in expanded.input_tensors)):
            for other in self._stages:  # which may read it for the stage, and are then to be attached inside its steps
                between |= {other} if any(self[x] in between for x in other.op.input_tensors) else set()
            expanded = self._expanded(op, between)
        pace = find_pace(expanded, scan)
        if not isinstance(pace, str) and pace.op is not expanded and not reads_it:
            pace = "it reads a fixed row, and only through a stage that is not inlined"
        if not isinstance(pace, str) and pace.axis not in set(op.root_axes) and stage.history:
            pace = "it reads a fixed row, so follow must come before its other primitives"
        if isinstance(pace, str):
            fix = f"let it read a copy, made with s.cache_read({scan.name}, scope, readers), and let that follow"
            raise ScheduleError(f"{stage.name} cannot follow {scan.name}", why=pace, fix=fix, kind="bad-scan")
        if pace.axis not in set(op.root_axes):
            stage.restart(pace.op)
        if pace.op is not expanded:
            stage.op, self.stage_map[pace.op] = pace.op, stage
        return pace

    def _expanded(self, op: ComputeOp, also: Container[Stage]) -> ComputeOp:
        expand = Inliner(self._stages, lambda _, x: x, also)
        return op.with_body([expand(op, part) for part in op.body])

    def _stand_in(
        self, moves: dict[Tensor, Tensor], new: Stage, readers: TensorsOrOps, indirect: bool, verb: str
    ) -> None:
        """Add a stage whose results some readers take in place of those of another."""
        tensor, stages = next(iter(moves)), [self[reader] for reader in as_list(readers)]
        between = self._inlined_between(moves, stages) if indirect else []
        for reader in stages:
            if not any(x in moves or self[x] in between for x in reader.op.input_tensors):
                actual = [stage.name for stage in self._stages if tensor in stage.op.input_tensors]
                raise ScheduleError(
                    f"cannot {verb} {tensor.name} for {reader.name}, which does not read it",
                    why=f"{reader.name} reads {', '.join(x.name for x in reader.op.input_tensors) or 'nothing'}",
                    fix=f"give a stage that reads {tensor.name} itself: {', '.join(actual) or 'there is none'}",
                )
        twins = {}
        for stage in between:  # whose other readers keep the tensor itself
            twins[stage] = Stage(self._redirected(stage, moves))
            twins[stage].compute_inline()
            moves.update(zip(stage.origin_op.outputs, twins[stage].op.outputs, strict=True))
        rewritten = {reader: self._redirected(reader, moves) for reader in stages}
        for stage, added in {self[tensor]: new, **twins}.items():
            self._insert(self._stages.index(stage) + 1, added, stage.group)
        for reader, op in rewritten.items():
            reader.op, self.stage_map[op] = op, reader

    def _inlined_between(self, tensors: Iterable[Tensor], readers: Sequence[Stage]) -> list[Stage]:
        """List the inlined stages through which these read some tensors, producers first."""
        needed, reached = {x for reader in readers for x in reader.op.input_tensors}, set(tensors)
        for stage in reversed(self._stages):
            if stage.is_inlined and not needed.isdisjoint(stage.origin_op.outputs):
                needed.update(stage.op.input_tensors)
        found = []
        for stage in (x for x in self._stages if x.is_inlined and not needed.isdisjoint(x.origin_op.outputs)):
            if not reached.isdisjoint(stage.op.input_tensors):
                reached.update(stage.origin_op.outputs)
                found.append(stage)
        return found

    def as_input(self, tensor: Tensor) -> Tensor:
        """Make the readers of `tensor` read a new placeholder, for a caller who has computed it beforehand."""
        source = self[tensor]
        given = PlaceholderOp(tensor.name, tensor.shape, tensor.dtype)
        self._insert(0, Stage(given), None)
        for reader in (x for x in self._stages if x is not source and tensor in x.op.input_tensors):
            reader.op = self._redirected(reader, {tensor: given.output(0)})
            self.stage_map[reader.op] = reader
        for stage in self._stages:
            stage.hints = redirected_hints(stage.hints, tensor, given.output(0))
        needed = {self[op] for op in self.outputs}
        for stage in (x for x in reversed(self._stages) if x in needed):
            needed.update(self[x] for x in stage.input_tensors)
        self._stages = [stage for stage in self._stages if stage in needed]
        return given.output(0)

    def _redirected(self, reader: Stage, moves: Mapping[Tensor, Tensor]) -> Operation:
        if isinstance(reader.op, OpaqueOp):
            return reduce(lambda op, old: op.redirected(old, moves[old]), moves, reader.op)
        return redirected(self._compute_op(reader, "cache_read for", may_be_rolled=True), moves)

    @overload
    def cache_write(self, tensor: Tensor, scope: str, *, wide: bool = ...) -> Tensor: ...
    @overload
    def cache_write(self, tensor: Sequence[Tensor], scope: str, *, wide: bool = ...) -> list[Tensor]: ...
    def cache_write(self, tensor: TensorsOrOps, scope: str, *, wide: bool = False) -> Tensor | list[Tensor]:
        """Move the computation of a tensor to a new stage, which its own stage then copies, and return the new tensor.

        The cache has one dimension for each spatial loop that the stage has now. That of a scan is a scan.

        Args:
            tensor: the tensor; or a list of the results of one operation, which gives a list.
            scope: the memory of the cache: "global", "shared" or "local".
            wide: whether the cache of a sum of halves holds float32, which the copy rounds.
        """
        scope, tensors = checked_scope(scope), as_list(tensor)
        if len({self[x] for x in tensors}) != 1:
            raise ScheduleError(
                "cache_write takes the outputs of exactly one operation", fix="call it once for each operation"
            )
        stage = self[tensors[0]]
        cache: Operation
        if isinstance(stage.op, ScanOp):
            cache, copy = scans.write_cache(stage.op, f"{stage.name}.{scope}")
        else:
            op = self._compute_op(stage, "cache_write")
            cache, copy = write_cache(stage, with_wide_sums(op) if wide else op, f"{stage.name}.{scope}")
            if cache.reduction is not None:
                copy.move = Move(
                    stage.name,
                    f"cache_write moved its reduction to {cache.name}, at {user_line()}",
                    f"use {stage_in_code(cache.name)}.op.reduce_axis, with the tensor that cache_write returned",
                )
        advice = (
            f"the computation moved to {cache.name}, so use {stage_in_code(cache.name)}.op.axis and .op.reduce_axis"
        )
        self._divide(stage, Stage(cache, scope), copy, "cache_write", advice)
        outputs = [cache.output(getattr(x, "value_index", 0)) for x in tensors]
        return outputs if isinstance(tensor, list | tuple) else outputs[0]

    def compute_together(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Move the computation of several tensors to one new stage, and return its results, which their stages copy.

        The new stage has one nest of loops, so what several of them read is read once.

        Args:
            tensors: tensors of one shape, none of which needs another. If one is a reduction, all must be, over ranges
                of the same extents and under the same condition.
        """
        stages = list(dict.fromkeys(self[x] for x in as_list(tensors)))
        ops = [with_wide_sums(self._compute_op(stage, "compute_together")) for stage in stages]
        if why := self.why_apart(stages):
            raise ScheduleError(
                f"cannot compute {', '.join(x.name for x in stages) or 'nothing'} together",
                why=why,
                fix="keep them as separate stages, or give only ones that are alike and independent",
            )
        joined, copies = join(ops, [stage.origin_op for stage in stages], f"{stages[0].name}.joined")
        self._insert(0, new := Stage(joined), stages[0].group)
        new.sums_in_blocks = any(stage.sums_in_blocks for stage in stages)
        for stage, copy in zip(stages, copies, strict=True):
            self._restart(stage, copy, "compute_together", f"the computation moved to {joined.name}")
        self._stages = self._producers_first(self._stages[1:])
        return list(joined.outputs)

    def why_apart(self, stages: Sequence[Stage]) -> str:
        """Say why these stages cannot be computed together, or nothing if they can."""
        for stage in stages:
            if needed := [x for x in self._awaited(stage) if x in stages and x is not stage]:
                return f"{stage.name} needs {needed[0].name}"
        return differences([self._compute_op(stage, "compute_together") for stage in stages])

    def _awaited(self, stage: Stage) -> list[Stage]:
        """List what must end before a stage can start. One that shares loops ends only with the others."""
        heads = {x: x.leader.stage for x in self._stages if x.leader}
        found = dict.fromkeys(self._producers_first([stage])[:-1])
        while True:
            reached = {heads.get(x, x) for x in found}
            if not (more := [x for x in self._stages if heads.get(x, x) in reached and x not in found]):
                return list(found)
            found |= dict.fromkeys(self._producers_first(more))

    def test_for_non_finite(self, tensors: Sequence[Tensor], reader: Stage) -> Expr:
        """Add stages that search some tensors, and make the condition that one has an infinity or a NaN."""
        for tensor in tensors:
            if reader in self._producers_first([self[tensor]]):
                raise ScheduleError(
                    f"{reader.name} cannot wait for a test of {tensor.name}, which needs it",
                    fix="test one of its inputs instead",
                )
        floats = [self[x].origin_op.output(getattr(x, "value_index", 0)) for x in tensors]
        floats = [x for x in floats if x.dtype.is_float]
        for tensor in (x for x in floats if x not in self._peaks):
            self._insert(self._stages.index(reader), stage := Stage(peak_of(tensor, self._is_divisor(tensor))), None)
            self._peaks[tensor] = stage.op.output(0)
        return disjoin(is_not_finite(self._peaks[x]()) for x in floats)

    def _is_divisor(self, tensor: Tensor) -> bool:
        readers = {self[tensor]}  # and the inlined stages that pass it on
        for stage in (x for x in self._stages if any(self[y] in readers for y in x.op.input_tensors)):
            readers |= {stage} if stage.is_inlined else set()
            rules = self._expanded(stage.op, ()).body if isinstance(stage.op, ComputeOp) else ()
            divisors = (x.b.value if isinstance(x.b, Cast) else x.b for rule in rules for x in find(rule, Div))
            if any(isinstance(x, ProducerLoad) and x.producer is tensor for x in divisors):
                return True
        return False

    def sort_stages(self) -> None:
        self._stages = self._producers_first(self._stages)

    def _producers_first(self, stages: Sequence[Stage]) -> list[Stage]:
        """List these stages and all that they need, as nearly in their own order as can be."""
        order: dict[Stage, None] = {}
        stack = [(stage, False) for stage in reversed(stages)]
        while stack:
            stage, is_expanded = stack.pop()
            if is_expanded:
                order[stage] = None
            elif stage not in order:
                stack += [(stage, True), *((self[x], False) for x in reversed(stage.input_tensors))]
        return list(order)

    def rfactor(self, tensor: Tensor, axis: IterVar, factor_axis: int = 0) -> Tensor:
        """Split a reduction into partial results and their reduction, and return the partial results.

        A reduction with several results gives a list.

        Args:
            tensor: the result of the reduction.
            axis: a reduce loop. It becomes a spatial axis of the partial results, where it may run in parallel.
            factor_axis: the dimension of the partial results that it becomes.
        """
        stage = self[tensor]
        op = self._compute_op(stage, "rfactor")
        stage.place_of(axis, "rfactor")
        if axis.kind is not AxisKind.REDUCE:
            raise ScheduleError(
                f"cannot rfactor {axis.name} of {stage.name}: it is not a reduce axis",
                fix=f"give one of {stage_in_code(stage.name)}.op.reduce_axis, or a part of one; "
                "a spatial axis needs no rfactor",
                kind="not-a-reduce-axis",
            )
        rank = len(op.axis) + 1
        if not hasattr(factor_axis, "__index__") or not -rank <= operator.index(factor_axis) < rank:
            raise ScheduleError(
                f"factor_axis must be from {-rank} to {rank - 1}, not {factor_axis!r}",
                fix="leave it out, to make that axis the first",
            )
        partial, total = factor_reduction(stage, with_wide_sums(op), axis, operator.index(factor_axis) % rank)
        _note_rfactor(axis, {partial.name: partial, stage.name: total})
        advice = (
            f"use {stage_in_code(stage.name)}.op.axis and .op.reduce_axis, or those of {stage_in_code(partial.name)}"
        )
        self._divide(stage, Stage(partial), total, "rfactor", advice)
        if partial.num_outputs > 1:  # which no type can tell from `tensor`, one of the results
            return list(partial.outputs)  # type: ignore[return-value]
        return partial.output(0)

    def chain(self, tensors: Sequence[Tensor], factor: int, split: bool = False) -> list[Tensor]:
        """Fuse a reduction with those that need its result, into one pass over tiles of their terms.

        Each tensor's reduction moves to a new stage, and those are returned. They share their first loop, which counts
        the tiles, with the last for their leader. Attach what makes the terms to that loop. A sum whose terms use the
        unfinished first result is corrected as that changes, by a factor which is derived and proved, or refused.

        Args:
            tensors: reductions over ranges of one extent, such as a row's maximum and two sums of `exp(x - maximum)`.
            factor: how many terms a tile has.
            split: whether each tile has results of its own, which are combined afterwards, so that tiles may run in
                parallel. Otherwise the results *roll* from each tile to the next.
        """
        stages = sorted({self[x] for x in as_list(tensors)}, key=self._stages.index)
        for stage in stages:
            self._compute_op(stage, "chain")
        chain = Chain(stages, self._stages, factor, bool(split))
        added = {op: Stage(op) for op in (*chain.in_tiles, *chain.members.values(), *chain.others)}
        leader = added[chain.members[self[as_list(tensors)[-1]]]]
        for stage in added.values():
            self._insert(len(self._stages), stage, stages[-1].group)
        for stage, op in chain.members.items():
            tiles = added[op].op.axis[0] if split else added[op].op.reduce_axis[0]
            added[op].reorder(tiles, *(x for x in added[op].leaf_iter_vars if x is not tiles))
            added[op].sums_in_blocks = stage.sums_in_blocks
            self._restart(stage, chain.finishes[stage], "chain", f"the reduction moved to {op.name}")
        for op in chain.in_tiles:
            added[op].compute_at(leader, leader.leaf_iter_vars[0])
            added[op].is_running = op is chain.running
        for op in (x for x in chain.members.values() if added[x] is not leader):
            added[op].compute_with(leader, leader.leaf_iter_vars[0])
        self.sort_stages()
        return [chain.members[self[x]].output(0) for x in as_list(tensors)]

    def in_chunks(self, tensor: Tensor, factor: int) -> list[Tensor]:
        """Cut the steps of a scan into chunks that can run in parallel, and return the three scans that replace it.

        The first finds what each chunk does to the state, and the second where each starts. The third takes the steps
        of all chunks side by side: its second dimension counts them. The tensor's own stage then copies that, and is
        inlined unless it is an output. Floats round otherwise than step by step, as in a sum that is split.

        Args:
            tensor: the result of a scan with one state and one first row, whose update is `a * state[t - 1] + b`.
            factor: how many steps a chunk has.
        """
        scan, update = self._update_of(stage := self[tensor], factor, "in_chunks")
        if why := why_not_in_chunks(update):
            raise ScheduleError(
                f"in_chunks does not apply to {stage.name}",
                why=why,
                fix="take its steps in order, as carry_along does",
                kind="bad-scan",
            )
        return self._replace_scan(stage, scan, in_chunks(scan, update, factor, stage.name), "in_chunks")

    def checkpoint(self, tensor: Tensor, factor: int, offset: int = 0) -> list[Tensor]:
        """Keep one in so many rows of a scan, for readers that go backwards, and return the two scans that replace it.

        The first has the rows that are kept. The second takes the steps of the chunks between those, side by side: its
        second dimension counts them from the last row. A cache of it can then hold one chunk at a time. The tensor's
        own stage copies that scan, and is inlined unless it is an output.

        Args:
            tensor: the result of a scan with one state and one first row, in which each element steps by itself.
            factor: how many rows a chunk has.
            offset: how many of the last rows make a shorter chunk, for readers that start before those.
        """
        scan, update = self._update_of(stage := self[tensor], factor, "checkpoint")
        if not isinstance(offset, int) or offset not in range(factor):
            raise ScheduleError(
                f"the offset of checkpoints must be from 0 to {factor - 1}, not {offset!r}",
                fix="give a number below the factor, or leave it out",
            )
        return self._replace_scan(stage, scan, from_checkpoints(scan, update, factor, offset, stage.name), "checkpoint")

    def _update_of(self, stage: Stage, factor: object, primitive: str) -> tuple[ScanOp, Update]:
        if not isinstance(scan := stage.op, ScanOp):
            raise ScheduleError(
                f"{primitive} applies only to a scan, not to {scan!r}",
                fix="pass what te.scan returned",
                kind="bad-scan",
            )
        if not isinstance(factor, int) or factor < 2:
            raise ScheduleError(
                f"a chunk has a whole number of steps, and at least 2, not {factor!r}", fix="give a factor such as 64"
            )
        cell = [x for x in cell_of(scan, self._stages) if x.origin_op.output(0) not in scan.init]
        update = as_update(scan, self._expanded(self._compute_op(self[scan.update[0]], primitive), cell))
        if isinstance(update, str):
            raise ScheduleError(
                f"{primitive} does not apply to {stage.name}", why=update, fix="leave this scan whole", kind="bad-scan"
            )
        return scan, update

    def _replace_scan(self, stage: Stage, scan: ScanOp, new: Replacement, primitive: str) -> list[Tensor]:
        cell = [x for x in cell_of(scan, self._stages) if x.origin_op.output(0) not in scan.init]
        for op in (x for x in producers_first([new.scans[-1].op]) if x not in self.stage_map):
            self._insert(self._stages.index(stage), Stage(op), stage.group)
        self._restart(stage, new.copy, primitive, f"the steps moved to the scans that {primitive} returned")
        stage.attachment, stage.is_inlined = None, stage.origin_op not in self.outputs
        self._stages = [x for x in self._stages if x not in cell]
        return new.scans

    def in_slabs(self, tensor: Tensor, axis: IterVar, factor: int, through: Sequence[Tensor]) -> list[Tensor]:
        """Compute a tensor some rows at a time, in a loop on the host, and return the tensors of the new stages.

        Each holds one slab of a stage, and may be a kernel of its own. The last is that of `tensor`, whose stage then
        copies it. That stage's first loop counts the slabs, and must stay as it is.

        Args:
            tensor: what to compute.
            axis: the one of its `op.axis` that counts the rows.
            factor: how many rows a slab has.
            through: stages before it of which each row needs just the same row, and which are then not stored whole.
        """
        stage, (size,) = self[tensor], whole_numbers([factor], 1, "the factor of in_slabs")
        op = self._compute_op(stage, "in_slabs")
        if not any(x is axis for x in op.axis) or stage.relations or stage.is_inlined:
            why = f"that takes one of {stage_in_code(stage.name)}.op.axis, before the stage is split, fused or inlined"
            raise ScheduleError(
                f"cannot compute {stage.name} in slabs",
                why=why,
                fix="call in_slabs before the stage's other primitives",
                kind="bad-schedule",
            )
        sources = [self[x] for x in as_list(through)]
        for source in sources:
            self._compute_op(source, "in_slabs")
        slabs = Slabs(stage, axis, size, sources, self._stages)
        made = self._replace(stage, slabs.made, slabs.rest, "in_slabs")
        number, _ = stage.split(axis, size)
        stage.reorder(number, *(x for x in stage.leaf_iter_vars if x is not number))
        stage.host_loop = HostLoop(number, slabs.number, user_line())
        return made

    def reindex(self, tensor: Tensor, reader: Tensor) -> Tensor:
        """Add a stage that gathers what a reader reads, indexed by the reader's axes as in im2col, and return it.

        Args:
            tensor: what is read.
            reader: a tensor that reads it in just one place.
        """
        source, stage = self[tensor], self[reader]
        op, tensor = self._compute_op(stage, "reindex for"), source.origin_op.output(getattr(tensor, "value_index", 0))
        if (read := only_read(op, tensor)) is None:
            raise ScheduleError(
                f"cannot reindex {tensor.name} for {stage.name}",
                why=f"{stage.name} must read it in just one place, within fixed limits and with no need of a guard",
                fix="use cache_read, which keeps the tensor's own indices",
            )
        copy, stage.op = gather_read(op, read, f"{tensor.name}.gathered")
        self._insert(self._stages.index(stage), Stage(copy), stage.group)
        self.stage_map[stage.op] = stage
        return copy.output(0)

    def as_matrices(
        self,
        tensor: Tensor,
        rows: IterVar,
        columns: IterVar,
        terms: IterVar,
        transposed: Sequence[bool] = (False, False),
    ) -> list[Tensor]:
        """Write a reduction as a product of two matrices, and return the tensors of the four new stages.

        They are `left[i, k]`, `right[k, j]`, their `sums[i, j]`, and those in the tensor's own type, which its stage
        then copies. The other spatial loops are dimensions before those. An operand is any part of the term, with the
        inlined stages written out, and the reducer need not be a sum. The sums of halves are float32.

        Args:
            tensor: the result of the reduction.
            rows: the loop that the left operand depends on, and the right one does not. Fuse several axes first.
            columns: likewise for the right operand.
            terms: the only reduce loop.
            transposed: for each operand, whether its last two dimensions change places.
        """
        stage, loops = self[tensor], (rows, columns, terms)
        stage.places_of(loops, "make matrices along")
        check_has_matrices(stage, op := self._compute_op(stage, "make matrices of"), loops)
        if not isinstance(transposed, list | tuple) or len(transposed) != 2:
            raise ScheduleError(
                f"transposed needs a bool for each operand, not {transposed!r}",
                fix="write, for example, transposed=(False, True)",
                kind="wrong-type",
            )
        op = seeing_through(op, [x for x in self._stages if x.is_inlined])
        made, rest = matrix_stages(stage, op, loops, transposed)
        tensors = self._replace(stage, made, rest, "as_matrices")
        self[tensors[2]].sums_in_blocks = stage.sums_in_blocks
        return tensors

    def factor_out(self, tensor: Tensor) -> Tensor:
        """Move the sum of just what varies from term to term to a new stage, and return that. It is at least float32.

        The tensor's own stage then applies the factors, the divisors and the conditions that all terms share.

        Args:
            tensor: a sum of floats. Its inlined stages are written out.
        """
        stage = self[tensor]
        op = seeing_through(self._compute_op(stage, "factor_out"), [x for x in self._stages if x.is_inlined])
        if not is_regular(op) or (found := factored(op, f"{stage.name}.sums")) is None:
            why = "it is no sum of floats that is sure to have terms, or a shared condition guards their reads"
            raise ScheduleError(
                f"cannot factor {stage.name}", why=why, fix="leave out factor_out for it", kind="bad-schedule"
            )
        rest = op.with_body([found[1].astype(tensor.dtype)])
        return self._replace(stage, found[:1], rest, "factor_out")[0]

    def in_pieces(self, tensor: Tensor, left: Tensor, right: Tensor) -> list[Tensor]:
        """Write a float32 product of matrices as several of bfloat16, for tensor cores, and return the new tensors.

        Each number is cut into pieces that add up to it exactly. The new stages are the pieces of `left` and of
        `right`; for each of those that is no operand itself, the operand's pieces; their product; and the plain
        product, which is computed only for the results that are huge or not finite.

        Args:
            tensor: the sums that `as_matrices` returned.
            left: the left operand; or, if that only copies a tensor's elements, as windows do, that tensor.
            right: likewise for the right operand.
        """
        stage = self[tensor]
        rules = {x.origin_op: x.op for x in self._stages}
        made, rest = in_pieces(self._compute_op(stage, "make pieces of"), stage.name, (left, right), rules)
        return self._replace(stage, made, rest, "in_pieces")

    def winograd(self, tensor: Tensor, tile_size: int = 4, guarded: bool = False) -> list[Tensor]:
        """Compute a 3 × 3 convolution by Winograd's algorithm, and return the tensors of the nine new stages.

        Args:
            tensor: the result of the convolution.
            tile_size: the side of a tile of the result, 2 or 4. Larger tiles multiply less and round more.
            guarded: whether eight stages come before those, which find outliers and sum around them the plain way.
        """
        stage = self[tensor]
        op = self._compute_op(stage, "winograd")
        if not isinstance(tile_size, int) or tile_size not in TRANSFORMS:
            raise ScheduleError(
                f"Winograd's tiles are of size 2 or 4, not {tile_size!r}", fix="pass tile_size=2 or tile_size=4"
            )
        if (convolution := as_convolution(op)) is None:
            raise ScheduleError(
                f"{stage.name} is not a convolution that Winograd's algorithm computes",
                why="that sums floats like X[c, y + dy, x + dx] * W[f, c, dy, dx] over c and 3 × 3 taps, in any layout",
                fix="pass the convolution's own sum, or schedule it without winograd",
            )
        return self._replace(stage, *winograd(op, convolution, tile_size, stage.name, bool(guarded)), "winograd")

    def _replace(self, stage: Stage, made: Sequence[Operation], rest: ComputeOp, primitive: str) -> list[Tensor]:
        """Hand a stage's reduction to new stages before it, and return their tensors."""
        for part in made[:-1]:
            self._insert(self._stages.index(stage), Stage(part), stage.group)
        advice = f"the sum moved to the stages that {primitive} returned"
        self._divide(stage, Stage(made[-1]), rest, primitive, advice)
        return [part.output(0) for part in made]

    def _compute_op(self, stage: Stage, primitive: str, may_be_rolled: bool = False) -> ComputeOp:
        if not isinstance(stage.op, ComputeOp):
            raise ScheduleError(
                f"cannot {primitive} {stage.name}, which is not made by te.compute",
                fix="apply it to a te.compute, such as a stage that reads this one",
            )
        if isinstance(stage.op.reduction, Rolled) and not may_be_rolled:
            fix = "rewrite it before s.chain, or take the split form"
            raise ScheduleError(f"cannot {primitive} {stage.name}, which is rolled", fix=fix, kind="bad-chain")
        return stage.op

    def _insert(self, place: int, stage: Stage, group: StageGroup | None) -> None:
        stage.schedule, stage.group = self, group
        self._stages.insert(place, stage)
        self.stage_map[stage.op] = stage

    def _divide(self, stage: Stage, first: Stage, second: ComputeOp, primitive: str, advice: str) -> None:
        """Hand part of a stage's work to a new stage before it."""
        self._insert(self._stages.index(stage), first, stage.group)
        first.sums_in_blocks = stage.sums_in_blocks
        self._restart(stage, second, primitive, advice)

    def _restart(self, stage: Stage, op: ComputeOp, primitive: str, advice: str) -> None:
        stage.history.append(AppliedPrimitive(primitive, tuple(stage.all_iter_vars), user_line(), advice))
        stage.restart(op)
        self.stage_map[op] = stage


def _note_rfactor(axis: IterVar, ops: dict[str, ComputeOp]) -> None:
    """Have the operations of the two stages, the partial results first, explain their new axes."""
    partial, total = ops
    why = f"rfactor made {axis.name} an axis of {partial}, whose parts {total} combines, at {user_line()}"
    loops = (
        f"{stage_in_code(x)}.op has axis [{names(op.axis)}] and reduce_axis [{names(op.reduce_axis)}]"
        for x, op in ops.items()
    )
    fix = f"take the loops as they are now: {'; '.join(loops)}"
    for name, op in ops.items():
        op.move = Move(name, why, fix)
