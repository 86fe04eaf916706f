"""Devices for HLSL: glslang compiles a shader to SPIR-V, and wgpu runs that on Vulkan, Metal or DirectX 12."""

from __future__ import annotations

import itertools
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tex.base.extras import install_line
from tex.base.forks import ForkGuard, forks_postponed
from tex.errors import DeviceError, ToolchainError
from tex.runtime.devices.backend import Backend, DeviceProgram, Dim3, KernelInfo, Limits
from tex.runtime.toolchain.cache import cached
from tex.runtime.toolchain.compilers import run
from tex.runtime.toolchain.headers import past_caches

_INSTALL_A_DRIVER = "install your GPU's Vulkan driver, or one for the CPU: `apt install mesa-vulkan-drivers libvulkan1`"
_opening = threading.Lock()


def open_device(index: int) -> Backend:
    with forks_postponed(), _opening:  # a child must find the driver either unopened or guarded
        return _device(index)


@cache
def _device(index: int) -> Backend:
    try:
        import wgpu
    except ImportError as error:
        raise DeviceError("HLSL needs wgpu", why=str(error), fix=install_line("hlsl")) from None
    adapters = [x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] != "OpenGL"]
    if not 0 <= index < len(adapters):
        fix = f"use an index from 0 to {len(adapters) - 1}" if adapters else _INSTALL_A_DRIVER
        raise DeviceError(f"there is no HLSL device {index}", fix=fix)
    return _Device(wgpu, sorted(adapters, key=lambda x: x.info["adapter_type"] == "CPU")[index])


def spirv(source: str, kernel: str, block: Dim3) -> bytes:
    if not (program := shutil.which("glslangValidator")):
        fix = "install it: `apt install glslang-tools`"
        raise ToolchainError("HLSL needs glslangValidator, which was not found", fix=fix, kind="missing-compiler")
    macros = [f"-DTEX_{kernel}", *(f"-DTEX_THREADS_{axis}={n}" for axis, n in zip("XYZ", block, strict=True))]
    flags = ["-V", "-D", "-S", "comp", "-e", kernel, *macros]

    def make(output: Path) -> None:
        output.with_name("kernel.hlsl").write_text(source, "utf-8")
        run([program, *flags, "-o", output.name, "kernel.hlsl"], output.parent)

    return cached([past_caches(source), _version(program), *flags], ".spv", make).read_bytes()


@cache
def _version(program: str) -> str:
    return run([program, "--version"])


