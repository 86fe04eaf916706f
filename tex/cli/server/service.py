"""What the server does, in whichever protocol it is asked."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tex.cli.listing import Listing, comment, completed_line, performance_line, saved_lines
from tex.cli.server import work
from tex.cli.server.jobs import Job, Jobs
from tex.cli.server.limits import ServerLimits
from tex.cli.server.pool import Pool
from tex.errors import ArgumentError, too_large
from tex.tune.committed import records_file
from tex.tune.records import Record


class Answer(NamedTuple):
    listing: Listing
    saved: Record | None
    job: Job | None

    @property
    def ending(self) -> str:
        """The comments that end the source.

        Clients poll until those say that tuning is complete, as it is after a failure too.
        """
        saved, job = self.saved, self.job
        if job is None or job.state == "done":
            return saved_lines(saved)
        unfinished = saved and replace(saved, notes=saved.notes | {"completed": False})
        lines = saved_lines(unfinished) or performance_line(-1, 0, job.steps)
        return lines if job.is_pending else f"{lines}{comment(f'Tuning failed: {job.error}')}\n{completed_line(0)}"


class Service:
    def __init__(self, backend: str, strategy: str, limits: ServerLimits) -> None:
        self.backend, self.limits = backend, limits
        self._pool, self.jobs = Pool(limits), Jobs(limits, strategy)

    async def kernel(self, text: str, backend: str) -> Answer:
        """Find an expression's best kernel. Its job is read first, so one that has ended comes with its last record."""
        job = self.jobs.latest.get(((await self._known(text, backend)).key, backend))
        job = job and replace(job)
        saved = (await self._known(text, backend)).saved
        listing = await self._pool.call(work.generate, text, backend, json.dumps(saved and saved.config))
        return Answer(listing, saved, job)

    async def tune(self, text: str, backend: str, steps: int) -> Job:
        if not 1 <= steps <= self.limits.steps:
            raise ArgumentError(
                f"the server tunes for 1 to {self.limits.steps} steps, not {steps}",
                fix=f"ask for {self.limits.steps} steps or fewer",
            )
        known = await self._known(text, backend)
        work.check_tensor_bytes(known.nbytes, self.limits.tuned_bytes, "tunes")
        await self.kernel(text, backend)  # whatever cannot be compiled is refused now
        return self.jobs.add(known.key, Job(text, backend, steps))

    async def _known(self, text: str, backend: str) -> work.Known:
        if len(text) > self.limits.request_bytes:
            raise too_large(f"the server reads up to {self.limits.request_bytes:,} characters", "use the command line")
        return await self._pool.call(work.look_up, text, backend, self.limits, version=_version_of_records())

    def close(self) -> None:
        self.jobs.close()
        self._pool.close()


def _version_of_records() -> tuple[int, int] | None:
    with suppress(OSError):
        status = records_file().stat()
        return status.st_size, status.st_mtime_ns
    return None
