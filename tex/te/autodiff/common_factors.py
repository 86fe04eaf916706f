"""The gradient of a factor that all the terms of a sum share, which needs only the sum and not its terms.

    O[i, c] = sum(E[i, j] / L[i] * V[j, c], axis=j)      =>      dL[i] = -sum(dO[i, c] * O[i, c] / L[i], axis=c)

The factor may come in through elementwise stages that nothing else reads. It may be a divisor or an exponential, but
no plain multiplier: where that is 0, the sum no longer tells what it multiplied.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Container, Iterator, Mapping
from functools import reduce
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.hints import guess_size
from tex.arith.poly import Poly
from tex.arith.simplify import simplify
from tex.te.autodiff.derivatives import HIDES_NAN, Flow, flows_into_reads, only_where
from tex.te.autodiff.responses import Response, Responses, Term
from tex.te.autodiff.rules import GradientStep
from tex.te.autodiff.stages import stage_over
from tex.te.fallbacks import is_fallback
from tex.te.tensor import ComputeOp, Tensor, read_tensor, reads_in
from tex.tir.api.intrinsics import isfinite
from tex.tir.api.reduction import plain_reducer
from tex.tir.axis import IterVar, Range
from tex.tir.expr import TRUE, Add, Expr, Max, Min, ProducerLoad, Select, Var, const
from tex.tir.halves import widened
from tex.tir.node import find
from tex.tir.queries.conditions import conjoin, is_inside

_SYMBOLIC_TERMS, _SYMBOLIC_EXTENT = 1024, 64  # guesses


class CommonFactor(NamedTuple):
    """A tensor that scales all the terms of the sum `op` alike, and the stages that then pass it no gradient."""

    op: ComputeOp
    tensor: Tensor
    response: Response
    readers: list[ComputeOp]

    def flows(self, grad: Expr, domains: Mapping[Var, Range]) -> Iterator[tuple[Expr, Flow]]:
        """Yield each read of the factor with its gradient, given that of the sum."""
        total = widened(self.op.output(0)(*self.op.axis))
        if any(map(_may_drop_terms, self.readers)):  # then even its gradient may be infinite, as under a square root
            extents = {var: dom.extent for var, dom in domains.items()}
            (counts,) = stage_over(extents, [(total != 0) | isfinite(grad)], f"{self.op.name}.counts", HIDES_NAN)
            grad = only_where(counts(*domains), grad)
        for term in self.response.terms:
            rates = self._into_reads(term, const(1, total.dtype))
            for read, flow in self._into_reads(term, grad * total * const(float(term.number), total.dtype)).items():
                # If a mask leaves no term, the rate may be anything.
                rate = rates[read].value
                is_meant = (total != 0) | isfinite(rate) if rate.reads else TRUE
                yield read, flow._replace(guard=conjoin([flow.guard, is_meant]))

    def _into_reads(self, term: Term, value: Expr) -> dict[ProducerLoad, Flow]:
        flow = Flow(TRUE, _times(value, term.factors).astype(widened(term.moved).dtype))
        return flows_into_reads(term.moved, flow, {self.tensor})


def _may_drop_terms(op: ComputeOp) -> bool:
    if op.reduction is not None and op.reduction.condition is not TRUE:
        return True
    may_be_empty = any(not Poly.of(axis.dom.extent).value for axis in op.reduce_axis)
    return may_be_empty or any(x.dtype.is_float for kind in (Select, Max, Min) for x in find(op.body[0], kind))


def _times(value: Expr, factors: Mapping[Expr, int]) -> Expr:
    value = reduce(operator.mul, [widened(x) for x, power in factors.items() for _ in range(power)], value)
    return reduce(operator.truediv, [widened(x) for x, power in factors.items() for _ in range(-power)], value)


def common_factors(
    op: ComputeOp,
    order: Mapping[GradientStep, int],
    readers: Mapping[Tensor, Collection[GradientStep | None]],
    active: Container[Tensor],
) -> Iterator[CommonFactor]:
    """Find the factors of a sum whose gradients are cheaper by its result.

    `order` numbers the steps, and `readers` has those that give each tensor a gradient, with None for a head.
    """
    whole = op.reduction
    if whole is None or whole.init or plain_reducer(whole.combiner) is not Add or is_fallback(op):
        return
    private, unseen = [op], {x: None for x in op.input_tensors if x in active}
    while unseen:
        del unseen[x := max(unseen, key=lambda x: order.get(x.op, -1))]
        if (response := _response(x, private)) is not None:
            yield CommonFactor(op, x, response, list(private))
            continue
        is_private = x.op in order and x.op.num_outputs == 1 and all(reader in private for reader in readers[x])
        if is_private and isinstance(x.op, ComputeOp) and x.op.reduction is None:
            private.append(x.op)
            unseen |= {y: None for y in x.op.input_tensors if y in active}


def _response(x: Tensor, private: list[ComputeOp]) -> Response | None:
    """Find the response of the sum, which is the first of the `private` stages, if `x` is a factor worth the while."""
    op, responses = private[0], Responses(x)
    if guess_size(x.shape, _SYMBOLIC_EXTENT) > guess_size(op.shape, _SYMBOLIC_EXTENT):
        return None
    for stage in reversed(private):
        if (response := responses.of_stage(stage, 0)) is None:
            return None
        responses.add(stage.output(0), [axis.var for axis in stage.axis], response)
    assert response is not None
    if not response.terms or responses.divides_by_a_multiplier or not _is_cheaper(op, response):
        return None
    if any(read_tensor(y) in responses and read_tensor(y) is not x for t in response.terms for y in reads_in(t.moved)):
        return None
    facts, reads = Facts().within_axes(op.axis), [read for part in response.parts for read in reads_in(part)]
    is_safe = all(simplify(is_inside(y.indices, read_tensor(y).shape), facts) is TRUE for y in reads)
    return response if is_safe else None


def _is_cheaper(op: ComputeOp, response: Response) -> bool:
    """Tell whether an element of the factor has no more results than each of those has terms."""
    terms = guess_size((axis.dom.extent for axis in op.reduce_axis), _SYMBOLIC_TERMS)
    others: list[IterVar] = [axis for axis in op.axis if not response.mentions([axis.var])]
    return terms > 1 and guess_size((axis.dom.extent for axis in others), _SYMBOLIC_EXTENT) <= terms
