"""Where each stage runs and keeps its result: the tree that `compute_at` makes, checked against who reads whom."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.base.chips import WARP
from tex.errors import ScheduleError, Span, too_large
from tex.schedule.analysis.reads import with_guarded_reads
from tex.schedule.analysis.scans import cell_of, find_cells, find_feeders
from tex.schedule.groups import Attachment
from tex.schedule.leaves import names
from tex.schedule.lower.inline import Inliner
from tex.schedule.lower.written_sums import with_fused_terms
from tex.schedule.scans.carried import Carried
from tex.schedule.schedule import Schedule
from tex.schedule.stage import Stage
from tex.schedule.wide_sums import with_wide_sums
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, read_tensor, reads_in
from tex.tir.axis import AxisKind, IterVar, Range
from tex.tir.expr import Expr, ProducerLoad, Rolled

_DEEPEST = 40  # stages inside one another

Guard = Callable[[Operation, Expr, bool], Expr]  # as `Checks.guard`


@dataclass(eq=False)
class SharedLoops:
    """The stages that run in one another's outermost `depth` loops, producers first. The last one stands for all."""

    depth: int
    span: Span
    members: list[Placed] = field(default_factory=list)


@dataclass(eq=False)
class Placed:
    """A stage that has loops and storage of its own, with the inlined stages expanded in its rule."""

    stage: Stage
    op: ComputeOp
    reductions: dict[IterVar, Range]
    is_result: bool  # an argument, or an output of the schedule: all of it is wanted
    readers: dict[Placed, list[ProducerLoad]] = field(default_factory=dict)
    skips_unless: dict[IterVar, Expr] = field(default_factory=dict)  # for each loop that skips what is masked
    parent: Placed | None = None
    depth: int = 0  # how many of the parent's loops enclose it
    children: list[Placed] = field(default_factory=list)
    scan: ScanOp | None = None  # for a root stage, the scan in each of whose steps it runs
    shared: SharedLoops | None = None
    carried: Carried | None = None  # the scan, if it is carried, that this is an init of or needs the state of

    @property
    def name(self) -> str:
        return self.stage.name

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.stage.origin_op.outputs

    @property
    def is_in_window(self) -> bool:
        """Whether it is an init or an update of a carried scan."""
        return self.carried is not None and self.tensors[0] in self.carried.scan.parts

    @property
    def companions(self) -> list[Placed]:
        """The stages that share its loops, with itself."""
        return self.shared.members if self.shared else [self]

    @property
    def head(self) -> Placed:
        """The one of those that the others are built with, and that has what is attached to the shared loops."""
        return self.companions[-1]

    @property
    def preamble(self) -> list[Expr]:
        """What a reduction evaluates before its loops start."""
        init = self.op.reduction.init if self.op.reduction is not None else ()
        return [*init, *(dom.extent for dom in self.reductions.values()), *self.skips_unless.values()]

    @property
    def expressions(self) -> list[Expr]:
        """All that is evaluated to compute an element: the body, and the limits of the reduce axes."""
        limits = (limit for dom in self.reductions.values() for limit in dom)
        return [*self.op.body, *limits, *self.skips_unless.values()]

    def path(self) -> list[tuple[Placed, int]]:
        """List the stages around this one, outermost first, each with how many of its loops enclose it."""
        steps, inner = [], self
        while inner.parent is not None:
            steps.append((inner.parent, inner.depth))
            inner = inner.parent
        return steps[::-1]

    def loops_around(self) -> Iterator[tuple[Placed, IterVar]]:
        return ((outer, leaf) for outer, depth in self.path() for leaf in outer.stage.leaf_iter_vars[:depth])

    @property
    def is_inside_loops(self) -> bool:
        """Whether loops stand around the stage, so that its region moves and may reach past the tensor's edges."""
        return self.parent is not None or self.scan is not None

    @property
    def lanes(self) -> int:
        """How many threads of threadIdx.x run the stage's tensor cores together, or 0 if it uses none."""
        if (tile := self.stage.tile_on_tensor_cores or self.stage.tile_in_registers) is not None:
            return tile.layout.threads
        return WARP if any(intrinsic.needs_a_warp for intrinsic in self.stage.intrinsics.values()) else 0

    def pipeline_at(self, place: int) -> int:
        """How many stages the pipeline of a loop has, or 0."""
        askers = self.companions if self.shared and place < self.shared.depth else [self]
        return max(x.stage.pipelines.get(x.stage.leaf_iter_vars[place], 0) for x in askers)

    @property
    def slots(self) -> int:
        """How many copies of it a pipeline is asked to fill in turn."""
        asked = self.parent and self.parent.pipeline_at(self.depth - 1)
        return asked if asked and self.scope == "shared" else 2 if self.stage.is_doubled else 1

    @property
    def root(self) -> Placed:
        return self if self.parent is None else self.path()[0][0]

    @property
    def scope(self) -> str:
        """The user's scope; or else shared if attached in a kernel outside its threads' loops, and otherwise local.

        The sums of tensor cores are *distributed*: a block has one copy, as of a shared stage, but in its registers.
        """
        is_held = self.stage.tile_in_registers is not None and self.stage.scope != "shared"
        if self.parent is not None and (is_held or self.stage.tile_on_tensor_cores is not None):
            return "distributed"
        asked = (
            self.carried.stage.scope
            if self.carried and (self.is_in_window or not self.stage.scope)
            else self.stage.scope
        )
        if self.parent is None or asked in ("shared", "local"):
            return asked or "global"
        if self.carried and self.is_in_window and self is not self.carried.parts[0]:
            return self.carried.parts[0].scope
        bound = (outer.stage.bindings.get(leaf) for outer, leaf in self.loops_around())
        in_thread = any(thread is not None and "block" not in thread.thread_tag for thread in bound)
        return "shared" if (self.root.stage.bindings or self.stage.bindings) and not in_thread else "local"


