"""Operands of a product that are decoded from far less memory, as weights of 4 or 8 bits are.

With a few rows to multiply, such an operand is inlined, and lives only in registers. With more, it is a stage that is
computed for each tile or each panel, along the rows of what it is decoded from.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from tex.arith.hints import guess_size
from tex.autoschedule.common.graph import Stored, estimate, work
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.common.paces import pace, periods
from tex.autoschedule.common.plan import Plan
from tex.schedule.matrices import is_regular, narrowed
from tex.te.contraction import Contraction, as_contraction
from tex.te.tensor import Tensor, read_tensor, reads_in
from tex.tir.axis import IterVar
from tex.tir.expr import TRUE, Expr, ProducerLoad

_MOST_WORK = 32  # operations for each element
_MOST_SOURCE = 0.6  # of the bytes of what is decoded
_FEW_ROWS = 8  # that one tile takes, so that it decodes each element just once


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(guess_size(x.shape) * x.dtype.itemsize for x in set(tensors))


def _is_decoded(value: Expr, size: int, machine: Machine) -> bool:
    """Whether so many elements of a value would crowd the cache, though it is cheap to make from much less."""
    size *= value.dtype.itemsize
    sources = _bytes(map(read_tensor, reads_in(value)))
    is_cheap = 0 < work([value]) <= _MOST_WORK and not value.calls_out
    return is_cheap and size > machine.cache_bytes // 2 and sources <= _MOST_SOURCE * size


def decoded_operands(anchor: Stored, stages: Sequence[Stored], machine: Machine) -> dict[Tensor, Stored]:
    """Find the decoded stages that only `anchor` reads, each just once and at its own axes."""
    found = {}
    for stage in (x for x in stages if x.only_reader is anchor and x.op.reduction is None and len(x.op.body) == 1):
        first, *others = (x for x in anchor.accesses if x.tensor is stage.tensor)
        axes = [x for x in anchor.op.root_axes if first.depends_on(x)]
        is_plain = len(axes) == len(first.indices) and all(first.dimension_of(x) is not None for x in axes)
        if is_plain and not others and anchor.is_regular and _is_decoded(stage.expressions[0], stage.steps, machine):
            found[stage.tensor] = stage
    return found


def shared_work(anchor: Stored, rows: Sequence[IterVar]) -> int:
    """Count the operations that decode integers in a term, if all of a tile's `rows` share them."""
    found = as_contraction(anchor.expanded)
    operands = (found.left, found.right) if found is not None and anchor.tensor.dtype.is_float else ()
    shared = (x for x in operands if x.variables.isdisjoint(axis.var for axis in rows))
    return work(x for x in shared if any(read.dtype.is_integer for read in reads_in(x)))


def _runs_along(stage: Stored, axis: IterVar) -> bool:
    """Whether the largest tensor that moves with an axis has its rows along it."""
    moving = (x for x in stage.accesses if x.depends_on(axis) and x.tensor.dtype.is_integer)
    largest = max(moving, key=lambda x: _bytes([x.tensor]), default=None)
    return largest is None or pace(largest, axis).stride == 1


def stage_decoded_operands(plan: Plan, stages: Sequence[Stored], machine: Machine) -> None:
    """Inline the decoded operands of products with few rows. Give the others a stage that lies as its source does."""
    for anchor in (x for x in stages if is_regular(x.op) and len(x.op.reduce_axis) == 1 and x.is_whole):
        found, whole = as_contraction(anchor.op), anchor.op.reduction
        if found is None or whole is None or whole.condition is not TRUE or not found.is_sum_of_products:
            continue
        staged = decoded_operands(anchor, stages, machine)
        for side in (x for x in (found, found.transposed) if x.m and len(x.n) == 1 and not anchor.keeps_order):
            if math.prod(map(estimate, side.m)) > _FEW_ROWS:
                if _stage_right_operand(plan, anchor, side, staged, machine):
                    break
            elif isinstance(read := narrowed(side.right), ProducerLoad) and read_tensor(read) in staged:
                _keep_in_registers(plan, read_tensor(read))


def _keep_in_registers(plan: Plan, tensor: Tensor) -> None:
    if plan.choose(tensor, "in_registers", True, [False]):
        plan[tensor].compute_inline()


def _stage_right_operand(
    plan: Plan, anchor: Stored, product: Contraction, staged: Mapping[Tensor, Stored], machine: Machine
) -> bool:
    (k,), right = product.k, narrowed(product.right)
    if isinstance(right, ProducerLoad):
        source = staged.get(read_tensor(right))
        is_wanted = source is not None and not _runs_along(source, source.op.axis[-1])
        ends_in_k = right.indices[-1] is not k.var
    else:
        size = math.prod(estimate(x) for x in anchor.op.root_axes if x.var in right.variables)
        source, is_wanted, ends_in_k = None, _is_decoded(right, size, machine), _runs_along(anchor, k)
    if not is_wanted or not plan.choose(anchor.tensor, "decoded", True, [False]):
        return False
    if source is not None:
        plan[source.tensor].compute_inline()
    stage = plan[anchor.tensor]
    stage.reorder(*product.batch, *product.m, *product.n)
    plan.as_matrices(anchor.tensor, stage.fused(product.m), product.n[0], k, (False, ends_in_k))
    return True


def decode_at(plan: Plan, stage: Stored, parent: Tensor, loop: IterVar, lanes: int) -> None:
    """Compute a decoded stage in a loop of its product. What a group of its elements shares is computed just once."""
    own, last = plan[stage.tensor], stage.op.axis[-1]
    own.compute_at(parent, loop)
    group = next((x for x in reversed(periods(stage, last)) if x % lanes == 0), None)
    own.vectorize(own.split(last, group)[1] if group else last)
