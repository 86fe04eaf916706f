"""Before each statement, write down the faults that evaluating it will meet.

                                                  if not ok:
B[i] = A[j] if ok or fault(3, j) else 0    =>         faults[3, 0] = 1; faults[3, 1] = j
                                                  B[i] = A[j] if ok else 0

A failed assertion has no index, and writes 2 in place of the 1. Threads that meet one fault at once each store a true
example, so it does not matter which is last. In a vectorized loop all that is the rare case: one test of the whole
vector chooses between it and the statement with no masks.
"""

from __future__ import annotations

from tex.arith.poly import integer
from tex.tir.buffer import Buffer
from tex.tir.expr import Cast, Expr, Fault, Index, const
from tex.tir.faults import has_faults, passing, silenced, tests_in, unlikely, when_reached
from tex.tir.node import rewrite
from tex.tir.queries.conditions import disjoin
from tex.tir.stmt import BufferStore, Evaluate, For, ForKind, IfThenElse, Stmt, guard, map_bodies, seq


def with_log(stmt: Stmt, log: Buffer) -> Stmt:
    return rewrite(stmt, lambda x: _in_log(x, log) if isinstance(x, Fault) else x, lambda x: not x.reads)


def _in_log(fault: Fault, log: Buffer) -> Fault:
    """Point a fault at the log, with its index in the log's type. HLSL's has 32 bits, as its indices do."""
    index = fault.index
    if index is not None and index.dtype is not log.dtype:
        index = Index(log.dtype, index.value if isinstance(index, Index | Cast) else index)
    return fault.replace(index=index, log=log)


def record_faults(stmt: Stmt) -> Stmt:
    return _recorded(stmt, in_vector=False) if has_faults(stmt) else stmt


def _recorded(stmt: Stmt, in_vector: bool) -> Stmt:
    is_vector = isinstance(stmt, For) and stmt.kind is ForKind.VECTORIZED
    if isinstance(stmt, For) and is_vector and isinstance(store := stmt.body, BufferStore):
        faults = when_reached(x for x in store.children if isinstance(x, Expr))
        if not any(stmt.loop_var in x.variables for pair in faults.items() for x in pair):  # all lanes fare alike
            return seq([*(guard(unlikely(x), _record(fault)) for fault, x in faults.items()), silenced(stmt)])
    stmt = map_bodies(stmt, lambda part: _recorded(part, in_vector or is_vector))
    if not (faults := when_reached(x for x in stmt.children if isinstance(x, Expr))):
        return stmt
    if isinstance(stmt, Evaluate) and isinstance(stmt.value, Fault):
        return _record(stmt.value)
    records = [guard(x if in_vector else unlikely(x), _record(fault)) for fault, x in faults.items()]
    careful = seq([*records, silenced(stmt)])
    if not in_vector or any(part.bodies for part in stmt.bodies):
        return careful
    quick = passing(stmt, {*tests_in(stmt)})
    return IfThenElse(unlikely(disjoin(faults.values())), careful, silenced(quick))


def _record(fault: Fault) -> Stmt:
    """Make the stores that write a fault down. The buffers are flat by now."""
    assert fault.log is not None
    dtype = fault.log.dtype
    values = [const(2, dtype)] if fault.index is None else [const(1, dtype), silenced(fault.index)]
    return seq(BufferStore(fault.log, x, (integer(2 * fault.site + n),)) for n, x in enumerate(values))
