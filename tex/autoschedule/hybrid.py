"""Schedules for hybrid kernels. In each outermost nest, the loops that are proved free of races run at once.

for u in range(n):                            for c in threads(m):
    for c in range(m):                =>          for u in range(n):
        rows[slot[u], c] += x[u, c]                   rows[slot[u], c] += x[u, c]

A loop is *free* if no two of its iterations race, whatever the loops around it do. It may then stand anywhere.
On a GPU, a loop whose iterations meet only in accumulations, as `u` does here, runs at once too, with atomics.
If no loop is free, as where the outermost counts time steps, that one stays and the nests inside it are scheduled.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile

from tex.arith.facts import Facts
from tex.arith.hints import guess, guess_size
from tex.arith.poly import Poly
from tex.autoschedule.common.graph import ceil_div, work
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.common.plan import Plan, PlannedStage
from tex.autoschedule.cpu.tables import outgrows_the_cache
from tex.base.cached_property import cached_property
from tex.base.chips import Chip
from tex.schedule.analysis.accesses import Access, find_accesses
from tex.schedule.analysis.races import Race, find_races
from tex.schedule.hybrid.launches import fits_a_thread
from tex.schedule.hybrid.scatters import accumulates
from tex.schedule.hybrid.stage import band_from
from tex.schedule.hybrid.totals import as_accumulation
from tex.target.target import Target
from tex.te.hybrid.nodes import Located, as_plain_statements
from tex.te.hybrid.op import HybridOp
from tex.te.tensor import ComputeOp, Tensor, read_tensor, reads_in
from tex.tir.axis import IterVar
from tex.tir.buffer import Buffer
from tex.tir.expr import Add, Mul, Reduce, Var
from tex.tir.node import are_same
from tex.tir.queries.conditions import conjoin
from tex.tir.queries.kernels import hardware_loops
from tex.tir.queries.memory import buffers_allocated, buffers_written
from tex.tir.stmt import Allocate, For, ForKind, SeqStmt, Stmt, guard, nest, statements

_THREADS = 128  # of a block
_FEW_STEPS = 16  # of a thread, which are not worth atomics
_WORTH_SHARING = 50_000  # statements run, below which waking the CPU's threads costs more than it saves
_WORTH_A_LAUNCH = 500  # statements run, which take one thread of a GPU longer than a launch does
_CHEAP_WORK = 4  # operations, which cost less to repeat at every read than to store
_MOST_READS = 4  # of each element, on average, for a dearer rule to be inlined
_RUN = 64  # neighbouring iterations that one CPU thread takes at least, so that threads keep to their own cache lines
_ROWS_AHEAD, _LONGEST_PREFETCHED = 16, 256  # the hardware fetches longer rows by itself
_LINE = 16  # elements of a cache line


class _Nest:
    """An outermost nest. Its `axes` are the perfectly nested loops that may be moved, and some of those are `free`."""

    def __init__(self, op: HybridOp, top: For, movable: Sequence[ForKind]) -> None:
        self.op, self.top, band, axes = op, top, band_from(top), {axis.var: axis for axis in op.loops}
        loops = [*takewhile(lambda x: x.kind in movable, band.loops)]
        self.axes = [axes[x.loop_var] for x in loops]
        body, variables = guard(conjoin(band.guards), band.loops[-1].body), {x.loop_var for x in band.loops}

        def races(loop: For) -> list[Race]:
            outermost = as_plain_statements(nest([loop, *(x for x in band.loops if x is not loop)], body))
            return list(find_races(outermost, Facts(), lambda x: x.loop_var is loop.loop_var))

        boxed = (x for x in loops if _extent(x) > 1 and variables.isdisjoint(x.min.variables | x.extent.variables))
        self.races = {axes[x.loop_var]: races(x) for x in boxed}
        self.free = [axis for axis, own in self.races.items() if not own]

    @cached_property
    def accesses(self) -> list[Access]:
        return find_accesses(as_plain_statements(self.top))

    @cached_property
    def placing(self) -> set[Var]:
        """The variables that decide which elements it writes."""
        return {var for x in self.stores for var in x.placing_variables}

    @cached_property
    def stores(self) -> list[Access]:
        return [x for x in self.accesses if x.value is not None]

    @cached_property
    def is_scatter(self) -> bool:
        """Whether it only accumulates where data says, with no loop inside its axes."""
        if not self.stores or any(len(x.loops) > len(self.axes) for x in self.stores) or buffers_allocated(self.top):
            return False
        return all(accumulates([y for y in self.accesses if y.buffer is x.buffer]) for x in self.stores)

    @cached_property
    def row(self) -> IterVar | None:
        """The loop that runs along the rows which a scatter adds to. It is free, or else innermost and ragged."""
        rows = [*self.free, *(x for x in self.axes[-1:] if x.dom.extent.reads)] if self.is_scatter else []
        return next((k for k in rows if all(Poly.of(x.indices[-1]).slope(k.var) == 1 for x in self.stores)), None)

    def only_repeats(self, axis: IterVar) -> bool:
        """Whether a loop only brings more terms for the same elements, and no other loop's limits depend on it."""
        is_sum = axis in self.races and all(accumulates(x.accesses) for x in self.races[axis])
        limits = (x for other in self.axes for x in other.dom)
        return is_sum and axis.var not in self.placing and not any(axis.var in x.variables for x in limits)

    @property
    def has_only_global_results(self) -> bool:
        """Whether all that it writes for later statements outlives its kernel."""
        return all(x.scope == "global" or x in buffers_allocated(self.top) for x in buffers_written(self.top))


