"""CUDA source to machine code, by NVRTC or else by nvcc, behind the compile cache. Neither needs a GPU.

A machine may have those of both CUDA 12 and 13. The first that suits the architecture, and the driver, is taken.
"""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from tex.base.extras import install_line
from tex.base.forks import forks_postponed, temporary_folder
from tex.errors import DeviceError, TargetError, ToolchainError, warn
from tex.runtime.backends.cuda import libcuda
from tex.runtime.backends.cuda.toolkits import fitting_extra, nvcc_path, nvrtc_libraries
from tex.runtime.toolchain.cache import cached
from tex.runtime.toolchain.compilers import run
from tex.runtime.toolchain.headers import past_caches
from tex.runtime.toolchain.manifest import digest

Output = Literal["cubin", "ptx", "log"]
Arch = int | str  # 80 means sm_80, and "90a" sm_90a

_FLAGS = ("--std=c++17",)
_OLDEST_OF_CUDA_12 = 50


def available() -> bool:
    """Tell whether there is a compiler for `cubin` and `ptx` to use."""
    with suppress(ToolchainError):
        find_compiler()
        return True
    return False


def arch_number(arch: Arch) -> int:
    return int(str(arch).rstrip("af"))


def cubin(source: str, arch: Arch) -> bytes:
    """Compile machine code for this very architecture, as no other loads, that the driver here can run."""
    number, driver, first = arch_number(arch), libcuda.major_version(), find_compiler()
    for compiler in _compilers():
        if number in compiler.archs and compiler.major <= (driver or compiler.major):
            return _compile(compiler, source, arch, "cubin").read_bytes()
    if _OLDEST_OF_CUDA_12 <= number < min(first.archs):
        raise DeviceError(f"a GPU of sm_{number} is too old for {first.name}", fix=install_line("cuda12"))
    if number in first.archs:
        raise libcuda.too_old_for(first.name)
    raise _unknown(arch)


def ptx(source: str, arch: Arch) -> str:
    return _for_reading(source, arch, "ptx")


class Usage(NamedTuple):
    """The resources of one thread."""

    registers: int
    spill_bytes: int
    stack_bytes: int


def resource_usage(source: str, arch: Arch) -> dict[str, Usage]:
    """Read what ptxas says of each kernel."""
    pattern = r"Function properties for (\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*\n.*Used (\d+) reg"
    found = re.findall(pattern, _for_reading(source, arch, "log"))
    return {name: Usage(*map(int, figures[::-1])) for name, *figures in found}


def _for_reading(source: str, arch: Arch, output: Output) -> str:
    """Compile to text, for the oldest known architecture if an old script names an older one."""
    number, first = arch_number(arch), find_compiler()
    if (compiler := next((x for x in _compilers() if number in x.archs), None)) is None:
        if number > (oldest := min(first.archs)):
            raise _unknown(arch)
        warn(f"{first.name} cannot compile for sm_{arch}; using sm_{oldest}, the oldest that it supports")
        compiler, arch = first, oldest
    return _compile(compiler, source, arch, output).read_text("utf-8", "replace")


def _unknown(arch: Arch) -> TargetError:
    compiler = find_compiler()
    known = ", ".join(f"sm_{x}" for x in sorted(compiler.archs))
    is_too_old = arch_number(arch) < min(compiler.archs)
    fix = "use a later GPU, or set TEX_CUDA=emulate" if is_too_old else "install a later NVRTC"
    return TargetError(f"{compiler.name} cannot compile for sm_{arch}", why=f"it knows {known}", fix=fix)


def _compile(compiler: _Nvrtc | _Nvcc, source: str, arch: Arch, output: Output) -> Path:
    flags = [*compiler.flags, f"--gpu-architecture=sm_{arch}"]
    if output == "log":
        flags.append("--ptxas-options=-v")
    key = [past_caches(source), compiler.name, *flags]
    return cached(key, f".{output}", lambda path: compiler.compile(source, flags, output, path))


def _compilers() -> Iterator[_Nvrtc | _Nvcc]:
    """Yield the compilers, loading each only once those before it have been passed over."""
    yield from _nvrtcs()
    if path := nvcc_path():
        yield _identify_nvcc(path)


def find_compiler() -> _Nvrtc | _Nvcc:
    for compiler in _compilers():
        return compiler
    what = "no CUDA compiler was found (looked for NVRTC and nvcc)"
    raise ToolchainError(what, fix=install_line(fitting_extra()), kind="missing-compiler")


def find_nvcc() -> _Nvcc:
    """Find nvcc, which alone compiles source that has host code too."""
    if path := nvcc_path():
        return _identify_nvcc(path)
    fix = "install the CUDA toolkit, and put nvcc on the PATH or name its folder in CUDA_HOME"
    raise ToolchainError("a .cu file needs nvcc, which was not found", fix=fix, kind="missing-compiler")


