"""What an operator declares of itself: the dtypes that it allows on each target, and its attributes.

MindSpore writes that as a dict, `reg_info`, which `CustomRegOp` builds and `read_registrations` reads.
"""

from __future__ import annotations

import copy
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from tex.dtype import BOOL, SCALAR_TYPES, DType, as_dtype, as_vector_dtype
from tex.errors import ArgumentError, OperatorError, no_attribute, suggest
from tex.frontend.custom.calls import Invocation, is_input, takes
from tex.te.tensor import Tensor

DEFAULT_FORMAT = "DefaultFormat"
_LETTERS = {"int": "I", "uint": "U", "float": "F", "bfloat": "BF"}


def _short(dtype: DType) -> str:
    return "BOOL" if dtype is BOOL else f"{_LETTERS[dtype.kind]}{dtype.bits}"


# An empty dtype or format stands for any.
_DTYPES = {"None": ""} | {_short(dtype): str(dtype) for dtype in SCALAR_TYPES}
_PAIRS = {
    f"{short}_{suffix}": (dtype, layout)
    for short, dtype in _DTYPES.items()
    for suffix, layout in (("Default", DEFAULT_FORMAT), ("None", ""))
}


class _DataType:
    """TVM's way to make a dtype, and MindSpore's table of them.

    `DataType("float32")` is that dtype. `DataType.F32_Default` is its name and a format, for `dtype_format`.

    Args:
        spelling: the name of a dtype, or NumPy's type.
    """

    def __call__(self, spelling: object) -> DType:
        return as_vector_dtype(spelling)

    def __getattr__(self, name: str) -> tuple[str, str]:
        if name in _PAIRS:
            return _PAIRS[name]
        short = name.partition("_")[0]
        advice = f"tex has one layout: use {short}_Default" if short in _DTYPES else ""
        raise no_attribute(self, name, lambda _: advice)

    def __dir__(self) -> list[str]:
        return list(_PAIRS)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, DType)


_DataType.__name__ = "DataType"  # as messages call it
DataType = _DataType()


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

    def bound(self, call: Invocation, function: Callable[..., Any] | None) -> Invocation:
        """Add the defaults of the attributes, which go by name if `function` has those names, or else in order."""
        if self.inputs and len(call.inputs) != len(self.inputs):
            what = f"{call.name} takes the input(s) {', '.join(self.inputs)}, but it is given {len(call.inputs)}"
            raise ArgumentError(what, fix="pass one array or tensor for each, in that order", kind="argument-mismatch")
        if not self.attributes or function is None:
            return call
        values = self._values(call)
        if takes(function, *call.inputs, **values) or not takes(function, *call.inputs, *values.values()):
            return Invocation(call.name, tuple(call.inputs), values)
        return Invocation(call.name, (*call.inputs, *values.values()), {})

    def _values(self, call: Invocation) -> dict[str, Any]:
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in self.attributes]
        try:
            given = inspect.Signature(parameters).bind_partial(*(x for x in call.args if not is_input(x)), **call.named)
        except TypeError as error:
            what = f"the attribute(s) of {call.name} are {', '.join(self.attributes)}"
            raise ArgumentError(
                what,
                why=f"in this call: {error}",
                fix="give each required attribute once, and no others",
                kind="argument-mismatch",
            ) from None
        values = {}
        for name, (is_required, value_type, default) in self.attributes.items():
            if name not in given.arguments and default is None:
                if is_required:
                    what, fix = f"{call.name} needs its attribute {name}", "give its value after the inputs"
                    raise ArgumentError(what, fix=fix, kind="argument-mismatch")
                continue
            if not _has_type(value := given.arguments.get(name, default), value_type):
                what = f"the attribute {name} of {call.name} must be of type {value_type}, not {value!r}"
                raise ArgumentError(
                    what, fix="pass a value of that type, or change the registration", kind="argument-mismatch"
                )
            values[name] = float(value) if value_type == "float" else value
        return values


