"""Calls on batches of samples, under `torch.func.vmap` and under the older vmap that `torch.autograd` uses."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tex.frontend.operators.batches import batched_function
from tex.frontend.operators.functions import TensorFunction
from tex.torch.shapes import empty_results, without_modes
from tex.torch.tensors import device_of, example, specs_of, torch

Call = Callable[[TensorFunction, Sequence[Any]], Sequence[Any]]


def for_each_sample(
    call: Call, operator: TensorFunction, tensors: Sequence[Any], places: Sequence[int | None]
) -> Sequence[Any]:
    """Call an operator for each index of the tensors' dimensions in `places`. The results have theirs first."""
    mapped = tuple(n for n, place in enumerate(places) if place is not None)
    tensors = [x.movedim(place, 0) if place else x for x, place in zip(tensors, places, strict=True)]
    batched = batched_function(operator, mapped)
    with without_modes():
        exists = batched.exists(specs_of(tensors, example), device_of(tensors))
    if exists:
        return call(batched, tensors)
    if not (size := tensors[mapped[0]].shape[0]):
        return empty_results(batched, tensors)
    samples = [call(operator, [x[b] if n in mapped else x for n, x in enumerate(tensors)]) for b in range(size)]
    return [*map(torch.stack, zip(*samples, strict=True))]


def without_samples(call: Call, operator: TensorFunction, tensors: Sequence[Any], interpreter: Any) -> list[Any]:
    """Take the level of a `torch.func.vmap` off the tensors."""
    level = interpreter.level()
    plain, places = zip(*[torch._C._functorch._unwrap_batched(x, level) for x in tensors], strict=True)
    with interpreter.lower():
        if all(n is None for n in places):
            return list(call(operator, plain))
        results = for_each_sample(call, operator, plain, places)
    return [torch._C._functorch._add_batch_dim(x, 0, level) for x in results]


def for_each_gradient(call: Call, operator: TensorFunction, tensors: Sequence[Any]) -> list[Any]:
    """Take one level off the tensors of the older vmap, which `is_grads_batched` and `vectorize` make."""
    level = next(n for n in itertools.count() if any(_has_level(x, n) for x in tensors))
    places = [0 if _has_level(x, level) else None for x in tensors]
    plain = [x if n is None else torch._remove_batch_dim(x, level, 1, 0) for x, n in zip(tensors, places, strict=True)]
    return [torch._add_batch_dim(x, 0, level) for x in for_each_sample(call, operator, plain, places)]


def _has_level(x: Any, level: int) -> bool:
    """PyTorch does not say. But a tensor that lacks the level is expanded to any size that is asked for."""
    return len({torch._remove_batch_dim(x, level, size, 0).shape[0] for size in (1, 2)}) == 1
