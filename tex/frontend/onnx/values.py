"""Every value of a model is a tensor. One that is known at import carries its array, or has a rule that reads nothing.

An extent is an int or an expression, as in sizes.py.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tex.dtype import FLOAT32, HALVES, DType, as_dtype
from tex.errors import ExpressionError, TexError
from tex.frontend.onnx.folding import Array, evaluated, holder
from tex.frontend.onnx.formulas import Formulas, as_size, dimensions_under
from tex.frontend.onnx.sizes import Size, are_equal, assume, size
from tex.graph.model.patterns import ConstantFolder
from tex.te.declare import compute
from tex.te.tensor import ComputeOp, PlaceholderOp, Tensor, producers_first
from tex.tir.api.intrinsics import choose
from tex.tir.expr import Const, Expr, HintedSize, Var, const
from tex.tir.indices import as_shape
from tex.tir.node import find
from tex.topi.ops.operands import ravel_index
from tex.topi.tag import BROADCAST


def unsupported(
    what: str, why: str = "", fix: str = "export the model without that; docs/onnx.md says what tex takes"
) -> TexError:
    """The refusal of a valid model."""
    return TexError(what, why=why, fix=fix, kind="not-supported")


def require(condition: object, what: str) -> None:
    """Refuse a node that ONNX does not allow. A condition on the dimensions that vary is left for the call to check."""
    if not assume(condition, what):
        raise ExpressionError(
            what, fix="check shapes=, and test the model with onnx.checker.check_model", kind="bad-shape"
        )


def needs_fixing(what: str, dimensions: Iterable[HintedSize]) -> TexError:
    """The refusal of what works only for sizes that are known at import."""
    names = dict.fromkeys(x.name for x in dimensions)
    fix = f"pass shapes={{{', '.join(f'{name!r}: ...' for name in names)}}}"
    return unsupported(what, why=f"it depends on {' and '.join(names)}, which may vary", fix=fix)


def fixed(extents: Iterable[Size], role: str) -> list[int]:
    """Give the numbers of extents that must not vary."""
    sizes = [size(x) for x in extents]
    if dimensions := [var for x in sizes if isinstance(x, Expr) for var in find(x, HintedSize)]:
        raise needs_fixing(f"{role} must be known at import", dimensions)
    return sizes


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


def is_known(tensor: Tensor) -> bool:
    """Whether a tensor is an array, or a formula of its indices and of the dimensions that vary."""
    return isinstance(tensor.op, KnownOp) or (isinstance(tensor.op, ComputeOp) and not tensor.op.input_tensors)


def shape_of(tensor: Tensor) -> list[Size]:
    return [size(x) for x in tensor.shape]


def is_static(shape: Iterable[Size]) -> bool:
    return all(isinstance(x, int) for x in shape)


def constants_under(tensors: Sequence[Tensor]) -> dict[Tensor, Array]:
    """The known tensors that these are computed from."""
    return {op.output(0): op.array for op in producers_first(x.op for x in tensors) if isinstance(op, KnownOp)}


def tabled(elements: Sequence[Expr], shape: Sequence[int], name: str) -> Tensor:
    """Make a known tensor of some formulas, in row-major order."""
    table = compute(shape, lambda *i: choose(ravel_index(i, shape), elements), name)
    return table if dimensions_under(table) else folded(table)


def folded(tensor: Tensor) -> Tensor:
    """Make a tensor of known operands a known one, if that is quick. Otherwise compiling the graph computes it."""
    if array_in(tensor) is not None:
        return tensor
    if dimensions_under(tensor):
        elements = Formulas(_computed).of(tensor)
        return tabled(elements, shape_of(tensor), tensor.name) if elements else tensor
    array = evaluated(tensor, constants_under([tensor]))
    return tensor if array is None else known(array, tensor.name, tensor.dtype)


def _computed(tensor: Tensor) -> Array:
    if (array := array_in(folded(tensor))) is not None:
        return array
    (result,) = ConstantFolder(constants_under([tensor]))([tensor])
    return np.asarray(result, holder(tensor.dtype))


def inputs_under(tensor: Tensor) -> list[str]:
    """Name the inputs whose values a tensor is computed from."""
    ops = producers_first([tensor.op])
    return [op.name for op in ops if isinstance(op, PlaceholderOp) and not isinstance(op, KnownOp)]


def _check_reads_no_input(operand: Tensor, role: str) -> None:
    if inputs := inputs_under(operand):
        raise unsupported(
            f"its operand {role!r} must be known at import",
            why=f"it depends on the values of {', '.join(inputs)}",
            fix=f"pass constants={{{', '.join(f'{name!r}: ...' for name in inputs)}}}",
        )


def static(operand: Tensor, role: str) -> Array:
    """The array of an operand that must be known at import. If need be, it is compiled now."""
    _check_reads_no_input(operand, role)
    if dimensions := dimensions_under(operand := folded(operand)):
        raise needs_fixing(f"its operand {role!r} must be known at import", dimensions)
    return _computed(operand)


def sizes_in(operand: Tensor, role: str) -> list[Any]:
    """The elements of an operand that may depend on the dimensions that vary, but on no data."""
    _check_reads_no_input(operand, role)
    if not (dimensions := dimensions_under(operand)):
        return list(_computed(operand).ravel().tolist())
    elements = Formulas(_computed).of(operand)
    sizes = [x.value if isinstance(x, Const) else as_size(x) for x in elements or ()]
    if elements is None or any(x is None for x in sizes):
        raise needs_fixing(f"tex finds no formula in whole numbers for its operand {role!r}", dimensions)
    return sizes


def formulas_at(
    operand: Tensor, role: str, places: Iterable[Sequence[Size]], loops: Mapping[Var, Expr]
) -> list[Expr] | None:
    """Some elements of an operand that depends on no data, at indices that have the variables of some loops."""
    _check_reads_no_input(operand, role)
    return Formulas(_computed, loops).of(operand, places)


def filled(shape: Sequence[Size], value: Any, dtype: DType) -> Tensor:
    """Make a tensor that is one number everywhere, and takes no memory."""
    number, shape = np.asarray(value, holder(dtype)).reshape(()), [size(x) for x in shape]
    if is_static(shape):
        return known(np.broadcast_to(number, shape), dtype=dtype)
    return compute(shape, lambda *_: const(number.item(), dtype), "T_full", BROADCAST)


def settled(tensor: Tensor) -> Tensor:
    """Give a tensor's extents their normal form. One that has no elements is known, whatever it is computed from."""
    if 0 in (shape := shape_of(tensor)):
        return filled(shape, 0, tensor.dtype)
    return tensor if shape == list(tensor.shape) else compute(shape, lambda *i: tensor(*i), tensor.name, BROADCAST)


