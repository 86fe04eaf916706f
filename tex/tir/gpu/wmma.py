"""TVM's four intrinsics for tensor cores, which work on tiles whose layout only NVIDIA's compiler knows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tex.dtype import HANDLE, INT32
from tex.errors import ExpressionError
from tex.tir.buffer import Buffer
from tex.tir.expr import Expr, Index, IntImm, StringImm, convert
from tex.tir.external import Address, ExternCall
from tex.tir.indices import as_index
from tex.tir.node import Node, find

MATRIX_LANES = 32  # the threads that hold a fragment together
MATRIX_BYTES = 32  # of which the address of a matrix in memory must be a multiple


class MatrixCall(ExternCall):
    """One of TVM's four intrinsics for tensor cores, with its name and its arguments. A whole warp makes it."""


@dataclass(frozen=True, eq=False, repr=False)
class WmmaTiles(Buffer):
    """A local array of tiles, each of which is spread over the registers of a warp."""

    use: str = ""  # "matrix_a", "matrix_b" or "accumulator"
    sizes: tuple[int, ...] = ()  # m, n and k of the product
    layout: str = ""  # of the memory that an operand is loaded from


def uses_tensor_cores(root: Node | None) -> bool:
    return root is not None and root.calls_out and bool(find(root, MatrixCall))


def _fragment(start: Any, index: Any) -> tuple[Expr, ...]:
    return _pointer(start, "the fragments"), Index(INT32, as_index(index, "the index of a fragment"))


def _pointer(x: Any, what: str, access: str | None = None) -> Address:
    if not isinstance(x, Address):
        fix = 'give buffer.data for fragments, and buffer.access_ptr("r") or ("w") for memory'
        raise ExpressionError(f"{what} must be a pointer into a buffer, not {x!r}", fix=fix, kind="wrong-type")
    return x if access is None else x.replace(access=access)


def _sizes(*sizes: Any) -> tuple[Expr, ...]:
    known = tuple(as_index(size, "the size of a fragment") for size in sizes)
    if not all(isinstance(size, IntImm) for size in known):
        raise ExpressionError(
            f"the sizes of a fragment must be constants, not {known}",
            fix="pass numbers, such as 16, 16, 16",
            kind="bad-shape",
        )
    return known


def _memory(pointer: Any, stride: Any, layout: Any, access: str) -> tuple[Expr, ...]:
    if (order := getattr(layout, "value", layout)) not in ("row_major", "col_major"):
        raise ExpressionError(
            f'a layout is "row_major" or "col_major", not {layout!r}',
            fix="pass the one in which the matrix is stored",
            kind="unknown-name",
        )
    return _pointer(pointer, "the matrix", access), Index(INT32, as_index(stride, "a stride")), StringImm(order)


def tvm_load_matrix_sync(fragment: Any, m: Any, n: Any, k: Any, index: Any, ptr: Any, stride: Any, layout: Any) -> Expr:
    """Fill fragment `index` from a matrix in global or shared memory, whose rows or columns are `stride` apart."""
    args = *_fragment(fragment, index), *_sizes(m, n, k), *_memory(ptr, stride, layout, "r")
    return MatrixCall(HANDLE, "tvm_load_matrix_sync", args)


def tvm_store_matrix_sync(
    fragment: Any, m: Any, n: Any, k: Any, index: Any, ptr: Any, stride: Any, layout: Any
) -> Expr:
    args = *_fragment(fragment, index), *_sizes(m, n, k), *_memory(ptr, stride, layout, "w")
    return MatrixCall(HANDLE, "tvm_store_matrix_sync", args)


def tvm_fill_fragment(fragment: Any, m: Any, n: Any, k: Any, index: Any, value: Any) -> Expr:
    start, place = _fragment(fragment, index)
    element = convert(value).astype(_pointer(start, "the fragments").buffer.dtype)
    return MatrixCall(HANDLE, "tvm_fill_fragment", (start, place, *_sizes(m, n, k), element))


def tvm_mma_sync(d: Any, d_index: Any, a: Any, a_index: Any, b: Any, b_index: Any, c: Any, c_index: Any) -> Expr:
    """Multiply two fragments and add a third: d = a b + c."""
    args = *_fragment(d, d_index), *_fragment(a, a_index), *_fragment(b, b_index), *_fragment(c, c_index)
    return MatrixCall(HANDLE, "tvm_mma_sync", args)


MATRIX_INTRINSICS: dict[str, Any] = {
    f.__name__: f for f in (tvm_load_matrix_sync, tvm_store_matrix_sync, tvm_fill_fragment, tvm_mma_sync)
}
