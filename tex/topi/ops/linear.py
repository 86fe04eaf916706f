"""Matrix products, and their kin."""

from __future__ import annotations

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

from tex.contrib.cblas import can_multiply, matmul as blas_matmul
from tex.contrib.cublas import can_multiply as can_use_cublas, matmul as cublas_matmul
from tex.dtype import DType, as_dtype, promote
from tex.errors import ExpressionError
from tex.target.target import Target
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.api.reduction import sum
from tex.tir.expr import ONE, Expr
from tex.topi.ops.elementwise import converted
from tex.topi.ops.libraries import is_wanted
from tex.topi.ops.operands import (
    check_rank,
    check_shape,
    check_tensor,
    differ,
    dimension_of,
    dimensions_of,
    several,
    whole_number,
    wide_type,
    without_rewritten_layouts,
)
from tex.topi.tag import BROADCAST


def matmul(a: Tensor, b: Tensor, transp_a: bool = False, transp_b: bool = False) -> Tensor:
    """Multiply two matrices.

    The target's `-libs` can send the product to cblas or cublas.

    Args:
        a: [m, k].
        b: [k, n].
        transp_a: whether the left operand is given as [k, m].
        transp_b: whether the right operand is given as [n, k].
    """
    check_rank("matmul", a, "[m, k]")
    check_rank("matmul", b, "[k, n]")
    target = Target.current()
    if target and target.kind.device == "cpu" and "cblas" in target.libs and can_multiply(a, b):
        return blas_matmul(a, b, transp_a, transp_b, name="T_matmul")
    if can_use_cublas(a, b) and is_wanted("cublas"):
        return cublas_matmul(a, b, transp_a, transp_b)
    return _product(a, b, transp_a, transp_b, None)


@without_rewritten_layouts
def nn_matmul(
    tensor_a: Tensor,
    tensor_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Tensor:
    """Multiply two matrices, or each pair of two batches that broadcast, and add a bias.

    Args:
        tensor_a: [..., m, k].
        tensor_b: [..., k, n].
        bias: a vector that is added to each row of the result.
        out_dtype: the type of the sums and of the result.
        transpose_a: whether the left operand is given as [k, m].
        transpose_b: whether the right operand is given as [n, k].
    """
    check_tensor("matmul", tensor_a)
    check_tensor("matmul", tensor_b)
    dtype = as_dtype(out_dtype or promote(tensor_a.dtype, tensor_b.dtype))
    return with_bias("matmul", lambda sums: _product(tensor_a, tensor_b, transpose_a, transpose_b, sums), bias, dtype)


def with_bias(operator: str, product: Callable[[DType], Tensor], bias: Tensor | None, dtype: DType) -> Tensor:
    """Declare a product, and add a bias if there is one.

    `product` declares its sums in the type that it is given. Halves are rounded only once they have their bias.
    """
    return product(dtype) if bias is None else bias_add(operator, product(wide_type(dtype)), bias, -1, dtype)


def bias_add(operator: str, data: Tensor, bias: Tensor, axis: int, dtype: DType) -> Tensor:
    check_shape(operator, bias, [data.shape[n := dimension_of(data, axis)]])
    return compute(
        data.shape, lambda *i: (data(*i) + bias[i[n]].astype(data.dtype)).astype(dtype), "T_bias_add", BROADCAST
    )


def check_depths(a: Tensor, b: Tensor, depth: Expr, other_depth: Expr) -> None:
    if differ(depth, other_depth):
        raise ExpressionError(
            f"cannot multiply {a.name} {a.shape} by {b.name} {b.shape}",
            why=f"the extents to sum over are {depth} and {other_depth}",
            fix="transpose an operand, or swap the two; symbolic extents must be the same te.var",
            kind="bad-shape",
        )


def times(x: Expr, y: Expr, dtype: object) -> Expr:
    """Make a term of a sum that is accumulated in `dtype`, if one is given."""
    return x.astype(dtype) * y.astype(dtype) if dtype else x * y


def _product(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool, dtype: str | None) -> Tensor:
    for x, layout in (a, "[m, k]"), (b, "[k, n]"):
        if x.ndim < 2:
            check_rank("matmul", x, layout)
    rows, depth = a.shape[:-3:-1] if transpose_a else a.shape[-2:]
    other_depth, columns = b.shape[:-3:-1] if transpose_b else b.shape[-2:]
    check_depths(a, b, depth, other_depth)
    batch, k = _common_batch(a, b), reduce_axis((0, depth), "k")

    def element(*indices: Expr) -> Expr:
        def read(x: Tensor, *place: Any) -> Expr:
            own = zip(x.shape[:-2], indices[-x.ndim : -2], strict=True)
            return x(*(0 if extent is ONE else n for extent, n in own), *place)

        i, j = indices[-2:]
        x, y = read(a, k, i) if transpose_a else read(a, i, k), read(b, j, k) if transpose_b else read(b, k, j)
        return sum(times(x, y, dtype), axis=k)

    attrs = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    names = [*(f"b{n}" for n in range(len(batch))), "i", "j"]
    return compute((*batch, rows, columns), element, "T_matmul", "matmul", attrs, names)


def _common_batch(a: Tensor, b: Tensor) -> list[Expr]:
    """Broadcast the dimensions before the last two."""
    pairs = list(zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=ONE))
    if any(x is not ONE and y is not ONE and differ(x, y) for x, y in pairs):
        raise ExpressionError(
            f"{a.name} has a batch of {a.shape[:-2]}, but {b.name} has {b.shape[:-2]}",
            fix="give both the same batch, or give one an extent of 1 where they differ",
            kind="bad-shape",
        )
    return [y if x is ONE else x for x, y in reversed(pairs)]


