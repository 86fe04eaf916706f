"""The notice that an operator gives, once, when a build keeps its caller waiting."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from tex.frontend.operators.calls import CallSpec, floats_in, with_floats

if TYPE_CHECKING:
    from tex.frontend.operators.graphs import OperatorGraph

PATIENCE = 1.0  # seconds

_NOTICE = """\
tex is building %s, %s. The build is cached, and this is said once for each operator.
  To silence it: logging.getLogger("tex").setLevel(logging.ERROR)"""


class Notices:
    """Those of one operator. Its last new call tells why the next needs a build."""

    def __init__(self, name: str) -> None:
        self.name, self.is_given, self.builds = name, False, 0
        self._last: CallSpec | None = None

    def note(self, call: CallSpec, graph: OperatorGraph) -> None:
        """Note a call that is unlike any before, and give its graph an occasion if that is new too."""
        last, self._last = self._last, call
        varies = any(n.variables for x in graph.tensors for n in x.shape)
        reason = "for its first call" if last is None else _what_changed(last, call, varies)
        graph.occasion = graph.occasion or Occasion(self, reason)

    def give(self, reason: str) -> None:
        if not self.is_given:
            self.is_given = True
            logging.getLogger("tex").warning(_NOTICE, self.name, reason)


def _what_changed(old: CallSpec, new: CallSpec, varies: bool) -> str:
    if len({repr(with_floats(x.forms, itertools.repeat(0.0))) for x in (old, new)}) > 1:
        return "because a constant argument has changed"
    if [x.dtype for x in old.specs] != [x.dtype for x in new.specs] or str(old.target) != str(new.target):
        return "for other dtypes, or another device"
    for before, now in ((x.shape, y.shape) for x, y in zip(old.specs, new.specs, strict=True) if x != y):
        outlook = "; this build serves other sizes too" if varies else ", and it needs a build for each"
        return f"because a size has changed, from {list(before)} to {list(now)}{outlook}"
    for was, value in (x for x in zip(floats_in(old.forms), floats_in(new.forms), strict=True) if x[0] != x[1]):
        return f"because a float has changed, from {was} to {value}, whose number the definition tests or pins"
    return "because a value that it captures has changed"


class Occasion(NamedTuple):
    """Why a graph was declared."""

    notices: Notices
    reason: str


@contextmanager
def noticed(occasion: Occasion | None) -> Iterator[None]:
    """Count the build inside, and give the notice if it is still running after a second."""
    if occasion is not None:
        occasion.notices.builds += 1
    if occasion is None or occasion.notices.is_given:
        yield
        return
    timer, start = threading.Timer(PATIENCE, occasion.notices.give, [occasion.reason]), time.monotonic()
    with suppress(RuntimeError):  # no thread starts while Python exits
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if timer.ident is not None:
            timer.join()
        if time.monotonic() - start >= PATIENCE:  # the timer's thread may not have had its turn
            occasion.notices.give(occasion.reason)
