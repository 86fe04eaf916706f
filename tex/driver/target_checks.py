"""What a target asks of a program: threads on a GPU, and none on a CPU."""

from __future__ import annotations

from tex.errors import ExpressionError, ScheduleError, stage_in_code
from tex.target.target import Target
from tex.tir.buffer import Buffer
from tex.tir.expr import BufferLoad
from tex.tir.external import Address, PackedCall
from tex.tir.function import PrimFunc
from tex.tir.gpu.wmma import uses_tensor_cores
from tex.tir.node import find
from tex.tir.queries.kernels import hardware_loops, has_barrier, map_kernels, result_of, tag_of
from tex.tir.queries.memory import buffers_written, free_names
from tex.tir.stmt import NOTHING, Allocate, BufferStore, For, Stmt, statements


def check_fits_target(function: PrimFunc, target: Target) -> None:
    _check_all_is_defined(function)
    if target.kind.device == "cpu":
        _check_nothing_is_bound(function)
    else:
        _check_roots_are_kernels(function.body, target)
        _check_kernels_call_only_their_own(function, target)


def _check_all_is_defined(function: PrimFunc) -> None:
    """Refuse a name that nothing defines. Statements from an ir_builder or a user's pass can name anything."""
    defined = {*function.params, *function.sizes}
    if (name := next((x for x in free_names(function.body) if x not in defined), None)) is not None:
        if isinstance(name, Buffer):
            fix = "use only the buffers in ins and outs, and those of ib.allocate inside their own block"
        else:
            fix = "add it to args; or if it belongs to a loop or a thread, use it only inside that block"
        what = f"{function.name} uses {name.name} where nothing defines it"
        raise ExpressionError(what, at=getattr(name, "span", None), fix=fix, kind="undefined-name")


def _check_nothing_is_bound(function: PrimFunc) -> None:
    body = function.body
    for loop in reversed(statements(body)):
        if isinstance(loop, For) and loop.is_hardware:
            result = result_of(loop)
            raise ScheduleError(
                f"{result.name} is bound to {loop.loop_var.name}, but it is built for the CPU",
                at=function.bound_at.get(result.name, {}).get(tag_of(loop), result.span),
                why="the CPU, which is the target unless another is given, has no blocks or GPU threads",
                fix='build for "cuda" or "opencl", or use parallel instead of bind',
                kind="bound-on-cpu",
            )
    if uses_tensor_cores(body):
        raise ScheduleError(
            "the program uses tensor cores, but it is built for the CPU",
            fix='build it for "cuda"',
            kind="bound-on-cpu",
        )
    if has_barrier(body):
        what = "the program has a barrier, but it is built for the CPU"
        raise ScheduleError(what, fix="remove it, or env_threads", kind="bound-on-cpu")


def _check_roots_are_kernels(body: Stmt, target: Target) -> None:
    roots, written = body.buffers if isinstance(body, Allocate) else (), buffers_written(body)
    if buffer := next((x for x in roots if x.scope != "global" and x in written), None):
        raise ScheduleError(
            f"{buffer.name} is {buffer.scope}, but it is computed at the root",
            at=buffer.span,
            why=f"each root stage is a kernel of its own, and {buffer.scope} memory does not outlive a kernel",
            fix=f"call {stage_in_code(buffer.name)}.compute_at(s[reader], axis), with a loop of a stage that reads it",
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
            fix=f'bind its loops, as in {stage_in_code(buffer.name)}.bind(axis, te.thread_axis("blockIdx.x")), '
            "or put it in its reader with compute_inline or compute_at; of a scan, bind the init and the update; "
            'in an ir_builder, touch memory only after scope_attr(..., "thread_extent", ...)',
            kind="unbound-stage",
        )


def _check_kernels_call_only_their_own(function: PrimFunc, target: Target) -> None:
    for kernel in hardware_loops(function.body):
        if kernel.calls_out and (calls := find(kernel, PackedCall)):
            what = f"a kernel on {target.kind.name} cannot call the registered function {calls[0].name}"
            fix = "call it from a te.extern of its own, outside all threads"
            raise ScheduleError(what, at=result_of(kernel).span, fix=fix)