def schedule_kernels_for_cpu(plan: Plan, machine: Machine) -> None:
    for op, stage in _kernels(plan, for_cpu=True):
        for top in _outermost_loops(op.kernel):
            is_taken = any(isinstance(x, For) and (x.kind is ForKind.PARALLEL or x.level) for x in statements(top))
            if is_taken or _steps(top) <= _WORTH_SHARING:
                continue
            for loops in _nests(op, top, [ForKind.SERIAL], _WORTH_SHARING):
                if (row := loops.row) is not None:
                    _scatter_rows(plan, stage, loops, row, machine)
                elif machine.threads > 1:
                    _parallelize(stage, loops, machine.threads)


def schedule_kernels_for_gpu(plan: Plan, chip: Chip, target: Target) -> None:
    """Bind what can run at once in each kernel. Once one is bound, lowering gives the other statements a thread."""
    for op, stage in _kernels(plan, for_cpu=False):
        if hardware_loops(op.kernel):
            continue
        movable = [ForKind.SERIAL, ForKind.PARALLEL]
        nests = [x for top in _outermost_loops(op.kernel) for x in _nests(op, top, movable, _WORTH_A_LAUNCH)]
        nests = [x for x in nests if x.axes and x.has_only_global_results]
        private = (x for x in nests if all(map(_is_private, buffers_allocated(x.top))))
        spread = [(x, axes) for x in private if (axes := _to_spread(plan, stage, x, chip, target))]
        for each, axes in spread:
            _bind(stage, each, axes)
        if not spread:  # a loop of one block leaves the fills outside it, where they get threads of their own
            stage.bind(stage.split(nests[0].axes[0], nparts=1)[0] if nests else stage.fuse(), "blockIdx.x")


def _nests(op: HybridOp, top: For, movable: Sequence[ForKind], least_steps: int) -> list[_Nest]:
    """Give the nest at `top`; or those inside it, if its iterations must follow each other and each has much to do."""
    whole = _Nest(op, top, movable)
    races = whole.races.get(whole.axes[0], []) if whole.axes else []
    if whole.free or not whole.axes or (races and all(accumulates(x.accesses) for x in races)):
        return [whole]
    inner = [_Nest(op, x, movable) for x in _outermost_loops(top.body)]
    return inner if any(x.free and _steps(x.top) > least_steps for x in inner) else [whole]


