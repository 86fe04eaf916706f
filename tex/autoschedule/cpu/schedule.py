"""Schedules for the CPU.

From the outputs back, each stored stage either goes inside the outer loops of the one that reads it, or starts a loop
nest of its own. A reduction gets a register tile, and takes the elementwise stage after it along.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tex.arith.poly import Poly
from tex.autoschedule.common.epilogues import find_anchors
from tex.autoschedule.common.graph import Stored, ceil_div, estimate, inline_cheap_stages, readers_of, work
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.common.nests import (
    ENOUGH_REUSE,
    MOST_MEMBERS,
    OuterLoop,
    Reaches,
    depth_for,
    own_reaches,
    parallelize,
    private_producers,
    reaches_of,
)
from tex.autoschedule.common.paces import interleaving
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.cpu.bands import schedule_bands
from tex.autoschedule.cpu.copies import gather_sparse_operands, inline_private_sources, stage_costly_operands
from tex.autoschedule.cpu.decoding import stage_decoded_operands
from tex.autoschedule.cpu.dimensions import dimensions
from tex.autoschedule.cpu.reductions import schedule_reduction, share_long_rows
from tex.autoschedule.cpu.strips import choose_strips
from tex.autoschedule.cpu.sweeps import prospect_of, schedule_sweeps
from tex.autoschedule.cpu.tables import turn_tables
from tex.autoschedule.cpu.winograd import choose_winograd
from tex.autoschedule.scans.cpu import carry_scans
from tex.schedule.stage import Stage
from tex.te.fallbacks import is_fallback
from tex.te.tensor import Tensor
from tex.tir.axis import IterVar

_WORTH_SHARING = 50_000  # scalar operations, below which waking the threads costs more than it saves
_STENCIL_TILE = 32, 512  # rows and columns
_TRANSPOSED_TILE = 32
_MOST_TRANSPOSED_READS = 3  # more would take long to compile, once unrolled
_LONGEST_ROW = 4096  # of one task
_SMALL_REGION = 16 << 10  # bytes


@dataclass
class _Nest:
    root: Tensor
    loops: list[OuterLoop]
    members: dict[Stored, Reaches]
    depths: dict[Stored, int] = field(default_factory=dict)  # how many of the loops each member is inside


def schedule_for_cpu(plan: Plan, machine: Machine, may_use_winograd: bool) -> None:
    stored, swept, is_swept = prospect_of(plan.schedule.outputs, machine)
    # Strips of whole rows compute a large stage just once, even if its sinks need several sweeps.
    strips = {} if is_swept else dict(choose_strips(plan, stored, machine))
    whole = {plan.cache_write(tensor, "local").op for tensor in strips}
    unfused = [] if strips else [x for x in stored if x.op not in swept]
    stage_decoded_operands(plan, unfused, machine)
    stage_costly_operands(plan, unfused)
    gathered = gather_sparse_operands(plan, but=swept)
    stages = inline_cheap_stages(plan, kept=whole)
    stages = stages if strips else turn_tables(plan, share_long_rows(plan, stages, swept, machine), swept, machine)
    stages = carry_scans(plan, stages, machine)
    stages, by_rows = (stages, set()) if strips else schedule_sweeps(plan, stages, machine)
    stages = stages if strips else schedule_bands(plan, stages, machine)
    anchors = {out: anchor for out, anchor in find_anchors(stages).items() if out.tensor not in strips}
    spare = [x for x in stages if x.origin not in gathered and x not in anchors]  # which a copy may compute on its way
    nests: dict[Stored, _Nest] = {}
    for out in reversed([stage for stage in stages if stage not in anchors.values()]):
        if plan.schedule[out.tensor].is_inlined or plan.schedule[out.tensor].position:  # by the product that reads it
            continue
        plan.paragraph()
        if is_fallback(out.op):
            _schedule_fallback(plan, out, machine.threads)
            continue
        if out.tensor in strips:
            loops = strips[out.tensor].apply(plan, out, machine.threads)
            nests[out] = _Nest(out.tensor, loops, {out: own_reaches(out)}, {out: len(loops)})
            continue
        anchor = anchors.get(out, out)
        is_alone = not any(reader in nests and nests[reader].root in strips for reader in out.readers)
        if may_use_winograd and is_alone and (winograd := choose_winograd(plan, anchor, machine)) is not None:
            winograd.apply(plan, out)
            inline_private_sources(plan, anchor, spare)
            continue
        nest = _attached(plan, out, anchor, nests, anchor.origin in by_rows)
        producers = private_producers(out, stages)
        cost = sum(x.steps * (1 + work(x.expressions)) for x in {out, anchor, *producers})
        own = machine if nest is None and _is_shared(plan, out, cost, machine) else machine._replace(threads=1)
        if anchor.op.reduction is not None:
            loops = schedule_reduction(plan, anchor, out, spare, own, is_root=nest is None)
        else:
            loops = _schedule_elementwise(plan, out, producers if nest is None else {}, own, is_root=nest is None)
        nest = nest or _Nest(out.tensor, loops, {out: own_reaches(out)}, {out: len(loops)})
        nest.members[anchor], nest.depths[anchor] = nest.members[out], nest.depths[out]
        nests[out] = nests[anchor] = nest


def _schedule_fallback(plan: Plan, stage: Stored, threads: int) -> None:
    """Share out the tests, which are all that usually runs. If each element has its own, they are one tight loop."""
    axes, whole = stage.op.axis, stage.op.reduction
    loops = [OuterLoop(axis, stage.extents[axis]) for axis in axes]
    is_static = all(Poly.of(x.dom.extent).value for x in axes)
    if axes and is_static and whole is not None and axes[-1].var in whole.condition.variables:
        loops = [OuterLoop(plan[stage.tensor].fused(axes), stage.steps // stage.num_terms)]
    parallelize(plan, stage.tensor, loops, threads)


def _is_shared(plan: Plan, out: Stored, cost: int, machine: Machine) -> bool:
    is_close = machine.threads > 1 and _WORTH_SHARING // 30 < cost < _WORTH_SHARING * 30
    return plan.choose(out.tensor, "parallel", cost > _WORTH_SHARING, [True, False] if is_close else [])


def _attached(plan: Plan, out: Stored, anchor: Stored, nests: dict[Stored, _Nest], is_by_rows: bool) -> _Nest | None:
    """Put `out` as deep as it can go in the nest of its readers, if they have a single one."""
    homes = {id(nests.get(reader)): nests.get(reader) for reader in out.readers}
    if out.is_result or len(homes) != 1 or (nest := homes.popitem()[1]) is None or len(nest.members) > MOST_MEMBERS:
        return None
    reaches = reaches_of(out, nest.members)
    depths = (
        _depth_of(reader, plan.schedule[nest.root], nest.loops) for reader in readers_of(plan, out.origin.outputs)
    )
    depth = deepest = min(depth_for(nest.loops, reaches), *(nest.depths[reader] for reader in out.readers), *depths)
    while depth and not is_by_rows and _loses_reuse(anchor, nest.loops[:depth], reaches):
        depth -= 1
    depth = next((n for n in range(1, depth) if _is_deep_enough(out, nest.loops[: n + 1], reaches)), depth)
    distinct = (n for n in range(deepest + 1) if not n or nest.loops[n - 1].extent > 1)
    depth = plan.choose(out.tensor, "depth", depth, distinct)
    if not any(loop.extent > 1 for loop in nest.loops[:depth]):
        return None
    plan[out.tensor].compute_at(nest.root, nest.loops[depth - 1].axis)
    nest.members[out], nest.depths[out] = reaches, depth
    for stage in (out, anchor):
        stage.extents |= _region(stage, nest.loops[:depth], reaches)
    return nest


def _depth_of(stage: Stage, root: Stage, loops: Sequence[OuterLoop]) -> int:
    """Count those of the root's loops that a stage is inside."""
    place = len(root.leaf_iter_vars)
    while stage is not root:
        if stage.attachment is None:
            return 0
        stage, axis, _ = stage.attachment
        place = stage.place_of(axis, "compute at")
    return sum(1 for loop in loops if loop.axis in set(root.leaf_iter_vars[: place + 1]))


