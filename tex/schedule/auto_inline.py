"""Inline, all at once, the stages of a certain simplicity that are no outputs and have not been scheduled."""

from __future__ import annotations

from collections.abc import Callable

from tex.errors import ScheduleError
from tex.schedule.schedule import Schedule
from tex.te.tensor import ComputeOp, reads_in
from tex.tir.expr import Expr, IntImm

Indices = list[Expr]


def _inline(schedule: Schedule, is_simple: Callable[[Indices, Indices], bool]) -> None:
    """`is_simple` is given the indices of a read, and the stage's own."""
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
    """Those that read only at their own indices."""
    _inline(sch, lambda read, own: list(map(id, read)) == list(map(id, own)))


def AutoInlineBroadcast(sch: Schedule) -> None:
    """Those that read at some of their own indices, in order, and at constants."""

    def is_broadcast(read: Indices, own: Indices) -> bool:
        remaining = map(id, own)
        return all(isinstance(index, IntImm) or id(index) in remaining for index in read)

    _inline(sch, is_broadcast)


def AutoInlineInjective(sch: Schedule) -> None:
    """All but reductions."""
    _inline(sch, lambda read, own: True)
