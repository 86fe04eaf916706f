"""The warning for a definition that takes the numbers out of a tensor that is being trained."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tex.errors import warn
from tex.tir.symbolic import AS_AN_ARGUMENT
from tex.torch.tensors import torch

_TO_NUMBERS = torch.Tensor.__float__, torch.Tensor.item, torch.Tensor.tolist


class WatchParameters(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), named: Any = None) -> Any:
        if function in _TO_NUMBERS and args[0].requires_grad:
            warn(
                "this makes a constant of a tensor that requires a gradient, so the tensor gets none: "
                f"{AS_AN_ARGUMENT}. If you mean a constant, write .detach() first"
            )
            return function(args[0].detach())
        return function(*args, **(named or {}))
