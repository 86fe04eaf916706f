"""Helpers for those who write operators and schedules, under TVM's names."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from tex.arith.analyzer import Analyzer
from tex.schedule.schedule import Schedule
from tex.te.tensor import ComputeOp, Operation
from tex.tir.expr import ONE, Expr
from tex.tir.tracing import number_for_user
from tex.topi.ops.operands import get_const_int, get_const_tuple, ravel_index, unravel_index
from tex.topi.tag import is_injective

if TYPE_CHECKING:
    from typing import Any  # only here, as in TVM that name means an extent

__all__ = [
    "equal_const_int",
    "get_const_float",
    "get_const_int",
    "get_const_tuple",
    "prod",
    "ravel_index",
    "simplify",
    "traverse_inline",
    "unravel_index",
]


def simplify(expr: Any) -> Any:
    """Simplify an expression. A Python number stays one."""
    return Analyzer().simplify(expr) if isinstance(expr, Expr) else expr


def get_const_float(expr: Any) -> float:
    return float(simplify(expr))


def equal_const_int(expr: Any, value: int) -> bool:
    return Analyzer().can_prove_equal(number_for_user(expr), number_for_user(value))


def prod(x: Iterable[Any]) -> Any:
    return math.prod(x, start=ONE)


def traverse_inline(s: Schedule, final_op: Operation, callback: Callable[[Operation], object]) -> None:
    """Go back from `final_op` through injective operations, and inline those that are not outputs.

    `callback` is given each operation that this reaches, producers first. The first that is not injective is included.
    """
    reached = {final_op}
    for stage in reversed(s.stages):
        if (op := stage.origin_op) in reached and is_injective(op.tag):
            reached.update(x.op for x in op.input_tensors if isinstance(x.op, ComputeOp))
            if op not in s.outputs:
                stage.compute_inline()
    for stage in s.stages:
        if stage.origin_op in reached:
            callback(stage.origin_op)
