"""The pool of temporaries on a device that has one stream, and no pool of its own."""

from __future__ import annotations

import threading

from tex.base.forks import open_in_child
from tex.runtime.devices.backend import Backend, Scratch

_KEPT_BLOCKS = 16


class Workspace(Scratch):
    """A stream's temporaries. Its work runs in order, so a block can be handed out again as soon as it is released."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._lock = backend, open_in_child(threading.Lock())
        self._sizes: dict[int, int] = {}
        self._spare: list[int] = []

    def take(self, nbytes: int) -> int:
        with self._lock:
            if fitting := [handle for handle in self._spare if self._sizes[handle] >= nbytes]:
                self._spare.remove(handle := min(fitting, key=self._sizes.__getitem__))
                return handle
            self._trim(0)  # all are too small, and their memory may be needed
            self._sizes[handle := self._backend.allocate(nbytes)] = nbytes
            return handle

    def give_back(self, handle: int) -> None:
        with self._lock:
            self._spare.append(handle)
            self._trim(_KEPT_BLOCKS)

    def _trim(self, keep: int) -> None:
        while len(self._spare) > keep:
            del self._sizes[handle := self._spare.pop(0)]
            self._backend.free(handle)


_pools: dict[Backend, Workspace] = {}


def workspace(backend: Backend, stream: int) -> Scratch:
    return backend.scratch(stream) or _pools.get(backend) or _pools.setdefault(backend, Workspace(backend))
