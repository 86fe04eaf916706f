"""Products by cuBLAS and convolutions by cuDNN, as the packed functions that `contrib.cublas` and `cudnn` call.

Both work in float32 arithmetic with TF32 off, or in float64, and run on the stream of the call.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

from tex.base.forks import open_in_child
from tex.errors import ArgumentError, DeviceError, Kind, TexError
from tex.runtime.backends.cuda.graphs import outside_capture
from tex.runtime.backends.cuda.toolkits import fitting_extra
from tex.runtime.devices.backend import Backend
from tex.runtime.devices.device import cuda
from tex.runtime.devices.workspace import workspace
from tex.runtime.ndarray import NDArray, lend_to_library

_VERSIONS = {"cublas": (13, 12), "cudnn": (9, 8)}
_PACKAGES = {
    "cuda": {"cublas": "nvidia-cublas", "cudnn": "nvidia-cudnn-cu13"},
    "cuda12": {"cublas": "nvidia-cublas-cu12", "cudnn": "nvidia-cudnn-cu12"},
}
_STATUS_NAMERS = {"cublas": "cublasGetStatusName", "cudnn": "cudnnGetErrorString"}
_FAILED_ALLOCATIONS = {"cublas": (3,), "cudnn": (2, 4003, 4004)}  # statuses; the last two are those of cuDNN 9
# For each dtype: cudaDataType and cublasComputeType; cudnnDataType of the arrays and of the sums.
_CUBLAS_TYPES = {"float32": (0, 68), "float64": (1, 70), "float16": (2, 68), "bfloat16": (14, 68)}
_CUDNN_TYPES = {"float32": (0, 0), "float64": (1, 1), "float16": (2, 0)}
_NCHW, _CROSS_CORRELATION, _TENSOR_OP_MATH, _FMA_MATH, _ANY_ALGORITHM = 0, 1, 1, 3, -1
_IMPLICIT_GEMM = 0  # the algorithm of convolution that needs no scratch memory
_NO_NARROW_REDUCTIONS = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
_using = open_in_child(threading.Lock())  # a handle holds its stream


class _Algorithm(ctypes.Structure):
    """A cudnnConvolutionFwdAlgoPerf_t."""

    _fields_ = (("algo", c_int), ("status", c_int), ("time", ctypes.c_float), ("memory", c_size_t), ("rest", c_int * 5))


def _candidates(name: str) -> Iterator[str]:
    if chosen := os.environ.get(f"TEX_{name.upper()}"):
        yield chosen
        return
    is_reversed = name == "cublas" and fitting_extra() == "cuda12"
    for file in (f"lib{name}.so.{version}" for version in _VERSIONS[name][:: -1 if is_reversed else 1]):
        yield file
        yield from (str(x) for folder in sys.path for x in Path(folder).glob(f"nvidia/*/lib/{file}"))


@cache
def _library(name: str) -> Any:
    for path in _candidates(name):
        with suppress(OSError):
            return ctypes.CDLL(path)
    fix = f"pip install {_PACKAGES[fitting_extra()][name]}, or give its path in TEX_{name.upper()}"
    raise DeviceError(f"lib{name} was not found", fix=fix)


def what_is_missing(name: str) -> str:
    """Say why a library cannot be used, if it cannot."""
    try:
        _library(name)
    except TexError as error:
        return f"{error.what} ({error.fix})"
    return "" if cuda().exist and not cuda().emulated else "it needs a real GPU"


def _call(name: str, function: str, *args: object) -> None:
    if status := getattr(_library(name), name + function)(*args):
        name_of = _library(name)[_STATUS_NAMERS[name]]
        name_of.restype = c_char_p
        kind: Kind | None = "out-of-memory" if status in _FAILED_ALLOCATIONS[name] else None
        raise DeviceError(
            f"{name}{function} failed with {name_of(status).decode()}",
            fix=f"try smaller shapes, or leave {name} out of -libs",
            kind=kind,
        )


@cache
def _handle(name: str, backend: Backend) -> c_void_p:
    """Create a library's handle in the context that is current. It is kept for good."""
    with outside_capture():
        _call(name, "Create_v2" if name == "cublas" else "Create", byref(handle := c_void_p()))
    if name == "cublas":
        _call(name, "SetMathMode", handle, _NO_NARROW_REDUCTIONS)
    return handle


