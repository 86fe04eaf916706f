"""Unpack in registers the numbers that lie several to a byte or a word, however a rule takes them out.

(Q[i + lane // 2] >> lane % 2 * 4) & 15      =>      fields(Q[i], at the bits 0, 4, 8, ...) & 15

Where a value then differs between lanes only by four such bits, it is computed for all 16 of them and looked up. That
table is the same for a whole group of weights, so the C compiler makes it once.

float32((fields & 15) - zero) * scale        =>      lookup(float32(ramp(0, 1, 16) - zero) * scale, fields)
"""

from __future__ import annotations

from tex.arith.poly import Poly
from tex.dtype import INT32, UINT16, UINT32, DType
from tex.tir import expr as e
from tex.tir.expr import Broadcast, BufferLoad, Expr, IntImm, Ramp, Var, const, fold
from tex.tir.node import Node, find, rewrite, rewrite_originals, substitute, walk
from tex.tir.stmt import BufferStore, Stmt, rewrite_statements
from tex.tir.vectors import FieldLoad

_Bits = list[int | None]  # of a number, from the lowest: the place in memory that each comes from, or None for 0
_TABLE = 16  # entries


def unpacked(x: Expr, lane: Var, lanes: int) -> Expr | None:
    """Make a vector of `x`, if each lane is a field of the same few bytes."""
    is_step = x.dtype.is_integer and isinstance(x, e.Bitwise | e.FloorMod | e.Select | e.Cast) and lanes >= 4
    loads = find(x, BufferLoad) if is_step else []
    if (
        len(loads) != 1
        or not loads[0].dtype.is_integer
        or Poly.of(index := loads[0].indices[0]).slope(lane) is not None
    ):
        return None
    first, fields = _in_lane(index, lane, 0), []
    for n in range(lanes):
        bits = _bits_of(_in_lane(x, lane, n), Poly.of(first))
        if bits is None or (field := _as_field(bits)) is None:
            return None
        fields.append(field)
    starts, shapes = [start for start, _, _ in fields], {field[1:] for field in fields}
    (width, is_signed), size = shapes.pop(), loads[0].dtype.bits
    span = (max(starts) // size + 1) * size
    if shapes or width > 8 or min(starts) < 0 or span not in (8, 16, 32, 64):
        return None
    words = INT32.with_lanes(lanes)
    value: Expr = e.BitAnd(
        FieldLoad(loads[0].buffer, (first,), None, tuple(starts), span), const((1 << width) - 1, words)
    )
    if is_signed:
        value = e.Sub(e.BitXor(value, sign := const(1 << width - 1, words)), sign)
    return e.cast(value, x.dtype.with_lanes(lanes))


def _in_lane(x: Expr, lane: Var, n: int) -> Expr:
    return rewrite(substitute(x, {lane: const(n, lane.dtype)}), lambda y: fold(y) if isinstance(y, Expr) else y)


def _bits_of(x: Expr, first: Poly) -> _Bits | None:
    """Trace the bits of an integer to the memory from element `first` on."""
    size = x.dtype.bits
    if isinstance(x, BufferLoad):
        place = (Poly.of(x.indices[0]) - first).value
        return None if place is None else [place * size + n for n in range(size)]
    if not isinstance(x, e.Cast | e.Binary):
        return None
    inner = x.value if isinstance(x, e.Cast) else x.a
    if not inner.dtype.is_integer or (bits := _bits_of(inner, first)) is None:
        return None
    endless = bits + [bits[-1] if inner.dtype.kind == "int" else None] * 64
    match x:
        case e.Cast():
            return endless[:size]
        case e.BitAnd(_, IntImm(_, mask)):
            return [bit if mask >> n & 1 else None for n, bit in enumerate(bits)]
        case e.ShiftRight(_, IntImm(_, count)) if 0 <= count < size:
            return endless[count : count + size]
        case e.ShiftLeft(_, IntImm(_, count)) if 0 <= count < size:
            return [*[None] * count, *bits][:size]
        case e.FloorDiv(_, IntImm(_, by)) | e.FloorMod(_, IntImm(_, by)) if by > 0 and by.bit_count() == 1:
            count = by.bit_length() - 1
            return (
                endless[count : count + size] if isinstance(x, e.FloorDiv) else [*bits[:count], *[None] * size][:size]
            )
    return None


def _as_field(bits: _Bits) -> tuple[int, int, bool] | None:
    """Find the start and the width of a run of bits, and whether its last one repeats as a sign."""
    if (start := bits[0]) is None:
        return None
    width = next((n for n, bit in enumerate(bits) if bit != start + n), len(bits))
    rest = set(bits[width:])
    return (start, width, rest != {None}) if rest in ({None}, {start + width - 1}) else None


def look_up_nibbles(stmt: Stmt, vector_bits: int) -> Stmt:
    def rule(store: Stmt) -> Stmt:
        is_whole = isinstance(store, BufferStore) and store.value.dtype.lanes == _TABLE
        return store.replace(value=_tabulated(store.value)) if is_whole else store  # type: ignore[attr-defined]

    return rewrite_statements(stmt, rule) if vector_bits >= 32 * _TABLE else stmt


def _tabulated(root: Expr) -> Expr:
    sources: dict[Node, e.BitAnd] = {}  # each vector that four bits decide, with those
    steps = [x for x in walk(root, lambda x: not x.reads or x.dtype.lanes == 1) if isinstance(x, Expr)]  # type: ignore[attr-defined]
    for x in steps:
        varying = [y for y in x.children if isinstance(y, Expr) and not isinstance(y, Broadcast)]
        if isinstance(x, e.BitAnd) and x.dtype.bits <= 32 and x.b is const(_TABLE - 1, x.dtype):
            sources[x] = x
        elif (
            len(found := {sources.get(y) for y in varying}) == 1
            and (source := found.pop()) is not None
            and _is_total(x, source)
        ):
            sources[x] = source
    if not sources:
        return root
    last = {root} | {y for x in steps if x not in sources for y in x.children}

    def looked_up(old: Node, new: Node) -> Node:
        if (
            old not in last
            or old not in sources
            or not isinstance(old, Expr)
            or not old.dtype.is_float
            or old.dtype.bits > 32
        ):
            return new
        nibble = sources[old]
        every = e.cast(Ramp(e.ZERO, e.ONE, _TABLE), nibble.dtype)
        table = rewrite_originals(old, lambda x, y: every if x is nibble else y)
        words, shorts = UINT32.with_lanes(_TABLE), UINT16.with_lanes(_TABLE)
        is_half = old.dtype.bits == 16
        table = e.Cast(words, _as(shorts, table)) if is_half else _as(words, table)
        found = e.Call(words, "lookup", (table, e.cast(nibble.a, words)))
        return _as(old.dtype, e.Cast(shorts, found) if is_half else found)

    return rewrite_originals(root, looked_up, lambda x: not x.reads)


def _is_total(x: Expr, nibble: Expr) -> bool:
    """Whether a step may be taken for all values of the nibble, as a read from a table of 16 may."""
    if not isinstance(x, BufferLoad):
        return not x.calls_out
    index = x.indices[0]
    while isinstance(index, e.Cast):
        index = index.value
    return index is nibble and x.predicate is None and (Poly.of(x.buffer.size).value or 0) >= _TABLE


def _as(dtype: DType, x: Expr) -> Expr:
    return e.Call(dtype, "reinterpret", (x,))
