"""A table that is read by the distance between two places gets its gradient from the sums along diagonals.

Y[i, j] = Table[bucket(i - j)]      =>      D[d] = sum(dY[d + j, j], axis=j);    dTable[bucket(d)] += D[d]

The scatter then has an update for each distance, where it would have one for each pair.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.hints import may_reach
from tex.arith.simplify import simplify, simplify_index
from tex.dtype import INT32
from tex.te.autodiff.derivatives import Flow
from tex.te.autodiff.gathers import gathered
from tex.te.autodiff.inverse import preimage
from tex.te.autodiff.stages import stage_over
from tex.tir.axis import Range
from tex.tir.expr import ZERO, Expr, Max, Var
from tex.tir.indices import with_values
from tex.tir.node import Node, rewrite
from tex.tir.queries.conditions import conjoin

_LONG = 16  # of both sides, from which the sums repay their stage


class Diagonals(NamedTuple):
    """At each point of the `domains`, the element at `indices` gets the gradient `flow`."""

    indices: list[Expr]
    flow: Flow
    domains: dict[Var, Range]


def along_diagonals(flow: Flow, domains: Mapping[Var, Range], indices: Sequence[Expr], name: str) -> Diagonals | None:
    """Sum a read's gradient over the pairs at each distance, if its indices and its guard depend only on that."""
    if any(dom.min is not ZERO for dom in domains.values()):
        return None
    read = [var for var in domains if any(var in x.variables for x in indices)]
    distance = Var("distance", INT32)
    for i, j in combinations((x for x in read if may_reach(domains[x].extent, _LONG)), 2):
        last = domains[j].extent - 1
        guard = simplify(_by_distance(flow.guard, i, j, distance - last), Facts())
        places = [simplify_index(_by_distance(x, i, j, distance - last), Facts()) for x in indices]
        used = {var for x in (guard, *places) for var in x.variables}
        if j in used:
            continue
        kept = {var: Var(var.name, INT32) for var in domains if var in used}
        extent = simplify(Max(domains[i].extent + last, ZERO), Facts())
        element = {own: domains[var].extent for var, own in kept.items()} | {distance: extent}
        if (found := preimage(domains, [*kept, i - j + last], element)) is None:
            return None
        (sums,) = stage_over(element, [gathered(flow, found, element, name)], name)
        has_terms = simplify(conjoin(dom.extent > 0 for dom in domains.values()), Facts())
        rest = {var: domains[var] for var in kept} | {distance: Range(ZERO, extent)}
        return Diagonals(places, Flow(conjoin([has_terms, guard]), sums(*rest)), rest)
    return None


def _by_distance(x: Expr, i: Var, j: Var, difference: Expr) -> Expr:
    """Write `j + difference` for `i`. Outside an index nothing would cancel that `j`, so `i - j` goes as a whole."""
    whole: dict[Node, Expr] = {i - j: difference, j - i: -difference}
    return with_values(rewrite(x, lambda y: whole.get(y, y)), {i: j + difference})
