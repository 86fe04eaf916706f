"""Arrays that belong to others, described without a copy: NumPy's, and any that speak DLPack or CUDA's protocol."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from tex.dtype import BFLOAT16, COMPLEX_FIX, DEVICE_CODES, SCALAR_TYPES, DType
from tex.errors import ArgumentError
from tex.runtime.devices.device import Device, cpu, cuda, cuda_holding
from tex.runtime.devices.streams import UNORDERED, library_of, stream_to_name

MOST_DIMENSIONS = 16
RECORD = struct.Struct(f"=8siihhhh{2 * MOST_DIMENSIONS}q")  # a `tex_arg` of native/abi.h

ON_HOST, _ON_CUDA = (1, 3), (2, 13)  # DLPack's types of device: plain or pinned; the GPU's own or managed
_BY_NUMPY = {np.dtype(dtype): dtype for dtype in SCALAR_TYPES if dtype is not BFLOAT16}
DTYPE_OF_CODE = {dtype.code: dtype for dtype in SCALAR_TYPES}
_CPU = cpu()
_first_byte = ctypes.c_char.from_buffer
_DL_TENSOR = struct.Struct("PiiiBBHPPQ")
_DL_VERSIONED_HEADER = struct.Struct("IIPPQ")
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_rename_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)
_deleter_at = cache(ctypes.PYFUNCTYPE(None, ctypes.c_void_p))
_USED_NAMES = {name: b"used_" + name for name in (b"dltensor", b"dltensor_versioned")}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_USED_NAMES))  # a capsule only points to its name, even as Python ends

_COMPLEX = 5  # among DLPack's type codes


class View(NamedTuple):
    """The place and the layout of an array's memory."""

    address: int  # on OpenCL, a handle
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    device: Device
    read_only: bool
    owner: object  # keeps the memory alive

    @property
    def is_contiguous(self) -> bool:
        layout = zip(self.shape, self.strides, compact_strides(self.shape, self.dtype.itemsize), strict=True)
        return 0 in self.shape or all(extent == 1 or stride == wanted for extent, stride, wanted in layout)

    def record(self) -> bytes:
        """Describe the array as generated code receives it."""
        layout = _layout(self.dtype, self.shape, self.strides, self.device.kind, self.device.device_id, self.read_only)
        return self.address.to_bytes(8, sys.byteorder) + layout


@lru_cache(256)  # packing it takes longer than a small kernel runs
def _layout(
    dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], device: str, device_id: int, read_only: bool
) -> bytes:
    """Pack all of a record that follows the address."""
    if (unused := MOST_DIMENSIONS - len(shape)) < 0:
        raise ArgumentError(
            f"an array may have at most {MOST_DIMENSIONS} dimensions, not {len(shape)}",
            fix="merge some of them with reshape",
        )
    padding, head = (0,) * unused, (dtype.code, len(shape), DEVICE_CODES[device], device_id, read_only, 0)
    return RECORD.pack(b"", *head, *shape, *padding, *strides, *padding)[8:]


def numpy_record(array: np.ndarray) -> bytes:
    """Make `view_of(array).record()` in a third of the time."""
    layout = _numpy_layout(array.dtype, array.shape, array.strides, array.flags.writeable)
    return address_of(array).to_bytes(8, sys.byteorder) + layout


@lru_cache(256)
def _numpy_layout(dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...], may_write: bool) -> bytes:
    return _layout(element_type(dtype), shape, strides, "cpu", 0, not may_write)


def is_torch_tensor(x: object) -> bool:
    """Tell whether this is a tensor of PyTorch's, and not of a subclass."""
    return type(x) is getattr(sys.modules.get("torch"), "Tensor", None)


def torch_record(tensor: Any) -> bytes | None:
    """Make `view_of(tensor).record()` without DLPack, if this is an ordinary and contiguous tensor of PyTorch's."""
    try:
        if tensor.requires_grad or tensor.is_neg() or not tensor.is_contiguous() or not (address := tensor.data_ptr()):
            return None
        layout = _torch_layout(tensor.dtype, tensor.shape, tensor.device)
    except RuntimeError:  # it is sparse or nested, or has no memory
        return None
    return layout and address.to_bytes(8, sys.byteorder) + layout


@lru_cache(256)
def _torch_layout(dtype: Any, shape: Sequence[int], device: Any) -> bytes | None:
    own = next((x for x in SCALAR_TYPES if f"torch.{x}" == str(dtype)), None)
    if own is None or device.type not in ("cpu", "cuda") or len(shape) > MOST_DIMENSIONS:
        return None
    return compact_layout(own, tuple(shape), Device(device.type, device.index or 0))


def compact_layout(dtype: DType, shape: tuple[int, ...], device: Device) -> bytes:
    """Pack all that follows the address, in the record of a contiguous array."""
    return _layout(dtype, shape, compact_strides(shape, dtype.itemsize), device.kind, device.device_id, False)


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
        raise ArgumentError(f"tex has no dtype {dtype}", fix=COMPLEX_FIX if dtype.kind == "c" else fix)
    return _BY_NUMPY[dtype]


