"""From the terms of one statement to typed expressions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tex.dtype import DType
from tex.errors import ExpressionError, suggest
from tex.frontend.einstein import syntax as s, values
from tex.frontend.einstein.blend import BlendText, Packed, from_words, type_of
from tex.frontend.einstein.declarations import Declared, Opaque, read_dtype, word_shape
from tex.frontend.einstein.functions import FUNCTIONS, call_builtin
from tex.frontend.einstein.text import Spot
from tex.frontend.einstein.values import Value
from tex.tir.axis import IterVar
from tex.tir.expr import Const, Expr
from tex.tir.node import walk

_Meaning: TypeAlias = Value | Packed | DType | Opaque | None  # None for a string or a list, which their user reads


class Terms:
    """The meaning of each term of a statement whose tensors are known to exist. `reads` says where each read stands."""

    def __init__(
        self, statement: s.Statement, tensors: Mapping[str, Declared], axes: Mapping[str, IterVar], blend: BlendText
    ) -> None:
        self._tensors, self._axes, self._blend = tensors, axes, blend
        self._meanings: dict[s.Term, _Meaning] = {}
        self.reads: dict[Expr, s.Element] = {}
        for term in (x for root in statement.terms for x in walk(root) if isinstance(x, s.Term)):
            with term.at.blamed():
                self._meanings[term] = self._meaning(term)

    def operand(self, term: s.Term) -> Value | Packed:
        if (x := self._meanings[term]) is None or isinstance(x, DType | Opaque):
            raise term.at.error(f"{term.at} is not a value", "write a number, an axis or an element of a tensor")
        return x

    def number(self, term: s.Term) -> Value:
        return _as_number(self.operand(term), term.at)

    def call(self, function: s.Text, args: Sequence[Value | Packed], result: DType | Opaque | None) -> Expr | Packed:
        name = function.value
        if name in FUNCTIONS and not any(isinstance(x, Opaque) for x in (result, *map(type_of, args))):
            assert not isinstance(result, Opaque)
            return call_builtin(name, [_as_number(x, function.at) for x in args], result)
        if not self._blend.may_define(name):
            fix = f"{suggest(name, sorted(FUNCTIONS))}; or define it in the text of blend=".replace("?;", "?")
            raise function.at.error(f"unknown function {function.at}", fix)
        return self._blend.call(name, args, result or type_of(args[0]))

    def _meaning(self, term: s.Term) -> _Meaning:
        match term:
            case s.Number(_, value):
                return value
            case s.Axis(_, name):
                return self._axes[name].var
            case s.Element():
                return self._element(term)
            case s.Unary(_, symbol, operand):
                return values.unary(symbol, self.number(operand))
            case s.Binary(_, symbol, a, b):
                return values.binary(symbol, self.number(a), self.number(b))
            case s.When(_, chosen, conditions, otherwise, needs_all):
                tests = [values.truth(self._integer(x, "a condition", "compare it, as in x != 0")) for x in conditions]
                return values.chosen(self.number(chosen), tests, self.number(otherwise), needs_all)
            case s.Cast(_, operand, dtype):
                return values.converted(self.number(operand), self._numeric_dtype(dtype))
            case s.Constant(_, operand, dtype):
                return values.typed(self._constant(operand), None if dtype is None else self._numeric_dtype(dtype))
            case s.Call(_, function, args, dtype):
                return self.call(function, [*map(self.operand, args)], None if dtype is None else self._dtype(dtype))
            case s.Extent(_, axis):
                return self._axes[axis.name].dom.extent
            case s.Size(_, tensor, dimension):
                return self._size(tensor, dimension)
            case s.DTypeOf(_, owner):
                return self._tensors[owner].dtype if isinstance(owner, str) else type_of(self.operand(owner))
        return None

    def _element(self, element: s.Element) -> Expr | Packed:
        tensor, dtype, _ = self._tensors[element.tensor]
        fix = "convert it with .cast(`int32`) or .call(`floor`); between bare literals, divide with //"
        indices = [values.typed(self._integer(x, "an index", fix)) for x in element.indices] or [values.typed(0)]
        loads = [tensor(*indices, n) for count in word_shape(dtype) for n in range(count)] or [tensor(*indices)]
        for load in loads:
            self.reads.setdefault(load, element)
        return from_words(dtype, loads)

    def _integer(self, term: s.Term, role: str, fix: str) -> Value:
        if (dtype := values.dtype_of(x := self.number(term))).is_float:
            raise term.at.error(f"{role} must be an integer, but `{term.at}` is {dtype}", fix)
        return x

    def _constant(self, term: s.Term) -> Value:
        if isinstance(x := self.number(term), Expr) and not isinstance(x, Const):
            raise term.at.error(f"const needs a number, and `{term.at}` varies", "to convert a value, use .cast")
        return x

    def _size(self, tensor: str, dimension: int) -> int:
        if not -len(shape := self._tensors[tensor].shape) <= dimension < len(shape):
            raise ExpressionError(f"{tensor} has no such dimension", fix=f"count from 0 to {len(shape) - 1}")
        return int(shape[dimension])

    def _dtype(self, term: s.Term) -> DType | Opaque:
        if isinstance(term, s.Text):
            with term.at.blamed():
                return read_dtype(term.value, self._blend.has_text)
        if not isinstance(dtype := self._meanings[term], DType | Opaque):
            raise term.at.error(f"`{term.at}` is not a dtype", "write one such as `float32`, or x.dtype()")
        return dtype

    def _numeric_dtype(self, term: s.Term) -> DType:
        if isinstance(dtype := self._dtype(term), Opaque):
            fix = f"call a function that makes one, as in a.call(`make`, dtype=`{dtype}`)"
            raise term.at.error(f"nothing converts to {dtype}, which is opaque", fix)
        return dtype


def _as_number(x: Value | Packed, at: Spot) -> Value:
    if isinstance(x, Packed):
        raise at.error(f"`{at}` is {x.dtype}, which is opaque", "only store it, or pass it to a function with .call")
    return x
