"""Python's values as the records that generated code checks and reads."""

from __future__ import annotations

import numbers
import operator
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from tex.dtype import FLOAT64, INT64, UINT64
from tex.errors import ArgumentError, TexError
from tex.runtime.devices.conversion import converted
from tex.runtime.devices.views import RECORD, is_torch_tensor, torch_record, view_of
from tex.runtime.ndarray import NDArray, borrowed

_SCALARS = (int, float, np.generic)
_REAL, _INTEGER, _UNSIGNED = (struct.Struct(f"={kind}ii{RECORD.size - 16}x") for kind in "dqQ")


def pack(args: Sequence[object], names: Sequence[str]) -> tuple[bytes, list[object]]:
    """Make the records of a call, and list the arrays behind them, which must live while the records are used."""
    records, arrays = [], []
    for position, arg in enumerate(args):
        try:
            record, array = _record(arg)
        except TexError as error:
            name = names[position] if position < len(names) else position + 1
            raise ArgumentError(
                f"argument {name}: {error.what}", why=error.why, fix=error.fix, kind="argument-mismatch"
            ) from None
        records.append(record)
        arrays.append(array)
    return b"".join(records), arrays


def real_record(value: float) -> bytes:
    return _REAL.pack(value, FLOAT64.code, -1)


def integer_record(value: int) -> bytes:
    """Make the record of an integer, which must fit 64 bits."""
    return _INTEGER.pack(value, INT64.code, -1) if value < 1 << 63 else _UNSIGNED.pack(value, UINT64.code, -1)


def _as_integer(arg: Any) -> int | None:
    try:
        return int(arg) if isinstance(arg, np.bool_) else operator.index(arg)
    except (TypeError, TexError):  # a tensor or a variable refuses with the latter
        return None


def _record(arg: Any) -> tuple[bytes, object]:
    if isinstance(arg, NDArray):
        return arg._record, arg
    if is_torch_tensor(arg) and arg.is_cpu and (record := torch_record(arg)):
        return record, arg
    if not isinstance(arg, _SCALARS) and (view := view_of(arg)) is not None:
        array = borrowed(arg, view)
        return array._record, array
    if (value := _as_integer(arg)) is not None:
        if not INT64.holds(value) and not UINT64.holds(value):
            raise ArgumentError(f"{value} does not fit 64 bits", fix="pass a smaller integer, or a float")
        return integer_record(value), None
    if isinstance(arg, numbers.Real):
        real = arg if isinstance(arg, float) else converted(arg, FLOAT64, "the widest float").item()
        return real_record(real), None
    raise ArgumentError(f"expected an array or a number, not {type(arg).__name__}", fix="make one with tex.nd.array")
