"""A sweep on tensor cores. The large products, what follows them, and the sums over their columns stay in registers.

shared = the operands of the rows
for tile:
    shared = the operands of the columns, a step ahead
    S = mma(rows, columns);  the other stages, where those sums lie;  O += mma(weights in registers, values)

An operand that several products read, as the keys are in the gradient of the queries, is fetched once for all.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.hints import may_reach
from tex.arith.poly import Poly
from tex.arith.simplify import normalize
from tex.autoschedule.common.graph import Stored, ceil_div, described
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.common.sweeps import length
from tex.autoschedule.gpu.blocks import fetch_together
from tex.autoschedule.gpu.feeds import Feed, Way, is_view
from tex.autoschedule.gpu.matrices import Order
from tex.autoschedule.gpu.operands import fetch_chunks
from tex.autoschedule.gpu.self_test import works
from tex.autoschedule.gpu.sweeps.jobs import Job, Tiling, is_constant
from tex.autoschedule.gpu.sweeps.kernel import COLUMN, ROW, Kernel, Operand, Place, innermost, is_box
from tex.autoschedule.gpu.sweeps.terms import only_summed
from tex.autoschedule.gpu.tensor_cores import STEPS_OF_HALVES
from tex.base.chips import WARP, Chip, Family
from tex.dtype import BFLOAT16, FLOAT32, HALVES
from tex.schedule.matrices import seeing_through
from tex.schedule.tensor_cores import SIDE
from tex.schedule.weighted_sums import factored, factors_of, half_read, weighted_sum
from tex.te.tensor import ComputeOp, Tensor, read_tensor, reads_in
from tex.tir.api.reduction import plain_reducer
from tex.tir.axis import IterVar
from tex.tir.expr import ZERO, Div, ProducerLoad
from tex.tir.gpu.layouts import CHUNK_BYTES, ROW_BYTES
from tex.tir.node import find

_PANEL = ROW_BYTES // 2  # halves
_DEEPEST = _WIDEST = 256  # terms of a product whose rows stay in shared memory; and results of a row
_MOST_SUMS = 192  # in a thread, which needs registers for other things too
_DEEP_STAGES = 3

# The tilings in their order of merit, for products whose rows stay in shared memory, and for deeper ones.
_NARROW = Tiling(64, 64, 128), Tiling(128, 64, 256), Tiling(64, 128, 128), Tiling(128, 128, 256)
_WIDE = Tiling(128, 64, 256), Tiling(64, 64, 128), Tiling(128, 128, 256), Tiling(128, 32, 256)
_BY_WARPS = Tiling(128, 64, 128), Tiling(64, 64, 128), Tiling(128, 32, 128), Tiling(64, 128, 128)
_DEEP = Tiling(128, 256, 256), Tiling(128, 128, 256), Tiling(64, 128, 128), Tiling(64, 64, 128)
_SMALL = Tiling(64, 32, 128), Tiling(64, 16, 128)


class Method(NamedTuple):
    """How a job can run on tensor cores. It inlines some stages, which only move or scale its operands."""

    family: Family
    tilings: list[Tiling]
    inlined: dict[Stored, list[Stored]]  # with their readers
    is_deep: bool


def _widened(plan: Plan, tensor: Tensor, more: Collection[Stored] = ()) -> ComputeOp:
    """Write out the stages that are inlined in one, and some `more`, as far as the first halves."""
    s, op = plan.schedule, plan[tensor].op
    assert isinstance(op, ComputeOp)
    stages = (x for x in s.stages if x.is_inlined or any(x is s[y.tensor] for y in more))
    return seeing_through(op, [x for x in stages if x.origin_op.output(0).dtype not in HALVES])


def _halves(op: ComputeOp, feature: IterVar) -> list[ProducerLoad]:
    """List the operands that a product takes from shared memory, or none if it is no product of halves."""
    if feature in set(op.axis):
        found = weighted_sum(op, feature)
        return [] if found is None else [found.read]
    factors = factors_of(op.reduction, [feature.var])
    if factors is None or any(feature.var in x.variables for x in factors.conditions) or not factored(op, op.name):
        return []
    reads = [read for x in factors.varying if (read := half_read(x)) is not None]
    is_pair = len(reads) == len(factors.varying) == 2 and reads[0].dtype is reads[1].dtype
    return reads if is_pair and reads[0].producer is not reads[1].producer else []


def _keeps_its_rows(stage: Stored) -> bool:
    """Tell whether a stage only moves whole, aligned rows, as a fetch can."""
    if not isinstance(stage.expressions[0], ProducerLoad) or len(stage.accesses) != 1:
        return False
    step, rest = stage.accesses[0].offset.split(stage.op.axis[-1].var)
    is_aligned = normalize(rest.expr() % (CHUNK_BYTES // 2), Facts()).value == 0
    return step.value == 1 and is_aligned and not rest.mentions({stage.op.axis[-1].var})


def _is_deep(feature: IterVar) -> bool:
    return may_reach(feature.dom.extent, _DEEPEST + 1)


def _padded(feature: IterVar, family: Family) -> int:
    unit = _PANEL if family == "wgmma" else SIDE
    return _PANEL if _is_deep(feature) else ceil_div(length(feature.dom.extent), unit) * unit


def _fits_tile(read: ProducerLoad, side: IterVar, feature: IterVar, family: Family, is_sum: bool) -> bool:
    """Tell whether a read is a box with one side of the space, and has zeros wherever a tile's terms run out."""
    if not is_box(read.indices, [side.var, feature.var]) or not {side.var, feature.var} <= read.variables:
        return False
    index, size = next(
        x for x in zip(read.indices, read_tensor(read).shape, strict=True) if feature.var in x[0].variables
    )
    is_whole = is_constant(feature) and length(feature.dom.extent) % _padded(feature, family) == 0
    return not is_sum or is_whole or (index is feature.var and (Poly.of(size) - Poly.of(feature.dom.extent)).value == 0)


