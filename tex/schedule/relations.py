"""How a stage's loops derive from its operation's axes.

Extents pass down the relations, from the axes to the loops, and positions pass back up. A *position* counts an
axis's iterations from 0.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import simplify_index
from tex.tir.axis import IterVar
from tex.tir.expr import GE, LT, ONE, ZERO, Add, Expr, FloorDiv, FloorMod, IntImm, Max, Mul, Sub
from tex.tir.queries.conditions import compare_indices

AxisMap = dict[IterVar, Expr]


@dataclass(frozen=True, eq=False)
class Split:
    """The relation parent = outer * extent(inner) + inner.

    `size` is the extent of `inner`, or of `outer` if `by_parts`.
    """

    parent: IterVar
    outer: IterVar
    inner: IterVar
    size: Expr
    by_parts: bool

    factor = property(lambda self: None if self.by_parts else self.size)
    nparts = property(lambda self: self.size if self.by_parts else None)

    @property
    def sources(self) -> tuple[IterVar, ...]:
        return (self.parent,)

    @property
    def results(self) -> tuple[IterVar, ...]:
        return self.outer, self.inner


@dataclass(frozen=True, eq=False)
class Fuse:
    """The relation fused = outer * extent(inner) + inner, where `sources` is (outer, inner).

    With none, it runs once.
    """

    sources: tuple[IterVar, ...]
    fused: IterVar

    @property
    def results(self) -> tuple[IterVar, ...]:
        return (self.fused,)


@dataclass(frozen=True, eq=False)
class Slide:
    """The relation parent = sign * step + offset, where the `extent` steps cover the parent and perhaps more."""

    parent: IterVar
    step: IterVar
    sign: int
    offset: Expr
    extent: Expr

    @property
    def sources(self) -> tuple[IterVar, ...]:
        return (self.parent,)

    @property
    def results(self) -> tuple[IterVar, ...]:
        return (self.step,)


Relation = Split | Fuse | Slide


def ceil_div(a: Expr, b: Expr) -> Expr:
    return FloorDiv(Sub(Add(a, b), ONE), b)


def ancestors(relations: Sequence[Relation], axes: Iterable[IterVar]) -> set[IterVar]:
    """Collect `axes`, and all that they derive from."""
    found = set(axes)
    for relation in reversed(relations):
        if not found.isdisjoint(relation.results):
            found.update(relation.sources)
    return found


def descendants(relations: Sequence[Relation], axes: Iterable[IterVar]) -> set[IterVar]:
    """Collect `axes`, and all that derive from them."""
    found = set(axes)
    for relation in relations:
        if not found.isdisjoint(relation.sources):
            found.update(relation.results)
    return found


def derive_extents(
    relations: Sequence[Relation], roots: AxisMap, facts: Facts, bound: Iterable[IterVar] = ()
) -> AxisMap:
    """Find the extent of every axis. A split larger than its parent shrinks to fit, unless it sizes a `bound` loop."""
    extents, fixed = dict(roots), ancestors(relations, bound)
    for relation in relations:
        match relation:
            case Split(parent, outer, inner, size, by_parts):
                sized, other = (outer, inner) if by_parts else (inner, outer)
                whole = extents[parent]
                shrinks = sized not in fixed and isinstance(whole, IntImm) and whole.value > 0
                extents[sized] = whole if shrinks and facts.proves_less(Poly.of(whole), Poly.of(size)) else size
                extents[other] = simplify_index(ceil_div(whole, size), facts)
            case Fuse((outer, inner), fused):
                extents[fused] = simplify_index(Mul(extents[outer], extents[inner]), facts)
            case Fuse(_, fused):
                extents[fused] = ONE
            case Slide(_, step, _, _, extent):
                extents[step] = extent
    return extents


def recover_positions(relations: Sequence[Relation], known: AxisMap, extents: AxisMap) -> AxisMap:
    """Add to the `known` positions that of every axis which they derive from."""
    positions = dict(known)
    for relation in reversed(relations):
        if all(axis in positions for axis in relation.results):
            match relation:
                case Split(parent, outer, inner):
                    positions.setdefault(parent, Add(Mul(positions[outer], extents[inner]), positions[inner]))
                case Fuse((outer, inner), fused):
                    positions.setdefault(outer, FloorDiv(positions[fused], extents[inner]))
                    positions.setdefault(inner, FloorMod(positions[fused], extents[inner]))
                case Slide(parent, step, sign, offset):
                    positions.setdefault(parent, (Add if sign > 0 else Sub)(offset, positions[step]))
    return positions


def derive_positions(relations: Sequence[Relation], roots: AxisMap, extents: AxisMap) -> AxisMap:
    """Add to the positions of the `roots` that of every axis which derives from them."""
    positions = dict(roots)
    for relation in relations:
        if all(axis in positions for axis in relation.sources):
            match relation:
                case Split(parent, outer, inner):
                    step = Max(extents[inner], ONE)
                    positions |= {outer: FloorDiv(positions[parent], step), inner: FloorMod(positions[parent], step)}
                case Fuse((outer, inner), fused):
                    positions[fused] = Add(Mul(positions[outer], extents[inner]), positions[inner])
                case Fuse(_, fused):
                    positions[fused] = ZERO
                case Slide(parent, step, sign, offset):
                    positions[step] = Sub(*(positions[parent], offset)[::sign])
    return positions


def tail_guards(relations: Sequence[Relation], positions: AxisMap, extents: AxisMap) -> list[Expr]:
    """Build, for each split or slide whose loops have positions, the conditions that they are within its parent."""
    guards = []
    for relation in reversed(relations):
        if not isinstance(relation, Fuse) and all(axis in positions for axis in relation.results):
            position = positions[relation.parent]
            guards += [compare_indices(GE, position, ZERO)] if isinstance(relation, Slide) else []
            guards.append(compare_indices(LT, position, extents[relation.parent]))
    return guards
