"""Small products that show whether a family of instructions works on this machine's GPU, driver and compiler.

They run in a process of their own. So a fault or a hang spoils no context of the user's, and no CUDA graph captures
them. Each verdict is kept in the compile cache.
"""

from __future__ import annotations

import json
import threading
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from tex.autoschedule.common.plan import Plan
from tex.autoschedule.gpu.blocks import fetch_together, in_blocks
from tex.base.chips import WARP, Chip, Family
from tex.base.forks import open_in_child
from tex.base.worker import Worker, WorkerDied
from tex.driver.build import build
from tex.driver.source_cache import compiler_version
from tex.dtype import as_dtype
from tex.errors import DeviceError, TexError, warn
from tex.runtime.backends.cuda import compiler, libcuda
from tex.runtime.backends.cuda.devices import real_device
from tex.runtime.devices.device import cuda
from tex.runtime.ndarray import NDArray, empty
from tex.runtime.toolchain.cache import cached, found
from tex.schedule.tensor_cores import sums_of
from tex.te.declare import compute, placeholder, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.api.reduction import sum as total
from tex.tir.expr import Expr
from tex.tir.gpu.layouts import CHUNK_BYTES, ROW_BYTES

_ROWS, _COLUMNS, _TERMS = 136, 72, 400  # which leave a part of each last tile empty
_PATIENCE = 300  # seconds
_testing = open_in_child(threading.RLock())


Tested = Family | Literal["tma"]  # which is the copy engine


class _Case(NamedTuple):
    types: tuple[str, str]
    ends_in_k: tuple[bool, bool]
    tile: tuple[int, int]
    least_arch: int


_CASES = (
    _Case(("float16", "float16"), (True, False), (128, 128), 75),
    _Case(("float16", "float16"), (False, True), (64, 32), 75),
    _Case(("bfloat16", "bfloat16"), (True, True), (128, 64), 80),
    _Case(("uint8", "int8"), (True, True), (64, 64), 75),
    _Case(("float32", "float32"), (True, True), (64, 16), 80),
)


def works(family: Tested, chip: Chip) -> bool:
    """Tell whether schedules may use a family, and warn if not. With no such GPU here, nothing is tested."""
    if not (setup := _setup(chip)):
        return True
    with _testing:
        is_allowed, warning = _verdict(family, chip.arch, setup)
    if warning:
        warn(warning)
    return is_allowed


def known_failures(chip: Chip) -> tuple[str, ...]:
    """Name what the verdicts depend on, and the families that have failed so far. This runs no test."""
    setup = _setup(chip)
    entries = {x: found([x, *setup], ".json") for x in (*chip.instructions, "tma") if setup}
    return *setup, *(family for family, entry in entries.items() if entry and json.loads(entry.read_text()))


def _setup(chip: Chip) -> tuple[str, ...]:
    """Name the GPU, its driver, the compiler and tex; or nothing, if the chip's code cannot run here."""
    device = real_device(0) if chip.instructions else None
    if device is None or device.compute_version.replace(".", "") != str(chip.arch) or not compiler.available():
        return ()
    return device.name, str(chip.arch), str(libcuda.version()), compiler.find_compiler().name, compiler_version()


@cache
def _verdict(family: Tested, arch: int, setup: tuple[str, ...]) -> tuple[bool, str]:
    def write(path: Path) -> None:
        path.write_text(json.dumps(_tried(family, arch)))

    try:
        failure = json.loads(cached([family, *setup], ".json", write).read_text())
    except TexError as error:
        return True, f"the {family} instructions are used, though their self-test cannot run\n  why: {_brief(error)}"
    warning = (
        f"the {family} instructions failed their self-test on {setup[0]}, so schedules do without them\n"
        f"  why: {failure}\n"
        "  fix: update the driver and the CUDA compiler; `tex cache --clear` has the test run again"
    )
    return (False, warning) if failure else (True, "")


