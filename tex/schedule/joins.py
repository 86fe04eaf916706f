"""Several operations as one with several results, which is what `compute_together` adds.

A[j] = sum(X[k, j] * Y[k, j])
B[j] = max(X[k, j])               =>    J[j] = (sum, max)((X[k, j] * Y[k, j], X[k, j]))
"""

from __future__ import annotations

from collections.abc import Sequence

from tex.arith.facts import Facts
from tex.arith.simplify import simplify
from tex.schedule.hybrid.accumulations import InOrder
from tex.te.tensor import ComputeOp, Operation
from tex.tir.expr import CommReducer, Expr, Reduce, Var, cast
from tex.tir.indices import with_values
from tex.tir.node import are_same


def differences(ops: Sequence[ComputeOp]) -> str:
    """Say how the loops of some operations differ, or nothing if one nest can run them all."""
    if len(ops) < 2:
        return "that takes the tensors of at least two stages"
    first = ops[0]
    for op in ops[1:]:
        if (len(op.axis), len(op.reduce_axis)) != (len(first.axis), len(first.reduce_axis)):
            return f"{op.name} and {first.name} have different numbers of axes"
        if not are_same(_limits(op, first), _limits(first, first)):
            return f"{op.name} and {first.name} differ in the ranges of their axes, or in the terms that they leave out"
    return ""


def _limits(op: ComputeOp, like: ComputeOp) -> list[Expr]:
    limits = [limit for axis in op.root_axes for limit in axis.dom]
    limits += [] if op.reduction is None else [op.reduction.condition]
    return [simplify(_on_axes_of(like, op, x), Facts()) for x in limits]


def _on_axes_of(like: ComputeOp, op: ComputeOp, x: Expr) -> Expr:
    return with_values(x, {own.var: axis.var for own, axis in zip(op.root_axes, like.root_axes, strict=True)})


def join(ops: Sequence[ComputeOp], origins: Sequence[Operation], name: str) -> tuple[ComputeOp, list[ComputeOp]]:
    """Build the operation that has the results of all `ops`; and for each, the copy in the types of its origin."""
    first, wholes = ops[0], {op: op.reduction for op in ops if op.reduction is not None}
    if first.reduction is None:
        body = [_on_axes_of(first, op, part) for op in ops for part in op.body]
    else:
        terms = tuple(_on_axes_of(first, op, x) for op, whole in wholes.items() for x in whole.source)
        starts = (_on_axes_of(first, op, x) for op, y in wholes.items() for x in y.init or y.combiner.identity_element)
        init = tuple(starts) if any(whole.init for whole in wholes.values()) else ()
        combiner, loops = _side_by_side([x.combiner for x in wholes.values()]), first.reduction
        body = [Reduce(combiner, terms, loops.axis, loops.condition, init, n) for n in range(len(terms))]
    joined = ComputeOp(name, first.axis, body)
    results = iter(joined.outputs)
    pairs = zip(ops, origins, strict=True)
    return joined, [op.with_body([cast(next(results)(*op.axis), x.dtype) for x in own.outputs]) for op, own in pairs]


def _side_by_side(combiners: Sequence[CommReducer]) -> CommReducer:
    lhs, rhs = ([[Var(side, x.dtype) for x in combiner.lhs] for combiner in combiners] for side in "xy")
    results = [combiner.combine(a, b) for combiner, a, b in zip(combiners, lhs, rhs, strict=True)]
    identities = [combiner.identity_element for combiner in combiners]
    kinds = {type(combiner) for combiner in combiners}
    kind = InOrder if InOrder in kinds else kinds.pop() if len(kinds) == 1 else CommReducer
    return kind(
        "_".join(combiner.name for combiner in combiners),
        tuple(x for own in lhs for x in own),
        tuple(x for own in rhs for x in own),
        tuple(x for own in results for x in own),
        tuple(x for own in identities for x in own),
    )