def _run(name: str, arrays: tuple[NDArray, ...], types: dict[str, tuple[int, int]], work: Any) -> None:
    backend: Any = arrays[0]._backend
    if not all(x.device.kind == "cuda" for x in arrays) or backend.emulated:
        raise DeviceError(f"{name} works on the arrays of a real GPU", fix=f"leave -libs={name} out")
    if len({x.dtype for x in arrays}) > 1 or arrays[0].dtype not in types or max(max(x.shape) for x in arrays) >> 31:
        raise ArgumentError(
            f"{name} needs one of {', '.join(types)} throughout, and extents below 2³¹",
            fix="convert the arrays, or let tex generate the kernel",
        )
    if not all(x._view.is_contiguous for x in arrays):
        raise ArgumentError(f"{name} needs contiguous arrays", fix="pass contiguous copies")
    stream = lend_to_library(arrays)

    def in_context() -> None:
        handle = _handle(name, backend)
        _call(name, "SetStream_v2" if name == "cublas" else "SetStream", handle, c_void_p(stream))
        number = ctypes.c_double if arrays[0].dtype == "float64" else ctypes.c_float
        work(handle, byref(number(1)), byref(number(0)), *(c_void_p(x._view.address) for x in arrays))

    if 0 not in arrays[-1].shape:
        with _using:
            backend.use_stream(stream)
            backend.call(f"call {name}", in_context)


def matmul(a: NDArray, b: NDArray, c: NDArray, transa: bool = False, transb: bool = False) -> None:
    """Multiply matrices with cuBLAS, which takes them by columns, and so is asked for the transposed product."""
    (m, k), (depth, n) = a.shape[:: -1 if transa else 1], b.shape[:: -1 if transb else 1]
    if (k, c.shape) != (depth, (m, n)):
        raise ArgumentError(
            f"cublas cannot multiply shapes {a.shape} and {b.shape} into {c.shape}",
            fix="check transa and transb, and the shapes of the arrays",
        )

    def work(handle: c_void_p, one: Any, zero: Any, x: c_void_p, y: c_void_p, z: c_void_p) -> None:
        kind, arithmetic = _CUBLAS_TYPES[c.dtype]
        operands = y, kind, max(b.shape[1], 1), x, kind, max(a.shape[1], 1)
        shape = int(transb), int(transa), n, m, k
        _call("cublas", "GemmEx", handle, *shape, one, *operands, zero, z, kind, n, arithmetic, _ANY_ALGORITHM)

    _run("cublas", (a, b, c), _CUBLAS_TYPES, work)


def conv2d(x: NDArray, w: NDArray, y: NDArray, groups: int, *steps: int) -> None:
    """Convolve in NCHW with cuDNN. `steps` are the padding, the stride and the dilation, each down and across."""
    backend = y.device.backend

    def work(handle: c_void_p, one: Any, zero: Any, image: c_void_p, weights: c_void_p, result: c_void_p) -> None:
        (kind, sums), call = _CUDNN_TYPES[y.dtype], partial(_call, "cudnn")
        with ExitStack() as cleanup:

            def described(what: str, setter: str, *args: int) -> c_void_p:
                call(f"Create{what}Descriptor", byref(descriptor := c_void_p()))
                cleanup.callback(call, f"Destroy{what}Descriptor", descriptor)
                call(f"Set{what}{setter}Descriptor", descriptor, *args)
                return descriptor

            source, target = (described("Tensor", "4d", _NCHW, kind, *array.shape) for array in (x, y))
            filters = described("Filter", "4d", kind, _NCHW, *w.shape)
            how = described("Convolution", "2d", *steps, _CROSS_CORRELATION, sums)
            call("SetConvolutionGroupCount", how, groups)
            call("SetConvolutionMathType", how, _TENSOR_OP_MATH if y.dtype == "float16" else _FMA_MATH)
            problem = handle, source, filters, how, target
            found, count, size = (_Algorithm * 8)(), c_int(), c_size_t()
            call("GetConvolutionForwardAlgorithm_v7", *problem, len(found), byref(count), found)

            def scratch_for(algorithm: int) -> c_void_p:
                call("GetConvolutionForwardWorkspaceSize", *problem, algorithm, byref(size))
                scratch = backend.capture_of([backend.stream]) or workspace(backend, backend.stream)
                return c_void_p(cleanup.enter_context(scratch.lent(size.value)))

            # The ranking is a guess: an algorithm may not suit this type of math, or want more memory than is free.
            for algorithm in (each.algo for each in found[: count.value] if not each.status):
                with suppress(DeviceError):
                    scratch = scratch_for(algorithm)
                    break
            else:
                scratch = scratch_for(algorithm := _IMPLICIT_GEMM)
            operands = source, image, filters, weights, how, algorithm, scratch, size
            call("ConvolutionForward", handle, one, *operands, zero, target, result)

    _run("cudnn", (x, w, y), _CUDNN_TYPES, work)
