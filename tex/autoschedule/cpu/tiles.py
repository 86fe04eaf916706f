"""The tile of a reduction: which axis runs along the vectors, and how many rows of them are summed at once.

Every candidate is priced in cycles, on a core that starts two loads and two vector operations in each.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from tex.arith.hints import guess_size
from tex.autoschedule.common.graph import Stored, TensorAccess, ceil_div, work
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.common.paces import pace, periods
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.cpu.decoding import shared_work
from tex.autoschedule.cpu.dimensions import Dimension, dimensions, run_of
from tex.autoschedule.cpu.tables import picks_along
from tex.dtype import BFLOAT16, HALVES, INT8, INT32, UINT8
from tex.schedule.matrices import narrowed
from tex.schedule.wide_sums import with_wide_sums
from tex.te.tensor import Tensor
from tex.tir.api.reduction import plain_reducer
from tex.tir.axis import IterVar
from tex.tir.expr import ZERO, Add, FloorDiv, FloorMod, Mul, ProducerLoad
from tex.tir.node import walk

LATENCY = 5.25  # cycles, before a sum can take its next term: 4 or 5, and a little to spare
_MOST_VECTORS, _MOST_ROWS = 8, 12
_SPARE_REGISTERS = 2  # with fewer, GCC keeps some sums on the stack
_MOST_LINES = 48  # that a tile may take from as many rows of an operand, before they push each other out of the cache
_LINE_BYTES, _WAYS = 64, 7  # of the first cache: a line, and how many of one set can stay beside a passing one
_STRIP_BYTES = 16 << 10  # of sums that are kept in the first cache instead of in registers
_MOST_OPERATIONS = 192  # of all the rows. Long terms share few loads, and their copies take long to compile.
_DIVISION = 16  # operations, with the comparisons and the masks that come of it
_GROUP_COST = 8  # loads that take as long as what a group of weights needs, such as its table
_LONG_PANEL, _LINE_CYCLES = 512, 2  # terms with which it comes from the second cache, and each vector's time
_FULL, _FROM_AFAR = 0.8, 1.2  # the share of the second cache beyond which a panel leaves it, and what that costs
_RAGGED = 1.02  # for a narrower last panel, which takes more code and leaves threads uneven
_LONG_RUN = 16  # terms
_LEAST_ROWS = 4  # that repay a transpose
_LEAST_WORDS = 4  # along a reduce axis, to repay packing by words
_WORTH_TRYING = 2.5  # times the least price, which is only a guess


class RegisterTile(NamedTuple):
    """The sums that are kept in registers: `vectors` along one dimension, in each of `rows` across another."""

    cycles: float
    dims: list[Dimension]
    along: Dimension | None = None  # or else the vectors, if there are any, run along the last reduce axis
    vectors: int = 0
    across: Dimension | None = None
    rows: int = 1
    packed: tuple[TensorAccess, ...] = ()
    transposed: TensorAccess | None = None  # the operand of the rows, if it is copied with the longest reduce axis last
    word: int = 1  # how many neighbouring terms of the innermost reduce axis each lane takes at once

    @property
    def stores_vectors(self) -> bool:
        """Whether its vectors run along the output's rows."""
        return self.along is not None and all(x.extent == 1 for x in self.dims[self.dims.index(self.along) + 1 :])

    @property
    def stores_squares(self) -> bool:
        """Whether its rows run along the output's, so that it is transposed in registers and stored as vectors."""
        return not self.stores_vectors and self._replace(along=self.across).stores_vectors

    @property
    def finishes_rows_together(self) -> bool:
        """Whether its vectors run along the reduction, and its rows make a vector of the output's."""
        is_last = self._replace(along=self.across).stores_vectors
        return self.along is None and self.vectors > 0 and self.rows >= _LEAST_ROWS and is_last

    def copies(self, access: TensorAccess) -> bool:
        return any(x is access for x in (*self.packed, self.transposed))

    def innermost_k(self, anchor: Stored) -> IterVar | None:
        """Pick the reduce axis of the innermost loop.

        It must not slide along the rows: GCC would carry their reads from step to step, in the sums' registers.
        One along which the rows lie in memory is best. Words need such a one, even if it slides.
        """
        if self.transposed is not None:
            return anchor.longest_k
        rows = {axis.var for axis in self.across.axes} if self.across and self.packed else set()
        sliding = [index for access in anchor.accesses for index in access.indices if index.mentions(rows)]
        axes = [k for k in anchor.long_reduce_axes if not any(x.mentions({k.var}) for x in sliding)]
        unpacked = [x for x in anchor.accesses if rows and not self.copies(x)]
        runs = [k for k in anchor.long_reduce_axes if any(x.stride(k) == 1 for x in unpacked)]
        if self.word > 1 and runs:
            return runs[-1]
        along_rows = [k for k in runs if k in set(axes) and anchor.extents[k] >= _LONG_RUN]
        return (along_rows or axes)[-1] if axes else None

    @property
    def is_strip(self) -> bool:
        return self.vectors > _MOST_VECTORS


