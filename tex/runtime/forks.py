"""No GPU driver survives a fork: in the child it would fail, or wait for ever on threads that were left behind."""

from __future__ import annotations

import os

from tex.errors import DeviceError


class ForkGuard:
    """Made by the process that starts a driver."""

    def __init__(self, driver: str) -> None:
        self._driver, self._starter = driver, os.getpid()

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._starter

    def check(self, action: str) -> None:
        if os.getpid() != self._starter:
            raise DeviceError(
                f"cannot {action}",
                why=f"this process was forked from one that had started {self._driver}, which does not survive a fork",
                fix='start processes with multiprocessing.get_context("spawn")',
            )
