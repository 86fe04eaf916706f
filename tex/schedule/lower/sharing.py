"""What `compute_with` asks of the stages that share loops, and where those then stand among the others.

for i: B[i] = ...                  for i:
for i, k: C[k] += ...      =>          B[i] = ...
                                       for k: C[k] += ...

Their iterations interleave, so no member may be read before all have finished.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

from tex.arith.facts import Facts
from tex.arith.simplify import normalize
from tex.errors import ScheduleError
from tex.schedule.loops import Loops
from tex.schedule.lower.placement import Placed, Placement
from tex.schedule.stage import Stage, thread_key
from tex.te.fallbacks import is_fallback
from tex.te.tensor import Operation, read_tensor, reads_in
from tex.tir.axis import IterVar
from tex.tir.expr import Rolled

Sibling = TypeVar("Sibling", bound=Placed | Stage)


def refusal(member: Placed, why: str, fix: str) -> ScheduleError:
    others = ", ".join(x.name for x in member.companions if x is not member) or "the rest of its chain"
    at = member.shared.span if member.shared else member.op.span
    return ScheduleError(f"cannot compute {member.name} with {others}", at=at, why=why, fix=fix, kind="bad-sharing")


def check_loops_agree(member: Placed, own: Loops, head: Loops, are_empty_together: bool, facts: Facts) -> None:
    assert member.shared is not None
    other = member.head
    for mine, theirs in zip(own.leaves[: member.shared.depth], head.leaves, strict=False):
        pair = f"{mine.name} of {member.name} and {theirs.name} of {other.name}"
        if normalize(own.extents[mine] - head.extents[theirs], facts).value != 0:
            why = f"{pair} have the extents {own.extents[mine]} and {head.extents[theirs]}"
            raise refusal(member, why, "split and reorder them alike")
        if _manner(member.stage, mine) != _manner(other.stage, theirs) or (mine in own.threads) != (
            theirs in head.threads
        ):
            raise refusal(
                member,
                f"{pair} are not marked or bound alike",
                "mark and bind only the leader's loops, after all splits",
            )
    if not are_empty_together:
        raise refusal(member, "they fuse loops of different symbolic extents", "fuse only the loops that they share")


def _manner(stage: Stage, leaf: IterVar) -> object:
    return stage.marks.get(leaf), thread_key(stage.bindings[leaf]) if leaf in stage.bindings else None


def check_members(stages: Sequence[Placed]) -> None:
    """Refuse a member that is read too early, or that needs loops of its own."""
    for member in stages:
        if isinstance(whole := member.op.reduction, Rolled) and (
            member.shared is None or member.shared.depth != 1 or member.stage.leaf_iter_vars[0] is not whole.axis[0]
        ):
            why = f"it is rolled, so it must share its first loop, {whole.axis[0].name}, and no other"
            raise refusal(member, why, "leave that loop as it is, and attach the chain's leader to cut it into strips")
        if member.stage.is_running and not (member.parent and member.parent.shared and member.depth == 1):
            why = "it takes the first of its chain as far as that has come"
            raise refusal(member, why, "leave it where s.chain attached it")
        if member.shared is None:
            continue
        if member.stage.bulk_copy_at or is_fallback(member.op) or (member.parent is None and member.scan):
            raise refusal(member, "it is a bulk copy, a fallback or a step of a scan", "give it loops of its own")
        for reader in (x for x in member.readers if not x.stage.is_running):
            if any(x in member.companions for x in (reader, *(outer for outer, _ in reader.path()))):
                why = f"{reader.name} reads it inside their loops, where it is not finished"
                raise refusal(member, why, f"attach {member.name} with compute_at instead")


def in_order(siblings: Sequence[Sibling], program: Placement) -> list[Sibling]:
    """List the stages to build at one place, each after what it reads. A head stands for all that share its loops."""
    if all(isinstance(x, Stage) or x.shared is None for x in siblings):
        return list(siblings)
    heads = {x: x if isinstance(x, Stage) else x.head for x in siblings}
    makers = {stage.origin_op: heads[x] for x in siblings for stage, _ in _family(x, program)}
    needs: dict[Placed | Stage, dict[Placed | Stage, None]] = {x: {} for x in heads.values()}
    for sibling, head in heads.items():
        read = (op for _, ops in _family(sibling, program) for op in ops)
        needs[head] |= {makers[op]: None for op in read if makers.get(op, head) is not head}
    order: dict[Placed | Stage, None] = {}
    while waiting := [x for x in siblings if x in needs and x not in order]:
        ready = next((x for x in waiting if needs[x].keys() <= order.keys()), None)
        if ready is None:
            member = next(x for x in waiting if isinstance(x, Placed) and x.shared)
            raise refusal(member, "one of them needs another, through other stages", "compute them apart")
        order[ready] = None
    return list(order)  # type: ignore[arg-type]


def _family(stage: Placed | Stage, program: Placement) -> Iterator[tuple[Stage, list[Operation]]]:
    """Yield a stage and all that runs inside it, each with the operations that it reads."""
    if isinstance(stage, Stage):
        yield stage, [x.op for x in stage.op.input_tensors]
        inside = [x for x in program.stages if x.scan is stage.op]
    else:
        yield stage.stage, [read_tensor(x).op for part in stage.expressions for x in reads_in(part)]
        inside = stage.children
    for child in inside:
        yield from _family(child, program)
