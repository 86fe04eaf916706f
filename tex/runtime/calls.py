"""The way back from generated code into Python, and what a running call keeps there.

A callback may come on any thread of the pool, and may itself call a module. So nothing here belongs to a thread: it
belongs to a *caller*, a number from native/pool.c that all threads of one call share and a nested call does not.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from tex.errors import ArgumentError
from tex.runtime.library import ffi, native

if TYPE_CHECKING:
    from tex.runtime.device_code import DeviceCall

on_device: dict[int, DeviceCall] = {}
errors: dict[int, BaseException] = {}


def caller() -> int:
    return int(native().tex_caller())


def callback(c_type: str, function: Callable[..., Any], failure: Any = None) -> Any:
    """A C function that returns `failure` if `function` raises, and leaves the exception for `take_error`."""
    return ffi.callback(c_type, function, error=failure, onerror=_keep_error)


def _keep_error(_: object, error: BaseException, traceback: Any) -> None:
    errors.setdefault(caller(), error.with_traceback(traceback))


def take_error() -> BaseException | None:
    """The first exception that a callback raised during this thread's last call."""
    error = errors.pop(caller(), None)
    if isinstance(error, ArgumentError) and error.at and error.at.filename == __file__:  # a worker has no user's line
        return ArgumentError(error.what, why=error.why, fix=error.fix, kind=error.kind)
    return error


def _call_packed(name: Any, records: Any, count: int, result: Any) -> int:
    from tex.runtime.packed import serve

    outer = native().tex_begin_nested_calls()
    try:
        serve(outer, ffi.string(name).decode(errors="replace"), records, count, result)
    finally:
        native().tex_end_nested_calls(outer)
    return 0


# Made on import, which happens once however many threads call, and kept for as long as C points to it.
_PACKED = callback("int(const char *, char *, int, char *)", _call_packed, -1)


@cache
def cpu_services() -> Any:
    """The table for generated code on the CPU."""
    native().tex_set_packed_handler(_PACKED)
    return native().tex_cpu_runtime()
