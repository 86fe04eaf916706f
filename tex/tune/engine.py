"""The loop that every tuner runs: take configs from a strategy, make their schedules, and measure those."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tex.autoschedule.common.choices import Config
from tex.errors import ArgumentError, TexError, suggest, warn
from tex.target.target import Target
from tex.tune.best import are_comparable
from tex.tune.keys import target_key
from tex.tune.learned import Learned, load_xgboost
from tex.tune.measure.bench import Bench, LocalBench, Outcome, Timing
from tex.tune.measure.cluster import ClusterBench
from tex.tune.measure.serialization import PickledCandidate, pack, users_settings
from tex.tune.records import Record
from tex.tune.space import Space, config_key
from tex.tune.strategies import Genetic, Grid, Random, Strategy
from tex.tune.tasks import Tunable

StrategyMaker = Callable[[Space, random.Random], Strategy]

_STRATEGIES: dict[str, StrategyMaker] = {"learned": Learned, "genetic": Genetic, "random": Random, "grid": Grid}


def as_strategy(strategy: str | StrategyMaker) -> StrategyMaker:
    maker = _STRATEGIES.get(strategy) if isinstance(strategy, str) else strategy
    if not callable(maker):
        fix = suggest(strategy, _STRATEGIES) + "; or give a subclass of tex.tune.Strategy"
        raise ArgumentError(f"there is no strategy {strategy!r}", fix=fix, kind="unknown-name")
    if maker is Learned:
        try:
            load_xgboost()
        except TexError as error:
            warn(f"{error.what}, so this search is genetic\n  fix: {error.fix}")
            return Genetic
    return maker


def open_bench(target: Target, timing: Timing, client: Any = None, is_thorough: bool = False) -> Bench:
    options = target, timing, users_settings(target), is_thorough
    return LocalBench(*options) if client is None else ClusterBench(client, *options)


class Engine:
    """A search in progress. It learns from those trials of `history` that are comparable with its own."""

    def __init__(
        self, task: Tunable, bench: Bench, strategy: StrategyMaker, seed: int | None, history: Iterable[Record] = ()
    ) -> None:
        self.task, self.bench, self.key = task, bench, (task.program, target_key(task.target), bench.device)
        self.space = Space(task, bench.machine)
        untuned = self.record(self.space.completed({}), Outcome())
        self.space.records += [x for x in history if x.key == self.key and are_comparable(x, untuned)]
        self._seen = {config_key(x.config) for x in self.space.records}  # and the scripts
        chance = random.Random(None if seed is None else f"{seed} {len(self.space.records)}")  # new draws on resuming
        self._fresh = self._fresh_configs(strategy(self.space, chance))

    def run(self, count: int) -> Iterator[Record]:
        """Yield up to `count` new trials, each as soon as it is finished."""
        while count > 0:
            configs, invalid = list[Config](), list[Record]()
            candidates = self._batch(min(count, self.bench.batch), configs, invalid)
            to_beat = min((x.seconds for x in self.space.records), default=math.inf)
            for number, outcome in self.bench.measure(candidates, to_beat):
                yield self._noted(self.record(configs[number], outcome))
            yield from map(self._noted, invalid)
            count = count - len(configs) - len(invalid) if configs or invalid else 0

    def _batch(self, count: int, configs: list[Config], invalid: list[Record]) -> Iterator[PickledCandidate]:
        """Make each schedule while those before are being built, and fill the two lists on the way."""
        for _, (config, made) in zip(range(count), self._fresh, strict=False):
            if isinstance(made, Outcome):
                invalid.append(self.record(config, made))
            else:
                configs.append(config)
                yield made

    def compare(self, configs: Sequence[Config]) -> list[Record]:
        candidates = [pack(self.task.candidate(config, self.bench.machine)) for config in configs]
        return list(map(self.record, configs, self.bench.compare(candidates)))

    def record(self, config: Config, outcome: Outcome) -> Record:
        return Record(*self.key, config, *outcome, notes=self.task.notes(config))

    def _noted(self, record: Record) -> Record:
        self.space.records.append(record)
        return record

    def _fresh_configs(self, strategy: Strategy) -> Iterator[tuple[Config, PickledCandidate | Outcome]]:
        """Yield the untuned config, then the strategy's. When one of tex's own finds nothing new, the grid goes on."""
        if strategy.starts_untuned:
            yield from self._new_among([{}])
        yield from self._new_among(strategy.configs(), strategy.patience)
        if type(strategy) in _STRATEGIES.values():
            yield from self._new_among(Grid(self.space, strategy.random).configs())

    def _new_among(
        self, configs: Iterable[Config], most_repeats: float = math.inf
    ) -> Iterator[tuple[Config, PickledCandidate | Outcome]]:
        repeats = 0
        for config in configs:
            if not isinstance(config, Mapping):
                raise ArgumentError(
                    f"a strategy must yield dicts of knobs, not {config!r}",
                    fix="yield configs such as self.space.sample(self.random)",
                )
            if (repeats := repeats + 1) > most_repeats:
                return
            if self._is_new(config_key(config)) and self.task.allows(config) and (made := self._made(dict(config))):
                repeats = 0
                yield made

    def _made(self, config: Config) -> tuple[Config, PickledCandidate | Outcome] | None:
        """Make a config's schedule, or give None if that schedule was measured before."""
        made: PickledCandidate | Outcome
        try:
            candidate = self.task.candidate(config, self.bench.machine)
            self.space.learn(config, candidate.knobs)
            made, script = pack(candidate), candidate.script
        except Exception as error:  # a template is the user's code, which may refuse a config in any way
            made, script = Outcome((), "invalid", error.what if isinstance(error, TexError) else repr(error)), ""
        whole = config
        with suppress(Exception):
            whole = self.space.completed(config)
        is_new = (whole == config or self._is_new(config_key(whole))) and (not script or self._is_new(script))
        return (whole, made) if is_new else None

    def _is_new(self, key: str) -> bool:
        """Tell whether a key is seen for the first time, and remember it."""
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new
