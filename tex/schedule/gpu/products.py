"""A block's tile of a product, as one statement for the tensor cores.

for step in range(n):                          for step in range(n):
    for i, j, k in tile:                 =>        C += mma(A, B.T)
        C[i, j] += A[i, k] * B[j, k]

The statement always multiplies whole tiles. Rows and columns past an edge give sums that nothing reads. Terms past an
edge must add nothing: so an operand has zeros wherever its tile leaves its tensor, and each term that a guard would
skip is proved to lie outside both.

Tensor cores truncate as they add, which biases a long sum. So the sums are *flushed* now and then, into ordinary ones.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.poly import Poly, integer
from tex.arith.simplify import normalize, simplify
from tex.dtype import FLOAT32, INT32
from tex.errors import ScheduleError
from tex.schedule.gpu.fragments import Scope, ThreadTile, correction_of
from tex.schedule.gpu.weights import LEAST_NORMAL, Factor, Weights
from tex.schedule.loops import Loops, Point
from tex.schedule.lower.long_sums import carry, carry_nothing, take_back
from tex.schedule.lower.placement import Placed
from tex.schedule.relations import ancestors
from tex.schedule.tensor_cores import SIDE, Tile, refusal, sums_of
from tex.schedule.weighted_sums import WeightedSum, weighted_sum
from tex.te.contraction import as_contraction
from tex.te.tensor import Tensor, read_tensor
from tex.tir.axis import AxisKind, Range
from tex.tir.buffer import Buffer, product, row_major
from tex.tir.expr import (
    EQ,
    FALSE,
    GE,
    LT,
    ONE,
    TRUE,
    ZERO,
    BufferLoad,
    Cast,
    Expr,
    ProducerLoad,
    Select,
    Var,
    const,
)
from tex.tir.faults import unlikely
from tex.tir.gpu.instructions import STEP_BYTES, Mma, whole
from tex.tir.gpu.layouts import COLUMNS, ROWS, Distributed
from tex.tir.indices import with_values
from tex.tir.queries.conditions import conjoin, conjuncts, is_inside
from tex.tir.stmt import NOTHING, Stmt, allocate, guard, seq, store_all

FLUSHED_TERMS = 4096  # which truncation leaves within 1e-4 of their magnitudes
_RARE = 32  # steps between two flushes, from which the flushed sums may stay in memory
_MOST_PLAIN_FLUSHES = 1024  # whose own rounding is within that too


class TileOperand(NamedTuple):
    """An operand's read, with its dimension for the rows or the columns, and that for the terms."""

    read: ProducerLoad
    own: int
    terms: int


def _refusal(stage: Placed, why: str, fix: str) -> ScheduleError:
    return refusal(stage.name, why, fix, tile_of(stage).span)


def tile_of(stage: Placed) -> Tile:
    assert stage.stage.tile_on_tensor_cores is not None
    return stage.stage.tile_on_tensor_cores


def operands_of(stage: Placed) -> tuple[TileOperand | WeightedSum, TileOperand]:
    """Find the left and the right operand of a stage on tensor cores."""
    tile, found = tile_of(stage), as_contraction(stage.op)
    rows, columns, k = tile.loops
    terms = {axis.var for axis in ancestors(stage.stage.relations, [k])}

    def operand(read: ProducerLoad, own: Var, other: Var) -> TileOperand:
        moved = [[n for n, x in enumerate(read.indices) if x.variables & by] for by in ({own}, terms, {other})]
        match moved:
            case [[first], [second], []] if first != second:
                return TileOperand(read, first, second)
        why = f"`{read}` needs one dimension for {own.name}, another for {k.name}, and none for {other.name}"
        raise _refusal(stage, why, "call s.as_matrices")

    if tile.holds_left:
        if (factors := weighted_sum(stage.op, columns)) is None:
            why = f"it is no float32 sum, from 0, whose only factor along {columns.name} is a tensor of halves"
            raise _refusal(stage, why, "give the right operand a stage")
        if tile.layout.warps[COLUMNS] > 1 or tile.depth % SIDE:
            why = f"a left operand in registers takes warps one below the other, and {SIDE} terms at a time"
            raise _refusal(stage, why, f"give mma a single column of warps, and a multiple of {SIDE} terms")
        return factors, operand(factors.read, columns.var, rows.var)
    parts = () if found is None or not found.is_sum_of_products else (found.left, found.right)
    reads = [x for part in parts if isinstance(x := part.value if isinstance(part, Cast) else part, ProducerLoad)]
    if len(reads) != 2 or reads[0].producer is reads[1].producer:
        fix = "call s.as_matrices, which gives each operand a stage"
        raise _refusal(stage, "it is not a sum, from 0, of the products of two tensors' elements", fix)
    types = reads[0].dtype, reads[1].dtype
    if sums_of(*types) is not stage.op.body[0].dtype:
        fix = "multiply float16 or bfloat16 into float32, or int8 or uint8 into int32"
        raise _refusal(stage, f"it sums products of {types[0]} and {types[1]} as {stage.op.body[0].dtype}", fix)
    if types[0] is FLOAT32 and not tile.allows_tf32:
        fix = "call s.in_pieces first, which loses nothing; or accept that with tf32=True"
        raise _refusal(stage, "they keep only 11 of the 24 bits of a float32", fix)
    if tile.depth * types[0].itemsize % STEP_BYTES:
        raise _refusal(
            stage,
            f"they take {STEP_BYTES // types[0].itemsize} terms at a time, not {tile.depth}",
            "make the terms of the tile a multiple of that",
        )
    left, right = reads if rows.var in reads[0].variables else reads[::-1]
    return operand(left, rows.var, columns.var), operand(right, columns.var, rows.var)


