"""How a record reaches a kernel of a model, whose tensors have other names than those that were tuned.

A record's notes say what its graph is without its names, and list those apart. Its config is then translated.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tex.autoschedule.common.choices import Config, places_of
from tex.target.target import Target
from tex.te.tensor import Tensor
from tex.tune.best import best_record
from tex.tune.keys import digest, graph_lines
from tex.tune.records import Record


class Structure(NamedTuple):
    """A graph, taken apart into what it computes and what its parts are called."""

    digest: str
    names: list[str]  # of its tensors and its axes, in the order in which they first appear
    constants: list[int]  # the places among those of the inputs that never change

    @staticmethod
    def of(outputs: Sequence[Tensor], constants: Collection[Tensor] = ()) -> Structure:
        places: dict[Any, int] = {}
        lines = graph_lines(outputs, lambda x: f"%{places.setdefault(x, len(places))}")
        return Structure(digest(*lines), [x.name for x in places], sorted(places[x] for x in constants if x in places))

    @staticmethod
    def noted_in(notes: Mapping[str, Any]) -> Structure | None:
        match notes.get("structure"):
            case str(key), [*names], [*constants] if all(isinstance(x, str) for x in names):
                return Structure(key, names, constants)
        return None

    @property
    def notes(self) -> dict[str, Any]:
        return {"structure": list(self)}

    def best_config(self, records: Iterable[Record], target: Target) -> Config | None:
        """Find the best config for this graph. Trials that had the same constants go before all others."""
        noted = ((x, Structure.noted_in(x.notes)) for x in records)
        alike = [(x, its) for x, its in noted if its and its.digest == self.digest]
        alike = [(x, its) for x, its in alike if its.constants == self.constants] or alike
        best = best_record((replace(x, program=self.digest) for x, _ in alike), target)
        if best is None or (its := Structure.noted_in(best.notes)) is None or len(its.names) != len(self.names):
            return None
        return best.config if its.names == self.names else _translated(best.config, its.names, self.names)


def _translated(config: Config, old: Sequence[str], new: Sequence[str]) -> Config:
    """Name each knob by its place, and rename the tensors and the axes that its value lists.

    A knob is left to the scheduler if its value has a name that several parts of the old graph shared.
    """
    meanings: dict[str, set[str]] = {}
    for before, after in zip(old, new, strict=True):
        meanings.setdefault(before, set()).add(after)
    name = re.compile(rf"(?<!\S)(?:{'|'.join(map(re.escape, sorted(meanings, key=len, reverse=True)))})(?![^\s.])")
    return {
        place: name.sub(lambda found: min(meanings[found[0]]), value) if isinstance(value, str) else value
        for place, value in zip(places_of(config), config.values(), strict=True)
        if not isinstance(value, str) or all(len(meanings[x]) == 1 for x in name.findall(value))
    }
