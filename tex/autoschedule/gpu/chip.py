"""Which GPU a target means."""

from __future__ import annotations

from tex.base.chips import ANY_CHIP, Chip
from tex.runtime.backends.cuda.compiler import arch_number
from tex.runtime.backends.cuda.devices import real_device
from tex.target.target import Target

_WITHOUT_A_GPU = 80  # the architecture that CUDA is scheduled for


def chip_for(target: Target) -> Chip:
    """Describe the GPU that the target names with `-arch`, or else this machine's first."""
    if target.kind.device != "cuda":
        return ANY_CHIP
    named = arch_number(target.arch.removeprefix("sm_")) if target.arch else None
    if (device := real_device(0)) is None:
        return Chip.of(named or _WITHOUT_A_GPU)
    present = int(device.compute_version.replace(".", ""))
    return Chip.of(present, device.processors) if named in (None, present) else Chip.of(named or present)
