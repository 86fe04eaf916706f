"""The commands that take an expression."""

from __future__ import annotations

from argparse import Namespace
from typing import Any, NamedTuple

from tqdm import tqdm

from tex.cli.console import Console
from tex.cli.listing import RULE, Listing, config_line, saved_lines
from tex.cli.settings import Settings
from tex.cli.standalone import make_listing
from tex.cli.timing import Measured, search_in_steps, time_config
from tex.errors import ArgumentError
from tex.runtime.files import as_path, write
from tex.tune.committed import best_committed, commit, records_file
from tex.tune.records import Record
from tex.tune.tasks import Task

_USUAL_STEPS = 200


class _Outcome(NamedTuple):
    listing: Listing
    saved: Record | None  # if the listing is of a saved kernel
    report: str = ""
    facts: dict[str, Any] | None = None

    @property
    def source(self) -> str:
        return self.listing.source + saved_lines(self.saved)

    def document(self) -> dict[str, Any]:
        return self.listing.document(saved_lines(self.saved)) | {"saved": self.saved is not None, **(self.facts or {})}

    def show(self, console: Console) -> None:
        """Print the source, a rule and the report. Clients keep what comes before the last rule."""
        closing_rule = f"{RULE}\n" if self.saved and self.report else ""
        console.result(self.source + closing_rule + self.report, self.document())


def source(flags: Namespace, console: Console) -> None:
    _chosen(Settings(flags)).show(console)


def run(flags: Namespace, console: Console) -> None:
    _timed(Settings(flags), console).show(console)


def tune(flags: Namespace, console: Console) -> None:
    _tuned(Settings(flags), console).show(console)


def run_or_tune(flags: Namespace, console: Console) -> None:
    settings = Settings(flags)
    (_tuned if settings.tunes else _timed)(settings, console).show(console)


def save(flags: Namespace, console: Console) -> None:
    settings, path = Settings(flags), as_path(flags.file)
    if not path.parent.is_dir():  # now, and not after a long search
        raise ArgumentError(
            f"cannot write {path}", why=f"there is no folder {path.parent}", fix="make that folder first"
        )
    measure = _tuned if settings.tunes else _timed if settings.commits else None
    outcome = measure(settings, console) if measure else _chosen(settings)
    write(path, outcome.source)
    console.result(f"[Saved] {path}\n{outcome.report}", outcome.document() | {"file": str(path)})


def _chosen(settings: Settings) -> _Outcome:
    """Take the kernel of the config, or else the saved one, or else the untuned one."""
    program, backend = settings.program, settings.backend
    if settings.config is not None:
        return _Outcome(make_listing(program, backend, settings.config, is_strict=True), None)
    saved = best_committed(program.outputs, backend.target)
    return _Outcome(make_listing(program, backend, saved.config if saved else None), saved)


def _timed(settings: Settings, console: Console) -> _Outcome:
    listing, saved, *_ = _chosen(settings)
    measured = time_config(_task(settings), listing.config or {}, settings.checks)
    if commits := settings.commits and saved is None:
        _commit(saved := measured.record, console)
    return _Outcome(listing, saved, str(measured), measured.document() | {"committed": commits})


def _tuned(settings: Settings, console: Console) -> _Outcome:
    task, steps = _task(settings), settings.steps if settings.has_steps else _USUAL_STEPS
    if not steps:
        raise ArgumentError("tuning takes at least one step", fix="give --step N, or use `tex run`")
    commits = settings.forces or (settings.commits and best_committed(task.outputs, task.target) is None)
    if settings.commits and not commits:
        console.note("a kernel is saved for this expression, and it stays; COMMIT=force or --force replaces it")

    def announce(best: Record) -> None:
        speed = Measured(best, task.operations, is_checked=False)
        with tqdm.external_write_mode():
            console.progress(f"{speed}, at step {best.notes['step']}\n[New Best] {config_line(best.config)}")

    result = search_in_steps(task, steps, settings.strategy, announce, log=settings.log, seed=settings.seed)
    if commits:
        _commit(result.best, console)
    measured, failed = (
        Measured(result.best, task.operations, is_checked=True),
        sum(bool(x.failure) for x in result.trials),
    )
    speedup = None if result.untuned.failure else result.speedup
    summary = f"{len(result.trials)} trials, {failed} failed"
    if speedup:
        summary += f"; {speedup:.2f} times as fast as untuned"
    report = f"{measured}\n[Search] {summary}\n[Best Config] {config_line(result.config)}"
    facts = {"committed": commits, "trials": len(result.trials), "failed": failed, "speedup": speedup}
    listing = make_listing(settings.program, settings.backend, result.config)
    return _Outcome(listing, result.best if commits else None, report, measured.document() | facts)


def _task(settings: Settings) -> Task:
    return Task(settings.program.inputs, settings.program.outputs, settings.backend.target)


def _commit(record: Record, console: Console) -> None:
    commit(record, force=True)
    console.note(f"committed to {records_file()}")
