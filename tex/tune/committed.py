"""The records that `tex.jit` uses."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from tex.errors import ArgumentError, DeviceError
from tex.runtime.toolchain.system import user_folder
from tex.target.target import Target
from tex.te.tensor import Tensor
from tex.tune.best import best_record
from tex.tune.keys import device_key, program_key, target_key
from tex.tune.records import Record, append_records, read_records


def records_file() -> Path:
    """Locate the committed records: `TEX_RECORDS`, or the data folder, as they are too slow to remake for a cache."""
    usual = user_folder("data") / "records.jsonl"
    return Path(os.environ.get("TEX_RECORDS") or usual).expanduser().absolute()


def commit(record: Record, force: bool = False) -> None:
    """Keep a record for `tex.jit`. With `force`, it sets aside all earlier ones of its program, target and device."""
    if record.seconds == math.inf:
        raise ArgumentError(
            "a trial that failed cannot be committed", why=record.message, fix="commit the search's best trial"
        )
    append_records(records_file(), [replace(record, notes=record.notes | {"forced": True}) if force else record])


def best_committed(outputs: Sequence[Tensor], target: Target) -> Record | None:
    """Find the best record for this machine's device, which is opened only if the program has any record."""
    try:
        status = (file := records_file()).stat()
    except OSError:
        return None
    records = _by_program(file, status.st_size, status.st_mtime_ns).get((program_key(outputs), target_key(target)), [])
    with suppress(DeviceError):
        device = records and device_key(target)
        return best_record(x for x in records if x.device == device)
    return None


@lru_cache(1)
def _by_program(file: Path, *version: int) -> dict[tuple[str, str], list[Record]]:
    groups: dict[tuple[str, str], list[Record]] = {}
    for record in read_records(file):
        groups.setdefault((record.program, record.target), []).append(record)
    return groups
