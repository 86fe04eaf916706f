"""Layers that bring values to a mean of 0 and a variance of 1, and then scale by `gamma` and shift by `beta`.

Halves take the steps in float32. `gamma` and `beta` may be None.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tex.errors import ExpressionError
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import all, power, rsqrt, sqrt
from tex.tir.api.reduction import max, sum
from tex.tir.expr import ONE, Expr, cast
from tex.topi.ops.elementwise import identity
from tex.topi.ops.operands import (
    RESHAPE,
    check_shape,
    dimension_of,
    dimensions_of,
    real_number,
    replaced,
    share,
    whole_number,
    working_type,
)
from tex.topi.ops.statistics import Rows, Rule, rows_of, square
from tex.topi.tag import ELEMWISE, INJECTIVE


def _rows_of(name: str, data: Tensor, axis: Any) -> tuple[Rows, Rule]:
    working_type(name, data)
    if not dimensions_of(data, axis):
        raise ExpressionError(
            f"{name} needs at least one axis to normalize over", fix="give one, as in axis=[-1]", kind="bad-shape"
        )
    return rows_of(name, data, axis)


def _scaled(rows: Rows, x: Rule, variance: Rule, epsilon: Any) -> Rule:
    """Divide `x` by its row's deviation."""
    scale = rows.each("scale", lambda *row: rsqrt(variance(*row) + cast(epsilon, variance(*row).dtype)))
    return lambda *i: x(*i) * rows.broadcast(scale)(*i)


def _standardized(rows: Rows, x: Rule, epsilon: Any) -> Rule:
    _, distance, variance = rows.moments(x)
    return _scaled(rows, distance, variance, epsilon)


def _affine(
    name: str,
    data: Tensor,
    x: Rule,
    gamma: Tensor | None,
    beta: Tensor | None,
    along: Sequence[int],
    fix: str = RESHAPE,
) -> Tensor:
    """Declare `x * gamma + beta`, in the shape and type of `data`. The two have its dimensions in `along`."""
    for given in gamma, beta:
        if given is not None:
            check_shape(name, given, [data.shape[n] for n in along], fix)

    def element(*i: Expr) -> Expr:
        value, own = x(*i), [i[n] for n in along]
        value = value if gamma is None else value * gamma(*own).astype(value.dtype)
        return (value if beta is None else value + beta(*own).astype(value.dtype)).astype(data.dtype)

    return compute(data.shape, element, f"T_{name}", INJECTIVE)


def layer_norm(data: Tensor, gamma: Tensor | None, beta: Tensor | None, axis: Any, epsilon: Any = 1e-5) -> Tensor:
    """Bring the values along some dimensions to a mean of 0 and a variance of 1, and then scale and shift them.

    Args:
        data: a tensor of floats.
        gamma: the factors of the result, with the dimensions in `axis`; or None.
        beta: what is added to the result, in the same shape; or None.
        axis: the dimension to normalize over, or a list of them.
        epsilon: what is added to the variance before its root is taken.
    """
    rows, x = _rows_of("layer_norm", data, axis)
    return _affine("layer_norm", data, _standardized(rows, x, epsilon), gamma, beta, rows.reduced)


def rms_norm(data: Tensor, weight: Tensor | None, axis: Any, epsilon: Any = 1e-5) -> Tensor:
    """Divide the values along some dimensions by the root of their mean square, and then scale them.

    Args:
        data: a tensor of floats.
        weight: the factors of the result, with the dimensions in `axis`; or None.
        axis: the dimension to normalize over, or a list of them.
        epsilon: what is added to the mean square before its root is taken.
    """
    rows, x = _rows_of("rms_norm", data, axis)
    squares = rows.mean("square", lambda *i: square(x(*i)))
    return _affine("rms_norm", data, _scaled(rows, x, squares, epsilon), weight, None, rows.reduced)


def instance_norm(
    data: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    axis: Any,
    epsilon: Any = 1e-5,
    *,
    channel_axis: int | None = None,
) -> Tensor:
    """Normalize as `layer_norm` does, which is all that TVM 0.19 does, or with weights for each channel.

    Args:
        data: a tensor of floats.
        gamma: the factors of the result, with the dimensions in `axis`; or None.
        beta: what is added to the result, in the same shape; or None.
        axis: the dimension to normalize over, or a list of them.
        epsilon: what is added to the variance before its root is taken.
        channel_axis: the dimension of the channels, if `gamma` and `beta` have a value for each channel.
    """
    rows, x = _rows_of("instance_norm", data, axis)
    along = rows.reduced if channel_axis is None else [dimension_of(data, channel_axis)]
    fix = "give channel_axis= if it has a value for each channel" if channel_axis is None else RESHAPE
    return _affine("instance_norm", data, _standardized(rows, x, epsilon), gamma, beta, along, fix)


