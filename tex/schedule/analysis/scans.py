"""Which stages a scan computes anew in each step."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from tex.arith.poly import Poly
from tex.errors import ExpressionError, ScheduleError
from tex.schedule.relations import Slide
from tex.schedule.stage import Stage
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, Operation, Tensor, read_tensor, reads_in
from tex.tir.expr import Expr, ProducerLoad


def find_cells(stages: Sequence[Stage], results: Collection[Operation]) -> dict[Operation, ScanOp]:
    """Find the scan of each operation that is an update of one, or needs its state."""
    scans = [stage.op for stage in stages if isinstance(stage.op, ScanOp)]
    cells: dict[Operation, ScanOp] = {}
    homes: dict[Operation, ScanOp] = {}
    for scan in scans:
        for part in scan.parts:
            if homes.setdefault(part.op, scan) is not scan or part.op in results:
                why = (
                    "it is also a part of another scan" if homes[part.op] is not scan else "it is also wanted by itself"
                )
                what = f"{part.name} cannot be computed into {scan.name}"
                fix = f"take its rows from {scan.name}, or declare a second tensor like it"
                raise ScheduleError(what, at=part.op.span, why=why, fix=fix, kind="bad-scan")
        cells |= {part.op: scan for part in (*scan.state_placeholder, *scan.update)}
    for stage in stages if scans else ():
        op = stage.origin_op
        needed = {cells[x.op] for x in stage.op.input_tensors if x.op in cells} - {op}
        for scan in needed:
            is_init = op in homes and op not in cells
            if cells.setdefault(op, scan) is not scan or is_init or op in results or not isinstance(op, ComputeOp):
                raise ExpressionError(
                    f"{op.name} needs the state of {scan.name}, which exists only while that scan runs",
                    at=op.span,
                    why="only its updates, and the te.compute stages on the way to them, can read it",
                    fix=f"read the result, {scan.name}, instead",
                    kind="bad-scan",
                )
    return cells


def cell_of(scan: ScanOp, stages: Sequence[Stage]) -> list[Stage]:
    """List the stages of a scan's states, inits and updates, and all others that need a state."""
    cells, inits = find_cells(stages, ()), {x.op for x in scan.init}
    return [x for x in stages if cells.get(x.origin_op) is scan or x.origin_op in inits]


def find_runs(stages: Sequence[Stage]) -> set[Operation]:
    """Find the operations that run in the steps of a carried scan: its own, and those that follow it."""
    carried = (x.op for x in stages if isinstance(x.op, ScanOp) and x.attachment is not None)
    followers = (x for x in stages if any(isinstance(relation, Slide) for relation in x.relations))
    return {x.origin_op for x in (*followers, *(x for scan in carried for x in cell_of(scan, stages)))}


def find_feeders(ops: Mapping[Operation, Operation], results: Collection[Operation]) -> set[Operation]:
    """Find the computes that only updates need. `ops` maps each original to its form now, producers first.

    As their rule need make sense only at the steps that the scan takes, `state[t - 1]` is no mistake for t = 0.
    """
    updates = {x.op for op in ops if isinstance(op, ScanOp) for x in op.update}
    feeders: set[Operation] = set()
    wanted = set(results)
    for original, op in reversed(list(ops.items())) if updates else ():
        if isinstance(op, ComputeOp) and original not in wanted:
            feeders.add(original)
        elif original not in updates:
            wanted.update(x.op for x in op.input_tensors)
    return feeders


def rows_ahead(op: Operation, read: ProducerLoad) -> int | None:
    """Give the distance from the row that `op` computes to the one that it reads, if that is a constant."""
    return (Poly.of(read.indices[0]) - Poly.atom(op.axis[0].var)).value if op.axis else None


def rows_done(scan: ScanOp, stages: Sequence[Stage]) -> dict[Tensor, Expr]:
    """Count the rows that are right during a step, in a scan's tensors and in those that follow them row by row."""
    step = scan.scan_axis.var
    ahead = dict.fromkeys(scan.state_placeholder, 0) | dict.fromkeys(scan.update, 1)
    for stage in (x for x in stages if isinstance(x.op, ComputeOp)):
        reads = [x for part in stage.op.body for x in reads_in(part) if x.producer in ahead]
        leads = [ahead[read_tensor(x)] - shift for x in reads if (shift := rows_ahead(stage.op, x)) is not None]
        ahead = dict.fromkeys(stage.origin_op.outputs if leads else (), min(leads, default=0)) | ahead
    return {tensor: step + rows for tensor, rows in ahead.items()}