class Placement(NamedTuple):
    """The stages that run, producers first."""

    stages: list[Placed]
    roots: list[Placed | Stage]  # at the top: a plain Stage is a scan or an opaque operation

    @property
    def composites(self) -> list[Stage]:
        return [root for root in self.roots if isinstance(root, Stage)]

    def cell_of(self, scan: ScanOp) -> list[Placed]:
        return [stage for stage in self.stages if stage.scan is scan]


def place_stages(schedule: Schedule, arguments: Collection[Operation], guard: Guard = lambda op, x, _: x) -> Placement:
    """Find where each stage runs. An inlined one also runs at the root if all of it is wanted."""
    results = {*arguments, *schedule.outputs}
    cells = find_cells(schedule.stages, results)
    feeders = find_feeders({stage.origin_op: stage.op for stage in schedule.stages}, results)

    def prepared(op: Operation, part: Expr) -> Expr:
        guarded = guard(op, part, schedule[op].origin_op in feeders)
        return guarded if is_tensorized else with_fused_terms(guarded)

    is_tensorized = any(stage.intrinsics for stage in schedule.stages)  # an intrinsic must match the rules as written
    inline = Inliner(schedule.stages, prepared)
    at_root = (scan for scan in cells.values() if schedule[scan].attachment is None)
    rows_done = {state: scan.scan_axis.var for scan in at_root for state in scan.state_placeholder}

    def expand(stage: Stage, part: Expr) -> Expr:
        """Inline into a part of a rule. A feeder's reads get guards, as its region may reach past the scan's steps."""
        expanded = inline(stage.op, part)
        if stage.origin_op not in feeders:
            return expanded
        return with_guarded_reads(expanded, rows_done, Facts().within_axes(stage.op.root_axes))

    wholes: dict[Operation, Stage] = {}  # what a scan or an opaque stage takes whole
    reads: dict[Operation, dict[Placed, list[ProducerLoad]]] = {}
    placed: dict[Stage, Placed] = {}
    roots: list[Placed | Stage] = []
    sharing = _shared_loops(schedule.stages)
    carried: dict[Operation, Carried] = {}  # for each stage of the cell of a carried scan
    for stage in reversed(schedule.stages):
        op, origin = stage.op, stage.origin_op
        is_result = origin in results or origin in wholes
        if isinstance(op, PlaceholderOp) or not (is_result or origin in reads):
            continue
        if isinstance(op, ScanOp) and stage.attachment is not None:
            scan = Carried(stage, op, stage.attachment, reads)
            if is_result:
                raise scan.refusal(
                    "all its rows are wanted", f'carry what s.cache_write({stage.name}, "local") returns'
                )
            carried |= {x.origin_op: scan for x in cell_of(op, schedule.stages)}
            reads |= {x.op: reads.get(x.op, {}) for x in op.input_tensors}
            continue
        if not isinstance(op, ComputeOp):
            wholes |= {tensor.op: stage for tensor in op.input_tensors}
            roots.append(stage)
            continue

        op = op if stage.intrinsics else with_wide_sums(op)  # an intrinsic sums as its author wrote
        body = [expand(stage, part) for part in op.body]
        reductions = {axis: Range(*(expand(stage, limit) for limit in axis.dom)) for axis in op.reduce_axis}
        placed[stage] = new = Placed(stage, op.with_body(body), reductions, is_result, reads.get(origin, {}))
        new.skips_unless = {axis: expand(stage, skip.unless) for axis, skip in stage.masked.items()}
        new.scan, new.shared = cells.get(origin), sharing.get(stage)
        if new.shared is not None:
            new.shared.members.insert(0, new)
        attachment = _joining(new, carried[origin]) if origin in carried else stage.position
        if attachment is not None:
            _attach(new, attachment, _host(attachment, placed, sharing), wholes.get(origin))
        if new.parent is None and new.scan is None:
            roots.append(new)
        for read in dict.fromkeys(read for part in new.expressions for read in reads_in(part)):
            reads.setdefault(read_tensor(read).op, {}).setdefault(new, []).append(read)
    for scan in dict.fromkeys(carried.values()):
        _check_reads_are_inside(scan)
    return Placement(list(reversed(placed.values())), roots[::-1])


