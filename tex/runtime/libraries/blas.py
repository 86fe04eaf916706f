"""Matrix products by a real BLAS, as the packed functions that `contrib.cblas` calls."""

from __future__ import annotations

import ctypes
import ctypes.util
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from tex.base.forks import forks_postponed
from tex.errors import ArgumentError, ToolchainError
from tex.runtime.ndarray import NDArray

_ROW_MAJOR, _AS_IS, _TRANSPOSED = 101, 111, 112
_KINDS = {"float32": ("s", ctypes.c_float), "float64": ("d", ctypes.c_double)}
# How builds spell a name, and their integers. A suffix marks those of 64 bits.
_SPELLINGS = (
    ("cblas_{}gemm", ctypes.c_int32),
    ("scipy_cblas_{}gemm", ctypes.c_int32),
    ("cblas_{}gemm64_", ctypes.c_int64),
    ("scipy_cblas_{}gemm64_", ctypes.c_int64),
)

Matrix = np.ndarray


def matmul(
    a: NDArray, b: NDArray, c: NDArray, transa: bool = False, transb: bool = False, alpha: float = 1, beta: float = 0
) -> None:
    """Compute c = alpha * a @ b + beta * c, where `a` and `b` may be given transposed."""
    x, y, z = _operands(2, (a, b, c), transa, transb)
    _gemm(x, y, z, alpha, beta)


def batch_matmul(
    a: NDArray, b: NDArray, c: NDArray, transa: bool = False, transb: bool = False, alpha: float = 1, beta: float = 0
) -> None:
    """Multiply matrices along a first dimension, in which an operand's extent may be 1."""
    x, y, z = _operands(3, (a, b, c), transa, transb)
    for n in range(len(z)):
        _gemm(x[n % len(x)], y[n % len(y)], z[n], alpha, beta)


def _operands(ndim: int, arrays: tuple[NDArray, ...], transa: bool, transb: bool) -> tuple[Matrix, Matrix, Matrix]:
    if not all(isinstance(x, NDArray) and x.device.kind == "cpu" for x in arrays):
        raise ArgumentError("cblas works on tex arrays that are on the CPU", fix='build for "llvm"')
    a, b, c = map(np.asarray, arrays)
    if a.dtype.name not in _KINDS or not a.dtype == b.dtype == c.dtype:
        raise ArgumentError(
            f"cblas needs float32 or float64 throughout, not {a.dtype}, {b.dtype} and {c.dtype}",
            fix="convert all three to one of those",
        )
    what = f"cblas cannot multiply shapes {a.shape} and {b.shape} into {c.shape}"
    if not a.ndim == b.ndim == c.ndim == ndim:
        raise ArgumentError(
            what,
            why=f"each must have {ndim} dimensions",
            fix="use matmul for two dimensions, and batch_matmul for three",
        )
    a, b = a.swapaxes(-1, -2) if transa else a, b.swapaxes(-1, -2) if transb else b
    batches_fit = all(x.shape[:-2] in (c.shape[:-2], (1,)) for x in (a, b))
    if not batches_fit or (a.shape[-2], a.shape[-1], b.shape[-1]) != (c.shape[-2], b.shape[-2], c.shape[-1]):
        raise ArgumentError(
            what,
            why=f"transa is {bool(transa)} and transb is {bool(transb)}",
            fix="check transa and transb, and the shapes of the arrays",
        )
    if not c.flags.writeable:
        raise ArgumentError("cblas cannot write to a read-only array", fix="pass a writable array for the result")
    return a, b, c


def _gemm(a: Matrix, b: Matrix, c: Matrix, alpha: float, beta: float) -> None:
    gemm, most = _routine(c.dtype.name)
    if max(*a.shape, *b.shape) > most:
        raise ArgumentError(
            f"this BLAS takes extents of at most {most}, not shapes {a.shape} and {b.shape}",
            fix="multiply it in parts, or use topi.matmul without -libs",
        )
    if not a.size or not b.size:
        c[...] = beta * c if beta else 0
        return
    result = c.copy() if np.may_share_memory(c, a) or np.may_share_memory(c, b) else np.ascontiguousarray(c)
    (m, k), n, (order_a, a), (order_b, b) = a.shape, b.shape[1], _row_major(a), _row_major(b)
    operands = a.ctypes.data, a.shape[1], b.ctypes.data, b.shape[1]
    with forks_postponed():  # OpenBLAS stops its threads for a fork, even in the middle of a product
        gemm(_ROW_MAJOR, order_a, order_b, m, n, k, alpha, *operands, beta, result.ctypes.data, n)
    if result is not c:
        c[...] = result


def _row_major(x: Matrix) -> tuple[int, Matrix]:
    return (_TRANSPOSED, x.T) if x.flags.f_contiguous else (_AS_IS, np.ascontiguousarray(x))


@cache
def _routine(dtype: str) -> tuple[Callable[..., None], int]:
    """Find gemm for this type, and the largest extent that it takes."""
    letter, real = _KINDS[dtype]
    for path in _libraries():
        for spelling, integer in _SPELLINGS:
            with suppress(OSError, AttributeError):
                gemm, matrix = getattr(ctypes.CDLL(path), spelling.format(letter)), [ctypes.c_void_p, integer]
                gemm.argtypes = [*[ctypes.c_int] * 3, *[integer] * 3, real, *matrix, *matrix, real, *matrix]
                gemm.restype = None
                return gemm, (1 << 8 * ctypes.sizeof(integer) - 1) - 1
    chosen = os.environ.get("TEX_BLAS")
    raise ToolchainError(
        f"TEX_BLAS names {chosen}, which is no library with cblas_{letter}gemm" if chosen else "no BLAS was found",
        fix="install one (`apt install libopenblas0`) or NumPy's own wheel, or give a library's path in TEX_BLAS",
        kind="missing-compiler",
    )


def _libraries() -> Iterator[str]:
    """Yield the libraries to try. NumPy's comes first: it is loaded, and its threads will not fight with another's."""
    if chosen := os.environ.get("TEX_BLAS"):
        yield chosen
        return
    package = Path(np.__file__).parent
    for folder in (package.with_name("numpy.libs"), package / ".dylibs"):
        yield from map(str, sorted(folder.glob("*openblas*")))
    yield from filter(
        None, map(ctypes.util.find_library, ("openblas", "mkl_rt", "blis", "cblas", "blas", "Accelerate"))
    )
