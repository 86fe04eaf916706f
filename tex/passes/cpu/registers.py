"""Declare a small tile as an array of vectors when every access is to a whole one at a constant place.

T = allocate(float32[32])             T = allocate(float32x16[2])
T[ramp(16, 1, 16)] += x        =>     T[1] += x

C compilers keep such an array in registers. A fixed mask that every store to a vector shares is dropped: the lanes
that it hides were never written, so nothing uses them. Any other mask becomes a blend, even in a tile that stays an
array of numbers, as a load cannot take its value from a masked store until that has reached the cache.
A vector that is blended into starts as zeros: a C compiler may take a blend with an unwritten one for undefined.
"""

from __future__ import annotations

from dataclasses import replace

from tex.arith.poly import Poly, integer
from tex.passes.common.context import variables_defined
from tex.passes.common.unroll import unrolled_size
from tex.tir.buffer import Buffer
from tex.tir.expr import Blend, Broadcast, BufferLoad, Expr, IntImm, Ramp, const
from tex.tir.node import Node, rewrite, walk
from tex.tir.stmt import (
    Allocate,
    BufferStore,
    For,
    ForKind,
    Stmt,
    allocate,
    is_expr,
    rewrite_statements,
    seq,
    statements,
)

Access = BufferLoad | BufferStore

_MOST_VECTORS = 32


def unroll_small_tiles(stmt: Stmt) -> Stmt:
    """Mark the short loops that step through a small local tile of vectors, so that its places become constant."""

    def marked(loop: Stmt) -> Stmt:
        if not isinstance(loop, For) or loop.kind is not ForKind.SERIAL or not isinstance(loop.extent, IntImm):
            return loop
        kinds = {x.kind for x in statements(loop.body) if isinstance(x, For)}
        is_innermost = kinds - {ForKind.UNROLLED} == {ForKind.VECTORIZED}
        if not is_innermost or loop.extent.value * unrolled_size(loop.body) > _MOST_VECTORS:
            return loop
        accesses = (x for x in walk(loop.body, _has_no_access) if isinstance(x, Access) and x.buffer.scope == "local")
        steps = any(loop.loop_var in x.indices[0].variables and _is_small(x.buffer) for x in accesses)
        return loop.replace(kind=ForKind.UNROLLED) if steps else loop

    return rewrite_statements(stmt, marked)


def _is_small(buffer: Buffer) -> bool:
    count = Poly.of(buffer.size).value
    return count is not None and count * buffer.dtype.itemsize <= _MOST_VECTORS * 64


def promote_to_registers(stmt: Stmt) -> Stmt:
    return rewrite_statements(stmt, lambda x: _blended(_promoted(x)) if isinstance(x, Allocate) else x)


def _has_no_access(node: Node) -> bool:
    return is_expr(node) and not node.reads


def _slot(access: Access) -> tuple[int, int] | None:
    """Find the lanes and the number of the vector, if the access is to a whole one at a constant place."""
    match access.indices:
        case [Ramp(IntImm(_, base), IntImm(_, 1), lanes)] if base % lanes == 0:
            return lanes, base // lanes
    return None


def _promoted(scope: Allocate) -> Stmt:
    accesses: dict[Buffer, list[Access]] = {buffer: [] for buffer in scope.buffers if buffer.scope == "local"}
    for node in walk(scope.body, _has_no_access) if accesses else ():
        if isinstance(node, Access) and node.buffer in accesses:
            accesses[node.buffer].append(node)
    inner = variables_defined(scope)
    vectors = {buffer: new for buffer, uses in accesses.items() if (new := _as_vectors(buffer, uses))}
    masks: dict[tuple[Buffer, object], set[Expr | None]] = {}
    for store in (x for buffer in vectors for x in accesses[buffer] if isinstance(x, BufferStore)):
        masks.setdefault((store.buffer, _slot(store)), set()).add(store.predicate)
    zeros: dict[BufferLoad, Stmt] = {}

    def rule(node: Node) -> Node:
        if not isinstance(node, Access) or node.buffer not in vectors or (slot := _slot(node)) is None:
            return node
        vector, mask = BufferLoad(vectors[node.buffer], (integer(slot[1]),)), node.predicate
        if isinstance(node, BufferLoad):
            return vector
        if mask is None or (len(masks[node.buffer, slot]) == 1 and not mask.reads and mask.variables.isdisjoint(inner)):
            return BufferStore(vector.buffer, node.value, vector.indices)
        return _blend(node, vector, zeros)

    if not vectors:
        return scope
    kept = [(buffer, size) for buffer, size in zip(scope.buffers, scope.sizes, strict=True) if buffer not in vectors]
    body = rewrite(scope.body, rule, _has_no_access)
    body = allocate(list(vectors.values()), seq([*zeros.values(), body]))
    return Allocate(tuple(buffer for buffer, _ in kept), tuple(size for _, size in kept), body) if kept else body


def _blended(scope: Stmt) -> Stmt:
    if not isinstance(scope, Allocate) or any(
        isinstance(x, For) and x.kind is ForKind.PARALLEL for x in statements(scope)
    ):
        return scope
    sizes = {x: Poly.of(x.size).value or 0 for x in scope.buffers if x.scope == "local" and _is_small(x)}
    zeros: dict[BufferLoad, Stmt] = {}

    def rule(node: Node) -> Node:
        if not isinstance(node, Access) or node.predicate is None or (slot := _slot(node)) is None:
            return node
        if slot[0] * (slot[1] + 1) > sizes.get(node.buffer, 0):
            return node
        whole = BufferLoad(node.buffer, node.indices)
        return whole if isinstance(node, BufferLoad) else _blend(node, whole, zeros)

    if not sizes:
        return scope
    body = rewrite(scope.body, rule, _has_no_access)
    return scope.replace(body=seq([*zeros.values(), body]))


def _blend(store: BufferStore, vector: BufferLoad, zeros: dict[BufferLoad, Stmt]) -> Stmt:
    """Make a masked store into a blend with `vector`, and add to `zeros` the store that must come before all others."""
    assert store.predicate is not None
    zero = Broadcast(const(0, vector.dtype.element), vector.dtype.lanes)
    zeros[vector] = BufferStore(vector.buffer, zero, vector.indices)
    return BufferStore(vector.buffer, Blend(store.predicate, store.value, vector), vector.indices)


def _as_vectors(buffer: Buffer, accesses: list[Access]) -> Buffer | None:
    slots = [slot for access in accesses if (slot := _slot(access)) is not None]
    if len(slots) < len(accesses) or len({lanes for lanes, _ in slots}) != 1:
        return None
    lanes, last = max(slots)
    return replace(buffer, dtype=buffer.dtype.with_lanes(lanes), shape=(integer(last + 1),))
