"""The source of GPU kernels, in any dialect."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tex.dtype import UINT8
from tex.target.dialects import Dialect
from tex.target.helpers import Helpers
from tex.target.printer import Printer, indented, listed
from tex.target.shared_memory import SharedLayout
from tex.tir.expr import IntImm, ThreadVar
from tex.tir.function import PrimFunc
from tex.tir.stmt import Barrier, BufferStore, For, ForKind, Stmt, buffers_written, kernel_parts, parts_of


def kernel_source(kernels: Sequence[PrimFunc], dialect: Dialect) -> str:
    helpers = Helpers(dialect)
    functions = ["\n".join(_KernelPrinter(helpers).kernel(kernel)) for kernel in kernels]
    return "\n\n".join(filter(None, ["\n".join(helpers.lines()), *functions])) + "\n"


def _is_straight(body: Stmt) -> bool:
    return all(isinstance(part, BufferStore) for part in parts_of(body))


class _KernelPrinter(Printer):
    def kernel(self, function: PrimFunc) -> Iterator[str]:
        assert isinstance(function.body, For)
        loops, body = kernel_parts(function.body)
        shared = SharedLayout(body)
        params = self.parameters(function, buffers_written(body))
        if shared.dynamic and self.dialect.dynamic_shared_parameter:
            params.append(self.dialect.dynamic_shared_parameter)
        block = [loop.extent for loop in loops if loop.level == "threadIdx"]
        is_fixed = all(isinstance(extent, IntImm) for extent in block)
        bounds = self.dialect.launch_bounds.format(threads=math.prod(map(int, block))) if is_fixed else ""
        yield from listed(" ".join(filter(None, [self.dialect.kernel, bounds, f"{function.name}("])), params, ") {")
        yield from indented([*self._indices(loops, body), *self._shared_buffers(shared), *self.statement(shared.body)])
        yield "}"

    def _indices(self, loops: list[For], body: Stmt) -> Iterator[str]:
        for loop in loops:
            if isinstance(var := loop.loop_var, ThreadVar) and var in body.variables:
                axis = var.tag[-1]
                value = self.dialect.index[var.level].format(axis=axis, number="xyz".index(axis))
                yield f"const int {self.names.declare(var, var.level[0] + axis)} = {value};"

    def _shared_buffers(self, shared: SharedLayout) -> Iterator[str]:
        yield from (f"{self.dialect.shared} {self.array(buffer, size)};" for buffer, size in shared.static.items())
        if shared.dynamic and self.dialect.dynamic_shared_declaration:
            yield self.dialect.dynamic_shared_declaration
        space = self.dialect.pointer.get("shared", "")
        for buffer, offset in shared.dynamic.items():
            lines, (offset,) = self.prepare(offset)
            pointer = f"{space}{self.type(buffer.dtype)} *"
            start = f"(({space}{self.type(UINT8)} *)tex_shared + {self.bare(offset).above(11)})"
            yield from lines
            yield f"{pointer}{self.names.declare(buffer, buffer.name)} = ({pointer}){start};"

    def statement(self, stmt: Stmt) -> Iterator[str]:
        if isinstance(stmt, Barrier):
            is_global = any(buffer.scope == "global" for buffer in stmt.buffers)
            wait = self.dialect.global_barrier if is_global else self.dialect.barrier
            yield f"{wait}  // for {', '.join(self.names[buffer] for buffer in stmt.buffers)}"
        elif isinstance(stmt, For) and not self.dialect.unrolls_nests and not _is_straight(stmt.body):
            yield from super().statement(stmt.replace(kind=ForKind.SERIAL))
        else:
            yield from super().statement(stmt)
