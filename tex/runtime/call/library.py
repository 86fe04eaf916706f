"""Calls into C: loading shared libraries, and the runtime's own, which is compiled from `native/` on first use."""

from __future__ import annotations

import ctypes
import os
import re
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import _cffi_backend

from tex.base import cpuinfo
from tex.base.foreign_code import Import
from tex.base.forks import forks_postponed, temporary_folder
from tex.errors import ArgumentError, ToolchainError
from tex.runtime.files import read, write
from tex.runtime.toolchain.cache import directory
from tex.runtime.toolchain.linking import find_compiler, link_units
from tex.runtime.toolchain.system import check_runs_code, system

_NATIVE = Path(__file__).parents[1] / "native"
_MOST_THREADS = 4096
RUNTIME_FLAGS = ("-O1", "-pthread", "-D_GNU_SOURCE", "-U_FORTIFY_SOURCE")  # which forbids a jump out of a fiber
INSTRUCTION_SETS = ("sse", "avx2", "avx512")  # by their levels in native/processor.c
_offered: list[bytes] = []

ENTRY = "int (*)(const void *, const char *, int)"  # of a generated function

# The C half of cffi, which reads types by itself. The Python half does so under locks, which a child could inherit.
ffi: Any = _cffi_backend.FFI()
_RUNTIME = {
    "tex_last_error": "const char *(*)(void)",
    "tex_set_threads": "void (*)(int)",
    "tex_set_packed_handler": "void (*)(void *)",
    "tex_hold_scratch": "void (*)(int)",
    "tex_processor_level": "int (*)(void)",
    "tex_caller": "int64_t (*)(void)",
    "tex_begin_nested_calls": "int64_t (*)(void)",
    "tex_end_nested_calls": "void (*)(int64_t)",
    "tex_parallel_for": "int (*)(void *, const void *, int64_t)",
    "tex_cpu_runtime": "const void *(*)(void)",
    "tex_device_runtime": "const void *(*)(void *, void *, void *)",
    "tex_time": "double (*)(void *, const char *, int, int64_t)",
}
_OPTIONAL = {  # the runtime of an older library, which may have to stand in, lacks some of these
    "tex_last_cause": "int (*)(void)",
    "tex_peak_scratch": "int64_t (*)(void)",
    "tex_python_watch": "void (*)(uintptr_t, void *)",
    "tex_python_allow_stops": "void *(*)(void *)",
    "tex_python_forbid_stops": "void (*)(void *)",
    "tex_python_call": "int (*)(void *, const char *, int)",
    "tex_python_steps": "int (*)(const char *, int, const void *)",
    "tex_python_call_operator": "void *",
    "tex_python_cuda_start": "void (*)(void *)",
    "tex_python_cuda_call": "int (*)(void *, void *, void *, const char *, int)",
    "tex_python_cuda_evict": "uintptr_t (*)(void *)",
    "tex_python_cuda_is_capturing": "int (*)(void *, uintptr_t)",
}
# What code calls that must not be left half way, as it takes locks or has other threads at work.
_SIGNS_OF_LOCKS = b"""
    pthread_mutex pthread_rwlock pthread_spin pthread_once pthread_create mtx_lock thrd_create sem_wait flockfile
    os_unfair_lock dispatch_once __cxa_guard _ZNSt6thread GOMP_ __kmpc_ _ZN3tbb PyGILState
""".split()


@cache
def _loader() -> ctypes.PyDLL:
    """Open the system's loader. It keeps the interpreter's lock, so that no thread forks while its lists change."""
    check_runs_code()
    loader = ctypes.PyDLL(None)
    loader.dlopen.restype = loader.dlsym.restype = ctypes.c_void_p
    loader.dlerror.restype = ctypes.c_char_p
    return loader


class Library:
    """A shared library, unloaded with its last reference. (`ctypes.CDLL` would keep it for good.)

    Ctrl-C may abandon its code at any instruction, unless it `takes_locks`. By default its file tells that.
    """

    def __init__(self, path: Path, takes_locks: bool | None = None) -> None:
        self._handle = ctypes.c_void_p(_loader().dlopen(os.fsencode(path), os.RTLD_NOW | os.RTLD_LOCAL))
        if not self._handle:
            reason = os.fsdecode(_loader().dlerror() or b"")
            raise _undefined_symbol(reason) or ToolchainError(
                f"cannot load {path}",
                why=reason,
                fix="check that the file is for this system, and that the libraries it needs are installed",
            )
        self._to_list = not (may_take_locks(read(path)) if takes_locks is None else takes_locks)
        self._unloading = ExitStack()
        self._unloading.callback(_loader().dlclose, self._handle)
        weakref.finalize(self, self._unloading.close).atexit = False

    def function(self, name: str, c_type: str) -> Any:
        """Look up a function pointer of the given type. It is valid while this object lives."""
        address = _loader().dlsym(self._handle, name.encode())
        if not address:
            raise ToolchainError(
                f"the compiled library has no function {name}",
                fix="build or export it again, after `tex cache --clear`",
            )
        if self._to_list and can_interrupt():
            self._to_list = False
            self._unloading.callback(native().tex_python_forbid_stops, allow_stops(address))
        return ffi.cast(c_type, address)


