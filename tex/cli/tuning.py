"""A search whose best records say at which step they were found, as the source of a saved kernel does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tex.tune.records import Record
from tex.tune.result import Result
from tex.tune.session import search
from tex.tune.tasks import Task


def search_in_steps(
    task: Task, steps: int, strategy: str, on_best: Callable[[Record], object], **options: Any
) -> Result:
    """`on_best` gets each trial that beats all before it, those of a resumed search too. `options` are `search`'s."""

    def announce(record: Record, step: int) -> None:
        on_best(_noted(record, step=step, planned=steps))

    result = search(task, steps, strategy, on_best=announce, **options)
    step = next((n for n, x in enumerate(result.trials, 1) if x.config == result.config), 0)
    return replace(result, best=completed(_noted(result.best, step=step), steps))


def completed(record: Record, steps: int) -> Record:
    return _noted(record, planned=steps, completed=True)


def _noted(record: Record, **notes: object) -> Record:
    return replace(record, notes=record.notes | notes)
