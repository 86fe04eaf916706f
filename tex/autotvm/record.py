"""Logs, as pairs of what was measured and its result. tex writes its own format, and reads TVM's two as well."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from tex.autotvm.configs import ConfigEntity
from tex.autotvm.entities import BY_KIND
from tex.autotvm.workloads import Workload, args_to_workload, serialize_args, workload_key
from tex.errors import ArgumentError, TexError
from tex.runtime.files import AnyPath, as_path, read_text, write
from tex.target.target import Target
from tex.tune.best import best_record
from tex.tune.keys import target_key
from tex.tune.records import Record, as_record, read_records, seconds_of
from tex.tune.structure import Structure


class MeasureErrorNo(IntEnum):
    """The ways in which a trial fails, by TVM's numbers."""

    NO_ERROR = 0
    INSTANTIATION_ERROR = 1
    COMPILE_HOST = 2
    COMPILE_DEVICE = 3
    RUNTIME_DEVICE = 4
    WRONG_ANSWER = 5
    BUILD_TIMEOUT = 6
    RUN_TIMEOUT = 7
    UNKNOWN_ERROR = 8


FAILURES = ["", "invalid", "build", "build", "run", "wrong-result", "build-timeout", "run-timeout", "run"]  # by number


class LoggedTask(NamedTuple):
    """What a log tells of a task."""

    name: str
    args: tuple[Any, ...]
    device: str
    graph: str = ""  # the key of what its template declared
    structure: Structure | None = None  # if it is a kernel of a model

    @property
    def workload(self) -> Workload:
        return args_to_workload(self.args, self.name)


class MeasureInput(NamedTuple):
    """What a trial of a template measured.

    Args:
        target: the target that it was built for.
        task: the task, or what a log tells of it.
        config: the value of each knob.
    """

    target: Target
    task: Any
    config: ConfigEntity


class MeasureResult(NamedTuple):
    """The result of a trial.

    Args:
        costs: the seconds of a call in each repeat; or, after an error, its message.
        error_no: a `MeasureErrorNo`, which is 0 after no error.
        all_cost: the sum of the times.
        timestamp: when it ended, in seconds since 1970.
    """

    costs: tuple[Any, ...]  # seconds; or, after an error, its message
    error_no: int
    all_cost: float
    timestamp: float

    @property
    def seconds(self) -> float:
        return seconds_of(() if self.error_no else self.costs)


Pair = tuple[MeasureInput, MeasureResult]


def result_of(record: Record) -> MeasureResult:
    number = FAILURES.index(record.failure) if record.failure in FAILURES else MeasureErrorNo.UNKNOWN_ERROR
    return MeasureResult((record.message,) if number else record.times, int(number), sum(record.times), record.date)


def as_pair(record: Record) -> Pair:
    name, *args = serialize_args(record.notes["workload"])
    entities = {knob: BY_KIND[record.notes["kinds"][knob]](value) for knob, value in record.config.items()}
    config = ConfigEntity(record.notes.get("index", -1), None, entities)
    task = LoggedTask(name, tuple(args), record.device, record.notes.get("graph", ""), Structure.noted_in(record.notes))
    return MeasureInput(Target(record.target), task, config), result_of(record)


def from_pair(inp: MeasureInput, result: MeasureResult) -> Record:
    config, is_good, graph = inp.config, not result.error_no, getattr(inp.task, "graph", "")
    notes = {"workload": inp.task.workload, "kinds": {x: config[x].kind for x in config}, "index": int(config.index)}
    if structure := getattr(inp.task, "structure", None):
        notes |= structure.notes
    return Record(
        program=workload_key(inp.task.workload),
        target=target_key(Target(inp.target)),
        device=inp.task.device,
        config={name: config[name].plain for name in config},
        times=tuple(map(float, result.costs)) if is_good else (),
        failure=FAILURES[min(result.error_no, MeasureErrorNo.UNKNOWN_ERROR)],
        message="" if is_good else " ".join(map(str, result.costs)),
        date=result.timestamp,
        notes=notes | {"graph": graph} if graph else notes,
    )


