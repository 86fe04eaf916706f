"""How each operand of a product on tensor cores reaches shared memory.

The quick way is a copy of 16 bytes at a time, in the background. That needs an operand whose rows or terms are aligned
runs of its tensor. A kernel before the product can make it so; or the product's threads compute the elements.
From sm_90, one thread has the copy engine fetch a tile that is a plain box.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from enum import Enum
from itertools import product as pairs_of
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import normalize
from tex.autoschedule.common.graph import ceil_div, work
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.gpu.matrices import Order, Orders, Product, Side
from tex.autoschedule.gpu.self_test import works
from tex.autoschedule.gpu.tilings import Tiling, cycles_of_a_pass
from tex.base.chips import Chip
from tex.schedule.analysis.reads import unproved_tensors
from tex.schedule.gpu.boxes import as_view
from tex.schedule.lower.storage import Arrangement
from tex.schedule.matrices import seeing_through
from tex.schedule.pieces import PIECES, as_copy
from tex.te.tensor import ComputeOp, Tensor, offset_of, read_tensor, reads_in, strides_of
from tex.tir.axis import IterVar, Range
from tex.tir.buffer import row_major
from tex.tir.expr import ONE, ZERO, Expr, ProducerLoad
from tex.tir.gpu.layouts import CHUNK_BYTES
from tex.tir.node import walk

_MOST_GROWTH = 2  # of a stored matrix, over the tensors that it is made from
_COPY_SHARE = 0.12  # of a product's time, that the instructions take which copy one operand in chunks of 16 bytes
_READ_WORK = 8  # instructions for each read of a computed element, with its index and its wait


class Way(Enum):
    DIRECT = "direct"  # copied from its tensor
    NARROW = "narrow"  # likewise, but 8 or 4 bytes at a time, as its runs are aligned only to those
    PACKED = "packed"  # copied from a copy of its tensor, which has another dimension last
    STORED = "stored"  # copied from the whole matrix
    COMPUTED = "computed"


class Feed(NamedTuple):
    way: Way
    ends_in_k: bool  # whether its tile has the terms for its last dimension
    order: Order  # what it needs of the axes of that dimension
    cycles: float = 0  # that it adds
    scratch_bytes: int = 0
    dimension: int = -1  # of a packed tensor, that which comes last
    transposes: bool = False  # whether the tensor's memory runs across that dimension
    chunk_bytes: int = CHUNK_BYTES  # of one copy


def choose_feeds(product: Product, chip: Chip, in_pieces: bool) -> list[tuple[Feed, Feed, Orders]]:
    """List the pairs of feeds that agree on an order of the terms, from the quickest down."""
    found = []
    for left, right in pairs_of(*(_Feeder(product, x, chip, in_pieces).feeds() for x in (product.left, product.right))):
        if (terms := _joint(*(x.order if x.ends_in_k else Order() for x in (left, right)))) is not None:
            rows, columns = (Order() if x.ends_in_k else x.order for x in (left, right))
            found.append((left, right, Orders(rows, columns, terms)))
    return sorted(found, key=lambda x: x[0].cycles + x[1].cycles)


def _joint(a: Order, b: Order) -> Order | None:
    short, long = sorted((a, b), key=lambda x: len(x.last))
    agree = short.last == long.last[len(long.last) - len(short.last) :]
    return long if agree and (not short.last or short.multiple == long.multiple) else None


def fastest_axis(product: Product, value: Expr) -> IterVar | None:
    """Find the axis that moves the largest tensor of a value by the least."""
    read = max(reads_in(value), key=lambda x: product.bytes_of(read_tensor(x)))
    offset = product.offset_of(read)
    slopes = {x: abs(slope) for x in product.op.root_axes if (slope := offset.slope(x.var))}
    return min(slopes, key=lambda x: (slopes[x], -product.count([x])), default=None)


class _Feeder:
    def __init__(self, product: Product, operand: Side, chip: Chip, in_pieces: bool) -> None:
        self.product, self.operand, self.chip, self.in_pieces = product, operand, chip, in_pieces
        self.pieces = PIECES[operand.dtype] if in_pieces else 1
        self.itemsize = 2 if in_pieces else operand.dtype.itemsize
        self.lanes = CHUNK_BYTES // self.itemsize
        self.elements = product.count([x for x in product.op.root_axes if x.var in operand.value.variables])
        self.fastest = fastest_axis(product, operand.value)
        # Only halves can be transposed on their way to the tensor cores.
        self.directions = {True: product.terms, False: operand.own} if self.itemsize == 2 else {True: product.terms}

    def feeds(self) -> Iterator[Feed]:
        if (copy := as_copy(self.operand.value)) is not None:
            guard, read = copy
            for ends_in_k, axes in self.directions.items():
                free = [x for x in axes if x.var not in guard.variables and x.dom.extent is not ONE]
                if not self.in_pieces and (direct := self._direct(read, free, ends_in_k)):
                    yield direct
                yield from filter(None, (self._packed(read, x, ends_in_k) for x in free))
        yield from self._stored()
        if not self.in_pieces:
            yield from self._computed()

    def _is_aligned(self, x: Poly, chunk_bytes: int = CHUNK_BYTES) -> bool:
        return normalize(x.expr() % (chunk_bytes // self.itemsize), Facts()).value == 0

    def _direct(self, read: ProducerLoad, axes: Collection[IterVar], ends_in_k: bool) -> Feed | None:
        for size in (x for x in (CHUNK_BYTES, 8, 4) if x > self.itemsize):
            if run := self._aligned_run(read, axes, size):
                cycles = (CHUNK_BYTES // size - 1) * _COPY_SHARE * self._cycles_of_product
                way = Way.DIRECT if size == CHUNK_BYTES else Way.NARROW
                return Feed(way, ends_in_k, Order(run), cycles, chunk_bytes=size)
        return None

    def _aligned_run(self, read: ProducerLoad, axes: Collection[IterVar], chunk_bytes: int) -> tuple[IterVar, ...]:
        """Find the fewest axes that go through neighbours in whole, aligned chunks. There may be none."""
        rest, length, run = self.product.offset_of(read), Poly.number(1), list[IterVar]()
        while not self._is_aligned(length, chunk_bytes):
            axis = next((x for x in axes if (rest.split(x.var)[0] - length).value == 0), None)
            if axis is None:
                return ()
            rest = rest.split(axis.var)[1] + length * Poly.of(axis.dom.min)
            length, run = length * Poly.of(axis.dom.extent), [axis, *run]
        return tuple(run) if self._is_aligned(rest, chunk_bytes) and not rest.mentions({x.var for x in run}) else ()

    def _packed(self, read: ProducerLoad, axis: IterVar, ends_in_k: bool) -> Feed | None:
        tensor, moved = read_tensor(read), [n for n, x in enumerate(read.indices) if axis.var in x.variables]
        size, is_gathered = self.product.estimate(tensor.shape), any(x.reads for x in read.indices)
        if len(moved) != 1 or tensor.ndim < 2 or is_gathered or size > self.elements:
            return None
        step, rest = Poly.of(read.indices[moved[0]]).split(axis.var)
        if step.value != 1 or rest.mentions({axis.var}) or not self._is_aligned(rest + Poly.of(axis.dom.min)):
            return None
        is_whole, extent = self._is_aligned(Poly.of(axis.dom.extent)), self.product.count([axis])
        growth = ceil_div(extent, self.lanes) * self.lanes / extent
        nbytes = math.ceil(size * growth) * self.pieces * self.itemsize
        waste = (growth - 1) * self._cycles_of_product
        if not ends_in_k and self.operand is self.product.right and axis is not self.operand.own[-1]:
            waste += cycles_of_a_pass(self.chip, 16 * self.product.count(self.product.op.axis), is_launched=False)
        cycles = cycles_of_a_pass(self.chip, self.product.bytes_of(tensor) + nbytes) + waste
        transposes = any(x is not ONE for x in tensor.shape[moved[0] + 1 :])
        order = Order((axis,), 1 if is_whole else self.lanes)
        return Feed(Way.PACKED, ends_in_k, order, cycles, nbytes, moved[0], transposes)

    def _stored(self) -> Iterator[Feed]:
        sources = {read_tensor(x) for x in reads_in(self.operand.value)}
        if self.elements > _MOST_GROWTH * sum(self.product.estimate(x.shape) for x in sources):
            return
        nbytes = self.elements * self.pieces * self.itemsize
        cycles = cycles_of_a_pass(self.chip, self.elements * self.operand.dtype.itemsize + nbytes)
        for ends_in_k, axes in self.directions.items():
            if self.fastest is axes[-1]:
                yield Feed(Way.STORED, ends_in_k, Order((axes[-1],) if len(axes) > 1 else ()), cycles - 1, nbytes)
            transposes = self.fastest not in set(axes)
            yield Feed(Way.STORED, ends_in_k, Order(), cycles * (1.1 if transposes else 2), nbytes, -1, transposes)

    def _computed(self) -> Iterator[Feed]:
        """A thread computes a chunk of neighbours, and shares between them what does not depend on their axis."""
        value, (batch, rows, columns, _) = self.operand.value, self.product.sizes
        others = columns if self.operand is self.product.left else rows
        busy = min(self.chip.processors, batch * ceil_div(rows, 64) * ceil_div(columns, 64))
        parts = [x for x in walk(value) if isinstance(x, Expr) and x.children]

        def cycles(axis: IterVar | None) -> float:
            own = [x for x in parts if axis is None or axis.var in x.variables]
            each = work([value]) * len(own) / len(parts) + _READ_WORK * sum(isinstance(x, ProducerLoad) for x in own)
            return self.elements * ceil_div(others, 128) * each / (busy * 64)

        for ends_in_k, axes in self.directions.items():
            transposes = self.fastest not in set(axes)
            yield Feed(Way.COMPUTED, ends_in_k, Order(), cycles(None) + 1 + transposes, transposes=transposes)
            for axis in (x for x in axes if ends_in_k and self._is_aligned(Poly.of(x.dom.extent))):
                yield Feed(Way.COMPUTED, ends_in_k, Order((axis,)), cycles(axis) + transposes, transposes=transposes)

    @property
    def _cycles_of_product(self) -> float:
        return (
            math.prod(self.product.sizes) * (6 if self.in_pieces else 1) / self.chip.tensor_rate / self.chip.processors
        )


def uses_copy_engine(plan: Plan, chip: Chip, anchor: Tensor, tile: Tensor, tiling: Tiling, steps: int) -> bool:
    """Decide on the copy engine for a tile of a product. It has been seen to pay for wgmma, in a full pipeline."""
    if not chip.has_copy_engine or tiling.family != chip.instructions[0] or not is_view(plan, tile):
        return False
    pays = tiling.family == "wgmma" and steps >= tiling.stages
    return plan.choose(anchor, "copy_engine", pays, [True, False]) and works("tma", chip)


def is_view(plan: Plan, tile: Tensor) -> bool:
    """Tell whether the copy engine can fill a stage, for all sizes."""
    s, op = plan.schedule, plan[tile].op

    def offset(read: ProducerLoad) -> Expr:
        if strides_of(read_tensor(read)):
            return offset_of(read)
        stage = s[read_tensor(read)]
        whole = [Range(ZERO, extent) for extent in read_tensor(read).shape]
        return row_major(*Arrangement(whole, stage.layout, stage.alignments).apply(read.indices))

    assert isinstance(op, ComputeOp)
    view = as_view(op := seeing_through(op, [x for x in s.stages if x.is_inlined]), offset, Facts())
    if isinstance(view, str) or not view.is_aligned or view.first[-1].value != 0:
        return False
    return not s[read_tensor(view.read)].is_inlined and not unproved_tensors(op)


def describe(feeds: Sequence[Feed]) -> str:
    """Name a pair of feeds, for a knob."""
    return ", ".join(f"{x.way.value}{'' if x.ends_in_k else ' transposed'}" for x in feeds)
