"""One call of an operator, with its passes run apart from the framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tex.errors import ArgumentError
from tex.frontend.operators.functions import Specs, TensorFunction
from tex.frontend.operators.graphs import Places, SizedGraph, floats_among
from tex.frontend.operators.versions import Forward
from tex.graph.compile import Options
from tex.runtime.devices.device import device
from tex.runtime.ndarray import NDArray, empty
from tex.target.target import Target
from tex.tune.measure.samples import values_of


class Pass(NamedTuple):
    """A kernel with arrays on its device. `run` fills the results."""

    kernel: SizedGraph
    options: Options
    arrays: list[NDArray]
    results: list[NDArray]

    def run(self) -> None:
        self.kernel.run(self.arrays, self.results, self.options, are_on_host=False)


@dataclass
class Example:
    """A call on the tensors of a `device`, of which the `wanted` require a gradient."""

    function: Forward
    specs: Specs
    device: str
    elements: Sequence[Any]  # of each tensor, as a NumPy array
    wanted: Places
    following: Callable[[Target], Target] = lambda target: target  # the framework's switches
    # For tensors that are not contiguous, the framework's call: it gives the results, or the wanted gradients.
    strided: Callable[[Places, Sequence[Any]], list[Any]] | None = None

    @property
    def used(self) -> Places:
        """The outputs that have gradients."""
        return floats_among(self.function.outputs(self.specs, self.device))

    def forward(self, wanted: Places = ()) -> Pass:
        """Make the forward pass, which saves for the gradients of those tensors."""
        if any(x is None for x in self.elements):
            what = f"an example for {self.function.options.name} has no elements"
            raise ArgumentError(what, fix="give tensors that hold data, outside any trace", kind="argument-mismatch")
        return self._pass(self.function.saving(wanted, True) if wanted else self.function, self.specs, self.elements)

    def backward(self, wanted: Places, forward: Pass) -> Pass:
        """Make the backward pass after a forward one that has run. The outputs' gradients are random."""
        saving, outputs, used = self.function.saving(wanted, True), forward.kernel.outputs, self.used
        kept, random = saving.graph(self.specs, self.device).kept, np.random.default_rng(0)
        heads = [random.standard_normal(outputs[n].shape) for n in used]
        specs = *self.specs, *(outputs[n] for n in (*used, *kept))
        elements = [*self.elements, *heads, *(values_of(forward.results[n]) for n in kept)]
        return self._pass(saving.resumed(wanted, used, saved=len(kept)), specs, elements)

    def _pass(self, function: TensorFunction, specs: Specs, elements: Sequence[Any]) -> Pass:
        kernel = function.kernel(specs, self.device)
        kernel = replace(kernel, target=self.following(kernel.target))
        new = partial(empty, device=device(kernel.target.kind.device))
        arrays = [new(*spec).copyfrom(x) for spec, x in zip(specs, elements, strict=True)]
        return Pass(kernel, function.options, arrays, [new(*spec) for spec in kernel.outputs])
