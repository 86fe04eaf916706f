"""The elements of a small tensor from those of its inputs, with no compiler, so that a model's shapes are known.

    Shape(x) → Gather → Concat → Reshape(y, ·)    =>    reshape(y, [1, 128, 12, 32])

This evaluates the tensor's own rule, for all indices at once. It takes only the steps whose bits are defined: not the
functions of the math library, nor sums of floats, whose order a schedule picks. Those are left to compiled code.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from tex.dtype import BFLOAT16, DType
from tex.te.tensor import ComputeOp, Tensor, producers_first, read_tensor
from tex.tir import expr as e
from tex.tir.expr import Expr, Var
from tex.tir.node import walk
from tex.tir.queries.conditions import evaluated_children

Array: TypeAlias = np.ndarray[Any, Any]

_MOST_ELEMENTS = 1 << 20  # beyond which compiling is quicker
_MOST_TERMS = 64  # of a reduction

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(np, name) for name in ("fabs", "floor", "ceil", "trunc", "rint", "sqrt", "fmod")
}
_OPERATIONS: dict[type, Callable[[Any, Any], Any]] = {  # whose own `evaluate` takes no arrays
    e.Div: lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    e.Mod: np.fmod,
    e.FloorDiv: np.floor_divide,
    e.FloorMod: np.mod,
    e.Min: lambda a, b: np.where((b < a) | (b != b), b, a),
    e.Max: lambda a, b: np.where((b > a) | (b != b), b, a),
    e.ShiftLeft: np.left_shift,
    e.ShiftRight: np.right_shift,
}


class _NeedsCompiler(Exception):
    pass


def holder(dtype: DType) -> str:
    """The type of NumPy's that holds these values. It has no bfloat16."""
    return "float32" if dtype is BFLOAT16 else str(dtype)


def evaluated(tensor: Tensor, arrays: Mapping[Tensor, Array]) -> Array | None:
    """Compute a tensor from the `arrays` of its placeholders. None means that it is left to compiled code."""
    found = dict(arrays)
    try:
        with np.errstate(all="ignore"):
            for op in (op for op in producers_first([tensor.op]) if isinstance(op, ComputeOp)):
                found |= zip(op.outputs, _outputs(op, found), strict=True)
    except _NeedsCompiler:
        return None
    return found[tensor]


def _outputs(op: ComputeOp, arrays: Mapping[Tensor, Array]) -> list[Array]:
    shape = tuple(map(int, op.shape))
    if math.prod(shape) > _MOST_ELEMENTS:
        raise _NeedsCompiler
    at: dict[Var, Any] = {x.var: i for x, i in zip(op.axis, np.indices(shape, "int32", sparse=True), strict=True)}
    parts = [_value(x, at, arrays) for x in op.body] if op.reduction is None else _reduced(op.reduction, at, arrays)
    return [np.broadcast_to(x, shape) for x in parts]


def _reduced(reduction: e.Reduce, at: Mapping[Var, Any], arrays: Mapping[Tensor, Array]) -> list[Array]:
    combiner, ranges = (
        reduction.combiner,
        [range(int(k.dom.min), int(k.dom.min + k.dom.extent)) for k in reduction.axis],
    )
    if any(x.dtype.is_float for x in reduction.source) or math.prod(map(len, ranges)) > _MOST_TERMS:
        raise _NeedsCompiler
    updates = zip(combiner.combine(combiner.lhs, reduction.source), combiner.lhs, strict=True)
    steps = [e.Select(reduction.condition, new, old) for new, old in updates]
    totals = [_value(x, at, arrays) for x in reduction.init or combiner.identity_element]
    variables = [*(k.var for k in reduction.axis), *combiner.lhs]
    for point in itertools.product(*ranges):
        here = {**at, **dict(zip(variables, [*point, *totals], strict=True))}
        totals = [_value(x, here, arrays) for x in steps]
    return totals


def _value(root: Expr, at: Mapping[Var, Any], arrays: Mapping[Tensor, Array]) -> Array:
    """Evaluate a rule. Both sides of a choice are worked out, so each node also tells where it `strays` outside."""
    values: dict[int, Array] = {}
    strays: dict[int, Any] = {}

    for x in walk(root):
        assert isinstance(x, Expr)
        operands, outside = [values[id(child)] for child in x.children], np.False_
        if isinstance(x, e.ProducerLoad):
            value, outside = _read(arrays[read_tensor(x)], operands)
        else:
            value = at[x] if isinstance(x, Var) else _step(x, *operands)
        for child, condition in evaluated_children(x):
            if np.any(strays[id(child)]):
                outside = outside | strays[id(child)] & _holds(condition, values)
        values[id(x)], strays[id(x)] = np.asarray(value).astype(holder(x.dtype), copy=False), outside
    if np.any(strays[id(root)]):  # which the compiled read reports
        raise _NeedsCompiler
    return values[id(root)]


def _holds(condition: Expr, values: Mapping[int, Array]) -> Any:
    """Evaluate a guard, which is true, or a node that has its value, or the opposite of one."""
    if id(condition) not in values and isinstance(condition, e.Not):
        return ~values[id(condition.a)]
    return values.get(id(condition), np.True_)


def _read(array: Array, indices: list[Array]) -> tuple[Any, Any]:
    """Read the elements at these indices, and tell where there are none."""
    if not array.size:
        return 0, np.True_
    inside, outside = [], np.False_
    for index, extent in zip(indices, array.shape, strict=True):
        inside.append(index.clip(0, extent - 1))
        outside = outside | (inside[-1] != index) if np.any(inside[-1] != index) else outside
    return array[tuple(inside)], outside


def _step(x: Expr, *operands: Array) -> Any:
    match x:
        case e.Const(_, value):
            return np.array(value, holder(x.dtype))
        case e.Select():
            return np.where(*operands)
        case _ if x.dtype is BFLOAT16:
            raise _NeedsCompiler
        case e.Cast(dtype, source) if dtype.is_integer and source.dtype.is_float:
            return _saturated(operands[0].astype("float64"), dtype)
        case e.Cast() | e.Index():
            return operands[0]
        case e.Not():
            return ~operands[0]
        case e.Binary():
            return _OPERATIONS.get(type(x), type(x).evaluate)(*operands)
        case e.Call(_, name) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*operands)
    raise _NeedsCompiler


def _saturated(x: Array, dtype: DType) -> Any:
    """Convert floats to integers as `DType.saturate` does."""
    low, high = dtype.limits
    whole = np.where(np.isnan(x), 0, np.maximum(x, float(low))).astype(str(dtype))
    return np.where(x >= float(high), np.array(high, str(dtype)), whole)