def address_of(array: np.ndarray) -> int:
    """Get an array's address. ctypes is much the quicker, but takes only what is contiguous and may be written."""
    try:
        return ctypes.addressof(_first_byte(array))  # type: ignore[arg-type]
    except (TypeError, ValueError, BufferError):
        return int(array.__array_interface__["data"][0])


def view_of(array: Any) -> View | None:
    """Describe any kind of array, and give None for anything else."""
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
        raise ArgumentError(
            f"this {type(array).__name__} cannot share its memory",
            why=str(error),
            fix="pass a plain copy of it, such as a NumPy array",
        ) from None
    if interface is None:
        return None
    (address, read_only), shape = interface["data"], tuple(interface["shape"])
    dtype = element_type(np.dtype(interface["typestr"]))
    strides = interface.get("strides") or compact_strides(shape, dtype.itemsize)
    return View(address, dtype, shape, tuple(strides), cuda_holding(address), read_only, array)


def _export(array: Any) -> object:
    if library_of(array) == "torch":
        if array.is_neg():  # which PyTorch would export with the wrong sign
            raise BufferError("its negative bit is set, so its memory holds other values; call resolve_neg()")
        if not array.is_cuda:
            return _capsule_of(array)
        with sys.modules["torch"].cuda.device(index := array.get_device()):  # it exports only from the current one
            return _capsule_of(array, stream=_stream_for(array, index))
    kind, index = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (1, 0)
    return _capsule_of(array, stream=_stream_for(array, int(index))) if kind in _ON_CUDA else _capsule_of(array)


def _stream_for(array: object, index: int) -> int:
    """Choose the stream to name to a producer; none during a capture, which cannot wait for work outside it."""
    stream = stream_to_name(array, index)
    return UNORDERED if stream != UNORDERED and cuda(index).backend.is_capturing else stream


def _capsule_of(array: Any, **options: int) -> object:
    try:
        return array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(**options)


def relabelled(capsule: object, device: Device, dtype: DType) -> object:
    """Give a DLPack capsule of NumPy's a device and a dtype that NumPy may not have."""
    name = _capsule_name(capsule)
    start = _capsule_pointer(capsule, name) + (_DL_VERSIONED_HEADER.size if name == b"dltensor_versioned" else 0)
    ctypes.memmove(start + struct.calcsize("P"), struct.pack("ii", device.device_type, device.device_id), 8)
    ctypes.memmove(start + struct.calcsize("Piii"), bytes([dtype.code >> 8]), 1)
    return capsule


class _Consumed:
    """A DLPack tensor, taken from its capsule so that nobody else can take it. It is released with this object."""

    def __init__(self, capsule: object, name: bytes, tensor: int, deleter: int) -> None:
        self._tensor, self._delete = tensor, _deleter_at(deleter)
        _rename_capsule(capsule, _USED_NAMES[name])

    def __del__(self) -> None:
        if self._delete:
            self._delete(self._tensor)


def _view_of_capsule(capsule: object) -> View:
    """Take the tensor of a DLPack capsule. A capsule that is refused stays as it was."""
    name = _capsule_name(capsule)
    if name not in _USED_NAMES:
        raise ArgumentError(
            "this capsule is not a DLPack tensor, or it has been used already",
            fix="pass the array itself, or make a new capsule for each use",
        )
    start = tensor = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        (_, deleter), read_only = struct.unpack("PP", ctypes.string_at(start + _DL_TENSOR.size, 16)), False
    else:
        major, _, _, deleter, flags = _DL_VERSIONED_HEADER.unpack(ctypes.string_at(start, _DL_VERSIONED_HEADER.size))
        if major != 1:
            raise ArgumentError(
                f"tex reads version 1 of DLPack, not version {major}", fix="copy it to a NumPy array first"
            )
        start, read_only = start + _DL_VERSIONED_HEADER.size, bool(flags & 1)
    fields = _DL_TENSOR.unpack(ctypes.string_at(start, _DL_TENSOR.size))
    data, device_type, device_id, ndim, kind, bits, lanes, shape_at, strides_at, offset = fields
    if (dtype := DTYPE_OF_CODE.get(kind << 8 | bits)) is None or lanes != 1:
        raise ArgumentError(
            f"tex has no dtype for DLPack's type code {kind} with {bits} bits",
            fix=COMPLEX_FIX if kind == _COMPLEX else "convert it to bool, an integer or a float first",
        )
    if device_type not in (*ON_HOST, *_ON_CUDA):
        raise ArgumentError(
            f"tex cannot use memory of DLPack's device type {device_type}", fix="copy it to the CPU first"
        )

    def numbers(address: int) -> tuple[int, ...]:
        return tuple((ctypes.c_int64 * ndim).from_address(address)[:]) if ndim else ()

    shape = numbers(shape_at)
    strides = tuple(x * dtype.itemsize for x in numbers(strides_at)) if strides_at else None
    device = cuda(device_id) if device_type in _ON_CUDA else _CPU
    owner = _Consumed(capsule, name, tensor, deleter)
    return View(
        data + offset, dtype, shape, strides or compact_strides(shape, dtype.itemsize), device, read_only, owner
    )