def find_method(plan: Plan, chip: Chip, family: Family, job: Job, stages: Sequence[Stored]) -> Method | None:
    """Find out whether each large reduction is a product of halves, and each sink one that registers can hold."""
    inlined: dict[Stored, list[Stored]] = {}
    reads: list[tuple[ProducerLoad, IterVar, bool]] = []  # each with its feature, and whether it is of the rows
    products = [x for x in job.large if x.op.reduce_axis]
    for stage in (*products, *job.sinks):
        is_sink, whole = stage in job.sinks, stage.op.reduction
        features = job.space.own_axes(stage) if is_sink else stage.op.reduce_axis
        digits = {x for own in job.space.sinks.get(stage, {}).values() for x in own}
        if whole is None or len(features) > 1 or plain_reducer(whole.combiner) is None or not whole.dtype.is_float:
            return None
        if is_sink and (not digits.issuperset(whole.axis) or any(map(_is_deep, features))):
            return None
        for feature in features:
            inputs = {x.tensor for x in stage.accesses if x.depends_on(feature) and x.tensor.dtype is FLOAT32}
            own = [x for x in stages if x.tensor in inputs and x.op.reduction is None and not x.calls_out]
            halves = _halves(_widened(plan, stage.tensor, own), feature)
            row, column = job.axis(stage, job.rows), job.axis(stage, job.columns)
            sides = [(row, column) if row.var in x.variables else (column, row) for x in halves]
            if [x for x, _ in sides if x is column] != [column] or feature.dom.min is not ZERO:
                return None
            for read, (side, other) in zip(halves, sides, strict=True):
                is_supported = read.dtype is not BFLOAT16 or chip.arch >= 80
                if (
                    other.var in read.variables
                    or not is_supported
                    or not _fits_tile(read, side, feature, family, not is_sink)
                ):
                    return None
                reads.append((read, feature, side is row))
            if sum(x.producer is halves[-1].producer for x in reads_in(_widened(plan, stage.tensor, own).body[0])) > 1:
                return None
            direct = {x.tensor for x in stage.accesses} & set(map(read_tensor, halves))
            for x in (*own, *(x for x in stages if x.tensor in direct and _keeps_its_rows(x))):
                inlined.setdefault(x, []).append(stage)
    is_deep = any(_is_deep(x.op.reduce_axis[0]) for x in products)
    tilings = list(_tilings(chip, family, job, reads, is_deep)) if products else []
    return Method(family, tilings, inlined, is_deep) if tilings else None