def _tried(family: Tested, arch: int) -> str:
    """Say what is wrong with a family, if anything is. This raises if plain cores fail too."""
    with closing(Worker()) as worker, suppress(DeviceError):
        plain = worker.call(_results, None, arch, timeout=_PATIENCE)
        try:
            return worker.call(_compared, family, arch, plain, timeout=_PATIENCE)
        except WorkerDied as error:
            return _brief(error)
    return _compared(family, arch, _results(None, arch))  # a GPU in exclusive mode admits no second process


def _compared(family: Tested, arch: int, plain: dict[_Case, np.ndarray]) -> str:
    try:
        wrong = [case for case, result in _results(family, arch).items() if not np.array_equal(result, plain[case])]
    except TexError as error:
        if error.kind == "out-of-memory":
            raise
        return _brief(error)
    return f"a product of {' and '.join(wrong[0].types)} differs from that of plain cores" if wrong else ""


def _brief(error: TexError) -> str:
    return ": ".join(filter(None, [error.what, error.why]))


def _results(family: Tested | None, arch: int) -> dict[_Case, np.ndarray]:
    """Run each case on small integers, whose sums are exact. With no family, it runs on plain cores."""
    products = {case: _product(case) for case in _CASES if case.least_arch <= arch}
    plan = Plan([out for *_, out in products.values()])
    for case, tensors in products.items():
        if family is None:
            _on_plain_cores(plan, tensors[-1])
        else:
            cores = Chip.of(arch).instructions[0] if family == "tma" else family
            _on_tensor_cores(plan, case, cores, family == "tma", *tensors)
    function = build(plan.schedule, [x for own in products.values() for x in own], f"cuda -arch=sm_{arch}", name="test")
    random = np.random.default_rng(0)

    def drawn(x: Tensor) -> NDArray:
        least = 0 if x.dtype.kind == "uint" else -3
        return empty(x.shape, x.dtype, cuda()).copyfrom(random.integers(least, 4, [*map(int, x.shape)]))

    arrays = {case: [*map(drawn, tensors)] for case, tensors in products.items()}
    function(*(x for own in arrays.values() for x in own))
    return {case: own[-1].numpy() for case, own in arrays.items()}


def _product(case: _Case) -> tuple[Tensor, Tensor, Tensor]:
    first, second = (1 if x else -1 for x in case.ends_in_k)
    a = placeholder((_ROWS, _TERMS)[::first], case.types[0], "A")
    b = placeholder((_COLUMNS, _TERMS)[::second], case.types[1], "B")
    k, sums = reduce_axis((0, _TERMS), "k"), sums_of(*map(as_dtype, case.types))

    def element(i: Expr, j: Expr) -> Expr:
        return total(a[(i, k)[::first]].astype(sums) * b[(j, k)[::second]].astype(sums), k)

    return a, b, compute((_ROWS, _COLUMNS), element, "product")


def _on_plain_cores(plan: Plan, out: Tensor) -> None:
    for axis, tag in zip(out.op.axis, ("blockIdx.x", "threadIdx.x"), strict=True):
        plan[out].bind(axis, tag)


def _on_tensor_cores(plan: Plan, case: _Case, family: Family, in_bulk: bool, a: Tensor, b: Tensor, out: Tensor) -> None:
    cache = plan.cache_write(out, "local")
    operands = [plan[plan.cache_read(x, "shared", [cache])] for x in (a, b)]
    i, j = plan[out].op.axis
    block, i, j = in_blocks(plan[out], [], i, j, *case.tile, rounds=2 if in_bulk else 1)
    sums, depth, warps = plan[cache], ROW_BYTES // a.dtype.itemsize, case.tile[0] // 16
    (rows, columns), (step, k) = sums.op.axis, sums.split(sums.op.reduce_axis[0], depth)
    sums.reorder(step, rows, columns, k)
    sums.mma(rows, columns, k, (*case.tile, depth), (warps, 1), family, tf32=True)
    sums.pipeline(step, 3 if family == "wgmma" else 2)
    sums.compute_at(out, block)
    plan[out].distribute(i, j, cache)
    for stage in operands:
        stage.compute_at(cache, step)
        if in_bulk:
            stage.bulk_copy()
        else:
            stage.swizzle()
            fetch_together(stage, CHUNK_BYTES // a.dtype.itemsize, {"threadIdx.x": warps * WARP})
