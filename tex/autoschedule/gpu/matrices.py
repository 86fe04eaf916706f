"""See a reduction as a product of two matrices: a dense layer's, a batch's, or a convolution's filters and windows."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.hints import guess, is_foreseen
from tex.arith.poly import Poly, integer
from tex.arith.simplify import normalize, simplify
from tex.autoschedule.common.graph import ceil_div
from tex.autoschedule.common.plan import Plan, PlannedStage, rearranged
from tex.dtype import DType
from tex.schedule.matrices import find_operand, is_regular, operand_stage, zeroes_terms
from tex.schedule.pieces import as_copy
from tex.te.contraction import Contraction, as_contraction
from tex.te.factors import bare_sum
from tex.te.tensor import ComputeOp, Tensor, offset_of, read_tensor, reads_in
from tex.tir.axis import IterVar, Range, new_axis
from tex.tir.expr import ONE, ZERO, Expr, FloorDiv, IntImm, ProducerLoad, Var
from tex.tir.indices import with_values
from tex.tir.node import find
from tex.tir.queries.conditions import conjuncts


class Order(NamedTuple):
    """What a schedule asks of a group of axes: that these come `last`, and the very last padded to a `multiple`."""

    last: tuple[IterVar, ...] = ()
    multiple: int = 1

    def of(self, axes: Sequence[IterVar]) -> list[IterVar]:
        return [*(x for x in axes if x not in set(self.last)), *self.last]


class Orders(NamedTuple):
    rows: Order = Order()
    columns: Order = Order()
    terms: Order = Order()


@dataclass(frozen=True, eq=False)
class Side:
    """An operand of a product."""

    value: Expr  # with its guards
    own: list[IterVar]  # the axes of its rows, if it is the left one, or else of its columns

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def tensors(self) -> set[Tensor]:
        return {read_tensor(read) for read in reads_in(self.value)}

    @property
    def copied(self) -> ProducerLoad | None:
        """The read, if it is only that, or zero."""
        return copy[1] if (copy := as_copy(self.value)) else None


@dataclass(frozen=True)
class Product:
    """result[batch, rows, columns] = reduce over terms of left and right. The columns run along the result's memory.

    `op` is the reduction with its inlined stages written out, with its `dimensions` in that order, and with two axes
    for each that `groups` splits.
    """

    op: ComputeOp
    dimensions: Sequence[int]
    groups: Mapping[int, int]  # for some dimensions of the result, the size of a group
    left: Side
    right: Side
    is_sum_of_products: bool

    @property
    def batch(self) -> list[IterVar]:
        return [x for x in self.op.axis if x not in {*self.left.own, *self.right.own}]

    @property
    def terms(self) -> list[IterVar]:
        return self.op.reduce_axis

    @property
    def sizes(self) -> tuple[int, ...]:
        """Estimates of the batch, the rows, the columns and the terms."""
        return tuple(map(self.count, (self.batch, self.left.own, self.right.own, self.terms)))

    @property
    def has_foreseen_size(self) -> bool:
        """Whether the result's shape is constant, or has hints. Any other's partial sums could dwarf the operands."""
        return all(is_foreseen(x.dom.extent) for x in self.op.axis)

    def padded_sizes(self, orders: Orders) -> tuple[int, ...]:
        """Estimate the same, with the padding that the orders ask for."""
        batch, *sizes = self.sizes
        for n, (last, multiple) in enumerate(orders):
            extent = self.count(last[-1:])
            sizes[n] = sizes[n] // extent * ceil_div(extent, multiple) * multiple
        return batch, *sizes

    def count(self, axes: Collection[IterVar]) -> int:
        return self.estimate([axis.dom.extent for axis in axes])

    def estimate(self, extents: Collection[Expr]) -> int:
        """Multiply extents. A size with no hint is taken for a matrix's, or among many axes for an image's."""
        unknown = integer(1024 if len(self.op.root_axes) <= 4 else 32)
        known = (with_values(x, {var: unknown for var in x.variables if not is_foreseen(var)}) for x in extents)
        return math.prod(max(guess(normalize(x, Facts()).expr(), 1), 1) for x in known)

    def bytes_of(self, tensor: Tensor) -> int:
        return self.estimate(tensor.shape) * tensor.dtype.itemsize

    def offset_of(self, read: ProducerLoad) -> Poly:
        return normalize(offset_of(read), Facts().within_axes(self.op.root_axes))


def find_product(declared: ComputeOp, dimensions: Sequence[int]) -> Product | None:
    """Find the largest product in a reduction, if `as_matrices` can make one."""
    if not is_regular(declared):
        return None
    op = declared.with_body(declared.body, [declared.axis[n] for n in dimensions])
    op = _with_groups(op, groups := _groups(op))
    assert op.reduction is not None
    op = op.with_body([bare := bare_sum(op.reduction).whole])
    (term,), terms = bare.source, _vars(op.reduce_axis)
    for rows, columns in _sides(op):
        parts = [find_operand(term, _vars(x), _vars(y), terms) for x, y in ((rows, columns), (columns, rows))]
        if parts[0] is None or parts[1] is None:
            continue
        left = operand_stage(op, parts[0], [x for x in op.root_axes if x not in set(columns)], "left", declared)
        right = operand_stage(op, parts[1], [x for x in op.root_axes if x not in set(rows)], "right", declared)
        if left is not None and right is not None:
            guards = conjuncts(bare.condition)
            has_all_terms = all(zeroes_terms(op, x, rows, columns) for x in guards)
            is_plain = has_all_terms and Contraction(op, parts[0], parts[1]).is_sum_of_products
            return Product(op, dimensions, groups, Side(left.body[0], rows), Side(right.body[0], columns), is_plain)
    return None


def _vars(axes: Sequence[IterVar]) -> list[Var]:
    return [axis.var for axis in axes]


def _groups(op: ComputeOp) -> dict[int, int]:
    """Find the axes that are groups of equal size, such as the filters `f` that read the channels of `f // size`."""
    quotients = [x for read in reads_in(op.body[0]) for index in read.indices for x in find(index, FloorDiv)]
    sizes = {x.a: x.b.value for x in quotients if isinstance(x.a, Var) and isinstance(x.b, IntImm) and x.b.value > 1}
    extents = ((n, sizes.get(x.var), Poly.of(x.dom.extent).value) for n, x in enumerate(op.axis))
    return {n: size for n, size, extent in extents if size and extent and extent > size and extent % size == 0}


def _with_groups(op: ComputeOp, groups: Mapping[int, int]) -> ComputeOp:
    axes, values = list[IterVar](), dict[Var, Expr]()
    for n, axis in enumerate(op.axis):
        if n in groups:
            extents = int(axis.dom.extent) // groups[n], groups[n]
            axes += [new_axis(axis.name, Range(ZERO, integer(x)), axis.kind) for x in extents]
            values[axis.var] = axes[-2] * groups[n] + axes[-1]
        else:
            axes.append(axis)
    return op.with_body(
        [simplify(with_values(op.body[0], values), Facts().within_axes([*axes, *op.reduce_axis]))], axes
    )


def _sides(op: ComputeOp) -> Iterator[tuple[list[IterVar], list[IterVar]]]:
    """Yield the ways to part the axes: by the two operands of the term, and then by any two of its reads."""
    terms, long = set(_vars(op.reduce_axis)), [x for x in op.axis if x.dom.extent is not ONE]
    reads = [x for x in reads_in(op.body[0]) if x.variables & terms]
    pairs: list[tuple[Expr, Expr]] = [(found.left, found.right)] if (found := as_contraction(op)) else []
    for a, b in (*pairs, *combinations(reads[:8], 2)):
        first, second = ([x for x in long if x.var in y.variables - z.variables] for y, z in ((a, b), (b, a)))
        if first and second:
            yield (first, second) if op.axis.index(first[-1]) < op.axis.index(second[-1]) else (second, first)


class Matrices(NamedTuple):
    """The tensors that `as_matrices` returns."""

    left: Tensor
    right: Tensor
    sums: Tensor
    result: Tensor


def as_matrices(plan: Plan, product: Product, anchor: Tensor, orders: Orders, ends_in_k: Sequence[bool]) -> Matrices:
    """Make the stages of the matrices. Each operand `ends_in_k`, or else in its own axes."""
    stage = plan[anchor]
    _, rows, columns = matrix_loops(stage, stage.op.axis, product, orders)
    terms = orders.terms.of(product.terms)
    if terms != product.terms:
        stage.reorder(*terms)
    transposed = not ends_in_k[0], ends_in_k[1]
    return Matrices(*plan.as_matrices(anchor, rows, columns, _fused(stage, terms, orders.terms.multiple), transposed))


def matrix_loops(
    stage: PlannedStage, axes: Sequence[IterVar], product: Product, orders: Orders
) -> tuple[list[IterVar], IterVar, IterVar]:
    """Make loops over the batch, the rows and the columns of a stage's loops for the result's `axes`."""
    axes = [axes[n] for n in product.dimensions]
    parts = [stage.split(x, product.groups[n]) if n in product.groups else [x] for n, x in enumerate(axes)]
    loops = dict(zip(product.op.axis, (x for own in parts for x in own), strict=True))
    groups = product.batch, orders.rows.of(product.left.own), orders.columns.of(product.right.own)
    batch, rows, columns = ([loops[axis] for axis in group] for group in groups)
    if [*batch, *rows, *columns] != stage.leaves:
        stage.reorder(*batch, *rows, *columns)
    return batch, _fused(stage, rows, orders.rows.multiple), _fused(stage, columns, orders.columns.multiple)


def as_matrix(plan: Plan, tensor: Tensor, product: Product, orders: Orders) -> Tensor:
    """Move a stage of the result's shape into a local one that has the matrix's, so that a run of columns is a box."""
    batch, rows, columns = matrix_loops(plan[tensor], plan[tensor].op.axis, product, orders)
    return rearranged(plan, tensor, [*batch, rows, columns], "local")


def result_lanes(product: Product, orders: Orders, most: int) -> int:
    """Count the neighbouring columns that are sure to be aligned alike in the result, up to a power of two."""
    long = [x for x in product.op.axis if x.dom.extent is not ONE]
    length = Poly.number(1)
    for column, axis in zip(reversed(orders.columns.of(product.right.own)), reversed(long), strict=False):
        if column is not axis or orders.columns.multiple > 1:
            break
        length *= Poly.of(axis.dom.extent)
    return math.gcd(most, length.constant, *length.terms.values())


def _fused(stage: PlannedStage, loops: Sequence[IterVar], multiple: int) -> IterVar:
    """Make one loop, with the last of these padded. A split pads, as its outer loop rounds up."""
    return stage.fused([*loops[:-1], *stage.split(loops[-1], multiple)] if multiple > 1 else loops)