def choose_tile(plan: Plan, anchor: Stored, tiles: list[RegisterTile]) -> RegisterTile:
    """Take the cheapest of the sorted tiles that have what the config asks for, one aspect after another."""
    tiles = [tile for tile in tiles if tile.cycles <= _WORTH_TRYING * tiles[0].cycles]
    aspects: dict[str, Callable[[RegisterTile], str | int]] = {
        "along": lambda tile: _name(tile.along) or ("the reduction" if tile.vectors else "nothing"),
        "across": lambda tile: _name(tile.across) or "nothing",
        "packed": lambda tile: " ".join(x.tensor.name for x in (*tile.packed, tile.transposed) if x) or "nothing",
        "terms_in_a_word": lambda tile: tile.word,
        "vectors": lambda tile: tile.vectors,
        "rows": lambda tile: tile.rows,
    }
    for aspect, describe in aspects.items():
        values = list(map(describe, tiles))
        chosen = plan.choose(anchor.tensor, aspect, values[0], values)
        tiles = [tile for tile, value in zip(tiles, values, strict=True) if value == chosen]
    return tiles[0]


def _name(dim: Dimension | None) -> str:
    return " ".join(axis.name for axis in dim.axes) if dim else ""


def unrolls_terms(sums: int, machine: Machine) -> bool:
    """Whether to unroll short reduce axes. The C compiler keeps what their terms share in a large tile's registers."""
    return sums < machine.registers // 2


def terms_in_a_word(anchor: Stored, machine: Machine) -> int:
    """Count the terms that each lane can take at once: 4 products of bytes, 2 of bfloat16, or else 1."""
    whole = with_wide_sums(anchor.expanded).reduction
    if whole is None or not anchor.may_reassociate or not anchor.is_regular or plain_reducer(whole.combiner) is not Add:
        return 1
    (term,) = whole.source
    factors = [narrowed(x) for x in (term.a, term.b)] if isinstance(term, Mul) else []
    if len(anchor.accesses) != 2 or not factors or not all(isinstance(x, ProducerLoad) for x in factors):
        return 1
    dtypes = {x.dtype for x in factors}
    return (
        4
        if dtypes <= {INT8, UINT8} and term.dtype is INT32
        else 2
        if dtypes == {BFLOAT16} and machine.multiplies_bfloat16
        else 1
    )


def is_gathered(access: TensorAccess) -> bool:
    """Whether data says where it reads."""
    return any(atom.reads for atom in access.offset.atoms)


def dividing_work(anchor: Stored) -> int:
    """Count the instructions of a term's divisions that have a symbolic size in them. No unrolling folds those."""
    own, terms = ({axis.var for axis in axes} for axes in (anchor.op.root_axes, anchor.op.reduce_axis))
    divisions = {x for part in anchor.expressions for x in walk(part) if isinstance(x, FloorDiv | FloorMod)}
    return _DIVISION * sum(bool(x.variables - own and x.variables & terms) for x in divisions)


def _pieces(extent: int, size: int) -> list[tuple[int, int]]:
    """How many tiles there are of each size."""
    whole, rest = divmod(extent, size)
    return [(whole, size), (1, rest)] if rest else [(whole, size)]


