"""Run a kernel as plain Python: its own code, in a copy of its globals that holds the language's names.

Elements, extents and loop variables are `TypedNumber`s, so the arithmetic is that of the compiled kernel.
"""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import CellType, FunctionType
from typing import Any

import numpy as np

from tex.dtype import BFLOAT16, FLOAT32, INT32, INT64, DType, as_dtype
from tex.errors import ArgumentError, ExpressionError, Span
from tex.te.hybrid.arithmetic import TypedNumber, as_index, convert, dtype_of
from tex.te.hybrid.functions import BUILTINS
from tex.te.hybrid.source import Source, hides_language, not_in_language
from tex.tir.expr import Const
from tex.tir.indices import as_extent

is_running = ContextVar("is_running", default=False)  # a kernel that another calls hands it back elements, not arrays


class _FailedAssertion(ArgumentError, AssertionError):
    """A kernel's failed assertion, which is also the AssertionError that Python raised."""


class _Outside(ArgumentError, IndexError):
    """An index outside a tensor, which is also the IndexError that NumPy would raise."""


class Elements:
    """A tensor of a kernel that runs as Python. If its array is borrowed, the first write copies it."""

    def __init__(self, array: Any, dtype: DType, is_borrowed: bool) -> None:
        self.array, self.is_borrowed, self.dtype = array, is_borrowed, dtype
        self.shape = tuple(convert(extent, dtype_of(extent)) for extent in array.shape)

    def _indices(self, key: Any) -> tuple[int, ...]:
        indices = []
        for dimension, index in enumerate(_several(key)):
            if isinstance(index, slice):
                raise not_in_language("a tensor cannot be sliced", fix="loop over its elements")
            indices.append(as_index(index, "an index"))
            if dimension < self.array.ndim and not 0 <= indices[-1] < self.array.shape[dimension]:
                what = f"index {dimension} is {index}, outside the shape {self.shape}"
                raise _Outside(
                    what,
                    fix="mend the loop's limits, or add an `if`; a negative index does not count from the end",
                    kind="index-out-of-bounds",
                )
        return tuple(indices)

    def _whole(self, indices: tuple[int, ...]) -> tuple[int, ...]:
        if len(indices) != self.array.ndim:
            what = f"a tensor of shape {self.shape} is given {len(indices)} index(es)"
            raise ExpressionError(what, fix="give one index for each dimension", kind="index-count")
        return indices

    def __getitem__(self, key: Any) -> Any:
        if len(indices := self._indices(key)) < self.array.ndim:
            return _Row(self, indices)
        return TypedNumber(self.dtype, self.array.item(self._whole(indices)))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.own()[self._whole(self._indices(key))] = convert(value, self.dtype).value

    def own(self) -> Any:
        if self.is_borrowed:
            self.array, self.is_borrowed = self.array.copy(), False
        return self.array

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.array, dtype)

    def __repr__(self) -> str:
        return str(self.array)


class _Row:
    """A tensor with only its first indices: `a[i]` on its way to `a[i][j]`."""

    def __init__(self, tensor: Elements, indices: tuple[int, ...]) -> None:
        self.tensor, self.indices = tensor, indices

    def __getitem__(self, key: Any) -> Any:
        return self.tensor[*self.indices, *_several(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tensor[*self.indices, *_several(key)] = value

    def __repr__(self) -> str:
        return str(self.tensor.array[self.indices])


def _several(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _allocate(shape: Any, dtype: object = "float32", scope: str = "global") -> Elements:
    given = (int(as_extent(x, "an extent")) if isinstance(x, float) else x for x in _several(shape))
    extents = [as_index(extent, "an extent") for extent in given]
    if any(extent < 0 for extent in extents):
        raise ExpressionError(
            f"a tensor cannot have the shape {extents}", fix="make every extent at least 0", kind="bad-shape"
        )
    element = as_dtype(dtype)
    return Elements(np.zeros(extents, FLOAT32 if element is BFLOAT16 else element), element, is_borrowed=False)


def _const_range(*limits: Any) -> range:
    return range(*(as_index(limit, "a limit of a loop") for limit in limits))


def _range(*limits: Any) -> Iterator[TypedNumber]:
    steps = _const_range(*limits)
    is_narrow = all(INT32.holds(end) for limit in limits for end in dtype_of(limit).limits)
    return (TypedNumber(INT32 if is_narrow else INT64, step) for step in steps)


LANGUAGE: dict[str, Any] = {
    **{name: function.plain for name, function in BUILTINS.items()},
    **dict.fromkeys(["range", "serial", "reduce", "unroll", "parallel", "vectorize"], _range),
    "const_range": _const_range,
    "bind": lambda tag, extent: _range(extent),
    "grid": lambda shape: itertools.product(*map(_range, _several(shape))),
    "allocate": _allocate,
    "output_tensor": lambda shape, dtype="float32": _allocate(shape, dtype),
    "len": lambda x: x.shape[0] if isinstance(x, Elements) else len(x),
}


def run_as_python(source: Source, arguments: Mapping[str, Any]) -> Any:
    function, is_inner = _with_language(source), is_running.get()
    values = {name: _entering(value) for name, value in arguments.items()}
    positional = [values.pop(name) for name in function.__code__.co_varnames[: function.__code__.co_argcount]]
    token = is_running.set(True)
    try:
        return _leaving(function(*positional, **values), is_inner)
    except AssertionError as error:
        if isinstance(error, _FailedAssertion):
            raise
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        what = f"an assertion of {source.name} failed" + (f": {error}" if error.args else "")
        raise _FailedAssertion(
            what,
            at=Span(frame.f_code.co_filename, line),
            fix="pass data for which the assertion holds, or mend it",
            kind="assertion-failed",
        ) from error
    finally:
        is_running.reset(token)


def _with_language(source: Source) -> FunctionType:
    original, captured = source.function, source.captured()
    names = {name: x for name, x in LANGUAGE.items() if name not in captured or not hides_language(captured[name])}
    names = {name: x.item() for name, x in captured.items() if isinstance(x, np.generic)} | names
    cells = zip(original.__code__.co_freevars, original.__closure__ or (), strict=True)
    closure = tuple(CellType(names[name]) if name in names else cell for name, cell in cells)
    return FunctionType(original.__code__, original.__globals__ | names, source.name, None, closure)


def _entering(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_entering, value))
    if isinstance(value, np.ndarray | Elements):
        return Elements(value.array if isinstance(value, Elements) else value, as_dtype(value.dtype), is_borrowed=True)
    if isinstance(value, np.generic):  # it counts as one of Python's numbers, as it does in the compiled kernel
        return value.item()
    return convert(value.value, value.dtype) if isinstance(value, Const) else value


def _leaving(value: Any, is_inner: bool) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_leaving(part, is_inner) for part in value)
    if isinstance(value, Elements):
        value.own()
        return value if is_inner else value.array
    return value if is_inner or not isinstance(value, TypedNumber) else np.array(value)[()]
