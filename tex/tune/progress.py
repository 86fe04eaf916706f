"""A progress bar with the best rate so far."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

from tqdm import tqdm
from tqdm.std import TqdmDefaultWriteLock  # type: ignore[attr-defined]

from tex.base.forks import open_in_child
from tex.base.notebook_hooks import is_in_notebook
from tex.display.units import duration
from tex.tune.records import Record


def speed(seconds: float, operations: float) -> str:
    return duration(seconds) + (f", {operations / max(seconds, 1e-12) / 1e9:.4g} GFLOP/s" if operations else "")


open_in_child(TqdmDefaultWriteLock.th_lock)


class Progress:
    """A bar. Trials of several programs have no number of `operations`, and no best among them."""

    def __init__(
        self,
        total: int,
        operations: float | None,
        earlier: Sequence[Record] = (),
        label: str = "",
        is_shown: bool = True,
    ) -> None:
        self._operations, self._failures = operations, sum(bool(x.failure) for x in earlier)
        self._best = min((x.seconds for x in earlier), default=math.inf)
        total = max(total, len(earlier))
        stream = sys.stdout if is_in_notebook() else sys.stderr  # which a notebook paints red
        self._bar = tqdm(
            total=total, initial=len(earlier), desc=label, file=stream, unit="trial", disable=not is_shown, smoothing=0
        )

    def add(self, record: Record) -> None:
        self._best, self._failures = min(self._best, record.seconds), self._failures + bool(record.failure)
        notes = []
        if self._best < math.inf and self._operations is not None:
            notes.append(f"best {speed(self._best, self._operations)}")
        if self._failures:
            notes.append(f"{self._failures} failed")
        self._bar.set_postfix_str("; ".join(notes), refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()
