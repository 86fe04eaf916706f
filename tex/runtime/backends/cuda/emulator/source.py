"""The C++ that a program of CUDA becomes, and the C of the machine that runs it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path

from tex.runtime.backends.cuda.emulator.inline_ptx import has_inline_ptx, translate_inline_ptx
from tex.runtime.backends.cuda.emulator.tensor_maps import TENSOR_MAP
from tex.runtime.devices.backend import KernelInfo, Limits

SLOT_BYTES = 8  # each argument takes a whole number of these
_HEADERS = re.compile(r"#include <(cuda_fp16|cuda_bf16|mma|hip/hip_runtime|hip/hip_fp16)\.h>")  # which it stands in for
_MACHINE = "block.h fibers.c machine.h threads.c races.c shared_memory.c copy_engine.c tensor_cores.c launch.c"


@cache
def file_text(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def machine_source() -> str:
    return "\n".join(map(file_text, _MACHINE.split()))


def vocabulary(warp_size: int) -> str:
    return "\n".join([f"#define TEX_WARP_SIZE {warp_size}", *map(file_text, ("block.h", "vocabulary.h", "warps.h"))])


def as_cpp(source: str, kernels: Sequence[KernelInfo], limits: Limits, arch: int) -> str:
    """Put what C++ lacks before CUDA source, and an entry point for each kernel after it. HIP's `arch` is 0."""
    lines = [vocabulary(limits.warp_size)]
    if arch:
        lines.append(f"#define __CUDA_ARCH__ {arch * 10}")
    if arch == 90:
        lines.append("#define __CUDA_ARCH_FEAT_SM90_ALL")
    if has_inline_ptx(source):
        lines.append(file_text("ptx.h"))
        source = translate_inline_ptx(source, arch)
    if any(kernel.has_dynamic_shared for kernel in kernels):
        lines.append(f'extern "C" {{ __shared__ __align__(1024) unsigned char tex_shared[{limits.shared_bytes}]; }}')
    if any(kernel.has_barrier for kernel in kernels):
        # Clang would conclude that nothing behind a restricted pointer changes while a thread waits.
        lines += ["#ifdef __clang__", "#define __restrict__", "#endif"]
    lines += ['#line 1 "kernel.cu"', _HEADERS.sub("", source), *map(_entry_point, kernels)]
    return "\n".join(lines)


def _entry_point(kernel: KernelInfo) -> str:
    sizes = (TENSOR_MAP.size // SLOT_BYTES if x == "tensor_map" else 1 for x in kernel.params)
    *slots, count = accumulate(sizes, initial=0)
    call = f"::{kernel.name}({', '.join(f'args[{slot}]' for slot in slots)})"
    shared = "{tex_shared, sizeof tex_shared}" if kernel.has_dynamic_shared else "{}"
    return f"""
extern "C" __attribute__((visibility("default"))) void tex_run_{kernel.name}(tex_block *block, tex_dim3 thread) {{
  tex_enter<{int(kernel.has_barrier)}, {count}>(block, thread, {shared}, [](const tex_argument *args) {{ {call}; }});
}}"""
