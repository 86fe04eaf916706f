"""The gradient of a read along segments, such as the rows of a sparse matrix: each element asks for its segment.

Y[b] = sum(X[k] * Z[b], k in range(at[b], at[b + 1]))      =>      dX[k] = dY[segment[k]] * Z[segment[k]]

That is an ordinary stage, where a scatter could neither be tiled nor fused. A small kernel finds the segments.
Offsets that fall somewhere put an element in several, and for those a sum over all of them is kept as a fallback.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.simplify import normalize, simplify, simplify_index
from tex.dtype import INT32
from tex.te.autodiff.derivatives import Flow, only_where
from tex.te.autodiff.inverse import preimage
from tex.te.autodiff.scatters import kernel_over
from tex.te.autodiff.stages import stage_over
from tex.te.fallbacks import FALLBACK
from tex.te.tensor import Tensor
from tex.tir.api import reduction
from tex.tir.axis import AxisKind, Range, new_axis
from tex.tir.buffer import Buffer
from tex.tir.expr import GE, LT, TRUE, ZERO, BufferLoad, Expr, Index, Max, Select, Var
from tex.tir.indices import with_values
from tex.tir.queries.conditions import compare_indices, conjoin, is_inside
from tex.tir.stmt import BufferStore, guard, seq

_SEGMENT, _PLACE = Var("segment", INT32), Var("place", INT32)


class _Owners(NamedTuple):
    """Which segments hold each place. Both numbers are 0 if none does."""

    from_the_end: Tensor  # how many segments there are from the first that holds it on
    after: Tensor  # the segment after the last that holds it
    falls: Tensor  # whether any segment ends before it starts, so that others may overlap


class Segments:
    """Gradients along segments, which share the kernels that find those."""

    def __init__(self) -> None:
        self._owners: dict[tuple[object, ...], _Owners] = {}

    def gathered(
        self, flow: Flow, domains: Mapping[Var, Range], indices: Sequence[Expr], element: Mapping[Var, Expr], name: str
    ) -> Expr | None:
        """Sum the gradient of a read at `indices` for one element, if it runs along segments that follow each other."""
        if (pair := find_segments(domains)) is None:
            return None
        (b, k), places = pair, {id(index): var for index, var in zip(indices, element, strict=True)}
        if (place := places.get(id(k))) is None or any(b in index.variables for index in indices):
            return None
        box = {var: dom for var, dom in domains.items() if var is not b} | {k: Range(ZERO, element[place])}
        limits = (limit for dom in box.values() for limit in dom)
        if any(b in limit.variables for limit in limits) or (found := preimage(box, indices, element)) is None:
            return None

        count, (start, extent) = domains[b].extent, domains[k]
        owners = self._find(b, count, domains[k], element[place], may_stray=flow.guard is not TRUE)
        first, last, falls = count - owners.from_the_end(place), owners.after(place) - 1, owners.falls()
        facts, free = (
            Facts().within_extents({**element, **found.free}),
            {x: Range(ZERO, n) for x, n in found.free.items()},
        )

        def term(*conditions: Expr) -> Expr:
            value = only_where(conjoin([*found.conditions, *conditions, flow.guard]), flow.value)
            return simplify(with_values(value, found.values), facts)

        quick = only_where(last >= 0, with_values(term(), {b: last}))
        if free:
            quick = stage_over(element, [_sum(quick, free, TRUE)], name)[0](*element)
        holds = compare_indices(GE, k, start), compare_indices(LT, k, simplify_index(start + extent, Facts()))
        plain = _sum(term(*holds), {b: Range(first, last + 1 - first)} | free, falls)
        return Select(falls, stage_over(element, [plain], f"{name}.plain", FALLBACK)[0](*element), quick)

    def _find(self, b: Var, count: Expr, span: Range, length: Expr, may_stray: bool) -> _Owners:
        span = Range(*(with_values(limit, {b: _SEGMENT}) for limit in span))
        if (key := (may_stray, count, length, *span)) not in self._owners:
            marks = {"first": count - _SEGMENT, "last": _SEGMENT + 1}
            ends = {BufferLoad(Buffer(name, INT32, (length,)), (_PLACE,)): x for name, x in marks.items()}
            stores = seq(BufferStore(x.buffer, Max(x, Index(INT32, mark)), x.indices) for x, mark in ends.items())
            body = guard(is_inside([_PLACE], [length]) if may_stray else TRUE, stores)
            domains = {_SEGMENT: Range(ZERO, count), _PLACE: span}
            first, last = kernel_over(domains, body, [x.buffer for x in ends], "segments")
            falling = _sum(compare_indices(LT, span.extent, ZERO).astype(INT32), {_SEGMENT: domains[_SEGMENT]}, TRUE)
            falls = stage_over({}, [falling], "segments.falling")[0]() > 0
            self._owners[key] = _Owners(first, last, stage_over({}, [falls], "segments.unusual")[0])
        return self._owners[key]


def _sum(term: Expr, domains: Mapping[Var, Range], where: Expr) -> Expr:
    axes = {var: new_axis(var.name, dom, AxisKind.REDUCE) for var, dom in domains.items()}
    return reduction.sum(with_values(term, {var: x.var for var, x in axes.items()}), [*axes.values()], where)


def find_segments(domains: Mapping[Var, Range]) -> tuple[Var, Var] | None:
    """Find the variables of the segments and of their elements, if each segment starts where the last one ended."""
    for k, (start, extent) in domains.items():
        outer = [var for var in domains if var in start.variables | extent.variables]
        if start.reads and len(outer) == 1 and domains[b := outer[0]].min is ZERO:
            gap = normalize(with_values(start, {b: b + 1}), Facts()) - normalize(start + extent, Facts())
            if gap.value == 0 and not any(x.reads or x.variables & domains.keys() for x in domains[b]):
                return b, k
    return None
