"""TVM's tuners, each a strategy of `tex.tune`."""

from __future__ import annotations

import math
import numbers
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from tex.autoschedule.common.choices import Config
from tex.autotvm.configs import ConfigEntity
from tex.autotvm.dispatch import logger
from tex.autotvm.measure import timing_of
from tex.autotvm.record import MeasureInput, MeasureResult, Pair, from_pair, result_of
from tex.autotvm.task import Task
from tex.base.cached_property import cached_property
from tex.base.lazy_imports import export
from tex.errors import ArgumentError, warn
from tex.tune.engine import Engine, StrategyMaker, as_strategy, open_bench
from tex.tune.progress import speed
from tex.tune.records import Record
from tex.tune.space import Space
from tex.tune.strategies import Strategy

export(__name__)

__all__ = ["GATuner", "GridSearchTuner", "RandomTuner", "Tuner", "XGBTuner"]

Callback = Callable[["Tuner", list[MeasureInput], list[MeasureResult]], object]


class Tuner:
    """The base of TVM's tuners, whose subclass defines `has_next` and `next_batch`, and perhaps `update`.

    Args:
        task: what `autotvm.task.create` returns.
        kwargs: kept in `param`.
    """

    def __init__(self, task: Task, **kwargs: Any) -> None:
        if not isinstance(task, Task):
            raise ArgumentError(
                f"a tuner needs what autotvm.task.create returns, not {task!r}",
                fix="pass autotvm.task.create(name, args, target)",
            )
        self.task, self.space, self.param = task, task.config_space, kwargs
        self._history: list[Record] = []
        self.reset()

    def reset(self) -> None:
        """Forget the best trial so far."""
        self.best_config: ConfigEntity | None = None
        self.best_measure_pair: Pair | None = None
        self.best_flops, self.best_iter, self.n_trial, self.ttl = 0.0, 0, 0, 0

    def _order(self) -> Iterable[int]:
        return _shuffled(range(self.space.range_length))

    @cached_property
    def _offered(self) -> list[Any]:
        """The next config that `next_batch` will give, and the others."""
        rest = (self.space.get(index) for index in self._order() if self.space.is_index_valid(index))
        return [next(rest, None), rest]

    def has_next(self) -> bool:
        """Tell whether `next_batch` has more configs to propose."""
        return self._offered[0] is not None

    def next_batch(self, batch_size: int) -> Sequence[ConfigEntity]:
        """Propose configs: in a random order, but for a grid. The tuners that learn do so only inside `tune`.

        Args:
            batch_size: the most that are wanted.
        """
        first, rest = self._offered
        batch = [*islice(rest if first is None else chain([first], rest), batch_size + 1)]
        self._offered[0] = batch.pop() if len(batch) > batch_size else None
        return batch

    def update(self, inputs: list[MeasureInput], results: list[MeasureResult]) -> None:
        """Hear of each trial as it ends.

        Args:
            inputs: what was measured.
            results: the result of each.
        """

    def load_history(self, data_set: Iterable[Pair], min_seed_records: int = 0) -> None:
        """Learn from earlier trials of this task on this device, and do not repeat them.

        Args:
            data_set: pairs, as `record.load_from_file` gives them.
            min_seed_records: accepted as in TVM, with no effect.
        """
        self._history += [from_pair(*pair) for pair in data_set]

    def _strategy(self) -> StrategyMaker:
        def proposed() -> Iterator[ConfigEntity]:
            while self.has_next() and (batch := self.next_batch(1)):
                yield from batch

        return lambda space, random: _Listed(space, random, self.task, proposed())

    def tune(
        self,
        n_trial: int,
        measure_option: dict[str, Any],
        early_stopping: int | None = None,
        callbacks: Sequence[Callback] = (),
        si_prefix: str = "G",
    ) -> None:
        """Measure more configs.

        Args:
            n_trial: the most to measure.
            measure_option: what `autotvm.measure_option` returns.
            early_stopping: stop after this many in a row that were no better.
            callbacks: functions that get the tuner, the inputs and the results after each trial.
            si_prefix: accepted as in TVM. Rates are in GFLOP/s.
        """
        if not isinstance(n_trial, numbers.Real) or not n_trial >= 0:
            raise ArgumentError(
                f"n_trial must be a number of at least 0, not {n_trial!r}",
                fix="give how many configs to measure, as in n_trial=100",
            )
        if not isinstance(measure_option, dict) or not {"builder", "runner"} <= measure_option.keys():
            raise ArgumentError(
                "measure_option must be what autotvm.measure_option returns",
                fix='pass autotvm.measure_option("local", "local")',
            )
        task, runner, self.n_trial = self.task, measure_option["runner"], int(min(n_trial, 1 << 62))
        timing, task.ref_input = timing_of(measure_option["builder"], runner), runner.ref_input or ()
        with closing(open_bench(task.target, timing, measure_option.get("client"), is_thorough=True)) as bench:
            task.device = bench.device
            history = (replace(x, device=x.device or bench.device) for x in self._history)  # TVM's logs name none
            engine, last_gain = Engine(task, bench, self._strategy(), random.getrandbits(64), history), 0
            for count, record in enumerate(engine.run(self.n_trial)):
                inp = MeasureInput(task.target, task, task.entity_of(record.config))
                last_gain = count if self._note(count, record, inp, result := result_of(record)) else last_gain
                self.ttl = min(last_gain + (early_stopping or self.n_trial), self.n_trial - 1) - count
                self.update([inp], [result])
                for callback in callbacks:
                    callback(self, [inp], [result])
                if self.ttl <= 0:
                    break
        if self.best_config is None and self._history:
            last = self._history[-1]
            warn(f"every trial of {task.name} failed, the last as {last.failure!r}: {last.message}")

    def _note(self, count: int, record: Record, inp: MeasureInput, result: MeasureResult) -> bool:
        """Take note of a trial, and tell whether it is the best so far."""
        self._history.append(record)
        outcome = f"{record.failure}: {record.message}" if record.failure else speed(result.seconds, self.task.flop)
        logger.debug("trial %d: %s\t%s", count + 1, outcome, inp.config)
        is_best = result.seconds < (self.best_measure_pair[1].seconds if self.best_measure_pair else math.inf)
        if is_best:
            self.best_config, self.best_measure_pair, self.best_iter = inp.config, (inp, result), count
            self.best_flops = self.task.flop / max(result.seconds, 1e-12)
        return is_best


