"""The operations that `cache_write` and `recompute` add for a scan. Nothing here changes a schedule."""

from __future__ import annotations

from collections.abc import Sequence

from tex.arith.poly import Poly
from tex.errors import ScheduleError
from tex.schedule.rewrites import copy_of, redirected
from tex.schedule.stage import Stage
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor


def has_one_shape(scan: ScanOp) -> bool:
    shapes = [[*map(Poly.of, x.shape)] for x in scan.outputs]
    return all(
        len(x) == len(shapes[0]) and all((a - b).value == 0 for a, b in zip(x, shapes[0], strict=True)) for x in shapes
    )


def write_cache(scan: ScanOp, name: str) -> tuple[ScanOp, ComputeOp]:
    """Build a scan with the same cell, and the copy of its results."""
    if not has_one_shape(scan):
        why, fix = "its states have different shapes, so no one stage copies them", "use cache_read for each of them"
        raise ScheduleError(f"cannot cache_write {scan.name}", why=why, fix=fix, kind="bad-scan")
    cache = _like(scan, name, scan.init, scan.update, scan.state_placeholder)
    axes = copy_of(cache.output(0), scan.name).axis
    return cache, ComputeOp(scan.name, axes, [x(*axes) for x in cache.outputs])


def twin_of(scan: ScanOp, cell: Sequence[Stage], name: str) -> tuple[dict[Stage, Operation], ScanOp]:
    """Build a second scan, with its own copy of each stage of the `cell`. That has the inits too, producers first."""
    moves: dict[Tensor, Tensor] = {}
    twins: dict[Stage, Operation] = {}
    for stage in cell:
        op, output = stage.op, stage.origin_op.output(0)
        twin = redirected(op, moves) if isinstance(op, ComputeOp) else PlaceholderOp("", output.shape, output.dtype)
        twins[stage], twin.name = twin, f"{stage.name}.again"
        moves.update(zip(stage.origin_op.outputs, twin.outputs, strict=True))
    parts = ([moves[x] for x in group] for group in (scan.init, scan.update, scan.state_placeholder))
    return twins, _like(scan, name, *parts)


def _like(scan: ScanOp, name: str, *parts: Sequence[Tensor]) -> ScanOp:
    init, update, state = parts
    made = ScanOp(name, init, update, state, scan.inputs, scan.tag, scan.attrs)
    made.scan_axis, made.span = scan.scan_axis, scan.span
    return made
