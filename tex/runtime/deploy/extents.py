"""The extents of a model's arrays, as data: a number, the name of a size, or a formula of those."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple


class Formula(NamedTuple):
    """An extent such as `past + 1`. Its arithmetic is exact."""

    operator: str
    operands: tuple[Extent, ...]

    def __repr__(self) -> str:
        if self.operator.isalpha():
            return f"{self.operator}({', '.join(map(str, self.operands))})"
        parts = (f"({x})" if isinstance(x, Formula) and not x.operator.isalpha() else str(x) for x in self.operands)
        return f" {self.operator} ".join(parts)


Extent = int | str | Formula


class Operator(NamedTuple):
    evaluate: Callable[..., int]
    in_c: str  # with the helpers of native/model.c


def _truncated(a: int, b: int) -> int:
    return b and (a // b if (a < 0) == (b < 0) else -(-a // b))


# As in a kernel, a divisor of 0 gives 0.
OPERATORS = {
    "+": Operator(operator.add, "add({}, {}, overflow)"),
    "-": Operator(operator.sub, "subtract({}, {}, overflow)"),
    "*": Operator(operator.mul, "multiply({}, {}, overflow)"),
    "//": Operator(lambda a, b: b and a // b, "floor_divide({}, {}, overflow)"),
    "%": Operator(lambda a, b: b and a % b, "floor_mod({}, {})"),
    "/": Operator(_truncated, "divide({}, {}, overflow)"),
    "truncmod": Operator(lambda a, b: b and a - b * _truncated(a, b), "truncated_mod({}, {})"),
    "min": Operator(min, "least({}, {})"),
    "max": Operator(max, "most({}, {})"),
    "select": Operator(lambda condition, a, b: a if condition else b, "({} ? {} : {})"),
    "<": Operator(lambda a, b: int(a < b), "({} < {})"),
    "==": Operator(lambda a, b: int(a == b), "({} == {})"),
}


def evaluate(extent: Extent, sizes: Mapping[str, int]) -> int:
    if isinstance(extent, Formula):
        return OPERATORS[extent.operator].evaluate(*[evaluate(x, sizes) for x in extent.operands])
    return sizes[extent] if isinstance(extent, str) else extent


def in_c(extent: Extent, sizes: Mapping[str, str]) -> str:
    """Write an extent in C, given the C for each size."""
    if isinstance(extent, Formula):
        return OPERATORS[extent.operator].in_c.format(*(in_c(x, sizes) for x in extent.operands))
    return sizes[extent] if isinstance(extent, str) else str(extent)


def as_data(extent: Extent) -> Any:
    """Describe an extent for JSON. A formula is a list that starts with its operator, as in `["+", "past", 1]`."""
    return [extent.operator, *map(as_data, extent.operands)] if isinstance(extent, Formula) else extent


def from_data(data: Any, sizes: Collection[str]) -> Extent:
    """Read what `as_data` wrote, or raise a ValueError."""
    match data:
        case [str(name), *operands] if name in OPERATORS and len(operands) == OPERATORS[name].in_c.count("{}"):
            return Formula(name, tuple(from_data(x, sizes) for x in operands))
        case int():
            return int(data)
        case str() if data in sizes:
            return data
    raise ValueError(f"{data!r} is not an extent")


def shape_text(shape: tuple[Extent, ...]) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"
