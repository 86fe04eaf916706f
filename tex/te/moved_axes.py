"""The axes of an operation that a primitive has changed, which explain that when too many or too few are unpacked."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from tex.errors import ScheduleError
from tex.tir.axis import IterVar

_UNPACK, _UNPACK_WITH_STAR = dis.opmap.get("UNPACK_SEQUENCE"), dis.opmap.get("UNPACK_EX")


class Move(NamedTuple):
    """What a primitive did to an operation's axes, and where to find them now."""

    stage: str
    why: str
    fix: str


class MovedAxesError(ScheduleError, ValueError, IndexError):
    """A use of moved axes, which is also what Python raises for a wrong number of values to unpack, or a bad index."""


class MovedAxes(list[IterVar]):
    """A plain list, as in TVM, to `len`, `for` and `*`. Only the caller's opcode tells `a, b = axes` from those."""

    def __init__(self, axes: Iterable[IterVar], noun: str, move: Move) -> None:
        super().__init__(axes)
        self._noun, self._move = noun, move

    def __iter__(self) -> Iterator[IterVar]:
        if _misfits(sys._getframe(1), len(self)):
            raise self._explained()
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        try:
            return super().__getitem__(index)
        except IndexError:
            raise self._explained() from None

    def _explained(self) -> MovedAxesError:
        (stage, why, fix), names = self._move, ", ".join(x.name for x in super().__iter__())
        what = f"the {self._noun} of {stage} are now [{names}]" if self else f"{stage} has no {self._noun} any more"
        return MovedAxesError(what, why=why, fix=fix, kind="reduction-moved")


def _misfits(caller: FrameType, length: int) -> bool:
    """Tell whether a frame is unpacking into a wrong number of names. A call's result may hold more than these axes."""
    opcode, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
    if not (count != length if opcode == _UNPACK else opcode == _UNPACK_WITH_STAR and count > length):
        return False
    *_, source = (x for x in dis.get_instructions(caller.f_code) if x.offset < caller.f_lasti)
    return not source.opname.startswith("CALL")
