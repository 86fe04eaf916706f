"""Reductions that read each of their terms once, so that memory sets their pace. None uses atomics.

The threads of a warp always read neighbours. Where those are terms of one result, a *team* of threads shares them.
Where they belong to neighbouring results, a block takes some columns, and its warps share the rows. If the results are
too few to fill the chip, several blocks take a part of the terms each, and a second kernel combines what they found.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from tex.autoschedule.common.graph import Stored, ceil_div
from tex.autoschedule.common.paces import mean_length, pace
from tex.autoschedule.common.plan import Plan, PlannedStage
from tex.autoschedule.gpu.blocks import THREADS
from tex.autoschedule.gpu.elementwise import schedule_one_by_one
from tex.autoschedule.gpu.strides import (
    LINE,
    SECTOR,
    WIDEST,
    aligned_lanes,
    are_foreseen,
    count,
    in_memory_order,
    is_fixed,
    largest_reads,
    power_of_two,
    run_length,
    stride,
    widest_element,
)
from tex.base.chips import WARP, Chip
from tex.te.fallbacks import is_fallback
from tex.te.tensor import Tensor
from tex.tir.axis import IterVar
from tex.tir.expr import ONE, ZERO

IN_FLIGHT = 4  # reads of one operand that a thread starts before it uses any
TEAMS = 8, WARP, 64, 128, THREADS  # their sizes that a tuner tries
_LEAST_BLOCK = 128  # threads
_MOST_PACKED = 32  # terms that a thread unpacks at a time
_LONG = 16  # reads of one thread, which take about as long as another launch


class Team(NamedTuple):
    """The threads that share a row, each of which takes `lanes` neighbours at a time."""

    threads: int
    lanes: int
    tag: str = "threadIdx.x"

    @property
    def is_along(self) -> bool:
        """Whether the threads of a warp share a row. Otherwise they have neighbouring rows."""
        return self.tag == "threadIdx.x"

    def deal(self, stage: PlannedStage, loop: IterVar) -> tuple[IterVar, IterVar | None]:
        """Deal a loop's iterations out, and return the loops over a thread's turns and over its lanes."""
        loop, lane = stage.split(loop, self.lanes) if self.lanes > 1 else (loop, None)
        turn, thread = stage.split(loop, self.threads)
        stage.bind(thread, self.tag)
        return turn, lane


def can_share_terms(stage: Stored) -> bool:
    """Whether it is a reduction whose terms any threads may take."""
    is_plain = stage.is_regular and stage.tensor.dtype.lanes == 1 and not is_fallback(stage.op)
    return bool(stage.op.reduce_axis) and stage.takes_any_order and is_plain


def runs_along_terms(stage: Stored) -> bool:
    """Whether neighbours in memory are terms of one result, for at least a sector; or there is just one result."""
    results = [x for x in stage.op.axis if stage.extents[x] > 1]
    if not (reads := largest_reads(stage)) or not results:
        return True
    gap = min(stride(reads[0], x) or LINE for x in results)
    step = min(stride(reads[0], k) or LINE for k in stage.long_reduce_axes or stage.op.reduce_axis)
    return step < gap and gap * reads[0].tensor.dtype.itemsize >= SECTOR


def team_size(chip: Chip, rows: int, reads: int, read_bytes: int, most_reads: int = 1 << 30) -> int:
    """Count the threads for each row of so many reads: a warp or less, unless the rows are few or long."""
    threads = min(max(power_of_two(reads / IN_FLIGHT), 2 * SECTOR // read_bytes), power_of_two(reads), WARP)
    while threads < chip.block_threads and (
        reads > most_reads * threads or (rows * threads < chip.threads and reads > 2 * threads)
    ):
        threads *= 2
    return threads if threads <= WARP else WARP * ceil_div(ceil_div(reads, ceil_div(reads, threads)), WARP)


def bind_rows(stage: PlannedStage, rows: IterVar, team: Team, least: int = 1) -> IterVar:
    """Give each row a team, and each block enough teams; and return the loop over a block's rows."""
    block, row = stage.split(rows, max(_LEAST_BLOCK // team.threads, least))
    stage.bind(block, "blockIdx.x")
    stage.bind(row, "threadIdx.y" if team.is_along else "threadIdx.x")
    return row


def fused_terms(stage: PlannedStage, like: Stored) -> IterVar:
    """Make one loop of a reduction's terms, in the order of their memory."""
    return _fused_like(stage, stage.op.reduce_axis, like, like.op.reduce_axis)


def _fused_like(stage: PlannedStage, axes: Sequence[IterVar], like: Stored, its: Sequence[IterVar]) -> IterVar:
    """Fuse some axes, in the order in which their counterparts go through the memory that `like` reads."""
    counterparts = dict(zip(its, axes, strict=True))
    order = [counterparts[axis] for axis in in_memory_order(like, its)]
    order.sort(key=lambda axis: axis.dom.extent is ONE)  # where they are plainly 0, even past the end of a split
    if any(new is not old for new, old in zip(order, axes, strict=True)):
        stage.reorder(*order)
    return fused_from_inside(stage, order)


def fused_from_inside(stage: PlannedStage, axes: Sequence[IterVar]) -> IterVar:
    """Fuse the last axes first. Those that are neighbours in memory then share one remainder, which shows alignment."""
    return reduce(lambda inner, outer: stage.fuse(outer, inner), reversed(axes)) if axes else stage.fuse()


def share_terms(plan: Plan, stage: Stored, team: Team) -> None:
    """Have a team read the terms of each result. Each lane has a sum of its own, so that vectors can be added."""
    terms = fused_terms(plan[stage.tensor], stage)
    if team.lanes == 1:
        _keep_in_flight(plan[stage.tensor], team.deal(plan[stage.tensor], terms)[0], 2 * IN_FLIGHT)
        return
    lanes = plan[plan.rfactor(stage.tensor, plan[stage.tensor].split(terms, team.threads * team.lanes)[1], -1)]
    total = plan[stage.tensor]
    thread, lane = total.split(total.op.reduce_axis[0], team.lanes)
    total.bind(thread, team.tag)
    total.unroll(lane)
    lanes.compute_at(stage.tensor, thread)
    _add_vectors(lanes, lanes.op.reduce_axis[0])


def _packed_terms(stage: Stored) -> int:
    """Count the terms that one wide read holds, if integers hold several each; or else give 0."""
    k, *others = stage.op.reduce_axis
    paces = ((x.tensor, pace(x, k)) for x in largest_reads(stage)[:1] if x.tensor.dtype.is_integer)
    fitting = (period * WIDEST // x.dtype.itemsize for x, (period, step) in paces if period > 1 and step == 1)
    terms = min(next(fitting, 0), _MOST_PACKED)
    return (
        terms if terms and not others and k.dom.min is ZERO and is_fixed([k]) and stage.extents[k] % terms == 0 else 0
    )


def _share_packed_terms(plan: Plan, stage: Stored, team: Team) -> None:
    """Have each thread of a team fetch a run of terms into its registers, and unpack them there."""
    own, (k,) = plan[stage.tensor], stage.op.reduce_axis
    reads = Counter(x.tensor for x in stage.accesses)
    runs = (x for x in stage.accesses if pace(x, k).stride == 1 and pace(x, k).period < team.lanes)
    copies = [plan.cache_read(x.tensor, "local", [stage.tensor], indirect=True) for x in runs if reads[x.tensor] == 1]
    run, term = own.split(k, team.lanes)
    turn, thread = own.split(run, team.threads)
    own.reorder(thread, turn)
    own.bind(thread, team.tag)
    own.unroll(term)
    for copy in copies:
        plan[copy].compute_at(stage.tensor, turn)
        vector, lane = plan[copy].split(plan[copy].op.axis[-1], WIDEST // copy.dtype.itemsize)
        plan[copy].unroll(vector)
        plan[copy].vectorize(lane)


def _keep_in_flight(stage: PlannedStage, loop: IterVar, reads: int) -> None:
    stage.unroll(stage.split(loop, reads)[1])


def _add_vectors(stage: PlannedStage, terms: IterVar) -> None:
    """Run a reduction whose last axis is a thread's lanes."""
    stage.reorder(terms, lane := stage.op.axis[-1])
    stage.vectorize(lane)
    _keep_in_flight(stage, terms, IN_FLIGHT)


def schedule_along_terms(plan: Plan, chip: Chip, anchor: Stored, out: Stored) -> None:
    """Give each result a team. `out` is the reduction `anchor`, or its epilogue."""
    packed = _packed_terms(anchor)
    lanes = packed or aligned_lanes(anchor, in_memory_order(anchor, anchor.op.reduce_axis))
    reads = ceil_div(count(anchor, anchor.op.reduce_axis), lanes)
    pick = team_size(chip, count(anchor, anchor.op.axis), reads, min(lanes * widest_element(anchor), WIDEST))
    team = Team(plan.choose(out.tensor, "threads", pick, TEAMS), lanes)
    (_share_packed_terms if packed else share_terms)(plan, anchor, team)
    stage = plan[out.tensor]
    row = bind_rows(stage, stage.fuse(*stage.op.axis), team)
    if anchor is not out:
        plan[anchor.tensor].compute_at(out.tensor, row)


def ragged_axis(stage: Stored) -> IterVar | None:
    """Find the reduce axis whose length is data, if any threads may take its terms."""
    is_plain = stage.takes_any_order and stage.is_whole and stage.tensor.dtype.lanes == 1 and not is_fallback(stage.op)
    ragged = [k for k in stage.op.reduce_axis if k.dom.extent.reads]
    return ragged[0] if is_plain and len(ragged) == 1 and not stage.calls_out else None


def schedule_ragged(plan: Plan, chip: Chip, anchor: Stored, out: Stored, k: IterVar) -> None:
    """Give each row of uneven length a team. Where rows have columns, neighbouring threads take neighbouring ones."""
    limits = k.dom.min.variables | k.dom.extent.variables
    length = mean_length(anchor, k)
    results, width = count(anchor, anchor.op.axis), widest_element(anchor)
    last = next((x for x in reversed(anchor.op.axis) if anchor.extents[x] > 1), None)
    if last is not None and last.var not in limits and anchor.extents[last] * width >= SECTOR:
        across = min(power_of_two(anchor.extents[last]), WARP)
        most = THREADS if results * THREADS // across >= chip.threads else chip.block_threads
        pick = min(power_of_two(length / IN_FLIGHT), most // across)
        team = Team(plan.choose(out.tensor, "threads_down", pick, [1, 2, 4, 8]), 1, "threadIdx.y")
    else:
        across, team = 1, Team(plan.choose(out.tensor, "threads", team_size(chip, results, length, width), TEAMS), 1)
    if team.threads == 1:
        schedule_one_by_one(plan, chip, anchor, out)
        return
    _keep_in_flight(plan[anchor.tensor], team.deal(plan[anchor.tensor], k)[0], IN_FLIGHT)
    stage = plan[out.tensor]
    row = bind_rows(stage, stage.fuse(*stage.op.axis), team, across)
    if anchor is not out:
        plan[anchor.tensor].compute_at(out.tensor, row)


def _columns(stage: Stored) -> tuple[int, int, int]:
    """Count a thread's neighbouring results, the threads that read a line of them, and a block's rows of those."""
    lanes = aligned_lanes(stage, axes := in_memory_order(stage, stage.op.axis))
    run = run_length(stage, axes) if are_foreseen(axes) else count(stage, axes)
    across = min(LINE // (lanes * widest_element(stage)), WARP, power_of_two(run / lanes))
    return lanes, across, min(THREADS // across, 2 * WARP)


def schedule_across_results(plan: Plan, chip: Chip, anchor: Stored, out: Stored) -> None:
    """Give each block some neighbouring results. `out` is the reduction `anchor`, or its epilogue."""
    lanes, across, most_down = _columns(anchor)
    vectors, down = ceil_div(count(anchor, anchor.op.axis), lanes), 1
    terms_each = count(anchor, anchor.op.reduce_axis) // IN_FLIGHT
    while down < most_down and vectors * down < chip.threads and terms_each >= 2 * down:
        down *= 2
    down = plan.choose(anchor.tensor, "threads_down", down, (x for x in (1, 4, 8, 32) if x <= most_down))
    across = max(across, _LEAST_BLOCK // down)
    _fused_like(plan[anchor.tensor], anchor.op.axis, anchor, anchor.op.axis)
    sums = plan.cache_write(anchor.tensor, "local", wide=True)
    if anchor is not out:
        plan[anchor.tensor].compute_inline()
    terms = fused_terms(plan[sums], anchor)
    stage = plan[out.tensor]
    block, columns = stage.split(_fused_like(stage, stage.op.axis, anchor, anchor.op.axis), across * lanes)
    stage.bind(block, "blockIdx.x")
    if down == 1:
        thread, lane = stage.split(columns, lanes)
        stage.bind(thread, "threadIdx.x")
        stage.vectorize(lane)
        plan[sums].compute_at(out.tensor, thread)
        _add_vectors(plan[sums], terms)
        return

    # Each row of threads leaves its sums in shared memory, and after one barrier a thread adds up each column.
    rows = plan.rfactor(sums, plan[sums].split(terms, down)[1], 0)
    own = plan.cache_write(rows, "local")
    stage.bind(columns, "threadIdx.x")
    plan[sums].compute_at(out.tensor, columns)
    plan[sums].unroll(plan[sums].op.reduce_axis[0])
    plan[rows].set_scope("shared")
    plan[rows].compute_at(out.tensor, block)
    vector, lane = plan[rows].split(plan[rows].op.axis[1], lanes)
    plan[rows].vectorize(lane)
    plan[rows].bind(thread := plan[rows].fuse(plan[rows].op.axis[0], vector), "threadIdx.x")
    plan[own].compute_at(rows, thread)
    _add_vectors(plan[own], plan[own].op.reduce_axis[0])


def split_over_blocks(plan: Plan, chip: Chip, stage: Stored) -> Tensor | None:
    """If a reduction has too few results to fill the chip, cut its terms into parts, and return the partial results.

    The parts have a fixed length, so their number follows a symbolic size.
    """
    results, terms = count(stage, stage.op.axis), count(stage, stage.op.reduce_axis)
    if is_along := runs_along_terms(stage):
        lanes = aligned_lanes(stage, in_memory_order(stage, stage.op.reduce_axis))
        step, threads, most_threads = THREADS * lanes, results * THREADS, chip.block_threads // THREADS
    else:
        lanes, _, step = _columns(stage)
        threads, most_threads = ceil_div(results, lanes) * step, 1
    reads = ceil_div(terms, step)  # of each thread, if it is not split
    if are_foreseen(stage.op.reduce_axis):
        is_worth_it = reads > _LONG * most_threads / 2
        each = min(max(reads * threads // chip.threads, IN_FLIGHT), _LONG)
    else:
        is_worth_it, each = are_foreseen(stage.op.axis) or not is_along, _LONG // 2
    if threads * most_threads >= chip.threads / 2 or not is_worth_it:
        return None
    pick = step * IN_FLIGHT * ceil_div(each * (2 if lanes == 1 else 1), IN_FLIGHT)
    if not (length := plan.choose(stage.tensor, "terms_of_a_block", pick, [0, pick // 2, pick * 2, pick * 4])):
        return None
    part, _ = plan[stage.tensor].split(fused_terms(plan[stage.tensor], stage), length)
    return plan.rfactor(stage.tensor, part, -1 if is_along else 0)
