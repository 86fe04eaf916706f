"""TVM's small functions and constants that tex spells otherwise."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

from tex.target.target import Target
from tex.te.declare import reduce_axis, size_var
from tex.tir import axis, stmt
from tex.tir.expr import Expr, ExprLike, Operand, Var, const, convert
from tex.tir.indices import as_extent
from tex.tir.stmt_functor import substitute

int8, int32, float32, handle = "int8", "int32", "float32", "handle"
current_target = Target.current


def convert_all(value: Any) -> Any:
    """Make numbers into constants, inside lists and dicts too. tex has no containers of its own."""
    if isinstance(value, list) or type(value) is tuple:
        return [convert_all(part) for part in value]
    if isinstance(value, dict):
        return {key: convert_all(part) for key, part in value.items()}
    return const(value) if isinstance(value, numbers.Real) else value


def _operand(value: Any) -> Any:
    return value if isinstance(value, Operand) else convert(value)


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a Python operator, so that it gives an expression even for two numbers."""
    return lambda lhs, rhs, span=None: function(lhs if isinstance(rhs, Operand) else _operand(lhs), rhs)


add, subtract, multiply, divide = map(_named, [operator.add, operator.sub, operator.mul, operator.truediv])
bitwise_and, bitwise_or, bitwise_xor = map(_named, [operator.and_, operator.or_, operator.xor])
shift_left, shift_right = _named(operator.lshift), _named(operator.rshift)


def bitwise_not(x: Any, span: object = None) -> Any:
    return ~_operand(x)


def any_extent(span: object = None) -> Var:
    """Make an extent that only the arguments of a call settle, and that need equal no other."""
    return size_var("any_dim")


def cast(src: Any, dtype: object, span: object = None) -> Any:
    return _operand(src).astype(dtype)


def infinity(dtype: object, span: object = None) -> Expr:
    return const(math.inf, dtype)


def likely(cond: ExprLike, span: object = None) -> Expr:
    """Return just the condition: tex partitions loops on every guard that it can, marked or not."""
    return convert(cond)


def let(var: Var, value: ExprLike, body: ExprLike, span: object = None) -> Expr:
    """Substitute `value` for `var` in `body`: tex names a shared value by itself."""
    return substitute(body, {var: value})  # type: ignore[no-any-return]


def range_by_min_extent(min_value: ExprLike, extent: ExprLike, span: object = None) -> axis.Range:
    return axis.Range(as_extent(min_value, "the start of a range"), as_extent(extent, "the extent of a range"))


class _AnyRange(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, axis.Range)


class Range(metaclass=_AnyRange):
    """TVM's constructor of a range, which takes the two ends or just the second, and not an extent."""

    def __new__(cls, begin: ExprLike, end: ExprLike | None = None, span: object = None) -> Any:
        return reduce_axis((0, begin) if end is None else (begin, end), "a Range").dom

    from_min_extent = make_by_min_extent = staticmethod(range_by_min_extent)


def stmt_seq(*args: Any) -> stmt.Stmt:
    return stmt.seq(map(stmt.as_stmt, args))


def stmt_list(statement: stmt.Stmt) -> list[stmt.Stmt]:
    return list(stmt.parts_of(statement))


def memoize(key: str, save_at_exit: bool = False) -> Callable[[Any], Any]:
    """Return a decorator that changes nothing.

    TVM's keeps a test's reference data in a pickle, and tex unpickles none.
    """
    return lambda function: function
