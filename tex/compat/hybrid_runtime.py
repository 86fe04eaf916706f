"""TVM's `te.hybrid.runtime`: the functions of kernels, for NumPy arrays outside any kernel.

Inside a kernel these names keep the language's meaning, whether or not they are imported.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tex.te.hybrid.functions import BUILTINS
from tex.te.hybrid.plain import LANGUAGE
from tex.tir.api.intrinsics import max_value, min_value

HYBRID_GLOBALS = dict(LANGUAGE)
bind, max_num_threads = LANGUAGE["bind"], BUILTINS["max_num_threads"].plain


def allocate(shape: Any, dtype: Any = "float32", scope: str = "global") -> Any:
    return np.zeros(shape, dtype)


def rsqrt(x: Any) -> Any:
    return 1 / np.sqrt(x)


def sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, np.negative(x)))


def popcount(x: Any) -> Any:
    bits = 8 * (x := np.asarray(x)).itemsize
    return sum(x >> bit & 1 for bit in range(bits))


def inf(dtype: object) -> Any:
    return np.dtype(str(dtype)).type(max_value(dtype).value)  # type: ignore[attr-defined]


def ninf(dtype: object) -> Any:
    return np.dtype(str(dtype)).type(min_value(dtype).value)  # type: ignore[attr-defined]