def for_target(registrations: Sequence[Registration], target: str | None, name: str) -> list[Registration]:
    """Pick the registrations for a target: all of them, while that is not known."""
    own = [x for x in registrations if target is None or x.target in (None, target)]
    if registrations and not own:
        what = f"{name} would run on the {target}, but it is registered only for the {registrations[0].target}"
        raise ArgumentError(what, fix=f'add a registration with .target("{target}")', kind="argument-mismatch")
    return own


def check_dtypes(registrations: Sequence[Registration], call: Invocation, outputs: Sequence[Tensor] = ()) -> None:
    """Check that some row allows the dtypes of the inputs, and of the outputs once those are known."""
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


F = TypeVar("F", bound=Callable[..., Any])


class CustomRegOp:
    """A builder of an operator's registration: its inputs, outputs and attributes, and the dtypes that it allows.

    Each method returns the builder, and `get_op_info` the dict that it has made.

    Args:
        op_name: a name, which is only noted.
    """

    def __init__(self, op_name: str = "") -> None:
        self._info: dict[str, Any] = {"op_name": op_name, "inputs": [], "outputs": [], "attr": [], "dtype_format": []}

    def _add(self, key: str, entry: object) -> Self:
        self._info[key].append(entry)
        return self

    def input(self, index: int | None = None, name: str | None = None, param_type: str = "required") -> Self:
        """Declare an input.

        Args:
            index: its place among the inputs, by default the next.
            name: what messages and einstein strings call it.
            param_type: MindSpore's "required" or "optional", which is only noted.
        """
        return self._add("inputs", {"index": index, "name": name, "param_type": param_type})

    def output(self, index: int | None = None, name: str | None = None, param_type: str = "required") -> Self:
        """Declare an output.

        Args:
            index: its place among the outputs, by default the next.
            name: what messages and einstein strings call it.
            param_type: MindSpore's "required" or "optional", which is only noted.
        """
        return self._add("outputs", {"index": index, "name": name, "param_type": param_type})

    def attr(
        self,
        name: str,
        param_type: str = "required",
        value_type: str = "all",
        default_value: object = None,
        *,
        value: object = None,
    ) -> Self:
        """Declare an attribute: an argument that is no tensor.

        Args:
            name: its name in a call.
            param_type: "required" or "optional".
            value_type: "int", "float", "bool", "str" or "all", or a list such as "listInt".
            default_value: its value where a call gives none.
            value: another name for `default_value`.
        """
        default = value if default_value is None else default_value
        return self._add("attr", {"name": name, "param_type": param_type, "type": value_type, "default_value": default})

    def dtype_format(self, *pairs: tuple[str, str]) -> Self:
        """Allow one combination of dtypes.

        Args:
            pairs: a `DataType` for each input, and then for each output.
        """
        return self._add("dtype_format", pairs)

    def target(self, target: str | None = None) -> Self:
        """Say which processor the registration is for.

        Args:
            target: "CPU" or "GPU"; None stands for both.
        """
        self._info["target"] = target
        return self

    def fusion_type(self, fusion_type: str) -> Self:
        """Note MindSpore's kind of fusion, which has no effect: the operator's body decides what fuses.

        Args:
            fusion_type: a name such as "OPAQUE".
        """
        self._info["fusion_type"] = fusion_type
        return self

    def get_op_info(self) -> dict[str, Any]:
        """Check the registration, and return it as the dict that `reg_info` takes."""
        _read(self._info)
        return copy.deepcopy(self._info)


def custom_info_register(*reg_info: object) -> Callable[[F], F]:
    """Make a decorator that gives an operator's function its registrations.

    Args:
        reg_info: a registration from `tex.CustomRegOp`, or one for each target.
    """
    read_registrations(reg_info)

    def register(function: F) -> F:
        vars(function)["reg_info"] = reg_info
        return function

    return register


def read_registrations(reg_info: object) -> list[Registration]:
    registrations = [*map(_read, _infos(reg_info))]
    if len({x.target for x in registrations}) < len(registrations):
        raise OperatorError("two registrations are for the same target", fix="give one all the rows of both")
    return registrations


