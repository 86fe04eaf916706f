"""A group as a graph of its own. Groups that differ only in their names and their weights share one function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tex.driver.build import build
from tex.graph.compile import Options, compile_graph
from tex.graph.model.fusion import Group
from tex.graph.model.rebuilding import reading
from tex.runtime.devices.conversion import converted
from tex.runtime.devices.device import cpu
from tex.runtime.devices.views import View, compact_strides
from tex.runtime.ndarray import NDArray, empty
from tex.schedule.schedule import create_schedule
from tex.target.target import Target
from tex.te.declare import placeholder
from tex.te.opaque import OpaqueOp
from tex.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first, reads_in
from tex.tune.committed import best_committed, records_file
from tex.tune.measure.samples import count_operations

_MOST_PLAIN_OPERATIONS = 1e9  # of constants, which take less time to compute with no schedule than to compile with one


class Pattern(NamedTuple):
    """A copy of a group that stands alone. Its names are plain, unless something depends on them."""

    inputs: list[Tensor]
    outputs: list[Tensor]

    @staticmethod
    def of(group: Group, keeps_names: bool = False) -> Pattern:
        is_named = keeps_names or any(map(_gathers, group.ops))  # the message of a bad index names its tensor
        copies = {
            x: placeholder(x.shape, x.dtype, x.name if is_named else f"in{n}") for n, x in enumerate(group.inputs)
        }
        for n, op in enumerate(group.ops):
            new = reading(op, copies)
            new.name = op.name if is_named else f"t{n}"
            copies |= zip(op.outputs, new.outputs, strict=True)
        return Pattern([copies[x] for x in group.inputs], [copies[x] for x in group.outputs])

    @staticmethod
    def for_kernel(group: Group, target: Target) -> Pattern:
        """A tuning record is filed under a program's names, so a group that has one keeps them."""
        if records_file().exists() and best_committed((named := Pattern.of(group, keeps_names=True)).outputs, target):
            return named
        return Pattern.of(group)


def _gathers(op: Operation) -> bool:
    if not isinstance(op, ComputeOp):
        return isinstance(op, OpaqueOp)
    if any(limit.reads for k in op.reduce_axis for limit in k.dom):
        return True
    return any(index.reads for part in op.body for read in reads_in(part) for index in read.indices)


class ConstantFolder:
    """Computes tensors from the arrays of a graph's constants, on the CPU. It keeps no result, as weights are large."""

    def __init__(self, arrays: Mapping[Tensor, np.ndarray]) -> None:
        self._arrays = arrays

    def __call__(self, tensors: Sequence[Tensor]) -> list[NDArray]:
        found = {x: self._given(x) for x in tensors if x in self._arrays}
        if wanted := [x for x in dict.fromkeys(tensors) if x not in found]:
            ops = [op for op in producers_first(x.op for x in wanted) if not isinstance(op, PlaceholderOp)]
            inputs, outputs = Pattern.of(group := Group(ops, wanted))
            if count_operations(outputs, {}) <= _MOST_PLAIN_OPERATIONS:
                function = build(create_schedule(outputs), [*inputs, *outputs], "c")
            else:
                function = compile_graph(inputs, outputs, Target("c"), Options(winograd=False)).module
            found |= {x: empty(tuple(map(int, x.shape)), x.dtype) for x in wanted}
            function(*map(self._given, group.inputs), *(found[x] for x in wanted))
        return [found[x] for x in tensors]

    def _given(self, x: Tensor) -> NDArray:
        """Lend a constant's array, which is copied only if it has another type or layout."""
        values = np.require(converted(self._arrays[x], x.dtype), requirements=["C_CONTIGUOUS", "ALIGNED"])
        strides = compact_strides(values.shape, x.dtype.itemsize)
        return NDArray(View(values.ctypes.data, x.dtype, values.shape, strides, cpu(), True, values))
