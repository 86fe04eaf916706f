"""The narrow interface to one GPU-like device, which OpenCL, CUDA, wgpu and the emulator each implement.

Work is queued in order. Every failure is a `TexError`. Any thread may call any method.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from tex.runtime.devices.device import Device
    from tex.runtime.devices.device_code import Launcher

SECOND_BUILD = "#define TEX_UNALIGNED\n"  # begins the source for arrays that start just anywhere

Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class Limits:
    """What one launch may ask of a device."""

    threads: int  # in a block
    block: Dim3
    grid: Dim3
    shared_bytes: int  # in a block, static and dynamic together
    warp_size: int


@dataclass(frozen=True)
class KernelInfo:
    """What the runtime must know of a kernel besides its source."""

    name: str
    params: tuple[str, ...]  # "pointer", "tensor_map" (as in native/abi.h), or the dtype of a scalar
    has_barrier: bool  # or anything else at which threads wait for each other
    has_dynamic_shared: bool  # `extern __shared__ ... tex_shared[]`; in OpenCL, one more parameter after `params`
    static_shared_bytes: int = 0
    stage: str = ""  # the user's names, for messages
    shared_buffers: tuple[str, ...] = ()
    alignments: tuple[int, ...] = ()  # in bytes, what each parameter's wide copies and tensor cores take for granted
    needs_fp64: bool = False  # OpenCL's extension for float64, which a device may lack
    instructions: tuple[str, ...] = ()  # the families that not every CUDA GPU has: "mma", "wgmma" and "tma"


class DeviceProgram(ABC):
    """Source compiled for one device. Dropping the last reference frees it."""

    @abstractmethod
    def launch(self, kernel: KernelInfo, grid: Dim3, block: Dim3, shared_bytes: int, args: Sequence[bytes]) -> None:
        """Queue a kernel, with `shared_bytes` of dynamic shared memory (which may be 0).

        The sizes are positive and within the device's limits. `args` has each parameter's bytes in native order;
        a pointer is the 8 bytes of a handle from `Backend.allocate`.
        """


class Allocation(ABC):
    """Memory that only one stream's work uses, which may have it again as soon as this object is gone."""

    __slots__ = ()
    address: int

    @abstractmethod
    def share(self) -> None:
        """Let the work of other streams use it too."""


class Scratch(ABC):
    """Where the calls on one stream get their temporaries."""

    @abstractmethod
    def take(self, nbytes: int) -> int: ...

    @abstractmethod
    def give_back(self, handle: int) -> None:
        """Release a block, which work that is queued already may still use."""

    @contextmanager
    def lent(self, nbytes: int) -> Iterator[int]:
        handle = self.take(nbytes)
        try:
            yield handle
        finally:
            self.give_back(handle)


class Capture(Scratch):
    """A CUDA graph, while a stream's launches are recorded in it rather than run."""

    stream: int

    @abstractmethod
    def keep(self, thing: object) -> None:
        """Keep an object alive for as long as the graph can be replayed."""


class Replay(ABC):
    """Launches that were recorded, and now run as one. Dropping the last reference frees them."""

    @abstractmethod
    def launch(self, stream: int) -> None:
        """Queue them all, on the memory that they were recorded with."""


class Log:
    """Zeros that kernels overwrite only when they meet a fault. Dropping the last reference frees them.

    `seen` is what the host knows of them without waiting. Here it is that very memory, which the device has mapped.
    """

    def __init__(self, backend: Backend, handle: int, seen: np.ndarray, free: Callable[[int], None]) -> None:
        self.backend, self.handle, self._seen, self._zeros = backend, handle, seen, bytes(seen.size)
        weakref.finalize(self, free, handle).atexit = False
        self._clear()

    def follow(self) -> None:
        """Let the host see, in time, what the kernels that are queued now will write."""

    def is_marked(self) -> bool:
        return self._seen.tobytes() != self._zeros

    def take(self) -> bytes:
        """Return the content and clear it, once the kernels are done; or return nothing if it is all zeros."""
        if (content := self._seen.tobytes()) == self._zeros:
            return b""
        self._clear()
        return content

    def _clear(self) -> None:
        self._seen.fill(0)


