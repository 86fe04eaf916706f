"""A scan that is *carried* along a loop of its readers. Each iteration takes one step, for the columns that they read.

for t, i: H[t, i] = H[t - 1, i] + X[t, i]              for i:
for i, t: Y[t, i] = 2 * H[t, i]                =>          H = allocate(1)
                                                           for t:
                                                               H[0] = X[t, i] if t < 1 else H[0] + X[t, i]
                                                               Y[t, i] = 2 * H[0]

The init, the update and the stages between are attached to that loop like any other. Their memory is a *window*, which
stands outside the loop and holds just the rows that are still to be read.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tex.errors import ScheduleError
from tex.schedule.groups import Attachment
from tex.schedule.relations import Split
from tex.schedule.stage import Stage
from tex.te.recurrence import ScanOp
from tex.te.tensor import Operation, Tensor, read_tensor
from tex.tir.axis import IterVar
from tex.tir.expr import ProducerLoad
from tex.tir.stmt import ForKind

if TYPE_CHECKING:
    from tex.schedule.lower.placement import Placed

Reads = Mapping["Placed", list[ProducerLoad]]


@dataclass(eq=False)
class Carried:
    """A carried scan. `reads` has those of each operation, and fills up as the stages are placed."""

    stage: Stage
    scan: ScanOp
    attachment: Attachment
    reads: Mapping[Operation, Reads]
    stages: list[Placed] = field(default_factory=list)  # its inits, and all that need its state

    @property
    def readers(self) -> Reads:
        """The stages that read its results."""
        return self.reads.get(self.stage.origin_op, {})

    @property
    def parts(self) -> list[Placed]:
        """The inits and the updates, which write to the window."""
        return [x for x in self.stages if x.tensors[0] in self.scan.parts]

    @property
    def loops(self) -> list[IterVar]:
        """The host's loops that count the steps: that of the attachment, and those that it was split from."""
        host, axis, span = self.attachment
        place = host.place_of(axis, f"carry {self.stage.name} along", span)
        found = [axis]
        for split in (x for x in reversed(host.relations) if isinstance(x, Split)):
            if split.inner is axis and place and host.leaf_iter_vars[place - 1] is split.outer:
                axis, place = split.parent, place - 1
                found.insert(0, split.outer)
        return found

    def accesses(self) -> Iterator[tuple[Placed, ProducerLoad, Tensor]]:
        """Yield each read of the window, with its reader and with the result that it is a read of."""
        homes = self.scan.parts | {x: x for x in self.scan.outputs}
        for op in dict.fromkeys(x.op for x in homes):
            for reader, reads in self.reads.get(op, {}).items():
                yield from ((reader, x, homes[read_tensor(x)]) for x in reads)

    def refusal(self, why: str, fix: str) -> ScheduleError:
        host, axis, span = self.attachment
        what = f"cannot carry {self.stage.name} along {axis.name} of {host.name}"
        return ScheduleError(what, at=span, why=why, fix=fix, kind="bad-scan")

    def check_steps_are_in_order(self, host: Placed) -> None:
        """Refuse all that would run a step early, twice at once, or not at all."""
        for loop in self.loops:
            place = self.attachment.stage.place_of(loop, "carry along")
            for stage in (x.stage for x in (host.companions if self._is_shared(host, place) else [host])):
                own = stage.leaf_iter_vars[place]
                is_serial = stage.marks.get(own, ForKind.SERIAL) in (ForKind.SERIAL, ForKind.UNROLLED)
                if not is_serial or own in stage.bindings or own in stage.pipelines or own in stage.masked:
                    why = f"each step reads what the one before it wrote, so all iterations of {own.name} run in turn"
                    raise self.refusal(why, "leave that loop serial or unrolled, and share out the columns")
        for member in self.stages:
            if member.stage.is_doubled or member.shared or member.lanes or member.stage.bulk_copy_at:
                why = f"{member.name} is a part of each step, so it cannot run ahead, share loops or use tensor cores"
                raise self.refusal(why, "give it ordinary loops")
        if sharing := [x for x in host.children if x.depth == self.parts[0].depth and x.shared]:
            raise self.refusal(f"{sharing[0].name} shares loops of its own inside the steps", "attach it deeper")

    @staticmethod
    def _is_shared(host: Placed, place: int) -> bool:
        return host.shared is not None and place < host.shared.depth
