"""Operators that compute each element from those in the same place."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from tex.dtype import BOOL, FLOAT32, FLOAT64, HALVES, UINT8
from tex.frontend.onnx.operators.signatures import Int, Translator, static
from tex.frontend.onnx.protos import dtype_of
from tex.frontend.onnx.values import converted, filled, map_elements, number_in, shape_of, unsupported
from tex.te.tensor import Tensor
from tex.tir import intrinsics as scalar
from tex.tir.expr import Const, Expr, Max, Min, binary, cast, const
from tex.tir.intrinsics import if_then_else
from tex.topi.layers import gelu
from tex.topi.operands import check_choice, clamp

Rule = Callable[..., Any]  # from an element of each operand, and the attributes, to an element of the result


def _exact(name: str, rule: Rule) -> Translator:
    """The operator whose elements are just what `rule` gives."""

    @functools.wraps(rule)
    def translate(*operands: Tensor, **attributes: Any) -> Tensor:
        return map_elements(name.lower(), functools.partial(rule, **attributes), *operands)

    return translate


def _rounded(rule: Rule) -> Rule:
    """`rule` in the type of its first operand. Halves take their steps in float32."""

    @functools.wraps(rule)
    def apply(*x: Expr, **attributes: Any) -> Expr:
        return cast(rule(*(y.astype(FLOAT32) if y.dtype in HALVES else y for y in x), **attributes), x[0].dtype)

    return apply


def _of_all(combine: Callable[[Expr, Expr], Expr]) -> Rule:
    return lambda *x: functools.reduce(combine, x)


def power(x: Expr, y: Expr) -> Expr:
    if x.dtype.is_integer:
        return _integer_power(x, y) if y.dtype.is_integer else scalar.power(x.astype(FLOAT64), y)
    if isinstance(y, Const) and y.value in (1, 2, 3, 4):
        return math.prod([x] * (int(y) - 1), start=x)
    return scalar.sqrt(x) if isinstance(y, Const) and y.value == 0.5 else scalar.power(x, y.astype(x.dtype))


def _integer_power(x: Expr, y: Expr) -> Expr:
    """By squaring. Past an exponent of 64 only 0, 1 and -1 do not overflow, and for them its parity is enough."""
    count, one = binary(Min, abs(y), 64 + (y & 1)), const(1, x.dtype)
    result: Expr = one
    square = x
    for bit in range(7):
        result, square = result * if_then_else(count >> bit & 1, square, one), square * square
    return if_then_else(scalar.all(y < 0, abs(x) != one), const(0, x.dtype), result)


def expm1(x: Expr) -> Expr:
    """Near 0, where exp(x) - 1 cancels, it is 2t / (1 - t) for t = tanh(x / 2)."""
    t = scalar.tanh(x * 0.5)
    return if_then_else(abs(x) < 0.5, 2 * t / (1 - t), scalar.exp(x) - 1)


def softplus(x: Expr) -> Expr:
    return binary(Max, x, 0) + scalar.log1p(scalar.exp(-abs(x)))


def elu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return if_then_else(x < 0, alpha * (scalar.exp(x) - 1), x)


def selu(x: Expr, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Expr:
    return gamma * elu(x, alpha=alpha)


def hard_sigmoid(x: Expr, *, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return clamp(alpha * x + beta, 0, 1)


def shrink(x: Expr, *, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    return if_then_else(x < -lambd, x + bias, if_then_else(x > lambd, x - bias, 0))


def is_infinite(x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    ends = [-math.inf] * bool(detect_negative) + [math.inf] * bool(detect_positive)
    return scalar.any(False, *map(x.equal, ends))


def shift(x: Expr, y: Expr, *, direction: str) -> Expr:
    check_choice("direction", direction, ["LEFT", "RIGHT"])
    return x << y if direction == "LEFT" else x >> y


def bit_cast(x: Expr, *, to: int) -> Expr:
    """A bool is the byte 0 or 1."""
    dtype = dtype_of(to, "its result")
    return cast(scalar.reinterpret(UINT8 if dtype is BOOL else dtype, cast(x, UINT8) if x.dtype is BOOL else x), dtype)


def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    def clipped(value: Expr) -> Expr:
        for kind, limit in (Max, min), (Min, max):
            if limit is not None:
                value = binary(kind, value, cast(number_in(limit) if isinstance(limit, Tensor) else limit, x.dtype))
        return value

    return map_elements("clip", clipped, x)


def cast_to(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` concern only floats of 8 bits or fewer, which tex lacks."""
    return converted(x, dtype_of(to, "its result"))


