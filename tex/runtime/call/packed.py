"""Packed functions: Python functions that generated code calls by name, as `tir.call_packed` asks."""

from __future__ import annotations

import builtins
import itertools
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar, overload

import numpy as np

from tex.base import cpuinfo
from tex.errors import ArgumentError, did_you_mean
from tex.runtime.call.marks import announce
from tex.runtime.libraries import aot, nvidia
from tex.runtime.libraries.blas import batch_matmul, matmul

F = TypeVar("F", bound=Callable[..., Any])

_OF_THIS_PROCESS = "tex.process."


def _evict_caches(*args: object) -> None:
    """Fill this core's caches with something else, for `time_evaluator(f_preproc=...)`."""
    np.ones(2 * max(map(cpuinfo.cache_bytes, (2, 3))), np.uint8).max()


_functions: dict[str, Callable[..., Any]] = {
    "cache_flush_cpu_non_first_arg": _evict_caches,
    "tvm.contrib.cblas.matmul": matmul,
    "tvm.contrib.cblas.batch_matmul": batch_matmul,
    "tvm.contrib.cblas.batch_matmul_iterative": batch_matmul,
    "tvm.contrib.cublas.matmul": nvidia.matmul,
    "tex.cudnn.conv2d": nvidia.conv2d,
    "tex.aot": aot.call,
    "tex.stage": announce,
}
_owners: dict[str, object] = {}  # for each of the users' names, the module that registered it


@overload
def register_func(func_name: F, f: None = None, override: bool = False) -> F: ...
@overload
def register_func(func_name: str, f: F, override: bool = False) -> F: ...
@overload
def register_func(func_name: str, f: None = None, override: bool = False) -> Callable[[F], F]: ...
def register_func(func_name: Any, f: Any = None, override: bool = False) -> Any:
    """Give a function a global name, by which kernels can call it.

    It is also a decorator, which without a name takes the function's own. In a notebook, a cell that runs again
    replaces what cells registered.

    Args:
        func_name: the name, or the function itself.
        f: the function.
        override: whether it may replace a function of that name.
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
        raise ArgumentError(
            f"cannot register {f!r} as {func_name!r}: it is not a function",
            fix="pass the function itself, without calling it",
        )
    owner = sys._getframe(1).f_globals.get("__name__", "")
    is_run_again = _owners.get(func_name) == owner and hasattr(builtins, "get_ipython")  # there while a cell runs
    if func_name in _functions and not override and not is_run_again:
        raise ArgumentError(f"a function is already registered as {func_name!r}", fix="pass override=True")
    _functions[func_name], _owners[func_name] = f, owner
    return f


def register_for_this_process(description: str, function: Callable[..., Any]) -> str:
    """Name a function that no other process could supply, so that its callers cannot be exported."""
    stem = _OF_THIS_PROCESS + re.sub(r"[^\w ]", "_", description, flags=re.ASCII)
    names = (f"{stem}.{number}" for number in itertools.count())
    return next(name for name in names if _functions.setdefault(name, function) is function)


def check_stands_alone(name: str, packed_calls: Sequence[str]) -> None:
    """Refuse to export the function `name` if it calls a packed function that only this process has."""
    if local := [x.removeprefix(_OF_THIS_PROCESS) for x in packed_calls if x.startswith(_OF_THIS_PROCESS)]:
        raise ArgumentError(
            f"{name} cannot be exported, as it runs {local[0].rpartition('.')[0]}",
            why="that code lives in this Python process, and a library cannot hold it",
            fix="write the operator as a kernel, with te.compute, or in C",
            kind="not-supported",
        )


def get_global_func(name: str, allow_missing: bool = False) -> Callable[..., Any] | None:
    """Look up a function that `register_func` named.

    Args:
        name: its name.
        allow_missing: whether an unknown name gives None, and not an error.
    """
    return None if allow_missing and name not in _functions else registered(name)


def users_functions() -> dict[str, Callable[..., Any]]:
    return {name: f for name, f in _functions.items() if not str(getattr(f, "__module__", "")).startswith("tex.")}


def registered(name: str) -> Callable[..., Any]:
    if name not in _functions:
        raise ArgumentError(
            f"no function is registered as {name!r}",
            fix=did_you_mean(name, _functions) or f"define it under @tex.register_func({name!r}) before the call",
            kind="unknown-name",
        )
    return _functions[name]
