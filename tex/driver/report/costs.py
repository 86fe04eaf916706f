"""What requests cost: sectors of 32 bytes in global memory, and turns of the 32 banks of shared memory.

A multiprocessor takes about a cycle for either, so their sum is a kernel's traffic.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tex.base.chips import WARP
from tex.driver.report.requests import Request

SECTOR, BANKS, WORD = 32, 32, 4


class Cost(NamedTuple):
    """How many requests there are, the sectors or turns that they take, and the fewest that their bytes could take."""

    requests: float
    actual: float
    least: float

    @property
    def waste(self) -> float:
        return self.actual - self.least


def cost_of(requests: Iterable[Request]) -> Cost:
    """Add up the costs of requests. Addresses that depend on data count as neighbours, which errs low."""
    total = np.zeros(3)
    for x in requests:
        addresses = x.threads % WARP * x.width if x.addresses is None else x.addresses
        count = _turns if x.buffer.scope == "shared" else _sectors
        total += np.array([len(addresses), *count(addresses, x.active, x.width)]) * x.weight
    return Cost(*total.tolist())


def _distinct(numbers: np.ndarray, active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List the different numbers in the active lanes of each row: the rows, and the numbers."""
    idle = np.iinfo(np.int64).min
    ordered = np.sort(np.where(active, numbers, idle))
    rows, places = np.nonzero(np.diff(ordered, prepend=idle))
    return rows, ordered[rows, places]


def _sectors(addresses: np.ndarray, active: np.ndarray, width: int) -> tuple[int, int]:
    touched, _ = _distinct(addresses // SECTOR, active)
    wanted = np.bincount(_distinct(addresses, active)[0]) * width
    return len(touched) * -(-width // SECTOR), (-(-wanted // SECTOR)).sum()


def _turns(addresses: np.ndarray, active: np.ndarray, width: int) -> tuple[int, int]:
    """Each 128 bytes of a request are served apart, by one word for each bank and turn."""
    each = max(width // WORD, 1)
    words = (addresses[..., None] // WORD + np.arange(each)).reshape(-1, BANKS)
    parts, wanted = _distinct(words, active.repeat(each).reshape(-1, BANKS))
    turns = np.bincount(parts * BANKS + wanted % BANKS, minlength=words.size).reshape(-1, BANKS).max(1)
    return turns.sum(), int(np.count_nonzero(turns))
