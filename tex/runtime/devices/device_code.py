"""The services through which generated host code launches kernels, and keeps its temporaries on their device."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

from tex.base.cached_property import cached_property
from tex.errors import ArgumentError, DeviceError, ScheduleError, Span
from tex.runtime.call.callbacks import callback, caller, errors, on_device
from tex.runtime.call.library import ffi, native
from tex.runtime.call.services import cpu_services
from tex.runtime.devices.backend import Backend, Capture, KernelInfo, Limits, Scratch
from tex.runtime.devices.device import Device
from tex.runtime.devices.device_module import DeviceModule
from tex.runtime.devices.streams import chosen_stream, libraries_finders, owners_streams
from tex.runtime.devices.workspace import workspace
from tex.runtime.ndarray import NDArray

_WIDEST_COPY = 16  # bytes


def check_launch(kernel: KernelInfo, sizes: Sequence[int], limits: Limits, device: str, at: Span | None = None) -> None:
    """Refuse a launch beyond the limits. `sizes` is the grid, the block, and the bytes of dynamic shared memory."""
    grid, block, shared = sizes[:3], sizes[3:6], sizes[6] + kernel.static_shared_bytes
    for level, extents, most in (("blockIdx", grid, limits.grid), ("threadIdx", block, limits.block)):
        for axis, extent, limit in zip("xyz", extents, most, strict=True):
            if extent > limit:
                what = f"{kernel.stage} needs {extent} values of {level}.{axis}, but {device} has {limit}"
                raise ScheduleError(
                    what,
                    at=at,
                    fix="split that loop, and bind its parts to other axes or leave one serial",
                    kind="launch-limit",
                )
    if math.prod(block) > limits.threads:
        what = f"{kernel.stage} needs {math.prod(block)} threads in a block, but {device} has {limits.threads}"
        raise ScheduleError(
            what,
            at=at,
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


class Queue(NamedTuple):
    """Where the kernels of a call go."""

    stream: int
    capture: Capture | None


class DeviceCall:
    """A running call. Its device is opened only once the host function has accepted the arguments."""

    def __init__(self, code: DeviceModule, args: Sequence[object]) -> None:
        self.code, self._arrays = code, [x for x in args if isinstance(x, NDArray) and x._backend]
        self.device = self._arrays[0].device if self._arrays else Device(code.type_key, 0)
        self._is_awaited = False  # by a library whose stream is not the call's

    @property
    def backend(self) -> Backend:
        """The backend of the call's arrays.

        Those on another device than the first's are for the host function to refuse.
        """
        backends = {x._backend: None for x in self._arrays if x._backend}
        if len(backends) > 1 and all(x.device == self.device for x in self._arrays):
            raise ArgumentError("the arrays were made under different settings of TEX_CUDA or TEX_CUDA_DRIVER")
        return next(iter(backends)) if backends else self.device.backend

    @cached_property
    def queue(self) -> Queue:
        """The stream of the call.

        Unless that is chosen or captured, work on the arrays that is queued elsewhere finishes first. A graph that
        PyTorch or CuPy is capturing takes the call even if none of the arrays is theirs.
        """
        if self.device.kind != "cuda":
            return Queue(0, None)
        backend, index = self.backend, self.device.device_id
        if (chosen := chosen_stream(index)) is None:
            finders = [x._find_stream for x in self._arrays if x._find_stream]
            owners = owners_streams(finders)
            others = owners_streams(x for x in libraries_finders(index) if x not in finders)
        else:
            owners, others = [chosen], []
        stream = owners[0] if owners else 0
        if (capture := backend.capture_of(owners + others)) is not None:
            stream = capture.stream
            for thing in (self.code, *(x for x in self._arrays if x._is_own)):
                capture.keep(thing)
        elif chosen is None:
            self._is_awaited = len(owners) > 1
            if self._is_awaited or any(x._last_stream not in (None, stream) for x in self._arrays):
                backend.synchronize()
        for array in self._arrays:
            array._last_stream = stream
        return Queue(stream, capture)

    @property
    def stream(self) -> int:
        return self.queue.stream

    @property
    def scratch(self) -> Scratch:
        return self.queue.capture or workspace(self.backend, self.stream)

    def run(self, entry: Any, records: bytes, count: int) -> bool:
        """Call a host function and say whether it failed. What a callback raised is left for `take_error`."""
        on_device[own := caller()] = self
        if (devices := _watched.get()) is not None:
            devices.append(self.device)
        try:
            return bool(entry(_services(), records, count)) or own in errors  # a release cannot report one
        finally:
            del on_device[own]
            if self._is_awaited:
                self.backend.synchronize()


def _allocate(name: Any, nbytes: int) -> Any:
    try:
        return ffi.cast("void *", on_device[caller()].scratch.take(max(nbytes, 0)))
    except DeviceError as error:
        what = f"cannot allocate {ffi.string(name).decode(errors='replace')}"
        raise DeviceError(what, why=": ".join(filter(None, [error.what, error.why])), kind=error.kind) from None


def _release(memory: Any) -> None:
    if memory:
        on_device[caller()].scratch.give_back(int(ffi.cast("uintptr_t", memory)))


def _is_aligned(kernel: KernelInfo, args: Sequence[bytes]) -> bool:
    missed = [n for n, arg in zip(kernel.alignments, args, strict=False) if int.from_bytes(arg, sys.byteorder) % n]
    if max(missed, default=0) > _WIDEST_COPY:
        raise ArgumentError(
            f"{kernel.stage} gives tensor cores an array, which must start at a multiple of {max(missed)} bytes",
            fix="pass a copy of it, not a view into the middle of another array",
            kind="argument-mismatch",
        )
    return not missed


def _launch(number: int, size_array: Any, pointers: Any) -> int:
    sizes, call = ffi.unpack(size_array, 7), on_device[caller()]
    if min(sizes[:6]) > 0:
        code, backend, kernel = call.code, call.backend, call.code.kernels[number]
        check_launch(kernel, sizes, code.limits_on(backend), backend.name)
        args = [ffi.unpack(pointers[n], size) for n, size in enumerate(code.argument_sizes[number])]
        backend.use_stream(call.stream)
        code.program_for(backend, _is_aligned(kernel, args)).launch(
            kernel, tuple(sizes[:3]), tuple(sizes[3:6]), sizes[6], args
        )
    return 0


# Made on import, which happens once however many threads call, and kept for as long as C points to them.
_CALLBACKS = (
    callback("void *(const char *, int64_t)", _allocate),
    callback("void(void *)", _release),
    callback("int(int, const int64_t *, char **)", _launch, -1),
)


@cache
def _services() -> Any:
    """Get the table of services for generated code that launches kernels."""
    cpu_services()
    return native().tex_device_runtime(*_CALLBACKS)
