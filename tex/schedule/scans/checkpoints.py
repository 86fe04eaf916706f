"""A scan that keeps just one row in so many, for readers that go through its rows backwards.

The rows are cut into chunks, counted from the last row. A first scan goes from the start of each chunk to that of the
next. A second fills in the rows of the chunks, each from its own start, so a reader can have one chunk at a time.
Both take the steps as they were written.
"""

from __future__ import annotations

from collections.abc import Sequence

from tex.arith.facts import Facts
from tex.arith.simplify import simplify_index
from tex.schedule.relations import ceil_div
from tex.schedule.rewrites import copy_of
from tex.schedule.scans.chunks import Replacement
from tex.schedule.scans.updates import Update, declare_scan
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp
from tex.tir.expr import And, Expr, Select, const


def from_checkpoints(op: ScanOp, update: Update, size: int, offset: int, name: str) -> Replacement:
    (end, *columns), dtype, padding = op.shape, update.state.dtype, -offset % size
    length = simplify_index(end + padding, Facts())
    count = simplify_index(ceil_div(length, const(size)), Facts())

    def start_of(chunk: Expr) -> Expr:
        """Give the first row of a chunk. That of the earliest may be negative, and then stands for row 0."""
        return length - (chunk + 1) * size

    def leap(state: Sequence[Expr], m: Expr, *i: Expr) -> list[Expr]:
        return update.repeated(state[0], [start_of(count - m), *i], size, lambda row: row > 0)

    def step(state: Sequence[Expr], j: Expr, c: Expr, *i: Expr) -> list[Expr]:
        row = start_of(c) + j
        return [Select(And(row > 0, row < end), update.applied(state[0], [row, *i]), state[0])]

    (starts,) = declare_scan(f"{name}.starts", [count, *columns], dtype, lambda *i: [op.init[0](0, *i)], leap)
    shape = [const(size), count, *columns]
    (rows,) = declare_scan(f"{name}.chunks", shape, dtype, lambda c, *i: [starts(count - 1 - c, *i)], step)
    t, *i = axes = copy_of(op.output(0), name).axis
    back = length - 1 - t.var
    return Replacement([starts, rows], ComputeOp(name, axes, [rows(size - 1 - back % size, back // size, *i)]))
