"""Numbers that follow TE's rules in plain Python: they have a dtype, and they round, wrap and promote by it."""

from __future__ import annotations

import numbers
from array import array
from collections.abc import Callable
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np

from tex.dtype import BOOL, FLOAT32, INT32, DType, promote
from tex.errors import ExpressionError, warn
from tex.tir import expr as e

_NUMBERS = (int, float, numbers.Real, np.bool_)
_promote = cache(promote)


def is_number(value: object) -> bool:
    """Tell whether a value is one of Python's numbers, as NumPy's scalars are too."""
    return isinstance(value, _NUMBERS)


def _operators(apply: Callable[[Any, Any], TypedNumber]) -> tuple[Any, Any, Any]:
    """Make `a + b`, its reflection, and `a += b`, in which `a` keeps its dtype."""
    return apply, lambda a, b: apply(b, a), lambda a, b: convert(apply(a, b), a.dtype)


def operation(kind: type[e.Binary]) -> Callable[[Any, Any], TypedNumber]:
    is_comparison, is_bitwise = issubclass(kind, e.Compare), issubclass(kind, e.Bitwise)

    def apply(left: Any, right: Any) -> TypedNumber:
        dtype = _promote(dtype_of(left), dtype_of(right))
        a, b = convert(left, dtype).value, convert(right, dtype).value
        if is_comparison:
            a, b = (int(left), int(right)) if dtype.kind == "uint" else (a, b)  # a negative number has not wrapped
            return TypedNumber(BOOL, kind.evaluate(a, b))
        if dtype is BOOL or (is_bitwise and dtype.is_float):  # rare enough to leave to the compiler's own folding
            return convert(int(e.binary(kind, e.const(a, dtype), e.const(b, dtype))), dtype)
        if kind is e.Div and not dtype.is_float:
            warn("`/` divides integers and truncates; write // to round down, or cast one side to a float")
        if kind in (e.FloorDiv, e.FloorMod) and dtype.is_float:
            return call_math(np.floor_divide if kind is e.FloorDiv else np.mod, left, right)
        return convert(kind.evaluate(a, b), dtype)

    return apply


def power(x: Any, y: Any) -> TypedNumber:
    """Raise `x` to the power `y`. An integer to a constant whole power stays an integer."""
    dtype = _promote(dtype_of(x), dtype_of(y))
    if dtype.is_float or isinstance(y, TypedNumber) or y < 0:
        return call_math(np.power, x, y)
    return convert(pow(int(x), int(y), 1 << 64), dtype)


class TypedNumber:
    """A number with a dtype, whose operators are those of the compiled kernel."""

    __slots__ = ("dtype", "value")
    __array_priority__ = 1  # NumPy's scalars then leave `np.float32(2) * x` to us

    def __init__(self, dtype: DType, value: Any) -> None:
        self.dtype, self.value = dtype, value

    __add__, __radd__, __iadd__ = _operators(operation(e.Add))
    __sub__, __rsub__, __isub__ = _operators(operation(e.Sub))
    __mul__, __rmul__, __imul__ = _operators(operation(e.Mul))
    __truediv__, __rtruediv__, __itruediv__ = _operators(operation(e.Div))
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(operation(e.FloorDiv))
    __mod__, __rmod__, __imod__ = _operators(operation(e.FloorMod))
    __pow__, __rpow__, __ipow__ = _operators(power)
    __and__, __rand__, __iand__ = _operators(operation(e.BitAnd))
    __or__, __ror__, __ior__ = _operators(operation(e.BitOr))
    __xor__, __rxor__, __ixor__ = _operators(operation(e.BitXor))
    __lshift__, __rlshift__, __ilshift__ = _operators(operation(e.ShiftLeft))
    __rshift__, __rrshift__, __irshift__ = _operators(operation(e.ShiftRight))
    __lt__, __le__, __gt__, __ge__ = map(operation, (e.LT, e.LE, e.GT, e.GE))

    def __eq__(self, other: Any) -> Any:
        return _equal(self, other) if isinstance(other, TypedNumber) or is_number(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return _unequal(self, other) if isinstance(other, TypedNumber) or is_number(other) else NotImplemented

    def __neg__(self) -> TypedNumber:
        return convert(-self.value, self.dtype)

    def __pos__(self) -> TypedNumber:
        return self

    def __abs__(self) -> TypedNumber:
        return convert(abs(self.value), self.dtype)

    def __invert__(self) -> TypedNumber:
        return self ^ convert(-1, self.dtype)  # type: ignore[no-any-return]

    def __bool__(self) -> bool:
        return bool(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __index__(self) -> int:
        return int(self.value) if not self.dtype.is_float else as_index(self, "an index")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.value, dtype or self.dtype)

    def __hash__(self) -> int:
        return hash(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else repr(self)

    def __repr__(self) -> str:
        return str(np.float32(self.value) if self.dtype is FLOAT32 else self.value)


_equal, _unequal = operation(e.EQ), operation(e.NE)


def dtype_of(x: Any) -> DType:
    if isinstance(x, TypedNumber):
        return x.dtype
    if type(x) is float:
        return FLOAT32
    return INT32 if type(x) is int and abs(x) < 1 << 31 else e.convert(x).dtype


def convert(x: Any, dtype: DType) -> TypedNumber:
    """Convert a number to a dtype, as a cast or a store does."""
    if isinstance(x, TypedNumber):
        if x.dtype is dtype:
            return x
        x = x.value
    elif not is_number(x):
        e.convert(x)  # which refuses it
    if dtype is BOOL:
        return TypedNumber(dtype, bool(x))
    if not dtype.is_float:
        return TypedNumber(dtype, dtype.wrap(int(x)) if isinstance(x, Integral) else dtype.saturate(float(x)))
    if dtype is FLOAT32:
        return TypedNumber(dtype, array("f", [x])[0])
    return TypedNumber(dtype, e.const(x, dtype).value)


def as_index(x: Any, what: str) -> int:
    if type(x) is TypedNumber and type(x.value) is int:
        return x.value
    if not (isinstance(x, TypedNumber) or is_number(x)) or dtype_of(x).is_float:
        raise ExpressionError(
            f"{what} must be an integer, not {x!r}", fix="convert it, as in int32(x)", kind="wrong-type"
        )
    return int(x)


def call_math(function: Callable[..., Any], *operands: Any) -> TypedNumber:
    """Apply a function of floats, worked out in float64 and rounded once. Integers become float32."""
    dtype = max(map(dtype_of, operands), key=lambda dtype: dtype.is_float * dtype.bits)
    dtype = dtype if dtype.is_float else FLOAT32
    with np.errstate(all="ignore"):
        return convert(float(function(*(convert(x, dtype).value for x in operands))), dtype)
