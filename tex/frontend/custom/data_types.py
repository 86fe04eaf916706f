"""`tex.DataType`, which is one name for two things: TVM's way to make a dtype, and MindSpore's table of them."""

from __future__ import annotations

from typing import Any

from tex.dtype import BOOL, SCALAR_TYPES, DType, as_vector_dtype
from tex.errors import no_attribute

DEFAULT_FORMAT = "DefaultFormat"
_LETTERS = {"int": "I", "uint": "U", "float": "F", "bfloat": "BF"}


def _short(dtype: DType) -> str:
    return "BOOL" if dtype is BOOL else f"{_LETTERS[dtype.kind]}{dtype.bits}"


# An empty dtype or format stands for any.
_DTYPES = {"None": ""} | {_short(dtype): str(dtype) for dtype in SCALAR_TYPES}
_PAIRS = {
    f"{short}_{suffix}": (dtype, layout)
    for short, dtype in _DTYPES.items()
    for suffix, layout in (("Default", DEFAULT_FORMAT), ("None", ""))
}


class _DataType:
    """`DataType("float32")` is that dtype. `DataType.F32_Default` is its name and a format, for `dtype_format`."""

    def __call__(self, spelling: object) -> DType:
        return as_vector_dtype(spelling)

    def __getattr__(self, name: str) -> tuple[str, str]:
        if name in _PAIRS:
            return _PAIRS[name]
        short = name.partition("_")[0]
        raise no_attribute(self, name, lambda _: f"tex has one layout: use {short}_Default" * (short in _DTYPES))

    def __dir__(self) -> list[str]:
        return list(_PAIRS)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, DType)


_DataType.__name__ = "DataType"  # as messages call it
DataType = _DataType()
