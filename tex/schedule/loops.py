"""A stage's loops, once the region that it computes is known: their extents, and the axes in terms of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple

from tex.arith.division import count_divisions
from tex.arith.extremes import invariant_bound, is_unbounded
from tex.arith.facts import Facts
from tex.arith.poly import Poly, integer
from tex.arith.simplify import maximum, normalize
from tex.dtype import INT32
from tex.schedule.relations import AxisMap, Fuse, Split, derive_extents, recover_positions, tail_guards
from tex.schedule.stage import Stage
from tex.tir.axis import AxisKind, IterVar, Range
from tex.tir.expr import EQ, LT, ONE, ZERO, Add, Expr, ThreadVar, Var
from tex.tir.indices import with_values
from tex.tir.queries.conditions import compare_indices

Domains = Mapping[IterVar, Range]


def axis_values(domains: Domains, positions: AxisMap) -> dict[Var, Expr]:
    """Return the value of each axis that has a position. One axis may start where another stands."""
    values: dict[Var, Expr] = {}
    for axis in _in_dependency_order(domains):
        if axis in positions:
            start = with_values(domains[axis].min, values)
            values[axis.var] = positions[axis] if start is ZERO else Add(start, positions[axis])
    return values


def _in_dependency_order(domains: Domains) -> list[IterVar]:
    """Order the axes so that each comes after those that its limits mention."""
    needs = {
        axis: [x for x in domains if any(x.var in limit.variables for limit in dom)] for axis, dom in domains.items()
    }
    return list(TopologicalSorter(needs).static_order())


def largest_extents(spatial: Sequence[IterVar], reductions: Domains, facts: Facts) -> AxisMap:
    """Find the most iterations that each reduce axis has anywhere: its limits may depend on other axes."""
    inside, largest = facts.within_axes(spatial if reductions else ()), {}
    for axis in _in_dependency_order(reductions):
        extent = Poly.of(reductions[axis].extent)
        bound = invariant_bound(extent, inside) if extent.mentions(inside.loops.keys()) else extent
        largest[axis] = maximum(normalize(bound.expr(), facts), Poly.number(0), facts).expr()
        inside = inside.within(axis.var, *reductions[axis])
    return largest


def is_ragged(dom: Range, largest: Expr) -> bool:
    """Tell whether the extent of a reduce axis comes from a tensor, itself or through the limits of another axis."""
    return dom.extent.reads or (is_unbounded(largest) and not is_unbounded(dom.extent))


def limit_guards(domains: Domains, positions: AxisMap, values: Mapping[Var, Expr]) -> list[Expr]:
    """Build the conditions that keep each axis within its own limits, in loops that run to `largest_extents`."""
    return [
        compare_indices(LT, positions[axis], with_values(dom.extent, values))
        for axis, dom in domains.items()
        if axis in positions and dom.extent.variables and not dom.extent.reads
    ]


class Point(NamedTuple):
    """One iteration of a stage."""

    positions: AxisMap
    values: dict[Var, Expr]  # of the operation's axes
    guards: list[Expr]  # that it lies within the region


class Loops:
    """A stage's loops. `region` has a range for each spatial axis, and `reductions` one for each reduce axis.

    The outermost loops take the variables in `shared`, which are another stage's.
    """

    def __init__(
        self,
        stage: Stage,
        region: Domains,
        reductions: Domains,
        threads: Mapping[IterVar, ThreadVar],
        facts: Facts,
        shared: Sequence[Var] = (),
    ) -> None:
        self.leaves, self.relations, self.threads = stage.leaf_iter_vars, stage.relations, threads
        self.region, self.reductions = region, reductions
        # An extent that is read from a tensor has no useful bound, so it gets a variable, set just before its loops.
        largest = largest_extents([*region], reductions, facts)
        self.dynamic = {x: Var(f"{x.name}.extent", INT32) for x in reductions if is_ragged(reductions[x], largest[x])}
        roots = {axis: dom.extent for axis, dom in region.items()} | largest
        self.extents = derive_extents(self.relations, roots | self.dynamic, facts, threads)
        self.variables = {leaf: threads[leaf] if leaf in threads else Var(leaf.name, INT32) for leaf in self.leaves}
        self.variables.update(zip(self.leaves, shared, strict=False))
        self.thread_extents = {var: self.extents[leaf] for leaf, var in threads.items()}
        # The threads that share the reduction, with their extents.
        self.reduction_threads: dict[ThreadVar, Expr] = {
            var: self.extents[leaf]
            for leaf, var in threads.items()
            if leaf.kind is AxisKind.REDUCE and var.level == "threadIdx"
        }
        self.first_reduction = next(
            (place for place, leaf in enumerate(self.leaves) if leaf.kind is not AxisKind.SPATIAL), len(self.leaves)
        )

    def at(self, known: Mapping[IterVar, Expr]) -> Point:
        """Return the iteration at these positions, as far as they determine it."""
        positions = recover_positions(self.relations, dict(known), self.extents)
        values = axis_values({**self.region, **self.reductions}, positions)
        guards = tail_guards(self.relations, positions, self.extents) + limit_guards(self.reductions, positions, values)
        return Point(positions, values | {x.var: at for x, at in positions.items() if x.var not in values}, guards)

    def with_derived_axes(self, index: Expr) -> Expr:
        """Write the row-major number of some fused axes as their fused axis, and undo a division by a split's factor.

        That is plain here. Once each axis is a sum of loops, or a quotient of one, no simplifier is sure to find it.
        """
        own = index.variables & {x.var for x, dom in self.region.items() if dom.min is ZERO}
        if len(own) < 2 and not (own and count_divisions(Poly.of(index))):
            return index
        if any(x.var in index.variables and dom.min is not ZERO for x, dom in self.region.items()):
            return index
        p, best = Poly.of(index), index
        for relation in self.relations:
            match relation:
                case Split(parent, outer, inner) if p.mentions({parent.var}):
                    facts = Facts().within_extents({x.var: self.extents[x] for x in (outer, inner)})
                    whole = with_values(p.expr(), {parent.var: outer * self.extents[inner] + inner})
                    divisions, p = count_divisions(p), normalize(whole, facts)
                    best = p.expr() if count_divisions(p) < divisions else best
                case Fuse((outer, inner), fused) if p.mentions({outer.var, inner.var}):
                    step, rest = p.split(inner.var)
                    if self.extents[inner] is ONE:
                        step = p.split(outer.var)[0]
                    rest -= step * Poly.of(self.extents[inner]) * Poly.atom(outer.var)
                    if self.extents[outer] is ONE:
                        rest = rest.split(outer.var)[1]
                    if rest.mentions({outer.var, inner.var}):
                        break
                    p = rest + step * Poly.atom(fused.var)
                    best = p.expr()
        return best

    def elements(self) -> tuple[dict[IterVar, Var], Point]:
        """Return the loops within the first reduce loop that visit each element once, and their iteration.

        Those are the spatial axes, even where they are fused with a reduce axis. But if that loop is bound, each thread
        must keep to its own elements: it runs the fused loops, and takes the first term of each reduction.
        """
        outer = {leaf: self.variables[leaf] for leaf in self.leaves[: self.first_reduction]}
        inner = {leaf: self.variables[leaf] for leaf in self.leaves[self.first_reduction :]}
        if any(leaf.kind is AxisKind.MIXED and self.extents[leaf] is not ONE for leaf in self.threads):
            inner = {leaf: var for leaf, var in inner.items() if leaf.kind is not AxisKind.REDUCE}
            positions, values, _ = self.at(outer | inner)
            firsts = [EQ(positions[axis], ZERO) for axis in self.mixed_axes(AxisKind.REDUCE)]
            return inner, Point(positions, values, tail_guards(self.relations, positions, self.extents) + firsts)
        inner = {leaf: var for leaf, var in inner.items() if leaf.kind is AxisKind.SPATIAL}
        inner = {axis: Var(axis.name, INT32) for axis in self.mixed_axes(AxisKind.SPATIAL)} | inner
        return inner, self.at(outer | inner)

    @property
    def passed_axes(self) -> list[IterVar]:
        """The spatial axes that one thread passes over inside the first reduce loop."""
        inner = (leaf for leaf in self.leaves[self.first_reduction :] if leaf not in self.threads)
        return [*self.mixed_axes(AxisKind.SPATIAL), *(leaf for leaf in inner if leaf.kind is AxisKind.SPATIAL)]

    def mixed_axes(self, kind: AxisKind) -> list[IterVar]:
        """Return the axes of this kind that are fused with one of the other."""
        mixes = (relation for relation in self.relations if relation.results[0].kind is AxisKind.MIXED)
        return [axis for relation in mixes for axis in relation.sources if axis.kind is kind]

    def before(self, place: int) -> Point:
        """Return what is known just outside loop `place`. A thread knows its own elements throughout."""
        bound = [leaf for leaf in self.threads if leaf.kind is AxisKind.SPATIAL]
        return self.at({leaf: self.variables[leaf] for leaf in self.leaves[:place] + bound})

    def set_before(self, place: int) -> dict[IterVar, Var]:
        """Return the dynamic extents that loop `place` is the first to need."""
        earlier = {var for leaf in self.leaves[:place] for var in self.extents[leaf].variables}
        needed = self.extents[self.leaves[place]].variables - earlier
        return {axis: var for axis, var in self.dynamic.items() if var in needed}

    def enter(self, facts: Facts, depth: int | None = None) -> Facts:
        """Extend `facts` to the inside of the outermost `depth` loops.

        Those bound to threads are left to the caller.
        """
        for place, leaf in enumerate(self.leaves[:depth]):
            for var in self.set_before(place).values():
                facts = facts.within(var, ZERO, integer(1 << 31))
            if leaf not in self.threads:
                facts = facts.within(self.variables[leaf], ZERO, self.extents[leaf])
        return facts
