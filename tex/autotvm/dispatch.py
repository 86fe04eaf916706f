"""Contexts that say which config a template gets."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Self

from tex.autotvm.configs import ConfigSpace, FallbackConfigEntity
from tex.autotvm.edits import without_outdated
from tex.autotvm.record import MeasureInput, MeasureResult, from_pair, load_from_buffer, load_from_file
from tex.autotvm.workloads import Workload, serialize_args
from tex.errors import ArgumentError, DeviceError
from tex.target.target import Target
from tex.tune.keys import device_key

logger = logging.getLogger("autotvm")
Pair = tuple[MeasureInput, MeasureResult]

_entered: ContextVar[tuple[DispatchContext, ...]] = ContextVar("dispatch_contexts", default=())


class _Current:
    def __get__(self, instance: object, owner: object) -> DispatchContext:
        return (_FALLBACK, *_entered.get())[-1]


class DispatchContext:
    """A subclass defines `_query_inside`. What that leaves open goes to the contexts around it."""

    current = _Current()

    def query(self, target: Any, workload: Workload | None) -> ConfigSpace:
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
    """One config, for any template."""

    def __init__(self, config: ConfigSpace) -> None:
        self.config = config

    def _query_inside(self, target: Target | None, workload: Workload) -> ConfigSpace:
        return self.config


class FallbackContext(DispatchContext):
    """A workload keeps its fallback, so that an operator's schedule sees what its declaration set."""

    def __init__(self) -> None:
        self.silent = False
        self._configs: dict[tuple[str, Workload], FallbackConfigEntity] = {}

    def _query_inside(self, target: Target | None, workload: Workload) -> ConfigSpace:
        if (key := (str(target), workload)) not in self._configs and not self.silent:
            logger.warning("no tuned config for %s on %s: each knob takes its first value", workload, target)
        return self._configs.setdefault(key, FallbackConfigEntity())

    def clear_cache(self, target: Any, workload: Workload) -> None:
        self._configs.pop((str(target), workload), None)

    def forget(self, name: str) -> None:
        """The template was defined anew, as when a notebook's cell runs again."""
        self._configs = {key: x for key, x in self._configs.items() if key[1] is None or key[1][:1] != (name,)}


_FALLBACK = FallbackContext()
forget_fallbacks = _FALLBACK.forget


class ApplyHistoryBest(DispatchContext):
    """The fastest config for the target's kind of device. Those of this very device, or of its model, come first.

    `records` is a log's path, an open log, pairs from `load_from_file`, a list of any of these, or None.
    """

    def __init__(self, records: Any) -> None:
        self._pairs: dict[Workload, list[Pair]] = {}
        self._given: dict[tuple[str, Workload], ConfigSpace] = {}
        self.load(records)

    def load(self, records: Any) -> None:
        for inp, result in (pair for pair in _pairs_in(records) if not pair[1].error_no):
            self._pairs.setdefault(inp.task.workload, []).append((inp, result))

    def update(self, target: Any, workload: Workload, cfg: ConfigSpace) -> None:
        self._given[Target(target).kind.device, serialize_args(workload)] = cfg

    def _query_inside(self, target: Target | None, workload: Workload) -> ConfigSpace | None:
        target = target or Target("llvm")
        kind, device = target.kind.device, None
        trials = without_outdated([(from_pair(*pair), pair) for pair in self._pairs.get(workload, ())])
        pairs = [pair for _, pair in trials if Target(pair[0].target).kind.device == kind]
        if (kind, workload) in self._given or not pairs:
            return self._given.get((kind, workload))
        if len({inp.task.device for inp, _ in pairs}) > 1:
            with suppress(DeviceError):
                device = device_key(target)

        def rank(pair: Pair) -> tuple[bool, bool, float]:
            inp, result = pair
            return Target(inp.target).model != target.model, inp.task.device != device, result.seconds

        inp, result = min(pairs, key=rank)
        inp.config.cost = result.seconds  # type: ignore[assignment]
        return inp.config


def _pairs_in(records: Any) -> Iterator[Pair]:
    if isinstance(records, str | bytes | os.PathLike):
        yield from load_from_file(os.fsdecode(records))
    elif hasattr(records, "readline"):
        yield from load_from_buffer(records)
    elif isinstance(records, tuple | list) and len(records) == 2 and isinstance(records[0], MeasureInput):
        yield records[0], records[1]
    elif isinstance(records, Iterable):
        yield from (pair for part in records for pair in _pairs_in(part))
    elif records is not None:
        raise ArgumentError(f"expected a log's path or its records, not {records!r}")
