"""Gradients that their authors supply."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tex.te.declare import compute
from tex.te.tensor import Operation, Tensor

# Given the outputs and the gradient of each, it returns that of each input, or None for one that has none.
Backward = Callable[[list[Tensor], list[Tensor]], Sequence[Tensor | None]]


@dataclass(eq=False)
class CustomGradient:
    """A step whose gradient is what `backward` says, whatever computes its outputs."""

    name: str
    input_tensors: list[Tensor]
    backward: Backward
    outputs: list[Tensor] = field(default_factory=list)


GradientStep = Operation | CustomGradient


def with_gradient(name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], backward: Backward) -> list[Tensor]:
    """Make copies of `outputs`, whose gradients go to `inputs` by `backward`, whatever lies between."""
    rule = CustomGradient(name, list(inputs), backward)
    rule.outputs += [compute(x.shape, x, x.name, attrs={"gradient": rule}) for x in outputs]
    return list(rule.outputs)


def step_of(tensor: Tensor) -> GradientStep:
    """Return the step that makes a tensor, as far as its gradient is concerned."""
    rule = tensor.op.attrs.get("gradient")
    return rule if isinstance(rule, CustomGradient) and tensor in rule.outputs else tensor.op
