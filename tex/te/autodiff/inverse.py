"""Which iterations read a given element. That turns a gradient's scatter into a gather.

2 * y + dy == h, for y < 4 and dy < 3      =>      dy = 2 * t + h % 2,  y = h // 2 - t,  for t < 2

Each equation is solved for one unknown, whose range becomes a condition. Unknowns are first split so that few of the
points that remain fail those conditions. isl can invert such a map too, but gives pieces that do not vectorize.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from tex.arith.division import floor_div, floor_mod
from tex.arith.extremes import highest, is_unbounded, lowest
from tex.arith.facts import Facts
from tex.arith.hints import guess, guess_size
from tex.arith.poly import Poly
from tex.arith.simplify import normalize
from tex.dtype import INT32
from tex.tir.axis import Range
from tex.tir.expr import EQ, GE, LT, ZERO, Expr, FloorDiv, FloorMod, Var
from tex.tir.node import Node, rewrite, substitute, walk

_SYMBOLIC = 1 << 20  # a guess at such an extent, if it has no hint


class Preimage(NamedTuple):
    """The iterations that read an element: one has these `values` for each `free` point that meets the `conditions`."""

    values: dict[Var, Expr]
    free: dict[Var, Expr]  # with their extents
    conditions: list[Expr]


class _Unsolvable(Exception):
    pass


def preimage(domains: Mapping[Var, Range], indices: Sequence[Expr], element: Mapping[Var, Expr]) -> Preimage | None:
    """Solve for the iterations that read an element, or give None unless the domain is a box and all is affine.

    `element` has a variable and an extent for each index.
    """
    limits = [limit for dom in domains.values() for limit in dom]
    if any(x.reads for x in (*indices, *limits)) or any(not x.variables.isdisjoint(domains) for x in limits):
        return None
    try:
        found = _System(domains, indices, element).solved()
    except _Unsolvable:
        return None
    with suppress(_Unsolvable):
        if (other := _System(domains, indices, element)).try_every_window():
            return min(found, other.solved(), key=lambda x: guess_size(x.free.values(), _SYMBOLIC))
    return found


class _System:
    def __init__(self, domains: Mapping[Var, Range], indices: Sequence[Expr], element: Mapping[Var, Expr]) -> None:
        self.element, self.unknowns, self.conditions = dict(element), dict[Var, Expr](), list[Expr]()
        self.values = {
            var: (self._new(var.name, Poly.of(x.extent)) + Poly.of(x.min)).expr() for var, x in domains.items()
        }
        pairs = zip(indices, element, strict=True)
        self.zeros = [(Poly.of(substitute(index, self.values)) - Poly.atom(x)).expr() for index, x in pairs]

    @property
    def facts(self) -> Facts:
        return Facts().within_extents(self.element | self.unknowns)

    def _new(self, name: str, extent: Poly) -> Poly:
        self.unknowns[var := Var(name, INT32)] = extent.expr()
        return Poly.atom(var)

    def _assign(self, var: Var, value: Poly) -> None:
        known = {var: value.expr()}
        self.zeros, self.conditions = ([substitute(x, known) for x in group] for group in (self.zeros, self.conditions))
        self.values = {axis: substitute(x, known) for axis, x in self.values.items()}
        self.conditions += [GE(known[var], ZERO), LT(known[var], self.unknowns.pop(var))]

    def solved(self) -> Preimage:
        facts = self.facts
        self.zeros = [normalize(x, facts).expr() for x in self.zeros]
        while self._name_a_division():
            pass
        while self.zeros:
            facts = self.facts
            zeros = sorted((normalize(x, facts) for x in self.zeros), key=lambda p: len(self._unknowns_in(p)))
            self.zeros = [x.expr() for x in zeros[1:]]
            self._solve(zeros[0], facts)
        for var in [var for var, extent in self.unknowns.items() if Poly.of(extent).value == 1]:
            self._assign(var, Poly.number(0))
        return Preimage(self.values, self.unknowns, self.conditions)

    def try_every_window(self) -> bool:
        """Solve each equation such as `y * n // 7 + dy == h` for `dy`, which leaves `y` free. Tell if there was one."""
        for zero in [x for x in self.zeros if any(isinstance(y, FloorDiv) for y in walk(x))]:
            p = normalize(zero, self.facts)
            others = {var for x in self.zeros if x is not zero for var in x.variables}
            offsets = [x for x in self._unknowns_in(p) if p.slope(x) == 1 and x not in others]
            if len(offsets) == 1 and any(isinstance(x, FloorDiv) and self._unknowns_in(Poly.atom(x)) for x in p.atoms):
                self.zeros = [x for x in self.zeros if x is not zero]
                self._assign(offsets[0], Poly.atom(offsets[0]) - p)
        return bool(self.conditions)

    def _unknowns_in(self, p: Poly) -> list[Var]:
        return [var for var in self.unknowns if p.mentions({var})]

    def _name_a_division(self) -> bool:
        """Make `a // b` and `a % b` two more unknowns, with one more equation."""
        nodes = (x for zero in self.zeros for x in walk(zero) if not x.variables.isdisjoint(self.unknowns))
        if (found := next((x for x in nodes if isinstance(x, FloorDiv | FloorMod)), None)) is None:
            return False
        a, b, facts, running = Poly.of(found.a), Poly.of(found.b), self.facts, set(self.unknowns)
        if b.mentions(running) or not facts.is_nonnegative(b - 1):
            raise _Unsolvable
        low, high = (floor_div(end(a, running, facts), b, facts) for end in (lowest, highest))
        if is_unbounded((high - low).expr()):
            raise _Unsolvable
        quotient, remainder = self._new("q", high - low + 1) + low, self._new("r", b)
        names: dict[Node, Node] = {
            FloorDiv(found.a, found.b): quotient.expr(),
            FloorMod(found.a, found.b): remainder.expr(),
        }
        self.zeros = [rewrite(x, lambda node: names.get(node, node)) for x in self.zeros]
        self.zeros.append((a - b * quotient - remainder).expr())
        return True

    def _solve(self, zero: Poly, facts: Facts) -> None:
        """Use the equation up, or put simpler ones in its place."""
        steps, rest = dict[Var, Poly](), zero
        for var in self._unknowns_in(zero):
            steps[var], rest = rest.split(var)
        if any(self._unknowns_in(p) for p in (rest, *steps.values())):
            raise _Unsolvable
        if not steps:
            self.conditions.append(EQ(zero.expr(), ZERO))
            return
        falling = [var for var, step in steps.items() if not facts.is_nonnegative(step - 1)]
        if not all(facts.is_nonnegative(-steps[var] - 1) for var in falling):
            raise _Unsolvable
        if len(falling) == len(steps):
            self._solve_rising({var: -step for var, step in steps.items()}, rest, facts)
        elif not falling:
            self._solve_rising(steps, -rest, facts)
        else:
            self.zeros.append(zero.expr())
            for var in falling:
                extent = Poly.of(self.unknowns[var])
                self._assign(var, extent - 1 - self._new(var.name, extent))

    def _solve_rising(self, steps: dict[Var, Poly], total: Poly, facts: Facts) -> None:
        """Solve the equation that the sum of each unknown times its positive step is `total`."""
        extents = {var: Poly.of(self.unknowns[var]) for var in steps}

        def others(var: Var, values: Mapping[Var, Poly] | None = None) -> Poly:
            terms = (step * (values[x] if values else Poly.atom(x)) for x, step in steps.items() if x is not var)
            return sum(terms, Poly.number(0))

        def eliminate(var: Var) -> None:
            dividend = total - others(var)
            self.conditions.append(EQ(floor_mod(dividend, steps[var], facts).expr(), ZERO))
            self._assign(var, floor_div(dividend, steps[var], facts))

        for var, step in steps.items():  # the digits of a number
            if facts.proves_less(others(var, {x: extent - 1 for x, extent in extents.items()}), step):
                self.zeros.append((others(var) - floor_mod(total, step, facts)).expr())
                return self._assign(var, floor_div(total, step, facts))
        if (common := math.gcd(*(step.value or 1 for step in steps.values()))) > 1:
            self.conditions.append(EQ(floor_mod(total, Poly.number(common), facts).expr(), ZERO))
            smaller = {var: step.exact_div(common) for var, step in steps.items()}
            return self._solve_rising(smaller, floor_div(total, Poly.number(common), facts), facts)
        longest = sorted(steps, key=lambda var: _guess(extents[var]), reverse=True)
        unit = next((var for var in longest if steps[var].value == 1), None)
        if unit is not None and len(steps) == 2:
            (wide,) = (var for var in steps if var is not unit)
            stride = steps[wide].value or 0
            if stride > 1 and _guess(turns := floor_div(extents[unit] + (stride - 1), steps[wide], facts)) < _guess(
                extents[wide]
            ):
                # Where it takes no more turns, the remainder is that of the index itself, and not of the padded one.
                early = -total.constant % stride
                if (floor_div(extents[unit] + (early + stride - 1), steps[wide], facts) - turns).value != 0:
                    early = 0
                turn = self._new(unit.name, turns)
                self._assign(unit, turn * stride + floor_mod(total + early, steps[wide], facts) - early)
                return self._assign(wide, floor_div(total + early, steps[wide], facts) - turn)
            if stride > 1:
                return eliminate(unit)
        return eliminate(longest[0])


def _guess(extent: Poly) -> int:
    return guess(extent.expr(), _SYMBOLIC)
