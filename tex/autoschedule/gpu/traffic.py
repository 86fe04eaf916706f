"""Changes to the graph that spare trips to global memory, which cost a GPU far more than arithmetic does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tex.autoschedule.common.epilogues import find_anchors
from tex.autoschedule.common.graph import Stored, unplaced_stages, work
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.gpu.patches import has_reuse
from tex.autoschedule.gpu.reductions import can_share_terms, runs_along_terms
from tex.autoschedule.gpu.rows import Rows, find_rows
from tex.autoschedule.gpu.strides import count, largest_reads, size
from tex.base.chips import Chip
from tex.te.tensor import ComputeOp, Operation, Tensor

_COPY_WORK = 8  # operations of a stage that only pads, converts or scales another
_HIDDEN_WORK = 32  # operations for each element, which a kernel does while it waits for memory
_MOST_READERS = 4


def inline_copies(plan: Plan) -> list[Stored]:
    """Inline the stages that hardly change the one element that they read, so that no padding is stored."""
    return _inline(plan, lambda x: len(x.accesses) <= 1 and work(x.expressions) <= _COPY_WORK)


def inline_what_is_cheaper_to_repeat(plan: Plan) -> list[Stored]:
    """Inline the stages whose operands cost their readers no more traffic than storing and reading them would."""
    repeated = set[Stored]()

    def is_cheaper(x: Stored) -> bool:
        elements, uses = count(x, x.op.axis), 0
        for reader in x.readers:
            uses += count(reader, reader.op.root_axes) * sum(y.tensor.op is x.origin for y in reader.accesses)
        operands = sum(size(y.shape) * y.dtype.itemsize for y in {y.tensor for y in x.accesses})
        stored = operands + (1 + len(x.readers)) * elements * x.tensor.dtype.itemsize
        is_light = uses <= _MOST_READERS * elements and work(x.expressions) <= _HIDDEN_WORK
        if is_light and len(x.readers) * operands <= stored and repeated.isdisjoint(x.readers):
            repeated.add(x)
        return x in repeated

    return _inline(plan, is_cheaper)


def _inline(plan: Plan, is_better: Callable[[Stored], bool]) -> list[Stored]:
    stages, has_changed = unplaced_stages(plan), False
    for x in reversed(stages):
        may_go = x.op.reduction is None and not (x.is_result or x.calls_out)
        if may_go and is_better(x) and plan.choose(x.tensor, "repeat", True, [False]):
            plan[x.tensor].compute_inline()
            has_changed = True
    return unplaced_stages(plan) if has_changed else stages


def join_statistics(plan: Plan, chip: Chip, stages: list[Stored]) -> list[Stored]:
    """Let one kernel store all the statistics of some rows that several kernels need, as in a norm's gradient."""
    taken = set[Operation]()
    while (exports := _next_statistics(chip, stages, taken)) is not None:
        plan.paragraph()
        readers = {x.tensor: [y.tensor for y in outside] for x, outside in exports.items()}
        copies = [plan.cache_read(x, "global", own, indirect=True) for x, own in readers.items()]
        if plan.schedule.why_apart([plan.schedule[x] for x in copies]):  # one needs another, through other kernels
            for copy in copies:
                plan[copy].compute_inline()
        else:
            taken.add(_join(plan, copies).op)
        stages = unplaced_stages(plan)
    return stages


def _next_statistics(chip: Chip, stages: list[Stored], taken: set[Operation]) -> dict[Stored, list[Stored]] | None:
    """Find statistics to store together, each with its readers in other kernels; and note what is `taken` meanwhile."""
    for root in (x for x in reversed(stages) if x.origin not in taken):
        own = find_rows(chip, root, stages)
        if own is not None and own.has_whole_rows:
            taken.update(x.origin for x in own.cuts)
        elif not root.is_result and (shared := find_rows(chip, root, stages, shared=True)) is not None:
            group = [shared, *_siblings(chip, shared, [x for x in stages if x.origin not in taken], stages)]
            for tried in group, [shared]:
                if (exports := _exports(tried)) is not None:
                    taken.update(x.origin for rows in tried for x in rows.cuts)
                    return exports
    return None


