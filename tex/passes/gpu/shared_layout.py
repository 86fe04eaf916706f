"""Give each shared buffer its place. The host needs the total, and the kernel the offsets.

A = allocate([1024], "shared")            A = shared([1024]) at byte 0
B = allocate([1024], "shared")            B = shared([1024]) at byte 0
...A...                             =>    ...A...
...B...                                   barrier()
                                          ...B...

Buffers of constant size are arrays if they all fit. The rest lie in one block that is sized at the launch. So do all,
if some can take the place of others that the kernel is done with.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import combinations

from tex.dtype import INT64
from tex.tir.buffer import Buffer
from tex.tir.expr import Add, Expr, IntImm, Max, Mul, PlainDiv, cast, const, fold
from tex.tir.gpu.layouts import alignment_of
from tex.tir.queries.kernels import has_barrier, kernel_parts, map_kernels, steps_of
from tex.tir.queries.memory import buffers_read, buffers_written
from tex.tir.stmt import Allocate, Barrier, For, SharedMemory, Stmt, nest, parts_of, seq

_STATIC_BYTES = 48 << 10  # CUDA's limit for arrays declared with a size
_LEAST_SAVING = 1 << 10  # bytes; for less, plain arrays read better

Lifetimes = Mapping[Buffer, range]  # from the first step that uses each to the last


def lay_out_shared_memory(stmt: Stmt, has_pointers: bool) -> Stmt:
    def in_kernel(kernel: For) -> Stmt:
        loops, body = kernel_parts(kernel)
        if isinstance(body, Allocate) and body.buffers[0].scope == "shared":
            return nest(loops, _laid_out(body, has_pointers))
        return kernel

    return map_kernels(stmt, in_kernel)


def _laid_out(scope: Allocate, may_overlay: bool) -> SharedMemory:
    unit = max(map(alignment_of, scope.buffers))
    nbytes = {x: _bytes(x, size, unit) for x, size in zip(scope.buffers, scope.sizes, strict=True)}
    fixed = {x: n.value for x, n in nbytes.items() if isinstance(n, IntImm)}
    overlaid, body = _overlaid(fixed, scope.body) if may_overlay else ({}, scope.body)
    offsets: dict[Buffer, Expr] = {x: const(n, INT64) for x, n in overlaid.items()}
    static_bytes = 0
    dynamic_bytes: Expr = const(_end(overlaid, fixed), INT64)
    for x in (x for x in scope.buffers if x not in overlaid):
        if x in fixed and sum(fixed.values()) <= _STATIC_BYTES:
            static_bytes += fixed[x]
        else:
            offsets[x], dynamic_bytes = dynamic_bytes, fold(Add(dynamic_bytes, nbytes[x]))
    return SharedMemory(
        scope.buffers, scope.sizes, body, (*offsets,), (*offsets.values(),), static_bytes, dynamic_bytes
    )


def _overlaid(nbytes: Mapping[Buffer, int], body: Stmt) -> tuple[dict[Buffer, int], Stmt]:
    """Overlap the buffers if that saves memory, and put a barrier in `body` wherever a place changes hands."""
    if len(nbytes) < 2 or not has_barrier(body):
        return {}, body
    steps = steps_of(body)
    used = [buffers_read(step) | buffers_written(step) for step in steps]
    lives = {x: range(uses[0], uses[-1] + 1) for x in nbytes if (uses := [n for n, own in enumerate(used) if x in own])}
    offsets = _lowest_places(nbytes, lives)
    if _end(offsets, nbytes) + _LEAST_SAVING > sum(nbytes[x] for x in offsets):
        return {}, body
    waits: dict[int, Barrier] = {}
    for old, new in combinations(sorted(offsets, key=lambda x: lives[x].start), 2):
        overlap = offsets[old] < offsets[new] + nbytes[new] and offsets[new] < offsets[old] + nbytes[old]
        if overlap and not any(isinstance(x, Barrier) for x in steps[lives[old].stop : lives[new].start]):
            waits[lives[new].start] = Barrier((old,))
    return offsets, _with_waits(body, waits, 0) if waits else body


def _lowest_places(nbytes: Mapping[Buffer, int], lives: Lifetimes) -> dict[Buffer, int]:
    """Give each buffer, from the largest down, the lowest place that is free while it lives."""
    offsets: dict[Buffer, int] = {}
    for x in sorted(lives, key=lambda x: -nbytes[x]):
        alive = [y for y in offsets if lives[y].start < lives[x].stop and lives[x].start < lives[y].stop]
        offset = 0
        for y in sorted(alive, key=offsets.__getitem__):
            if offset + nbytes[x] > offsets[y]:
                offset = max(offset, offsets[y] + nbytes[y])
        offsets[x] = offset
    return offsets


def _end(offsets: Mapping[Buffer, int], nbytes: Mapping[Buffer, int]) -> int:
    return max((offset + nbytes[x] for x, offset in offsets.items()), default=0)


def _bytes(buffer: Buffer, size: Expr, unit: int) -> Expr:
    """Give a buffer's size, rounded up so that the next one is aligned too."""
    per_unit = unit // buffer.dtype.itemsize
    count = fold(Max(cast(size, INT64), const(1, INT64)))
    units = fold(PlainDiv(fold(Add(count, const(per_unit - 1, INT64))), const(per_unit, INT64)))
    return fold(Mul(units, const(unit, INT64)))


def _with_waits(body: Stmt, waits: dict[int, Barrier], place: int) -> Stmt:
    """Put each of `waits` before the step of its number. The first step of `body` has the number `place`."""
    parts: list[Stmt] = []
    for part in parts_of(body):
        if isinstance(part, Allocate):
            parts.append(part.replace(body=_with_waits(part.body, waits, place)))
        else:
            parts += [waits[place], part] if place in waits else [part]
        place += len(steps_of(part))
    return seq(parts)
