"""Bound inference: the region that each stage computes at its place, and the threads on which it runs.

A region is a box, `offset(outer loops) + [0, extent)`. Its extents mention no loop, and are constants wherever
constants exist. It ignores the readers' tail guards and the tensor's own edges, which would make the offsets
piecewise; the loop nest guards those afterwards. When in doubt, a region errs to the larger side.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from tex.arith.extremes import highest, invariant_bound, is_unbounded, lowest
from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.simplify import maximum, minimum, normalize, simplify
from tex.dtype import INT32
from tex.schedule.analysis.reads import with_guarded_reads
from tex.schedule.gpu.products import as_operand, operand_region
from tex.schedule.loops import Loops
from tex.schedule.lower.placement import Placed
from tex.schedule.lower.sharing import check_loops_agree, check_members
from tex.schedule.relations import Fuse, Slide, ancestors, derive_extents
from tex.schedule.scans.carried import Carried
from tex.schedule.scans.windows import Window
from tex.schedule.stage import thread_key
from tex.te.tensor import PlaceholderOp, read_tensor, reads_in
from tex.tir.axis import AxisKind, IterVar, Range
from tex.tir.expr import (
    LT,
    ONE,
    TRUE,
    ZERO,
    Expr,
    IntImm,
    Max,
    Min,
    ProducerLoad,
    ThreadVar,
    Var,
    const,
)
from tex.tir.faults import silenced
from tex.tir.indices import with_values
from tex.tir.node import find
from tex.tir.queries.conditions import compare_indices, conjoin

_LARGEST_FIXED = 1 << 24  # a larger constant for a symbolic dimension is a fraction of some type's range
_MOST_HEDGES = 3  # min and max in an extent; more would swell the code, and hardly shrink the region


@dataclass(eq=False)
class Bounds:
    """What bound inference knows of one stage."""

    loops: Loops
    # The stage runs where each of these is below its extent, and every other hardware index of the kernel is 0.
    live: dict[ThreadVar, Expr]
    # Where it reads. That is more than `live` if all threads take the result of a few, and add the init to it.
    reading: dict[ThreadVar, Expr]
    kernel: dict[object, ThreadVar]  # all indices of the root stage's kernel, by `thread_key`
    precondition: Expr  # without which the root stage is skipped
    outside: Facts  # what holds where the stage stands
    window: Window | None = None  # of the carried scan that it is a stage of
    when: Expr = TRUE  # the steps of such scans in which it runs


def infer_bounds(stages: Sequence[Placed], facts: Facts) -> dict[Placed, Bounds]:
    """Find the bounds of each stage, readers first. `facts` is what the call guarantees about the sizes."""
    check_members(stages)
    inference = _Inference(facts)
    for stage in reversed(stages):
        inference.add(stage)
    for scan, window in inference.windows.items():
        window.count_rows(bool(inference.bounds[scan.parts[0]].kernel))
    return inference.bounds


class _Inference:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.bounds: dict[Placed, Bounds] = {}
        self.windows: dict[Carried, Window] = {}

    def add(self, stage: Placed) -> None:
        """Find the bounds of a stage, all of whose readers have theirs."""
        live = self._inherited_threads(stage)
        outside = self._facts_outside(stage, live)
        window = self._window(stage.carried, stage, live) if stage.carried else None
        region = dict(zip(stage.op.axis, self._region(stage, outside), strict=True))
        head = self.bounds.get(stage.head)
        if stage.parent is None:
            kernel, precondition = head.kernel if head else {}, _precondition(stage, region, self.facts)
            if head and _serves(head, stage, precondition, region, self.facts):
                precondition = head.precondition
        else:
            kernel, precondition = self.bounds[stage.parent].kernel, self.bounds[stage.parent].precondition
        threads = {
            leaf: kernel.setdefault(thread_key(thread), _hardware_index(thread))
            for leaf, thread in stage.stage.bindings.items()
            if can_bind(stage, leaf, thread)
        }
        shared = [*head.loops.variables.values()][: stage.shared.depth] if head and stage.shared else []
        shared = [stage.stage.host_loop.number] if stage.stage.host_loop else shared
        loops = Loops(stage.stage, region, stage.reductions, threads, self.facts.assuming(precondition), shared)
        own = dict(loops.thread_extents)
        if stage.lanes:
            lanes = kernel.setdefault("threadIdx.x", ThreadVar("threadIdx.x", INT32, "threadIdx.x"))
            own.setdefault(lanes, const(stage.lanes))
        when = conjoin(
            [self.bounds[stage.parent].when if stage.parent else TRUE, window.runs(stage) if window else TRUE]
        )
        reading = self._widest([live, own])
        self.bounds[stage] = Bounds(loops, live | own, reading, kernel, precondition, outside, window, when)
        if head is not None:
            check_loops_agree(stage, loops, head.loops, precondition is head.precondition, outside)

    def _window(self, scan: Carried, part: Placed, live: dict[ThreadVar, Expr]) -> Window:
        """Find the window of a carried scan, when the first of its inits and updates has its turn."""
        if scan not in self.windows:
            assert part.parent is not None
            around, inside = (self._facts_outside(part, live, n) for n in (len(scan.loops), 0))
            boxes = partial(self._boxes, is_attached=True)
            self.windows[scan] = Window(scan, self.bounds[part.parent].loops, around, inside, boxes)
            self.windows[scan].fit_columns(_fit)
        return self.windows[scan]

    def _inherited_threads(self, stage: Placed) -> dict[ThreadVar, Expr]:
        """Find the indices that each compute a copy of an attached stage: blocks, and threads if it is local."""
        readers = stage.carried.readers if stage.carried and stage.is_in_window else stage.readers
        reading = self._widest([self.bounds[reader].reading for reader in readers if stage.parent is not None])
        return {var: extent for var, extent in reading.items() if var.level == "blockIdx" or stage.scope == "local"}

    def _widest(self, groups: Sequence[dict[ThreadVar, Expr]]) -> dict[ThreadVar, Expr]:
        """Join the threads of several groups. A group that lacks an index runs where that is 0."""
        widest = {}
        for var in {var: None for group in groups for var in group}:
            extents = (Poly.of(group.get(var, ONE)) for group in groups)
            widest[var] = reduce(lambda a, b: maximum(a, b, self.facts), extents).expr()
        return widest

    def _facts_outside(self, stage: Placed, live: dict[ThreadVar, Expr], but_last: int = 0) -> Facts:
        root = self.bounds.get(stage.root)
        facts = self.facts.assuming(root.precondition) if root else self.facts
        if (scan := stage.root.scan) is not None:
            facts = facts.within(scan.scan_axis.var, *scan.scan_axis.dom)
        facts = facts.within_extents(live)
        for outer, depth in stage.path():
            facts = self.bounds[outer].loops.enter(facts, depth - but_last if outer is stage.parent else depth)
        return facts

    def _region(self, stage: Placed, outside: Facts) -> list[Range]:
        whole = [axis.dom for axis in stage.op.axis]
        if stage.carried and stage.is_in_window:
            return self.windows[stage.carried].region_of(stage)
        followed = {x.parent for x in stage.stage.relations if isinstance(x, Slide)}
        if followed and not stage.is_inside_loops:
            return whole  # like the others that follow its scan
        if stage.parent is None and (stage.is_result or (stage.scan is None and _has_fused_cache(stage))):
            return whole if stage.scan is None else [Range(stage.scan.scan_axis.var, ONE), *whole[1:]]
        if not stage.is_inside_loops and any(x.stage.bulk_copy_at for x in stage.readers):
            return whole  # so that its strides are those that it was declared with
        if as_operand(stage) is not None:
            return operand_region(
                stage, {x: (self.bounds[x].loops, self.bounds[x].outside) for x in stage.readers}, outside
            )
        boxes = [
            box for x, reads in stage.readers.items() for box in self._boxes(x, reads, outside, bool(stage.parent))
        ]
        fit = _fit if stage.is_inside_loops else _fit_at_root
        region = []
        for axis, spans in zip(stage.op.axis, zip(*boxes, strict=True), strict=True):
            low = reduce(lambda a, b: minimum(a, b, outside), (low for low, _ in spans))
            high = reduce(lambda a, b: maximum(a, b, outside), (high for _, high in spans))
            region.append(axis.dom if axis in followed else fit(low, high, axis.dom, outside))
        return region

    def _boxes(
        self, reader: Placed, reads: Sequence[ProducerLoad], outside: Facts, is_attached: bool
    ) -> Iterator[list[tuple[Poly, Poly]]]:
        """Yield each read's least and greatest index in each dimension, while the loops inside `outside` run."""
        loops = self.bounds[reader].loops
        facts = loops.enter(self._facts_outside(reader, self.bounds[reader].reading))
        # An axis whose loops all run covers just its own range, however it was split or fused.
        held = ancestors(loops.relations, (leaf for leaf, var in loops.variables.items() if var in outside.loops))
        positions: dict[IterVar, Expr] = dict(loops.variables)
        for axis, extent in loops.extents.items():
            if axis not in held and axis not in positions:
                positions[axis] = position = Var(axis.name, INT32)
                facts = facts.within(position, ZERO, extent)
        point, running = loops.at(positions), facts.loops.keys() - outside.loops.keys()
        for read in reads:
            given = map(loops.with_derived_axes, read.indices) if is_attached else read.indices
            indices = [normalize(with_values(index, point.values), facts) for index in given]
            yield [(lowest(index, running, facts), highest(index, running, facts)) for index in indices]