@without_rewritten_layouts
def batch_matmul(
    tensor_a: Tensor,
    tensor_b: Tensor,
    oshape: Any = None,
    out_dtype: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = True,
) -> Tensor:
    """Multiply each pair of matrices of two batches, of which one may have a single matrix.

    Args:
        tensor_a: [batch, m, k].
        tensor_b: [batch, n, k], as it is transposed by default.
        oshape: the shape that the result must have, if it is given.
        out_dtype: the type of the sums and of the result.
        transpose_a: whether the left operand is given as [k, m].
        transpose_b: whether the right operand is given as [n, k].
    """
    a, b = tensor_a, tensor_b
    check_rank("batch_matmul", a, "[batch, m, k]")
    check_rank("batch_matmul", b, "[batch, n, k]")
    rows, depth = a.shape[:0:-1] if transpose_a else a.shape[1:]
    other_depth, columns = b.shape[:0:-1] if transpose_b else b.shape[1:]
    check_depths(a, b, depth, other_depth)
    batch = b.shape[0] if a.shape[0] is ONE else a.shape[0]
    if b.shape[0] is not ONE and differ(batch, b.shape[0]):
        raise ExpressionError(
            f"{a.name} has a batch of {batch}, but {b.name} has {b.shape[0]}",
            fix="give both the same batch, or give one a batch of 1",
            kind="bad-shape",
        )
    k = reduce_axis((0, depth), "k")

    def element(n: Expr, i: Expr, j: Expr) -> Expr:
        x, y = (matrices[0 if matrices.shape[0] is ONE else n] for matrices in (a, b))
        return sum(times(x[k, i] if transpose_a else x[i, k], y[j, k] if transpose_b else y[k, j], out_dtype), axis=k)

    result = compute((batch, rows, columns), element, "T_batch_matmul", "batch_matmul")
    check_shape("batch_matmul", result, several(oshape) or result.shape, "leave oshape out")
    return result


def tensordot(a: Tensor, b: Tensor, axes: Any) -> Tensor:
    """Sum the product of two tensors over some of their dimensions.

    Args:
        a: the first tensor.
        b: the second.
        axes: a number, for so many of the last dimensions of `a` and the first of `b`; or a pair of lists of
            dimensions.
    """
    check_tensor("tensordot", a)
    check_tensor("tensordot", b)
    if len(pair := several(axes)) != 2:
        count = whole_number(axes, "axes, if it is not a pair,", 0)
        pair = [list(range(-count, 0)), list(range(count))]
    of_a, of_b = dimensions_of(a, pair[0]), dimensions_of(b, pair[1])
    if len(of_a) != len(of_b):
        raise ExpressionError(
            f"tensordot needs as many axes of {a.name} as of {b.name}: {axes!r}",
            fix="give two lists of equal length",
            kind="bad-shape",
        )
    for x, y in zip(of_a, of_b, strict=True):
        check_depths(a, b, a.shape[x], b.shape[y])
    ks = [reduce_axis((0, a.shape[dimension]), f"k{n}") for n, dimension in enumerate(of_a)]
    operands = (a, of_a), (b, of_b)

    def element(*indices: Expr) -> Expr:
        free = iter(indices)
        x, y = (
            t(*(ks[summed.index(n)] if n in summed else next(free) for n in range(t.ndim))) for t, summed in operands
        )
        return sum(x * y, axis=ks) if ks else x * y

    shape = [extent for t, summed in operands for n, extent in enumerate(t.shape) if n not in summed]
    return compute(shape, element, "T_tensordot", "tensordot")


def bilinear(x1: Tensor, x2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `x1[n] · weight[o] · x2[n] + bias[o]`.

    It is a matrix product and then a dot product, which takes half the multiplications of one sum over both.

    Args:
        x1: [batch, inputs].
        x2: [batch, other inputs].
        weight: [outputs, inputs of x1, inputs of x2].
        bias: a vector that is added to each row of the result.
    """
    check_rank("bilinear", x1, "[batch, inputs]")
    check_rank("bilinear", weight, "[outputs, inputs of x1, inputs of x2]")
    batch, (outputs, left, right) = x1.shape[0], weight.shape
    check_shape("bilinear", x1, [batch, left])
    check_shape("bilinear", x2, [batch, right])
    k, r = reduce_axis((0, left), "k"), reduce_axis((0, right), "r")
    dtype = promote(weight.dtype, promote(x1.dtype, x2.dtype))

    def left_term(n: Expr, o: Expr, j: Expr) -> Expr:
        return sum(times(x1[n, k], weight[o, k, j], wide_type(dtype)), axis=k)

    half = compute((batch, outputs, right), left_term, "T_bilinear_left")
    whole = compute((batch, outputs), lambda n, o: sum(half[n, o, r] * x2[n, r], axis=r), "T_bilinear", "bilinear")
    return converted(whole, dtype) if bias is None else bias_add("bilinear", whole, bias, -1, dtype)
