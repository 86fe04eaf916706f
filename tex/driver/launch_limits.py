"""What the devices of a target allow a launch, and what the runtime must know of each kernel."""

from __future__ import annotations

from collections.abc import Sequence

from tex.base.chips import Chip
from tex.dtype import BFLOAT16, FLOAT32, FLOAT64, DType, as_dtype
from tex.errors import ScheduleError, TargetError
from tex.runtime.backends.cuda.compiler import arch_number
from tex.runtime.devices.backend import KernelInfo, Limits
from tex.runtime.devices.device_code import check_launch
from tex.target.gpu.warp_code import alignments
from tex.target.target import Target
from tex.tir.buffer import Buffer
from tex.tir.expr import Expr, IntImm, Var
from tex.tir.external import ExternCall
from tex.tir.function import PrimFunc
from tex.tir.gpu.instructions import StartBox, TensorMap, WarpgroupMma, WarpMma
from tex.tir.gpu.wmma import WmmaTiles
from tex.tir.node import find
from tex.tir.queries.kernels import has_barrier, result_of, shared_memory_of
from tex.tir.queries.memory import buffers_allocated
from tex.tir.stmt import For, Launch, Stmt, statements


def launch_limits(target: Target) -> Limits:
    """Give the limits that no device of a kind exceeds. A call checks its own device's, and the symbolic sizes."""
    if target.kind.device == "cuda":
        threads, depth, grid, shared = 1024, 64, (2**31 - 1, 65535, 65535), 227 << 10
    elif target.kind.device == "rocm":
        threads, depth, grid, shared = 1024, 1024, (2**31 - 1,) * 3, 160 << 10
    elif target.kind.device == "hlsl":
        threads, depth, grid, shared = 1024, 64, (65535,) * 3, 32 << 10
    else:
        threads, depth, grid, shared = 8192, 8192, (2**31 - 1,) * 3, 32 << 20
    threads = target.attrs.get("max_threads_per_block", threads)
    shared = target.attrs.get("max_shared_memory_per_block", shared)
    return Limits(threads, (threads, threads, depth), grid, shared, target.thread_warp_size)


def _chip(target: Target) -> Chip | None:
    return Chip.of(arch_number(target.arch.removeprefix("sm_"))) if target.arch else None


def sure_shared_bytes(target: Target) -> int:
    """Give the bytes of shared memory that a block has on every device that the target may mean."""
    usual = (
        chip.shared_bytes if (chip := _chip(target)) else (64 if target.kind.device in ("cuda", "rocm") else 32) << 10
    )
    return int(target.attrs.get("max_shared_memory_per_block", usual))


def has_background_copies(target: Target) -> bool:
    """Tell whether a device that the target may mean has them. On one that has not, they are done at once."""
    return target.kind.device == "cuda" and ((chip := _chip(target)) is None or chip.has_background_copies)


def has_copy_engine(target: Target) -> bool:
    return target.allows_copy_engine and ((chip := _chip(target)) is None or chip.has_copy_engine)


def warp_size(target: Target) -> int:
    """Give the hardware's warp size, which shuffles must suit whatever the options tell schedules."""
    return Target({"kind": target.kind.name} | ({"mcpu": target.mcpu} if target.mcpu else {})).thread_warp_size


def _shuffles(body: Stmt) -> bool:
    return body.calls_out and any(x.name.lstrip("_").startswith("shfl") for x in find(body, ExternCall))


def _instructions(kernel: Stmt, target: Target) -> tuple[str, ...]:
    """List the families of instructions that a kernel needs, and refuse those that the target lacks."""
    families: dict[str, None] = {}
    for tiles in (x for x in buffers_allocated(kernel) if isinstance(x, WmmaTiles)):
        _check_arch(target, tiles, tiles.dtype, 80 if tiles.dtype is BFLOAT16 else 72 if tiles.dtype.is_integer else 70)
    for x in (x for x in statements(kernel) if isinstance(x, WarpMma | WarpgroupMma)):
        sums, chip = x.sums.buffer, _chip(target)
        if target.kind.device != "cuda":
            what, fix = f"{sums.name} is computed on tensor cores, which only CUDA has", "schedule it for this target"
            raise TargetError(what, at=sums.span, fix=f'build for "cuda", or {fix}', kind="not-supported")
        if isinstance(x, WarpMma):
            dtype = as_dtype(x.types[0])
            _check_arch(target, sums, dtype, 80 if dtype in (BFLOAT16, FLOAT32) else 75)
        elif chip and "wgmma" not in chip.instructions:
            what, fix = f"{target.arch} has no wgmma for {sums.name}", 'build for sm_90, or use the instruction "mma"'
            raise ScheduleError(what, at=sums.span, fix=fix, kind="bad-fragment")
        families["mma" if isinstance(x, WarpMma) else "wgmma"] = None
    for tile in (x.to.buffer for x in statements(kernel) if isinstance(x, StartBox)):
        if not has_copy_engine(target):
            what, fix = (
                f"{target} has no copy engine to fill {tile.name}",
                "build for sm_90 or later, remove bulk_copy, or make an automatic schedule under this target",
            )
            raise ScheduleError(what, at=tile.span, fix=fix, kind="bad-box")
        families["tma"] = None
    return tuple(families)


def _check_arch(target: Target, sums: Buffer, dtype: DType, least: int) -> None:
    if (chip := _chip(target)) and chip.arch < least:
        what = f"{target.arch} has no tensor cores for the {dtype} of {sums.name}"
        raise ScheduleError(what, at=sums.span, fix=f"build for sm_{least} or later", kind="bad-fragment")


def _kind_of(param: Buffer | Var) -> str:
    return (
        "pointer" if isinstance(param, Buffer) else "tensor_map" if isinstance(param, TensorMap) else str(param.dtype)
    )


def describe_kernels(host: PrimFunc, kernels: Sequence[PrimFunc], target: Target) -> list[KernelInfo]:
    """Describe kernels for the runtime, and refuse a launch that is too large whatever the symbolic sizes."""
    launches = {stmt.function: stmt for stmt in statements(host.body) if isinstance(stmt, Launch)}
    infos = []
    for kernel in kernels:
        assert isinstance(kernel.body, For)
        shared, result = shared_memory_of(kernel.body), result_of(kernel.body)
        instructions = _instructions(kernel.body, target)
        aligned = {} if target.kind.device == "opencl" else alignments(kernel.body)
        info = KernelInfo(
            name=kernel.name,
            params=tuple(map(_kind_of, kernel.params)),
            has_barrier=has_barrier(kernel.body) or _shuffles(kernel.body) or bool(instructions),
            has_dynamic_shared=bool(shared.dynamic),
            static_shared_bytes=shared.static_bytes,
            stage=result.name,
            shared_buffers=tuple(buffer.name for buffer in (*shared.static, *shared.dynamic)),
            alignments=tuple(aligned.get(x, 1) if isinstance(x, Buffer) else 1 for x in kernel.params if aligned),
            needs_fp64=target.kind.device == "opencl" and any(x.dtype is FLOAT64 for x in find(kernel.body, Expr)),
            instructions=instructions,
        )
        least = [size.value if isinstance(size, IntImm) else 1 for size in launches[kernel.name].sizes]
        check_launch(info, least, launch_limits(target), target.kind.name, result.span, host.bound_at.get(result.name))
        infos.append(info)
    return infos
