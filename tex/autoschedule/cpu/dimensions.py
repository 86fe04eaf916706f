"""Neighbouring spatial axes that can be scheduled as one, such as the pixels of a 1 × 1 convolution."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tex.arith.hints import is_foreseen
from tex.arith.poly import Poly
from tex.autoschedule.common.graph import Stored, TensorAccess
from tex.tir.axis import IterVar
from tex.tir.expr import IntImm, ProducerLoad
from tex.tir.node import walk


class Dimension(NamedTuple):
    places: range  # among the stage's axes
    axes: list[IterVar]
    extent: int
    is_even: bool = True  # whether every read steps evenly through it, as vectors need

    def moves(self, access: TensorAccess) -> bool:
        return any(map(access.depends_on, self.axes))

    def sets_limits_of(self, anchor: Stored) -> bool:
        """Whether the terms of a reduction start or end elsewhere as it goes on, so that no tile can cross it."""
        limits = (limit for k in anchor.op.reduce_axis for limit in k.dom)
        return any(axis.var in limit.variables for limit in limits for axis in self.axes)

    def picks_terms_of(self, anchor: Stored) -> bool:
        """Whether the `where` of a reduction depends on it, so that its elements differ in their work."""
        whole = anchor.op.reduction
        return whole is not None and any(axis.var in whole.condition.variables for axis in self.axes)

    def is_plain_in(self, access: TensorAccess) -> bool:
        return all(access.dimension_of(axis) is not None for axis in self.axes)


def dimensions(stages: Sequence[Stored], joined: bool, unevenly: bool = False) -> list[Dimension]:
    """Group the axes of stages that have one shape. Two axes join if every read steps evenly through both.

    The rows of a tile may also be joined `unevenly`, as the pixels of any convolution can: each has its own address.
    """
    first = stages[0]

    def joins(n: int, test: Callable[[TensorAccess, IterVar, IterVar], bool]) -> bool:
        _, inner = pair = first.op.axis[n - 1 : n + 1]
        is_known = all(is_foreseen(x.dom.extent) and first.extents[x] > 1 for x in pair)
        is_undone = test is not _steps_evenly or any(_uses_by_itself(x, x.op.axis[n - 1 : n + 1]) for x in stages)
        is_cheap = not is_undone or isinstance(inner.dom.extent, IntImm)  # with no division by a size
        return (
            is_known
            and is_cheap
            and all(test(x, *stage.op.axis[n - 1 : n + 1]) for stage in stages for x in stage.accesses)
        )

    def dimension(span: range) -> Dimension:
        axes = first.op.axis[span.start : span.stop]
        is_even = all(joins(n, _steps_evenly) for n in span[1:])
        return Dimension(span, axes, math.prod(first.extents[x] for x in axes), is_even)

    test = _steps_with_both if unevenly else _steps_evenly
    starts = [n for n in range(len(first.op.axis)) if not (n and joined and joins(n, test))]
    return [dimension(span) for span in map(range, starts, [*starts[1:], len(first.op.axis)])]


def _uses_by_itself(stage: Stored, axes: Sequence[IterVar]) -> bool:
    """Whether a rule uses one of these axes other than in a subscript, as a mask does."""
    steps = (x for part in stage.expressions for x in walk(part, lambda x: isinstance(x, ProducerLoad)))
    return any(child is axis.var for x in steps for child in x.children for axis in axes)


def run_of(stage: Stored) -> list[IterVar]:
    """List the last reduce axes, as far as they make one run through memory. A term may be the same along it."""
    run = stage.op.reduce_axis[-1:]
    if not stage.takes_any_order or {x.stride(run[0]) for x in stage.accesses} - {0} != {1}:
        return []
    for axis in reversed(stage.op.reduce_axis[:-1]):
        extent, paces = Poly.of(run[0].dom.extent), ([_step(x, k) for k in (axis, run[0])] for x in stage.accesses)
        if not is_foreseen(run[0].dom.extent) or any(
            a is None or b is None or (a - b * extent).value != 0 for a, b in paces
        ):
            break
        run.insert(0, axis)
    return run


def _step(access: TensorAccess, axis: IterVar) -> Poly | None:
    """Find a stride that may be symbolic."""
    step, rest = access.offset.split(axis.var)
    return None if rest.mentions({axis.var}) or step.mentions({axis.var}) else step


def _steps_with_both(access: TensorAccess, outer: IterVar, inner: IterVar) -> bool:
    return access.depends_on(outer) == access.depends_on(inner)


def _steps_evenly(access: TensorAccess, outer: IterVar, inner: IterVar) -> bool:
    if not access.depends_on(outer) and not access.depends_on(inner):
        return True
    first, second = access.dimension_of(outer), access.dimension_of(inner)
    if first is None or second != first + 1:
        return False
    return (Poly.of(access.tensor.shape[first + 1]) - Poly.of(inner.dom.extent)).value == 0
