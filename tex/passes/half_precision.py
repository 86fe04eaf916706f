"""Compute on float16 and bfloat16 in float32, rounding after each operation as NumPy does.

a + b    =>    float16(float32(a) + float32(b))

A target then needs only a way to store them and to convert them, which every one has.
"""

from __future__ import annotations

from tex.dtype import FLOAT16, FLOAT32, FLOAT64, HALVES
from tex.tir.expr import Binary, Call, Cast, Compare, Expr, FloatImm
from tex.tir.node import Node, rewrite
from tex.tir.stmt import Stmt


def widen_half_arithmetic(stmt: Stmt) -> Stmt:
    return rewrite(stmt, _widened)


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
        case Cast(dtype, x) if dtype in HALVES and x.dtype is not FLOAT32 and (x.dtype, dtype) != (FLOAT64, FLOAT16):
            return Cast(dtype, Cast(FLOAT32, x))
    return node