class CopiedLog(Log):
    """A log in the device's own memory."""

    def __init__(self, backend: Backend, nbytes: int) -> None:
        super().__init__(backend, backend.allocate(nbytes), np.empty(nbytes, np.uint8), backend.free)

    def take(self) -> bytes:
        self.backend.download(self.handle, self._seen)
        return super().take()

    def _clear(self) -> None:
        self.backend.upload(self.handle, np.zeros_like(self._seen))
        super()._clear()


class Backend(ABC):
    """The driver's side of one device."""

    name: str
    limits: Limits
    compute_version: str  # "8.0" for sm_80; the OpenCL version on OpenCL
    processors: int  # each of which runs whole blocks
    emulated = False
    can_record = False
    stream = 0  # on which this thread's launches are queued. Only a real CUDA device has others

    def use_stream(self, stream: int) -> None:  # noqa: B027
        """Queue this thread's later launches on a stream."""

    def create_stream(self) -> int:
        return 0

    def free_stream(self, stream: int) -> None:  # noqa: B027
        """Free a stream, whose queued work still runs."""

    def capture_of(self, streams: Iterable[int]) -> Capture | None:
        """Find the capture of the first of these streams that is being captured."""
        return None

    @property
    def is_capturing(self) -> bool:
        """Whether this thread knows of a capture, during which nothing may wait for the device."""
        return False

    def launcher(self, device: Device, stream: int, capture: Capture | None) -> Launcher | None:
        """Give the device's own launcher for a stream, if it has a quicker one than Python's."""
        return None

    def record(self, device: Device, work: Callable[[Launcher], None]) -> Replay:
        """Record, and do not run, what `work` gives a launcher. Only a device that `can_record` is asked."""
        raise NotImplementedError

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        """Copy at least one byte within the device, after the work that is queued on a stream."""
        self.download(source, passing := np.empty(nbytes, np.uint8))
        self.upload(destination, passing)

    def scratch(self, stream: int) -> Scratch | None:
        """Give the device's own source of temporaries for a stream, if it has one."""
        return None

    def check_can_use(self, address: int) -> None:  # noqa: B027
        """Refuse memory of another library's on this device, if tex's kernels cannot work on it."""

    def create_log(self, nbytes: int) -> Log:
        return CopiedLog(self, nbytes)

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """Give a nonzero handle to new memory: its address on CUDA, its `cl_mem` on OpenCL. `nbytes` may be 0."""

    @abstractmethod
    def free(self, handle: int) -> None:
        """Give memory back once queued work is done with it. Finalizers call this, so it never raises."""

    @abstractmethod
    def upload(self, handle: int, source: np.ndarray) -> None:
        """Copy a contiguous, non-empty array in. The array may be changed as soon as this returns."""

    @abstractmethod
    def download(self, handle: int, destination: np.ndarray) -> None:
        """Wait for queued work, and fill a contiguous, non-empty array."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all queued work."""

    @abstractmethod
    def load(self, source: str, kernels: Sequence[KernelInfo]) -> DeviceProgram:
        """Compile source for this device."""

    def load_either(self, source: str, ptx: str, kernels: Sequence[KernelInfo], arch: str) -> DeviceProgram:
        """Compile `source`; or on a machine that cannot, give a GPU the `ptx` that was made from it, if there is any.

        `arch` is the target's, such as "90a", whose letter asks for the instructions that only that GPU has.
        """
        return self.load(source, kernels)

    def limits_for(self, arch: str) -> Limits:
        """Give the limits on code that was built for `arch`. Only the emulator, which plays any GPU, has several."""
        return self.limits

    @abstractmethod
    def time(self, work: Callable[[], None]) -> float:
        """Measure the seconds that the device spends from the first to the last kernel that `work` launches."""
