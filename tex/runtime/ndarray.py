"""Arrays on any device."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from tex.base.cached_property import cached_property
from tex.base.lazy_imports import lend_names
from tex.dtype import BFLOAT16, DType, as_vector_dtype
from tex.errors import ArgumentError, DeviceError
from tex.runtime.devices.backend import Allocation, Backend
from tex.runtime.devices.conversion import as_numpy, converted, from_bits, numpy_dtype
from tex.runtime.devices.device import Device, cpu
from tex.runtime.devices.faults import raise_any
from tex.runtime.devices.streams import (
    UNORDERED,
    StreamFinder,
    chosen_stream,
    current_streams,
    finder_for,
    library_of,
    owners_streams,
)
from tex.runtime.devices.views import View, address_of, compact_strides, element_type, relabelled, view_of

lend_names("tex.nd", to=__name__)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

_ALIGNMENT = 64


class NDArray:
    """An array on a device, as `array`, `empty` and `from_dlpack` make it."""

    _find_stream: StreamFinder | None = None  # of the library that owns it
    _last_stream: int | None = None  # of the last call that it was given to

    def __init__(self, view: View) -> None:
        self._view, self._record = view, view.record()
        self._backend: Backend | None = None if view.device.kind == "cpu" else view.device.backend
        if isinstance(view.owner, NDArray):
            view.owner._share()

    def _share(self) -> None:
        """Note that work on any stream may use the memory, and not only tex's calls on `_last_stream`."""
        if isinstance(self._view.owner, Allocation):
            self._view.owner.share()

    @cached_property
    def _is_contiguous(self) -> bool:
        return self._view.is_contiguous

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each dimension."""
        return self._view.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._view.dtype

    @property
    def device(self) -> Device:
        """The device whose memory holds the elements."""
        return self._view.device

    ctx = device

    def _interface(self) -> dict[str, Any]:
        self._share()
        view = self._view
        data = view.address or _ALIGNMENT, view.read_only  # an empty array may have no address, but NumPy wants one
        layout = {"typestr": numpy_dtype(view.dtype).str, "shape": view.shape, "strides": view.strides}
        return {"data": data, **layout, "version": 3}

    def _on_host(self) -> np.ndarray:
        """View the same memory as a NumPy array."""
        return np.asarray(SimpleNamespace(__array_interface__=self._interface(), owner=self))

    @property
    def _is_own(self) -> bool:
        """Whether tex allocated it on a device, and will free it."""
        return self._view.owner is None or isinstance(self._view.owner, NDArray | Allocation)

    def _prepare_to_copy(self, backend: Backend) -> None:
        if not self._view.is_contiguous:
            raise ArgumentError(
                f"cannot copy an array on {self.device} that is not contiguous",
                fix="make it contiguous first, in the library that it came from",
            )
        raise_any(backend)

    def numpy(self) -> np.ndarray:
        """Copy the elements into a NumPy array."""
        if self._backend is None:
            return self._on_host().copy()
        self._prepare_to_copy(self._backend)
        result = np.empty(self.shape, numpy_dtype(self.dtype))
        if result.size:
            self._backend.download(self._view.address, result)
        return result

    asnumpy = numpy

    def copyfrom(self, source_array: ArrayLike) -> NDArray:
        """Overwrite the elements, and return this array.

        A copy may round floats, and refuses any other change of value.

        Args:
            source_array: an array of the same shape, or nested lists.
        """
        source = converted(source_array, self.dtype)
        if source.shape != self.shape:
            raise ArgumentError(
                f"cannot copy shape {source.shape} into an array of shape {self.shape}",
                fix="reshape the source, or make a new array with tex.nd.array",
            )
        if self._view.read_only:
            raise ArgumentError("cannot copy into a read-only array", fix="make a writable copy with tex.nd.array")
        if self._backend is None:
            self._on_host()[...] = source
        elif source.size:
            self._prepare_to_copy(self._backend)
            self._backend.upload(self._view.address, np.ascontiguousarray(source))
        return self

    def copyto(self, target: NDArray | Device, mem_scope: str | None = None) -> NDArray:
        """Copy the elements, and return the array that received them.

        Args:
            target: an array of the same shape, or the device for a new one.
            mem_scope: accepted as in TVM, if it is "global".
        """
        _check_scope(mem_scope)
        return (target if isinstance(target, NDArray) else empty(self.shape, self.dtype, target)).copyfrom(self)

    def __setitem__(self, key: object, value: Any) -> None:
        if key is not ... and not (isinstance(key, slice) and key == slice(None)):
            raise ArgumentError("an array can only be set whole", fix="write a[:] = values")
        self.copyfrom(np.full(self.shape, value) if np.isscalar(value) else value)

    def same_as(self, other: object) -> bool:
        """Tell whether two names mean one array.

        Args:
            other: the object to compare with.
        """
        return self is other

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.dtype is BFLOAT16 and dtype is not None and np.dtype(dtype).kind == "f":
            return from_bits(self.numpy()).astype(dtype)
        return np.asarray(self.numpy() if copy or self._backend else self._on_host(), dtype)

    def __dlpack__(self, **options: Any) -> object:
        is_on_gpu = self._backend is not None and self.device.kind == "cuda" and not self._backend.emulated
        if self._backend is not None and not is_on_gpu:
            raise BufferError(f"an array on {self.device} cannot be exported through DLPack")
        if not is_on_gpu:
            return relabelled(self._on_host().__dlpack__(**options), self.device, self.dtype)
        if options.get("copy") or options.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError(f"an array on {self.device} is exported only as it is")
        if not self._is_lent_to_a_graph() and options.get("stream") != UNORDERED:
            self.device.sync()
        version = {key: options[key] for key in options.keys() & {"max_version"}}
        return relabelled(self._on_host().__dlpack__(**version), self.device, self.dtype)  # NumPy does not read it

    def _is_lent_to_a_graph(self) -> bool:
        """Tell whether a CUDA graph is being captured. It records the borrower's kernels too, so it keeps the array."""
        capture = self._backend and self._backend.capture_of(current_streams(self.device.device_id))
        if capture and self._is_own:
            capture.keep(self)
        return capture is not None

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.device_type, self.device.device_id

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device.kind != "cuda" or self._backend is None or self._backend.emulated:
            raise AttributeError("only an array on a real GPU has __cuda_array_interface__")
        if self._is_lent_to_a_graph():
            return {**self._interface(), "stream": None}
        if self._last_stream:  # which may be gone by the time that a consumer would wait for it
            self.device.sync()
            self._last_stream = None
        return {**self._interface(), "stream": 1}

    def __reduce__(self) -> tuple[Any, ...]:
        """Give copies and pickles the elements, as an address would outlive its memory."""
        return _copy_of, (self.numpy(), self.dtype, self.device)

    def __str__(self) -> str:
        return str(self.numpy())

    def __repr__(self) -> str:
        return f"<tex.nd.NDArray shape={self.shape}, {self.device}>\n{self.numpy()!r}"


