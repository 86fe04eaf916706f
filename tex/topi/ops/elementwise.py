"""Operators that compute each element from those in the same place. Shapes meet as NumPy's do."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce, wraps
from numbers import Real
from typing import Any, Protocol, overload

from tex.dtype import DType, as_dtype, promote
from tex.errors import ExpressionError
from tex.te.declare import compute
from tex.te.tensor import Tensor, broadcast
from tex.tir import expr as e
from tex.tir.api import intrinsics as scalar
from tex.tir.expr import Expr, ExprLike
from tex.topi.ops.operands import check_tensor, differ, tensors_in, wide_type
from tex.topi.tag import ELEMWISE


def each(name: str, function: Callable[[Expr], Expr], x: Tensor) -> Tensor:
    """Declare the tensor of `function` on each element of `x`."""
    check_tensor(name, x)
    return compute(x.shape, lambda *i: function(x(*i)), f"T_{name}", ELEMWISE)


def rounded_once(rule: Callable[..., Any]) -> Callable[..., Expr]:
    """Wrap `rule` to give the type of its first operand. Halves take its steps in float32."""

    @wraps(rule)
    def apply(*operands: Expr, **options: Any) -> Expr:
        return e.cast(rule(*(x.astype(wide_type(x.dtype)) for x in operands), **options), operands[0].dtype)

    return apply


def raised(x: Any, y: Any) -> Expr:
    """Raise `x` to the power `y`. The usual exponents need no logarithm, and powers of integers are exact."""
    plain, base, exponent = e.power(x, y), e.convert(x), e.convert(y)
    if not base.dtype.is_float and not exponent.dtype.is_float and not isinstance(exponent, e.Const):
        return _by_squaring(*e.unify(base, exponent))
    if not base.dtype.is_float or not isinstance(exponent, e.Const):
        return plain
    base = base.astype(wide_type(plain.dtype))
    if exponent.value in (1, 2, 3, 4):
        return reduce(operator.mul, [base] * int(exponent)).astype(plain.dtype)
    if exponent.value == 0.5:
        return scalar.abs(scalar.if_then_else(base.equal(-math.inf), base, scalar.sqrt(base))).astype(plain.dtype)
    return plain


def _by_squaring(x: Expr, y: Expr) -> Expr:
    """Raise an integer to a power that is data, wrapping as a product does.

    A negative power is cut to its whole part, which is 0 unless `x` is 1 or -1.
    """
    one = e.const(1, x.dtype)
    result: Expr = one
    square = x
    for bit in range(x.dtype.limits[1].bit_length()):
        result, square = result * scalar.if_then_else(y >> bit & 1, square, one), square * square
    return scalar.if_then_else(scalar.all(y < 0, scalar.abs(x) != one), e.const(0, x.dtype), result)


def _unary(name: str, function: Callable[[Expr], Expr]) -> Callable[[Tensor], Tensor]:
    def apply(x: Tensor) -> Tensor:
        """Apply a function to each element.

        Args:
            x: the tensor.
        """
        return each(name, function, x)

    return apply


def _math(names: str) -> list[Callable[[Tensor], Tensor]]:
    return [_unary(name, getattr(scalar, name)) for name in names.split()]


class BinaryOperator(Protocol):
    """The type of `add` and its kin, which give a tensor if either operand is one."""

    @overload
    def __call__(self, lhs: Tensor, rhs: ExprLike) -> Tensor: ...
    @overload
    def __call__(self, lhs: ExprLike, rhs: Tensor) -> Tensor: ...
    @overload
    def __call__(self, lhs: Expr | float, rhs: Expr | float) -> Expr: ...


def _binary(name: str, function: Callable[[Any, Any], Any]) -> BinaryOperator:
    def apply(lhs: Any, rhs: Any) -> Any:
        """Combine two operands element by element, with their shapes broadcast.

        If neither is a tensor, the result is an expression.

        Args:
            lhs: a tensor, a number or an expression.
            rhs: likewise.
        """
        is_tensor = isinstance(lhs, Tensor) or isinstance(rhs, Tensor)
        return broadcast(f"T_{name}", function, lhs, rhs) if is_tensor else function(lhs, rhs)

    return apply


def _node(name: str, kind: type[e.Binary]) -> BinaryOperator:
    return _binary(name, lambda a, b: e.binary(kind, a, b))


add, subtract, multiply = _node("add", e.Add), _node("subtract", e.Sub), _node("multiply", e.Mul)
divide, mod = _node("divide", e.Div), _node("mod", e.Mod)  # as in C, integers round towards zero
floor_divide, floor_mod = _node("floor_divide", e.FloorDiv), _node("floor_mod", e.FloorMod)
trunc_divide = _binary("trunc_divide", rounded_once(lambda a, b: scalar.trunc(scalar.truncdiv(a, b))))
maximum, minimum, power = _node("maximum", e.Max), _node("minimum", e.Min), _binary("power", raised)
left_shift, right_shift = _node("left_shift", e.ShiftLeft), _node("right_shift", e.ShiftRight)
bitwise_and, bitwise_or = _node("bitwise_and", e.BitAnd), _node("bitwise_or", e.BitOr)
bitwise_xor, bitwise_not = _node("bitwise_xor", e.BitXor), _unary("bitwise_not", operator.invert)
equal, less, less_equal = _node("equal", e.EQ), _node("less", e.LT), _node("less_equal", e.LE)
not_equal, greater, greater_equal = _node("not_equal", e.NE), _node("greater", e.GT), _node("greater_equal", e.GE)
logical_and, logical_or = _binary("logical_and", scalar.all), _binary("logical_or", scalar.any)
logical_xor = _binary("logical_xor", lambda a, b: scalar.as_condition(a) != scalar.as_condition(b))
logical_not = _unary("logical_not", e.Not)

identity, negative = _unary("identity", operator.pos), _unary("negative", operator.neg)
sign = _unary("sign", lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))
abs, floor, ceil, trunc, round, isnan, isinf, isfinite = _math("abs floor ceil trunc round isnan isinf isfinite")
exp, log, log2, log10, sqrt, rsqrt, sigmoid, erf = _math("exp log log2 log10 sqrt rsqrt sigmoid erf")
sin, cos, tan, asin, acos, atan = _math("sin cos tan asin acos atan")
sinh, cosh, tanh, asinh, acosh, atanh = _math("sinh cosh tanh asinh acosh atanh")


@overload
def cast(x: Tensor, dtype: object, span: object = None) -> Tensor: ...
@overload
def cast(x: Expr | float, dtype: object, span: object = None) -> Expr: ...
def cast(x: ExprLike, dtype: object, span: object = None) -> Tensor | Expr:
    """Convert each element to another type.

    Args:
        x: a tensor; or a number or an expression, which gives an expression.
        dtype: the type of the result.
    """
    if isinstance(x, Tensor):
        return each("cast", lambda element: element.astype(dtype), x)
    return e.convert(x).astype(dtype)


def converted(x: Tensor, dtype: DType | str) -> Tensor:
    """Cast a tensor, with no stage if it has the type already."""
    return x if x.dtype == dtype else each("cast", lambda element: element.astype(dtype), x)


def reinterpret(data: Tensor, dtype: object) -> Tensor:
    """Read the bits of each element as another type.

    Args:
        data: the tensor.
        dtype: a type of the same width.
    """
    return each("reinterpret", lambda element: scalar.reinterpret(dtype, element), data)


def clip(x: Tensor, a_min: Any, a_max: Any) -> Tensor:
    """Bring each element into a range.

    The limits are converted to the type of `x`. A number that it cannot hold becomes the nearest that it can.

    Args:
        x: the tensor.
        a_min: the lower limit.
        a_max: the upper limit.
    """

    def limit(given: Any) -> Expr:
        number: Any = given.value if isinstance(given, e.Const) else given
        would_wrap = x.dtype.is_integer and isinstance(number, Real)
        return e.cast(x.dtype.saturate(number) if would_wrap else given, x.dtype)

    def clipped(element: Expr) -> Expr:
        return e.binary(e.Max, e.binary(e.Min, element, limit(a_max)), limit(a_min))

    return each("clip", clipped, x)


def where(condition: Tensor, x: Any, y: Any) -> Tensor:
    """Choose each element from one of two operands, with all shapes broadcast.

    Args:
        condition: a tensor that says which.
        x: the tensor or the number to take where it holds.
        y: the one to take elsewhere.
    """
    check_tensor("where", condition)
    return broadcast("T_where", scalar.if_then_else, condition, x, y)


def elemwise_sum(xs: Sequence[Tensor]) -> Tensor:
    """Add any number of tensors.

    Args:
        xs: a list of tensors of one shape.
    """
    for x in tensors_in("elemwise_sum", xs):
        if x.ndim != xs[0].ndim or any(map(differ, x.shape, xs[0].shape)):
            what = f"elemwise_sum cannot add {xs[0].name} {xs[0].shape} and {x.name} {x.shape}"
            raise ExpressionError(what, fix="use topi.add, which broadcasts", kind="bad-shape")
    dtype, total = reduce(promote, (x.dtype for x in xs)), rounded_once(lambda *terms: reduce(add, terms))
    return compute(xs[0].shape, lambda *i: total(*(x(*i).astype(dtype) for x in xs)), "T_elemwise_sum", ELEMWISE)


def full(shape: Any, dtype: object, fill_value: Any) -> Tensor:
    """Declare a tensor of one value.

    Args:
        shape: the extent of each dimension.
        dtype: the type of the result.
        fill_value: the value of every element.
    """
    return compute(shape, lambda *_: e.cast(fill_value, as_dtype(dtype)), "T_full", ELEMWISE)


def full_like(x: Tensor, fill_value: Any) -> Tensor:
    """Declare a tensor of one value, with the shape and the type of another.

    Args:
        x: the other tensor.
        fill_value: the value of every element.
    """
    return each("full_like", lambda _: e.cast(fill_value, x.dtype), x)
