"""Helpers around the compiler: temporary folders, the system's toolchains, and other people's libraries."""

from typing import TYPE_CHECKING

from tex.face import lazy

if TYPE_CHECKING:
    from tex.contrib import cc, clang, nvcc, utils
else:
    __getattr__, __dir__ = lazy(__name__, {name: f"tex.contrib.{name}" for name in ("cc", "clang", "nvcc", "utils")})

__all__ = ["cc", "clang", "nvcc", "utils"]
