"""One pass over memory for a large elementwise stage and the reductions around it, as in a norm and its gradient.

for band of rows, in parallel:
    reduce each row, and store those results that others need too
    add the band's terms to each sum over the rows
    compute the band of the elementwise stage

A band stays in the cache meanwhile. The "rows" may be any dimensions but the last, such as a batch norm's channels.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import chain
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.autoschedule.common.graph import Stored, TensorAccess, described, live_stages, unplaced_stages
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.common.nests import MOST_MEMBERS, private_producers
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.cpu.band_sums import across_rows, by_lanes, is_across_rows, joined
from tex.autoschedule.cpu.dimensions import dimensions
from tex.autoschedule.cpu.reductions import schedule_reduction
from tex.te.contraction import as_contraction
from tex.te.fallbacks import is_fallback
from tex.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor
from tex.tir.axis import AxisKind, IterVar
from tex.tir.expr import FloorDiv, IntImm

_BYTES_AT_ONCE = 4 << 10  # of each tensor, in one piece
_SHARE_OF_CACHE = 8  # at most, for the band of one tensor
_TERMS = 128  # that a band adds to a sum over the rows, which then stores its part
_LEAST_ROW, _MOST_AHEAD = 1 << 10, 8 << 10  # bytes, between which prefetching beats the hardware's own
_EVEN = 4  # bands for each thread


class _Cut(NamedTuple):
    """Where the bands cut a stage: across this axis, with so many of its indices for each of the leader's."""

    axis: IterVar
    scale: Fraction


class _Band(NamedTuple):
    leader: Stored
    places: list[int]  # the leader's dimensions that are cut
    followers: dict[Stored, list[_Cut]]  # the reductions of the same tensors that the leader does not need
    members: dict[Stored, list[_Cut]]  # what any of those needs, readers first

    @property
    def stages(self) -> dict[Stored, list[_Cut]]:
        own = [_Cut(self.leader.op.axis[n], Fraction(1)) for n in self.places]
        return {self.leader: own, **self.followers, **self.members}

    @property
    def num_rows(self) -> int:
        return math.prod(self.leader.extents[self.leader.op.axis[n]] for n in self.places)

    @property
    def passes(self) -> int:
        """How many of its reductions have about as many terms as the leader has elements."""
        return sum(x.op.reduction is not None and 2 * x.steps >= self.leader.steps for x in self.stages)

    @property
    def column_sums(self) -> list[Stored]:
        """The followers that reduce all that is cut, and whose results lie along the rows."""
        return [x for x, cuts in self.followers.items() if cuts[-1].axis.kind is AxisKind.REDUCE and is_across_rows(x)]

    def escapes(self, member: Stored) -> bool:
        return member.is_result or not self.stages.keys() >= {*member.readers}


def schedule_bands(plan: Plan, stages: list[Stored], machine: Machine) -> list[Stored]:
    """Schedule the bands among these stages, and return the stages that are left."""
    known = {x.origin for x in stages}
    others = [x for x in live_stages(plan) if not x.is_inlined and x.origin_op not in known]
    if not all(isinstance(x.op, PlaceholderOp) for x in others):
        return stages
    placed: list[Operation] = []
    for origin in [x.origin for x in reversed(stages) if x.is_result and x.op.reduction is None]:
        leader = next((x for x in stages if x.origin is origin), None)
        band = None if leader is None else _best_band(leader, stages, bool(placed), machine)
        if band is not None and plan.choose(band.leader.tensor, "bands", True, [False]):
            plan.paragraph()
            placed += _build(plan, band, machine)
            stages = unplaced_stages(plan, placed)
    return stages


def _best_band(leader: Stored, stages: list[Stored], is_later: bool, machine: Machine) -> _Band | None:
    """Cut those dimensions that bring the most reductions into the pass, unless attaching stages takes in more."""
    if (
        leader.steps * leader.bits // 8 < machine.cache_bytes // 8
        or leader.op.num_outputs > 1
        or not _may_join(leader, leader)
    ):
        return None
    *wide, _ = [n for n, axis in enumerate(leader.op.axis) if leader.extents[axis] > 1]
    free = [x for x in stages if not (is_later and x.is_result)]
    passes = {n: _band(leader, [n], stages, free).passes for n in wide}
    if not (most := max(passes.values(), default=0)):
        return None
    places = [n for n in wide if passes[n] == most]
    while (band := _band(leader, places, stages, free)).passes < most:
        places.pop()
    is_needed = band.followers or any(map(band.escapes, band.members))
    return band if is_needed or band.members.keys() >= private_producers(leader, stages).keys() else None


