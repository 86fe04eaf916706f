"""Store narrow elements that lie side by side as whole words, as the packing of a dot product's operand does.

P[ramp(0, 2, 16)] = a
P[ramp(1, 2, 16)] = b      =>      words(P[ramp(0, 2, 16)]) = bits(a) | bits(b) << 16

Where `a` and `b` are themselves loads of neighbours, the word is simply copied.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tex.dtype import INT32, UINT32, as_dtype
from tex.passes.cpu.runs import map_runs, neighbours, start_of
from tex.tir import expr as e
from tex.tir.buffer import Buffer
from tex.tir.expr import Broadcast, BufferLoad, Expr, IntImm, Ramp
from tex.tir.queries.memory import buffers_read
from tex.tir.stmt import NOTHING, BufferStore, Stmt, WordStore, rewrite_statements, seq
from tex.tir.vectors import WordLoad, per_word


def store_words(stmt: Stmt, vector_bits: int) -> Stmt:
    return rewrite_statements(stmt, lambda x: map_runs(x, lambda run: _joined(run, vector_bits)))


def _joined(run: list[BufferStore], vector_bits: int) -> Stmt:
    strided = (x for x in run if steps_by_words(x) and 32 * x.value.dtype.lanes <= vector_bits)
    buffers = {x.buffer: None for x in strided if x.buffer.dtype.kind != "bool"}
    if len(buffers) != 1 or not _take_any_order(run, buffer := next(iter(buffers))):
        return seq(run)
    replaced: dict[Stmt, Stmt] = {}
    keyed = (((x.predicate, x.value.dtype), start_of(x.indices[0]), x) for x in run)
    for first, *rest in neighbours(keyed, per_word(buffer.dtype)):
        replaced[first] = WordStore(buffer, as_words([x.value for x in (first, *rest)]), first.indices, first.predicate)
        replaced.update((x, NOTHING) for x in rest)
    return seq(replaced.get(x, x) for x in run)


def _take_any_order(run: Sequence[BufferStore], buffer: Buffer) -> bool:
    """Whether the stores go to different elements of one buffer, which none of them reads."""
    if buffer in buffers_read(seq(run)) or not all(x.buffer is buffer and steps_by_words(x) for x in run):
        return False
    starts, step = [(start_of(x.indices[0]) - start_of(run[0].indices[0])).value for x in run], per_word(buffer.dtype)
    places = [
        start + lane * step
        for start, x in zip(starts, run, strict=True)
        for lane in range(x.value.dtype.lanes)
        if start is not None
    ]
    return None not in starts and len(set(places)) == len(places)


def steps_by_words(access: BufferLoad | BufferStore) -> bool:
    """Whether the lanes of an access to narrow elements are a word apart."""
    index, count = access.indices[0], per_word(access.buffer.dtype)
    return count > 1 and isinstance(index, Ramp) and isinstance(index.stride, IntImm) and index.stride.value == count


def as_word_load(parts: Sequence[Expr]) -> Expr | None:
    """Load these values as one word for each lane, if they are neighbours in memory."""
    first = parts[0]
    if isinstance(first, e.Select) and first.false_value is Broadcast(_zero(first), first.dtype.lanes):
        are_alike = all(isinstance(x, e.Select) and x.replace(true_value=first.true_value) is first for x in parts)
        inner = as_word_load([x.children[1] for x in parts]) if are_alike else None  # type: ignore[misc]
        return None if inner is None else e.Select(first.condition, inner, Broadcast(e.ZERO, inner.dtype.lanes))
    loads = [x for x in parts if type(x) is BufferLoad and _has_room(x.indices[0], len(parts))]
    if len(loads) < len(parts) or len(set(map(pattern_of, loads))) > 1:
        return None
    steps = [(start_of(x.indices[0]) - start_of(loads[0].indices[0])).value for x in loads]
    return WordLoad(*first.fields()) if steps == list(range(len(parts))) else None


def _zero(x: Expr) -> Expr:
    dtype = x.dtype.element
    return e.Cast(dtype, e.const(0.0)) if dtype.is_float else e.const(0, dtype)


def _has_room(index: Expr, count: int) -> bool:
    """Whether it is a scalar, or a ramp whose lanes are not known to be closer than so many elements."""
    if not isinstance(index, Ramp):
        return index.dtype.lanes == 1
    return not isinstance(index.stride, IntImm) or index.stride.value >= count


def pattern_of(load: BufferLoad) -> tuple[object, ...]:
    """Make a key that loads share if they differ only in their start."""
    index = load.indices[0]
    return load.buffer, load.predicate, index.dtype, index.stride if isinstance(index, Ramp) else None


def as_words(parts: Sequence[Expr]) -> Expr:
    """Build the int32 that has these narrow values side by side, with the first in its lowest bits."""
    if (load := as_word_load(parts)) is not None:
        return load
    bits, lanes = parts[0].dtype.bits, parts[0].dtype.lanes
    narrow, wide = as_dtype(f"uint{bits}").with_lanes(lanes), UINT32.with_lanes(lanes)
    unsigned = (e.Call(narrow, "reinterpret", (x,)) if x.dtype.is_float else e.Cast(narrow, x) for x in parts)
    shifted: list[Expr] = [e.ShiftLeft(e.Cast(wide, x), e.const(bits * n, wide)) for n, x in enumerate(unsigned)]
    return e.Cast(INT32.with_lanes(lanes), reduce(e.BitOr, shifted))
