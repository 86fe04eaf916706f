"""The records that a kernel is called with, from one call to the next: only the addresses and the floats change."""

from __future__ import annotations

import struct
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from tex.frontend.operators.graphs import SizedGraph
from tex.runtime.call.arguments import pack
from tex.runtime.devices.views import RECORD, View
from tex.tir.expr import Var

Scalars = Mapping[Var, float] | None  # in the place of a kernel's own


class Records:
    """Two fields for each argument: its address or its value, and the rest. Thousands must fit the CPU's cache."""

    __slots__ = "_fields", "_floats", "_pack", "_places", "gaps"

    def __init__(self, kernel: SizedGraph, views: Sequence[View]) -> None:
        """`views` are those of the inputs and the results."""
        count = len(kernel.inputs)
        given, rests = [*kernel.arguments(views[:count]), *views[count:]], dict[bytes, bytes]()
        self._fields: list[Any] = []
        for x in given:
            record = x.record() if isinstance(x, View) else pack([x], [])[0]
            value = (
                x if isinstance(x, float) else 0 if isinstance(x, View) else int.from_bytes(record[:8], sys.byteorder)
            )
            self._fields += value, rests.setdefault(rest := record[8:].rstrip(b"\0"), rest)
        self._pack, self._places, self.gaps = _packing(tuple(map(type, given)))
        variables = ((n, x) for n, x in enumerate(kernel.graph.inputs) if isinstance(x, Var))
        self._floats = tuple((2 * n, x) for n, x in variables if isinstance(given[n], float))

    def of(self, tensors: Sequence[Any], scalars: Scalars) -> bytes:
        fields = self._fields.copy()
        for n, place in self._places:  # since `zip` is slow to start
            fields[place] = tensors[n].data_ptr()
        if scalars:
            for place, var in self._floats:
                fields[place] = scalars[var]
        return self._pack(*fields)  # type: ignore[no-any-return]


@cache
def _packing(kinds: tuple[type, ...]) -> tuple[Any, list[tuple[int, int]], list[None]]:
    """Give what packs the fields, each tensor's number with its address's place, and a None for each scalar."""
    layout = "".join(f"{'d' if issubclass(x, float) else 'Q'}{RECORD.size - 8}s" for x in kinds)
    places = [2 * n for n, x in enumerate(kinds) if x is View]
    return struct.Struct(f"={layout}").pack, [*enumerate(places)], [None] * (len(kinds) - len(places))
