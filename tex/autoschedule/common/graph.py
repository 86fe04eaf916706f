"""A compute graph as the scheduler sees it: which stages are stored, and what each of those reads."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.hints import guess, guess_size
from tex.arith.poly import Poly
from tex.arith.simplify import normalize
from tex.autoschedule.common.plan import Plan
from tex.base.cached_property import cached_property
from tex.dtype import HALVES
from tex.schedule.analysis.scans import find_cells, find_runs
from tex.schedule.hybrid.accumulations import InOrder
from tex.schedule.lower.inline import Inliner
from tex.schedule.stage import Stage
from tex.te.fallbacks import is_fallback
from tex.te.tensor import ComputeOp, Operation, Tensor, offset_of, read_tensor, reads_in
from tex.tir import expr as e
from tex.tir.api.reduction import AnyOrder
from tex.tir.axis import AxisKind, IterVar
from tex.tir.expr import Expr, ProducerLoad
from tex.tir.node import Node, walk

FAR = 1 << 20  # a stride that is symbolic, or no stride at all
_UNKNOWN = {AxisKind.SPATIAL: 256, AxisKind.REDUCE: 64}  # extents that have no hints
_SPARE_WORK = 3  # operations for each element, which are cheaper to repeat than to store and load
_SPARE_WORK_IN_MEMORY = 12  # likewise, for a stage of `_UNCACHED` elements that is a `_BROADCAST` of much fewer
_UNCACHED, _BROADCAST = 1 << 20, 8
_SLOW_DIVISION = 30  # instructions, as no vector divides by a number that is not a constant
_LARGEST_RULE = 2_000  # operations, after inlining


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def estimate(axis: IterVar) -> int:
    return max(guess(axis.dom.extent, _UNKNOWN[axis.kind]), 1)


def work(parts: Iterable[Expr]) -> int:
    """Roughly how many instructions evaluating these takes. Indices are free."""

    def cost(node: Node) -> int:
        if isinstance(node, e.Call):
            return 1 if node.name == "fabs" else 12
        return 4 if isinstance(node, e.Select | e.Div) else int(isinstance(node, e.Binary | e.Cast))

    whole = e.Call(e.TRUE.dtype, "fabs", tuple(parts))
    return sum(map(cost, walk(whole, lambda x: isinstance(x, ProducerLoad) or not x.reads))) - whole.reads


class TensorAccess(NamedTuple):
    """A read of stored memory."""

    tensor: Tensor
    indices: list[Poly]
    offset: Poly  # in row-major order

    def depends_on(self, axis: IterVar) -> bool:
        return self.offset.mentions({axis.var})

    def stride(self, axis: IterVar) -> int:
        slope = self.offset.slope(axis.var)
        return FAR if slope is None else slope

    def byte_stride(self, axis: IterVar) -> int:
        return self.stride(axis) * self.tensor.dtype.itemsize

    def dimension_of(self, axis: IterVar) -> int | None:
        """Find the dimension whose index is just this axis, if no other mentions it."""
        found = [n for n, index in enumerate(self.indices) if index.mentions({axis.var})]
        return found[0] if len(found) == 1 and self.indices[found[0]].only_atom is axis.var else None


@dataclass(eq=False)
class Stored:
    """A stage that has loops."""

    op: ComputeOp
    origin: Operation  # whose tensors others read
    expressions: list[Expr]  # those of `op`, with the inlined stages expanded
    is_result: bool
    extents: dict[IterVar, int]  # estimates of what one run of it computes
    readers: list[Stored] = field(default_factory=list)

    @property
    def tensor(self) -> Tensor:
        return self.origin.output(0)

    @property
    def steps(self) -> int:
        return math.prod(self.extents.values())

    @property
    def num_terms(self) -> int:
        """How many terms each element reduces, which is 1 if it is no reduction."""
        return math.prod(self.extents[axis] for axis in self.op.reduce_axis)

    @property
    def only_reader(self) -> Stored | None:
        """The one stage that needs it, if neither another stage nor the caller does."""
        return self.readers[0] if len(self.readers) == 1 and not self.is_result else None

    @cached_property
    def expanded(self) -> ComputeOp:
        return self.op.with_body(self.expressions[: len(self.op.body)])

    @cached_property
    def accesses(self) -> list[TensorAccess]:
        facts, found = Facts().within_axes(self.op.root_axes), []
        for read in dict.fromkeys(read for part in self.expressions for read in reads_in(part)):
            offset = normalize(offset_of(read), facts)
            found.append(TensorAccess(read_tensor(read), [normalize(index, facts) for index in read.indices], offset))
        return found

    @property
    def bits(self) -> int:
        """The width of the widest element that it computes with. Integers of 64 bits are taken for indices."""
        dtypes = [
            x.tensor.dtype for x in self.accesses if not (x.tensor.dtype.is_integer and x.tensor.dtype.bits == 64)
        ]
        dtypes += [x.dtype for x in self.op.outputs]
        return max(32 if dtype in HALVES else dtype.bits for dtype in dtypes)

    @property
    def long_reduce_axes(self) -> list[IterVar]:
        return [axis for axis in self.op.reduce_axis if self.extents[axis] > 1]

    @property
    def longest_k(self) -> IterVar | None:
        return max(self.op.reduce_axis, key=self.extents.__getitem__, default=None)

    @property
    def is_whole(self) -> bool:
        """Whether one run computes all of it, unlike a step of a scan."""
        return all(self.extents[axis] == estimate(axis) for axis in self.op.axis)

    @property
    def is_regular(self) -> bool:
        """Whether its reduce loops have the same limits for every element."""
        own = {axis.var for axis in self.op.root_axes}
        return not any(x.reads or x.variables & own for axis in self.op.reduce_axis for x in axis.dom)

    @property
    def calls_out(self) -> bool:
        return any(part.calls_out for part in self.expressions)

    @property
    def keeps_order(self) -> bool:
        return self.op.reduction is not None and isinstance(self.op.reduction.combiner, InOrder)

    @property
    def may_reassociate(self) -> bool:
        """Whether it has one result, whose terms may be combined in any order."""
        return len(self.op.body) == 1 and self.takes_any_order

    @property
    def takes_any_order(self) -> bool:
        """Whether it is a reduction whose terms may change places. A user's reducer may break ties by position."""
        if self.op.reduction is None or self.keeps_order:
            return False
        combiner = self.op.reduction.combiner
        return isinstance(combiner, AnyOrder) or all(
            isinstance(result, e.Add | e.Mul | e.Min | e.Max | e.And | e.Or) and {*result.children} == {a, b}
            for result, a, b in zip(combiner.result, combiner.lhs, combiner.rhs, strict=True)
        )


