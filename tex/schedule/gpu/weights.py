"""A product's left operand in registers: the *weights*, which the threads compute from other stages that they hold.

W = where(j <= i, exp(S - M), 0)
C += mma(W, V)

Float32 weights go in two pieces of the right operand's type. The range of float16 is narrow, so for that each row is
first scaled by a power of 2 that suits its largest weight so far, and the sums follow that *unit*.

An infinite element would make NaN of a piece that is 0, and of the weight 0 of a term that the sum leaves out. So a
tile that may have either is searched first, and if an element is not finite, is added up without tensor cores.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tex.arith.poly import integer
from tex.base.chips import WARP
from tex.dtype import FLOAT16, FLOAT32, INT32, UINT16, UINT32
from tex.schedule.gpu.fragments import Scope, ThreadTile, across_lanes
from tex.schedule.tensor_cores import Tile
from tex.schedule.weighted_sums import WeightedSum
from tex.tir.api.intrinsics import reinterpret
from tex.tir.buffer import Buffer
from tex.tir.expr import FALSE, TRUE, BufferLoad, Cast, Expr, Max, Min, Select, Var, cast, const, negate
from tex.tir.faults import unlikely
from tex.tir.gpu.instructions import DeviceFunction, in_any_thread, shuffled
from tex.tir.gpu.layouts import CHUNK_BYTES, COLUMNS, ROWS, Distributed, Fragments
from tex.tir.indices import with_values
from tex.tir.queries.conditions import conjoin
from tex.tir.stmt import ForKind, IfThenElse, Stmt, allocate, guard, loop, seq, store_all

_LARGEST_UNIT, _TOP = 100, 14  # as powers of 2: a unit, and the largest weight of a row once it is scaled
_BIAS, _FRACTION_BITS = 127, 23  # of a float32
LEAST_NORMAL = const(2.0**-126, FLOAT32)  # which stands for a smaller factor, as 0 would make NaN of an infinite sum

Factor = Callable[[ThreadTile], Expr]  # at each element
Multiply = Callable[[Factor], Stmt]  # the sums, by a power of 2


class Weights:
    """The statements around a product whose left operand is `held` in registers, in so many `pieces`."""

    def __init__(self, tile: Tile, scope: Scope, factors: WeightedSum, sums: Distributed) -> None:
        (rows, columns, self._k), (height, _, depth) = tile.loops, tile.shape
        self._scope, self._factors, self._sums = scope, factors, sums
        self._own = ThreadTile(scope, Fragments((height, depth), tile.layout.warps), (rows, self._k))
        self._rows = ThreadTile(scope, tile.layout, (rows, None))
        self._results = ThreadTile(scope, tile.layout, (rows, columns))
        self.held = self._own.layout.buffer(f"{sums.name}.weights", FLOAT32, span=sums.span)
        self.is_wide = factors.weight.dtype is FLOAT32
        self.pieces = 2 if self.is_wide and not tile.allows_tf32 else 1
        self.is_scaled = self.is_wide and factors.read.dtype is FLOAT16
        self._unit, self._next = (tile.layout.buffer(f"{sums.name}.{x}", FLOAT32, [ROWS]) for x in ("unit", "next"))

    def step(self, product: Stmt, right: Buffer, masks: Sequence[Expr], multiply: Multiply) -> Stmt:
        """Compute the weights, and add their product. `masks` are the guards for which `right` has no zeros."""
        own = self._own
        value = Select(self._exists(), own.value(_unrounded(self._factors.weight)), const(0, FLOAT32))
        weight = own.element_of(self.held)
        steps = [own.store(weight, value)]
        if self.is_scaled:
            steps.append(self._follow_unit(multiply))
            product = seq([own.store(weight, weight * own.element_of(self._unit)), product])
        is_exposed = TRUE if self.is_wide else self._is_cut(masks)
        steps.append(product if is_exposed is FALSE else self._with_care(product, right, is_exposed))
        return allocate([self.held], seq(steps))

    def around(self, steps: Stmt, multiply: Multiply) -> Stmt:
        if not self.is_scaled:
            return steps
        start = self._rows.store(self._rows.element_of(self._unit), const(2.0**_LARGEST_UNIT, FLOAT32))
        return allocate([self._unit], seq([start, steps, multiply(lambda x: _inverse(x.element_of(self._unit)))]))

    def _exists(self) -> Expr:
        own = self._own
        return conjoin([own.limits[COLUMNS], *map(own.value, [*own.point.guards, *self._factors.conditions])])

    def _follow_unit(self, multiply: Multiply) -> Stmt:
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
            multiply(lambda x: Max(x.element_of(self._next) * _inverse(x.element_of(self._unit)), LEAST_NORMAL)),
            rows.store(unit, top),
        ]
        return allocate([self._next], seq(steps))

    def _is_cut(self, masks: Sequence[Expr]) -> Expr:
        tests = [self._own.holds_throughout(with_values(x, self._own.positions)) for x in masks]
        return TRUE if any(x is None for x in tests) else negate(conjoin(x for x in tests if x is not None))

    def _with_care(self, product: Stmt, right: Buffer, is_exposed: Expr) -> Stmt:
        """The threads share the search, and all of them then take the same way."""
        found = BufferLoad(Buffer(f"{right.name}.found", UINT32, (), "local", span=right.span), ())
        alike = shuffled("shfl", cast(in_any_thread(found), UINT32), 0, WARP)  # so the compiler knows that lanes agree
        search = guard(is_exposed, seq([self._search(right, found), store_all([found], [alike])]))
        choice = IfThenElse(unlikely(found != 0), self._one_by_one(), product)
        return allocate([found.buffer], seq([store_all([found], [const(0, UINT32)]), search, choice]))

    def _search(self, right: Buffer, found: BufferLoad) -> Stmt:
        """Take two elements at a time, as float16. So a bfloat16 from 2¹²¹ up is found too, which does no harm."""
        lanes, (turn, lane) = CHUNK_BYTES // right.dtype.itemsize, (Var(x, INT32) for x in ("turn", "lane"))
        chunk, threads = (
            Buffer(f"{right.name}.chunk", right.dtype, (integer(lanes),), "local"),
            self._own.layout.threads,
        )
        size = self._own.layout.shape[COLUMNS] * self._results.layout.shape[COLUMNS]
        width, place = size // int(right.shape[0]), (turn * threads + self._scope.thread) * lanes % size
        load = store_all([BufferLoad(chunk, (lane,))], [BufferLoad(right, (place // width, place % width + lane))])
        low, high = (cast(reinterpret(UINT16, BufferLoad(chunk, (lane * 2 + n,))), UINT32) for n in (0, 1))
        test = store_all([found], [DeviceFunction(UINT32, "taint", (found, low | high << 16))])
        parts = [loop(lane, integer(lanes), load, ForKind.VECTORIZED)]
        parts.append(loop(lane, integer(lanes // 2), test, ForKind.UNROLLED))
        return loop(turn, integer(math.ceil(size / lanes / threads)), allocate([chunk], seq(parts)), ForKind.UNROLLED)

    def _one_by_one(self) -> Stmt:
        """Add each term that exists. That fact and its weight move to arrays that a loop can index."""
        own, rows, results, loops = self._own, self._rows, self._results, self._scope.loops
        rounded = cast(cast(own.element_of(self.held), self._factors.weight.dtype), FLOAT32)
        values, digits, k = (rounded, cast(self._exists(), INT32)), own.layout.register_digits, loops.variables[self._k]
        shape, types = tuple(integer(x.extent) for x in digits), {"weight": FLOAT32, "exists": INT32}
        arrays = [Buffer(f"{self._sums.name}.{x}", y, shape, "local", span=self.held.span) for x, y in types.items()]
        of_rows = [results.layout.buffer(f"{x.name}.now", x.dtype, [ROWS]) for x in arrays]

        def at(row: Expr, term: Expr) -> list[BufferLoad]:
            return [BufferLoad(x, tuple(digit.of({ROWS: row, COLUMNS: term}) for digit in digits)) for x in arrays]

        taken = [shuffled("shfl", x, k // 2 % 4, 4) for x in at(rows.places[ROWS], k)]
        take = rows.for_each(store_all([*map(rows.element_of, of_rows)], taken))
        weight, exists, total = map(results.element_of, (*of_rows, self._sums))
        term = weight * cast(results.value(self._factors.read), FLOAT32)
        term = term * results.element_of(self._unit) if self.is_scaled else term
        add = results.for_each(store_all([total], [total + Select(exists != 0, term, const(0, FLOAT32))]))
        copy = own.for_each(store_all(at(*own.places.values()), values))
        return allocate(arrays, seq([copy, loop(k, loops.extents[self._k], allocate(of_rows, seq([take, add])))]))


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