class _Device(Backend):
    compute_version, processors = "6.0", 1  # the shader model; wgpu does not tell how many processors there are

    def __init__(self, wgpu: Any, adapter: Any) -> None:
        self.wgpu, self.name = wgpu, str(adapter.info["device"])
        self._guard, self._lock = ForkGuard("wgpu"), threading.RLock()
        with self.trying("open the device"):
            self.device = adapter.request_device_sync(required_limits=adapter.limits)
        limit = {name.removeprefix("max-").removeprefix("compute-"): x for name, x in self.device.limits.items()}
        self.limits = Limits(
            threads=limit["invocations-per-workgroup"],
            block=(limit["workgroup-size-x"], limit["workgroup-size-y"], limit["workgroup-size-z"]),
            grid=(limit["workgroups-per-dimension"],) * 3,
            shared_bytes=limit["workgroup-storage-size"],
            warp_size=1,
        )
        self._largest = min(limit["storage-buffer-binding-size"], (1 << 31) - 1)  # so that indices fit 32 bits
        self.buffers: dict[int, Any] = {}
        self._handles = itertools.count(256, 256)  # which pass for aligned addresses

    @contextmanager
    def trying(self, action: str) -> Iterator[None]:
        self._guard.check(action)
        try:
            with self._lock:
                yield
        except (self.wgpu.GPUError, RuntimeError) as error:
            raise DeviceError(
                f"cannot {action} ({self.name})",
                why=str(error)[:4000],
                fix="run `tex doctor` to check the driver, or try smaller shapes",
            ) from None

    def allocate(self, nbytes: int) -> int:
        action, usage = f"allocate {nbytes:,} bytes", self.wgpu.BufferUsage
        if nbytes > self._largest:
            why = f"one buffer there holds at most {self._largest:,} bytes"
            raise DeviceError(
                f"cannot {action} on {self.name}", why=why, fix="use smaller shapes", kind="out-of-memory"
            )
        with self.trying(action):
            self.buffers[handle := next(self._handles)] = self.device.create_buffer(
                size=_whole_words(nbytes), usage=usage.STORAGE | usage.COPY_SRC | usage.COPY_DST
            )
        return handle

    def free(self, handle: int) -> None:
        if not self._guard.is_inherited:
            self.buffers.pop(handle, None)  # wgpu itself keeps what queued work needs

    def upload(self, handle: int, source: np.ndarray) -> None:
        with self.trying("copy an array to the device"):
            self.device.queue.write_buffer(self.buffers[handle], 0, source.tobytes().ljust(_whole_words(source.nbytes)))

    def download(self, handle: int, destination: np.ndarray) -> None:
        with self.trying("copy an array from the device"):
            content = self.device.queue.read_buffer(self.buffers[handle])
        destination.reshape(-1).view("uint8")[:] = content[: destination.nbytes]

    def synchronize(self) -> None:
        with self.trying("finish the queued work"):
            usage = self.wgpu.BufferUsage.COPY_SRC
            self.device.queue.read_buffer(self.device.create_buffer(size=4, usage=usage))  # which comes after it

    def load(self, source: str, kernels: Sequence[KernelInfo]) -> DeviceProgram:
        return _Program(self, source)

    def time(self, work: Callable[[], None]) -> float:
        """Time the work by the host's clock, as not every device has timestamps."""
        self.synchronize()
        start = time.perf_counter()
        work()
        self.synchronize()
        return time.perf_counter() - start


def _whole_words(nbytes: int) -> int:
    return max(4, nbytes + -nbytes % 4)


class _Program(DeviceProgram):
    """Shaders that are compiled for each size of block, as that is built into them."""

    def __init__(self, device: _Device, source: str) -> None:
        self._owner, self._source = device, source
        self._pipelines: dict[tuple[str, Dim3], tuple[Any, Any]] = {}

    def _pipeline(self, kernel: KernelInfo, block: Dim3) -> tuple[Any, Any]:
        device, arrays = self._owner.device, kernel.params.count("pointer")
        kinds = ["storage"] * arrays + (["uniform"] if len(kernel.params) > arrays else [])
        stage = self._owner.wgpu.ShaderStage.COMPUTE
        entries = [{"binding": n, "visibility": stage, "buffer": {"type": kind}} for n, kind in enumerate(kinds)]
        layout = device.create_bind_group_layout(entries=entries)
        module = device.create_shader_module(code=spirv(self._source, kernel.name, block))
        return layout, device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": kernel.name},
        )

    def launch(self, kernel: KernelInfo, grid: Dim3, block: Dim3, shared_bytes: int, args: Sequence[bytes]) -> None:
        owner, device, given = self._owner, self._owner.device, list(zip(kernel.params, args, strict=True))
        with owner.trying(f"launch {kernel.name}"):
            if (kernel.name, block) not in self._pipelines:
                self._pipelines[kernel.name, block] = self._pipeline(kernel, block)
            layout, pipeline = self._pipelines[kernel.name, block]
            buffers = [owner.buffers[int.from_bytes(x, "little")] for kind, x in given if kind == "pointer"]
            if scalars := b"".join(x[:4].ljust(4, b"\0") for kind, x in given if kind != "pointer"):
                content = scalars.ljust(len(scalars) + -len(scalars) % 16, b"\0")
                buffers.append(device.create_buffer_with_data(data=content, usage=owner.wgpu.BufferUsage.UNIFORM))
            entries = [
                {"binding": n, "resource": {"buffer": x, "offset": 0, "size": x.size}} for n, x in enumerate(buffers)
            ]
            encoder = device.create_command_encoder()
            compute = encoder.begin_compute_pass()
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, device.create_bind_group(layout=layout, entries=entries))
            compute.dispatch_workgroups(*grid)
            compute.end()
            device.queue.submit([encoder.finish()])