def _infos(reg_info: object) -> Iterator[Mapping[str, Any]]:
    if isinstance(reg_info, str):
        try:
            reg_info = json.loads(reg_info)
        except ValueError as error:
            raise OperatorError(
                "the text of reg_info is not JSON", why=str(error), fix="pass what CustomRegOp's get_op_info() returns"
            ) from None
    if isinstance(reg_info, list | tuple):
        yield from (info for part in reg_info for info in _infos(part))
    elif isinstance(reg_info, Mapping):
        yield reg_info
    elif reg_info is not None:
        what = f"reg_info must be a dict, JSON text or a list of those, not a {type(reg_info).__name__}"
        raise OperatorError(what, fix="make one with tex.CustomRegOp(), and end with .get_op_info()")


def _read(info: Mapping[str, Any]) -> Registration:
    if (target := info.get("target") or None) not in (None, "CPU", "GPU"):
        raise OperatorError(f"an operator cannot be registered for the target {target!r}", fix='use "CPU" or "GPU"')
    inputs, outputs, attributes = (_entries(info, key, Mapping) for key in ("inputs", "outputs", "attr"))
    rows = [[*map(_dtype, row)] for row in _entries(info, "dtype_format", list | tuple)]
    if (inputs or outputs) and (wrong := [len(row) for row in rows if len(row) != len(inputs) + len(outputs)]):
        what = f"a row of dtype_format has {wrong[0]} entries, for {len(inputs)} input(s) and {len(outputs)} output(s)"
        raise OperatorError(what, fix="give a DataType for each input, and then for each output")
    return Registration(target, _names(inputs), _names(outputs), dict(map(_attribute, attributes)), rows)


def _entries(info: Mapping[str, Any], key: str, kind: Any) -> Sequence[Any]:
    entries = info.get(key) or []
    if not isinstance(entries, list | tuple) or not all(isinstance(x, kind) for x in entries):
        what = f"the {key!r} of a registration cannot be {entries!r}"
        raise OperatorError(what, fix="make the registration with tex.CustomRegOp")
    return entries


def _names(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    """List the names of inputs or outputs, in the order of their indices."""
    places = [place if x.get("index") is None else x["index"] for place, x in enumerate(entries)]
    if any(place not in places for place in range(len(entries))):
        raise OperatorError(
            f"inputs and outputs are each numbered from 0, not {places}",
            fix="number them 0, 1, 2 and so on, with no gap or repeat",
        )
    return [str(entries[places.index(place)].get("name") or place) for place in range(len(entries))]


def _dtype(pair: object) -> str:
    match pair:
        case [str(dtype), layout] if layout in ("", DEFAULT_FORMAT):
            return dtype and str(as_dtype(dtype))
        case [str(), layout]:
            raise OperatorError(
                f"the format {layout!r} does not exist: every tensor is row-major",
                fix="use a DataType that ends in _Default",
            )
    raise OperatorError(f"a row of dtype_format cannot hold {pair!r}", fix="use tex.DataType.F32_Default and its kin")


def _attribute(entry: Mapping[str, Any]) -> tuple[str, Attribute]:
    name, value_type = entry.get("name"), str(entry.get("type") or "all")
    need = entry.get("param_type", entry.get("paramType")) or "required"
    if not isinstance(name, str) or not name.isidentifier():
        raise OperatorError(
            f"{name!r} cannot be the name of an attribute", fix="use the name of the function's parameter"
        )
    if need not in ("required", "optional"):
        raise OperatorError(
            f'the attribute {name} must be "required" or "optional", not {need!r}',
            fix="give one of those two words after its name",
        )
    if (value_type.lower().replace("list", "") or "all") not in VALUE_TYPES or not value_type[0].islower():
        fix = suggest(value_type, [*VALUE_TYPES, *(f"list{x.title()}" for x in ("int", "float", "bool", "str"))])
        raise OperatorError(f"the attribute {name} has the unknown type {value_type!r}", fix=fix)
    return name, Attribute(need == "required", value_type, entry.get("default_value", entry.get("defaultValue")))
