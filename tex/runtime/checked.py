"""A module built with `checked=True`, whose code writes down each read that it found to be outside its tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tex.errors import ArgumentError, Span, user_line
from tex.imports import Import
from tex.runtime.arguments import pack
from tex.runtime.device_code import DeviceModule
from tex.runtime.devices import Device
from tex.runtime.module import EntryPoint, Module
from tex.runtime.ndarray import NDArray, array


class CheckedModule(Module):
    """The code takes one more array, the log, with a row for each of `sites`: whether it faulted, and the index."""

    def __init__(
        self,
        entry: EntryPoint,
        source: str,
        flags: Sequence[str],
        device_code: DeviceModule | None,
        imports: Sequence[Import],
        sites: Sequence[tuple[str, Span]],
    ) -> None:
        super().__init__(entry, source, flags, device_code, imports)
        self._sites = sites

    def _with_log(self, args: Sequence[object]) -> list[Any]:
        if len(args) != len(self._point.parameters):
            what = f"{len(self._point.parameters)} argument(s) are needed, but {len(args)} were given"
            raise ArgumentError(what, at=user_line(), why=f"the function is {self._point.signature}")
        kind = self._device_code.type_key if self._device_code else "cpu"
        given = (x.device for x in pack(args, self._point.parameters)[1] if isinstance(x, NDArray))
        device = next((x for x in given if x.kind == kind), Device(kind, 0))
        return [*args, array(np.zeros((len(self._sites), 2), "int64"), device)]

    def _pack(self, args: Sequence[object]) -> tuple[bytes, list[object]]:
        return pack(self._with_log(args), self._point.parameters)

    def __call__(self, *args: Any) -> None:
        *_, log = everything = self._with_log(args)
        super().__call__(*everything)
        for (what, span), (faulted, index) in zip(self._sites, log.numpy(), strict=True):
            if faulted:
                raise ArgumentError(
                    f"{what} {index}",
                    at=span,
                    why="the kernel went on with 0 for that element, so its outputs are not to be used",
                    fix="mend the indices, or guard the read with te.if_then_else",
                    kind="index-out-of-bounds",
                )

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckedModule, (*super().__reduce__()[1], self._sites)
