"""Writing slices at indices that are data."""

from __future__ import annotations

import math
from typing import Any

from tex.dtype import INT32
from tex.errors import ExpressionError
from tex.te.autodiff.rules import with_gradient
from tex.te.declare import compute
from tex.te.stops import stop_gradient
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import if_then_else, isnan
from tex.tir.expr import ONE, ZERO, Expr, const
from tex.topi.ops.elementwise import converted
from tex.topi.ops.indexing import from_start
from tex.topi.ops.kernels import combine_rows
from tex.topi.ops.movement import reshape
from tex.topi.ops.operands import (
    check_choice,
    check_shape,
    check_tensor,
    clamp,
    dimension_of,
    ravel_index,
    unravel_index,
    whole_number,
)
from tex.topi.tag import INJECTIVE


def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, mode: str) -> Tensor:
    """Copy a tensor, with some of its slices replaced by updates, or combined with them.

    Args:
        data: the tensor.
        indices: integers. `indices[:, *i]` are the first indices of the slice that `updates[*i]` goes to.
        updates: a slice for each of those.
        mode: "update", in which the last of equal indices wins; or "add", "mul", "min" or "max".
    """
    for x in data, indices:
        check_tensor("scatter_nd", x)
    check_choice("mode", mode, ["update", "add", "mul", "min", "max"])
    depth = whole_number(indices.shape[dimension_of(indices, 0)], f"the first extent of {indices.name}", 0)
    if depth > data.ndim:
        what = f"{indices.name} {indices.shape} has too many indices for {data.name} {data.shape}"
        raise ExpressionError(what, fix=f"make the first extent of the indices at most {data.ndim}", kind="bad-shape")
    outer, inner, listed = data.shape[:depth], data.shape[depth:], indices.shape[1:]
    check_shape("scatter_nd", updates, [*listed, *inner])
    rows, columns, count = (math.prod(x, start=ONE) for x in (outer, inner, listed))
    numbers = compute(outer, lambda *i: ravel_index(i, outer), data.name, INJECTIVE)  # whose reads are tested

    def target(u: Expr) -> Expr:
        return numbers(
            *(from_start(indices(n, *unravel_index(u, listed)), outer[n], "scatter_nd") for n in range(depth))
        )

    targets = compute((count,), target, "T_scatter_targets", INJECTIVE)
    old, new = reshape(data, [rows, columns]), reshape(converted(updates, data.dtype), [count, columns])
    if mode == "mul":
        return reshape(_multiplied(old, targets, new), data.shape)
    return reshape((combine_rows if mode == "add" else _chosen)(old, targets, new, mode), data.shape)


def _multiplied(old: Tensor, targets: Tensor, new: Tensor) -> Tensor:
    """Multiply rows. A factor's gradient is the product of the others, for which zeros are counted apart."""

    def backward(_: list[Tensor], heads: list[Tensor]) -> list[Tensor]:
        (head,), ones = heads, compute(old.shape, lambda i, c: const(1, old.dtype), "T_scatter_ones")
        factors = compute(new.shape, lambda u, c: if_then_else(new[u, c].equal(0), 1, new[u, c]), "T_scatter_factors")
        is_zero = compute(new.shape, lambda u, c: new[u, c].equal(0).astype(INT32), "T_scatter_is_zero")
        zeros = combine_rows(compute(old.shape, lambda i, c: ZERO, "T_scatter_zeros"), targets, is_zero, "add")
        rest = _multiplied(ones, targets, factors)

        def of_old(i: Expr, c: Expr) -> Expr:
            return if_then_else(zeros[i, c].equal(0), head[i, c] * rest[i, c], 0)

        def of_new(u: Expr, c: Expr) -> Expr:
            i = targets[u]
            others = old[i, c] * (rest[i, c] / factors[u, c])
            return if_then_else(zeros[i, c].equal(is_zero[u, c]), head[i, c] * others, 0)

        return [compute(old.shape, of_old, f"{old.name}.grad"), compute(new.shape, of_new, f"{new.name}.grad")]

    return with_gradient("scatter_nd", [old, new], [combine_rows(old, targets, new, "mul")], backward)[0]


def _chosen(old: Tensor, targets: Tensor, new: Tensor, mode: str) -> Tensor:
    """Find the update that wins at each place, and then gather it.

    So the winner is the same in whatever order threads run, and it alone gets a gradient.
    """
    (rows, columns), count = old.shape, new.shape[0]
    extremes = None if mode == "update" else stop_gradient(combine_rows(old, targets, new, mode))

    def is_extreme(x: Expr, *place: Any) -> Any:
        return extremes is not None and (x.equal(extremes(*place)) | isnan(x))

    def claim(u: Expr, c: Expr) -> Expr:
        """Rank an update: the last is the highest, or else the first that is extreme. -1 loses to the old value."""
        return u if extremes is None else if_then_else(is_extreme(new[u, c], targets[u], c), count - 1 - u, -1)

    def element(i: Expr, c: Expr) -> Expr:
        best = winners[i, 0 if extremes is None else c]
        u = clamp(best if extremes is None else count - 1 - best, 0, count - 1)
        return if_then_else((best < 0) | (count < 1) | is_extreme(old[i, c], i, c), old[i, c], new[u, c])

    width = 1 if extremes is None else columns
    claims = compute((count, width), claim, "T_scatter_claims")
    unclaimed = compute((rows, width), lambda i, c: -ONE.astype(claims.dtype), "T_scatter_unclaimed")
    winners = combine_rows(unclaimed, targets, claims, "max")
    return compute(old.shape, element, "T_scatter_nd", INJECTIVE)
