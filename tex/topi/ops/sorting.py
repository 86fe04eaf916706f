"""Sorting, by a merge sort in which every step of every row can run in parallel.

An element becomes one *word* of 64 bits: an integer that has its order, above its position. So all words differ, and
equal elements keep their order. Elements of 64 bits are sorted twice, by their low half and then by their high half.

The words of a short run are put in order by counting, for each, those that are less. Then runs are merged in pairs.
A merge is cut into pieces that need nothing from each other, as each finds by a binary search where it starts.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tex.arith.poly import Poly
from tex.dtype import FLOAT32, INT32, INT64, DType, as_dtype
from tex.errors import ExpressionError
from tex.te.declare import compute, reduce_axis
from tex.te.declared_by import adapts_to_sizes
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import ceildiv, if_then_else, isnan, max_value, min_value, reinterpret
from tex.tir.api.reduction import max, min, sum
from tex.tir.expr import ONE, ZERO, Expr, cast, const
from tex.tir.indices import as_index
from tex.tir.tracing import is_known
from tex.topi.ops.kernels import RUN, merge_runs
from tex.topi.ops.operands import (
    check_choice,
    check_not_negative,
    check_shape,
    check_tensor,
    clamp,
    dimension_of,
    ravel_index,
    replaced,
    unravel_index,
)
from tex.topi.tag import INJECTIVE

Rule = Callable[[Expr, Expr], Expr]  # of a row and a place in it

_FEWEST_IN_GROUP = 3  # for groups to be worth two sorts
_UNKNOWN_ROW = 16384  # the length that a symbolic one is taken for
_LONGEST_ROW = 1 << 30  # whose positions, with those of its padding, fit in half a word


class _Keys(NamedTuple):
    """Rows of int32 or int64, to be put in rising order."""

    rows: Expr
    length: Expr
    key: Rule

    @property
    def dtype(self) -> DType:
        return self.key(ZERO, ZERO).dtype

    def padded(self, row: Expr, position: Expr) -> Expr:
        """Read a key. Past the end they are the largest, so that those positions come last."""
        is_inside, least, most = position < self.length, min_value(self.dtype), max_value(self.dtype)
        if not position.reads:
            return if_then_else(is_inside, self.key(row, position), most)
        gathered = self.key(row, clamp(position, 0, self.length - 1))  # under a condition, it would branch in each lane
        return max(gathered, if_then_else(is_inside, least, most))


def _as_key(x: Expr) -> Expr:
    """Map a number to an integer of the same order. NaN is the largest, and the two zeros are equal."""
    dtype = INT64 if x.dtype.bits > 32 else INT32
    if not x.dtype.is_float:
        return x.astype(dtype) ^ min_value(dtype) if x.dtype.kind == "uint" and x.dtype.bits >= 32 else x.astype(dtype)
    bits = reinterpret(dtype, x if dtype is INT64 else x.astype(FLOAT32))
    return if_then_else(isnan(x), max_value(dtype), if_then_else(bits < 0, -(bits & max_value(dtype)), bits))


def _keys_of(data: Tensor, n: int, is_ascend: Any) -> _Keys:
    others = replaced(data.shape, n)
    if data.dtype.lanes > 1:
        raise ExpressionError(
            f"cannot sort {data.name}, as vectors of {data.dtype} have no order",
            fix="sort a tensor of a scalar dtype",
            kind="wrong-type",
        )
    check_not_negative(_LONGEST_ROW - data.shape[n], f"cannot sort the rows of {data.name}, which are longer than 2³⁰")

    def key(row: Expr, position: Expr) -> Expr:
        place = unravel_index(row, others)
        own = _as_key(data(*place[:n], position, *place[n:]))
        return own if is_ascend else ~own

    return _Keys(math.prod(others, start=ONE), data.shape[n], key)


def _sorted_by(rows: Expr, length: Expr, wanted: Expr, key: Rule, tag: Rule) -> Rule:
    """Sort by keys of 32 bits, and then by distinct tags that are not negative. Return the first `wanted` tags."""
    known = Poly.of(length).value
    run = RUN if known is None or known > RUN else builtins.max(known, 1)
    count = ceildiv(length, run) if run < RUN or known == RUN else ceildiv(length, 2 * run) * 2
    levels = builtins.sum((if_then_else(count > 1 << level, 1, 0) for level in range(26)), ZERO)
    k = reduce_axis((0, run), "k")

    def word(row: Expr, i: Expr, j: Expr) -> Expr:
        own = key(row, i * run + j).astype(INT64) << 32 | tag(row, i * run + j).astype(INT64)
        return if_then_else(i * run + j < length, own, max_value(INT64) - (run - j))

    def rank(row: Expr, i: Expr, j: Expr) -> Expr:
        return sum((words[row, i, k] < words[row, i, j]).astype(INT64), axis=k)

    words = compute((rows, count, run), word, "T_sort_words")
    merged = merge_runs(words, compute(words.shape, rank, "T_sort_ranks"), levels, wanted)
    return lambda row, i: merged[levels % 2, row, i].astype(INT32)


def _in_order(keys: _Keys, count: Expr, wanted: Expr, position: Rule) -> Rule:
    """Sort `count` positions of each row by their keys, as far as the first `wanted`."""
    if keys.dtype is INT32:
        return _sorted_by(keys.rows, count, wanted, lambda row, i: keys.padded(row, position(row, i)), position)

    def low(row: Expr, i: Expr) -> Expr:
        return keys.padded(row, position(row, i)).astype(INT32) ^ min_value(INT32)

    by_low = _sorted_by(keys.rows, count, count, low, position)
    by_high = _sorted_by(
        keys.rows, count, wanted, lambda row, i: keys.padded(row, by_low(row, i)) >> 32, lambda row, i: i
    )
    return lambda row, i: by_low(row, clamp(by_high(row, i), 0, count - 1))


def _order(keys: _Keys, k: Expr) -> Tensor:
    """Sort as far as the first `k` positions.

    Deal a row out into groups, and call the position that comes first in each its leader. The first `k` lie in the
    groups of the first `k` leaders. So for n elements, two quick passes and two sorts of √(n k) are enough.
    """
    length, wanted = Poly.of(keys.length).value, Poly.of(k).value
    size = 0 if not wanted else math.isqrt(_UNKNOWN_ROW // wanted if length is None else length // wanted)
    known = if_then_else(keys.length <= _LONGEST_ROW, min(k, keys.length), 0)
    shape = keys.rows, known  # for which a call refuses a row that is too short or too long
    if size < _FEWEST_IN_GROUP:
        return compute(shape, _in_order(keys, keys.length, k, lambda row, i: i), "T_sort_order", INJECTIVE)
    size = 1 << round(math.log2(size))  # which is quick to divide by
    count, j = max(ceildiv(keys.length, size), k), reduce_axis((0, size), "j")

    def leader(row: Expr, i: Expr) -> Expr:
        return min(if_then_else(keys.padded(row, j * count + i).equal(least[row, i]), j, size), axis=j)

    least = compute((keys.rows, count), lambda row, i: min(keys.padded(row, j * count + i), axis=j), "T_topk_least")
    leaders = compute(least.shape, leader, "T_topk_leaders")
    first = _in_order(keys, count, k, lambda row, i: leaders[row, i] * count + i)
    groups = compute((keys.rows, k), lambda row, i: first(row, i) % count, "T_topk_groups")
    order = _in_order(keys, k * size, k, lambda row, i: i % size * count + groups[row, i // size])
    return compute(shape, order, "T_topk_order", INJECTIVE)


def _results(data: Tensor, n: int, order: Tensor, count: Expr, dtype: object, name: str) -> tuple[Tensor, Tensor]:
    """Declare the first `count` elements of each row in that order, and their positions."""

    def position(*i: Expr) -> Expr:
        return order(ravel_index(replaced(i, n), replaced(data.shape, n)), i[n])

    def element(*i: Expr) -> Expr:
        return data(*replaced(i, n, clamp(position(*i), 0, data.shape[n] - 1)))  # which then needs no test

    if (own := as_dtype(dtype)).is_integer:
        what = f"{name} cannot give the positions in a row of {data.shape[n]} as {own}"
        check_not_negative(const(builtins.min(own.limits[1], 2**30)) + 1 - data.shape[n], what)
    shape = replaced(data.shape, n, count)
    positions = compute(shape, lambda *i: cast(position(*i), own), f"T_{name}_positions", INJECTIVE)
    return compute(shape, element, f"T_{name}", INJECTIVE), positions


@adapts_to_sizes
def sort(data: Tensor, axis: int = -1, is_ascend: Any = 1) -> Tensor:
    """Sort along a dimension. NaN counts as the largest number.

    Args:
        data: the tensor.
        axis: the dimension to sort along.
        is_ascend: whether the least element comes first.
    """
    check_tensor("sort", data)
    n = dimension_of(data, axis)
    return _results(data, n, _order(_keys_of(data, n, is_ascend), data.shape[n]), data.shape[n], INT32, "sort")[0]


@adapts_to_sizes
def argsort(
    data: Tensor, valid_count: Tensor | None = None, axis: int = -1, is_ascend: Any = 1, dtype: object = "float32"
) -> Tensor:
    """List the positions of the elements in sorted order. Equal ones keep their order, and NaN counts as the largest.

    Args:
        data: the tensor.
        valid_count: a vector with a number for each row. Only so many elements are sorted, and the rest stay last.
        axis: the dimension to sort along.
        is_ascend: whether the least element comes first.
        dtype: the type of the positions.
    """
    check_tensor("argsort", data)
    keys = whole = _keys_of(data, n := dimension_of(data, axis), is_ascend)
    if valid_count is not None:
        check_shape("argsort", valid_count, [keys.rows])
        last = max_value(keys.dtype)
        as_index(valid_count[ZERO], "each valid_count")
        keys = keys._replace(key=lambda row, i: if_then_else(i < valid_count[row], whole.key(row, i), last))
    return _results(data, n, _order(keys, keys.length), data.shape[n], dtype, "argsort")[1]


@adapts_to_sizes
def topk(
    data: Tensor, k: Any = 1, axis: int = -1, ret_type: str = "both", is_ascend: Any = False, dtype: object = "int64"
) -> Any:
    """Take the largest elements along a dimension, in order. Of equal ones the first wins, and NaN is the largest.

    Args:
        data: the tensor.
        k: how many to take, which may be symbolic. A constant below 1 means all.
        axis: the dimension to take them from.
        ret_type: "values", "indices", or "both" for a list of the two.
        is_ascend: whether to take the least elements instead.
        dtype: the type of the indices.
    """
    check_tensor("topk", data)
    check_choice("ret_type", ret_type, ["both", "values", "indices"])
    keys = _keys_of(data, n := dimension_of(data, axis), is_ascend)
    if isinstance(k, Tensor):
        what = f"the k of topk is the extent of its result, so it cannot be read from {k.name}"
        raise ExpressionError(what, fix="give a number or a te.var", kind="bad-shape")
    count = as_index(k, "the k of topk")
    count = keys.length if is_known(Poly.of(count).expr() < 1) else count
    check_not_negative(keys.length - count, f"topk cannot take {k} of the {keys.length} elements of a row")
    values, indices = _results(data, n, _order(keys, count), count, dtype, "topk")
    return {"both": [values, indices], "values": values, "indices": indices}[ret_type]
