"""What reads add to their tensor's gradient where data chooses the elements, or the indices cannot be inverted.

Y[i] = X[pick[i]]      =>      dX = 0;  for i in range(n): dX[pick[i]] += dY[i]

The gradient of such a kernel is a gather again, whoever wrote it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tex.arith.hints import guess
from tex.dtype import INT32
from tex.errors import user_line
from tex.te.autodiff.derivatives import Flow
from tex.te.autodiff.stages import stage_over
from tex.te.hybrid.nodes import Fill, Located, fill
from tex.te.hybrid.op import HybridOp
from tex.te.opaque import on_buffers
from tex.te.tensor import Operation, Tensor, read_tensor, reads_in
from tex.tir.axis import AxisKind, IterVar, Range, new_axis
from tex.tir.buffer import Buffer
from tex.tir.expr import TRUE, ZERO, Add, BufferLoad, Expr, Var, negate
from tex.tir.indices import with_values
from tex.tir.node import Node, rewrite
from tex.tir.queries.conditions import conjoin
from tex.tir.queries.memory import buffers_read
from tex.tir.stmt import BufferStore, For, ForKind, IfThenElse, SeqStmt, Stmt, guard, seq

_LEAST_CHANNELS = 16
_LEAST_UPDATES = 2  # of each element, to repay transposing the result


def scattered(
    updates: Sequence[tuple[Sequence[Expr], Flow]], domains: Mapping[Var, Range], shape: Sequence[Expr], name: str
) -> Tensor:
    """Declare a tensor of zeros to which the updates are added at each point of the `domains`.

    An update has the indices of an element, and what to add to it.
    """
    order = _with_channels_last([indices for indices, _ in updates], domains, shape)
    result = Buffer(name, updates[0][1].value.dtype, tuple(shape[n] for n in order))
    places = (tuple(indices[n] for n in order) for indices, _ in updates)
    stores = (
        guard(flow.guard, BufferStore(result, BufferLoad(result, place) + flow.value, place))
        for place, (_, flow) in zip(places, updates, strict=True)
    )
    (total,) = kernel_over(domains, seq(stores), [result], name)
    if order == sorted(order):
        return total
    element = [Var(f"i{n}", INT32) for n in range(len(shape))]
    return stage_over(dict(zip(element, shape, strict=True)), [total(*(element[n] for n in order))], name)[0]


def _with_channels_last(
    places: Sequence[Sequence[Expr]], domains: Mapping[Var, Range], shape: Sequence[Expr]
) -> list[int]:
    """Order the dimensions of a busy scatter so that those elements are neighbours which all go where data says."""
    order, first = list(range(len(shape))), places[0]
    picking = {var for indices in places for x in indices if x.reads for var in x.variables}
    lengths = {var: guess(dom.extent, unknown=0) for var, dom in domains.items()}
    wide = {var for var, length in lengths.items() if length >= _LEAST_CHANNELS and var not in picking}
    channels = [n for n, x in enumerate(first) if x in wide and all(other[n] is x for other in places)]
    size = math.prod(guess(x, unknown=0) or math.inf for x in shape)
    is_busy = len(places) * math.prod(lengths.values()) >= _LEAST_UPDATES * size
    return sorted(order, key=lambda n: n == channels[-1]) if channels and first[-1].reads and is_busy else order


def kernel_over(domains: Mapping[Var, Range], body: Stmt, results: list[Buffer], name: str) -> Sequence[Tensor]:
    """Declare tensors of zeros, on which `body` then runs at each point of the `domains`."""
    axes, values = dict[Var, IterVar](), dict[Var, Expr]()
    for var, dom in domains.items():
        axis = new_axis(var.name, Range(*(with_values(limit, values) for limit in dom)), AxisKind.SPATIAL)
        axes[axis.var], values[var] = axis, axis.var
    body = with_values(body, values)
    for var, axis in reversed(axes.items()):
        body = For(var, *axis.dom, ForKind.SERIAL, body)
    kernel = Located(user_line(), seq([*map(fill, results), body]))
    inputs = {x: Buffer(x.name, x.dtype, tuple(x.shape)) for x in map(read_tensor, reads_in(kernel))}
    buffers = {buffer: tensor for tensor, buffer in inputs.items()}
    return HybridOp(name, buffers, results, on_buffers(kernel, inputs, name), axes, ()).outputs


class ScatterAdd(NamedTuple):
    """What a kernel adds to an element of its result, at each point of the `domains`."""

    domains: dict[Var, Range]
    indices: Sequence[Expr]
    added: Flow


class _NotASum(Exception):
    pass


def updates_of(op: Operation) -> list[ScatterAdd] | None:
    """Read a kernel as a sum of updates: it must set each element of its one result, and from then on only add.

    Any other operation gives None.
    """
    if not isinstance(op, HybridOp) or op.num_outputs > 1:
        return None
    (result,), inputs = op.output_buffers, dict(zip(op.input_buffers, op.inputs, strict=True))

    def on_tensors(node: Node) -> Node:
        if isinstance(node, BufferLoad) and node.buffer not in inputs:
            raise _NotASum
        return inputs[node.buffer](*node.indices) if isinstance(node, BufferLoad) else node

    def sets_all(domains: dict[Var, Range], condition: Expr, store: BufferStore) -> bool:
        whole = [Range(ZERO, extent) for extent in result.shape]
        covers = condition is TRUE and store.indices == tuple(domains) and [*domains.values()] == whole
        return covers and store.buffer is result and result not in buffers_read(store)

    def update(domains: dict[Var, Range], condition: Expr, store: BufferStore, is_first: bool) -> ScatterAdd:
        match store.value:
            case _ if store.buffer is not result or (is_first and not sets_all(domains, condition, store)):
                raise _NotASum
            case value if is_first:
                pass
            case Add(old, value) if old is BufferLoad(result, store.indices):
                pass
            case _:
                raise _NotASum
        domains = {var: Range(*(rewrite(x, on_tensors) for x in dom)) for var, dom in domains.items()}
        condition, value, *indices = (rewrite(x, on_tensors) for x in (condition, value, *store.indices))
        return ScatterAdd(domains, indices, Flow(condition, value))

    try:
        stores = list(_stores(op.kernel, {}, TRUE))
        if stores[1:] and sets_all(*stores[1]) and all(x.keys().isdisjoint(stores[1][0]) for x, _, _ in stores[2:]):
            del stores[0]  # the zeros, all of which a nest of its own then replaces
        return [update(*found, is_first=not n) for n, found in enumerate(stores)]
    except _NotASum:
        return None


def _stores(
    stmt: Stmt, domains: dict[Var, Range], condition: Expr
) -> Iterator[tuple[dict[Var, Range], Expr, BufferStore]]:
    """Yield each store, with its loops and its guards."""
    match stmt:
        case BufferStore():
            yield domains, condition, stmt
        case Located(_, body):
            yield from _stores(body, domains, condition)
        case Fill():
            yield from _stores(stmt.as_loops(), domains, condition)
        case SeqStmt(parts):
            for part in parts:
                yield from _stores(part, domains, condition)
        case For(var, start, extent, _, body):
            yield from _stores(body, domains | {var: Range(start, extent)}, condition)
        case IfThenElse(own, then, otherwise):
            yield from _stores(then, domains, conjoin([condition, own]))
            if otherwise is not None:
                yield from _stores(otherwise, domains, conjoin([condition, negate(own)]))
        case _:
            raise _NotASum
