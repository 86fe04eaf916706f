"""CUDA source to machine code, by NVRTC or else by nvcc, behind the compile cache. Neither needs a GPU."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tex.errors import TargetError, ToolchainError, warn
from tex.extras import install_line
from tex.runtime.cache import cached
from tex.runtime.compilers import run

Output = Literal["cubin", "ptx", "log"]

_FLAGS = ("--std=c++17",)


def available() -> bool:
    """Whether there is a compiler for `cubin` and `ptx` to use."""
    with suppress(ToolchainError):
        find_compiler()
        return True
    return False


def cubin(source: str, arch: int) -> bytes:
    """Machine code for an architecture such as 80, which means sm_80."""
    return _compile(source, arch, "cubin").read_bytes()


def ptx(source: str, arch: int) -> str:
    """PTX for an architecture such as 80, which means sm_80."""
    return _compile(source, arch, "ptx").read_text("utf-8", "replace")


class Usage(NamedTuple):
    """Of one thread."""

    registers: int
    spill_bytes: int
    stack_bytes: int


def resource_usage(source: str, arch: int) -> dict[str, Usage]:
    """What ptxas says of each kernel."""
    log = _compile(source, arch, "log").read_text("utf-8", "replace")
    pattern = r"Function properties for (\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*\n.*Used (\d+) reg"
    return {name: Usage(*map(int, figures[::-1])) for name, *figures in re.findall(pattern, log)}


def _compile(source: str, arch: int, output: Output) -> Path:
    compiler = find_compiler()
    if arch < (oldest := min(compiler.archs)):
        warn(f"{compiler.name} cannot compile for sm_{arch}; using sm_{oldest}, the oldest that it supports")
        arch = oldest
    if arch not in compiler.archs:
        known = ", ".join(f"sm_{known}" for known in sorted(compiler.archs))
        raise TargetError(f"{compiler.name} cannot compile for sm_{arch}", fix=f"update it, or use one of {known}")
    flags = [*compiler.flags, f"--gpu-architecture=sm_{arch}", *["--ptxas-options=-v"] * (output == "log")]
    key = [source, compiler.name, *flags]
    return cached(key, f".{output}", lambda path: compiler.compile(source, flags, output, path))


def find_compiler() -> _Nvrtc | _Nvcc:
    if nvrtc := _load_nvrtc():
        return nvrtc
    if path := _nvcc_path():
        return _identify_nvcc(path)
    raise ToolchainError(
        "no CUDA compiler was found (looked for NVRTC and nvcc)", fix=install_line("cuda"), kind="missing-compiler"
    )


def find_nvcc() -> _Nvcc:
    """For source that has host code too."""
    if path := _nvcc_path():
        return _identify_nvcc(path)
    fix = "install the CUDA toolkit, and put nvcc on the PATH or name its folder in CUDA_HOME"
    raise ToolchainError("a .cu file needs nvcc, which was not found", fix=fix, kind="missing-compiler")


def _nvcc_path() -> str | None:
    return next(filter(None, map(shutil.which, ("nvcc", *_in_toolkits("bin/nvcc")))), None)


def _in_toolkits(relative: str) -> Iterator[str]:
    """Each place where an installed CUDA toolkit has this file or folder."""
    for toolkit in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"):
        if toolkit and os.path.exists(path := os.path.join(toolkit, relative)):
            yield path


@cache
def _load_nvrtc() -> _Nvrtc | None:
    with suppress(ImportError, OSError, RuntimeError):  # the bindings look for the library at their first call
        from cuda.bindings import nvrtc
        from cuda.pathfinder import find_nvidia_header_directory

        return _Nvrtc(nvrtc, find_nvidia_header_directory("cudart") or next(_in_toolkits("include"), None))
    return None


@cache
def _identify_nvcc(path: str) -> _Nvcc:
    return _Nvcc(path)


class _Nvrtc:
    def __init__(self, api: Any, headers: str | None) -> None:
        self._api = api
        self.name = "NVRTC {}.{}".format(*self._call(api.nvrtcVersion))
        self.archs = frozenset[int](*self._call(api.nvrtcGetSupportedArchs))
        self.flags = (*_FLAGS, f"--include-path={headers}") if headers else _FLAGS

    def compile(self, source: str, flags: list[str], output: Output, path: Path) -> None:
        api = self._api
        (program,) = self._call(api.nvrtcCreateProgram, source.encode(), b"kernel.cu", 0, [], [])
        try:
            (status,) = api.nvrtcCompileProgram(program, len(flags), [os.fsencode(flag) for flag in flags])
            if status:
                log = self._fetch(program, "ProgramLog").rstrip(b"\0\n").decode(errors="replace")
                fix = install_line("cuda") if "open source file" in log else ""
                raise ToolchainError(f"{self.name} failed with {status.name}", why=log[:4000], fix=fix)
            code = self._fetch(program, "ProgramLog" if output == "log" else output.upper())
            path.write_bytes(code if output == "cubin" else code.rstrip(b"\0"))
        finally:
            api.nvrtcDestroyProgram(program)

    def _fetch(self, program: Any, part: str) -> bytes:
        (size,) = self._call(getattr(self._api, f"nvrtcGet{part}Size"), program)
        buffer = bytearray(size)
        self._call(getattr(self._api, f"nvrtcGet{part}"), program, buffer)
        return bytes(buffer)

    @staticmethod
    def _call(function: Any, *args: object) -> list[Any]:
        status, *results = function(*args)
        if status:
            raise ToolchainError(f"{function.__name__} failed with {status.name}")
        return list(results)


class _Nvcc:
    flags = _FLAGS

    def __init__(self, path: str) -> None:
        self._path = path
        self.name = " ".join(["nvcc", *re.findall(r"\bV(\d[\d.]*)", run([path, "--version"]))])
        self.archs = frozenset(map(int, re.findall(r"compute_(\d+)", run([path, "--list-gpu-arch"]))))
        if not self.archs:
            raise ToolchainError(f"{path} lists no GPU architectures", fix=install_line("cuda"))

    def compile(self, source: str, flags: list[str], output: Output, path: Path) -> None:
        path.with_name("kernel.cu").write_text(source, "utf-8")
        log = run(
            [self._path, "kernel.cu", "--ptx" if output == "ptx" else "--cubin", "-o", path.name, *flags], path.parent
        )
        if output == "log":
            path.write_text(log, "utf-8")

    def shared_library(self, source: str, headers: Path, flags: Sequence[str], arch: str) -> Path:
        """nvcc hands its arguments to a shell, so it knows the folder of `headers` only by a link."""
        options = [*self.flags, *flags, f"-arch=sm_{arch}", "-Iheaders", "--shared", "--compiler-options=-fPIC"]

        def make(path: Path) -> None:
            path.with_name("headers").symlink_to(headers)
            path.with_name("source.cu").write_text(source, "utf-8")
            run([self._path, "source.cu", "-o", path.name, *options], path.parent)

        return cached([source, self.name, *options], ".so", make)