def _nvrtcs() -> Iterator[_Nvrtc]:
    for path, headers in nvrtc_libraries():
        with suppress(OSError):
            yield _load_nvrtc(path, *headers)


@cache
@forks_postponed()
def _load_nvrtc(path: str, *headers: Path) -> _Nvrtc:
    if os.path.isabs(path):  # it asks the system's loader for these by name, and not every wheel says where they are
        for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*.*"):
            ctypes.CDLL(str(builtins))
    return _Nvrtc(ctypes.CDLL(path), headers)


@cache
def _identify_nvcc(path: str) -> _Nvcc:
    return _Nvcc(path)


class _Nvrtc:
    """One library of NVRTC, with the folders of its headers."""

    def __init__(self, library: ctypes.CDLL, headers: Iterable[Path]) -> None:
        self._library, self.flags = library, (*_FLAGS, *(f"--include-path={x}" for x in headers))
        library.nvrtcGetErrorString.restype = c_char_p
        self._call("Version", byref(major := c_int()), byref(minor := c_int()))
        self._call("GetNumSupportedArchs", byref(count := c_int()))
        self._call("GetSupportedArchs", archs := (c_int * count.value)())
        self.name, self.major, self.archs = f"NVRTC {major.value}.{minor.value}", major.value, frozenset[int](archs)

    @forks_postponed()  # it has locks of its own
    def compile(self, source: str, flags: list[str], output: Output, path: Path) -> None:
        self._call("CreateProgram", byref(program := c_void_p()), source.encode(), b"kernel.cu", 0, None, None)
        try:
            options = (c_char_p * len(flags))(*map(os.fsencode, flags))
            if status := self._library.nvrtcCompileProgram(program, len(flags), options):
                log = self._fetch(program, "ProgramLog").rstrip(b"\0\n").decode(errors="replace")
                lacks_header = "open source file" in log
                mend = "mend any code of yours that the log names; if there is none, report a fault in tex"
                fix = install_line("cuda12" if self.major == 12 else "cuda") if lacks_header else mend
                raise ToolchainError(f"{self.name} failed with {self._name_of(status)}", why=log[:4000], fix=fix)
            code = self._fetch(program, "ProgramLog" if output == "log" else output.upper())
            path.write_bytes(code if output == "cubin" else code.rstrip(b"\0"))
        finally:
            self._call("DestroyProgram", byref(program))

    def _fetch(self, program: c_void_p, part: str) -> bytes:
        self._call(f"Get{part}Size", program, byref(size := c_size_t()))
        self._call(f"Get{part}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    def _call(self, name: str, *args: object) -> None:
        if status := getattr(self._library, f"nvrtc{name}")(*args):
            raise ToolchainError(
                f"nvrtc{name} failed with {self._name_of(status)}", fix="run `tex doctor` to check CUDA's installation"
            )

    def _name_of(self, status: int) -> str:
        return str(self._library.nvrtcGetErrorString(status).decode())


class _Nvcc:
    flags = _FLAGS

    def __init__(self, path: str) -> None:
        self._path = path
        version = "".join(re.findall(r"\bV(\d[\d.]*)", run([path, "--version"]))[:1])
        self.name, self.major = f"nvcc {version}".strip(), int(version.partition(".")[0] or 0)
        self.archs = frozenset(map(int, re.findall(r"compute_(\d+)", run([path, "--list-gpu-arch"]))))
        if not self.archs:
            raise ToolchainError(f"{path} lists no GPU architectures", fix=install_line(fitting_extra()))

    def compile(self, source: str, flags: list[str], output: Output, path: Path) -> None:
        path.with_name("kernel.cu").write_text(source, "utf-8")
        log = run(
            [self._path, "kernel.cu", "--ptx" if output == "ptx" else "--cubin", "-o", path.name, *flags], path.parent
        )
        if output == "log":
            path.write_text(log, "utf-8")

    def shared_library(self, source: str, headers: Path, arch: str) -> Path:
        """Compile a whole file.

        nvcc hands its arguments to a shell, so it knows the folder of `headers` only by a link.
        """
        options = [*self.flags, f"-arch=sm_{arch}", "-Iheaders", "--compiler-options=-fPIC"]

        def invoke(folder: Path, *arguments: str) -> str:
            (folder / "headers").symlink_to(headers)
            (folder / "source.cu").write_text(source, "utf-8")
            return run([self._path, "source.cu", *arguments, *options], folder)

        with temporary_folder() as folder:  # it lists what the host's code and the device's read, as a rule for make
            names = re.findall(r"(?:\\ |[^\s])+", invoke(folder, "-M"))
            files = filter(Path.is_file, (folder / name.replace("\\ ", " ") for name in names))
            key = [source, self.name, *options, *(digest(file.read_bytes()) for file in files)]
        return cached(key, ".so", lambda path: invoke(path.parent, "--shared", "-o", path.name))
