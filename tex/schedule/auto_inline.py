"""Inline, all at once, the stages of a certain simplicity that are no outputs and have not been scheduled."""

from __future__ import annotations

from collections.abc import Callable

from tex.errors import ScheduleError
from tex.schedule.schedule import Schedule
from tex.te.tensor import ComputeOp, reads_in
from tex.tir.expr import Expr, IntImm
from tex.tir.node import are_same

Indices = list[Expr]


def _inline(schedule: Schedule, is_simple: Callable[[Indices, Indices], bool]) -> None:
    """Inline each unscheduled stage whose reads pass `is_simple(indices of the read, the stage's own)`."""
    if not isinstance(schedule, Schedule):
        raise ScheduleError(f"expected a schedule, not {schedule!r}", fix="use te.create_schedule(C.op)")
    for stage in schedule.stages:
        op, is_untouched = stage.op, not (stage.relations or stage.attachment or stage.bindings)
        if (
            isinstance(op, ComputeOp)
            and op.reduction is None
            and is_untouched
            and stage.origin_op not in schedule.outputs
        ):
            own: Indices = [axis.var for axis in op.axis]
            if all(is_simple(list(read.indices), own) for part in op.body for read in reads_in(part)):
                stage.compute_inline()


def AutoInlineElemWise(sch: Schedule) -> None:
    """Inline the stages that read only at their own indices.

    Args:
        sch: the schedule, which is changed in place.
    """
    _inline(sch, are_same)


def AutoInlineBroadcast(sch: Schedule) -> None:
    """Inline the stages that read at some of their own indices, in order, and at constants.

    Args:
        sch: the schedule, which is changed in place.
    """

    def is_broadcast(read: Indices, own: Indices) -> bool:
        remaining = map(id, own)
        return all(isinstance(index, IntImm) or id(index) in remaining for index in read)

    _inline(sch, is_broadcast)


def AutoInlineInjective(sch: Schedule) -> None:
    """Inline all stages but reductions.

    Args:
        sch: the schedule, which is changed in place.
    """
    _inline(sch, lambda read, own: True)