def inline_cheap_stages(plan: Plan, kept: Collection[Operation] = ()) -> list[Stored]:
    """Inline what costs little more to compute at every use than to store. Return the rest, producers first."""
    s = plan.schedule
    computes = {stage.origin_op: stage.op for stage in s.stages if isinstance(stage.op, ComputeOp)}
    others = (stage.op for stage in s.stages if stage.origin_op not in computes)
    results = {*s.outputs, *(x.op for op in others for x in op.input_tensors)}
    extents = {origin: _extents(op, False) for origin, op in computes.items()}
    sources: dict[Operation, int] = {}  # for each elementwise stage, the largest other tensor that it is made from
    for origin, op in computes.items():
        if op.reduction is None:
            sources[origin] = max((sources.get(x.op) or guess_size(x.shape) for x in op.input_tensors), default=1)

    # How often each is read, from each place. Rules that are inlined into one share what they read at the same place.
    places: dict[Operation, dict[Hashable, int]] = defaultdict(dict)
    sizes = Counter[Operation]()  # the work of the largest rule that has each
    for origin, op in reversed(computes.items()):
        count, cost = math.prod(extents[origin].values()), work(op.body) + len(op.input_tensors)
        cost += _SLOW_DIVISION if _is_table_of_quotients(op) else 0
        uses = sum(places[origin].values())
        is_kept = origin in results or op.reduction is not None or sizes[origin] + cost > _LARGEST_RULE
        is_kept |= origin in kept
        is_kept |= any(part.calls_out for part in op.body)  # whose cost and effects are unknown
        is_broadcast = count >= max(_BROADCAST * sources.get(origin, count), _UNCACHED)
        spare = _SPARE_WORK_IN_MEMORY if is_broadcast else _SPARE_WORK
        is_inlined = not is_kept and (uses - count) * cost <= spare * count
        if not is_kept and uses > count:
            is_inlined = plan.choose(origin.output(0), "inline", is_inlined, [True, False])
        if is_inlined:
            plan[origin.output(0)].compute_inline()
        own: dict[Hashable, int] = places[origin] if is_inlined else {origin: 0 if is_fallback(op) else count}
        for read in dict.fromkeys(read for part in op.expressions for read in reads_in(part)):
            producer = read_tensor(read).op
            places[producer] |= own if _is_in_place(read, op) else {(origin, read): sum(own.values())}
            sizes[producer] = max(sizes[producer], cost + (sizes[origin] if is_inlined else 0))
    return unplaced_stages(plan)


