"""The emulator as a device: its memory, its programs and their launches. A launch is over when it returns."""

from __future__ import annotations

import ctypes
import math
import os
import platform
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tex.base import cpuinfo
from tex.base.chips import Chip
from tex.errors import DeviceError, InternalError, Kind
from tex.runtime.backends.cuda.architectures import default_arch
from tex.runtime.backends.cuda.compiler import arch_number
from tex.runtime.backends.cuda.emulator.inline_ptx import has_inline_ptx
from tex.runtime.backends.cuda.emulator.source import SLOT_BYTES, as_cpp, file_text, machine_source
from tex.runtime.backends.cuda.emulator.tensor_maps import check_tensor_map
from tex.runtime.call.callbacks import take_error
from tex.runtime.call.library import Library, ffi, native
from tex.runtime.devices.backend import SECOND_BUILD, Backend, DeviceProgram, Dim3, KernelInfo, Limits, Log
from tex.runtime.toolchain.linking import find_compiler
from tex.runtime.toolchain.system import system

_SM_80 = Limits(
    threads=1024, block=(1024, 1024, 64), grid=((1 << 31) - 1, 65535, 65535), shared_bytes=163 << 10, warp_size=32
)
_ALIGNMENT = 256
_FLAGS = (
    "-std=c++17",  # not gnu++17, which defines `linux` and `unix`
    "-O3",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fsigned-char",
    "-ffp-contract=fast",  # as nvcc does
    "-fno-math-errno",
    "-fno-exceptions",
    "-fvisibility=hidden",  # or shared arrays become GNU unique symbols, and the library can never be unloaded
    "-w",
)
# The optimizer would move accesses from one thread to another. ThreadSanitizer's own library is left out.
_RACE_FLAGS = ("-DTEX_FIND_RACES", "-O0", "-fsanitize=thread", "-nodefaultlibs", "-lc", "-lgcc")

# By the numbers of `enum status` in machine.h.
_FAILURES: dict[int, tuple[str, Kind | None]] = {
    1: ("only some threads of a block reach a barrier, or of a warp a shuffle or a product, in {}", None),
    2: ("the threads of a block are deadlocked in {}", None),
    3: ("threads race for shared memory in {}", "thread-conflict"),
    4: ("an instruction is misused in {}", None),
    5: ("the emulator cannot run {}", "not-supported"),
}
_COMPLAINT_BYTES = 512


class _Thread(threading.local):
    is_launching = False


_thread = _Thread()


