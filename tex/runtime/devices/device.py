"""Devices: where arrays live and kernels run."""

from __future__ import annotations

import importlib
import numbers
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tex.base import cpuinfo
from tex.base.lazy_imports import fetch
from tex.dtype import DEVICE_CODES, FOREIGN_DEVICES
from tex.errors import DeviceError, suggest
from tex.runtime.devices.backend import Backend
from tex.runtime.devices.faults import raise_any
from tex.runtime.devices.streams import chosen

if TYPE_CHECKING:
    from ctypes import c_void_p

    from tex.target.target import Target

_KINDS = {"cpu": "cpu", "llvm": "cpu", "c": "cpu", "cuda": "cuda", "gpu": "cuda", "opencl": "opencl", "cl": "opencl"}
_KINDS |= {"stackvm": "cpu", "rocm": "rocm", "hip": "rocm", "hlsl": "hlsl"} | {
    str(code): kind for kind, code in DEVICE_CODES.items()
}
_DRIVERS = {"cuda": "cuda.devices", "opencl": "opencl", "rocm": "hip", "hlsl": "hlsl"}


@dataclass(frozen=True)
class Device:
    """A place where arrays live and kernels run, as `tex.cpu()` or `tex.cuda()` names it.

    Naming a device touches no driver; using it does.

    Args:
        kind: "cpu", "cuda", "opencl", "rocm" or "hlsl".
        device_id: its number among the devices of that kind.
    """

    kind: str
    device_id: int

    @property
    def device_type(self) -> int:
        """DLPack's code for this kind of device."""
        return DEVICE_CODES[self.kind]

    @property
    def _driver(self) -> Any:
        return importlib.import_module(f"tex.runtime.backends.{_DRIVERS[self.kind]}")

    @property
    def backend(self) -> Backend:
        """The driver's side of the device, which is opened at the first use."""
        if self.kind == "cpu":
            raise DeviceError(
                "the CPU has no such property: it belongs to CUDA and OpenCL devices",
                fix="ask tex.cuda() or tex.opencl()",
            )
        backend: Backend = self._driver.open_device(self.device_id)
        return backend

    @property
    def exist(self) -> bool:
        """Whether the hardware is there. The CUDA emulator counts only under `TEX_CUDA=emulate`."""
        if self.kind not in ("opencl", "hlsl"):
            return self.kind == "cpu" or bool(self._driver.exists(self.device_id))
        try:
            return self.backend is not None
        except DeviceError:
            return False

    @property
    def emulated(self) -> bool:
        """Whether kernels run in the emulator, so that a program can choose smaller sizes."""
        return self.kind in ("cuda", "rocm") and self.backend.emulated

    def sync(self, stream: object = None) -> None:
        """Wait until all work on the device is done, and raise any fault that it met.

        Args:
            stream: accepted as in TVM. All streams are waited for.
        """
        if self.kind != "cpu":
            raise_any(self.backend)
            self.backend.synchronize()

    def create_raw_stream(self) -> int:
        """Create a CUDA stream and return its handle, which is 0 where all work runs in one order anyway."""
        return 0 if self.kind == "cpu" else self.backend.create_stream()

    def set_raw_stream(self, stream: int | c_void_p | None) -> None:
        """Queue this thread's later calls on a CUDA stream.

        Args:
            stream: the stream's handle, or None to follow the streams of the arguments again.
        """
        handle = getattr(stream, "value", stream)
        if handle is not None and (not isinstance(handle, numbers.Integral) or not 0 <= int(handle) < 1 << 64):
            fix = "give create_raw_stream(), or a PyTorch stream's cuda_stream, or a CuPy stream's ptr"
            raise DeviceError(f"{stream!r} is not the handle of a stream", fix=fix)
        if self.kind == "cuda":
            chosen.by_device.pop(self.device_id, None)
            if handle is not None:
                chosen.by_device[self.device_id] = int(handle)

    def free_raw_stream(self, stream: int) -> None:
        """Free a stream, whose queued work still runs.

        Args:
            stream: a handle from `create_raw_stream`.
        """
        if self.kind == "cuda" and stream:
            if chosen.by_device.get(self.device_id) == stream:
                self.set_raw_stream(None)
            self.backend.free_stream(stream)

    @property
    def device_name(self) -> str:
        """The name of the hardware."""
        return cpuinfo.name() if self.kind == "cpu" else self.backend.name

    @property
    def compute_version(self) -> str:
        """The compute capability, such as "8.0"; or the version of OpenCL."""
        return self.backend.compute_version

    @property
    def max_threads_per_block(self) -> int:
        """The most threads that a block may have."""
        return self.backend.limits.threads

    @property
    def max_thread_dimensions(self) -> list[int]:
        """The largest extents of `threadIdx.x`, `.y` and `.z`."""
        return list(self.backend.limits.block)

    @property
    def max_shared_memory_per_block(self) -> int:
        """The most bytes of shared memory that a block may take."""
        return self.backend.limits.shared_bytes

    @property
    def warp_size(self) -> int:
        """The number of threads that run in lockstep."""
        return self.backend.limits.warp_size

    @property
    def multi_processor_count(self) -> int:
        """The number of processors that each run whole blocks."""
        return self.backend.processors

    def __repr__(self) -> str:
        return f"{self.kind}({self.device_id})"


