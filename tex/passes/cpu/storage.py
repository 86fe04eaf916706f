"""Keep small temporaries on the stack, and take the rest from the heap once, outside all loops.

for i in parallel(n):                for i in parallel(n):
    for j in range(n):                   T = allocate([n], "global")
        T = allocate([n])      =>        for j in range(n):
        ...                                  ...

Afterwards "local" means the stack and "global" the heap. Only an outermost parallel loop stays parallel.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tex.arith.poly import Poly
from tex.passes.common.context import change_loop_kind
from tex.tir.buffer import Buffer
from tex.tir.external import ArrayView
from tex.tir.node import find
from tex.tir.queries.memory import buffers_allocated, move_buffers, take_buffers
from tex.tir.stmt import Allocate, For, ForKind, Stmt, allocate, map_bodies, statements

_LARGEST_ON_STACK = 32 << 10
_STACK_BYTES = 128 << 10  # for all of them: the caller's thread may have little


def place_cpu_buffers(stmt: Stmt) -> Stmt:
    sizes = {buffer: _bytes(buffer) for buffer in buffers_allocated(stmt)}
    lent = {view.start.buffer for view in find(stmt, ArrayView)} if stmt.calls_out else ()  # Python may keep a view
    copies = Counter(buffer for x in statements(stmt) if isinstance(x, Allocate) for buffer in x.buffers)
    placed, room = {}, _STACK_BYTES
    for buffer in sorted(sizes, key=sizes.__getitem__):
        room -= sizes[buffer] * copies[buffer]  # which do not share their places
        on_stack = sizes[buffer] <= _LARGEST_ON_STACK and room >= 0 and buffer not in lent
        placed[buffer] = replace(buffer, scope="local" if on_stack else "global")
    return _hoisted(_per_thread(move_buffers(stmt, placed)))


def _bytes(buffer: Buffer) -> int:
    count = Poly.of(buffer.size).value
    return _STACK_BYTES if count is None else count * buffer.dtype.itemsize


def _per_thread(stmt: Stmt) -> Stmt:
    if isinstance(stmt, For) and stmt.kind is ForKind.PARALLEL:
        return stmt.replace(body=_hoisted(change_loop_kind(stmt.body, ForKind.PARALLEL, ForKind.SERIAL)))
    return map_bodies(stmt, _per_thread)


def _hoisted(stmt: Stmt) -> Stmt:
    heap, rest = take_buffers(stmt, lambda buffer: buffer.scope == "global")
    return allocate(heap, rest)