class Pricing:
    """The tiles that a reduction can have. `out` is the `anchor` or its epilogue, and `constants` are free to pack."""

    def __init__(
        self,
        anchor: Stored,
        out: Stored,
        packable: Sequence[TensorAccess],
        constants: Collection[Tensor],
        decoded: Collection[Tensor],
        machine: Machine,
        is_root: bool,
        recurrent: Collection[Tensor],
    ) -> None:
        """A scan's steps read the `recurrent` operands again and again, so that even a single row repays packing."""
        self.out, self.constants, self.decoded, self.recurrent = out, [*constants, *recurrent], decoded, recurrent
        self.anchor, self.packable, self.machine, self.is_root = anchor, packable, machine, is_root
        self.lanes = machine.vector_bits // max(anchor.bits, out.bits)
        self.depth = anchor.num_terms
        self.is_ragged = not anchor.is_regular or any(is_gathered(x) for x in anchor.accesses)
        self.operations = max(1, work(anchor.expressions))
        self.dividing = dividing_work(anchor)
        self.word = terms_in_a_word(anchor, machine)
        self.finishing = 1.5 + (work(out.expressions) if out is not anchor else 0) / 2  # of each vector of results

    def cheapest_first(self) -> list[RegisterTile]:
        anchor, single = self.anchor, dimensions([self.anchor], joined=False)
        tiles = [RegisterTile(anchor.steps * max(LATENCY, work(anchor.expressions)), single)]
        # Inside another stage's loops, a part of a fused axis would be no box.
        tiles += self._along_the_output(dimensions([anchor, self.out], joined=self.is_root))
        for tile in self._along_the_output(dimensions([anchor, self.out], joined=self.is_root, unevenly=True)):
            if tile.packed and tile.across and not tile.across.is_even:
                tiles.append(tile._replace(cycles=tile.cycles * 1.02))
        if anchor.may_reassociate and anchor.op.reduce_axis and self._can_deal(last := anchor.op.reduce_axis[-1]):
            for across in (None, *self._tileable(single)):
                tiles += self._in_registers(RegisterTile(0, single, across=across), last)
        return sorted(filter(self._can_decode, tiles), key=lambda tile: tile.cycles)

    def _can_decode(self, tile: RegisterTile) -> bool:
        """Whether each decoded operand can be made along its rows, for each panel or for each tile of rows."""
        for access in (x for x in self.anchor.accesses if x.tensor in self.decoded and tile.along):
            assert tile.along is not None
            is_in_order = tile.copies(access) and access.stride(tile.along.axes[-1]) == 1
            if access is tile.transposed or (tile.along.moves(access) and not is_in_order):
                return False
        return True

    def _can_deal(self, k: IterVar) -> bool:
        """Whether the terms along an axis can be dealt out to lanes."""
        own = {axis.var for axis in self.anchor.op.root_axes}
        is_alone = len(self.anchor.op.reduce_axis) == 1 and all(x.stride(k) in (0, 1) for x in self.anchor.accesses)
        return is_alone if k.dom.extent.reads else own.isdisjoint(k.dom.extent.variables)

    def _tileable(self, dims: list[Dimension]) -> list[Dimension]:
        return [dim for dim in dims if dim.extent > 1 and not dim.sets_limits_of(self.anchor)]

    def _along_the_output(self, dims: list[Dimension]) -> Iterator[RegisterTile]:
        wide = self._tileable(dims)
        for along in (dim for dim in wide if dim.is_even):
            for across in (None, *(dim for dim in wide if dim is not along)):
                tile = RegisterTile(0, dims, along, 0, across)
                yield from self._in_registers(tile, along.axes[-1])
                if (across is None or across.extent <= _MOST_ROWS) and not self.is_ragged:
                    yield from self._strip(tile, along)
                reused = (x for x in self.packable if (not across.moves(x) if across else x.tensor in self.recurrent))
                if packed := tuple(filter(along.is_plain_in, reused)):
                    yield from self._in_registers(tile._replace(packed=packed), along.axes[-1])
                    for access in (x for x in self.packable if self._can_transpose(x, along)):
                        yield from self._in_registers(tile._replace(packed=packed, transposed=access), along.axes[-1])

    def _can_transpose(self, access: TensorAccess, along: Dimension) -> bool:
        k = self.anchor.longest_k
        is_far = k is not None and access.dimension_of(k) is not None and access.stride(k) > 1
        return self.is_root and is_far and not along.moves(access)

    def _in_registers(self, tile: RegisterTile, axis: IterVar) -> Iterator[RegisterTile]:
        """Yield the tile in each shape that fits the registers, with its price. Its vectors run along `axis`."""
        yield from self._shapes(tile, axis)
        if self.word > 1 and self._finds_words(tile := tile._replace(word=self.word), axis):
            yield from self._shapes(tile, axis)

    def _finds_words(self, tile: RegisterTile, axis: IterVar) -> bool:
        """Whether both operands have the terms of the innermost loop side by side, as they are or once copied."""
        k = tile.innermost_k(self.anchor) if tile.along else axis
        if k is None or k.dom.min is not ZERO:
            return False
        is_whole = tile.along is not None and self.anchor.extents[k] % self.word == 0
        if (self.depth if is_whole else self.anchor.extents[k]) < _LEAST_WORDS * self.word:
            return False
        if tile.along is None:  # bfloat16 would be read a second time, to look for subnormals
            return self.word == 4 and all(x.stride(k) == 1 for x in self.anchor.accesses)
        others = (x for x in self.anchor.accesses if not tile.copies(x))
        are_rows = all(x.stride(k) == 1 and not tile.along.moves(x) for x in others)
        return are_rows and all(x.dimension_of(k) is not None for x in tile.packed)

    def _shapes(self, tile: RegisterTile, axis: IterVar) -> Iterator[RegisterTile]:
        length = tile.along.extent if tile.along else self.anchor.extents[axis] / tile.word
        height = tile.across.extent if tile.across else 1
        reads = [
            (x.depends_on(axis), bool(tile.across and tile.across.moves(x)), self._load(x, axis, tile))
            for x in self.anchor.accesses
        ]
        row_steps = (x.byte_stride(tile.across.axes[-1]) for x in self.anchor.accesses if tile.across)
        rows_collide = any(step and step % (32 * _LINE_BYTES) == 0 for step in row_steps)
        is_held = any(is_vector and not is_per_row for is_vector, is_per_row, _ in reads)
        packing = sum(self._packing(x, axis, tile.word) for x in tile.packed if x.tensor not in self.constants)
        if tile.transposed is not None:
            packing += guess_size(tile.transposed.tensor.shape, unknown=64)
        count, repeats = math.ceil(length / self.lanes), self.anchor.steps / self.depth / height
        groups = [x for x in periods(self.anchor, axis) if x % self.lanes == 0]
        innermost = tile.innermost_k(self.anchor)
        loops = [self.anchor.extents[k] for k in sorted(self.anchor.long_reduce_axes, key=lambda k: k is innermost)]

        # VNNI multiplies unsigned bytes by signed ones. For any others, a row of products more makes up the difference.
        signs = {x.tensor.dtype.kind for x in self.anchor.accesses}
        operations = self.operations if tile.word == 1 else 1 if tile.word == 2 or self.machine.multiplies_bytes else 4
        extra = int(tile.word == 4 and (len(signs) == 1 or not self.machine.multiplies_bytes))
        unpacking = 3 * (tile.word == 4 and not self.machine.multiplies_bytes)  # of a row's bytes into two pairs

        decoding = shared_work(self.anchor, tile.across.axes) if tile.across and tile.word == 1 else 0

        def step(vectors: int, rows: int) -> float:
            loads = sum(cost * (vectors if a else 1) * (rows if b else 1) for a, b, cost in reads)
            loads *= 2 if rows > _WAYS + (tile.word > 1) and rows_collide else 1  # such machines have more ways
            is_looped = loops and not tile.transposed and not unrolls_terms(vectors * rows, self.machine)
            loads += sum(_GROUP_COST * rows * ceil_div(vectors * self.lanes, x) for x in groups)
            looping = 4 / loops[-1] if is_looped else 0
            arithmetic = (max(operations - decoding, 1) * (rows + extra) + decoding) * vectors
            arithmetic += unpacking * rows
            streaming = vectors * _LINE_CYCLES if tile.packed and self.depth >= _LONG_PANEL and rows > 1 else 0
            return max(arithmetic / 2, loads / 2, streaming, LATENCY + (tile.word == 2)) + loads / 10 + looping

        most_rows = min(height, _MOST_ROWS, max(2, _MOST_OPERATIONS // (operations + self.dividing)))
        streams = any(pace(x, axis).period > 1 and tile.across and tile.across.moves(x) for x in self.anchor.accesses)
        if streams and not any(x.tensor.dtype in HALVES for x in self.anchor.accesses):  # whose widening rows share
            repeats *= 1.1  # packed rows are short, and the hardware fetches ahead best in a single stream
        is_masked = tile.along is None and axis.dom.extent.reads  # in each of its vectors
        widths = range(1, min(count, 2 if is_masked else _MOST_VECTORS) + 1)
        for vectors in (x for x in widths if all(not max(n, x * self.lanes) % min(n, x * self.lanes) for n in groups)):
            for rows in range(2, most_rows + 1) if tile.across else [1]:
                sums = vectors * rows * self.anchor.op.num_outputs
                if (
                    sums + (vectors if is_held and rows > 1 else 1) * (1 + extra) + extra + _SPARE_REGISTERS
                    > self.machine.registers
                ):
                    break
                shapes = [(m * n, a, b) for m, a in _pieces(count, vectors) for n, b in _pieces(height, rows)]
                summing = sum(n * step(a, b) for n, a, b in shapes) * self.depth / tile.word
                panel = self.depth / tile.word * vectors * self.machine.vector_bits / 8 if tile.packed else 0
                summing *= _FROM_AFAR if panel > _FULL * self.machine.cache_bytes else 1
                summing *= _RAGGED if tile.packed and count % vectors else 1
                shaped = tile._replace(vectors=vectors, rows=rows)
                if tile.along is None:
                    adding = self.lanes * (1.2 if shaped.finishes_rows_together else 1.5)
                    cycles = repeats * (summing / length + height * (vectors + adding))
                else:
                    cycles = repeats / length * (summing + count * height * self._storing(tile))
                yield shaped._replace(cycles=cycles + packing)

    def _strip(self, tile: RegisterTile, along: Dimension) -> Iterator[RegisterTile]:
        """Yield a tile too long for the registers. With too few rows to repay packing, it at least reads in order."""
        rows = tile.across.extent if tile.across else 1
        count = ceil_div(along.extent, self.lanes)
        vectors = min(count, _STRIP_BYTES * 8 // self.machine.vector_bits // rows)
        if vectors > _MOST_VECTORS and all(abs(x.stride(along.axes[-1])) <= 1 for x in self.anchor.accesses):
            strips, threads = ceil_div(count, vectors), self.machine.threads
            is_alone = self.anchor.steps // self.depth == along.extent * rows  # no other loop can be shared out
            vectors = max(ceil_div(count, strips + -strips % threads if is_alone else strips), _MOST_VECTORS + 1)
            each = self.depth * (max(self.operations / 2, 1) + 0.5 / rows) + 2 + self._storing(tile)
            yield tile._replace(cycles=self.anchor.steps / self.depth / self.lanes * each, vectors=vectors, rows=rows)

    def _storing(self, tile: RegisterTile) -> float:
        """The price of storing a vector of sums. One that is neither in order nor transposed goes lane by lane."""
        return self.finishing + (0 if tile.stores_vectors else self.lanes * (0.8 if tile.stores_squares else 3))

    def _load(self, access: TensorAccess, axis: IterVar, tile: RegisterTile) -> float:
        """The price of one vector of `access`, in loads."""
        stride, (period, step) = abs(access.stride(axis)), pace(access, axis)
        if tile.copies(access):
            return 1
        if period % self.lanes == 0:  # all lanes share it, and so do some vectors
            return 1
        if period > 1 and step == 1 and access.tensor.dtype.is_integer:  # each lane has some bits of it
            return 1.2
        if picks_along(access, axis):  # each lane's index is read and tested too
            return 7 * self.lanes
        if stride > 1:
            return 4 * stride if stride <= 4 else 3 * self.lanes
        if is_gathered(access) or not self.anchor.is_regular:  # no other tile would find its lines in the cache
            return 1.2 if stride else 1
        if (slowest := max((pace(access, k).period for k in self.anchor.long_reduce_axes), default=1)) > 1:
            return max(1 / slowest, 0.1)  # it is loaded once for several terms
        joined = set(run_of(self.anchor)[:-1] if tile.along is None else ())  # which become one loop with the last
        steps = {k: abs(access.byte_stride(k)) for k in self.anchor.long_reduce_axes if k not in joined}
        far = [k for k in steps if steps[k] > 2 * _LINE_BYTES]
        if math.prod(self.anchor.extents[k] for k in far) <= _MOST_LINES:
            return 1.2 if stride else 1  # some vectors straddle two lines
        collide = any(steps[k] % (16 * _LINE_BYTES) == 0 for k in far)  # in a few of the cache's sets
        is_read_once = len(far) == len(steps)  # no other term finds the line there
        return (8 if collide or is_read_once else 2) if stride else (3 if collide else 2.2)

    def _packing(self, access: TensorAccess, axis: IterVar, word: int) -> float:
        elements = math.prod(extent for x, extent in self.anchor.extents.items() if access.depends_on(x))
        return elements / word * (6 / self.lanes if access.stride(axis) == 1 else 0.55 if word > 1 else 1)
