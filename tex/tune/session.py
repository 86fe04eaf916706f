"""`search`: the engine with a log, a progress bar, and a last comparison of the fastest trials."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from tex.autoschedule.common.choices import Config
from tex.errors import ArgumentError, TexError
from tex.runtime.call.timing import check_counts
from tex.runtime.files import AnyPath, as_path
from tex.runtime.toolchain import cache
from tex.tune.engine import Engine, StrategyMaker, as_strategy, open_bench
from tex.tune.keys import digest
from tex.tune.measure.bench import Timing
from tex.tune.progress import Progress
from tex.tune.records import Record, append_records, read_records
from tex.tune.result import Result
from tex.tune.space import config_key
from tex.tune.tasks import Tunable

if TYPE_CHECKING:
    from distributed import Client

_FINALISTS = 4
_LEAST_GAIN = 1.01  # over the untuned schedule, below which it is noise


def search(
    task: Tunable,
    trials: int = 200,
    strategy: str | StrategyMaker = "learned",
    *,
    log: AnyPath | None = None,
    seed: int | None = 0,
    timing: Timing | None = None,
    client: Client | None = None,
    progress: bool = True,
    on_trial: Callable[[Record], object] | None = None,
    on_best: Callable[[Record, int], object] | None = None,
) -> Result:
    """Measure schedules of a task, the untuned one first, and return the fastest.

    Args:
        task: a `Task`, or a task of AutoTVM or of the auto-scheduler.
        trials: the most schedules to measure, those in the log included.
        strategy: "learned", "genetic", "random", "grid", or a subclass of `Strategy`.
        log: a file that gets each trial as it ends. Without one, a search that was cut short still resumes.
        seed: the strategy's seed, or None for a new one each time.
        timing: how a trial is measured.
        client: a Dask client, whose workers then measure.
        progress: whether to show a bar with the best rate so far.
        on_trial: a function that is given each new record.
        on_best: a function that is given each record that beats all before it, and its number.
    """
    if not isinstance(task, Tunable):
        raise ArgumentError(f"cannot tune {task!r}", fix="give tex.tune.Task(inputs, outputs, target)")
    check_counts(trials=trials)
    timing, maker = checked_timing(timing), as_strategy(strategy)
    with closing(open_bench(task.target, timing, client)) as bench:
        setting = task.program, str(task.target), bench.device, repr(task.notes({}))
        name = digest(*setting, getattr(maker, "__name__", ""), str(seed))
        file = cache.directory() / f"search-{name}.jsonl" if log is None else as_path(log)
        append_records(file, [])  # now, and not after the first trial, if it cannot be written
        engine = Engine(task, bench, maker, seed, read_records(file))
        with closing(Progress(trials, task.operations, engine.space.records, is_shown=progress)) as bar:
            for record in engine.run(trials - len(engine.space.records)):
                append_records(file, [record])
                bar.add(record)
                if on_trial is not None:
                    on_trial(record)
                if on_best is not None and any(record is x for x in engine.space.best()):
                    on_best(record, len(engine.space.records))
        try:
            result = Result(list(engine.space.records), *best_and_untuned(engine), task.operations)
        except TexError:  # the cause may be mended before the next search, which must not count these trials
            if log is None and not engine.space.best():
                file.unlink(missing_ok=True)
            raise
    if log is None:
        file.unlink(missing_ok=True)
    return result


def checked_timing(timing: object) -> Timing:
    if not isinstance(timing, Timing | None):
        raise ArgumentError(
            f"timing must be a tex.tune.Timing, not {timing!r}", fix="pass, for example, tex.tune.Timing(repeat=5)"
        )
    return timing or Timing()


def best_and_untuned(engine: Engine, in_use: Config | None = None) -> tuple[Record, Record]:
    """Time the fastest few again beside the untuned config, as the least of many noisy times flatters its config.

    That, or the config `in_use`, stays the best unless another is clearly faster.
    """
    if not (fastest := engine.space.best(_FINALISTS)):
        first = engine.space.records[0]
        raise TexError(
            f"every trial failed, the first as {first.failure!r}",
            why=first.message,
            fix="build and call the untuned program yourself, and mend what it reports",
            kind="tuning-failed",
        )
    own = engine.space.completed({})
    configs = {config_key(x): x for x in (own, in_use or own, *(x.config for x in fastest))}
    again = dict(zip(configs, engine.compare([*configs.values()]), strict=True))
    untuned, holder = again[config_key(own)], again[config_key(in_use or own)]
    best = min(again.values(), key=lambda x: x.seconds)
    best = best if best.seconds * _LEAST_GAIN < holder.seconds else holder
    if best.seconds == math.inf:
        raise TexError(
            "the fastest trials failed when they were run again",
            why=best.message,
            fix="search again on a quiet machine, or allow a longer timeout",
            kind="tuning-failed",
        )
    return best, untuned
