"""PyTorch exports attention as `Where(IsNaN(p), 0, p) @ v`, for the sake of rows of `p` that are masked throughout.

A row of a softmax is NaN throughout or not at all, and its total tells which. So the choice can follow the product,
and attention then takes one sweep over the scores and not two.
"""

from __future__ import annotations

from collections.abc import Callable

from tex.frontend.onnx.values import map_elements
from tex.te.declare import compute
from tex.te.tensor import ComputeOp, Tensor, read_tensor
from tex.tir.api.intrinsics import if_then_else
from tex.tir.expr import NE, Div, Expr, FloatImm, ProducerLoad, Select
from tex.tir.node import are_same

Product = Callable[[Tensor, Tensor], Tensor]


def choosing_last(multiply: Product) -> Product:
    def translate(a: Tensor, b: Tensor) -> Tensor:
        if min(a.ndim, b.ndim) < 2 or (found := _as_safe_softmax(a)) is None:
            return multiply(a, b)
        shares, total, filler = found
        is_usual = compute([*total.shape, 1], lambda *i: total(*i[:-1]) > 0, "T_is_usual")
        otherwise = multiply(compute([1, a.shape[-1]], lambda i, k: filler, "T_filler"), b)
        return map_elements("where", if_then_else, is_usual, multiply(shares, b), otherwise)

    return translate


def _as_safe_softmax(x: Tensor) -> tuple[Tensor, Tensor, Expr] | None:
    """Find the softmax along the last dimension whose NaNs `x` replaces, its rows' totals, and what replaces them."""
    match _rule(x):
        case Select(ProducerLoad() as test, FloatImm() as filler, ProducerLoad() as read):
            shares = read_tensor(read)
        case _:
            return None
    match _rule(read_tensor(test)), _rule(shares):
        case NE(ProducerLoad() as tested, again), Div(_, ProducerLoad() as total) if tested is again:
            assert isinstance(shares.op, ComputeOp)
            is_softmax = read_tensor(tested) is shares and shares.op.tag == "softmax_output"
            is_by_rows = are_same(total.indices, [axis.var for axis in shares.op.axis[:-1]])
            if is_softmax and is_by_rows and are_same(x.shape, shares.shape):
                return shares, read_tensor(total), filler
    return None


def _rule(x: Tensor) -> Expr | None:
    return x.op.body[0] if isinstance(x.op, ComputeOp) else None
