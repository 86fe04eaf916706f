"""What each kernel of a pass does, from its loops, and how long that takes."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from tex.dtype import FLOAT32, FLOAT64, DType
from tex.frontend.operators.inspection.examples import Pass
from tex.passes.common.stage_marks import stages_of_steps
from tex.runtime.call.marks import listening
from tex.runtime.devices.device import Device
from tex.runtime.module import Module
from tex.timing.roofline import bandwidth, peak_flops
from tex.tir.api.rules import MATH
from tex.tir.buffer import Buffer
from tex.tir.expr import Binary, Call, FloatImm, Var
from tex.tir.function import PrimFunc
from tex.tir.node import Node, walk
from tex.tir.queries.kernels import root_stages
from tex.tir.queries.memory import buffers_allocated, buffers_read, buffers_written
from tex.tir.stmt import Allocate, BufferStore, For, IfThenElse, LetStmt, Stmt, parts_of, statements
from tex.tune.measure.samples import extent_at

Values = Mapping[Var, float]

_LEAST_RUNS, _MOST_RUNS, _SECONDS = 3, 200, 0.05
_LARGEST_PROBE = 28  # bits of the bytes on which a bandwidth is measured
_bandwidth = cache(bandwidth)

# About how many operations a processor could do in the time of a function, if that is more than one.
_OPERATIONS = dict.fromkeys(MATH - {"fabs", "copysign", "floor", "ceil", "trunc", "round", "rint"} | {"sigmoid"}, 30)
_OPERATIONS["pow"] = 120


@cache
def _peak_flops(device: Device, dtype: DType) -> float:
    """On a busy CPU, one thread may do more than all."""
    return max(peak_flops(device, dtype, x) for x in {True, device.kind != "cpu"})


class Kernel(NamedTuple):
    """An outermost nest, by its stage. `nbytes` are those of the tensors that it reads and writes."""

    stage: str
    operations: int
    nbytes: int
    dtype: DType
    seconds: float | None = None
    share: float | None = None  # of the roofline

    def timed(self, seconds: float | None, device: Device) -> Kernel:
        if not seconds:
            return self
        probe = 1 << min(max(self.nbytes.bit_length(), 14), _LARGEST_PROBE)
        least = max(self.operations / _peak_flops(device, self.dtype), self.nbytes / _bandwidth(device, probe))
        return self._replace(seconds=seconds, share=min(least / seconds, 1))


def kernels_of(function: PrimFunc, values: Values) -> list[Kernel]:
    nests: dict[str, list[Stmt]] = {}
    for step, stage in stages_of_steps(function.body, root_stages(function.body)).items():
        nests.setdefault(stage, []).append(step)
    kernels = []
    for stage, steps in nests.items():
        used = {x for y in steps for x in buffers_read(y) | buffers_written(y) if x not in buffers_allocated(y)}
        used = {x for x in used if x.scope == "global"}
        dtype = FLOAT64 if any(x.dtype is FLOAT64 for x in used) else FLOAT32
        operations = sum(_operations(x, values) for x in steps)
        kernels.append(Kernel(stage, operations, sum(_nbytes(x, values) for x in used), dtype))
    return kernels


def scratch_of(stmt: Stmt, values: Values) -> list[tuple[str, int]]:
    """List the temporaries that pass from one kernel to another, with their bytes."""
    scopes = [x for x in parts_of(stmt) if isinstance(x, Allocate)]
    own = [(x.name, _nbytes(x, values)) for scope in scopes for x in scope.buffers if x.scope == "global"]
    return own + [x for scope in scopes for x in scratch_of(scope.body, values)]


def _nbytes(buffer: Buffer, values: Values) -> int:
    return math.prod(extent_at(n, values) for n in buffer.shape) * buffer.dtype.itemsize


def _operations(stmt: Stmt, values: Values) -> int:
    """Estimate the arithmetic on elements. A loop is taken at its middle, and one that data must ask for as skipped."""
    if isinstance(stmt, BufferStore):
        nodes = walk(stmt.value, lambda x: not x.reads)
        return sum(map(_cost, nodes))
    if isinstance(stmt, For):
        extent = extent_at(stmt.extent, values)
        return extent * _operations(stmt.body, {**values, stmt.loop_var: extent_at(stmt.min, values) + extent // 2})
    if isinstance(stmt, LetStmt) and stmt.var.dtype.is_integer:
        return _operations(stmt.body, {**values, stmt.var: extent_at(stmt.value, values)})
    if isinstance(stmt, IfThenElse) and stmt.condition.reads and any(isinstance(x, For) for x in statements(stmt)):
        return 0
    counts = [_operations(x, values) for x in stmt.bodies]
    return max(counts) if isinstance(stmt, IfThenElse) else sum(counts)


def _cost(node: Node) -> int:
    match node:
        case Call(_, "pow", (_, FloatImm(_, 2 | 3))):  # which is a product
            return 1
        case Call(dtype, name) if dtype.is_float:
            return _OPERATIONS.get(name, 1)
    return isinstance(node, Binary) and node.dtype.is_float


def seconds_of_stages(own: Pass, module: Module, device: Device) -> dict[str, float]:
    """Find each stage's time in the quickest of some runs of a pass. A GPU is waited for at each mark."""
    marks: list[tuple[str, float]] = []

    def note(stage: str) -> None:
        if device.kind != "cpu":
            device.sync()
        marks.append((stage, time.perf_counter()))

    runs, end = list[defaultdict[str, float]](), time.monotonic() + _SECONDS
    with listening(module.entry_func, note):
        while len(runs) < _LEAST_RUNS or (len(runs) < _MOST_RUNS and time.monotonic() < end):
            marks.clear()
            own.run()
            runs.append(defaultdict(float))
            for (stage, start), (_, stop) in pairwise(marks):
                runs[-1][stage] += stop - start
    return min(runs, key=lambda x: sum(x.values()))
