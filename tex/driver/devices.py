"""What a target asks of a program: threads on a GPU and none on a CPU, and launches within its limits."""

from __future__ import annotations

from collections.abc import Sequence

from tex.dtype import BFLOAT16, INT8, UINT8
from tex.errors import ExpressionError, ScheduleError
from tex.runtime.backend import KernelInfo, Limits
from tex.runtime.device_code import check_launch
from tex.target.target import Target
from tex.target.warp_code import alignments
from tex.tir.buffer import Buffer
from tex.tir.expr import BufferLoad, IntImm
from tex.tir.external import Address, ExternCall, PackedCall
from tex.tir.function import PrimFunc
from tex.tir.node import find
from tex.tir.scopes import free_names
from tex.tir.stmt import (
    NOTHING,
    Allocate,
    BufferStore,
    For,
    Launch,
    Stmt,
    buffers_allocated,
    buffers_written,
    hardware_loops,
    has_barrier,
    map_kernels,
    shared_memory_of,
    statements,
)
from tex.tir.warps import Fragments, uses_tensor_cores


def _result_of(stmt: Stmt) -> Buffer:
    """The buffer of a root stage, which is the last that its nest stores to."""
    results = [buffer for buffer in buffers_written(stmt) if buffer.scope == "global"]
    return results[-1] if results else Buffer("a kernel", UINT8, ())


def check_fits_target(function: PrimFunc, target: Target) -> None:
    _check_all_is_defined(function)
    if target.kind.device == "cpu":
        _check_nothing_is_bound(function.body, target)
    else:
        _check_roots_are_kernels(function.body, target)
        _check_kernels_call_only_their_own(function, target)


def _check_all_is_defined(function: PrimFunc) -> None:
    """Statements that users write, in an ir_builder or in a pass, can name anything."""
    defined = {*function.params, *function.sizes}
    for name in (name for name in free_names(function.body) if name not in defined):
        if isinstance(name, Buffer):
            fix = "use only the buffers in ins and outs, and those of ib.allocate inside their own block"
        else:
            fix = "add it to args; or if it belongs to a loop or a thread, use it only inside that block"
        what = f"{function.name} uses {name.name} where nothing defines it"
        raise ExpressionError(what, at=getattr(name, "span", None), fix=fix, kind="undefined-name")


def _check_nothing_is_bound(body: Stmt, target: Target) -> None:
    for loop in reversed(statements(body)):
        if isinstance(loop, For) and loop.is_hardware:
            raise ScheduleError(
                f"{_result_of(loop).name} is bound to {loop.loop_var.name}, but the target is {target.kind.name}",
                at=_result_of(loop).span,
                why="a CPU has no blocks or GPU threads",
                fix='build for "cuda" or "opencl", or use parallel instead of bind',
                kind="bound-on-cpu",
            )
    if uses_tensor_cores(body):
        raise ScheduleError(f"the program uses tensor cores, but the target is {target.kind.name}", kind="bound-on-cpu")
    if has_barrier(body):
        raise ScheduleError(
            f"the program has a barrier, but the target is {target.kind.name}",
            fix="remove it, or env_threads",
            kind="bound-on-cpu",
        )


