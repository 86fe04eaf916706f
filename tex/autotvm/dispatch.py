"""Contexts that say which config a template gets."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import IO, Any, Self

from tex.autotvm.configs import ConfigEntity, ConfigSpace, FallbackConfigEntity
from tex.autotvm.record import MeasureInput, Pair, as_pair, from_pair, load_from_buffer, oldest_first, template_records
from tex.autotvm.workloads import Workload, serialize_args
from tex.errors import ArgumentError
from tex.runtime.files import AnyPath
from tex.target.target import Target
from tex.tune.best import best_record
from tex.tune.committed import AppliedRecords
from tex.tune.records import Record

logger = logging.getLogger("autotvm")
Logs = AnyPath | IO[str] | Pair | Iterable["Logs"] | None

_entered: ContextVar[tuple[DispatchContext, ...]] = ContextVar("dispatch_contexts", default=())


class _Current:
    def __get__(self, instance: object, owner: object) -> DispatchContext:
        return (_FALLBACK, *_entered.get())[-1]


class DispatchContext:
    """The base of the contexts that give templates their configs.

    A subclass defines `_query_inside`. What that leaves open goes to the contexts around it.
    """

    current = _Current()

    def query(self, target: Target | str | None, workload: Workload | None) -> ConfigSpace:
        """Find the config that a template would get.

        Args:
            target: the target that it is built for.
            workload: the template's name, and then its arguments.
        """
        target, workload = None if target is None else Target(target), serialize_args(workload)
        others = (x for x in reversed(_entered.get()) if x is not self)
        answers = (x._query_inside(target, workload) for x in (self, *others, _FALLBACK))
        return next(x for x in answers if x is not None)

    def _query_inside(self, target: Target | None, workload: Workload) -> ConfigSpace | None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])


class ApplyConfig(DispatchContext):
    """A context that gives one config to any template."""

    def __init__(self, config: ConfigSpace) -> None:
        self.config = config

    def _query_inside(self, target: Target | None, workload: Workload) -> ConfigSpace:
        return self.config


class FallbackContext(DispatchContext):
    """The outermost context. A workload keeps its fallback, so that a schedule sees what its declaration set."""

    def __init__(self) -> None:
        self.silent = False
        self._configs: dict[tuple[str, Workload], FallbackConfigEntity] = {}

    def _query_inside(self, target: Target | None, workload: Workload) -> ConfigSpace:
        if (key := (str(target), workload)) not in self._configs and not self.silent:
            logger.warning("no tuned config for %s on %s: each knob takes its first value", workload, target)
        return self._configs.setdefault(key, FallbackConfigEntity())

    def clear_cache(self, target: Target | str, workload: Workload) -> None:
        """Drop the fallback of one workload.

        Args:
            target: the target that it was asked for.
            workload: the template's name, and then its arguments.
        """
        self._configs.pop((str(target), workload), None)

    def forget(self, name: str) -> None:
        """Drop the fallbacks of a template that was defined anew, as when a notebook's cell runs again."""
        self._configs = {key: x for key, x in self._configs.items() if key[1] is None or key[1][:1] != (name,)}


_FALLBACK = FallbackContext()
forget_fallbacks = _FALLBACK.forget


class ApplyHistoryBest(DispatchContext, AppliedRecords):
    """A context that gives each template, and each kernel of a model, its best config in some logs.

    Args:
        records: a log's path, an open log, pairs from `load_from_file`, a list of any of these, or None.
    """

    def __init__(self, records: Logs) -> None:
        AppliedRecords.__init__(self)
        self._trials: dict[Workload, list[tuple[Record, ConfigEntity]]] = {}
        self._given: dict[tuple[str, Workload], ConfigSpace] = {}
        self.load(records)

    def __enter__(self) -> Self:
        AppliedRecords.__enter__(self)
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        AppliedRecords.__exit__(self)

    def load(self, records: Logs) -> None:
        """Take more records into account.

        Args:
            records: the same kinds as the constructor takes.
        """
        for record, inp in _trials_in(records):
            self._trials.setdefault(inp.task.workload, []).append((record, inp.config))
        self.records = oldest_first(record for own in self._trials.values() for record, _ in own)

    def update(self, target: Target | str, workload: Workload, cfg: ConfigSpace) -> None:
        """Set a workload's config, whatever the logs say.

        Args:
            target: a target of the kind of device that it is for.
            workload: the template's name, and then its arguments.
            cfg: the config.
        """
        self._given[Target(target).kind.device, serialize_args(workload)] = cfg

    def _query_inside(self, target: Target | None, workload: Workload) -> ConfigSpace | None:
        target, trials = target or Target("llvm"), self._trials.get(workload, [])
        if (target.kind.device, workload) in self._given:
            return self._given[target.kind.device, workload]
        if (best := best_record(oldest_first(record for record, _ in trials), target)) is None:
            return None
        config = next(config for record, config in trials if record is best)
        config.cost = best.seconds
        return config


def _trials_in(records: Any) -> Iterator[tuple[Record, MeasureInput]]:
    if isinstance(records, str | bytes | os.PathLike):
        yield from ((x, as_pair(x)[0]) for x in template_records(os.fsdecode(records)))
    elif hasattr(records, "readline"):
        yield from _trials_in(load_from_buffer(records))
    elif isinstance(records, tuple | list) and len(records) == 2 and isinstance(records[0], MeasureInput):
        yield from_pair(*records), records[0]
    elif isinstance(records, Iterable):
        yield from (trial for part in records for trial in _trials_in(part))
    elif records is not None:
        raise ArgumentError(
            f"expected a log's path or its records, not {records!r}",
            fix="pass a path, or what autotvm.record.load_from_file gives",
        )
