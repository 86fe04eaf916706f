"""A function that tests its indices or its assertions as it runs, and so needs a log with each call."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tex.dtype import as_dtype
from tex.runtime.call.function import CompiledFunction, EntryPoint
from tex.runtime.call.host_code import HostCode, LibraryImage
from tex.runtime.devices import faults
from tex.runtime.devices.backend import Backend, Log
from tex.runtime.devices.device import Device, cpu
from tex.runtime.devices.device_code import Launcher
from tex.runtime.devices.device_module import DeviceModule
from tex.runtime.devices.views import View, address_of, compact_strides
from tex.runtime.ndarray import NDArray


class CheckedFunction(CompiledFunction):
    """A function with logs for its faults. They are written only on a fault, so they are made once and used again."""

    def __init__(self, entry: EntryPoint, code: HostCode | LibraryImage, device_code: DeviceModule | None) -> None:
        super().__init__(entry, code, device_code)
        self._sites = faults.FaultSites(entry.name, entry.checked_reads, faults.log_dtype(entry.device))
        self._count = len(entry.parameters)
        self._zeros = np.zeros((len(entry.checked_reads), 2), self._sites.dtype).tobytes()
        self._spare: list[tuple[bytearray, NDArray]] = []  # on the CPU, where each running call has its own
        self._logs: dict[tuple[Backend, int | None], tuple[Log, bytes]] = {}  # by the thread that waits, if one does

    def run(self, args: Sequence[Any]) -> None:
        if len(args) != self._count:
            raise self._miscounted(len(args))
        if not self._on_cpu:
            self._run_on_device(args)
            return
        content, log = spare = self._take_log()
        CompiledFunction.run(self, (*args, log))
        if content != self._zeros:
            self._raise_from(content)
        self._spare.append(spare)

    def run_packed(self, records: bytes, args: Sequence[object], launcher: Launcher | None = None) -> None:
        if launcher is None:
            content, log = spare = self._take_log()
            super().run_packed(records + log._record, (*args, log))
            if content != self._zeros:
                self._raise_from(content)
            self._spare.append(spare)
        elif self.entry.waits:
            with faults.awaited():
                super().run_packed(records, args, launcher)
        else:
            super().run_packed(records, args, launcher)

    def _time_on_cpu(self, records: bytes, arrays: list[object], number: int) -> float:
        content, log = self._take_log()
        seconds = super()._time_on_cpu(records + log._record, [*arrays, log], number)
        self._raise_from(content)
        return seconds

    def _take_log(self) -> tuple[bytearray, NDArray]:
        try:
            return self._spare.pop()
        except IndexError:
            content = bytearray(self._zeros)
        return content, NDArray(self._view(address_of(np.frombuffer(content, "uint8")), cpu(), content))

    def _raise_from(self, content: bytearray) -> None:
        if (fault := self._sites.first_fault(content)) is not None:
            raise fault

    def _launch(self, launcher: Launcher, records: bytes, count: int) -> bool:
        is_captured = launcher.capture is not None
        key = launcher.backend, threading.get_ident() if faults.is_awaited() and not is_captured else None
        if key not in self._logs:
            log = launcher.backend.create_log(len(self._zeros))
            self._logs.setdefault(key, (log, self._view(log.handle, launcher.device, log).record()))
        log, record = self._logs[key]
        try:
            return super()._launch(launcher, records + record, count + 1)
        finally:
            faults.watch(log, self._sites, is_captured)

    def _view(self, address: int, device: Device, owner: object) -> View:
        dtype, shape = as_dtype(self._sites.dtype), (len(self._sites.sites), 2)
        return View(address, dtype, shape, compact_strides(shape, dtype.itemsize), device, False, owner)


class FunctionCode(NamedTuple):
    """A function that has been generated, and not yet compiled."""

    entry: EntryPoint
    host: HostCode
    device: DeviceModule | None

    def load(self, declared: Sequence[object] = ()) -> CompiledFunction:
        """Compile it, or find it in the cache. Other threads can run meanwhile."""
        function = (CheckedFunction if self.entry.checked_reads else CompiledFunction)(*self)
        function.declared = tuple(declared)
        return function