def _may_join(stage: Stored, leader: Stored) -> bool:
    """Tell whether a stage is bound by memory, unlike a product, a sliding window, and what finishes either."""
    alike = (x.tensor.op for x in stage.accesses if x.tensor.op.shape == stage.op.shape)
    sums = [op for op in (stage.expanded, *alike) if isinstance(op, ComputeOp) and op.reduction is not None]
    is_product = any(x is not None and x.m and x.n for x in map(as_contraction, sums))
    is_window = bool(sums) and stage.steps // stage.num_terms >= leader.steps
    return stage.is_regular and not (is_fallback(stage.op) or stage.calls_out or is_product or is_window)


def _band(leader: Stored, places: list[int], stages: list[Stored], free: list[Stored]) -> _Band:
    alone = _with_members(_Band(leader, places, {}, {}), stages, free)
    large: dict[Tensor, list[int]] = {}  # the dimensions that are cut, of each large tensor that is read
    for stage, cuts in alone.stages.items():
        for access in stage.accesses:
            found = [n for x in cuts if x.scale == 1 and (n := access.dimension_of(x.axis)) is not None]
            if len(found) == len(cuts) and access.tensor.shape == leader.tensor.shape:
                large[access.tensor] = found
    related, followers = _related(leader, stages), {}
    for stage in (x for x in free if x.may_reassociate and _may_join(x, leader) and 2 * x.steps >= leader.steps):
        if stage not in related and (cuts := next(_cuts_like(stage, large), [])):
            followers[stage] = cuts
            related |= _related(stage, stages)
    return _with_members(_Band(leader, places, followers, {}), stages, free) if followers else alone


def _related(stage: Stored, stages: list[Stored]) -> set[Stored]:
    """Find the stages that need this one, and those that it needs."""
    later, earlier = {stage}, {stage}
    for x in stages:
        later.update(x.readers if x in later else ())
    for x in reversed(stages):
        earlier.update(() if earlier.isdisjoint(x.readers) else (x,))
    return later | earlier


def _cuts_like(stage: Stored, large: Mapping[Tensor, list[int]]) -> Iterator[list[_Cut]]:
    """Yield the cuts by which a reduction would read the same bands. Those that it reduces must come first."""
    for access in (x for x in stage.accesses if x.tensor in large):
        own = {access.dimension_of(x): x for x in stage.op.root_axes if x.dom.extent in access.tensor.shape}
        axes = [own[n] for n in large[access.tensor] if n in own and own[n].dom.extent is access.tensor.shape[n]]
        is_kept = [x.kind is AxisKind.SPATIAL for x in axes]
        if len(axes) == len(large[access.tensor]) and is_kept == sorted(is_kept):
            yield [_Cut(x, Fraction(1)) for x in axes]


def _with_members(band: _Band, stages: list[Stored], free: list[Stored]) -> _Band:
    inside, earlier = band.stages, set[Stored]()  # the others that the band needs
    for stage in (x for x in reversed(stages) if x not in inside):
        found = [
            [_passed_on(cut, reader, access, stage) for cut in inside[reader]]
            for reader in stage.readers
            if reader in inside
            for access in reader.accesses
            if access.tensor.op is stage.origin
        ]
        cuts = [x for x in found[0] if x is not None] if found else []
        agrees = len({id(x.axis) for x in cuts}) == len(band.places) and all(x == cuts for x in found)
        may_join = stage in free and earlier.isdisjoint(stage.readers) and len(inside) < MOST_MEMBERS
        may_join &= stage.op.num_outputs == 1 or not (stage.is_result or {*stage.readers} - inside.keys())
        if agrees and may_join and _may_join(stage, band.leader):
            inside[stage] = band.members[stage] = cuts
        elif found or not earlier.isdisjoint(stage.readers):
            earlier.add(stage)
    return band


def _passed_on(cut: _Cut, reader: Stored, access: TensorAccess, producer: Stored) -> _Cut | None:
    """Follow a cut through a read whose index is the axis, a quotient of it, or a multiple plus a remainder."""
    var, extent = cut.axis.var, Poly.of(cut.axis.dom.extent)
    moving = [(x, axis) for x, axis in zip(access.indices, producer.op.axis, strict=True) if x.mentions({var})]
    if len(moving) != 1:
        return None
    ((index, axis),), facts = moving, Facts().within_axes(reader.op.root_axes)
    step, rest = index.split(var)
    if isinstance(atom := index.only_atom, FloorDiv) and atom.a is var and isinstance(atom.b, IntImm):
        is_whole = (Poly.of(axis.dom.extent) * atom.b.value - extent).value == 0
        return _Cut(axis, cut.scale / atom.b.value) if is_whole else None
    is_remainder = not rest.mentions({var}) and facts.is_nonnegative(rest) and facts.proves_less(rest, step)
    is_whole = (extent * step - Poly.of(axis.dom.extent)).value == 0
    return _Cut(axis, cut.scale * step.value) if step.value and is_remainder and is_whole else None


