"""A node whose operands are all known is computed at import, so that the shapes which a model works out are static.

Shape(x) → Gather → Concat → Reshape(y, ·)    =>    reshape(y, [1, 128, 12, 32])
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from tex.frontend.onnx.protos import Proto, onnx, type_of
from tex.frontend.onnx.values import array_in, converted, known, shape_of
from tex.te.tensor import Tensor


def folded(node: Proto, opset: int, operands: Sequence[Tensor | None], results: list[Tensor]) -> list[Tensor]:
    """`results` as known tensors, by ONNX's own evaluator. They stay as they are wherever that has no answer."""
    given = {name: x for name, x in zip(node.input, operands, strict=True) if x is not None}
    arrays = {name: array_in(x) for name, x in given.items()}
    if any(x is None for x in arrays.values()) or all(array_in(x) is not None for x in results):
        return results
    helper = onnx().helper
    inputs = [helper.make_value_info(name, type_of(x)) for name, x in given.items()]
    graph = helper.make_graph([node], "node", inputs, [helper.make_empty_tensor_value_info(x) for x in node.output])
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            values = onnx("reference").ReferenceEvaluator(graph, {"": opset}).run(None, arrays)
    except (RuntimeError, TypeError, ValueError):
        return results
    return [
        converted(known(value, name), result.dtype) if list(np.shape(value)) == shape_of(result) else result
        for name, value, result in zip(node.output, values, results, strict=False)
    ]
