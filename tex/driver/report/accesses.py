"""What requests cost: sectors of 32 bytes in global memory, and conflicts among the 32 banks of shared memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tex.driver.report.banks import advice_on_banks, turns
from tex.driver.report.requests import Request, Values
from tex.tir.buffer import Buffer

_SECTOR = 32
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


def report_accesses(requests: Iterable[Request], values: Values) -> list[AccessReport]:
    requests = list(requests)
    kinds = dict.fromkeys((x.buffer, x.is_store) for x in requests)
    return [
        _report(buffer, is_store, [x for x in requests if x.buffer is buffer], values) for buffer, is_store in kinds
    ]


def _report(buffer: Buffer, is_store: bool, both_kinds: list[Request], values: Values) -> AccessReport:
    requests = [x for x in both_kinds if x.is_store == is_store]
    head = buffer.name, buffer.scope, "store" if is_store else "load", max(x.width for x in requests)
    if any(x.addresses is None for x in requests):
        return AccessReport(*head)
    cost = turns if buffer.scope == "shared" else _sectors
    warps = [(x, *warp) for x in requests for warp in zip(x.addresses, x.active, strict=True) if warp[1].any()]
    costs = [cost(addresses, active, x.width) for x, addresses, active in warps]
    actual, least = (round(float(x), 6) for x in np.average(costs, 0, [x.weight for x, _, _ in warps]))
    if buffer.scope == "shared":
        advice = advice_on_banks(both_kinds, is_store, values) if actual > least else ""
        return AccessReport(*head, conflicts=round(actual / least, 3), advice=advice)
    advice = _advice_on_sectors(buffer, is_store) if actual > _NOTICEABLE * least else ""
    return AccessReport(*head, actual, least, advice=advice)


def _sectors(addresses: np.ndarray, active: np.ndarray, width: int) -> tuple[int, int]:
    distinct = np.unique(addresses[active])
    return len(np.unique(distinct // _SECTOR)), -(-len(distinct) * width // _SECTOR)


def _advice_on_sectors(buffer: Buffer, is_store: bool) -> str:
    through = (
        f's.cache_write({buffer.name}, "shared")' if is_store else f's.cache_read({buffer.name}, "shared", readers)'
    )
    own = "vectorize a loop over which one thread takes neighbours"
    return f"bind threadIdx.x to the loop along the last dimension of {buffer.name}; {own}; or go through {through}"
