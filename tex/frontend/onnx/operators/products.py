"""Matrix products, as Einstein sums."""

from __future__ import annotations

from tex.dtype import DType
from tex.frontend.onnx.operators.signatures import Translator
from tex.frontend.onnx.sizes import are_equal
from tex.frontend.onnx.values import map_elements, require, shape_of
from tex.te.tensor import Tensor
from tex.tir.expr import Expr
from tex.topi.ops.einstein import Factor, Label, contract, einsum


def _matrices(x: Tensor, letters: str, is_transposed: bool) -> Factor:
    """Label the dimensions of an operand. A vector has only the dimension that is summed over."""
    require(x.ndim, "an operand has no dimensions")
    return Factor(x, "k" if x.ndim == 1 else [*range(2 - x.ndim, 0), *(letters[::-1] if is_transposed else letters)])


def matmul(
    a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False, dtype: DType | None = None
) -> Tensor:
    factors = _matrices(a, "ik", transpose_a), _matrices(b, "kj", transpose_b)
    depth, other = (shape_of(x)[labels.index("k")] for x, labels in factors)
    require(depth == other, f"cannot multiply {a.shape} by {b.shape}")
    result: list[Label] = [*range(2 - max(a.ndim, b.ndim), 0), *(own for own, x in (("i", a), ("j", b)) if x.ndim > 1)]
    return contract("T_matmul", factors, result, dtype or a.dtype)


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    multiply: Translator = matmul,
) -> Tensor:
    def scaled(x: Expr, factor: float) -> Expr:
        return x * (int(factor) if x.dtype.is_integer and factor.is_integer() else factor)

    product = multiply(a, b, bool(transA), bool(transB))
    if c is None or not beta:
        return product if alpha == 1 else map_elements("gemm", lambda x: scaled(x, alpha), product)
    result = map_elements("gemm", lambda x, y: scaled(x, alpha) + scaled(y, beta), product, c)
    require(
        are_equal(shape_of(result), shape_of(product)), f"cannot add {c.shape} to a product of shape {product.shape}"
    )
    return result


OPERATORS: dict[str, Translator] = {
    "Einsum": lambda *operands, equation: einsum(equation, *operands),
}
