"""How each stage responds when one tensor moves a little, as far as its structure shows.

    M[i]                             moves by  dM[i]
    S[i, j] - M[i]                   moves by -dM[i]
    E[i, j] = exp(S[i, j] - M[i])    moves by -dM[i] times itself
    L[i] = sum(E[i, j])              moves by -dM[i] times itself, as all its terms do
    E[i, j] / L[i]                   does not move

A step that no rule covers moves by an unknown of its own, which may still cancel. So "does not move" is a proof.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.simplify import simplify
from tex.te.tensor import ComputeOp, Tensor, read_tensor
from tex.tir import expr as e
from tex.tir.api.reduction import plain_reducer
from tex.tir.expr import Expr, ProducerLoad, Var
from tex.tir.indices import with_values
from tex.tir.node import Node, rewrite, walk
from tex.tir.queries.conditions import conjuncts

_LOGARITHMS = {"exp": Fraction(1), "exp2": Fraction(math.log(2)), "exp10": Fraction(math.log(10))}  # of each base
_INVERSES = {"log": "exp", "log2": "exp2", "log10": "exp10"}
_POWERS = {"sqrt": Fraction(1, 2), "rsqrt": Fraction(-1, 2), "fabs": Fraction(1)}
_MOST_PARTS = 32  # of a response, which keeps the analysis linear


class Term(NamedTuple):
    """`number`, times each factor to its power, times the change of `moved`."""

    moved: Expr
    factors: Mapping[Expr, int]
    number: Fraction

    def times(self, x: Expr, power: int) -> Term:
        factors, number, stack = dict(self.factors), self.number, [(x, power)]
        for _ in range(_MOST_PARTS):
            x, power = stack.pop()
            match x:
                case e.Const(_, value) if value and math.isfinite(value):
                    number *= Fraction(value) ** power
                case e.Mul(a, b) | e.Div(a, b) if x.dtype.is_float:
                    stack += [(a, power), (b, power if isinstance(x, e.Mul) else -power)]
                case _:
                    factors[x] = factors.get(x, 0) + power
            if not stack:
                break
        for x, power in stack:
            factors[x] = factors.get(x, 0) + power
        return Term(self.moved, {x: n for x, n in factors.items() if n}, number)


class Response(NamedTuple):
    """The change of a value: the sum of the `terms`, and that times the value itself if it `is_relative`."""

    terms: tuple[Term, ...] = ()
    is_relative: bool = False

    @staticmethod
    def unknown(x: Expr) -> Response:
        return Response((Term(x, {}, Fraction(1)),))

    @staticmethod
    def sum_of(terms: Iterable[Term], is_relative: bool) -> Response:
        alike: dict[object, Term] = {}
        for term in terms:
            key = id(term.moved), frozenset((id(x), n) for x, n in term.factors.items())
            alike[key] = term._replace(number=term.number + alike[key].number) if key in alike else term
        return Response(tuple(x for x in alike.values() if x.number), is_relative)

    @property
    def parts(self) -> list[Expr]:
        return [x for term in self.terms for x in (term.moved, *term.factors)]

    def mentions(self, variables: Iterable[Var]) -> bool:
        return any(var in x.variables for var in variables for x in self.parts)

    def plus(self, other: Response) -> Response:
        return Response.sum_of(self.terms + other.terms, self.is_relative if self.terms else other.is_relative)

    def scaled(self, number: Fraction | int) -> Response:
        return Response.sum_of((x._replace(number=x.number * number) for x in self.terms), self.is_relative)

    def times(self, x: Expr, power: int = 1) -> Response:
        return self._replace(terms=tuple(term.times(x, power) for term in self.terms))

    def relative(self, value: Expr) -> Response:
        return self if self.is_relative else self.times(value, -1)._replace(is_relative=True)

    def absolute(self, value: Expr) -> Response:
        return self.times(value)._replace(is_relative=False) if self.is_relative else self

    def is_like(self, other: Response) -> bool:
        return not self.plus(other.scaled(-1)).terms and (self.is_relative == other.is_relative or not self.terms)

    def map(self, f: Callable[[Expr], Expr]) -> Response:
        def mapped(term: Term) -> Term:
            new = Term(f(term.moved), {}, term.number)
            for x, power in term.factors.items():
                new = new.times(f(x), power)
            return new

        return Response.sum_of(map(mapped, self.terms), self.is_relative)

    def given(self, condition: Expr) -> Response:
        """Write an axis for the data that it equals, as `s` for `Segment[e]` where `Segment[e] == s`."""
        pairs = (pair for x in conjuncts(condition) if isinstance(x, e.EQ) for pair in ((x.a, x.b), (x.b, x.a)))
        return self.renamed({_bare(a): b for a, b in pairs if a.reads and a.dtype.is_integer and not b.reads})

    def renamed(self, names: Mapping[Node, Expr]) -> Response:
        return self.map(lambda x: rewrite(x, lambda y: names.get(y, y))) if names else self


STILL = Response()


def _bare(index: Expr) -> Expr:
    return _bare(index.value) if isinstance(index, e.Cast | e.Index) else index


class Responses:
    """The responses to a move of `origin`, of the tensors that have been `add`ed. All others are taken as constants."""

    def __init__(self, origin: Tensor) -> None:
        self._moving: dict[Tensor, tuple[list[Var], Response]] = {}
        self.divides_by_a_multiplier = False  # which may be 0 where all values are finite
        own = [Var("i", x.dtype) for x in origin.shape]
        self.add(origin, own, Response.unknown(origin(*own)))

    def __contains__(self, x: Tensor) -> bool:
        return x in self._moving

    def add(self, x: Tensor, indices: list[Var], response: Response) -> None:
        if response.terms:
            self._moving[x] = indices, response

    def of_stage(self, op: ComputeOp, part: int) -> Response | None:
        """Find the response of an element of a stage. That of a reduction is known only if its terms share it."""
        facts = Facts().within_axes(op.root_axes)
        if (whole := op.reduction) is None:
            return self.of(op.body[part], facts)
        if len(whole.source) > 1 or (kind := plain_reducer(whole.combiner)) not in (e.Add, e.Max, e.Min):
            return None
        response = self.of(whole.source[0], facts).given(whole.condition)
        if response.mentions(axis.var for axis in whole.axis) or (
            kind is e.Add and response.terms and not response.is_relative
        ):
            return None
        start = whole.init[0] if whole.init else whole.combiner.identity_element[0]
        return _shared(response, start, self.of(start, facts))

    def of(self, root: Expr, facts: Facts) -> Response:
        found: dict[int, Response] = {}
        for node in walk(root, lambda x: not x.reads or not x.dtype.is_float):  # type: ignore[attr-defined]
            assert isinstance(node, Expr)
            operands = [found.get(id(x), STILL) for x in node.children]
            if isinstance(node, ProducerLoad):
                found[id(node)] = self._of_read(node, facts)
            elif any(x.terms for x in operands):
                response = self._of_step(node, operands)
                is_unknown = response is None or len(response.parts) > _MOST_PARTS
                found[id(node)] = Response.unknown(node) if response is None or is_unknown else response
        return found.get(id(root), STILL).map(lambda x: simplify(x, facts))

    def _of_read(self, read: ProducerLoad, facts: Facts) -> Response:
        if read_tensor(read) not in self._moving:
            return STILL
        own, response = self._moving[read_tensor(read)]
        values = dict(zip(own, read.indices, strict=True))
        return response.map(lambda x: simplify(with_values(x, values), facts))

    def _of_step(self, node: Expr, operands: list[Response]) -> Response | None:
        first, last = operands[0], operands[-1]
        match node:
            case e.Cast():
                return first
            case e.Add() | e.Sub() if not any(x.is_relative and x.terms for x in operands):
                return first.plus(last.scaled(-1 if isinstance(node, e.Sub) else 1))
            case e.Add() | e.Sub():
                return first if first.is_like(last) else None
            case e.Mul(a, b) | e.Div(a, b):
                power = 1 if isinstance(node, e.Mul) else -1
                if not last.terms:
                    return first if first.is_relative else first.times(b, power)
                if not first.terms and power == 1:
                    return last if last.is_relative else last.times(a)
                multipliers = operands if power == 1 else [first]
                self.divides_by_a_multiplier |= any(x.terms and not x.is_relative for x in multipliers)
                return first.relative(a).plus(last.relative(b).scaled(power))
            case e.Max(a, b) | e.Min(a, b):
                return _shared(first, b, last) or _shared(last, a, first)
            case e.Select(condition, a, b):
                return _shared(operands[1].given(condition), b, last) or _shared(last, a, operands[1])
            case e.Call(_, name, (a, *_)) if type(node) is e.Call:
                if name in _LOGARITHMS:
                    return first.absolute(a).scaled(_LOGARITHMS[name])._replace(is_relative=True)
                if name in _INVERSES:
                    return first.relative(a).scaled(1 / _LOGARITHMS[_INVERSES[name]])._replace(is_relative=False)
                if (exponent := _exponent(node)) is not None:
                    self.divides_by_a_multiplier |= exponent > 0 and not first.is_relative
                    return first.relative(a).scaled(exponent)
        return None


def _exponent(call: e.Call) -> Fraction | None:
    if call.name == "pow" and isinstance(power := call.args[1], e.Const) and math.isfinite(power.value):
        return Fraction(power.value)
    return _POWERS.get(call.name)


def _shared(response: Response, other: Expr, of_other: Response) -> Response | None:
    """Return the response of one choice if it is that of the other too: 0 stays 0 when scaled, and ∞ when shifted."""
    is_neutral = isinstance(other, e.Const) and (math.isinf(other.value) or (response.is_relative and not other.value))
    return response if is_neutral or response.is_like(of_other) else None
