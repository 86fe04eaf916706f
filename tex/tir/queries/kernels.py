"""GPU kernels within a statement. A kernel is an outermost loop over a hardware index."""

from __future__ import annotations

from collections.abc import Callable

from tex.dtype import INT64, UINT8
from tex.tir.buffer import Buffer
from tex.tir.expr import ThreadVar, const
from tex.tir.queries.memory import buffers_written
from tex.tir.stmt import Allocate, Barrier, For, SharedMemory, Stmt, map_bodies, parts_of, statements


def map_kernels(stmt: Stmt, f: Callable[[For], Stmt]) -> Stmt:
    return f(stmt) if isinstance(stmt, For) and stmt.is_hardware else map_bodies(stmt, lambda x: map_kernels(x, f))


def kernel_parts(kernel: For) -> tuple[list[For], Stmt]:
    """Return the hardware loops at the top of a kernel, and what each thread runs."""
    loops = [kernel]
    while isinstance(body := loops[-1].body, For) and body.is_hardware:
        loops.append(body)
    return loops, body


def shared_memory_of(kernel: For) -> SharedMemory:
    """Return the shared memory around what each thread runs, which is empty if the kernel shares nothing."""
    _, body = kernel_parts(kernel)
    return body if isinstance(body, SharedMemory) else SharedMemory((), (), body, (), (), 0, const(0, INT64))


def steps_of(body: Stmt) -> list[Stmt]:
    """List the statements that every thread runs once, in order."""
    return [x for part in parts_of(body) for x in (steps_of(part.body) if isinstance(part, Allocate) else [part])]


def result_of(stmt: Stmt) -> Buffer:
    """Find the buffer of a root stage, which is the last that its nest stores to."""
    results = [buffer for buffer in buffers_written(stmt) if buffer.scope == "global"]
    return results[-1] if results else Buffer("a kernel", UINT8, ())


def root_stages(body: Stmt) -> tuple[str, ...]:
    """Name the stages of a lowered function's outermost nests, and of its kernels."""
    kernels = (x for x in statements(body) if isinstance(x, For) and x.is_hardware)
    return tuple(dict.fromkeys(result_of(x).name for x in (*steps_of(body), *kernels)))


def hardware_loops(root: Stmt) -> list[For]:
    return [stmt for stmt in statements(root) if isinstance(stmt, For) and stmt.is_hardware]


def tag_of(threads: For) -> str:
    assert isinstance(threads.loop_var, ThreadVar)
    return threads.loop_var.tag


def has_barrier(root: Stmt) -> bool:
    return any(isinstance(stmt, Barrier) for stmt in statements(root))
