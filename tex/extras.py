"""Libraries that only some parts of tex need."""

from __future__ import annotations

import importlib
from typing import Any

from tex.errors import ToolchainError


def install_line(extra: str) -> str:
    return f'pip install "tex-compiler[{extra}]"'


def need(module: str, extra: str, purpose: str) -> Any:
    """The module, or a refusal that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        what = f"{purpose} needs {module.partition('.')[0]}"
        raise ToolchainError(what, why=str(error), fix=install_line(extra), kind="missing-extra") from None
