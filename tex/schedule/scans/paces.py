"""The *pace* of a scan's reader: at which step it can compute each of its own rows. `follow` makes that a loop.

    Y[t] = H[t + 1]           step s computes Y[s - 1]
    Y[t] = H[last - t]        step s computes Y[last - s]
    Y = H[last]               only the last step computes Y

The last of these first gets an axis of one iteration, over which it reduces.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import maximum, normalize
from tex.schedule.hybrid.accumulations import InOrder
from tex.te.guarded_reads import guarded_reads, map_guarded_reads
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, read_tensor, reads_in
from tex.tir.axis import AxisKind, IterVar, Range, new_axis
from tex.tir.expr import GE, ONE, TRUE, ZERO, Expr, ProducerLoad, Reduce, Var, const


class Pace(NamedTuple):
    """Step `s` of `steps` computes the position `sign * s + offset` of `axis`, and looks back `lag` rows for it."""

    op: ComputeOp  # the reader, rewritten if it read some fixed row
    axis: IterVar
    sign: int
    offset: Expr
    steps: Expr
    lag: int


def find_pace(op: ComputeOp, scan: ScanOp) -> Pace | str:
    """Find the pace of a rule whose inlined stages are expanded, or say why it has none."""
    first = [
        *(op.reduction.init if op.reduction is not None else ()),
        *(x for axis in op.reduce_axis for x in axis.dom),
    ]
    if any(read_tensor(x).op is scan for part in first for x in reads_in(part)):
        return f"it reads {scan.name} before its reduction starts"
    own = {x.var for x in op.root_axes}
    rows = [normalize(x.indices[0], Facts()) for part in op.body for x in reads_in(part) if read_tensor(x).op is scan]
    if not rows:
        return f"it does not read {scan.name}, itself or through inlined stages"
    moving = [x for x in rows if x.mentions(own)]
    axis = next((x for x in op.root_axes if moving and moving[0].mentions({x.var})), None)
    if axis is None:
        axis = new_axis("row", Range(ZERO, ONE), AxisKind.REDUCE)
    row = moving[0] if moving else rows[0] + Poly.atom(axis.var)
    slope, rest = row.split(axis.var)
    if slope.value not in (1, -1) or any(x.reads or x.variables & own for x in (rest.expr(), *axis.dom)):
        return f"it reads the row {row.expr()}, which does not move by one with a single axis"
    facts = Facts([GE(scan.scan_axis.dom.extent, ZERO), GE(scan.scan_axis.dom.min, ZERO)])
    if (leads := _leads(op, scan, row, facts.within_axes(dict.fromkeys([*op.root_axes, axis])))) is None:
        return f"the rows that it reads are no fixed distance from {row.expr()}"
    if len(moving) < len(rows):
        op = _reading_rows(op, scan, row, leads)
        op = op if moving else _with_axis(op, axis)

    sign, length, count = slope.value, Poly.of(scan.shape[0]), Poly.of(axis.dom.extent)
    start = rest + Poly.of(axis.dom.min) * sign + max(leads.values())  # the newest row that position 0 reads
    low, high = (start, start + count - 1) if sign > 0 else (start - count + 1, start)
    delay = 0 if facts.is_nonnegative(low) else None if low.value is None else -low.value
    if delay is None:
        return f"it cannot be proved that the first row that it reads, {low.expr()}, is at least 0"
    if sign < 0 and not delay and facts.proves_less(high + 1, length):
        delay = 1  # a gradient then reads the same inputs as the step that it runs in
    steps = maximum(length, high + delay + 1, facts).expr()
    lag = delay + max(leads.values()) - min(leads.values())
    return Pace(op, axis, sign, ((start + delay) * -sign).expr(), steps, lag)


_Leads = dict[tuple[ProducerLoad, Expr], int]  # of each read, under each of its conditions


def _leads(op: ComputeOp, scan: ScanOp, row: Poly, facts: Facts) -> _Leads | None:
    """Find how far ahead of `row` each read is. Under `t == 0`, the row `last` is the row `last - t`."""
    found = {}
    for read, condition in (x for part in op.body for x in guarded_reads(part) if read_tensor(x[0]).op is scan):
        lead = normalize(read.indices[0], Facts()) - row
        if (value := lead.value) is None:
            there = facts.assuming(condition)
            near = (n for n in (0, -1, 1) if there.is_nonnegative(lead - n) and there.is_nonnegative(-lead + n))
            if (value := next(near, normalize(lead.expr(), there).value)) is None:
                return None
        found[read, condition] = value
    return found


def _reading_rows(op: ComputeOp, scan: ScanOp, row: Poly, leads: _Leads) -> ComputeOp:
    def moved(read: ProducerLoad, condition: Expr) -> Expr:
        if read_tensor(read).op is not scan:
            return read
        return read.replace(indices=((row + leads[read, condition]).expr(), *read.indices[1:]))

    return op.with_body([map_guarded_reads(part, moved) for part in op.body])


def _with_axis(op: ComputeOp, axis: IterVar) -> ComputeOp:
    if op.reduction is not None:
        return op.with_body([part.replace(axis=(axis, *op.reduction.axis)) for part in op.body])
    latest = _keeping_the_latest(op.body)
    return op.with_body([Reduce(latest, tuple(op.body), (axis,), TRUE, (), n) for n in range(op.num_outputs)])


def _keeping_the_latest(terms: Sequence[Expr]) -> InOrder:
    old, new = (tuple(Var(name, x.dtype) for x in terms) for name in "xy")
    return InOrder("latest", old, new, new, tuple(const(0, x.dtype) for x in terms))