def _siblings(chip: Chip, first: Rows, roots: Sequence[Stored], stages: list[Stored]) -> Iterator[Rows]:
    """Yield the other statistics of the same rows that need some of the same ones, or go through the same tensor."""
    members, cut = list(first.cuts), first.cuts[first.root]
    alike = (x for x in reversed(roots) if not x.is_result and x.op.shape == first.root.op.shape)
    for root in (x for x in alike if x not in members):
        rows = find_rows(chip, root, stages, shared=True)
        is_a_pass = can_share_terms(root) and not has_reuse(root) and not root.calls_out
        if rows is not None and not rows.has_whole_rows and any(x in members for x in rows.cuts):
            members += rows.cuts
            yield rows
        elif is_a_pass and any(x.num_terms == root.num_terms and _share_an_operand(x, root) for x in members):
            members.append(root)
            yield Rows(root, cut, [root], shared=True)


def _exports(group: Sequence[Rows]) -> dict[Stored, list[Stored]] | None:
    """Find the statistics that other kernels read, with those readers, if one kernel can store them all."""
    members, roots = {x for rows in group for x in rows.cuts}, [x.root for x in group]
    statistics = [x for rows in group for x in (*rows.statistics, rows.root)]
    exports = {x: outside for x in statistics if (outside := [y for y in x.readers if y not in members])}
    is_alike = all(x.op.shape == roots[0].op.shape and len(x.op.body) == 1 and x.is_whole for x in exports)
    readers = [y for x in exports.values() for y in x]
    is_last = not group[0].has_whole_rows and not any(_lead_to(readers, x) for x in roots)
    return exports if len(exports) > 1 and is_alike and is_last else None


def _lead_to(stages: Sequence[Stored], goal: Stored) -> bool:
    reached = list(stages)
    for stage in reached:
        reached += (x for x in stage.readers if x not in reached)
    return goal in reached


def _join(plan: Plan, tensors: list[Tensor]) -> Tensor:
    joined = plan.compute_together(tensors)
    for tensor in tensors:
        plan[tensor].compute_inline()
    return joined


def join_partial_results(plan: Plan, partial: Sequence[Tensor]) -> None:
    """Let one kernel make the partial results of reductions that go through the same memory in the same way."""
    _join_alike(plan, [x for x in unplaced_stages(plan) if x.tensor in partial], _share_an_operand)


def join_passes(plan: Plan, stages: list[Stored]) -> list[Stored]:
    """Let one kernel take the reductions along the rows of one tensor, if none of them has a stage to take in."""
    own = (x for x in stages if can_share_terms(x) and runs_along_terms(x) and not has_reuse(x) and x.is_whole)
    alone = [x for x in own if x not in find_anchors(stages).values()]
    return unplaced_stages(plan) if _join_alike(plan, alone, _share_an_operand) else stages


def join_searches(plan: Plan, stages: list[Stored]) -> list[Stored]:
    """Let one kernel search the tensors of one shape, as for data that is not finite."""
    searches = [x for x in stages if not x.op.axis and x.tensor.dtype.is_integer]
    is_changed = _join_alike(plan, [x for x in searches if can_share_terms(x)], lambda *_: True)
    return unplaced_stages(plan) if is_changed else stages


def _share_an_operand(a: Stored, b: Stored) -> bool:
    return not {x.tensor for x in largest_reads(a)}.isdisjoint(x.tensor for x in largest_reads(b))


def _join_alike(plan: Plan, stages: Sequence[Stored], belong_together: Callable[[Stored, Stored], bool]) -> bool:
    """Join stages that have the same loops and need nothing of each other. Tell whether any did."""
    s, groups, is_changed = plan.schedule, list[list[Stored]](), False
    whole = {*s.outputs, *(x.op for y in s.stages if not isinstance(y.op, ComputeOp) for x in y.input_tensors)}
    for stage in (x for x in stages if len(x.op.body) == 1 and x.origin not in whole and not x.calls_out):
        for group in groups:
            fits = len(group) < _MOST_READERS and any(belong_together(x, stage) for x in group)
            if fits and not s.why_apart([s[x.tensor] for x in (*group, stage)]):
                group.append(stage)
                break
        else:
            groups.append([stage])
    for group in groups:
        if len(group) > 1 and not s.why_apart([s[x.tensor] for x in group]):  # which an earlier join may have caused
            _join(plan, [x.tensor for x in group])
            is_changed = True
    return is_changed
