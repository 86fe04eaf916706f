"""TVM's small functions and constants that tex spells otherwise."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

from tex.target.target import Target
from tex.tir import stmt
from tex.tir.axis import Range
from tex.tir.expr import Expr, ExprLike, Operand, Var, const, convert

int8, int32, float32, handle = "int8", "int32", "float32", "handle"
current_target = Target.current


def convert_all(value: Any) -> Any:
    """Numbers become constants, inside lists and dicts too. tex has no containers of its own."""
    if isinstance(value, list) or type(value) is tuple:
        return [convert_all(part) for part in value]
    if isinstance(value, dict):
        return {key: convert_all(part) for key, part in value.items()}
    return const(value) if isinstance(value, numbers.Real) else value


def _operand(value: Any) -> Any:
    return value if isinstance(value, Operand) else convert(value)


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """A Python operator that gives an expression even for two numbers."""
    return lambda a, *rest: function(a if any(isinstance(x, Operand) for x in rest) else _operand(a), *rest)


add, subtract, multiply = map(_named, [operator.add, operator.sub, operator.mul])
bitwise_and, bitwise_or, bitwise_xor = map(_named, [operator.and_, operator.or_, operator.xor])
bitwise_not, shift_left, shift_right = _named(operator.invert), _named(operator.lshift), _named(operator.rshift)


def cast(src: Any, dtype: object) -> Any:
    return _operand(src).astype(dtype)


def infinity(dtype: object) -> Expr:
    return const(math.inf, dtype)


def likely(cond: ExprLike) -> Expr:
    """Just the condition: tex partitions loops on every guard that it can, marked or not."""
    return convert(cond)


def range_by_min_extent(min_value: ExprLike, extent: ExprLike) -> Range:
    return Range(convert(min_value), convert(extent))


def For(loop_var: Var, min: Any, extent: Any, for_type: Any, device_api: int, body: stmt.Stmt) -> stmt.For:
    """`device_api` never meant anything."""
    return stmt.For(loop_var, min, extent, for_type, body)


def stmt_seq(*args: Any) -> stmt.Stmt:
    return stmt.seq(stmt.SeqStmt(args).seq)


def stmt_list(statement: stmt.Stmt) -> list[stmt.Stmt]:
    return list(stmt.parts_of(statement))
