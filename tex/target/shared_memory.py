"""How a kernel's shared buffers are laid out. The host needs the total, and the kernel the offsets."""

from __future__ import annotations

from tex.dtype import INT64
from tex.tir.buffer import Buffer
from tex.tir.expr import Add, Expr, IntImm, Max, Mul, PlainDiv, cast, const, fold
from tex.tir.stmt import Allocate, Stmt

_STATIC_BYTES = 48 << 10  # CUDA's limit for arrays declared with a size
_ALIGNMENT = 16


class SharedLayout:
    """Buffers of constant size are arrays while those fit. The rest lie in one block that is sized at the launch."""

    def __init__(self, thread_body: Stmt) -> None:
        self.static: dict[Buffer, int] = {}  # to its number of elements
        self.dynamic: dict[Buffer, Expr] = {}  # to its offset in bytes
        self.static_bytes = 0
        self.dynamic_bytes: Expr = const(0, INT64)
        self.body = thread_body  # what remains to run
        if isinstance(thread_body, Allocate) and thread_body.buffers[0].scope == "shared":
            self.body = thread_body.body
            for buffer, size in zip(thread_body.buffers, thread_body.sizes, strict=True):
                self._place(buffer, size)

    def _place(self, buffer: Buffer, size: Expr) -> None:
        per_unit = _ALIGNMENT // buffer.dtype.itemsize
        count = fold(Max(cast(size, INT64), const(1, INT64)))
        units = fold(PlainDiv(fold(Add(count, const(per_unit - 1, INT64))), const(per_unit, INT64)))
        nbytes = fold(Mul(units, const(_ALIGNMENT, INT64)))
        if isinstance(nbytes, IntImm) and self.static_bytes + nbytes.value <= _STATIC_BYTES:
            self.static[buffer] = int(size)
            self.static_bytes += nbytes.value
        else:
            self.dynamic[buffer] = self.dynamic_bytes
            self.dynamic_bytes = fold(Add(self.dynamic_bytes, nbytes))
