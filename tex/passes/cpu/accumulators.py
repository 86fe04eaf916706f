"""Keep the elements that a loop updates at every step in a local tile, as `cache_write` would.

for k in range(n):                      T = allocate([4], "local")
    for j in vectorized(4):             for j in vectorized(4):  T[j] = C[i, j]
        C[i, j] += A[i, k]      =>      for k in range(n):
                                            for j in vectorized(4):  T[j] += A[i, k]
                                        for j in vectorized(4):  C[i, j] = T[j]

The copies touch only elements that the loop is proved to store, or that lie in a temporary of the same thread, so they
add no stray access and no race. Later passes turn the tile into registers. A single scalar is left to the C compiler.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from tex.arith.facts import Facts, slack
from tex.arith.poly import Poly
from tex.arith.simplify import simplify, simplify_index
from tex.passes.common.context import map_in_context
from tex.tir.buffer import Buffer, row_major
from tex.tir.expr import GT, TRUE, ZERO, BufferLoad, Expr, Index, IntImm, Var
from tex.tir.node import Node, find, rewrite, substitute, walk
from tex.tir.queries.conditions import compare_indices, conjoin, conjuncts, is_inside
from tex.tir.queries.memory import buffers_read
from tex.tir.stmt import (
    NOTHING,
    Allocate,
    BufferStore,
    For,
    ForKind,
    IfThenElse,
    LetStmt,
    Stmt,
    While,
    allocate,
    guard,
    is_expr,
    nest,
    seq,
    statements,
)

_MOST_REGISTERS = 32

Enclosing = tuple[Stmt, ...]  # the statements around a store, outermost first


def cache_accumulators(stmt: Stmt, facts: Facts, vector_bits: int) -> Stmt:
    def visit(node: Stmt, known: Facts, around: Enclosing) -> Stmt:
        if isinstance(node, For) and node.kind in (ForKind.SERIAL, ForKind.UNROLLED) and not node.calls_out:
            for store, path in _updates(node, node.loop_var, ()):
                tile = [x for x in path if isinstance(x, For) and _steps(x.loop_var, store)]
                is_wanted = _gains(store, tile, around) and _fits(tile, store, vector_bits)
                if is_wanted and (cached := _cached(store, path, tile, known, around)) is not None:
                    node = cached
                    break
        return map_in_context(node, known, lambda part, inside: visit(part, inside, (*around, node)))

    return visit(stmt, facts, ())


def _gains(store: BufferStore, tile: Sequence[For], around: Enclosing) -> bool:
    """Whether a tile would help. A temporary that only vectorized and unrolled loops step along is one already."""
    loops = [x for x in around if isinstance(x, For)]
    scopes = [x for x in around if isinstance(x, Allocate) and store.buffer in x.buffers]
    moves = any(x.kind in (ForKind.SERIAL, ForKind.PARALLEL) and _steps(x.loop_var, store) for x in loops)
    is_vector = any(x.kind is ForKind.VECTORIZED for x in tile)
    is_tile = scopes and not moves and not (is_vector and _is_read_across(store.buffer, scopes[0]))
    return not is_tile and (bool(tile) or any(x.kind is ForKind.VECTORIZED for x in loops))


def _is_read_across(buffer: Buffer, scope: Stmt) -> bool:
    lanes = {x.loop_var for x in statements(scope) if isinstance(x, For) and x.kind is ForKind.VECTORIZED}
    reads = (x for x in find(scope, BufferLoad) if x.buffer is buffer and x.indices)
    return any(lanes.isdisjoint(x.indices[-1].variables) for x in reads)


def _steps(var: Var, store: BufferStore) -> bool:
    return any(var in index.variables for index in store.indices)


def _updates(stmt: Stmt, var: Var, path: Enclosing) -> Iterator[tuple[BufferStore, Enclosing]]:
    """Find the stores that go to the same place whatever `var` is."""
    if isinstance(stmt, BufferStore) and not _steps(var, stmt):
        yield stmt, path
    for body in stmt.bodies:
        yield from _updates(body, var, (*path, stmt))


def _fits(tile: Sequence[For], store: BufferStore, vector_bits: int) -> bool:
    """Whether each element can have a constant place in a register, once short loops are unrolled."""
    if not all(x.min is ZERO and isinstance(x.extent, IntImm) for x in tile):
        return False
    kinds, lanes = {x.kind for x in tile}, vector_bits // store.buffer.dtype.bits
    if ForKind.SERIAL in kinds and tile[-1].kind is not ForKind.VECTORIZED:
        return False
    return prod(-(-int(x.extent) // (lanes if x.kind is ForKind.VECTORIZED else 1)) for x in tile) <= _MOST_REGISTERS


def _cached(store: BufferStore, path: Enclosing, tile: Sequence[For], facts: Facts, around: Enclosing) -> Stmt | None:
    loop, element = path[0], BufferLoad(store.buffer, store.indices)
    if not _is_alone(store, path) or (stored := _stored_where(store, path, tile)) is None:
        return None
    for x in tile:
        facts = facts.within(x.loop_var, x.min, x.extent)
    shared = _whatever_the_steps(stored, path)
    if not _is_one_to_one(store, tile, facts.assuming(shared)):
        return None
    if _is_private(store.buffer, around) and simplify(is_inside(store.indices, store.buffer.shape), facts) is TRUE:
        stored = shared
    axes = sorted(tile, key=lambda x: x.kind is ForKind.VECTORIZED)  # so that lanes are neighbours
    local = Buffer(f"{store.buffer.name}.tile", store.buffer.dtype, tuple(x.extent for x in axes), "local")
    slot = BufferLoad(local, tuple(x.loop_var for x in axes))

    def moved(node: Node) -> Node:
        is_access = isinstance(node, BufferLoad | BufferStore) and node.buffer is store.buffer
        return node.replace(buffer=local, indices=slot.indices) if is_access else node

    def copy(target: BufferLoad, source: BufferLoad) -> Stmt:
        return nest(tile, guard(stored, BufferStore(target.buffer, source, target.indices)))

    return allocate([local], seq([copy(slot, element), rewrite(loop, moved), copy(element, slot)]))


def _is_private(buffer: Buffer, around: Enclosing) -> bool:
    """Whether a buffer is a local temporary that no other thread or lane has."""
    for stmt in reversed(around):
        if isinstance(stmt, For) and stmt.kind in (ForKind.PARALLEL, ForKind.VECTORIZED):
            return False
        if isinstance(stmt, Allocate) and buffer in stmt.buffers:
            return buffer.scope == "local"
    return False


def _whatever_the_steps(stored: Expr, path: Enclosing) -> Expr:
    """Keep the conditions that all steps share. Sums that get no term have a value too, and need no mask."""
    shared = {part for x in path if isinstance(x, IfThenElse) for part in conjuncts(x.condition)}
    return conjoin(x for x in conjuncts(stored) if x in shared)


def _is_alone(store: BufferStore, path: Enclosing) -> bool:
    """Whether the loop uses the buffer for nothing but to update this element."""
    innermost = max(place for place, x in enumerate(path) if isinstance(x, For | IfThenElse))
    body = (*path, store)[innermost + 1]
    element = BufferLoad(store.buffer, store.indices)
    for stmt in statements(path[0]):
        if isinstance(stmt, Allocate) and store.buffer in stmt.buffers:
            return False
        if isinstance(stmt, BufferStore) and stmt.buffer is store.buffer and stmt is not store:
            return False
    loads = [x for x in walk(body, lambda x: is_expr(x) and not x.reads) if isinstance(x, BufferLoad)]
    elsewhere = rewrite(path[0], lambda x: NOTHING if x is body else x, is_expr)
    own = [x for x in loads if x.buffer is store.buffer]
    return len(own) == 1 and own[0] is element and store.buffer not in buffers_read(elsewhere)


def _stored_where(store: BufferStore, path: Enclosing, tile: Sequence[For]) -> Expr | None:
    """Find the condition for an element of the tile to be stored at all, if only the first step need be asked."""
    steps = [x for x in path if isinstance(x, For) and x not in tile]
    named = {x.var for x in path if isinstance(x, LetStmt)}
    inner = named | {x.loop_var for x in path if isinstance(x, For)}
    if any(isinstance(x, While) or (isinstance(x, IfThenElse) and x.else_case is not None) for x in path):
        return None
    if any(x.kind is ForKind.PARALLEL for x in path if isinstance(x, For)):
        return None
    if any(limit.reads or not inner.isdisjoint(limit.variables) for x in steps for limit in (x.min, x.extent)):
        return None
    parts = [part for x in path if isinstance(x, IfThenElse) for part in conjuncts(x.condition)]
    if any(x.reads or not named.isdisjoint(x.variables) for x in (*parts, *store.indices)):
        return None
    if not all(_only_tightens(part, x.loop_var) for part in parts for x in steps):
        return None
    first = {x.loop_var: Index(x.loop_var.dtype, x.min) for x in steps}
    return conjoin([*(compare_indices(GT, x.extent, ZERO) for x in steps), *(substitute(x, first) for x in parts)])


def _only_tightens(condition: Expr, var: Var) -> bool:
    """Whether a condition that fails keeps failing as `var` grows, as the guard of a split does."""
    if var not in condition.variables:
        return True
    room = slack(condition)
    return room is not None and (slope := room.slope(var)) is not None and slope <= 0


def _is_one_to_one(store: BufferStore, tile: Sequence[For], facts: Facts) -> bool:
    """Whether each loop is a digit of some subscript, or of the flat offset, where fused axes come together again."""
    extents = {x.loop_var: int(x.extent) for x in tile}
    flat = [simplify_index(row_major(store.indices, store.buffer.shape), facts)] if tile else []
    determined: set[Var] = set()
    for index in (*store.indices, *flat):
        rest, strides = Poly.of(index), {}
        for var in extents:
            factor, rest = rest.split(var)
            strides[var] = factor.value
        if None in strides.values() or rest.mentions(extents.keys()):
            continue
        digits = {var: abs(stride) for var, stride in strides.items() if stride}
        reach = 0
        for var in sorted(digits, key=digits.__getitem__):
            if digits[var] <= reach:
                break
            reach += digits[var] * (extents[var] - 1)
        else:
            determined.update(digits)
    return len(determined) == len(tile)
