"""The inputs of a model: their types, the sizes that the caller fixes, and a variable for each other dimension."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from tex.dtype import BFLOAT16, DType
from tex.errors import ArgumentError, suggest
from tex.frontend.onnx.folding import holder
from tex.frontend.onnx.protos import Proto, dtype_of
from tex.frontend.onnx.sizes import Size, size
from tex.frontend.onnx.values import known, shape_of, unsupported
from tex.runtime.devices.conversion import from_bits, to_bits
from tex.te.declare import placeholder, var
from tex.te.tensor import Tensor
from tex.tir.expr import Var

_USUAL_BATCH, _USUAL_LENGTH = 1, 128

Dimensions = Sequence[int | str]  # a size or a symbol. As in ONNX Runtime, even "past + 1" is only a name


class Inputs(NamedTuple):
    shapes: dict[str, list[Size]]  # of those that a call gives
    dtypes: dict[str, DType]
    constants: dict[str, Tensor]
    hinted: list[Var]  # by the caller

    def placeholders(self) -> list[Tensor]:
        return [placeholder([*map(size, shape)], self.dtypes[name], name) for name, shape in self.shapes.items()]


def read_inputs(
    graph: Proto, shapes: Mapping[str, Any], constants: Mapping[str, Any], hints: Mapping[str, Any]
) -> Inputs:
    """Find the shapes of the inputs that are left, and the known tensors of those that `constants` fixes.

    An input that has an initializer is a constant. The shape of one input sizes its symbols in all the others.
    """
    for role, own in {"shapes": shapes, "constants": constants, "hints": hints}.items():
        if not isinstance(own, Mapping):
            raise ArgumentError(f"{role} must be a dict, not {own!r}", fix=f"write {role}={{'a name': ...}}")
    defaults = {x.name for x in graph.initializer} - constants.keys()
    inputs = {x.name: x for x in graph.input if x.name not in defaults}
    dtypes = {name: _element_type(x) for name, x in inputs.items()}
    declared = {name: _dimensions(x) for name, x in inputs.items()}
    _check_names(constants, list(inputs), "input")
    fixed = {name: _as_known(name, value, dtypes[name]) for name, value in constants.items()}
    given, sizes = _read_sizes({**shapes, **{name: shape_of(x) for name, x in fixed.items()}}, declared)
    _, typical = _read_sizes(hints, declared)

    found: dict[str, Dimensions] = {}
    for name in (name for name in inputs if name not in fixed):
        if (shape := given.get(name, declared[name])) is None:
            raise ArgumentError(
                f"the model does not say how many dimensions {name!r} has", fix=f"pass shapes={{{name!r}: (...)}}"
            )
        found[name] = [sizes.get(x, x) if isinstance(x, str) else x for x in shape]
    usual = _usual_sizes([shape for shape in declared.values() if shape])
    symbols = dict.fromkeys(x for shape in found.values() for x in shape if isinstance(x, str))
    variables = {x: var(x, hint=max(typical.get(x, usual[x]), 1)) for x in symbols}
    extents = {name: [variables[x] if isinstance(x, str) else x for x in shape] for name, shape in found.items()}
    return Inputs(extents, dtypes, fixed, [x for name, x in variables.items() if name in typical])


def _read_sizes(
    numbers: Mapping[str, Any], declared: Mapping[str, Dimensions | None]
) -> tuple[dict[str, list[int]], dict[str, int]]:
    """Read `shapes` or `hints`, as the shapes of some inputs and the sizes of some symbols."""
    symbols = [x for shape in declared.values() for x in shape or () if isinstance(x, str)]
    _check_names(numbers, list(dict.fromkeys([*declared, *symbols])), "input or dimension")
    sizes = {name: _as_size(name, x) for name, x in numbers.items() if name in symbols and not np.iterable(x)}
    shapes = {name: _as_shape(name, x) for name, x in numbers.items() if name not in sizes}
    for name, shape in shapes.items():
        sizes = _symbols_in(name, declared.get(name), shape) | sizes
    return shapes, sizes


def _usual_sizes(shapes: Sequence[Dimensions]) -> dict[str, int]:
    """Guess the size of each symbol. Unless the model calls one a batch, the first of several dimensions is that."""
    symbols = [x for shape in shapes for x in shape if isinstance(x, str)]
    batches = [x for x in symbols if "batch" in x.lower()] or [str(x[0]) for x in shapes if len(x) > 1]
    return {x: _USUAL_BATCH if x in batches else _USUAL_LENGTH for x in symbols}


def _element_type(value: Proto) -> DType:
    if not value.type.HasField("tensor_type"):
        raise unsupported(f"the input {value.name!r} is not a tensor", why="tex has no sequences, maps or optionals")
    return dtype_of(value.type.tensor_type.elem_type, f"the input {value.name!r}")


def _dimensions(value: Proto) -> Dimensions | None:
    """Read the declared shape of an input, or None if not even its rank is declared."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else _symbol(x.dim_param, value.name, n)
        for n, x in enumerate(value.type.tensor_type.shape.dim)
    ]


def _symbol(declared: str, input_name: str, position: int) -> str:
    """Name a dimension that varies. One that the model leaves nameless is unlike any other, and is named as `x[0]`."""
    return f"{input_name}[{position}]" if declared in ("", "?", "None", "-1") else declared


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
            fix="give a number for each dimension",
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
            f"the input {name!r} is declared as [{', '.join(map(str, declared))}], so it cannot be {shape}",
            fix="keep its number of dimensions and its fixed sizes",
        )
    return {x: size for x, size in pairs if isinstance(x, str)}
