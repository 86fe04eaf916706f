"""The types in which a call runs, where a framework asks for mixed precision."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

from tex.dtype import FLOAT32, FLOAT64, DType
from tex.frontend.operators.calls import CallSpec
from tex.frontend.operators.definitions import Definition
from tex.frontend.operators.functions import Specs
from tex.frontend.operators.graphs import OperatorGraph, SizedGraph
from tex.frontend.operators.versions import Forward
from tex.graph.precision import Precisions
from tex.te.declare import placeholder

RULES = "auto", "low", "float32", "off"


class Casts(NamedTuple):
    """The type for each tensor of a call, and whether the definition is to get `LowProducts`."""

    dtypes: tuple[DType, ...]
    has_low_products: bool = False


def kind_of(forward: Forward, specs: Specs, device: str) -> Hashable:
    """Give a key that calls of the same dtypes share only if they get the same `Casts`."""
    return forward.kind_of(_with_types(specs, _all(specs, FLOAT32)), device)


def casts_for(forward: Forward, specs: Specs, device: str, low: DType, rule: str) -> Casts:
    """Choose the types by one of the `RULES`."""
    given = Casts(tuple(x.dtype for x in specs))
    if rule == "off" or FLOAT64 in given.dtypes:
        return given
    if rule != "auto":
        return _all(specs, low if rule == "low" else FLOAT32)
    if (fixed := forward.version.definition.dtypes) is not None:
        fits = [x.is_float for x in fixed] == [x.is_float for x in given.dtypes]
        return Casts(tuple(x if x.is_float else y for x, y in zip(fixed, given.dtypes, strict=True))) if fits else given

    def declared(casts: Casts) -> OperatorGraph | None:
        with suppress(Exception):  # if the call itself is wrong, it will say so
            return forward.plain(_with_types(specs, casts), device).graph
        return None

    if (graph := declared(wide := _all(specs, FLOAT32))) is None or graph.schedule is not None or graph.has_scripts:
        return given  # a schedule was written for the types that it gets
    parts = Precisions(graph.outputs)
    has_residual = any(x.dtype is FLOAT32 and parts.joins_results(y) for x, y in zip(specs, graph.tensors, strict=True))
    narrow = declared(_all(specs, low)) if parts.products and not parts.delicate and not has_residual else None
    # A Python float, as in `x * 0.5`, widens halves, and then what follows is not low.
    if narrow and (graph.has_bprops or all(x.dtype is not FLOAT32 for x in narrow.outputs)):
        return _all(specs, low)
    if parts.products and not graph.has_bprops:
        return Casts(given.dtypes, has_low_products=True)
    return wide if parts.products or parts.delicate or len({x for x in given.dtypes if x.is_float}) > 1 else given


def _all(specs: Specs, dtype: DType) -> Casts:
    return Casts(tuple(dtype if x.dtype.is_float else x.dtype for x in specs))


def _with_types(specs: Specs, casts: Casts) -> Specs:
    return tuple(x._replace(dtype=dtype) for x, dtype in zip(specs, casts.dtypes, strict=True))


class LowProducts(Definition):
    """A definition that runs in float32, whatever floats it is given, but for its products."""

    def __init__(self, definition: Definition, low: DType) -> None:
        self._definition, self._low = definition, low
        self.name, self.sources, self.input_names = definition.name, definition.sources, definition.input_names
        self.may_vary, self.takes_scalars_as_vectors = definition.may_vary, definition.takes_scalars_as_vectors

    def kernel(self, call: CallSpec) -> SizedGraph:
        kernel = self._definition.kernel(_in_float32(call))
        return SizedGraph(self._lowered(kernel.graph, call.specs), kernel.scalars, call.specs, call.target)

    def graph(self, call: CallSpec) -> OperatorGraph:
        return self._lowered(self._definition.graph(_in_float32(call)), call.specs)

    def _lowered(self, graph: OperatorGraph, specs: Specs) -> OperatorGraph:
        inputs = {x: placeholder(x.shape, y.dtype, x.name) for x, y in zip(graph.tensors, specs, strict=True)}
        lowered = OperatorGraph([*inputs.values()], Precisions(graph.outputs).with_low_products(inputs, self._low))
        lowered.as_written = graph
        return lowered


def _in_float32(call: CallSpec) -> CallSpec:
    return call._replace(specs=_with_types(call.specs, _all(call.specs, FLOAT32)))
