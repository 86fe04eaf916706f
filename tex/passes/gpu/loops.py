"""A GPU thread has neither a thread pool nor vector lanes, so its marked loops become plain ones.

for i in parallel(n):              for i in range(n):
    for j in vectorized(n):   =>       for j in range(n):

A short vectorized loop stays for `wide_accesses`, which unrolls it.
"""

from __future__ import annotations

from tex.passes.common.context import change_loop_kind
from tex.tir.expr import IntImm
from tex.tir.stmt import NOTHING, For, ForKind, Prefetch, Stmt, rewrite_statements

_LONGEST_UNROLL = 1024


def serialize_thread_loops(stmt: Stmt) -> Stmt:
    return rewrite_statements(stmt, _serialized)


def _serialized(stmt: Stmt) -> Stmt:
    if isinstance(stmt, Prefetch):
        return NOTHING
    if not isinstance(stmt, For) or stmt.level or stmt.kind in (ForKind.SERIAL, ForKind.PIPELINED):
        return stmt
    is_short = isinstance(stmt.extent, IntImm) and stmt.extent.value <= _LONGEST_UNROLL
    return stmt.replace(kind=stmt.kind if is_short and stmt.kind is not ForKind.PARALLEL else ForKind.SERIAL)


def unroll_vectors(stmt: Stmt) -> Stmt:
    return change_loop_kind(stmt, ForKind.VECTORIZED, ForKind.UNROLLED)
