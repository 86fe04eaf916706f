"""What lowering would make of each stage, in words: its place, its loops' extents, and its memory."""

from __future__ import annotations

from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.simplify import simplify_index
from tex.display import units
from tex.display.markup import BLUE, GRAY, GREEN, ORANGE, PINK, PURPLE, TEAL
from tex.driver.parameters import find_parameters
from tex.errors import TexError, limited_depth
from tex.schedule.lower.bounds import Bounds, infer_bounds
from tex.schedule.lower.placement import Placed, place_stages
from tex.schedule.lower.storage import Storage
from tex.schedule.schedule import Schedule
from tex.schedule.stage import Stage
from tex.te.recurrence import ScanOp
from tex.te.tensor import PlaceholderOp, Tensor
from tex.tir.axis import AxisKind, IterVar
from tex.tir.buffer import Buffer
from tex.tir.expr import IntImm
from tex.tir.text import short_name

_SCOPES = {"global": BLUE, "shared": ORANGE, "local": GREEN}
_KINDS = {"blockIdx": PURPLE, "threadIdx": ORANGE, "vthread": PINK, "cthread": PINK, "parallel": PURPLE}
_KINDS |= {"vectorized": GREEN, "unrolled": TEAL, "tensorized": PINK}


class LoopLabel(NamedTuple):
    """What a picture says of one loop."""

    name: str
    extent: str
    kind: str  # such as "threadIdx.x" or "vectorized"; empty if it is serial
    reduces: bool

    @property
    def colour(self) -> str:
        return _KINDS.get(self.kind.partition(".")[0], GRAY)


class Outline:
    """The places, extents and sizes of a schedule's stages.

    If the stages cannot be placed, `problem` says why, and the rest is what the schedule itself knows.
    """

    def __init__(self, schedule: Schedule, args: object = None) -> None:
        self.schedule = schedule
        parameters = find_parameters(schedule, [] if args is None else args, None)
        self._given = {x: y for x, y in parameters.items() if isinstance(x, Tensor) and isinstance(y, Buffer)}
        scans = (x.op for x in schedule.stages if isinstance(x.op, ScanOp))
        self._homes = {part: home for scan in scans for part, home in scan.parts.items()}
        self.problem: TexError | None = None
        self.placed: dict[Stage, Placed] = {}
        self.bounds: dict[Placed, Bounds] = {}
        self._buffers: dict[Stage, list[Buffer]] = {}
        try:
            self._place()
        except TexError as error:
            self.problem = error

    @limited_depth()
    def _place(self) -> None:
        program = place_stages(self.schedule, {x.op for x in self._given})
        bounds = infer_bounds(program.stages, Facts())
        storage = Storage(self.schedule, program, bounds, self._given)
        self.placed, self.bounds = {x.stage: x for x in program.stages}, bounds
        self._buffers = {
            stage: [storage.buffers[x] for x in stage.origin_op.outputs if x in storage.buffers]
            for stage in self.placed
        }

    def runs(self, stage: Stage) -> bool:
        """Tell whether a stage has loops or statements of its own."""
        if isinstance(stage.op, PlaceholderOp):
            return False
        return stage in self.placed or not stage.is_inlined

    def scope(self, stage: Stage) -> str:
        if any(x in self._given for x in stage.origin_op.outputs):
            return "global"
        return self.placed[stage].scope if stage in self.placed else stage.scope or "global"

    def colour(self, stage: Stage) -> str:
        return _SCOPES[self.scope(stage)] if self.runs(stage) else GRAY

    def title(self, stage: Stage) -> str:
        remark = "inlined" if stage.is_inlined else self.scope(stage)
        return stage.name if remark == "global" else f"{stage.name} ({remark})"

    def shapes(self, stage: Stage) -> list[str]:
        """Describe the memory that a stage is given, which for an attached one holds only a part of the tensor."""
        arrays = self._buffers.get(stage) or stage.op.outputs
        return [f"{x.dtype}[{', '.join(map(str, x.shape))}]" for x in arrays]

    def memory(self, stage: Stage) -> str:
        """Say how many bytes a stage stores, and who has a copy; or nothing, if that is none or unknown."""
        if (home := self._homes.get(stage.origin_op.output(0))) is not None:
            return f"stored in {home.op.name}"
        if not (buffers := self._buffers.get(stage)):
            return ""
        counts = [simplify_index(x.size, Facts()) for x in buffers]
        if all(isinstance(count, IntImm) for count in counts):
            size = units.size(sum(int(n) * x.dtype.itemsize for n, x in zip(counts, buffers, strict=True)))
        else:
            size = f"{simplify_index(counts[0] * sum(x.dtype.itemsize for x in buffers), Facts())} B"
        levels = {var.level for var in self.bounds[self.placed[stage]].live}
        if self.scope(stage) == "shared":
            slots = self.placed[stage].slots
            return f"{size} per block" + {1: "", 2: ", twice that if double-buffered"}.get(slots, f", {slots} times")
        if self.scope(stage) == "distributed":
            return f"{size} in a block's registers"
        if self.scope(stage) == "local" and levels:
            return f"{size} per virtual thread" if "vthread" in levels else f"{size} per thread"
        return size

    def loop(self, stage: Stage, axis: IterVar) -> LoopLabel:
        extents = self.bounds[self.placed[stage]].loops.extents if stage in self.placed else {}
        is_known = axis in extents or stage.position is None  # an attached stage computes less than it declares
        extent = str(extents.get(axis, axis.dom.extent)) if is_known else "?"
        reduces = axis.kind in (AxisKind.REDUCE, AxisKind.MIXED)
        return LoopLabel(short_name(axis.name), extent, _kind(stage, axis), reduces)


def _kind(stage: Stage, axis: IterVar) -> str:
    if axis in stage.bindings:
        return stage.bindings[axis].thread_tag
    if axis in stage.intrinsics:
        return "tensorized"
    return stage.marks[axis].name.lower() if axis in stage.marks else ""
