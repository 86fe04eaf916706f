"""Measuring on a Dask cluster's workers. Each builds and times one candidate at a time, in processes of its own."""

from __future__ import annotations

import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from tex.autoschedule.common.machine import Machine
from tex.base.extras import need
from tex.base.forks import open_in_child
from tex.errors import ArgumentError, DeviceError, warn
from tex.target.target import Target
from tex.tune.measure.bench import LocalBench, Outcome, Timing
from tex.tune.measure.serialization import PickledCandidate

_WAIT_FOR_WORKERS = 600  # seconds, as a batch queue may take


class _BenchOptions(NamedTuple):
    """All that a worker needs, even one that joins late."""

    id: str
    target: Target
    timing: Timing
    setup: Callable[[], object]
    is_thorough: bool


class ClusterBench:
    """A bench of Dask's workers, of the commonest kind of device. The trial of one that dies goes to another."""

    def __init__(
        self, client: Any, target: Target, timing: Timing, setup: Callable[[], object], is_thorough: bool = False
    ) -> None:
        self._dask = need("distributed", "cluster", "tuning on a cluster")
        if not isinstance(client, self._dask.Client):
            raise ArgumentError(
                f"client must be a distributed.Client, not {client!r}",
                fix="pass distributed.Client(address), or None to measure on this machine",
            )
        self._client, self._futures = client, list[Any]()
        self._options = _BenchOptions(uuid.uuid4().hex, target, replace(timing, builders=1), setup, is_thorough)
        try:
            client.wait_for_workers(1, timeout=_WAIT_FOR_WORKERS)
            answers = client.run(_describe, self._options, on_error="return")
        except (OSError, RuntimeError) as error:
            raise DeviceError(
                "the cluster has no worker to measure on", why=str(error), fix="start a worker, or leave out client="
            ) from None
        found = {address: x for address, x in answers.items() if isinstance(x, tuple)}
        if not found:
            why = str(next(iter(answers.values()), ""))
            raise DeviceError(f"no worker can run {target}", why=why, fix="install tex, and the device's driver, there")
        self.device: str = Counter(name for name, _ in found.values()).most_common(1)[0][0]
        alike = [address for address, (name, _) in found.items() if name == self.device]
        self.machine: Machine | None = found[alike[0]][1]
        self._only = alike if len(alike) < len(answers) else None
        if self._only:
            warn(f"{len(answers) - len(alike)} worker(s) are left out, as their device is not {self.device}")

    @property
    def batch(self) -> int:
        return max(8, 4 * len(self._only or self._client.nthreads()))

    def _submit(self, function: Callable[..., object], *args: object) -> Any:
        job = _Job(function, (self._options, self.device, *args))
        self._futures.append(self._client.submit(job, key=f"tex-trial-{uuid.uuid4().hex}", workers=self._only))
        return self._futures[-1]

    def measure(self, candidates: Iterable[PickledCandidate], to_beat: float) -> Iterator[tuple[int, Outcome]]:
        numbers = {self._submit(_measure, candidate, to_beat): n for n, candidate in enumerate(candidates)}
        for future in self._dask.as_completed(list(numbers), loop=self._client.loop):
            yield numbers[future], self._outcomes(future, 1)[0]
        self._futures.clear()

    def compare(self, candidates: Sequence[PickledCandidate]) -> list[Outcome]:
        return self._outcomes(self._submit(_compare, candidates), len(candidates))

    def _outcomes(self, future: Any, count: int) -> list[Outcome]:
        try:
            return future.result()  # type: ignore[no-any-return]
        except self._dask.KilledWorker:
            return [Outcome((), "run", "each worker that took it died")] * count
        except Exception as error:
            fix = "the finished trials are kept: search again to go on"
            raise DeviceError("the cluster failed", why=repr(error), fix=fix) from None

    def close(self) -> None:
        with suppress(Exception):  # the cluster may be gone
            self._client.cancel(self._futures)
            self._client.run(_close, self._options.id, on_error="ignore")


class _Job:
    """A call that hides its arguments, as Dask would take their tuples apart."""

    def __init__(self, function: Callable[..., object], args: tuple[object, ...]) -> None:
        self._function, self._args = function, args

    def __call__(self) -> object:
        return self._function(*self._args)


# The rest runs in the cluster's workers.

_benches: dict[str, LocalBench] = {}
_one_at_a_time = open_in_child(threading.Lock())  # a worker's threads would disturb each other's timings


def _bench(options: _BenchOptions, device: str = "") -> LocalBench:
    if options.id not in _benches:
        _benches[options.id] = LocalBench(*options[1:])
    if device and (own := _benches[options.id].device) != device:
        raise DeviceError(f"a worker with {own} joined a search on {device}", fix="use workers with one kind of device")
    return _benches[options.id]


def _describe(options: _BenchOptions) -> tuple[str, Machine | None]:
    return _bench(options).device, _bench(options).machine


def _measure(options: _BenchOptions, device: str, candidate: PickledCandidate, to_beat: float) -> list[Outcome]:
    with _one_at_a_time:
        return [outcome for _, outcome in _bench(options, device).measure([candidate], to_beat)]


def _compare(options: _BenchOptions, device: str, candidates: Sequence[PickledCandidate]) -> list[Outcome]:
    with _one_at_a_time:
        return _bench(options, device).compare(candidates)


def _close(search_id: str) -> None:
    if bench := _benches.pop(search_id, None):
        bench.close()
