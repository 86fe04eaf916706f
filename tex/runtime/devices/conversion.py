"""Numbers on their way into an array. A float may be rounded; no other change of value passes.

NumPy has no bfloat16. As in TVM, such an array goes to and from it as the uint16 that holds its bits.
"""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from tex.dtype import BFLOAT16, DType
from tex.errors import ArgumentError


def as_numpy(source: Any, dtype: Any = None) -> np.ndarray:
    try:
        return np.asarray(source, dtype)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise ArgumentError(
            f"cannot make an array of this {type(source).__name__}",
            why=str(error),
            fix="pass an array of numbers, or nested lists of equal lengths",
        ) from None


def converted(source: Any, dtype: DType, name: str = "the array") -> np.ndarray:
    """Convert `source` to the form in which NumPy holds that dtype. To bfloat16 and from it, a uint16 is the bits."""
    given, wanted = as_numpy(source), numpy_dtype(dtype)
    if given.dtype.name == wanted.name:
        return given.astype(wanted, copy=False)
    if getattr(source, "dtype", None) is BFLOAT16:
        given = from_bits(given)
    elif given.dtype.kind == "V" and given.dtype.names is None:  # one of ml_dtypes
        given = as_numpy(given, "float32")
    elif given.dtype.kind == "f" and not dtype.is_float and isinstance(source, list | tuple):
        given = as_numpy(source, object)  # a large integer beside a float was rounded
    if given.dtype.kind not in "biuf":
        _check_none(name, dtype, [x for x in given.flat if not isinstance(x, numbers.Real | np.bool_)])
    with np.errstate(all="ignore"):
        return _rounded(given, dtype, name) if dtype.is_float else _whole(given, dtype, name)


def _rounded(given: np.ndarray, dtype: DType, name: str) -> np.ndarray:
    """Round to floats, and refuse an overflow. The range of bfloat16 is that of float32."""
    values = as_numpy(given, "float32" if dtype is BFLOAT16 else dtype)
    large = given[np.isinf(values)]
    _check_none(name, dtype, large[abs(large) != math.inf])
    return to_bits(values) if dtype is BFLOAT16 else values


def _whole(given: np.ndarray, dtype: DType, name: str) -> np.ndarray:
    if given.dtype.kind not in "biu":
        _check_none(name, dtype, given[given % 1 != 0])
    if given.size:
        _check_none(name, dtype, [x for x in (given.min(), given.max()) if not dtype.holds(int(x))])
    return given.astype(dtype)


def _check_none(name: str, dtype: DType, misfits: list[Any] | np.ndarray) -> None:
    if len(misfits):
        fix = "use a wider dtype; or if the change is meant, convert the values first with NumPy's astype"
        what = f"{name} is {dtype}, which cannot hold the value {misfits[0]}"
        raise ArgumentError(what, fix=fix, kind="argument-mismatch")


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    return np.dtype("uint16" if dtype is BFLOAT16 else dtype)


def to_bits(array: np.ndarray) -> np.ndarray:
    """Round numbers to the bits of bfloat16. A uint16 is taken to be bits already."""
    if array.dtype.name in ("uint16", BFLOAT16):
        return array.view("uint16")
    single = array.astype("float32")
    bits = single.view("uint32").astype("int64")
    return np.asarray(np.where(np.isnan(single), bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16, "uint16")


def from_bits(bits: np.ndarray) -> np.ndarray:
    return np.asarray(bits.astype("uint32") << np.uint32(16)).view("float32")
