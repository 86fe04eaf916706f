"""A reduction that does arithmetic on float16 or bfloat16 does it in float32, and rounds only its result.

sum(A[k] * B[k])    =>    float16(sum(float32(A[k]) * float32(B[k])))

A term's factors are values like any other, and keep their own type. Only their product belongs to the sum.
"""

from __future__ import annotations

from dataclasses import replace

from tex.dtype import FLOAT32
from tex.te.tensor import ComputeOp
from tex.tir import expr as e
from tex.tir.api.reduction import adding_parts
from tex.tir.expr import CommReducer, Expr, Var
from tex.tir.halves import in_float32, is_half, widened
from tex.tir.node import substitute, walk


def with_wide_sums(op: ComputeOp) -> ComputeOp:
    """Give a reduction that does arithmetic on halves float32 results. Whoever stores them rounds them."""
    whole = op.reduction
    if whole is None:
        return op
    sums = adding_parts(whole.combiner)
    if not any(map(_rounds_to_half, whole.combiner.result)):
        source = tuple(_unrounded(x) if n in sums else x for n, x in enumerate(whole.source))
        is_same = all(new is old for new, old in zip(source, whole.source, strict=True))
        return op if is_same else op.with_body([part.replace(source=source) for part in op.body])
    changes = {
        "combiner": _wide_combiner(whole.combiner),
        "source": tuple(wide_term(x) if n in sums else widened(x) for n, x in enumerate(whole.source)),
        "init": tuple(map(widened, whole.init)),
    }
    return op.with_body([part.replace(**changes) for part in op.body])


def wide_term(term: Expr) -> Expr:
    return in_float32(term, lambda step: isinstance(step, e.Mul | e.Select))


def _unrounded(term: Expr) -> Expr:
    """Widen the products of halves in a float32 term. A Python float makes one of `A[k] * B[k] * 0.5`."""
    match term:
        case e.Cast(dtype, e.Mul() as product) if dtype is FLOAT32 and is_half(product):
            return wide_term(product)
        case e.Mul(a, b):
            return e.Mul(_unrounded(a), _unrounded(b))
    return term


def _rounds_to_half(x: Expr) -> bool:
    return any(isinstance(step, e.Add | e.Sub | e.Mul | e.Div | e.Call) and is_half(step) for step in walk(x))


def _wide_combiner(old: CommReducer) -> CommReducer:
    operands = {x: Var(x.name, widened(x).dtype) for x in (*old.lhs, *old.rhs) if is_half(x)}
    rounded: dict[Var, Expr] = {x: e.Cast(x.dtype, wide) for x, wide in operands.items()}
    unrounded = {x: operands[var] for var, x in rounded.items()}
    return replace(
        old,
        lhs=tuple(operands.get(x, x) for x in old.lhs),
        rhs=tuple(operands.get(x, x) for x in old.rhs),
        result=tuple(in_float32(substitute(x, rounded), known=unrounded) for x in old.result),
        identity_element=tuple(map(widened, old.identity_element)),
    )
