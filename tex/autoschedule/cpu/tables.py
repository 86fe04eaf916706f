"""Tables from which data picks elements, alike for all channels, as it picks the pixels that a sampler reads.

Y[c, i] = X[c, pick[i]]      =>      turned[p, c] = X[c, p];    Y'[i, c] = turned[pick[i], c];    Y[c, i] = Y'[i, c]

With the channels last, each pick is one load of a vector, and its index is computed and tested once.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from tex.autoschedule.common.graph import Stored, TensorAccess, estimate, unplaced_stages
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.common.plan import Plan, rearranged
from tex.te.fallbacks import is_fallback
from tex.te.tensor import Operation, Tensor
from tex.tir.axis import IterVar
from tex.tir.expr import IntImm

_LEAST_READS = 2  # of each element of a table, to repay turning it


def picks_along(access: TensorAccess, axis: IterVar) -> bool:
    """Whether data chooses anew at each step of an axis."""
    return any(atom.reads and axis.var in atom.variables for atom in access.offset.atoms)


def _channels(stage: Stored, machine: Machine) -> IterVar | None:
    """Find an axis, long enough for vectors, that shares the picks of a table but is not its last."""
    tables = [x for x in stage.accesses if x.indices and any(atom.reads for atom in x.indices[-1].atoms)]
    if not tables or not stage.is_regular or not stage.is_whole or is_fallback(stage.op) or stage.op.num_outputs > 1:
        return None
    shapes = [x.shape for x in {x.tensor: None for x in tables}]
    if not all(isinstance(n, IntImm) for shape in shapes for n in shape):
        return None
    if stage.steps * len(tables) < _LEAST_READS * sum(math.prod(map(int, shape)) for shape in shapes):
        return None
    axes = (
        x for x in (*stage.op.axis, *stage.op.reduce_axis[-1:]) if 2 * estimate(x) * stage.bits >= machine.vector_bits
    )
    shared = (x for x in axes if all(y.dimension_of(x) is not None and not picks_along(y, x) for y in tables))
    return max(shared, key=estimate, default=None)


def turn_tables(plan: Plan, stages: list[Stored], but: Collection[Operation], machine: Machine) -> list[Stored]:
    """Give the stages that pick from tables operands with their channels last, and return all stages."""
    readers: dict[tuple[Tensor, int], list[Tensor]] = {}
    elementwise = []
    for stage in (x for x in stages if x.op not in but and not x.keeps_order):
        if (axis := _channels(stage, machine)) is None or not plan.choose(stage.tensor, "turned", True, [False]):
            continue
        places = {x.tensor: place for x in stage.accesses if (place := x.dimension_of(axis)) is not None}
        for tensor, place in ((x, n) for x, n in places.items() if n < x.ndim - 1):
            readers.setdefault((tensor, place), []).append(stage.tensor)
        if stage.op.reduction is None and axis is not stage.op.axis[-1]:
            elementwise.append((stage, axis))
    for (tensor, place), own in readers.items():
        axes = plan[copy := plan.cache_read(tensor, "global", own, indirect=True)].op.axis
        rearranged(plan, copy, sorted(axes, key=lambda x: x is axes[place]), "global")
    turned = set()
    for stage, axis in elementwise:
        axes = plan[stage.tensor].op.axis
        plan[stage.tensor].reorder(*sorted(axes, key=lambda x: x is axis))
        turned.add(plan.cache_write(stage.tensor, "global").op)
        plan[stage.tensor].reorder(*axes)
    stages = unplaced_stages(plan) if readers or turned else stages
    for stage in (x for x in stages if x.origin in turned):
        stage.is_result = True  # so that it stays whole: inside its copy's loops it would have single channels
    return stages
