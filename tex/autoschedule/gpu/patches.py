"""Reductions in which a thread computes a patch of results, from a patch of each operand in its registers.

for i, j in 3 × 3:                               x = X[4y : 4y + 6, 4x : 4x + 6], with zeros for the padding
    Y[y, x] += P[y + i, x + j] * W[i, j]    =>   Y[4y : 4y + 4, 4x : 4x + 4] = 144 products, unrolled

This serves the sliding windows: depthwise convolutions, pools and correlations, and their gradients. The halos of
neighbouring threads overlap in the first cache. It also serves the products that are too narrow for a block's tile.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, product
from typing import NamedTuple

from tex.arith.poly import Poly
from tex.autoschedule.common.graph import Stored, TensorAccess, ceil_div, work
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.gpu.elementwise import bind_threads, block_size
from tex.autoschedule.gpu.strides import (
    LINE,
    WIDEST,
    are_foreseen,
    count,
    in_memory_order,
    is_fixed,
    largest_reads,
    size,
    stride,
)
from tex.base.cached_property import cached_property
from tex.base.chips import WARP, Chip
from tex.te.fallbacks import is_fallback
from tex.te.tensor import Tensor
from tex.tir.axis import IterVar
from tex.tir.expr import Binary, FloorDiv, FloorMod, IntImm, ProducerLoad, Var
from tex.tir.node import walk

Sizes = Mapping[Var, int]  # how many neighbouring values each variable takes; 1 for those left out

_MOST_RESULTS, _MOST_VALUES = 32, 112  # that a thread holds
_MOST_UNROLLED, _MOST_CODE = 640, 3072  # terms, and the operations that they are written with
_LONGEST_WINDOW = 32  # taps along one axis that are unrolled together
_BUSY = 1 / 4  # of the threads that a chip holds, which are enough if each has a patch
_USUAL_PATCH = 12  # results
_SETUP = 12  # cycles of a multiprocessor, in which a warp finds its place


def has_reuse(stage: Stored) -> bool:
    """Whether neighbouring results need the same elements of every operand that changes from term to term."""
    results, terms = [x for x in stage.op.axis if stage.extents[x] > 1], stage.long_reduce_axes

    def overlaps(index: Poly) -> bool:
        steps = [abs(index.slope(x.var) or math.inf) for x in results]
        return any(step < abs(index.slope(k.var) or 0) * stage.extents[k] for step in steps for k in terms)

    operands = [x for x in stage.accesses if any(map(x.depends_on, terms))]
    return bool(operands) and all(
        not all(map(x.depends_on, results)) or any(map(overlaps, x.indices)) for x in operands
    )


def _span(index: Poly, sizes: Sizes) -> float:
    """Count the values from an index's least to its greatest, in a patch that starts at a multiple of its size."""
    span = 1.0
    for (atom, *others), step in index.select(lambda x, _: any(sizes.keys() & y.variables for y in x)).terms.items():
        match atom:
            case Var() if not others:
                own = float(sizes[atom])
            case FloorDiv(x, IntImm(_, n)) if not others and (inner := _span(Poly.of(x), sizes)) < math.inf:
                own = ceil_div(int(inner) + (Poly.of(x).constant % n if inner % n == 0 else n - 1), n)
            case FloorMod(x, IntImm(_, n)) if not others and _span(Poly.of(x), sizes) % n == 0:
                own = n
            case _:
                return math.inf
        span += abs(step) * (own - 1)
    return span


def _box(access: TensorAccess, sizes: Sizes) -> float:
    return math.prod(_span(x, sizes) for x in access.indices)


