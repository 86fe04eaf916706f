"""Operators that compute each element from those in the same place."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from tex.dtype import BOOL, FLOAT64, UINT8
from tex.frontend.onnx.operators.signatures import Int, Translator
from tex.frontend.onnx.protos import dtype_of
from tex.frontend.onnx.values import converted, filled, map_elements, number_in, shape_of, static, unsupported
from tex.te.tensor import Tensor
from tex.tir.api import intrinsics as scalar
from tex.tir.api.intrinsics import if_then_else
from tex.tir.expr import Expr, Max, Min, binary, cast
from tex.topi.ops.elementwise import raised, rounded_once
from tex.topi.ops.nn import activations
from tex.topi.ops.operands import check_choice, real_type

Rule = Callable[..., Any]  # from an element of each operand, and the attributes, to an element of the result


def _exact(name: str, rule: Rule) -> Translator:
    """The operator whose elements are just what `rule` gives."""

    @functools.wraps(rule)
    def translate(*operands: Tensor, **attributes: Any) -> Tensor:
        return map_elements(name.lower(), functools.partial(rule, **attributes), *operands)

    return translate


def _of_all(combine: Callable[[Expr, Expr], Expr]) -> Rule:
    return lambda *x: functools.reduce(combine, x)


def power(x: Expr, y: Expr) -> Expr:
    """Raise `x` to `y`. An integer keeps its type, so to a power that is a float it needs a double's digits."""
    if x.dtype.is_integer:
        return raised(x if y.dtype.is_integer else x.astype(FLOAT64), y)
    return raised(x, y.astype(x.dtype))


def shrink(x: Expr, *, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    x = x.astype(real_type(x.dtype))
    return if_then_else(x < -lambd, x + bias, if_then_else(x > lambd, x - bias, 0))


def is_infinite(x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    ends = [end for end, is_wanted in ((-math.inf, detect_negative), (math.inf, detect_positive)) if is_wanted]
    return scalar.any(False, *map(x.equal, ends))


def shift(x: Expr, y: Expr, *, direction: str) -> Expr:
    check_choice("direction", direction, ["LEFT", "RIGHT"])
    return x << y if direction == "LEFT" else x >> y


def bit_cast(x: Expr, *, to: int) -> Expr:
    """Reinterpret the bits of `x`. A bool is the byte 0 or 1."""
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
    """Convert `x`. `saturate` and `round_mode` concern only floats of 8 bits or fewer, which tex lacks."""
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
    "Expm1": activations.expm1,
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
    "Celu": activations.celu,
    "Elu": activations.elu,
    "Gelu": activations.gelu,
    "HardSigmoid": activations.hard_sigmoid,
    "HardSwish": activations.hard_swish,
    "LeakyRelu": activations.leaky_relu,
    "Mish": activations.mish,
    "PRelu": lambda x, slope: activations.leaky_relu(x, alpha=slope),
    "Relu": activations.relu,
    "Selu": activations.selu,
    "Shrink": shrink,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Swish": activations.swish,
    "ThresholdedRelu": activations.thresholded_relu,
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
    **{name: _exact(name, rounded_once(rule)) for name, rule in (_ARITHMETIC | _ACTIVATIONS).items()},
    **{name: _exact(name, rule) for name, rule in _LOGIC.items()},
    "Cast": cast_to,
    "CastLike": cast_like,
    "Clip": clip,
    "Dropout": dropout,
    "Identity": lambda x: x,
}
