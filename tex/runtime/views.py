"""Arrays that belong to others, described without a copy: NumPy's, and any that speak DLPack or CUDA's protocol."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tex.dtype import BFLOAT16, DEVICE_CODES, SCALAR_TYPES, DType
from tex.errors import ArgumentError
from tex.runtime.devices import Device, cpu, cuda, cuda_holding

MOST_DIMENSIONS = 16
RECORD = struct.Struct(f"=8siihhhh{2 * MOST_DIMENSIONS}q")  # a `tex_arg` of native/abi.h

_BY_NUMPY = {np.dtype(dtype): dtype for dtype in SCALAR_TYPES if dtype is not BFLOAT16}
_BY_CODE = {dtype.code: dtype for dtype in SCALAR_TYPES}
_CPU = cpu()
_first_byte = ctypes.c_char.from_buffer
_DL_TENSOR = struct.Struct("PiiiBBHPPQ")
_DL_VERSIONED_HEADER = struct.Struct("IIPPQ")
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class View(NamedTuple):
    address: int  # on OpenCL, a handle
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    device: Device
    read_only: bool
    owner: object  # keeps the memory alive

    def record(self) -> bytes:
        """The array as generated code receives it."""
        layout = _layout(self.dtype, self.shape, self.strides, self.device.kind, self.device.device_id, self.read_only)
        return self.address.to_bytes(8, sys.byteorder) + layout


@lru_cache(256)  # packing it takes longer than a small kernel runs
def _layout(
    dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], device: str, device_id: int, read_only: bool
) -> bytes:
    """All of a record that follows the address."""
    if (unused := MOST_DIMENSIONS - len(shape)) < 0:
        raise ArgumentError(f"an array may have at most {MOST_DIMENSIONS} dimensions, not {len(shape)}")
    padding, head = (0,) * unused, (dtype.code, len(shape), DEVICE_CODES[device], device_id, read_only, 0)
    return RECORD.pack(b"", *head, *shape, *padding, *strides, *padding)[8:]


def numpy_record(array: np.ndarray[Any, Any]) -> bytes:
    """`view_of(array).record()`, in a third of the time."""
    layout = _numpy_layout(array.dtype, array.shape, array.strides, array.flags.writeable)
    return address_of(array).to_bytes(8, sys.byteorder) + layout


@lru_cache(256)
def _numpy_layout(dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...], may_write: bool) -> bytes:
    return _layout(element_type(dtype), shape, strides, "cpu", 0, not may_write)


def compact_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides = [itemsize]
    for extent in reversed(shape[1:]):
        strides.insert(0, strides[0] * extent)
    return tuple(strides[: len(shape)])


def element_type(dtype: np.dtype[Any]) -> DType:
    if dtype not in _BY_NUMPY:
        if dtype.name == BFLOAT16:  # as the package ml_dtypes adds it
            return BFLOAT16
        fix = f"convert it with .astype to one of {', '.join(SCALAR_TYPES)}, in the machine's byte order"
        raise ArgumentError(f"tex has no dtype {dtype}", fix=fix)
    return _BY_NUMPY[dtype]


def address_of(array: np.ndarray[Any, Any]) -> int:
    """ctypes is much the quicker, but takes only what is contiguous and may be written."""
    try:
        return ctypes.addressof(_first_byte(array))  # type: ignore[arg-type]
    except (TypeError, ValueError, BufferError):
        return int(array.__array_interface__["data"][0])


def view_of(array: Any) -> View | None:
    """None if `array` is no kind of array."""
    if isinstance(array, np.ndarray):
        address, read_only = address_of(array), not array.flags.writeable
        return View(address, element_type(array.dtype), array.shape, array.strides, _CPU, read_only, array)
    if type(array).__name__ == "PyCapsule":
        return _view_of_capsule(array)
    try:
        if hasattr(array, "__dlpack__"):
            return _view_of_capsule(_export(array))
        interface = getattr(array, "__cuda_array_interface__", None)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"this {type(array).__name__} cannot share its memory", why=str(error)) from None
    if interface is None:
        return None
    (address, read_only), shape = interface["data"], tuple(interface["shape"])
    dtype = element_type(np.dtype(interface["typestr"]))
    strides = interface.get("strides") or compact_strides(shape, dtype.itemsize)
    return View(address, dtype, shape, tuple(strides), cuda_holding(address), read_only, array)


def _export(array: Any) -> object:
    try:
        return array.__dlpack__(max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__()


def relabelled(capsule: object, device: Device, dtype: DType) -> object:
    """A DLPack capsule of NumPy's, now with a device and a dtype that NumPy may not have."""
    name = _capsule_name(capsule)
    start = _capsule_pointer(capsule, name) + _DL_VERSIONED_HEADER.size * (name == b"dltensor_versioned")
    ctypes.memmove(start + struct.calcsize("P"), struct.pack("ii", device.device_type, device.device_id), 8)
    ctypes.memmove(start + struct.calcsize("Piii"), bytes([dtype.code >> 8]), 1)
    return capsule


def _view_of_capsule(capsule: object) -> View:
    """The capsule is kept rather than consumed, so its own destructor releases the tensor."""
    name = _capsule_name(capsule)
    if name not in (b"dltensor", b"dltensor_versioned"):
        raise ArgumentError("this capsule is not a DLPack tensor, or it has been used already")
    start, read_only = _capsule_pointer(capsule, name), False
    if name == b"dltensor_versioned":
        major, _, _, _, flags = _DL_VERSIONED_HEADER.unpack(ctypes.string_at(start, _DL_VERSIONED_HEADER.size))
        if major != 1:
            raise ArgumentError(f"tex reads version 1 of DLPack, not version {major}")
        start, read_only = start + _DL_VERSIONED_HEADER.size, bool(flags & 1)
    fields = _DL_TENSOR.unpack(ctypes.string_at(start, _DL_TENSOR.size))
    data, device_type, device_id, ndim, kind, bits, lanes, shape_at, strides_at, offset = fields
    if (dtype := _BY_CODE.get(kind << 8 | bits)) is None or lanes != 1:
        raise ArgumentError(f"tex has no dtype for DLPack's type code {kind} with {bits} bits")
    if device_type not in (1, 2, 3):  # the CPU, CUDA, and pinned host memory
        raise ArgumentError(f"tex cannot use memory of DLPack's device type {device_type}")

    def numbers(address: int) -> tuple[int, ...]:
        return struct.unpack(f"{ndim}q", ctypes.string_at(address, 8 * ndim)) if ndim else ()

    shape = numbers(shape_at)
    strides = tuple(x * dtype.itemsize for x in numbers(strides_at)) if strides_at else None
    device = cuda(device_id) if device_type == 2 else _CPU
    return View(
        data + offset, dtype, shape, strides or compact_strides(shape, dtype.itemsize), device, read_only, capsule
    )
