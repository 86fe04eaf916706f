"""Give each kernel the barriers that its stages need, and take them all from a block of one thread.

S[tx] = A[tx]                 S[tx] = A[tx]
B[tx] = S[7 - tx]     =>      barrier()
                              B[tx] = S[7 - tx]
"""

from __future__ import annotations

from collections.abc import Collection

from tex.schedule.gpu.barriers import BarrierPlacer
from tex.tir.buffer import Buffer
from tex.tir.expr import ONE, Expr
from tex.tir.queries.kernels import kernel_parts, map_kernels
from tex.tir.stmt import NOTHING, Barrier, For, Stmt, rewrite_statements


def insert_barriers(stmt: Stmt, unwatched: Collection[Buffer], unprotected: dict[Buffer, Expr]) -> Stmt:
    """Add barriers for all buffers but the `unwatched`, and note in `unprotected` where none can stand."""

    def in_kernel(kernel: For) -> Stmt:
        placer = BarrierPlacer(kernel, lambda x: x.scope != "local" and x not in unwatched)
        unprotected.update(placer.unprotected)
        return placer.kernel

    return map_kernels(stmt, in_kernel)


def drop_lone_barriers(stmt: Stmt) -> Stmt:
    """Remove the barriers of a block of one thread, which has nobody to wait for. PoCL can abort on them."""

    def in_kernel(kernel: For) -> Stmt:
        if any(loop.level == "threadIdx" and loop.extent is not ONE for loop in kernel_parts(kernel)[0]):
            return kernel
        return rewrite_statements(kernel, lambda x: NOTHING if isinstance(x, Barrier) else x)

    return map_kernels(stmt, in_kernel)
