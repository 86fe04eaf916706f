"""Events in PyTorch's profiler, for the stages that a call runs on the CPU. A GPU's kernels have their own names."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from tex.runtime.call.marks import listening
from tex.runtime.module import Module
from tex.torch.plans import Plan
from tex.torch.records import Scalars
from tex.torch.tensors import torch


def run_with_events(plan: Plan, tensors: Sequence[Any], scalars: Scalars) -> list[Any]:
    kernel = plan._kernel
    if kernel.target.kind.device != "cpu" or not all(x.numel() for x in tensors):
        return plan.run(tensors, scalars)
    if not isinstance(module := kernel.graph.module(kernel.target, plan.operator.options), Module):
        return plan.run(tensors, scalars)
    function = module.entry_func
    with ExitStack() as event:

        def start(stage: str) -> None:
            event.close()
            if stage:
                event.enter_context(torch._C._profiler._RecordFunctionFast(f"{function.entry.name}: {stage}"))

        with listening(function, start):
            return plan.run(tensors, scalars)
