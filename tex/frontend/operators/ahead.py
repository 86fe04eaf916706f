"""Kernels that are built ahead into a folder, for machines that have no compiler.

Each library there is named after a digest of its graph, so none can serve a definition that has changed. Which graph a
call gets depends on the calls before it. So the folder also lists the calls of the build, which an operator declares
again before its first.
"""

from __future__ import annotations

import json
import platform
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tex import __version__
from tex.dtype import as_dtype
from tex.errors import ArgumentError, ExpressionError, ToolchainError
from tex.frontend.operators.calls import TensorSpec
from tex.graph.compile import Options
from tex.runtime.call.library import INSTRUCTION_SETS
from tex.runtime.deploy.export import generated_code, write_library
from tex.runtime.deploy.load import load_module
from tex.runtime.files import AnyPath, as_path, read_text, write
from tex.runtime.module import Module
from tex.runtime.toolchain.manifest import bad_file
from tex.runtime.toolchain.system import system
from tex.target.target import Target
from tex.te.fingerprint import fingerprint

if TYPE_CHECKING:
    from tex.frontend.operators.graphs import OperatorGraph, SizedGraph

_FORMAT = 1
_CALLS = "calls.json"


class RecordedCall(NamedTuple):
    name: str
    specs: tuple[TensorSpec, ...]
    floats: tuple[float, ...]
    device: str
    digest: str | None  # of the graph that the definition declares for just these numbers


class Build:
    """What is written to a folder while a user's example calls run."""

    current: Build | None = None

    def __init__(self, folder: AnyPath, instruction_sets: Sequence[str] | None) -> None:
        self._folder, self._instruction_sets = as_path(folder), instruction_sets
        self.calls: list[RecordedCall] = []
        self._written: set[str] = set()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ArgumentError(
                f"cannot make the folder {folder}",
                why=str(error),
                fix="name one that you may write to",
                kind="bad-file",
            ) from None

    def add(self, name: str, build: Callable[[], Module]) -> None:
        if name not in self._written:
            functions, wanted = build().functions, self._instruction_sets
            if wanted is None and functions[0].entry.device == "cpu":
                wanted = INSTRUCTION_SETS if generated_code(functions[0]).instruction_set in INSTRUCTION_SETS else None
            write_library(self._folder / name, functions, wanted, None, (), {}, declarations="")
            self._written.add(name)

    def finish(self) -> None:
        calls = [
            x._asdict() | {"specs": [[y.shape, str(y.dtype)] for y in x.specs], "floats": [*map(float.hex, x.floats)]}
            for x in self.calls
        ]
        write(self._folder / _CALLS, json.dumps({"format": _FORMAT, "tex": __version__, "calls": calls}))


_folders: dict[Path, str] = {}  # each with the version of tex that built it
recorded_calls: list[RecordedCall] = []


def load_kernels(folder: AnyPath) -> None:
    """Let all operators use the kernels that `build_ahead` has written. They are code: load only what you would run.

    Args:
        folder: where they are.
    """
    if (folder := as_path(folder).resolve()) in _folders:
        return
    text = read_text(path := folder / _CALLS)
    try:
        if (content := json.loads(text))["format"] != _FORMAT:
            raise ValueError(f"it has the format {content['format']!r}, and this tex knows only {_FORMAT}")
        calls = [RecordedCall(**x) for x in content["calls"]]
        calls = [
            x._replace(
                specs=tuple(TensorSpec(tuple(map(int, shape)), as_dtype(dtype)) for shape, dtype in x.specs),
                floats=tuple(float.fromhex(y) for y in map(str, x.floats)),
            )
            for x in calls
        ]
        _folders[folder] = str(content["tex"])
    except (LookupError, TypeError, ValueError, ExpressionError) as error:
        raise bad_file(path, str(error), "write it again with build_ahead") from None
    recorded_calls.extend(calls)


def digest_of(graph: OperatorGraph, *others: object) -> str | None:
    found = fingerprint(graph.inputs, graph.outputs, graph.schedule, others, has_lines=False)
    return found and found.digest[:24]


def _file_name(graph: OperatorGraph, target: Target, options: Options) -> str | None:
    digest = digest_of(graph, str(target), options, __version__, sys.platform, platform.machine())
    return digest and digest + system().library_suffix


def found_or_built(graph: OperatorGraph, target: Target, options: Options, build: Callable[[], Module]) -> Module:
    if not _folders or Build.current or not (name := _file_name(graph, target, options)):
        return build()
    if path := next((x / name for x in _folders if (x / name).is_file()), None):
        if not isinstance(module := load_module(path), Module):
            raise bad_file(path, "it holds no function", "write it again with build_ahead")
        return module
    try:
        return build()
    except ToolchainError as error:
        if str(error.kind) != "missing-compiler":
            raise
        others = [f"{folder} is for tex {version}" for folder, version in _folders.items() if version != __version__]
        given = ", ".join(f"{x.dtype}{x.shape}" for x in graph.tensors)
        raise ToolchainError(
            f"{options.name} was not built ahead for {given}, and {error.what}",
            why="; ".join(others),
            fix=f"make such a call inside build_ahead too. Or {error.fix}",
            kind=error.kind,
        ) from None


def keep_for_any_use(kernel: SizedGraph, options: Options) -> None:
    """Build a call's graph for contiguous tensors, which serves all strides, and the same without what it saves."""
    for graph in kernel.graph, kernel.graph.without_saved:
        graph.module(kernel.target, options)


def keep_if_building(graph: OperatorGraph, target: Target, options: Options, build: Callable[[], Module]) -> None:
    if Build.current is not None:
        if target.kind.build or not (name := _file_name(graph, target, options)):
            what = f"{options.name} cannot be built ahead, as its schedule or its target holds a Python function"
            raise ArgumentError(what, fix="leave the schedule to tex, and use one of its targets", kind="not-supported")
        Build.current.add(name, build)
