"""The gradient of a product's operand as a whole, for an operand that is more than a read.

    Y[i, j] = sum(T[pick[i], k] * W[k, j])      =>      G[i, k] = sum(dY[i, j] * W[k, j]);    dT[pick[i], k] += G[i, k]

`G` is a product again. Without it, the scatter would add each of its terms by itself.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping

from tex.arith.facts import Facts
from tex.arith.hints import guess_size
from tex.arith.simplify import simplify
from tex.te.autodiff.derivatives import Flow
from tex.te.autodiff.stages import stage_over
from tex.te.tensor import Tensor, read_tensor, reads_in
from tex.tir.api import reduction
from tex.tir.axis import AxisKind, Range, new_axis
from tex.tir.expr import ZERO, Cast, Expr, ProducerLoad, Var
from tex.tir.indices import with_values
from tex.tir.queries.conditions import conjoin

_MANY_USES = 4  # of each of an operand's elements


def is_summed_first(operand: Expr, domains: Mapping[Var, Range], active: Container[Tensor]) -> bool:
    """Tell whether an operand's own gradient is worth a stage: if it gathers, or is a formula no larger than a tensor.

    The windows of a convolution are neither.
    """
    if any(dom.min is not ZERO or dom.extent.reads or dom.extent.variables & {*domains} for dom in domains.values()):
        return False
    own, reads = operand.variables & {*domains}, reads_in(operand)
    uses = guess_size((dom.extent for var, dom in domains.items() if var not in own), _MANY_USES)
    gathers = any(index.reads for read in reads if read_tensor(read) in active for index in read.indices)
    is_formula = not isinstance(operand.value if isinstance(operand, Cast) else operand, ProducerLoad)
    is_small = any(own <= set(read.indices) for read in reads if read_tensor(read) in active)
    return uses >= _MANY_USES and (gathers or (is_formula and is_small))


def summed_first(
    term: Expr, own: Collection[Var], axes: Mapping[Var, Range], terms: Mapping[Var, Range], name: str
) -> tuple[Flow, dict[Var, Range]]:
    """Sum an operand's gradient over all but its `own` variables, and return that with the domains of those.

    The stage is laid out like the product, with the `terms` in the place of the other operand's axes.
    """
    order, domains = list(axes), {**axes, **terms}
    place = next((n for n, var in enumerate(order) if var not in own), len(order))
    kept = {var: domains[var] for var in (*order[:place], *terms, *order[place:]) if var in own}
    others = {var: new_axis(var.name, dom, AxisKind.REDUCE) for var, dom in domains.items() if var not in own}
    whole = reduction.sum(with_values(term, {var: axis.var for var, axis in others.items()}), axis=[*others.values()])
    (total,) = stage_over({var: dom.extent for var, dom in kept.items()}, [whole], name)
    is_evaluated = simplify(conjoin(axis.dom.extent > 0 for axis in others.values()), Facts())
    return Flow(is_evaluated, total(*kept)), kept
