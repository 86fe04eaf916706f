"""Copies of a product's operands, in the order in which the CPU's tile reads them."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from tex.arith.hints import guess_size, outgrows
from tex.arith.poly import Poly
from tex.autoschedule.common.graph import Stored, TensorAccess, estimate, work
from tex.autoschedule.common.plan import Plan, rearranged
from tex.autoschedule.cpu.dimensions import Dimension
from tex.schedule.analysis.reads import unproved_tensors
from tex.schedule.matrices import is_regular
from tex.schedule.rewrites import only_read
from tex.te.contraction import Contraction, as_contraction
from tex.te.tensor import ComputeOp, Operation, Tensor, read_tensor, reads_in
from tex.tir.axis import IterVar
from tex.tir.expr import TRUE

_LEAST_REUSE = 16  # reads of each element, to repay a copy
_DEAR = 8  # operations for each element of an operand


def gather_sparse_operands(plan: Plan, but: Collection[Operation] = ()) -> set[Operation]:
    """Close the gaps of an operand that a product reads with a stride and without overlap, so that vectors can run.

    One whose terms lie side by side, as they do with channels last, is read where it is.
    """
    copies = set()
    for op in (x.op for x in plan.schedule.stages if isinstance(x.op, ComputeOp) and x.op.reduction is not None):
        for read in (x for tensor in op.input_tensors if op not in but and (x := only_read(op, tensor)) is not None):
            moving = [axis for axis in op.root_axes if axis.var in read.variables]
            reuse = math.prod(estimate(axis) for axis in op.axis if axis not in set(moving))
            steps = (Poly.of(index).split(axis.var)[0].value or 0 for index in read.indices for axis in op.axis)
            room = guess_size(read_tensor(read).shape, unknown=0)
            is_sparse = any(step > 1 for step in steps) and math.prod(map(estimate, moving)) <= room
            is_sparse &= not any(
                k.var is read.indices[-1] and estimate(k) >= _LEAST_REUSE for k in op.reduce_axis if read.indices
            )
            if reuse >= _LEAST_REUSE and is_sparse and plan.choose(op.output(0), "gather", True, [False]):
                copies.add(plan.reindex(read_tensor(read), op.output(0)).op)
                break
    return copies


def stage_costly_operands(plan: Plan, stages: Sequence[Stored]) -> None:
    """Give a stage to an operand that a product would compute again for each column, such as a mask of dropout."""
    for stage in (x for x in stages if is_regular(x.op) and x.is_whole and plan.schedule[x.tensor].op is x.op):
        op, tensor, product = stage.op, stage.tensor, as_contraction(stage.op)
        if product is None or not product.is_sum_of_products or not (product.m and product.n and len(product.k) == 1):
            continue
        if op.reduction is None or op.reduction.condition is not TRUE or stage.keeps_order or stage.calls_out:
            continue
        product = max(product, product.transposed, key=lambda x: op.axis.index(x.n[-1]))
        are_staged = [_is_worth_a_stage(x) for x in (product, product.transposed)]
        if (
            any(are_staged)
            and not unproved_tensors(stage.expanded)
            and plan.choose(tensor, "operand_stage", True, [False])
        ):
            plan[tensor].reorder(*product.batch, *product.m, *product.n)
            rows, columns = plan[tensor].fused(product.m), plan[tensor].fused(product.n)
            left, right, *_ = plan.as_matrices(tensor, rows, columns, product.k[0], (False, False))
            for copy in (x for x in (left, right) if not work(x.op.body)):
                plan[copy].compute_inline()


def _is_worth_a_stage(product: Contraction) -> bool:
    """Whether the left operand is dear, is used often, and has no more elements than some tensor that it reads."""
    shape = [x.dom.extent for x in (*product.batch, *product.m, *product.k)]
    sources = [read_tensor(x).shape for x in reads_in(product.left)]
    is_small = any(guess_size(shape) <= guess_size(x) and not outgrows(shape, x) for x in sources)
    return is_small and work([product.left]) >= _DEAR and math.prod(map(estimate, product.n)) >= _LEAST_REUSE


def direct_readers(plan: Plan, anchor: Stored, tensor: Tensor) -> list[Tensor]:
    """List the stages through which `anchor` reads `tensor`: itself, and inlined ones that no other stage needs."""
    s, family = plan.schedule, [anchor.origin]
    for op in family:
        family += [x.op for x in s[op].op.input_tensors if s[x].is_inlined and x.op not in family]
    others = (stage for stage in s.stages if stage.origin_op not in family)
    is_private = not any(x.op in family[1:] for stage in others for x in stage.op.input_tensors)
    return [op.output(0) for op in family if tensor in s[op].op.input_tensors] if is_private else []


def inline_private_sources(plan: Plan, anchor: Stored, stages: Sequence[Stored]) -> None:
    """Compute the elementwise stages that only `anchor` reads on the way into its copies of them."""
    for source in stages:
        if source.op.reduction is None and source.only_reader is anchor:
            plan[source.tensor].compute_inline()


def pack(
    plan: Plan,
    access: TensorAccess,
    readers: list[Tensor],
    along: Dimension,
    k: IterVar | None,
    vectors: int,
    lanes: int,
    word: int,
) -> Tensor:
    """Make a copy in which each panel of that many `vectors` is contiguous.

    `k` is the tile's innermost reduce axis, of which each `word` of terms stays side by side.
    """
    copy = plan.cache_read(access.tensor, "local", readers)
    axes = plan[copy].op.axis
    own = [axes[n] for axis in along.axes if (n := access.dimension_of(axis)) is not None]
    panels, columns = plan[copy].split(plan[copy].fused(own), vectors * lanes)
    others = [n for n, axis in enumerate(axes) if axis not in set(own)]
    stored = sorted(others, key=lambda n: k is not None and n == access.dimension_of(k))
    rows, terms = [axes[n] for n in stored], list[IterVar]()
    if word > 1:
        rows[-1], *terms = plan[copy].split(rows[-1], word)
    packed = rearranged(plan, copy, [panels, *rows, columns, *terms], "local")
    first, *middle, last = plan[packed].op.axis[: len(rows) + 2]
    terms = plan[packed].op.axis[len(rows) + 2 :]
    middle = [middle[stored.index(n)] for n in others]  # in the source's order
    is_in_order = access.stride(along.axes[-1]) == 1 or not middle  # so that each row of the source is read once
    outer, inner = ([*middle, first], []) if is_in_order else ([first], middle)
    if not is_in_order:  # in squares, which are transposed in registers
        plan[packed].reorder(*middle)
        count = sum(n < axes.index(own[-1]) for n in others)  # of the dimensions whose rows are far apart
        outer += middle[:count]
        if middle[count:]:
            squares, *inner = plan[packed].split(plan[packed].fused(middle[count:]), lanes)
            outer.append(squares)
    if terms:  # a vector of narrow elements would outgrow the registers once it is one of words
        vector, last = plan[packed].split(last, lanes)
        outer.append(vector)
    plan[packed].reorder(*outer, *inner, *terms, last)
    for axis in (*inner, *terms):
        plan[packed].unroll(axis)
    plan[packed].vectorize(last)
    return packed


def transpose(
    plan: Plan, access: TensorAccess, readers: list[Tensor], k: IterVar, lanes: int
) -> tuple[Tensor, list[IterVar]]:
    """Make a copy in which each row's terms along `k` are contiguous. Threads may share the loops returned."""
    copy = plan.cache_read(access.tensor, "global", readers)
    axes = dict(enumerate(plan[copy].op.axis))
    order = sorted(axes, key=lambda n: n == access.dimension_of(k))
    transposed = rearranged(plan, copy, [axes[n] for n in order], "global")
    *outer, row, terms = plan[transposed].op.axis
    rows, columns, square_row, square_column = plan[transposed].tile(row, terms, lanes, lanes)
    plan[transposed].reorder(columns, rows)
    plan[transposed].unroll(square_row)
    plan[transposed].vectorize(square_column)
    return transposed, [*outer, columns]
