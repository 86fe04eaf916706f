"""The chain rule inside one expression: from the gradient of its value to that of each element that it reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from tex.errors import ExpressionError
from tex.te.fallbacks import is_fallback
from tex.te.tensor import Tensor, read_tensor
from tex.tir import expr as e
from tex.tir.api import intrinsics as f
from tex.tir.expr import Expr, ProducerLoad, const, fold
from tex.tir.halves import widened
from tex.tir.node import walk

HIDES_NAN = {"hides_nan": True}  # marks a test that fails only where 0 would meet an infinity. Derivatives ignore it


class Flow(NamedTuple):
    """A gradient that is `value` where `guard` holds, and otherwise 0.

    The value may be unsafe to evaluate there, as what it comes from is.
    """

    guard: Expr
    value: Expr

    def whole(self) -> Expr:
        return only_where(self.guard, self.value)

    def plus(self, other: Flow) -> Flow:
        if self.guard is other.guard:
            return Flow(self.guard, self.value * 2 if self.value is other.value else self.value + other.value)
        return Flow(fold(e.Or(self.guard, other.guard)), self.whole() + other.whole())


def only_where(condition: Expr, value: Expr) -> Expr:
    return f.if_then_else(condition, value, const(0, value.dtype))


def flows_into_reads(
    root: Expr, flow: Flow, wanted: Container[Tensor], result: Expr | None = None
) -> dict[ProducerLoad, Flow]:
    """Carry `flow`, the gradient of `root`, to each read. Integers, conditions and subscripts pass none on.

    `result` reads the value of `root`, if a tensor holds it. A slope that can be had from that needs no more.
    """
    active: dict[int, Expr] = {}
    for node in walk(root, lambda x: not x.reads or not x.dtype.is_float):  # type: ignore[attr-defined]
        assert isinstance(node, Expr)
        if (
            read_tensor(node) in wanted
            if isinstance(node, ProducerLoad)
            else any(id(x) in active for x in node.children)
        ):
            active[id(node)] = node
    flows, found = {id(root): flow}, {}
    for node in (node for node in reversed(active.values()) if id(node) in flows):
        if isinstance(node, ProducerLoad):
            found[node] = flows[id(node)]
            continue
        for operand, passed in _passed_on(
            node, flows[id(node)], result if node is root and result is not None else node
        ):
            if id(operand) in active:
                flows[id(operand)] = flows[id(operand)].plus(passed) if id(operand) in flows else passed
    return dict(reversed(found.items()))


def _passed_on(node: Expr, flow: Flow, result: Expr) -> Iterator[tuple[Expr, Flow]]:
    if (
        isinstance(node, e.Select)
        and isinstance(plain := node.true_value, ProducerLoad)
        and is_fallback(read_tensor(plain).op)
    ):
        yield plain, flow  # the other side is the same sum
    elif isinstance(node, e.Select) and _hides_nan(node.condition):
        yield node.true_value, flow
    elif isinstance(node, e.Select):
        yield node.true_value, flow._replace(guard=fold(e.And(flow.guard, node.condition)))
        yield node.false_value, flow._replace(guard=fold(e.And(flow.guard, e.negate(node.condition))))
    else:
        yield from ((operand, flow._replace(value=value)) for operand, value in _of_operands(node, flow.value, result))


def _hides_nan(condition: Expr) -> bool:
    return isinstance(condition, ProducerLoad) and HIDES_NAN.items() <= read_tensor(condition).op.attrs.items()


def _of_operands(node: Expr, grad: Expr, result: Expr) -> list[tuple[Expr, Expr]]:
    match node:
        case e.Add(a, b):
            return [(a, grad), (b, grad)]
        case e.Sub(a, b):
            return [(a, grad), (b, -grad)]
        case e.Mul(a, b):
            return [(a, grad * b), (b, grad * a)]
        case e.Div(a, b):
            return [(a, grad / b), (b, -grad * result / b)]
        case e.Max(x, e.Const() as limit) | e.Max(e.Const() as limit, x):  # so ReLU has the slope 0 at 0
            return [(x, only_where(result > limit, grad))]
        case e.Min(x, e.Const() as limit) | e.Min(e.Const() as limit, x):
            return [(x, only_where(result < limit, grad))]
        case e.Max(a, b) | e.Min(a, b):
            return [(x, _if_chosen(grad, x, y, isinstance(node, e.Max))) for x, y in ((a, b), (b, a))]
        case e.Cast(_, a):
            return [(a, grad.astype(widened(a).dtype))]
        case e.Call(_, name, args) if type(node) is e.Call and name in _SLOPES:
            slopes = _SLOPES[name](widened(result), const(1, widened(node).dtype), *map(widened, args))
            return [(x, grad * slope) for x, slope in zip(args, slopes, strict=False)]
    name = node.name if isinstance(node, e.Call) else type(node).__name__
    fix = "make the stage a tex.Custom, and give that a bprop"
    raise ExpressionError(f"the derivative of {name} is not known", fix=fix, kind="no-gradient")


def _if_chosen(grad: Expr, own: Expr, other: Expr, is_max: bool) -> Expr:
    """Pass a gradient to the operand that a min or max chose. A tie is shared."""
    tied = only_where(own.equal(other), grad / const(2, grad.dtype))
    return f.if_then_else(own > other if is_max else own < other, grad, tied)


def _sign(x: Expr, one: Expr) -> Expr:
    return only_where(x > 0, one) - only_where(x < 0, one)


def _over_square(x: Expr, length: Expr) -> Expr:
    """Divide by the square of `length` in two steps, since the square may leave the range of its type.

    An angle has the slope 0 at the origin.
    """
    return only_where(length != 0, x / length / length)


def _times(one: Expr, number: float) -> Expr:
    return const(number, one.dtype)


# The slope along each operand, given the call's value `y` and the 1 of its type. An operand with none has the slope 0.
_SLOPES: dict[str, Callable[..., list[Expr]]] = {
    **dict.fromkeys(["floor", "ceil", "trunc", "round", "rint"], lambda y, one, x: []),
    "exp": lambda y, one, x: [y],
    "expm1": lambda y, one, x: [y + one],
    "exp2": lambda y, one, x: [y * _times(one, math.log(2))],
    "exp10": lambda y, one, x: [y * _times(one, math.log(10))],
    "log": lambda y, one, x: [one / x],
    "log1p": lambda y, one, x: [one / (one + x)],
    "log2": lambda y, one, x: [_times(one, 1 / math.log(2)) / x],
    "log10": lambda y, one, x: [_times(one, 1 / math.log(10)) / x],
    "sqrt": lambda y, one, x: [_times(one, 0.5) / y],
    "rsqrt": lambda y, one, x: [_times(one, -0.5) * y / x],
    "sigmoid": lambda y, one, x: [y * (one - y)],
    "erf": lambda y, one, x: [_times(one, 2 / math.sqrt(math.pi)) * f.exp(-x * x)],
    "fabs": lambda y, one, x: [_sign(x, one)],
    "sin": lambda y, one, x: [f.cos(x)],
    "cos": lambda y, one, x: [-f.sin(x)],
    "tan": lambda y, one, x: [one + y * y],
    "asin": lambda y, one, x: [f.rsqrt(one - x * x)],
    "acos": lambda y, one, x: [-f.rsqrt(one - x * x)],
    "atan": lambda y, one, x: [one / (one + x * x)],
    "sinh": lambda y, one, x: [f.cosh(x)],
    "cosh": lambda y, one, x: [f.sinh(x)],
    "tanh": lambda y, one, x: [one - y * y],
    "asinh": lambda y, one, x: [f.rsqrt(x * x + one)],
    "acosh": lambda y, one, x: [f.rsqrt(x * x - one)],
    "atanh": lambda y, one, x: [one / (one - x * x)],
    "pow": lambda y, one, a, b: [only_where(b != 0, b * f.power(a, b - one)), only_where(a != 0, y * f.log(a))],
    "fmod": lambda y, one, a, b: [one, -f.trunc(a / b)],
    "hypot": lambda y, one, a, b: [only_where(y != 0, x / y) for x in (a, b)],
    "atan2": lambda y, one, a, b: [_over_square(x, f.hypot(a, b)) for x in (b, -a)],
    "copysign": lambda y, one, a, b: [_sign(a, one) * f.copysign(one, b)],
}
