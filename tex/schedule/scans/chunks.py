"""A scan whose update is affine in its state, `h = a * h + b`, cut into chunks of steps that run side by side.

1. Each chunk finds its own `slope`, the product of its `a`, and its `total`, where it would end if it started at 0.
2. A short scan over the chunks finds where each starts: `slope * start + total` of the one before.
3. Each chunk takes its steps from there, by the update as it was written.

A slope may overflow or vanish where the recurrence itself does not, and a large one cancels badly. So each chunk also
notes its largest `growth`, and step 2 has a fallback that takes the steps of an unusual chunk one by one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.simplify import simplify, simplify_index
from tex.dtype import FLOAT32, FLOAT64
from tex.schedule.relations import ceil_div
from tex.schedule.rewrites import copy_of
from tex.schedule.scans.updates import Update, declare_scan
from tex.te.declare import compute, placeholder
from tex.te.fallbacks import FALLBACK
from tex.te.recurrence import ScanOp, scan
from tex.te.tensor import ComputeOp, Tensor
from tex.tir import expr as e
from tex.tir.expr import Expr, Select, Var, const
from tex.tir.indices import as_list

_MOST_GROWTH = 64.0
_LEAST_SLOPE = {FLOAT32: 2.0**-100, FLOAT64: 2.0**-900}  # a smaller one is 0, as subnormals are slow
_NEGLIGIBLE = 2.0**-64  # beside a result


class Replacement(NamedTuple):
    """The scans that take the place of one, and the `copy` that gives its rows from the last of them."""

    scans: list[Tensor]
    copy: ComputeOp


def why_not_in_chunks(update: Update) -> str:
    if (dtype := update.state.dtype) not in _LEAST_SLOPE and not (dtype.is_integer and dtype.bits >= 8):
        return f"its state is {dtype}, and each of its steps rounds too much to leave any out"
    return "its update is not of the form a * state + b" if update.slope is None else ""


def in_chunks(op: ScanOp, update: Update, size: int, name: str) -> Replacement:
    length, *columns = op.shape
    count = simplify_index(ceil_div(length, const(size)), Facts())
    ends = _ends(update, size, [count - 1, *columns], name)
    starts = _starts(update, size, op.init[0], ends, f"{name}.starts")

    def step(state: Sequence[Expr], j: Var, c: Var, *i: Expr) -> list[Expr]:
        exists = simplify(c * size + j < length, Facts().within_extents({j: const(size), c: count}))
        return [e.fold(Select(exists, update.applied(state[0], [c * size + j, *i]), state[0]))]

    (rows,) = declare_scan(f"{name}.chunks", [size, count, *columns], starts.dtype, lambda *i: [starts(*i)], step)
    t, *i = axes = copy_of(op.output(0), name).axis
    copy = ComputeOp(name, axes, [rows(t.var % size, t.var // size, *i)])
    return Replacement([ends[0].op.input_tensors[0], starts, rows], copy)


def _ends(update: Update, size: int, shape: Sequence[Expr], name: str) -> list[Tensor]:
    """Declare the total of each chunk but the last; its slope, unless that is 1; and for floats then its growth."""
    dtype, slope = update.state.dtype, update.slope
    assert slope is not None
    zero, one = const(0, dtype), const(1, dtype)
    first = [zero] if slope is one else [zero, one, one] if dtype.is_float else [zero, one]

    def step(state: Sequence[Expr], j: Expr, c: Expr, *i: Expr) -> list[Expr]:
        total, a = update.applied(state[0], [c * size + j, *i]), update.at(slope, [c * size + j, *i])
        if len(state) < 3:
            return [total, *(x * a for x in state[1:])]
        product = Select(abs(state[1] * a) < _LEAST_SLOPE[dtype], zero, state[1] * a)
        # Once it is too large it stays so, since what has cancelled or overflowed by then is lost.
        growth = Select(state[2] > _MOST_GROWTH, state[2], e.Max(state[2] * abs(a), one))
        return [total, product, growth]

    running = declare_scan(f"{name}.totals", [size + 1, *shape], dtype, lambda *_: first, step)
    return as_list(compute(shape, lambda *i: [x(size, *i) for x in running], f"{name}.ends"))


def _starts(update: Update, size: int, init: Tensor, ends: Sequence[Tensor], name: str) -> Tensor:
    shape = [simplify_index(ends[0].shape[0] + 1, Facts()), *init.shape[1:]]
    state = placeholder(shape, init.dtype, f"{name}.state")

    def quick(c: Expr, *i: Expr) -> Expr:
        return (state(c - 1, *i) * ends[1](c - 1, *i) if ends[1:] else state(c - 1, *i)) + ends[0](c - 1, *i)

    def is_unusual(c: Expr, *i: Expr) -> Expr:
        """Tell whether a chunk grows, gives nothing finite, or has lost a start that may still count."""
        (_, slope, growth), result = (x(c - 1, *i) for x in ends), abs(quick(c, *i))
        lost = abs(state(c - 1, *i)) * (_LEAST_SLOPE[init.dtype] * _MOST_GROWTH / _NEGLIGIBLE)
        is_kept = e.Or(e.NE(slope, const(0, init.dtype)), lost <= result)
        return e.Not(e.And(e.And(growth <= _MOST_GROWTH, result < float("inf")), is_kept))

    def plain(c: Expr, *i: Expr) -> list[Expr]:
        return update.repeated(state(c - 1, *i), [(c - 1) * size, *i], size, lambda _: is_unusual(c, *i))

    if len(ends) < 3:
        step = compute(shape, quick, f"{name}.next")
    else:
        slow = as_list(compute(shape, plain, f"{name}.plain", attrs=FALLBACK))[0]
        step = compute(shape, lambda *i: Select(is_unusual(*i), slow(*i), quick(*i)), f"{name}.next")
    return scan(compute(init.shape, init, f"{name}.init"), step, state, name=name)