def _checked_shape(shape: Any) -> tuple[int, ...]:
    with suppress(TypeError):
        extents = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
        if all(extent >= 0 for extent in extents):
            return extents
    raise ArgumentError(
        f"a shape must be made of whole numbers that are not negative, not {shape!r}",
        fix="pass a tuple, such as (2, 3)",
    )


def empty(
    shape: Iterable[SupportsIndex] | int,
    dtype: DTypeLike = "float32",
    device: Device | None = None,
    mem_scope: str | None = None,
    *,
    ctx: Device | None = None,
) -> NDArray:
    """Allocate an array whose elements are not set.

    Args:
        shape: the extent of each dimension.
        dtype: the type of the elements. A vector type adds a dimension for its lanes.
        device: where the array lives; by default the CPU.
        mem_scope: accepted as in TVM, if it is "global".
        ctx: TVM's older name for `device`.
    """
    _check_scope(mem_scope)
    shape, dtype, device = _checked_shape(shape), as_vector_dtype(dtype), device or ctx or cpu()
    shape, dtype = shape + dtype.lane_shape, dtype.element
    if not isinstance(device, Device):
        raise ArgumentError(f"{device!r} is not a device", fix="use tex.cpu(), tex.cuda() or tex.opencl()")
    nbytes, strides = math.prod(shape) * dtype.itemsize, compact_strides(shape, dtype.itemsize)
    if max(nbytes, *shape, *strides, 0) < 1 << 62:
        with suppress(MemoryError):
            return _allocate(nbytes, View(0, dtype, shape, strides, device, False, None))
    raise DeviceError(
        f"cannot allocate {nbytes} bytes on {device}, for shape {shape}",
        fix="use a smaller shape, or free other arrays",
        kind="out-of-memory",
    )


