"""The reads of a rule, each with what is known of the indices where it is made."""

from __future__ import annotations

from collections.abc import Callable

from tex.tir.expr import TRUE, Expr, ProducerLoad, Reduce
from tex.tir.node import Node, Recursion, descend
from tex.tir.queries.conditions import conjoin, conjuncts, evaluated_children


def map_guarded_reads(root: Expr, f: Callable[[ProducerLoad, Expr], Expr]) -> Expr:
    """Replace each read by `f` of it and of the conditions around it that read no tensor. Subscripts come first."""
    done: dict[tuple[int, int], tuple[Expr, Expr]] = {}  # holds each condition, so that its id stays its own

    def visit(x: Expr, around: Expr) -> Recursion[Expr]:
        if not x.reads:
            return x
        if (key := (id(x), id(around))) not in done:
            conditions: dict[int, Expr] = {}
            for child, condition in _children(x):
                known = conjoin(dict.fromkeys(y for y in (*conjuncts(around), *conjuncts(condition)) if not y.reads))
                conditions[id(child)] = around if id(child) in conditions else known
            parts: dict[int, Node] = {}
            for child, _ in _children(x):
                parts[id(child)] = yield visit(child, conditions[id(child)])
            new = x.map(lambda child: parts.get(id(child), child))
            done[key] = around, f(new, around) if isinstance(new, ProducerLoad) else new
        return done[key][1]

    return descend(visit(root, TRUE))


def guarded_reads(root: Expr) -> list[tuple[ProducerLoad, Expr]]:
    """List each read once for every condition that it is made under."""
    found: list[tuple[ProducerLoad, Expr]] = []

    def note(read: ProducerLoad, condition: Expr) -> Expr:
        found.append((read, condition))
        return read

    map_guarded_reads(root, note)
    return found


def _children(x: Expr) -> list[tuple[Expr, Expr]]:
    if isinstance(x, Reduce):
        return [*((term, x.condition) for term in x.source), *((y, TRUE) for y in (x.condition, *x.init))]
    return evaluated_children(x)
