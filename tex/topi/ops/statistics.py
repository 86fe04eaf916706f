"""Reductions of several steps: means, variances and norms. The steps have at least 32 bits, and only the last rounds.

`axis` and `keepdims` are as in `reductions.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tex.dtype import FLOAT32, INT32, INT64, DType
from tex.te.declare import compute, reduce_axis
from tex.te.declared_by import adapts_to_sizes
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import all, if_then_else, isfinite, reinterpret, sqrt, truncdiv
from tex.tir.api.reduction import Reducer, max, min, sum
from tex.tir.expr import ONE, Expr, IntImm, cast
from tex.topi.ops.elementwise import raised
from tex.topi.ops.operands import divisor_for, real_type, reduced_dimensions
from tex.topi.tag import ELEMWISE, INJECTIVE

Rule = Callable[..., Expr]  # from the indices of an element to a value
Sums = Callable[[Callable[[Expr], Expr]], Rule]  # declares the sums of a function of the terms, and reads them


def averages(sums: Sums, dtype: DType, most: Expr) -> Callable[[Sequence[Expr], Expr], Expr]:
    """Make the function that gives a mean from its indices and its count of terms, which is up to `most`.

    Integers round towards zero.

    Floats come back unrounded. Integers are summed where they have room: those of 64 bits in two halves.
    """
    if dtype.is_float:
        total = sums(lambda x: x.astype(FLOAT32) if dtype.bits < 32 else x)
        return lambda i, count: total(*i) / count
    if dtype.bits < 64:
        has_room = isinstance(most, IntImm) and INT32.holds(most.value << dtype.bits)
        total = sums(lambda x: x.astype(INT32 if has_room else INT64))
        return lambda i, count: truncdiv(total(*i), divisor_for(count))
    high, low = sums(lambda x: x >> 32), sums(lambda x: x & 0xFFFFFFFF)

    def by_long_division(i: Sequence[Expr], count: Expr) -> Expr:
        count = divisor_for(count)
        rest = (high(*i) % count << 32) + low(*i)
        floor = (high(*i) // count << 32) + rest // count
        return if_then_else(all(floor < 0, rest % count != 0), floor + 1, floor)

    return by_long_division


def square(x: Expr) -> Expr:
    return x * x


class Rows:
    """The rows of a shape: the sets of elements that differ only in the `reduced` dimensions.

    Stages start with `name`.
    """

    def __init__(self, name: str, shape: Sequence[Expr], reduced: Sequence[int]) -> None:
        self.name, self.shape, self.reduced = name, shape, sorted(reduced)
        self.kept = [n for n in range(len(shape)) if n not in reduced]
        self.count = math.prod((cast(shape[n], INT64) for n in reduced), start=ONE)

    def reduce(self, reducer: Reducer, what: str, term: Rule) -> Tensor:
        """Declare the tensor that reduces `term` over each row."""
        axes = {n: reduce_axis((0, self.shape[n]), f"k{n}" if self.reduced[1:] else "k") for n in self.reduced}

        def element(*row: Expr) -> Expr:
            return reducer(term(*self._indices(row, axes)), axis=list(axes.values()))

        return compute([self.shape[n] for n in self.kept], element, f"T_{self.name}_{what}")

    def each(self, what: str, rule: Rule) -> Tensor:
        """Declare a tensor with an element for each row, from a rule that takes the row's indices."""
        return compute([self.shape[n] for n in self.kept], rule, f"T_{self.name}_{what}", ELEMWISE)

    def broadcast(self, per_row: Rule) -> Rule:
        """Make the rule that gives each element the value of its row."""
        return lambda *i: per_row(*(i[n] for n in self.kept))

    def mean(self, what: str, term: Rule) -> Tensor:
        total = self.reduce(sum, f"{what}_sum", term)
        return self.each(what, lambda *row: total(*row) / self._count_as(total.dtype))

    def _count_as(self, dtype: DType) -> Expr:
        return math.prod((cast(self.shape[n], dtype) for n in self.reduced), start=ONE)

    def moments(self, x: Rule) -> tuple[Rule, Rule, Tensor]:
        """Find each row's mean, each element's distance from that, and each row's variance.

        E[x²] - E[x]² loses every digit if the mean is large. Even the mean's own rounding may then exceed the row's
        deviation, so it is kept in two parts: an element of the row, and the mean distance from that.
        """
        origin = self.each("origin", lambda *row: self._typical(x, row))
        offset = self.mean("mean", lambda *i: x(*i) - self.broadcast(origin)(*i))

        def distance(*i: Expr) -> Expr:
            return x(*i) - self.broadcast(origin)(*i) - self.broadcast(offset)(*i)

        variance = self.mean("variance", lambda *i: square(distance(*i)))
        return lambda *row: origin(*row) + offset(*row), distance, variance

    def _typical(self, x: Rule, row: Sequence[Expr]) -> Expr:
        """Return the median of three elements, which one outlier cannot move; or 0.

        Through its bits no gradient passes.
        """
        places = ({n: self.shape[n] * quarter // 4 for n in self.reduced} for quarter in (1, 2, 3))
        a, b, c = (x(*self._indices(row, place)) for place in places)
        median = max(min(a, b), min(max(a, b), c))
        usable = if_then_else(all(True, *(self.shape[n] > 0 for n in self.reduced), isfinite(median)), median, 0)
        return reinterpret(a.dtype, reinterpret(f"int{a.dtype.bits}", usable))

    def _indices(self, row: Sequence[Expr], place: Mapping[int, Any]) -> list[Expr]:
        whole = {**dict(zip(self.kept, row, strict=True)), **place}
        return [whole[n] for n in range(len(self.shape))]

    def result(self, per_row: Rule, dtype: DType, keepdims: bool) -> Tensor:
        """Declare the operator's own tensor, from the value of each row."""
        rule = self.broadcast(per_row) if keepdims else per_row
        shape = [x if n in self.kept else ONE for n, x in enumerate(self.shape) if keepdims or n in self.kept]
        return compute(shape, lambda *i: rule(*i).astype(dtype), f"T_{self.name}", INJECTIVE)


def rows_of(name: str, data: Tensor, axis: Any) -> tuple[Rows, Rule]:
    """Return a tensor's rows, and its elements as floats of at least 32 bits."""
    reduced = reduced_dimensions(name, data, axis)
    return Rows(name, data.shape, reduced), lambda *i: data(*i).astype(real_type(data.dtype))


@adapts_to_sizes
def mean(data: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    """Take the mean over some dimensions.

    That of integers is exact, and is then rounded towards zero.

    Args:
        data: the tensor.
        axis: a dimension, a list of them, or None for all. A negative one counts from the end.
        keepdims: whether the reduced dimensions stay, with an extent of 1.
    """
    rows, _ = rows_of("mean", data, axis)
    average = averages(lambda f: rows.reduce(sum, "sum", lambda *i: f(data(*i))), data.dtype, rows.count)
    return rows.result(lambda *row: average(row, rows.count), data.dtype, keepdims)


def _dispersion(name: str, finish: Callable[[Expr], Expr]) -> Callable[..., Tensor]:
    def apply(data: Tensor, axis: Any = None, keepdims: bool = False, unbiased: bool = False) -> Tensor:
        """Take the variance, or the standard deviation, over some dimensions.

        Args:
            data: the tensor.
            axis: a dimension, a list of them, or None for all. A negative one counts from the end.
            keepdims: whether the reduced dimensions stay, with an extent of 1.
            unbiased: whether the squares are divided by one less than their count.
        """
        rows, x = rows_of(name, data, axis)
        *_, squares = rows.moments(x)
        factor = cast(rows.count, squares.dtype) / cast(rows.count - 1, squares.dtype) if unbiased else 1
        return rows.result(lambda *row: finish(squares(*row) * factor), data.dtype, keepdims)

    return apply


variance, std = _dispersion("variance", lambda x: x), _dispersion("std", sqrt)


def norm(data: Tensor, axis: Any = None, keepdims: bool = False, p: float = 2) -> Tensor:
    """Take the root of the sum of |x| to the power `p`."""
    rows, x = rows_of("norm", data, axis)
    total = rows.reduce(sum, "sum", lambda *i: raised(abs(x(*i)), p))
    return rows.result(lambda *row: raised(total(*row), 1 / p), data.dtype, keepdims)
