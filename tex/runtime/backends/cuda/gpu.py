"""A real GPU, through NVIDIA's driver library.

It works in the device's primary context, as PyTorch and CuPy do and PyCUDA can, so their memory mixes freely.
The context is current only for the length of a call, on the calling thread: the caller's own is left as it was.
Other streams need not wait for the default one, nor it for them. Once any is in use, copies wait for the device.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint8, c_uint64, c_void_p
from functools import partial
from typing import TypeVar

import numpy as np

from tex.base.extras import install_line
from tex.base.forks import ForkGuard
from tex.errors import ArgumentError, DeviceError, ToolchainError
from tex.runtime.backends.cuda import compiler, graphs, launcher, libcuda
from tex.runtime.backends.cuda.architectures import fitting_arch
from tex.runtime.backends.cuda.memory import ANYWHERE, Pool, PooledScratch
from tex.runtime.backends.cuda.toolkits import fitting_extra
from tex.runtime.devices import streams
from tex.runtime.devices.backend import Backend, Capture, DeviceProgram, Dim3, KernelInfo, Limits, Log, Replay, Scratch
from tex.runtime.devices.device import Device
from tex.runtime.devices.device_code import Launcher

T = TypeVar("T")
_DEVICE_MAP = 2  # CU_MEMHOSTALLOC_DEVICEMAP
_CONTEXT = 1  # CU_POINTER_ATTRIBUTE_CONTEXT
_STATIC_SHARED, _MOST_DYNAMIC_SHARED = 1, 8  # attributes of a function
# Those of a device. Its shared memory is what a block has without asking, and what it may ask for.
_THREADS, _BLOCK, _GRID, _SHARED, _WARP_SIZE, _PROCESSORS, _VERSION = 1, (2, 3, 4), (5, 6, 7), (8, 97), 10, 16, (75, 76)


class Gpu(Backend):
    can_record = True

    def __init__(self, index: int, guard: ForkGuard) -> None:
        guard.check(f"open CUDA device {index}")
        self._index, self._guard, self._queue = index, guard, threading.local()
        self._discarded: list[tuple[str, int]] = []  # a function of the driver's, and what it is to release
        self._scratch: dict[int, Scratch] = {}
        self._recording = threading.RLock()  # a wait for the device, on any thread, would spoil a capture
        try:
            self._open()
        except libcuda.DriverError as error:
            raise DeviceError(
                f"cannot open CUDA device {index}",
                why=str(error),
                fix="run `tex doctor`, or set TEX_CUDA=emulate to do without a GPU",
            ) from None
        self._arrays = PooledScratch(self.pool, ANYWHERE)

    def _open(self) -> None:
        """Retain the primary context for good, and describe the device."""

        def ask(attribute: int) -> int:
            libcuda.call("cuDeviceGetAttribute", byref(value := c_int()), attribute, device)
            return value.value

        libcuda.call("cuDeviceGet", byref(device := c_int()), self._index)
        libcuda.call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), device)
        libcuda.call("cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), device)
        libcuda.call("cuDeviceTotalMem", byref(total := c_size_t()), device)
        self.context, self.name, self.pool = context, name.value.decode(errors="replace"), Pool(self, total.value)
        block, grid = ((ask(x), ask(y), ask(z)) for x, y, z in (_BLOCK, _GRID))
        self.limits = Limits(ask(_THREADS), block, grid, max(map(ask, _SHARED)), ask(_WARP_SIZE))
        major, minor = map(ask, _VERSION)
        self.processors, self.compute_version, self._arch = ask(_PROCESSORS), f"{major}.{minor}", f"{major}{minor}"

    def call(self, action: str, function: Callable[..., T], *args: object) -> T:
        """Run `function(*args)` with the context current. A failure is a `DeviceError` that names `action`."""
        self._guard.check(f"{action} ({self.name})")
        try:
            libcuda.call("cuCtxPushCurrent", self.context)
            try:
                return function(*args)
            finally:
                libcuda.call("cuCtxPopCurrent", byref(c_void_p()))
        except libcuda.DriverError as error:
            raise DeviceError(
                f"cannot {action} ({self.name})", why=str(error), fix=error.fix, kind=error.kind
            ) from None

    def launcher(self, device: Device, stream: int, capture: Capture | None) -> Launcher | None:
        self._guard.check(f"launch a kernel ({self.name})")
        self.use_stream(stream)
        if not launcher.is_available():
            return None
        if capture is not None:
            return launcher.NativeLauncher(device, self, stream, capture)
        if (key := (self._index, streams.identity(stream))) not in streams.launchers:
            streams.launchers.setdefault(key, launcher.NativeLauncher(device, self, stream))
        return streams.launchers[key]

    def record(self, device: Device, work: Callable[[Launcher], None]) -> Replay:
        def on_stream(capture: Capture) -> None:
            work(self.launcher(device, capture.stream, capture) or Launcher(device, self, capture.stream, capture))

        with self._recording:
            stream, self._queue.is_recording = self.stream, True
            try:
                return graphs.Executable(self, on_stream)
            finally:
                self._queue.stream, self._queue.is_recording = stream, False

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        request = "cuMemcpyDtoDAsync", c_uint64(destination), c_uint64(source), c_size_t(nbytes), c_void_p(stream)
        self.call("copy an array on the GPU", libcuda.call, *request)

    def drop_temporaries(self) -> None:
        """Give the pool back those that the launchers keep between calls. Their streams may be long gone."""
        for each in streams.launchers.copy().values():
            if each.backend is self:
                each.drop_temporaries()

    def scratch(self, stream: int) -> Scratch:
        key = streams.identity(stream)
        return self._scratch.get(key) or self._scratch.setdefault(key, PooledScratch(self.pool, key))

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
        if getattr(self._queue, "is_recording", False):
            return True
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

    def call_once(self, action: str, function: Callable[..., T], *args: object) -> T:
        """Make a `call` that a capture may let pass, as it is not to be repeated at each replay."""
        return self.call(action, graphs.outside_capture()(function), *args)

    def create_stream(self) -> int:
        self.call("create a stream", libcuda.call, "cuStreamCreate", byref(stream := c_void_p()), 0)
        return stream.value or 0

    def free_stream(self, stream: int) -> None:
        if self.stream == stream:
            self.use_stream(0)
        if own := streams.launchers.pop((self._index, stream), None):
            own.drop_temporaries()
        with suppress(DeviceError):  # a later stream may get its handle, and with that its spare memory
            self.synchronize()
        self.call("free a stream", libcuda.call, "cuStreamDestroy", c_void_p(stream))

    def allocate(self, nbytes: int) -> int:
        self._guard.check(f"allocate {nbytes:,} bytes ({self.name})")
        return self._arrays.take(nbytes)

    def free(self, handle: int) -> None:
        self._arrays.give_back(handle)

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
        self.call_once("allocate pinned memory", libcuda.call, *request)
        seen = np.ctypeslib.as_array(ctypes.cast(address, POINTER(c_uint8)), (nbytes,))
        return Log(self, address.value or 0, seen, partial(self.discard, "cuMemFreeHost"))

    def discard(self, release: str, thing: int) -> None:
        """Release a thing once the queued work is done, for which the driver may not wait. A capture puts that off."""
        self._discarded.append((release, thing))
        with suppress(DeviceError):
            self.synchronize()

    def upload(self, handle: int, source: np.ndarray) -> None:
        def copy() -> None:
            self._settle()
            libcuda.call("cuMemcpyHtoD", c_uint64(handle), c_void_p(source.ctypes.data), c_size_t(source.nbytes))
            libcuda.call("cuStreamSynchronize", None)  # it has only been staged, and other streams would not wait

        self._call_and_wait("copy an array to the GPU", copy)

    def download(self, handle: int, destination: np.ndarray) -> None:
        def copy() -> None:
            self._settle()
            address, nbytes = c_void_p(destination.ctypes.data), c_size_t(destination.nbytes)
            libcuda.call("cuMemcpyDtoH", address, c_uint64(handle), nbytes)

        self._call_and_wait("copy an array from the GPU", copy)

    def _settle(self) -> None:
        if self._index in streams.devices_with_streams or self.pool.is_too_full:
            self._finish()

    def synchronize(self) -> None:
        self._call_and_wait("finish the queued work", self._finish)

    def _finish(self) -> None:
        graphs.forget_ended_graphs()
        due = []
        with suppress(IndexError):  # another thread may be taking them too
            while True:
                due.append(self._discarded.pop())
        with self._recording, self.pool.settling():
            libcuda.call("cuCtxSynchronize")
        for release, thing in due:
            libcuda.call(release, c_void_p(thing))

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
        self.call_once("load a program", libcuda.call, "cuModuleLoadData", byref(module := c_void_p()), image)
        program = _Program(self)
        weakref.finalize(program, self.discard, "cuModuleUnload", module.value or 0).atexit = False
        for kernel in kernels:
            program.functions[kernel.name] = self.call_once(f"load {kernel.name}", self._function, module, kernel)
        return program

    def _function(self, module: c_void_p, kernel: KernelInfo) -> c_void_p:
        libcuda.call("cuModuleGetFunction", byref(function := c_void_p()), module, kernel.name.encode())
        if kernel.has_dynamic_shared:  # more than 48 KB must be asked for; a launch still takes only what it names
            libcuda.call("cuFuncGetAttribute", byref(static := c_int()), _STATIC_SHARED, function)
            libcuda.call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED, self.limits.shared_bytes - static.value)
        return function

    def time(self, work: Callable[[], None]) -> float:
        return 1e-3 * self._call_and_wait("time the queued work", self._milliseconds, work)

    def _milliseconds(self, work: Callable[[], None]) -> float:
        start, end, stream = c_void_p(), c_void_p(), c_void_p(self.stream)
        with ExitStack() as cleanup:
            for event in start, end:
                libcuda.call("cuEventCreate", byref(event), 0)
                cleanup.callback(libcuda.function("cuEventDestroy"), event)
            libcuda.call("cuEventRecord", start, stream)
            work()
            libcuda.call("cuEventRecord", end, stream)
            libcuda.call("cuEventSynchronize", end)
            libcuda.call("cuEventElapsedTime", byref(milliseconds := c_float()), start, end)
        return milliseconds.value


class _Program(DeviceProgram):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.functions: dict[str, c_void_p] = {}

    def launch(self, kernel: KernelInfo, grid: Dim3, block: Dim3, shared_bytes: int, args: Sequence[bytes]) -> None:
        """Launch from Python, as a call of a function does only where the runtime has no launcher of its own."""
        if "tensor_map" in kernel.params:
            raise ToolchainError(
                f"{kernel.name} takes a tensor map, which only a call through this release's runtime can make",
                fix="install a C compiler, or load this library before any that an older release exported",
            )
        gpu, table = self._gpu, (c_char_p * len(args))(*args)
        request = self.functions[kernel.name], *grid, *block, shared_bytes, c_void_p(gpu.stream), table, None
        gpu.call(f"launch {kernel.name}", libcuda.call, "cuLaunchKernel", *request)
