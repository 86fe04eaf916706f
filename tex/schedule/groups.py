"""Where a stage is asked to run, and groups of stages that are placed together."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tex.errors import ScheduleError, Span, user_line
from tex.schedule.leaves import Leaves
from tex.tir.axis import IterVar

if TYPE_CHECKING:
    from tex.schedule.stage import Stage


class Attachment(NamedTuple):
    stage: Stage
    axis: IterVar
    span: Span


class StageGroup:
    """Stages that are placed together. Those that have no place of their own take the group's."""

    def __init__(self, group: StageGroup | None) -> None:
        self.group = group
        self.attachment: Attachment | None = None

    def compute_at(self, parent: Stage, scope: IterVar) -> None:
        self.attachment = checked_attachment("the group", parent, scope)

    def compute_root(self) -> None:
        self.attachment = None


def checked_attachment(name: str, parent: Stage, axis: IterVar) -> Attachment:
    if not isinstance(parent, Leaves):
        raise ScheduleError(
            f"compute_at needs another stage to put {name} in, not {parent!r}",
            fix="write s[producer].compute_at(s[consumer], axis)",
            kind="bad-attachment",
        )
    parent.place_of(axis, f"compute {name} at")
    return Attachment(parent, axis, user_line())


def _groups_around(stage: Stage) -> Iterator[StageGroup]:
    group = stage.group
    while group is not None:
        yield group
        group = group.group


def gather(members: Collection[Stage], stages: Sequence[Stage]) -> StageGroup:
    """Make a group of stages.

    Groups nest: each older one is wholly inside the new one, or around it, or apart from it.
    """
    chains = {stage: list(_groups_around(stage)) for stage in stages}
    inside = {x for stage in members for x in chains[stage]}
    inside -= {x for stage in stages if stage not in members for x in chains[stage]}
    parents = {next((x for x in chains[stage] if x not in inside), None) for stage in members}
    if len(parents) != 1:
        why = "it would cut through an earlier group" if parents else "no stage lies between those tensors"
        raise ScheduleError(
            "cannot create this group",
            why=why,
            fix="choose outputs that are computed from the inputs, around all of an earlier group or none",
        )
    group = StageGroup(parents.pop())
    for stage in members:
        outermost: Stage | StageGroup = next((x for x in reversed(chains[stage]) if x in inside), stage)
        outermost.group = group
    return group