def _region(stage: Stored, loops: Sequence[OuterLoop], reaches: Reaches) -> dict[IterVar, int]:
    """The extents of what a stage computes inside those loops."""
    extents = {axis: stage.extents[axis] for axis in stage.op.axis}
    for place, size in (entry for loop in loops if loop.extent > 1 for entry in loop.covers.items()):
        dimension, scale, halo = reaches[place]
        axis = stage.op.axis[dimension]
        extents[axis] = min(extents[axis], (size - 1) * scale + halo + 1)
    return extents


def _is_deep_enough(stage: Stored, loops: Sequence[OuterLoop], reaches: Reaches) -> bool:
    """Whether a stage's region is small outside the last loop, whose iterations would compute overlapping ones.

    A load that straddles two recent stores must also wait for both to reach the cache.
    """
    *outer, last = loops
    overlaps = last.extent > 1 and any(reaches[place].halo >= reaches[place].scale for place in last.covers)
    return overlaps and math.prod(_region(stage, outer, reaches).values()) * stage.bits // 8 <= _SMALL_REGION


def _loses_reuse(anchor: Stored, loops: Sequence[OuterLoop], reaches: Reaches) -> bool:
    """Whether the loops would leave a product too few elements that read the same part of a large operand."""
    region, k = _region(anchor, loops, reaches), anchor.op.reduce_axis
    for access in (x for x in anchor.accesses if any(map(x.depends_on, k)) and any(map(x.depends_on, region))):
        inside, whole = (
            math.prod(x[axis] for axis in region if not access.depends_on(axis)) for x in (region, anchor.extents)
        )
        if inside < min(whole, ENOUGH_REUSE):
            return True
    return False


