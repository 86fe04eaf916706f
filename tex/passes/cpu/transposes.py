"""Read or write a square of strided vectors as contiguous ones, and transpose it in registers.

B[ramp(0, 1, 2)] = A[ramp(0, n, 2)]            S[0], S[1] = A[ramp(0, 1, 2)], A[ramp(n, 1, 2)]
B[ramp(m, 1, 2)] = A[ramp(1, n, 2)]     =>     transpose(S)
                                               B[ramp(0, 1, 2)], B[ramp(m, 1, 2)] = S[0], S[1]

The very same elements are read and written. At an edge, the square may lack some rows or columns.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from tex.arith.facts import Facts
from tex.arith.poly import Poly, integer
from tex.dtype import INT64
from tex.passes.common.context import map_in_context
from tex.passes.cpu.runs import map_runs, neighbours, start_of
from tex.tir.buffer import Buffer
from tex.tir.expr import GT, Add, And, Broadcast, BufferLoad, Call, Expr, Mul, Or, Ramp, Select, const, fold
from tex.tir.node import Node, rewrite, walk
from tex.tir.queries.memory import buffers_read
from tex.tir.stmt import BufferStore, Stmt, Transpose, WordStore, allocate, seq
from tex.tir.vectors import WordLoad, active_lanes, first_lanes, per_word

_LEAST_FILLED = 0.3  # of a square; with less, moving each element by itself is as quick


def transpose_tiles(stmt: Stmt, facts: Facts) -> Stmt:
    return map_runs(map_in_context(stmt, facts, transpose_tiles), partial(_transposed, facts=facts))


def _transposed(run: list[BufferStore], facts: Facts) -> Stmt:
    if not any(isinstance(store.indices[0], Ramp) for store in run):
        return seq(run)
    written, read = {store.buffer for store in run}, buffers_read(seq(run))
    nodes = (x for store in run for x in walk(store.value, _may_not_read) if isinstance(x, BufferLoad))
    loads = {x: None for x in nodes if type(x) in (BufferLoad, WordLoad)}
    stores = [x for x in run if _height(x) and x.buffer not in read]
    targets = {x.buffer for x in stores}
    apart = {buffer: _never_overlap([x for x in run if x.buffer is buffer], facts) for buffer in targets}
    registers, before, after = list[Buffer](), dict[Node, list[Stmt]](), dict[Node, list[Stmt]]()
    moved: dict[Node, BufferLoad] = {}

    for square in _squares([x for x in loads if x.buffer not in written] + [x for x in stores if apart[x.buffer]]):
        first, lanes = square[0], square[0].indices[0].dtype.lanes
        mask = None if len(square) == lanes else first_lanes(const(len(square), INT64), lanes)
        kind = WordLoad if isinstance(first, WordLoad) else BufferLoad
        rows = [kind(first.buffer, (_row(first, n),), mask) for n in range(_height(first))]
        tile = Buffer("square", rows[0].dtype, (integer(lanes),), "local")
        slots = [BufferLoad(tile, (integer(n),)) for n in range(lanes)]
        transpose = Transpose(tile, len(rows if isinstance(first, BufferLoad) else square))
        registers.append(tile)
        if isinstance(first, BufferLoad):
            user = next(x for x in run if not set(square).isdisjoint(walk(x.value)))
            before.setdefault(user, []).extend([*map(_assign, slots, _within(rows, _open_count(first))), transpose])
        else:
            after[next(x for x in reversed(run) if x in square)] = [transpose, *map(_assign, rows, slots)]
        moved |= zip(square, slots, strict=False)

    def renewed(store: BufferStore) -> Stmt:
        value = rewrite(store.value, lambda x: moved.get(x, x), lambda x: not x.reads)
        own = _assign(moved[store], value) if store in moved else store.replace(value=value)
        return seq([*before.get(store, ()), own, *after.get(store, ())])

    return allocate(registers, seq(map(renewed, run) if registers else run))


def _may_not_read(node: Node) -> bool:
    """Whether a node has no read, or has it under a condition, where it must stay."""
    return not node.reads or (isinstance(node, Select | And | Or) and node.children[0].dtype.lanes == 1)  # type: ignore[attr-defined]


def _unit(access: BufferLoad | BufferStore) -> int:
    """Count the elements in each of its lanes."""
    return per_word(access.buffer.dtype) if isinstance(access, WordLoad | WordStore) else 1


def _height(access: BufferLoad | BufferStore) -> int:
    """Count the rows that a strided access touches. Any other access has 0."""
    index = access.indices[0]
    if not isinstance(index, Ramp) or index.reads or Poly.of(index.stride).value in (-1, 0, _unit(access)):
        return 0
    if access.buffer.dtype.kind == "bool":
        return 0
    return index.lanes if _open_count(access) is not None else active_lanes(access.predicate, index.lanes) or 0


def _open_count(access: BufferLoad | BufferStore) -> Expr | None:
    """Find how many lanes a load has, if only the call knows."""
    match access.predicate:
        case Call(_, "first_lanes", (count,)) if type(access) is BufferLoad and count.variables and not count.reads:
            return count
    return None


def _within(rows: Sequence[BufferLoad], count: Expr | None) -> list[Expr]:
    """Put zeros for the rows from `count` on."""
    zeros = Broadcast(const(0, rows[0].dtype.element), rows[0].dtype.lanes)
    return [x if count is None else Select(GT(count, const(n, count.dtype)), x, zeros) for n, x in enumerate(rows)]


def _squares(accesses: Sequence[BufferLoad | BufferStore]) -> Iterator[list[BufferLoad | BufferStore]]:
    shapes: dict[tuple[int, int, Expr, int, Expr | None], list[BufferLoad | BufferStore]] = {}
    for access in accesses:
        if (height := _height(access)) and isinstance(index := access.indices[0], Ramp):
            shape = index.lanes, height, index.stride, _unit(access), _open_count(access)
            shapes.setdefault(shape, []).append(access)
    for (lanes, height, stride, unit, _), alike in shapes.items():
        has_own_shuffles = abs(Poly.of(stride).value or lanes) <= 4 < lanes
        least = max(math.ceil(_LEAST_FILLED * lanes * lanes / height), lanes if has_own_shuffles else 2)
        yield from neighbours(((x.buffer, start_of(x.indices[0]), x) for x in alike), lanes, least, unit)


def _never_overlap(stores: Sequence[BufferStore], facts: Facts) -> bool:
    """Whether the stores' order is of no account: all lanes go to different rows and columns of one matrix."""
    first, places = stores[0].indices[0], list[tuple[int, int]]()
    for store in stores:
        index = store.indices[0]
        if not isinstance(index, Ramp) or not isinstance(first, Ramp) or index.stride is not first.stride:
            return False
        if isinstance(store, WordStore):
            return False
        pitch, offset = Poly.of(index.stride), start_of(index) - start_of(first)
        if pitch.value and offset.value is not None:
            row, column = divmod(offset.value, pitch.value)
        else:
            monomial, coefficient = next(iter(pitch.terms.items()), ((), 1))
            row = offset.terms.get(monomial, 0) // coefficient
            if (rest := offset - pitch * row).terms:
                return False
            column = rest.constant
        places += [(row + lane, column) for lane in range(_height(store) or index.lanes)]
    columns = [column for _, column in places]
    return len(set(places)) == len(places) and facts.is_nonnegative(pitch - (max(columns) - min(columns) + 1))


def _row(access: BufferLoad | BufferStore, n: int) -> Ramp:
    (column,) = access.indices
    assert isinstance(column, Ramp)
    dtype = column.base.dtype
    return Ramp(
        fold(Add(column.base, fold(Mul(column.stride, const(n, dtype))))), const(_unit(access), dtype), column.lanes
    )


def _assign(target: BufferLoad, value: Expr) -> Stmt:
    return BufferStore(target.buffer, value, target.indices, target.predicate)
