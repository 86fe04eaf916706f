"""The words in which a claim about a program is put to isl and to the user.

A claim is proved, refuted by an example, or left as a condition for the call to check. Only the last two are verdicts.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from tex.arith.facts import opposite
from tex.arith.isl.failures import Failure
from tex.errors import TexError
from tex.schedule.leaves import Leaves
from tex.schedule.relations import Split
from tex.tir import expr as e
from tex.tir.axis import Range
from tex.tir.expr import Expr, Var
from tex.tir.function import Requirement
from tex.tir.node import find
from tex.tir.queries.conditions import is_inside

Verdict = TexError | Requirement


def within(ranges: Mapping[Var, Range]) -> list[Expr]:
    return [is_inside([e.Sub(var, dom.min)], [dom.extent]) for var, dom in ranges.items()]


def required(
    failure: Failure, what: str, fix: str, involved: Iterable[Expr] = (), axes: Iterable[Var] = ()
) -> Requirement:
    sizes = {var: None for x in (failure.when, *involved) for var in find(x, Var) if var.dtype.is_integer}
    shown = [var for var in sizes if var not in set(axes)]
    values = [word for place, var in enumerate(shown) for word in (", " if place else " when ", f"{var.name} = ", var)]
    return Requirement(opposite(failure.when), (what, *values), fix)


def as_text(example: Mapping[Expr, object]) -> str:
    return ", ".join(f"{thing} = {value}" for thing, value in example.items())


def split_requirements(stage: Leaves) -> Iterator[Requirement]:
    for split in (x for x in stage.relations if isinstance(x, Split) and x.size.variables):
        what = f"{split.parent.name} of {stage.name} is split by {split.size}, which must be at least 1 but is "
        yield Requirement(e.GE(split.size, e.ONE), (what, split.size), "pass a size of at least 1")
