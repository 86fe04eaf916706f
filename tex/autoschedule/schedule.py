"""The scheduler's way in: `plan_for` picks the schedules of the CPU or of a GPU."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tex.autoschedule.by_axes import has_axis_knobs, schedule_by_axes
from tex.autoschedule.common.machine import Machine
from tex.autoschedule.common.plan import Plan
from tex.autoschedule.cpu.schedule import schedule_for_cpu
from tex.autoschedule.gpu.chip import chip_for
from tex.autoschedule.gpu.schedule import schedule_for_gpu
from tex.autoschedule.hybrid import schedule_kernels_for_cpu, schedule_kernels_for_gpu
from tex.driver.launch_limits import launch_limits
from tex.driver.parameters import free_inputs
from tex.schedule.hybrid.accumulations import InOrder
from tex.schedule.lower.long_sums import float32_sums, may_be_long
from tex.schedule.wide_sums import with_wide_sums
from tex.target.target import Target
from tex.te.tensor import ComputeOp, Tensor
from tex.tir.expr import Var


def plan_for(
    outputs: Sequence[Tensor],
    target: Target,
    winograd: bool = False,
    config: Mapping[str, Any] | None = None,
    machine: Machine | None = None,
    constants: Collection[Tensor] = (),
) -> Plan:
    """Schedule a graph for a target.

    `config` overrides some of the scheduler's choices, and `machine` is the CPU to plan for, by default this one.
    Stages that need only the `constants` may be left to the caller, as `Plan.precomputed`.
    """
    plan = Plan(outputs, config, constants)
    machine = (machine or Machine.of(target)) if target.kind.device == "cpu" else None
    chip = chip_for(target)
    if has_axis_knobs(config or {}):
        schedule_by_axes(plan, outputs[-1], machine)
    elif machine:
        schedule_for_cpu(plan, machine, winograd)
    else:
        schedule_for_gpu(plan, chip._replace(block_threads=min(chip.block_threads, launch_limits(target).threads)))
    if machine:
        schedule_kernels_for_cpu(plan, machine)
    else:
        schedule_kernels_for_gpu(plan, chip, target)
    _keep_sums_accurate(plan)
    return plan


def cut_out_precomputed(plan: Plan, inputs: Sequence[Tensor | Var]) -> list[Tensor | Var]:
    """Take the stages that a plan made from constants alone out of its schedule, and list what that then takes.

    Those are the inputs that it still reads, and then a placeholder for each of `plan.precomputed`.
    """
    stand_ins = [plan.schedule.as_input(x) for x in plan.precomputed]
    read = set(free_inputs(plan.schedule))
    return [*(x for x in inputs if isinstance(x, Var) or x in read or not plan.constants), *stand_ins]


def _keep_sums_accurate(plan: Plan) -> None:
    """Cut long sums into blocks, except a hybrid kernel's, whose order the user chose."""
    for stage in plan.schedule.stages:
        reduction = with_wide_sums(stage.op).reduction if isinstance(stage.op, ComputeOp) else None
        if reduction is None or isinstance(reduction.combiner, InOrder):
            continue
        if float32_sums(reduction) and may_be_long([axis.dom.extent for axis in reduction.axis]):
            plan[stage.origin_op.output(0)].sum_in_blocks()
