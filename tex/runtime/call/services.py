"""The table of services for generated code on the CPU, and the one that is in Python: calling a packed function."""

from __future__ import annotations

import ctypes
import numbers
import struct
from functools import cache, partial
from typing import Any

import numpy as np

from tex.dtype import BOOL, DEVICE_CODES, FLOAT64, UINT64
from tex.errors import ArgumentError
from tex.runtime.call.borrowed_arrays import BorrowedArray
from tex.runtime.call.callbacks import callback, on_device, watch_for_signals
from tex.runtime.call.library import ffi, native
from tex.runtime.call.packed import registered
from tex.runtime.devices.device import cpu
from tex.runtime.devices.views import DTYPE_OF_CODE, MOST_DIMENSIONS, RECORD, View

_TEXT, _HANDLE = 3 * 256 + 8, 3 * 256 + 64  # as in native/abi.h


def _serve(caller: int, name: str, records: Any, count: int, result: Any) -> None:
    """Run a packed function for generated code. `records` and `result` point to `tex_arg`s."""
    function = registered(name)
    args = [_value(caller, *fields) for fields in RECORD.iter_unpack(ffi.unpack(records, count * RECORD.size))]
    try:
        returned = function(*args)
    finally:
        for arg in args:
            if isinstance(arg, BorrowedArray):
                arg.expire(caller)
    if result:
        ffi.memmove(result, _as_result(name, returned, RECORD.unpack(ffi.unpack(result, RECORD.size))[1]), 8)


def _value(caller: int, payload: bytes, code: int, ndim: int, device: int, *rest: int) -> object:
    (bits,) = struct.unpack("Q", payload)
    if ndim >= 0:
        _, read_only, _, *layout = rest
        shape, strides = tuple(layout[:ndim]), tuple(layout[MOST_DIMENSIONS:][:ndim])
        place = cpu() if device == DEVICE_CODES["cpu"] else on_device[caller].device
        array = BorrowedArray(View(bits, DTYPE_OF_CODE[code], shape, strides, place, bool(read_only), None))
        if place.kind == "cuda":
            array._find_stream = partial(int, on_device[caller].stream)
        return array
    if code == _TEXT:
        return ctypes.string_at(bits).decode(errors="replace")
    if code == _HANDLE:
        return ctypes.c_void_p(bits)
    if code == BOOL.code:
        return bool(bits)
    return struct.unpack({FLOAT64.code: "d", UINT64.code: "Q"}.get(code, "q"), payload)[0]


def _as_result(name: str, returned: Any, code: int) -> bytes:
    """Convert what a packed function returned to its caller's type. None gives 0."""
    dtype, value = DTYPE_OF_CODE[code], 0 if returned is None else returned
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if dtype.is_float and isinstance(value, numbers.Real):
        return struct.pack("d", value)
    if not dtype.is_float and isinstance(value, int) and dtype.holds(value):
        return struct.pack("q" if value < 0 else "Q", value)
    shown = repr(value) if isinstance(value, numbers.Real) else f"a {type(value).__name__}"
    raise ArgumentError(
        f"{name} returned {shown}, but its caller needs a number of type {dtype}",
        fix=f"return such a number from {name}",
    )


def _call_packed(name: Any, records: Any, count: int, result: Any) -> int:
    outer = native().tex_begin_nested_calls()
    try:
        _serve(outer, ffi.string(name).decode(errors="replace"), records, count, result)
    finally:
        native().tex_end_nested_calls(outer)
    return 0


# Made on import, which happens once however many threads call, and kept for as long as C points to it.
_PACKED = callback("int(const char *, char *, int, char *)", _call_packed, -1)


@cache
def cpu_services() -> Any:
    """Get the table of services for generated code on the CPU."""
    native().tex_set_packed_handler(_PACKED)
    watch_for_signals()
    return native().tex_cpu_runtime()
