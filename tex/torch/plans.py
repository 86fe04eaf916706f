"""Running an operator's kernel on PyTorch's tensors. All that their shapes decide is worked out at the first call."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from tex.errors import ScheduleError, ToolchainError
from tex.frontend.operators.ahead import Build, keep_for_any_use
from tex.frontend.operators.frozen import settled
from tex.frontend.operators.functions import MOST_KEPT, TensorFunction
from tex.frontend.operators.strided import on_strides
from tex.graph.strides import is_row_major
from tex.runtime.call.placing import ready_launcher
from tex.runtime.devices.device import Device
from tex.runtime.devices.streams import chosen, finder_of
from tex.tir.expr import Var
from tex.torch.records import Records, Scalars
from tex.torch.strides import result_orders, strides_of
from tex.torch.switches import following, switches
from tex.torch.tensors import TORCH_DTYPES, device_of, shared, specs_of, torch, view_of

PLAIN = {torch.Tensor, torch.nn.Parameter}

_MOST_PLANS = 16 * MOST_KEPT
_empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # torch.compile's, in a third of the time of the usual one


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
        make_room(operator.plans, [*operator.plans.values()])
        plan = operator.plans[key] = Plan(operator, tensors)
    return plan


def make_room(known: dict[object, Any], plans: Iterable[Plan]) -> None:
    """Forget what is known by signature, if that is much. A plan is small, but it keeps its graph and its build."""
    if len(known) >= _MOST_PLANS or (len(known) >= MOST_KEPT and len({x.graph for x in plans}) >= MOST_KEPT):
        known.clear()


class Plan:
    """An operator's calls on tensors of some shapes, strides and dtypes. They run on PyTorch's current stream."""

    def __init__(self, operator: TensorFunction, tensors: Sequence[Any]) -> None:
        self._kind, self._device, self._options = device_of(tensors), tensors[0].device, operator.options
        kernel = operator.kernel(specs := specs_of(tensors), self._kind)
        self.operator, self.graph = operator, kernel.graph
        self._plain = self._kernel = kernel = replace(settled(kernel), target=following(kernel.target, switches()))
        self._target, self._index = sys.intern(str(kernel.target)), self._device.index or 0
        orders = result_orders(operator, tensors, specs, kernel.outputs)
        self._results = tuple(
            (shared_copy(x.shape), shared_copy(strides_of(x.shape, order)), TORCH_DTYPES[x.dtype])
            for x, order in zip(kernel.outputs, orders, strict=True)
        )
        self._empty = _empty_on_cpu if self._device.type == "cpu" else partial(_empty_on, self._device)
        self._plain_orders = self._orders = [tuple(range(len(x.shape))) for x in (*specs, *kernel.outputs)]
        self._copies = not all(x.is_contiguous() for x in tensors) or not all(map(is_row_major, orders))
        if self._copies and (found := on_strides(kernel, [x.stride() for x in tensors], orders, self._kind)):
            self._kernel, self._orders, self._copies = found[0], [*found[1], *orders], False
        if Build.current is not None and all(x.numel() for x in tensors):
            keep_for_any_use(kernel, self._options)
        self._records: Any = None  # until a call has succeeded

    def run(self, tensors: Sequence[Any], scalars: Scalars = None) -> list[Any]:
        results = []
        for shape, strides, dtype in self._results:
            results.append(self._empty(shape, strides, dtype))
        if self._copies:
            self._run_on_copies(tensors, results, scalars)
        elif not (self._records and self._has_run_directly([*tensors, *results], scalars)):
            try:
                self._run_in_any_case(tensors, results, scalars)
            except (ScheduleError, ToolchainError):  # as when only the contiguous kernel has been built ahead
                if self._kernel is self._plain:
                    raise
                self._kernel, self._orders, self._copies = self._plain, self._plain_orders, True
                self._run_on_copies(tensors, results, scalars)
        return results

    def scalars_in(self, values: Any) -> Scalars:
        """Take the graph's scalars from a tensor that has them in their order."""
        return dict(zip([x for x in self._kernel.graph.inputs if isinstance(x, Var)], values.tolist(), strict=True))

    def _run_on_copies(self, tensors: Sequence[Any], results: Sequence[Any], scalars: Scalars) -> None:
        inputs = [x.detach().contiguous() for x in tensors]
        outputs = [x if x.is_contiguous() else x.new_empty(x.shape) for x in results]
        if not (self._records and self._has_run_directly([*inputs, *outputs], scalars)):
            self._run_in_any_case(inputs, outputs, scalars)
        for result, own in zip(results, outputs, strict=True):
            if own is not result:
                result.copy_(own)

    def _has_run_directly(self, args: list[Any], scalars: Scalars) -> bool:
        """Pack the records here, if the kernel is built and nothing must be copied, waited for or captured."""
        if (module := self._modules.get(self._target)) is None:  # tuning has dropped it
            return False
        launcher, index = None, self._index
        if self._kind == "cuda" and (
            index in chosen.by_device or not (launcher := ready_launcher(index, finder_of("torch", index)))
        ):
            return False
        records = self._records
        module.entry_func.run_packed(records.of(args, scalars), args + records.gaps, launcher)
        return True

    def _run_in_any_case(self, tensors: Sequence[Any], results: Sequence[Any], scalars: Scalars) -> None:
        kernel, on_cuda = replace(self._kernel, scalars=scalars) if scalars else self._kernel, self._kind == "cuda"
        args = [*tensors, *results]
        arrays = [*map(shared, args, self._orders)]
        with torch.cuda.device(self._device) if on_cuda else nullcontext():
            kernel.run(arrays[: len(tensors)], arrays[len(tensors) :], self._options, are_on_host=not on_cuda)
        specs = *kernel.inputs, *kernel.outputs
        kind = kernel.target.kind
        if kind.device == self._kind and not kind.build and all(0 not in x.shape for x in specs):
            device = Device(self._kind, self._index)
            views = [view_of(*x, device) for x in zip(args, self._orders, strict=True)]
            self._modules, self._records = self._kernel.graph.modules, Records(self._kernel, views)


def _empty_on(device: Any, shape: Sequence[int], strides: Sequence[int], dtype: Any) -> Any:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


@lru_cache(MOST_KEPT)
def shared_copy(numbers: tuple[int, ...]) -> tuple[int, ...]:
    """Give one tuple for equal ones, so that a call with one of thousands of plans misses the CPU's cache less."""
    return tuple(numbers)
