"""A .cu file that has host code too, as a shared library: made by nvcc, or for the emulator by the C++ compiler.

scale<<<blocks, threads>>>(x, y)    =>    tex_launcher([](auto... args) { scale(args...); }, blocks, threads)(x, y)
"""

from __future__ import annotations

import ctypes
import re
from pathlib import Path

from tex.runtime.backends.cuda.compiler import find_nvcc
from tex.runtime.backends.cuda.emulator.device import launch_services
from tex.runtime.backends.cuda.emulator.source import file_text, vocabulary
from tex.runtime.devices.backend import Backend
from tex.runtime.toolchain.linking import find_compiler

_LAUNCH = re.compile(r"([A-Za-z_][\w:]*\s*(?:<(?:[^<>;]|<[^<>;]*>)*>)?)\s*<<<(.*?)>>>", re.DOTALL)
_DYNAMIC = re.compile(r"extern\s+__shared__\s+(?:__align__\s*\([^;]*?\)\s+)?([^;\[]+?)\s*\b(\w+)\s*\[\s*\]\s*;")
_ALSO_IN_MATH_H = ("exp10", "exp10f", "rsqrt", "rsqrtf", "__expf", "__logf", "__sinf", "__cosf", "__powf")
_HEADERS = re.compile(
    r'#\s*include\s*[<"](cuda|cuda_runtime|cuda_runtime_api|cuda_fp16|device_launch_parameters)\.h[>"]'
)


def load_cuda_file(source: str, headers: Path, device: Backend) -> ctypes.CDLL:
    if not device.emulated:
        arch = device.compute_version.replace(".", "")
        return ctypes.CDLL(str(find_nvcc().shared_library(source, headers, arch)))
    source = _LAUNCH.sub(r"tex_launcher([=](auto... tex_args) { \1(tex_args...); }, \2)", _HEADERS.sub("", source))
    source = _DYNAMIC.sub(r"\1 *const \2 = (\1 *)tex_dynamic_shared;", source)
    parts = [
        *(f"#include <{name}.h>" for name in ("math", "stdint", "stdio", "stdlib", "string")),
        *(f"#define {name} tex_own_{name}" for name in _ALSO_IN_MATH_H),
        f"#define TEX_SHARED_BYTES {device.limits.shared_bytes}",
        vocabulary(device.limits.warp_size),
        file_text("whole_files.h"),
        '#line 1 "source.cu"',
        source,
    ]
    options = ["-std=c++17", "-O2", "-fno-strict-aliasing", "-fsigned-char", "-w", f"-I{headers}"]
    library = ctypes.CDLL(str(find_compiler("c++").shared_library("\n".join(parts), options)))
    library.tex_connect(*map(ctypes.c_void_p, launch_services()))
    return library
