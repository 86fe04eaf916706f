"""The elements of a small tensor as expressions of the dimensions that vary.

    Shape(x) → Gather → Concat → Reshape(y, ·)    =>    reshape(y, [batch, past + 1, 12, 32])

As in folding.py, this follows the tensor's own rule, so no operator needs a second translation.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tex.arith.poly import integer
from tex.dtype import FLOAT32, FLOAT64, INT32, INT64
from tex.frontend.onnx.folding import Array
from tex.frontend.onnx.sizes import Size, as_hinted, assume, assumptions, size
from tex.te.tensor import ComputeOp, Tensor, producers_first, read_tensor
from tex.tir import expr as e
from tex.tir.expr import Expr, HintedSize
from tex.tir.indices import with_values
from tex.tir.node import rewrite, walk

_MOST_ELEMENTS = 64  # of a tensor, and the most terms of a reduction
_FINEST_FRACTION = 1024  # a scale with a larger denominator stands for some other number, as 0.7 does
_STEPS = e.Var | e.IntImm | e.Add | e.Sub | e.Mul | e.FloorDiv | e.FloorMod | e.Min | e.Max


class _NoFormula(Exception):
    pass


def dimensions_under(tensor: Tensor) -> list[HintedSize]:
    """List the dimensions that vary, in the shape and the rule of a tensor and of all that it is computed from."""
    ops = producers_first([tensor.op])
    parts = [x for op in ops for x in (*op.output(0).shape, *getattr(op, "expressions", ()))]
    found = {var for x in parts for var in x.variables if isinstance(var, HintedSize)}
    return sorted(found, key=lambda var: var.serial)


def formulas(tensor: Tensor, array_of: Callable[[Tensor], Array]) -> list[Expr] | None:
    """List the elements of a tensor that reads no input, if they are few. `array_of` computes one that never varies."""
    arrays: dict[Tensor, Array | None] = {}

    def element(x: Tensor, indices: Sequence[Size]) -> Expr:
        if not all(isinstance(i, int) and i >= 0 for i in indices):
            raise _NoFormula
        if not all(
            assume(i < extent, "an index is outside its tensor") for i, extent in zip(indices, x.shape, strict=True)
        ):
            raise _NoFormula
        if x not in arrays:
            arrays[x] = None if dimensions_under(x) else array_of(x)
        if (array := arrays[x]) is not None:
            return e.const(array[tuple(indices)].item(), x.dtype)
        if not isinstance(x.op, ComputeOp):
            raise _NoFormula
        place = {axis.var: integer(i) for axis, i in zip(x.op.axis, indices, strict=True)}
        return value(with_values(x.op.body[x.value_index], place))

    def value(x: Expr) -> Expr:
        match x:
            case e.ProducerLoad(_, indices):
                return element(read_tensor(x), [size(value(i)) for i in indices])
            case e.Select(condition, yes, no) if isinstance(known := value(condition), e.IntImm):
                return value(yes if known.value else no)
            case e.Reduce():
                return value(_unrolled(x))
        return assumptions().simplified(x.map(value) if x.reads else x)

    try:
        return [element(tensor, i) for i in _places(tensor.shape)]
    except _NoFormula:
        return None


def _places(extents: Sequence[Expr]) -> list[tuple[int, ...]]:
    shape = [size(x) for x in extents]
    if not all(isinstance(x, int) for x in shape) or math.prod(shape) > _MOST_ELEMENTS:
        raise _NoFormula
    return list(itertools.product(*map(range, shape)))


def _unrolled(reduction: e.Reduce) -> Expr:
    """Write out a reduction of integers. The order of a sum of floats is for a schedule to pick."""
    if len(reduction.source) > 1 or reduction.dtype.is_float or reduction.condition is not e.TRUE:
        raise _NoFormula
    terms = list(reduction.init)
    for point in _places([k.dom.extent for k in reduction.axis]):
        place = {k.var: k.dom.min + i for k, i in zip(reduction.axis, point, strict=True)}
        terms.append(with_values(reduction.source[0], place))
    total, *rest = terms or reduction.combiner.identity_element
    for term in rest:
        (total,) = reduction.combiner.combine([total], [term])
    return total


def as_size(formula: Expr) -> Size | None:
    """Read an element as an extent, or give None. A float counts if it is a whole number."""
    try:
        x = as_hinted(_whole(formula) if formula.dtype.is_float else rewrite(formula, _in_integers))
        result = size(rewrite(x, _floored) if isinstance(x, Expr) else x)
    except _NoFormula:
        return None
    return result if isinstance(result, int) or all(isinstance(part, _STEPS) for part in walk(result)) else None


def _floored(x: Expr) -> Expr:
    """Turn a division that truncates into one that rounds down, for the signs that it has at the hints."""
    if isinstance(x, e.Div | e.Mod) and x.dtype.is_integer and as_hinted(e.GT(x.b, e.ZERO)) is True:
        sign = e.ONE if as_hinted(e.GE(x.a, e.ZERO)) is True else integer(-1)
        return e.Mul((e.FloorDiv if isinstance(x, e.Div) else e.FloorMod)(e.Mul(x.a, sign), x.b), sign)
    return x


def _in_integers(x: Expr) -> Expr:
    """Replace a conversion to an integer by exact arithmetic."""
    if not isinstance(x, e.Cast) or x.dtype not in (INT32, INT64):
        return x
    if x.value.dtype.is_float:
        whole = _floored(e.Div(*_ratio(rewrite(x.value, _in_integers))))
    elif x.value.dtype in (INT32, INT64):
        whole = x.value
    else:
        return x
    _assume_within(whole, x.dtype.limits[1], x.dtype)
    return e.Index(x.dtype, whole)


def _assume_within(x: Expr, limit: int, dtype: object) -> None:
    bounds = e.And(e.LE(x, integer(limit)), e.GE(x, integer(-limit)))
    if not assume(bounds, f"the model works out a size in {dtype}, which is exact only up to {limit}"):
        raise _NoFormula


def _whole(x: Expr) -> Expr:
    numerator, denominator = _fraction(x)
    if denominator != 1:
        raise _NoFormula
    return numerator


def _ratio(x: Expr) -> tuple[Expr, Expr]:
    """Write a float as a ratio, but for the rounding of a last division, which never carries it past a whole number."""
    (a, b), (c, d) = (_fraction(x.a), _fraction(x.b)) if isinstance(x, e.Div) else (_fraction(x), (e.ONE, 1))
    _assume_within(a * d, 1 << np.finfo(str(x.dtype)).nmant + 1, x.dtype)
    return a * d, c * b


def _fraction(x: Expr) -> tuple[Expr, int]:
    """Write a float that takes no rounding as an integer over a power of two."""
    if x.dtype not in (FLOAT32, FLOAT64):
        raise _NoFormula
    top: Expr
    match x:
        case e.FloatImm(_, number) if abs(number) < 1 << 31:
            top, bottom = integer(number.as_integer_ratio()[0]), number.as_integer_ratio()[1]
        case e.Cast(_, source):
            top, bottom = _fraction(source) if source.dtype.is_float else (rewrite(source, _in_integers), 1)
        case e.Add(left, right) | e.Sub(left, right):
            (a, b), (c, d) = _fraction(left), _fraction(right)
            bottom = max(b, d)
            top = type(x)(a * (bottom // b), c * (bottom // d))
        case e.Mul(left, right):
            (a, b), (c, d) = _fraction(left), _fraction(right)
            top, bottom = a * c, b * d
        case e.Div(left, e.FloatImm(_, number)) if math.frexp(number)[0] == 0.5:
            top, bottom = _fraction(e.Mul(left, e.const(1 / number, x.dtype)))
        case e.Call(_, "floor", (operand,)):
            top, bottom = e.FloorDiv(*_ratio(operand)), 1
        case e.Call(_, "ceil", (operand,)):
            a, divisor = _ratio(operand)
            top, bottom = e.FloorDiv(a + divisor - 1, divisor), 1
        case _:
            raise _NoFormula
    if bottom > _FINEST_FRACTION:
        raise _NoFormula
    _assume_within(top, 1 << np.finfo(str(x.dtype)).nmant + 1, x.dtype)
    return top, bottom
