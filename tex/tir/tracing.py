"""Run Python on sizes and floats that stand for many values, and note what it learns of them.

    if x.shape[0] == 1: ...         the *guard* `n != 1`: the program holds only where that does
    math.sqrt(x.shape[0])           `n` is *pinned*: the program needs its number
    x * (1 - rate)                  a scalar argument, which the host works out from `rate`

Outside a `Trace`, an expression has no value for Python to learn. What it learns of the objects themselves, as with
`is` or `isinstance`, no trace sees. For that, the program is compared with one from a run on the numbers.
"""

from __future__ import annotations

import math
import numbers
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tex.dtype import FLOAT32, HALVES, INT32, DType
from tex.tir import expr as e
from tex.tir.expr import Const, Expr, Var, cast, const
from tex.tir.node import N, Node, rewrite
from tex.tir.symbolic import OpenNumber, tracing

Formula = Callable[[Sequence[float]], Any]  # of a call's floats

_SHORT_POWERS = -2, -1, -0.5, 0.5, 1, 2, 3  # which are far quicker as constants
_WIDENING = e.Add, e.Sub, e.Mul, e.Min, e.Max  # whose operators give a wider type, rather than wrap
_ROUNDINGS: dict[str, Callable[[float], int]] = {"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc}
_one_at_a_time = threading.RLock()


def with_numbers(root: N, values: Mapping[Var, Any]) -> N:
    """Put numbers, or expressions, in the places of variables, and fold as the operators would have folded those."""

    def folded(node: Node) -> Node:
        match node:
            case Var() if node in values:
                return x if isinstance(x := values[node], Expr) else const(x, node.dtype)
            case e.Binary(Const() as a, Const() as b) if type(node) in _WIDENING:
                return e.binary(type(node), a, b)
            case e.Call(dtype, name, (Const(_, real),)) if name in _ROUNDINGS and math.isfinite(real):
                return const(_ROUNDINGS[name](real), dtype)
            case e.Index(dtype, Const() as x):
                return cast(x, dtype)
        return e.fold(node) if isinstance(node, Expr) else node

    return rewrite(root, folded)


def value_of(x: Expr, values: Mapping[Var, Any]) -> Any:
    """Evaluate an expression as if its variables had been these numbers, or give None if it would have no value."""
    return result.value if isinstance(result := with_numbers(x, values), Const) else None


class Trace:
    """What Python learns during one run, in which the variables have the `values` and the open floats `floats`."""

    def __init__(self, values: Mapping[Var, Any], floats: Sequence[float]) -> None:
        self.values, self.floats = dict(values), floats
        self.guards: dict[Expr, bool] = {}
        self.float_guards: list[tuple[Formula, bool]] = []
        self.scalars: dict[Var, Formula] = {}
        self.pinned: set[Var | int] = set()  # sizes, and the places of floats
        self._sources: dict[Var, frozenset[int]] = {}  # the floats that each scalar comes from

    @contextmanager
    def running(self) -> Iterator[None]:
        with _one_at_a_time, _watching_expressions():
            token = tracing.set(self)
            try:
                yield
            finally:
                tracing.reset(token)

    def truth_of(self, condition: Expr) -> bool | None:
        """Decide a condition, if only the sizes and the floats are in it. To tex itself, `==` compares structure."""
        if isinstance(condition, e.EQ | e.NE) and not _is_asked_by_user(2):
            return None
        return self.guard(condition)

    def guard(self, condition: Expr) -> bool | None:
        if (value := self._value_of(condition)) is None:
            return None
        return self.guards.setdefault(condition, bool(value))

    def number_of(self, x: Expr) -> Any:
        """Give the value of an expression, or None if it has none. That pins all that is in it."""
        if (value := self._value_of(x)) is not None:
            self.pinned.update(*(self._sources.get(var, [var]) for var in x.variables))
        return value

    def _value_of(self, x: Expr) -> Any:
        is_known = x.variables and not x.reads and x.variables <= self.values.keys()
        return value_of(x, self.values) if is_known else None

    def scalar(self, source: OpenFloat, dtype: DType) -> Expr:
        """Declare the argument that holds a float as `dtype` does."""
        var, formula = Var(source.name, FLOAT32 if dtype in HALVES else dtype), source.formula
        self.scalars[var], self._sources[var] = (lambda floats: dtype.nearest(formula(floats))), source.places
        self.values[var] = self.scalars[var](self.floats)
        return cast(var, dtype)


def is_known(condition: Expr) -> bool:
    """Whether a condition is true as a constant, or under a guard. For an operator that reads 0 or -1 as a sign."""
    trace = tracing.get()
    return bool(condition.value if isinstance(condition, Const) else trace and trace.guard(condition))


def number_for_user(x: Any) -> Any:
    """Pin a size that the user's definition has handed to the caller, and give its number. All else stays as it is."""
    trace = tracing.get()
    value = trace.number_of(x) if trace and isinstance(x, Expr) and _is_asked_by_user(2) else None
    return x if value is None else value


def _is_asked_by_user(depth: int) -> bool:
    """Whether the code that is so far above the caller, or above the standard library's there, is not tex's."""
    frame = sys._getframe(depth + 1)
    while (package := frame.f_globals.get("__name__", "").partition(".")[0]) in sys.stdlib_module_names:
        if frame.f_back is None:
            break
        frame = frame.f_back
    return bool(package != "tex")


class _PinningValue:
    """The `value` of an expression that has none of its own, as only a constant or a cast has."""

    def __get__(self, x: Expr | None, owner: type) -> Any:
        trace = tracing.get()
        if x is None or not trace or not _is_asked_by_user(1) or (value := trace.number_of(x)) is None:
            raise AttributeError(f"{owner.__name__!r} object has no attribute 'value'")
        return value


@contextmanager
def _watching_expressions() -> Iterator[None]:
    """Let `n in {1, 2}`, `f"{n}"` and `n.value` pin `n`. At other times a hash must not cost a call of Python."""

    def watching(usual: Callable[[Any], Any], of_number: Callable[[Any], Any]) -> Callable[[Expr], Any]:
        def method(x: Expr) -> Any:
            trace = tracing.get()
            value = trace.number_of(x) if trace and _is_asked_by_user(1) else None
            return usual(x) if value is None else of_number(value)

        return method

    if "__hash__" in vars(Expr):  # a trace within a trace
        yield
        return
    hooks = {
        "__hash__": watching(object.__hash__, hash),
        "__repr__": watching(Expr.__repr__, repr),
        "value": _PinningValue(),
    }
    for name, hook in hooks.items():
        setattr(Expr, name, hook)
    try:
        yield
    finally:
        for name in hooks:
            delattr(Expr, name)


def _formula_of(x: Any) -> Formula | None:
    return x.formula if isinstance(x, OpenFloat) else (lambda _: x) if isinstance(x, numbers.Real) else None


def _arithmetic(apply: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def combined(a: Any, b: Any) -> Any:
        if (left := _formula_of(a)) is None or (right := _formula_of(b)) is None:
            return NotImplemented
        own = [x for x in (a, b) if isinstance(x, OpenFloat)]
        places = frozenset[int]().union(*(x.places for x in own))
        result = OpenFloat(own[0].trace, own[0].name, lambda floats: apply(left(floats), right(floats)), places)
        return result if isinstance(result.example, float) else result.fixed()

    return combined, lambda a, b: combined(b, a)


def _comparison(apply: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def compared(a: OpenFloat, b: Any) -> Any:
        if (other := _formula_of(b)) is None:
            return NotImplemented

        def holds(floats: Sequence[float]) -> bool:
            return bool(apply(a.formula(floats), other(floats)))

        a.trace.float_guards.append((holds, answer := holds(a.trace.floats)))
        return answer

    return compared


def _on_the_number(apply: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *rest: apply(x.fixed(), *rest)


class OpenFloat(OpenNumber):
    """What a definition gets for a float. It acts as one, but in an expression it is an argument of the kernel."""

    __class__ = float  # type: ignore[assignment]  # for `isinstance`

    def __init__(self, trace: Trace, name: str, formula: Formula, places: frozenset[int]) -> None:
        self.trace, self.name, self.formula, self.places = trace, name, formula, places
        self.example = formula(trace.floats)
        self._scalars: dict[DType, Expr] = {}

    def fixed(self) -> Any:
        self.trace.pinned.update(self.places)
        return self.example

    def as_type(self, dtype: DType) -> Expr:
        if tracing.get() is not self.trace:  # the definition has kept it
            return const(self.fixed(), dtype)
        if dtype not in self._scalars:
            self._scalars[dtype] = self.trace.scalar(self, dtype)
        return self._scalars[dtype]

    def as_exponent(self) -> Any:
        return self.fixed() if self.example in _SHORT_POWERS else self

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = map(_comparison, (operator.eq, operator.ne))
    __float__, __int__, __round__ = _on_the_number(float), _on_the_number(int), _on_the_number(round)
    __hash__, __repr__, __format__ = _on_the_number(hash), _on_the_number(repr), _on_the_number(format)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> OpenFloat:
        return self

    def __abs__(self) -> OpenFloat:
        return OpenFloat(self.trace, self.name, lambda floats: abs(self.formula(floats)), self.places)

    def __getattr__(self, name: str) -> Any:
        method = getattr(type(self.example), name)  # first, so that asking for one that floats lack pins nothing
        return method.__get__(self.fixed())


def may_wrap(x: Node, sizes: frozenset[Var]) -> bool:
    """Whether this is arithmetic on sizes alone, which on numbers would widen to 64 bits if it had to."""
    is_arithmetic = isinstance(x, e.Add | e.Sub | e.Mul) and x.dtype is INT32
    return is_arithmetic and bool(x.variables) and not x.reads and x.variables <= sizes
