"""The records that `tex.jit` and the kernels of models use."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Self

from tex.autoschedule.common.choices import Config
from tex.errors import ArgumentError, DeviceError
from tex.runtime.toolchain.system import user_folder
from tex.target.target import Target
from tex.te.tensor import Tensor
from tex.tune.best import best_record
from tex.tune.keys import device_key, program_key, target_key
from tex.tune.records import Record, append_records, read_records
from tex.tune.structure import Structure

_applied: ContextVar[tuple[AppliedRecords, ...]] = ContextVar("applied_records", default=())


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


class AppliedRecords:
    """A context in which the kernels of a model take their configs from `records`, before any that are committed."""

    def __init__(self, records: Sequence[Record] = ()) -> None:
        self.records = list(records)

    def __enter__(self) -> Self:
        _applied.set((*_applied.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _applied.set(_applied.get()[:-1])


def best_committed(outputs: Sequence[Tensor], target: Target) -> Record | None:
    """Find the best record of a program, with its very names."""
    return best_record(_committed(program_key(outputs), target)) if records_file().exists() else None


def kernel_config(outputs: Sequence[Tensor], constants: Collection[Tensor], target: Target) -> Config | None:
    """Find the best config for a kernel of a model, among the records of graphs with its structure."""
    if not _applied.get() and not records_file().exists():
        return None
    structure = Structure.of(outputs, constants)
    sources = [*(x.records for x in reversed(_applied.get())), _committed(structure.digest, target)]
    return next((config for x in sources if (config := structure.best_config(x, target)) is not None), None)


def _committed(key: str, target: Target) -> list[Record]:
    """List the records of a program or a structure for this machine's device, which is opened only if there are any."""
    try:
        status = (file := records_file()).stat()
    except OSError:
        return []
    records = _by_key(file, status.st_size, status.st_mtime_ns).get((key, target_key(target)), [])
    with suppress(DeviceError):
        device = records and device_key(target)
        return [x for x in records if x.device == device]
    return []


@lru_cache(1)
def _by_key(file: Path, *version: int) -> dict[tuple[str, str], list[Record]]:
    groups: dict[tuple[str, str], list[Record]] = {}
    for record in read_records(file):
        groups.setdefault((record.program, record.target), []).append(record)
        if structure := Structure.noted_in(record.notes):
            groups.setdefault((structure.digest, record.target), []).append(record)
    return groups
