"""`reg_info`, the dict in which MindSpore writes a registration: building one, and reading it."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

from tex.dtype import as_dtype
from tex.errors import OperatorError, suggest
from tex.frontend.custom.data_types import DEFAULT_FORMAT
from tex.frontend.custom.registration import VALUE_TYPES, Attribute, Registration

F = TypeVar("F", bound=Callable[..., Any])


class CustomRegOp:
    """Each method returns the builder, and `get_op_info` the dict that it has made."""

    def __init__(self, op_name: str = "") -> None:
        self._info: dict[str, Any] = {"op_name": op_name, "inputs": [], "outputs": [], "attr": [], "dtype_format": []}

    def _add(self, key: str, entry: object) -> Self:
        self._info[key].append(entry)
        return self

    def input(self, index: int | None = None, name: str | None = None, param_type: str = "required") -> Self:
        return self._add("inputs", {"index": index, "name": name, "param_type": param_type})

    def output(self, index: int | None = None, name: str | None = None, param_type: str = "required") -> Self:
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
        """`value_type` is "int", "float", "bool" or "str", or a list such as "listInt". `value` is the default too."""
        default = value if default_value is None else default_value
        return self._add("attr", {"name": name, "param_type": param_type, "type": value_type, "default_value": default})

    def dtype_format(self, *pairs: tuple[str, str]) -> Self:
        """Allow one signature: a `DataType` for each input, and then for each output."""
        return self._add("dtype_format", pairs)

    def target(self, target: str | None = None) -> Self:
        """Either "CPU" or "GPU". Without one, the registration is for both."""
        self._info["target"] = target
        return self

    def fusion_type(self, fusion_type: str) -> Self:
        """It is only noted: the operator's body decides what fuses."""
        self._info["fusion_type"] = fusion_type
        return self

    def get_op_info(self) -> dict[str, Any]:
        _read(self._info)
        return copy.deepcopy(self._info)


def custom_info_register(*reg_info: object) -> Callable[[F], F]:
    """Decorate an operator's function with a registration, or with one for each target."""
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
            raise OperatorError("the text of reg_info is not JSON", why=str(error)) from None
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
    for row in (row for row in rows if (inputs or outputs) and len(row) != len(inputs) + len(outputs)):
        what = f"a row of dtype_format has {len(row)} entries, for {len(inputs)} input(s) and {len(outputs)} output(s)"
        raise OperatorError(what, fix="give a DataType for each input, and then for each output")
    return Registration(target, _names(inputs), _names(outputs), dict(map(_attribute, attributes)), rows)


def _entries(info: Mapping[str, Any], key: str, kind: Any) -> Sequence[Any]:
    entries = info.get(key) or []
    if not isinstance(entries, list | tuple) or not all(isinstance(x, kind) for x in entries):
        what = f"the {key!r} of a registration cannot be {entries!r}"
        raise OperatorError(what, fix="make the registration with tex.CustomRegOp")
    return entries


def _names(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    """In the order of their indices."""
    places = [place if x.get("index") is None else x["index"] for place, x in enumerate(entries)]
    if any(place not in places for place in range(len(entries))):
        raise OperatorError(f"inputs and outputs are each numbered from 0, not {places}")
    return [str(entries[places.index(place)].get("name") or place) for place in range(len(entries))]


def _dtype(pair: object) -> str:
    match pair:
        case [str(dtype), layout] if layout in ("", DEFAULT_FORMAT):
            return dtype and str(as_dtype(dtype))
        case [str(), layout]:
            raise OperatorError(f"the format {layout!r} does not exist: every tensor is row-major")
    raise OperatorError(f"a row of dtype_format cannot hold {pair!r}", fix="use tex.DataType.F32_Default and its kin")


def _attribute(entry: Mapping[str, Any]) -> tuple[str, Attribute]:
    name, value_type = entry.get("name"), str(entry.get("type") or "all")
    need = entry.get("param_type", entry.get("paramType")) or "required"
    if not isinstance(name, str) or not name.isidentifier():
        raise OperatorError(f"{name!r} cannot be the name of an attribute")
    if need not in ("required", "optional"):
        raise OperatorError(f'the attribute {name} must be "required" or "optional", not {need!r}')
    if (value_type.lower().replace("list", "") or "all") not in VALUE_TYPES or not value_type[0].islower():
        fix = suggest(value_type, [*VALUE_TYPES, *(f"list{x.title()}" for x in ("int", "float", "bool", "str"))])
        raise OperatorError(f"the attribute {name} has the unknown type {value_type!r}", fix=fix)
    return name, Attribute(need == "required", value_type, entry.get("default_value", entry.get("defaultValue")))
