"""Compute all of a local tile at an edge that only the call knows, which takes less code and time than asking.

T = allocate([4], "local")                T = allocate([4], "local")
for j in vectorized(4):                   for j in vectorized(4):
    if i * 4 + j < n:               =>        if i * 4 < n:
        T[j] = P[j] * B[i * 4 + j]                T[j] = P[j] * (B[i * 4 + j] if i * 4 + j < n else 0)

A guard is idle if every store to the tile has it, as a test of the element: nothing then uses those that it excludes.
The other lanes read only tiles, which start as zeros if they may not be written whole.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from tex.arith.facts import Facts, slack
from tex.arith.poly import Poly
from tex.dtype import INT32
from tex.passes.common.context import map_in_context, variables_defined
from tex.passes.common.hoist_guards import hoist_guards
from tex.tir import expr as e
from tex.tir.buffer import Buffer
from tex.tir.expr import ZERO, BufferLoad, Expr, Var
from tex.tir.faults import has_faults
from tex.tir.indices import with_values
from tex.tir.node import Node, find, rewrite
from tex.tir.queries.conditions import conjoin, conjuncts
from tex.tir.queries.memory import buffers_exposed
from tex.tir.stmt import (
    Allocate,
    BufferStore,
    For,
    ForKind,
    IfThenElse,
    LetStmt,
    SeqStmt,
    Stmt,
    loop,
    map_bodies,
    rewrite_statements,
    seq,
    statements,
)


class _Edge(NamedTuple):
    """The elements whose indices, times the `weights`, add up to no more than the `limit`."""

    weights: tuple[int, ...]
    limit: Expr


def compute_whole_tiles(stmt: Stmt, facts: Facts) -> Stmt:
    sizes = stmt.variables - variables_defined(stmt)
    if not sizes:
        return stmt
    tiles, exposed = _Tiles(), buffers_exposed(stmt)
    for scope in (x for x in statements(stmt) if isinstance(x, Allocate)):
        for x in scope.buffers:
            if x.scope == "local" and x.dtype.is_float and x not in exposed:
                tiles.add(x, scope, sizes)
    whole = tiles.widened(stmt, facts, {})
    return stmt if whole is stmt else hoist_guards(rewrite_statements(whole, tiles.defined))


class _Tiles:
    def __init__(self) -> None:
        self._edges: dict[Buffer, set[_Edge]] = {}  # within which all the stores stay
        self._overread: dict[Buffer, set[int]] = defaultdict(set)  # along these dimensions

    def add(self, tile: Buffer, scope: Allocate, sizes: Set[Var]) -> None:
        outside = scope.variables - variables_defined(scope)
        each = [{_edge(store, x) for x in guards} for store, guards in _stores(scope, []) if store.buffer is tile]
        shared = (x for x in set.intersection(*each) if x is not None) if each else ()
        self._edges[tile] = {x for x in shared if x.limit.variables <= outside and x.limit.variables & sizes}

    def widened(self, stmt: Stmt, facts: Facts, steps: dict[Var, ForKind]) -> Stmt:
        """Test idle guards only for the first of the `steps`, which are the vectorized and unrolled loops around."""
        if isinstance(stmt, For) and stmt.kind in (ForKind.VECTORIZED, ForKind.UNROLLED) and stmt.min is ZERO:
            steps = steps | {stmt.loop_var: stmt.kind}
        if isinstance(stmt, IfThenElse) and stmt.else_case is None:
            for guard in conjuncts(stmt.condition):
                own = {var: kind for var, kind in steps.items() if var in guard.variables}
                stmt = self._without(stmt, guard, own, facts) if own else stmt
        # No guard is assumed on the way, since what it excludes may be computed after all.
        if isinstance(stmt, IfThenElse):
            return map_bodies(stmt, lambda part: self.widened(part, facts, steps))
        return map_in_context(stmt, facts, lambda part, inside: self.widened(part, inside, steps))

    def _without(self, stmt: IfThenElse, guard: Expr, steps: dict[Var, ForKind], facts: Facts) -> IfThenElse:
        body, room = stmt.then_case, slack(guard)
        if room is None or any((room.slope(x) or 0) >= 0 for x in steps) or not _is_harmless(body):
            return stmt
        if not all(_edge(x, guard) in self._edges.get(x.buffer, ()) for x, _ in _stores(body, [])):
            return stmt
        for inner in (x for x in statements(body) if isinstance(x, For)):
            facts = facts.within(inner.loop_var, inner.min, inner.extent)
        if not all(self._is_inside(x, range(len(x.indices)), facts) for x, _ in _stores(body, [])):
            return stmt
        loads, others = [*find(body, BufferLoad)], [x for x in conjuncts(stmt.condition) if x is not guard]
        moving = {x: {n for n, index in enumerate(x.indices) if index.variables & steps.keys()} for x in loads}
        masked = {x for x in loads if moving[x] and not self._is_inside(x, moving[x], facts)}
        outer = {x for x in loads if not self._is_inside(x, range(len(x.indices)), facts)}
        if masked and ForKind.UNROLLED in steps.values():  # each copy would choose, which is what the guard does
            return stmt
        if outer and (_may_skip(body, outer, steps.keys()) or any(x.variables & steps.keys() for x in others)):
            return stmt
        for load in (x for x in loads if moving[x] and x not in masked):
            self._overread[load.buffer] |= moving[load]

        def within_edge(x: Node) -> Node:
            return e.Select(guard, x, e.const(0, x.dtype)) if isinstance(x, BufferLoad) and x in masked else x

        first = with_values(guard, dict.fromkeys(steps, ZERO))
        return IfThenElse(conjoin([*others, first]), rewrite(body, within_edge), None)

    def _is_inside(self, access: BufferLoad | BufferStore, dimensions: Iterable[int], facts: Facts) -> bool:
        """Prove that an access is to a tile, and stays within these dimensions of it."""
        pairs = ((Poly.of(access.indices[n]), Poly.of(access.buffer.shape[n])) for n in dimensions)
        return access.buffer in self._edges and all(
            facts.is_nonnegative(x) and facts.proves_less(x, n) for x, n in pairs
        )

    def defined(self, scope: Stmt) -> Stmt:
        """Fill those tiles with zeros of which more is now read than may have been written."""
        if not isinstance(scope, Allocate) or self._overread.keys().isdisjoint(scope.buffers):
            return scope
        inner, partial = variables_defined(scope), dict[Buffer, None]()
        for store, guards in (x for x in _stores(scope, []) if x[0].buffer in scope.buffers):
            moving = {var for n in self._overread.get(store.buffer, ()) for var in store.indices[n].variables} & inner
            if any(x.variables & moving for x in guards):
                partial[store.buffer] = None
        return scope.replace(body=seq([*map(_zeros, partial), scope.body]))


def _stores(stmt: Stmt, guards: list[Expr]) -> Iterator[tuple[BufferStore, list[Expr]]]:
    if isinstance(stmt, BufferStore):
        yield stmt, guards
    is_guard = isinstance(stmt, IfThenElse) and stmt.else_case is None
    for body in stmt.bodies:
        yield from _stores(body, [*guards, *conjuncts(stmt.condition)] if is_guard else guards)  # type: ignore[attr-defined]


def _edge(store: BufferStore, guard: Expr) -> _Edge | None:
    """Write a guard as a test of a store's indices, as far as it is one."""
    if (room := slack(guard)) is None or guard.reads:
        return None
    weights = []
    for index in map(Poly.of, store.indices):
        step = next((x for x in index.atoms if isinstance(x, Var) and index.slope(x) == 1), None)
        weights.append(weight := 0 if step is None else -(room.slope(step) or 0))
        room += index * weight
    return _Edge(tuple(weights), room.expr())


