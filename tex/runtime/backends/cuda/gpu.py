"""What the two drivers for a real GPU have in common.

Both work in the device's primary context, as PyTorch and CuPy do, so their memory mixes freely.
The context is current only for the length of a call, on the calling thread: the caller's own is left as it was.
Other streams need not wait for the default one, nor it for them. Once any is in use, copies wait for the device.
"""

from __future__ import annotations

import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from tex.errors import DeviceError, Kind
from tex.runtime import streams
from tex.runtime.backend import Backend, Dim3, KernelInfo, Limits, Program
from tex.runtime.backends.cuda import compiler
from tex.runtime.forks import ForkGuard

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")


class Gpu(Backend):
    """A subclass supplies the driver's own calls. Most run inside `call`, and all may raise the driver's `errors`."""

    errors: tuple[type[Exception], ...]

    def __init__(self, index: int, guard: ForkGuard) -> None:
        guard.check(f"open CUDA device {index}")
        self._index, self._guard, self._queue, self._uploads_arrived = index, guard, threading.local(), False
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
        self.compute_version, self._arch = f"{major}.{minor}", 10 * major + minor

    def call(self, action: str, function: Callable[..., T], *args: object) -> T:
        """`function(*args)` with the context current. A failure is a `DeviceError` that names `action`."""
        self._guard.check(f"{action} ({self.name})")
        try:
            self._push_context()
            try:
                return function(*args)
            finally:
                self._pop_context()
        except self.errors as error:
            is_full = "out of memory" in str(error).lower().replace("_", " ")  # each binding has its own spelling
            kind: Kind | None = "out-of-memory" if is_full else None
            raise DeviceError(f"cannot {action} ({self.name})", why=str(error), kind=kind) from None

    @property
    def stream(self) -> int:  # type: ignore[override]
        return getattr(self._queue, "stream", 0)

    def use_stream(self, stream: int) -> None:
        self._queue.stream = stream
        if stream and not self._uploads_arrived:
            streams.devices_with_streams.add(self._index)
            self.synchronize()  # an upload returns before it has arrived, but those from now on wait
            self._uploads_arrived = True  # only now may another thread go ahead

    def create_stream(self) -> int:
        return self.call("create a stream", self._create_stream)

    def free_stream(self, stream: int) -> None:
        if self.stream == stream:  # or a timer would record its events there
            self.use_stream(0)
        self.call("free a stream", self._free_stream, stream)

    def _settle(self) -> None:
        if self._index in streams.devices_with_streams:
            self.synchronize()

    def allocate(self, nbytes: int) -> int:
        if nbytes >> 63:
            raise DeviceError(
                f"cannot allocate {nbytes:,} bytes ({self.name})", why="out of memory", kind="out-of-memory"
            )
        return self.call(f"allocate {nbytes:,} bytes", self._allocate, max(nbytes, 1))

    def free(self, handle: int) -> None:
        with suppress(DeviceError):
            self.synchronize()  # cuMemFree may wait for queued work, but does not promise to
            self.call("free memory", self._free, handle)

    def upload(self, handle: int, source: NDArray[Any]) -> None:
        self._settle()
        self.call("copy an array to the GPU", self._upload, handle, source)
        self._settle()

    def download(self, handle: int, destination: NDArray[Any]) -> None:
        self._settle()
        self.call("copy an array from the GPU", self._download, handle, destination)

    def synchronize(self) -> None:
        self.call("finish the queued work", self._synchronize)

    def load(self, source: str, kernels: Sequence[KernelInfo]) -> Program:
        # A cubin, since a driver refuses PTX from a compiler newer than itself.
        return self._program(compiler.cubin(source, self._arch), kernels)

    def load_either(self, source: str, ptx: str, kernels: Sequence[KernelInfo]) -> Program:
        if ptx and not compiler.available():
            return self._program(ptx.encode() + b"\0", kernels)
        return self.load(source, kernels)

    def _program(self, image: bytes, kernels: Sequence[KernelInfo]) -> Program:
        module = self.call("load a program", self._load, image)
        program = _Program(self)
        weakref.finalize(program, self._discard, module).atexit = False
        for kernel in kernels:
            program.functions[kernel.name] = self.call(f"load {kernel.name}", self._prepare, module, kernel)
        return program

    def _prepare(self, module: Any, kernel: KernelInfo) -> Any:
        function = self._function(module, kernel.name)
        if kernel.has_dynamic_shared:  # more than 48 KB must be asked for; a launch still takes only what it names
            self._allow_dynamic_shared(function, self.limits.shared_bytes - self._static_shared(function))
        return function

    def _discard(self, module: Any) -> None:
        with suppress(DeviceError):
            self.synchronize()  # its kernels may still be queued
            self.call("unload a program", self._unload, module)

    def time(self, work: Callable[[], None]) -> float:
        return 1e-3 * self.call("time the queued work", self._milliseconds, work)

    @staticmethod
    @abstractmethod
    def count() -> int:
        """Start the driver, and count its GPUs. If it cannot start, the `why` of a `DeviceError` tells the reason."""

    @abstractmethod
    def _open(self, index: int) -> str:
        """Retain the device's primary context for good, and return its name."""

    @abstractmethod
    def _attribute(self, name: str) -> int:
        """The value of CU_DEVICE_ATTRIBUTE_`name`."""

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
    def _upload(self, address: int, source: NDArray[Any]) -> None: ...
    @abstractmethod
    def _download(self, address: int, destination: NDArray[Any]) -> None: ...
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


class _Program(Program):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.functions: dict[str, Any] = {}

    def launch(self, kernel: KernelInfo, grid: Dim3, block: Dim3, shared_bytes: int, args: Sequence[bytes]) -> None:
        gpu = self._gpu
        gpu.call(f"launch {kernel.name}", gpu._launch, self.functions[kernel.name], grid, block, shared_bytes, args)
