"""The vector instruction sets of CPUs, and which one a target means."""

from __future__ import annotations

import platform
import re
from collections.abc import Sequence
from typing import NamedTuple

from tex.base import cpuinfo
from tex.errors import TargetError, user_line, warn


class InstructionSet(NamedTuple):
    name: str
    vector_bits: int
    registers: int  # vector registers
    flags: tuple[str, ...]  # for the C compiler
    multiplies_bytes: bool = False  # by VNNI
    multiplies_bfloat16: bool = False


_SSE = InstructionSet("sse", 128, 16, ("-march=x86-64",))
_AVX2 = InstructionSet("avx2", 256, 16, ("-march=haswell",))
_AVX512 = InstructionSet("avx512", 512, 32, ("-march=skylake-avx512",))
_X86 = (_SSE, _AVX2, _AVX512)

_FEATURES = {_AVX2: {"avx2", "fma"}, _AVX512: {"avx512f", "avx512dq", "avx512vl", "avx512bw"}}
# LLVM's names for processors.
_MODELS = {
    _SSE: r"generic|x86-64(-v2)?|core2|corei7(-avx)?|core-avx-i|nehalem|westmere|(sandy|ivy)bridge"
    r"|atom|\w+mont.*|b.ver[123]",
    _AVX2: r"core-avx2|x86-64-v3|haswell|broadwell|skylake|(alder|raptor|meteor|arrow|lunar)lake"
    r"|kn[lm]|znver[123]|bdver4",
    _AVX512: r"x86-64-v4|skylake-avx512|skx|(cascade|cooper|cannon|ice|tiger|rocket)lake.*|\w+rapids.*|znver[4-9]",
}


def host_instruction_set() -> InstructionSet:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        is_arm = platform.machine().lower() in ("aarch64", "arm64")
        return InstructionSet("neon", 128, 32, ()) if is_arm else InstructionSet("generic", 128, 16, ())
    best = next((x for x in (_AVX512, _AVX2) if _FEATURES[x] <= cpuinfo.features()), _SSE)
    # Tuned for AMD, GCC loads a vector anew for each multiply-add that uses it, and a register tile slows by a quarter.
    flags = "-march=native", *(["-mtune=skylake"] if "sse4a" in cpuinfo.features() else [])
    has_vnni = not cpuinfo.features().isdisjoint(["avx512_vnni", "avx_vnni"])
    has_bfloat16 = best is _AVX512 and "avx512_bf16" in cpuinfo.features()
    return best._replace(flags=flags, multiplies_bytes=has_vnni, multiplies_bfloat16=has_bfloat16)


def portable_instruction_set(name: str) -> InstructionSet:
    """Give an instruction set for exported code, whose flags ask for nothing else that this machine has."""
    return next((x for x in _X86 if x.name == name), host_instruction_set())


def choose_instruction_set(mcpu: str, mattr: Sequence[str], triple: str) -> InstructionSet:
    """Pick the instruction set that options ask for, but never more than this machine has, as the code runs here."""
    host = host_instruction_set()
    machine = {"amd64": "x86_64", "arm64": "aarch64"}
    wanted_machine, own = (machine.get(x, x) for x in (triple.partition("-")[0], platform.machine().lower()))
    if triple and wanted_machine != own:
        raise TargetError(
            f"cannot build for {triple} on {own}: tex does not cross-compile",
            at=user_line(),
            fix="leave out -mtriple, and build on the machine that will run the code",
        )
    levels = [x.name for x in _X86]
    if host.name not in levels:
        return host
    level = most = levels.index(host.name)
    if mcpu not in ("", "native"):
        level = next((place for place, x in enumerate(_X86) if re.fullmatch(_MODELS[x], mcpu)), -1)
        if level < 0:
            warn(f"-mcpu={mcpu} is not a processor that tex knows, so it builds for this machine")
            level = most
    for place, feature in ((1, "avx2"), (2, "avx512f")):
        level = max(level, place) if f"+{feature}" in mattr else level
        level = min(level, place - 1) if f"-{feature}" in mattr else level
    if level > most:
        warn(f"this machine lacks {levels[level]}, which the target asks for, so tex builds for {host.name}")
    return host if level >= most else _X86[level]
