"""Antares' `CustomOp`, in the spellings of its three versions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from tex.dtype import as_dtype
from tex.errors import ArgumentError
from tex.frontend.operators.antares import forms_of, named_inputs, op_of, tune_in_steps
from tex.frontend.operators.calls import TensorSpec
from tex.torch.operator import TorchOp
from tex.torch.tensors import device_of, dtype_of, elements_of, torch


class CustomOp(torch.nn.Module):  # type: ignore[misc]
    """A module that computes an einstein text.

    `CustomOp(ir, {"a": x, "b": y})` computes on x and y when it is called with nothing, or else on the tensors that it
    is given. `CustomOp()(ir, [x, y])` gives a list.

    Args:
        ir: the einstein text.
        input_orders: its inputs by name or in a list. They are tensors, or outputs of other such modules.
        extra_outputs: the names of earlier tensors that are outputs too.
        device: where it will run, by default where the inputs are.
        feed_dict: another name for `input_orders`.
        server_addr: the address of an Antares server, which has no effect.
    """

    def __init__(
        self,
        ir: str | None = None,
        input_orders: Any = None,
        extra_outputs: Sequence[str] = (),
        device: Any = None,
        *,
        feed_dict: Any = None,
        server_addr: str | None = None,
    ) -> None:
        super().__init__()
        inputs = feed_dict if input_orders is None else input_orders
        self._op: TorchOp | None = None
        if inputs is None:
            if "[" in str(ir):  # or else it is the address of a server
                raise ArgumentError("CustomOp needs the inputs with its expression", fix='give a dict such as {"x": x}')
            return
        self._fed = named_inputs(inputs)
        self._op = op_of(TorchOp, ir, [*self._fed], extra_outputs)
        self._specs = tuple(_spec(name, x) for name, x in self._fed.items())
        tensors = [x for x in self._fed.values() if isinstance(x, torch.Tensor)]
        self._device = device_of(tensors if tensors and device is None else [torch.empty(0, device=device)])
        graph = self._op.operator(forms_of(self._specs)).kernel(self._specs, self._device).graph
        self._outputs = [(x.name, str(x.dtype), [*map(int, x.shape)]) for x in graph.outputs]
        self.output_names = [x.name for x in graph.outputs]

    def forward(self, *args: Any) -> Any:
        if self._op is not None:
            return self._op(*(args or self._fed.values()))
        if len(args) != 2:
            raise ArgumentError(
                "a CustomOp that was made without an expression takes one, and a list of tensors",
                fix="call it as op(expression, [x, y])",
            )
        inputs = named_inputs(args[1])
        return [op_of(TorchOp, args[0], [*inputs], ())(*inputs.values())]

    def output(self, index: int) -> tuple[str, str, list[int]]:
        """Give an output's name, dtype and shape, which can stand for a tensor among another module's inputs."""
        self._check_has_expression()
        if index not in range(-len(self._outputs), len(self._outputs)):
            raise ArgumentError(
                f"the outputs are {', '.join(self.output_names)}, so there is no output {index!r}",
                fix="number the outputs from 0",
            )
        return self._outputs[index]

    def tune(self, step: int = 100, use_cache: bool = False, timeout: float = -1) -> Self:
        """Measure schedules, and commit the fastest.

        Args:
            step: how many schedules to measure.
            use_cache: whether a committed record is enough.
            timeout: the most seconds to spend, if it is positive.
        """
        op, arrays = self._check_has_expression(), [*map(elements_of, self._fed.values())]
        tune_in_steps(op, self._specs, self._device, arrays, step, use_cache, timeout)
        return self

    def emit(self) -> Self:
        return self

    def _check_has_expression(self) -> TorchOp:
        if self._op is None:
            raise ArgumentError("this CustomOp was made without an expression", fix="write CustomOp(ir, inputs)")
        return self._op


def _spec(name: str, value: Any) -> TensorSpec:
    match value:
        case torch.Tensor():
            return TensorSpec(tuple(value.shape) or (1,), dtype_of(value.dtype))
        case (str(), dtype, [*shape]):
            return TensorSpec(tuple(shape) or (1,), as_dtype(dtype) if isinstance(dtype, str) else dtype_of(dtype))
    raise ArgumentError(
        f"the input {name} must be a tensor, or an output of another CustomOp, not {value!r}",
        fix="make a tensor of it, or write a constant into the text",
    )
