"""Move each chunk of 16 bytes in a swizzled buffer to its place in its row.

S[row * 64 + chunk * 8 + i]    =>    S[row * 64 + (chunk ^ row % 8) * 8 + i]

No access is wider than a chunk, so each stays whole. What stands outside the `^` can be an instruction's own offset.
"""

from __future__ import annotations

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import normalize
from tex.dtype import INT32
from tex.errors import ScheduleError
from tex.passes.common.context import map_in_context
from tex.tir.expr import BitXor, BufferLoad, Expr, Index
from tex.tir.external import Address, ExternCall
from tex.tir.gpu.layouts import CHUNK_BYTES, ROW_BYTES, Swizzled
from tex.tir.node import Node, find, rewrite
from tex.tir.queries.memory import buffers_allocated
from tex.tir.stmt import BufferStore, Stmt

_CHUNKS = ROW_BYTES // CHUNK_BYTES


def apply_swizzles(stmt: Stmt, facts: Facts) -> Stmt:
    return _swizzled(stmt, facts) if any(isinstance(x, Swizzled) for x in buffers_allocated(stmt)) else stmt


def _swizzled(stmt: Stmt, facts: Facts) -> Stmt:
    def rule(node: Node) -> Node:
        if isinstance(node, BufferLoad | BufferStore) and isinstance(node.buffer, Swizzled):
            return node.replace(indices=(_place(node.buffer, node.indices[0], facts),))
        if isinstance(node, ExternCall):
            _check_takes_no_pointer(node)
        return node

    stmt = map_in_context(stmt, facts, _swizzled)
    return rewrite(stmt, rule, lambda x: x is not stmt and (isinstance(x, Stmt) or not x.reads))


def _place(buffer: Swizzled, offset: Expr, facts: Facts) -> Expr:
    length = CHUNK_BYTES // buffer.dtype.itemsize
    chunk, row = (normalize(offset // step % _CHUNKS, facts) for step in (length, buffer.panel_width))
    if row.value == 0:
        return offset
    moved = Poly.atom(BitXor(Index(INT32, chunk.expr()), Index(INT32, row.expr())))
    start, within = (normalize(x, facts) for x in (offset // buffer.panel_width, offset % length))
    return (start * buffer.panel_width + moved * length + within).expr()


def _check_takes_no_pointer(call: ExternCall) -> None:
    for buffer in (x.buffer for x in find(call, Address) if isinstance(x.buffer, Swizzled)):
        what, why = f"{call.name} cannot be given a pointer into {buffer.name}", "it would not know of the swizzle"
        raise ScheduleError(what, at=buffer.span, why=why, fix="use storage_align instead", kind="bad-layout")
