"""A call's graph for arrays that are not contiguous."""

from __future__ import annotations

from collections.abc import Sequence

from tex.dtype import INT32
from tex.frontend.operators.graphs import OperatorGraph, SizedGraph
from tex.graph.strides import LaidOut, Layout, Order, goes_across_rows
from tex.te.tensor import Tensor
from tex.tir.tracing import value_of
from tex.tune.committed import best_committed

Strides = tuple[int, ...]  # in elements


def on_strides(
    kernel: SizedGraph, strides: Sequence[Strides], orders: Sequence[Order], device: str
) -> tuple[SizedGraph, list[Order]] | None:
    """Give the graph that reads inputs with these strides where they lie, and writes its outputs in these orders.

    It takes each input with its dimensions in the order that comes with it. None means that the arrays had better be
    copied: the graph has a schedule of its own or a tuned one, it would go across rows, a tensor is empty, or one with
    gaps is bound for another device. Sizes that do not fit give None too, for a message in the user's own order.
    """
    graph, specs, values = kernel.graph, kernel.inputs, kernel.variables
    if graph.schedule is not None or graph.has_scripts or not graph.may_add_outputs:
        return None
    if any(0 in x.shape for x in (*specs, *kernel.outputs)):
        return None
    layouts = tuple(Layout.of(x.shape, own) for x, own in zip(specs, strides, strict=True))
    fits = all(
        x.shape == tuple(value_of(n, values) for n in y.shape) for x, y in zip(specs, graph.tensors, strict=True)
    )
    moves_gaps = kernel.target.kind.device != device and any(any(x.strides) for x in layouts)
    if not fits or moves_gaps or not all(INT32.holds(n) for own in strides for n in own):
        return None
    given = dict(zip(graph.tensors, layouts, strict=True))
    if goes_across_rows(graph.outputs, given) or best_committed(graph.outputs, kernel.target):
        return None
    purpose = "for tensors with other strides" if graph.modules or LaidOut in graph.transformed else ""
    known = graph.transformed.setdefault(LaidOut, {})
    if (key := (layouts, tuple(orders))) not in known:
        examples = dict(zip(graph.tensors, strides, strict=True))
        laid = LaidOut(given, examples, dict(zip(graph.outputs, orders, strict=True)))
        inputs = [laid.inputs[x] if isinstance(x, Tensor) else x for x in graph.inputs]
        known[key] = OperatorGraph(inputs, laid.outputs)
    own = [x._replace(shape=tuple(x.shape[d] for d in y.order)) for x, y in zip(specs, layouts, strict=True)]
    return kernel.derived(known[key], own, purpose), [x.order for x in layouts]
