"""The notice that an operator gives when a build keeps its caller waiting, once for each reason."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from tex.frontend.operators.calls import CallSpec, floats_in, with_floats
from tex.frontend.operators.sizes import MULTIPLE, Dimension, sizes_of
from tex.tir.expr import Expr, Var

if TYPE_CHECKING:
    from tex.frontend.operators.graphs import OperatorGraph

PATIENCE = 1.0  # seconds

_ADVICE = """
  Builds are cached, and each reason is given once. To silence this: logging.getLogger("tex").setLevel(logging.ERROR)"""


class Notices:
    """Those of one operator. Its last new call tells why the next needs a build."""

    def __init__(self, name: str) -> None:
        self.name, self.builds = name, 0
        self.given: set[tuple[str, str]] = set()
        self._last: CallSpec | None = None
        self._varying: dict[Dimension, Expr] = {}  # the latest extent of each dimension that has been a variable

    def note(self, call: CallSpec, graph: OperatorGraph) -> None:
        """Note a call that is unlike any before, and give its graph an occasion if that is new too."""
        last, self._last = self._last, call
        varying = {(t, d): n for t, x in enumerate(graph.tensors) for d, n in enumerate(x.shape) if n.variables}
        if graph.occasion is None:
            reason = ("on its first call", "") if last is None else self._what_changed(last, call, graph, varying)
            graph.occasion = Occasion(self, *reason)
        self._varying |= varying

    def _what_changed(
        self, old: CallSpec, new: CallSpec, graph: OperatorGraph, varying: dict[Dimension, Expr]
    ) -> tuple[str, str]:
        """Give the reason for a build, and the values that show it."""
        if len({repr(with_floats(x.forms, itertools.repeat(0.0))) for x in (old, new)}) > 1:
            return "because a constant argument has changed", ""
        if [x.dtype for x in old.specs] != [x.dtype for x in new.specs] or str(old.target) != str(new.target):
            return "for other dtypes, or another device", ""
        for before, now in (x for x in zip(old.specs, new.specs, strict=True) if x[0] != x[1]):
            return self._why_sizes_need_it(old, new, graph, varying), f"from {list(before.shape)} to {list(now.shape)}"
        for was, value in (x for x in zip(floats_in(old.forms), floats_in(new.forms), strict=True) if x[0] != x[1]):
            return "because a float has changed, whose number the definition tests or pins", f"from {was} to {value}"
        return "because a value that it captures has changed", ""

    def _why_sizes_need_it(
        self, old: CallSpec, new: CallSpec, graph: OperatorGraph, varying: dict[Dimension, Expr]
    ) -> str:
        before, sizes = sizes_of(old.specs), sizes_of(new.specs)
        if before.keys() != sizes.keys():
            return "for another number of dimensions"
        if any(n < 2 and (n != before[x] or x in self._varying) for x, n in sizes.items()):
            return "because a size of 0 or 1 needs a build of its own"
        for t, d in (x for x in varying if x not in self._varying):
            return f"so that dimension {d} of {graph.tensors[t].name} can vary from now on"
        if any(isinstance(n, Var) and not isinstance(self._varying[x], Var) for x, n in varying.items()):
            return f"because a size is no longer a multiple of {MULTIPLE}"
        if varying:
            return "because its earlier builds do not suit these sizes"
        return "because a size has changed, and it needs a build for each"

    def give(self, occasion: Occasion) -> None:
        if occasion.key not in self.given:
            advice = "" if self.given else _ADVICE
            self.given.add(occasion.key)
            logging.getLogger("tex").warning("tex is building %s %s.%s", self.name, occasion, advice)


class Occasion(NamedTuple):
    """Why a graph was declared. One that is derived from a call's graph has a `purpose`, such as its gradient."""

    notices: Notices
    reason: str
    values: str
    purpose: str = ""

    @property
    def key(self) -> tuple[str, str]:
        return self.purpose, self.reason

    def __str__(self) -> str:
        return ", ".join(filter(None, self.key)) + (f" ({self.values})" if self.values else "")


@contextmanager
def noticed(occasion: Occasion | None) -> Iterator[None]:
    """Count the build inside, and give the notice if it is still running after a second."""
    if occasion is not None:
        occasion.notices.builds += 1
    if occasion is None or occasion.key in occasion.notices.given:
        yield
        return
    timer, start = threading.Timer(PATIENCE, occasion.notices.give, [occasion]), time.monotonic()
    with suppress(RuntimeError):  # no thread starts while Python exits
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if timer.ident is not None:
            timer.join()
        if time.monotonic() - start >= PATIENCE:  # the timer's thread may not have had its turn
            occasion.notices.give(occasion)
