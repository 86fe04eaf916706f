"""Matrix products."""

from __future__ import annotations

from tex.contrib.cblas import can_multiply
from tex.contrib.cblas import matmul as blas_matmul
from tex.errors import ExpressionError, user_line
from tex.target.target import Target
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.expr import Expr
from tex.tir.reduction import sum
from tex.topi.operands import check_rank, differ


def matmul(a: Tensor, b: Tensor, transp_a: bool = False, transp_b: bool = False) -> Tensor:
    """The product of two matrices, either of which may be given transposed. Under `-libs=cblas`, a BLAS computes it."""
    target = Target.current()
    if target and target.kind.device == "cpu" and "cblas" in target.libs and can_multiply(a, b):
        return blas_matmul(a, b, transp_a, transp_b, name="T_matmul")
    return product(a, b, transp_a, transp_b, None, "T_matmul")


def nn_matmul(
    tensor_a: Tensor,
    tensor_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Tensor:
    """`topi.nn.matmul`: the product, accumulated in `out_dtype`, with `bias` added to each row."""
    result = product(tensor_a, tensor_b, transpose_a, transpose_b, out_dtype, "T_matmul")
    if bias is None:
        return result
    check_rank("matmul", bias, "[n]")
    if differ(bias.shape[0], result.shape[1]):
        what = f"matmul gives rows of {result.shape[1]}, but {bias.name} has shape {bias.shape}"
        raise ExpressionError(what, at=user_line(), kind="bad-shape")
    biased: Tensor = compute(result.shape, lambda i, j: result[i, j] + bias[j].astype(result.dtype), "T_bias_add")
    return biased


def product(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool, dtype: str | None, name: str) -> Tensor:
    check_rank("matmul", a, "[m, k]")
    check_rank("matmul", b, "[k, n]")
    rows, depth = a.shape[::-1] if transpose_a else a.shape
    other_depth, columns = b.shape[::-1] if transpose_b else b.shape
    if differ(depth, other_depth):
        raise ExpressionError(
            f"cannot multiply {a.name} {a.shape} by {b.name} {b.shape}",
            at=user_line(),
            why=f"the extents to sum over are {depth} and {other_depth}",
            kind="bad-shape",
        )
    k = reduce_axis((0, depth), "k")

    def element(i: Expr, j: Expr) -> Expr:
        x, y = a[k, i] if transpose_a else a[i, k], b[j, k] if transpose_b else b[k, j]
        total: Expr = sum(x.astype(dtype) * y.astype(dtype) if dtype else x * y, axis=k)
        return total

    attrs = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    result: Tensor = compute((rows, columns), element, name, tag="matmul", attrs=attrs)
    return result