def _schedule_elementwise(
    plan: Plan, stage: Stored, producers: dict[Stored, Reaches], machine: Machine, is_root: bool
) -> list[OuterLoop]:
    """Run vectors along the last dimension. Tiles are for producers that overlap, and for reads that run across."""
    tensor, axes = stage.tensor, stage.op.axis
    spans = [dim.places for dim in dimensions([stage], joined=is_root and not producers)]
    if not is_root and _has_short_rows(stage, machine):
        spans[-2:] = [range(len(axes) - 2, len(axes))]
    loops = []
    for span in spans:
        axis = plan[tensor].fused(axes[span.start : span.stop])
        loops.append(OuterLoop(axis, _count(stage, span), dict.fromkeys(span, 1)))
    wide = [n for n, loop in enumerate(loops) if loop.extent > 1]
    if not wide:
        return []
    last = wide[-1]
    sizes = _tile_sizes(stage, spans, wide, producers, machine) if is_root else {}
    for n, size in sizes.items():
        others = (x for x in (size // 8, size // 4, size // 2, size * 2, size * 4) if x < 2 * loops[n].extent)
        sizes[n] = plan.choose(tensor, f"tile{n}", size, others)
    outer, inner = [], []
    for n, loop in enumerate(loops[: last + 1]):
        if n in sizes and sizes[n] < loop.extent:
            tiles, rest = plan[tensor].split(loop.axis, sizes[n])
            outer.append(OuterLoop(tiles, ceil_div(loop.extent, sizes[n]), dict.fromkeys(spans[n], sizes[n])))
            inner.append(loop._replace(axis=rest, extent=sizes[n]))
        else:
            (inner if n in sizes or n == last else outer).append(loop)
    if sizes.keys() - {last}:
        plan[tensor].reorder(*(loop.axis for loop in outer + inner))
    is_copy = not producers and len(stage.accesses) <= _MOST_TRANSPOSED_READS
    side = machine.vector_bits // stage.bits
    if is_copy and len(inner) == 2 and inner[0].extent in sizes.values():  # its squares are transposed in registers
        *_, rows, columns = plan[tensor].tile(inner[0].axis, inner[1].axis, side, side)
        plan[tensor].unroll(rows)
        inner = [inner[1]._replace(axis=columns)]
    elif len(inner) == 1 and (period := interleaving(stage, axes[spans[last][-1]])) > 1:
        quotient, phase = plan[tensor].split(inner[0].axis, period)
        plan[tensor].reorder(phase, quotient)
        plan[tensor].unroll(phase)
        inner = [inner[0]._replace(axis=quotient)]
    plan[tensor].vectorize(inner[-1].axis)
    loops = outer + inner[:-1]
    most = min((depth_for(loops, x) or len(loops) for x in producers.values()), default=None)
    return parallelize(plan, tensor, loops, machine.threads, most)


def _has_short_rows(stage: Stored, machine: Machine) -> bool:
    """Whether its last two dimensions are whole and lie in one piece, and a row would not fill a vector."""
    axes = stage.op.axis[-2:]
    if len(axes) < 2 or any(stage.extents[x] < estimate(x) for x in axes):
        return False
    return stage.extents[axes[1]] * stage.bits < machine.vector_bits and len(dimensions([stage], True)[-1].axes) > 1


def _count(stage: Stored, span: range) -> int:
    return math.prod(stage.extents[stage.op.axis[n]] for n in span)


def _tile_sizes(
    stage: Stored, spans: list[range], wide: list[int], producers: dict[Stored, Reaches], machine: Machine
) -> dict[int, int]:
    last, axes = wide[-1], [stage.op.axis[span[-1]] for span in spans]
    overlapping = [n for n in wide[:-1] if any(n in x and x[n].halo >= x[n].scale for x in producers.values())]
    is_free = all(last in reaches for reaches in producers.values())  # no producer needs whole rows
    if overlapping:
        return dict.fromkeys(overlapping, _STENCIL_TILE[0]) | ({last: _STENCIL_TILE[1]} if is_free else {})
    for access in (x for x in stage.accesses if abs(x.stride(axes[last])) > 4 and is_free):
        if rows := [n for n in wide[:-1] if access.stride(axes[n]) == 1]:
            return {rows[0]: _TRANSPOSED_TILE, last: _TRANSPOSED_TILE}
    num_rows = math.prod(_count(stage, spans[n]) for n in wide[:-1])
    return {last: _LONGEST_ROW} if is_free and (producers or 1 < machine.threads > num_rows // 8) else {}
