"""An operator both as a formula for tex and as a user of PyTorch would write it, and how to compare the two."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}  # of an error, unless PyTorch's is as large


class Fixed(NamedTuple):
    """An input that gets no gradient, and keeps the dtype that `make` gives it."""

    make: Callable


class Case(NamedTuple):
    label: str
    formula: Callable
    peer: Callable
    inputs: list  # each a shape to fill with normal numbers, a function that makes the numbers, or `Fixed`
    dtype: str
    trains: bool = False  # whether a call takes the gradient of each input too
    rivals: Mapping[str, Callable] = {}  # other peers. Each makes its function from the inputs, before any timing
    ways: tuple[str, ...] = ("eager", "compiled")  # in which `peer` is timed
    is_random: bool = False  # whether the rivals draw other numbers, so that their results cannot be checked
    note: str = ""


def inputs_of(case, device):
    def made(x):
        if isinstance(x, Fixed):
            return x.make().to(device)
        return (x() if callable(x) else torch.randn(x, device=device)).to(device, getattr(torch, case.dtype))

    torch.manual_seed(0)
    return [made(x) for x in case.inputs]


def caller(case, function, inputs):
    """A function of nothing, that returns the result and, if the case trains, the gradients."""
    if not case.trains:
        return lambda: [function(*inputs)]
    inputs = [x.detach().requires_grad_(not isinstance(y, Fixed)) for x, y in zip(inputs, case.inputs, strict=True)]
    result, trained = function(*inputs), [x for x in inputs if x.requires_grad]
    torch.manual_seed(1)
    head = torch.randn(result.shape, device=result.device).to(getattr(torch, case.dtype)).to(result.dtype)
    return lambda: [y := function(*inputs), *torch.autograd.grad(y, trained, head)]


def exact_results(case, inputs):
    return caller(case, case.peer, [x.double() if x.is_floating_point() else x for x in inputs])()


def error_of(results, exact):
    """The largest of the results' errors, each a root of the mean square over that of the result."""
    errors = torch.stack([(x.double() - y).norm() / y.norm() for x, y in zip(results, exact, strict=True)])
    return errors.max().item()
