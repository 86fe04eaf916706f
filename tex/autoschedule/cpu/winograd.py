"""When a convolution is cheaper by Winograd's algorithm, and the loops of the stages that it then has.

The smaller operand is transformed first, whole. The other goes in blocks, each of which is multiplied and transformed
back while it is in the cache:

for block of rows of tiles, in parallel:         for block of filters, in parallel:
    transform the block's pixels            or       transform those filters
    multiply; transform back; store                  multiply; transform back; store
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from tex.arith.hints import is_foreseen
from tex.autoschedule.common.graph import Stored, ceil_div, estimate
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.common.nests import OuterLoop, parallelize
from tex.autoschedule.common.plan import Plan, rearranged
from tex.autoschedule.cpu.tiles import LATENCY
from tex.schedule.outliers import FILTERS_AT_ONCE
from tex.schedule.winograd import TRANSFORMS, Convolution, as_convolution
from tex.te.tensor import Tensor, read_tensor, reads_in
from tex.tir.axis import IterVar

_LEAST_GAIN = 1.25
_LEAST_TILES = 12  # in a block
# In cycles, for each vector that is transformed.
_OF_FILTERS, _OF_PIXELS = 3, 5


def choose_winograd(plan: Plan, anchor: Stored, machine: Machine) -> Winograd | None:
    if anchor.keeps_order or (conv := as_convolution(anchor.op)) is None:
        return None
    if not anchor.is_whole or not all(is_foreseen(x.dom.extent) for x in (conv.f, conv.y, conv.x, conv.c)):
        return None
    best = min((Winograd(anchor, conv, m, machine) for m in TRANSFORMS), key=Winograd.cycles)
    direct = anchor.steps / 2 / best.lanes + 9 * best.channels * best.filters / best.lanes * _OF_FILTERS
    if min(best.channels, best.filters) < best.lanes:
        return None
    m = plan.choose(anchor.tensor, "winograd", best.m if best.cycles() * _LEAST_GAIN < direct else 0, [0, *TRANSFORMS])
    return Winograd(anchor, conv, m, machine) if m else None


class Winograd:
    def __init__(self, anchor: Stored, conv: Convolution, m: int, machine: Machine) -> None:
        self.anchor, self.conv, self.m, self.machine = anchor, conv, m, machine
        self.lanes, self.points = machine.vector_bits // anchor.tensor.dtype.bits, (m + 2) ** 2
        self.channels, self.filters = estimate(conv.c), estimate(conv.f)
        self.down, self.across = ceil_div(estimate(conv.y), m), ceil_div(estimate(conv.x), m)
        self.tiles = math.prod(map(estimate, conv.batch)) * self.down * self.across
        self.vectors = min(machine.registers // 8, ceil_div(self.filters, self.lanes))

    @property
    def width(self) -> int:
        """How many filters a panel has."""
        return self.vectors * self.lanes

    def cycles(self) -> float:
        vectors = ceil_div(self.filters, self.width) * self.vectors
        step = max(self.tiles / 2, LATENCY / self.vectors) + _OF_FILTERS
        pixels = self.tiles * (self.channels + self.filters) / self.lanes
        return self.points * (self.channels * vectors * step + pixels * _OF_PIXELS)

    def apply(self, plan: Plan, out: Stored) -> None:
        """Replace the convolution and schedule its new stages. `out` is the convolution or its epilogue."""
        self.plan, self.out, self._choose = plan, out.tensor, partial(plan.choose, self.anchor.tensor)
        widest = min(self.machine.registers // 4, ceil_div(self.filters, self.lanes))
        self.vectors = self._choose("panel_vectors", self.vectors, range(1, widest + 1))
        made = plan.winograd(self.anchor.tensor, self.m, True)
        gains, *watching, plain, pixels, columns, image, taps, half, filters, products, rows, tiles = made
        if out is not self.anchor:
            plan[self.anchor.tensor].compute_inline()
        are_large = self._bytes(self.channels * self.filters) > 6 * self.machine.cache_bytes
        by_filters = self._choose("by_filters", self.tiles < self.filters or are_large, [True, False])
        task, strip, tiles_in_task = self._store(by_filters)

        plan[tiles].compute_at(self.out, strip)
        self._sum_plainly(plain, tiles, self._transform_back(rows, tiles))

        plan[products].compute_at(self.out, task)
        is_fixed = all(read_tensor(read) in plan.constants for read in reads_in(self.conv.weight))
        channels, point = self._multiply(products, tiles_in_task, by_filters and not is_fixed)
        if not by_filters:
            plan[image].compute_at(self.out, task)
        if is_fixed:
            plan.precomputed += [packed := self._in_panels(filters, by_filters), *self._with_filters_last(plain)]
            if by_filters:  # each is read once, from memory
                plan[products].prefetch(packed, point, 1, spread=True)
        else:
            if by_filters:
                plan[filters].compute_at(*((products, channels) if channels else (self.out, task)))
            self._transform_filters(taps, half, filters, is_root=not by_filters)
        self._transform_image(pixels, columns, image, is_root=by_filters)
        self._watch_tiles(watching[:3], None if by_filters else task)
        if is_fixed:
            plan.precomputed += [gains, watching[-1]]
        else:
            self._find_gains(gains)
            self._watch_filters(watching[3:], task if by_filters else None)

    def _bytes(self, count: int) -> int:
        """The size of that many transformed tiles."""
        return count * self.points * self.anchor.tensor.dtype.itemsize

    def _store(self, by_filters: bool) -> tuple[IterVar, IterVar, int]:
        """Tile the output by blocks and by strips, which are a row of tiles by a panel.

        Return the loops over both, and the number of tiles in a block.
        """
        stage, conv = self.plan[self.out], self.conv
        own = dict(zip(self.anchor.op.axis, stage.op.axis, strict=True))
        batch = [OuterLoop(own[n], estimate(n)) for n in conv.batch]
        ty, i = stage.split(own[conv.y], self.m)
        panel, f = stage.split(own[conv.f], self.width)
        inner = [i, own[conv.x], f]
        if is_transposed := self.anchor.op.axis[-1] is conv.x:  # in squares
            (f_square, f), (x_square, x) = stage.split(f, self.lanes), stage.split(own[conv.x], self.lanes)
            inner = [f_square, i, x_square, f, x]
        if by_filters:
            tasks = [OuterLoop(panel, ceil_div(self.filters, self.width))]
            rest, tiles = [*(x.axis for x in batch), ty], self.tiles
        else:
            divisors = (n for n in range(1, self.down + 1) if self.down % n == 0)
            size = self._choose("block_rows", self._rows_in_block(), divisors)
            block, ty = stage.split(ty, size)
            tasks = [*batch, OuterLoop(block, ceil_div(self.down, size))]
            rest, tiles = [ty, panel], size * self.across
        stage.reorder(*(loop.axis for loop in tasks), *rest, *inner)
        stage.vectorize(inner[-1])
        if is_transposed:
            stage.unroll(f)
        return parallelize(self.plan, self.out, tasks, self.machine.threads)[-1].axis, rest[-1], tiles

    def _rows_in_block(self) -> int:
        """Pick enough rows to repay reading all the filters, or more if they fit. Equal blocks need less code."""
        fitting = self.machine.cache_bytes // 2 // self._bytes(self.across * (self.channels + self.filters))
        least = min(ceil_div(_LEAST_TILES, self.across), self.down)
        most = min(fitting, self.tiles // self.across // self.machine.threads)
        sizes = [n for n in range(least, max(most, 4 * least) + 1) if self.down % n == 0] or [least]
        return max((n for n in sizes if n <= most), default=sizes[0])

    def _transform_back(self, rows: Tensor, tiles: Tensor) -> IterVar:
        """Schedule the inverse transform, and return the loop in which one tile has one vector of filters."""
        plan, (*_, i, tx, j, f) = self.plan, self.plan[tiles].op.axis
        vector, lanes = plan[tiles].split(f, self.lanes)
        plan[tiles].reorder(tx, vector, i, j, lanes)
        plan[tiles].unroll(j)
        plan[tiles].vectorize(lanes)
        plan[rows].compute_at(tiles, vector)
        *_, i, nu, f = plan[rows].op.axis
        plan[rows].reorder(nu, i)
        plan[rows].unroll(i)
        plan[rows].vectorize(f)
        return vector

    def _sum_plainly(self, plain: Tensor, tiles: Tensor, vector: IterVar) -> None:
        stage = self.plan[plain]
        stage.compute_at(tiles, vector)
        (*_, i, tx, j, f), (c, dy, dx) = stage.op.axis, stage.op.reduce_axis
        stage.reorder(i, dy, dx, c, tx, j, f)  # a row at a time takes little code
        stage.vectorize(f)

    def _with_filters_last(self, plain: Tensor) -> Iterator[Tensor]:
        """Copy the weights of the plain sum so that it reads whole vectors. Trained filters do need it now and then."""
        for access in (x for x in self.anchor.accesses if x.tensor in self.plan.constants):
            place = access.dimension_of(self.conv.f)
            if (
                place is not None
                and access.stride(self.conv.f) > 1
                and access.tensor in self.plan[plain].op.input_tensors
            ):
                axes = self.plan[copy := self.plan.cache_read(access.tensor, "global", [plain])].op.axis
                vector, lanes = self.plan[copy].split(axes.pop(place), self.lanes)
                yield rearranged(self.plan, copy, [vector, *axes, lanes], "global")

    def _watch_tiles(self, stages: Sequence[Tensor], task: IterVar | None) -> None:
        """Schedule the test of the pixels. In a task, it fetches what the transform is about to read."""
        plan, (peaks, windows, _) = self.plan, stages
        (*_, view, y, x), (c,) = plan[peaks].op.axis, plan[peaks].op.reduce_axis
        if self._stride(self.conv.c) == 1:
            lanes = plan.rfactor(peaks, plan[peaks].split(c, self.lanes)[1], -1)
            *_, view, y, x = plan[peaks].op.axis
            plan[peaks].reorder(y, x, view)
            plan[lanes].compute_at(peaks, x)
            *_, view, y, x, lane = plan[lanes].op.axis
            plan[lanes].reorder(y, x, *plan[lanes].op.reduce_axis, view, lane)
            plan[lanes].unroll(view)
            plan[lanes].vectorize(lane)
        else:
            vector, x = plan[peaks].split(x, self.lanes)
            plan[peaks].reorder(c, y, vector, view, x)
            plan[peaks].unroll(view)
            plan[peaks].vectorize(x)
        plan[windows].vectorize(plan[windows].op.axis[-1])
        if task is not None:
            for stage in stages:
                plan[stage].compute_at(self.out, task)

    def _find_gains(self, gains: Tensor) -> None:
        """Schedule the largest weight of each channel. Filters that lie apart are first reduced along their rows."""
        plan, (f, tap) = self.plan, self.plan[gains].op.reduce_axis
        if self._stride(self.conv.f) == 1:
            lanes = plan.rfactor(gains, plan[gains].split(f, self.lanes)[1], -1)
            plan[lanes].reorder(*plan[lanes].op.reduce_axis, plan[lanes].op.axis[-1])
            plan[lanes].vectorize(plan[lanes].op.axis[-1])
            return
        taps = plan.rfactor(gains, tap, -1)
        block, run = plan[taps].split(plan[taps].fuse(*plan[taps].op.axis), 9 * self.lanes)
        plan[taps].reorder(block, *plan[taps].op.reduce_axis, run)
        plan[taps].vectorize(run)
        parallelize(plan, taps, [OuterLoop(block, ceil_div(self.channels, self.lanes))], self.machine.threads)

    def _watch_filters(self, stages: Sequence[Tensor], task: IterVar | None) -> None:
        plan, (peaks, sizes, odd) = self.plan, stages
        (f, tap), (c,) = plan[peaks].op.axis, plan[peaks].op.reduce_axis
        outer, lanes = (tap, f) if self._stride(self.conv.f) == 1 else (f, tap)
        plan[peaks].reorder(outer, c, lanes)
        plan[peaks].vectorize(lanes)
        for stage in (peaks, sizes):
            plan[stage].compute_at(odd, plan[odd].op.axis[0])
        if task is not None:
            plan[odd].compute_at(self.out, task)
        else:
            blocks = OuterLoop(plan[odd].op.axis[0], ceil_div(self.filters, FILTERS_AT_ONCE))
            parallelize(plan, odd, [blocks], self.machine.threads)

    def _multiply(self, products: Tensor, count: int, by_filters: bool) -> tuple[IterVar | None, IterVar]:
        """Tile the products, and return two of their loops.

        One is over blocks of channels, if the filters of all would not stay cached; the other, along a tile's rows.
        """
        stage = self.plan[products]
        (*places, eps, nu, f), (c,) = stage.op.axis, stage.op.reduce_axis
        most = (self.machine.registers - self.vectors - 2) // self.vectors
        apart = places[:-1] if places[-1].dom.extent.variables else []  # or each tile would divide by a size
        count = self.across if apart else count
        even = [ceil_div(count, ceil_div(count, n)) for n in range(most, most // 2, -1)]
        rows = self._choose("tile_rows", even[0], even)
        group, tile = stage.split(stage.fused(places[len(apart) :]), rows)
        panel, f = stage.split(f, self.width)
        depth = self.machine.cache_bytes // 3 // self._bytes(self.width) // self.lanes * self.lanes
        outer = []
        if by_filters and self.channels > depth > 2 * count:
            block, c = stage.split(c, ceil_div(self.channels, ceil_div(self.channels, depth) * self.lanes) * self.lanes)
            outer = [block]
        stage.reorder(*outer, eps, nu, panel, *apart, group, c, tile, f)
        stage.unroll(tile)
        stage.vectorize(f)
        return outer[0] if outer else None, nu

    def _in_panels(self, filters: Tensor, are_outermost: bool = False) -> Tensor:
        """Move the filters' computation to a stage in which each panel is contiguous."""
        eps, nu, c, f = self.plan[filters].op.axis
        panel, f = self.plan[filters].split(f, self.width)
        return rearranged(self.plan, filters, [panel, eps, nu, c, f] if are_outermost else [panel, c, f], "global")

    def _transform_filters(self, taps: Tensor, half: Tensor, filters: Tensor, is_root: bool) -> None:
        plan = self.plan
        eps, nu, c, f = plan[filters].op.axis
        if is_root:
            filters = self._in_panels(filters)
            eps, nu, panel, c, f = plan[filters].op.axis
        plan[filters].storage_align(nu, 2 * self.width, self.width)  # or all α² would fall on one set of the cache
        group, c = plan[filters].split(c, self.lanes)
        vector, f = plan[filters].split(f, self.lanes)
        plan[filters].reorder(*[panel] if is_root else [], group, c, eps, vector, nu, f)
        plan[filters].unroll(nu)
        plan[filters].vectorize(f)
        if is_root:
            parallelize(plan, filters, [OuterLoop(panel, ceil_div(self.filters, self.width))], self.machine.threads)

        plan[half].compute_at(filters, c)
        _, eps, dx, f = plan[half].op.axis
        vector, f = plan[half].split(f, self.lanes)
        plan[half].reorder(dx, vector, eps)
        plan[half].unroll(eps)
        plan[half].vectorize(f)

        plan[taps].compute_at(filters, group)
        *terms, f = plan[taps].op.axis
        if self._stride(self.conv.f) != 1:  # in squares, which are transposed in registers
            square, vector, term, f = plan[taps].tile(plan[taps].fuse(*terms), f, self.lanes, self.lanes)
            plan[taps].reorder(vector, square)
            plan[taps].unroll(term)
        plan[taps].vectorize(f)

    def _stride(self, axis: IterVar) -> int:
        """The least stride with which any read moves along an axis."""
        return min((abs(x.stride(axis)) for x in self.anchor.accesses if x.depends_on(axis)), default=0)

    def _transform_image(self, pixels: Tensor, columns: Tensor, image: Tensor, is_root: bool) -> None:
        plan = self.plan
        eps, nu, *batch, ty, tx, c = plan[image].op.axis
        plan[image].storage_align(nu, 2 * self.width, self.width)
        group, c = plan[image].split(c, min(self.width, 2 * self.lanes))
        vector, c = plan[image].split(c, self.lanes)
        plan[image].reorder(*batch, ty, group, eps, tx, vector, nu, c)
        plan[image].unroll(nu)
        plan[image].vectorize(c)
        if is_root:
            counts = [*map(estimate, self.conv.batch), self.down, ceil_div(self.channels, 2 * self.lanes)]
            loops = [OuterLoop(axis, count) for axis, count in zip([*batch, ty, group], counts, strict=True)]
            group = parallelize(plan, image, loops, self.machine.threads)[-1].axis

        if self._stride(self.conv.x) == 1:  # go down the columns with vectors along the rows, and then transpose
            transposed, columns, declared, pixels = columns, self._by_rows(columns), pixels, self._by_rows(pixels)
            plan[declared].compute_inline()
            plan[transposed].compute_at(image, eps)
            *_, x, c = plan[transposed].op.axis
            *_, x, c = plan[transposed].tile(x, c, self.lanes, self.lanes)
            plan[transposed].unroll(x)
            plan[transposed].vectorize(c)
        plan[columns].compute_at(image, group)
        *_, eps, outer, inner = plan[columns].op.axis
        vector, lanes = plan[columns].split(inner, self.lanes)
        plan[columns].reorder(outer, vector, eps, lanes)
        plan[columns].unroll(eps)
        plan[columns].vectorize(lanes)
        plan[pixels].compute_at(image, group)
        plan[pixels].vectorize(plan[pixels].op.axis[-1])

    def _by_rows(self, tensor: Tensor) -> Tensor:
        """Move a tensor's computation to a stage that has the channels before x."""
        *_, x, c = self.plan[tensor].op.axis
        self.plan[tensor].reorder(c, x)
        return self.plan.cache_write(tensor, "local")
