"""Which CUDA stream a call runs on: the one that this thread has set, or else that of an argument's library."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tex.runtime.backends.cuda.launcher import NativeLauncher

StreamFinder = Callable[[], int]
_LEGACY = 1  # another name of the default stream, 0
PER_THREAD = 2  # the handle that means another stream in each thread
UNORDERED = -1  # what DLPack's consumer names if it sees to the order itself


class _Chosen(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[int, int] = {}


chosen = _Chosen()
devices_with_streams: set[int] = set()  # where work may be queued that the default stream does not wait for
launchers: dict[tuple[int, int], NativeLauncher] = {}  # by the device, and the `identity` of each stream in use

if hasattr(os, "register_at_fork"):  # so that a child's calls come to the driver's guard
    os.register_at_fork(after_in_child=launchers.clear)


def identity(stream: int) -> int:
    """Give a number that means the same stream in all threads."""
    return threading.get_ident() if stream == PER_THREAD else stream


def library_of(array: object) -> str:
    """Name an array's library if that is one of the two that have a current stream."""
    for kind in type(array).__mro__:
        if (library := kind.__module__.partition(".")[0]) in ("torch", "cupy"):
            return library
    return ""


def finder_for(array: object, device_id: int) -> StreamFinder | None:
    """Make a function that finds an array's stream. PyTorch and CuPy are asked at each call, as theirs may change."""
    if library := library_of(array):
        devices_with_streams.add(device_id)
        return finder_of(library, device_id)
    stream = getattr(array, "__cuda_array_interface__", {}).get("stream")
    if stream and stream != _LEGACY:  # its producer leaves the waiting to whoever reads or writes the array
        devices_with_streams.add(device_id)
    return None if stream is None else lambda: int(stream)


@cache
def finder_of(library: str, device_id: int) -> StreamFinder:
    """Make the one finder that all arrays of a library share, so that a call asks it once."""
    if library == "torch":  # as its own compiler asks. `cuda.current_stream` takes longer than a launch
        return lambda: sys.modules["torch"]._C._cuda_getCurrentRawStream(device_id)
    return lambda: int(sys.modules["cupy"].cuda.get_current_stream(device_id).ptr)


def libraries_finders(device_id: int) -> list[StreamFinder]:
    """List the finders of PyTorch and CuPy, if they are at work. A finalizer may ask while either is half imported."""
    finders = []
    if getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)():
        finders.append(finder_of("torch", device_id))
    if hasattr(sys.modules.get("cupy"), "cuda"):
        finders.append(finder_of("cupy", device_id))
    return finders


def current_streams(device_id: int) -> list[int]:
    """List this thread's streams, in tex and in those libraries. Any other handle that tex has seen may be gone."""
    return [chosen_stream(device_id) or 0, *owners_streams(libraries_finders(device_id))]


def stream_to_name(array: object, device_id: int) -> int:
    """Choose the stream for which DLPack's producer is to make an array ready.

    PyTorch's and CuPy's own are followed.
    """
    stream = chosen_stream(device_id)
    if library_of(array) and stream in (None, PER_THREAD):  # PyTorch refuses the latter
        return UNORDERED
    if stream:
        devices_with_streams.add(device_id)
    return stream or _LEGACY


def chosen_stream(device_id: int) -> int | None:
    return 0 if (stream := chosen.by_device.get(device_id)) == _LEGACY else stream


def owners_streams(finders: Iterable[StreamFinder | None]) -> list[int]:
    """List the streams of the arrays' libraries, each once and in the order of the arrays."""
    streams = (find() for find in dict.fromkeys(finders) if find is not None)
    return list(dict.fromkeys(0 if x == _LEGACY else x for x in streams))
