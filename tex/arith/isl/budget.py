"""Some questions would take isl for ever. Past its budget it raises, and the asker falls back to something safe."""

from __future__ import annotations

from typing import Any

_OPERATIONS = 200_000


def budgeted_context() -> Any:
    """For one question. A context must not be shared between threads."""
    import islpy

    context = islpy.Context()
    context.set_max_operations(_OPERATIONS)
    return context
