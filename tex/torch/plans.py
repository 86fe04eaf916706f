"""Running an operator's kernel on PyTorch's tensors. All that their shapes decide is worked out at the first call."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from tex.errors import ScheduleError, ToolchainError
from tex.frontend.operators.frozen import settled
from tex.frontend.operators.functions import MOST_KEPT, TensorFunction
from tex.frontend.operators.strided import on_strides
from tex.graph.strides import is_row_major
from tex.runtime.call.arguments import pack
from tex.runtime.call.placing import ready_launcher
from tex.runtime.devices.device import Device
from tex.runtime.devices.streams import chosen, finder_of
from tex.tir.expr import Var
from tex.torch.strides import result_orders, strides_of
from tex.torch.switches import following, switches
from tex.torch.tensors import TORCH_DTYPES, device_of, shared, specs_of, torch, view_of

PLAIN = torch.Tensor, torch.nn.Parameter


def plan_for(operator: TensorFunction, tensors: Sequence[Any]) -> Plan | None:
    """Find the plan for tensors that are ordinary and in memory, or give None for any others."""
    signature: list[object] = [switches()]
    try:
        for x in tensors:
            if type(x) not in PLAIN or x.is_neg() or not x.data_ptr():
                return None
            signature += x.shape, x.stride(), x.dtype, x.device
    except RuntimeError:  # it is sparse or nested, or a wrapper of one of PyTorch's transforms
        return None
    if (plan := operator.plans.get(key := tuple(signature))) is None:
        if len(operator.plans) >= MOST_KEPT:
            operator.plans.clear()
        plan = operator.plans[key] = Plan(operator, tensors)
    return plan


class Plan:
    """An operator's calls on tensors of some shapes, strides and dtypes. They run on PyTorch's current stream."""

    def __init__(self, operator: TensorFunction, tensors: Sequence[Any]) -> None:
        self._kind, self._device, self._options = device_of(tensors), tensors[0].device, operator.options
        kernel = operator.kernel(specs := specs_of(tensors), self._kind)
        self.operator, self.graph = operator, kernel.graph
        self._plain = self._kernel = kernel = replace(settled(kernel), target=following(kernel.target, switches()))
        self._target, self._index = str(kernel.target), self._device.index or 0
        orders = result_orders(operator, tensors, specs, kernel.outputs)
        self._results = [
            (x.shape, strides_of(x.shape, order), TORCH_DTYPES[x.dtype])
            for x, order in zip(kernel.outputs, orders, strict=True)
        ]
        self._plain_orders = self._orders = [tuple(range(len(x.shape))) for x in (*specs, *kernel.outputs)]
        self._copies = not all(x.is_contiguous() for x in tensors) or not all(map(is_row_major, orders))
        if self._copies and (found := on_strides(kernel, [x.stride() for x in tensors], orders, self._kind)):
            self._kernel, self._orders, self._copies = found[0], [*found[1], *orders], False
        # A first call that succeeds fills these in: what follows each tensor's address, and each scalar's record.
        self._layouts: list[bytes] = []
        self._scalars: list[tuple[int, bytes]] = []

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        device, results = self._device, []
        for shape, strides, dtype in self._results:
            results.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
        if self._copies:
            self._run_on_copies(tensors, results)
        elif not (self._layouts and self._has_run_directly([*tensors, *results])):
            try:
                self._run_in_any_case(tensors, results)
            except (ScheduleError, ToolchainError):  # as when only the contiguous kernel has been built ahead
                if self._kernel is self._plain:
                    raise
                self._kernel, self._orders, self._copies = self._plain, self._plain_orders, True
                self._run_on_copies(tensors, results)
        return results

    def _run_on_copies(self, tensors: Sequence[Any], results: Sequence[Any]) -> None:
        inputs = [x.detach().contiguous() for x in tensors]
        outputs = [x if x.is_contiguous() else x.new_empty(x.shape) for x in results]
        if not (self._layouts and self._has_run_directly([*inputs, *outputs])):
            self._run_in_any_case(inputs, outputs)
        for result, own in zip(results, outputs, strict=True):
            if own is not result:
                result.copy_(own)

    def _has_run_directly(self, args: list[Any]) -> bool:
        """Pack the records here, if the kernel is built and nothing must be copied, waited for or captured."""
        if (module := self._kernel.graph.modules.get(self._target)) is None:  # tuning has dropped it
            return False
        launcher, index = None, self._index
        if self._kind == "cuda" and (
            index in chosen.by_device or not (launcher := ready_launcher(index, finder_of("torch", index)))
        ):
            return False
        records = []
        for x, layout in zip(args, self._layouts):  # noqa: B905
            records.append(x.data_ptr().to_bytes(8, sys.byteorder) + layout)
        for place, record in self._scalars:
            records.insert(place, record)
            args.insert(place, None)
        module.entry_func.run_packed(b"".join(records), args, launcher)
        return True

    def _run_in_any_case(self, tensors: Sequence[Any], results: Sequence[Any]) -> None:
        kernel, on_cuda = self._kernel, self._kind == "cuda"
        args = [*tensors, *results]
        arrays = [*map(shared, args, self._orders)]
        with torch.cuda.device(self._device) if on_cuda else nullcontext():
            kernel.run(arrays[: len(tensors)], arrays[len(tensors) :], self._options, are_on_host=not on_cuda)
        specs = *kernel.inputs, *kernel.outputs
        kind = kernel.target.kind
        if kind.device == self._kind and not kind.build and all(0 not in x.shape for x in specs):
            variables = ((n, x) for n, x in enumerate(kernel.graph.inputs) if isinstance(x, Var))
            self._scalars = [(n, pack([kernel.scalars[x]], [])[0]) for n, x in variables]
            device = Device(self._kind, self._index)
            self._layouts = [view_of(*x, device).record()[8:] for x in zip(args, self._orders, strict=True)]
