"""Users' functions of C or CUDA with MindSpore's interface, as the packed function "tex.aot".

int Symbol(int nparam, void **params, int *ndims, int64_t **shapes, const char **dtypes, void *stream, void *extra);
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from tex.errors import DeviceError, OperatorError, ToolchainError
from tex.runtime.backends.cuda.whole_files import load_cuda_file
from tex.runtime.call.callbacks import take_error
from tex.runtime.call.library import allow_stops, can_interrupt, ffi, may_take_locks, native, private_copy
from tex.runtime.devices.device import cpu, cuda
from tex.runtime.devices.views import MOST_DIMENSIONS
from tex.runtime.files import read, read_text
from tex.runtime.ndarray import NDArray, array, empty, lend_to_library
from tex.runtime.toolchain.binaries import is_truncated
from tex.runtime.toolchain.linking import Language, find_compiler
from tex.runtime.toolchain.manifest import digest

_LANGUAGES: dict[str, Language] = {".c": "c", ".cc": "c++", ".cpp": "c++"}
_SIGNS_OF_CUDA = re.compile(rb"__cudaRegisterFatBinary|\.nv_fatbin|lib(cudart|cuda|cublas|cudnn)\.so")
_HOOKS = ("Init", "InferShape", "InferType")
_NO_HOOKS = "do that work in the function itself, and give out_shape and out_dtype"
_PARAMETERS = c_int, POINTER(c_void_p), POINTER(c_int), POINTER(POINTER(c_int64)), POINTER(c_char_p), c_void_p, c_void_p

_opened: set[Path] = set()


def version_of(path: Path) -> str:
    """Make a digest that changes with a file; and if that is source, with all else that the compiler reads."""
    return digest(Path(_compiled(path)._name).name if _is_source(path) else read(path))[:16]


def uses_cuda(path: Path) -> bool:
    return path.suffix == ".cu" or (not _is_source(path) and bool(_SIGNS_OF_CUDA.search(read(path))))


def _is_source(path: Path) -> bool:
    return path.suffix in (*_LANGUAGES, ".cu")


def find_function(path: str, version: str, symbol: str) -> Any:
    """Load a user's function. `version` tells a file from what was there before."""
    return _function(path, version, symbol, path.endswith(".cu") and cuda().emulated)


@cache
def _function(path: str, version: str, symbol: str, is_emulated: bool) -> Any:
    library = _library(Path(path), version, is_emulated)
    if "\0" in symbol or not _exports(library, symbol):
        fix = 'in C++ and CUDA it must be extern "C", and it must not be static'
        raise OperatorError(f"{path} has no function {symbol}", fix=fix, kind="unknown-name")
    if hook := next((symbol + x for x in _HOOKS if _exports(library, symbol + x)), None):
        why = "a hook takes an AotExtra, which is a C++ class of MindSpore's"
        raise OperatorError(f"{path} exports the hook {hook}", why=why, fix=_NO_HOOKS, kind="not-supported")
    function = ctypes.CFUNCTYPE(c_int, *_PARAMETERS)((symbol, library))
    if can_interrupt() and not may_take_locks(read(Path(library._name if _is_source(Path(path)) else path))):
        allow_stops(ctypes.cast(function, c_void_p).value or 0)
    return function


def _exports(library: ctypes.CDLL, symbol: str) -> bool:
    try:
        return bool(library[symbol])
    except AttributeError:
        return False


@cache
def _library(path: Path, version: str, is_emulated: bool) -> ctypes.CDLL:
    if _is_source(path):
        return _compiled(path)
    if is_truncated(content := read(path)):
        raise OperatorError(
            f"cannot load {path}", why="its end is missing", fix="build or copy the library again", kind="bad-file"
        )
    with _loading(path):
        if path in _opened:  # the system's loader would answer with the old code
            with private_copy(content) as copy:
                return ctypes.CDLL(str(copy))
        _opened.add(path)
        return ctypes.CDLL(str(path))


def _compiled(path: Path) -> ctypes.CDLL:
    with _loading(path):
        if path.suffix == ".cu":
            return load_cuda_file(read_text(path), path.parent, cuda().backend)
        compiler, flags = find_compiler(_LANGUAGES[path.suffix]), [f"-I{path.parent}", "-O3", "-pthread"]
        return ctypes.CDLL(str(compiler.shared_library(read_text(path), flags)))


@contextmanager
def _loading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OperatorError(
            f"cannot load {path}",
            why=str(error),
            fix="build it again as a shared library for this machine, with all that it links to",
            kind="bad-file",
        ) from None
    except ToolchainError as error:
        if error.kind != "compiler-failed":
            raise
        fix = f"tex has no AotExtra: {_NO_HOOKS}" if "AotExtra" in read_text(path) else error.fix
        raise ToolchainError(f"{path} does not compile", why=error.why or error.what, fix=fix) from None


@cache
def _check_may_be_emulated(path: Path, version: str) -> None:
    if not _is_source(path) and uses_cuda(path):
        raise DeviceError(f"{path} needs a real GPU, but CUDA is being emulated", fix="give its .cu source instead")


def call(path: str, version: str, symbol: str, memory: str, inputs: int, *arrays: NDArray) -> None:
    """Call a function that takes the `memory` of the "CPU", of the "GPU", or with "" of either.

    Other arrays are copied.
    """
    home = arrays[-1].device
    gpu = home if home.kind == "cuda" else cuda()
    place = gpu if memory == "GPU" or (not memory and gpu is home) else cpu()
    if place.emulated:
        _check_may_be_emulated(Path(path), version)
    function, given = find_function(path, version, symbol), arrays
    if place.kind != home.kind:
        home.sync()
        given = (
            *(array(x, place) for x in arrays[:inputs]),
            *(empty(x.shape, x.dtype, place) for x in arrays[inputs:]),
        )
    if status := _run(function, given):
        raise OperatorError(
            f"{symbol} of {path} failed with the code {status}",
            fix=f"look in its source for when it returns {status}",
            kind="operator-failed",
        )
    if given is not arrays:
        place.sync()
        for output, result in zip(arrays[inputs:], given[inputs:], strict=True):
            output.copyfrom(result)
        home.sync()


@cache
def _guarded() -> Any:
    address = int(ffi.cast("uintptr_t", native().tex_python_call_operator))
    return ctypes.CFUNCTYPE(c_int, c_void_p, *_PARAMETERS[:5])(address)


def _run(function: Any, arrays: Sequence[NDArray]) -> int:
    count, device = len(arrays), arrays[-1].device
    shapes = [(c_int64 * MOST_DIMENSIONS)(*x.shape, *[1] * (MOST_DIMENSIONS - len(x.shape))) for x in arrays]
    args = (
        count,
        (c_void_p * count)(*(x._view.address for x in arrays)),
        (c_int * count)(*(len(x.shape) for x in arrays)),
        (POINTER(c_int64) * count)(*(ctypes.cast(x, POINTER(c_int64)) for x in shapes)),
        (c_char_p * count)(*(x.dtype.encode() for x in arrays)),
    )
    if device.kind == "cpu" or device.emulated:
        status = _guarded()(function, *args) if can_interrupt() else function(*args, None, None)
        if status and (interruption := take_error()) is not None:
            raise interruption
        return int(status)
    gpu: Any = device.backend
    gpu.use_stream(stream := lend_to_library(arrays))
    return int(gpu.call("run a custom operator", function, *args, stream, None))
