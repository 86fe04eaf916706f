"""Which tensors a forward pass saves for its backward pass, which computes the others again.

The cheapest choice is a minimum cut between the start and the backward pass. Each operation has these edges:

    start ──computing it──► operation ──saving it──► its tensor ──∞──► each operation that reads it

Costs are counted in arithmetic operations. No tensor is saved that is larger than every input and output.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence

from tex.arith.hints import guess_size, outgrows
from tex.autoschedule.common.graph import work
from tex.graph.model.rebuilding import reading
from tex.te.contraction import as_contraction
from tex.te.fallbacks import is_fallback
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first

_PER_BYTE = 8  # that is read from memory, or written to it
_PER_TENSOR = 200_000  # for the framework to allocate it, keep it and pass it on
_PER_TERM, _PER_RESULT = 4, 256  # of a reduction that is no product, whose terms wait for each other
_PER_OPAQUE_ELEMENT = 256  # a guess, for a scan or a kernel

_Edges = dict[Hashable, dict[Hashable, float]]


def worth_saving(
    outputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    *,
    at_hand: Collection[Tensor],
    may_add_outputs: bool,
    on_a_gpu: bool,
) -> list[Tensor]:
    """Choose among the tensors on the way to `outputs` those that `grads` had better read than compute again.

    Those `at_hand` are stored anyway. Any other has to become one more output. A GPU holds a row in
    registers, so there a pass over no more than an operand is free, and to store its result would take another kernel.
    """
    forward = dict.fromkeys(producers_first(x.op for x in outputs))
    unfinished, edges = inside_scans(forward), _Edges()
    operands = [*outputs, *(op.output(0) for op in forward if isinstance(op, PlaceholderOp) and op not in unfinished)]
    for op in producers_first(x.op for x in grads):
        for x in (x for x in op.input_tensors if x.op in forward):
            edges.setdefault(x, {})[op if op in forward else "end"] = math.inf
        if op not in forward:
            continue
        edges.setdefault("start", {})[op] = _cost(
            op, free=max(guess_size(x.shape) for x in operands) if on_a_gpu else 0
        )
        for x in op.outputs:
            if x in at_hand or isinstance(op, PlaceholderOp):
                trips = 1.0
            else:
                fits = x.dtype.lanes == 1 and any(_is_no_larger(x, y) for y in operands)
                trips = 2.0 if may_add_outputs and fits and op not in unfinished else math.inf
            traffic = trips * max(guess_size(x.shape), 1) * x.dtype.itemsize * _PER_BYTE
            edges.setdefault(op, {})[x] = traffic + (0 if isinstance(op, PlaceholderOp) else _PER_TENSOR)
    before = _side_of_the_start(edges)
    made = (op for op in forward if op in before and not isinstance(op, PlaceholderOp))
    return [x for op in made for x in op.outputs if x not in before and x in edges]


def inside_scans(ops: Collection[Operation]) -> set[Operation]:
    """Find the operations that exist only as parts of a scan, or inside its steps."""
    scans = [op for op in ops if isinstance(op, ScanOp)]
    inside = {x.op for scan in scans for x in scan.state_placeholder}
    for op in ops:
        if not isinstance(op, ScanOp) and any(x.op in inside for x in op.input_tensors):
            inside.add(op)
    return inside | {x.op for scan in scans for x in scan.parts}


def _is_no_larger(x: Tensor, y: Tensor) -> bool:
    """Compare the numbers of elements, whatever the symbolic extents turn out to be."""
    return not outgrows(x.shape, y.shape) and guess_size(x.shape) <= guess_size(y.shape)


def _cost(op: Operation, free: int) -> float:
    """Estimate the work of an operation. One that is no product costs nothing if it takes at most `free` steps."""
    if isinstance(op, PlaceholderOp):
        return math.inf
    if not isinstance(op, ComputeOp):
        return sum(guess_size(x.shape) for x in op.outputs) * _PER_OPAQUE_ELEMENT
    results, each = guess_size(op.shape), work(op.body) + any(x.calls_out for x in op.body) * _PER_OPAQUE_ELEMENT
    terms, product = guess_size([axis.dom.extent for axis in op.reduce_axis]), as_contraction(op)
    is_tiled = product is not None and product.m and product.n
    if is_fallback(op) or (results * terms <= free and not is_tiled):
        return 0
    return results * (terms * each if is_tiled or op.reduction is None else terms * (each + _PER_TERM) + _PER_RESULT)


def _side_of_the_start(edges: _Edges) -> Collection[Hashable]:
    """Find a minimum cut, by sending all that can flow from the start to the end along shortest paths."""
    spare: _Edges = defaultdict(dict, {node: dict(others) for node, others in edges.items()})
    while True:
        came_from: dict[Hashable, Hashable] = {"start": None}
        for node in (queue := list[Hashable](["start"])):
            for other, capacity in spare[node].items():
                if capacity > 0 and other not in came_from:
                    came_from[other] = node
                    queue.append(other)
        if "end" not in came_from:
            return came_from.keys()
        path: list[tuple[Hashable, Hashable]] = []
        node = "end"
        while came_from[node] is not None:
            path.append((came_from[node], node))
            node = came_from[node]
        flow = min(spare[a][b] for a, b in path)
        for a, b in path:
            spare[a][b] -= flow
            spare[b][a] = spare[b].get(a, 0) + flow


def reading_saved(outputs: Sequence[Tensor], given: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """Declare `outputs` again, so that they read `given[x]` in the place of each such `x`."""
    copies = dict(given)
    for op in producers_first(x.op for x in outputs):
        if any(x in copies for x in op.input_tensors):
            new = reading(op, copies)
            copies |= {old: x for old, x in zip(op.outputs, new.outputs, strict=True) if old not in given}
    return [copies.get(x, x) for x in outputs]
