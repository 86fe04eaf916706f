"""`from_onnx`: read a model, declare its inputs, and translate its nodes in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tex.dtype import BFLOAT16
from tex.errors import TexError
from tex.frontend.onnx.inputs import read_inputs
from tex.frontend.onnx.protos import load, opsets_of, tensor_of
from tex.frontend.onnx.scope import Scope
from tex.frontend.onnx.sizes import Assumptions
from tex.frontend.onnx.support import check_supported, functions_of
from tex.frontend.onnx.values import constants_under, settled
from tex.graph.model.graph import Graph
from tex.runtime.devices.conversion import to_bits


def from_onnx(
    model: Any,
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    constants: Mapping[str, Any] | None = None,
    *,
    hints: Mapping[str, int | Sequence[int]] | None = None,
) -> Graph:
    """Import an ONNX model as a graph, which `compile` then builds.

    Args:
        model: a path, bytes or a ModelProto.
        shapes: the shape of an input by the input's name, or the size of a symbolic dimension by its own. The
            dimensions that it leaves out may vary from call to call.
        constants: arrays that fix the values of inputs, which the graph then does not take.
        hints: typical sizes of the dimensions that vary, in the form of `shapes`. The kernels are fastest near those.
    """
    proto = load(model)
    functions = functions_of(proto)
    check_supported(proto.graph.node, functions)
    declared = read_inputs(proto.graph, shapes or {}, constants or {}, hints or {})
    weights = {x.name: tensor_of(x) for x in proto.graph.initializer if x.name not in declared.constants}
    with (assumptions := Assumptions(declared.hinted)).in_force():
        while True:
            inputs = declared.placeholders()
            values = weights | declared.constants | {x.name: settled(x) for x in inputs}
            try:
                outputs = Scope(functions, opsets_of(proto), {**values}).run_graph(proto.graph)
            except TexError:
                if not assumptions.start_again():
                    raise
            else:
                if not assumptions.start_again():
                    break
    arrays = {
        x: np.asarray(to_bits(array) if x.dtype is BFLOAT16 else array, order="C")
        for x, array in constants_under(outputs).items()
    }
    names = [x.name for x in proto.graph.output]
    return Graph(inputs, outputs, arrays, names, requirements=assumptions.requirements)
