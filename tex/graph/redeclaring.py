"""A stage once more, with other axes and other reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tex.te.autodiff.stages import stage_over
from tex.te.tensor import ComputeOp, Tensor
from tex.tir.axis import IterVar, Range
from tex.tir.expr import Expr, ProducerLoad, Var, map_reads


def redeclared(
    op: ComputeOp,
    extents: Mapping[Var, Expr],
    read: Callable[[ProducerLoad], Expr],
    attrs: Mapping[str, Any] | None = None,
) -> Sequence[Tensor]:
    """Declare `op` over the variables of `extents`, with what `read` gives for each read, also in a sum's limits."""
    body = [map_reads(part, read) for part in op.body]
    if op.reduction is not None:
        axes = tuple(IterVar(Range(*(map_reads(n, read) for n in x.dom)), x.var, x.kind) for x in op.reduce_axis)
        body = [part.replace(axis=axes) for part in body]
    made = stage_over(extents, body, op.name, op.attrs if attrs is None else attrs)
    made[0].op.span = op.span
    return made
