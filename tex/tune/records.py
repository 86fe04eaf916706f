"""Tuning records, and the files of JSON Lines that hold them. docs/tuning.md describes the format."""

from __future__ import annotations

import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from tex.autoschedule.common.choices import Config
from tex.base.forks import forks_postponed
from tex.errors import ArgumentError, warn
from tex.runtime.files import AnyPath, as_path, as_text, read_text

if sys.platform != "win32":
    import fcntl

FORMAT = 1
_MOST_REPORTED = 5  # lines of one file


@dataclass(frozen=True)
class Record:
    """One trial: a config of a program, and how it fared on a device.

    Args:
        program: the program's name and a digest of it.
        target: the target, in its usual spelling.
        device: the hardware that ran it.
        config: the value of each knob.
        times: the seconds of a call, in each repeat.
        failure: empty, or "invalid", "build", "build-timeout", "run", "run-timeout" or "wrong-result".
        message: what went wrong.
        date: when it ended, in seconds since 1970.
        notes: what else its tuner keeps.
    """

    program: str
    target: str
    device: str
    config: Config
    times: tuple[float, ...] = ()  # the seconds of a call, in each repeat
    failure: str = ""  # "invalid", "build", "build-timeout", "run", "run-timeout" or "wrong-result"
    message: str = ""
    date: float = field(default_factory=time.time)
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        """The median of the times, which is infinite if the trial failed."""
        return seconds_of(() if self.failure else self.times)

    @property
    def key(self) -> tuple[str, str, str]:
        """The program, the target and the device, under which the record is filed."""
        return self.program, self.target, self.device

    @property
    def conditions(self) -> Any:
        """What the times hold for, such as the sizes that the program was timed at."""
        return self.notes.get("conditions")

    @property
    def is_emulated(self) -> bool:
        """Whether an emulator ran it. In format 1 only the device's key tells that, and keys never change."""
        return self.device.startswith(("CUDA emulator", "HIP emulator"))

    def as_line(self) -> str:
        """Write the record as one line of JSON."""
        return json.dumps({"format": FORMAT, **asdict(self)})


def seconds_of(times: Sequence[float]) -> float:
    """Reduce times to the median, by which every tuner ranks: a disturbance only ever makes a repeat longer."""
    return statistics.median(times) if times else math.inf


def as_record(line: Any) -> Record:
    """Read a record from one line's JSON, or raise a `ValueError` that says what is wrong with it."""
    if not isinstance(line, dict) or type(line.get("format")) is not int:
        raise ValueError("it is not a record of tex's")
    if line["format"] > FORMAT:
        raise ValueError(f"it has format {line['format']}, from a later version of tex")
    required = {"program": str, "target": str, "device": str, "config": dict, "times": list}
    optional = {"failure": str, "message": str, "date": int | float, "notes": dict}
    kinds: dict[str, Any] = required | {name: kind for name, kind in optional.items() if name in line}
    if wrong := [name for name, kind in kinds.items() if not isinstance(line.get(name), kind)]:
        raise ValueError(f"its {wrong[0]!r} is missing, or of the wrong type")
    if not all(type(x) in (int, float) and 0 <= x < 1e30 for x in line["times"]):
        raise ValueError("its times are not numbers of seconds")
    fields: dict[str, Any] = {name: tuple(line[name]) if name == "times" else line[name] for name in kinds}
    return Record(**fields)


def read_records(path: AnyPath, decode: Callable[[Any], Record] = as_record) -> list[Record]:
    """Read all records of a log.

    A line that is no record, such as one that a crash tore, is reported and skipped.

    Args:
        path: the log.
        decode: a function from a line's JSON to its record, which raises `ValueError` if there is none.
    """
    file, records, problems = as_path(path), [], []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if (line := line.strip().lstrip("\ufeff")) and not line.startswith("#"):
            try:
                records.append(decode(json.loads(line)))
            except (ValueError, RecursionError) as error:
                reason = "it is not whole JSON" if isinstance(error, json.JSONDecodeError) else error
                problems.append(f"\n  line {number}: {reason}")
    if problems:
        warn(f"skipped {len(problems)} line(s) of {file}{''.join(problems[:_MOST_REPORTED])}")
    return records


def append_records(path: AnyPath, records: Iterable[Record]) -> None:
    """Append to a log, as any number of processes may at once. What follows a torn line starts a line of its own."""
    file = as_path(path)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with forks_postponed(), open(file, "a+b") as log:  # a child would keep the lock
            if sys.platform != "win32":
                with suppress(OSError):  # a file system without locks still appends each write whole, if it is local
                    fcntl.flock(log, fcntl.LOCK_EX)
            log.seek(0)
            if not log.read(2).isascii():  # an editor has saved it in its own way, and records are ASCII
                log.seek(0)
                content = as_text(log.read(), "surrogateescape").encode(errors="surrogateescape")
                log.truncate(0)
                log.write(content)
            log.seek(max(log.seek(0, 2) - 1, 0))
            mending = b"" if log.read() in (b"", b"\n") else b"\n"  # of a torn line
            log.write(mending + "".join(f"{x.as_line()}\n" for x in records).encode())
    except OSError as error:
        raise ArgumentError(
            f"cannot write {file}",
            why=error.strerror or str(error),
            fix="choose a folder that exists, and that you may write to",
        ) from None