def _tilings(
    chip: Chip, family: Family, job: Job, reads: Sequence[tuple[ProducerLoad, IterVar, bool]], is_deep: bool
) -> Iterator[Tiling]:
    """Yield the tilings whose sums fit the registers, and whose operands fit shared memory."""
    widths = [_padded(x, family) for sink in job.sinks for x in job.space.own_axes(sink)]
    products = sum(bool(x.op.reduce_axis) for x in job.large)
    is_wide = any(_padded(x, family) > _PANEL for _, x, _ in reads)
    first = _DEEP if is_deep else _BY_WARPS if family == "mma" else _WIDE if is_wide else _NARROW
    is_transposed = any(x.var not in read.indices[-1].variables and not is_row for read, x, is_row in reads)
    for tiling in (*first, *_SMALL):
        tiles = {
            (read.producer, is_row): ceil_div(_padded(x, family), _PANEL) * ROW_BYTES * tiling[not is_row]
            * (_DEEP_STAGES if _is_deep(x) else 1 if is_row else 2)
            for read, x, is_row in reads
        }  # fmt: skip
        sums = tiling.rows * (sum(widths) + tiling.columns * (products + bool(widths) / 2)) / tiling.threads
        is_useful = tiling.rows <= max(job.size(job.rows), 64) and tiling.columns <= max(job.size(job.columns), 64)
        can_transpose = not is_transposed or tiling.columns % _PANEL == 0
        if sums <= _MOST_SUMS and sum(tiles.values()) + 4096 <= chip.shared_bytes and is_useful and can_transpose:
            yield tiling


def fetch_operand(
    plan: Plan, chip: Chip, family: Family, anchor: Tensor, copy: Tensor, sides: Sequence[int], threads: int
) -> None:
    """Fill a shared stage whose tile has the dimensions `sides`, by the copy engine or by the threads."""
    stage, has_engine = plan[copy], family == "wgmma" and chip.has_copy_engine and sides[-1] == copy.ndim - 1
    if has_engine and is_view(plan, copy) and plan.choose(anchor, "copy_engine", True, [False]) and works("tma", chip):
        stage.bulk_copy()
    else:
        innermost(plan, copy, axes := [stage.op.axis[n] for n in sides])
        fetch_chunks(stage, Feed(Way.DIRECT, True, Order()), threads, sides=axes)


