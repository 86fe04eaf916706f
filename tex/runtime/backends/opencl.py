"""OpenCL devices, through pyopencl.

Programs are left to the driver's own cache. Asking PoCL for a binary makes it generate each kernel's code a second
time, which costs more than loading that binary later saves.
"""

from __future__ import annotations

import atexit
import ctypes
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from tex.base.extras import install_line
from tex.base.forks import ForkGuard, forks_postponed
from tex.errors import DeviceError, TexError, ToolchainError, warn
from tex.runtime.devices.backend import Backend, CopiedLog, DeviceProgram, Dim3, KernelInfo, Limits, Log
from tex.runtime.toolchain.headers import past_caches

_INSTALL_A_DRIVER = "install your GPU's OpenCL driver, or PoCL to run on the CPU: `apt install pocl-opencl-icd`"
_PROBE = """__kernel void probe(__global int *x, __local ulong *dynamic) {
  __local int fixed[2];
  const int i = get_local_id(0);
  dynamic[i] = fixed[i] = i;
  barrier(CLK_LOCAL_MEM_FENCE);
  x[i] = dynamic[1 - i] + fixed[1 - i];
}"""
_PROBE_FIXED_BYTES = 8
_APPLE_TICK = 125 / 3  # nanoseconds. On its own processors, Apple's driver times events in these
_MOST_GROUPS = (1 << 31) - 1  # OpenCL sets no limit, but kernels hold a group's index in an int
_opening = threading.Lock()


def open_device(index: int) -> Backend:
    """Open the `index`th device that works, counting over all platforms with GPUs first."""
    with forks_postponed(), _opening:  # a child must find the driver either unopened or guarded
        return _driver().open(index)


@cache
def _driver() -> _Driver:
    try:
        import pyopencl
    except ImportError as error:
        raise DeviceError("OpenCL needs pyopencl", why=str(error), fix=install_line("opencl")) from None
    return _Driver(pyopencl)


class _Driver:
    """pyopencl, and the devices opened through it. Only the process that made this object may use them."""

    def __init__(self, cl: Any) -> None:
        self.cl, self.guard = cl, ForkGuard("OpenCL")
        self._untried = self._list_devices()
        self._working: list[Backend] = []
        self._faults: list[str] = []
        # Every driver object is held from here. A forked child must not release them, even as it exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    @contextmanager
    def trying(self, action: str) -> Iterator[None]:
        """Guard a use of the driver, and turn its errors into tex's."""
        self.guard.check(action)
        try:
            yield
        except self.cl.Error as error:
            raise DeviceError(
                f"cannot {action}", why=str(error), fix="run `tex doctor` to check the driver, or try smaller shapes"
            ) from None

    def _list_devices(self) -> list[Any]:
        devices = []
        with suppress(self.cl.Error):  # to OpenCL, an empty list is an error
            for platform in self.cl.get_platforms():
                with suppress(self.cl.Error):
                    devices += platform.get_devices()
        return sorted(devices, key=lambda device: not device.type & self.cl.device_type.GPU)

    def open(self, index: int) -> Backend:
        known_faults = len(self._faults)
        while len(self._working) <= index and self._untried:
            with self.trying("open an OpenCL device"):
                device = self._untried.pop(0)
                try:
                    self._working.append(_Device(self, device))
                except (TexError, self.cl.Error) as error:
                    self._faults.append(f"{device.name.strip()} does not work: {getattr(error, 'why', error)}")
        if not 0 <= index < len(self._working):
            raise DeviceError(
                f"there is no OpenCL device {index}",
                why="; ".join(self._faults),
                fix=f"use an index from 0 to {len(self._working) - 1}" if self._working else _INSTALL_A_DRIVER,
            )
        for fault in self._faults[known_faults:]:
            warn(f"using the OpenCL device {self._working[index].name}, because {fault}")
        return self._working[index]


