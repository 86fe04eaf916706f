"""Calls that a CUDA graph captures. Their kernels run at each replay, long after the call has returned.

So their temporaries are nodes of the graph, which owns that memory. All else that they point to is kept until the
driver says that the graph, and every executable made from it, is gone.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import TYPE_CHECKING

from tex.runtime.backends.cuda import libcuda
from tex.runtime.devices import faults
from tex.runtime.devices.backend import Capture, Replay

if TYPE_CHECKING:
    from tex.runtime.backends.cuda.gpu import Gpu

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_CAPTURE_IMPLICIT = 906  # CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
_NO_DESTRUCTOR_SYNC, _MOVE = 1, 1  # flags of user objects


@contextmanager
def outside_capture() -> Iterator[None]:
    """Allow what is done once and not at each replay, such as loading a kernel, which a capture would refuse."""
    mode = c_int(_RELAXED)
    libcuda.call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        libcuda.call("cuThreadExchangeStreamCaptureMode", byref(mode))


def is_default_stream_barred() -> bool:
    """Tell whether any thread captures a stream that waits for the default one."""
    return bool(libcuda.function("cuStreamIsCapturing")(None, byref(c_int())) == _CAPTURE_IMPLICIT)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class _Kept:
    """What one graph needs. The driver's thread posts a semaphore at its end, so no Python runs there."""

    def __init__(self, graph: c_void_p) -> None:
        self.things: dict[int, object] = {}
        self._semaphore = (c_uint64 * 8)()
        _libc().sem_init(self._semaphore, 0, 0)
        notice = c_void_p()
        libcuda.call("cuUserObjectCreate", byref(notice), self._semaphore, _libc().sem_post, 1, _NO_DESTRUCTOR_SYNC)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._semaphore))  # a graph may outlive the interpreter
        libcuda.call("cuGraphRetainUserObject", graph, notice, 1, _MOVE)

    def has_ended(self) -> bool:
        """Tell whether the graph is gone. The answer is yes only once."""
        return not _libc().sem_trywait(self._semaphore)


_kept: dict[int, _Kept] = {}  # by the number of the capture


def forget_ended_graphs() -> None:
    for number, kept in list(_kept.items()):
        if kept.has_ended():
            del _kept[number]


def capture_of(gpu: Gpu, stream: int) -> Capture | None:
    """Find the capture that a stream is in. The context must be current."""
    status, number, graph = c_int(), c_uint64(), c_void_p()
    libcuda.call("cuStreamGetCaptureInfo", c_void_p(stream), byref(status), byref(number), byref(graph), None, None)
    return _Capture(gpu, stream, number.value, graph) if status.value else None


class _Capture(Capture):
    def __init__(self, gpu: Gpu, stream: int, number: int, graph: c_void_p) -> None:
        self._gpu, self.stream, self._number, self._graph = gpu, stream, number, graph

    def keep(self, thing: object) -> None:
        if self._number not in _kept:
            _kept[self._number] = self._gpu.call("join a CUDA graph", _Kept, self._graph)
        _kept[self._number].things[id(thing)] = thing

    def take(self, nbytes: int) -> int:
        request = "cuMemAllocAsync", byref(address := c_uint64()), c_size_t(max(nbytes, 1)), c_void_p(self.stream)
        self._gpu.call(f"allocate {nbytes:,} bytes in a CUDA graph", libcuda.call, *request)
        return address.value

    def give_back(self, handle: int) -> None:
        request = "cuMemFreeAsync", c_uint64(handle), c_void_p(self.stream)
        self._gpu.call("free memory in a CUDA graph", libcuda.call, *request)


class Executable(Replay):
    """A graph of tex's own, of the launches that `work` makes. Whoever has it keeps what they point to."""

    def __init__(self, gpu: Gpu, work: Callable[[Capture], None]) -> None:
        self._gpu, self._handle = gpu, c_void_p()
        with faults.recorded() as self._logs:
            gpu.call("make a CUDA graph", self._capture, work)
        weakref.finalize(self, gpu.discard, "cuGraphExecDestroy", self._handle.value or 0).atexit = False

    def _capture(self, work: Callable[[Capture], None]) -> None:
        """Use a stream of its own, which no other waits for. The default one cannot be captured."""
        stream, graph = c_void_p(), c_void_p()
        with ExitStack() as cleanup:
            libcuda.call("cuStreamCreate", byref(stream), _NON_BLOCKING)
            cleanup.callback(libcuda.function("cuStreamDestroy"), stream)
            cleanup.callback(lambda: graph and libcuda.function("cuGraphDestroy")(graph))
            libcuda.call("cuStreamBeginCapture", stream, _RELAXED)
            try:
                capture = capture_of(self._gpu, stream.value or 0)
                assert capture is not None
                work(capture)
            finally:
                status = libcuda.function("cuStreamEndCapture")(stream, byref(graph))
            if status:
                raise libcuda.error_of("cuStreamEndCapture", status)
            libcuda.call("cuGraphInstantiateWithFlags", byref(self._handle), graph, c_uint64(0))

    def launch(self, stream: int) -> None:
        self._gpu.call("launch a CUDA graph", libcuda.call, "cuGraphLaunch", self._handle, c_void_p(stream))
        for log, sites in self._logs.items():
            faults.watch(log, sites, is_captured=False)
