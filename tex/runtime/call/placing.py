"""The launcher of a call on a device: its stream, the graph that captures it, and the work that it must wait for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tex.errors import ArgumentError
from tex.runtime.call.arguments import integer_record, real_record
from tex.runtime.devices.device import Device
from tex.runtime.devices.device_code import Launcher
from tex.runtime.devices.device_module import DeviceModule
from tex.runtime.devices.streams import (
    StreamFinder,
    chosen,
    chosen_stream,
    finder_of,
    launchers,
    libraries_finders,
    owners_streams,
)
from tex.runtime.devices.views import is_torch_tensor, torch_record
from tex.runtime.ndarray import NDArray

if TYPE_CHECKING:
    from tex.runtime.backends.cuda.launcher import NativeLauncher


@contextmanager
def placed(code: DeviceModule, args: Sequence[object]) -> Iterator[Launcher]:
    """Place any call. Arrays on another device than the first's are for the host function to refuse.

    Unless the stream is chosen or captured, work on the arrays that is queued elsewhere finishes first. A graph that
    PyTorch or CuPy is capturing takes the call even if none of the arrays is theirs.
    """
    arrays = [x for x in args if isinstance(x, NDArray) and x._backend]
    if not arrays or (backend := arrays[0]._backend) is None:
        yield Launcher(Device(code.type_key, 0))
        return
    device, index = arrays[0].device, arrays[0].device.device_id
    if any(x._backend is not backend and x.device == device for x in arrays):
        raise ArgumentError(
            "the arrays were made under different settings of TEX_CUDA",
            fix="set TEX_CUDA once, before you make any array",
        )
    if device.kind != "cuda":
        yield Launcher(device, backend)
        return
    if (own := chosen_stream(index)) is None:
        finders = [x._find_stream for x in arrays if x._find_stream]
        owners = owners_streams(finders)
        others = owners_streams(x for x in libraries_finders(index) if x not in finders)
    else:
        owners, others = [own], []
    stream, is_awaited = owners[0] if owners else 0, False
    if (capture := backend.capture_of(owners + others)) is not None:
        stream = capture.stream
        for thing in (code, *(x for x in arrays if x._is_own)):
            capture.keep(thing)
    elif own is None:
        is_awaited = len(owners) > 1  # by a library whose stream is not the call's
        if is_awaited or any(x._last_stream not in (None, stream) for x in arrays):
            backend.synchronize()
    for array in arrays:
        if capture is not None or array._last_stream != stream:
            array._share()
        array._last_stream = stream
    try:
        yield backend.launcher(device, stream, capture) or Launcher(device, backend, stream, capture)
    finally:
        if is_awaited:
            backend.synchronize()


def quickly_placed(args: Sequence[Any]) -> tuple[bytes, NativeLauncher] | None:
    """Pack and place the usual call on a real GPU, or give None.

    It has plain numbers and contiguous arrays, tex's or PyTorch's. It waits for nothing, and no graph captures it.
    """
    if not launchers:
        return None
    records, arrays, index, finder = [], [], -1, None
    for x in args:
        if (kind := type(x)) is NDArray and x._is_contiguous:
            arrays.append(x)
            record, its = x._record, x._find_stream
        elif kind is float or (kind is int and abs(x) < 1 << 63):
            record, its = real_record(x) if kind is float else integer_record(x), None
        elif is_torch_tensor(x) and (record := torch_record(x)):
            if (index := x.get_device()) < 0 or index in chosen.by_device:  # PyTorch must make it ready there
                return None
            its = finder_of("torch", index)
        else:
            return None
        if its is not None and its is not (finder := finder or its):
            return None
        records.append(record)
    if not (launcher := ready_launcher(arrays[0]._view.device.device_id if arrays else index, finder)):
        return None
    for x in arrays:
        if x._backend is not launcher.backend or x._last_stream not in (launcher.stream, None):
            return None
        x._last_stream = launcher.stream
    return b"".join(records), launcher


def ready_launcher(index: int, finder: StreamFinder | None) -> NativeLauncher | None:
    """Find the launcher for the arrays of one library or of none, unless a graph is capturing or none has been made."""
    if (stream := chosen.by_device.get(index)) is None:
        stream, others = finder() if finder else 0, libraries_finders(index)
    else:
        others = []
    if not (launcher := launchers.get((index, stream))) or (stream and launcher.is_capturing(stream)):
        return None
    for find in others:
        if find is not finder and (theirs := find()) and launcher.is_capturing(theirs):
            return None
    return launcher
