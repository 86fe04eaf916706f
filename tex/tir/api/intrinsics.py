"""The functions that users call on expressions. `te` and `tir` both offer them."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Sequence
from functools import reduce

from tex.dtype import BFLOAT16, BOOL, INT32, DType, as_dtype
from tex.errors import ExpressionError
from tex.tir import expr as e
from tex.tir.expr import Expr, ExprLike, binary, call_math, const, convert


def as_condition(value: ExprLike) -> Expr:
    """Make a condition of a value: a number counts as true if it is not zero."""
    return e.cast(value, BOOL)


def if_then_else(cond: ExprLike, t: ExprLike, f: ExprLike, span: object = None) -> Expr:
    """Choose between two values as the kernel runs.

    Only the chosen side is evaluated, so the condition may guard a read.

    Args:
        cond: the condition.
        t: the value where it holds.
        f: the value elsewhere.
    """
    return e.fold(e.Select(as_condition(cond), *e.unify(t, f)))


def choose(index: Expr, values: Sequence[Expr], starts: Sequence[ExprLike] | None = None) -> Expr:
    """Pick the value whose range holds `index`. The ranges begin at `starts`, or at 0, 1, 2 and so on.

    The choice is by halves, so that many values make a shallow expression.
    """
    if len(values) == 1:
        return values[0]
    starts, half = starts or range(len(values)), len(values) // 2
    low, high = choose(index, values[:half], starts[:half]), choose(index, values[half:], starts[half:])
    return if_then_else(index < starts[half], low, high)


def _connect(kind: type[e.Binary], name: str, conditions: tuple[ExprLike, ...]) -> Expr:
    if not conditions:
        raise ExpressionError(
            f"te.{name} needs at least one condition", fix=f"pass the conditions, as in te.{name}(i > 0, i < n)"
        )
    return reduce(lambda a, b: e.fold(kind(a, b)), map(as_condition, conditions))


def all(*args: ExprLike, span: object = None) -> Expr:
    """Build the condition that all of several hold.

    Args:
        args: the conditions, which are evaluated in order until one fails.
    """
    return _connect(e.And, "all", args)


def any(*args: ExprLike, span: object = None) -> Expr:
    """Build the condition that at least one of several holds.

    Args:
        args: the conditions, which are evaluated in order until one holds.
    """
    return _connect(e.Or, "any", args)


def _finite_limits(dtype: DType) -> tuple[float, float]:
    if not dtype.is_float:
        return dtype.limits
    largest = {16: 65504.0, 32: 3.4028234663852886e38, 64: sys.float_info.max}[dtype.bits]
    largest = 255 * 2.0**120 if dtype is BFLOAT16 else largest
    return -largest, largest


def min_value(dtype: object, span: object = None) -> Expr:
    """Give the least finite value of a type.

    Args:
        dtype: the type, such as "int32" or "float32".
    """
    return const(_finite_limits(as_dtype(dtype))[0], dtype)


def max_value(dtype: object, span: object = None) -> Expr:
    """Give the greatest finite value of a type.

    Args:
        dtype: the type, such as "int32" or "float32".
    """
    return const(_finite_limits(as_dtype(dtype))[1], dtype)


def floordiv(a: ExprLike, b: ExprLike, span: object = None) -> Expr:
    """Divide and round down, as `//` does.

    Args:
        a: the dividend.
        b: the divisor.
    """
    return binary(e.FloorDiv, a, b)


def floormod(a: ExprLike, b: ExprLike, span: object = None) -> Expr:
    """Take the remainder that has the sign of the divisor, as `%` does.

    Args:
        a: the dividend.
        b: the divisor.
    """
    return binary(e.FloorMod, a, b)


def truncdiv(a: ExprLike, b: ExprLike, span: object = None) -> Expr:
    """Divide as C does, which rounds integers towards zero.

    Args:
        a: the dividend.
        b: the divisor.
    """
    return binary(e.Div, a, b)


def truncmod(a: ExprLike, b: ExprLike, span: object = None) -> Expr:
    """Take the remainder that has the sign of the dividend, as C does.

    Args:
        a: the dividend.
        b: the divisor.
    """
    return binary(e.Mod, a, b)


def ceildiv(a: ExprLike, b: ExprLike, span: object = None) -> Expr:
    """Divide and round up.

    Args:
        a: the dividend.
        b: the divisor, which must be positive.
    """
    return floordiv(convert(a) + (convert(b) - 1), b)


div, indexdiv, indexmod, power = truncdiv, floordiv, floormod, e.power


def abs(x: ExprLike, span: object = None) -> Expr:
    """Take the absolute value.

    Args:
        x: a number or an expression.
    """
    return builtins.abs(convert(x))


def _of_one_float(name: str) -> Callable[[ExprLike], Expr]:
    def apply(x: ExprLike) -> Expr:
        """Apply a function of one float.

        Args:
            x: its argument. An integer becomes a float32.
        """
        return call_math(name, x)

    return apply


def _of_two_floats(name: str) -> Callable[[ExprLike, ExprLike], Expr]:
    def apply(x: ExprLike, y: ExprLike) -> Expr:
        """Apply a function of two floats, as C's math library defines it.

        Args:
            x: the first argument. Integers become float32.
            y: the second.
        """
        return call_math(name, x, y)

    return apply


def _rounding(name: str) -> Callable[..., Expr]:
    def apply(x: ExprLike, span: object = None) -> Expr:
        """Round to a whole number of the same type.

        `round` takes a half away from zero, as in TVM and C. `nearbyint` takes it to the even neighbour, as NumPy does.

        Args:
            x: a number or an expression.
        """
        return call_math(name, x) if convert(x).dtype.is_float else convert(x)

    return apply


exp, exp2, log, log2, log10, log1p = map(_of_one_float, ["exp", "exp2", "log", "log2", "log10", "log1p"])
sin, cos, tan, asin, acos, atan = map(_of_one_float, ["sin", "cos", "tan", "asin", "acos", "atan"])
sinh, cosh, tanh, asinh, acosh, atanh = map(_of_one_float, ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"])
sqrt, rsqrt, exp10, erf, sigmoid = map(_of_one_float, ["sqrt", "rsqrt", "exp10", "erf", "sigmoid"])
fmod, atan2, hypot, copysign = map(_of_two_floats, ["fmod", "atan2", "hypot", "copysign"])
floor, ceil, trunc, round, nearbyint = map(_rounding, ["floor", "ceil", "trunc", "round", "rint"])


def isnan(x: ExprLike, span: object = None) -> Expr:
    """Test whether a number is NaN.

    Args:
        x: a number or an expression.
    """
    return binary(e.NE, x, x)


def isinf(x: ExprLike, span: object = None) -> Expr:
    """Test whether a number is an infinity.

    Args:
        x: a number or an expression.
    """
    return abs(x).equal(float("inf")) if convert(x).dtype.is_float else e.FALSE


def isfinite(x: ExprLike, span: object = None) -> Expr:
    """Test whether a number is neither NaN nor an infinity.

    Args:
        x: a number or an expression.
    """
    return abs(x) < float("inf") if convert(x).dtype.is_float else e.TRUE


def _integer(x: ExprLike, user: str) -> Expr:
    value = convert(x)
    if not value.dtype.is_integer:
        raise ExpressionError(
            f"{user} needs an integer, but `{value}` is {value.dtype}",
            fix='convert it with .astype("int32")',
            kind="wrong-type",
        )
    return value


def popcount(x: ExprLike) -> Expr:
    """Count the bits that are set.

    Args:
        x: an integer.
    """
    value = _integer(x, "popcount")
    return e.Call(value.dtype, "popcount", (value,))


def clz(x: ExprLike) -> Expr:
    """Count the zeros before the highest bit that is set, as an int32.

    Args:
        x: an integer.
    """
    value = _integer(x, "clz")
    for step in range(value.dtype.bits.bit_length() - 1):  # set all the bits below that one
        value |= value >> const(1 << step, value.dtype)
    return popcount(~value).astype(INT32)


def reinterpret(dtype: object, value: ExprLike, span: object = None) -> Expr:
    """Read the bits of a number as another type.

    Args:
        dtype: a type with as many bits.
        value: the number.
    """
    result, x = as_dtype(dtype), convert(value)
    if result.bits != x.dtype.bits or BOOL in (result, x.dtype):
        what = f"cannot reinterpret `{x}`, which is {x.dtype}, as {result}"
        raise ExpressionError(what, fix="choose a type with as many bits, or convert with .astype", kind="wrong-type")
    is_plain = result is x.dtype or (result.is_integer and x.dtype.is_integer)
    return e.cast(x, result) if is_plain else e.Call(result, "reinterpret", (x,))
