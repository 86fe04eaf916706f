"""What is known at one place in a program, and what can be proved from it.

Proofs err towards "unknown": False from `is_nonnegative` does not mean that the value can be negative.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import NamedTuple, TypeVar

from tex.arith.poly import Poly, rank
from tex.tir import expr as e
from tex.tir.axis import IterVar
from tex.tir.expr import Expr, Var
from tex.tir.node import walk
from tex.tir.queries.conditions import conjuncts, is_index_comparison

V = TypeVar("V", bound=Var)
Interval = tuple[int, int]  # both ends included

UNBOUNDED = 1 << 30  # a limit beyond this comes from a type's width, not from the program

_PROOF_DEPTH = 8
_PIECEWISE = e.FloorDiv, e.FloorMod, e.Min, e.Max
_OPPOSITE: dict[type[Expr], type[e.Compare]] = {e.LT: e.GE, e.LE: e.GT, e.GT: e.LE, e.GE: e.LT, e.EQ: e.NE, e.NE: e.EQ}


class LoopRange(NamedTuple):
    first: Poly
    last: Poly
    depth: int


def opposite(condition: Expr) -> Expr:
    """Negate a condition, into a comparison where that is the same thing. (With floats NaN fails both.)"""
    if is_index_comparison(condition):
        return _OPPOSITE[type(condition)](*condition.fields())
    return e.negate(condition)


def slack(comparison: Expr) -> Poly | None:
    """Turn an inequality of indices into the polynomial that is at least 0 exactly when it holds."""
    if not isinstance(comparison, e.LT | e.LE | e.GT | e.GE) or not is_index_comparison(comparison):
        return None
    difference = Poly.of(comparison.a) - Poly.of(comparison.b)
    return (difference if isinstance(comparison, e.GT | e.GE) else -difference) - isinstance(comparison, e.LT | e.GT)


def _compares_indices(condition: Expr) -> bool:
    """Whether some conjunct compares indices. Each link of a long `and` is asked in turn, so the answers are kept."""
    for link in walk(condition, lambda x: not isinstance(x, e.And) or "compares_indices" in vars(x)):
        vars(link)["compares_indices"] = any(
            vars(x).get("compares_indices") or is_index_comparison(x) for x in link.children
        )
    return bool(vars(condition).get("compares_indices")) or is_index_comparison(condition)


def _share_a_division(p: Poly, known: Poly) -> bool:
    """Whether a quotient may cancel in their difference. Its worst case, unlike a variable's, forgets too much."""
    return any(monomial in p.terms and isinstance(monomial[-1], e.FloorDiv) for monomial in known.terms)


def _times(a: Interval, b: Interval) -> Interval:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


