"""The logs of searches, as pairs of what was measured and its result."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from tex.auto_scheduler.workloads import State
from tex.autotvm.record import MeasureResult, result_of
from tex.errors import ArgumentError, TexError, warn
from tex.runtime.files import AnyPath, as_path
from tex.target.target import Target
from tex.tune.best import best_record
from tex.tune.committed import AppliedRecords
from tex.tune.records import Record, as_record, read_records
from tex.tune.structure import Structure


class LoggedWorkload(NamedTuple):
    """What a log tells of a `SearchTask`."""

    workload_key: str
    target: Target


class MeasureInput(NamedTuple):
    """What a trial of an automatic schedule measured."""

    task: LoggedWorkload
    state: State


Pair = tuple[MeasureInput, MeasureResult]


@dataclass(frozen=True)
class RecordToFile:
    """A callback of a search, which appends each trial to a log.

    Args:
        filename: the log.
    """

    filename: AnyPath = "auto_scheduler_tuning.json"


def read_log(filename: AnyPath) -> list[Record]:
    """Read a log's records, but for TVM's own."""
    return _own_and_foreign(filename)[0]


def _own_and_foreign(filename: AnyPath) -> tuple[list[Record], list[Record]]:
    """Read tex's records, and TVM's. Those are lists of steps that only its scheduler can take, so they set no knob."""
    records = read_records(filename, lambda x: _from_tvm(x) if _is_tvms(x) else as_record(x))
    if foreign := [x for x in records if not x.program]:
        what = f"{filename} has {len(foreign)} record(s) of TVM's own search, which tex cannot replay"
        warn(f"{what}\n  fix: tune again")
    return [x for x in records if x.program], foreign


def _is_tvms(line: Any) -> bool:
    return isinstance(line, dict) and {"i", "r", "v"} <= line.keys()


def _from_tvm(line: dict[str, Any]) -> Record:
    match line:
        case {"i": [[str(key), str(target), *_], *_], "r": [[*times], error, *_]} if not error:
            with suppress(ValueError, TypeError, TexError):
                kind = str(Target(target.partition(" ")[0]))
                return Record("", kind, "", {}, tuple(map(float, times)), notes={"workload_key": key})
    return Record("", "c", "", {}, failure="run")


def as_pair(record: Record) -> Pair:
    task = LoggedWorkload(record.notes.get("workload_key", ""), Target(record.target))
    return MeasureInput(task, State(task.target, record.config, Structure.noted_in(record.notes))), result_of(record)


def load_records(filename: AnyPath) -> Iterator[Pair]:
    """Read each trial of a log, as a pair of what was measured and its result.

    Args:
        filename: the log.
    """
    return map(as_pair, read_log(filename))


def load_best_record(
    filename: AnyPath,
    workload_key: str | None = None,
    target: Target | str | None = None,
    include_compatible: bool = False,
) -> Pair | tuple[None, None]:
    """Find the best trial in a log, or `(None, None)`.

    A workload that was edited keeps its key, so only the trials of the graph that it last had count. If there are
    only TVM's own, the state is the untuned one, beside the times that TVM had.

    Args:
        filename: the log.
        workload_key: the workload to look for; by default any.
        target: a target of the kind of device to look for; by default any.
        include_compatible: accepted as in TVM, with no effect.
    """
    records, foreign = _own_and_foreign(filename)
    graphs = {x.notes["workload_key"]: x.program for x in records if "workload_key" in x.notes}
    current = (x for x in records if x.program == graphs.get(x.notes.get("workload_key"), x.program))
    wanted = (x for x in current if workload_key in (None, x.notes.get("workload_key", "")))
    target = None if target is None else Target(target)
    if (best := best_record(wanted, target)) is None:
        its = [x for x in foreign if x.notes.get("workload_key") == workload_key]
        best = best_record(its or foreign, target)
    return (None, None) if best is None else as_pair(best)


@dataclass(frozen=True)
class RecordReader:
    """The trials of a log, to iterate over.

    Args:
        filename: the log.
    """

    filename: AnyPath = "auto_scheduler_tuning.json"

    def __iter__(self) -> Iterator[Pair]:
        return load_records(self.filename)

    def read_lines(
        self, max_lines: int | None = None, skip_lines: int = 0
    ) -> tuple[list[MeasureInput], list[MeasureResult]]:
        """Read the inputs and the results of trials, as two lists.

        Args:
            max_lines: the most trials to read.
            skip_lines: how many to pass over first.
        """
        pairs = list(self)[skip_lines:][:max_lines]
        return [inp for inp, _ in pairs], [result for _, result in pairs]


class ApplyHistoryBest(AppliedRecords):
    """A context in which `relay.build` gives each kernel its best config in some logs.

    Args:
        records: a log's path, pairs from `load_records`, a list of any of these, or None.
        n_lines: the most trials to take from each log.
        include_compatible: accepted as in TVM, with no effect.
    """

    def __init__(self, records: Any, n_lines: int | None = None, include_compatible: bool = False) -> None:
        super().__init__()
        self.load(records, n_lines)

    def load(self, records: Any, n_lines: int | None = None) -> None:
        """Take more records into account.

        Args:
            records: the same kinds as the constructor takes.
            n_lines: the most trials to take from each log.
        """
        match records:
            case str() | os.PathLike() if not as_path(records).exists():  # as in TVM, whose scripts may skip tuning
                warn(f"there is no log {records}, so the kernels are untuned\n  fix: tune first, or mend the path")
            case str() | os.PathLike():
                self.records += read_log(records)[:n_lines]
            case MeasureInput(task, state), MeasureResult() as result:
                if not result.error_no and state.structure:
                    found = task.workload_key, str(task.target), "", state.config, result.costs
                    self.records.append(Record(*found, notes=state.structure.notes))
            case Iterable():
                for part in records:
                    self.load(part, n_lines)
            case _ if records is not None:
                raise ArgumentError(
                    f"expected a log's path or its records, not {records!r}",
                    fix="pass a path, or what auto_scheduler.load_records gives",
                )
