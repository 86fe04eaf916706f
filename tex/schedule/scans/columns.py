"""The *columns* of a scan: the dimensions of its states along which no step looks sideways.

    H[t, b, i] = tanh(sum(H[t - 1, b, k] * W[k, i]))      has the column b, but not i

Any part of the columns can take all its steps by itself.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import normalize
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, Operation, read_tensor, reads_in
from tex.tir.axis import IterVar
from tex.tir.expr import ZERO

Column = dict[Operation, int]  # for each operation that has it, its place among the `root_axes`
_Dimension = tuple[Operation, int]


def find_columns(
    scans: Sequence[ScanOp], rules: Mapping[Operation, ComputeOp], readers: Collection[Operation] = ()
) -> list[Column]:
    """Find the columns that some scans share with one another. An update stands for its state and its result.

    `rules` has the stages that need a state, with the inlined ones expanded; and the `readers` of the results, which
    may also reduce over a column. When in doubt, a dimension is no column.
    """
    updates = {x: scan.update[home.value_index].op for scan in scans for x, home in scan.parts.items()}
    updates |= {x: scan.update[x.value_index].op for scan in scans for x in scan.outputs}
    groups = {(op, n): [(op, n)] for op, rule in rules.items() for n in range(len(rule.root_axes))}
    mixed: set[_Dimension] = {(op, 0) for op in updates.values()}
    for op, rule in rules.items():
        axes = rule.root_axes if op in readers else rule.axis
        for read in (x for part in rule.expressions for x in reads_in(part)):
            if (source := updates.get(tensor := read_tensor(read), tensor.op)) not in rules:
                continue
            for n, (index, extent) in enumerate(zip(read.indices, tensor.shape, strict=True)):
                atom = normalize(index, Facts()).only_atom
                place = next((m for m, x in enumerate(axes) if x.var is atom and _spans(x, Poly.of(extent))), None)
                if place is None:
                    mixed.add((source, n))
                elif (group := groups[source, n]) is not (other := groups[op, place]):
                    group += other
                    groups |= dict.fromkeys(other, group)
    of_states = (groups[op, n] for op in dict.fromkeys(updates.values()) for n in range(len(op.axis)))
    distinct = {id(group): group for group in of_states}.values()
    return [dict(group) for group in distinct if mixed.isdisjoint(group) and len(dict(group)) == len(group)]


def _spans(axis: IterVar, extent: Poly) -> bool:
    return axis.dom.min is ZERO and (Poly.of(axis.dom.extent) - extent).value == 0
