"""The way in."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tex.autoschedule.by_axes import has_axis_knobs, schedule_by_axes
from tex.autoschedule.cpu import schedule_for_cpu
from tex.autoschedule.gpu import schedule_for_gpu
from tex.autoschedule.kernels import schedule_kernels_for_cpu, schedule_kernels_for_gpu
from tex.autoschedule.machine import Machine
from tex.autoschedule.plan import Plan
from tex.target.target import Target
from tex.te.tensor import Tensor


def plan_for(
    outputs: Sequence[Tensor],
    target: Target,
    winograd: bool = False,
    config: Mapping[str, Any] | None = None,
    machine: Machine | None = None,
    constants: Collection[Tensor] = (),
) -> Plan:
    """`config` overrides some of the scheduler's choices. `machine` is the CPU to plan for, by default this one."""
    plan = Plan(outputs, config, constants)
    machine = (machine or Machine.of(target)) if target.kind.device == "cpu" else None
    if has_axis_knobs(config or {}):
        schedule_by_axes(plan, outputs[-1], machine)
    elif machine:
        schedule_for_cpu(plan, machine, winograd)
    else:
        schedule_for_gpu(plan)
    if machine:
        schedule_kernels_for_cpu(plan, machine.threads)
    else:
        schedule_kernels_for_gpu(plan)
    return plan
