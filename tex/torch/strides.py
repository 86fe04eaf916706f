"""The strides of a call's results, which are the same whether it runs or is traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tex.frontend.operators.calls import TensorSpec
from tex.frontend.operators.functions import Specs, TensorFunction
from tex.graph.strides import Order, is_row_major, order_of
from tex.torch.tensors import device_of, example, torch


def result_orders(
    operator: TensorFunction, tensors: Sequence[Any], specs: Specs, outputs: Sequence[TensorSpec]
) -> list[Order]:
    """Find the order of each result's dimensions in memory. `specs` has numbers for the tensors' sizes."""
    given = [order_of(spec.shape, [*map(example, x.stride())]) for x, spec in zip(tensors, specs, strict=True)]
    if all(map(is_row_major, given)):
        return [tuple(range(len(x.shape))) for x in outputs]
    return operator.orders(specs, device_of(tensors), given)


def strides_of(shape: Sequence[Any], order: Order) -> tuple[Any, ...]:
    strides, spanned = [1] * len(shape), 1
    for d in reversed(order):
        strides[d], spanned = spanned, spanned * torch.sym_max(shape[d], 1)
    return tuple(strides)


def new_empty(like: Any, shape: Sequence[Any], order: Order, dtype: Any) -> Any:
    if is_row_major(order):
        return like.new_empty(shape, dtype=dtype)
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)