class _Sum:
    """A reduction that is computed in the patches of a stage, which reads it at `indices`."""

    def __init__(self, stage: Stored, indices: Sequence[Poly]) -> None:
        self.stage, self.indices = stage, indices
        self.terms = in_memory_order(stage, stage.op.reduce_axis) if stage.takes_any_order else stage.op.reduce_axis

    @cached_property
    def operands(self) -> list[TensorAccess]:
        """The reads as they are written, such as those of a padding that is inlined."""
        stage = self.stage
        return Stored(stage.op, stage.origin, list(stage.op.expressions), stage.is_result, stage.extents).accesses

    @cached_property
    def instructions(self) -> int:
        """Those of one term. Conversions are mostly shared, and a product fuses with its addition."""
        whole = self.stage.op.reduction
        return 1 if whole is None else max(work(whole.source) - 2, 1)

    @cached_property
    def most_unrolled(self) -> int:
        """The terms that may be unrolled together. A copy's tests of indices take time to build, even if they fold."""
        nodes = walk(self.stage.op.body[0], lambda x: isinstance(x, ProducerLoad))
        return min(_MOST_UNROLLED, ceil_div(_MOST_CODE, 1 + sum(isinstance(x, Binary) for x in nodes)))

    def can_hold(self, operand: TensorAccess, sizes: Sizes) -> bool:
        is_alone = sum(x.tensor is operand.tensor for x in self.operands) == 1
        return is_alone and not any(x.expr().reads for x in operand.indices) and _box(operand, sizes) < math.inf

    def results(self, patch: Sizes) -> dict[Var, float]:
        spans = {axis.var: _span(index, patch) for axis, index in zip(self.stage.op.axis, self.indices, strict=True)}
        return {var: span for var, span in spans.items() if span > 1}

    def windows(self) -> Iterator[dict[Var, int]]:
        """Yield the sets of terms that could be unrolled together. Terms that must keep their order do."""
        whole = {k.var: int(k.dom.extent) for k in self.terms if is_fixed([k]) and self.stage.extents[k] > 1}
        yield {}
        if all(k.var in whole or self.stage.extents[k] == 1 for k in self.terms):
            yield whole
        for k in self.terms if self.stage.takes_any_order else self.terms[-1:]:
            extent = whole.get(k.var, 0)
            yield {k.var: next((x for x in (8, 7, 6, 5, 4) if extent % x == 0), 8)} if extent > 8 or not extent else {}
            yield {k.var: extent} if 0 < extent <= _LONGEST_WINDOW else {}


class _Patch(NamedTuple):
    cycles: float
    sizes: dict[Var, int]
    windows: list[dict[Var, int]]  # for each sum


class _Costs:
    """What patches of a stage would cost: the instructions of each warp, and the lines that it asks the cache for."""

    def __init__(self, chip: Chip, out: Stored, sums: Sequence[_Sum]) -> None:
        self.chip, self.out, self.sums = chip, out, sums
        self.extents = {x: count(out, [x]) if are_foreseen([x]) else 64 for x in out.op.axis if out.extents[x] > 1}
        self.steps = {
            (x, n): {axis: self._step(x, operand, axis) for axis in self.extents}
            for x in sums
            for n, operand in enumerate(x.operands)
        }

    @staticmethod
    def _step(own: _Sum, operand: TensorAccess, axis: IterVar) -> int:
        """Count the bytes that an operand moves with each step of an axis of the stage."""
        moved = [x for x, index in zip(own.stage.op.axis, own.indices, strict=True) if index.mentions({axis.var})]
        return stride(operand, moved[-1]) * operand.tensor.dtype.itemsize if moved else 0

    def _sides(self, axis: IterVar) -> list[int]:
        """List the sizes that a patch may have along an axis: powers of two, and the short ones that divide it."""
        extent = self.extents[axis]
        divisors = {x for x in (7, extent) if extent % x == 0 and x <= 8}
        return sorted({x for x in (2, 4, 8, 16) if x < extent} | divisors)

    def patches(self) -> Iterator[dict[Var, int]]:
        """Yield the patches along up to two of the stage's inner axes, with its last or without."""
        axes = [*self.extents]
        for others in (x for number in range(3) for x in combinations(axes[-5:-1], number)):
            for own in dict.fromkeys([others, (*others, *axes[-1:])]):
                for sizes in (x for x in product(*map(self._sides, own)) if math.prod(x) <= _MOST_RESULTS):
                    yield {axis.var: n for axis, n in zip(own, sizes, strict=True)}

    def _lines(self, steps: Mapping[IterVar, int], patch: Sizes) -> float:
        """Count the lines that one request of a warp touches."""
        threads, run, runs = float(WARP), 1.0, 1.0
        for axis in reversed(self.extents):
            own = min(ceil_div(self.extents[axis], patch.get(axis.var, 1)), threads)
            step, threads = steps[axis] * patch.get(axis.var, 1), threads / own
            if step <= max(run, LINE):
                run += step * (own - 1)
            else:
                runs *= own
        return runs * math.ceil(run / LINE)

    def _of_a_sum(self, own: _Sum, patch: Sizes, window: Sizes) -> float:
        spans = own.results(patch)
        if (results := math.prod(spans.values())) * math.prod(window.values()) > own.most_unrolled:
            return math.inf
        sizes = {var: int(span) for var, span in spans.items()} | dict(window)
        terms, values = math.prod(sizes.values()), results * len(own.stage.op.body)
        cycles = terms * own.instructions / 4
        for n, operand in enumerate(own.operands):
            loads = _box(operand, sizes) if own.can_hold(operand, sizes) else terms
            values += loads if own.can_hold(operand, sizes) else 0
            lanes = _lanes(operand.indices[-1], operand.tensor, sizes) if operand.indices else 1
            cycles += loads / 4 + loads / lanes * (self._lines(self.steps[own, n], patch) + 0.5)
        steps = math.prod(ceil_div(count(own.stage, [k]), window.get(k.var, 1)) for k in own.terms)
        return steps * (cycles + 2) if values <= _MOST_VALUES or terms == 1 else math.inf

    def price(self, patch: dict[Var, int]) -> _Patch:
        out, cycles, windows = self.out, float(_SETUP), []
        for own in self.sums:
            least, window = min(((self._of_a_sum(own, patch, x), x) for x in own.windows()), key=lambda x: x[0])
            cycles += least
            windows.append(window)
        if out.op.axis:
            steps = {x: size(out.op.shape[n + 1 :]) * out.tensor.dtype.itemsize for n, x in enumerate(out.op.axis)}
            lanes = _lanes(Poly.atom(out.op.axis[-1].var), out.tensor, patch)
            cycles += 2 * math.prod(patch.values()) / lanes * self._lines(steps, patch)
        return _Patch(cycles * max(self.threads(patch), _BUSY * self.chip.threads), patch, windows)

    def threads(self, patch: Sizes) -> float:
        used = math.prod(n / (ceil_div(n, patch.get(x.var, 1)) * patch.get(x.var, 1)) for x, n in self.extents.items())
        return count(self.out, self.out.op.axis) / math.prod(patch.values()) / used


