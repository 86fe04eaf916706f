"""An operator for each of a batch of samples, as one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from tex.arith.hints import hint_for
from tex.dtype import INT32
from tex.frontend.operators.calls import TensorSpec
from tex.frontend.operators.functions import Specs, TensorFunction, Transformed
from tex.frontend.operators.graphs import Declaring, OperatorGraph, Places, SizedGraph, floats_among
from tex.frontend.operators.variants import factor_between, nearest_suited
from tex.graph.batching import batched, can_batch
from tex.graph.strides import Order
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.api import reduction
from tex.tir.expr import Expr, HintedSize, const


def batched_function(original: TensorFunction, mapped: Places) -> Batched:
    if (key := (Batched, mapped)) not in original.transformed:
        original.transformed[key] = Batched(original, mapped)
    return original.transformed[key]  # type: ignore[no-any-return]


class Batched(Transformed):
    """A function whose `mapped` inputs and all of whose outputs have a first dimension for the samples."""

    def __init__(self, original: TensorFunction, mapped: Places) -> None:
        super().__init__(original, "_batched")
        self._mapped = mapped

    def _of_a_sample(self, specs: Specs) -> Specs:
        return tuple(x._replace(shape=x.shape[1:]) if n in self._mapped else x for n, x in enumerate(specs))

    def _size(self, specs: Specs) -> int:
        return specs[self._mapped[0]].shape[0]  # type: ignore[no-any-return]

    def exists(self, specs: Specs, device: str) -> bool:
        graph = self.original.kernel(self._of_a_sample(specs), device).graph
        if (key := (can_batch, self._mapped)) not in graph.transformed:
            graph.transformed[key] = can_batch(graph.outputs, [graph.tensors[n] for n in self._mapped])
        return bool(graph.transformed[key])

    def _kernel(self, specs: Specs, device: str) -> SizedGraph:
        kernel = self.original.kernel(self._of_a_sample(specs), device)
        by_size = kernel.graph.transformed.setdefault((Batched, self._mapped), {})
        if (size := self._size(specs)) not in by_size:
            by_size[size] = self._serving(specs, kernel.graph, [*by_size.values()])
        return kernel.derived(by_size[size], specs, "for a batch of calls, as under vmap")

    def outputs(self, specs: Specs, device: str) -> Sequence[TensorSpec]:
        own = self.original.outputs(self._of_a_sample(specs), device)
        return [x._replace(shape=(self._size(specs), *x.shape)) for x in own]

    def orders(self, specs: Specs, device: str, given: Sequence[Order]) -> list[Order]:
        own = [tuple(d - 1 for d in order if d) if n in self._mapped else order for n, order in enumerate(given)]
        return [(0, *(d + 1 for d in x)) for x in self.original.orders(self._of_a_sample(specs), device, own)]

    def _serving(self, specs: Specs, original: OperatorGraph, made: Sequence[BatchedGraph]) -> BatchedGraph:
        """Find the graph for the number of samples. That is a variable once it has changed, or if other sizes are."""
        size, is_varying = self._size(specs), made or any(n.variables for x in original.tensors for n in x.shape)
        if size < 2 or not is_varying:
            return BatchedGraph(original, self._mapped, const(size, INT32))
        distances = {x: factor_between(size, x.size.hint) for x in made if isinstance(x.size, HintedSize)}
        nearest = nearest_suited(distances, specs)
        return nearest or BatchedGraph(original, self._mapped, HintedSize("samples", INT32, hint_for(size)))


class BatchedGraph(OperatorGraph):
    """A graph for `size` samples. The outputs in the `summed` places are totals over those.

    It is differentiated like any other, unless it has a bprop. That is written for one sample, so then the original's
    derivatives are batched instead.
    """

    def __init__(self, original: OperatorGraph, mapped: Places, size: Expr, summed: Places = ()) -> None:
        old = [original.tensors[n] for n in mapped]
        outputs, new = batched(original.outputs, old, size)
        inputs = [new[old.index(x)] if isinstance(x, Tensor) and x in old else x for x in original.inputs]
        super().__init__(inputs, [_total(x) if n in summed else x for n, x in enumerate(outputs)])
        self._original, self._mapped, self.size, self._summed = original, mapped, size, summed
        self.has_bprops = original.has_bprops

    def gradient(self, wanted: Places, used: Places, declaring: Declaring = nullcontext) -> OperatorGraph:
        if self.has_bprops and (wanted, used) not in self._gradients:
            heads = [n not in self._summed for n in used]
            grads = [n not in self._mapped for n in wanted]
            self._gradients[wanted, used] = self._derived(
                self._original.gradient(wanted, used, declaring), heads, grads
            )
        return self._gradients.get((wanted, used)) or super().gradient(wanted, used, declaring)

    def tangent(self, moved: Places, declaring: Declaring = nullcontext) -> OperatorGraph:
        if self.has_bprops and moved not in self._tangents:
            given, results = [n in self._mapped for n in moved], [n in self._summed for n in floats_among(self.outputs)]
            self._tangents[moved] = self._derived(self._original.tangent(moved, declaring), given, results)
        return super().tangent(moved, declaring)

    def _derived(self, graph: OperatorGraph, are_mapped: Sequence[bool], are_summed: Sequence[bool]) -> BatchedGraph:
        """Batch a derivative of the original. `are_mapped` tells of the inputs that it adds."""
        more = (n for n, is_mapped in enumerate(are_mapped, len(self.tensors)) if is_mapped)
        summed = (n for n, is_summed in enumerate(are_summed) if is_summed)
        return BatchedGraph(graph, (*self._mapped, *more), self.size, tuple(summed))


def _total(x: Tensor) -> Tensor:
    sample = reduce_axis((0, x.shape[0]), "sample")
    return compute(x.shape[1:], lambda *i: reduction.sum(x(sample, *i), sample), f"{x.name}.total")
