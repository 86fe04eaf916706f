"""How long a symbolic extent is likely to be. The answers guide choices, and no result may depend on them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from functools import reduce
from operator import or_

from tex.arith.facts import Facts
from tex.arith.poly import Poly, integer
from tex.arith.simplify import normalize
from tex.tir.expr import Expr, HintedSize, Var
from tex.tir.indices import with_values

FAR_FROM_HINT = 16  # times, from which a size is worth a schedule of its own
_LEAST = 2  # so that no variable is taken for a dimension that needs no loop


def hint_for(size: int) -> int:
    """Round a size that was seen to a power of two, so that a run with similar sizes finds the same build."""
    return 1 << round(math.log2(max(size, 1)))


def is_foreseen(extent: Expr) -> bool:
    """Whether an extent is a constant, or all its variables have hints."""
    return guess(extent, -1) >= 0


def guess(extent: Expr, unknown: int = 256) -> int:
    """Evaluate an extent at the hints. One that has data in it, or a variable with no hint, is `unknown`."""
    if (value := Poly.of(extent).value) is not None:
        return value
    hints: dict[Var, Expr] = {x: integer(x.hint) for x in extent.variables if isinstance(x, HintedSize)}
    value = normalize(with_values(extent, hints), Facts()).value if hints else None
    return unknown if value is None else max(value, _LEAST)


def guess_size(extents: Iterable[Expr], unknown: int = 256) -> int:
    """Multiply some extents at the hints."""
    return math.prod(guess(x, unknown) for x in extents)


def may_reach(extent: Expr, length: int) -> bool:
    """Whether an extent can be so long, whatever the hints say."""
    return (value := Poly.of(extent).value) is None or value >= length


def degrees(extents: Iterable[Expr]) -> Counter[Var]:
    """Find the power of each variable with which the product of some extents grows."""
    total = Counter[Var]()
    for extent in extents:
        terms = (Counter(var for atom in atoms for var in atom.variables) for atoms in Poly.of(extent).terms)
        total += reduce(or_, terms, Counter[Var]())
    return total


def outgrows(extents: Iterable[Expr], others: Iterable[Expr]) -> bool:
    """Whether some sizes make one product of extents any number of times larger than another."""
    return not degrees(extents) <= degrees(others)
