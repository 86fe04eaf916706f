"""Build the loop nest of a schedule.

Every guard stands directly around the store that it protects. So a consumer's guard never covers a producer, and
every thread reaches every barrier. Later passes move guards outwards where they can.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.simplify import simplify
from tex.dtype import INT32
from tex.errors import ScheduleError
from tex.schedule.analysis.reads import with_guarded_reads
from tex.schedule.analysis.verdicts import Verdict
from tex.schedule.gpu.boxes import copy_box
from tex.schedule.gpu.fragments import InRegisters, Scope, correction_of, quick_functions
from tex.schedule.gpu.host_loops import in_host_loops
from tex.schedule.gpu.launches import within_threads
from tex.schedule.gpu.products import Product, as_operand
from tex.schedule.hints import Lookahead, with_imports, with_pragmas
from tex.schedule.hybrid.lower import LoweredKernel
from tex.schedule.hybrid.scatters import with_atomics
from tex.schedule.hybrid.stage import HybridStage
from tex.schedule.loops import Point
from tex.schedule.lower.bounds import Bounds
from tex.schedule.lower.checked_accesses import Checks
from tex.schedule.lower.long_sums import carry, carry_nothing, choose_blocks, float32_sums, in_blocks, take_back
from tex.schedule.lower.masks import without_masked
from tex.schedule.lower.opaque import lower_opaque, on_real_memory
from tex.schedule.lower.placement import Placed, Placement
from tex.schedule.lower.predicates import store_predicate
from tex.schedule.lower.prefetch import with_prefetch
from tex.schedule.lower.sharing import in_order, refusal
from tex.schedule.lower.storage import Arrays, Storage
from tex.schedule.lower.tensorize import IntrinsicTile
from tex.schedule.relations import Slide
from tex.schedule.scans.steps import check_blocks_keep_apart, loop_over_steps, with_alternation
from tex.schedule.stage import Stage
from tex.te.fallbacks import is_fallback
from tex.te.recurrence import ScanOp
from tex.te.tensor import producers_first
from tex.tir.axis import AxisKind, IterVar
from tex.tir.buffer import Buffer
from tex.tir.expr import (
    EQ,
    LT,
    ONE,
    TRUE,
    ZERO,
    BufferLoad,
    Expr,
    Index,
    Min,
    ProducerLoad,
    Reduce,
    Select,
    ThreadVar,
    Var,
    cast,
    const,
    map_reads,
)
from tex.tir.faults import silenced, unlikely
from tex.tir.indices import with_values
from tex.tir.queries.conditions import compare_indices, conjoin, conjuncts, is_inside
from tex.tir.queries.memory import buffers_allocated, buffers_read
from tex.tir.stmt import NOTHING, For, ForKind, LetStmt, Stmt, ThreadReduce, allocate, guard, loop, seq, store_all

Places = Callable[[Point], list[BufferLoad]]  # one for each of a stage's results


class _Parts(NamedTuple):
    """A stage without its loops: a `step` inside the first `end` of them, and what stands `around` loop `first`."""

    step: Stmt
    end: int
    first: int = 0
    around: Callable[[Stmt], Stmt] = lambda loops: loops
    blocks: Mapping[IterVar, tuple[int, Stmt]] = {}  # a loop that runs in blocks of a size, each with a statement after
    correction: Stmt = NOTHING  # before each tile of a rolled reduction


def _is_fetch(stage: Placed, siblings: Sequence[Placed]) -> bool:
    """Tell whether a stage fills shared memory, and needs none of those that are attached beside it."""
    is_alone = stage.shared is None and not stage.children and not stage.stage.is_running
    return stage.scope == "shared" and is_alone and not any(stage in x.readers for x in siblings)


class Nest:
    """The `body` of a program, and the `verdicts` that building it came to."""

    def __init__(
        self, program: Placement, bounds: Mapping[Placed, Bounds], storage: Storage, facts: Facts, checks: Checks
    ) -> None:
        self.program, self.bounds, self.storage, self.facts = program, bounds, storage, facts
        self.checks, self.verdicts = checks, list[Verdict]()
        self.attached = {tensor for x in program.stages if x.parent is not None for tensor in x.tensors}
        self.attached |= {tensor for x in program.stages if x.carried for tensor in x.carried.scan.outputs}
        self._scratch: set[Buffer] = set()  # of hybrid kernels
        at_top = [x.stage for x in program.stages if x.parent is None] + program.composites
        roots = in_host_loops(in_order(program.roots, program), program, self._root, self._first_extent)
        body = allocate(storage.temporaries(at_top), seq(roots))
        self.body = with_imports(producers_first(stage.origin_op for stage in at_top), body)

    @property
    def unwatched(self) -> set[Buffer]:
        """The buffers that opaque operations write, which their threads share only at barriers of their own."""
        stages = (stage for stage in self.program.composites if not isinstance(stage.op, ScanOp))
        return self._scratch | {self.storage.buffers[tensor] for stage in stages for tensor in stage.origin_op.outputs}

    def _first_extent(self, stage: Placed) -> Expr:
        loops = self.bounds[stage].loops
        return loops.extents[loops.leaves[0]]

    def _root(self, root: Placed | Stage) -> Stmt:
        if isinstance(root, Placed):
            return self._kernel(root)
        if isinstance(root, HybridStage):
            lowered = LoweredKernel(root, self.facts, self.checks)
            self.verdicts += lowered.verdicts
            self._scratch.update(buffers_allocated(lowered.body))
            return with_atomics(on_real_memory(lowered.body, root, self.storage, self.facts))
        if isinstance(root.op, ScanOp):
            return self._scan(root, root.op)
        return lower_opaque(root, self.storage, self.facts, self.checks)

    def _kernel(self, root: Placed) -> Stmt:
        """Build a root stage with all that is attached in it, inside a loop for each index that they bind."""
        extents: dict[ThreadVar, list[Expr]] = {}
        family = list(root.companions)
        for stage in family:
            family += stage.children
            for leaf, var in self.bounds[stage].loops.threads.items():
                extents.setdefault(var, []).append(self.bounds[stage].loops.extents[leaf])
                if stage.parent is not None or leaf.kind is not AxisKind.SPATIAL:
                    extents[var].append(ONE)  # the root has work even if this loop is empty
            if stage.lanes:
                lanes = self.bounds[stage].kernel["threadIdx.x"]
                extents.setdefault(lanes, []).append(self.bounds[stage].live[lanes])
        precondition, body = self.bounds[root].precondition, _StageNest(root, self).build()
        if any(x.stage.has_reversed_blocks for x in root.companions):
            counts = {
                x: own[0] for x, own in extents.items() if x.level == "blockIdx" and all(y is own[0] for y in own)
            }
            body = with_values(body, {x: count - 1 - x for x, count in counts.items()})
        return guard(precondition, within_threads(extents, body, self.facts.assuming(precondition)))

    def _scan(self, stage: Stage, scan: ScanOp) -> Stmt:
        body = loop_over_steps(stage, scan, list(map(self._kernel, self.program.cell_of(scan))), self.facts)
        if stage.kernel_threads is not None:
            self.verdicts += check_blocks_keep_apart(scan, body, self.facts, self.checks.trusts_data)
        return body


class _StageNest:
    def __init__(self, stage: Placed, nest: Nest) -> None:
        bounds = nest.bounds
        self.stage, self.nest, self.storage = stage, nest, nest.storage
        self.bounds, self.loops = bounds[stage], bounds[stage].loops
        self.point = self.loops.at(self.loops.variables)
        self.reduction_threads = list(self.loops.reduction_threads)
        self._is_operand = as_operand(stage) is not None  # which has zeros where its tile leaves its tensor

    def build(self) -> Stmt:
        """Build the stage, with all that share its loops."""
        if (span := self.stage.stage.bulk_copy_at) is not None:
            return copy_box(self.stage, self.bounds, self.storage, self.nest.facts, span)
        if self.stage.shared is not None:
            return self._in_shared_loops([_StageNest(x, self.nest) for x in self.stage.companions])
        if (reduction := self.stage.op.reduction) is not None and is_fallback(self.stage.op):
            return self._fallback(reduction)
        return self._inside(self._parts(), 0)

    def _parts(self) -> _Parts:
        if self.stage.stage.tile_on_tensor_cores is not None:
            return self._on_tensor_cores()
        if self.stage.stage.tile_in_registers is not None:
            return self._in_registers()
        if tensorized := [place for place, leaf in enumerate(self.loops.leaves) if leaf in self.stage.stage.intrinsics]:
            return self._tensorized(IntrinsicTile(self.stage, self.bounds, tensorized[0]))
        if (reduction := self.stage.op.reduction) is not None:
            return self._reduction(reduction)
        values = [self._value(part, self.point) for part in self.stage.op.body]
        if self._is_operand:
            values = [Select(self.storage.lower(self._is_inside(self.point)), x, const(0, x.dtype)) for x in values]
        store = guard(self._stores_at(self.point), store_all(self._outputs(self.point), values))
        return _Parts(store, len(self.loops.leaves))

    def _inside(self, parts: _Parts, depth: int) -> Stmt:
        """Build what stands inside the outermost `depth` loops."""
        body = self._enclose(parts.step, max(parts.first, depth), parts.end, parts.blocks)
        return body if parts.first < depth else self._enclose(parts.around(body), depth, parts.first)

    def _in_shared_loops(self, members: Sequence[_StageNest]) -> Stmt:
        """Run each member's own loops in turn. Its sums start and end around its first reduce loop, shared or not."""
        assert self.stage.shared is not None
        depth, parts = self.stage.shared.depth, {x: x._parts() for x in members}
        for member in (x for x in members if parts[x].end < depth):
            raise refusal(member.stage, "an intrinsic takes the place of a loop that they share", "give an outer axis")
        # The corrections read what the tile starts from, and the first of a chain comes last so as not to change that.
        # But products on tensor cores come after all, when the registers of the others' terms are free.
        in_turn = sorted(members, key=lambda x: x.stage.stage.tile_on_tensor_cores is None)[::-1]
        body = seq([*(x.correction for x in parts.values()), *(x._inside(parts[x], depth) for x in in_turn)])
        for place in reversed(range(depth)):
            for member, own in parts.items():
                size, after_each = own.blocks.get(leaf := member.loops.leaves[place], (1, NOTHING))
                body = seq([body, guard(EQ(member.loops.variables[leaf] % size, const(size - 1)), after_each)])
            body = self._enclose(body, place, place + 1)
            for own in (x for x in parts.values() if x.first == place):
                body = own.around(body)
        return body

    def _enclose(self, body: Stmt, begin: int, end: int, blocks: Mapping[IterVar, tuple[int, Stmt]] = {}) -> Stmt:
        """Put loops `begin` to `end` around `body`, each starting with the stages attached to it."""
        carried = (self.nest.bounds[child].window for child in self.stage.children if child.is_in_window)
        windows = {x: [self.storage.buffers[state] for state in x.scan.outputs] for x in carried if x}
        for place in reversed(range(begin, end)):
            attached, leaf = (
                [child for child in self.stage.children if child.depth == place + 1],
                self.loops.leaves[place],
            )
            # The fetches come first, so that they can move to an earlier step.
            fetches = [
                x for x in attached if (self.stage.shared or self.stage.pipeline_at(place)) and _is_fetch(x, attached)
            ]
            body = self._after(fetches, self._after([x for x in attached if x not in fetches], body))
            moves = [x.moving_rows(buffers) for x, buffers in windows.items() if x.last == place]
            body = self._loops({leaf: self.loops.variables[leaf]}, seq([*moves, self._with_prefetches(place, body)]))
            if isinstance(body, For) and leaf not in self.loops.threads:
                body = without_masked(body, self.stage, place, self.nest.bounds, self.storage)
                if self.stage.pipeline_at(place) and self.bounds.kernel:
                    body = body.replace(kind=ForKind.PIPELINED)
                if leaf in blocks:
                    body = in_blocks(body, *blocks[leaf])
            body = with_alternation(self.stage.stage, leaf, None if self.stage.carried else self.stage.scan, body)
            body = with_pragmas(self.stage.stage.hints, leaf, body)
            for axis, var in self.loops.set_before(place).items():
                body = LetStmt(var, self._dynamic_extent(axis, place), body)
            body = allocate([buffer for x, buffers in windows.items() if x.first == place for buffer in buffers], body)
        return body

    def _after(self, attached: Sequence[Placed], body: Stmt) -> Stmt:
        producers = [_StageNest(child, self.nest).build() for child in in_order(attached, self.nest.program)]
        return allocate(self.storage.temporaries(child.stage for child in attached), seq([*producers, body]))

    def _with_prefetches(self, place: int, body: Stmt) -> Stmt:
        is_shared, leaf = self.stage.shared and place < self.stage.shared.depth, self.loops.leaves[place]
        stages = [x.stage for x in (self.stage.companions if is_shared else [self.stage])]
        for hint in (hint for x in stages for hint in x.hints.get(x.leaf_iter_vars[place], ())):
            if isinstance(hint, Lookahead) and hint.tensor in self.storage.buffers:
                body = with_prefetch(self.storage.buffers[hint.tensor], self.loops.variables[leaf], hint, body)
        return body

    def _dynamic_extent(self, axis: IterVar, place: int) -> Expr:
        """Read an extent from its tensor, or give 0 where that must not be read."""
        point = self.loops.before(place)
        wide = self._value(self.loops.reductions[axis].extent, point)
        extent = Index(INT32, wide if wide.dtype.bits < 64 else Min(wide, const(INT32.limits[1], wide.dtype)))
        guards = conjuncts(self._runs_at(point, {}))
        # Threads that read the same extent must all loop that often, as they may have to fetch together inside.
        is_private = any(buffer.scope == "local" for buffer in buffers_read(extent))
        others = {axis.var for axis in self.loops.extents} | (set() if is_private else {*self.bounds.kernel.values()})
        guards = [x for x in guards if x.variables.isdisjoint(others - extent.variables)]
        return Select(conjoin([*guards, LT(ZERO, extent)]), extent, ZERO)

    def _loops(self, axes: Mapping[IterVar, Var], body: Stmt) -> Stmt:
        for axis, var in reversed(list(axes.items())):
            if axis not in self.loops.threads and not (self.stage.stage.host_loop and axis is self.loops.leaves[0]):
                body = loop(var, self.loops.extents[axis], body, self.stage.stage.marks.get(axis, ForKind.SERIAL))
        return body

    def _value(self, x: Expr, point: Point) -> Expr:
        def by_derived_axes(read: ProducerLoad) -> Expr:
            is_attached = read.producer in self.nest.attached
            indices = map(self.loops.with_derived_axes, read.indices) if is_attached else read.indices
            return read.replace(indices=tuple(indices))

        has_children = self.stage.children or self.stage.head.children
        return self.storage.lower(with_values(map_reads(x, by_derived_axes) if has_children else x, point.values))

    def _outputs(self, point: Point) -> list[BufferLoad]:
        indices = [self.storage.lower(point.values[axis.var]) for axis in self.stage.op.axis]
        return [self.storage.element(tensor, indices) for tensor in self.stage.tensors]

    # Guards

    def _runs_at(self, point: Point, threads: Mapping[ThreadVar, Expr | None]) -> Expr:
        """Make the condition that this thread takes part, in an iteration of the tensor's.

        `threads` overrides `live`.
        """
        indices = [var for var in self.bounds.kernel.values() if var.level != "vthread" or self._sees(self.stage, var)]
        live = {**dict.fromkeys(indices, ONE), **self.bounds.live, **threads}
        guards = [compare_indices(LT, var, extent) for var, extent in live.items() if extent is not None]
        guards += [self.bounds.when, *point.guards]
        if self.stage.is_inside_loops and not self._is_operand:
            guards.append(self._is_inside(point))
        return self.storage.lower(conjoin(guards))

    def _is_inside(self, point: Point) -> Expr:
        return is_inside([point.values.get(x.var, x.var) for x in self.stage.op.axis], self.stage.op.shape)

    def _sees(self, stage: Placed, vthread: ThreadVar) -> bool:
        """Tell whether `stage` reads a virtual thread's own data. If not, it runs just once without needing a guard."""
        producers = [x for x in self.nest.bounds if stage in x.readers and x.parent is not None and x.scope == "local"]
        return any(vthread in self.nest.bounds[x].live or self._sees(x, vthread) for x in producers)

    def _stores_at(self, point: Point) -> Expr:
        """Add the user's predicate to `_runs_at`. Unless that picks one, the first of the reduction threads stores."""
        predicate = store_predicate(self.stage, self.bounds, point)
        everyone = self.stage.scope == "local"
        reduction_threads = {
            var: None if everyone or var in predicate.variables else ONE for var in self.reduction_threads
        }
        return conjoin([self._runs_at(point, reduction_threads), predicate])

    # Reductions

    def _reduction(self, reduction: Reduce) -> _Parts:
        combiner, (inner, element) = reduction.combiner, self.loops.elements()
        init = [self._value(part, element) for part in reduction.init]
        is_private, dtypes = self._sums_privately(), [term.dtype for term in reduction.source]
        follows = any(isinstance(x, Slide) for x in self.loops.relations)  # whose stores no compiler would hold back
        if is_private or follows or dtypes != [x.dtype for x in self.stage.tensors]:
            partial = Arrays(self.loops, self.stage.tensors, dtypes, "partial")
            buffers, sums_at = partial.buffers, partial.at
        else:
            buffers, sums_at = [], self._outputs

        def exists(point: Point) -> Expr:
            """Make the condition that there is a sum. A reduction thread has one to give, even if it has no term."""
            return TRUE if is_private else self._stores_at(point)

        if is_private:
            self._check_has_no_lanes()
        sums, running = sums_at(element), sums_at(self.point)
        start = store_all(sums, init if init and not is_private else combiner.identity_element)
        terms = [self._value(part, self.point) for part in reduction.source]
        runs = self._runs_at(self.point, {}) if is_private else self._stores_at(self.point)
        runs = conjoin([runs, self._value(reduction.condition, self.point)])
        update = guard(runs, store_all(running, combiner.combine(running, terms)))
        before, after = self._loops(inner, guard(exists(element), start)), seq([])
        if buffers:
            across = (
                [ThreadReduce(combiner, tuple(sums), tuple(self.reduction_threads))] if self.reduction_threads else []
            )
            totals, outputs = combiner.combine(init, sums) if init and is_private else sums, self._outputs(element)
            finish = store_all(outputs, [cast(total, x.dtype) for total, x in zip(totals, outputs, strict=True)])
            after = self._loops(inner, seq([*across, guard(self._stores_at(element), finish)]))
        parts = self._sum(update, sums_at, exists)
        return parts._replace(around=lambda loops: allocate(buffers, seq([before, parts.around(loops), after])))

    def _sum(self, update: Stmt, sums_at: Places, exists: Callable[[Point], Expr], end: int | None = None) -> _Parts:
        """Run `update` in the reduce loops up to `end`, in blocks if the sum is long."""
        loops, reduction = self.loops, self.stage.op.reduction
        assert reduction is not None
        end = len(loops.leaves) if end is None else end
        first, parts = min(loops.first_reduction, end), float32_sums(reduction)
        blocks = choose_blocks(loops, end, self.stage.stage.sums_in_blocks)
        if not parts or blocks is None or self.stage.lanes:  # only tensor cores can touch a warp's sums
            return _Parts(update, end, first, correction=self._correction(exists, sums_at))

        tensors, dtypes = [self.stage.tensors[n] for n in parts], [reduction.source[n].dtype for n in parts]
        carried = Arrays(loops, tensors, dtypes, "carried", is_cold=blocks.leaf is not None)
        inner, element = loops.elements()

        def for_each_sum(point: Point, step: Callable[[BufferLoad, BufferLoad], Stmt]) -> Stmt:
            return guard(exists(point), seq(map(step, (sums_at(point)[n] for n in parts), carried.at(point))))

        in_blocks_of = {}
        if blocks.leaf is None:
            update = seq([update, guard(conjoin(self.point.guards), for_each_sum(self.point, carry))])
        else:
            passed = {x: var for x, var in inner.items() if loops.leaves.index(x) > loops.leaves.index(blocks.leaf)}
            in_blocks_of[blocks.leaf] = blocks.size, self._loops(passed, for_each_sum(element, carry))
        before, after = (self._loops(inner, for_each_sum(element, step)) for step in (carry_nothing, take_back))
        if blocks.leaf is loops.leaves[first] and (ragged := loops.set_before(first)):  # most rows are one block
            lengths = {var: silenced(self._dynamic_extent(axis, first)) for axis, var in ragged.items()}
            is_long = unlikely(LT(const(blocks.size - 1), with_values(loops.extents[blocks.leaf], lengths)))
            before, after = guard(is_long, before), guard(is_long, after)

        def around(body: Stmt) -> Stmt:
            return allocate(carried.buffers, seq([before, body, after]))

        return _Parts(update, end, first, around, in_blocks_of, self._correction(exists, sums_at, carried.at))

    def _correction(self, exists: Callable[[Point], Expr], *places: Places) -> Stmt:
        """Multiply all that a rolled reduction has summed so far."""
        if (correction := correction_of(self.stage, self.loops)) is None:
            return NOTHING
        inner, element = self.loops.elements()
        factor = self._value(correction, element)
        sums = [x for at in places for x in at(element)]
        runs = conjoin([exists(element), self._runs_at(element, {})])
        return self._loops(inner, guard(runs, seq(store_all([x], [x * factor]) for x in sums)))

    def _fallback(self, reduction: Reduce) -> Stmt:
        """Build a fallback, which is skipped whole, or element by element, if no thread waits in it."""
        needed, *others = conjuncts(reduction.condition) or [TRUE]
        inside = self.loops.enter(self.bounds.outside.within_extents(self.loops.thread_extents))
        test = simplify(self._value(with_guarded_reads(needed), self.point), inside)
        serial = [x for x in self.loops.leaves if x not in self.loops.threads]
        depth = max(
            (self.loops.leaves.index(x) + 1 for x in serial if self.loops.variables[x] in test.variables), default=0
        )
        first = self.loops.first_reduction
        if self.stage.is_result or self.stage.children or self.reduction_threads or depth > first:
            return self._inside(self._reduction(reduction), 0)
        body = self._inside(self._reduction(reduction.replace(condition=conjoin(others))), depth)
        return self._enclose(guard(unlikely(test), body), 0, depth)

    def _check_has_no_lanes(self) -> None:
        if (dtype := self.stage.tensors[0].dtype).lanes > 1:
            what = f"{self.stage.name} reduces {dtype}, so it cannot do that across threads, or as an attached argument"
            fix = f"use {dtype.element}, with one more dimension for the lanes"
            raise ScheduleError(what, at=self.stage.op.span, fix=fix, kind="not-supported")

    def _sums_privately(self) -> bool:
        """Tell whether iterations or threads may come upon one element at once, so that each stores just its total."""
        return bool(self.reduction_threads) or (
            self.stage.parent is not None and self.stage.tensors[0] in self.storage.arguments
        )

    def _start(self, reduction: Reduce) -> Stmt:
        inner, element = self.loops.elements()
        values = [self._value(part, element) for part in reduction.init] or reduction.combiner.identity_element
        return self._loops(inner, guard(self._stores_at(element), store_all(self._outputs(element), values)))

    # Intrinsics

    def _on_tensor_cores(self) -> _Parts:
        product = Product(self.stage, self._scope(), self.storage.buffers)
        place = len(self.loops.leaves) - 3
        return _Parts(
            product.step, place, min(self.loops.first_reduction, place), product.around, {}, product.correction
        )

    def _in_registers(self) -> _Parts:
        own = InRegisters(self.stage, self._scope())
        return _Parts(own.step, own.end, min(self.loops.first_reduction, own.end), own.around, {}, own.correction)

    def _scope(self) -> Scope:
        thread, outside = self.bounds.kernel["threadIdx.x"], self.bounds.outside
        quickly = quick_functions(self.stage, self.storage.buffers)
        return Scope(self.loops, outside, thread, self._value, self._outputs, self._stores_at, quickly)

    def _tensorized(self, tile: IntrinsicTile) -> _Parts:
        """Make one call for each tile if that finishes it; otherwise a reset, and then an update for each step."""
        reduction, intrinsic = self.stage.op.reduction, tile.intrinsic
        starts, runs = self._match(tile)
        steps = [x for x in tile.outer if x.kind is AxisKind.REDUCE and self.loops.extents[x] is not ONE]
        if intrinsic.body is not None and (reduction is None or not (steps or reduction.init or runs is not starts)):
            return _Parts(self._call(tile, intrinsic.body, runs), tile.place)
        if reduction is None or intrinsic.reduce_update is None:
            why = f"the reduction goes on in {steps[0].name}" if steps else "a call may have to add to a result"
            fix = "return (body, reset, update) from its function"
            raise tile.refusal(f"{why}, and the intrinsic cannot do that", fix)
        if self._sums_privately():
            raise tile.refusal(f"{self.stage.name} is an argument that is attached", "compute it at the root")
        parts = self._sum(self._call(tile, intrinsic.reduce_update, runs), self._outputs, self._stores_at, tile.place)
        reset = self._reset(tile, reduction, parts.first, starts)
        return parts._replace(around=lambda loops: seq([reset, parts.around(loops)]))

    def _match(self, tile: IntrinsicTile) -> tuple[Expr, Expr]:
        """Refuse an intrinsic that differs, and give the conditions that a tile's elements exist, and its terms too."""
        reduction, positions = self.stage.op.reduction, {**tile.outer, **tile.positions}
        point = self.loops.at(positions)
        element = self.loops.at({x: at for x, at in positions.items() if x.kind is AxisKind.SPATIAL})
        terms = self.stage.op.body if reduction is None else reduction.source
        tile.match(self._outputs(point), [self._value(term, point) for term in terms])
        condition = TRUE if reduction is None else self._value(reduction.condition, point)
        guards = tile.uniform(self._stores_at(element)), tile.uniform(conjoin([self._stores_at(point), condition]))
        self.nest.verdicts += tile.requirements
        return guards

    def _reset(self, tile: IntrinsicTile, reduction: Reduce, first: int, condition: Expr) -> Stmt:
        """Start each element that the loops from `first` inwards add to."""
        loops, reset = self.loops, tile.intrinsic.reduce_init
        if reset is None or reduction.init:
            spatial = {x: loops.variables[x] for x in loops.leaves[first : loops.first_reduction]}
            return self._loops(spatial, self._start(reduction))
        spatial = {x: loops.variables[x] for x in loops.leaves[first : tile.place] if x.kind is AxisKind.SPATIAL}
        return self._loops(spatial, self._call(tile, reset, condition))

    def _call(self, tile: IntrinsicTile, statement: Stmt, condition: Expr) -> Stmt:
        body = guard(condition, tile.call(statement))
        for leaf in self.loops.leaves[tile.place :]:
            body = with_pragmas(self.stage.stage.hints, leaf, body)
        return body
