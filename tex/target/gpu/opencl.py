"""Kernels in OpenCL: its wide copies, and what keeps PoCL from miscompiling them or from never finishing."""

from __future__ import annotations

from collections.abc import Iterator

from tex.dtype import DType
from tex.target.c.printer import call
from tex.target.gpu.printer import KernelPrinter
from tex.tir.expr import IntImm, Var
from tex.tir.function import PrimFunc
from tex.tir.queries.kernels import has_barrier, kernel_parts
from tex.tir.stmt import BufferStore, For, parts_of
from tex.tir.text import Text

# PoCL splits a kernel into regions at its barriers, but only after LLVM has optimized it. If LLVM has by then joined
# two tests of a thread index across a barrier, PoCL 3.1 aborts, hangs or computes nonsense. So each barrier is followed
# by an empty instruction that may have changed the indices. (-cl-opt-disable cures it too, but runs 12 times slower.)
_FORGET = """\
// Keeps PoCL from carrying what it knows of a thread index across a barrier, which it miscompiles.
#if defined(POCL_DEVICE_ADDRESS_BITS) && (defined(__x86_64__) || defined(__aarch64__))
#define tex_forget(index) __asm__ volatile("" : "+r"(index))
#else
#define tex_forget(index)
#endif"""


class OpenCLPrinter(KernelPrinter):
    _is_in_free_loop = False  # which has no barrier, and whose extent is not constant

    def kernel(self, function: PrimFunc) -> Iterator[str]:
        assert isinstance(function.body, For)
        loops, body = kernel_parts(function.body)
        used = [x.loop_var for x in loops if x.level == "threadIdx" and x.loop_var in body.variables]
        self.changing_indices = used if has_barrier(body) else ()
        return super().kernel(function)

    def copy(self, dtype: DType, count: int, to: str, source: str) -> Text:
        return call(f"vstore{count}", call(f"vload{count}", 0, source), 0, to)

    def barrier(self, wait: str, reason: str) -> Iterator[str]:
        yield from super().barrier(wait, reason)
        if self.changing_indices:
            yield " ".join(map(self._forget, self.changing_indices))

    def loop(self, loop: For) -> Iterator[str]:
        is_symbolic = bool(self.changing_indices) and not isinstance(loop.extent, IntImm)
        if is_symbolic and has_barrier(loop):
            # Where a barrier may be skipped, PoCL runs one thread ahead to see which way all go, and may then run it
            # again. Between two more barriers, all that it can repeat is the loop's test.
            yield from self.barrier(self.dialect.barrier, "PoCL")
            yield from super().loop(loop)
            yield from self.barrier(self.dialect.barrier, "PoCL")
        else:
            outside, self._is_in_free_loop = self._is_in_free_loop, self._is_in_free_loop or is_symbolic
            yield from super().loop(loop)
            self._is_in_free_loop = outside

    def loop_hint(self, loop: For) -> str:
        """Ask to unroll only plain stores. PoCL may never finish compiling unrolled loops or branches."""
        return super().loop_hint(loop) if all(isinstance(x, BufferStore) for x in parts_of(loop.body)) else ""

    def loop_opening(self, loop: For) -> list[str]:
        """Hide from PoCL that all threads run an inner loop of a symbolic loop alike.

        It would add barriers to that loop, and may then never end.
        """
        return [self._forget(loop.loop_var)] if self._is_in_free_loop and not self.loop_hint(loop) else []

    def _forget(self, var: Var) -> str:
        return f"{self.helpers.define('tex_forget', _FORGET)}({self.names[var]});"
