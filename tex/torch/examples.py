"""A call of PyTorch's, as an example for `check` and `explain`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tex.frontend.operators.graphs import Places
from tex.frontend.operators.inspection.examples import Example
from tex.frontend.operators.versions import Forward
from tex.torch.library import run_eagerly
from tex.torch.switches import following, switches
from tex.torch.tensors import device_of, elements_of, specs_of, torch


def example_of(forward: Forward, tensors: Sequence[Any]) -> Example:
    wanted = tuple(n for n, x in enumerate(tensors) if x.requires_grad)
    elements, switched = [*map(elements_of, tensors)], partial(following, settings=switches())
    strided = None if all(x.is_contiguous() for x in tensors) else partial(_as_called, forward, tensors)
    return Example(forward, specs_of(tensors), device_of(tensors), elements, wanted, switched, strided)


def _as_called(forward: Forward, tensors: Sequence[Any], wanted: Places, heads: Sequence[Any]) -> list[Any]:
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_(n in wanted) for n, x in enumerate(tensors)]
        results = run_eagerly(forward, leaves)
    if wanted:
        floats = [x for x in results if x.is_floating_point()]
        given = [torch.as_tensor(head).to(x) for head, x in zip(heads, floats, strict=True)]
        results = torch.autograd.grad(floats, [leaves[n] for n in wanted], given)
    return [*map(elements_of, results)]