class Facts:
    """The enclosing loops and conditions. It never changes: entering a loop or a branch gives a new one."""

    def __init__(self, conditions: Iterable[Expr] = ()) -> None:
        self.loops: dict[Var, LoopRange] = {}
        self._limits: dict[Expr, Interval] = {}  # of single atoms
        self._nonnegative: tuple[Poly, ...] = ()
        self._forget()
        for condition in conditions:
            self._learn_condition(condition)

    def _forget(self) -> None:
        self._intervals: dict[Expr, Interval] = {}
        # Each pass enters the same loops and branches again, and finds there what the one before it worked out.
        self._branches: dict[Expr, Facts] = {}
        self._bodies: dict[tuple[Var, Expr, Expr], Facts] = {}
        # The simplifier's results under these facts.
        self.simplified: dict[Expr, Expr] = {}
        self.indices: dict[Expr, Expr] = {}
        self.normalized: dict[Expr, Poly] = {}

    def _child(self) -> Facts:
        child = object.__new__(Facts)
        child.loops, child._nonnegative = self.loops, self._nonnegative
        child._limits = dict(self._limits)
        child._forget()
        return child

    def within(self, var: Var, start: Expr, extent: Expr) -> Facts:
        """Enter the body of a loop, where it is also known that the loop runs at all."""
        if (known := self._bodies.get((var, start, extent))) is not None:
            return known
        first, count = Poly.of(start), Poly.of(extent)
        last = first + count - 1
        child = self._child()
        child._learn(count - 1)
        child.loops = {**self.loops, var: LoopRange(first, last, len(self.loops) + 1)}
        child._limits[var] = child.interval(first)[0], child.interval(last)[1]
        child._intervals = {}
        self._bodies[var, start, extent] = child
        return child

    def within_axes(self, axes: Iterable[IterVar]) -> Facts:
        """Enter a loop over each axis, outermost first."""
        return reduce(lambda facts, axis: facts.within(axis.var, *axis.dom), axes, self)

    def within_extents(self, extents: Mapping[V, Expr]) -> Facts:
        """Enter a loop from 0 over each variable, outermost first."""
        return reduce(lambda facts, var: facts.within(var, e.ZERO, extents[var]), extents, self)

    def assuming(self, condition: Expr) -> Facts:
        """Enter a branch where `condition` holds. One that says nothing about indices gives this very object."""
        if not _compares_indices(condition):
            return self
        if condition not in self._branches:
            self._branches[condition] = self._child()
            self._branches[condition]._learn_condition(condition)
        return self._branches[condition]

    def _learn_condition(self, condition: Expr) -> None:
        for part in conjuncts(condition):
            if (known := slack(part)) is not None:
                self._learn(known)
            elif isinstance(part, e.EQ) and is_index_comparison(part):
                self._learn_condition(e.And(e.LE(part.a, part.b), e.GE(part.a, part.b)))

    def _learn(self, p: Poly) -> None:
        """Record that p >= 0."""
        if not p.terms or self.interval(p)[0] >= 0:
            return
        monomial, coefficient = next(iter(p.terms.items()))
        if len(p.terms) > 1 or len(monomial) > 1:
            self._nonnegative += (p,)
            # A positive product of sizes has no factor of 0.
            is_positive_product = len(p.terms) == 1 and coefficient > 0 > p.constant
            if is_positive_product and all(self.atom_interval(atom)[0] >= 0 for atom in monomial):
                for atom in monomial:
                    self._learn(Poly.atom(atom) - 1)
            return
        (atom,) = monomial
        low, high = self.atom_interval(atom)
        if coefficient > 0:
            low = -(p.constant // coefficient)
        else:
            high = p.constant // -coefficient
        self._limits[atom] = low, high
        self._intervals = {}
        if coefficient > 0 and isinstance(atom, e.FloorDiv) and self.interval(Poly.of(atom.b))[0] >= 1:
            self._learn(Poly.of(atom.a) - Poly.of(atom.b) * low)

    # Constant bounds

    def interval(self, p: Poly) -> Interval:
        low = high = p.constant
        for monomial, coefficient in p.terms.items():
            known = self._intervals.get(monomial[0]) if len(monomial) == 1 else None
            a, b = known or reduce(_times, map(self.atom_interval, monomial))
            low += coefficient * (a if coefficient > 0 else b)
            high += coefficient * (b if coefficient > 0 else a)
        return low, high

    def atom_interval(self, atom: Expr) -> Interval:
        if atom not in self._intervals:
            if isinstance(atom, Var) and atom in self._limits:
                self._intervals[atom] = self._limits[atom]  # a loop's range may exceed its variable's nominal type
            else:
                low, high = self._natural_interval(atom)
                known_low, known_high = self._limits.get(atom, (low, high))
                self._intervals[atom] = max(low, known_low), min(high, known_high)
        return self._intervals[atom]

    def _natural_interval(self, atom: Expr) -> Interval:
        def of(x: Expr) -> Interval:
            return self.interval(Poly.of(x))

        match atom:
            case e.SizeVar():
                return 0, atom.dtype.limits[1]
            case e.Mul(a, b):
                return _times(of(a), of(b))
            case e.FloorDiv(a, b) if of(b)[0] >= 0:
                corners = [x and y and x // y for x in of(a) for y in (*of(b), max(1, of(b)[0]))]
                return min(corners), max(corners)
            case e.FloorMod(a, b) if of(b)[0] >= 0:
                return 0, max(0, min(of(b)[1] - 1, of(a)[1]) if of(a)[0] >= 0 else of(b)[1] - 1)
            case e.FloorDiv(x, _) | e.Div(x, _) | e.FloorMod(_, x) | e.Mod(_, x):
                largest = max(map(abs, of(x)))
                return -largest, largest
            case e.Min(a, b) | e.Max(a, b):
                pick = min if isinstance(atom, e.Min) else max
                return pick(of(a)[0], of(b)[0]), pick(of(a)[1], of(b)[1])
            case e.BitXor(a, b) if not atom.reads and of(a)[0] >= 0 and of(b)[0] >= 0:
                return 0, min((1 << max(of(a)[1], of(b)[1]).bit_length()) - 1, atom.dtype.limits[1])
            case e.Select(_, a, b):
                return min(of(a)[0], of(b)[0]), max(of(a)[1], of(b)[1])
            case e.Cast(dtype, x) if not x.dtype.is_float and all(map(dtype.holds, x.dtype.limits)):
                return x.dtype.limits
        return atom.dtype.limits

    # Proofs

    def is_nonnegative(self, p: Poly, depth: int = _PROOF_DEPTH) -> bool:
        """Prove p >= 0: by constant bounds, by a known inequality, or with the innermost atom at its worst case."""
        low, high = self.interval(p)
        if low >= 0 or high < 0:
            return low >= 0
        for known in self._nonnegative:
            shared = next((monomial for monomial in known.terms if monomial in p.terms), None)
            if shared is not None and p.terms[shared] * known.terms[shared] > 0:
                scale, known_scale = abs(known.terms[shared]), abs(p.terms[shared])
                if self.interval(rest := p * scale - known * known_scale)[0] > -scale:
                    return True
                if depth == _PROOF_DEPTH and _share_a_division(p, known) and self.is_nonnegative(rest, depth // 2):
                    return True
        candidates = [atom for atom in p.atoms if self._has_symbolic_bounds(atom)]
        if not depth or not candidates:
            return False
        return self._eliminate(p, max(candidates, key=lambda atom: self._priority(atom, p)), depth - 1)

    def _has_symbolic_bounds(self, atom: Expr) -> bool:
        return atom in self.loops or isinstance(atom, _PIECEWISE)

    def _priority(self, atom: Expr, p: Poly) -> tuple[int, bool, bool, bool, tuple[int, str]]:
        """Rank the atoms of the innermost loop first. Of those a min or max loses least, and nothing if both count."""
        depth = max((self.loops[var].depth for var in atom.variables if var in self.loops), default=0)
        is_choice = isinstance(atom, e.Min | e.Max)
        is_exact = is_choice and (p.terms.get((atom,), 0) > 0) == isinstance(atom, e.Min)
        return depth, not isinstance(atom, Var), is_choice, is_exact, rank(atom)

    def _eliminate(self, p: Poly, atom: Expr, depth: int) -> bool:
        factor, rest = p.split(atom)
        rises = self.is_nonnegative(factor, 0)
        if not rises and not self.is_nonnegative(-factor, 0):
            return False

        def holds_at(value: Poly) -> bool:
            return self.is_nonnegative(factor * value + rest, depth)

        if isinstance(atom, Var):
            first, last, _ = self.loops[atom]
            low, high = self.atom_interval(atom)  # a condition may have narrowed a constant range
            if rises:
                return holds_at(first if first.terms else Poly.number(low))
            return holds_at(last if last.terms else Poly.number(high))
        assert isinstance(atom, e.Binary)
        a, b = Poly.of(atom.a), Poly.of(atom.b)
        if isinstance(atom, e.Min | e.Max):
            return (all if rises == isinstance(atom, e.Min) else any)(map(holds_at, (a, b)))
        if not self.is_nonnegative(b - 1, 0):
            return False
        if isinstance(atom, e.FloorMod):
            return holds_at(Poly.number(0) if rises else b - 1)
        # a - b + 1 <= b * (a // b) <= a, and an integer p is at least 0 if b * p > -b.
        return self.is_nonnegative(factor * (a - b + 1 if rises else a) + rest * b + b - 1, depth)

    def proves_less(self, a: Poly, b: Poly) -> bool:
        return self.is_nonnegative(b - a - 1)