def _joining(stage: Placed, scan: Carried) -> Attachment:
    """Make a stage one of a carried scan, and give its place. Whoever reads the results reads the inits and updates."""
    stage.carried, own = scan, stage.stage.position
    scan.stages.append(stage)
    if stage.is_in_window:
        if stage.tensors[0] in scan.scan.init and stage.readers:
            why = f"{next(iter(stage.readers)).name} reads {stage.name}, whose rows are not kept"
            raise scan.refusal(why, f"let it read s.recompute({stage.name}, readers)")
        if stage.is_result or (own is not None and own.stage is not scan.stage):
            raise scan.refusal(f"{stage.name} is a part of it, and runs where it does", "leave that stage at the root")
        stage.readers = {**scan.readers, **stage.readers}
    return scan.attachment if own is None or own.stage is scan.stage else own


def _check_reads_are_inside(scan: Carried) -> None:
    part = scan.parts[0]
    assert part.parent is not None
    scan.check_steps_are_in_order(part.parent)
    for reader, read, _ in scan.accesses():
        if _reach(part, reader).get(part.parent, 0) < part.depth:
            why = f"{reader.name} reads {read_tensor(read).name} outside that loop"
            raise scan.refusal(why, "give it the same loops with compute_with, or let it read a copy")


def _shared_loops(stages: Sequence[Stage]) -> dict[Stage, SharedLoops]:
    found: dict[Stage, SharedLoops] = {}
    for follower, (leader, axis, span) in ((x, x.leader) for x in stages if x.leader is not None):
        depth = leader.place_of(axis, f"compute {follower.name} with", span) + 1
        found[follower] = shared = found.setdefault(leader, SharedLoops(depth, span))
        if leader.leader is not None:
            why, fix = f"{leader.name} itself runs with {leader.leader.stage.name}", "give them all one leader"
        elif leader.is_inlined:
            why, fix = f"{leader.name} is inlined, so it has no loops", "choose another leader"
        elif depth != shared.depth:
            why, fix = f"another stage shares {shared.depth} of its loops, not {depth}", "give them all one axis"
        elif depth > len(follower.leaf_iter_vars):
            why, fix = f"that takes {depth} loops, and it has {len(follower.leaf_iter_vars)}", "give an outer axis"
        else:
            continue
        what = f"cannot compute {follower.name} with {leader.name}"
        raise ScheduleError(what, at=span, why=why, fix=fix, kind="bad-sharing")
    return found