class _Device(Backend):
    def __init__(self, driver: _Driver, device: Any) -> None:
        """Open a device, and raise unless it can build a program: some that are listed cannot."""
        cl = driver.cl
        self._driver, self._device = driver, device
        self.name = device.name.strip()
        self.compute_version = device.version.split()[1]
        self.processors = device.max_compute_units
        can_round = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = b"-w -cl-fp32-correctly-rounded-divide-sqrt" if can_round else b"-w"
        self._context = cl.Context([device])
        probe = self._build(_PROBE)
        self._queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._tick = 1e-9 * (_APPLE_TICK if (device.platform.name, device.vendor) == ("Apple", "Apple") else 1)
        self.limits = Limits(
            threads=device.max_work_group_size,
            block=tuple(device.max_work_item_sizes[:3]),
            grid=(_MOST_GROUPS,) * 3,
            shared_bytes=self._usable_local_bytes(probe),
            warp_size=1,  # OpenCL promises no lockstep
        )
        self._reads: deque[Any] = deque()  # of logs. Dropping one that is under way would wait for it
        self._owned: dict[int, Any] = {}  # by handle: buffers, and each program's kernels
        self._launching = threading.RLock()  # a kernel holds its arguments from when they are set until it is queued
        self._timed: dict[int, list[Any]] = {}  # for each thread inside `time`, its first and last events
        atexit.register(self._drain)

    def _usable_local_bytes(self, probe: Any) -> int:
        """Find by launches how much local memory is usable. NVIDIA's driver keeps some, and no query says how much."""
        cl, stated = self._driver.cl, int(self._device.local_mem_size)
        if self._device.local_mem_type != cl.device_local_mem_type.LOCAL:
            return stated
        kernel, result = cl.Kernel(probe, "probe"), cl.Buffer(self._context, cl.mem_flags.READ_WRITE, 8)
        for usable in (stated - reserved for reserved in (0, 32, 256, 1024, 2048)):
            with suppress(cl.Error):
                kernel.set_args(result, cl.LocalMemory(usable - _PROBE_FIXED_BYTES))
                cl.enqueue_nd_range_kernel(self._queue, kernel, (2,), (2,)).wait()
                return usable
        return stated

    def allocate(self, nbytes: int) -> int:
        cl, most = self._driver.cl, self._device.max_mem_alloc_size
        action = f"allocate {nbytes:,} bytes on {self.name}"
        if nbytes > most:
            raise DeviceError(
                f"cannot {action}",
                why=f"one buffer there holds at most {most:,} bytes",
                fix="use smaller shapes",
                kind="out-of-memory",
            )
        with self._driver.trying(action):
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, max(nbytes, 1))
        self._owned[buffer.int_ptr] = buffer
        return int(buffer.int_ptr)

    def free(self, handle: int) -> None:
        if not self._driver.guard.is_inherited:
            self._owned.pop(handle, None)  # OpenCL itself keeps what queued work needs

    def upload(self, handle: int, source: np.ndarray) -> None:
        with self._driver.trying(f"copy an array to {self.name}"):
            self._driver.cl.enqueue_copy(self._queue, self._owned[handle], source)

    def download(self, handle: int, destination: np.ndarray) -> None:
        with self._driver.trying(f"copy an array from {self.name}"):
            self._driver.cl.enqueue_copy(self._queue, destination, self._owned[handle])

    def create_log(self, nbytes: int) -> Log:
        return _Log(self, nbytes)

    def start_download(self, handle: int, destination: np.ndarray) -> None:
        cl = self._driver.cl
        with self._driver.trying(f"copy an array from {self.name}"), self._launching:
            while self._reads and self._reads[0].command_execution_status <= cl.command_execution_status.COMPLETE:
                self._reads.popleft()
            self._reads.append(cl.enqueue_copy(self._queue, destination, self._owned[handle], is_blocking=False))
            self._queue.flush()

    def synchronize(self) -> None:
        with self._driver.trying(f"finish the work queued on {self.name}"):
            self._queue.finish()

    def _drain(self) -> None:
        """Finish the queued work at exit.

        PoCL compiles on threads of its own, which crash if the process ends under them.
        """
        with suppress(DeviceError):
            self.synchronize()

    def load(self, source: str, kernels: Sequence[KernelInfo]) -> DeviceProgram:
        with self._driver.trying(f"load a program on {self.name}"):
            if any(x.needs_fp64 for x in kernels) and "cl_khr_fp64" not in self._device.extensions.split():
                fix = "compute in float32, or choose another device with tex.opencl(index)"
                raise DeviceError(f"{self.name} cannot compute in float64", why="it lacks cl_khr_fp64", fix=fix)
            built = self._build(past_caches(source))
            self._owned[built.int_ptr] = built, {k.name: self._driver.cl.Kernel(built, k.name) for k in kernels}
        return _Program(self, built.int_ptr)

    def _build(self, source: str) -> Any:
        # The public `Program.build` adds a disk cache of its own, and turns the compiler's chatter into warnings.
        cl = self._driver.cl
        program = cl._cl._Program(self._context, source)
        try:
            program._build(self._options)
        except cl.Error as error:
            log = program.get_build_info(self._device, cl.program_build_info.LOG).strip()
            raise ToolchainError(
                f"OpenCL cannot compile for {self.name}",
                why=log[:4000] or str(error),
                fix="mend any code that you imported; if there is none, try another device and report it",
            ) from None
        return program

    def launch(
        self, program: int, kernel: KernelInfo, grid: Dim3, block: Dim3, shared_bytes: int, args: Sequence[bytes]
    ) -> None:
        cl = self._driver.cl
        with self._driver.trying(f"launch {kernel.name} on {self.name}"), self._launching:
            function = self._owned[program][1][kernel.name]
            for position, value in enumerate(args):
                function.set_arg(position, value)
            if kernel.has_dynamic_shared:
                function.set_arg(len(args), cl.LocalMemory(max(shared_bytes, 8)))
            try:
                event = cl.enqueue_nd_range_kernel(self._queue, function, grid, block, g_times_l=True)
            except cl.Error:
                self._check_block(function, kernel, math.prod(block))
                raise
        if (events := self._timed.get(threading.get_ident())) is not None:
            events[1:] = [event]

    def _check_block(self, function: Any, kernel: KernelInfo, threads: int) -> None:
        most = function.get_work_group_info(self._driver.cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        if threads > most:
            raise DeviceError(
                f"stage {kernel.stage or kernel.name} has {threads} threads in a block, too many for {self.name}",
                why=f"with the registers and memory that {kernel.name} needs, the device runs at most {most}",
                fix="bind shorter axes to threadIdx",
            ) from None

    def time(self, work: Callable[[], None]) -> float:
        events = self._timed[threading.get_ident()] = []
        try:
            work()
        finally:
            self._timed.pop(threading.get_ident(), None)
        with self._driver.trying(f"time the work queued on {self.name}"):
            self._queue.finish()
            return self._tick * (events[-1].profile.end - events[0].profile.start) if events else 0.0


class _Log(CopiedLog):
    backend: _Device

    def follow(self) -> None:
        self.backend.start_download(self.handle, self._seen)


class _Program(DeviceProgram):
    def __init__(self, device: _Device, handle: int) -> None:
        self._device, self._handle = device, handle
        weakref.finalize(self, device.free, handle).atexit = False

    def launch(self, kernel: KernelInfo, grid: Dim3, block: Dim3, shared_bytes: int, args: Sequence[bytes]) -> None:
        self._device.launch(self._handle, kernel, grid, block, shared_bytes, args)
