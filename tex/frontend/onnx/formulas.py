"""The elements of a small tensor as expressions of the dimensions that vary.

    Shape(x) → Gather → Concat → Reshape(y, ·)    =>    reshape(y, [batch, past + 1, 12, 32])

As in folding.py, this follows the tensor's own rule, so no operator needs a second translation.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tex.arith.poly import integer
from tex.arith.simplify import simplify, simplify_index
from tex.dtype import BOOL, FLOAT32, FLOAT64, INT32, INT64
from tex.frontend.onnx.folding import Array
from tex.frontend.onnx.sizes import Size, as_hinted, as_usual, assume, assumptions, size
from tex.te.tensor import ComputeOp, Tensor, producers_first, read_tensor
from tex.tir import expr as e
from tex.tir.expr import Expr, HintedSize, Var
from tex.tir.indices import with_values
from tex.tir.node import rewrite, walk
from tex.tir.queries.conditions import INDEX_STEPS, is_inside

_MOST_ELEMENTS = 64  # of a tensor, and the most terms of a reduction
_FINEST_FRACTION = 1024  # a scale with a larger denominator stands for some other number, as 0.7 does
_STEPS = INDEX_STEPS | e.Var | e.IntImm | e.Compare | e.And | e.Or | e.Not | e.Cast


class _NoFormula(Exception):
    pass


def dimensions_under(tensor: Tensor) -> list[HintedSize]:
    """List the dimensions that vary, in the shape and the rule of a tensor and of all that it is computed from."""
    ops = producers_first([tensor.op])
    parts = [x for op in ops for x in (*op.output(0).shape, *getattr(op, "expressions", ()))]
    found = {var for x in parts for var in x.variables if isinstance(var, HintedSize)}
    return sorted(found, key=lambda var: var.serial)


def progression(table: Array) -> Callable[..., Any] | None:
    """Find the formula of a table's indices that gives its integers, if they rise evenly along each dimension."""
    first = int(table.flat[0])
    steps = [int(table.take(min(1, extent - 1), n).flat[0]) - first for n, extent in enumerate(table.shape)]

    def evenly(*i: Any) -> Any:
        return sum((index * step for index, step in zip(i, steps, strict=True)), first)

    return evenly if np.all(evenly(*np.indices(table.shape, sparse=True)) == table) else None


class Formulas:
    """Reads tensors that depend on no input. `array_of` computes one that never varies.

    An index may have the variables of some `loops`, which run from 0 to their extents.
    """

    def __init__(self, array_of: Callable[[Tensor], Array], loops: Mapping[Var, Expr] | None = None) -> None:
        self._array_of, self._arrays = array_of, dict[Tensor, Array | None]()
        self._facts = assumptions().facts.within_extents(loops or {})

    def of(self, tensor: Tensor, places: Iterable[Sequence[Size]] | None = None) -> list[Expr] | None:
        """List the elements at some places, or else all if they are few. None means that one has no formula."""
        try:
            return [self._element(tensor, [*map(e.convert, i)]) for i in places or _places(tensor.shape)]
        except _NoFormula:
            return None

    def _simplified(self, x: Expr) -> Expr:
        return simplify(assumptions().simplified(x), self._facts)

    def _element(self, x: Tensor, indices: Sequence[Expr]) -> Expr:
        indices, inside = [simplify_index(i, self._facts) for i in indices], is_inside(indices, x.shape)
        if self._simplified(inside) is not e.TRUE:
            has_loops = not inside.variables.isdisjoint(self._facts.loops)
            if has_loops or not assume(inside, "an index is outside its tensor"):
                raise _NoFormula
        if x not in self._arrays:
            self._arrays[x] = None if dimensions_under(x) else self._array_of(x)
        if (array := self._arrays[x]) is not None:
            if all(isinstance(i, e.IntImm) for i in indices):
                return e.const(array[tuple(map(int, indices))].item(), x.dtype)
            if x.dtype in (INT32, INT64) and (evenly := progression(array)):
                return self._simplified(e.Index(x.dtype, e.convert(evenly(*indices))))
        elif isinstance(x.op, ComputeOp):
            place = {axis.var: i for axis, i in zip(x.op.axis, indices, strict=True)}
            return self._value(with_values(x.op.body[x.value_index], place))
        raise _NoFormula

    def _value(self, x: Expr) -> Expr:
        match x:
            case e.ProducerLoad(_, indices):
                return self._element(read_tensor(x), [*map(self._value, indices)])
            case e.Select(condition, yes, no) if isinstance(known := self._value(condition), e.IntImm):
                return self._value(yes if known.value else no)
            case e.Reduce():
                return self._value(_unrolled(x))
        return self._simplified(x.map(self._value) if x.reads else x)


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
        x = rewrite(_whole(formula) if formula.dtype.is_float else rewrite(formula, _in_integers), _for_usual_signs)
    except _NoFormula:
        return None
    if not all(isinstance(part, _STEPS) and part.dtype in (BOOL, INT32, INT64) for part in walk(x)):
        return None
    return as_hinted(x) if x.dtype is BOOL else size(x)


def _for_usual_signs(x: Expr) -> Expr:
    """Drop what exporters write for the negative numbers that no size is. A division then rounds down."""
    if isinstance(x, e.Div | e.Mod) and as_usual(e.GT(x.b, e.ZERO)) is as_usual(e.GE(x.a, e.ZERO)) is e.TRUE:
        return (e.FloorDiv if isinstance(x, e.Div) else e.FloorMod)(x.a, x.b)
    return as_usual(x)


def _in_integers(x: Expr) -> Expr:
    """Replace a conversion to an integer by exact arithmetic."""
    if not isinstance(x, e.Cast) or x.dtype not in (INT32, INT64):
        return x
    if x.value.dtype.is_float:
        whole: Expr = e.Div(*_ratio(rewrite(x.value, _in_integers)))
    elif x.value.dtype in (INT32, INT64):
        whole = x.value
    else:
        return x
    if x.dtype is INT32:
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
