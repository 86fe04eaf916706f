"""What a search found."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING

from tex.autoschedule.common.choices import Config
from tex.base.extras import need
from tex.display.markup import frame, note, table
from tex.errors import ArgumentError
from tex.runtime.files import AnyPath, as_path, replacing
from tex.tune.committed import commit
from tex.tune.progress import speed
from tex.tune.records import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SHOWN = 5


@dataclass(frozen=True, repr=False)
class Result:
    """What a search found.

    Args:
        trials: the record of every trial.
        best: the fastest config, as timed again after the search. It is the untuned one unless another beat that.
        untuned: the scheduler's own config, timed in turns with the fastest few.
        operations: the arithmetic of one call.
    """

    trials: list[Record]
    best: Record
    untuned: Record
    operations: float  # in one call

    @property
    def config(self) -> Config:
        """The knobs of the best schedule, which `tex.jit(..., config=)` takes."""
        return self.best.config

    @property
    def seconds(self) -> float:
        """The time of one call of the best schedule."""
        return self.best.seconds

    @property
    def speedup(self) -> float:
        """How many times as fast as the untuned schedule the best one is."""
        return self.untuned.seconds / max(self.seconds, 1e-12)

    def commit(self, force: bool = False) -> None:
        """Keep the best record, so that `tex.jit` uses it on this kind of device.

        Args:
            force: whether it also takes the place of a faster record that was committed earlier.
        """
        commit(self.best, force)

    def plot(self, path: AnyPath | None = None) -> Figure:
        """Plot each trial's speed and the best so far, as a Matplotlib figure.

        Args:
            path: a file to save the figure to.
        """
        figure: Figure = need("matplotlib.figure", "tune", "a plot").Figure(figsize=(7, 3.5), layout="constrained")
        axes, work = figure.subplots(), self.operations / 1e9 or 1
        numbers, rates = range(1, len(self.trials) + 1), [work / max(x.seconds, 1e-12) for x in self.trials]
        axes.scatter(numbers, rates, s=12, color=["tab:red" if x.failure else "tab:blue" for x in self.trials])
        axes.step(numbers, list(accumulate(rates, max)), where="post", color="tab:orange", label="best so far")
        if self.untuned.seconds < math.inf:
            axes.axhline(work / max(self.untuned.seconds, 1e-12), color="gray", linestyle="--", label="untuned")
        axes.set(xlabel="trial", ylabel="GFLOP/s" if self.operations else "calls a second", ylim=(0, None))
        axes.legend(loc="lower right")
        if path is not None:
            with replacing(as_path(path)) as draft:
                try:
                    figure.savefig(draft, format=draft.suffix[1:] or "png")
                except ValueError as error:
                    raise ArgumentError(
                        f"cannot save a plot as {draft.name}",
                        why=str(error),
                        fix="use a suffix such as .png, .svg or .pdf",
                    ) from None
        return figure

    def _repr_html_(self) -> str:
        """Show the fastest trials, with the knobs in which each differs from the untuned schedule."""

        def row(number: int, trial: Record) -> list[str]:
            changes = [f"{name} = {x}" for name, x in trial.config.items() if self.untuned.config.get(name) != x]
            return [", ".join(changes) or "untuned", str(number), speed(trial.seconds, self.operations)]

        timed = [(number, x) for number, x in enumerate(self.trials, 1) if not x.failure]
        fastest = sorted(timed, key=lambda entry: entry[1].seconds)[:_MOST_SHOWN]
        return frame(note(repr(self)), table(["knobs", "trial", "in the search"], (row(*x) for x in fastest)))

    def __repr__(self) -> str:
        failures = Counter(x.failure for x in self.trials if x.failure)
        failed = f" ({', '.join(f'{count} {kind}' for kind, count in failures.items())})" if failures else ""
        gain = f", {self.speedup:.2f} times as fast as untuned" if self.untuned.seconds < math.inf else ""
        return (
            f"{speed(self.seconds, self.operations)} on {self.best.device}{gain}, in {len(self.trials)} trials{failed}"
        )