def _is_table_of_quotients(op: ComputeOp) -> bool:
    """Whether a stage works out indices by dividing by a size, as the places of a resized image do."""
    divisions = (x for x in walk(op.body[0]) if isinstance(x, e.FloorDiv | e.FloorMod))
    return not op.input_tensors and op.body[0].dtype.is_integer and any(x.b.variables for x in divisions)


def _is_in_place(read: ProducerLoad, op: ComputeOp) -> bool:
    """Whether a read is at the indices of the element that `op` computes."""
    pairs = zip(read.indices, op.axis, strict=True)
    return read_tensor(read).op.shape == op.shape and all(i is x.var or x.dom.extent is e.ONE for i, x in pairs)


def live_stages(plan: Plan) -> list[Stage]:
    """List the stages that the outputs still need, producers first. A rewrite may leave others without readers."""
    s, needed = plan.schedule, set(plan.schedule.outputs)
    for stage in (x for x in reversed(s.stages) if x.origin_op in needed):
        needed.update(tensor.op for tensor in stage.input_tensors)
    return [x for x in s.stages if x.origin_op in needed]


def readers_of(plan: Plan, tensors: Collection[Tensor]) -> list[Stage]:
    """List the stages with loops that read some tensors, themselves or through inlined stages."""
    reached, readers = set(tensors), []
    for stage in (x for x in live_stages(plan) if not reached.isdisjoint(x.op.input_tensors)):
        if stage.is_inlined:
            reached.update(stage.origin_op.outputs)
        else:
            readers.append(stage)
    return readers


def unplaced_stages(plan: Plan, placed: Collection[Operation] = ()) -> list[Stored]:
    """Describe the stages that are not yet inlined, attached, bound or `placed`. What any other reads is a result."""
    s, stages, placed = plan.schedule, live_stages(plan), {*placed, *find_runs(plan.schedule.stages)}
    rules = {x.origin_op: x.op for x in stages if isinstance(x.op, ComputeOp) and x.origin_op not in placed}
    unplaced = {x: op for x, op in rules.items() if not (s[x].is_inlined or s[x].position or s[x].bindings)}
    results, cells = set(s.outputs), find_cells(s.stages, s.outputs)
    for x in reversed(stages):
        if x.origin_op in results if x.is_inlined else x.origin_op not in unplaced:
            results.update(tensor.op for tensor in x.input_tensors)

    expand, stored = Inliner(s.stages, lambda _, x: x), {}
    for origin, op in unplaced.items():
        expressions = [expand(op, part) for part in op.expressions]
        stored[origin] = stage = Stored(op, origin, expressions, origin in results, _extents(op, origin in cells))
        for producer in dict.fromkeys(access.tensor.op for access in stage.accesses):
            if producer in stored:
                stored[producer].readers.append(stage)
    return list(stored.values())


def described(plan: Plan, tensor: Tensor) -> Stored:
    """Describe one stage as it is now, without its readers."""
    op, expand = plan.schedule[tensor].op, Inliner(plan.schedule.stages, lambda _, x: x)
    assert isinstance(op, ComputeOp)
    return Stored(op, tensor.op, [expand(op, part) for part in op.expressions], False, _extents(op, False))


def _extents(op: ComputeOp, is_in_a_scan: bool) -> dict[IterVar, int]:
    return {axis: estimate(axis) for axis in op.root_axes} | dict.fromkeys(op.axis[:1] if is_in_a_scan else (), 1)
