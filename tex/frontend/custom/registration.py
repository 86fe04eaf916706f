"""What an operator declares of itself: the dtypes that it allows on each target, and its attributes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from tex.errors import ArgumentError
from tex.frontend.custom.calls import Call, is_input, takes
from tex.te.tensor import Tensor

VALUE_TYPES: dict[str, Any] = {"int": Integral, "float": Real, "bool": bool | np.bool_, "str": str, "all": object}


class Attribute(NamedTuple):
    is_required: bool
    value_type: str
    default: object


@dataclass(frozen=True)
class Registration:
    target: str | None
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Attribute]
    rows: list[list[str]]  # of dtypes, where an empty one stands for any

    def bound(self, call: Call, function: Callable[..., Any] | None) -> Call:
        """With the defaults of the attributes, which go by name if `function` has those names, or else in order."""
        if self.inputs and len(call.inputs) != len(self.inputs):
            what = f"{call.name} takes the input(s) {', '.join(self.inputs)}, but it is given {len(call.inputs)}"
            raise ArgumentError(what, kind="argument-mismatch")
        if not self.attributes or function is None:
            return call
        values = self._values(call)
        if takes(function, *call.inputs, **values) or not takes(function, *call.inputs, *values.values()):
            return Call(call.name, tuple(call.inputs), values)
        return Call(call.name, (*call.inputs, *values.values()), {})

    def _values(self, call: Call) -> dict[str, Any]:
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in self.attributes]
        try:
            given = inspect.Signature(parameters).bind_partial(*(x for x in call.args if not is_input(x)), **call.named)
        except TypeError as error:
            what = f"the attribute(s) of {call.name} are {', '.join(self.attributes)}"
            raise ArgumentError(what, why=f"in this call: {error}", kind="argument-mismatch") from None
        values = {}
        for name, (is_required, value_type, default) in self.attributes.items():
            if name not in given.arguments and default is None:
                if is_required:
                    what, fix = f"{call.name} needs its attribute {name}", "give its value after the inputs"
                    raise ArgumentError(what, fix=fix, kind="argument-mismatch")
                continue
            if not _has_type(value := given.arguments.get(name, default), value_type):
                what = f"the attribute {name} of {call.name} must be of type {value_type}, not {value!r}"
                raise ArgumentError(what, kind="argument-mismatch")
            values[name] = float(value) if value_type == "float" else value
        return values


def for_target(registrations: Sequence[Registration], target: str | None, name: str) -> list[Registration]:
    """All of them, while the target is not known."""
    own = [x for x in registrations if target is None or x.target in (None, target)]
    if registrations and not own:
        what = f"{name} would run on the {target}, but it is registered only for the {registrations[0].target}"
        raise ArgumentError(what, fix=f'add a registration with .target("{target}")', kind="argument-mismatch")
    return own


def check_dtypes(registrations: Sequence[Registration], call: Call, outputs: Sequence[Tensor] = ()) -> None:
    """That some row allows the dtypes of the inputs, and of the outputs once those are known."""
    dtypes = [str(x.dtype) for x in (*call.inputs, *outputs)]

    def allows(row: list[str]) -> bool:
        is_complete = len(row) == len(dtypes) if outputs else len(row) > len(dtypes)
        return is_complete and all(allowed in ("", dtype) for allowed, dtype in zip(row, dtypes, strict=False))

    def text(row: list[str]) -> str:
        sides = row[: len(call.inputs)], row[len(call.inputs) :]
        return " -> ".join(f"({', '.join(x or 'any' for x in side)})" for side in sides if side)

    rows = [row for x in registrations for row in x.rows]
    if all(x.rows for x in registrations) and rows and not any(map(allows, rows)):
        raise ArgumentError(
            f"{call.name} is not registered for the dtypes {text(dtypes)}",
            why=f"its rows are {'; '.join(map(text, rows))}",
            fix="convert the inputs, or add a row with dtype_format",
            kind="argument-mismatch",
        )


def _has_type(value: object, value_type: str) -> bool:
    if value_type.startswith("list"):
        inner = value_type[4:5].lower() + value_type[5:]
        return isinstance(value, list | tuple) and all(_has_type(x, inner or "all") for x in value)
    return isinstance(value, VALUE_TYPES[value_type])
