"""Generated code in the disk cache, so that a program that was built before is not scheduled and lowered again."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tex.base import cpuinfo
from tex.driver.generate import kernel_editor, processor_of
from tex.errors import user_line, warnings_given
from tex.runtime.call.checked import FunctionCode
from tex.runtime.call.function import EntryPoint
from tex.runtime.call.host_code import HostCode, HostSource, Prototype
from tex.runtime.devices.device_module import DeviceModule
from tex.runtime.toolchain.cache import cached
from tex.target.target import Target
from tex.te.fingerprint import fingerprint
from tex.tir.api.rules import settings_now, users_rules
from tex.tir.transform import PassContext

T = TypeVar("T")


class SourceCache:
    """The cache of what is made of one program for one target. `things` are all else that it may depend on.

    Nothing is kept of a build that runs the user's own passes or rules, or that warns.
    """

    def __init__(self, target: Target, *things: object) -> None:
        host = processor_of(target)
        settings = str(target), target.kind.lineage, str(host), host.instruction_set, PassContext.current()
        self.fingerprint = None if _is_customized(target) else fingerprint(user_line(), settings, *things)

    def value(self, part: str, make: Callable[[], T], describe: Callable[[T], Any], restore: Callable[[Any], T]) -> T:
        """Restore a value from the cache, or make it and store its description as JSON, unless that is None."""
        if self.fingerprint is None:
            return make()
        made: list[T] = []

        def write(path: Path) -> None:
            before = warnings_given()
            made.append(make())
            path.write_text(json.dumps(describe(made[0]) if warnings_given() == before else None))

        entry = cached([part, self.fingerprint.digest, cpuinfo.fingerprint(), compiler_version()], ".json", write)
        if made:
            return made[0]
        return make() if (description := json.loads(entry.read_text())) is None else restore(description)

    def function(self, part: str, build: Callable[[], FunctionCode]) -> FunctionCode:
        """Restore or generate code. What is restored is generated after all for a report, or for another processor."""
        settings = settings_now()
        built = cache(lambda: settings.copy().run(build))
        return self.value(part, build, self._description, lambda found: self._restored(found, built))

    def _description(self, function: FunctionCode) -> dict[str, Any] | None:
        """Describe a function as JSON. The lines that its messages quote may move, so each is stored as its place."""
        assert self.fingerprint is not None
        lines, code, kernels = self.fingerprint.lines, function.host, function.device
        if code.imports or any(line not in lines for _, line in function.entry.checked_reads):
            return None  # an import may have been read from a file
        sites = [(what, lines.index(line)) for what, line in function.entry.checked_reads]
        advice = [(start, fix, lines.index(at) if at in lines else None) for start, fix, at in function.entry.advice]
        return {
            "entry": function.entry._replace(checked_reads=(), advice=()),
            "advice": advice,
            "sites": sites,
            "code": vars(code) | {"regenerate": None},
            "kernels": kernels and kernels.description(with_ptx=False),
        }

    def _restored(self, found: dict[str, Any], built: Callable[[], Any]) -> FunctionCode:
        assert self.fingerprint is not None
        lines = self.fingerprint.lines
        sites = tuple((what, lines[place]) for what, place in found["sites"])
        advice = tuple((start, fix, None if place is None else lines[place]) for start, fix, place in found["advice"])
        entry = EntryPoint(*_frozen(found["entry"]))._replace(checked_reads=sites, advice=advice)
        code = {name: _frozen(value) for name, value in found["code"].items()}
        code |= {"sections": HostSource(*code["sections"]), "prototype": Prototype(*code["prototype"])}
        code["regenerate"] = lambda instruction_set: built().host.regenerate(instruction_set)
        if kernels := found["kernels"] and DeviceModule.from_description(found["kernels"]):
            kernels.reporter = lambda arch, sizes: built().device.reporter(arch, sizes)
        return FunctionCode(entry, HostCode(**code), kernels)


def _is_customized(target: Target) -> bool:
    return bool(users_rules() or target.kind.passes or target.kind.build or kernel_editor(target))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


@cache
def compiler_version() -> str:
    """Make a text that changes with any source file of tex."""
    return " ".join(sorted(_stamps(os.path.dirname(os.path.dirname(__file__)))))


def _stamps(folder: str) -> Iterator[str]:
    for entry in os.scandir(folder):
        if entry.name.endswith((".py", ".h")):
            yield f"{entry.name} {entry.stat().st_size} {entry.stat().st_mtime_ns}"
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _stamps(entry.path)
