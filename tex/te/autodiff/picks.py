"""The gradient of a read that picks one element of each row by data. It is a test, and needs no scatter.

Y[n] = X[n, Label[n]]      =>      dX[n, v] = dY[n] if v == Label[n] else 0
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tex.dtype import INT32
from tex.te.autodiff.derivatives import Flow
from tex.te.autodiff.gathers import gathered
from tex.te.autodiff.inverse import preimage
from tex.te.autodiff.stages import stage_over
from tex.tir.axis import Range
from tex.tir.expr import ZERO, Expr, Select, Var, const
from tex.tir.queries.conditions import conjoin


def picked(
    flow: Flow, domains: Mapping[Var, Range], indices: Sequence[Expr], element: Mapping[Var, Expr], name: str
) -> Expr | None:
    """Return a read's term of the gradient at `element`, if its other indices tell which iteration it is."""
    plain = {var: index for var, index in zip(element, indices, strict=True) if not index.reads}
    if len(plain) == len(element) or any(dom.min is not ZERO for dom in domains.values()):
        return None
    found = preimage(domains, [*plain.values()], {var: element[var] for var in plain})
    if found is None or found.free:
        return None
    tests = []
    for var, index in zip(element, indices, strict=True):
        if var not in plain:
            # Reading the index from a list of all places keeps the test that it is inside its tensor.
            (places,) = stage_over({(own := Var("v", INT32)): element[var]}, [own], name)
            place = Select(flow.guard, places(index), const(-1))
            (chosen,) = stage_over({x: dom.extent for x, dom in domains.items()}, [place], f"{name}.place")
            tests.append(chosen(*domains).equal(var))
    return gathered(Flow(conjoin(tests), flow.value), found, element, name)
