"""The arguments of one call of an operator: its inputs, which are tensors or arrays, and its attributes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tex.errors import ArgumentError
from tex.te.tensor import Tensor


def is_input(value: object) -> bool:
    return isinstance(value, Tensor) or hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def takes(function: Callable[..., Any], *args: object, **named: object) -> bool:
    """A built-in that does not tell is given the benefit of the doubt."""
    try:
        inspect.signature(function).bind(*args, **named)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)
    return True


@dataclass(frozen=True)
class Call:
    name: str  # of the operator
    args: tuple[Any, ...]
    named: Mapping[str, Any]  # attributes

    @property
    def inputs(self) -> list[Any]:
        return [x for x in self.args if is_input(x)]

    @property
    def attributes(self) -> list[Any]:
        return [*(x for x in self.args if not is_input(x)), *self.named.values()]

    def with_inputs(self, inputs: Sequence[Any]) -> Call:
        supply = iter(inputs)
        return replace(self, args=tuple(next(supply) if is_input(x) else x for x in self.args))

    @property
    def constants(self) -> Hashable:
        """Equal for two calls whose attributes are the same, and stand in the same places."""
        return tuple(None if is_input(x) else self._frozen(x) for x in self.args), self._frozen(self.named)

    def _frozen(self, value: Any) -> Hashable:
        """Unlike `==`, it tells 1 from 1.0 and 0.0 from -0.0."""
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
            raise ArgumentError(what, kind="argument-mismatch")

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
            kind="argument-mismatch",
        )
