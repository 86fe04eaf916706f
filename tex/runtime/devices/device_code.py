"""The services through which generated host code launches kernels, and keeps its temporaries on their device."""

from __future__ import annotations

import math
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from tex.base.cached_property import cached_property
from tex.errors import ArgumentError, DeviceError, ScheduleError, Span
from tex.runtime.call.callbacks import callback, caller, errors, on_device
from tex.runtime.call.library import ffi, native
from tex.runtime.call.services import cpu_services
from tex.runtime.devices.backend import Backend, Capture, KernelInfo, Limits, Scratch
from tex.runtime.devices.device import Device
from tex.runtime.devices.device_module import DeviceModule
from tex.runtime.devices.workspace import workspace

_WIDEST_COPY = 16  # bytes
_TENSOR_MAP = struct.Struct("=Qii5q5q")  # the start of a `tex_tensor_map`


def check_launch(
    kernel: KernelInfo,
    sizes: Sequence[int],
    limits: Limits,
    device: str,
    at: Span | None = None,
    bound_at: Mapping[str, Span] | None = None,
) -> None:
    """Refuse a launch beyond the limits. `sizes` is the grid, the block, and the bytes of dynamic shared memory.

    The refusal points at the line that bound the tag to blame, or else `at` the stage.
    """
    bound_at = bound_at or {}
    grid, block, shared = sizes[:3], sizes[3:6], sizes[6] + kernel.static_shared_bytes
    for level, extents, most in (("blockIdx", grid, limits.grid), ("threadIdx", block, limits.block)):
        for axis, extent, limit in zip("xyz", extents, most, strict=True):
            if extent > limit:
                what = f"{kernel.stage} needs {extent} values of {level}.{axis}, but {device} has {limit}"
                raise ScheduleError(
                    what,
                    at=bound_at.get(f"{level}.{axis}", at),
                    fix="split that loop, and bind its parts to other axes or leave one serial",
                    kind="launch-limit",
                )
    if math.prod(block) > limits.threads:
        what = f"{kernel.stage} needs {math.prod(block)} threads in a block, but {device} has {limits.threads}"
        raise ScheduleError(
            what,
            at=bound_at.get(f"threadIdx.{'xyz'[block.index(max(block))]}", at),
            why=f"its block is {' × '.join(map(str, block))}",
            fix="give threadIdx shorter loops: split them, and bind the outer parts to blockIdx",
            kind="launch-limit",
        )
    if shared > limits.shared_bytes:
        raise ScheduleError(
            f"{kernel.stage} needs {shared} bytes of shared memory, but {device} has {limits.shared_bytes}",
            at=at,
            why=f"a block holds {', '.join(kernel.shared_buffers)}",
            fix="compute the shared stages at a deeper loop, or make the tiles smaller",
            kind="launch-limit",
        )


_watched: ContextVar[list[Device] | None] = ContextVar("watched", default=None)


@contextmanager
def watching_devices() -> Iterator[list[Device]]:
    """Collect the device of each call that this thread makes in the block."""
    token = _watched.set(devices := list[Device]())
    try:
        yield devices
    finally:
        _watched.reset(token)


running_code: dict[int, DeviceModule] = {}  # by the caller, as `on_device` has its launcher


class Launcher:
    """Where the kernels of calls go. This one launches them from Python.

    Without a `backend`, the device is opened only once the host function has accepted the arguments.
    """

    def __init__(
        self, device: Device, backend: Backend | None = None, stream: int = 0, capture: Capture | None = None
    ) -> None:
        self.device, self.stream, self.capture, self._caller = device, stream, capture, native().tex_caller
        if backend is not None:
            self.backend = backend

    @cached_property
    def backend(self) -> Backend:
        return self.device.backend

    @property
    def scratch(self) -> Scratch:
        return self.capture or workspace(self.backend, self.stream)

    def drop_temporaries(self) -> None:
        """Give `scratch` back those that this launcher keeps from call to call."""

    def run(self, code: DeviceModule, entry: Any, records: bytes, count: int) -> bool:
        """Call a host function and say whether it failed. What a callback raised is left for `take_error`."""
        own = self._caller()
        on_device[own], running_code[own] = self, code
        if (devices := _watched.get()) is not None:
            devices.append(self.device)
        try:
            return self._enter(code, entry, records, count) != 0 or own in errors  # a release cannot report one
        finally:
            del on_device[own], running_code[own]

    def _enter(self, code: DeviceModule, entry: Any, records: bytes, count: int) -> int:
        return int(entry(_services(), records, count))


def take(name: Any, nbytes: int) -> Any:
    try:
        return ffi.cast("void *", on_device[caller()].scratch.take(max(nbytes, 0)))
    except DeviceError as error:
        what = f"cannot allocate {ffi.string(name).decode(errors='replace')}"
        raise DeviceError(
            what,
            why=": ".join(filter(None, [error.what, error.why])),
            fix="make that temporary smaller, with compute_at or compute_inline",
            kind=error.kind,
        ) from None


def give_back(memory: Any) -> None:
    if memory:
        on_device[caller()].scratch.give_back(int(ffi.cast("uintptr_t", memory)))


def checked_arguments(
    backend: Backend, code: DeviceModule, number: int, sizes: Sequence[int], pointers: Any
) -> tuple[list[bytes], bool]:
    """Read the arguments of a launch, and say whether they suit the aligned build. One that cannot run is refused."""
    check_launch(kernel := code.kernels[number], sizes, code.limits_on(backend), backend.name)
    args = [ffi.unpack(pointers[n], size) for n, size in enumerate(code.argument_sizes[number])]
    missed = [n for n, arg in zip(kernel.alignments, args, strict=False) if int.from_bytes(arg[:8], sys.byteorder) % n]
    if max(missed, default=0) > _WIDEST_COPY:
        raise ArgumentError(
            f"{kernel.stage} gives tensor cores an array, which must start at a multiple of {max(missed)} bytes",
            fix="pass a copy of it, not a view into the middle of another array",
            kind="argument-mismatch",
        )
    maps = (arg for kind, arg in zip(kernel.params, args, strict=True) if kind == "tensor_map")
    return args, not missed and all(map(_suits_copy_engine, maps))


def _suits_copy_engine(tensor_map: bytes) -> bool:
    address, _, rank, *layout = _TENSOR_MAP.unpack_from(tensor_map)
    shape, strides = layout[:rank], layout[5:][1:rank]
    return all(0 < x < 1 << 31 for x in shape) and not any(x % _WIDEST_COPY for x in (address, *strides))


def _launch(number: int, size_array: Any, pointers: Any) -> int:
    sizes, launcher, code = ffi.unpack(size_array, 7), on_device[caller()], running_code[caller()]
    if min(sizes[:6]) > 0:
        args, is_aligned = checked_arguments(backend := launcher.backend, code, number, sizes, pointers)
        backend.use_stream(launcher.stream)
        program = code.program_for(backend, is_aligned)
        program.launch(code.kernels[number], tuple(sizes[:3]), tuple(sizes[3:6]), sizes[6], args)
    return 0


# Made on import, which happens once however many threads call, and kept for as long as C points to them.
_CALLBACKS = (
    callback("void *(const char *, int64_t)", take),
    callback("void(void *)", give_back),
    callback("int(int, const int64_t *, char **)", _launch, -1),
)


@cache
def _services() -> Any:
    """Get the table of services for generated code that launches kernels."""
    cpu_services()
    return native().tex_device_runtime(*_CALLBACKS)