def _lanes(index: Poly, tensor: Tensor, sizes: Sizes) -> int:
    """Count the elements of a patch's last dimension that one access can move."""
    whole, span = Poly.of(tensor.shape[-1]), _span(index, sizes)
    starts = [step * sizes.get(atom, 1) if isinstance(atom, Var) else step for (atom, *_), step in index.terms.items()]
    numbers = index.constant, *starts, whole.constant, *whole.terms.values()
    return math.gcd(max(WIDEST // tensor.dtype.itemsize, 1), int(span), *numbers) if span < math.inf else 1


def follows(stage: Stored, out: Stored) -> bool:
    """Whether a patch of `out` needs a patch of a reduction, which few other patches need."""
    reads = [x for x in out.accesses if x.tensor.op is stage.origin]
    if stage.op.reduction is None or stage.only_reader is not out or len({x.offset.expr() for x in reads}) != 1:
        return False
    variables = {axis.var for axis in out.op.axis}
    is_apart = all(len(x.expr().variables & variables) <= 1 and not x.expr().reads for x in reads[0].indices)
    uses_all = all(reads[0].depends_on(x) or out.extents[x] == 1 for x in out.op.axis)
    return is_apart and uses_all and count(stage, stage.op.axis) >= count(out, out.op.axis)


def schedule_patches(plan: Plan, chip: Chip, out: Stored, reductions: Sequence[Stored]) -> None:
    """Schedule a stage with the reductions that follow it; or a reduction by itself, which is then the only one."""
    own = [Poly.atom(axis.var) for axis in out.op.axis]
    sums = {
        x: _Sum(x, own if x is out else next(y.indices for y in out.accesses if y.tensor.op is x.origin))
        for x in reductions
    }
    costs = _Costs(chip, out, [sums[x] for x in reductions if not is_fallback(x.op)])
    cheapest = sorted(map(costs.price, costs.patches()), key=lambda x: x.cycles)[:8]
    shapes = [[x.sizes.get(axis.var, 1) for axis in out.op.axis] for x in cheapest if x.cycles < math.inf]
    options = ["x".join(map(str, shape)) for shape in shapes]
    patch = cheapest[options.index(plan.choose(out.tensor, "patch", options[0], options))]

    tensors = {x: plan.cache_write(x.tensor, "local", wide=True) if x is out else x.tensor for x in reductions}
    stage, outer, inner = plan[out.tensor], list[IterVar](), list[IterVar]()
    for axis in out.op.axis:
        rest, *own_part = stage.split(axis, patch.sizes[axis.var]) if axis.var in patch.sizes else [axis]
        outer, inner = [*outer, rest], inner + own_part
    if inner:
        stage.reorder(*outer, *inner)
        stage.vectorize(inner[-1])
    for loop in inner[:-1]:
        stage.unroll(loop)
    thread = bind_threads(stage, stage.fuse(*outer), block_size(plan, out, chip, int(costs.threads(patch.sizes))))
    windows = dict(zip(costs.sums, patch.windows, strict=True))
    for x, tensor in tensors.items():
        plan[tensor].compute_at(out.tensor, thread)
        _in_windows(plan, tensor, sums[x], patch.sizes, windows.get(sums[x]))


def _in_windows(plan: Plan, tensor: Tensor, own: _Sum, patch: Sizes, window: Sizes | None) -> None:
    """Go through the terms a window at a time, with the operands of each in registers. A fallback has no window."""
    stage, outer, inner = plan[tensor], list[IterVar](), list[IterVar]()
    axes = {k.var: k for k in stage.op.reduce_axis}
    for k in (axes[x.var] for x in own.terms):
        rest, *taps = stage.split(k, window[k.var]) if window and k.var in window else [k]
        outer, inner = [*outer, rest], inner + taps
    spans = own.results(patch)
    results = [x for x, like in zip(stage.op.axis, own.stage.op.axis, strict=True) if like.var in spans]
    stage.reorder(*outer, *inner, *results)
    for loop in (*inner, *results):
        stage.unroll(loop)
    sizes = {var: int(span) for var, span in spans.items()} | dict(window or {})
    for operand in own.operands if window is not None else ():
        if own.can_hold(operand, sizes) and _box(operand, sizes) > 1:
            held = plan[plan.cache_read(operand.tensor, "local", [tensor])]
            held.compute_at(tensor, outer[-1])
            *rows, last = (x for x, index in zip(held.op.axis, operand.indices, strict=True) if _span(index, sizes) > 1)
            for loop in rows:
                held.unroll(loop)
            held.vectorize(last)


def split_among_threads(plan: Plan, chip: Chip, stage: Stored) -> Tensor | None:
    """If a reduction has too few patches to fill the chip, deal its terms out, and return the partial results.

    Where the neighbours in memory are terms, as in a filter's gradient in NCHW, neighbouring threads take those.
    """
    results, terms = count(stage, stage.op.axis), count(stage, stage.op.reduce_axis)
    largest = max(largest_reads(stage), key=lambda x: size(x.tensor.shape))
    room = sum(size(x.shape) * x.dtype.itemsize for x in {x.tensor for x in stage.accesses}) // (8 * results)
    parts = min(int(2 * _BUSY * chip.threads * min(_USUAL_PATCH, results) / results), terms // 8, room)
    if parts < 2 or terms < 2 * WARP or not plan.choose(stage.tensor, "split", True, [False]):
        return None
    own, axes = plan[stage.tensor], in_memory_order(stage, stage.long_reduce_axes)
    has_runs = any(stride(largest, x) == 1 and count(stage, [x]) >= WARP // 2 for x in stage.op.axis)
    taken, left = list[IterVar](), list[IterVar]()
    lengths = {k: count(stage, [k]) for k in axes}
    if is_along := not has_runs and stride(largest, axes[-1]) <= 4 and parts >= min(lengths[axes[-1]], WARP):
        length = lengths.pop(last := axes.pop())
        if length > 2 * WARP:
            rest, last = own.split(last, WARP)
            lengths[rest], length = ceil_div(length, WARP), WARP
            axes.append(rest)
        parts //= length
    for k in axes:
        if parts < 2:
            left.append(k)
        elif lengths[k] <= parts and is_fixed([k]):
            taken.append(k)
            parts //= lengths[k]
        else:
            inside = math.prod(lengths[x] for x in axes[axes.index(k) + 1 :])
            part, rest = own.split(k, ceil_div(lengths[k], parts) if is_fixed([k]) else ceil_div(2 * WARP, inside))
            taken, left, parts = [*taken, part], [*left, rest], 1
    taken += [last] if is_along else []
    own.reorder(*taken, *left)
    return plan.rfactor(stage.tensor, own.fused(taken), -1 if is_along else 0)
