"""Which GPU a target means."""

from __future__ import annotations

from collections.abc import Iterator

from tex.autoschedule.gpu.self_test import works
from tex.base.chips import ANY_CHIP, Chip, Family
from tex.runtime.backends.cuda.compiler import arch_number
from tex.runtime.backends.cuda.devices import real_device
from tex.target.target import Target

_WITHOUT_A_GPU = 80  # the architecture that CUDA is scheduled for


def chip_for(target: Target) -> Chip:
    """Describe the GPU that the target names with `-arch`, or else this machine's first."""
    if target.kind.device != "cuda":
        return ANY_CHIP
    named = arch_number(target.arch.removeprefix("sm_")) if target.arch else None
    device = real_device(0)
    present = int(device.compute_version.replace(".", "")) if device else _WITHOUT_A_GPU
    chip = Chip.of(named or present, device.processors if device and named in (None, present) else None)
    shared_kb = min(
        chip.shared_kb, (target.attrs.get("max_shared_memory_per_block", 1 << 30) >> 10) + (chip.arch >= 80)
    )
    return chip._replace(
        shared_kb=shared_kb, allows_tf32=target.allows_tf32, allows_copy_engine=target.allows_copy_engine
    )


def working_instructions(chip: Chip) -> Iterator[Family]:
    """Yield the families for the chip's tensor cores that pass their self-test, which runs when one is asked for."""
    return (family for family in chip.instructions if works(family, chip))
