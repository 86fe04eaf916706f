"""What the schedules of products share: finding their operator in a graph, and fusing the stages around it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tex.autoschedule.common.graph import ceil_div
from tex.autoschedule.common.plan import Plan
from tex.errors import ScheduleError, user_line
from tex.schedule.schedule import Schedule, TensorsOrOps
from tex.te.contraction import Contraction, as_contraction
from tex.te.tensor import ComputeOp, Tensor, read_tensor, reads_in
from tex.tir.expr import Expr, IntImm


class FusedProduct(NamedTuple):
    """A product with the elementwise stages around it, which are inlined."""

    plan: Plan
    anchor: Tensor  # the product
    output: Tensor  # the product again, or the end of the elementwise stages after it
    contraction: Contraction

    @property
    def operands(self) -> list[Tensor]:
        return [read_tensor(reads_in(x)[0]) for x in (self.contraction.left, self.contraction.right)]

    @property
    def attrs(self) -> dict[str, Any]:
        return self.anchor.op.attrs

    def accumulator(self) -> Tensor:
        """Add a local stage that holds the product's sums, so that the output is written just once."""
        s = self.plan.schedule
        sums = s.cache_write(self.anchor, "local", wide=True)
        s[sums].sum_in_blocks()
        if self.anchor is not self.output:
            s[self.anchor].compute_inline()
        return sums


def fuse(outs: TensorsOrOps, tag: str) -> FusedProduct:
    """Start a schedule in which all is inlined but the output and the one product that has `tag`."""
    plan = Plan(outs)
    ops = [stage.op for stage in plan.schedule.stages if isinstance(stage.op, ComputeOp)]
    reductions = [op for op in ops if op.reduction is not None]
    found = as_contraction(reductions[0]) if len(reductions) == len(plan.schedule.outputs) == 1 else None
    if found is None or found.op.tag != tag or found.op.shape != ops[-1].shape:
        raise ScheduleError(
            f"this schedule is for one topi.{tag}, with any elementwise stages around it",
            at=user_line(),
            why=f"it is given {', '.join(op.name for op in ops) or 'no computed tensor'}",
            fix="use tex.jit, which schedules any graph",
        )
    for op in ops[:-1]:
        if op is not found.op:
            plan.schedule[op].compute_inline()
    return FusedProduct(plan, found.op.output(0), ops[-1].output(0), found)


def packed_copy(s: Schedule, tensor: Tensor, reader: Tensor, order: Sequence[int]) -> Tensor:
    """Add a local copy of `tensor` for `reader`, with its dimensions in `order`.

    `cache_read` keeps a tensor's layout, but `cache_write` takes that of the loops. So read, reorder, and write.
    """
    copy = s.cache_read(tensor, "local", [reader])
    if list(order) == sorted(order):
        return copy
    s[copy].reorder(*(s[copy].op.axis[dimension] for dimension in order))
    packed = s.cache_write(copy, "local")
    s[copy].compute_inline()
    return packed


def estimate(extent: Expr, guess: int = 1024) -> int:
    """An extent for choosing tiles by: its value, or a guess if it is symbolic."""
    return max(extent.value, 1) if isinstance(extent, IntImm) else guess


def even_tile(extent: int, most: int, multiple: int = 1) -> int:
    """The smallest multiple that covers `extent` in as few tiles as `most` does, so that the last is not a sliver."""
    tiles = ceil_div(extent, most)
    return ceil_div(extent, tiles * multiple) * multiple
