"""Which CUDA device an index means.

`TEX_CUDA` is `gpu`, `emulate`, or `auto`: a GPU if the machine has any, and otherwise the emulator, with a warning.
It is read each time that a device is used by its name.
"""

from __future__ import annotations

import ctypes
import os
import threading
from functools import cache

from tex.base.extras import install_line
from tex.base.forks import ForkGuard, forks_postponed, open_in_child
from tex.errors import DeviceError, suggest, warn
from tex.runtime.backends.cuda import libcuda
from tex.runtime.backends.cuda.emulator.device import Emulator
from tex.runtime.backends.cuda.gpu import Gpu
from tex.runtime.backends.cuda.toolkits import fitting_extra
from tex.runtime.devices.backend import Backend

_MODES = "auto", "gpu", "emulate"
_DEVICE_ORDINAL = 9  # an attribute of a pointer
_opening = open_in_child(threading.RLock())  # memory belongs to the object that allocated it, so a device has only one


def open_device(index: int) -> Backend:
    """Open a device, which is the same object every time. The emulator is one device, number 0."""
    if gpu := real_device(index):
        return gpu
    mode = _mode()
    if mode != "emulate":
        count, why = _survey()
        if count:
            raise DeviceError(f"there is no CUDA device {index}", fix=f"use an index from 0 to {count - 1}")
        libcuda.check_is_recent()
        if mode == "gpu":
            fix = f"install NVIDIA's driver and `{install_line(fitting_extra())}`, or set TEX_CUDA=emulate"
            raise DeviceError("TEX_CUDA=gpu, but no GPU was found", why=why, fix=fix)
    if index != 0:
        raise DeviceError(f"there is no CUDA device {index}", why="the emulator is one device", fix="use index 0")
    with _opening:
        if mode == "auto":
            _warn_of_emulation(why)
        return _emulator()


def real_device(index: int) -> Backend | None:
    """Open the GPU with this index, or give None if there is none or `TEX_CUDA=emulate`. This never warns."""
    if _mode() == "emulate":
        return None
    count, _ = _survey()
    with _opening:
        return _gpu(index) if 0 <= index < count else None


def exists(index: int) -> bool:
    """Tell whether this is a real GPU, or the emulator where that was asked for. Asking creates no context."""
    count = 1 if _mode() == "emulate" else _survey()[0]
    return 0 <= index < count


def index_holding(address: int) -> int:
    """Find the GPU that has this memory."""
    if not address or _mode() == "emulate" or _survey()[0] < 2:
        return 0
    index = ctypes.c_int()
    failed = libcuda.function("cuPointerGetAttribute")(ctypes.byref(index), _DEVICE_ORDINAL, ctypes.c_uint64(address))
    return 0 if failed else index.value


def _mode() -> str:
    mode = os.environ.get("TEX_CUDA", "").strip() or "auto"
    if mode not in _MODES:
        raise DeviceError(f"TEX_CUDA cannot be {mode!r}", fix=suggest(mode.lower(), _MODES), kind="unknown-name")
    return mode


@cache
@forks_postponed()  # a child must find the driver either unopened or guarded
def _survey() -> tuple[int, str]:
    """Count the GPUs; if there are none, give the reason."""
    try:
        if not (count := libcuda.count_devices()):
            return 0, "the driver lists no device"
    except libcuda.DriverError as error:
        return 0, str(error)
    _guard()
    return count, ""


@cache
def _guard() -> ForkGuard:
    """Guard the driver from forks. Counting the GPUs is enough to make it useless in a child."""
    return ForkGuard("CUDA")


@cache
def _gpu(index: int) -> Gpu:
    return Gpu(index, _guard())


@cache
def _emulator() -> Emulator:
    return Emulator()


@cache
def _warn_of_emulation(why: str) -> None:
    warn(
        "no GPU was found, so CUDA kernels run in an emulator on the CPU, and their timings say nothing of a GPU\n"
        f"  why: {why}\n"
        "  fix: set TEX_CUDA=emulate to accept this, or TEX_CUDA=gpu to make it an error"
    )
