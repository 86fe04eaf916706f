"""What a model is given, as arrays that its kernels can read."""

from __future__ import annotations

from typing import Any

import numpy as np

from tex.dtype import BFLOAT16, as_dtype
from tex.runtime.deploy.program import Value
from tex.runtime.devices.conversion import converted, numpy_dtype
from tex.runtime.devices.device import Device
from tex.runtime.devices.views import ON_HOST
from tex.runtime.ndarray import NDArray, from_dlpack, numpy_empty


def as_input(x: Any, declared: Value, device: Device) -> np.ndarray | NDArray:
    """Make an array contiguous and of the declared dtype. It is on the host, unless it was ready on a GPU `device`."""
    dtype = as_dtype(declared.dtype)
    if type(x) is not np.ndarray or x.dtype != numpy_dtype(dtype):
        x = shared(x)
        if isinstance(x, NDArray) and x._backend and x.device == device and x.dtype is dtype and x._is_contiguous:
            return x
        x = converted(x, dtype, f"the input {declared.name}")
    values: np.ndarray = x
    if values.flags.c_contiguous and values.flags.aligned:
        return values
    declared.check_admits(values.shape)
    np.copyto(copy := numpy_empty(values.shape, dtype), values)
    return copy


def shared(x: Any) -> Any:
    """Take through DLPack, or CUDA's protocol, an array that NumPy cannot read. Anything else stays as it is."""
    if hasattr(x, "__dlpack_device__") and hasattr(x, "__array__"):
        lacks_dtype = not isinstance(x, np.ndarray) and str(getattr(x, "dtype", "")).endswith(BFLOAT16)
        try:
            return x if x.__dlpack_device__()[0] in ON_HOST and not lacks_dtype else from_dlpack(x)
        except ValueError:  # it is on no device that DLPack knows, which its conversion will say
            return x
    is_capsule = type(x).__name__ == "PyCapsule"
    return from_dlpack(x) if is_capsule or hasattr(x, "__dlpack__") or hasattr(x, "__cuda_array_interface__") else x