def _kernels(plan: Plan, for_cpu: bool) -> Iterator[tuple[HybridOp, PlannedStage]]:
    for stage in plan.schedule.stages:
        if isinstance(stage.op, HybridOp):
            plan.paragraph()
            own = plan[stage.origin_op.output(0)]
            most_reads = 0 if for_cpu and _scatters_single_elements(stage.op) else _MOST_READS
            inlined = (_worth_inlining(plan, stage.op, x, most_reads) for x in stage.op.input_tensors)
            if producers := [x for chain in inlined for x in chain]:
                own.inline(*dict.fromkeys(producers))
            yield stage.op, own


def _scatters_single_elements(kernel: HybridOp) -> bool:
    """Whether data picks each element that it updates, so that it has no vectors in which to compute a dear rule."""
    stores = (x for x in find_accesses(kernel.body) if x.value is not None and x.is_placed_by_data)
    return any(all(_extent(y) == 1 or Poly.of(x.indices[-1]).slope(y.loop_var) != 1 for y in x.loops) for x in stores)


def _worth_inlining(plan: Plan, kernel: HybridOp, tensor: Tensor, most_reads: int) -> list[Tensor]:
    """List an elementwise input that only the kernel needs, and the stages inlined in it; or else nothing."""
    s = plan.schedule
    readers = [stage.op for stage in s.stages if tensor in stage.op.input_tensors]
    if not _is_elementwise(tensor) or tensor.op in s.outputs or readers != [kernel] or s[tensor].op is not tensor.op:
        return []
    chain = [tensor]
    for link in chain:
        sources = link.op.input_tensors
        if any(s[x].position for x in sources):  # such as a product, which is better off with `tensor` as its epilogue
            return []
        chain += [x for x in sources if s[x].is_inlined and x not in chain]
    rules = [x.op.body[x.value_index] for x in chain]
    buffers = [buffer for buffer, x in zip(kernel.input_buffers, kernel.inputs, strict=True) if x is tensor]
    reads = sum(math.prod(map(_extent, x.loops)) for x in find_accesses(kernel.body) if x.buffer in buffers)
    size = guess_size(tensor.shape)
    is_cheap = work(rules) <= _CHEAP_WORK or reads <= most_reads * size
    return chain if is_cheap and not any(x.calls_out or isinstance(x, Reduce) for x in rules) else []


def _is_elementwise(tensor: Tensor) -> bool:
    """Whether it reads a tensor of its own shape at its own indices, so that a stray read of it is still refused."""
    if not isinstance(op := tensor.op, ComputeOp) or op.num_outputs > 1:
        return False
    own = [*(axis.var for axis in op.axis), *op.shape]
    return any(are_same([*x.indices, *read_tensor(x).shape], own) for x in reads_in(op.body[0]))


def _outermost_loops(stmt: Stmt) -> Iterator[For]:
    """Yield the outermost loops that stand under no condition."""
    if isinstance(stmt, For):
        yield stmt
    elif isinstance(stmt, Located | SeqStmt | Allocate):
        yield from (loop for part in stmt.bodies for loop in _outermost_loops(part))


def _is_private(buffer: Buffer) -> bool:
    return buffer.scope != "shared" and fits_a_thread(buffer)


def _extent(loop: For | IterVar) -> int:
    return guess(loop.extent if isinstance(loop, For) else loop.dom.extent)


def _steps(stmt: Stmt) -> int:
    inside = sum(_steps(part) for part in stmt.bodies) or 1
    return inside * _extent(stmt) if isinstance(stmt, For) else inside


