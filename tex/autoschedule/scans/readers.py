"""Which readers of a scan run inside its steps, and the copies that keep its rows for the others."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from tex.arith.poly import Poly
from tex.autoschedule.common.graph import Stored, described, readers_of
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.scans.cells import MOST_LAG, Cell
from tex.schedule.scans.paces import Pace, find_pace
from tex.schedule.stage import Stage
from tex.te.fallbacks import is_fallback
from tex.te.recurrence import ScanOp
from tex.te.tensor import Operation, Tensor
from tex.tir.axis import AxisKind

_MOST_USES = 4  # of one element of the state. With more, a reader is a product that wants tiles of its own
_MOST_FOLLOWERS = 12


class Follower(NamedTuple):
    stage: Stored
    scan: ScanOp
    pace: Pace

    @property
    def is_rewritten(self) -> bool:
        """Whether it reads some fixed row."""
        return self.pace.op is not self.stage.expanded

    @property
    def sums_steps(self) -> bool:
        return self.pace.axis.kind is AxisKind.REDUCE


def find_followers(plan: Plan, cell: Cell, stages: Sequence[Stored], readers: Sequence[Stage]) -> list[Follower]:
    """Find those of the `readers` that keep the scan's pace and its columns."""
    s, scan = plan.schedule, cell.scan
    if scan in s.outputs:
        return []
    parts = {x.op for stage in s.stages if isinstance(stage.op, ScanOp) for x in stage.op.parts}
    free = {x.origin: x for x in stages if x.is_whole and x.origin not in parts}
    followers: list[Follower] = []
    for stage in (free[x.origin_op] for x in readers if x.origin_op in free):
        if not _is_plain(stage, scan) or isinstance(pace := find_pace(stage.expanded, scan), str):
            continue
        is_in_step = (Poly.of(pace.steps) - Poly.of(scan.shape[0])).value == 0 and pace.lag <= MOST_LAG
        if is_in_step and _keeps_columns(cell, [*(x.stage for x in followers), stage]):
            followers.append(Follower(stage, scan, pace))
    return followers[:_MOST_FOLLOWERS]


def _is_plain(stage: Stored, scan: ScanOp) -> bool:
    reads = [x for x in stage.accesses if x.tensor.op is scan]
    uses = math.prod(extent for axis, extent in stage.extents.items() if not any(x.depends_on(axis) for x in reads))
    is_ordered = stage.op.reduction is not None and not stage.takes_any_order
    is_odd = stage.calls_out or is_fallback(stage.op) or any(x.dtype.lanes > 1 for x in stage.op.outputs)
    return stage.is_regular and uses <= _MOST_USES and not is_ordered and not is_odd


def _keeps_columns(cell: Cell, readers: Sequence[Stored]) -> bool:
    """Tell whether each column that all states have is still one, and an axis of each of these readers."""
    kept = [x for x in cell.columns(readers) if all(y.origin in x.axes for y in readers)]
    common = (x for x in cell.columns() if all(y.origin in x.axes for y in cell.updates))
    update = cell.updates[0].origin
    return all(any(y.axes.get(update) is x.axes[update] for y in kept) for x in common)


def needs_any(plan: Plan, stage: Stage, others: Sequence[Stage], scans: Container[Operation]) -> bool:
    """Tell whether a stage needs one of the `others`, or shares loops with what does; but not by way of `scans`."""
    s = plan.schedule
    roots = {x: _root_of(x) for x in s.stages}
    seen, stack = set[Stage](), [s[x] for x in stage.op.input_tensors]
    while stack:
        if (x := stack.pop()) not in seen and x.origin_op not in scans:
            seen.add(x)
            stack += [*(s[y] for y in x.op.input_tensors), *(y for y, root in roots.items() if root is roots[x])]
    return not seen.isdisjoint(others)


def _root_of(stage: Stage) -> Stage:
    while (outer := stage.leader or stage.attachment) is not None:
        stage = outer.stage
    return stage


def copy_rows(plan: Plan, scan: ScanOp, readers: Sequence[Stage], scope: str) -> list[Tensor]:
    """Give some readers a copy of each result of a scan that they read."""
    copies = []
    for x in scan.outputs:
        if own := [y.origin_op.output(0) for y in readers_of(plan, [x]) if y in readers]:
            copies.append(plan.cache_read(x, scope, own, indirect=True))
    return copies


def as_follower(plan: Plan, copy: Tensor, scan: Operation) -> Follower:
    assert isinstance(scan, ScanOp)
    pace = find_pace((stage := described(plan, copy)).expanded, scan)
    assert not isinstance(pace, str)
    return Follower(stage, scan, pace)
