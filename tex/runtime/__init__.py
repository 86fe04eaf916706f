"""Arrays, devices, toolchains, the compile cache and modules. Nothing here needs the compiler."""

from typing import TYPE_CHECKING

from tex.face import lazy

if TYPE_CHECKING:
    from tex.runtime.devices import Device, cpu, cuda, device, opencl
    from tex.runtime.library import num_threads
    from tex.runtime.load import load_module
    from tex.runtime.model import Model
    from tex.runtime.module import Module
    from tex.runtime.ndarray import NDArray
    from tex.runtime.params import load_param_dict, save_param_dict
    from tex.runtime.timing import BenchmarkResult
else:
    __getattr__, __dir__ = lazy(
        __name__,
        {
            "Device": "tex.runtime.devices:Device",
            "cpu": "tex.runtime.devices:cpu",
            "cuda": "tex.runtime.devices:cuda",
            "device": "tex.runtime.devices:device",
            "opencl": "tex.runtime.devices:opencl",
            "Model": "tex.runtime.model:Model",
            "load_param_dict": "tex.runtime.params:load_param_dict",
            "save_param_dict": "tex.runtime.params:save_param_dict",
            "NDArray": "tex.runtime.ndarray:NDArray",
            "Module": "tex.runtime.module:Module",
            "BenchmarkResult": "tex.runtime.timing:BenchmarkResult",
            "load_module": "tex.runtime.load:load_module",
            "num_threads": "tex.runtime.library:num_threads",
        },
    )


__all__ = [
    "BenchmarkResult",
    "Device",
    "Model",
    "Module",
    "NDArray",
    "cpu",
    "cuda",
    "device",
    "load_module",
    "load_param_dict",
    "num_threads",
    "opencl",
    "save_param_dict",
]
