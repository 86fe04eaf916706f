"""A graph on arrays as they lie in memory, so that its schedule is made for their true layout.

    Y[n, c, y, x] = X[n, c, y, x] + 1      =>      Y[n, y, x, c] = X[n, y, x, c] + 1       for channels last

The stages in between follow the order of what they read. An input with gaps or repeats also gets its strides.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tex.arith.hints import hint_for
from tex.dtype import INT32
from tex.graph.model.rebuilding import reading
from tex.graph.redeclaring import redeclared
from tex.graph.saving import inside_scans
from tex.schedule.hybrid.accumulations import InOrder
from tex.te.contraction import as_contraction
from tex.te.declare import compute
from tex.te.tensor import (
    ComputeOp,
    Operation,
    PlaceholderOp,
    Tensor,
    producers_first,
    read_tensor,
    reads_in,
    strides_of,
)
from tex.tir.api.reduction import plain_reducer
from tex.tir.expr import ONE, ZERO, Expr, HintedSize, ProducerLoad, const

Order = tuple[int, ...]  # a tensor's dimensions, from the outermost in memory to the innermost

_CHANNELS_LAST = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}
_HEADS_INSIDE = 0, 2, 1, 3  # as in attention's operands, when they come straight from a dense layer
_LONGEST_STEP = 4  # between neighbours, that is a constant of the kernel
_MULTIPLE = 16  # a stride that it divides is known to be a multiple, which keeps vectors aligned


def is_row_major(order: Order) -> bool:
    return order == tuple(range(len(order)))


def order_of(shape: Sequence[int], strides: Sequence[float]) -> Order:
    """Sort the dimensions by their strides. Those that take no memory keep their places, or those of channels last."""
    real = [d for d, (size, stride) in enumerate(zip(shape, strides, strict=True)) if size > 1 and stride]
    ranked = sorted(real, key=lambda d: -strides[d])
    usual = _CHANNELS_LAST.get(len(shape), ())
    if ranked != real and ranked == [d for d in usual if d in real]:
        return usual
    rest = iter(ranked)
    return tuple(next(rest) if d in real else d for d in range(len(shape)))


class Stride(NamedTuple):
    """What a kernel knows of a stride: it is `factor`, or a multiple of that which each call gives."""

    factor: int
    varies: bool = False


class Layout(NamedTuple):
    """How an array lies in memory. Sizes may vary without a change to this."""

    order: Order
    strides: tuple[Stride | None, ...]  # by dimension. None where it just spans the dimensions inside it

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int]) -> Layout:
        order, known, spanned = order_of(shape, strides), dict[int, Stride](), 1
        for d in (d for d in reversed(order) if shape[d] > 1):
            if strides[d] != spanned:
                is_constant = strides[d] <= (_LONGEST_STEP if spanned == 1 else 0)
                known[d] = Stride(strides[d]) if is_constant else Stride(_factor(strides[d]), varies=True)
            spanned = strides[d] * shape[d] or spanned
        return cls(order, tuple(map(known.get, range(len(shape)))))


def _factor(stride: int) -> int:
    return 1 if stride % _MULTIPLE else _MULTIPLE


def kept_order(output: Tensor, given: Mapping[Tensor, Order]) -> Order:
    """Choose the order of a result as PyTorch's operators do. It depends on no size.

    Elementwise work keeps any order, attention that of its heads, and everything keeps channels last.
    """
    ops, orders = producers_first([output.op]), dict(given)
    computes = [op for op in ops if isinstance(op, ComputeOp)]
    if all(op.reduction is None for op in computes):
        for op in computes:
            orders |= dict.fromkeys(op.outputs, order) if (order := _elementwise_order(op, orders)) else {}
        if output in orders:
            return orders[output]
    read = [order for x, order in given.items() if x.op in ops]
    if (usual := _CHANNELS_LAST.get(output.ndim, ())) in read and usual:
        return usual
    products = [found for op in computes if (found := as_contraction(op)) and found.is_sum_of_products]
    is_attention = output.ndim == len(_HEADS_INSIDE) and len(products) > 1 and read[:1] == [_HEADS_INSIDE]
    return _HEADS_INSIDE if is_attention else tuple(range(output.ndim))


def _elementwise_order(op: ComputeOp, orders: Mapping[Tensor, Order]) -> Order:
    """Take the order of the first tensor that `op` reads element for element, if there is one."""
    for read in (x for part in op.body for x in reads_in(part) if len(x.indices) == len(op.axis)):
        is_own = all(i is x.var or x.dom.extent is ONE for i, x in zip(read.indices, op.axis, strict=True))
        if is_own and read_tensor(read) in orders:
            return orders[read_tensor(read)]
    return ()


def goes_across_rows(outputs: Sequence[Tensor], layouts: Mapping[Tensor, Layout]) -> bool:
    """Whether a graph reduces the rows of a transposed input and reads them again, as a softmax or a norm does.

    Each pass would gather its vectors element by element, which costs several times what one copy does.
    """
    computes = [op for op in producers_first(x.op for x in outputs) if isinstance(op, ComputeOp)]
    for x, (order, _) in layouts.items():
        readers = [op for op in computes if x in op.input_tensors]
        if len(readers) < 2 or order[-1:] == (x.ndim - 1,) or order == _CHANNELS_LAST.get(x.ndim, ()):
            continue
        for op in (op for op in readers if op.reduction is not None and as_contraction(op) is None):
            terms = {axis.var for axis in op.reduce_axis}
            reads = (read for read in reads_in(op.body[0]) if read.producer is x)
            if any(
                read.indices[-1].variables & terms and not read.indices[order[-1]].variables & terms for read in reads
            ):
                return True
    return False


def _laid_out(x: Tensor, layout: Layout, example: Sequence[int]) -> Tensor:
    if is_row_major(layout.order) and not any(layout.strides):
        return x
    op = PlaceholderOp(x.name, [x.shape[d] for d in layout.order], x.dtype)
    strides: list[Expr] = []
    spanned: Expr = ONE
    for d in reversed(layout.order):
        stride = spanned if (known := layout.strides[d]) is None else const(known.factor, INT32)
        if known and known.varies:
            stride *= HintedSize(f"{x.name}.stride{d}", INT32, hint_for(example[d] // known.factor))
        strides.insert(0, stride)
        spanned = spanned if stride is ZERO else stride * x.shape[d]
    op.strides = tuple(strides) if any(layout.strides) else None
    return op.output(0)


def _with_terms_in_order(results: Sequence[Tensor]) -> Sequence[Tensor]:
    """Let a plain reduction over a box go through its largest operand as that lies in memory."""
    op = results[0].op
    if not isinstance(op, ComputeOp) or (whole := op.reduction) is None or not (reads := reads_in(whole)):
        return results
    own = {axis.var for axis in whole.axis}
    is_box = all(own.isdisjoint(limit.variables) for axis in whole.axis for limit in axis.dom)
    if not is_box or plain_reducer(whole.combiner) is None or isinstance(whole.combiner, InOrder) or as_contraction(op):
        return results
    largest = max(reads, key=lambda read: len(own & read.variables))
    places = {var: d for d, index in enumerate(largest.indices) for var in index.variables}
    axes = sorted(whole.axis, key=lambda axis: places.get(axis.var, -1))
    return op.with_body([whole.replace(axis=tuple(axes))]).outputs


class LaidOut:
    """The outputs in their `orders`, from new `inputs` in their `layouts`. `examples` has those inputs' strides."""

    def __init__(
        self,
        layouts: Mapping[Tensor, Layout],
        examples: Mapping[Tensor, Sequence[int]],
        orders: Mapping[Tensor, Order],
    ) -> None:
        self.inputs = {x: _laid_out(x, layout, examples[x]) for x, layout in layouts.items()}
        self._copies = {x: new for x, new in self.inputs.items() if new is not x}
        self._orders = {x: layout.order for x, layout in layouts.items()}
        ops = producers_first(x.op for x in orders)
        fixed = inside_scans(ops)
        for op in ops:
            if isinstance(op, ComputeOp):
                wanted = next((orders[x] for x in op.outputs if x in orders), None)
                self._stage(op, () if op in fixed else wanted or self._inherited(op, orders.values()))
            elif any(x in self._copies for x in op.input_tensors):
                self._copies |= zip(op.outputs, self._other(op).outputs, strict=True)
        self.outputs = [self._in_order(x, order) for x, order in orders.items()]

    def _element(self, read: ProducerLoad) -> Expr:
        x = read_tensor(read)
        order = self._orders.get(x, range(x.ndim))
        return ProducerLoad(self._copies.get(x, x), tuple(read.indices[d] for d in order))

    def _inherited(self, op: ComputeOp, of_outputs: Collection[Order]) -> Order:
        """Follow what a stage reads, unless that moves the last dimension and no output does."""
        order = _elementwise_order(op, self._orders) if op.reduction is None else ()
        if order and (order in of_outputs or order[-1] == len(order) - 1):
            return order
        usual = _CHANNELS_LAST.get(len(op.axis), ())
        return usual if any(self._orders.get(x) == usual for x in op.input_tensors) else ()

    def _stage(self, op: ComputeOp, order: Order) -> None:
        self._orders |= dict.fromkeys(op.outputs, order) if order else {}
        if is_row_major(order) and not any(x in self._copies for x in op.input_tensors):
            return
        axes = [op.axis[d] for d in order] or op.axis
        made = redeclared(op, {x.var: x.dom.extent for x in axes}, self._element)
        self._copies |= zip(op.outputs, _with_terms_in_order(made), strict=True)

    def _other(self, op: Operation) -> Operation:
        plain = {x: self._in_order(x, tuple(range(x.ndim))) for x in op.input_tensors}
        return reading(op, plain)

    def _in_order(self, x: Tensor, order: Order) -> Tensor:
        """Give `x` as a tensor that is contiguous in this order."""
        own = self._copies.get(x, x)
        if self._orders.get(x, tuple(range(x.ndim))) == order and strides_of(own) is None:
            return own

        def element(*indices: Expr) -> Expr:
            return self._element(ProducerLoad(x, tuple(indices[order.index(d)] for d in range(x.ndim))))

        return compute([x.shape[d] for d in order], element, f"{x.name}.copy")
