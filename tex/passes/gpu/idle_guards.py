"""Let threads past the edge of a tensor compute into their own arrays anyway, which is cheaper than asking.

L = allocate([4], "local")
for i in range(4):                        L = allocate([4], "local")
    if tx * 4 + i < n:              =>    for i in range(4):
        L[i] = S[tx * 4 + i]                  L[i] = S[tx * 4 + i]

A guard can go if it depends only on which element is stored, and every store to the array has it: the elements that it
excluded were never written, so nothing uses them. Each access must be proved inside its buffer without any guard.
A shared buffer ends where its tensor does, so a read that may pass that end is held at the last element.
Another array that such a thread reads starts as zeros, since LLVM takes arithmetic on unwritten values for dead code.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.dtype import INT32
from tex.passes.common.context import map_in_context
from tex.tir.buffer import Buffer
from tex.tir.expr import BufferLoad, Expr, Min, Var, const
from tex.tir.faults import has_faults
from tex.tir.node import Node, find, rewrite
from tex.tir.queries.conditions import conjoin, conjuncts
from tex.tir.queries.memory import buffers_read, buffers_written
from tex.tir.stmt import (
    Allocate,
    BufferStore,
    For,
    ForKind,
    IfThenElse,
    SeqStmt,
    Stmt,
    guard,
    loop,
    rewrite_statements,
    seq,
)


class _Site(NamedTuple):
    """A statement that writes the array, with the guards and the loops between the allocation and it."""

    stmt: Stmt
    guards: list[Expr]
    facts: Facts


def drop_idle_guards(stmt: Stmt, facts: Facts) -> Stmt:
    read_by_all: set[Buffer] = set()

    def dropped(stmt: Stmt, facts: Facts) -> Stmt:
        stmt = map_in_context(stmt, facts, dropped)
        if not isinstance(stmt, Allocate):
            return stmt
        body = stmt.body
        for buffer in (buffer for buffer in stmt.buffers if buffer.scope == "local"):
            if idle := _idle_guards(sites := list(_sites(body, buffer, [], facts)), facts):
                read_by_all.update(x for site in sites for x in buffers_read(site.stmt) if x is not buffer)
                body = _without(body, buffer, idle, [], facts)
        return stmt.replace(body=body)

    def defined(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Allocate):
            return stmt
        arrays = (x for x in stmt.buffers if x in read_by_all and x.scope == "local" and not x.size.variables)
        partial = [x for x in arrays if any(site.guards for site in _sites(stmt.body, x, [], facts))]
        return stmt.replace(body=seq([*map(_zeros, partial), stmt.body])) if partial else stmt

    return rewrite_statements(dropped(stmt, facts), defined)


def _zeros(buffer: Buffer) -> Stmt:
    indices = tuple(Var("zeroed", INT32) for _ in buffer.shape)
    body: Stmt = BufferStore(buffer, const(0, buffer.dtype), indices)
    for index, extent in zip(reversed(indices), reversed(buffer.shape), strict=True):
        body = loop(index, extent, body, ForKind.UNROLLED)
    return body


def _sites(stmt: Stmt, buffer: Buffer, guards: list[Expr], facts: Facts) -> Iterator[_Site]:
    match stmt:
        case IfThenElse(condition, body, None):
            yield from _sites(body, buffer, guards + conjuncts(condition), facts)
        case For(var, start, extent, _, body):
            yield from _sites(body, buffer, guards, facts.within(var, start, extent))
        case SeqStmt() | Allocate():
            yield from (site for part in stmt.bodies for site in _sites(part, buffer, guards, facts))
        case _ if buffer in buffers_written(stmt):
            yield _Site(stmt, guards, facts)


def _idle_guards(sites: list[_Site], outside: Facts) -> set[Expr]:
    stores = [x for x, _, facts in sites if isinstance(x, BufferStore) and _is_harmless(_held_inside(x, facts), facts)]
    if not stores or len(stores) < len(sites) or len({tuple(map(id, store.indices)) for store in stores}) > 1:
        return set()
    shared = set.intersection(*(set(site.guards) for site in sites))
    stepping = {var for site in sites for var in site.facts.loops} - outside.loops.keys() - set(stores[0].indices)
    return {condition for condition in shared if not condition.reads and condition.variables.isdisjoint(stepping)}


def _held_inside(store: BufferStore, facts: Facts) -> BufferStore:
    def held(index: Expr, extent: Expr) -> Expr:
        return index if facts.proves_less(Poly.of(index), Poly.of(extent)) else Min(index, (Poly.of(extent) - 1).expr())

    def rule(node: Node) -> Node:
        if isinstance(node, BufferLoad) and node.buffer.scope == "shared":
            return node.replace(indices=tuple(map(held, node.indices, node.buffer.shape)))
        return node

    return store.replace(value=rewrite(store.value, rule, lambda node: not node.reads))


def _is_harmless(store: BufferStore, facts: Facts) -> bool:
    if store.calls_out or has_faults(store):
        return False
    accesses: list[BufferStore | BufferLoad] = [store, *find(store.value, BufferLoad)]
    return all(
        not index.reads and facts.is_nonnegative(Poly.of(index)) and facts.proves_less(Poly.of(index), Poly.of(extent))
        for access in accesses
        for index, extent in zip(access.indices, access.buffer.shape, strict=True)
    )


def _without(stmt: Stmt, buffer: Buffer, idle: set[Expr], lifted: list[Expr], facts: Facts) -> Stmt:
    """Take the idle guards off a buffer's stores.

    `lifted` has those taken off so far, which other stores still need.
    """
    if buffer not in buffers_written(stmt):
        return guard(conjoin(lifted), stmt)
    if isinstance(stmt, BufferStore):
        return _held_inside(stmt, facts)
    if not isinstance(stmt, IfThenElse):
        return map_in_context(stmt, facts, lambda part, inside: _without(part, buffer, idle, lifted, inside))
    parts = conjuncts(stmt.condition)
    body = _without(stmt.then_case, buffer, idle, lifted + [x for x in parts if x in idle], facts)
    return guard(conjoin(x for x in parts if x not in idle), body)
