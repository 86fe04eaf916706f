"""`from_onnx`: read a model, give its inputs a size for every dimension, and translate its nodes in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from tex.dtype import BFLOAT16, DType
from tex.errors import ArgumentError, suggest
from tex.frontend.onnx.folding import holder
from tex.frontend.onnx.protos import Proto, dtype_of, load, opsets_of
from tex.frontend.onnx.scope import Scope
from tex.frontend.onnx.support import check_supported, functions_of
from tex.frontend.onnx.values import constants_under, known, settled, shape_of, unsupported
from tex.graph.model.graph import Graph
from tex.runtime.devices.conversion import from_bits, to_bits
from tex.te.declare import placeholder
from tex.te.tensor import Tensor


def from_onnx(
    model: Any, shapes: Mapping[str, int | Sequence[int]] | None = None, constants: Mapping[str, Any] | None = None
) -> Graph:
    """Import an ONNX model as a graph, which `compile` then builds.

    Args:
        model: a path, bytes or a ModelProto.
        shapes: the shape of an input by the input's name, or the size of a symbolic dimension by its own.
        constants: arrays that fix the values of inputs, which the graph then does not take.
    """
    proto = load(model)
    functions = functions_of(proto)
    check_supported(proto.graph.node, functions)
    inputs, fixed = _declare_inputs(proto.graph, shapes or {}, constants or {})
    values = {x.name: settled(x) for x in inputs} | fixed
    outputs = Scope(functions, opsets_of(proto), {**values}).run_graph(proto.graph)
    arrays = {
        x: np.asarray(to_bits(array) if x.dtype is BFLOAT16 else array, order="C")
        for x, array in constants_under(outputs).items()
    }
    return Graph(inputs, outputs, arrays, [x.name for x in proto.graph.output])


Dimensions = Sequence[int | str]  # a size, a symbol, or "?" for a dimension that has neither


def _declare_inputs(
    graph: Proto, shapes: Mapping[str, Any], constants: Mapping[str, Any]
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Make placeholders of the inputs that are left, and the known tensors of those that `constants` fixes.

    An input that has an initializer is a constant. The shape of one input sizes its symbols in all the others.
    """
    defaults = {x.name for x in graph.initializer} - constants.keys()
    inputs = {x.name: x for x in graph.input if x.name not in defaults}
    dtypes = {name: _element_type(x) for name, x in inputs.items()}
    declared = {name: _dimensions(x) for name, x in inputs.items()}
    symbols = [x for shape in declared.values() for x in shape or () if isinstance(x, str) and x != "?"]
    _check_names(constants, list(inputs), "input")
    _check_names(shapes, list(dict.fromkeys([*inputs, *symbols])), "input or dimension")

    fixed = {name: _as_known(name, value, dtypes[name]) for name, value in constants.items()}
    sizes = {name: _as_size(name, x) for name, x in shapes.items() if name in symbols and not np.iterable(x)}
    given = {name: _as_shape(name, x) for name, x in shapes.items() if name not in sizes}
    given |= {name: shape_of(x) for name, x in fixed.items()}
    for name, shape in given.items():
        sizes = _symbols_in(name, declared.get(name), shape) | sizes
    found: dict[str, Dimensions | None] = {
        name: given.get(name, shape and [sizes.get(x, x) if isinstance(x, str) else x for x in shape])
        for name, shape in declared.items()
    }
    _check_is_static(found)
    return [placeholder(shape, dtypes[name], name) for name, shape in found.items() if name not in fixed], fixed


def _element_type(value: Proto) -> DType:
    if not value.type.HasField("tensor_type"):
        raise unsupported(f"the input {value.name!r} is not a tensor", why="tex has no sequences, maps or optionals")
    return dtype_of(value.type.tensor_type.elem_type, f"the input {value.name!r}")


def _dimensions(value: Proto) -> Dimensions | None:
    """Read the declared shape of an input, or None if not even its rank is declared."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else str(x.dim_param or "?")
        for x in value.type.tensor_type.shape.dim
    ]


def _check_names(given: Mapping[str, Any], names: list[str], what: str) -> None:
    for name in given:
        if name not in names:
            raise ArgumentError(f"the model has no {what} {name!r}", fix=suggest(name, map(str, names)))


def _as_known(name: str, value: Any, dtype: DType) -> Tensor:
    array = np.asarray(value)
    if array.dtype.name != dtype and array.size and not np.can_cast(array.dtype, holder(dtype), "same_kind"):
        raise ArgumentError(
            f"the input {name!r} is {dtype}, but its constant is {array.dtype}",
            fix="convert the array with astype first",
        )
    if dtype.is_integer and array.size and not all(dtype.holds(int(x)) for x in (array.min(), array.max())):
        raise ArgumentError(
            f"the input {name!r} is {dtype}, which does not hold all of its constant",
            fix=f"give values within the limits of {dtype}",
        )
    return known(from_bits(to_bits(array)) if dtype is BFLOAT16 else array.astype(str(dtype)), name, dtype)


def _as_size(name: str, size: Any) -> int:
    if not isinstance(size, Integral) or int(size) < 0:
        raise ArgumentError(
            f"a size of {name!r} must be a whole number of at least 0, not {size!r}",
            fix="give a number for each dimension in shapes=",
        )
    return int(size)


def _as_shape(name: str, shape: Any) -> list[int]:
    if not np.iterable(shape):
        raise ArgumentError(
            f"{name!r} is an input, and needs a whole shape, not {shape!r}",
            fix="give a tuple, with a size for each dimension",
        )
    return [_as_size(name, size) for size in shape]


def _symbols_in(name: str, declared: Dimensions | None, shape: list[int]) -> dict[str, int]:
    """The sizes that `shape` gives to the symbols of an input."""
    if declared is None:
        return {}
    pairs = list(zip(declared, shape, strict=False))
    if len(declared) != len(shape) or any(isinstance(x, int) and x != size for x, size in pairs):
        raise ArgumentError(
            f"the input {name!r} is declared as {_text(declared)}, so it cannot be {shape}",
            fix="keep its number of dimensions and its fixed sizes",
        )
    return {x: size for x, size in pairs if isinstance(x, str) and x != "?"}


def _check_is_static(shapes: Mapping[str, Dimensions | None]) -> None:
    left = {name: shape for name, shape in shapes.items() if shape is None or any(isinstance(x, str) for x in shape)}
    wanted = {
        f"{name!r}: (...)" if x == "?" else f"{x!r}: ...": None
        for name, shape in left.items()
        for x in shape or "?"
        if isinstance(x, str)
    }
    if left:
        raise ArgumentError(
            f"the model leaves sizes open: {', '.join(f'{name} is {_text(shape)}' for name, shape in left.items())}",
            why="a graph is compiled for static shapes",
            fix=f"pass shapes={{{', '.join(wanted)}}}",
        )


def _text(shape: Dimensions | None) -> str:
    return "of any shape" if shape is None else f"[{', '.join(map(str, shape))}]"
