"""What an operator's `explain` has found: a table of each pass's kernels, with its script folded away."""

from __future__ import annotations

from typing import Any

from tex.display.code import Code, highlighted
from tex.display.markup import escape, folded, frame, note, table


def explanation_html(explanation: Any) -> str:
    parts = [f"<b>{escape(explanation.title)}</b>", *map(note, explanation.remarks)]
    for own in explanation.passes:
        header, *rows = own.table
        parts += [f'<div style="margin-top:10px"><b>{escape(own.title)}</b></div>', table(header, rows)]
        parts += map(note, own.remarks)
        parts += [folded("its schedule", highlighted(Code(own.script, "python")))] if own.script else []
    return frame(*parts, *map(note, explanation.notes))
