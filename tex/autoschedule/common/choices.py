"""The decisions that a scheduler makes. Each is a knob, which a tuner may set to another of its options."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from tex.errors import ArgumentError, suggest

Config = dict[str, Any]  # a value for each knob, as JSON holds it
_Value = TypeVar("_Value")


class Knob(NamedTuple):
    value: Any
    options: Sequence[Any]  # the scheduler's own pick is the first


class Choices:
    """The knobs of one schedule. Which there are, and their options, may depend on earlier choices.

    Every config gives a schedule: a knob that it lacks, or sets to what is not on offer, takes the nearest option.
    A config may name a knob by its place, as `places_of` does.
    """

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self.wanted = dict(config or {})
        self.knobs: dict[str, Knob] = {}
        self._has_places = any("#" in str(name) for name in self.wanted)

    def choose(self, name: str, pick: _Value, others: Iterable[_Value]) -> _Value:
        options = list(dict.fromkeys([pick, *others]))
        place = places_of([*takewhile(name.__ne__, self.knobs), name])[-1] if self._has_places else name
        value: _Value = _nearest(self.wanted.get(name, self.wanted.get(place, pick)), options)
        if len(options) > 1:
            self.knobs[name] = Knob(value, options)
        return value

    def check_all_were_taken(self) -> None:
        """Refuse a knob that had no effect, which is a mistake in a config that a user wrote."""
        for name, wanted in self.wanted.items():
            if name not in self.knobs:
                fix = suggest(name, self.knobs) if self.knobs else "leave the config out"
                why = "a config belongs to one program and one kind of machine"
                raise ArgumentError(f"this schedule has no knob {name!r}", why=why, fix=fix, kind="unknown-name")
            if wanted != self.knobs[name].value:
                fix = f"use one of {json.dumps(self.knobs[name].options, ensure_ascii=False)}"
                raise ArgumentError(f"the knob {name!r} cannot be {wanted!r} here", fix=fix)


def places_of(knobs: Iterable[str]) -> list[str]:
    """Name knobs without their stages: "rows#2" is the second one that decides rows."""
    counts, places = Counter[str](), []
    for aspect in (name.rpartition(".")[2] for name in knobs):
        counts[aspect] += 1
        places.append(f"{aspect}#{counts[aspect]}")
    return places


def _nearest(wanted: Any, options: list[Any]) -> Any:
    if wanted in options:
        return options[options.index(wanted)]
    is_numeric = all(type(x) in (int, float) for x in (wanted, *options))
    return min(options, key=lambda x: abs(x - wanted)) if is_numeric else options[0]
