"""The functions of tensors alone that an operator's calls and their derivatives come to."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from tex.errors import ArgumentError
from tex.frontend.operators.calls import TensorSpec
from tex.frontend.operators.graphs import OperatorGraph, Places, SavingGraph, SizedGraph, floats_among
from tex.graph.compile import Options
from tex.graph.strides import Order, kept_order
from tex.tir.expr import Var

if TYPE_CHECKING:
    from tex.tune.result import Result

Specs = tuple[TensorSpec, ...]

MOST_KEPT = 256  # of the constants of one operator, and of the signatures of each of those


class TensorFunction(ABC):
    """A function from a list of tensors to another. `device` is where they are: "cpu" or "cuda"."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.kernel = lru_cache(MOST_KEPT)(self._kernel)
        self.plans: dict[object, Any] = {}  # what a framework keeps for each signature of its tensors
        self.transformed: dict[object, Any] = {}  # what other modules make of it, such as its batched forms
        self.gradient = lru_cache(None)(partial(Gradient, self))
        self.tangent = lru_cache(None)(partial(Tangent, self))
        self.saving = lru_cache(None)(partial(Saving, self))

    @abstractmethod
    def _kernel(self, specs: Specs, device: str) -> SizedGraph: ...

    @abstractmethod
    def declaring(self) -> AbstractContextManager[None]:
        """Give the context in which the user's code runs, which refuses if that now captures other values."""

    @property
    def root(self) -> TensorFunction:
        """The first of the functions that this one is made from."""
        return self

    def outputs(self, specs: Specs, device: str) -> Sequence[TensorSpec]:
        """Describe the outputs, without building anything."""
        return self.kernel(specs, device).outputs

    def orders(self, specs: Specs, device: str, given: Sequence[Order]) -> list[Order]:
        """Choose the order of each output's dimensions in memory, from those of the inputs."""
        graph = self.kernel(specs, device).graph
        return [kept_order(x, dict(zip(graph.tensors, given, strict=True))) for x in graph.outputs]

    def tune(self, specs: Specs, device: str, arrays: Sequence[Any], trials: int, seconds: float) -> Result:
        """Search, commit the result, and use it from the next call on.

        `arrays` has the elements of the first inputs. Those that it lacks, or has None for, are random.
        """
        from tex.tune.session import search  # which only tuning needs
        from tex.tune.tasks import Task

        kernel, end, done = self.kernel(specs, device), time.monotonic() + seconds, list[object]()
        if kernel.graph.schedule is not None:
            raise ArgumentError(
                f"{self.options.name} has a schedule of its own", fix="tune that as an AutoTVM template"
            )
        sizes = {var.name: x for var, x in kernel.variables.items()}
        listed = zip(kernel.graph.tensors, specs, arrays, strict=False)
        given = {x: array.reshape(spec.shape) for x, spec, array in listed if array is not None}
        graph, winograd = kernel.graph, self.options.winograd
        task = Task(graph.inputs, graph.outputs, kernel.target, sizes=sizes, arrays=given, winograd=winograd)

        def watch_the_time(record: object) -> None:
            done.append(record)
            if time.monotonic() > end:
                raise _TimeIsUp

        try:
            result = search(task, trials, on_trial=watch_the_time)
        except _TimeIsUp:  # the journal has those trials, so this only compares the fastest
            result = search(task, len(done), progress=False)
        result.commit()
        kernel.graph.modules.pop(str(kernel.target), None)
        return result


class _TimeIsUp(Exception):
    pass


class Transformed(TensorFunction):
    """A function that is made from another, whose name it takes with a `suffix`."""

    def __init__(self, original: TensorFunction, suffix: str = "") -> None:
        super().__init__(original.options._replace(name=original.options.name + suffix))
        self.original = original

    @property
    def root(self) -> TensorFunction:
        return self.original.root

    def declaring(self) -> AbstractContextManager[None]:
        return self.original.declaring()


