"""A function built with `checked=True`, whose code writes down each read that it found to be outside its tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tex.errors import ArgumentError, user_line
from tex.runtime.arguments import pack
from tex.runtime.devices import Device
from tex.runtime.function import Function
from tex.runtime.ndarray import NDArray, array

_ASSERTION = 2  # in the log; a subscript's fault is 1


class CheckedFunction(Function):
    """The code takes one more array, the log, with a row for each checked read: whether it faulted, and the index."""

    def _with_log(self, args: Sequence[object]) -> list[Any]:
        entry = self.entry
        if len(args) != len(entry.parameters):
            what = f"{len(entry.parameters)} argument(s) are needed, but {len(args)} were given"
            raise ArgumentError(what, at=user_line(), why=f"the function is {entry.signature}")
        given = (x.device for x in pack(args, entry.parameters)[1] if isinstance(x, NDArray))
        device = next((x for x in given if x.kind == entry.device), Device(entry.device, 0))
        return [*args, array(np.zeros((len(entry.checked_reads), 2), "int64"), device)]

    def _pack(self, args: Sequence[object]) -> tuple[bytes, list[object]]:
        return super()._pack(self._with_log(args))

    def run(self, args: Sequence[Any]) -> None:
        *_, log = everything = self._with_log(args)
        super().run(everything)
        for (what, span), (faulted, index) in zip(self.entry.checked_reads, log.numpy(), strict=True):
            if faulted == _ASSERTION:
                raise ArgumentError(what, at=span, why="the outputs are not to be used", kind="assertion-failed")
            if faulted:
                raise ArgumentError(
                    f"{what} {index}",
                    at=span,
                    why="the kernel went on without that element, so its outputs are not to be used",
                    fix="mend the indices, or guard the read with te.if_then_else",
                    kind="index-out-of-bounds",
                )