def element(tensor: Tensor, *indices: Any) -> Expr:
    """The read of `tensor`, broadcast to where `indices` point; or its formula, if that is the same everywhere."""
    array, shape, op = array_in(tensor), shape_of(tensor), tensor.op
    if array is not None and array.size and (array.size == 1 or not any(array.strides)):
        return const(array.flat[0].item(), tensor.dtype)
    if isinstance(op, ComputeOp) and is_known(tensor):
        rule = op.body[tensor.value_index]
        if all(isinstance(var, HintedSize) for var in rule.variables) and op.reduction is None:
            return rule
    own = indices[len(indices) - tensor.ndim :]
    return tensor(*(0 if extent == 1 else index for extent, index in zip(shape, own, strict=True)))


def number_in(tensor: Tensor) -> Expr:
    """The only element of a tensor, of any rank."""
    what = f"an operand must be one number, but it has shape {tensor.shape}"
    require(are_equal(shape_of(tensor), [1] * tensor.ndim), what)
    return element(tensor, *[0] * tensor.ndim)


def broadcast_shape(*shapes: Sequence[Size]) -> list[Size]:
    """Find where shapes meet, as NumPy does. Only an extent that is always 1 is repeated, and the others must agree."""
    whole: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for n, extent in enumerate(shape, -len(shape)):
            if whole[n] == 1:
                whole[n] = extent
            elif extent != 1 and extent is not whole[n]:
                require(whole[n] == extent, f"the shapes {' and '.join(str([*x]) for x in shapes)} do not fit together")
    return [size(x) for x in whole]


def map_elements(name: str, rule: Callable[..., Expr], *operands: Tensor) -> Tensor:
    """The tensor of `rule` on the operands' elements. Shapes meet as NumPy's do."""
    shape = broadcast_shape(*map(shape_of, operands))
    return compute(shape, lambda *i: rule(*(element(x, *i) for x in operands)), f"T_{name}", BROADCAST)


def converted(tensor: Tensor, dtype: DType) -> Tensor:
    if tensor.dtype is dtype:
        return tensor
    result = map_elements("cast", lambda x: x.astype(dtype), tensor)
    return folded(result) if is_known(tensor) else result


def widened(x: Any) -> Any:
    """Convert a tensor of halves to float32, and leave anything else as it is."""
    return converted(x, FLOAT32) if isinstance(x, Tensor) and x.dtype in HALVES else x


def in_single_precision(translator: Callable[..., Any]) -> Callable[..., Any]:
    """Widen the halves of an operator that is several of topi's. They are narrowed again as they leave the node."""

    @functools.wraps(translator)
    def translate(*operands: Any, **attributes: Any) -> Any:
        return translator(*map(widened, operands), **attributes)

    return translate