def _rows(plan: Plan, band: _Band, machine: Machine) -> tuple[int, int]:
    """Choose how many rows a band has, and how many of those the leader takes at once.

    With few at once, reading the next ones overlaps with writing these. Only a sum over the rows needs more.
    """
    leader, count = band.leader, band.num_rows
    most = max(count // (_EVEN * machine.threads), 1)
    run = math.prod(leader.extents[x] for x in leader.op.axis[band.places[-1] + 1 :])  # of a row, in one piece
    fitting = machine.cache_bytes // _SHARE_OF_CACHE * 8 // leader.bits * count // leader.steps
    few = max(min(_BYTES_AT_ONCE * 8 // leader.bits // run, fitting, most), 1)
    few = plan.choose(leader.tensor, "rows", few, (x for x in (few // 2, few * 2, few * 4, few * 8) if x))
    if not (sums := [x for x, cuts in band.followers.items() if cuts[0].axis.kind is AxisKind.REDUCE]):
        return few, few
    if sums != band.column_sums:  # whose parts cannot grow from step to step
        return (rows := max(few, min(fitting, _TERMS, most))), rows
    rows = max(few, min(_TERMS, most))
    return plan.choose(leader.tensor, "band", rows, (x for x in (rows // 4, rows // 2, rows * 2) if x)), few


def _sizes(band: _Band, rows: int, within: Sequence[int]) -> list[int]:
    """Share so many rows out among the dimensions that are cut, from the innermost out."""
    sizes = list[int]()
    for n, extent in reversed(list(enumerate(within))):
        unit = math.lcm(*(cuts[n].scale.denominator for cuts in band.stages.values()))
        most = max(min(rows, extent) // unit, 1) * unit
        sizes.insert(0, next((x for x in range(most, most // 2, -unit) if extent % x == 0), most))
        rows //= extent
    return sizes


def _build(plan: Plan, band: _Band, machine: Machine) -> list[Operation]:
    """Make the loops over the bands. What is stored whole shares them, and all else is attached there."""
    (rows, few), leader, cuts_of = _rows(plan, band, machine), band.leader.tensor, band.stages
    sizes = _sizes(band, rows, [band.leader.extents[x.axis] for x in cuts_of[band.leader]])
    steps = _sizes(band, few, sizes)
    levels = [sizes] if steps == sizes else [sizes, steps]
    whole = {leader: [_along(band.leader, cuts_of[band.leader], x) for x in levels]}  # the sizes along each dimension
    attached: dict[Tensor, dict[int, int]] = {}
    sums = joined(plan, [_partial(plan, x, band.followers[x], sizes) for x in band.column_sums])
    for stage, cuts in (x for x in band.followers.items() if x[0] not in band.column_sums):
        tensor, own = _partial(plan, stage, cuts, sizes), [_along(stage, cuts, x) for x in levels]
        whole[tensor] = own if tensor is stage.tensor else [{0: 1} | {n + 1: size for n, size in own[0].items()}]
        attached[plan.cache_write(tensor, "local")] = whole[tensor][-1]
    for stage, cuts in band.members.items():
        tensor, own = stage.tensor, [_along(stage, cuts, x) for x in levels]
        if band.escapes(stage):
            inside = (described(plan, x) for x in (*whole, *sums, *attached))
            readers = [x.tensor for x in inside if any(y.tensor is tensor for y in x.accesses)]
            whole[tensor], tensor = own, plan.cache_write(tensor, "local")
            plan[plan.recompute(stage.tensor, readers)].compute_inline()
        attached[tensor] = own[-1]
    loops = {x: _cut_loops(plan, x, own) for x, own in whole.items()}[leader]
    for tensor in sums:
        _cut_terms(plan, tensor, levels[1:], machine)
    if machine.threads > 1:
        plan[leader].parallel(loops[0])
    _prefetch(plan, band, loops[-1], math.prod(steps), machine)
    for tensor in [*whole, *sums][1:]:
        plan[tensor].compute_with(leader, loops[-1])
    for tensor in (members := _schedule_members(plan, attached, machine)):
        plan[tensor].compute_at(leader, loops[-1])
    return [x.op for x in (*whole, *sums, *members)]


def _prefetch(plan: Plan, band: _Band, loop: IterVar, rows: int, machine: Machine) -> None:
    """Ask early for the next rows. The memory would otherwise be idle while these are reduced and written."""
    leader, inside = band.leader, {x.origin for x in band.stages}
    size = leader.steps * leader.bits // 8
    if size > machine.cache_bytes and (row := size // band.num_rows) >= _LEAST_ROW and row * rows <= _MOST_AHEAD:
        distance = plan.choose(leader.tensor, "prefetch", 1, [0, 2, 4])
        read = {x.tensor: None for stage in band.stages for x in stage.accesses if x.tensor.op not in inside}
        for tensor in (x for x in read if x.shape == leader.tensor.shape and distance):
            plan[leader.tensor].prefetch(tensor, loop, distance)


def _schedule_members(plan: Plan, sizes: Mapping[Tensor, Mapping[int, int]], machine: Machine) -> list[Tensor]:
    """Give loops to the stages of one band, and list those that are to be attached."""
    stages = [described(plan, x) for x in sizes]
    for stage in stages:
        stage.extents |= {stage.op.axis[n]: size for n, size in sizes[stage.tensor].items()}
    factored = dict(by_lanes(plan, [x for x in stages if x.op.reduction is not None], machine))
    parts = [*joined(plan, [x[0] for x in factored.values()]), *(x for own in factored.values() for x in own[1:])]
    for tensor in parts:
        across_rows(plan, tensor, machine)
    for stage in (x for x in stages if x.tensor not in factored):
        if stage.op.reduction is None:
            _vectorize(plan, stage, sizes[stage.tensor], {})
        else:
            schedule_reduction(plan, stage, stage, [], machine._replace(threads=1), is_root=False)
    return [*sizes, *parts]


def _along(stage: Stored, cuts: Sequence[_Cut], sizes: Sequence[int]) -> dict[int, int]:
    places = {axis: n for n, axis in enumerate(stage.op.axis)}
    return {places[x.axis]: int(size * x.scale) for x, size in zip(cuts, sizes, strict=True) if x.axis in places}


def _partial(plan: Plan, stage: Stored, cuts: list[_Cut], sizes: list[int]) -> Tensor:
    """Give each band its own part of a sum over the rows. The last reduce axes of that are the band's rows."""
    reduced = {x.axis: size for x, size in zip(cuts, sizes, strict=True) if x.axis.kind is AxisKind.REDUCE}
    if not reduced:
        return stage.tensor
    planned = plan[stage.tensor]
    outer, inner = zip(*(planned.split(axis, size) for axis, size in reduced.items()), strict=True)
    planned.reorder(*outer, *inner, *(x for x in stage.op.reduce_axis if x not in reduced))
    return plan.rfactor(stage.tensor, planned.fused(outer), 0)


def _cut_loops(plan: Plan, tensor: Tensor, levels: Sequence[Mapping[int, int]]) -> list[IterVar]:
    """Cut an elementwise stage by each of these sizes in turn. Return the loop over the bands, and those over steps."""
    stage, outer = described(plan, tensor), [list[IterVar]() for _ in levels]
    inner = {n: stage.op.axis[n] for n in levels[0]}
    for loops, sizes in zip(outer, levels, strict=True):
        for n, size in sizes.items():
            pieces, inner[n] = plan[tensor].split(inner[n], size)
            loops.append(pieces)
            stage.extents[stage.op.axis[n]] = size
    bands, *steps = outer
    plan[tensor].reorder(*bands, *chain(*steps), *(inner.get(n, x) for n, x in enumerate(stage.op.axis)))
    _vectorize(plan, stage, levels[0], inner)
    return [plan[tensor].fused(bands), *chain(*steps)]


def _cut_terms(plan: Plan, tensor: Tensor, steps: Sequence[Sequence[int]], machine: Machine) -> None:
    """Let a band's part of a sum over the rows take its terms in the leader's steps."""
    terms, sizes = plan[tensor].op.reduce_axis, [*chain(*steps)]
    others = terms[: len(terms) - len(sizes)]
    pairs = [plan[tensor].split(axis, size) for axis, size in zip(terms[len(others) :], sizes, strict=True)]
    across_rows(plan, tensor, machine, [x for x, _ in pairs], [*(x for _, x in pairs), *others])


def _vectorize(plan: Plan, stage: Stored, sizes: Mapping[int, int], inner: Mapping[int, IterVar]) -> None:
    """Run vectors along the last dimension that a band has several indices of, with those that join it."""
    spans = (x.places for x in reversed(dimensions([stage], joined=True)) if x.extent > 1)
    if (span := next(spans, None)) is not None:
        places = range(min(max([span.start - 1, *(n for n in sizes if n in span)]) + 1, span[-1]), span.stop)
        plan[stage.tensor].vectorize(plan[stage.tensor].fused([inner.get(n, stage.op.axis[n]) for n in places]))
