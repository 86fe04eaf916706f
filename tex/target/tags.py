"""Tags, which name a target by its hardware: "nvidia/geforce-rtx-3080"."""

from __future__ import annotations

import re

# A pattern for each family of NVIDIA's products. Any other gets code for the device that is present.
_ARCHITECTURES = {
    "h[12]00": "sm_90",
    "geforce-rtx-40.*|l40?s?": "sm_89",
    "geforce-rtx-30.*|rtx-a.*|a(2|10g?|16|40)": "sm_86",
    "a100|a30": "sm_80",
    "geforce-rtx-20.*|quadro-rtx-.*|titan-rtx|t4": "sm_75",
    "v100|titan-v": "sm_70",
}


def untagged(target: str) -> str:
    """The kind and the options that a tag stands for. What is no tag stays as it is."""
    if (tag := re.fullmatch(r"nvidia/(?:nvidia-)?([\w.-]+)", target)) is None:
        return target
    known = (f" -arch={arch}" for family, arch in _ARCHITECTURES.items() if re.fullmatch(family, tag[1]))
    return f"cuda -tag={target}{next(known, '')}"
