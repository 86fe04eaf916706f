"""Simplify every expression with what its loops and guards imply, and drop what never runs or runs once.

for i in range(4):                    for i in range(4):
    for j in range(1):          =>        B[i] = 0
        if i * 2 + j < 8:
            B[i + j] = 0
"""

from __future__ import annotations

from tex.arith.facts import Facts, opposite
from tex.arith.poly import Poly
from tex.arith.simplify import simplify, simplify_index
from tex.tir.expr import FALSE, ONE, TRUE, ZERO, Add, Fault, Index, IntImm, Var
from tex.tir.node import substitute
from tex.tir.stmt import (
    NOTHING,
    Allocate,
    BufferStore,
    Evaluate,
    For,
    ForKind,
    IfThenElse,
    Instruction,
    LetStmt,
    Prefetch,
    Stmt,
    ThreadReduce,
    While,
    guard,
    map_bodies,
    statements,
)


def simplify_statements(stmt: Stmt, facts: Facts, lane: Var | None = None) -> Stmt:
    """Simplify a statement, which may stand directly in a vectorized loop over `lane`."""
    match stmt:
        case For():
            return _simplified_loop(stmt, facts)
        case IfThenElse(condition, then_case, else_case):
            condition = simplify(condition, facts)
            inside = facts.assuming(condition)
            if lane is not None and lane in condition.variables and simplify_index(lane, inside) is ZERO:
                inside = facts  # a tail of one lane is still a vector, and no scatter to one place
            yes = NOTHING if condition is FALSE else simplify_statements(then_case, inside, lane)
            if condition is TRUE or else_case is None:
                return guard(condition, yes)
            no = simplify_statements(else_case, facts.assuming(opposite(condition)))
            if yes is NOTHING:
                return guard(opposite(condition), no)
            return IfThenElse(condition, yes, None if no is NOTHING else no)
        case While(condition, body):
            return While(simplify(condition, facts), simplify_statements(body, facts))
        case BufferStore(buffer, value, indices):
            return BufferStore(buffer, simplify(value, facts), tuple(simplify_index(x, facts) for x in indices))
        case Evaluate(value):
            return Evaluate(simplify(value, facts)) if value.calls_out or isinstance(value, Fault) else NOTHING
        case Instruction():
            return stmt.map(lambda x: simplify(x, facts))
        case Prefetch(element):
            return stmt.replace(element=simplify(element, facts))
        case LetStmt(var, value, body):
            return LetStmt(var, simplify(value, facts), simplify_statements(body, facts))
        case Allocate(buffers, sizes, body):
            body = simplify_statements(body, facts)
            return body if body is NOTHING else Allocate(buffers, tuple(simplify_index(x, facts) for x in sizes), body)
        case ThreadReduce(_, accumulators):
            return stmt.replace(accumulators=tuple(simplify(x, facts) for x in accumulators))
    return map_bodies(stmt, lambda part: simplify_statements(part, facts, lane))


def _simplified_loop(loop: For, facts: Facts) -> Stmt:
    var, start, extent = loop.loop_var, simplify_index(loop.min, facts), simplify_index(loop.extent, facts)
    if facts.is_nonnegative(-Poly.of(extent), 0):
        return NOTHING
    if loop.kind is ForKind.PARALLEL and start is not ZERO:  # the pool counts from 0
        body = substitute(loop.body, {var: Index(var.dtype, Add(start, var))})
        return _simplified_loop(For(var, ZERO, extent, loop.kind, body), facts)
    runs_once = extent is ONE and not loop.is_hardware
    if runs_once and not isinstance(start, IntImm):
        return simplify_statements(substitute(loop.body, {var: Index(var.dtype, start)}), facts)
    lane = var if loop.kind is ForKind.VECTORIZED and not runs_once else None
    body = simplify_statements(
        loop.body, facts.within(var, start, extent), lane
    )  # which replaces a variable with one value
    if loop.is_hardware and not any(
        isinstance(part, BufferStore | Evaluate | Instruction) for part in statements(body)
    ):
        return NOTHING  # only barriers are left
    return body if runs_once or body is NOTHING else For(var, start, extent, loop.kind, body)
