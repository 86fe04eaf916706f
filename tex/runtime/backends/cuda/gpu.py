"""What the two drivers for a real GPU have in common.

Both work in the device's primary context, as PyTorch and CuPy do, so their memory mixes freely.
The context is current only for the length of a call, on the calling thread: the caller's own is left as it was.
Other streams need not wait for the default one, nor it for them. Once any is in use, copies wait for the device.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from ctypes import POINTER, byref, c_size_t, c_uint8, c_uint64, c_void_p
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tex.base.extras import install_line
from tex.base.forks import ForkGuard
from tex.errors import ArgumentError, DeviceError, Kind
from tex.runtime.backends.cuda import compiler, graphs, libcuda
from tex.runtime.backends.cuda.architectures import fitting_arch
from tex.runtime.backends.cuda.toolkits import fitting_extra
from tex.runtime.devices import streams
from tex.runtime.devices.backend import Backend, Capture, DeviceProgram, Dim3, KernelInfo, Limits, Log

T = TypeVar("T")
_OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
_DEVICE_MAP = 2  # CU_MEMHOSTALLOC_DEVICEMAP
_CONTEXT = 1  # CU_POINTER_ATTRIBUTE_CONTEXT


class Gpu(Backend):
    """A real GPU, whose subclass supplies the driver's own calls.

    Most run inside `call`, and all may raise `errors`.
    """

    errors: tuple[type[Exception], ...] = (libcuda.DriverError,)

    def __init__(self, index: int, guard: ForkGuard) -> None:
        guard.check(f"open CUDA device {index}")
        libcuda.check_is_recent()
        self._index, self._guard, self._queue = index, guard, threading.local()
        self._discarded: list[Callable[[], None]] = []
        try:
            self.name = self._open(index)
            ask = self._attribute
            major, minor = ask("COMPUTE_CAPABILITY_MAJOR"), ask("COMPUTE_CAPABILITY_MINOR")
            self.processors = ask("MULTIPROCESSOR_COUNT")
            self.limits = Limits(
                threads=ask("MAX_THREADS_PER_BLOCK"),
                block=(ask("MAX_BLOCK_DIM_X"), ask("MAX_BLOCK_DIM_Y"), ask("MAX_BLOCK_DIM_Z")),
                grid=(ask("MAX_GRID_DIM_X"), ask("MAX_GRID_DIM_Y"), ask("MAX_GRID_DIM_Z")),
                shared_bytes=max(ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"), ask("MAX_SHARED_MEMORY_PER_BLOCK")),
                warp_size=ask("WARP_SIZE"),
            )
        except self.errors as error:
            raise DeviceError(f"cannot open CUDA device {index}", why=str(error)) from None
        self.compute_version, self._arch = f"{major}.{minor}", f"{major}{minor}"

    def call(self, action: str, function: Callable[..., T], *args: object) -> T:
        """Run `function(*args)` with the context current. A failure is a `DeviceError` that names `action`."""
        self._guard.check(f"{action} ({self.name})")
        try:
            self._push_context()
            try:
                return function(*args)
            finally:
                self._pop_context()
        except self.errors as error:
            kind: Kind | None = "out-of-memory" if self._is_out_of_memory(error) else None
            raise DeviceError(f"cannot {action} ({self.name})", why=str(error), kind=kind) from None

    def _is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, libcuda.DriverError) and error.status == _OUT_OF_MEMORY

    @property
    def stream(self) -> int:  # type: ignore[override]
        return getattr(self._queue, "stream", 0)

    def use_stream(self, stream: int) -> None:
        self._queue.stream = stream
        if stream:
            streams.devices_with_streams.add(self._index)

    def capture_of(self, streams: Iterable[int]) -> Capture | None:
        found = (self.call("look for a CUDA graph", graphs.capture_of, self, x) for x in streams if x)
        return next(filter(None, found), None)

    @property
    def is_capturing(self) -> bool:
        is_barred = self.call("look for a CUDA graph", graphs.is_default_stream_barred)
        return is_barred or self.capture_of(streams.current_streams(self._index)) is not None

    def _call_and_wait(self, action: str, function: Callable[..., T], *args: object) -> T:
        """Make a `call` that a capture would not record, or would be spoiled by, and so refuses."""
        self._guard.check(f"{action} ({self.name})")
        if self.is_capturing:
            raise DeviceError(
                f"cannot {action} while a CUDA graph is being captured",
                why="a graph replays only the kernels, which have not run yet",
                fix="do that before or after the capture, and give the calls arrays that are on the GPU",
                kind="not-supported",
            )
        return self.call(action, function, *args)

    def _call_once(self, action: str, function: Callable[..., T], *args: object) -> T:
        """Make a `call` that a capture may let pass, as it is not to be repeated at each replay."""
        return self.call(action, graphs.outside_capture()(function), *args)

    def create_stream(self) -> int:
        return self.call("create a stream", self._create_stream)

    def free_stream(self, stream: int) -> None:
        if self.stream == stream:  # or a timer would record its events there
            self.use_stream(0)
        self.call("free a stream", self._free_stream, stream)

    def _settle(self) -> None:
        if self._index in streams.devices_with_streams:
            self._synchronize()

    def allocate(self, nbytes: int) -> int:
        if nbytes >> 63:
            raise DeviceError(
                f"cannot allocate {nbytes:,} bytes ({self.name})", why="out of memory", kind="out-of-memory"
            )
        graphs.forget_ended_graphs()
        return self._call_once(f"allocate {nbytes:,} bytes", self._allocate, max(nbytes, 1))

    def free(self, handle: int) -> None:
        self._discard(self._free, handle)

    def check_can_use(self, address: int) -> None:
        def is_of_another_context() -> bool:
            libcuda.call("cuCtxGetCurrent", byref(own := c_void_p()))
            libcuda.function("cuPointerGetAttribute")(byref(its := c_void_p()), _CONTEXT, c_uint64(address))
            return its.value not in (None, own.value)  # the memory of a pool has none

        if self.call("look at an array", is_of_another_context):
            raise ArgumentError(
                "this array belongs to another CUDA context than the primary one",
                why="tex's kernels would not wait for the work on it",
                fix="import pycuda.autoprimaryctx in place of pycuda.autoinit",
            )

    def create_log(self, nbytes: int) -> Log:
        """Make a log in the host's memory. A 64-bit driver maps all that it pins, at the same address."""
        request = "cuMemHostAlloc", byref(address := c_void_p()), c_size_t(nbytes), _DEVICE_MAP
        self._call_once("allocate pinned memory", libcuda.call, *request)
        seen = np.ctypeslib.as_array(ctypes.cast(address, POINTER(c_uint8)), (nbytes,))
        return Log(self, address.value or 0, seen, partial(self._discard, _free_pinned))

    def _discard(self, release: Callable[[Any], None], thing: object) -> None:
        """Release a thing once the queued work is done, for which the driver may not wait. A capture puts that off."""
        self._discarded.append(partial(release, thing))
        with suppress(DeviceError):
            self.synchronize()

    def upload(self, handle: int, source: np.ndarray) -> None:
        def copy() -> None:
            self._settle()
            self._upload(handle, source)
            libcuda.call("cuStreamSynchronize", None)  # it has only been staged, and other streams would not wait

        self._call_and_wait("copy an array to the GPU", copy)

    def download(self, handle: int, destination: np.ndarray) -> None:
        def copy() -> None:
            self._settle()
            self._download(handle, destination)

        self._call_and_wait("copy an array from the GPU", copy)

    def synchronize(self) -> None:
        self._call_and_wait("finish the queued work", self._finish)

    def _finish(self) -> None:
        graphs.forget_ended_graphs()
        due = []
        with suppress(IndexError):  # another thread may be taking them too
            while True:
                due.append(self._discarded.pop())
        self._synchronize()
        for release in due:
            release()

    def load(self, source: str, kernels: Sequence[KernelInfo]) -> DeviceProgram:
        return self.load_either(source, "", kernels, "")

    def load_either(self, source: str, ptx: str, kernels: Sequence[KernelInfo], arch: str) -> DeviceProgram:
        own = fitting_arch(kernels, self._arch + self._letter_for(arch), self.name)
        if not ptx or compiler.available():  # a cubin, since a driver refuses PTX from a compiler newer than itself
            return self._program(compiler.cubin(source, own), kernels)
        try:
            return self._program(ptx.encode() + b"\0", kernels)
        except DeviceError as error:
            why = f"{error.why}; its PTX, for sm_{arch}, may be too new for this GPU or its driver"
            raise DeviceError(error.what, why=why, fix=install_line(fitting_extra()), kind=error.kind) from None

    def _letter_for(self, arch: str) -> str:
        """Keep the letter of `arch` if it suits this GPU: "90a" is for sm_90 alone, and "100f" for any sm_10x."""
        return arch[-1] if arch == f"{self._arch}a" or (arch[-1:], arch[:-2]) == ("f", self._arch[:-1]) else ""

    def _program(self, image: bytes, kernels: Sequence[KernelInfo]) -> DeviceProgram:
        module = self._call_once("load a program", self._load, image)
        program = _Program(self)
        weakref.finalize(program, self._discard, self._unload, module).atexit = False
        for kernel in kernels:
            program.functions[kernel.name] = self._call_once(f"load {kernel.name}", self._prepare, module, kernel)
        return program

    def _prepare(self, module: Any, kernel: KernelInfo) -> Any:
        function = self._function(module, kernel.name)
        if kernel.has_dynamic_shared:  # more than 48 KB must be asked for; a launch still takes only what it names
            self._allow_dynamic_shared(function, self.limits.shared_bytes - self._static_shared(function))
        return function

    def time(self, work: Callable[[], None]) -> float:
        return 1e-3 * self._call_and_wait("time the queued work", self._milliseconds, work)

    @staticmethod
    @abstractmethod
    def count() -> int:
        """Start the driver, and count its GPUs. If it cannot start, the `why` of a `DeviceError` tells the reason."""

    @abstractmethod
    def _open(self, index: int) -> str:
        """Retain the device's primary context for good, and return its name."""

    @abstractmethod
    def _attribute(self, name: str) -> int:
        """Ask for the value of CU_DEVICE_ATTRIBUTE_`name`."""

    @abstractmethod
    def _push_context(self) -> None: ...
    @abstractmethod
    def _pop_context(self) -> None: ...
    @abstractmethod
    def _create_stream(self) -> int: ...
    @abstractmethod
    def _free_stream(self, stream: int) -> None: ...
    @abstractmethod
    def _allocate(self, nbytes: int) -> int: ...
    @abstractmethod
    def _free(self, address: int) -> None: ...
    @abstractmethod
    def _upload(self, address: int, source: np.ndarray) -> None: ...
    @abstractmethod
    def _download(self, address: int, destination: np.ndarray) -> None: ...
    @abstractmethod
    def _synchronize(self) -> None: ...
    @abstractmethod
    def _load(self, cubin: bytes) -> Any: ...
    @abstractmethod
    def _unload(self, module: Any) -> None: ...
    @abstractmethod
    def _function(self, module: Any, name: str) -> Any: ...
    @abstractmethod
    def _static_shared(self, function: Any) -> int: ...
    @abstractmethod
    def _allow_dynamic_shared(self, function: Any, nbytes: int) -> None: ...
    @abstractmethod
    def _launch(self, function: Any, grid: Dim3, block: Dim3, shared_bytes: int, args: Sequence[bytes]) -> None: ...
    @abstractmethod
    def _milliseconds(self, work: Callable[[], None]) -> float: ...


def _free_pinned(address: int) -> None:
    libcuda.call("cuMemFreeHost", c_void_p(address))


class _Program(DeviceProgram):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.functions: dict[str, Any] = {}

    def launch(self, kernel: KernelInfo, grid: Dim3, block: Dim3, shared_bytes: int, args: Sequence[bytes]) -> None:
        gpu = self._gpu
        gpu.call(f"launch {kernel.name}", gpu._launch, self.functions[kernel.name], grid, block, shared_bytes, args)