def _is_harmless(body: Stmt) -> bool:
    """Whether it only does arithmetic on floats, which cannot fail whatever they are."""
    is_plain = all(isinstance(x, For | IfThenElse | LetStmt | SeqStmt | BufferStore) for x in statements(body))
    named = {x.var for x in statements(body) if isinstance(x, LetStmt)}
    accesses: list[BufferLoad | BufferStore] = [*find(body, BufferLoad), *(x for x, _ in _stores(body, []))]
    return (
        is_plain
        and not (body.calls_out or has_faults(body))
        and all(x.buffer.dtype.is_float and x.buffer.dtype.lanes == 1 for x in accesses)
        and not any(index.reads or index.variables & named for x in accesses for index in x.indices)
        and not any(x.value.dtype.is_float and x.dtype.is_integer for x in find(body, e.Cast))
    )


def _may_skip(body: Stmt, loads: Set[BufferLoad], steps: Set[Var]) -> bool:
    """Whether the first of the steps might leave out one of these loads, which a later one then makes."""
    choices = (x for x in find(body, Expr) if isinstance(x, e.Select | e.And | e.Or))
    limits = (y for x in statements(body) if isinstance(x, For | IfThenElse) for y in x.children if isinstance(y, Expr))
    is_chosen = any(
        not loads.isdisjoint(find(x, BufferLoad)) and _may_differ(x.children[0], body, steps) for x in choices
    )
    return is_chosen or any(_may_differ(x, body, steps) for x in limits)


def _may_differ(x: Node, body: Stmt, steps: Set[Var]) -> bool:
    named = {part.var for part in statements(body) if isinstance(part, LetStmt)}
    return not x.variables.isdisjoint({*steps, *named})


def _zeros(tile: Buffer) -> Stmt:
    indices = tuple(Var("zeroed", INT32) for _ in tile.shape)
    body: Stmt = BufferStore(tile, e.const(0, tile.dtype), indices)
    for n in reversed(range(len(indices))):
        body = loop(indices[n], tile.shape[n], body, ForKind.SERIAL if indices[n + 1 :] else ForKind.VECTORIZED)
    return body
