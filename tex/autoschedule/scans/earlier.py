"""The earlier scans that a run reads and can compute again by itself, as a backward pass does the forward scan."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tex.arith.poly import Poly
from tex.autoschedule.common.graph import Stored, readers_of, unplaced_stages
from tex.autoschedule.scans.cells import Cell, Column, find_cell
from tex.autoschedule.scans.readers import Follower, find_followers, needs_any
from tex.autoschedule.scans.runs import Run
from tex.schedule.stage import Stage
from tex.te.recurrence import ScanOp


@dataclass(eq=False)
class Earlier:
    """A scan that a run reads by its own columns. `places` has the dimension of the first state for each of those."""

    run: Run
    cell: Cell
    places: list[int]
    others: list[Follower]  # its readers outside the run, none of which needs it stored

    def bring_others(self) -> None:
        """Make its other readers followers in the run, if all can come, so that it is computed just once."""
        run, plan, guests = self.run, self.run.plan, [x.stage for x in self.others]
        own, new = ([plan.schedule[x.origin] for x in group] for group in (_stages_of(run), guests))
        scans = run.cell.scan, self.cell.scan
        is_alike = (Poly.of(scans[0].shape[0]) - Poly.of(scans[1].shape[0])).value == 0
        columns = _joint_columns(run, self.cell, guests)
        if not is_alike or columns is None or any(x.is_rewritten for x in self.others):
            return
        if any(needs_any(plan, x, new, ()) for x in own) or any(needs_any(plan, x, own + new, scans) for x in new):
            return
        for column, joint in zip(run.columns, columns, strict=True):
            column.axes |= {x.origin: joint.axes[x.origin] for x in guests}
        run.followers[:0] = self.others

    def take(self) -> tuple[ScanOp, list[Stage]]:
        """Return the scan if only the run reads it, and otherwise a second one like it; and its readers."""
        plan, own = self.run.plan, _readers_in(self.run, self.cell.scan)
        if len(own) == len(readers_of(plan, self.cell.scan.outputs)):
            return self.cell.scan, own
        again = plan.recompute(self.cell.tensor, [x.origin_op.output(0) for x in own]).op
        assert isinstance(again, ScanOp)
        return again, own


def find_earlier(run: Run, suits: Callable[[Cell], bool]) -> Iterator[Earlier]:
    plan = run.plan
    for scan in dict.fromkeys(x.tensor.op for stage in _stages_of(run) for x in run.cell.operands(stage)):
        if not isinstance(scan, ScanOp) or scan in plan.schedule.outputs or not run.columns or run.chunks:
            continue
        cell = find_cell(plan, scan, stages := unplaced_stages(plan))
        if cell is not None and suits(cell) and (columns := _joint_columns(run, cell, ())) is not None:
            own, first = _readers_in(run, scan), scan.update[0].op
            others = [x for x in readers_of(plan, scan.outputs) if x not in own]
            if len(followers := find_followers(plan, cell, stages, others)) == len(others):
                yield Earlier(run, cell, [first.axis.index(x.axes[first]) for x in columns], followers)


def _stages_of(run: Run) -> list[Stored]:
    return [*run.cell.stages, *(x.stage for x in run.followers)]


def _readers_in(run: Run, scan: ScanOp) -> list[Stage]:
    inside = {x.origin for x in _stages_of(run)}
    return [x for x in readers_of(run.plan, scan.outputs) if x.origin_op in inside]


def _joint_columns(run: Run, other: Cell, guests: Sequence[Stored]) -> list[Column] | None:
    """Find the column of another scan that goes with each of the run's, if its states and `guests` have them all."""
    first = run.followers[-1].stage.origin
    joint = run.cell.columns([*(x.stage for x in run.followers), *guests], [other])
    found = [next((y for y in joint if y.axes.get(first) is x.axes[first]), None) for x in run.columns]
    complete = [x for x in found if x is not None and all(y.origin in x.axes for y in (*other.updates, *guests))]
    return complete if len(complete) == len(found) else None
