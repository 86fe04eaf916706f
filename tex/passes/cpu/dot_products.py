"""Sum the products of bytes four at a time, and those of bfloat16 two at a time, which machines have instructions for.

C[v] += int32(A[k]) * int32(B[ramp(0, 4, 8)])
...                                               =>    C[v] = dot(words(A[k]), words(B[ramp(0, 4, 8)]), C[v])
C[v] += int32(A[k + 3]) * int32(B[ramp(3, 4, 8)])

One operand must have its four bytes side by side, and both must have their pairs of bfloat16. Sums of integers wrap,
so their order is of no account. Pairs keep their order here; `flushing.py` picks the instruction that does not.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from tex.dtype import BFLOAT16, FLOAT32, INT32
from tex.passes.cpu.runs import map_runs, neighbours, start_of
from tex.passes.cpu.words import as_word_load, as_words, pattern_of, steps_by_words
from tex.tir import expr as e
from tex.tir.expr import Broadcast, BufferLoad, Expr
from tex.tir.stmt import NOTHING, BufferStore, For, ForKind, Stmt, rewrite_statements, seq, statements
from tex.tir.vectors import per_word


def unroll_byte_sums(stmt: Stmt) -> Stmt:
    """Mark the innermost loops of one word's steps that `form_dot_products` can use."""

    def marked(loop: Stmt) -> Stmt:
        if not isinstance(loop, For) or loop.kind is not ForKind.SERIAL or not isinstance(loop.extent, e.IntImm):
            return loop
        inside = statements(loop.body) if loop.extent.value in (2, 4) else []
        is_innermost = all(x.kind in (ForKind.UNROLLED, ForKind.VECTORIZED) for x in inside if isinstance(x, For))
        stores = (x for x in inside if isinstance(x, BufferStore) and loop.loop_var not in x.indices[0].variables)
        sums = any(per_word(load.dtype) == loop.extent.value for x in stores for load in _factors(x))
        return loop.replace(kind=ForKind.UNROLLED) if is_innermost and sums else loop

    return rewrite_statements(stmt, marked)


def most_terms_at_once(stmt: Stmt) -> int:
    """Count the updates that one instruction may stand for in the end."""
    return max(
        (per_word(y.dtype) for x in statements(stmt) if isinstance(x, BufferStore) for y in _factors(x)), default=1
    )


def form_dot_products(stmt: Stmt) -> Stmt:
    def formed(run: list[BufferStore]) -> Stmt:
        parts = groupby(run, lambda x: x.value.dtype.lanes > 1 and bool(_factors(x)))
        return seq(_combined(list(stores)) if are_sums else seq(stores) for are_sums, stores in parts)

    return rewrite_statements(stmt, lambda x: map_runs(x, formed))


def _factors(store: BufferStore) -> list[BufferLoad]:
    """Find the two bytes whose product the store adds to an int32, or the two bfloat16 for a float32, if it does."""
    match store.value:
        case e.Add(total, e.Mul(a, b)) | e.Call(_, "fma", (a, b, total)) if isinstance(total, BufferLoad):
            casts = [x.value if isinstance(x, Broadcast) else x for x in (a, b)]
            loads = [x.value for x in casts if isinstance(x, e.Cast) and isinstance(x.value, BufferLoad)]
            if isinstance(store.value, e.Add):
                fits = store.buffer.dtype is INT32 and all(x.dtype.is_integer and x.dtype.bits == 8 for x in loads)
            else:
                fits = store.buffer.dtype is FLOAT32 and all(x.dtype.element is BFLOAT16 for x in loads)
            parts = (store.indices[0], store.predicate, *(x.indices[0] for x in loads))
            is_own = total.buffer is store.buffer and total.indices[0] is store.indices[0]
            if len(loads) == 2 and fits and is_own and not any(x is not None and x.reads for x in parts):
                return loads
    return []


def _combined(stores: list[BufferStore]) -> Stmt:
    replaced: dict[Stmt, Stmt] = {}
    for side, count in ((0, 4), (1, 4), (0, 2)):
        candidates = ((x, _factors(x)[side], _factors(x)[1 - side]) for x in stores if x not in replaced)
        keyed = [
            ((x.buffer, x.indices[0], x.predicate, other.buffer, *pattern_of(load)), start_of(load.indices[0]), x)
            for x, load, other in candidates
            if _has_words(load) and per_word(load.dtype) == count
        ]
        for first, *rest in neighbours(keyed, count):
            operands = [*zip(*map(_factors, (first, *rest)), strict=True)]
            if (total := (_of_bytes if count == 4 else _of_pairs)(operands, first.value)) is not None:
                replaced[first] = first.replace(value=total)
                replaced.update((x, NOTHING) for x in rest)
    return seq(replaced.get(store, store) for store in stores)


def _has_words(load: BufferLoad) -> bool:
    return steps_by_words(load) or load.dtype.lanes == 1


def _wide(x: Expr, lanes: int) -> Expr:
    return x if x.dtype.lanes == lanes else Broadcast(x, lanes)


def _of_bytes(operands: Sequence[Sequence[BufferLoad]], update: Expr) -> Expr:
    assert isinstance(update, e.Add)
    lanes, operands = update.dtype.lanes, sorted(operands, key=lambda x: x[0].dtype.kind == "int")
    signs = "".join("s" if x[0].dtype.kind == "int" else "u" for x in operands)
    words = (_wide(as_words([_wide(x, max(y.dtype.lanes for y in own)) for x in own]), lanes) for own in operands)
    return e.Call(update.dtype, f"dot_{signs}", (*words, update.a))


def _of_pairs(operands: Sequence[Sequence[BufferLoad]], update: Expr) -> Expr | None:
    assert isinstance(update, e.Call)
    words = [x for own in operands if _has_words(own[0]) and (x := as_word_load(own)) is not None]
    floats = (e.Call(update.dtype, "reinterpret", (_wide(x, update.dtype.lanes),)) for x in words)
    return e.Call(update.dtype, "dot_pairs", (*floats, update.args[2])) if len(words) == 2 else None
