"""The product of a dense matrix and one in compressed sparse rows."""

from __future__ import annotations

from tex.errors import ExpressionError
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.api.reduction import sum
from tex.tir.expr import Expr
from tex.topi.ops.operands import check_not_negative, check_rank, check_shape, check_tensor, divisor_for, share
from tex.topi.tag import INJECTIVE


def sparse_dense(
    dense_data: Tensor, sparse_data: Tensor, sparse_indices: Tensor, sparse_indptr: Tensor, sparse_lhs: bool = False
) -> Tensor:
    """Multiply a dense matrix by the transpose of a sparse one, whose arrays are those of SciPy's CSR or BSR.

    Args:
        dense_data: [m, k].
        sparse_data: the entries of an [n, k] matrix, row after row: [entries], or [entries, height, width] of blocks.
        sparse_indices: the column of each entry, counted in blocks.
        sparse_indptr: where each row's entries start, and then where the last one's end.
        sparse_lhs: whether to multiply the sparse matrix by the dense one's transpose instead, which gives [n, m].
    """
    check_rank("sparse_dense", dense_data, "[m, k]")
    check_rank("sparse_dense", sparse_indptr, "[rows + 1]")
    check_tensor("sparse_dense", sparse_data)
    if not (is_blocked := sparse_data.ndim == 3) and sparse_data.ndim != 1:
        what = f"sparse_dense needs {sparse_data.name} to be [entries] or [entries, height, width]"
        raise ExpressionError(
            f"{what}, but it is {sparse_data.shape}",
            fix="pass the .data of a SciPy CSR or BSR matrix",
            kind="bad-shape",
        )
    check_shape("sparse_dense", sparse_indices, sparse_data.shape[:1])
    rows = check_not_negative(sparse_indptr.shape[0] - 1, f"{sparse_indptr.name} needs an element more than the rows")
    count, depth = dense_data.shape

    def in_order(m: Expr, *n: Expr) -> list[Expr]:
        return [*n, m] if sparse_lhs else [m, *n]

    def element(*i: Expr) -> Expr:
        m, (row, *y) = (i[-1], i[:-1]) if sparse_lhs else (i[0], i[1:])
        e = reduce_axis((sparse_indptr[row], sparse_indptr[row + 1]), "e")
        if not is_blocked:
            return sum(sparse_data[e] * dense_data[m, sparse_indices[e]], axis=e)
        x = reduce_axis((0, width), "x")
        return sum(sparse_data(e, *y, x) * dense_data[m, sparse_indices[e].astype("int64") * width + x], axis=[e, x])

    if not is_blocked:
        return compute(in_order(count, rows), element, "T_sparse_dense", "sparse_dense_csrmm")
    _, height, width = sparse_data.shape
    share(depth, divisor_for(width), f"blocks of {width} do not divide the {depth} columns of {dense_data.name}")
    blocks = compute(in_order(count, rows, height), element, "T_sparse_dense_blocks", "sparse_dense_bsrmm_block")

    def joined(*i: Expr) -> Expr:
        m, n = i[::-1] if sparse_lhs else i
        return blocks(*in_order(m, n // divisor_for(height), n % divisor_for(height)))

    return compute(in_order(count, rows * height), joined, "T_sparse_dense", INJECTIVE)
