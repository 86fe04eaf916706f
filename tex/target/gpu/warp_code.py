"""The text of copies, warp shuffles, and products on tensor cores."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tex.dtype import BFLOAT16, FLOAT16, FLOAT32, INT32, DType
from tex.errors import TargetError
from tex.target.c.helpers import short_name
from tex.target.c.printer import Printer, call
from tex.target.gpu import copy_engine, ptx
from tex.tir.buffer import Buffer
from tex.tir.expr import TRUE, Expr, StringImm
from tex.tir.external import Address
from tex.tir.gpu.instructions import (
    BeginProducts,
    CloseMbarriers,
    Commit,
    Copy,
    DeviceFunction,
    ExpectBytes,
    LoadMatrices,
    OpenMbarriers,
    StartBox,
    StartCopy,
    Wait,
    WaitForBoxes,
    WarpgroupMma,
    WarpMma,
    WarpShuffle,
)
from tex.tir.gpu.layouts import SWIZZLE_BYTES, Swizzled
from tex.tir.gpu.wmma import MATRIX_BYTES, MatrixCall, WmmaTiles
from tex.tir.node import walk
from tex.tir.queries.memory import buffers_allocated
from tex.tir.stmt import Instruction, Stmt
from tex.tir.text import Text

_ANY_ALIGNMENT = """\
#ifdef TEX_UNALIGNED  // as in a second build, for arrays that do not start at a multiple of 16 bytes
for (int i = 0; i < {count}; ++i) to[i] = from[i];
#else
*({vector} *)to = *(const {vector} *)from;
#endif"""


def _vector_type(dtype: DType, count: int) -> str:
    words = dtype.itemsize * count // 4
    if words == 1:
        return "half2" if dtype is FLOAT16 else "unsigned"
    return f"{ {FLOAT32: 'float', INT32: 'int'}.get(dtype, 'uint') }{words}"


