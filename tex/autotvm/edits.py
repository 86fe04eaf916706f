"""A template that is edited keeps its name, so a log may hold trials of what it no longer is.

Those of another graph say nothing of its speed, and those with another number of loops in a knob cannot be applied.
An edit that only adds knobs, or changes their candidates, outdates nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from tex.tune.records import Record

_Entry = TypeVar("_Entry")


def is_outdated(record: Record, newer: Record) -> bool:
    """What only one of them tells is taken to be the same: TVM's logs, for one, do not name the graph."""
    old, new = _outline(record), _outline(newer)
    return any(old[part] != new[part] for part in old.keys() & new.keys())


def without_outdated(entries: Sequence[tuple[Record, _Entry]]) -> list[tuple[Record, _Entry]]:
    """The latest trial of each workload on each device says what its template now is."""
    latest = {record.key: record for record in sorted((record for record, _ in entries), key=lambda x: x.date or 0)}
    return [(record, entry) for record, entry in entries if not is_outdated(record, latest[record.key])]


def _outline(record: Record) -> dict[str | None, object]:
    """The kind of each knob with its number of loops; and under None, the graph."""
    kinds, graph = record.notes.get("kinds", {}), record.notes.get("graph")
    outline: dict[str | None, object] = {None: graph} if graph else {}
    for name, kind in kinds.items():
        value = record.config.get(name)
        outline[name] = kind, len(value) if kind != "ot" and isinstance(value, list) else 0
    return outline
