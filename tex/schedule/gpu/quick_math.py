"""What `quick_math` puts in the place of `exp` and of a division.

exp(x)    =>    h * h,              where h = exp2(x * log2(e) / 2)
a / b     =>    a * s * inverse(b * s),   where s is a power of 2 that keeps b * s and its inverse normal

The GPU's instructions know no subnormal numbers, and these forms need none. So they are right for infinities, NaN and
zeros, and overflow and underflow as the true functions do. An exponential errs by up to 5e-6 of its value, and a
quotient by 2 ulp. Only a *factor* of a value is replaced, since a subtraction or a function could magnify its error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from tex.dtype import FLOAT32
from tex.tir.expr import Call, Cast, Div, Expr, Mul, Select, const
from tex.tir.gpu.instructions import DeviceFunction
from tex.tir.node import Node, rewrite

_LARGEST = 2.0**126  # divisor whose inverse is normal


def _parts(x: Expr) -> tuple[Expr, ...]:
    """List the operands whose relative error a value takes over as it is, or but for a rounding."""
    match x:
        case Mul(a, b) | Select(_, a, b):
            return a, b
        case Div(a, _) | Cast(_, a) if x.dtype.is_float and a.dtype.is_float:
            return (a,)
    return ()


def factors_in(x: Expr) -> Iterator[Expr]:
    """Yield the factors of a value, in whichever branch, through its conversions and its numerators."""
    if not (parts := _parts(x)):
        yield x
    for part in parts:
        yield from factors_in(part)


def beside_factors(x: Expr) -> Iterator[Expr]:
    """Yield the rest of a value: its conditions and its divisors."""
    match x:
        case Select(other, _, _) | Div(_, other) if _parts(x):
            yield other
    for part in _parts(x):
        yield from beside_factors(part)


def is_exponential(x: Expr) -> bool:
    return type(x) is Call and x.dtype is FLOAT32 and x.name in ("exp", "exp2")


def with_quick_factors(x: Expr) -> Expr:
    if isinstance(x, Call) and is_exponential(x):
        half = const((math.log2(math.e) if x.name == "exp" else 1) / 2, FLOAT32)
        root = DeviceFunction(FLOAT32, "exp2", (x.args[0] * half,))
        return root * root
    if isinstance(x, Div) and x.dtype is FLOAT32:
        return _quotient(with_quick_factors(x.a), x.b)
    own = set(_parts(x)) - ({x.b} if isinstance(x, Div) else set())
    return x.map(lambda part: with_quick_factors(part) if part in own else part)


def with_quick_quotients(x: Expr, is_sum: Callable[[Expr], bool]) -> Expr:
    """Replace each division of a sum, wherever it stands. That errs by less than the sum itself may."""

    def quickly(node: Node) -> Node:
        is_quotient = isinstance(node, Div) and node.dtype is FLOAT32 and any(map(is_sum, factors_in(node.a)))
        return _quotient(node.a, node.b) if isinstance(node, Div) and is_quotient else node

    return rewrite(x, quickly)


def _quotient(a: Expr, b: Expr) -> Expr:
    up, down, one = (const(x, FLOAT32) for x in (2.0**24, 0.25, 1))
    scale = Select(abs(b) < 1 / _LARGEST, up, Select(abs(b) > _LARGEST, down, one))
    return a * scale * DeviceFunction(FLOAT32, "inverse", (b * scale,))