class _ForeignDevice(Device):
    """A device that only TVM has. Programs name it to ask whether it exists."""

    exist = False

    def _refuse(self) -> Any:
        fix = "use tex.cpu(), tex.cuda() or tex.opencl()"
        raise DeviceError(f"tex does not have the device {self.kind}", fix=fix, kind="not-supported")

    device_type = _driver = property(_refuse)


def device(dev_type: Device | Target | str | int, dev_id: int = 0) -> Device:
    """Name a device of any kind.

    Args:
        dev_type: a name such as "cuda" or "cuda:1", a whole target, or DLPack's code.
        dev_id: its number among the devices of that kind.
    """
    if isinstance(dev_type, Device):
        return dev_type
    if isinstance(dev_type, dict) or str(dev_type).lstrip().startswith("{"):  # a target as JSON, which is rare
        dev_type = fetch("tex.target.target:Target")(dev_type)
    name, _, number = (str(dev_type).split() or [""])[0].partition(":")
    if name in FOREIGN_DEVICES:
        return _ForeignDevice(name, dev_id)
    if name not in _KINDS:
        raise DeviceError(f"unknown device {name!r}", fix=suggest(name.lower(), DEVICE_CODES), kind="unknown-name")
    index = int(number) if number.isdecimal() else number or dev_id
    if not isinstance(index, numbers.Integral) or not 0 <= int(index) < 1 << 15:
        raise DeviceError(f"{index!r} is not the number of a device", fix="number devices from 0, as in tex.cuda(0)")
    return Device(_KINDS[name], 0 if _KINDS[name] == "cpu" else int(index))


def cpu(dev_id: int = 0) -> Device:
    """Name the CPU.

    Args:
        dev_id: accepted as in TVM. Every number means the same device.
    """
    return device("cpu", dev_id)


def cuda(dev_id: int = 0) -> Device:
    """Name a CUDA GPU, or the emulator that stands in for one.

    Args:
        dev_id: the GPU's number.
    """
    return device("cuda", dev_id)


def cuda_holding(address: int) -> Device:
    """Find the GPU whose memory has this address."""
    return cuda(cuda()._driver.index_holding(address))


def opencl(dev_id: int = 0) -> Device:
    """Name an OpenCL device.

    Args:
        dev_id: its number among the devices that work, with GPUs first.
    """
    return device("opencl", dev_id)


def rocm(dev_id: int = 0) -> Device:
    """Name the device that runs HIP kernels.

    Args:
        dev_id: its number.
    """
    return device("rocm", dev_id)


def hlsl(dev_id: int = 0) -> Device:
    """Name a device that runs HLSL shaders.

    Args:
        dev_id: its number, with GPUs first.
    """
    return device("hlsl", dev_id)
