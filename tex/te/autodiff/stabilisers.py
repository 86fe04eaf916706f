"""Find the extrema that only keep a computation in range, as the greatest score does in a softmax.

The outputs do not depend on such a tensor, so its gradient is 0, however many terms it would take to find that out.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Sequence

from tex.arith.facts import Facts
from tex.te.autodiff.responses import Response, Responses
from tex.te.autodiff.rules import GradientStep
from tex.te.autodiff.scatters import ScatterAdd, updates_of
from tex.te.hybrid.op import HybridOp
from tex.te.tensor import ComputeOp, Tensor, read_tensor, reads_in
from tex.tir.api.reduction import plain_reducer
from tex.tir.expr import Const, Max, Min, Var
from tex.tir.node import find


def stabilisers(steps: Sequence[GradientStep], outputs: Collection[Tensor]) -> set[Tensor]:
    """Find the extrema, and the stages that adjust them, on which the outputs provably do not depend."""
    extrema, found = set[Tensor](), set[Tensor]()
    for n, step in enumerate(steps):
        if _is_extremum(step, extrema):
            extrema.add(x := step.outputs[0])
            if x not in outputs and _leaves_still(x, steps[n + 1 :], outputs):
                found.add(x)
    return found


def _is_extremum(step: GradientStep, known: Container[Tensor]) -> bool:
    if len(step.outputs) > 1 or not step.outputs[0].dtype.is_float:
        return False
    if isinstance(step, HybridOp):
        return bool(find(step.kernel, Max) or find(step.kernel, Min))
    if not isinstance(step, ComputeOp):
        return False
    if step.reduction is not None:
        return plain_reducer(step.reduction.combiner) in (Max, Min)
    own = {axis.var for axis in step.axis if not isinstance(axis.dom.extent, Const) or axis.dom.extent.value > 1}
    return any(read_tensor(read) in known and own <= read.variables for read in reads_in(step.body[0]))


def _leaves_still(origin: Tensor, later: Sequence[GradientStep], outputs: Collection[Tensor]) -> bool:
    responses = Responses(origin)
    for step in later:
        if not any(x in responses for x in step.input_tensors):
            continue
        for part, x in enumerate(step.outputs):
            if not x.dtype.is_float:
                continue
            if isinstance(step, ComputeOp):
                own, response = [axis.var for axis in step.axis], responses.of_stage(step, part)
            else:
                own = [Var("i", extent.dtype) for extent in x.shape]
                updates = updates_of(step) if isinstance(step, HybridOp) else None
                response = _of_scatter(responses, updates, own) if updates else None
            if response is None or (response.terms and x in outputs):
                return False
            responses.add(x, own, response)
    return True


def _of_scatter(responses: Responses, updates: list[ScatterAdd], element: list[Var]) -> Response | None:
    """Find the response of a scattered sum, which is known if all the updates of an element share it."""
    found: list[Response] = []
    for domains, indices, (_, value) in updates:
        if not isinstance(value, Const) or value.value:
            found.append(responses.of(value, Facts()).renamed(dict(zip(indices, element, strict=True))))
            if found[-1].mentions(domains) or not found[-1].is_like(found[0]):
                return None
    return found[0] if found and (found[0].is_relative or not found[0].terms) else None
