"""Compute once a costly value that neighbouring loop nests each compute, as the gradients in a step of a scan do.

for i in vectorized(32):                   for i in vectorized(32):
    B[i] *= exp(A[i])                          shared[i] = exp(A[i])
for j in vectorized(32):          =>       for i in vectorized(32):
    C[j] += exp(A[j])                          B[i] *= shared[i]
                                           for j in vectorized(32):
                                               C[j] += shared[j]

The nests must have the same small extents and the same guards, and nothing among them may write what the value reads.
A value that is the same in all the steps of a long loop is likewise computed before that.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import NamedTuple

from tex.arith.facts import slack
from tex.arith.hints import guess
from tex.arith.poly import Poly
from tex.dtype import FLOAT32, FLOAT64, INT32
from tex.tir.buffer import Buffer
from tex.tir.expr import LT, ZERO, And, BufferLoad, Call, Div, Expr, IntImm, Or, Select, Var
from tex.tir.faults import has_faults
from tex.tir.indices import with_values
from tex.tir.node import Node, rewrite, substitute, walk
from tex.tir.queries.conditions import compare_indices, conjoin, conjuncts, map_indices
from tex.tir.queries.memory import buffers_allocated, buffers_read, buffers_written
from tex.tir.stmt import (
    Allocate,
    BufferStore,
    For,
    ForKind,
    IfThenElse,
    SeqStmt,
    Stmt,
    allocate,
    guard,
    loop,
    map_bodies,
    rewrite_statements,
    seq,
)

_MOST_BYTES = 8 << 10  # of one value, which stay in the first cache
_LEAST_STEPS = 64
_CHEAP = frozenset({"fabs", "reinterpret", "copysign", "floor", "ceil", "trunc", "rint"})
_COUNTERS = [Var(f"i{n}", INT32) for n in range(4)]


class _Value(NamedTuple):
    """A value over a box of `_COUNTERS`, in which nests that compute the same are equal."""

    expr: Expr
    condition: Expr
    extents: tuple[int, ...]


class _Use(NamedTuple):
    store: BufferStore
    expr: Expr
    loops: list[For]
    part: int  # of the sequence


def share_calls(stmt: Stmt) -> Stmt:
    if found := _steady(stmt, _repeated(stmt)):
        stmt = _computed_once(stmt, *found)
    return map_bodies(stmt, share_calls)


def _repeated(whole: Stmt) -> Iterator[tuple[_Value, list[_Use]]]:
    """Yield the values that several parts of a sequence compute, or all steps of a loop. Inner ones come first."""
    if isinstance(whole, SeqStmt):
        yield from (x for x in _values(whole).items() if x[1][0].part != x[1][-1].part)
    elif isinstance(whole, For) and whole.kind is ForKind.SERIAL and _is_long(whole):
        var = whole.loop_var
        for value, uses in (x for x in _values(whole).items() if var not in x[0].expr.variables):
            slacks = [slack(x) for x in conjuncts(value.condition) if var in x.variables]
            if all(x is not None and (x.slope(var) or 0) > 0 for x in slacks):  # if any step needs it, the last does
                at_last = with_values(value.condition, {var: (Poly.of(whole.end) - 1).expr()})
                yield value._replace(condition=conjoin([compare_indices(LT, ZERO, whole.extent), at_last])), uses


def _is_long(steps: For) -> bool:
    return not steps.end.reads and not steps.extent.reads and guess(steps.extent) >= _LEAST_STEPS


def _values(whole: Stmt) -> dict[_Value, list[_Use]]:
    uses: dict[_Value, list[_Use]] = {}
    for n, part in enumerate(whole.bodies):
        for store, loops, guards in _stores(part, [], []):
            for x in _costly_parts(store.value):
                own = [y for y in loops if any(y.loop_var in z.variables for z in (x, *guards))]
                if (value := _as_value(x, own, guards)) is not None:
                    uses.setdefault(value, []).append(_Use(store, x, own, n))
    return uses


def _steady(whole: Stmt, values: Iterable[tuple[_Value, list[_Use]]]) -> tuple[_Value, list[_Use]] | None:
    """Find the last of some values that reads nothing which `whole` writes."""
    found = list(values)
    changing = buffers_written(whole) | buffers_allocated(whole) if found else {}
    return next((x for x in reversed(found) if buffers_read(x[0].expr).keys().isdisjoint(changing)), None)


def _stores(stmt: Stmt, loops: list[For], guards: list[Expr]) -> Iterator[tuple[BufferStore, list[For], list[Expr]]]:
    """Yield the stores that are made in each iteration of some constant loops, wherever some guards hold."""
    match stmt:
        case BufferStore() if loops and loops[-1].kind is ForKind.VECTORIZED and not stmt.calls_out:
            yield stmt, loops, guards
        case For(_, start, IntImm(_, extent), kind, body) if start is ZERO and extent > 0 and not stmt.level:
            yield from () if kind is ForKind.PARALLEL else _stores(body, [*loops, stmt], guards)
        case IfThenElse(condition, body, None) if not condition.reads:
            yield from _stores(body, loops, [*guards, condition])
        case SeqStmt() | Allocate():
            for body in stmt.bodies:
                yield from _stores(body, loops, guards)


def _costly_parts(value: Expr) -> Iterator[Expr]:
    """Yield the functions and quotients that are always evaluated, the inner ones first."""
    for x in walk(value, lambda x: not x.reads or isinstance(x, Select | And | Or | BufferLoad)):
        is_costly = isinstance(x, Div) or (isinstance(x, Call) and x.name not in _CHEAP)
        if is_costly and isinstance(x, Expr) and x.reads and x.dtype in (FLOAT32, FLOAT64):
            yield x


def _as_value(x: Expr, loops: list[For], guards: list[Expr]) -> _Value | None:
    extents = tuple(int(y.extent) for y in loops)
    if not loops or loops[-1].kind is not ForKind.VECTORIZED or len(loops) > len(_COUNTERS):
        return None
    if math.prod(extents) * x.dtype.itemsize > _MOST_BYTES or has_faults(x):
        return None
    counters = {y.loop_var: counter for y, counter in zip(loops, _COUNTERS, strict=False)}

    def normal(node: Node) -> Node:
        return map_indices(node, lambda index: index if index.reads else Poly.of(index).expr())

    expr, condition = (rewrite(substitute(y, counters), normal) for y in (x, conjoin(guards)))
    return _Value(expr, condition, extents)


def _computed_once(whole: Stmt, value: _Value, uses: list[_Use]) -> Stmt:
    loops = uses[0].loops
    shared = Buffer("shared", value.expr.dtype, tuple(x.extent for x in loops), "local")
    counters = {x: Var(x.name, x.dtype) for x in _COUNTERS[: len(loops)]}
    fill = substitute(guard(value.condition, BufferStore(shared, value.expr, tuple(counters))), counters)
    for counter, like in reversed([*zip(counters.values(), loops, strict=True)]):
        fill = loop(counter, like.extent, fill, like.kind)

    def reading(store: Stmt, use: _Use) -> Stmt:
        load = BufferLoad(shared, tuple(x.loop_var for x in use.loops))
        return rewrite(store, lambda x: load if x is use.expr else x, lambda x: not x.reads)

    rest = rewrite_statements(whole, lambda x: reduce(reading, (y for y in uses if y.store is x), x))
    return allocate([shared], seq([fill, rest]))
