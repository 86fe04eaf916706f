"""Move each GPU kernel, and each parallel loop, into a function of its own.

for bx in blocks(n):            launch(f_kernel, [n, 1, 1, 1, 1, 1, 0])(B)
    B[bx] = 0             =>    def f_kernel(B):
                                    for bx in blocks(n): B[bx] = 0
"""

from __future__ import annotations

from dataclasses import replace

from tex.dtype import INT64
from tex.target.shared_memory import SharedLayout
from tex.tir.axis import BLOCK_TAGS, THREAD_TAGS
from tex.tir.buffer import Buffer
from tex.tir.expr import ONE, Expr, Sub, ThreadVar, Var
from tex.tir.function import PrimFunc
from tex.tir.node import find
from tex.tir.stmt import (
    Allocate,
    For,
    ForKind,
    Launch,
    LetStmt,
    Stmt,
    buffers_allocated,
    buffers_read,
    buffers_written,
    kernel_parts,
    map_bodies,
    statements,
)


def outline_launches(function: PrimFunc) -> tuple[PrimFunc, list[PrimFunc]]:
    """What remains for the host, and the functions that it launches."""
    outlined: list[PrimFunc] = []

    def visit(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, For) or not (stmt.is_hardware or stmt.kind is ForKind.PARALLEL):
            return map_bodies(stmt, visit)
        share = () if stmt.is_hardware else (Var("begin", INT64), Var("end", INT64))
        body = _task(stmt, *share) if share else stmt
        sizes = (stmt.extent,) if share else _launch_sizes(stmt)
        used = _free(body, function, share)
        name = f"{function.name}_{'kernel' if stmt.is_hardware else 'task'}{f'_{len(outlined)}' * bool(outlined)}"
        outlined.append(replace(function, name=name, params=used + share, body=body))
        return Launch(name, used, sizes)

    return function.with_body(visit(function.body)), outlined


def _launch_sizes(kernel: For) -> tuple[Expr, ...]:
    loops, body = kernel_parts(kernel)
    extents = {loop.loop_var.tag: loop.extent for loop in loops if isinstance(loop.loop_var, ThreadVar)}
    return *(extents.get(tag, ONE) for tag in BLOCK_TAGS + THREAD_TAGS), SharedLayout(body).dynamic_bytes


def _task(loop: For, begin: Var, end: Var) -> Stmt:
    """One thread's share of the loop. Its heap memory is taken once for the whole share."""
    share = For(loop.loop_var, begin, Sub(end, begin), ForKind.SERIAL, loop.body)
    if isinstance(loop.body, Allocate) and loop.body.buffers[0].scope == "global":
        return loop.body.replace(body=share.replace(body=loop.body.body))
    return share


def _free(body: Stmt, parent: PrimFunc, bound: tuple[Var, ...]) -> tuple[Buffer | Var, ...]:
    """What `body` uses and does not define: the parent's parameters in their order, then its temporaries."""
    defined = {x.loop_var if isinstance(x, For) else x.var for x in statements(body) if isinstance(x, For | LetStmt)}
    defined |= {*bound, *buffers_allocated(body)}  # type: ignore[arg-type]
    used: list[Buffer | Var] = [*(buffers_read(body) | buffers_written(body)), *find(body, Var)]
    places = {param: place for place, param in enumerate(parent.params)}
    return tuple(
        sorted((x for x in used if x not in defined), key=lambda x: (isinstance(x, Var), places.get(x, len(places))))
    )