class WarpPrinter(Printer):
    def array(self, buffer: Buffer, size: int) -> str:
        if not isinstance(buffer, WmmaTiles):
            return super().array(buffer, size)
        layout = [f"nvcuda::wmma::{buffer.layout}"] if buffer.layout else []
        parts = [f"nvcuda::wmma::{buffer.use}", *map(str, buffer.sizes), self._matrix_type(buffer), *layout]
        return f"nvcuda::wmma::fragment<{', '.join(parts)}> {self.names.declare(buffer, buffer.name)}[{size}]"

    def spell(self, x: Expr) -> Text:
        match x:
            case WarpShuffle(_, name, args):
                return Text(self.dialect.shuffle.format(name, ", ".join(self.bare(arg).text for arg in args)))
            case DeviceFunction(_, name, args):
                return call(ptx.device_function(self.helpers, name), *map(self.bare, args))
            case MatrixCall(_, name, (Address() as fragment, *others)):
                return call(
                    f"nvcuda::wmma::{name.removeprefix('tvm_')}", *self._matrix_arguments(name, fragment, others)
                )
        return super().spell(x)

    def _element(self, pointer: Address) -> str:
        return f"{self.names[pointer.buffer]}[{self.bare(pointer.indices[0])}]"

    def statement(self, stmt: Stmt) -> Iterator[str]:
        if not isinstance(stmt, Instruction):
            yield from super().statement(stmt)
            return
        lines, parts = self.prepare(*(x for x in stmt.children if isinstance(x, Expr)))
        yield from lines
        yield from (f"{text};" for text in self._calls(stmt.with_children(parts)))

    def _calls(self, stmt: Instruction) -> Iterator[Text]:
        helpers, pointers = self.helpers, [f"&{self._element(x)}" for x in stmt.children if isinstance(x, Address)]
        match stmt:
            case StartCopy(to, _, count, valid):
                name = ptx.start_copy(helpers, to.buffer.dtype, count, self._wide_copy(to.buffer.dtype, count))
                yield call(name, *pointers, self.bare(valid))
            case Copy(to, _, count):
                yield self.copy(to.buffer.dtype, count, *pointers)
            case OpenMbarriers(_, count):
                yield call(copy_engine.open_mbarriers(helpers), *pointers, count)
            case ExpectBytes(_, nbytes):
                yield call(copy_engine.expect_bytes(helpers), *pointers, nbytes)
            case StartBox(to, tensor, corner):
                name = copy_engine.start_box(helpers, to.buffer.dtype, tensor.box)
                yield call(name, pointers[0], *map(self.bare, (tensor, *corner)), pointers[1])
            case WaitForBoxes(_, parity):
                yield call(copy_engine.wait_for_boxes(helpers), *pointers, self.bare(parity))
            case CloseMbarriers(_, count):
                yield call(copy_engine.close_mbarriers(helpers), *pointers, count)
            case Commit(queue):
                yield call(ptx.commit(helpers, queue))
            case Wait(queue, pending, sums):
                yield call(ptx.wait(helpers, queue, pending))
                yield from map(self._pin, () if pending else sums)
            case BeginProducts(sums):
                yield from map(self._pin, sums)
                yield call(ptx.begin_products(helpers))
            case LoadMatrices(_, _, transposes):
                yield call(ptx.load_matrices(helpers, transposes), *pointers)
            case WarpMma(own, _, _, types):
                yield call(ptx.warp_mma(helpers, own.buffer.dtype, types), *pointers)
            case WarpgroupMma():
                yield self._warpgroup_mma(stmt, *pointers)

    def _warpgroup_mma(self, mma: WarpgroupMma, sums: str, left: str, right: str) -> Text:
        is_held, descriptor = mma.left.buffer.scope == "local", ptx.descriptor(self.helpers)
        dtypes = [x.buffer.dtype for x in (mma.sums, mma.right if is_held else mma.left, mma.right)]
        transposed = None if is_held else bool(mma.left_panel_bytes), bool(mma.right_panel_bytes)
        adds = [] if mma.adds is TRUE else [self.bare(mma.adds)]
        name = ptx.warpgroup_mma(self.helpers, dtypes, mma.columns, transposed, bool(adds))
        first = left if is_held else call(descriptor, left, mma.left_panel_bytes)
        return call(name, sums, first, call(descriptor, right, mma.right_panel_bytes), *adds)

    def _pin(self, sums: Address) -> Text:
        count = math.prod(map(int, sums.buffer.shape))
        return call(ptx.pin(self.helpers, sums.buffer.dtype, count), self.names[sums.buffer])

    def copy(self, dtype: DType, count: int, to: str, source: str) -> Text:
        return call(self._wide_copy(dtype, count), to, source)

    def _wide_copy(self, dtype: DType, count: int) -> str:
        element = self.type(dtype)
        body = _ANY_ALIGNMENT.format(count=count, vector=_vector_type(dtype, count)) if count > 1 else "*to = *from;"
        params = f"{element} *to, const {element} *from"
        return self.helpers.function("void", f"copy{count}_{short_name(dtype)}", params, body)

    def _matrix_type(self, buffer: Buffer) -> str:
        if not self.dialect.has_tensor_cores:
            what = f"{buffer.name} is computed on tensor cores, which only CUDA has"
            raise TargetError(what, at=buffer.span, fix='build for "cuda", or do not tensorize', kind="not-supported")
        self.helpers.require("#include <mma.h>")
        if buffer.dtype is BFLOAT16:
            self.helpers.require("#include <cuda_bf16.h>")
        return "__nv_bfloat16" if buffer.dtype is BFLOAT16 else self.type(buffer.dtype)

    def _matrix_arguments(self, name: str, fragment: Address, others: list[Expr]) -> list[object]:
        match others:
            case [Address() as matrix, stride, StringImm(layout)]:
                const, array = "const " if matrix.access == "r" else "", fragment.buffer
                cast = f"({const}{self._matrix_type(array)} *)" if array.dtype is BFLOAT16 else ""
                pair = [self._element(fragment), f"{cast}&{self._element(matrix)}"]
                order = [f"nvcuda::wmma::mem_{layout}"] if isinstance(array, WmmaTiles) and not array.layout else []
                return [*(pair if const else pair[::-1]), self.bare(stride), *order]
        return [self._element(x) if isinstance(x, Address) else self.text(x) for x in (fragment, *others)]


def alignments(body: Stmt) -> dict[Buffer, int]:
    """Find the buffers that must start at a multiple of some bytes, for the sake of wide copies and tensor cores."""
    needs: dict[Buffer, int] = {x: SWIZZLE_BYTES for x in buffers_allocated(body) if isinstance(x, Swizzled)}
    for x in (x for x in walk(body, lambda x: not x.calls_out) if isinstance(x, Copy | LoadMatrices | MatrixCall)):
        places = [x.row] if isinstance(x, LoadMatrices) else x.children
        for buffer in (y.buffer for y in places if isinstance(y, Address) and not isinstance(y.buffer, WmmaTiles)):
            nbytes = x.count * buffer.dtype.itemsize if isinstance(x, Copy) else MATRIX_BYTES
            needs[buffer] = max(nbytes, needs.get(buffer, 0))
    return needs
