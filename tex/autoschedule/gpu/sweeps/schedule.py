"""Which large intermediates a GPU makes tile by tile, and on which cores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tex.autoschedule.common.graph import Stored, unplaced_stages
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.common.sweeps import (
    MODEST_BYTES,
    Space,
    bytes_of,
    find_spaces,
    find_sweeps,
    split_merged_axes,
    take_large_stages,
)
from tex.autoschedule.gpu.blocks import THREADS
from tex.autoschedule.gpu.chip import working_instructions
from tex.autoschedule.gpu.sweeps.jobs import Job, Tiling, find_jobs
from tex.autoschedule.gpu.sweeps.kernel import Kernel
from tex.autoschedule.gpu.sweeps.plain_cores import depth_of, find_tilings, on_plain_cores
from tex.autoschedule.gpu.sweeps.slabs import in_slabs
from tex.autoschedule.gpu.sweeps.tensor_cores import Method, OnTensorCores, find_method
from tex.base.chips import WARP, Chip
from tex.dtype import HALVES
from tex.te.tensor import Operation, read_tensor, reads_in
from tex.tir.expr import Call, IntImm, Sub
from tex.tir.node import find

_LEAST_BYTES = 1 << 15  # of an intermediate that is worth a look
_SLABS_FROM = 8  # times its operands, from which an intermediate is rather computed again in slabs than stored
_BUSY_THREADS = 256  # that keep the plain cores of a multiprocessor busy
_SHALLOW = 32  # terms and results of an element, for which its traffic would cost more than its arithmetic


class _Way(NamedTuple):
    """A job with its tilings, the best first. With no method it runs on plain cores, and with no tiling in slabs."""

    job: Job
    tilings: list[Tiling]
    method: Method | None = None


def schedule_sweeps(plan: Plan, chip: Chip, stages: list[Stored]) -> tuple[list[Stored], set[Operation]]:
    """Schedule the spaces among these stages. Return the stages that are left, and those of them that are slabs."""
    seen, slabs = set[object](), set[Operation]()
    stages = split_merged_axes(plan, stages, _LEAST_BYTES)
    while space := next((x for x in find_spaces(stages, _LEAST_BYTES) if seen.isdisjoint(_readers(x))), None):
        seen.update(_readers(space))
        jobs = [] if space.diagonals else find_jobs(space, find_sweeps(plan, space, stages)) or []
        ways = [_ways(plan, chip, job, stages) for job in jobs]
        if not ways or not all(ways):
            continue
        kernels = [x for own in ways for x in own]
        if plan.choose(
            [*space.sinks][-1].tensor,
            "sweep",
            _pays(space, chip, kernels),
            [True, False],
        ):
            slabs.update(_sweep(plan, chip, space, kernels, stages))
            seen.update(slabs)
            stages = unplaced_stages(plan)
    return stages, slabs


def _readers(space: Space) -> list[object]:
    return [x.origin for x in (*space.sinks, *space.pickers)]


def _ways(plan: Plan, chip: Chip, job: Job, stages: Sequence[Stored]) -> list[_Way]:
    """Find the best way to do a job, in one kernel or else in one for each sink. The list is empty if there is none."""
    has_halves = any(x.tensor.dtype in HALVES for stage in stages for x in stage.accesses)
    family = next(working_instructions(chip), None) if has_halves else None

    def on_tensor_cores(job: Job) -> _Way | None:
        method = find_method(plan, chip, family, job, stages) if family else None
        is_wanted = method and plan.choose(job.sinks[-1].tensor, "tensor_cores", True, [False])
        return _Way(job, method.tilings, method) if method and is_wanted else None

    def plainly(job: Job) -> _Way | None:
        tilings = find_tilings(chip, job, may_spill=job.is_chain or len(job.sinks) == 1)
        return _Way(job, tilings) if tilings else None

    def in_parts(job: Job) -> _Way | None:
        return None if job.space.reduces(job.sinks[0], job.rows) or job.sinks[0].op.num_outputs > 1 else _Way(job, [])

    apart = [job._replace(sinks=[x], is_chain=False) for x in job.sinks]
    if not job.space.reduces(job.sinks[0], job.columns):  # but only the batch, as the gradient of a bias does
        return _all_or_none([*map(in_parts, apart)])
    if way := on_tensor_cores(job):
        return [way]
    quick = [None if job.is_chain else on_tensor_cores(x) for x in apart]
    if not any(quick) and (way := plainly(job)):
        return [way]
    return _all_or_none([on_tensor_cores(x) or plainly(x) or in_parts(x) for x in apart])


def _all_or_none(ways: Sequence[_Way | None]) -> list[_Way]:
    return [x for x in ways if x] if all(ways) else []


def _pays(space: Space, chip: Chip, ways: Sequence[_Way]) -> bool:
    """Tell whether a sweep beats stored products. On plain cores it does so only if those are shallow."""

    def is_quick(job: Job, tiling: Tiling) -> bool:
        is_busy = not job.is_chain or job.blocks(tiling) >= chip.processors / 2
        return is_busy and depth_of(job) + sum(map(job.width, job.sinks)) <= _SHALLOW

    if not all(x.tilings for x in ways):
        operands = {x.tensor for stage in space.large for x in stage.accesses} - {x.tensor for x in space.large}
        is_open = not any(isinstance(space.extents[n], IntImm) for n in (space.rows, space.columns))
        beside = 0 if _is_normalized(space) else sum(map(bytes_of, operands))
        return is_open or space.is_open or space.nbytes > _SLABS_FROM * max(beside, MODEST_BYTES // 2)
    is_large = space.is_open or space.nbytes >= MODEST_BYTES
    return is_large or all(x.method or is_quick(x.job, x.tilings[0]) for x in ways)


def _is_normalized(space: Space) -> bool:
    """Tell whether exponentials are shifted by a statistic, as in a loss. Such a formula is written to spare memory."""
    large, parts = {x.tensor for x in space.large}, (x for y in (*space.large, *space.sinks) for x in y.expressions)
    shifts = (x.b for part in parts for call in find(part, Call) if call.name == "exp" for x in find(call, Sub))
    return any(x.reads and large.isdisjoint(map(read_tensor, reads_in(x))) for x in shifts)


def _sweep(plan: Plan, chip: Chip, space: Space, ways: Sequence[_Way], stages: Sequence[Stored]) -> list[Operation]:
    """Schedule all the readers of a space, and return the stages that hold slabs of it."""
    slabs = [x for way in ways if not way.tilings for x in in_slabs(plan, chip, way.job)]
    inlined: dict[Stored, dict[Stored, None]] = {}
    for stage, readers in (pair for x in ways if x.method for pair in x.method.inlined.items()):
        inlined.setdefault(stage, {}).update(dict.fromkeys(readers))
    for stage, own in inlined.items():
        plan[plan.recompute(stage.tensor, [x.tensor for x in own])].compute_inline()
    for picker in space.pickers:
        plan.paragraph()
        _schedule_picker(plan, space, picker)
    for job, tilings, method in (x for x in ways if x.tilings):
        plan.paragraph()
        anchor, by_label = job.sinks[-1].tensor, {x.label: x for x in tilings}
        tiling = by_label[plan.choose(anchor, "tile", tilings[0].label, by_label)]
        least = chip.processors * (1 if method else _BUSY_THREADS // tiling.threads)
        part = (tiling.columns if job.may_split_chain(tiling) else None) if job.is_chain else job.part(tiling, least)
        is_idle = job.blocks(tiling) < least or bool(method and method.is_deep)
        kernel = Kernel(
            plan, job, tiling, stages, part if part and plan.choose(anchor, "split", is_idle, [True, False]) else None
        )
        if method is None:
            on_plain_cores(kernel)
        else:
            OnTensorCores(kernel, chip, method)
    return slabs


def _schedule_picker(plan: Plan, space: Space, picker: Stored) -> None:
    """Compute again just the elements that a stage picks, each with a warp along its terms."""
    tensor = picker.tensor
    for _ in picker.op.reduce_axis:
        tensor = plan.rfactor(tensor, plan[tensor].op.reduce_axis[-1], 0)
    taken, stage = take_large_stages(plan, space, [tensor]), plan[tensor]
    block, element = stage.split(stage.fuse(*stage.op.axis), THREADS // WARP)
    stage.bind(block, "blockIdx.x")
    stage.bind(element, "threadIdx.y")
    for large in map(plan.__getitem__, taken):
        if not large.op.reduce_axis:
            large.compute_inline()
            continue
        large.compute_at(tensor, element)
        if taken[large.tensor].takes_any_order:
            large.bind(large.split(large.op.reduce_axis[-1], WARP)[1], "threadIdx.x")
