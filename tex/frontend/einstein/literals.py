"""Arithmetic between bare literals. It is Python's, on numbers of a bounded size."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from tex.errors import ExpressionError

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<<": operator.lshift,
    ">>": operator.rshift,
}
_MOST_BITS = 1000  # so that every integer is within the range of a float
_MOST_DIGITS = 400


def _too_large() -> ExpressionError:
    return ExpressionError("this number is too large", fix=f"keep numbers below 2 ** {_MOST_BITS}")


def bounded(number: int | float) -> int | float:
    if isinstance(number, int) and number.bit_length() > _MOST_BITS:
        raise _too_large()
    return number


def read_number(digits: str) -> int | float:
    if len(digits) > _MOST_DIGITS:
        raise _too_large()
    return bounded(int(digits, 16) if "x" in digits.lower() else int(digits) if digits.isdigit() else float(digits))


def calculate(symbol: str, a: int | float, b: int | float) -> int | float:
    is_whole = isinstance(a, int) and isinstance(b, int)
    if symbol in ("<<", ">>") and (not is_whole or b < 0):
        raise ExpressionError(f"cannot shift {a} by {b}", fix="shift an integer, by a count of 0 or more")
    if is_whole and b > _MOST_BITS and ((symbol == "<<" and a) or (symbol == "**" and abs(a) > 1)):
        raise _too_large()
    try:
        result = OPERATORS[symbol](a, b)
    except OverflowError:
        raise _too_large() from None
    except ZeroDivisionError:
        raise ExpressionError("this divides by zero", fix="change the divisor; infinity is 1e999") from None
    if isinstance(result, complex):
        raise ExpressionError(f"{a} to the power {b} is not a real number", fix="use a base of 0 or more")
    return bounded(result)
