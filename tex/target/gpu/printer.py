"""The source of GPU kernels, in any dialect."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from tex.dtype import UINT8
from tex.errors import too_large
from tex.target.c.dialects import Dialect
from tex.target.c.helpers import Helpers
from tex.target.c.names import identifier
from tex.target.c.printer import indented, listed
from tex.target.gpu import copy_engine, ptx
from tex.target.gpu.warp_code import WarpPrinter, alignments
from tex.tir.buffer import Buffer
from tex.tir.expr import IntImm, ThreadVar, Var
from tex.tir.function import PrimFunc
from tex.tir.gpu.instructions import StartBox, TensorMap, WarpgroupMma
from tex.tir.gpu.layouts import alignment_of
from tex.tir.queries.kernels import has_barrier, kernel_parts, shared_memory_of
from tex.tir.queries.memory import buffers_written, foreign_loads
from tex.tir.stmt import Barrier, For, SharedMemory, Stmt, statements

_DEEPEST_BRACKETS = 256


def _exchanges_globally(body: Stmt) -> bool:
    """Whether threads may read global memory that others write."""
    written = {buffer for buffer in buffers_written(body) if buffer.scope == "global"}
    return any(load.buffer in written for load in foreign_loads(body))


def _products_read_what_threads_write(body: Stmt) -> bool:
    parts = statements(body)
    operands = {y.buffer for x in parts if isinstance(x, WarpgroupMma) for y in (x.left, x.right)}
    operands = {x for x in operands if x.scope == "shared"}
    return not operands <= {x.to.buffer for x in parts if isinstance(x, StartBox)}


class Standalone(NamedTuple):
    """What the source says of a kernel's launch, for a client that has no host code."""

    heading: Sequence[str] = ()  # comments above the kernel
    comments: Sequence[str] = ()  # the first lines of its body
    shared_bytes: int = 0  # unless 0, its dynamic shared memory is declared with this size, and a launch asks for none


class KernelPrinter(WarpPrinter):
    changing_indices: Sequence[Var] = ()  # the hardware's, which cannot be declared as constants
    _fences_global = False  # at every barrier, as one that was placed for shared memory spares a later one
    _publishes = False  # likewise: whether what threads write takes a fence, for products that read it by themselves

    def __init__(self, helpers: Helpers, standalone: Standalone | None = None, shared_alignment: int = 0) -> None:
        super().__init__(helpers)
        self.standalone, self.shared_alignment = standalone or Standalone(), shared_alignment

    def array(self, buffer: Buffer, size: int) -> str:
        aligned = self.dialect.aligned.format(self._alignments[buffer]) if buffer in self._alignments else ""
        return f"{aligned} {super().array(buffer, size)}".lstrip()

    def kernel(self, function: PrimFunc) -> Iterator[str]:
        assert isinstance(function.body, For)
        loops, body = kernel_parts(function.body)
        shared = shared_memory_of(function.body)
        self._alignments = alignments(body)
        self._publishes = _products_read_what_threads_write(body)
        self._fences_global = has_barrier(body) and _exchanges_globally(body)
        yield from self.header(function, loops, body, shared)
        yield from self.standalone.comments
        yield from indented([*self._indices(loops, body), *self.shared_buffers(shared), *self.statement(shared.body)])
        yield "}"

    def header(self, function: PrimFunc, loops: Sequence[For], body: Stmt, shared: SharedMemory) -> Iterator[str]:
        params = self.parameters(function, buffers_written(body))
        for n, x in enumerate(function.params):
            if isinstance(x, TensorMap):
                params[n] = f"const __grid_constant__ {copy_engine.tensor_map(self.helpers)} {self.names[x]}"
        if shared.dynamic and self.dialect.dynamic_shared_parameter and not self.standalone.shared_bytes:
            params.append(self.dialect.dynamic_shared_parameter)
        block = [loop.extent for loop in loops if loop.level == "threadIdx"]
        is_fixed = all(isinstance(extent, IntImm) for extent in block)
        bounds = self.dialect.launch_bounds.format(threads=math.prod(map(int, block))) if is_fixed else ""
        yield from listed(" ".join(filter(None, [self.dialect.kernel, bounds, f"{function.name}("])), params, ") {")

    def _indices(self, loops: list[For], body: Stmt) -> Iterator[str]:
        for loop in loops:
            if isinstance(var := loop.loop_var, ThreadVar) and var in body.variables:
                axis = var.tag[-1]
                value = self.dialect.index[var.level].format(axis=axis, number="xyz".index(axis))
                qualifier = "" if var in self.changing_indices else "const "
                yield f"{qualifier}int {self.names.declare(var, var.level[0] + axis)} = {value};"

    def shared_buffers(self, shared: SharedMemory) -> Iterator[str]:
        yield from (f"{self.dialect.shared} {self.array(buffer, size)};" for buffer, size in shared.static.items())
        if nbytes := self.standalone.shared_bytes:
            yield self.dialect.sized_shared_declaration.format(
                alignment=self.shared_alignment, bytes=nbytes, words=nbytes // 8
            )
        elif shared.dynamic and self.dialect.dynamic_shared_declaration:
            yield self.dialect.dynamic_shared_declaration.format(alignment=self.shared_alignment)
        space = self.dialect.pointer.get("shared", "")
        for buffer, offset in zip(shared.dynamic, shared.offsets, strict=True):
            lines, (offset,) = self.prepare(offset)
            pointer = f"{space}{self.type(buffer.dtype)} *"
            start = f"(({space}{self.type(UINT8)} *)tex_shared + {self.bare(offset).above(11)})"
            yield from lines
            yield f"{pointer}{self.names.declare(buffer, buffer.name)} = ({pointer}){start};"

    def statement(self, stmt: Stmt) -> Iterator[str]:
        if isinstance(stmt, Barrier):
            yield from [f"{ptx.publish(self.helpers)}();"] if self._publishes else []
            is_global = any(buffer.scope == "global" for buffer in stmt.buffers) or not stmt.buffers
            wait = self.dialect.global_barrier if is_global or self._fences_global else self.dialect.barrier
            yield from self.barrier(wait, ", ".join(identifier(buffer.name) for buffer in stmt.buffers))
        else:
            yield from super().statement(stmt)

    def barrier(self, wait: str, reason: str) -> Iterator[str]:
        yield f"{wait}  // for {reason}" if reason else wait


def kernel_source(
    kernels: Sequence[PrimFunc],
    dialect: Dialect,
    imported: Sequence[str],
    standalone: Mapping[str, Standalone],
    printer: type[KernelPrinter],
) -> str:
    helpers, functions = Helpers(dialect, imported), []
    dynamic = (x for kernel in kernels if isinstance(kernel.body, For) for x in shared_memory_of(kernel.body).dynamic)
    alignment = max(map(alignment_of, dynamic), default=0)  # all kernels declare the same array
    for kernel in kernels:
        own = printer(helpers, standalone.get(kernel.name), alignment)
        functions.append("\n".join([*own.standalone.heading, *own.kernel(kernel)]))
    depths = accumulate(1 if x == "(" else -1 for text in functions for x in re.findall("[()]", text))
    if max(depths, default=0) > _DEEPEST_BRACKETS:
        raise too_large(f"its choices nest more than {_DEEPEST_BRACKETS} brackets deep, too many for a GPU's compiler")
    return "\n\n".join(filter(None, ["\n".join(helpers.lines()), *functions])) + "\n"
