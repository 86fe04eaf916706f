"""How many blocks a multiprocessor holds at once, by the limits in NVIDIA's CUDA C++ Programming Guide."""

from __future__ import annotations

from typing import NamedTuple

from tex.report.requests import WARP


class _Multiprocessor(NamedTuple):
    warps: int
    blocks: int
    shared_kb: int


_BY_ARCH = {
    75: _Multiprocessor(32, 16, 64),
    80: _Multiprocessor(64, 32, 164),
    86: _Multiprocessor(48, 16, 100),
    87: _Multiprocessor(48, 16, 164),
    89: _Multiprocessor(48, 24, 100),
    90: _Multiprocessor(64, 32, 228),
    100: _Multiprocessor(64, 32, 228),
    120: _Multiprocessor(48, 24, 100),
}
_REGISTERS, _PARTITIONS = 1 << 16, 4  # a warp's registers all come from one of the equal partitions


def _rounded_up(n: int, unit: int) -> int:
    return n + -n % unit


def occupancy(arch: int, threads: int, registers: int, shared_bytes: int) -> tuple[float, str]:
    """The share of a multiprocessor's warps that can be resident, and what keeps it from more."""
    own = _BY_ARCH[max((known for known in _BY_ARCH if known <= arch), default=min(_BY_ARCH))]
    warps, reserved = -(-threads // WARP), 1024 * (arch >= 80)
    blocks = {
        "threads": own.warps // warps,
        "blocks": own.blocks,
        "registers": _REGISTERS // _PARTITIONS // _rounded_up(max(registers, 1) * WARP, 256) * _PARTITIONS // warps,
        "shared memory": (own.shared_kb << 10) // _rounded_up(max(shared_bytes + reserved, 1), 128),
    }
    limit = min(blocks, key=blocks.__getitem__)
    return blocks[limit] * warps / own.warps, limit
