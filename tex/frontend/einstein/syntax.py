"""The syntax tree. Its terms are nodes, so `walk` visits a sum of thousands of them without recursion."""

from __future__ import annotations

from typing import NamedTuple

from tex.frontend.einstein.text import Spot
from tex.tir.node import Node


class Term(Node):
    at: Spot


class Number(Term):
    """A bare literal, or arithmetic between such."""

    value: int | float


class Axis(Term):
    name: str


class Element(Term):
    tensor: str
    indices: tuple[Term, ...]


class Unary(Term):
    symbol: str
    operand: Term


class Binary(Term):
    symbol: str
    a: Term
    b: Term


class When(Term):
    value: Term
    conditions: tuple[Term, ...]
    otherwise: Term
    needs_all: bool


class Cast(Term):
    value: Term
    dtype: Term


class Constant(Term):
    value: Term
    dtype: Term | None


class Call(Term):
    function: Text
    args: tuple[Term, ...]
    dtype: Term | None


class Extent(Term):
    """`K.val()`."""

    axis: Axis


class Size(Term):
    """`t.val(d)`."""

    tensor: str
    dimension: int


class Text(Term):
    """The name of a dtype or of a function."""

    value: str


class DTypeOf(Term):
    """`x.dtype()`, of a term or of the tensor of that name."""

    owner: Term | str


class Several(Term):
    """A list in brackets, which only some methods take."""

    items: tuple[Term, ...]


class Range(NamedTuple):
    axis: Axis
    extent: int


class Statement(NamedTuple):
    """`target sign value where ranges`. The `sign` has no `!`, and that of a scatter ends in a dot.

    In `f(init, extra...)=!`, the sign is `=` and the `fold` is that call.
    """

    target: Element
    sign: str
    fold: Call | None
    value: Term
    ranges: tuple[Range, ...]

    @property
    def scatters(self) -> bool:
        return self.sign.endswith(".")

    @property
    def terms(self) -> list[Term]:
        """All that it evaluates."""
        return [*([self.target] if self.scatters else ()), *(self.fold.args if self.fold else ()), self.value]
