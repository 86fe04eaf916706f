"""Tags: labels by which a schedule function recognises the operations that it is given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from tex.errors import ExpressionError

_current = ContextVar("tag", default="")


@contextmanager
def tag_scope(tag: str) -> Iterator[None]:
    """Tag each operation that is declared in a `with` block, or in a decorated function, and has no tag of its own."""
    token = _current.set(str(tag))
    try:
        yield
    finally:
        _current.reset(token)


def checked_labels(name: str, tag: object, attrs: object) -> tuple[str, Mapping[str, object] | None]:
    """The tag and the attrs of a new operation."""
    if not isinstance(attrs, Mapping | None):
        raise ExpressionError(f"the attrs of {name} must be a dict, not {attrs!r}")
    return str(tag or _current.get()), attrs
