"""The architecture to compile kernels for, by the families of instructions that they use."""

from __future__ import annotations

from collections.abc import Sequence

from tex.base.chips import Chip
from tex.errors import TargetError
from tex.runtime.backends.cuda.compiler import arch_number
from tex.runtime.devices.backend import KernelInfo

_USUAL, _HOPPER = 80, 90


def default_arch(kernels: Sequence[KernelInfo]) -> str:
    """Choose an architecture for kernels whose target names none."""
    return str(_USUAL if all(_families(_USUAL).issuperset(x.instructions) for x in kernels) else _HOPPER)


def fitting_arch(kernels: Sequence[KernelInfo], arch: str, device: str = "") -> str:
    """Give `arch`, such as "90", the letter that the kernels need. One that lacks their instructions is refused."""
    number = arch_number(arch)
    for kernel in kernels:
        if lacked := [x for x in kernel.instructions if x not in _families(number)]:
            lacking = f"{device} (sm_{number})" if device else f"sm_{number}"
            raise TargetError(
                f"{kernel.name} uses {' and '.join(lacked)} instructions, which {lacking} does not have",
                why="it was scheduled for another GPU",
                fix=f'schedule and build it for the target "cuda -arch=sm_{number}"',
            )
    return f"{number}a" if any("wgmma" in x.instructions for x in kernels) else arch


def _families(arch: int) -> set[str]:
    return {*(chip := Chip.of(arch)).instructions, *(["tma"] if chip.has_copy_engine else [])}