class Derived(Transformed):
    """A derivative, which takes another function's inputs and then `count` more tensors.

    Nothing is differentiated until it runs, so a framework may trace one that does not exist and is never needed.
    """

    def __init__(self, original: TensorFunction, suffix: str, count: int) -> None:
        super().__init__(original, f"_{suffix}")
        self._count = count

    @abstractmethod
    def _graph(self, original: OperatorGraph) -> OperatorGraph: ...

    def _kernel(self, specs: Specs, device: str) -> SizedGraph:
        kernel = self.original.kernel(specs[: -self._count], device)
        return kernel.derived(self._graph(kernel.graph), specs, "for its gradient")


class Gradient(Derived):
    """The function from the gradients of the `used` outputs to those of the `wanted` inputs."""

    def __init__(self, original: TensorFunction, wanted: Places, used: Places) -> None:
        super().__init__(original, "grad", len(used))
        self._wanted, self._used = wanted, used

    def _graph(self, original: OperatorGraph) -> OperatorGraph:
        return original.gradient_to_run(self._wanted, self._used, self.declaring)

    def outputs(self, specs: Specs, device: str) -> Sequence[TensorSpec]:
        return [specs[n] for n in self._wanted]

    def orders(self, specs: Specs, device: str, given: Sequence[Order]) -> list[Order]:
        return [given[n] for n in self._wanted]


class Saving(Transformed):
    """A function with more outputs, for the gradients of its `wanted` inputs. Which they are depends on the sizes."""

    def __init__(self, original: TensorFunction, wanted: Places, keeps_outputs: bool) -> None:
        super().__init__(original)
        self._wanted, self.keeps_outputs = wanted, keeps_outputs
        self.resumed = lru_cache(None)(partial(Resumed, self))

    def _kernel(self, specs: Specs, device: str) -> SizedGraph:
        kernel = self.original.kernel(specs, device)
        graph = kernel.graph.saving(self._wanted, self.keeps_outputs, kernel.target, self.declaring)
        return kernel.derived(graph, specs)

    def graph(self, specs: Specs, device: str) -> SavingGraph:
        graph = self.kernel(specs, device).graph
        assert isinstance(graph, SavingGraph)
        return graph


class Resumed(Gradient):
    """A gradient that takes so many `saved` tensors last. They count as constants, so never differentiate it."""

    def __init__(self, original: Saving, wanted: Places, used: Places, saved: int) -> None:
        super().__init__(original, wanted, used)
        self._count += saved

    def _graph(self, original: OperatorGraph) -> OperatorGraph:
        assert isinstance(original, SavingGraph)
        return original.resumed(self._wanted, self._used, self.declaring)

    def outputs(self, specs: Specs, device: str) -> Sequence[TensorSpec]:
        return self.kernel(specs, device).outputs


class Tangent(Derived):
    """The function from the tangents of the `moved` inputs to those of the outputs that are floats."""

    def __init__(self, original: TensorFunction, moved: Places) -> None:
        super().__init__(original, "tangent", len(moved))
        self._moved = moved

    def _graph(self, original: OperatorGraph) -> OperatorGraph:
        return original.tangent(self._moved, self.declaring)

    def outputs(self, specs: Specs, device: str) -> Sequence[TensorSpec]:
        return [x for x in self.original.outputs(specs[: -self._count], device) if x.dtype.is_float]

    def orders(self, specs: Specs, device: str, given: Sequence[Order]) -> list[Order]:
        own = self.original.orders(specs := specs[: -self._count], device, given[: -self._count])
        return [own[n] for n in floats_among(self.original.outputs(specs, device))]


class WithScalars(Transformed):
    """A function with other values for its graphs' scalars, which those are known to suit."""

    def __init__(self, original: TensorFunction, scalars: Mapping[Var, Any]) -> None:
        super().__init__(original)
        self._scalars = scalars

    def _kernel(self, specs: Specs, device: str) -> SizedGraph:
        return replace(self.original.kernel(specs, device), scalars=self._scalars)

    def orders(self, specs: Specs, device: str, given: Sequence[Order]) -> list[Order]:
        return self.original.orders(specs, device, given)
