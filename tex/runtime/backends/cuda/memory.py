"""A GPU's memory, which is kept when it is freed, since giving it back to the driver would wait for the device.

Queued kernels may still use a block that has been freed. If they are all on one stream, later work on that stream may
have the block at once. Any other use of it comes after the next wait for the whole device, which makes it *idle*.

A finalizer may free a block between any two steps of the code here. So there is no lock, and a block changes hands
only by a list's `append` and `pop`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_size_t, c_uint64
from typing import TYPE_CHECKING

from tex.errors import DeviceError
from tex.runtime.backends.cuda import graphs, libcuda
from tex.runtime.devices.backend import Allocation, Scratch

if TYPE_CHECKING:
    from tex.runtime.backends.cuda.gpu import Gpu

IDLE, ANYWHERE = -1, -2  # in place of a stream: no work uses the block, or that of any stream may

_SMALLEST, _PAGE = 512, 2 << 20
_SPARE_SHARE = 16  # one part in so many of the device's memory is kept
_MOST_WAITING = 64  # blocks of one size that only a wait would make idle


def block_size(nbytes: int) -> int:
    """Round up by at most an eighth, or to the driver's pages, so that arrays of similar sizes share blocks."""
    step = min(max(1 << nbytes.bit_length() >> 4, _SMALLEST), _PAGE)
    return max(nbytes + -nbytes % step, _SMALLEST)


class _Block(Allocation):
    __slots__ = ("_pool", "_size", "_spares", "address")

    def __init__(self, pool: Pool, address: int, size: int, spares: list[int]) -> None:
        self._pool, self.address, self._size, self._spares = pool, address, size, spares

    def share(self) -> None:
        self._spares = self._pool.spares.setdefault((ANYWHERE, self._size), [])

    def __del__(self) -> None:
        self._spares.append(self.address)


class Pool:
    """The blocks of one GPU. `spares` has the addresses of the free ones, by their stream and their size."""

    def __init__(self, gpu: Gpu, total_bytes: int) -> None:
        self._gpu, self._most_spare = gpu, total_bytes // _SPARE_SHARE
        self.spares: dict[tuple[int, int], list[int]] = {}

    def take(self, size: int, stream: int) -> Allocation:
        """Take a block of a `block_size`, for the work of one stream or of `ANYWHERE`."""
        spares = self.spares.setdefault((stream, size), [])
        try:
            address = spares.pop() if spares and stream != ANYWHERE else self._idle_or_new(size)
        except IndexError:  # another thread was quicker
            address = self._idle_or_new(size)
        return _Block(self, address, size, spares)

    def _idle_or_new(self, size: int) -> int:
        graphs.forget_ended_graphs()
        idle = self.spares.setdefault((IDLE, size), [])
        if not idle and (self.is_too_full or len(self.spares.get((ANYWHERE, size), ())) >= _MOST_WAITING):
            with suppress(DeviceError):  # a capture refuses
                self._gpu.synchronize()
        with suppress(IndexError):
            return idle.pop()
        try:
            return self._new(size)
        except DeviceError as error:
            if error.kind != "out-of-memory" or self._gpu.is_capturing:
                raise
        self._gpu.drop_temporaries()
        self._gpu.synchronize()
        self._gpu.call("free memory", self._release)
        return self._new(size)

    def _new(self, size: int) -> int:
        if size >> 63:
            raise DeviceError(
                f"cannot allocate {size:,} bytes", why="out of memory", fix="use smaller shapes", kind="out-of-memory"
            )
        address = c_uint64()
        self._gpu.call_once(f"allocate {size:,} bytes", libcuda.call, "cuMemAlloc", byref(address), c_size_t(size))
        return address.value

    @property
    def is_too_full(self) -> bool:
        return sum(size * len(spares) for (_, size), spares in self.spares.copy().items()) > self._most_spare

    @contextmanager
    def settling(self) -> Iterator[None]:
        """Enclose a wait for the device, after which what was spare before it is idle. The context must be current."""
        kinds = [(size, x) for (stream, size), x in self.spares.copy().items() if x and stream != IDLE]
        due, stream = [(size, list(_drained(spares))) for size, spares in kinds], ANYWHERE
        try:
            yield
            stream = IDLE
        finally:
            for size, addresses in due:
                self.spares.setdefault((stream, size), []).extend(addresses)
        if self.is_too_full:
            self._release()

    def _release(self) -> None:
        for (stream, _), spares in self.spares.copy().items():
            for address in _drained(spares) if stream == IDLE else ():
                libcuda.call("cuMemFree", c_uint64(address))


def _drained(addresses: list[int]) -> Iterator[int]:
    with suppress(IndexError):
        while True:
            yield addresses.pop()


class PooledScratch(Scratch):
    """Blocks for the work of one stream or of `ANYWHERE`, which are known by their addresses."""

    def __init__(self, pool: Pool, stream: int) -> None:
        self._pool, self._stream = pool, stream
        self._taken: dict[int, Allocation] = {}

    def take(self, nbytes: int) -> int:
        block = self._pool.take(block_size(nbytes), self._stream)
        self._taken[block.address] = block
        return block.address

    def give_back(self, handle: int) -> None:
        del self._taken[handle]
