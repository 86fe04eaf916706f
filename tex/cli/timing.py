"""Timing one kernel, in a process whose crash is only a message, and searching for the fastest."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from tex.autoschedule.common.choices import Config
from tex.base.worker import Worker, WorkerDied
from tex.errors import DeviceError, TexError
from tex.tune.keys import device_key, target_key
from tex.tune.measure import trials
from tex.tune.measure.serialization import PickledCandidate, pack
from tex.tune.records import Record
from tex.tune.result import Result
from tex.tune.session import search
from tex.tune.tasks import Task

REPEATS, LEAST_SECONDS = 5, 0.01  # the second is of each repeat
_SLOW = 0.25  # seconds, from which a kernel is given fewer repeats


class Measured(NamedTuple):
    record: Record
    operations: float
    is_checked: bool

    @property
    def gflops(self) -> float:
        return self.operations / max(self.record.seconds, 1e-12) / 1e9

    def __str__(self) -> str:
        emulated = " (emulated on the CPU: this says nothing of a GPU)" if self.record.is_emulated else ""
        speed = f"[Timing] {self.record.seconds:e} sec / run, {self.gflops:.4g} GFLOPS, on {self.record.device}"
        return speed + emulated + ("\n[Check] the results match the CPU's" if self.is_checked else "")

    def document(self) -> dict[str, Any]:
        speed = {"seconds": self.record.seconds, "gflops": self.gflops, "device": self.record.device}
        return speed | {"emulated": self.record.is_emulated, "checked": self.is_checked}


def time_config(task: Task, config: Config, checks: bool) -> Measured:
    candidate = task.candidate(config)
    whole = {name: knob.value for name, knob in candidate.knobs.items()}
    return time_apart(task, whole, checks, _trial, pack(candidate), task.target.kind.device)


def time_apart(
    task: Task, config: Config, checks: bool, trial: Callable[..., tuple[tuple[float, ...], str]], *args: object
) -> Measured:
    """Run `trial(*args, checks)` in another process. It gives the times, and what is wrong with the results."""
    key = task.program, target_key(task.target), device_key(task.target)
    with closing(Worker()) as worker:
        try:
            times, wrong = worker.call(trial, *args, checks)
        except WorkerDied as error:
            fix = "keep the tensors within the memory, and check any code that you have edited or included"
            raise DeviceError("the kernel crashed", why=error.what, fix=fix) from None
    if wrong:
        raise TexError(
            "the results differ from the CPU's",
            why=wrong,
            fix="if you edited the source or the blend text, check that; otherwise report a fault in tex",
        )
    return Measured(Record(*key, config, times), task.operations, checks)


def _trial(candidate: PickledCandidate, kind: str, checks: bool) -> tuple[tuple[float, ...], str]:
    module = trials.build_program(candidate.program, 0)
    try:
        trials.load_sample(candidate.sample, kind, candidate.arrays)
    except MemoryError as error:
        raise DeviceError(
            "the tensors do not fit in memory", why=str(error), fix="use smaller shapes", kind="out-of-memory"
        ) from None
    times = trials.time_module(module, _SLOW, REPEATS, {"number": 1, "min_repeat_ms": LEAST_SECONDS * 1e3})
    return times, trials.find_wrong_result(needs_the_cpu=True) if checks else ""


def search_in_steps(
    task: Task, steps: int, strategy: str, on_best: Callable[[Record], object], **options: Any
) -> Result:
    """Search, and note in each best record at which step it was found, as the source of a saved kernel tells.

    `on_best` gets each trial that beats all before it, those of a resumed search too. `options` are `search`'s.
    """

    def announce(record: Record, step: int) -> None:
        on_best(_noted(record, step=step, planned=steps))

    result = search(task, steps, strategy, on_best=announce, **options)
    step = next((n for n, x in enumerate(result.trials, 1) if x.config == result.config), 0)
    return replace(result, best=completed(_noted(result.best, step=step), steps))


def completed(record: Record, steps: int) -> Record:
    return _noted(record, planned=steps, completed=True)


def _noted(record: Record, **notes: object) -> Record:
    return replace(record, notes=record.notes | notes)
