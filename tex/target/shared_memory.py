"""How a kernel's shared buffers are laid out. The host needs the total, and the kernel the offsets."""

from __future__ import annotations

from itertools import combinations

from tex.dtype import INT64
from tex.tir.buffer import Buffer
from tex.tir.expr import Add, Expr, IntImm, Max, Mul, PlainDiv, cast, const, fold
from tex.tir.stmt import Allocate, Barrier, Stmt, buffers_read, buffers_written, has_barrier, parts_of, seq
from tex.tir.warps import MATRIX_BYTES

_STATIC_BYTES = 48 << 10  # CUDA's limit for arrays declared with a size
_LEAST_SAVING = 1 << 10  # bytes; for less, plain arrays read better


class SharedLayout:
    """Buffers of constant size are arrays while those fit. The rest lie in one block that is sized at the launch.

    So do all, if some can take the place of others that the kernel is done with.
    """

    def __init__(self, thread_body: Stmt, has_pointers: bool = True) -> None:
        self.static: dict[Buffer, int] = {}  # to its number of elements
        self.dynamic: dict[Buffer, Expr] = {}  # to its offset in bytes
        self.static_bytes = 0
        self.dynamic_bytes: Expr = const(0, INT64)
        self.body = thread_body  # what remains to run
        if isinstance(thread_body, Allocate) and thread_body.buffers[0].scope == "shared":
            self.body = thread_body.body
            sizes = dict(zip(thread_body.buffers, thread_body.sizes, strict=True))
            reused = self._overlay(sizes) if has_pointers else ()
            for buffer in (buffer for buffer in sizes if buffer not in reused):
                self._place(buffer, sizes[buffer])

    def _place(self, buffer: Buffer, size: Expr) -> None:
        nbytes = _bytes(buffer, size)
        if isinstance(nbytes, IntImm) and self.static_bytes + nbytes.value <= _STATIC_BYTES:
            self.static[buffer] = int(size)
            self.static_bytes += nbytes.value
        else:
            self.dynamic[buffer] = self.dynamic_bytes
            self.dynamic_bytes = fold(Add(self.dynamic_bytes, nbytes))

    def _overlay(self, sizes: dict[Buffer, Expr]) -> list[Buffer]:
        """Give each buffer of constant size the lowest place that is free while it lives, if that saves memory."""
        nbytes = {x: n.value for x, size in sizes.items() if isinstance(n := _bytes(x, size), IntImm)}
        if len(nbytes) < 2 or not has_barrier(self.body):
            return []
        steps = _steps(self.body)
        used = [buffers_read(step) | buffers_written(step) for step in steps]
        uses = {x: places for x in nbytes if (places := [n for n, own in enumerate(used) if x in own])}
        offsets: dict[Buffer, int] = {}
        for x in sorted(uses, key=lambda x: -nbytes[x]):
            alive = [y for y in offsets if uses[y][0] <= uses[x][-1] and uses[x][0] <= uses[y][-1]]
            offsets[x] = 0
            for y in sorted(alive, key=offsets.__getitem__):
                offsets[x] = (
                    max(offsets[x], offsets[y] + nbytes[y]) if offsets[x] + nbytes[x] > offsets[y] else offsets[x]
                )
        total = max((offsets[x] + nbytes[x] for x in offsets), default=0)
        if total + _LEAST_SAVING > sum(map(nbytes.__getitem__, offsets)):
            return []
        waits: dict[int, Barrier] = {}
        for old, new in combinations(sorted(offsets, key=lambda x: uses[x][0]), 2):
            overlap = offsets[old] < offsets[new] + nbytes[new] and offsets[new] < offsets[old] + nbytes[old]
            if overlap and not any(isinstance(x, Barrier) for x in steps[uses[old][-1] : uses[new][0]]):
                waits[uses[new][0]] = Barrier((old,))
        self.body = _with_waits(self.body, waits, 0) if waits else self.body
        self.dynamic, self.dynamic_bytes = {x: const(n, INT64) for x, n in offsets.items()}, const(total, INT64)
        return list(offsets)


def _bytes(buffer: Buffer, size: Expr) -> Expr:
    """Rounded up, so that the next buffer is aligned for tensor cores."""
    per_unit = MATRIX_BYTES // buffer.dtype.itemsize
    count = fold(Max(cast(size, INT64), const(1, INT64)))
    units = fold(PlainDiv(fold(Add(count, const(per_unit - 1, INT64))), const(per_unit, INT64)))
    return fold(Mul(units, const(MATRIX_BYTES, INT64)))


def _steps(body: Stmt) -> list[Stmt]:
    """The statements that every thread runs once, in order."""
    return [x for part in parts_of(body) for x in (_steps(part.body) if isinstance(part, Allocate) else [part])]


def _with_waits(body: Stmt, waits: dict[int, Barrier], place: int) -> Stmt:
    """`waits` go before the steps of those numbers, of which `body` starts with `place`."""
    parts: list[Stmt] = []
    for part in parts_of(body):
        if isinstance(part, Allocate):
            parts.append(part.replace(body=_with_waits(part.body, waits, place)))
        else:
            parts += [waits[place], part] if place in waits else [part]
        place += len(_steps(part))
    return seq(parts)
