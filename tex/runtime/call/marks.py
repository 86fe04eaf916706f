"""Listening to a function that says which stage it starts, as `passes/common/stage_marks.py` has it do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from tex.errors import ToolchainError

if TYPE_CHECKING:
    from tex.runtime.call.function import CompiledFunction

Listener = Callable[[str], object]  # of a stage's name, which is empty after the last

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def announce(stage: str) -> None:
    if (listener := _listener.get()) is not None:  # it may be another thread that listens
        listener(stage)


@contextmanager
def listening(function: CompiledFunction, listener: Listener) -> Iterator[None]:
    """Hear of the stages of this thread's calls of a function, if it has marks."""
    try:
        count = function.variable("tex_listeners", "int32_t *")
    except ToolchainError:
        count = [0]
    token = _listener.set(listener)
    count[0] += 1
    try:
        yield
    finally:
        count[0] -= 1
        _listener.reset(token)
