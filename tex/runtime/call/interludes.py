"""What a timer does before each measurement."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

from tex.runtime.call.packed import get_global_func
from tex.runtime.call.timing import check_amounts, check_counts
from tex.runtime.devices.device import Device
from tex.runtime.ndarray import empty


@dataclass(frozen=True)
class Interlude:
    """The later parameters of `time_evaluator`, in their order."""

    limit_zero_time_iterations: int = 100
    cooldown_interval_ms: float = 0
    repeats_to_cooldown: int = 1
    cache_flush_bytes: int = 0
    f_preproc: str = ""

    def __post_init__(self) -> None:
        check_counts(repeats_to_cooldown=self.repeats_to_cooldown)
        check_amounts(cooldown_interval_ms=self.cooldown_interval_ms, cache_flush_bytes=self.cache_flush_bytes)
        if self.f_preproc:
            get_global_func(self.f_preproc)  # an unknown name is refused at once

    def on(self, device: Device, *args: object) -> Callable[[], None]:
        """Make the function to call before each measurement of one timing, whose arguments are `args`."""
        measured, size = itertools.count(), int(self.cache_flush_bytes)
        others = [empty(size, "uint8", device) for _ in range(2 if size else 0)]
        preprocess = get_global_func(self.f_preproc) if self.f_preproc else None

        def prepare() -> None:
            if next(measured) % self.repeats_to_cooldown == 0 and self.cooldown_interval_ms:
                time.sleep(self.cooldown_interval_ms / 1e3)
            if others:
                others[0].copyto(others[1])
                device.sync()
            if preprocess is not None:
                preprocess(*args)

        return prepare
