"""NumPy has no bfloat16. As in TVM, such an array goes to and from it as the uint16 that holds its bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from tex.dtype import BFLOAT16, DType


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    return np.dtype("uint16" if dtype is BFLOAT16 else dtype)


def to_bits(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A uint16 is taken to be bits already. Other numbers are rounded."""
    if array.dtype.name in ("uint16", BFLOAT16):
        return array.view("uint16")
    single = array.astype("float32")
    bits = single.view("uint32").astype("int64")
    return np.asarray(np.where(np.isnan(single), bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16, "uint16")


def from_bits(bits: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return np.asarray(bits.astype("uint32") << np.uint32(16)).view("float32")
