"""NVIDIA's driver library.

Each function is asked for in the form that it had in CUDA 12.0, which later drivers keep.
"""

from __future__ import annotations

import ctypes
import os
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from functools import cache
from typing import Any

from tex.base.extras import install_line
from tex.errors import DeviceError, Kind

_CUDA_12 = 12000
_OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
_AFTER_A_FAULT = "run `tex doctor`; if a kernel has faulted, mend it and start the process again"


class DriverError(Exception):
    """A status other than CUDA_SUCCESS."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.kind: Kind | None = "out-of-memory" if status == _OUT_OF_MEMORY else None
        self.fix = "use smaller shapes, or free other arrays" if self.kind else _AFTER_A_FAULT


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


@cache
def function(name: str) -> Any:
    """Find a function that returns a status. Handles and sizes must be values of ctypes, or they are cut to 32 bits."""
    library().cuGetProcAddress_v2(name.encode(), byref(found := c_void_p()), _CUDA_12, c_uint64(0), None)
    if not found.value:
        raise DriverError(f"the driver has no {name}")
    return ctypes.CFUNCTYPE(c_int)(found.value)


def call(name: str, *args: object) -> None:
    if status := function(name)(*args):
        raise error_of(name, status)


def error_of(name: str, status: int) -> DriverError:
    function("cuGetErrorString")(status, byref(text := c_char_p()))
    return DriverError(f"{name}: {(text.value or b'unknown error').decode(errors='replace')} ({status})", status)


def count_devices() -> int:
    """Start the driver, and count its GPUs."""
    if (major := major_version()) in (None, 11):
        raise DriverError("NVIDIA's driver is too old" if major else "NVIDIA's driver library cannot be loaded")
    call("cuInit", 0)
    call("cuDeviceGetCount", byref(count := c_int()))
    return count.value


@cache
def version() -> int | None:
    """Find the latest CUDA whose code the driver runs, as 12040 for 12.4. Any before 12 counts as 11."""
    try:
        if not hasattr(library(), "cuGetProcAddress_v2"):
            return 11000
        call("cuDriverGetVersion", byref(number := c_int()))
    except (OSError, DriverError):
        return None
    return number.value


def major_version() -> int | None:
    """Give the first part of `version`, or None without a driver."""
    return None if (number := version()) is None else number // 1000


def too_old_for(part: str) -> DeviceError:
    """Make the refusal of a part of CUDA 13 on a driver for CUDA 12."""
    return DeviceError(
        f"NVIDIA's driver is too old for {part}",
        why=f"it runs CUDA {major_version()}",
        fix=f"install release 580 or later of the driver, or run `{install_line('cuda12')}`",
    )


def check_is_recent() -> None:
    if major_version() == 11:
        raise DeviceError(
            "NVIDIA's driver is too old",
            why="it is from before CUDA 12",
            fix="install release 525 or later of the driver, or set TEX_CUDA=emulate",
        )
