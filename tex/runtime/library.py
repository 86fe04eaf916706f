"""Calls into C: loading shared libraries, and the runtime's own, which is compiled from `native/` on first use."""

from __future__ import annotations

import os
import re
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from cffi import FFI

from tex import cpuinfo
from tex.errors import ArgumentError, ToolchainError
from tex.imports import Import
from tex.runtime.cache import directory
from tex.runtime.files import write
from tex.runtime.system import check_runs_code, system
from tex.runtime.toolchain import find_compiler, link_with_imports

_NATIVE = Path(__file__).with_name("native")
_MOST_THREADS = 4096
RUNTIME_FLAGS = ("-O1", "-pthread", "-D_GNU_SOURCE")
INSTRUCTION_SETS = ("sse", "avx2", "avx512")  # by their levels in native/processor.c
_offered: list[bytes] = []

ffi: Any = FFI()
ffi.cdef("""
    void *dlopen(const char *path, int flags);
    void *dlsym(void *library, const char *name);
    int dlclose(void *library);
    const char *dlerror(void);

    typedef int (*tex_entry)(const void *runtime, const char *args, int count);
    typedef int (*tex_task)(const void *closure, int64_t begin, int64_t end);
    const char *tex_last_error(void);
    void tex_set_threads(int threads);
    void tex_set_packed_handler(void *handler);
    void tex_hold_scratch(int change);
    int tex_processor_level(void);
    int64_t tex_caller(void);
    int64_t tex_begin_nested_calls(void);
    void tex_end_nested_calls(int64_t outer);
    int tex_parallel_for(tex_task task, const void *closure, int64_t extent);
    const void *tex_cpu_runtime(void);
    const void *tex_device_runtime(void *allocate, void *release, void *launch);
    double tex_time(tex_entry entry, const char *args, int count, int64_t number);
""")


@cache
def _loader() -> Any:
    check_runs_code()
    loader = ffi.dlopen(None)
    loader.dlerror()  # looked up now, as the look-up itself would clear an error
    return loader


class Library:
    """A shared library, unloaded with its last reference. (`ffi.dlopen` would keep it for good.)"""

    def __init__(self, path: Path) -> None:
        self._handle = _loader().dlopen(os.fsencode(path), os.RTLD_NOW | os.RTLD_LOCAL)
        if not self._handle:
            reason = os.fsdecode(ffi.string(_loader().dlerror()))
            raise _undefined_symbol(reason) or ToolchainError(f"cannot load {path}", why=reason)
        weakref.finalize(self, _loader().dlclose, self._handle).atexit = False

    def function(self, name: str, c_type: str) -> Any:
        """A function pointer of the given type. It is valid while this object lives."""
        address = _loader().dlsym(self._handle, name.encode())
        if not address:
            raise ToolchainError(f"the compiled library has no function {name}")
        return ffi.cast(c_type, address)


def _undefined_symbol(reason: str) -> ToolchainError | None:
    """The loader finds it in ELF, and the linker in Mach-O, whose symbols start with an underscore."""
    pattern = (
        r"undefined symbol: ([^\s,]+)" if system().is_elf else r'(?:undefined symbol: |for architecture \w+:\s+")_(\w+)'
    )
    if not (missing := re.search(pattern, reason)):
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
    """The declarations that generated host code starts with."""
    return native_file("abi.h")


def runtime_source() -> str:
    """Argument checks, scratch memory, the thread pool and the timing loop. Exported libraries hold them too."""
    return "\n".join(map(native_file, ("abi.h", "check.c", "workspace.c", "processor.c", "pool.c", "call.c")))


@cache
def native() -> Any:
    """The runtime library."""
    threads = num_threads()
    try:
        library = ffi.dlopen(str(find_compiler().shared_library(runtime_source(), RUNTIME_FLAGS)))
    except ToolchainError:
        if not _offered:
            raise
        with private_copy(_offered[0]) as path:
            library = ffi.dlopen(str(path))
    library.tex_set_threads(threads)
    library.tex_cpu_runtime()  # starts it
    return library


def offer_runtime(library: bytes) -> None:
    """An exported library that holds this very runtime can stand in for it, on a machine that has no compiler."""
    if not native.cache_info().currsize:
        _offered[:] = [library]


@contextmanager
def private_copy(library: bytes) -> Iterator[Path]:
    """A file to load.

    The system's loader would answer a path that it has seen with the code that was there before, and would crash if
    someone wrote over the file.
    """
    with tempfile.TemporaryDirectory(dir=directory()) as folder:
        write(path := Path(folder, "library" + system().library_suffix), library)
        yield path


def compile_and_load(source: str, flags: Sequence[str], imports: Sequence[Import] = ()) -> Library:
    """A first build compiles the runtime library at the same time."""
    compiler = find_compiler()
    directory()  # settled here, so that a warning about it comes once and at the user's line
    with ThreadPoolExecutor(1) as background:
        if not native.cache_info().currsize:
            background.submit(native)  # a failure is not cached, so its next caller meets it too
        try:
            path = link_with_imports(source, flags, imports) if imports else compiler.shared_library(source, flags)
        except ToolchainError as error:
            raise _undefined_symbol(error.why) or error from None
        return Library(path)


def last_error() -> str:
    """Why this thread's last call failed."""
    return str(ffi.string(native().tex_last_error()).decode(errors="replace"))


@cache
def num_threads() -> int:
    """The size of the thread pool: `TEX_NUM_THREADS`, `TVM_NUM_THREADS`, or one per processor. It is read once."""
    for variable in ("TEX_NUM_THREADS", "TVM_NUM_THREADS"):
        if setting := os.environ.get(variable, "").strip():
            if not (setting.isdecimal() and 1 <= int(setting) <= _MOST_THREADS):
                raise ArgumentError(f"{variable} must be a whole number from 1 to {_MOST_THREADS}, not {setting!r}")
            return int(setting)
    return cpuinfo.cores()
