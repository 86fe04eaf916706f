"""A digest that two programs share only if they are the same, in this process or in any other.

It follows every field of every object, so that a new primitive or kind of operation is covered without a word here.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from tex.errors import Span
from tex.te.tensor import Operation
from tex.tir.node import Node

_PLAIN = str, int, float, type(None), Enum


class Fingerprint(NamedTuple):
    digest: str
    lines: list[Span]  # of the user's program. They count by their places in this list, so a program may move.
    objects: list[object]


class _Foreign(Exception):
    """An object that is not tex's, such as a function, may hold more than its fields show."""


def fingerprint(*things: object, has_lines: bool = True) -> Fingerprint | None:
    """Describe tensors, schedules and plain values. There is no fingerprint of what holds anything else.

    Unless it `has_lines`, it is the same for programs whose messages would quote other lines.
    """
    objects: list[Any] = []
    numbers: dict[int, str] = {}
    lines: dict[Span, int] = {}

    def words(value: Any) -> str:
        if id(value) in numbers:
            return numbers[id(value)]
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, Span):
            return f"@{lines.setdefault(value, len(lines))}" if has_lines else "@"
        if isinstance(value, tuple | list | dict):
            parts = value.items() if isinstance(value, dict) else value
            return f"{type(value).__name__}({' '.join(map(words, parts))})"
        if not type(value).__module__.startswith("tex.") or not hasattr(value, "__dict__"):
            raise _Foreign
        numbers[id(value)] = f"#{len(objects)}"
        objects.append(value)
        return numbers[id(value)]

    try:
        text = [words(things)]
        for x in objects:  # which grows meanwhile, so that depth costs no recursion
            text.append(f"{type(x).__qualname__} {' '.join(map(words, _fields(x, has_lines)))}")
    except _Foreign:
        return None
    return Fingerprint(hashlib.sha256("\n".join(text).encode()).hexdigest(), list(lines), objects)


def identity(*things: object) -> object:
    """A key that is equal only for the same program."""
    return found.digest if (found := fingerprint(*things)) else object()


def _fields(x: object, has_lines: bool) -> list[object]:
    if isinstance(x, Node):
        # An assertion's line is in its code.
        return [(y, str(y)) if has_lines and isinstance(y, Span) else y for y in x.fields()]
    return [part for field in fields_of(x).items() for part in field]


def fields_of(x: object) -> dict[str, Any]:
    """Give what the compiler reads of an object that is no node."""
    fields = {name: y for name, y in vars(x).items() if not isinstance(getattr(type(x), name, None), cached_property)}
    if isinstance(x, Operation):
        fields.pop("move", None)  # any schedule of it may leave that note, for a message
        fields["attrs"] = _plain_attributes({**x.attrs, "import_c": x.imported_code})
    return fields


def _plain_attributes(attrs: Mapping[str, object]) -> dict[str, object]:
    """The compiler reads no others. They are for whoever declared the operation, such as the rule for its gradient."""

    def is_plain(value: object) -> bool:
        return all(map(is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, _PLAIN)

    return {name: value for name, value in attrs.items() if is_plain(value)}
