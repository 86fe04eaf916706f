"""Cut each vectorized loop to the width of the machine's registers.

for j in vectorized(40):          for j.vector in unrolled(3):
    B[j] = 0                =>        for lane in vectorized(16):
                                          if j.vector * 16 + lane < 40:
                                              B[j.vector * 16 + lane] = 0

Afterwards every vectorized loop has a power of two for its extent, and a body that can run as vectors.
"""

from __future__ import annotations

from dataclasses import replace

from tex.arith.division import floor_div
from tex.arith.facts import Facts
from tex.arith.poly import Poly, integer
from tex.dtype import HALVES, INT32
from tex.passes.common.context import change_loop_kind, variables_defined
from tex.tir.buffer import Buffer
from tex.tir.expr import LT, Add, BufferLoad, Compare, Expr, Fault, FloorDiv, FloorMod, Index, IntImm, Mul, Read, Var
from tex.tir.node import Node, find, substitute, walk
from tex.tir.queries.conditions import compare_indices, is_index_comparison
from tex.tir.queries.memory import buffers_allocated, buffers_exposed, move_buffers
from tex.tir.stmt import (
    BufferStore,
    For,
    ForKind,
    LetStmt,
    Prefetch,
    Stmt,
    While,
    guard,
    loop,
    rewrite_statements,
    statements,
)

_MOST_UNROLLED = 8  # vectors
_LONG_BODY = 12  # reads and operations


def cut_vectors(stmt: Stmt, vector_bits: int) -> Stmt:
    widths: dict[Buffer, int] = {}
    flat: set[Buffer] = set()  # whose rows some vector runs through, one after another

    def cut(node: Stmt) -> Stmt:
        if not isinstance(node, For) or node.kind is not ForKind.VECTORIZED:
            return node
        if not _runs_as_vectors(node):
            return node.replace(kind=ForKind.SERIAL)
        lanes = vector_bits // _widest_element(node)
        if isinstance(node.extent, IntImm):
            lanes = min(lanes, 1 << (node.extent.value - 1).bit_length())
        for store in statements(node):
            if isinstance(store, BufferStore) and store.indices and node.loop_var in store.indices[-1].variables:
                widths[store.buffer] = max(lanes, widths.get(store.buffer, 1))
        # Between padded rows of a symbolic length, each lane of a store would divide by that.
        stores = (x for x in find(node, BufferStore) if x.indices and x.buffer.shape[-1].variables)
        accesses: list[BufferLoad | BufferStore] = [*find(node, BufferLoad), *stores]
        flat.update(x.buffer for x in accesses if _wraps(x, node.loop_var))
        return _cut(node, lanes)

    stmt = rewrite_statements(stmt, cut)
    movable = buffers_allocated(stmt).keys() - buffers_exposed(stmt) - flat
    return move_buffers(stmt, _padded(movable, widths))


def _wraps(access: BufferLoad | BufferStore, lane: Var) -> bool:
    remainders = (x for index in access.indices[-1:] for x in find(index, FloorMod))
    return any(lane in x.variables and x.b is access.buffer.shape[-1] for x in remainders)


def _runs_as_vectors(vector_loop: For) -> bool:
    """Whether all lanes take the same way through inner loops, and each stores to its own place."""
    var, private = vector_loop.loop_var, buffers_allocated(vector_loop)
    for stmt in statements(vector_loop.body):
        if stmt.calls_out or isinstance(stmt, Prefetch | While):
            return False
        if isinstance(stmt, For) and (stmt.kind is ForKind.VECTORIZED or _may_vary(stmt.extent, vector_loop)):
            return False
        is_outside = isinstance(stmt, BufferStore) and stmt.buffer not in private
        if is_outside and not any(var in index.variables for index in stmt.indices):  # type: ignore[attr-defined]
            return False
    return True


def _may_vary(extent: Expr, vector_loop: For) -> bool:
    named = (stmt.var for stmt in statements(vector_loop) if hasattr(stmt, "var"))
    return not extent.variables.isdisjoint([vector_loop.loop_var, *named])


def _widest_element(vector_loop: For) -> int:
    """Find the bits of the widest type that the loop computes in. Masks, and arithmetic on float16, take 32."""

    def is_addressing(node: Node) -> bool:
        is_uniform = isinstance(node, Expr) and varying.isdisjoint(node.variables)
        return is_uniform or isinstance(node, Read | Index | Fault) or is_index_comparison(node)

    bits, varying = 8, {vector_loop.loop_var, *variables_defined(vector_loop)}
    for store in (stmt for stmt in statements(vector_loop) if isinstance(stmt, BufferStore | LetStmt)):
        inner = [node for node in walk(store.value, is_addressing) if isinstance(node, Expr)]
        for x in (store.value, *(child for node in inner for child in node.children)):
            assert isinstance(x, Expr)
            if not is_index_comparison(x):
                bits = max(bits, 32 if isinstance(x, Compare) or x.dtype in HALVES else x.dtype.bits)
    return bits


def _cut(vector_loop: For, lanes: int) -> Stmt:
    var, extent, width = vector_loop.loop_var, vector_loop.extent, integer(lanes)
    vector, lane = Var(f"{var.name}.vector", INT32), Var("lane", INT32)
    position = Add(Mul(vector, width), lane)
    body = substitute(vector_loop.body, {var: Index(var.dtype, Add(vector_loop.min, position))})
    per_lane = {buffer: replace(buffer, shape=(*buffer.shape, width)) for buffer in buffers_allocated(body)}
    body = move_buffers(body, per_lane, lambda _, indices: (*indices, lane))
    body = change_loop_kind(body, ForKind.PARALLEL, ForKind.SERIAL)
    vectors = loop(lane, width, guard(compare_indices(LT, position, extent), body), ForKind.VECTORIZED)
    is_short = isinstance(extent, IntImm) and extent.value <= lanes * _most_unrolled(vector_loop)
    count = FloorDiv(Add(extent, integer(lanes - 1)), width)
    return loop(vector, count, vectors, ForKind.UNROLLED if is_short else ForKind.SERIAL)


def _most_unrolled(vector_loop: For) -> int:
    """Say how many vectors to unroll. A long body gains only if copies give constant places to a tile of registers."""
    nodes = list(walk(vector_loop.body, lambda x: vector_loop.loop_var not in x.variables))
    is_tile = any(isinstance(x, BufferLoad | BufferStore) and x.buffer.scope == "local" for x in nodes)
    length = sum(4 if isinstance(x, FloorDiv | FloorMod) else isinstance(x, Expr) and x.reads for x in nodes)
    return _MOST_UNROLLED if is_tile or length <= _LONG_BODY else 1


def _padded(temporaries: set[Buffer], widths: dict[Buffer, int]) -> dict[Buffer, Buffer]:
    """Make the rows of tiles whole numbers of vectors: small ones can then live in registers, and all are aligned."""
    padded = {}
    for buffer, lanes in widths.items():
        *rows, length = buffer.shape
        if buffer in temporaries and buffer.scope == "local" and (rows or isinstance(length, IntImm)):
            whole = floor_div(Poly.of(length) + (lanes - 1), Poly.number(lanes), Facts()) * lanes
            if (whole - Poly.of(length)).value != 0:
                padded[buffer] = replace(buffer, shape=(*rows, whole.expr()))
    return padded
