"""The stage in which a product's kernel ends, and which of its loops go with the product's axes.

It reads the element at its own indices, in any order. The gradient of a strided convolution has an axis for each phase:

    dX[c, h] = plain[h % 2, c, h // 2] if isnan(G[h % 2, c, h // 2]) else G[h % 2, c, h // 2]
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import normalize
from tex.autoschedule.common.graph import Stored
from tex.autoschedule.common.plan import Plan
from tex.te.fallbacks import is_fallback
from tex.tir.axis import IterVar
from tex.tir.expr import ONE, ZERO, Expr, FloorDiv, FloorMod, IntImm


class Epilogue(NamedTuple):
    """A reduction, and the `last` stage of its kernel, which may be itself."""

    anchor: Stored
    last: Stored
    strides: dict[IterVar, int]  # those axes of the last stage that are split into a quotient and a phase
    places: list[int]  # for each axis of the anchor, that of its loop among the last stage's, once they are split
    fallbacks: list[Stored]  # that stand in for single elements of the anchor

    @staticmethod
    def in_place(anchor: Stored, last: Stored) -> Epilogue:
        return Epilogue(anchor, last, {}, list(range(len(anchor.op.axis))), [])

    @property
    def dimensions(self) -> list[int]:
        """The anchor's dimensions in the order of the last stage's memory. Phases stay where they are."""
        own = range(len(self.places))
        return list(own) if self.strides else sorted(own, key=self.places.__getitem__)

    def loops(self, plan: Plan) -> list[IterVar]:
        """Give the last stage a loop for each axis of the anchor."""
        stage = plan[self.last.tensor]
        own = [y for x in stage.op.axis for y in (stage.split(x, self.strides[x]) if x in self.strides else [x])]
        return [own[n] for n in self.places]

    def lanes(self, most: int) -> int:
        """Lower a number of neighbours among the anchor's elements to those that stay so in the last stage."""
        if not self.strides:
            return most
        extent = Poly.of((axis := self.last.op.axis[-1]).dom.extent)
        return 1 if axis in self.strides else math.gcd(most, extent.constant, *extent.terms.values())


def find_epilogue(last: Stored, stages: Sequence[Stored]) -> Epilogue | None:
    """Find the reduction of which an elementwise stage reads each element once, if only fallbacks read it besides."""
    if last.op.reduction is not None:
        return None
    for anchor in sorted((x for x in stages if last in x.readers), key=lambda x: -x.steps):
        others = [x for x in anchor.readers if x is not last]
        is_own = not anchor.is_result and all(is_fallback(x.op) and x.only_reader is last for x in others)
        reads = [x.indices for x in last.accesses if x.tensor.op in {y.origin for y in (anchor, *others)}]
        if is_own and anchor.op.reduction is not None and not is_fallback(anchor.op):
            indices = {tuple(index.expr() for index in x) for x in reads}
            if len(indices) == 1 and (found := _in_phases(anchor, last, reads[0])):
                return found._replace(fallbacks=others)
    return None


def _in_phases(anchor: Stored, last: Stored, indices: Sequence[Poly]) -> Epilogue | None:
    """Match each index with an axis of the last stage, or with its quotient or its remainder by a stride."""
    atoms = (x.only_atom for x in indices)
    by_stride = {x.a: x.b.value for x in atoms if isinstance(x, FloorMod | FloorDiv) and isinstance(x.b, IntImm)}
    strides = {axis: by_stride[axis.var] for axis in last.op.axis if axis.var in by_stride}
    loops: list[tuple[Expr, Expr]] = []  # the index and the extent of each
    for axis in last.op.axis:
        var, extent, stride = axis.var, axis.dom.extent, strides.get(axis)
        loops += (
            [(var // stride, (extent + (stride - 1)) // stride), (var % stride, stride)] if stride else [(var, extent)]
        )
    facts, free, places = Facts(), dict(enumerate(loops)), []
    for index, axis in zip(indices, anchor.op.axis, strict=True):
        alike = (n for n, (_, extent) in free.items() if normalize(axis.dom.extent - extent, facts).value == 0)
        is_single = axis.dom.extent is ONE and index.expr() is ZERO
        if (place := next((n for n in alike if is_single or free[n][0] is index.expr()), None)) is None:
            return None
        places.append(place)
        del free[place]
    moves_rows = bool(strides) and places[-1] != len(loops) - 1 - (last.op.axis[-1] in strides)
    return None if free or moves_rows else Epilogue(anchor, last, strides, places, [])
