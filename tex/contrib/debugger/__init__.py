"""The time and the results of each of a model's kernels."""

from typing import TYPE_CHECKING

from tex.base.lazy_imports import export

if TYPE_CHECKING:
    from tex.contrib.debugger import debug_executor as debug_executor

export(__name__)
