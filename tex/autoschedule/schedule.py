"""The way in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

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
) -> Plan:
    """`config` overrides some of the scheduler's choices. `machine` is the CPU to plan for, by default this one."""
    plan = Plan(outputs, config)
    if target.kind.device == "cpu":
        machine = machine or Machine.of(target)
        schedule_for_cpu(plan, machine, winograd)
        schedule_kernels_for_cpu(plan, machine.threads)
    else:
        schedule_for_gpu(plan)
        schedule_kernels_for_gpu(plan)
    return plan