def _host(
    attachment: Attachment, placed: Mapping[Stage, Placed], sharing: Mapping[Stage, SharedLoops]
) -> Placed | None:
    """Find the stage that has the loop of an attachment, if it is among those placed so far."""
    stage, axis, _ = attachment
    if (shared := sharing.get(stage)) and shared.members and axis in set(stage.leaf_iter_vars[: shared.depth]):
        return shared.members[-1]
    return placed.get(stage)


def _attach(child: Placed, attachment: Attachment, parent: Placed | None, whole_for: Stage | None) -> None:
    stage, axis, span = attachment

    def refusal(why: str, fix: str | None = None) -> ScheduleError:
        what = f"cannot compute {child.name} at {axis.name} of {stage.name}"
        return ScheduleError(what, at=span, why=why, fix=fix or _legal_places(child), kind="bad-attachment")

    if whole_for is not None and not (whole_for is stage and child.scan is stage.op):
        raise refusal(f"{whole_for.name} needs all of it", "compute it at the root")
    if isinstance(stage.op, ScanOp):
        if outsiders := [reader for reader in child.readers if reader.root.scan is not stage.op]:
            raise refusal(f"{outsiders[0].name} reads {child.name} outside the steps of {stage.name}")
        if child.is_result and whole_for is None:
            raise refusal(
                "it is an argument or an output, and the steps may need only a part", "compute it at the root"
            )
        child.scan = stage.op
        return
    if parent is None or not child.readers or parent in child.companions:
        raise refusal(
            f"{stage.name} is inlined, so it has no loops" if stage.is_inlined else f"{stage.name} does not need it"
        )
    if len(parent.path()) >= _DEEPEST:
        raise too_large(f"{child.name} is attached more than {_DEEPEST} stages deep")
    depth = stage.place_of(axis, f"compute {child.name} at", span) + 1
    for reader in () if child.is_in_window else child.readers:
        if depth > _reach(child, reader).get(parent, 0):
            raise refusal(f"{reader.name} reads {child.name} outside that loop, where it has not been computed")
    child.parent, child.depth, child.scan = parent, depth, None
    parent.children.insert(0, child)


def _reach(producer: Placed, reader: Placed) -> dict[Placed, int]:
    """Count the loops of each stage that enclose every read of `producer` by `reader`."""
    leaves = reader.stage.leaf_iter_vars
    depth = len(leaves)

    scan = producer.carried.scan if producer.carried and producer.is_in_window else None
    tensors = (*scan.outputs, *scan.parts) if scan else producer.tensors

    def is_read_in(parts: Sequence[Expr]) -> bool:
        return any(read_tensor(read) in tensors for part in parts for read in reads_in(part))

    if isinstance(whole := reader.op.reduction, Rolled) and is_read_in([whole.correction]):
        depth = 1
    if is_read_in(reader.preamble):
        depth = next((place for place, leaf in enumerate(leaves) if leaf.kind is not AxisKind.SPATIAL), depth)
    own = [*reader.path(), (reader, depth)]
    return dict([*((x.head, min(n, x.shared.depth)) for x, n in own if x.shared), *own])


def _legal_places(producer: Placed) -> str:
    reaches = [_reach(producer, reader) for reader in producer.readers]
    depths = {outer: min(reach.get(outer, 0) for reach in reaches) for reach in reaches[:1] for outer in reach}
    places = [f"{names(x.stage.leaf_iter_vars[:depth])} of {x.name}" for x, depth in depths.items() if depth]
    return f"compute it at {', or at '.join([*places, 'the root'])}"
