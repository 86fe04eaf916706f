"""What `torch.autocast` makes of a call. PyTorch's own `to` converts the tensors, and so their gradients back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tex.dtype import DType
from tex.errors import ArgumentError
from tex.frontend.operators.calls import Forms
from tex.frontend.operators.mixed_precision import RULES, casts_for, kind_of
from tex.frontend.operators.operator import FrameworkOp
from tex.torch.keys import is_dense
from tex.torch.shapes import without_modes
from tex.torch.tensors import TORCH_DTYPES, device_of, dtype_of, example, specs_of, torch

is_enabled = torch._C._is_any_autocast_enabled


def check_rule(rule: Any) -> None:
    if not isinstance(rule, str) or rule not in RULES:
        fix = f"give one of {', '.join(map(repr, RULES))}"
        raise ArgumentError(f"autocast cannot be {rule!r}", fix=fix, kind="wrong-type")


def choice_for(
    op: FrameworkOp, rule: str, forms: Forms, tensors: Sequence[Any]
) -> tuple[tuple[Any, ...], DType | None]:
    """Give the dtype for each tensor, and that of the products if they alone are to be low."""
    kind = tensors[0].device.type
    if kind not in ("cpu", "cuda") or not torch.is_autocast_enabled(kind) or not all(map(is_dense, tensors)):
        return tuple([x.dtype for x in tensors]), None
    forward, low = op.operator(forms), torch.get_autocast_dtype(kind)
    specs, device = specs_of(tensors, example), device_of(tensors)
    with without_modes():
        if (key := (low, kind_of(forward, specs, device), *[x.dtype for x in specs])) not in forward.version.casts:
            forward.version.casts[key] = casts_for(forward, specs, device, dtype_of(low), rule)
    casts = forward.version.casts[key]
    return tuple([TORCH_DTYPES[x] for x in casts.dtypes]), dtype_of(low) if casts.has_low_products else None
