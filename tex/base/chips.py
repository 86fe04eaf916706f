"""A description of each GPU: what it holds at once, which instructions it has, and how fast it is.

The limits are those of NVIDIA's arch_traits.h and cuda_occupancy.h. The rates are those of each architecture's
largest card, and serve only to compare schedules.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

Family = Literal["mma", "wgmma"]  # of instructions for tensor cores: a warp's, from sm_75; or four warps', on sm_90

WARP = 32
REGISTERS = 1 << 16  # of a multiprocessor


class Chip(NamedTuple):
    """A GPU. All but `arch` and `processors` are figures of one multiprocessor."""

    arch: int  # 90 for sm_90, or 0 for a GPU of which nothing is known
    processors: int
    warps: int
    blocks: int
    shared_kb: int
    plain_rate: int  # float32 multiply-adds in a cycle
    tensor_rate: int  # those of halves into float32, with the best of its `instructions`
    memory_rate: float  # bytes in a cycle, when all multiprocessors read global memory
    partitions: int = 4  # equal ones of the registers. A warp's all come from one
    block_threads: int = 1024  # the most in one block
    allows_tf32: bool = False  # whether the user lets its tensor cores cut float32 to 11 bits
    allows_copy_engine: bool = True

    @staticmethod
    def of(arch: int, processors: int | None = None) -> Chip:
        """Describe an architecture. One that is not in the table is taken for the last before it."""
        known = _CHIPS[max((x for x in _CHIPS if x <= arch), default=min(_CHIPS))]
        return known._replace(arch=arch, processors=processors or known.processors)

    @property
    def threads(self) -> int:
        """How many threads the whole chip holds at once."""
        return self.processors * self.warps * WARP

    @property
    def shared_bytes(self) -> int:
        """The most that one block may share."""
        return (self.shared_kb << 10) - self._reserved_bytes if self.arch >= 70 else min(self.shared_kb, 48) << 10

    @property
    def _reserved_bytes(self) -> int:
        return 1024 if self.arch >= 80 else 0

    @property
    def has_background_copies(self) -> bool:
        return self.arch >= 80

    @property
    def has_copy_engine(self) -> bool:
        return self.arch >= 90 and self.allows_copy_engine

    @property
    def instructions(self) -> tuple[Family, ...]:
        """The families of instructions for its tensor cores, from the fastest down."""
        return ("wgmma", "mma") if self.arch == 90 else ("mma",) if self.arch >= 75 else ()

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> tuple[int, str]:
        """Count the blocks that a multiprocessor holds at once, and name what keeps it from more."""
        warps, unit = -(-threads // WARP), 128 if self.arch >= 80 else 256
        by_registers = REGISTERS // self.partitions // _rounded_up(max(registers, 1) * WARP, 256) * self.partitions
        blocks = {
            "threads": self.warps // warps,
            "blocks": self.blocks,
            "registers": by_registers // warps,
            "shared memory": (self.shared_kb << 10) // _rounded_up(max(shared_bytes + self._reserved_bytes, 1), unit),
        }
        limit = min(blocks, key=blocks.__getitem__)
        return blocks[limit], limit

    def occupancy(self, threads: int, registers: int, shared_bytes: int) -> tuple[float, str]:
        """Find the share of a multiprocessor's warps that can be resident, and what keeps it from more."""
        blocks, limit = self.resident_blocks(threads, registers, shared_bytes)
        return blocks * -(-threads // WARP) / self.warps, limit


def _rounded_up(n: int, unit: int) -> int:
    return n + -n % unit


_CHIPS = {
    chip.arch: chip
    for chip in (
        Chip(50, 5, 64, 32, 64, 128, 0, 15),
        Chip(52, 24, 64, 32, 96, 128, 0, 12),
        Chip(53, 2, 64, 32, 64, 128, 0, 12),
        Chip(60, 56, 64, 32, 64, 64, 0, 9, partitions=2),
        Chip(61, 30, 64, 32, 96, 128, 0, 10),
        Chip(62, 2, 64, 32, 64, 128, 0, 20),
        Chip(70, 80, 64, 32, 96, 64, 0, 7),
        Chip(75, 40, 32, 16, 64, 64, 512, 5),
        Chip(80, 108, 64, 32, 164, 64, 1024, 12),
        Chip(86, 82, 48, 16, 100, 128, 256, 6),
        Chip(87, 16, 48, 16, 164, 128, 1024, 9),
        Chip(88, 12, 48, 16, 100, 128, 256, 8),
        Chip(89, 128, 48, 24, 100, 128, 256, 3),
        Chip(90, 132, 64, 32, 228, 128, 2048, 15),
        Chip(100, 148, 64, 32, 228, 128, 1024, 26),
        Chip(107, 148, 32, 16, 228, 128, 1024, 26),
        Chip(110, 20, 48, 24, 228, 128, 1024, 8),
        Chip(120, 170, 48, 24, 100, 128, 256, 4),
    )
}

# What OpenCL, HIP and HLSL are scheduled for: a large GPU, with no more shared memory than all of theirs have.
ANY_CHIP = Chip(0, 128, 64, 16, 32, 64, 0, 8, block_threads=256)
