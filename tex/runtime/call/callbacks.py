"""The way back from generated code into Python, and what a running call keeps there.

A callback may come on any thread of the pool, and may itself call a module. So nothing here belongs to a thread: it
belongs to a *caller*, a number from native/pool.c that all threads of one call share and a nested call does not.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tex.base.forks import forks_postponed
from tex.errors import ArgumentError
from tex.runtime.call.library import can_interrupt, ffi, native

if TYPE_CHECKING:
    from tex.runtime.devices.device_code import Launcher

on_device: dict[int, Launcher] = {}
errors: dict[int, BaseException] = {}
_interruptions: dict[
    int, BaseException
] = {}  # by thread, what the handler of a signal raised in the middle of a kernel


def caller() -> int:
    return int(native().tex_caller())


def callback(c_type: str, function: Callable[..., Any], failure: Any = None) -> Any:
    """Wrap `function` for C, to return `failure` if it raises and to leave the exception for `take_error`."""
    return ffi.callback(c_type.replace("(", "(*)(", 1), function, error=failure, onerror=_keep_error)


def _keep_error(_: object, error: BaseException, traceback: Any) -> None:
    errors.setdefault(caller(), error.with_traceback(traceback))


def take_error() -> BaseException | None:
    """Take what interrupted this thread's last call, or else the first exception that a callback raised during it."""
    error = _interruptions.pop(threading.get_ident(), errors.pop(caller(), None))
    # On a worker of the pool there is no line of the user's to quote.
    if (
        isinstance(error, ArgumentError)
        and error.at
        and os.path.dirname(error.at.filename) == os.path.dirname(__file__)
    ):
        return ArgumentError(error.what, why=error.why, fix=error.fix, kind=error.kind)
    return error


# Python's side of native/interrupts.c, by which Ctrl-C ends a kernel on the CPU


def _keep_interruption(_: object, error: BaseException, traceback: object) -> None:
    _interruptions[threading.get_ident()] = error


_HANDLE_SIGNALS = ffi.callback(
    "int (*)(void)", ctypes.pythonapi.PyErr_CheckSignals, error=-1, onerror=_keep_interruption
)


def watch_for_signals() -> None:
    """Let the handlers of signals run in the middle of the main thread's kernels too."""
    if can_interrupt():
        with forks_postponed():
            native().tex_python_watch(threading.main_thread().ident, _HANDLE_SIGNALS)


def interruptible(entry: Any, services: Any) -> tuple[Callable[[Any, bytes, int], int], Any]:
    """Choose what to call for a generated function, and what to give it before the records and their number."""
    return (native().tex_python_call, entry) if can_interrupt() else (entry, services)