class _Listed(Strategy):
    def __init__(
        self, space: Space, random: random.Random, task: Task, entities: Iterable[ConfigEntity], is_finite: bool = False
    ) -> None:
        super().__init__(space, random)
        self.starts_untuned = task.starts_untuned
        self._entities, self.patience = entities, math.inf if is_finite else self.patience

    def configs(self) -> Iterator[Config]:
        return ({name: config[name].plain for name in config} for config in self._entities)


class GridSearchTuner(Tuner):
    """A tuner that tries the configs in order.

    Args:
        task: what `autotvm.task.create` returns.
        range_idx: the first and the last index to try.
    """

    def __init__(self, task: Task, range_idx: tuple[int, int] | None = None) -> None:
        super().__init__(task)
        first, last = range_idx or (0, self.space.range_length - 1)
        self._indices = range(max(first, 0), min(last + 1, self.space.range_length))

    def _order(self) -> Iterable[int]:
        return self._indices

    def _strategy(self) -> StrategyMaker:
        entities = (self.space.get(index) for index in self._order() if self.space.is_index_valid(index))
        return lambda space, random: _Listed(space, random, self.task, entities, is_finite=True)


class RandomTuner(GridSearchTuner):
    """A tuner that tries the configs in a random order.

    Args:
        task: what `autotvm.task.create` returns.
        range_idx: the first and the last index to try.
    """

    def _order(self) -> Iterator[int]:
        return _shuffled(self._indices)


def _shuffled(indices: range) -> Iterator[int]:
    """Yield indices in a random order, without listing them, as they may be too many."""
    swapped: dict[int, int] = {}
    for place in indices:
        other = random.randrange(place, indices.stop)
        yield swapped.get(other, other)
        swapped[other] = swapped.get(place, place)


class GATuner(Tuner):
    """A tuner with tex's genetic strategy.

    Args:
        task: what `autotvm.task.create` returns.
        args: TVM's options, which have no effect.
        kwargs: TVM's options, which have no effect.
    """

    def __init__(self, task: Task, *args: Any, **kwargs: Any) -> None:
        super().__init__(task, **kwargs)

    def _strategy(self) -> StrategyMaker:
        return as_strategy("genetic")


class XGBTuner(GATuner):
    """A tuner with tex's learned strategy, which takes the same arguments as `GATuner`."""

    def _strategy(self) -> StrategyMaker:
        return as_strategy("learned")