def _parallelize(stage: PlannedStage, loops: _Nest, threads: int) -> None:
    """Run a free loop in parallel. An inner one is split, and keeps its place in each piece, for adjacent accesses."""
    if not loops.free:
        return
    axis = next((x for x in loops.free if _extent(x) >= 4 * threads), max(loops.free, key=_extent))
    if around := [*takewhile(lambda x: x is not axis, loops.axes)]:
        size = _RUN if axis.dom.extent.variables else -(-_extent(axis) // threads)
        axis, rest = stage.split(axis, max(size, _RUN) if axis is loops.axes[-1] else size)
        stage.reorder(axis, *around, rest)
    stage.parallel(axis)


def _scatter_rows(plan: Plan, stage: PlannedStage, loops: _Nest, row: IterVar, machine: Machine) -> None:
    """Add whole vectors. Threads share another free loop, or else each takes some of the cache lines of every row."""
    rest, lanes, threads = [x for x in loops.axes if x is not row], row, machine.threads
    task = next((x for x in loops.free if x is not row and _extent(x) >= threads > 1), None)
    if task is not None:
        rest = [x for x in rest if x is not task]
    elif threads > 1 and row in loops.free and _extent(row) >= 2 * _LINE:
        size = _RUN if row.dom.extent.variables else _LINE * ceil_div(_extent(row), _LINE * threads)
        task, lanes = stage.split(row, size)
    stage.reorder(*([] if task is None else [task]), *rest, lanes)
    stage.vectorize(lanes)
    if task is not None:
        stage.parallel(task)
    if rest and row in loops.free and len(loops.stores) == 1 and _extent(row) <= _LONGEST_PREFETCHED:
        outputs = dict(zip(loops.op.output_buffers, stage.tensor.op.outputs, strict=True))
        result = outputs.get(loops.stores[0].buffer)
        is_picked = any(x.reads and rest[-1].var in x.variables for x in loops.stores[0].indices)
        if result is not None and is_picked and outgrows_the_cache(result, machine):
            stage.prefetch(result, rest[-1], _ROWS_AHEAD)


def _can_be_atomic(race: Race, target: Target) -> bool:
    """Whether atomics settle a race. The order in which they land changes the last digits of a sum of floats."""
    if not accumulates(race.accesses):
        return False
    dtype, updates = race.buffer.dtype, (as_accumulation(x.statement) for x in race.accesses)
    rounds = dtype.is_float and any(x is not None and x.kind in (Add, Mul) for x in updates)
    is_missing = (dtype.is_float and target.kind.device == "hlsl") or dtype.lanes > 1
    is_missing |= dtype.bits > 32 and target.kind.device not in ("cuda", "rocm")
    return not is_missing and not (rounds and target.is_deterministic)


def _to_spread(plan: Plan, stage: PlannedStage, loops: _Nest, chip: Chip, target: Target) -> list[IterVar]:
    """List the loops that get threads, with that of neighbouring threads last.

    A loop that moves no element of a scatter stays in each thread, for one atomic update, unless threads are short.
    """
    able = [axis for axis, races in loops.races.items() if all(_can_be_atomic(x, target) for x in races)]
    is_long = _steps(loops.top) > _FEW_STEPS * math.prod(map(_extent, loops.free))
    if len(able) == len(loops.free) or not plan.choose(stage.tensor, "atomics", is_long, [True, False]):
        return loops.free
    spread = [axis for axis in able if axis.var in loops.placing]
    for axis in (x for x in able if x.var not in loops.placing):
        if math.prod(map(_extent, spread)) < chip.processors * _THREADS:
            spread.append(axis)

    def runs_along(axis: IterVar) -> tuple[int, int]:
        buffers = {x.buffer for x in loops.accesses if x.indices and Poly.of(x.indices[-1]).slope(axis.var) == 1}
        return len(buffers), _extent(axis)

    last = max(spread, key=runs_along)
    return [*(x for x in spread if x is not last), last]


def _bind(stage: PlannedStage, loops: _Nest, spread: Sequence[IterVar]) -> None:
    """Bind some loops. Only constant extents are fused, as races cannot be decided across any other."""
    first, *others = spread
    fixed = [*takewhile(lambda x: not x.dom.extent.variables, others)]
    order = [*spread, *(x for x in loops.axes if x not in set(spread))]
    if any(loops.races[x] for x in spread):  # atomics take any order
        order[len(spread) :] = sorted(order[len(spread) :], key=loops.only_repeats)
    if any(new is not old for new, old in zip(order, loops.axes, strict=True)):
        stage.reorder(*order)
    block = stage.fused([first, *fixed])
    if len(fixed) < len(others):
        _, thread = stage.split(others[-1], _THREADS)
    else:
        block, thread = stage.split(block, _THREADS)
    stage.bind(block, "blockIdx.x")
    stage.bind(thread, "threadIdx.x")
