"""Test an index once, before the loops that use it, and run those with no tests if it passes.

                                                        if not 0 <= R[i] < n:
for j in range(m):                                          (the loop as it was)
    B[i, j] = A[R[i], j] if 0 <= R[i] < n or ...   =>   else:
                                                            for j in range(m):
                                                                B[i, j] = A[R[i], j]

An index that moves with the loops, as in `A[start[i] + j]`, is tested at both its ends. The early test may fail
although no access would, since it ignores the conditions inside. That costs only time.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from tex.arith.extremes import lowest
from tex.arith.facts import Facts, slack
from tex.arith.simplify import nonnegative, simplify
from tex.passes.common.context import map_in_context, variables_defined
from tex.passes.common.unroll import unrolled_size
from tex.tir.expr import FALSE, ONE, TRUE, Add, BufferLoad, Expr, IntImm, Or, Select, const, negate
from tex.tir.faults import has_faults, passing, silenced, tests_in, unlikely
from tex.tir.node import Node, rewrite_originals
from tex.tir.queries.conditions import conjoin, conjuncts, evaluated_children, is_inside
from tex.tir.queries.memory import buffers_allocated, buffers_read, buffers_written
from tex.tir.stmt import (
    Allocate,
    Barrier,
    BufferStore,
    For,
    ForKind,
    IfThenElse,
    SeqStmt,
    Stmt,
    rewrite_statements,
    seq,
    statements,
)

_MOST_STORES = 256  # that are worth writing out twice


def hoist_tests(stmt: Stmt, facts: Facts) -> Stmt:
    if not has_faults(stmt):
        return stmt
    if isinstance(stmt, SeqStmt):
        runs = groupby(stmt.seq, lambda part: bool(_early_tests(part, facts)))
        return seq(_versioned(x, facts) for gains, run in runs for x in ([seq(run)] if gains else run))
    return _versioned(stmt, facts)


def _versioned(stmt: Stmt, facts: Facts) -> Stmt:
    if not (tests := _early_tests(stmt, facts)):
        if isinstance(stmt, For) and stmt.kind is ForKind.VECTORIZED:
            return stmt
        return map_in_context(stmt, facts, _versioned if isinstance(stmt, SeqStmt) else hoist_tests)
    all_pass = conjoin(dict.fromkeys(part for condition in tests.values() for part in conjuncts(condition)))
    quick = hoist_tests(passing(stmt, tests), facts)
    return quick if all_pass is TRUE else IfThenElse(unlikely(negate(all_pass)), _without_vectors(stmt), quick)


def _early_tests(stmt: Stmt, facts: Facts) -> dict[Node, Expr]:
    """Find the tests in `stmt` that can be made beforehand, each with a condition that implies it."""
    if not has_faults(stmt) or not _may_be_copied(stmt):
        return {}
    inner = variables_defined(stmt)
    changing = buffers_written(stmt) | buffers_allocated(stmt)

    sure = set(_surely_read(stmt))

    def guarded(old: Node, new: Node) -> Node:
        return new if old in sure else _guarded(new)

    def at_worst(comparison: Expr, known: Facts) -> Expr:
        if (room := slack(silenced(comparison))) is None:
            return FALSE
        if any(atom.reads and not inner.isdisjoint(atom.variables) for atom in room.atoms):
            return FALSE
        running = {var: ends for var, ends in known.loops.items() if var in inner and room.mentions({var})}
        if any(first.mentions(inner) or last.mentions(inner) for first, last, _ in running.values()):
            return FALSE  # the bound would be too rough, and is exact further in
        worst = lowest(room, running.keys(), known)
        if worst.mentions(inner) or any(buffer in changing for buffer in buffers_read(worst.expr())):
            return FALSE
        return simplify(rewrite_originals(nonnegative(worst, facts), guarded, lambda x: not x.reads), facts)

    early: dict[Node, Expr] = {}
    for test, known in _tests_with_facts(stmt, facts):
        parts = [early.get(test, TRUE), *(at_worst(part, known) for part in conjuncts(test.a))]
        early[test] = conjoin(dict.fromkeys(x for part in parts for x in conjuncts(part)))
    return {test: condition for test, condition in early.items() if condition is not FALSE}


def _may_be_copied(stmt: Stmt) -> bool:
    """Whether `stmt` has a loop that gains by two versions, and no loop, barrier or memory that threads share."""
    parts = statements(stmt)
    loops = [x for x in parts if isinstance(x, For)]
    is_shared = any(x.kind is ForKind.PARALLEL or x.is_hardware for x in loops)
    is_shared |= any(x.scope != "local" for x in buffers_allocated(stmt))
    waits = any(isinstance(x, Barrier) for x in parts)
    return bool(loops) and not is_shared and not waits and unrolled_size(stmt) <= _MOST_STORES


def _tests_with_facts(stmt: Stmt, facts: Facts) -> Iterator[tuple[Or, Facts]]:
    yield from ((test, facts) for x in stmt.children if isinstance(x, Expr) for test in tests_in(x))
    inside = facts.within(stmt.loop_var, stmt.min, stmt.extent) if isinstance(stmt, For) else facts
    for body in stmt.bodies:
        yield from _tests_with_facts(body, inside)


def _surely_read(stmt: Stmt) -> Iterator[Node]:
    """Yield what is evaluated whenever a statement runs. This errs towards too little."""
    runs_its_body = isinstance(stmt, For) and isinstance(stmt.extent, IntImm) and stmt.extent.value > 0
    if runs_its_body or isinstance(stmt, SeqStmt | Allocate):
        yield from (x for body in stmt.bodies for x in _surely_read(body))
    elif isinstance(stmt, BufferStore | IfThenElse):
        parts = {x: None for x in stmt.children if isinstance(x, Expr)}
        while parts:
            yield from parts
            parts = {x: None for y in parts for x, when in evaluated_children(y) if when is TRUE and x.reads}


def _guarded(node: Node) -> Node:
    """Guard a read that has left the conditions which kept it inside its buffer. That is flat by now."""
    if not isinstance(node, BufferLoad):
        return node
    buffer, minus_one = node.buffer, const(-1)
    size = buffer.size if buffer.strides is None else Add(buffer.offset([Add(x, minus_one) for x in buffer.shape]), ONE)
    is_safe = is_inside(node.indices, [size])
    return Select(is_safe, node, const(0, node.dtype))


def _without_vectors(stmt: Stmt) -> Stmt:
    """Make the rare version's loops serial, unless it works on a tile of registers, which must keep its form."""
    own = buffers_allocated(stmt)
    if any(x.scope == "local" and x not in own for x in buffers_read(stmt) | buffers_written(stmt)):
        return stmt
    return rewrite_statements(stmt, lambda x: x.replace(kind=ForKind.SERIAL) if isinstance(x, For) else x)