def can_bind(stage: Placed, leaf: IterVar, thread: IterVar) -> bool:
    """Tell whether a binding is legal. A stage cannot share its elements among those that each need all of them."""
    if stage.parent is None or leaf.kind is AxisKind.REDUCE:
        return True
    return stage.scope != "local" and "block" not in thread.thread_tag


def _hardware_index(thread: IterVar) -> ThreadVar:
    assert isinstance(thread.var, ThreadVar)
    return ThreadVar(thread.name if thread.var.tag == "vthread" else thread.var.tag, INT32, thread.var.tag)


def _precondition(root: Placed, region: dict[IterVar, Range], facts: Facts) -> Expr:
    """Make the condition that skips an empty stage, as undoing a fuse would divide by a symbolic extent of 0."""
    relations, tile = root.stage.relations, root.stage.tile_in_registers  # whose loops `distribute` would fuse
    sides = [x for x in (tile.sides if tile else ()) if x is not None]
    fuses = [x.fused for x in relations if isinstance(x, Fuse)]
    if root.shared and not any(x.stage.bindings for x in root.companions):  # an empty loop of its own skips itself
        outer = ancestors(relations, root.stage.leaf_iter_vars[: root.shared.depth])
        fuses = [x for x in fuses if x in outer]
    fused = ancestors(relations, [*sides, *fuses])
    extents = [dom.extent for axis, dom in region.items() if axis in fused or not root.shared]  # what all may agree on
    if root.shared and any(isinstance(x, Slide) for x in relations):  # one may have an axis where another has a tile
        sizes = derive_extents(relations, {x: x.dom.extent for x in root.op.root_axes}, facts)
        extents = [normalize(sizes[axis], facts).expr() for x in relations if isinstance(x, Fuse) for axis in x.sources]
    tests = (compare_indices(LT, ZERO, extent) for extent in extents if not isinstance(extent, IntImm))
    return conjoin(tests) if fused else TRUE