def _check_roots_are_kernels(body: Stmt, target: Target) -> None:
    roots, written = body.buffers if isinstance(body, Allocate) else (), buffers_written(body)
    if buffer := next((x for x in roots if x.scope != "global" and x in written), None):
        raise ScheduleError(
            f"{buffer.name} is {buffer.scope}, but it is computed at the root",
            at=buffer.span,
            why=f"each root stage is a kernel of its own, and {buffer.scope} memory does not outlive a kernel",
            fix=f"call s[{buffer.name}].compute_at(s[reader], axis), with a loop of the stage that reads it",
            kind="wrong-scope",
        )
    host = map_kernels(body, lambda _: NOTHING)
    loads = [x for x in find(host, BufferLoad) if not isinstance(x, Address)]  # a pointer may be passed on
    touched = [x.buffer for x in find(host, BufferStore)] + [x.buffer for x in loads]
    if buffer := min(touched, key=lambda x: x.scope != "global", default=None):
        raise ScheduleError(
            f"{buffer.name} has no loop bound to a block or a thread, so it cannot run on {target.kind.name}",
            at=buffer.span,
            why="each root stage is a kernel of its own",
            fix=f'bind its loops, as in s[{buffer.name}].bind(axis, te.thread_axis("blockIdx.x")), '
            "or put it in its reader with compute_inline or compute_at; of a scan, bind the init and the update; "
            'in an ir_builder, touch memory only after scope_attr(..., "thread_extent", ...)',
            kind="unbound-stage",
        )


def _check_kernels_call_only_their_own(function: PrimFunc, target: Target) -> None:
    for kernel in (x for x in hardware_loops(function.body) if x.calls_out):
        for call in find(kernel, PackedCall):
            what = f"a kernel on {target.kind.name} cannot call the registered function {call.name}"
            raise ScheduleError(
                what, at=_result_of(kernel).span, fix="call it from a te.extern of its own, outside all threads"
            )


def launch_limits(target: Target) -> Limits:
    """What no device of this kind exceeds. A call checks its own device's limits, and the sizes that are symbolic."""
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


def sure_shared_bytes(target: Target) -> int:
    """What every device that the target may mean gives a block."""
    usual = {"cuda": 96 if target.arch and int(target.arch.strip("sm_af")) >= 80 else 64, "rocm": 64}
    return int(target.attrs.get("max_shared_memory_per_block", usual.get(target.kind.device, 32) << 10))


def _shuffles(body: Stmt) -> bool:
    return body.calls_out and any(x.name.lstrip("_").startswith("shfl") for x in find(body, ExternCall))


def _check_has_fragments(kernel: Stmt, target: Target) -> None:
    for x in (x for x in buffers_allocated(kernel) if isinstance(x, Fragments)):
        least = {BFLOAT16: 80, INT8: 72, UINT8: 72}.get(x.dtype, 70)
        if target.arch and int(target.arch.strip("sm_af")) < least:
            what = f"{target.arch} has no tensor cores for the {x.dtype} of {x.name}"
            raise ScheduleError(what, at=x.span, fix=f"build for sm_{least} or later", kind="bad-fragment")


def describe_kernels(host: PrimFunc, kernels: Sequence[PrimFunc], target: Target) -> list[KernelInfo]:
    """What the runtime must know of them. A launch that is too large whatever the symbolic sizes is refused now."""
    launches = {stmt.function: stmt for stmt in statements(host.body) if isinstance(stmt, Launch)}
    infos = []
    for kernel in kernels:
        assert isinstance(kernel.body, For)
        shared, result = shared_memory_of(kernel.body), _result_of(kernel.body)
        _check_has_fragments(kernel.body, target)
        aligned = {} if target.kind.device == "opencl" else alignments(kernel.body)
        info = KernelInfo(
            name=kernel.name,
            params=tuple("pointer" if isinstance(x, Buffer) else str(x.dtype) for x in kernel.params),
            has_barrier=has_barrier(kernel.body) or _shuffles(kernel.body),
            has_dynamic_shared=bool(shared.dynamic),
            static_shared_bytes=shared.static_bytes,
            stage=result.name,
            shared_buffers=tuple(buffer.name for buffer in (*shared.static, *shared.dynamic)),
            alignments=tuple(aligned.get(x, 1) if isinstance(x, Buffer) else 1 for x in kernel.params if aligned),
        )
        least = [size.value if isinstance(size, IntImm) else 1 for size in launches[kernel.name].sizes]
        check_launch(info, least, launch_limits(target), target.kind.name, result.span)
        infos.append(info)
    return infos
