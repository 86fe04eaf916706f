"""What `profile` returns: the time of each step of a model, as a table, as CSV or as JSON."""

from __future__ import annotations

import csv
import io
import json
from dataclasses import dataclass
from typing import Any

_DURATION = "Duration (us)"


@dataclass(frozen=True, repr=False)
class Report:
    """The times of a model's steps.

    Args:
        calls: a row for each step, whose keys are the names of the columns.
        emulated: whether the emulator ran them, in which case they say nothing of a GPU.
    """

    calls: list[dict[str, Any]]
    emulated: bool = False

    def table(self, sort: bool = True, aggregate: bool = True, col_sums: bool = True) -> str:
        """Lay the times out as text.

        Args:
            sort: whether the slowest comes first.
            aggregate: whether the steps that call one function share a row, with the name of the first.
            col_sums: whether a last row has the totals.
        """
        groups: dict[object, list[dict[str, Any]]] = {}
        for place, call in enumerate(self.calls):
            groups.setdefault(call["Function"] if aggregate else place, []).append(call)
        rows = [calls[0] | _totals(calls) for calls in groups.values()]
        rows.sort(key=lambda row: -row[_DURATION] if sort else 0)
        columns = [name for name in self.calls[0] if name != "Function"]
        rows += [{"Name": "Total", **_totals(self.calls)}] if col_sums else []
        cells = [columns, *([_cell(row.get(name, "")) for name in columns] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        sides = ["<" if isinstance(self.calls[0][name], str) else ">" for name in columns]
        formats = [f"{side}{width}" for side, width in zip(sides, widths, strict=True)]
        lines = ("  ".join(map(format, row, formats)).rstrip() for row in cells)
        return "\n".join([*lines, *["(emulated on the CPU: this says nothing of a GPU)"] * self.emulated])

    def csv(self) -> str:
        """Write a line of headings, and a line for each step."""
        writer = csv.DictWriter(text := io.StringIO(), list(self.calls[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.calls)
        return text.getvalue()

    def json(self) -> str:
        """Write the `calls` as JSON."""
        return json.dumps({"calls": self.calls})

    def __repr__(self) -> str:
        return self.table()


def _totals(calls: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: sum(call[name] for call in calls) for name in (_DURATION, "Percent", "Count")}


def _cell(value: object) -> str:
    return f"{value:.2f}" if isinstance(value, float) else str(value)
