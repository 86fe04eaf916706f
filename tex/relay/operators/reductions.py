"""Reductions over `axis`: one dimension, a list, or None for all. With `exclude`, they are over the others."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tex.dtype import FLOAT32, HALVES
from tex.relay.operator import Operator, Tensors, operator, shape_of
from tex.relay.operators.arithmetic import converted
from tex.te.tensor import Tensor
from tex.tir.expr import const
from tex.topi import cumulative, elementwise, reductions
from tex.topi.movement import expand_dims, reshape
from tex.topi.operands import dimensions_of

Reduce = Callable[[Tensor, list[int], bool], Tensor]


def _over(reduce: Reduce, data: Tensor, axis: Any, keepdims: bool, exclude: bool) -> Tensor:
    every = list(range(data.ndim))
    named = every if axis is None else dimensions_of(data, axis)
    if reduced := [n for n in every if n not in named] if exclude and axis is not None else named:
        return reduce(data, reduced, keepdims)
    return reduce(expand_dims(data, 0), [0], False)  # to topi, no dimensions would mean all


def _mean(data: Tensor, axes: list[int], keepdims: bool, unbiased: bool = False) -> Tensor:
    terms = converted(data, FLOAT32) if data.dtype in HALVES else data
    count = const(math.prod(shape_of(data)[n] for n in axes) - unbiased, terms.dtype)
    return converted(elementwise.divide(reductions.sum(terms, axes, keepdims), count), data.dtype)


def _variance(data: Tensor, axes: list[int], keepdims: bool, unbiased: bool) -> Tensor:
    distance = data - _mean(data, axes, True)
    return _mean(distance * distance, axes, keepdims, unbiased)


def _logsumexp(data: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    largest = reductions.max(data, axes, True)
    rest = elementwise.log(reductions.sum(elementwise.exp(data - largest), axes, keepdims))
    total: Tensor = rest + reshape(largest, rest.shape)
    return total


def _reduction(name: str, reduce: Reduce) -> Operator:
    def rule(data: Tensor, axis: Any = None, keepdims: bool = False, exclude: bool = False) -> Tensor:
        return _over(reduce, data, axis, keepdims, exclude)

    return operator(name)(rule)


def _position(name: str, find: Callable[..., Tensor]) -> Operator:
    def rule(
        data: Tensor, axis: Any = None, keepdims: bool = False, exclude: bool = False, select_last_index: bool = False
    ) -> Tensor:
        return _over(partial(find, select_last_index=select_last_index), data, axis, keepdims, exclude)

    return operator(name)(rule)


def _spread(name: str, finish: Callable[[Tensor], Tensor]) -> None:
    """The operator, and the one that gives the mean as well."""

    def alone(
        data: Tensor, axis: Any = None, keepdims: bool = False, exclude: bool = False, unbiased: bool = False
    ) -> Tensor:
        return finish(_over(partial(_variance, unbiased=unbiased), data, axis, keepdims, exclude))

    def with_mean(
        data: Tensor, axis: Any = None, keepdims: bool = False, exclude: bool = False, unbiased: bool = False
    ) -> Tensors:
        return _over(_mean, data, axis, keepdims, exclude), alone(data, axis, keepdims, exclude, unbiased)

    operator(name)(alone)
    operator(f"mean_{name}", results=lambda _: 2)(with_mean)


for _name in ("sum", "prod", "max", "min", "all", "any"):
    _reduction(_name, getattr(reductions, _name))
_reduction("mean", _mean)
_reduction("logsumexp", _logsumexp)
_position("argmax", reductions.argmax)
_position("argmin", reductions.argmin)
_spread("variance", lambda x: x)
_spread("std", elementwise.sqrt)
operator("cumsum")(cumulative.cumsum)
operator("cumprod")(cumulative.cumprod)
