"""Before each statement, write down the faults that evaluating it will meet.

                                                  if not ok:
B[i] = A[j] if ok or fault(3, j) else 0    =>         faults[3, 0] = 1; faults[3, 1] = j
                                                  B[i] = A[j] if ok else 0

A failed assertion has no index, and writes 2 in place of the 1. Threads that meet one fault at once each store a true
example, so it does not matter which is last.
"""

from __future__ import annotations

from tex.arith.poly import integer
from tex.dtype import INT64
from tex.tir.buffer import Buffer
from tex.tir.conditions import conjoin, evaluated_children
from tex.tir.expr import FALSE, ONE, TRUE, ZERO, Expr, Fault, const, fold
from tex.tir.node import Node, rewrite, walk
from tex.tir.stmt import BufferStore, Evaluate, Stmt, guard, rewrite_statements, seq


def record_faults(stmt: Stmt, log: Buffer) -> Stmt:
    recorded = rewrite_statements(stmt, lambda part: seq(_recording(part, log)))
    return rewrite(recorded, _silenced)


def _recording(stmt: Stmt, log: Buffer) -> list[Stmt]:
    is_only_a_report = isinstance(stmt, Evaluate) and isinstance(stmt.value, Fault)
    return _records(stmt, log) + ([] if is_only_a_report else [stmt])


def _silenced(node: Node) -> Node:
    return FALSE if isinstance(node, Fault) else fold(node) if isinstance(node, Expr) else node


def _records(stmt: Stmt, log: Buffer) -> list[Stmt]:
    roots = [child for child in stmt.children if isinstance(child, Expr)]
    holds_fault: set[int] = set()
    for node in (node for root in roots for node in walk(root)):
        if isinstance(node, Fault) or any(id(child) in holds_fault for child in node.children):
            holds_fault.add(id(node))
    records: list[Stmt] = []
    seen: set[tuple[int, Expr]] = set()
    stack: list[tuple[Expr, Expr]] = [(root, TRUE) for root in roots]
    while stack:
        x, reached = stack.pop()
        if id(x) in holds_fault and (id(x), reached) not in seen:
            seen.add((id(x), reached))
            stack += [(child, conjoin([reached, condition])) for child, condition in evaluated_children(x)]
            if isinstance(x, Fault):
                site = integer(x.site)
                stores = [BufferStore(log, const(2 if x.index is None else 1, INT64), (site, ZERO))]
                stores += [] if x.index is None else [BufferStore(log, x.index, (site, ONE))]
                records.append(guard(reached, seq(stores)))
    return records
