"""Arrays, and the devices that they live on."""

from tex.runtime.devices import cpu, cuda, device, opencl
from tex.runtime.devices import opencl as cl
from tex.runtime.ndarray import NDArray, array, empty, from_dlpack

__all__ = ["NDArray", "array", "cl", "cpu", "cuda", "device", "empty", "from_dlpack", "opencl"]
