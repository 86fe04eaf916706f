"""Conditions as lists of conjuncts, and the places where arithmetic is on indices."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tex.dtype import INT32, INT64
from tex.tir import expr as e
from tex.tir.expr import TRUE, And, Compare, Expr, Index, Or, Select, fold, negate
from tex.tir.node import N, Node
from tex.tir.stmt import Allocate, For

# The operations that are exact inside an index. Any other node there is a value, and so is all that it holds.
INDEX_STEPS = e.Add | e.Sub | e.Mul | e.Div | e.Mod | e.FloorDiv | e.FloorMod | e.Min | e.Max | e.Select | Index


def conjuncts(condition: Expr) -> list[Expr]:
    """Return the parts of `a and b and ...`, in the order of evaluation."""
    parts, stack = [], [condition]
    while stack:
        part = stack.pop()
        if isinstance(part, And):
            stack += [part.b, part.a]
        elif part is not TRUE:
            parts.append(part)
    return parts


def conjoin(parts: Iterable[Expr]) -> Expr:
    whole: Expr = TRUE
    for part in parts:
        whole = fold(And(whole, part))
    return whole


def disjoin(parts: Iterable[Expr]) -> Expr:
    whole: Expr = e.FALSE
    for part in parts:
        whole = fold(Or(whole, part))
    return whole


def compare_indices(kind: type[Compare], a: Expr, b: Expr) -> Expr:
    """Build an exact comparison, even if a side reads a tensor."""
    return kind(*(Index(side.dtype, side) if side.reads else side for side in (a, b)))


def is_inside(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    pairs = zip(indices, shape, strict=True)
    return conjoin(
        x for i, extent in pairs for x in (compare_indices(e.GE, i, e.ZERO), compare_indices(e.LT, i, extent))
    )


def is_index_comparison(x: Node) -> bool:
    return isinstance(x, Compare) and _is_index(x.a) and _is_index(x.b)


def _is_index(side: Expr) -> bool:
    return isinstance(side, Index) or (not side.reads and (side.dtype is INT32 or side.dtype is INT64))


def map_indices(node: N, f: Callable[[Expr], Expr]) -> N:
    """Apply `f` to the children of `node` that are index arithmetic."""
    if "indices" in vars(node):  # a read or a store
        return node.replace(indices=tuple(map(f, vars(node)["indices"])))
    match node:
        case For(_, start, extent):
            return node.replace(min=f(start), extent=f(extent))
        case Allocate(_, sizes):
            return node.replace(sizes=tuple(map(f, sizes)))
    return node.map(f) if isinstance(node, Index) or is_index_comparison(node) else node


def evaluated_children(x: Expr) -> list[tuple[Expr, Expr]]:
    """List each child of `x`, with the condition under which it is evaluated."""
    match x:
        case Select(condition, yes, no):
            return [(condition, TRUE), (yes, condition), (no, negate(condition))]
        case And(a, b) | Or(a, b):
            return [(a, TRUE), (b, a if isinstance(x, And) else negate(a))]
    return [(child, TRUE) for child in x.children if isinstance(child, Expr)]
