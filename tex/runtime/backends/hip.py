"""The one device for HIP: the emulator, with the wavefronts and the limits of AMD's gfx90a. tex drives no AMD GPU."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache

from tex.base import cpuinfo
from tex.errors import DeviceError, warn
from tex.runtime.backends.cuda.emulator.device import EmulatedProgram, Emulator
from tex.runtime.devices.backend import Backend, DeviceProgram, KernelInfo, Limits


class _HipEmulator(Emulator):
    limits = Limits(threads=1024, block=(1024,) * 3, grid=((1 << 31) - 1,) * 3, shared_bytes=64 << 10, warp_size=64)
    compute_version = "9.0"
    processors = 104

    def __init__(self) -> None:
        super().__init__()
        self.name = f"HIP emulator on {cpuinfo.name()}"

    def load_either(self, source: str, ptx: str, kernels: Sequence[KernelInfo], arch: str) -> DeviceProgram:
        return EmulatedProgram(source, kernels, self.limits, arch=0)

    def limits_for(self, arch: str) -> Limits:
        return self.limits


def exists(index: int) -> bool:
    """Tell whether the emulator was asked for, as only then does it count as a device."""
    return index == 0 and os.environ.get("TEX_HIP", "").strip() == "emulate"


def open_device(index: int) -> Backend:
    if index != 0:
        raise DeviceError(f"there is no HIP device {index}", why="the emulator is one device", fix="use index 0")
    if not exists(0):
        _warn_of_emulation()
    return _EMULATOR


_EMULATOR = _HipEmulator()


@cache
def _warn_of_emulation() -> None:
    warn(
        "HIP kernels run in an emulator on the CPU, and their timings say nothing of a GPU\n"
        "  fix: set TEX_HIP=emulate to accept this; for an AMD GPU, compile get_source() with hipcc"
    )
