"""Matrix products that a BLAS computes, for the CPU."""

from __future__ import annotations

from typing import Any

from tex.arith.poly import Poly
from tex.dtype import FLOAT32, FLOAT64
from tex.errors import ExpressionError
from tex.te.opaque import extern
from tex.te.tensor import Tensor
from tex.tir.expr import Expr, Max
from tex.tir.external import call_packed


def matmul(lhs: Tensor, rhs: Tensor, transa: bool = False, transb: bool = False, **kwargs: Any) -> Tensor:
    """Multiply two matrices, either of which may be given transposed. `kwargs` are those of `te.extern`."""
    return _product("matmul", matrix_shape(*_checked(lhs, rhs), transa, transb, 2), lhs, rhs, transa, transb, kwargs)


def batch_matmul(
    lhs: Tensor, rhs: Tensor, transa: bool = False, transb: bool = False, iterative: bool = False, **kwargs: Any
) -> Tensor:
    """Multiply two batches of matrices, one pair after another. An operand's batch may be 1."""
    shape, a, b = matrix_shape(*_checked(lhs, rhs), transa, transb, 3), lhs.shape[0], rhs.shape[0]
    sizes = {Poly.of(a).value, Poly.of(b).value}
    if len(sizes - {None, 1}) > 1:
        raise ExpressionError(
            f"{lhs.name} has {a} matrices, but {rhs.name} has {b}",
            fix="give both the same number of matrices, or give one a single matrix",
            kind="bad-shape",
        )
    batch = a if a is b or Poly.of(b).value == 1 else b if Poly.of(a).value == 1 else Max(a, b)
    return _product("batch_matmul", (batch, *shape), lhs, rhs, transa, transb, kwargs)


def can_multiply(lhs: object, rhs: object) -> bool:
    """Tell whether both are tensors of one type that a BLAS knows."""
    return isinstance(lhs, Tensor) and isinstance(rhs, Tensor) and lhs.dtype is rhs.dtype in (FLOAT32, FLOAT64)


def _checked(lhs: Tensor, rhs: Tensor) -> tuple[Tensor, Tensor]:
    if not can_multiply(lhs, rhs):
        what = f"cblas needs two tensors of float32, or two of float64, not {lhs!r} and {rhs!r}"
        raise ExpressionError(what, fix="topi.matmul takes any type", kind="wrong-type")
    return lhs, rhs


def matrix_shape(lhs: Tensor, rhs: Tensor, transa: bool, transb: bool, ndim: int) -> tuple[Expr, Expr]:
    what = f"cannot multiply {lhs.name} {lhs.shape} by {rhs.name} {rhs.shape}"
    if not lhs.ndim == rhs.ndim == ndim:
        raise ExpressionError(
            what,
            why=f"each must have {ndim} dimensions",
            fix="use matmul for two dimensions, and batch_matmul for three",
            kind="bad-shape",
        )
    rows, depth = lhs.shape[-2:][::-1] if transa else lhs.shape[-2:]
    other_depth, columns = rhs.shape[-2:][::-1] if transb else rhs.shape[-2:]
    if (Poly.of(depth) - Poly.of(other_depth)).value:
        raise ExpressionError(
            what,
            why=f"the extents to sum over are {depth} and {other_depth}",
            fix="check transa and transb, and the order of the operands",
            kind="bad-shape",
        )
    return rows, columns


def _product(
    routine: str, shape: tuple[Expr, ...], lhs: Tensor, rhs: Tensor, transa: bool, transb: bool, options: dict[str, Any]
) -> Tensor:
    def call(ins: list[Any], outs: list[Any]) -> Expr:
        return call_packed(f"tvm.contrib.cblas.{routine}", *ins, *outs, bool(transa), bool(transb))

    return extern(shape, [lhs, rhs], call, **{"name": "C", "tag": "cblas", **options})
