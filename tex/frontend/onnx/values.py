"""Every value of a model is a tensor of static shape. One that is known at import also carries its array."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tex.dtype import FLOAT32, HALVES, DType, as_dtype
from tex.errors import ExpressionError, TexError
from tex.te.tensor import PlaceholderOp, Tensor
from tex.tir.expr import Expr, const
from tex.tir.indices import as_shape
from tex.topi.operands import declare, get_const_tuple
from tex.topi.tag import BROADCAST

Array: TypeAlias = np.ndarray[Any, Any]


def unsupported(what: str, why: str = "", fix: str = "") -> TexError:
    """The refusal of a valid model."""
    return TexError(what, why=why, fix=fix, kind="not-supported")


def require(condition: object, what: str) -> None:
    """Refuse a node that ONNX does not allow."""
    if not condition:
        raise ExpressionError(what, kind="bad-shape")


class KnownOp(PlaceholderOp):
    """A constant of the graph."""

    def __init__(self, name: str, array: Array) -> None:
        super().__init__(name, as_shape(array.shape, name), as_dtype(array.dtype))
        self.array = array


def known(value: Any, name: str = "constant") -> Tensor:
    return KnownOp(name, np.asarray(value)).output(0)


def array_in(tensor: Tensor) -> Array | None:
    return tensor.op.array if isinstance(tensor.op, KnownOp) else None


def shape_of(tensor: Tensor) -> list[int]:
    return list(get_const_tuple(tensor.shape))


def filled(shape: Sequence[int], value: Any, dtype: object) -> Tensor:
    """One number everywhere, which takes no memory."""
    return known(np.broadcast_to(np.asarray(value).astype(str(dtype)).reshape(()), shape))


def settled(tensor: Tensor) -> Tensor:
    """A tensor with no elements is known, whatever it is computed from."""
    return filled(shape_of(tensor), 0, tensor.dtype) if 0 in shape_of(tensor) else tensor


def element(tensor: Tensor, *indices: Any) -> Expr:
    """The read of `tensor`, broadcast to where `indices` point; or a literal, if it is one number everywhere."""
    array, shape = array_in(tensor), shape_of(tensor)
    if array is not None and array.size and (array.size == 1 or not any(array.strides)):
        return const(array.flat[0].item(), tensor.dtype)
    own = indices[len(indices) - tensor.ndim :]
    return tensor(*(0 if extent == 1 else index for extent, index in zip(shape, own, strict=True)))


def number_in(tensor: Tensor) -> Expr:
    """The only element of a tensor, of any rank."""
    require(set(shape_of(tensor)) <= {1}, f"an operand must be one number, but it has shape {tensor.shape}")
    return element(tensor, *[0] * tensor.ndim)


def map_elements(name: str, rule: Callable[..., Any], *operands: Tensor) -> Tensor:
    """The tensor of `rule` on the operands' elements. Shapes meet as NumPy's do."""
    shape = np.broadcast_shapes(*(tuple(shape_of(x)) for x in operands))
    return declare(shape, lambda *i: rule(*(element(x, *i) for x in operands)), f"T_{name}", BROADCAST)


def converted(tensor: Tensor, dtype: DType) -> Tensor:
    if tensor.dtype is dtype:
        return tensor
    if (array := array_in(tensor)) is None:
        return map_elements("cast", lambda x: x.astype(dtype), tensor)
    with np.errstate(all="ignore"):
        return known(array.astype(str(dtype)), tensor.name)


def widened(x: Any) -> Any:
    """A tensor of halves as one of float32, and anything else as it is."""
    return converted(x, FLOAT32) if isinstance(x, Tensor) and x.dtype in HALVES else x


def in_single_precision(translator: Callable[..., Any]) -> Callable[..., Any]:
    """The operator, with halves widened on the way in and its first result narrowed again. Halves lose a long sum."""

    @functools.wraps(translator)
    def translate(*operands: Any, **attributes: Any) -> list[Tensor]:
        results = translator(*map(widened, operands), **attributes)
        first, *others = results if isinstance(results, list) else [results]
        return [converted(first, operands[0].dtype), *others]

    return translate