def _as_operand_of(stage: Placed, reader: Placed) -> TileOperand | None:
    operands = () if reader.stage.tile_on_tensor_cores is None else operands_of(reader)
    return next((x for x in operands if isinstance(x, TileOperand) and read_tensor(x.read) in stage.tensors), None)


def as_operand(stage: Placed) -> tuple[Placed, TileOperand] | None:
    """Find the first stage on tensor cores that this one is a shared operand of."""
    uses = {x: _as_operand_of(stage, x) for x in stage.readers if stage.scope == "shared"}
    products = [(reader, x) for reader, x in uses.items() if x is not None]
    if products and (len(products) < len(uses) or len({frozenset(x[1:]) for _, x in products}) > 1):
        raise _refusal(products[0][0], f"its operand {stage.name} has other readers", "give each a cache of its own")
    return next(iter(products), None)


def whole_tile(stage: Placed, loops: Loops, facts: Facts) -> tuple[Point, list[Var], Facts]:
    """Give an iteration anywhere in the whole tile, its row, column and term, and the facts there."""
    tile, leaves = tile_of(stage), loops.leaves
    place = len(leaves) - len(tile.loops)
    if set(leaves[place:]) != set(tile.loops) or any(x.depth > place for x in stage.children):
        why = "its rows, columns and terms must be its innermost loops, with no stage attached to them"
        raise _refusal(stage, why, f"reorder them, and attach its operands at {leaves[max(place - 1, 0)].name}")
    sizes = dict(zip(tile.loops, tile.shape, strict=True))
    for leaf in (x for x in leaves if x in sizes or x.kind is not AxisKind.REDUCE):
        if not facts.proves_less(Poly.of(loops.extents[leaf]), Poly.number(sizes.get(leaf, 1) + 1)):
            why = f"a block needs {loops.extents[leaf]} of {leaf.name}, and the tile has {sizes.get(leaf, 1)}"
            is_depth = leaf.kind is AxisKind.REDUCE
            fix = "split the terms by the tile's depth" if is_depth else "attach it where its reader takes one tile"
            raise _refusal(stage, why, fix)
    places = {leaf: Var(leaf.name, INT32) for leaf in tile.loops}
    inside = loops.enter(facts, place).within_extents({places[x]: integer(n) for x, n in sizes.items()})
    return loops.at(loops.variables | places), list(places.values()), inside


def operand_region(stage: Placed, readers: Mapping[Placed, tuple[Loops, Facts]], outside: Facts) -> list[Range]:
    """Find the whole tile of an operand, which may reach past its tensor. `outside` holds where it is attached."""
    first, *others = (_tile_read_by(x, *known, _as_operand_of(stage, x), outside) for x, known in readers.items())
    for reader, other in zip([*readers][1:], others, strict=True):
        pairs = (pair for a, b in zip(first, other, strict=True) for pair in zip(a, b, strict=True))
        if any(normalize(x - y, outside).value != 0 for x, y in pairs):
            why = f"its operand {stage.name} has other readers, which take other tiles"
            raise _refusal(reader, why, "give each a cache of its own")
    return first


