"""The narrow interface to one GPU-like device, which OpenCL, the CUDA drivers and the emulator each implement.

Work is queued in order. Every failure is a `TexError`. Any thread may call any method.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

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
    params: tuple[str, ...]  # "pointer", or the dtype of a scalar
    has_barrier: bool  # or anything else at which threads wait for each other
    has_dynamic_shared: bool  # `extern __shared__ ... tex_shared[]`; in OpenCL, one more parameter after `params`
    static_shared_bytes: int = 0
    stage: str = ""  # the user's names, for messages
    shared_buffers: tuple[str, ...] = ()
    alignments: tuple[int, ...] = ()  # in bytes, what each parameter's wide copies and tensor cores take for granted


class Program(ABC):
    """Source compiled for one device. Dropping the last reference frees it."""

    @abstractmethod
    def launch(self, kernel: KernelInfo, grid: Dim3, block: Dim3, shared_bytes: int, args: Sequence[bytes]) -> None:
        """Queue a kernel, with `shared_bytes` of dynamic shared memory (which may be 0).

        The sizes are positive and within the device's limits. `args` has each parameter's bytes in native order;
        a pointer is the 8 bytes of a handle from `Backend.allocate`.
        """


class Backend(ABC):
    """One device."""

    name: str
    limits: Limits
    compute_version: str  # "8.0" for sm_80; the OpenCL version on OpenCL
    processors: int  # each of which runs whole blocks
    emulated = False
    stream = 0  # on which this thread's launches are queued. Only a real CUDA device has others

    def use_stream(self, stream: int) -> None:  # noqa: B027
        """Until it is called again on this thread."""

    def create_stream(self) -> int:
        return 0

    def free_stream(self, stream: int) -> None:  # noqa: B027
        """Its queued work still runs."""

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """A nonzero handle to new memory: its address on CUDA, its `cl_mem` on OpenCL. `nbytes` may be 0."""

    @abstractmethod
    def free(self, handle: int) -> None:
        """Give memory back once queued work is done with it. Finalizers call this, so it never raises."""

    @abstractmethod
    def upload(self, handle: int, source: NDArray[Any]) -> None:
        """Copy a contiguous, non-empty array in. The array may be changed as soon as this returns."""

    @abstractmethod
    def download(self, handle: int, destination: NDArray[Any]) -> None:
        """Wait for queued work, and fill a contiguous, non-empty array."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all queued work."""

    @abstractmethod
    def load(self, source: str, kernels: Sequence[KernelInfo]) -> Program:
        """Compile source for this device."""

    def load_either(self, source: str, ptx: str, kernels: Sequence[KernelInfo]) -> Program:
        """`ptx`, if not empty, was made from `source`. A GPU takes it on a machine that cannot compile the source."""
        return self.load(source, kernels)

    @abstractmethod
    def time(self, work: Callable[[], None]) -> float:
        """The seconds that the device spends from the first to the last kernel that `work` launches."""
