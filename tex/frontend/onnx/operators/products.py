"""Matrix products and Einstein sums. All label the dimensions of their operands, and sum over what the result lacks."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tex.frontend.onnx.operators.signatures import Translator
from tex.frontend.onnx.values import in_single_precision, map_elements, require, shape_of
from tex.te.declare import reduce_axis
from tex.te.tensor import Tensor
from tex.tir.expr import Expr
from tex.tir.reduction import sum
from tex.topi.operands import declare

Label = str | int  # a letter, or the place of a batch dimension counted from the last, which is -1


class _Factor(NamedTuple):
    tensor: Tensor
    labels: Sequence[Label]


def _contracted(name: str, factors: Sequence[_Factor], result: Sequence[Label]) -> Tensor:
    """The sum of the factors' product. An extent of 1 is broadcast."""
    extents: dict[Label, int] = {}
    shapes = " and ".join(str(x.tensor.shape) for x in factors)
    for tensor, labels in factors:
        for label, extent in zip(labels, shape_of(tensor), strict=True):
            require(extent == 1 or extents.get(label, 1) in (1, extent), f"cannot multiply {shapes}")
            extents[label] = extents.get(label, 1) if extent == 1 else extent
    summed = {label: reduce_axis((0, extent), str(label)) for label, extent in extents.items() if label not in result}

    def rule(*indices: Expr) -> Any:
        at = dict(zip(result, indices, strict=True)) | summed
        reads = (
            x(*(at[label] if extent == extents[label] else 0 for label, extent in zip(own, shape_of(x), strict=True)))
            for x, own in factors
        )
        term = functools.reduce(operator.mul, reads)
        return sum(term, axis=list(summed.values())) if summed else term

    return declare([extents[label] for label in result], rule, name)


def _matrices(x: Tensor, letters: str, is_transposed: bool) -> _Factor:
    """A vector has only the dimension that is summed over."""
    require(x.ndim, "an operand has no dimensions")
    return _Factor(x, "k" if x.ndim == 1 else [*range(2 - x.ndim, 0), *(letters[::-1] if is_transposed else letters)])


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    factors = _matrices(a, "ik", transpose_a), _matrices(b, "kj", transpose_b)
    depths = {shape_of(x)[labels.index("k")] for x, labels in factors}
    require(len(depths) == 1, f"cannot multiply {a.shape} by {b.shape}")
    result: list[Label] = [*range(2 - max(a.ndim, b.ndim), 0), *"i" * (a.ndim > 1), *"j" * (b.ndim > 1)]
    return _contracted("T_matmul", factors, result)


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    def scaled(x: Expr, factor: float) -> Expr:
        return x if factor == 1 else x * factor

    product = matmul(a, b, bool(transA), bool(transB))
    if c is None or not beta:
        return product if alpha == 1 else map_elements("gemm", lambda x: x * alpha, product)
    result = map_elements("gemm", lambda x, y: scaled(x, alpha) + scaled(y, beta), product, c)
    require(shape_of(result) == shape_of(product), f"cannot add {c.shape} to a product of shape {product.shape}")
    return result


def _labels(term: str, batch: int) -> list[Label]:
    """An ellipsis stands for `batch` dimensions."""
    require(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term), f"{term!r} is not a term of an equation")
    before, ellipsis, after = term.partition("...")
    return [*before, *range(-batch if ellipsis else 0, 0), *after]


def einsum(*operands: Tensor, equation: str) -> Tensor:
    """Operands are multiplied two at a time, from the left. Each step sums over the labels that no later one needs."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require(len(terms) == len(operands), f"{equation!r} does not have {len(operands)} operand(s)")
    factors = [_Factor(x, _labels(term, x.ndim - len(term) + 3)) for x, term in zip(operands, terms, strict=True)]
    require(all(len(labels) == x.ndim for x, labels in factors), f"{equation!r} does not fit the operands' ranks")
    every = [label for x in factors for label in x.labels]
    single = "".join(sorted(x for x in every if isinstance(x, str) and every.count(x) == 1))
    result = _labels(right if arrow else f"...{single}", len({x for x in every if isinstance(x, int)}))
    require(len(set(result) & set(every)) == len(result), f"the result of {equation!r} has a new or repeated label")
    while len(factors) > 2:
        first, second, *later = factors
        needed = {*result, *(label for x in later for label in x.labels)}
        kept = [label for label in dict.fromkeys([*first.labels, *second.labels]) if label in needed]
        factors = [_Factor(_contracted("T_einsum", [first, second], kept), kept), *later]
    return _contracted("T_einsum", factors, result)


OPERATORS: dict[str, Translator] = {
    "Einsum": in_single_precision(einsum),
    "Gemm": in_single_precision(gemm),
    "MatMul": in_single_precision(matmul),
}
