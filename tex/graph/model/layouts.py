"""Store a convolution's result with its filters last, and keep that order through the layers that follow.

The CPU's vectors run along the filters. Stored so, they need no transposing between one layer and the next.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tex.arith.hints import guess
from tex.graph.model.constants import Constants
from tex.graph.model.rebuilding import body_reading, find_steps, readers_of, reading
from tex.te.contraction import as_contraction
from tex.te.tensor import ComputeOp, Tensor, producers_first, read_tensor, reads_in
from tex.tir.expr import Expr, ProducerLoad

Order = tuple[int, ...]  # the declared dimensions, as they are stored

_FEWEST_FILTERS = 8


def put_filters_last(outputs: Sequence[Tensor], constants: Constants) -> list[Tensor]:
    """Rebuild a graph with its filters last. Outputs, scans and what external code reads keep their layouts."""
    ops = producers_first(x.op for x in outputs)
    readers, copies, orders = readers_of(ops), dict[Tensor, Tensor](), dict[Tensor, Order]()
    kept = find_steps(outputs) | {x.op for x in outputs}

    def moved(read: ProducerLoad) -> Expr:
        x = read_tensor(read)
        return ProducerLoad(copies.get(x, x), tuple(read.indices[n] for n in orders.get(x, range(x.ndim))))

    for op in (op for op in ops if op.input_tensors and not constants.has(op.output(0))):
        if isinstance(op, ComputeOp):
            is_free = all(isinstance(x, ComputeOp) for x in readers[op]) and op not in kept
            order = (_filters_last(op, constants) or _inherited(op, orders)) if is_free else ()
            new = op.with_body(body_reading(op, moved), [op.axis[n] for n in order] if order else None)
            if order:
                orders |= dict.fromkeys(op.outputs, order)
            copies |= zip(op.outputs, new.outputs, strict=True)
        else:
            copies |= zip(op.outputs, reading(op, copies).outputs, strict=True)
    return [copies.get(x, x) for x in outputs]


def _filters_last(op: ComputeOp, constants: Constants) -> Order:
    """Move last the one axis that a product's constant weights depend on. Any other operation gets no order."""
    if (found := as_contraction(op)) is None:
        return ()
    for read in (x for part in (found.left, found.right) for x in reads_in(part) if constants.has(read_tensor(x))):
        if read.variables.isdisjoint(k.var for k in found.k):  # a scale or a shift
            continue
        own = [n for n, axis in enumerate(op.axis) if axis.var in read.variables]
        if len(own) == 1 and own[0] < len(op.axis) - 1 and guess(op.shape[own[0]]) >= _FEWEST_FILTERS:
            return (*(n for n in range(len(op.axis)) if n not in own), *own)
    return ()


def _inherited(op: ComputeOp, orders: Mapping[Tensor, Order]) -> Order:
    """Take the order of a tensor whose dimensions `op` follows one for one, as padding, pooling and sums do."""
    spatial = {axis.var for axis in op.axis}
    reads = (x for part in op.body for x in reads_in(part))
    for read in (x for x in reads if read_tensor(x) in orders and len(x.indices) == len(op.axis)):
        if all(index.variables & spatial <= {axis.var} for index, axis in zip(read.indices, op.axis, strict=True)):
            return orders[read_tensor(read)]
    return ()
