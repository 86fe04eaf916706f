"""`import tex.torch` is enough to load an exported model, whether it comes before PyTorch's import or after it."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from tex.base.lazy_imports import fetch


def register_with_pytorch() -> None:
    """Register `tex::call` now, or else as soon as PyTorch has been imported."""
    if sys.modules.get("torch") is not None:
        fetch("tex.torch.library")
    else:
        sys.meta_path.insert(0, _AfterPyTorch())


class _AfterPyTorch:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_for_tex = "tex.torch.tensors" in sys.modules  # which is on its way to registering
        if name != "torch" or is_for_tex or not (spec := PathFinder.find_spec(name)) or not spec.loader:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            register_with_pytorch()

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
