"""Every value of a model is a tensor of static shape. One that is known at import also carries its array."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tex.dtype import FLOAT32, HALVES, DType, as_dtype
from tex.errors import ExpressionError, TexError
from tex.frontend.onnx.folding import Array, evaluated, holder
from tex.graph.model.patterns import ConstantFolder
from tex.te.declare import compute
from tex.te.tensor import PlaceholderOp, Tensor, producers_first
from tex.tir.expr import Expr, const
from tex.tir.indices import as_shape
from tex.topi.ops.operands import get_const_tuple
from tex.topi.tag import BROADCAST


def unsupported(
    what: str, why: str = "", fix: str = "export the model without that; docs/onnx.md says what tex takes"
) -> TexError:
    """The refusal of a valid model."""
    return TexError(what, why=why, fix=fix, kind="not-supported")


def require(condition: object, what: str) -> None:
    """Refuse a node that ONNX does not allow."""
    if not condition:
        raise ExpressionError(
            what, fix="check shapes=, and test the model with onnx.checker.check_model", kind="bad-shape"
        )


class KnownOp(PlaceholderOp):
    """A constant of the graph. The array of a bfloat16 has its values, as float32."""

    def __init__(self, name: str, array: Array, dtype: DType) -> None:
        super().__init__(name, as_shape(array.shape, name), dtype)
        self.array = array


def known(value: Any, name: str = "constant", dtype: DType | None = None) -> Tensor:
    """Make a constant tensor. Its `dtype` must hold the values as they are."""
    array = np.asarray(value, dtype and holder(dtype))
    return KnownOp(name, array, dtype or as_dtype(array.dtype)).output(0)


def array_in(tensor: Tensor) -> Array | None:
    return tensor.op.array if isinstance(tensor.op, KnownOp) else None


def shape_of(tensor: Tensor) -> list[int]:
    return list(get_const_tuple(tensor.shape))


def constants_under(tensors: Sequence[Tensor]) -> dict[Tensor, Array]:
    """The known tensors that these are computed from."""
    return {op.output(0): op.array for op in producers_first(x.op for x in tensors) if isinstance(op, KnownOp)}


def folded(tensor: Tensor) -> Tensor:
    """Make a tensor of known operands a known one, if that is quick. Otherwise compiling the graph computes it."""
    array = evaluated(tensor, constants_under([tensor])) if array_in(tensor) is None else None
    return tensor if array is None else known(array, tensor.name, tensor.dtype)


def static(operand: Tensor, role: str) -> Array:
    """The array of an operand that must be known at import. If need be, it is compiled now."""
    sources = (op for op in producers_first([operand.op]) if isinstance(op, PlaceholderOp))
    if inputs := [op.name for op in sources if not isinstance(op, KnownOp)]:
        raise unsupported(
            f"its operand {role!r} must be known at import",
            why=f"it depends on the values of {', '.join(inputs)}",
            fix=f"pass constants={{{', '.join(f'{name!r}: ...' for name in inputs)}}}",
        )
    if (array := array_in(folded(operand))) is not None:
        return array
    (result,) = ConstantFolder(constants_under([operand]))([operand])
    return np.asarray(result, holder(operand.dtype))


def filled(shape: Sequence[int], value: Any, dtype: DType) -> Tensor:
    """Make a tensor that is one number everywhere, and takes no memory."""
    return known(np.broadcast_to(np.asarray(value, holder(dtype)).reshape(()), shape), dtype=dtype)


def settled(tensor: Tensor) -> Tensor:
    """Make a tensor known if it has no elements, whatever it is computed from."""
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


def map_elements(name: str, rule: Callable[..., Expr], *operands: Tensor) -> Tensor:
    """The tensor of `rule` on the operands' elements. Shapes meet as NumPy's do."""
    shape = np.broadcast_shapes(*(tuple(shape_of(x)) for x in operands))
    return compute(shape, lambda *i: rule(*(element(x, *i) for x in operands)), f"T_{name}", BROADCAST)


def converted(tensor: Tensor, dtype: DType) -> Tensor:
    if tensor.dtype is dtype:
        return tensor
    result = map_elements("cast", lambda x: x.astype(dtype), tensor)
    return result if array_in(tensor) is None else folded(result)


def widened(x: Any) -> Any:
    """Convert a tensor of halves to float32, and leave anything else as it is."""
    return converted(x, FLOAT32) if isinstance(x, Tensor) and x.dtype in HALVES else x


def in_single_precision(translator: Callable[..., Any]) -> Callable[..., Any]:
    """Widen the halves of an operator that is several of topi's. They are narrowed again as they leave the node."""

    @functools.wraps(translator)
    def translate(*operands: Any, **attributes: Any) -> Any:
        return translator(*map(widened, operands), **attributes)

    return translate
