"""Declare shared memory at the top of each kernel, and move local arrays that cannot be arrays to global memory.

for tx in threads(32):                 L = allocate([n, 32], "global")
    L = allocate([n], "local")   =>    for tx in threads(32):
    L[i] = ...                             L[i, tx] = ...

A thread's own arrays need a constant and modest size. The thread index comes last, so that accesses coalesce.
"""

from __future__ import annotations

from dataclasses import replace

from tex.arith.poly import Poly
from tex.passes.gpu.wmma import fragment_arrays
from tex.tir.buffer import Buffer
from tex.tir.expr import LT, ONE, ZERO, Expr, Max
from tex.tir.queries.conditions import conjoin
from tex.tir.queries.kernels import kernel_parts, map_kernels
from tex.tir.queries.memory import buffers_allocated, buffers_exposed, move_buffers, take_buffers
from tex.tir.stmt import For, Stmt, allocate, guard, nest

_LOCAL_BYTES = 4 << 10  # in one thread; OpenCL on a CPU keeps those of a whole block on one stack


def place_gpu_buffers(stmt: Stmt) -> Stmt:
    workspace, rest = take_buffers(map_kernels(stmt, _placed), lambda buffer: buffer.scope == "global")
    return allocate(workspace, rest)


def _placed(kernel: For) -> Stmt:
    loops, body = kernel_parts(kernel)
    threads, counts = tuple(loop.loop_var for loop in loops), tuple(Max(loop.extent, ONE) for loop in loops)
    spilled, room, exposed = {}, _LOCAL_BYTES, buffers_exposed(body)

    def per_thread(buffer: Buffer, own: tuple[Expr, ...], more: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return more + own if buffer in exposed else own + more

    fragments = fragment_arrays(body)  # which a warp holds together
    for buffer in (x for x in buffers_allocated(body) if x.scope != "shared" and x not in fragments):
        count = Poly.of(buffer.size).value
        if count is not None and count * buffer.dtype.itemsize <= room:
            room -= count * buffer.dtype.itemsize
        else:
            spilled[buffer] = replace(buffer, shape=per_thread(buffer, buffer.shape, counts), scope="global")
    body = move_buffers(body, spilled, lambda buffer, indices: per_thread(buffer, indices, threads))
    placed = nest(loops, allocate(*take_buffers(body, lambda buffer: buffer.scope == "shared")))
    # The host works out the shared sizes and the inner extents. They may divide by what is 0 in an empty launch.
    return guard(conjoin(LT(ZERO, loop.extent) for loop in loops), placed)
