"""Where each stage runs and keeps its result: the tree that `compute_at` makes, checked against who reads whom."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from tex.errors import ScheduleError, too_large
from tex.schedule.inline import Inliner, Prepare
from tex.schedule.schedule import Schedule
from tex.schedule.stage import Stage, names
from tex.te.tensor import ComputeOp, Operation, Tensor, read_tensor, reads_in
from tex.tir.axis import AxisKind, IterVar, Range
from tex.tir.expr import Expr, ProducerLoad

_DEEPEST = 40  # stages inside one another


@dataclass(eq=False)
class Placed:
    """A stage that has loops and storage of its own, with the inlined stages expanded in its rule."""

    stage: Stage
    op: ComputeOp
    reductions: dict[IterVar, Range]
    is_result: bool  # an argument, or an output of the schedule: all of it is wanted
    readers: dict[Placed, list[ProducerLoad]] = field(default_factory=dict)
    parent: Placed | None = None
    depth: int = 0  # how many of the parent's loops enclose it
    children: list[Placed] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.stage.name

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.stage.origin_op.outputs

    @property
    def preamble(self) -> list[Expr]:
        """What a reduction evaluates before its loops start."""
        init = self.op.reduction.init if self.op.reduction is not None else ()
        return [*init, *(dom.extent for dom in self.reductions.values())]

    def path(self) -> list[tuple[Placed, int]]:
        """The stages around this one, outermost first, each with how many of its loops enclose it."""
        steps, inner = [], self
        while inner.parent is not None:
            steps.append((inner.parent, inner.depth))
            inner = inner.parent
        return steps[::-1]

    def loops_around(self) -> Iterator[tuple[Placed, IterVar]]:
        return ((outer, leaf) for outer, depth in self.path() for leaf in outer.stage.leaf_iter_vars[:depth])

    @property
    def root(self) -> Placed:
        return self if self.parent is None else self.path()[0][0]

    @property
    def scope(self) -> str:
        """Unless the user chose: shared if attached in a kernel outside its threads' loops; otherwise local."""
        if self.parent is None or self.stage.scope in ("shared", "local"):
            return self.stage.scope or "global"
        bound = (outer.stage.bindings.get(leaf) for outer, leaf in self.loops_around())
        in_thread = any(thread is not None and "block" not in thread.thread_tag for thread in bound)
        return "shared" if (self.root.stage.bindings or self.stage.bindings) and not in_thread else "local"


def place_stages(schedule: Schedule, arguments: Collection[Operation], prepare: Prepare) -> list[Placed]:
    """The stages that run, producers first. An inlined stage also runs at the root if it is itself a result."""
    inline = Inliner(schedule.stages, prepare)
    results = {*arguments, *(schedule[op].origin_op for op in schedule.outputs)}
    reads: dict[Operation, dict[Placed, list[ProducerLoad]]] = {}
    placed: dict[Stage, Placed] = {}
    for stage in reversed(schedule.stages):
        op, is_result = stage.op, stage.origin_op in results
        if isinstance(op, ComputeOp) and (is_result or stage.origin_op in reads):
            body = [inline(op, part) for part in op.body]
            reductions = {axis: Range(*(inline(op, limit) for limit in axis.dom)) for axis in op.reduce_axis}
            readers = reads.get(stage.origin_op, {})
            placed[stage] = new = Placed(stage, op.with_body(body), reductions, is_result, readers)
            _attach(new, placed)
            parts = [*body, *(limit for dom in reductions.values() for limit in dom)]
            for read in dict.fromkeys(read for part in parts for read in reads_in(part)):
                reads.setdefault(read_tensor(read).op, {}).setdefault(new, []).append(read)
    return list(reversed(placed.values()))


def _attach(child: Placed, consumers: dict[Stage, Placed]) -> None:
    if child.stage.attachment is None:
        return
    stage, axis, span = child.stage.attachment
    what = f"cannot compute {child.name} at {axis.name} of {stage.name}"
    if stage not in consumers or not child.readers or consumers[stage] is child:
        why = f"{stage.name} is inlined, so it has no loops" if stage.is_inlined else f"{stage.name} does not need it"
        raise ScheduleError(what, at=span, why=why, fix=_legal_places(child), kind="bad-attachment")
    if len(consumers[stage].path()) >= _DEEPEST:
        raise too_large(f"{child.name} is attached more than {_DEEPEST} stages deep")
    parent, depth = consumers[stage], stage.place_of(axis, f"compute {child.name} at", span) + 1
    for reader in child.readers:
        if depth > _reach(child, reader).get(parent, 0):
            why = f"{reader.name} reads {child.name} outside that loop, where it has not been computed"
            raise ScheduleError(what, at=span, why=why, fix=_legal_places(child), kind="bad-attachment")
    child.parent, child.depth = parent, depth
    parent.children.insert(0, child)


def _reach(producer: Placed, reader: Placed) -> dict[Placed, int]:
    """How many loops of each stage enclose every read of `producer` by `reader`."""
    leaves = reader.stage.leaf_iter_vars
    depth = len(leaves)
    if any(read_tensor(read) in producer.tensors for part in reader.preamble for read in reads_in(part)):
        depth = next((place for place, leaf in enumerate(leaves) if leaf.kind is not AxisKind.SPATIAL), depth)
    return dict([*reader.path(), (reader, depth)])


def _legal_places(producer: Placed) -> str:
    reaches = [_reach(producer, reader) for reader in producer.readers]
    depths = {outer: min(reach.get(outer, 0) for reach in reaches) for reach in reaches[:1] for outer in reach}
    places = [f"{names(x.stage.leaf_iter_vars[:depth])} of {x.name}" for x, depth in depths.items() if depth]
    return f"compute it at {', or at '.join([*places, 'the root'])}"
