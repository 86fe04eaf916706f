"""Operators that move elements, or tell of shapes."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from tex.errors import ExpressionError
from tex.relay.expr import Attrs
from tex.relay.operator import Tensors, from_topi, operator, shape_of
from tex.relay.operators.arithmetic import check_dtypes
from tex.te.tensor import Tensor
from tex.topi.ops import indexing, joining, movement
from tex.topi.ops.elementwise import full
from tex.topi.ops.nn import blocked
from tex.topi.ops.operands import dimensions_of, several, whole_number


@operator("reshape")
def reshape(data: Tensor, newshape: Any, allowzero: bool = False) -> Tensor:
    """Give a tensor another shape, some of whose extents are codes that go through the old shape from the left.

    0 keeps an extent, and -1 is whatever makes the size right. -2 keeps all the rest. -3 joins two extents.
    -4 splits one into the two that follow it, of which one may be -1.
    """
    codes = deque(whole_number(x, "an extent of newshape", -4) for x in several(newshape))
    old = deque(shape_of(data))
    shape: list[int] = []

    def taken(count: int, items: deque[int]) -> list[int]:
        if len(items) < count:
            raise ExpressionError(
                f"the codes of {newshape} ask for extents that are not there",
                fix="write out the new extents as numbers",
                kind="bad-shape",
            )
        return [items.popleft() for _ in range(count)]

    while codes:
        match codes.popleft():
            case 0 if not allowzero:
                shape += taken(1, old)
            case -2:
                shape += taken(len(old), old)
            case -3:
                shape.append(math.prod(taken(2, old)))
            case -4:
                shape += _completed(taken(2, codes), *taken(1, old))
            case extent:
                shape.append(extent)
                taken(min(len(old), 1), old)
    return movement.reshape(data, _completed(shape, math.prod(shape_of(data))))


def _completed(shape: Sequence[int], size: int) -> list[int]:
    """Replace a -1 in a shape by the extent that gives it `size` elements."""
    if shape.count(-1) > 1:
        raise ExpressionError("only one extent can be -1", fix="write out all the others", kind="bad-shape")
    rest = math.prod(x for x in shape if x != -1)
    whole = [size // max(rest, 1) if x == -1 else x for x in shape]
    if math.prod(whole) != size:
        raise ExpressionError(
            f"{size} elements do not make the shape {list(shape)}",
            fix=f"choose extents whose product is {size}",
            kind="bad-shape",
        )
    return whole


@operator("reshape_like")
def reshape_like(
    data: Tensor,
    shape_like: Tensor,
    lhs_begin: int = 0,
    lhs_end: int | None = None,
    rhs_begin: int = 0,
    rhs_end: int | None = None,
) -> Tensor:
    shape = data.shape
    shape[lhs_begin:lhs_end] = shape_like.shape[rhs_begin:rhs_end]
    return movement.reshape(data, shape)


@operator("layout_transform")
def layout_transform(data: Tensor, src_layout: str, dst_layout: str) -> Tensor:
    return data if src_layout == dst_layout else blocked.layout_transform(data, src_layout, dst_layout)


@operator("broadcast_to_like")
def broadcast_to_like(data: Tensor, broadcast_type: Tensor) -> Tensor:
    return movement.broadcast_to(data, broadcast_type.shape)


@operator("reverse")
def reverse(data: Tensor, axis: int) -> Tensor:
    return movement.flip(data, axis)


@operator("strided_slice")
def strided_slice(
    data: Tensor, begin: Any, end: Any, strides: Any = None, axes: Any = None, slice_mode: str = "end"
) -> Tensor:
    return movement.strided_slice(data, begin, end, strides, axes, slice_mode)


@operator("slice_like")
def slice_like(data: Tensor, shape_like: Tensor, axes: Any = None) -> Tensor:
    chosen = list(range(min(data.ndim, shape_like.ndim))) if axes is None else dimensions_of(data, axes)
    ends = [shape_of(shape_like)[n] for n in dimensions_of(shape_like, chosen)]
    if any(end > shape_of(data)[n] for n, end in zip(chosen, ends, strict=True)):
        raise ExpressionError(
            "shape_like is larger than data",
            fix="leave the larger dimensions out of axes, or swap the operands",
            kind="bad-shape",
        )
    return movement.strided_slice(data, [0] * len(ends), ends, None, chosen)


@operator("concatenate")
def concatenate(data: Tensors, axis: int) -> Tensor:
    joined = joining.concatenate(data, axis)
    check_dtypes(*data)
    return joined


@operator("stack")
def stack(data: Tensors, axis: int) -> Tensor:
    joined = joining.stack(data, axis)
    check_dtypes(*data)
    return joined


def _sections(attrs: Attrs) -> int:
    cuts = attrs.indices_or_sections
    return len(cuts) + 1 if isinstance(cuts, tuple) else whole_number(cuts, "the number of sections")


@operator("split", results=_sections)
def split(data: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    return joining.split(data, indices_or_sections, axis)


@operator("trilu")
def trilu(data: Tensor, k: int, upper: bool = True) -> Tensor:
    return indexing.trilu(data, k, upper)


@operator("shape_of")
def extents(data: Tensor, dtype: str = "int32") -> Tensor:
    return joining.stack([full((), dtype, x) for x in shape_of(data)]) if data.ndim else full((0,), dtype, 0)


@operator("ndarray_size")
def ndarray_size(data: Tensor, dtype: str = "int32") -> Tensor:
    return full((), dtype, math.prod(shape_of(data)))


from_topi("broadcast_to", movement.broadcast_to)
from_topi("sliding_window", movement.sliding_window)
from_topi("gather", indexing.gather)
from_topi("sequence_mask", indexing.sequence_mask)
from_topi("transpose", movement.transpose, a="data")
from_topi("expand_dims", movement.expand_dims, a="data")
from_topi("squeeze", movement.squeeze, a="data")
from_topi("tile", joining.tile, a="data")
from_topi("repeat", joining.repeat, a="data")
from_topi("take", indexing.take, a="data")
from_topi("gather_nd", indexing.gather_nd, a="data")
