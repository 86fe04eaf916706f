"""Compute on float16 and bfloat16 in float32, rounding after each operation as NumPy does.

a + b    =>    float16(float32(a) + float32(b))

A target then needs only a way to store them and to convert them, which every one has.
"""

from __future__ import annotations

import math

from tex.dtype import FLOAT16, FLOAT32, HALVES, UINT32
from tex.tir.api.intrinsics import reinterpret
from tex.tir.expr import (
    GT,
    LT,
    NE,
    Add,
    And,
    Binary,
    BitAnd,
    Call,
    Cast,
    Compare,
    Expr,
    FloatImm,
    FloorMod,
    IntImm,
    Or,
    Sub,
    const,
)
from tex.tir.node import Node, rewrite
from tex.tir.stmt import Stmt

_EXACT = 1 << 24  # up to which float32 has every integer


def widen_half_arithmetic(stmt: Stmt) -> Stmt:
    return rewrite(stmt, _widened)


def convert_small_integers(stmt: Stmt) -> Stmt:
    """Take the few bits of an unpacked weight to a half by way of float32, which holds them exactly."""

    def rule(node: Node) -> Node:
        is_small = isinstance(node, Cast) and node.dtype in HALVES and _largest(node.value) <= _EXACT
        return node.replace(value=Cast(FLOAT32, node.value)) if is_small else node  # type: ignore[attr-defined]

    return rewrite(stmt, rule, lambda x: not x.reads)


def _largest(x: Expr) -> float:
    """Bound the magnitude of an integer. This errs upwards, and gives infinity for any other number."""
    if not x.dtype.is_integer or x.dtype.lanes > 1:
        return math.inf
    match x:
        case IntImm(_, value):
            return float(abs(value))
        case BitAnd(_, IntImm(_, mask)) | FloorMod(_, IntImm(_, mask)) if mask >= 0:
            return float(mask)
        case Add(a, b) | Sub(a, b) if x.dtype.kind == "int":
            return _largest(a) + _largest(b)
        case Cast(dtype, value) if dtype.kind == "int" and dtype.bits >= 32:
            return _largest(value)
    return 1 << x.dtype.bits


def _single(x: Expr) -> Expr:
    is_constant = isinstance(x, Cast) and isinstance(x.value, FloatImm)
    return x.value if is_constant else Cast(FLOAT32, x)  # type: ignore[attr-defined]


def _widened(node: Node) -> Node:
    match node:
        case FloatImm(dtype, value) if dtype in HALVES:
            return Cast(dtype, FloatImm(FLOAT32, value))
        case Compare(a) if a.dtype in HALVES:
            return node.map(_single)
        case Binary(a) if a.dtype in HALVES:
            return Cast(a.dtype, node.map(_single))
        case Call(dtype, name, args) if dtype in HALVES and type(node) is Call and name != "reinterpret":
            return Cast(dtype, Call(FLOAT32, name, tuple(map(_single, args))))
        case Cast(dtype, x) if x.dtype in HALVES and dtype is not FLOAT32:
            return Cast(dtype, _single(x))
        case Cast(dtype, x) if dtype in HALVES and x.dtype is not FLOAT32:
            is_exact = x.dtype.bits < 32 or (dtype is FLOAT16 and x.dtype.is_integer)  # or else it overflows anyway
            return Cast(dtype, Cast(FLOAT32, x) if is_exact else _rounded_to_odd(x))
    return node


def _rounded_to_odd(x: Expr) -> Expr:
    """Convert to float32 with an odd last bit if inexact. That is no tie, and rounds again as `x` itself would."""
    nearest = Cast(FLOAT32, x)
    bits, back = reinterpret(UINT32, nearest), Cast(x.dtype, nearest)
    zero = const(0, x.dtype)
    is_too_large = Or(And(GT(x, zero), GT(back, x)), And(LT(x, zero), LT(back, x)))
    return reinterpret(FLOAT32, (bits - Cast(UINT32, is_too_large)) | Cast(UINT32, NE(back, x)))