def _as_record(line: Any) -> Record:
    try:
        record = _from_tvm(line) if isinstance(line, dict) and "format" not in line else as_record(line)
        if "workload" in record.notes:
            as_pair(record)
        return as_record(json.loads(record.as_line()))
    except TexError as error:
        raise ValueError(error.what) from None
    except (LookupError, TypeError, AttributeError):
        raise ValueError("it is not a record of a template") from None


def _from_tvm(line: dict[str, Any]) -> Record:
    """Convert a line of TVM's log, whose version 0.1 has short keys.

    Of a target, only the kind and the model matter.
    """
    if "i" in line:
        target, name, args, *_, short = line["i"]
        config, result = {"index": short["i"], "entity": short["e"]}, line["r"]
    else:
        (target, name, args, _), config, result = line["input"], line["config"], line["result"]
    kind, *options = target.split()
    target = Target(" ".join([kind, *(x for x in options if x.startswith("-model=") and x != "-model=unknown")]))
    inp = MeasureInput(target, LoggedTask(name, tuple(args), ""), ConfigEntity.from_json_dict(config))
    return from_pair(inp, MeasureResult(*result))


def encode(inp: MeasureInput, result: MeasureResult, protocol: str = "json") -> str:
    """Write a trial as one line of a log.

    Args:
        inp: what was measured.
        result: its result.
        protocol: "json". Pickles are refused.
    """
    check_protocol(protocol)
    return from_pair(inp, result).as_line()


def decode(row: str, protocol: str = "json") -> Pair:
    """Read a trial from one line of a log, in tex's format or in TVM's.

    Args:
        row: the line.
        protocol: "json". Pickles are refused.
    """
    check_protocol(protocol)
    try:
        return as_pair(_as_record(json.loads(row)))
    except (ValueError, KeyError) as error:
        raise ArgumentError(
            f"cannot read the record {row[:80]!r}",
            why=str(error),
            fix="pass one whole line of a tuning log",
            kind="bad-file",
        ) from None


def check_protocol(protocol: str) -> None:
    if protocol != "json":
        raise ArgumentError(
            f"logs are JSON, never {protocol}",
            why="loading a pickle runs code",
            fix="leave out protocol=",
            kind="not-supported",
        )


def load_from_file(filepath: AnyPath) -> Iterator[Pair]:
    """Read the trials of templates from a log, which may also hold those of automatic schedules.

    Args:
        filepath: the log.
    """
    return map(as_pair, template_records(filepath))


def template_records(path: AnyPath) -> list[Record]:
    return [x for x in read_records(path, _as_record) if "workload" in x.notes]


def oldest_first(records: Iterable[Record]) -> list[Record]:
    """Merge the records of several logs by their dates, which results that a user made may lack."""
    return sorted(records, key=lambda x: x.date or 0)


def load_from_buffer(file: Iterable[str]) -> Iterator[Pair]:
    """Read the trials of templates from lines of text.

    Args:
        file: an open log, or its lines.
    """
    return (decode(row) for row in file if row.strip() and not row.startswith("#"))


def pick_best(in_file: AnyPath, out_file: AnyPath) -> None:
    """Keep the best line of two logs for each program, target and device, as it was written.

    Args:
        in_file: a log to read.
        out_file: the log to write, whose own lines compete too. One that tex cannot read stays there.
    """
    source, target = as_path(in_file), as_path(out_file)
    read_records(source, _as_record)  # which reports what it skips
    kept, lines, by_key = [], {}, defaultdict(list)
    for path in dict.fromkeys([source, target] if target.exists() else [source]):
        for line in filter(str.strip, read_text(path, "surrogateescape").split("\n")):
            try:
                record = _as_record(json.loads(line))
                lines[id(record)] = line
                by_key[record.key].append(record)
            except (ValueError, RecursionError):
                if target.exists() and path.samefile(target):
                    kept.append(line)
    kept += [lines[id(best)] for own in by_key.values() if (best := best_record(oldest_first(own)))]
    write(target, "".join(f"{line}\n" for line in kept))