def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return converted(x, like.dtype)


def dropout(
    x: Tensor, ratio: Tensor | float | None = None, training_mode: Int = 0, *, seed: int = 0, opset: int
) -> list[Tensor]:
    if training_mode and (not isinstance(ratio, Tensor) or static(ratio, "ratio").item()):
        raise unsupported("it drops elements at random", fix="export the model for inference")
    return [x, filled(shape_of(x), 1, BOOL if opset >= 10 else x.dtype)]


_FUNCTIONS = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Log1p Sigmoid Sin Sinh Sqrt Tan Tanh"

_ARITHMETIC: dict[str, Rule] = {
    **{name: getattr(scalar, name.lower()) for name in _FUNCTIONS.split()},
    "Abs": abs,
    "Add": operator.add,
    "Div": scalar.truncdiv,
    "Expm1": expm1,
    "Max": _of_all(functools.partial(binary, Max)),
    "Mean": lambda *x: _of_all(operator.add)(*x) / len(x),
    "Min": _of_all(functools.partial(binary, Min)),
    "Mod": lambda x, y, *, fmod=0: scalar.truncmod(x, y) if fmod else x % y,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Pow": power,
    "Reciprocal": lambda x: 1 / x,
    "Round": scalar.nearbyint,
    "Sign": lambda x: if_then_else(x > 0, 1, if_then_else(x < 0, -1, x)),
    "Sub": operator.sub,
    "Sum": _of_all(operator.add),
}

_ACTIVATIONS: dict[str, Rule] = {
    "Celu": lambda x, *, alpha=1.0: if_then_else(x < 0, alpha * (scalar.exp(x / alpha) - 1), x),
    "Elu": elu,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": lambda x: x * hard_sigmoid(x, alpha=1 / 6),
    "LeakyRelu": lambda x, *, alpha=0.01: if_then_else(x < 0, alpha * x, x),
    "Mish": lambda x: x * scalar.tanh(softplus(x)),
    "PRelu": lambda x, slope: if_then_else(x < 0, slope * x, x),
    "Relu": lambda x: binary(Max, x, const(0, x.dtype)),
    "Selu": selu,
    "Shrink": shrink,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Swish": lambda x, *, alpha=1.0: x * scalar.sigmoid(alpha * x),
    "ThresholdedRelu": lambda x, *, alpha=1.0: if_then_else(x > alpha, x, 0),
}

_LOGIC: dict[str, Rule] = {
    "And": scalar.all,
    "BitCast": bit_cast,
    "BitShift": shift,
    "BitwiseAnd": operator.and_,
    "BitwiseNot": operator.invert,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "IsInf": is_infinite,
    "IsNaN": scalar.isnan,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Not": operator.invert,
    "Or": scalar.any,
    "Where": if_then_else,
    "Xor": operator.ne,
}

OPERATORS: dict[str, Translator] = {
    **{name: _exact(name, _rounded(rule)) for name, rule in (_ARITHMETIC | _ACTIVATIONS).items()},
    **{name: _exact(name, rule) for name, rule in _LOGIC.items()},
    "Cast": cast_to,
    "CastLike": cast_like,
    "Clip": clip,
    "Dropout": dropout,
    "Gelu": gelu,
    "Identity": lambda x: x,
}
