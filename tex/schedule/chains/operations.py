"""The operations that `chain` adds, so that a reduction and those that need it take one pass over their terms.

M = max(S[j])                       for each tile:
L = sum(exp(S[j] - M))        =>        next = max(M, max(S[j] of the tile));  W[j] = exp(S[j] - next)
O = sum(exp(S[j] - M) / L * V[j])       L = L * exp(M - next) + sum(W[j]);  O = O * exp(M - next) + sum(W[j] * V[j])
                                        M = next
                                    O = O / L

That is the rolling form. In the split form each tile has its own M, L and O, which are corrected as they are added up.
Nothing here changes a schedule.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

from tex.arith.facts import Facts
from tex.arith.simplify import simplify, simplify_index
from tex.dtype import INT32
from tex.schedule.chains.links import Link, Links, refusal
from tex.schedule.relations import ceil_div
from tex.schedule.stage import Stage
from tex.schedule.tensor_cores import whole_numbers
from tex.te.tensor import ComputeOp, read_tensor
from tex.tir import expr as e
from tex.tir.api import reduction
from tex.tir.axis import AxisKind, IterVar, Range, new_axis
from tex.tir.expr import TRUE, ZERO, Expr, ProducerLoad, Reduce, Rolled, Var, const, map_reads
from tex.tir.indices import with_values
from tex.tir.node import rewrite
from tex.tir.queries.conditions import compare_indices, conjoin, disjoin, evaluated_children


def _like(axes: Sequence[IterVar]) -> list[IterVar]:
    return [new_axis(x.name, x.dom, x.kind) for x in axes]


def _stage(name: str, axes: Sequence[IterVar], value: Expr) -> ComputeOp:
    """Declare a stage with axes of its own, in the place of those that `value` is written in."""
    own = _like(axes)
    return ComputeOp(name, own, [with_values(value, {old.var: new.var for old, new in zip(axes, own, strict=True)})])


class Chain(Links):
    """The new operations: the `members`, what they need `in_tiles`, some `others`, and what `finishes` each stage."""

    def __init__(self, stages: Sequence[Stage], every: Sequence[Stage], factor: object, is_split: bool) -> None:
        super().__init__(stages, every)
        (self._size,) = whole_numbers([factor], 1, "the factor of a chain")
        self._is_split, self._rows = is_split, self.links[self.first].op.axis
        count = simplify_index(ceil_div(e.Max(self.j.dom.extent, ZERO), const(self._size)), Facts())
        self._tile = new_axis(f"{self.j.name}.tile", Range(ZERO, count), AxisKind.SPATIAL)
        self._place = new_axis(self.j.name, Range(ZERO, self.j.dom.extent), AxisKind.SPATIAL)
        self.in_tiles: list[ComputeOp] = []
        self.others: list[ComputeOp] = []
        self.members: dict[Stage, ComputeOp] = {}
        self.finishes: dict[Stage, ComputeOp] = {}
        self.running: ComputeOp | None = None
        self._made: dict[Expr, Expr] = {}  # the reads that stand for values, in the axes of the first reduction
        is_followed = any(x.separation for x in self.links.values())
        totals = {self.first: self._extremum(self.first, self.links[self.first])} if is_followed else {}
        # Sums without a condition come first, so that the others can take their weights from them.
        others = sorted((x for x in self.links if x not in totals), key=lambda x: self.links[x].where is not TRUE)
        bare = {stage: self._reduction(stage, self.links[stage]) for stage in others}
        for stage, link in self.links.items():
            total = totals[stage] if stage in totals else self._restored(link, bare[stage])
            self.finishes[stage] = link.op.with_body([total.astype(stage.origin_op.output(0).dtype)])

    def _over_a_tile(self, link: Link, term: Expr) -> Reduce:
        """Reduce the terms of the tile `_tile`."""
        k = new_axis(f"{self.j.name}.inner", Range(ZERO, const(self._size)), AxisKind.REDUCE)
        place = self._tile.var * self._size + k.var
        is_inside = simplify(compare_indices(e.LT, place, self.j.dom.extent), Facts().within_axes([self._tile, k]))
        values = {self.j.var: self.j.dom.min + place, self._place.var: place}
        term, where = with_values(term, values), conjoin([is_inside, with_values(link.where, values)])
        return link.whole.replace(source=(term,), axis=(k,), condition=where, init=())

    def _over_the_tiles(self, whole: Reduce, init: tuple[Expr, ...], correction: Expr | None) -> Reduce:
        """Take a reduction over all tiles too. With a correction, it is rolled."""
        t = new_axis(self._tile.name, self._tile.dom, AxisKind.REDUCE)
        fields = whole.combiner, whole.source, (t, *whole.axis), whole.condition, init, 0
        total = Reduce(*fields) if correction is None else Rolled(*fields, correction)
        return with_values(total, {self._tile.var: t.var})

    def _member(self, stage: Stage, link: Link, value: Expr, init: tuple[Expr, ...], correction: Expr) -> Expr:
        """Declare the member that has `value` for each tile, and return an element of its reduction over the tiles."""
        axes, whole = link.op.axis, link.whole
        if self._is_split:
            self.members[stage] = part = _stage(f"{stage.name}.part", [self._tile, *axes], value)
            value = part.output(0)(self._tile, *axes) * correction
        each = value if isinstance(value, Reduce) else whole.replace(source=(value,), axis=(), condition=TRUE)
        name = f"{stage.name}.{'total' if self._is_split else 'rolled'}"
        total = _stage(name, axes, self._over_the_tiles(each, init, None if self._is_split else correction))
        if self._is_split:
            self.others.append(total)
        else:
            self.members[stage] = total
        return total.output(0)(*axes)

    def _in_tile(self, name: str, axes: Sequence[IterVar], value: Expr) -> Expr:
        if value not in self._made:
            self.in_tiles.append(op := _stage(name, axes, value))
            self._made[value] = op.output(0)(*axes)
        return self._made[value]

    def _extremum(self, stage: Stage, link: Link) -> Expr:
        """Declare the first reduction, with its value `_before` each tile and `_after` it."""
        whole, axes = link.whole, [self._tile, *self._rows]
        (self._identity,) = whole.combiner.identity_element
        own = self._in_tile(f"{stage.name}.tile", axes, self._over_a_tile(link, link.term))
        total = self._member(stage, link, own, whole.init, const(1, own.dtype))
        if self._is_split:
            self._before, self._after, self._own = self.members[stage].output(0)(*axes), total, own
        else:
            self._before = self._in_tile(f"{stage.name}.before", axes, total)
            self.running = self.in_tiles[-1]
            self._own = self._after = self._in_tile(
                f"{stage.name}.after", axes, *whole.combiner.combine([self._before], [own])
            )
        return total

    def _reduction(self, stage: Stage, link: Link) -> Expr:
        term, one = link.term, const(1, link.term.dtype)
        if link.extremum is None or (separation := link.separation) is None:
            return self._member(stage, link, self._over_a_tile(link, term), (), one)
        outwards = {axis.var: index for axis, index in zip(self._rows, link.extremum.indices, strict=True)}
        inwards: dict[Var, Expr] = {index: var for var, index in outwards.items() if isinstance(index, Var)}
        extremum, rows = with_values(link.extremum, inwards), [self._tile, *self._rows]
        usable = self._in_tile(f"{self.first.name}.usable", rows, separation.usable(self._own, self._identity))
        usable = with_values(usable, {self._tile.var: self._place.var // self._size})

        def weighed(x: Expr, guard: Expr) -> Expr:
            """Give a stage to each largest part that has the extremum, and no axis that the extremum lacks."""
            if not self._reads_later(x):
                return x
            if isinstance(x, e.Select) and not fits(x):
                sides = (x.true_value, x.condition), (x.false_value, e.negate(x.condition))
                return e.Select(x.condition, *(weighed(side, conjoin([guard, test])) for side, test in sides))
            if not fits(x) or (isinstance(x, e.Cast) and x.dtype.bits > x.value.dtype.bits):
                return x.map(lambda part: weighed(part, guard))
            if not fits(guard):
                raise refusal(stage, f"`{guard}` has an axis that {self.first.name} lacks")
            value = e.fold(e.Select(guard, x, const(0, x.dtype)))
            value = with_values(value, inwards | {self.j.var: self.j.dom.min + self._place.var})
            value = rewrite(value, lambda y: usable if y is extremum else self._made.get(y, y))
            is_made = any(value is y for y in self._made.values())
            alike = with_values(
                value, {x.var: e.ZERO for x in self._rows if x.dom.extent is e.ONE}
            )  # as broadcasts are
            read = value if is_made else self._in_tile(f"{stage.name}.weight", [*self._rows, self._place], alike)
            return with_values(read, outwards)

        def fits(x: Expr) -> bool:
            return not any(axis.var in x.variables and axis.var not in inwards for axis in link.op.axis)

        factor = with_values(separation.factor(self._before, self._after), inwards)
        correction: Expr = e.Select(separation.is_degenerate(self._before, self._identity), one, factor)
        if not self._is_split:
            correction = self._in_tile(f"{stage.name}.correction", rows, correction)
        return self._member(
            stage, link, self._over_a_tile(link, weighed(term, link.where)), (), with_values(correction, outwards)
        )

    def _restored(self, link: Link, total: Expr) -> Expr:
        """Give a result what its terms have lost, where it has any terms. It reads no other finished stage."""
        whole = link.whole
        if link.separation is not None:
            is_nan = link.separation.is_degenerate(link.separation.reference, self._identity)
            total = e.Select(
                conjoin([is_nan, self._exists(link, _guard_of(link))]), const(math.nan, total.dtype), total
            )
        for apply, value, guard in link.moved:
            total = e.fold(e.Select(self._exists(link, guard), apply(total, value.astype(total.dtype)), total))
        if whole.init:
            (total,) = whole.combiner.combine(whole.init, [total])
        done = {stage.origin_op: op for stage, op in self.finishes.items()}

        def written_out(read: ProducerLoad) -> Expr:
            if (op := done.get(read_tensor(read).op)) is None:
                return read
            return with_values(op.body[0], {axis.var: index for axis, index in zip(op.axis, read.indices, strict=True)})

        return map_reads(total, written_out)

    def _exists(self, link: Link, guard: Expr) -> Expr:
        """Make the condition that a guard holds for some term."""
        if self.j.var not in guard.variables:
            return conjoin([simplify(compare_indices(e.LT, ZERO, self.j.dom.extent), Facts()), guard])
        if guard not in self._made:
            axes, (k,) = [x for x in link.op.axis if x.var in guard.variables], _like([self.j])
            count = reduction.max(with_values(guard, {self.j.var: k.var}).astype(INT32), axis=k)
            self.others.append(op := _stage(f"{link.op.name}.has_terms", axes, count))
            self._made[guard] = op.output(0)(*axes) > 0
        return self._made[guard]


def _guard_of(link: Link) -> Expr:
    """Find the condition under which a term's value depends on the extremum."""

    @cache
    def guard(x: Expr) -> Expr:
        if x is link.extremum:
            return TRUE
        ways = [(guard(child), test) for child, test in evaluated_children(x) if child.reads]
        return disjoin(conjoin([test, inner]) for inner, test in ways if inner is not e.FALSE)

    return conjoin([link.where, guard(link.term)])
