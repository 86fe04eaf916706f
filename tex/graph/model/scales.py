"""Fold a batch norm, or any other constant scale of a product's result, into the product's weights.

(sum(X * W[f]) - mean[f]) * rsqrt(variance[f]) + beta[f]      =>      sum(X * scaled_W[f]) + shift[f]
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tex.autoschedule.common.epilogues import is_elementwise_in
from tex.dtype import FLOAT32, FLOAT64
from tex.graph.model.constants import Constants
from tex.graph.model.patterns import ConstantFolder
from tex.graph.model.rebuilding import find_steps, readers_of, reading
from tex.te.contraction import as_contraction
from tex.te.declare import compute
from tex.te.tensor import ComputeOp, Operation, Tensor, producers_first, read_tensor, reads_in
from tex.tir import expr as e
from tex.tir.expr import Expr, ProducerLoad, const
from tex.tir.indices import with_values
from tex.tir.node import walk

_LARGEST_RULE = 200  # nodes
_LARGEST_FACTOR = 1e12  # beyond which the scaled terms might overflow, where the result would not


class _Affine(NamedTuple):
    """The function `scale * x + shift`, whose parts are in terms of constants and of the product's axes."""

    scale: Expr
    shift: Expr


def fold_scales(outputs: Sequence[Tensor], constants: Constants) -> list[Tensor]:
    ops, evaluate = producers_first(x.op for x in outputs), ConstantFolder(constants.arrays)
    readers, copies, steps = readers_of(ops), dict[Tensor, Tensor](), find_steps(outputs)
    for op in (op for op in ops if op.output(0) not in copies):
        new = reading(op, copies) if any(x in copies for x in op.input_tensors) else op
        if isinstance(new, ComputeOp) and (weight := _weight(new, constants)) is not None:
            last, affine = op, _Affine(const(1, weight.dtype), const(0, weight.dtype))
            while last.output(0) not in outputs and len(readers[last]) == 1 and readers[last][0] not in steps:
                further = _after(readers[last][0], last, new, affine, constants)
                if further is None or not _fits(further, weight, new):
                    break
                last, affine = readers[last][0], further
            is_scaled = affine.scale is not const(1, weight.dtype)
            if is_scaled and (folded := _folded(new, weight, affine, last.name, evaluate)):
                copies[last.output(0)] = folded
        if new is not op:
            copies |= zip(op.outputs, new.outputs, strict=True)
    return [copies.get(x, x) for x in outputs]


def _weight(op: ComputeOp, constants: Constants) -> ProducerLoad | None:
    """Find the constant factor of `op`, if that is a plain sum of products and no constant itself."""
    if (found := as_contraction(op)) is None or not found.is_sum_of_products or constants.has(op.output(0)):
        return None
    reads = (x for x in (found.left, found.right) if isinstance(x, ProducerLoad) and x.dtype in (FLOAT32, FLOAT64))
    return next((x for x in reads if constants.has(read_tensor(x))), None)


def _after(
    op: Operation, producer: Operation, product: ComputeOp, known: _Affine, constants: Constants
) -> _Affine | None:
    """Express `op` as an affine function of the product, given that its producer is the `known` one."""
    if not isinstance(op, ComputeOp) or len(op.body) > 1 or not is_elementwise_in(op, producer):
        return None
    body = with_values(op.body[0], {own.var: axis.var for own, axis in zip(op.axis, product.axis, strict=True)})
    others = (x for x in op.input_tensors if x.op is not producer)
    if body.calls_out or not all(map(constants.has, others)) or len([*walk(body)]) > _LARGEST_RULE:
        return None
    return _as_affine(body, producer, known)


def _as_affine(x: Expr, producer: Operation, known: _Affine) -> _Affine | None:
    def varies(part: Expr) -> bool:
        return any(read_tensor(read).op is producer for read in reads_in(part))

    if isinstance(x, ProducerLoad):
        return known
    if not isinstance(x, e.Add | e.Sub | e.Mul | e.Div) or varies(x.a) == varies(x.b):
        return None
    inner, other = (x.a, x.b) if varies(x.a) else (x.b, x.a)
    if (found := _as_affine(inner, producer, known)) is None:
        return None
    match x, found:
        case e.Add(), (scale, shift):
            return _Affine(scale, shift + other)
        case e.Sub(), (scale, shift):
            return _Affine(scale, shift - other) if inner is x.a else _Affine(-scale, other - shift)
        case e.Mul(), (scale, shift):
            return _Affine(scale * other, shift * other)
    return _Affine(found.scale / other, found.shift / other) if inner is x.a else None


def _fits(affine: _Affine, weight: ProducerLoad, product: ComputeOp) -> bool:
    """Whether each weight meets only one scale, and the scales and the shifts are the same for all sizes."""
    fixed = {axis.var for axis in product.axis if isinstance(axis.dom.extent, e.IntImm)}
    return all(x.variables <= fixed for x in affine) and all(
        axis.var in weight.indices or axis.dom.extent is e.ONE
        for axis in product.axis
        if axis.var in affine.scale.variables
    )


def _tabulated(x: Expr, product: ComputeOp, name: str) -> ProducerLoad:
    """Make a read of a tensor that holds `x` for each value of the product's axes that it depends on."""
    used = [axis for axis in product.axis if axis.var in x.variables]

    def rule(*indices: Expr) -> Expr:
        return with_values(x, {axis.var: index for axis, index in zip(used, indices, strict=True)})

    return ProducerLoad(compute([axis.dom.extent for axis in used], rule, name), tuple(axis.var for axis in used))


def _folded(
    product: ComputeOp, weight: ProducerLoad, affine: _Affine, name: str, evaluate: ConstantFolder
) -> Tensor | None:
    """Declare the product with scaled weights and the shift after it, unless that would change the results.

    Only that one factor is scaled, though the product may read its tensor again.
    """
    scale, shift = (_tabulated(x, product, name) for x in affine)
    tensor, reduction = read_tensor(weight), product.reduction
    assert reduction is not None
    extents: dict[Expr, Expr] = {axis.var: axis.dom.extent for axis in product.axis if axis.var in scale.variables}

    def scaled(*indices: Expr) -> Expr:
        places = {var: index for var, index in zip(weight.indices, indices, strict=True) if isinstance(var, e.Var)}
        return tensor(*indices) * with_values(scale, {axis.var: places.get(axis.var, e.ZERO) for axis in product.axis})

    def shifted(*indices: Expr) -> Expr:
        return sums(*indices) + with_values(shift, {x.var: i for x, i in zip(product.axis, indices, strict=True)})

    shape = [extents.get(index, extent) for index, extent in zip(weight.indices, tensor.shape, strict=True)]
    factor = weight.replace(producer=compute(shape, scaled, f"{tensor.name}.scaled"))
    scales, shifts, old, new = map(np.asarray, evaluate([*map(read_tensor, (scale, shift, weight, factor))]))
    if not all((abs(x) < _LARGEST_FACTOR).all() for x in (scales, shifts)) or _count_extremes(old) != _count_extremes(
        new
    ):
        return None
    (term,) = reduction.source
    term = term.replace(a=factor) if term.children[0] is weight else term.replace(b=factor)
    sums = product.with_body([reduction.replace(source=(term,))]).output(0)
    return compute(product.shape, shifted, name)


def _count_extremes(weights: np.ndarray) -> list[int]:
    """Count the zeros, denormals and infinities. A weight that vanished would turn an infinite term into NaN."""
    sizes = abs(weights)
    return [int(np.count_nonzero(x)) for x in (sizes == 0, sizes < np.finfo(sizes.dtype).tiny, sizes == np.inf)]
