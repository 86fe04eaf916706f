"""A translator's signature says what it takes of a node.

    def reshape(data: Tensor, shape: Sizes, *, allowzero: int = 0) -> Tensor

Operands go by position and attributes by name, so one parameter serves for what an opset moved from one to the other.
An operand annotated as `Int`, `Ints`, `Floats` or `Array` must be known at import, and arrives as that. So must a
`Number` or `Sizes`, but those may be expressions of the dimensions that vary. Any other is a tensor.

A translator may also ask for `opset`, for the number of `outputs`, and for the attributes of a sliding `window`
all in one. It returns a tensor, or a list of them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tex.frontend.onnx.sizes import size
from tex.frontend.onnx.values import sizes_in, static, unsupported
from tex.te.tensor import Tensor

Translator: TypeAlias = Callable[..., Any]
Int: TypeAlias = int
Ints: TypeAlias = Sequence[int]
Floats: TypeAlias = Sequence[float]

Known: TypeAlias = Tensor  # which the translator reads in a way of its own
Number: TypeAlias = Any
Sizes: TypeAlias = Sequence[Any]


def _number(operand: Tensor, role: str) -> Any:
    (number,) = sizes_in(operand, role)
    return number


_READERS: dict[str, Callable[[Tensor, str], Any]] = {
    "Int": lambda *operand: int(static(*operand).item()),
    "Ints": lambda *operand: [int(x) for x in static(*operand).flat],
    "Floats": lambda *operand: [float(x) for x in static(*operand).flat],
    "Array": static,
    "Known": lambda operand, _: operand,
    "Number": _number,
    "Sizes": lambda *operand: [size(x) for x in sizes_in(*operand)],
}


class Window(NamedTuple):
    """The attributes that convolutions and pools share. Each operator's schema says which of them it may have."""

    auto_pad: str = "NOTSET"
    ceil_mode: int = 0
    dilations: Ints = ()
    kernel_shape: Ints = ()
    pads: Ints = ()
    strides: Ints = ()


def static_operands(translator: Translator) -> dict[int, str]:
    """The names of the operands that must be known, by their positions."""
    parameters = enumerate(inspect.signature(translator).parameters.values())
    return {n: x.name for n, x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD and x.annotation in _READERS}


def call(
    translator: Translator, operands: Sequence[Tensor | None], attributes: Mapping[str, Any], **context: int
) -> list[Tensor]:
    signature = inspect.signature(translator)
    if "window" in signature.parameters:
        window = Window(**{name: x for name, x in attributes.items() if name in Window._fields})
        attributes = {name: x for name, x in attributes.items() if name not in Window._fields} | {"window": window}
    if strays := [name for name in attributes if name not in signature.parameters]:
        raise unsupported(f"tex does not support its attribute {strays[0]!r}")
    try:
        bound = signature.bind(*operands, **attributes, **{x: context[x] for x in context if x in signature.parameters})
    except TypeError as error:
        raise unsupported("tex does not support this form of it", why=str(error)) from None
    for name, value in list(bound.arguments.items()):
        parameter = signature.parameters[name]
        if value is None:
            bound.arguments[name] = parameter.default
        elif isinstance(value, Tensor) and parameter.annotation in _READERS:
            bound.arguments[name] = _READERS[parameter.annotation](value, name)
    results = translator(*bound.args, **bound.kwargs)
    return results if isinstance(results, list) else [results]