class Emulator(Backend):
    limits = _SM_80
    compute_version = "8.0"
    processors = 108
    emulated = True

    def __init__(self) -> None:
        self.name = f"CUDA emulator on {cpuinfo.name()}"
        self._memory: dict[int, np.ndarray] = {}

    def allocate(self, nbytes: int) -> int:
        try:
            memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
        except (MemoryError, ValueError):
            raise DeviceError(
                f"cannot allocate {nbytes:,} bytes on the CUDA emulator",
                why="out of memory",
                fix="use smaller sizes in the emulator",
                kind="out-of-memory",
            ) from None
        address = memory.ctypes.data + -memory.ctypes.data % _ALIGNMENT
        self._memory[address] = memory
        return address

    def free(self, handle: int) -> None:
        self._memory.pop(handle, None)

    def create_log(self, nbytes: int) -> Log:
        handle = self.allocate(nbytes)
        memory = self._memory[handle]
        return Log(self, handle, memory[handle - memory.ctypes.data :][:nbytes], self.free)

    def upload(self, handle: int, source: np.ndarray) -> None:
        ctypes.memmove(handle, source.ctypes.data, source.nbytes)

    def download(self, handle: int, destination: np.ndarray) -> None:
        ctypes.memmove(destination.ctypes.data, handle, destination.nbytes)

    def synchronize(self) -> None:
        pass

    def load(self, source: str, kernels: Sequence[KernelInfo]) -> DeviceProgram:
        return self.load_either(source, "", kernels, default_arch(kernels))

    def load_either(self, source: str, ptx: str, kernels: Sequence[KernelInfo], arch: str) -> DeviceProgram:
        return EmulatedProgram(source, kernels, self.limits_for(arch), arch_number(arch))

    def limits_for(self, arch: str) -> Limits:
        return replace(self.limits, shared_bytes=Chip.of(arch_number(arch)).shared_bytes)

    def time(self, work: Callable[[], None]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


class EmulatedProgram(DeviceProgram):
    def __init__(self, source: str, kernels: Sequence[KernelInfo], limits: Limits, arch: int) -> None:
        finds_races = os.environ.get("TEX_CUDA_RACES", "").strip() not in ("", "0")
        if finds_races or has_inline_ptx(source):  # any kernel may then call the machine, which only a fiber can
            kernels = [replace(kernel, has_barrier=True) for kernel in kernels]
        text, flags = as_cpp(source, kernels, limits, arch), [*_FLAGS, _native_flag()]
        if "Free Software Foundation" in find_compiler("c++").version:
            flags.append("-fno-tree-loop-if-convert")  # GCC can vectorize neighbouring loads under conditions wrongly
        if finds_races:
            if not system().is_elf:
                what, fix = f"the emulator cannot look for races on {platform.system()}", "unset TEX_CUDA_RACES"
                raise DeviceError(
                    what, why="it finds shared memory by the headers of ELF", fix=fix, kind="not-supported"
                )
            text, flags = f"{text}\n{file_text('races.h')}", [*flags, *_RACE_FLAGS]
        self._library = Library(find_compiler("c++").shared_library(text, flags))
        self._limits, self._as_fibers = limits, {kernel.name: kernel.has_barrier for kernel in kernels}
        self._entries = {kernel.name: self._library.function(f"tex_run_{kernel.name}", "void *") for kernel in kernels}
        self._uses_copy_engine = not source.startswith(SECOND_BUILD)
        self._launch, self._parallel_for = _launcher(), native().tex_parallel_for

    def launch(self, kernel: KernelInfo, grid: Dim3, block: Dim3, shared_bytes: int, args: Sequence[bytes]) -> None:
        if math.prod(block) > self._limits.threads or shared_bytes > self._limits.shared_bytes:
            raise InternalError(f"a launch of {kernel.name} is beyond the device's limits, and was not refused")
        for kind, value in zip(kernel.params, args, strict=True):
            if kind == "tensor_map" and self._uses_copy_engine:
                check_tensor_map(value, _label(kernel))
        slots = b"".join([value.ljust(SLOT_BYTES, b"\0") for value in args])
        entry, as_fibers = self._entries[kernel.name], self._as_fibers[kernel.name]
        complaint = ffi.new("char[]", _COMPLAINT_BYTES)
        if _thread.is_launching:  # its fibers and its shared memory are in use
            raise DeviceError(
                f"the handler of a signal cannot launch {kernel.name} in the middle of another kernel",
                fix="set a flag in the handler, and launch the kernel afterwards",
            )
        try:
            _thread.is_launching = True
            status = self._launch(self._parallel_for, entry, as_fibers, grid, block, shared_bytes, slots, complaint)
        finally:
            _thread.is_launching = False
        if status < 0:
            raise take_error() or DeviceError(
                f"cannot launch {kernel.name}",
                why="there is no memory for its threads' stacks",
                fix="use fewer threads in a block, or lower TEX_NUM_THREADS",
                kind="out-of-memory",
            )
        if status > 0:
            what, error_kind = _FAILURES[status]
            raise DeviceError(
                what.format(_label(kernel)),
                why=ffi.string(complaint).decode(),
                fix="mend the kernel's source if you wrote it; if tex generated it, report the program",
                kind=error_kind,
            )


def _label(kernel: KernelInfo) -> str:
    return f"{kernel.name} (stage {kernel.stage})" if kernel.stage else kernel.name


def _native_flag() -> str:
    return "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"


@cache
def _machine() -> Library:
    """Load the machine, for good: it owns the fibers' stacks, and every program shares them."""
    return Library(find_compiler().shared_library(machine_source(), ["-O2", _native_flag(), "-pthread"]))


def _launcher() -> Any:
    return _machine().function(
        "tex_launch", "int (*)(void *, void *, int, unsigned *, unsigned *, unsigned, char *, char *)"
    )


def launch_services() -> tuple[int, int]:
    """Give the addresses of `tex_launch` and of the thread pool, for host code that launches by itself."""
    launch, pool = (int(ffi.cast("uintptr_t", x)) for x in (_launcher(), native().tex_parallel_for))
    return launch, pool