def _tile_read_by(
    stage: Placed, loops: Loops, facts: Facts, operand: TileOperand | None, outside: Facts
) -> list[Range]:
    assert operand is not None
    point, (row, column, term), inside = whole_tile(stage, loops, facts)
    (rows, columns, depth), is_left = tile_of(stage).shape, operand.read is not operands_of(stage)[1].read
    moving = {operand.own: (row, rows) if is_left else (column, columns), operand.terms: (term, depth)}
    region = []
    for n, index in enumerate(operand.read.indices):
        var, extent = moving.get(n, (None, 1))
        start = normalize(with_values(index, point.values), inside) - (0 if var is None else Poly.atom(var))
        if start.mentions(inside.loops.keys() - outside.loops.keys()) or start.expr().reads:
            why = f"the tiles of `{operand.read}` are not the boxes that {read_tensor(operand.read).name} holds"
            raise _refusal(stage, why, "call s.as_matrices, and attach each operand just outside the tile's loops")
        region.append(Range(start.expr(), integer(extent)))
    return region


class Product:
    """A stage on tensor cores: one `step`, its `correction`, and what stands `around` the loops over the steps."""

    def __init__(self, stage: Placed, scope: Scope, buffers: dict[Tensor, Buffer]) -> None:
        self._stage, self._loops, self._tile, loops = stage, scope.loops, tile_of(stage), scope.loops
        sums, (left, right), tile = buffers[stage.tensors[0]], operands_of(stage), self._tile
        if not isinstance(sums, Distributed):
            raise _refusal(stage, "it is stored whole", "call s.cache_write, and attach that at its reader's blocks")
        shared = {x: buffers[read_tensor(x.read)] for x in (left, right) if isinstance(x, TileOperand)}
        if buffer := next((x for x in shared.values() if x.scope != "shared"), None):
            fix = f'call s.cache_read({buffer.name}, "shared", [{stage.name}]), and attach that at each step'
            raise _refusal(stage, f"its operand {buffer.name} is {buffer.scope}", fix)
        self._sums, self._own = sums, ThreadTile(scope, tile.layout, tile.loops[:2])
        self._weights = Weights(tile, scope, left, sums) if isinstance(left, WeightedSum) else None
        is_scaled, factor = bool(self._weights and self._weights.is_scaled), correction_of(stage, loops)

        outer = [x for x in loops.leaves[: -len(tile.loops)] if x.kind is AxisKind.REDUCE]
        extents = [loops.extents[x] for x in outer]
        self._number, self._steps = row_major([loops.variables[x] for x in outer], extents), product(extents)
        self._every = tile.flush_every or max(FLUSHED_TERMS // tile.depth, 1)
        is_wanted = sums.dtype is FLOAT32 and (tile.flush_every is not None or stage.stage.sums_in_blocks)
        due = integer(tile.flush_from + self._every)
        self._flushes = simplify(LT(due, self._steps), scope.facts) if is_wanted else const(False)
        self._flushed = sums.another("flushed", is_cold=self._every >= _RARE)
        self._owed: tuple[ThreadTile, Distributed] | None = None
        if self._flushes is not FALSE and (is_scaled or factor is not None):
            has_columns = factor is not None and tile.loops[COLUMNS].var in factor.variables
            each = self._own if has_columns else ThreadTile(scope, tile.layout, (tile.loops[ROWS], None))
            self._owed = each, tile.layout.buffer(f"{sums.name}.owed", FLOAT32, [*each.places])
        self.correction = NOTHING if factor is None else self._multiply(lambda x: x.value(factor))

        needed, masks = self._needed(left, right, scope.facts)
        self._is_one_step = not (outer or masks or (self._weights and self._weights.is_wide)) and needed is TRUE
        if isinstance(left, TileOperand):
            first, ends_in_k, pieces = shared[left], left.terms > left.own, 1
        else:
            assert self._weights is not None
            first, ends_in_k, pieces = self._weights.held, True, self._weights.pieces
        starts, ends = (
            (whole(sums, "rw"), whole(first, "r"), whole(shared[right], "r")),
            (ends_in_k, right.terms > right.own),
        )
        mma: Stmt = Mma(*starts, *ends, tile.depth, tile.family, pieces, self._is_one_step)
        self._mma = guard(
            needed, self._weights.step(mma, shared[right], masks, self._rescale) if self._weights else mma
        )

    def _needed(self, left: TileOperand | WeightedSum, right: TileOperand, facts: Facts) -> tuple[Expr, list[Expr]]:
        """Find the guards of the terms that the operands' zeros do not stand in for.

        All of a tile must share the first. The others are *masks*, which only weights in registers can have.
        """
        loops, (*_, k), reduction = self._loops, self._tile.loops, self._stage.op.reduction
        assert reduction is not None
        point, places, inside = whole_tile(self._stage, loops, facts)
        operands = [x for x in (left, right) if isinstance(x, TileOperand)]
        conditions = left.conditions if isinstance(left, WeightedSum) else [reduction.condition]
        guards = [*point.guards, LT(places[-1], loops.extents[k]), *(with_values(x, point.values) for x in conditions)]
        is_read = is_inside([point.values[x.var] for x in self._stage.op.axis], self._stage.op.shape)
        has_terms = [with_values(is_inside(x.read.indices, read_tensor(x.read).shape), point.values) for x in operands]
        known = [inside.assuming(simplify(conjoin([is_read, x]), inside)) for x in has_terms]
        parts = conjuncts(simplify(conjoin(guards), inside))
        needed = [part for part in parts if any(simplify(part, x) is not TRUE for x in known)]
        masks = [x for x in needed if x.reads or x.variables & set(places)]
        if masks and isinstance(left, TileOperand):
            why = f"they add all the terms of a tile, but the sum has only those where `{masks[0]}`"
            fix = "split the terms by the tile's depth; and in place of a `where`, give both operands zeros"
            raise _refusal(self._stage, why, fix)
        at_loops = {place: loops.variables[leaf] for place, leaf in zip(places, self._tile.loops, strict=True)}
        return conjoin(x for x in needed if x not in set(masks)), [with_values(x, at_loops) for x in masks]

    @property
    def step(self) -> Stmt:
        done = self._number + 1 - self._tile.flush_from
        is_due = conjoin(
            [self._flushes, GE(done, ONE), EQ(done % self._every, ZERO), LT(self._number + 1, self._steps)]
        )
        count = Poly.of(self._steps).value
        is_few = count is not None and count - self._tile.flush_from <= _MOST_PLAIN_FLUSHES * self._every
        flush = seq([self._pay(), self._for_each_sum(_flush if is_few else carry), self._owe_nothing()])
        return seq([self._mma, guard(unlikely(is_due), flush)])

    def around(self, steps: Stmt) -> Stmt:
        start = self._for_each_sum(lambda own, _: store_all([own], [const(0, own.dtype)]))
        before = guard(self._flushes, self._for_each_sum(carry_nothing))
        after = guard(self._flushes, seq([self._pay(), self._for_each_sum(take_back)]))
        arrays = [] if before is NOTHING else [self._flushed, *(self._owed[1:] if self._owed else ())]
        steps = self._weights.around(steps, self._rescale) if self._weights else steps
        return allocate(
            arrays, seq([NOTHING if self._is_one_step else start, self._owe_nothing(), before, steps, after])
        )

    def _multiply(self, factor_at: Factor) -> Stmt:
        """Multiply all that has been summed. The flushed sums are *owed* the factor until the next flush."""
        arrays = [(self._own, self._sums), *([self._owed] if self._owed else [])]
        return seq(tile.store(own := tile.element_of(array), own * factor_at(tile)) for tile, array in arrays)

    def _rescale(self, unit_at: Factor) -> Stmt:
        """Multiply all that has been summed by a power of 2. What is owed does not become 0 by that."""
        sums = self._own.element_of(self._sums)
        steps = [self._own.store(sums, sums * unit_at(self._own))]
        if self._owed:
            tile, owed = self._owed[0], self._owed[0].element_of(self._owed[1])
            scaled = owed * unit_at(tile)
            least = Select(owed < 0, -LEAST_NORMAL, Select(owed > 0, LEAST_NORMAL, owed))
            steps.append(tile.store(owed, Select(scaled == 0, least, scaled)))
        return seq(steps)

    def _pay(self) -> Stmt:
        if self._owed is None:
            return NOTHING
        owed = self._own.element_of(self._owed[1])
        return self._for_each_sum(lambda _, flushed: store_all([flushed], [flushed * owed]))

    def _owe_nothing(self) -> Stmt:
        if self._owed is None:
            return NOTHING
        tile, owed = self._owed
        return tile.store(tile.element_of(owed), const(1, FLOAT32))

    def _for_each_sum(self, step: Callable[[BufferLoad, BufferLoad], Stmt]) -> Stmt:
        """Have each thread apply `step` to each of its sums, and to the flushed part of that."""
        return self._own.for_each(step(self._own.element_of(self._sums), self._own.element_of(self._flushed)))


def _flush(own: BufferLoad, flushed: BufferLoad) -> Stmt:
    return seq([store_all([flushed], [flushed + own]), store_all([own], [const(0, own.dtype)])])
