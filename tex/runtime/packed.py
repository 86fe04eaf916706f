"""Packed functions: Python functions that generated code calls by name, as `tir.call_packed` asks."""

from __future__ import annotations

import builtins
import ctypes
import itertools
import numbers
import re
import struct
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, TypeVar, overload

import numpy as np

from tex import cpuinfo
from tex.dtype import BOOL, DEVICE_CODES, FLOAT64, SCALAR_TYPES, UINT64
from tex.errors import ArgumentError, suggest
from tex.runtime.blas import batch_matmul, matmul
from tex.runtime.calls import on_device
from tex.runtime.devices import cpu
from tex.runtime.library import ffi
from tex.runtime.loans import LentArray
from tex.runtime.views import MOST_DIMENSIONS, RECORD, View

F = TypeVar("F", bound=Callable[..., Any])

_TEXT, _HANDLE = 3 * 256 + 8, 3 * 256 + 64  # as in native/abi.h
_OF_THIS_PROCESS = "tex.process."
_DTYPES = {dtype.code: dtype for dtype in SCALAR_TYPES}


def _evict_caches(*args: object) -> None:
    """For `time_evaluator(f_preproc=...)`: fill this core's caches with something else."""
    np.ones(2 * max(map(cpuinfo.cache_bytes, (2, 3))), np.uint8).max()


def _in_module(module: str, name: str) -> Callable[..., Any]:
    """Imported at its first call, as few programs need it."""
    return lambda *args: getattr(import_module(f"tex.runtime.{module}"), name)(*args)


_functions: dict[str, Callable[..., Any]] = {
    "cache_flush_cpu_non_first_arg": _evict_caches,
    "tvm.contrib.cblas.matmul": matmul,
    "tvm.contrib.cblas.batch_matmul": batch_matmul,
    "tvm.contrib.cblas.batch_matmul_iterative": batch_matmul,
    "tvm.contrib.cublas.matmul": _in_module("nvidia", "matmul"),
    "tex.cudnn.conv2d": _in_module("nvidia", "conv2d"),
    "tex.aot": _in_module("aot", "call"),
}
_owners: dict[str, object] = {}  # for each of the users' names, the module that registered it


@overload
def register_func(func_name: F, f: None = None, override: bool = False) -> F: ...
@overload
def register_func(func_name: str, f: F, override: bool = False) -> F: ...
@overload
def register_func(func_name: str, f: None = None, override: bool = False) -> Callable[[F], F]: ...
def register_func(func_name: Any, f: Any = None, override: bool = False) -> Any:
    """Give a function a global name. It is also a decorator, which without a name takes the function's own.

    To replace one needs `override`; but not in a notebook, where a cell that runs again replaces what cells registered.
    """
    if callable(func_name) and f is None:
        func_name, f = getattr(func_name, "__name__", None), func_name
    if not isinstance(func_name, str):
        raise ArgumentError(
            f"a function's name must be a string, not {func_name!r}", fix='call tex.register_func("name", function)'
        )
    if f is None:
        return partial(register_func, func_name, override=override)
    if not callable(f):
        raise ArgumentError(f"cannot register {f!r} as {func_name!r}: it is not a function")
    owner = sys._getframe(1).f_globals.get("__name__", "")
    is_run_again = _owners.get(func_name) == owner and hasattr(builtins, "get_ipython")  # there while a cell runs
    if func_name in _functions and not override and not is_run_again:
        raise ArgumentError(f"a function is already registered as {func_name!r}", fix="pass override=True")
    _functions[func_name], _owners[func_name] = f, owner
    return f


def register_for_this_process(description: str, function: Callable[..., Any]) -> str:
    """A new name for a function that no other process could supply, so that its callers cannot be exported."""
    stem = _OF_THIS_PROCESS + re.sub(r"[^\w ]", "_", description, flags=re.ASCII)
    names = (f"{stem}.{number}" for number in itertools.count())
    return next(name for name in names if _functions.setdefault(name, function) is function)


def check_stands_alone(name: str, source: str) -> None:
    """That generated code calls no such function."""
    if found := re.search(rf'call\("{re.escape(_OF_THIS_PROCESS)}([\w ]*)', source):
        raise ArgumentError(
            f"{name} cannot be exported, as it runs {found[1]}",
            why="that code lives in this Python process, and a library cannot hold it",
            fix="write the operator as a kernel, with te.compute, or in C",
            kind="not-supported",
        )


def get_global_func(name: str, allow_missing: bool = False) -> Callable[..., Any] | None:
    """The function that is registered under `name`."""
    return None if allow_missing and name not in _functions else _registered(name)


def users_functions() -> dict[str, Callable[..., Any]]:
    return {name: f for name, f in _functions.items() if not str(getattr(f, "__module__", "")).startswith("tex.")}


def _registered(name: str) -> Callable[..., Any]:
    if name not in _functions:
        nearest = suggest(name, _functions)
        raise ArgumentError(
            f"no function is registered as {name!r}",
            fix=nearest if nearest.endswith("?") else f"define it under @tex.register_func({name!r}) before the call",
            kind="unknown-name",
        )
    return _functions[name]


def serve(caller: int, name: str, records: Any, count: int, result: Any) -> None:
    """Run a packed function for generated code. `records` and `result` point to `tex_arg`s."""
    function = _registered(name)
    args = [_value(caller, *fields) for fields in RECORD.iter_unpack(ffi.unpack(records, count * RECORD.size))]
    try:
        returned = function(*args)
    finally:
        for arg in args:
            if isinstance(arg, LentArray):
                arg.expire(caller)
    if result:
        ffi.memmove(result, _as_result(name, returned, RECORD.unpack(ffi.unpack(result, RECORD.size))[1]), 8)


def _value(caller: int, payload: bytes, code: int, ndim: int, device: int, *rest: int) -> object:
    (bits,) = struct.unpack("Q", payload)
    if ndim >= 0:
        _, read_only, _, *layout = rest
        shape, strides = tuple(layout[:ndim]), tuple(layout[MOST_DIMENSIONS:][:ndim])
        place = cpu() if device == DEVICE_CODES["cpu"] else on_device[caller].device
        array = LentArray(View(bits, _DTYPES[code], shape, strides, place, bool(read_only), None))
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
    """A function that returns nothing gives 0."""
    dtype, value = _DTYPES[code], 0 if returned is None else returned
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if dtype.is_float and isinstance(value, numbers.Real):
        return struct.pack("d", value)
    if not dtype.is_float and isinstance(value, int) and dtype.holds(value):
        return struct.pack("q" if value < 0 else "Q", value)
    shown = repr(value) if isinstance(value, numbers.Real) else f"a {type(value).__name__}"
    raise ArgumentError(f"{name} returned {shown}, but its caller needs a number of type {dtype}")
