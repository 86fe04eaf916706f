"""Sharing trials out among the kernels of a model, so that they go where the most time can be saved."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from tex.tune.engine import Engine
from tex.tune.records import Record

_HOPE = 0.05  # the share of its time that any kernel is thought to have left to lose
_ROUNDS = 3  # the fewest for each kernel, if all were alike

Objective = Callable[[Sequence[float]], float]  # the time of a model, from that of each kernel


def weighted_sum(weights: Sequence[float]) -> Objective:
    return lambda times: sum(weight * time for weight, time in zip(weights, times, strict=True))


class Budget:
    """Several searches with one objective. Each round of trials goes to the search that promises to lower it most.

    Args:
        engines: a search for each kernel.
        objective: what is to be lowered.
        patience: the trials in a row without a gain after which a search gets no more.
        takes_turns: whether the rounds go to each search in turn instead.
    """

    def __init__(
        self, engines: Sequence[Engine], objective: Objective, patience: float = math.inf, takes_turns: bool = False
    ) -> None:
        self.engines, self._objective, self._patience, self._takes_turns = engines, objective, patience, takes_turns
        self._open = list(range(len(engines)))

    def rounds(self, trials: int) -> Iterator[tuple[int, Iterator[Record]]]:
        """Yield a search's number and its next trials, which must be taken before the next round is.

        Every search first gets its untuned trial, even if that exceeds `trials`. Earlier records are not counted.
        """
        end = self._count() + trials
        yield from ((n, x.run(1)) for n, x in enumerate(self.engines) if not x.space.records)
        while (left := end - self._count()) > 0 and (waiting := [n for n in self._open if self._is_gaining(n)]):
            engine = self.engines[chosen := max(waiting, key=self._promise)]
            size = max(trials // (_ROUNDS * len(self.engines)), 2)  # which two cores build at once
            size, before = min(size, engine.bench.batch, left), len(engine.space.records)
            yield chosen, engine.run(size)
            if len(engine.space.records) < before + size:
                self._open.remove(chosen)

    @property
    def times(self) -> list[float]:
        """The best time of each search, which is infinite until a trial has run."""
        return [_least(x.space.records) for x in self.engines]

    def _count(self) -> int:
        return sum(len(x.space.records) for x in self.engines)

    def _is_gaining(self, number: int) -> bool:
        times = [x.seconds for x in self.engines[number].space.records]
        return bool(times) and len(times) - 1 - times.index(min(times)) < self._patience

    def _promise(self, number: int) -> float:
        """Estimate what one more trial would take off the objective, from what the later half of them has gained.

        A kernel that has never run counts as the slowest of the others.
        """
        records, times = self.engines[number].space.records, self.times
        if self._takes_turns:
            return -len(records)
        earlier = _least(records[: (len(records) + 1) // 2])
        gain = 1 - times[number] / earlier if 0 < earlier < math.inf else 0
        slowest = max((x for x in times if x < math.inf), default=1)
        now = [min(x, slowest) for x in times]
        hoped = [x * (1 - (_HOPE + gain) / (1 + len(records))) if n == number else x for n, x in enumerate(now)]
        return self._objective(now) - self._objective(hoped)


def _least(records: Sequence[Record]) -> float:
    return min((x.seconds for x in records), default=math.inf)