def _serves(head: Bounds, member: Placed, own: Expr, region: dict[IterVar, Range], facts: Facts) -> bool:
    """Prove that a member's precondition holds in the shared loops, and the head's wherever the member has elements."""
    shared = head.loops.leaves[: member.shared.depth if member.shared else 0]
    runs = conjoin([head.precondition, *(compare_indices(LT, ZERO, head.loops.extents[x]) for x in shared)])
    has_elements = conjoin(compare_indices(LT, ZERO, dom.extent) for dom in region.values())
    return simplify(own, facts.assuming(runs)) is simplify(head.precondition, facts.assuming(has_elements)) is TRUE


def _has_fused_cache(stage: Placed) -> bool:
    """Tell whether one dimension of an inner stage holds several of a stage's axes, a part of which is no box there."""
    axes = {axis.var for axis in stage.op.axis}
    reads = (read for child in stage.children for read in child.readers.get(stage, ()))
    return any(len(index.variables & axes) > 1 for read in reads for index in read.indices)


def _fit_at_root(low: Poly, high: Poly, whole: Range, facts: Facts) -> Range:
    """Take the part of a dimension that is read if that is plainly inside the tensor, and otherwise the whole."""
    size = Poly.of(whole.extent)
    low = maximum(low, Poly.number(0), facts)
    if low.value is None or high.expr().reads or not facts.proves_less(high, size):
        return whole
    extent = high - low + 1
    return Range(low.expr(), extent.expr()) if facts.is_nonnegative(extent) else whole


def _fit(low: Poly, high: Poly, whole: Range, facts: Facts) -> Range:
    size = Poly.of(whole.extent)
    if facts.is_nonnegative(-low) and not low.mentions(facts.loops.keys()):
        low = Poly.number(0)
    if facts.is_nonnegative(high - size + 1) and not high.mentions(facts.loops.keys()):
        high = size - 1
    extent = invariant_bound(high - low + 1, facts)
    offset = low.expr()
    reads_computed = any(not isinstance(read_tensor(read).op, PlaceholderOp) for read in reads_in(offset))
    is_from_a_type = size.value is None and (extent.value or 0) > _LARGEST_FIXED
    if reads_computed or is_from_a_type or _is_vague(extent.expr()) or facts.is_nonnegative(extent - size, 0):
        return whole
    return Range(_anywhere(offset), maximum(extent, Poly.number(0), facts).expr())


def _is_vague(extent: Expr) -> bool:
    """Tell whether only a type's width limits an extent, as for a gathered index, or it hedges against many signs."""
    return is_unbounded(extent) or len(find(extent, Min) + find(extent, Max)) > _MOST_HEDGES


def _anywhere(offset: Expr) -> Expr:
    """Make an offset such as `idx[i]` safe to evaluate outside the guards of the reader that it came from."""
    return with_guarded_reads(silenced(offset))
