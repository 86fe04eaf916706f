"""PyTorch's global switches that a GPU's schedules follow, as the options of a target."""

from __future__ import annotations

from functools import partial

from tex.target.target import Target
from tex.torch.tensors import torch

# This is what `torch.backends.cuda.matmul.fp32_precision` calls, in a twentieth of its time. It came with PyTorch 2.9.
_getter = getattr(torch._C, "_get_fp32_precision_getter", None)
_precision = partial(_getter, "cuda", "matmul") if _getter else torch.get_float32_matmul_precision

Switches = tuple[str, bool]


def switches() -> Switches:
    return _precision(), torch.are_deterministic_algorithms_enabled()


def following(target: Target, settings: Switches) -> Target:
    """Add the options that the switches ask for, where the target has them and does not set them itself."""
    precision, is_deterministic = settings
    asked = {"tf32": precision in ("tf32", "high", "medium"), "deterministic": is_deterministic}
    added = [f"-{x}" for x, is_on in asked.items() if is_on and x in target.kind.options and x not in target.attrs]
    return Target(" ".join([str(target), *added]), target.host) if added else target
