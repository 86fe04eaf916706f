"""The simplifier and the prover, behind TVM's `arith.Analyzer`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.simplify import normalize, simplify, simplify_index
from tex.errors import ExpressionError
from tex.tir.axis import Range
from tex.tir.expr import TRUE, Expr, ExprLike, Index, Var, cast, convert
from tex.tir.node import rewrite, substitute


class ConstIntBound(NamedTuple):
    """The least and the greatest value of an integer."""

    min_value: int
    max_value: int


class Analyzer:
    """A simplifier and prover. It takes integers that read no tensor to be exact, as indices are."""

    def __init__(self) -> None:
        self._values: dict[Var, Expr] = {}
        self._ranges: dict[Var, Range] = {}
        self._constraints: list[Expr] = []

    def bind(self, var: Var, expr: ExprLike | Range) -> None:
        """Give a variable a value, or a range of them.

        Args:
            var: the variable.
            expr: its value, or a `Range` that holds it.
        """
        if not isinstance(var, Var):
            raise ExpressionError(
                f"only a variable can be bound, not {var!r}",
                fix="give a te.var, or the .var of an axis",
                kind="wrong-type",
            )
        if isinstance(expr, Range):
            self._ranges[var] = expr
        else:
            self._values[var] = cast(self._known(expr), var.dtype)

    @contextmanager
    def constraint_scope(self, constraint: ExprLike) -> Iterator[None]:
        """Take a condition for granted inside a `with` block.

        Args:
            constraint: the condition.
        """
        self._constraints.append(convert(constraint))
        try:
            yield
        finally:
            self._constraints.pop()

    def _known(self, expr: ExprLike) -> Expr:
        return substitute(convert(expr), self._values)

    def facts(self) -> Facts:
        facts = Facts()
        for var, (start, extent) in self._ranges.items():
            facts = facts.within(var, self._known(start), self._known(extent))
        for constraint in self._constraints:
            facts = facts.assuming(self._known(constraint))
        return facts

    def simplify(self, expr: ExprLike, steps: int = 2) -> Expr:
        """Bring an expression to its normal form.

        Args:
            expr: the expression.
            steps: accepted as in TVM, with no effect, as one step reaches that form.
        """
        x = self._known(expr)
        if x.dtype.kind == "int" and x.dtype.bits >= 32 and not x.reads:
            return cast(simplify_index(x, self.facts()), x.dtype)
        simpler = simplify(x, self.facts())
        return rewrite(simpler, lambda node: cast(node.value, node.dtype) if isinstance(node, Index) else node)

    rewrite_simplify = canonical_simplify = simplify

    def can_prove(self, expr: ExprLike, strength: int = 0) -> bool:
        """Say whether a condition is proved. One that is not may still be true.

        Args:
            expr: the condition.
        """
        return self.simplify(expr) is TRUE

    def can_prove_equal(self, lhs: ExprLike, rhs: ExprLike) -> bool:
        """Say whether two expressions are proved to be equal.

        Args:
            lhs: one expression.
            rhs: the other.
        """
        return self.simplify(lhs) is self.simplify(rhs) or self.can_prove(convert(lhs).equal(rhs))

    def const_int_bound(self, expr: ExprLike) -> ConstIntBound:
        """Find constant bounds, which may be wider than the true ones.

        Args:
            expr: an integer expression.
        """
        x, facts = self._known(expr), self.facts()
        if not x.dtype.is_integer:
            raise ExpressionError(
                f"`{x}` is {x.dtype}, and only integers have bounds",
                fix="ask for the bounds of an integer expression",
                kind="wrong-type",
            )
        return ConstIntBound(*(x.dtype.limits if x.reads else facts.interval(normalize(x, facts))))
