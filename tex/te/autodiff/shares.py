"""The gradient of exponentials that are divided by their sum, which needs only the quotients.

Y[i, j] = exp(A[i, j]) / sum(exp(A[i, k]), axis=k)    =>    dA = Y * (dY - sum(dY[i, k] * Y[i, k], axis=k))
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from tex.te.autodiff.stages import stage_over
from tex.te.tensor import ComputeOp, Operation, Tensor, read_tensor
from tex.tir.api import reduction
from tex.tir.api.reduction import plain_reducer
from tex.tir.axis import AxisKind, Range, new_axis
from tex.tir.expr import TRUE, Add, Call, Div, Expr, ProducerLoad, Var, const
from tex.tir.indices import with_values


class Shares(NamedTuple):
    """A stage of such quotients: the `exponent` at its axes, and those of them that the sum runs over."""

    op: ComputeOp
    exponent: Expr
    summed: list[Var]

    def gradient(self, grad: Expr, domains: Mapping[Var, Range]) -> Expr:
        """Return the gradient of the exponent, given that of the quotient."""
        share = self.op.output(0)(*self.op.axis)
        axes = {var: new_axis(var.name, domains[var], AxisKind.REDUCE) for var in self.summed}
        term = with_values(grad * share, {var: axis.var for var, axis in axes.items()})
        rows = {var: dom.extent for var, dom in domains.items() if var not in axes}
        (mean,) = stage_over(rows, [reduction.sum(term, axis=[*axes.values()])], f"{self.op.name}.grad.mean")
        return share * (grad - mean(*rows))


def as_shares(op: ComputeOp, is_private: Callable[[Tensor, Collection[Operation]], bool]) -> Shares | None:
    """Recognise such a stage. `is_private` tells whether a tensor takes its gradient from just some operations."""
    match op.body:
        case [Div(power, ProducerLoad(Tensor(op=ComputeOp() as total), row))] if op.body[0].dtype.bits >= 32:
            whole, own = total.reduction, {axis.var: axis.dom for axis in op.axis}
        case _:
            return None
    if whole is None or whole.init or whole.condition is not TRUE or plain_reducer(whole.combiner) is not Add:
        return None
    kept = {x: None for x in row if isinstance(x, Var) and x in own}
    summed = [var for var in own if var not in kept]
    if [own[x] for x in (*kept, *summed)] != [axis.dom for axis in total.root_axes] or len(kept) != len(row):
        return None
    term = with_values(whole.source[0], dict(zip((x.var for x in total.root_axes), (*kept, *summed), strict=True)))
    if term is not power or whole.combiner.identity_element[0] is not const(0, term.dtype):
        return None
    if isinstance(power, ProducerLoad) and isinstance(stage := read_tensor(power).op, ComputeOp):
        if not is_private(read_tensor(power), [op, total]):
            return None
        power = with_values(stage.body[0], dict(zip((x.var for x in stage.axis), power.indices, strict=True)))
    if type(power) is Call and power.name == "exp" and is_private(total.output(0), [op]):
        return Shares(op, power.args[0], summed)
    return None
