"""A search whose best records say at which step they were found, as the source of a saved kernel does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from random import Random
from typing import Any

from tex.tune.engine import as_strategy
from tex.tune.records import Record
from tex.tune.result import Result
from tex.tune.session import search
from tex.tune.space import Space
from tex.tune.strategies import Strategy
from tex.tune.tasks import Task


def search_in_steps(
    task: Task, steps: int, strategy: str, on_best: Callable[[Record], object], **options: Any
) -> Result:
    """`on_best` gets each trial that beats all before it, those of a resumed search too. `options` are `search`'s."""
    maker, spaces = as_strategy(strategy), list[Space]()

    @wraps(maker, updated=())
    def watched(space: Space, random: Random) -> Strategy:
        spaces.append(space)
        return maker(space, random)

    def on_trial(record: Record) -> None:
        if any(record is x for x in spaces[0].best()):
            on_best(_noted(record, step=len(spaces[0].records), planned=steps))

    result = search(task, steps, watched, on_trial=on_trial, **options)
    step = next((n for n, x in enumerate(result.trials, 1) if x.config == result.config), 0)
    return replace(result, best=completed(_noted(result.best, step=step), steps))


def completed(record: Record, steps: int) -> Record:
    return _noted(record, planned=steps, completed=True)


def _noted(record: Record, **notes: object) -> Record:
    return replace(record, notes=record.notes | notes)
