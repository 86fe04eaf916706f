"""Cut a graph into groups of stages, each of which becomes one function.

A product takes the elementwise stages after it along, unless it is large and is only reduced, as attention's scores
are. Any other stage goes with the group that reads it; if several do, it is a group of its own, unless it only moves
data. A scan shares a group with its readers, so that its rows need not be stored.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tex.autoschedule.common.epilogues import is_elementwise_in, takes_an_epilogue
from tex.autoschedule.common.graph import inline_cheap_stages, work
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.common.sweeps import find_spaces
from tex.graph.model.constants import Constants
from tex.graph.model.decoding import find_decoded
from tex.graph.model.rebuilding import find_steps, readers_of
from tex.te.contraction import as_contraction
from tex.te.opaque import OpaqueOp
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first

_CACHE_BYTES = 1 << 19  # a smaller intermediate costs little to store, on any target


class Group(NamedTuple):
    """The stages of one function."""

    ops: list[Operation]  # producers first
    outputs: list[Tensor]

    @property
    def inputs(self) -> list[Tensor]:
        own = set(self.ops)
        return list({x: None for op in self.ops for x in op.input_tensors if x.op not in own})


def find_groups(outputs: Sequence[Tensor], constants: Constants) -> list[Group]:
    """Cut the graph into groups, in an order in which they can run."""
    every, results = producers_first(x.op for x in outputs), {x.op for x in outputs}
    steps = find_steps(outputs)
    decoded = find_decoded(every, results, constants)
    needed = results | steps | decoded
    for op in (op for op in reversed(every) if op in needed):
        computed = (x for x in op.input_tensors if not isinstance(x.op, PlaceholderOp))
        needed.update(x.op for x in computed if not constants.is_stored(x))
    ops = [op for op in every if op in needed]
    readers, ends, taken = readers_of(ops), set(results), set(steps)
    swept = {
        x.origin
        for space in find_spaces(inline_cheap_stages(Plan(outputs)), _CACHE_BYTES)
        if not space.is_better_stored
        for x in space.large
    }
    for place, op in ((place, op) for place, op in enumerate(ops) if op not in swept and op not in steps):
        if isinstance(op, OpaqueOp):
            ends.add(op)
        elif (
            isinstance(op, ComputeOp)
            and takes_an_epilogue(op)
            and (found := as_contraction(op))
            and found.left.reads
            and found.right.reads
        ):
            ends.add(_epilogue_end(op, ops[place + 1 :], readers, results, taken))

    homes: dict[Operation, set[Operation]] = {}  # the ends of the groups that hold each
    for op in reversed(ops):
        homes[op] = {end for reader in readers[op] for end in homes[reader]}
        if op in ends or (len(homes[op]) > 1 and not _only_moves(op) and op not in steps and op not in decoded):
            homes[op] = {op}
    members: dict[Operation, list[Operation]] = {op: [] for op in ops if op in homes[op]}
    for op in ops:
        for end in homes[op]:
            members[end].append(op)
    groups = [Group(own, list(end.outputs)) for end, own in members.items()]
    for scan in (op for op in members if isinstance(op, ScanOp) and op not in results):
        groups = _joined_to_readers(scan, groups)
    return groups


def _joined_to_readers(scan: ScanOp, groups: list[Group]) -> list[Group]:
    """Make one group of a scan's and all that read it, unless another must run between them."""
    before, joined, after = list[Group](), list[Group](), list[Group]()
    early, late = set[Tensor](), set[Tensor]()  # the outputs of those joined, and of those after
    for group in groups:
        if scan in group.ops or any(x.op is scan for x in group.inputs):
            if not late.isdisjoint(group.inputs):
                return groups
            joined.append(group)
            early.update(group.outputs)
        elif any(x in early or x in late for x in group.inputs):
            after.append(group)
            late.update(group.outputs)
        else:
            before.append(group)
    ops = list({op: None for group in joined for op in group.ops})
    return [*before, Group(ops, [x for group in joined for x in group.outputs if x.op is not scan]), *after]


def _only_moves(op: Operation) -> bool:
    return isinstance(op, ComputeOp) and op.reduction is None and work(op.body) == 0


def _epilogue_end(
    product: Operation,
    later: Sequence[Operation],
    readers: Mapping[Operation, list[Operation]],
    results: Collection[Operation],
    taken: set[Operation],
) -> Operation:
    """Find the last elementwise stage through which all of a product's result passes, and note them as `taken`."""
    members, end, waiting = [product], product, set(readers[product])
    for op in later:
        if not waiting or members[-1] in results:
            break
        if op in waiting:
            if op in taken or not all(is_elementwise_in(op, x.op) for x in op.input_tensors if x.op in members):
                break
            members.append(op)
            waiting.remove(op)
            if not waiting:
                end = op
                taken.update(members)
            waiting.update(readers[op])
    return end
