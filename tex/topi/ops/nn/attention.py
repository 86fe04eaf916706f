"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

from tex.dtype import BOOL
from tex.errors import ExpressionError
from tex.te.declare import compute, reduce_axis
from tex.te.stops import stop_gradient
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import all, exp, if_then_else, min_value, rsqrt
from tex.tir.api.reduction import max, sum
from tex.tir.expr import ONE, Expr, cast, const
from tex.topi.ops.linear import check_depths, times
from tex.topi.ops.movement import broadcast_to
from tex.topi.ops.operands import check_shape, check_tensor, dimension_of, share, working_type
from tex.topi.tag import BROADCAST, ELEMWISE


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, scale: Any = None, causal: bool = False
) -> Tensor:
    """Compute softmax(query · keyᵀ × scale + mask) · value.

    A query that may attend to nothing gives zeros. Where `key` and `value` have fewer heads (or batches) than `query`,
    each serves that many neighbouring ones.

    Args:
        query: [..., L, E].
        key: [..., S, E].
        value: [..., S, V].
        mask: a tensor that broadcasts to [..., L, S]. It is added; or if it is bool, true where a query may attend.
        scale: the factor of the scores, by default 1 / √E.
        causal: whether query i attends only to keys 0 to i.
    """
    dtype = working_type("attention", query)
    for x in key, value:
        check_tensor("attention", x)
    dimension_of(query, -2)
    if key.ndim != query.ndim:
        what = f"attention needs as many dimensions in {key.name} {key.shape} as in {query.name} {query.shape}"
        raise ExpressionError(what, fix="add the missing dimensions with topi.expand_dims", kind="bad-shape")
    *heads, length, depth = query.shape
    *key_heads, keys, key_depth = key.shape
    check_depths(query, key, depth, key_depth)
    check_shape("attention", value, [*key_heads, keys, *value.shape[-1:]])
    what = f"the heads of {query.name}, {heads}, are not multiples of those of {key.name}, {key_heads}"
    served = [ONE if a is b else share(a, b, what) for a, b in zip(heads, key_heads, strict=True)]
    square = [*heads, length, keys]
    mask = None if mask is None else broadcast_to(mask, square)
    factor = rsqrt(cast(depth, dtype)) if scale is None else cast(scale, dtype)
    e, (j, k, r) = reduce_axis((0, depth), "e"), (reduce_axis((0, keys), name) for name in "jkr")

    def head(i: tuple[Expr, ...]) -> list[Expr]:
        return [index // count for index, count in zip(i[:-2], served, strict=True)]

    def is_seen(*i: Any) -> Expr:
        return all(i[-1] <= i[-2] if causal else True, mask(*i) if mask is not None and mask.dtype is BOOL else True)

    def score(*i: Expr) -> Expr:
        x = products(*i) * factor
        x = x if mask is None or mask.dtype is BOOL else x + mask(*i).astype(dtype)
        return if_then_else(is_seen(*i), x, const(-math.inf, dtype))

    def mixture(*i: Expr) -> Expr:
        """Sum the weighted values that are seen. The others' weight of 0 would make an infinity NaN."""
        return sum(times(weights(*i[:-1], r), value(*head(i), r, i[-1]), dtype), axis=r, where=is_seen(*i[:-1], r))

    def mean(*i: Expr) -> Expr:
        """Divide by the total weight, which here takes V divisions for each query, and in the weights S."""
        return (mixed(*i) / if_then_else(total(*i[:-1]) == 0, 1, total(*i[:-1]))).astype(query.dtype)

    products = compute(
        square, lambda *i: sum(times(query(*i[:-1], e), key(*head(i), i[-1], e), dtype), axis=e), "T_attention_qk"
    )
    scores = compute(square, score, "T_attention_scores", ELEMWISE)
    largest = compute(square[:-1], lambda *i: max(scores(*i, j), axis=j, init=min_value(dtype)), "T_attention_max")
    weights = compute(
        square, lambda *i: exp(scores(*i) - stop_gradient(largest(*i[:-1]))), "T_attention_exp", BROADCAST
    )
    total = compute(square[:-1], lambda *i: sum(weights(*i, k), axis=k), "T_attention_sum")
    shape = [*heads, length, value.shape[-1]]
    mixed = compute(shape, mixture, "T_attention_pv")
    return compute(shape, mean, "T_attention", BROADCAST)