def may_take_locks(code: bytes) -> bool:
    """Whether an object or a library may take locks, by the names of what it calls."""
    return any(name in code for name in _SIGNS_OF_LOCKS)


def can_interrupt() -> bool:
    return hasattr(native(), "tex_python_call")


def allow_stops(function: int) -> Any:
    """Let Ctrl-C abandon the code of the library that has this address."""
    with forks_postponed():
        return native().tex_python_allow_stops(ffi.cast("void *", function))


def _undefined_symbol(reason: str) -> ToolchainError | None:
    """Explain a missing symbol. The loader reports it in ELF, and the linker in Mach-O, with an underscore first."""
    in_elf, in_mach_o = r"undefined symbol: ([^\s,]+)", r'(?:undefined symbol: |for architecture \w+:\s+")_(\w+)'
    if not (missing := re.search(in_elf if system().is_elf else in_mach_o, reason)):
        return None
    return ToolchainError(
        f"the program calls {missing[1]}, which nothing defines",
        fix='give its source with s[stage].pragma(axis, "import_c", text) or "import_llvm"; '
        'it must not be static, and in C++ it must be extern "C"',
        kind="unknown-name",
    )


@cache
def native_file(name: str) -> str:
    return (_NATIVE / name).read_text("utf-8")


def abi_source() -> str:
    """Give the declarations that generated host code starts with."""
    return native_file("abi.h")


def runtime_source() -> str:
    """Give the C of argument checks, scratch memory, Ctrl-C, threads, timing and launches, which exports hold too."""
    parts = "check", "workspace", "processor", "callers", "places", "reminder", "interrupts", "pool", "call", "cuda"
    return "\n".join([abi_source(), *(native_file(f"{name}.c") for name in parts)])


@cache
def native() -> Any:
    """Compile and load the runtime library."""
    threads = num_threads()
    try:
        library = Library(find_compiler().shared_library(runtime_source(), RUNTIME_FLAGS), takes_locks=True)
    except ToolchainError:
        if not _offered:
            raise
        with private_copy(_offered[0]) as path:
            library = Library(path, takes_locks=True)
    runtime = SimpleNamespace(**{name: library.function(name, c_type) for name, c_type in _RUNTIME.items()})
    for name, c_type in _OPTIONAL.items():
        with suppress(ToolchainError):
            setattr(runtime, name, library.function(name, c_type))
    runtime.tex_set_threads(threads)
    with forks_postponed():
        runtime.tex_cpu_runtime()  # starts it, and keeps it loaded
    return runtime


def offer_runtime(library: bytes) -> None:
    """Let an exported library that holds this very runtime stand in for it, on a machine that has no compiler."""
    if not native.cache_info().currsize:
        _offered[:] = [library]


@contextmanager
def private_copy(library: bytes) -> Iterator[Path]:
    """Write a library to a file of its own, for loading.

    The system's loader would answer a path that it has seen with the code that was there before, and would crash if
    someone wrote over the file.
    """
    with temporary_folder(directory()) as folder:
        write(path := Path(folder, "library" + system().library_suffix), library)
        yield path


def compile_and_load(units: Sequence[str], flags: Sequence[str], imports: Sequence[Import] = ()) -> Library:
    """Make generated C into a loaded library. A first build compiles the runtime library at the same time."""
    compiler = find_compiler()
    directory()  # settled here, so that a warning about it comes once and at the user's line
    with ThreadPoolExecutor(1) as background:
        if not native.cache_info().currsize:
            background.submit(native)  # a failure is not cached, so its next caller meets it too
        try:
            is_linked = imports or len(units) > 1
            path = link_units(units, flags, imports) if is_linked else compiler.shared_library(units[0], flags)
        except ToolchainError as error:
            here = ToolchainError(error.what, why=error.why, fix=error.fix, kind=error.kind)  # at the user's line
            raise _undefined_symbol(error.why) or here from None
        return Library(path)


def last_error() -> str:
    """Say why this thread's last call failed."""
    return str(ffi.string(native().tex_last_error()).decode(errors="replace"))


@cache
def num_threads() -> int:
    """Give the size of the thread pool, read once: `TEX_NUM_THREADS`, `TVM_NUM_THREADS`, or one per processor."""
    for variable in ("TEX_NUM_THREADS", "TVM_NUM_THREADS"):
        if setting := os.environ.get(variable, "").strip():
            if not (setting.isdecimal() and 1 <= int(setting) <= _MOST_THREADS):
                raise ArgumentError(
                    f"{variable} must be a whole number from 1 to {_MOST_THREADS}, not {setting!r}",
                    fix=f"correct {variable}, or unset it",
                )
            return int(setting)
    return cpuinfo.cores()
