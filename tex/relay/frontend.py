"""Models of other frameworks as Relay modules."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tex.base.lazy_imports import export
from tex.errors import ArgumentError
from tex.frontend.onnx.model import from_onnx as graph_from_onnx
from tex.frontend.onnx.values import is_static, shape_of
from tex.graph.model.graph import Graph
from tex.graph.model.rebuilding import reading
from tex.relay.build_module import bind_params_by_name
from tex.relay.expr import Function, Var, var
from tex.relay.operator import Operator, Tensors
from tex.relay.pytorch import import_module, port
from tex.relay.transform import Module
from tex.runtime.ndarray import NDArray, empty
from tex.te.tensor import Tensor, producers_first
from tex.tir.function import IRModule
from tex.tir.text import distinct_names
from tex.topi.ops.operands import check_shape

export(__name__)

__all__ = ["from_onnx", "from_pytorch"]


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
    if varying := [x for x in graph.inputs if not is_static(shape_of(x))]:
        raise ArgumentError(
            f"the model leaves sizes open: {', '.join(f'{x.name} is {list(x.shape)}' for x in varying)}",
            why="a Relay function is built for static shapes",
            fix=f"pass shape={{{', '.join(f'{x.name!r}: (...)' for x in varying)}}}, or use tex.from_onnx",
        )
    inputs = [var(x.name, shape=x.shape, dtype=x.dtype) for x in graph.inputs]
    return _as_module("onnx", graph, inputs, inputs, set() if freeze_params else {x.name for x in graph.constants})


def from_pytorch(
    script_module: Any,
    input_infos: Sequence[Any],
    custom_convert_map: Mapping[str, Any] | None = None,
    default_dtype: str = "float32",
    use_parser_friendly_name: bool = False,
    keep_quantized_weight: bool = False,
    export_renamed_c_graph_path: object = None,
    preserve_pytorch_scopes: bool = False,
) -> tuple[IRModule, dict[str, NDArray]]:
    """Import a model of PyTorch, in its mode for evaluation, as a module and its weights by name.

    Args:
        script_module: a traced, scripted or plain module, which is left as it was.
        input_infos: `(name, shape)` or `(name, (shape, dtype))` for each argument.
        custom_convert_map: must be empty, as PyTorch's exporter does the converting.
        default_dtype: the dtype of an input for which neither `input_infos` nor a trace has one.
        use_parser_friendly_name: whether the weights' names have "_" for each ".".
        keep_quantized_weight: accepted as in TVM, with no effect.
        export_renamed_c_graph_path: accepted as in TVM, with no effect.
        preserve_pytorch_scopes: accepted as in TVM, with no effect.
    """
    if custom_convert_map:
        raise ArgumentError(
            "from_pytorch takes no custom_convert_map",
            why="the operators are converted by PyTorch's exporter to ONNX",
            fix="leave it out, and teach the exporter with torch.onnx.register_custom_op_symbolic",
            kind="not-supported",
        )
    graph, infos, weights = import_module(script_module, input_infos, default_dtype)
    inputs = {port(n): var(x.name, shape=x.shape, dtype=x.dtype) for n, x in enumerate(infos)}
    read, separator = [inputs[x.name] for x in graph.inputs], "_" if use_parser_friendly_name else "."
    return _as_module("pytorch", graph, [*inputs.values()], read, weights, separator)


def _as_module(
    name: str, graph: Graph, inputs: list[Var], read: list[Var], unfrozen: Collection[str], separator: str = "."
) -> tuple[IRModule, dict[str, NDArray]]:
    """Make a module with one call of a graph, which has `read` for its inputs.

    The constants that `unfrozen` names are parameters after the `inputs`, and their values are returned too.
    """
    wanted = [*(x.name_hint for x in inputs), *(x.name.replace(".", separator) for x in graph.constants)]
    names = dict(zip(graph.constants, distinct_names(wanted)[len(inputs) :], strict=True))
    variables = [var(own, shape=x.shape, dtype=x.dtype) for x, own in names.items()]
    arrays = {names[x]: empty(values.shape, x.dtype).copyfrom(values) for x, values in graph.constants.items()}
    params = {own: arrays.pop(own) for x, own in names.items() if x.name in unfrozen}
    call = _as_operator(name, graph, [*graph.inputs, *graph.constants])([*read, *variables])
    return Module({"main": bind_params_by_name(Function([*inputs, *variables], call), arrays)}), params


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
