"""Models of other frameworks as Relay modules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tex.base.lazy_imports import export
from tex.frontend.onnx.model import from_onnx as graph_from_onnx
from tex.graph.model.graph import Graph
from tex.graph.model.rebuilding import reading
from tex.relay.build_module import bind_params_by_name
from tex.relay.expr import Function, var
from tex.relay.operator import Operator, Tensors
from tex.relay.transform import Module
from tex.runtime.ndarray import NDArray, empty
from tex.te.tensor import Tensor, producers_first
from tex.tir.function import IRModule
from tex.tir.text import distinct_names
from tex.topi.ops.operands import check_shape

export(__name__)

__all__ = ["from_onnx"]


def from_onnx(
    model: Any,
    shape: Mapping[str, Any] | None = None,
    dtype: object = "float32",
    opset: int | None = None,
    freeze_params: bool = True,
) -> tuple[IRModule, dict[str, NDArray]]:
    """Import an ONNX model as a module, with the weights that are not frozen into it.

    The module's "main" calls the whole model as one operator.

    `shape` has the inputs' shapes by name. The dtypes and the opset are always the model's own.
    """
    graph = graph_from_onnx(model, shape)
    sources = [*graph.inputs, *graph.constants]
    variables = [
        var(name, shape=x.shape, dtype=x.dtype)
        for name, x in zip(distinct_names(x.name for x in sources), sources, strict=True)
    ]
    weights = {
        variable.name_hint: empty(values.shape, x.dtype).copyfrom(values)
        for variable, (x, values) in zip(variables[len(graph.inputs) :], graph.constants.items(), strict=True)
    }
    function = Function(variables, _as_operator("onnx", graph, sources)(variables))
    return (
        (Module({"main": bind_params_by_name(function, weights)}), {})
        if freeze_params
        else (Module({"main": function}), weights)
    )


def _as_operator(name: str, graph: Graph, sources: list[Tensor]) -> Operator:
    """Make an operator whose rule copies a graph, with its operands in the place of the `sources`."""

    def rule(inputs: Tensors) -> Tensor | list[Tensor]:
        new = dict(zip(sources, inputs, strict=True))
        for old, given in new.items():
            check_shape("it", given, old.shape)
        for op in producers_first(x.op for x in graph.outputs):
            if op.output(0) not in new:
                new.update(zip(op.outputs, reading(op, new).outputs, strict=True))
        return [new[x] for x in graph.outputs] if len(graph.outputs) > 1 else new[graph.outputs[0]]

    return Operator(name, rule)
