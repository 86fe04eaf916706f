"""Which reductions run as products of matrices, and on which cores."""

from __future__ import annotations

import math
from collections.abc import Collection

from tex.autoschedule.common.graph import Stored, work
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.gpu.matrices import as_matrices, find_matrices
from tex.autoschedule.gpu.products import on_plain_cores
from tex.base.chips import Chip
from tex.te.contraction import Contraction

_LEAST_SIDE = 48  # of a product that is worth tiles of 64
_FETCH_WORK = 6  # operations for an element, which a product may repeat in each block


def schedule_contraction(
    plan: Plan, chip: Chip, anchor: Stored, out: Stored, stages: list[Stored]
) -> Collection[Stored] | None:
    """Schedule a reduction and its epilogue `out` as a product of matrices, or return None if it is none worth that.

    The result lists those of the `stages` that it has taken in as operands.
    """
    if (found := _large_product(plan, anchor)) is None:
        return None
    inlined = [x for x in anchor.op.input_tensors if plan.schedule[x].is_inlined]
    on_plain_cores(plan, as_matrices(plan, found, anchor.tensor, out.tensor, by_elements=inlined))
    return _inline_into_fetches(plan, anchor, stages)


def _large_product(plan: Plan, anchor: Stored) -> Contraction | None:
    if not anchor.is_whole or (found := find_matrices(anchor.op)) is None:
        return None
    is_large = all(math.prod(anchor.extents[axis] for axis in side) >= _LEAST_SIDE for side in (found.m, found.n))
    return found if is_large and plan.choose(anchor.tensor, "as_matrices", True, [False]) else None


def _inline_into_fetches(plan: Plan, anchor: Stored, stages: list[Stored]) -> list[Stored]:
    """Inline operands such as a padded image, which cost less in each fetch than in a kernel of their own."""
    inlined = []
    for x in (x for x in stages if x.only_reader is anchor and x.op.reduction is None):
        is_cheap = work(x.expressions) <= _FETCH_WORK and len(x.accesses) <= 1
        if not x.calls_out and plan.choose(x.tensor, "in_fetch", is_cheap, [True, False]):
            plan[x.tensor].compute_inline()
            inlined.append(x)
    return inlined
