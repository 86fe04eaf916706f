"""Move each GPU kernel, and each parallel loop, into a function of its own.

for bx in blocks(n):            launch(f_kernel, [n, 1, 1, 1, 1, 1, 0])(B)
    B[bx] = 0             =>    def f_kernel(B):
                                    for bx in blocks(n): B[bx] = 0

A C compiler's time grows faster than a function's length, so the large nests of a very long one move out too. So does
a tile of sums with a long loop: among other loops and an epilogue's constants, GCC may keep the sums on the stack.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial

from tex.dtype import HANDLE, INT64
from tex.passes.common.context import variables_defined
from tex.target.c.names import identifier
from tex.tir.axis import BLOCK_TAGS, THREAD_TAGS
from tex.tir.buffer import Buffer
from tex.tir.expr import ONE, Compare, Expr, Sub, ThreadVar, Var
from tex.tir.function import PrimFunc
from tex.tir.node import find
from tex.tir.queries.kernels import kernel_parts, shared_memory_of
from tex.tir.queries.memory import buffers_allocated, buffers_read, buffers_written, count_stores
from tex.tir.stmt import Allocate, BufferStore, For, ForKind, Launch, Stmt, Transpose, map_bodies, statements

_LONGEST = 160  # stores
_LEAST_SUMS, _LEAST_UPDATES = 8, 1024  # of a tile's vectors, which repay a call


def outline_launches(function: PrimFunc) -> tuple[PrimFunc, list[PrimFunc]]:
    """Split a function into what remains for the host, and the functions that it launches."""
    outlined: list[PrimFunc] = []
    numbers = Counter[str]()

    def moved(body: Stmt, kind: str, share: tuple[Var, ...], sizes: tuple[Expr, ...]) -> Launch:
        used = _free(body, function, share)
        stages = [x.name for x in buffers_written(body) if x.name in function.marked] if kind == "kernel" else []
        stem = "_".join([function.name, *map(identifier, stages[-1:]), kind])
        name = f"{stem}_{numbers[stem]}" if numbers[stem] else stem
        numbers[stem] += 1
        body = body if kind == "kernel" else map_bodies(body, partial(visit, is_long=_is_long(body)))
        outlined.append(replace(function, name=name, params=used + share, body=body))
        return Launch(name, used, sizes)

    def visit(stmt: Stmt, is_long: bool) -> Stmt:
        if isinstance(stmt, For) and stmt.is_hardware:
            return moved(stmt, "kernel", (), _launch_sizes(stmt))
        if isinstance(stmt, For) and stmt.kind is ForKind.PARALLEL:
            share = Var("begin", INT64), Var("end", INT64)
            return moved(_task(stmt, *share), "task", share, (stmt.extent,))
        if is_long and isinstance(stmt, For) and _can_stand_alone(stmt, function):
            return moved(stmt, "part", (), ())
        if isinstance(stmt, Allocate) and _is_long_tile(stmt) and _can_stand_alone(stmt, function):
            return moved(stmt, "tile", (), ())
        return map_bodies(stmt, partial(visit, is_long=is_long))

    return function.with_body(visit(function.body, _is_long(function.body))), outlined


def _length(stmt: Stmt) -> int:
    return sum(map(_stores, statements(stmt)))


def _stores(stmt: Stmt) -> int:
    if isinstance(stmt, Transpose):
        return stmt.square.dtype.lanes * (stmt.square.dtype.lanes.bit_length() - 1)
    return int(isinstance(stmt, BufferStore))


def _is_long(body: Stmt) -> bool:
    return _length(body) > _LONGEST or sum(isinstance(x, For) for x in statements(body)) > _LONGEST // 4


def _is_long_tile(scope: Allocate) -> bool:
    """Whether `scope` is a tile of sums with a long loop and no tests, which the C compiler could move further out."""
    sizes = zip(scope.buffers, scope.sizes, strict=True)
    sums = sum(int(size) for x, size in sizes if x.dtype.lanes > 1 and x.scope == "local")
    inside = statements(scope.body)
    if sums < _LEAST_SUMS or count_stores(scope.body) < _LEAST_UPDATES or any(isinstance(x, Allocate) for x in inside):
        return False
    return not any(find(x.body, Compare) for x in inside if isinstance(x, For))


def _can_stand_alone(loop: For | Allocate, function: PrimFunc) -> bool:
    """Whether a nest repays a call, cannot fail, and shares no registers with what is around it."""
    inside = statements(loop.body)
    loops = [x for x in inside if isinstance(x, For)]
    if not loops or loop.calls_out or any(x.is_hardware or x.kind is ForKind.PARALLEL for x in loops):
        return False
    takes_heap = any(x.scope == "global" for x in buffers_allocated(loop))
    return not takes_heap and all(x.dtype.lanes == 1 and x.dtype is not HANDLE for x in _free(loop, function, ()))


def _launch_sizes(kernel: For) -> tuple[Expr, ...]:
    loops, _ = kernel_parts(kernel)
    extents = {loop.loop_var.tag: loop.extent for loop in loops if isinstance(loop.loop_var, ThreadVar)}
    return *(extents.get(tag, ONE) for tag in BLOCK_TAGS + THREAD_TAGS), shared_memory_of(kernel).dynamic_bytes


def _task(loop: For, begin: Var, end: Var) -> Stmt:
    """Make one thread's share of a parallel loop. Its heap memory is taken once for the whole share."""
    share = For(loop.loop_var, begin, Sub(end, begin), ForKind.SERIAL, loop.body)
    if isinstance(loop.body, Allocate) and loop.body.buffers[0].scope == "global":
        return loop.body.replace(body=share.replace(body=loop.body.body))
    return share


def _free(body: Stmt, parent: PrimFunc, bound: tuple[Var, ...]) -> tuple[Buffer | Var, ...]:
    """List what `body` uses and does not define: the parent's parameters in their order, then its temporaries."""
    defined = {*variables_defined(body), *bound, *buffers_allocated(body)}
    used: list[Buffer | Var] = [*(buffers_read(body) | buffers_written(body)), *find(body, Var)]
    places = {param: place for place, param in enumerate(parent.params)}
    free = (x for x in used if x not in defined)
    return tuple(sorted(free, key=lambda x: (isinstance(x, Var), places.get(x, len(places)))))