def _check_scope(scope: str | None) -> None:
    if scope not in (None, "", "global"):
        raise ArgumentError(
            f"tex has no arrays in the scope {scope!r}", fix="leave mem_scope out", kind="not-supported"
        )


def numpy_empty(shape: Sequence[int], dtype: DType) -> np.ndarray:
    """Allocate an aligned NumPy array, without the cost of an `NDArray` around it."""
    try:
        memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
        return np.ndarray(shape, numpy_dtype(dtype), memory, -address_of(memory) % _ALIGNMENT)
    except (MemoryError, ValueError):
        return np.asarray(empty(shape, dtype))  # which explains


def _allocate(nbytes: int, layout: View) -> NDArray:
    if layout.device.kind == "cpu":
        memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
        start = address_of(memory)
        return NDArray(layout._replace(address=start + -start % _ALIGNMENT, owner=memory))
    backend = layout.device.backend
    handle = backend.allocate(nbytes)
    result = NDArray(layout._replace(address=handle))
    weakref.finalize(result, backend.free, handle).atexit = False
    return result


def array(
    arr: ArrayLike, device: Device | None = None, mem_scope: str | None = None, *, ctx: Device | None = None
) -> NDArray:
    """Copy an array to a device, with the same dtype.

    Args:
        arr: an array of tex's or of another library, or nested lists.
        device: where the copy lives; by default the CPU.
        mem_scope: accepted as in TVM, if it is "global".
        ctx: TVM's older name for `device`.
    """
    _check_scope(mem_scope)
    source = as_numpy(arr)
    dtype = arr.dtype if isinstance(arr, NDArray) else element_type(source.dtype.newbyteorder("="))
    return _copy_of(source, dtype, device or ctx)


def _copy_of(source: np.ndarray, dtype: DType, device: Device | None) -> NDArray:
    return empty(source.shape, dtype, device).copyfrom(source)


def from_dlpack(dltensor: object) -> NDArray:
    """Make an array that shares the memory of another library's.

    Args:
        dltensor: an object with `__dlpack__` or `__cuda_array_interface__`, or a DLPack capsule.
    """
    if isinstance(dltensor, NDArray):
        return dltensor
    if (view := view_of(dltensor)) is None:
        raise ArgumentError(
            f"{type(dltensor).__name__} is not an array that can share its memory", fix="copy it with tex.nd.array"
        )
    return borrowed(dltensor, view)


def borrowed(lender: object, view: View) -> NDArray:
    """Wrap the memory of `lender`, another library's array, which `view` describes."""
    result, index = NDArray(view), view.device.device_id
    if result._backend is not None:
        if result._backend.emulated:
            raise DeviceError(
                "this array is on a real GPU, but CUDA is being emulated",
                fix="unset TEX_CUDA, or copy the array to the CPU first",
            )
        result._find_stream = finder_for(lender, index)
        if not hasattr(lender, "__dlpack__"):
            result._backend.check_can_use(view.address)
        elif not library_of(lender):
            result._last_stream = chosen_stream(index) or 0  # for which it was made ready
    return result


def lend_to_library(arrays: Sequence[NDArray]) -> int:
    """Let code that is not tex's work on some arrays of one GPU, and choose the stream for that."""
    for each in arrays:
        each._share()
    stream = chosen_stream(arrays[-1].device.device_id)
    return next(iter(owners_streams(x._find_stream for x in arrays)), 0) if stream is None else stream
