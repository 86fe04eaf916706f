"""One call of an operator: its inputs, its attributes, and what `out_shape` and `out_dtype` say of its outputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tex.arith.facts import Facts
from tex.arith.simplify import normalize
from tex.dtype import DType, as_dtype
from tex.errors import ArgumentError, OperatorError
from tex.te.tensor import Tensor
from tex.tir.expr import Expr, IntImm
from tex.tir.indices import as_list, as_shape


def is_input(value: object) -> bool:
    return isinstance(value, Tensor) or hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def takes(function: Callable[..., Any], *args: object, **named: object) -> bool:
    """Whether a function takes these arguments. A built-in that does not tell has the benefit of the doubt."""
    try:
        inspect.signature(function).bind(*args, **named)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)
    return True


@dataclass(frozen=True)
class Invocation:
    name: str  # of the operator
    args: tuple[Any, ...]
    named: Mapping[str, Any]  # attributes

    @property
    def inputs(self) -> list[Any]:
        return [x for x in self.args if is_input(x)]

    @property
    def attributes(self) -> list[Any]:
        return [*(x for x in self.args if not is_input(x)), *self.named.values()]

    def with_inputs(self, inputs: Sequence[Any]) -> Invocation:
        supply = iter(inputs)
        return replace(self, args=tuple(next(supply) if is_input(x) else x for x in self.args))

    @property
    def constants(self) -> Hashable:
        """A key that is equal for two calls whose attributes are the same, and stand in the same places."""
        return tuple(None if is_input(x) else self._frozen(x) for x in self.args), self._frozen(self.named)

    def _frozen(self, value: Any) -> Hashable:
        """Make a key of an attribute. Unlike `==`, it tells 1 from 1.0 and 0.0 from -0.0."""
        if isinstance(value, Mapping):
            return dict, self._frozen([*value.items()])
        if isinstance(value, list | tuple):
            return type(value), *map(self._frozen, value)
        if is_input(value):
            raise ArgumentError(f"an attribute of {self.name} holds a tensor or an array", fix="pass it by position")
        if not isinstance(value, Hashable):
            what = f"this {type(value).__name__} cannot be an attribute of {self.name}"
            raise ArgumentError(what, fix="use numbers, strings, and lists or dicts of those")
        return type(value), repr(value) if isinstance(value, float | np.floating) else value

    def check_fits(self, function: Callable[..., Any]) -> None:
        if not takes(function, *self.args, **self.named):
            given = f"{len(self.inputs)} input(s) and {len(self.attributes)} attribute(s)"
            what = f"{self.name}{inspect.signature(function)} cannot take {given}"
            raise ArgumentError(what, fix="pass one value for each of its parameters", kind="argument-mismatch")

    def check_has_no_attributes(self, why: str) -> None:
        if self.attributes:
            what = f"{self.name} takes only tensors or arrays, not {self.attributes[0]!r}"
            raise ArgumentError(what, why=why, fix="pass that value as an array", kind="argument-mismatch")

    def ask(self, function: Callable[..., Any], role: str, values: Sequence[Any], *last: Any) -> Any:
        """Call a function that takes a value for each input, then perhaps the attributes, and then `last`."""
        for args in ([*values, *last], [*values, *self.attributes, *last]):
            if takes(function, *args):
                return function(*args)
        raise ArgumentError(
            f"the {role} of {self.name} does not take {len(values) + len(last)} argument(s)",
            why=f"it takes {inspect.signature(function)}, and {self.name} is given {len(values)} input(s)",
            fix="give it a parameter for each input",
            kind="argument-mismatch",
        )


class OutputSpecs(NamedTuple):
    """The shape and the dtype of each output. What the user has not declared is None."""

    shapes: list[list[Expr]] | None
    dtypes: list[DType] | None

    @staticmethod
    def of(outputs: Sequence[Tensor]) -> OutputSpecs:
        return OutputSpecs([x.shape for x in outputs], [x.dtype for x in outputs])

    def check(self, outputs: Sequence[Tensor], name: str) -> None:
        for role, entries in (("out_shape", self.shapes), ("out_dtype", self.dtypes)):
            if entries is not None and len(entries) != len(outputs):
                raise OperatorError(
                    f"{name} has {len(outputs)} output(s), but its {role} gives {len(entries)}",
                    fix=f"give {role} an entry for each output",
                )
        for place, (x, shape) in enumerate(zip(outputs, self.shapes or (), strict=False)):
            if len(shape) != x.ndim or not all(map(_are_equal, shape, x.shape)):
                what = f"output {place} of {name} has the shape {x.shape}, but its out_shape gives {shape}"
                raise OperatorError(what, fix="mend out_shape, or leave it out")
        for place, (x, dtype) in enumerate(zip(outputs, self.dtypes or (), strict=False)):
            if dtype is not x.dtype:
                what = f"output {place} of {name} is {x.dtype}, but its out_dtype gives {dtype}"
                raise OperatorError(what, fix="mend out_dtype, or leave it out")


def declared_specs(call: Invocation, out_shape: Any, out_dtype: Any) -> OutputSpecs:
    """Ask `out_shape` and `out_dtype`. A function is given each shape as a tuple, of ints where those are known."""
    shapes = [tuple(int(x) if isinstance(x, IntImm) else x for x in tensor.shape) for tensor in call.inputs]
    dtypes = [tensor.dtype for tensor in call.inputs]

    def answer(given: Any, role: str, values: Sequence[Any]) -> Any:
        if isinstance(given, list | tuple):
            return [answer(part, role, values) for part in given]
        if not callable(given) or isinstance(given, type):  # np.float32 is a value
            return given
        if (result := call.ask(given, role, values)) is None:
            raise OperatorError(f"the {role} of {call.name} returns nothing", fix="return a value for each output")
        return result

    shape, dtype = answer(out_shape, "out_shape", shapes), answer(out_dtype, "out_dtype", dtypes)
    is_several = isinstance(shape, list | tuple) and any(isinstance(x, list | tuple) for x in shape)
    each = shape if is_several else [shape]
    extents = None if shape is None else [as_shape(x, f"an output of {call.name}") for x in each]
    elements = None if dtype is None else [*map(as_dtype, as_list(dtype))]
    if extents is not None and elements is not None and len(extents) != len(elements):
        raise OperatorError(
            f"the out_shape of {call.name} gives {len(extents)} output(s), and its out_dtype {len(elements)}",
            fix="for several outputs, each is a tuple with an entry for each",
        )
    return OutputSpecs(extents, elements)


def _are_equal(a: Expr, b: Expr) -> bool:
    return normalize(a - b, Facts()).value == 0
