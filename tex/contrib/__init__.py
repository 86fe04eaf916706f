"""Helpers around the compiler: temporary folders, the system's toolchains, and other people's libraries."""

from typing import TYPE_CHECKING

from tex.base.lazy_imports import export

if TYPE_CHECKING:
    from tex.contrib import (
        cblas as cblas,
        cc as cc,
        clang as clang,
        cublas as cublas,
        debugger as debugger,
        download as download,
        graph_executor as graph_executor,
        nvcc as nvcc,
        tedd as tedd,
        utils as utils,
    )

export(__name__)
