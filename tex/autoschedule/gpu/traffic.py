"""Changes to the graph that spare trips to global memory, which cost a GPU far more than arithmetic does."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tex.autoschedule.common.graph import Stored, unplaced_stages, work
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.gpu.reductions import can_share_terms
from tex.autoschedule.gpu.rows import find_rows
from tex.autoschedule.gpu.strides import count, largest_reads, size
from tex.base.chips import Chip
from tex.te.tensor import Operation, Tensor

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
            readers = {x: [y for y in x.readers if y not in shared.cuts] for x in (*shared.statistics, root)}
            exports = {x: outside for x, outside in readers.items() if outside}
            is_alike = all(x.op.shape == root.op.shape and len(x.op.body) == 1 and x.is_whole for x in exports)
            is_last = not shared.has_whole_rows and not _lead_to([y for x in exports.values() for y in x], root)
            if len(exports) > 1 and is_alike and is_last:
                taken.update(x.origin for x in shared.cuts)
                return exports
    return None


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


def join_searches(plan: Plan, stages: list[Stored]) -> list[Stored]:
    """Let one kernel search the tensors of one shape, as for data that is not finite."""
    searches = [
        x for x in stages if not x.op.axis and x.tensor.dtype.is_integer and x.origin not in plan.schedule.outputs
    ]
    is_changed = _join_alike(plan, [x for x in searches if can_share_terms(x) and not x.calls_out], lambda *_: True)
    return unplaced_stages(plan) if is_changed else stages


def _share_an_operand(a: Stored, b: Stored) -> bool:
    return not {x.tensor for x in largest_reads(a)}.isdisjoint(x.tensor for x in largest_reads(b))


def _join_alike(plan: Plan, stages: Sequence[Stored], belong_together: Callable[[Stored, Stored], bool]) -> bool:
    """Join stages that have the same loops and need nothing of each other. Tell whether any did."""
    s, groups, is_changed = plan.schedule, list[list[Stored]](), False
    for stage in (x for x in stages if len(x.op.body) == 1):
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
