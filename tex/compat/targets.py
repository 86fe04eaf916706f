"""TVM's functions that make a target, or set a default for one."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from tex.errors import TargetError
from tex.target.target import Target, default_options


def _maker(start: str) -> Callable[..., Target]:
    def make(model: str = "unknown", options: str | Sequence[str] | None = None) -> Target:
        words = [options] if isinstance(options, str) else options or []
        return Target(" ".join([start, *([] if model == "unknown" else [f"-model={model}"]), *words]))

    return make


rocm = _maker("rocm")
adreno, bifrost, intel_graphics, mali = (
    _maker(f"opencl -keys={device},opencl,gpu -device={device}")
    for device in ("adreno", "bifrost", "intel_graphics", "mali")
)


def set_cuda_target_arch(arch: str | Sequence[str] | None) -> None:
    """Give an architecture to each CUDA target that is made from now on and names none.

    Args:
        arch: one such as "sm_80"; or nvcc's options, whose oldest counts; or None for that of the GPU that is present.
    """
    if arch is None:
        default_options.pop("cuda", None)
    elif numbers := re.findall(r"(?:sm|compute)_(\d{2,3})([af]?)\b", str(arch)):
        default_options["cuda"] = {"arch": "sm_" + "".join(min(numbers, key=lambda x: int(x[0])))}
    else:
        raise TargetError(f"{arch!r} names no architecture", fix='write, for example, "sm_80"')