class OnTensorCores:
    """Schedule a kernel."""

    def __init__(self, kernel: Kernel, chip: Chip, method: Method) -> None:
        self.kernel, self.plan, self.chip, self.family = kernel, kernel.plan, chip, method.family
        self.tiling, self.warps, plan = kernel.tiling, (kernel.tiling.threads // WARP, 1), kernel.plan
        self.anchor, feature = kernel.job.sinks[-1].tensor, kernel.features[0]
        features = {x: axis for x in (*kernel.large, *kernel.members) if (axis := kernel.axis(x, feature)) is not None}
        shared = list(self._in_shared_memory(features))
        products = {x: self._factored(x) for x in features if x in kernel.large}
        tiles = [x for x in kernel.inside if kernel.axis(x, COLUMN) is not None]
        for tensor in (x for x in tiles if x.dtype in HALVES and not plan[x].op.reduce_axis):
            self._inline(tensor)  # so that a product rounds it, two at a time

        loops = {x: kernel.in_blocks(x) for x in kernel.roots}
        block = kernel.roots[-1], loops[kernel.roots[-1]][0]
        for root in kernel.roots[:-1]:
            plan[root].compute_with(*block)
        tile, columns = kernel.in_tiles(block)
        steps = {x: self._multiply(sums) for x, sums in products.items()}
        self.only_summed = only_summed(kernel)
        self.like = next(iter(products.values()))
        for tensor in (x for x in (*kernel.inside, *kernel.members) if x not in products.values()):
            self._hold(tensor, columns[tensor] if tensor in columns else kernel.axis(tensor, COLUMN))
        if tile is not block and not method.is_deep:
            plan[tile[0]].pipeline(tile[1], 2)
        for operand, copy in shared:
            self._fetch(operand, copy, steps.get(operand.readers[0]) or (block if operand.has(ROW) else tile))
        self._cache_vectors(block, tile, [copy for _, copy in shared])
        for root, (_, row, own) in loops.items():
            self._store(root, row, own, block)

    def _in_shared_memory(self, features: dict[Tensor, IterVar]) -> Iterator[tuple[Operand, Tensor]]:
        """Cache the products' operands. Those that read the same tiles share a cache."""
        halves = {x: _halves(_widened(self.plan, x), feature) for x, feature in features.items()}
        for operand in list(self.kernel.operands(halves)):
            groups: dict[object, list[Tensor]] = {}
            for reader in operand.readers:
                key = reader if _is_deep(features[reader]) else _padded(features[reader], self.family)
                groups.setdefault(key, []).append(reader)
            for own in groups.values():
                yield operand._replace(readers=own), self.plan.cache_read(operand.tensor, "shared", own, indirect=True)

    def _factored(self, product: Tensor) -> Tensor:
        kernel, sums = self.kernel, self.kernel.follow(self.plan.factor_out(product), product)
        kernel.inside.insert(kernel.inside.index(product), sums)
        kernel.large[sums] = kernel.large[product]
        self._inline(product)
        return sums

    def _inline(self, tensor: Tensor) -> None:
        self.plan[tensor].compute_inline()
        self.kernel.inside.remove(tensor)
        self.kernel.large.pop(tensor, None)

    def _multiply(self, sums: Tensor) -> Place | None:
        """Put a large product on tensor cores. If it is deep, return its loop over steps."""
        stage, (row, column) = self.plan[sums], self.kernel.axes(sums, [ROW, COLUMN])
        (k,), step = stage.op.reduce_axis, None
        shape = self.tiling.rows, self.tiling.columns, _padded(k, self.family)
        if _is_deep(k):
            step, k = stage.split(k, _PANEL)
            stage.pipeline(step, _DEEP_STAGES)
        innermost(self.plan, sums, [*([] if step is None else [step]), row, column, k])
        stage.mma(row, column, k, shape, self.warps, self.family)
        return None if step is None else (sums, step)

    def _hold(self, tensor: Tensor, column: IterVar | None) -> None:
        kernel, stage = self.kernel, self.plan[tensor]
        row, *features = kernel.axes(tensor, [ROW, *kernel.features])
        innermost(self.plan, tensor, [row, *features, *([] if column is None else [column])])
        if column is not None and tensor in self.only_summed:
            stage.quick_math()
        elif any(find(x, Div) for x in described(self.plan, tensor).expressions):
            stage.quick_math(factors=False)
        if not features or column is None:
            stage.in_registers(row, column, self.like)
            return
        options = {"tf32": True} if self.chip.allows_tf32 else {}
        rarely = {"flush_every": STEPS_OF_HALVES} if all(x.dtype in HALVES for x in kernel.roots) else {}
        shape = self.tiling.rows, _padded(features[0], self.family), self.tiling.columns
        stage.mma(row, features[0], column, shape, self.warps, self.family, left_in_registers=True, **options, **rarely)  # type: ignore[arg-type]

    def _fetch(self, operand: Operand, copy: Tensor, at: Place) -> None:
        self.plan.paragraph()
        self.plan[copy].compute_at(*at)
        sides = sorted(operand.dimension(x) for x in (ROW if operand.has(ROW) else COLUMN, self.kernel.features[0]))
        fetch_operand(self.plan, self.chip, self.family, self.anchor, copy, sides, self.tiling.threads)

    def _cache_vectors(self, block: Place, tile: Place, done: Collection[Tensor]) -> None:
        """Keep what each row needs in registers, and fetch what each column needs with the tile."""
        for operand in [x for x in self.kernel.operands() if x.tensor not in done and x.has(ROW) != x.has(COLUMN)]:
            if operand.has(COLUMN):
                stage = self.plan[self.plan.cache_read(operand.tensor, "shared", operand.readers, indirect=True)]
                stage.compute_at(*tile)
                fetch_together(stage, 1, {"threadIdx.x": self.tiling.threads})
            elif tile is not block:
                stage = self.plan[self.plan.cache_read(operand.tensor, "local", operand.readers, indirect=True)]
                stage.compute_at(*block)
                innermost(self.plan, stage.tensor, [row := stage.op.axis[operand.dimension(ROW)]])
                stage.in_registers(row, None, self.like)

    def _store(self, root: Tensor, row: IterVar, features: Sequence[IterVar], block: Place) -> None:
        plan, kernel, stage = self.plan, self.kernel, self.plan[root]
        plan.paragraph()
        if not features:
            stage.in_registers(row, None, self.like)
            return
        (column,) = features
        members = (
            x for x in kernel.members for own in kernel.axes(x, kernel.features) if own.dom.extent is column.dom.extent
        )
        stage.vectorize(stage.distribute(row, column, next(members)))
