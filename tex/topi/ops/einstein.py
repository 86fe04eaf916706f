"""Einstein sums. Each dimension of an operand has a label, and the sum is over the labels that the result lacks."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tex.dtype import DType, promote
from tex.errors import ExpressionError
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.api.reduction import sum
from tex.tir.expr import ONE, Expr
from tex.topi.ops.elementwise import converted
from tex.topi.ops.operands import differ, tensors_in, wide_type

Label = str | int  # a letter, or the place of a batch dimension counted from the last, which is -1


class Factor(NamedTuple):
    tensor: Tensor
    labels: Sequence[Label]


def contract(name: str, factors: Sequence[Factor], result: Sequence[Label], dtype: DType) -> Tensor:
    """Declare the sum of the factors' product, which is taken in `dtype`. An extent of 1 is broadcast."""
    extents: dict[Label, Expr] = {}
    for tensor, labels in factors:
        for label, extent in zip(labels, tensor.shape, strict=True):
            if extents.get(label, ONE) is ONE:
                extents[label] = extent
            elif extent is not ONE and differ(extent, extents[label]):
                raise _refusal(f"cannot multiply {' and '.join(str(x.tensor.shape) for x in factors)}")
    summed = {label: reduce_axis((0, extent), str(label)) for label, extent in extents.items() if label not in result}

    def rule(*indices: Expr) -> Expr:
        at = dict(zip(result, indices, strict=True)) | summed
        reads = (
            x(*(0 if extent is ONE else at[label] for label, extent in zip(own, x.shape, strict=True))).astype(dtype)
            for x, own in factors
        )
        term = functools.reduce(operator.mul, reads)
        return sum(term, axis=list(summed.values())) if summed else term

    return compute([extents[label] for label in result], rule, name)


def einsum(subscripts: str, *operand: Any) -> Tensor:
    """Sum a product of tensors as NumPy's `einsum` does.

    Operands are multiplied two at a time, from the left, and summed over what no later one needs.

    Args:
        subscripts: the equation, such as "ij,jk->ik".
        operand: a tensor for each term on its left, or one list of them.
    """
    operands = tensors_in(
        "einsum", operand[0] if len(operand) == 1 and isinstance(operand[0], list | tuple) else operand
    )
    left, arrow, right = str(subscripts).replace(" ", "").partition("->")
    if len(terms := left.split(",")) != len(operands):
        raise _refusal(f"{subscripts!r} does not have {len(operands)} operand(s)")
    factors = [Factor(x, _labels(term, x.ndim - len(term) + 3)) for x, term in zip(operands, terms, strict=True)]
    if any(len(labels) != x.ndim for x, labels in factors):
        raise _refusal(f"{subscripts!r} does not fit the operands' ranks")
    every = [label for x in factors for label in x.labels]
    single = "".join(sorted(x for x in every if isinstance(x, str) and every.count(x) == 1))
    result = _labels(right if arrow else f"...{single}", len({x for x in every if isinstance(x, int)}))
    if len(set(result) & set(every)) != len(result):
        raise _refusal(f"the result of {subscripts!r} has a new or repeated label")
    dtype = functools.reduce(promote, (x.dtype for x in operands))
    steps = wide_type(dtype) if len(factors) > 2 else dtype
    while len(factors) > 2:
        first, second, *later = factors
        needed = {*result, *(label for x in later for label in x.labels)}
        kept = [label for label in dict.fromkeys([*first.labels, *second.labels]) if label in needed]
        factors = [Factor(contract("T_einsum", [first, second], kept, steps), kept), *later]
    return converted(contract("T_einsum", factors, result, steps), dtype)


def _labels(term: str, batch: int) -> list[Label]:
    """Read the labels of a term, in which an ellipsis stands for `batch` dimensions."""
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term):
        raise _refusal(f"{term!r} is not a term of an equation")
    before, ellipsis, after = term.partition("...")
    return [*before, *range(-batch if ellipsis else 0, 0), *after]


def _refusal(what: str) -> ExpressionError:
    return ExpressionError(
        what, fix='give each operand a letter for each dimension, as in "ik,kj->ij"', kind="bad-shape"
    )
