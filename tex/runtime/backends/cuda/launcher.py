"""Python's side of native/cuda.c, which launches the kernels of a call without the interpreter."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, Structure, c_int64, c_void_p
from functools import cache
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from tex.errors import DeviceError
from tex.runtime.backends.cuda import libcuda
from tex.runtime.call.callbacks import callback, caller, on_device
from tex.runtime.call.library import ffi, native
from tex.runtime.call.services import cpu_services
from tex.runtime.devices.backend import Capture, KernelInfo
from tex.runtime.devices.device import Device
from tex.runtime.devices.device_code import Launcher, checked_arguments, give_back, running_code, take
from tex.runtime.devices.device_module import DeviceModule

if TYPE_CHECKING:
    from tex.runtime.backends.cuda.gpu import Gpu

_TENSOR_MAP, _MOST_TEMPORARIES = 0, 64
_DRIVERS_FUNCTIONS = (
    "cuCtxGetCurrent",
    "cuCtxPushCurrent",
    "cuCtxPopCurrent",
    "cuStreamIsCapturing",
    "cuLaunchKernel",
    "cuTensorMapEncodeTiled",
)


class _Kernel(Structure):
    _fields_ = (
        ("builds", c_void_p * 2),
        ("alignments", POINTER(c_int64)),
        ("parameters", c_int64),
        ("tensor_maps", c_int64),
        ("static_shared", c_int64),
    )


class _State(Structure):
    _fields_ = (
        ("context", c_void_p),
        ("stream", c_void_p),
        ("most", c_int64 * 6),
        ("most_threads", c_int64),
        ("most_shared", c_int64),
        ("room", c_int64),
        ("count", c_int64),
        ("temporaries", c_int64 * 4 * _MOST_TEMPORARIES),
    )


def is_available() -> bool:
    """Tell whether the runtime has that C. One that stands in for it, from an older library, does not."""
    return hasattr(native(), "tex_python_cuda_call")


class NativeLauncher(Launcher):
    """A launcher in C. It keeps its temporaries from call to call, unless they are a graph's."""

    def __init__(self, device: Device, gpu: Gpu, stream: int, capture: Capture | None = None) -> None:
        super().__init__(device, gpu, stream, capture)
        limits, room = gpu.limits, 0 if capture else _MOST_TEMPORARIES
        state = _State(gpu.context, stream, (*limits.grid, *limits.block), limits.threads, limits.shared_bytes, room)
        self._state, self._native, self.pool = ffi.from_buffer(state), _started(), gpu.pool

    def _enter(self, code: DeviceModule, entry: Any, records: bytes, count: int) -> int:
        _, table = code.tables.get(self.backend) or code.tables.setdefault(self.backend, _table_of(code))
        failed: int = self._native.tex_python_cuda_call(self._state, table, entry, records, count)
        return failed

    def is_capturing(self, stream: int) -> bool:
        """Tell whether a graph may be capturing a stream of this device."""
        return bool(self._native.tex_python_cuda_is_capturing(self._state, stream))

    def drop_temporaries(self) -> None:
        while address := self._native.tex_python_cuda_evict(self._state):
            self.scratch.give_back(address)


def _table_of(code: DeviceModule) -> tuple[Any, Any]:
    kernels = (_Kernel * len(code.kernels))(*map(_described, code.kernels))
    return kernels, ffi.from_buffer(kernels)


def _described(kernel: KernelInfo) -> _Kernel:
    pairs = zip_longest(kernel.params, kernel.alignments, fillvalue=1)
    alignments = (c_int64 * len(kernel.params))(*(_TENSOR_MAP if x == "tensor_map" else n for x, n in pairs))
    maps = kernel.params.count("tensor_map")
    return _Kernel((None, None), alignments, len(kernel.params), maps, kernel.static_shared_bytes)


def _prepare(number: int, sizes: Any, pointers: Any) -> int:
    backend, code = on_device[caller()].backend, running_code[caller()]
    _, is_aligned = checked_arguments(backend, code, number, ffi.unpack(sizes, 7), pointers)
    program: Any = code.program_for(backend, is_aligned)
    kernels, _ = code.tables[backend]
    kernels[number].builds[is_aligned] = program.functions[code.kernels[number].name]
    return 0


def _report(number: int, function: Any, status: int) -> int:
    backend, kernel = on_device[caller()].backend, running_code[caller()].kernels[number]
    error = libcuda.error_of(ffi.string(function).decode(), status)
    raise DeviceError(f"cannot launch {kernel.name} ({backend.name})", why=str(error), fix=error.fix, kind=error.kind)


def _take(name: Any, nbytes: int) -> Any:
    on_device[caller()].drop_temporaries()  # all are too small, and their memory may be needed
    return take(name, nbytes)


# Made on import, which happens once however many threads call, and kept for as long as C points to them.
_CALLBACKS = (
    callback("int(int, const int64_t *, char **)", _prepare, -1),
    callback("int(int, const char *, int)", _report, -1),
    callback("void *(const char *, int64_t)", _take),
    callback("void(void *)", give_back),
)


@cache
def _started() -> Any:
    """Give the runtime the functions that it calls, and return it."""
    cpu_services()
    drivers = [ffi.cast("void *", ctypes.cast(libcuda.function(x), c_void_p).value) for x in _DRIVERS_FUNCTIONS]
    native().tex_python_cuda_start(ffi.new("void *[]", [*drivers, *_CALLBACKS]))
    return native()
