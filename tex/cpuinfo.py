"""Facts about the processor that this process runs on."""

from __future__ import annotations

import os
import platform
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path


@cache
def _description() -> dict[str, str]:
    """The first processor's entry in /proc/cpuinfo; empty where there is no such file."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in takewhile(str.strip, lines))}
    return {}


def name() -> str:
    return _description().get("model name") or platform.processor() or platform.machine()


@cache
def features() -> frozenset[str]:
    """Instruction-set flags as Linux spells them. They are read from the CPU, as its name can mislead."""
    return frozenset((_description().get("flags") or _description().get("Features", "")).split())


def fingerprint() -> str:
    """Text that differs between two processors that need different native code."""
    return " ".join([platform.machine(), name(), *sorted(features())])


@cache
def cache_bytes(level: int) -> int:
    """The size of one core's data cache at a level, or a modest guess where the system does not tell."""
    with suppress(OSError, ValueError):
        for entry in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
            if int((entry / "level").read_text()) == level and (entry / "type").read_text().strip() != "Instruction":
                return int((entry / "size").read_text().strip().removesuffix("K")) << 10
    return 32 << 10 if level == 1 else 512 << 10


def cores() -> int:
    """How many logical processors this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
