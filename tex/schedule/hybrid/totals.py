"""The elements that a kernel accumulates in, and the wider memory that some of them need meanwhile.

for i in range(n):                   wide = allocate(float32[m])
    c[key[i]] += a[i]        =>      for i in range(n):  wide[key[i]] += float32(a[i])
                                     for j in range(m):  c[j] = float16(wide[j])

Any other use of such an element sees it rounded to its own type.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tex.arith.hints import guess, guess_size
from tex.arith.poly import Poly, integer
from tex.dtype import BOOL, FLOAT32, FLOAT64, HALVES, INT32, DType
from tex.schedule.analysis.accesses import Access, find_accesses
from tex.schedule.lower.long_sums import LONGEST_CHAIN
from tex.schedule.wide_sums import wide_term
from tex.te.hybrid.nodes import fill
from tex.tir import expr as e
from tex.tir.buffer import Buffer
from tex.tir.expr import BufferLoad, Expr
from tex.tir.node import N, Node, find, rewrite_originals
from tex.tir.queries.conditions import compare_indices, conjoin
from tex.tir.queries.memory import buffers_read
from tex.tir.stmt import Allocate, BufferStore, For, LetStmt, Stmt, allocate, is_expr, seq, statements

_COMMUTATIVE = e.Add | e.Mul | e.Min | e.Max | e.BitAnd | e.BitOr | e.BitXor | e.And | e.Or
_MANY = 1 << 19  # iterations, for an extent that is not known
_ON_BITS: dict[type[e.Binary], type[e.Binary]] = {e.And: e.BitAnd, e.Or: e.BitOr}


class Accumulation(NamedTuple):
    """An update `x = x + term`, or the like for another `kind` of operation whose order does not matter."""

    kind: type[e.Binary]
    term: Expr

    def applied_to(self, total: Expr) -> Expr:
        return _ON_BITS.get(self.kind, self.kind)(total, e.cast(wide_term(self.term), total.dtype))


def as_accumulation(store: Node) -> Accumulation | None:
    if not isinstance(store, BufferStore):
        return None
    total: Expr = BufferLoad(store.buffer, store.indices)
    value = store.value
    if isinstance(value, e.Cast) and value.dtype.is_float == value.value.dtype.is_float:  # the term is of a wider type
        value = value.value
        total = e.cast(total, value.dtype)
        if store.buffer.dtype is BOOL or (not value.dtype.is_float and isinstance(value, e.Min | e.Max)):
            return None
    found = _applied_to(total, value)
    return None if found is None or store.buffer in buffers_read(found.term) else found


def _applied_to(total: Expr, value: Expr) -> Accumulation | None:
    match value:
        case e.Sub(a, term) if a is total:
            return Accumulation(e.Add, -term)
        case e.Binary(a, b) if isinstance(value, _COMMUTATIVE) and (a is total or b is total):
            return Accumulation(type(value), b if a is total else a)
        case e.Add(a, b) | e.Sub(a, b) if (first := _added_to(total, a)) is not None:
            return Accumulation(e.Add, type(value)(first, wide_term(b)))
        case e.Select(test, a, b):
            yes, no = (e.const(0, wide_term(x).dtype) if x is total else _added_to(total, x) for x in (a, b))
            return None if yes is None or no is None else Accumulation(e.Add, e.Select(test, yes, no))
    return None


def _added_to(total: Expr, value: Expr) -> Expr | None:
    found = _applied_to(total, value)
    return wide_term(found.term) if found is not None and found.kind is e.Add else None


def with_wide_totals(
    kernel: Stmt, outputs: Collection[Buffer], runs_at_once: bool, may_be_crowded: bool
) -> tuple[Stmt, dict[Buffer, Buffer]]:
    """Add halves in float32, and a very long sum of float32 in float64; and give what may be atomic a whole word.

    Return the new kernel, and the wider twin of each buffer that has one.
    """
    updates: dict[Buffer, list[tuple[Access, Accumulation]]] = {}
    for access in (x for x in find_accesses(kernel) if x.value is not None):
        if (accumulation := as_accumulation(access.statement)) is not None:
            updates.setdefault(access.buffer, []).append((access, accumulation))
    wide = {
        buffer: Buffer(buffer.name, dtype, buffer.shape, buffer.scope, span=buffer.span)
        for buffer, own in updates.items()
        if (dtype := _wide_dtype(buffer, own, runs_at_once, may_be_crowded)) is not buffer.dtype
    }

    def moved(old: Node, node: Node) -> Node:
        match node:
            case BufferLoad(buffer, indices) if buffer in wide:
                return e.Cast(buffer.dtype, BufferLoad(wide[buffer], indices))
            case BufferStore(buffer, value, indices) if buffer in wide:
                total, update = BufferLoad(wide[buffer], indices), as_accumulation(old)
                if update is None:
                    return BufferStore(total.buffer, e.cast(value, total.dtype), indices)
                return BufferStore(total.buffer, update._replace(term=moving(update.term)).applied_to(total), indices)
            case Allocate(buffers):
                return node.replace(buffers=tuple(wide.get(x, x) for x in buffers))
        return node

    def moving(root: N) -> N:
        return rewrite_originals(root, moved, lambda node: is_expr(node) and not node.reads)

    results = [x for x in outputs if x in wide]
    rounding = (fill(x, wide[x]) for x in results)
    return allocate([wide[x] for x in results], seq([moving(kernel), *rounding])) if wide else kernel, wide


def _wide_dtype(
    buffer: Buffer, updates: Sequence[tuple[Access, Accumulation]], runs_at_once: bool, may_be_crowded: bool
) -> DType:
    dtype, kinds = buffer.dtype, {update.kind for _, update in updates}
    may_be_atomic = runs_at_once and len(kinds) == 1 and any(access.is_scattered for access, _ in updates)
    if dtype.bits < 32 and may_be_atomic:
        return FLOAT32 if dtype.is_float else INT32
    sums = [access for access, update in updates if update.kind in (e.Add, e.Mul)]
    if dtype in HALVES and any(access.is_placed_by_data or _repeating_loops(access) for access in sums):
        return FLOAT32
    is_long = any(_is_long_chain(x) for x in sums if not _scatters(x))
    is_long |= may_be_crowded and any(_is_crowded(x) for x in sums if _scatters(x))
    return FLOAT64 if dtype is FLOAT32 and is_long else dtype


def never_crowded(kernel: Stmt) -> Expr:
    """Build the condition on the sizes under which the scatters that would add in float64 are too short to need it."""
    updates = (x for x in find_accesses(kernel) if x.value is not None and x.buffer.dtype is FLOAT32)
    crowded = (x for x in updates if as_accumulation(x.statement) is not None and _scatters(x) and _is_crowded(x))
    counts = [math.prod((Poly.of(x.extent) for x in _repeating_loops(y)), start=Poly.number(1)).expr() for y in crowded]
    own = {x.loop_var if isinstance(x, For) else x.var for x in statements(kernel) if isinstance(x, For | LetStmt)}
    if not counts or any(x.reads or not x.variables.isdisjoint(own) for x in counts):
        return e.FALSE
    return conjoin(dict.fromkeys(compare_indices(e.LE, x, integer(LONGEST_CHAIN)) for x in counts))


def _scatters(access: Access) -> bool:
    """Tell whether it is unknown how many updates of an access land on one element."""
    bent = (x for index in access.indices for x in Poly.of(index).atoms if not isinstance(x, e.Var))
    return access.is_placed_by_data or any(not x.variables.isdisjoint(access.variables) for x in bent)


def _is_long_chain(access: Access) -> bool:
    return math.prod(Poly.of(x.extent).value or 1 for x in _repeating_loops(access)) > LONGEST_CHAIN


def _is_crowded(scatter: Access) -> bool:
    """Tell whether an element may get a very long sum, and a wider copy is small beside the work."""
    size = guess_size(scatter.buffer.shape, unknown=0) or math.inf
    most = math.prod(Poly.of(x.extent).value or _MANY for x in _repeating_loops(scatter))
    return most > LONGEST_CHAIN and _likely_steps(scatter) >= 8 * size


def _at_least_many(extent: Expr) -> int:
    """Take a size that varies for large, since a small hint must not cost a large call its accuracy."""
    return Poly.of(extent).value or max(guess(extent, _MANY), _MANY)


def _likely_steps(scatter: Access) -> int:
    """Guess how often an update runs. Ragged rows, taken together, pass once over the indices that they read."""
    counts = {x.loop_var: _at_least_many(x.extent) for x in scatter.loops}
    for loop in (x for x in scatter.loops if x.min.reads):
        lists = (x for index in scatter.indices for x in find(index, BufferLoad) if loop.loop_var in x.variables)
        if (keys := next(lists, None)) is not None:
            counts |= dict.fromkeys(loop.min.variables & counts.keys(), 1)
            counts[loop.loop_var] = _at_least_many(keys.buffer.shape[-1])
    return math.prod(counts.values())


def _repeating_loops(access: Access) -> list[For]:
    """List the loops that may come upon one element again: all but the longest in which a subscript is linear."""
    loops = sorted(access.loops[access.allocation_depth() :], key=lambda x: Poly.of(x.extent).value or math.inf)
    for index in access.indices:
        placing = [x for x in loops if Poly.of(index).slope(x.loop_var)][-1:]
        loops = [x for x in loops if x not in placing]
    return loops
