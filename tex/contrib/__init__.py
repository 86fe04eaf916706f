"""Helpers around the compiler: temporary folders, the system's toolchains, and other people's libraries."""

from typing import TYPE_CHECKING

from tex.face import lazy

if TYPE_CHECKING:
    from tex.contrib import cblas, cc, clang, cublas, nvcc, tedd, utils
else:
    __getattr__, __dir__ = lazy(
        __name__, {name: f"tex.contrib.{name}" for name in ("cblas", "cc", "clang", "cublas", "nvcc", "tedd", "utils")}
    )

__all__ = ["cblas", "cc", "clang", "cublas", "nvcc", "tedd", "utils"]
