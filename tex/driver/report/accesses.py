"""What requests cost: sectors of 32 bytes in global memory, and conflicts among the 32 banks of shared memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tex.driver.report.requests import WARP, Request
from tex.tir.buffer import Buffer

_SECTOR, _BANKS, _WORD = 32, 32, 4
_NOTICEABLE = 1.3  # times the least cost; a run of elements that starts inside a sector stays below


@dataclass(frozen=True)
class AccessReport:
    """The loads, or the stores, of one buffer. The figures are means for one request of a warp."""

    buffer: str
    scope: str
    kind: str  # "load" or "store"
    width: int  # the bytes of one thread, at most
    sectors: float | None = None  # in global memory. Each figure is None if the addresses depend on data
    least_sectors: float | None = None  # that as many bytes could take
    conflicts: float | None = None  # in shared memory, how many turns a request takes; 1 is no conflict
    advice: str = ""

    def __str__(self) -> str:
        if self.sectors is not None:
            cost = f"{self.sectors:.1f} sectors a request, of at least {self.least_sectors:.1f}"
        elif self.conflicts is not None:
            cost = "no bank conflict" if self.conflicts == 1 else f"{self.conflicts:.3g}-way bank conflicts"
        else:
            cost = "its addresses depend on data"
        line = f"{self.scope} {self.kind} of {self.buffer}, {self.width} bytes a thread: {cost}"
        return f"{line}\n  fix: {self.advice}" if self.advice else line


def report_accesses(requests: Iterable[Request]) -> list[AccessReport]:
    groups: dict[tuple[Buffer, bool], list[Request]] = {}
    for request in requests:
        groups.setdefault((request.buffer, request.is_store), []).append(request)
    return [_report(buffer, is_store, own) for (buffer, is_store), own in groups.items()]


def _report(buffer: Buffer, is_store: bool, requests: list[Request]) -> AccessReport:
    head = buffer.name, buffer.scope, "store" if is_store else "load", max(x.width for x in requests)
    if any(x.addresses is None for x in requests):
        return AccessReport(*head)
    cost = _turns if buffer.scope == "shared" else _sectors
    warps = [(x, *warp) for x in requests for warp in zip(x.addresses, x.active, strict=True) if warp[1].any()]
    costs = [cost(addresses, active, x.width) for x, addresses, active in warps]
    actual, least = (round(float(x), 6) for x in np.average(costs, 0, [x.weight for x, _, _ in warps]))
    if buffer.scope == "shared":
        advice = _advice_on_banks(buffer, requests) if actual > least else ""
        return AccessReport(*head, conflicts=round(actual / least, 3), advice=advice)
    advice = _advice_on_sectors(buffer, is_store) if actual > _NOTICEABLE * least else ""
    return AccessReport(*head, actual, least, advice=advice)


def _sectors(addresses: np.ndarray, active: np.ndarray, width: int) -> tuple[int, int]:
    distinct = np.unique(addresses[active])
    return len(np.unique(distinct // _SECTOR)), -(-len(distinct) * width // _SECTOR)


def _turns(addresses: np.ndarray, active: np.ndarray, width: int) -> tuple[int, int]:
    """Count a request's turns, and the fewest possible. Each 128 bytes are served apart, by a word a bank and turn."""
    words = max(width // _WORD, 1)
    parts = (x[y] for x, y in zip(*(z.reshape(-1, WARP // words) for z in (addresses, active)), strict=True) if y.any())
    turns = [np.bincount(np.unique(part[:, None] // _WORD + np.arange(words)) % _BANKS).max() for part in parts]
    return sum(turns), len(turns)


def _advice_on_sectors(buffer: Buffer, is_store: bool) -> str:
    through = (
        f's.cache_write({buffer.name}, "shared")' if is_store else f's.cache_read({buffer.name}, "shared", readers)'
    )
    own = "vectorize a loop over which one thread takes neighbours"
    return f"bind threadIdx.x to the loop along the last dimension of {buffer.name}; {own}; or go through {through}"


def _advice_on_banks(buffer: Buffer, requests: list[Request]) -> str:
    size, width = buffer.dtype.itemsize, max(x.width for x in requests)
    steps = np.concatenate([np.diff(x.addresses[0][x.active[0]]) for x in requests])
    if len(steps) and width < 16 and 0 < steps.max() <= 16:
        return f"neighbouring threads are {steps.max() // size} elements apart: vectorize the loop over those"
    if len(steps) and width == 16 and np.median(steps) == _BANKS * _WORD:
        return f"call s[{buffer.name}].swizzle()"
    factor, offset = _BANKS * _WORD // size, max(width, _WORD) // size
    pad = f"s[{buffer.name}].storage_align(axis, {factor}, {offset})"
    return f"pad its rows with {pad}; or let neighbouring threads take neighbours, with a vthread for the rest"
