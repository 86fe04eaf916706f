"""Which parts of a graph can do with halves: its products can, and its other sums and its scans cannot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tex.dtype import FLOAT32, DType
from tex.graph.saving import inside_scans, reading_saved
from tex.te.contraction import as_contraction
from tex.te.declare import compute
from tex.te.opaque import OpaqueOp
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first, read_tensor
from tex.tir import expr as e
from tex.tir.api import reduction
from tex.tir.api.reduction import plain_reducer
from tex.tir.expr import Expr, ProducerLoad, map_reads
from tex.tir.node import Node, walk


class Precisions:
    """The `products` of a graph in float32, and the `delicate` operations, which halves would make inaccurate."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self._outputs, self._ops = outputs, producers_first(x.op for x in outputs)
        steps = inside_scans(self._ops)
        self.products = [op for op in self._ops if isinstance(op, ComputeOp) and op not in steps and _is_product(op)]
        others = (op for op in self._ops if op not in self.products and _is_delicate(op))
        self.delicate = [op for op in others if not self._ends_a_product(op) and not self._is_in_attention(op)]

    def _ends_a_product(self, op: Operation) -> bool:
        """Whether this adds up the diagonals of a product, as the second step of a transposed convolution does."""
        match op:
            case ComputeOp(body=[e.Reduce(source=[ProducerLoad() as term])]) if read_tensor(term).op in self.products:
                return all(sum(k.var in index.variables for index in term.indices) > 1 for k in op.reduce_axis)
        return False

    def _is_in_attention(self, op: Operation) -> bool:
        """Whether this is the sum of a softmax between two products. Attention as a whole does with halves."""
        before = producers_first([op])
        scores = {x for x in before if x in self.products}
        powers = [x for x in before if scores and _has_exp(x) and scores.issubset(producers_first([x]))]
        weighing = producers_first(x for x in self.products if x not in before)
        has_own_powers = op in powers and any(map(_has_exp, weighing))
        return isinstance(op, ComputeOp) and (has_own_powers or any(x in powers for x in weighing))

    def joins_results(self, x: Tensor) -> bool:
        """Whether an input is as large as a result and feeds no product, as a residual does."""
        return x.op not in producers_first(self.products) and any(_is_as_large(x, y) for y in self._outputs)

    def with_low_products(self, inputs: Mapping[Tensor, Tensor], low: DType) -> list[Tensor]:
        """Declare the outputs from other `inputs`, with the products in `low` and all the rest in float32.

        An output that comes from a product by cheap steps is `low` too.
        """
        stored = dict(inputs)  # the tensors that exist in another type
        wide = {old: _as_type(x, old.dtype) for old, x in inputs.items()}
        are_low, are_delicate = {old for old, x in inputs.items() if x.dtype is low}, set[Tensor]()

        def copy_of(x: Tensor) -> Tensor:
            return wide[x] if x in wide else wide.setdefault(x, reading_saved([x], wide)[0])

        def operand(part: Expr) -> Expr:
            if isinstance(part, ProducerLoad) and not any(index.reads for index in part.indices):
                x = read_tensor(part)
                stored[x] = _as_type(stored[x] if x in stored else copy_of(x), low)
                return part.replace(producer=stored[x])
            return rebuilt(part).astype(low)

        def rebuilt(part: Expr) -> Expr:
            return map_reads(part, lambda read: read.replace(producer=copy_of(read_tensor(read))))

        for op in self._ops:
            found = as_contraction(op) if isinstance(op, ComputeOp) and op in self.products else None
            if found and found.is_sum_of_products and not _has_data_limits(found.op):
                where = rebuilt(found.op.body[0].condition)  # type: ignore[attr-defined]
                total = reduction.sum(operand(found.left) * operand(found.right), found.k, where)
                stored[x := op.output(0)] = found.op.with_body([total]).output(0)
                wide[x] = _as_type(stored[x], FLOAT32)
            large = [x for x in op.input_tensors if x.dtype.is_float and _is_as_large(x, op.output(0))]
            if op in self.products:
                are_low.add(op.output(0))
            elif op in self.delicate or not are_delicate.isdisjoint(op.input_tensors):
                are_delicate.update(op.outputs)
            elif large and are_low.issuperset(large):
                are_low.update(x for x in op.outputs if x.dtype is FLOAT32)
        results = reading_saved(self._outputs, wide)
        return [
            _as_type(stored.get(old, x), low) if old in are_low else x
            for old, x in zip(self._outputs, results, strict=True)
        ]


def _as_type(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else compute(x.shape, lambda *i: x(*i).astype(dtype), f"{x.name}.{dtype}")


def _is_as_large(x: Tensor, y: Tensor) -> bool:
    """Whether `x` needs no broadcasting to meet `y`, unlike a bias. Of the sizes, only those of 1 count."""
    own, other = (sum(extent is not e.ONE for extent in z.shape) for z in (x, y))
    return x.ndim >= y.ndim and own >= other


def _has_data_limits(op: ComputeOp) -> bool:
    return any(limit.reads for axis in op.reduce_axis for limit in axis.dom)


def _is_product(op: ComputeOp) -> bool:
    """Whether this is a product of matrices or a convolution. With only one matrix, a weighted loss is none."""
    found, whole = as_contraction(op), op.reduction
    if found is None or whole is None or plain_reducer(whole.combiner) is not e.Add or whole.dtype is not FLOAT32:
        return False
    factors = walk(whole.source[0], lambda x: not isinstance(x, e.Mul | e.Div | e.Cast | e.Select))
    if not any(isinstance(x, e.Mul) and {x.a, x.b} == {found.left, found.right} for x in factors):
        return False
    return bool(found.m and found.n) or bool((found.m or found.n) and _is_data(found.left) and _is_data(found.right))


def _is_data(x: Node) -> bool:
    """Whether a value is an input's element, which may have been moved or padded on its way."""
    match x:
        case ProducerLoad():
            op = read_tensor(x).op
            return isinstance(op, PlaceholderOp) or (isinstance(op, ComputeOp) and all(map(_is_data, op.body)))
        case e.Select(_, yes, no):
            return _is_data(yes) and _is_data(no)
    return isinstance(x, e.Const)


def _is_delicate(op: Operation) -> bool:
    """Tell whether an operation accumulates floats. What a kernel or foreign code does is unknown, so those count."""
    if not any(x.dtype.is_float for x in (*op.outputs, *op.input_tensors)):
        return False
    if not isinstance(op, ComputeOp):
        return isinstance(op, ScanOp | OpaqueOp)
    if op.reduction is None:
        return any(part.calls_out for part in op.body)
    steps = (x for result in op.reduction.combiner.result for x in walk(result))
    return any(isinstance(x, e.Add | e.Mul | e.Call) and x.dtype.is_float for x in steps)


def _has_exp(op: Operation) -> bool:
    calls = (x for part in op.body for x in walk(part) if isinstance(x, e.Call)) if isinstance(op, ComputeOp) else ()
    return any(x.name in ("exp", "exp2") for x in calls)