def group_norm(
    data: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    num_groups: int,
    channel_axis: int,
    axes: Any,
    epsilon: Any = 1e-5,
) -> Tensor:
    """Normalize each group of channels, and then scale and shift each channel.

    Args:
        data: a tensor of floats.
        gamma: a vector with each channel's factor, or None.
        beta: a vector with what is added to each channel, or None.
        num_groups: the number of groups.
        channel_axis: the dimension of the channels.
        axes: the other dimensions to normalize over.
        epsilon: what is added to the variance before its root is taken.
    """
    dtype, groups = working_type("group_norm", data), whole_number(num_groups, "num_groups")
    c, others = dimension_of(data, channel_axis), dimensions_of(data, axes)
    if c in others:
        raise ExpressionError(
            f"the axes of group_norm, {axes!r}, must leave out the channels",
            fix="list only the directions, as in axes=[2, 3]",
            kind="bad-shape",
        )
    size = share(data.shape[c], groups, f"the {data.shape[c]} channels of {data.name} do not make {groups} groups")
    reduced = [c + 1, *(n + 1 if n > c else n for n in others)]
    rows = Rows("group_norm", replaced(data.shape, c, ONE * groups, size), reduced)

    def grouped(*i: Expr) -> Expr:
        return data(*i[:c], i[c] * size + i[c + 1], *i[c + 2 :]).astype(dtype)

    x = _standardized(rows, grouped, epsilon)
    return _affine("group_norm", data, lambda *i: x(*replaced(i, c, i[c] // size, i[c] % size)), gamma, beta, [c])


def batch_norm(
    data: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    moving_mean: Tensor,
    moving_var: Tensor,
    axis: int | None = None,
    epsilon: Any = None,
    center: bool | None = None,
    scale: bool | None = None,
    training: bool | None = None,
    momentum: float | None = None,
) -> list[Tensor]:
    """Normalize each channel, and return the result with the new moving mean and variance.

    Args:
        data: a tensor of floats.
        gamma: a vector with each channel's factor, or None.
        beta: a vector with what is added to each channel, or None.
        moving_mean: a vector with each channel's mean so far.
        moving_var: likewise its variance.
        axis: the dimension of the channels, by default 1.
        epsilon: what is added to the variance before its root is taken, by default 1e-5.
        center: whether to add `beta`, as by default.
        scale: whether to multiply by `gamma`, as by default.
        training: whether to use the mean and the variance of this batch, rather than the moving ones.
        momentum: how much of the way the moving ones go towards those in training, by default 0.1.
    """
    dtype, c = working_type("batch_norm", data), dimension_of(data, 1 if axis is None else axis)
    rows, x = _rows_of("batch_norm", data, [n for n in range(data.ndim) if n != c])
    rate = 0.1 if momentum is None else real_number(momentum, "the momentum")
    if not 0 <= rate <= 1:
        raise ExpressionError(f"the momentum must be from 0 to 1, not {rate}", fix="give a share, such as 0.1")
    moving = moving_mean, moving_var
    for given in moving:
        check_shape("batch_norm", given, [data.shape[c]])

    def from_moving_mean(*i: Expr) -> Expr:
        return x(*i) - moving_mean(i[c]).astype(dtype)

    mean, distance, variance = rows.moments(x) if training else (moving_mean, from_moving_mean, moving_var)

    def moved(old: Tensor, new: Rule) -> Tensor:
        def element(i: Expr) -> Expr:
            return (old(i).astype(dtype) * (1 - rate) + new(i) * rate).astype(old.dtype)

        return compute(old.shape, element, f"{old.name}_moved", ELEMWISE) if training else identity(old)

    gamma, beta = gamma if scale or scale is None else None, beta if center or center is None else None
    normalized = _scaled(rows, distance, lambda i: variance(i).astype(dtype), 1e-5 if epsilon is None else epsilon)
    return [_affine("batch_norm", data, normalized, gamma, beta, [c]), *map(moved, moving, (mean, variance))]


def l2_normalize(data: Tensor, eps: Any, axis: Any = None) -> Tensor:
    """Compute x / sqrt(max(sum(x²), eps)), over `axis` as in `topi.sum`."""
    dtype = working_type("l2_normalize", data)
    rows, x = rows_of("l2_normalize", data, axis)
    squares = rows.reduce(sum, "sum", lambda *i: square(x(*i)))
    length = rows.broadcast(rows.each("length", lambda *row: sqrt(max(squares(*row), cast(eps, dtype)))))
    return _affine("l2_normalize", data, lambda *i: x(*i) / length(*i), None, None, [])


def lrn(data: Tensor, size: int, axis: int = 1, alpha: Any = 1e-4, beta: Any = 0.75, bias: Any = 2) -> Tensor:
    """Normalize the local response: x / (bias + alpha × the mean square of its neighbours) ^ beta.

    Args:
        data: a tensor of floats.
        size: the number of neighbours, itself included.
        axis: the dimension along which they lie.
        alpha: the factor of their mean square.
        beta: the exponent.
        bias: what is added before the power is taken.
    """
    dtype, c, size = working_type("lrn", data), dimension_of(data, axis), whole_number(size, "the size of lrn")
    k = reduce_axis((0, size), "k")

    def squares(*i: Expr) -> Expr:
        near = i[c] + k - size // 2
        return sum(
            square(data(*replaced(i, c, near)).astype(dtype)), axis=k, where=all(near >= 0, near < data.shape[c])
        )

    def element(*i: Expr) -> Expr:
        return (data(*i) / power(bias + total(*i) * alpha / size, beta)).astype(data.dtype)

    total = compute(data.shape, squares, "T_lrn_sum")
    return compute(data.shape, element, "T_lrn", ELEMWISE)
