"""A product's left operand in registers: the *weights*, which the threads compute from other stages that they hold.

W = where(j <= i, exp(S - M), 0)
C += mma(W, V)

Float32 weights go in two pieces of the right operand's type. The range of float16 is narrow, so for that each row is
first scaled by a power of 2 that suits its largest weight so far, and the sums follow that *unit*.

A term that the sum leaves out has the weight 0, which would make NaN of an infinite element. So a tile that has such
terms is searched for those first, and if it has one, is added up without tensor cores.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tex.arith.poly import integer
from tex.base.chips import WARP
from tex.dtype import FLOAT16, FLOAT32, INT32
from tex.schedule.gpu.fragments import Scope, ThreadTile, across_lanes
from tex.schedule.tensor_cores import Tile
from tex.schedule.weighted_sums import WeightedSum
from tex.tir.api.intrinsics import reinterpret
from tex.tir.buffer import Buffer
from tex.tir.expr import LT, TRUE, BufferLoad, Cast, Expr, Max, Min, Select, Var, cast, const, negate
from tex.tir.faults import unlikely
from tex.tir.gpu.instructions import DeviceFunction, shuffled
from tex.tir.gpu.layouts import CHUNK_BYTES, COLUMNS, ROWS, Distributed, Fragments
from tex.tir.indices import with_values
from tex.tir.queries.conditions import conjoin
from tex.tir.stmt import NOTHING, ForKind, IfThenElse, LetStmt, Stmt, allocate, guard, loop, seq, store_all

_LARGEST_UNIT, _TOP = 100, 14  # as powers of 2: a unit, and the largest weight of a row once it is scaled
_BIAS, _FRACTION_BITS = 127, 23  # of a float32

Multiply = Callable[[Callable[[ThreadTile], Expr]], Stmt]  # the sums, by a factor that it asks for at each element


class Weights:
    """The statements around a product whose left operand is `held` in registers, in so many `pieces`."""

    def __init__(self, tile: Tile, scope: Scope, factors: WeightedSum, sums: Distributed) -> None:
        (rows, columns, self._k), (height, _, depth) = tile.loops, tile.shape
        self._scope, self._factors, self._sums = scope, factors, sums
        self._own = ThreadTile(scope, Fragments((height, depth), tile.layout.warps), (rows, self._k))
        self._rows = ThreadTile(scope, tile.layout, (rows, None))
        self._results = ThreadTile(scope, tile.layout, (rows, columns))
        self.held = self._own.layout.buffer(f"{sums.name}.weights", FLOAT32, span=sums.span)
        is_wide = factors.weight.dtype is FLOAT32
        self.pieces = 2 if is_wide and not tile.allows_tf32 else 1
        self.is_scaled = is_wide and factors.read.dtype is FLOAT16
        self._unit, self._next = (tile.layout.buffer(f"{sums.name}.{x}", FLOAT32, [ROWS]) for x in ("unit", "next"))

    def step(self, product: Stmt, right: Buffer, masks: Sequence[Expr], multiply: Multiply) -> Stmt:
        """Compute the weights, and add their product. `masks` are the guards for which `right` has no zeros."""
        own = self._own
        value = Select(self._exists(), own.value(_unrounded(self._factors.weight)), const(0, FLOAT32))
        steps = [own.store(own.element_of(self.held), value), self._scaled(multiply) if self.is_scaled else NOTHING]
        return allocate([self.held], seq([*steps, self._with_care(product, right, masks) if masks else product]))

    def around(self, steps: Stmt, multiply: Multiply) -> Stmt:
        if not self.is_scaled:
            return steps
        start = self._rows.store(self._rows.element_of(self._unit), const(2.0**_LARGEST_UNIT, FLOAT32))
        return allocate([self._unit], seq([start, steps, multiply(lambda x: _inverse(x.element_of(self._unit)))]))

    def _exists(self) -> Expr:
        own = self._own
        return conjoin([own.limits[COLUMNS], *map(own.value, [*own.point.guards, *self._factors.conditions])])

    def _scaled(self, multiply: Multiply) -> Stmt:
        def larger(a: Expr, b: Expr) -> Expr:
            return DeviceFunction(FLOAT32, "max", (a, b))

        own, rows, weight = self._own, self._rows, self._own.element_of(self.held)
        unit, top = rows.element_of(self._unit), rows.element_of(self._next)
        exponent = Max(reinterpret(INT32, top) >> _FRACTION_BITS & 255, const(_BIAS + _TOP - _LARGEST_UNIT))
        steps = [
            rows.store(top, const(0, FLOAT32)),
            own.store(own.element_of(self._next), larger(own.element_of(self._next), abs(weight))),
            rows.for_each(across_lanes(top, larger, 4)),
            rows.store(top, Min(unit, reinterpret(FLOAT32, 2 * _BIAS + _TOP - exponent << _FRACTION_BITS))),
            multiply(lambda x: x.element_of(self._next) * _inverse(x.element_of(self._unit))),
            rows.store(unit, top),
            own.store(weight, weight * own.element_of(self._unit)),
        ]
        return allocate([self._next], seq(steps))

    def _with_care(self, product: Stmt, right: Buffer, masks: Sequence[Expr]) -> Stmt:
        """Every warp searches the whole tile, so all of them take the same way."""
        total = BufferLoad(Buffer(f"{right.name}.total", FLOAT32, (), "local", span=right.span), ())
        tests = [self._own.holds_throughout(with_values(x, self._own.positions)) for x in masks]
        is_cut = TRUE if any(x is None for x in tests) else negate(conjoin(x for x in tests if x is not None))
        search = guard(is_cut, self._add_up(right, total))
        choice = IfThenElse(unlikely(negate(LT(abs(total), const(math.inf, FLOAT32)))), self._one_by_one(), product)
        return allocate([total.buffer], seq([store_all([total], [const(0, FLOAT32)]), search, choice]))

    def _add_up(self, right: Buffer, total: BufferLoad) -> Stmt:
        lanes, (turn, lane) = CHUNK_BYTES // right.dtype.itemsize, (Var(x, INT32) for x in ("turn", "lane"))
        chunk = BufferLoad(Buffer(f"{right.name}.chunk", right.dtype, (integer(lanes),), "local"), (lane,))
        height = int(right.shape[0])
        width = self._own.layout.shape[COLUMNS] * self._results.layout.shape[COLUMNS] // height  # without its padding
        place = (turn * WARP + self._scope.thread % WARP) * lanes
        load = store_all([chunk], [BufferLoad(right, (place // width, place % width + lane))])
        add = store_all([total], [total + cast(chunk, FLOAT32)])
        parts = loop(lane, integer(lanes), load, ForKind.VECTORIZED), loop(lane, integer(lanes), add, ForKind.UNROLLED)
        turns = loop(turn, integer(height * width // lanes // WARP), allocate([chunk.buffer], seq(parts)))
        alike = store_all([total], [shuffled("shfl", total, 0, WARP)])  # which tells the compiler that lanes agree
        return seq([turns, across_lanes(total, lambda a, b: a + b, WARP), alike])

    def _one_by_one(self) -> Stmt:
        """Add each term that exists. That fact and its weight move to arrays that a loop can index."""
        own, results, loops = self._own, self._results, self._scope.loops
        rounded = cast(cast(own.element_of(self.held), self._factors.weight.dtype), FLOAT32)
        values, digits, k = (rounded, cast(self._exists(), INT32)), own.layout.register_digits, loops.variables[self._k]
        shape, names = tuple(integer(x.extent) for x in digits), (Var("weight", FLOAT32), Var("exists", INT32))
        arrays = [Buffer(f"{self._sums.name}.{x.name}", x.dtype, shape, "local", span=self.held.span) for x in names]

        def at(row: Expr, term: Expr) -> list[BufferLoad]:
            return [BufferLoad(x, tuple(digit.of({ROWS: row, COLUMNS: term}) for digit in digits)) for x in arrays]

        (weight, exists), total = names, results.element_of(self._sums)
        term = weight * cast(results.value(self._factors.read), FLOAT32)
        add = store_all([total], [total + Select(exists != 0, term, const(0, FLOAT32))])
        for name, element in zip(names, at(results.places[ROWS], k), strict=True):
            add = LetStmt(name, shuffled("shfl", element, k // 2 % 4, 4), add)
        copy = own.for_each(store_all(at(*own.places.values()), values))
        return allocate(arrays, seq([copy, loop(k, loops.extents[self._k], results.for_each(add))]))


def _inverse(unit: Expr) -> Expr:
    """Divide 1 by a power of 2."""
    return reinterpret(FLOAT32, (2 * _BIAS << _FRACTION_BITS) - reinterpret(INT32, unit))


def _unrounded(x: Expr) -> Expr:
    """Give a float32 that the product rounds to this value."""
    match x:
        case Select(condition, yes, no):
            return Select(condition, _unrounded(yes), _unrounded(no))
        case Cast(_, value) if value.dtype is FLOAT32:
            return value
    return cast(x, FLOAT32)
