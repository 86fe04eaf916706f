"""Make the copies of a fetch run in the background, with the zeros that pad them.

for i in vectorized(8):
    S[tx * 8 + i] = A[..] if y >= 0 and x + i < n else 0    =>    start_copy(&S[tx * 8], &A[..], 8, valid)

where `valid` is `clamp(n - x, 0, 8) if y >= 0 else 0`. Such a copy takes 4, 8 or 16 bytes, and has no branch.
"""

from __future__ import annotations

import math

from tex.arith.facts import Facts, slack
from tex.arith.poly import integer
from tex.dtype import INT32
from tex.passes.common.context import map_in_context
from tex.passes.gpu.wide_accesses import aligned_width, in_lane, widen_accesses
from tex.tir.expr import TRUE, ZERO, BufferLoad, Const, Expr, Index, IntImm, Max, Min, Select, Var, fold
from tex.tir.external import Address
from tex.tir.gpu.instructions import Copy, StartCopy
from tex.tir.queries.conditions import conjoin, conjuncts
from tex.tir.stmt import BufferStore, For, ForKind, IfThenElse, Stmt, guard, statements

_LEAST_BYTES = 4


def in_background(fetch: Stmt, facts: Facts) -> Stmt | None:
    """Start all the copies of a fetch, or return None if it has more to load than those."""
    started = _started(fetch, facts)
    waits = (x for x in statements(started) if type(x) is Copy or isinstance(x, BufferStore))
    return None if any(x.source.buffer.scope != "local" if isinstance(x, Copy) else x.reads for x in waits) else started


def _started(stmt: Stmt, facts: Facts) -> Stmt:
    match stmt:
        case For(lane, start, IntImm(_, count), ForKind.VECTORIZED, body) if start is ZERO:
            runs, store = _unguarded(body, lane)
            if (copy := _zero_filling(store, lane, count, facts.assuming(runs))) is not None:
                return guard(runs, copy)
            return _started(widen_accesses(stmt, facts), facts)
        case Copy(to, source, count) if (to.buffer.scope, source.buffer.scope) == ("shared", "global"):
            return StartCopy(to, source, count, integer(count))
        case BufferStore(buffer, value) if buffer.scope == "shared" and buffer.dtype.itemsize >= _LEAST_BYTES:
            if (copy := _zero_filling(stmt, Var("lane", INT32), 1, facts)) is not None:
                return copy
            if isinstance(value, Select) and not value.false_value.reads:
                yes, no = (stmt.replace(value=x) for x in (value.true_value, value.false_value))
                return IfThenElse(value.condition, _started(yes, facts), no)
    return map_in_context(stmt, facts, _started)


def _unguarded(stmt: Stmt, lane: Var) -> tuple[Expr, Stmt]:
    """Take off a guard that all lanes share."""
    if isinstance(stmt, IfThenElse) and stmt.else_case is None and lane not in stmt.condition.variables:
        return stmt.condition, stmt.then_case
    return TRUE, stmt


def _is_zero(x: Expr) -> bool:
    return isinstance(x, Const) and x.value == 0 and math.copysign(1, x.value) > 0


def _zero_filling(store: Stmt, lane: Var, count: int, facts: Facts) -> Stmt | None:
    """Make one copy of a store whose first lanes read their neighbours in global memory, and whose others are 0."""
    if not isinstance(store, BufferStore) or count * store.buffer.dtype.itemsize < _LEAST_BYTES:
        return None
    source, conditions = store.value, list[Expr]()
    while isinstance(source, Select) and _is_zero(source.false_value):
        conditions += conjuncts(source.condition)
        source = source.true_value
    if type(source) is not BufferLoad:
        return None
    places = BufferLoad(store.buffer, store.indices), source
    if any(aligned_width(x, lane, count, facts) < count for x in places):
        return None
    valid: Expr = integer(count)
    for tail in (x for x in conditions if lane in x.variables):
        if tail.reads or (room := slack(tail)) is None or room.slope(lane) != -1:
            return None
        valid = Max(Min(valid, (room.split(lane)[1] + 1).expr()), ZERO)
    inside = conjoin(x for x in conditions if lane not in x.variables)
    to, start = (Address(x.buffer, in_lane(x, lane, 0).indices, None, y) for x, y in zip(places, "wr", strict=True))
    if not inside.reads and not start.indices[0].reads:
        return StartCopy(to, start, count, Index(INT32, fold(Select(inside, valid, ZERO))))
    if valid is not integer(count):  # an index from data may be read only where some lane needs it
        inside = conjoin([valid > 0, inside])
    zeros = StartCopy(to, start.replace(indices=(ZERO,)), count, ZERO)
    return IfThenElse(inside, StartCopy(to, start, count, Index(INT32, valid)), zeros)
