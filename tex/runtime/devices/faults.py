"""What code found as it ran: an index outside its tensor, or an assertion that failed.

Such code takes one more array, its log, with a row for each test: whether it failed, and the index. A call on a device
does not wait to read that. Its fault is raised once, by the next copy, sync or call; or else it is printed at exit.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tex.errors import ArgumentError, Span, TexError
from tex.runtime.devices.backend import Backend, Log

_ASSERTION = 2  # in a log; a subscript's fault is 1


def log_dtype(device: str) -> str:
    return "int32" if device == "hlsl" else "int64"


class FaultSites(NamedTuple):
    """The tests that one function makes as it runs."""

    function: str
    sites: Sequence[tuple[str, Span]]  # a message and a line for each
    dtype: str  # of the log

    def first_fault(self, log: bytes | bytearray, is_late: bool = False) -> ArgumentError | None:
        call = f"an earlier call of {self.function}" if is_late else "the call"
        for (what, at), (fault, index) in zip(self.sites, np.frombuffer(log, self.dtype).reshape(-1, 2), strict=True):
            if fault == _ASSERTION:
                why = f"the outputs of {call} are not to be used"
                return ArgumentError(
                    what,
                    at=at,
                    why=why,
                    fix="pass data for which the assertion holds, or mend it",
                    kind="assertion-failed",
                )
            if fault:
                return ArgumentError(
                    f"{what} {index}",
                    at=at,
                    why=f"{call} left that element alone and went on, so its outputs are not to be used",
                    fix="mend the indices, or guard the access with a condition",
                    kind="index-out-of-bounds",
                )
        return None


class _Thread(threading.local):
    awaited: dict[Log, FaultSites] | None = None
    recorded: dict[Log, FaultSites] | None = None


unread: dict[Log, FaultSites] = {}  # those of queued calls, oldest first
_replayed: set[Log] = set()  # which a CUDA graph may write at any time, so that they stay unread
_thread = _Thread()


def is_awaited() -> bool:
    return _thread.awaited is not None


def watch(log: Log, sites: FaultSites, is_captured: bool) -> None:
    """Have a log read later.

    The kernels that may write it must be queued already, as another thread may read it at once.
    """
    if _thread.recorded is not None:
        _thread.recorded[log] = sites
        return
    if is_captured:
        _replayed.add(log)
    (unread if is_captured or _thread.awaited is None else _thread.awaited)[log] = sites
    log.follow()


@contextmanager
def recorded() -> Iterator[dict[Log, FaultSites]]:
    """Collect the logs of this thread's calls in the block, for a graph that will `watch` them at each replay."""
    _thread.recorded = logs = dict[Log, FaultSites]()
    try:
        yield logs
    finally:
        _thread.recorded = None


@contextmanager
def awaited() -> Iterator[None]:
    """Raise the faults of this thread's calls in the block at its end, and to no other thread."""
    outer, logs = _thread.awaited, dict[Log, FaultSites]()
    _thread.awaited = logs
    try:
        yield
    except BaseException:
        unread.update(logs)
        raise
    finally:
        _thread.awaited = outer
    _raise_first(logs, is_late=False)


def raise_arrived() -> None:
    """Raise a fault that has arrived. Only then does this wait, as the rest of that row may be on its way."""
    for log in list(unread):
        if log.is_marked():
            _raise_queued(log.backend)


def raise_any(backend: Backend) -> None:
    """Wait for a device's logs and raise their fault, before a copy or a sync that would wait anyway."""
    if unread:
        _raise_queued(backend)
        raise_arrived()


def _raise_queued(backend: Backend) -> None:
    own = {log: sites for log, sites in list(unread.items()) if log.backend is backend}
    if own and not backend.is_capturing:
        for log in own.keys() - _replayed:
            unread.pop(log, None)
        _raise_first(own, is_late=True)


def _raise_first(logs: dict[Log, FaultSites], is_late: bool) -> None:
    """Raise the first fault in these logs, and clear them all: one bad array usually reaches several calls."""
    try:
        for backend in {log.backend for log in logs}:
            backend.synchronize()
    except BaseException:
        unread.update(logs)
        raise
    faults = [sites.first_fault(content, is_late) for log, sites in logs.items() if (content := log.take())]
    if fault := next(filter(None, faults), None):
        raise fault


@atexit.register
def _report_at_exit() -> None:
    for backend in {log.backend for log in list(unread)}:
        try:
            _raise_queued(backend)
        except TexError as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
            _fail_at_exit()


def _fail_at_exit() -> None:
    """Make the process exit with 1. Python has settled its status by now, so C's handlers change it, last first."""
    libc = ctypes.CDLL(None)
    for handler, argument in (libc._exit, 1), (libc.fflush, None):
        libc["__cxa_atexit"](handler, ctypes.c_void_p(argument), None)


if hasattr(os, "register_at_fork"):  # the child has neither those calls nor the memory of their logs
    os.register_at_fork(after_in_child=unread.clear)
