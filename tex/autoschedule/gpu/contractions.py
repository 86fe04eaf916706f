"""Which reductions run as products of matrices, which stages their operands take in, and on which cores."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from tex.autoschedule.common.graph import Stored
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.gpu.chip import working_instructions
from tex.autoschedule.gpu.epilogues import Epilogue, find_epilogue
from tex.autoschedule.gpu.feeds import Way
from tex.autoschedule.gpu.matrices import Product, find_product
from tex.autoschedule.gpu.products import cycles_on_plain_cores, on_plain_cores
from tex.autoschedule.gpu.tensor_cores import Method, find_methods, on_tensor_cores
from tex.base.chips import Chip
from tex.dtype import BFLOAT16, FLOAT32
from tex.schedule.matrices import is_regular, narrowed, seeing_through, without_round_trips
from tex.schedule.pieces import PIECES, as_copy
from tex.schedule.tensor_cores import sums_of

_LEAST_SIDE = 8  # of a product that is worth tiles
_LEAST_SKINNY = 2, 64, 64  # the sides and the terms of one that is worth them only on tensor cores
_ONE_TILE = 128  # rows or columns, for which the other operand is fetched just once
_MOST_GROWTH = 2  # of a stored operand over the tensors that it is made from, and of all scratch memory likewise


def schedule_contraction(
    plan: Plan, chip: Chip, anchor: Stored, out: Stored, stages: list[Stored], most_scratch: int | None
) -> Collection[Stored] | None:
    """Schedule a reduction and its epilogue `out` as a product of matrices, or return None if it is none worth that.

    The result lists those of the `stages` that it has scheduled too, such as the operands that it has taken in.
    Its copies and partial sums take at most `most_scratch` bytes, if that is given.
    """
    epilogue = (anchor is out and find_epilogue(out, stages)) or Epilogue.in_place(anchor, out)
    anchor = epilogue.anchor
    if not anchor.is_whole or not is_regular(anchor.op) or anchor.calls_out:
        return None
    taken = list(_copies_before(anchor, stages))
    if (product := _product(plan, epilogue, taken)) is None:
        return None
    if more := list(_better_inlined(plan, product, [anchor, *taken], stages)):
        wider = _product(plan, epilogue, taken + more)
        product, taken = (wider, taken + more) if wider and wider.sizes == product.sizes else (product, taken)

    tensors = {out.tensor, *product.left.tensors, *product.right.tensors}
    budget = _MOST_GROWTH * sum(map(product.bytes_of, tensors)) if anchor.may_reassociate else 0
    budget = budget if most_scratch is None else min(budget, most_scratch)
    (_, *sides, terms), methods = product.sizes, _methods(product, chip, epilogue, budget)
    is_skinny = all(x >= least for x, least in zip((*sorted(sides), terms), _LEAST_SKINNY, strict=True))
    is_large = min(sides) >= _LEAST_SIDE or (is_skinny and methods and not methods[0].in_pieces)
    if not is_large or not plan.choose(anchor.tensor, "as_matrices", True, [False]):
        return None
    for stage in taken:
        plan[stage.tensor].compute_inline()
    own = [anchor, *epilogue.fallbacks, *taken]
    is_quicker = bool(methods) and (
        not methods[0].in_pieces or methods[0].cycles < cycles_on_plain_cores(product, chip)
    )
    if not plan.choose(anchor.tensor, "tensor_cores", is_quicker, [False, bool(methods)]):
        on_plain_cores(plan, product, chip, epilogue, budget)
        return own
    method = on_tensor_cores(plan, product, chip, methods, epilogue)
    return [*own, *_inline_into_packing(plan, product, method, [anchor, *taken], stages)]


def _product(plan: Plan, epilogue: Epilogue, taken: Sequence[Stored]) -> Product | None:
    seen = [*(x for x in plan.schedule.stages if x.is_inlined), *(plan.schedule[x.tensor] for x in taken)]
    return find_product(seeing_through(epilogue.anchor.op, seen), epilogue.dimensions)


def _is_elementwise(x: Stored) -> bool:
    return x.op.reduction is None and len(x.op.body) == 1 and not (x.is_result or x.calls_out) and x.is_whole


def _copies_before(anchor: Stored, stages: Sequence[Stored]) -> Iterator[Stored]:
    """Yield the stages that only pad, move or widen a tensor for the product. A fetch does that for nothing."""
    readers = {anchor}
    for x in reversed(stages):
        is_read = not readers.isdisjoint(x.readers)
        if is_read and _is_elementwise(x) and as_copy(narrowed(without_round_trips(x.expressions[0]))):
            readers.add(x)
            yield x


def _private(readers: Collection[Stored], stages: Sequence[Stored]) -> list[Stored]:
    """List the elementwise stages that only these need."""
    is_own = (x for x in stages if x not in readers and x.readers and all(y in readers for y in x.readers))
    return list(filter(_is_elementwise, is_own))


def _better_inlined(
    plan: Plan, product: Product, readers: Sequence[Stored], stages: Sequence[Stored]
) -> Iterator[Stored]:
    """Yield the operands that are fetched only once, or that are much larger than what they are made from."""
    _, rows, columns, _ = product.sizes
    for x in _private(readers, stages):
        size = product.estimate(x.tensor.shape)
        is_large = size > _MOST_GROWTH * sum(product.estimate(y.shape) for y in {y.tensor for y in x.accesses})
        uses = (
            product.count([axis for axis in product.op.root_axes if axis.var in operand.value.variables])
            for operand, others in ((product.left, columns), (product.right, rows))
            if others <= _ONE_TILE and x.tensor in operand.tensors
        )
        if plan.choose(x.tensor, "in_fetch", is_large or any(count <= size for count in uses), [True, False]):
            yield x


def _inline_into_packing(
    plan: Plan, product: Product, method: Method, readers: Sequence[Stored], stages: Sequence[Stored]
) -> Iterator[Stored]:
    """Let the kernel that stores an operand compute it too."""
    feeds = zip((product.left, product.right), method.feeds, strict=True)
    stored = {operand: feed.way in (Way.PACKED, Way.STORED) and operand.copied is not None for operand, feed in feeds}
    for x in _private(readers, stages):
        if all(is_stored for operand, is_stored in stored.items() if x.tensor in operand.tensors):
            plan[x.tensor].compute_inline()
            yield x


def _methods(product: Product, chip: Chip, epilogue: Epilogue, budget: int) -> list[Method]:
    """List the ways to run a product on this chip's tensor cores, if its algebra and its types allow any."""
    types, sums = (product.left.dtype, product.right.dtype), product.op.body[0].dtype
    if not product.is_sum_of_products or not chip.instructions or not budget:
        return []
    is_native = sums_of(*types) is sums and (types[0] is not FLOAT32 or chip.allows_tf32)
    if not is_native and not (sums is FLOAT32 and all(x in PIECES for x in types)):
        return []
    if chip.arch < 80 and (not is_native or types[0] in (BFLOAT16, FLOAT32)):
        return []
    family = next(working_instructions(chip), None)
    return [] if family is None else find_methods(product, chip, family, not is_native, epilogue, budget)
