"""Timing a function, and the result."""

from __future__ import annotations

import math
import numbers
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from tex.base.notebook_hooks import notebook_hook
from tex.errors import ArgumentError


@dataclass(frozen=True, repr=False)
class BenchmarkResult:
    """A timing, in seconds.

    Args:
        results: the mean time of a call, in each repeat.
        emulated: whether the emulator ran it, in which case it says nothing of a GPU.
    """

    results: tuple[float, ...]
    emulated: bool = False

    @property
    def mean(self) -> float:
        """The mean of the results."""
        return statistics.fmean(self.results)

    @property
    def median(self) -> float:
        """The median of the results."""
        return statistics.median(self.results)

    @property
    def std(self) -> float:
        """The standard deviation of the results."""
        return statistics.pstdev(self.results)

    @property
    def min(self) -> float:
        """The least of the results."""
        return min(self.results)

    @property
    def max(self) -> float:
        """The greatest of the results."""
        return max(self.results)

    def __repr__(self) -> str:
        figures = ", ".join(
            f"{name} {getattr(self, name) * 1e3:.4g} ms" for name in ("mean", "median", "min", "max", "std")
        )
        note = " (emulated on the CPU: this says nothing of a GPU)" if self.emulated else ""
        return f"{figures}, over {len(self.results)} repeat(s){note}"

    _repr_html_ = notebook_hook("timings:timing_html")


def measure(
    run: Callable[[int], float], number: int, repeat: int, least_seconds: float, prepare: Callable[[], object]
) -> tuple[float, ...]:
    """Time a call `repeat` times.

    `run(n)` makes n calls and returns their seconds. `number` grows until a repeat is long enough.
    """
    results: list[float] = []
    for _ in range(repeat):
        prepare()
        while (seconds := run(number)) < least_seconds and number < 1 << 32:
            number = max(math.ceil(number * min(1.1 * least_seconds / max(seconds, 1e-9), 1000)), number + 1)
        results.append(seconds / number)
    return tuple(results)


def check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or not 1 <= int(count) < 1 << 62:
            raise ArgumentError(
                f"{name} must be a whole number of at least 1, not {count!r}", fix=f"write, for example, {name}=10"
            )


def check_amounts(below: float = math.inf, /, **amounts: object) -> None:
    for name, amount in amounts.items():
        if not isinstance(amount, numbers.Real) or not 0 <= float(amount) < below:
            raise ArgumentError(
                f"{name} must be a number of at least 0, not {amount!r}", fix=f"write, for example, {name}=0"
            )
