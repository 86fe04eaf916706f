"""Modules from the files that `export_library` and `save` wrote. This needs nothing of the compiler."""

from __future__ import annotations

import io
import os
import platform
import tarfile
from pathlib import Path
from typing import Any

from tex.base.forks import temporary_folder
from tex.errors import Span, TargetError, ToolchainError, suggest
from tex.runtime.call.checked import CheckedFunction
from tex.runtime.call.function import CompiledFunction, EntryPoint
from tex.runtime.call.host_code import LibraryImage
from tex.runtime.call.library import INSTRUCTION_SETS, native, offer_runtime, runtime_source
from tex.runtime.deploy.graph_json import from_json
from tex.runtime.deploy.model import Model
from tex.runtime.deploy.model_export import find_weights
from tex.runtime.devices.device_module import DeviceModule
from tex.runtime.files import AnyPath, as_path, read, write
from tex.runtime.module import Module
from tex.runtime.ndarray import array
from tex.runtime.toolchain.binaries import is_archive, is_for_another_system, is_object, is_truncated
from tex.runtime.toolchain.checksums import VERSION, check_whole
from tex.runtime.toolchain.linking import link_files
from tex.runtime.toolchain.manifest import bad_file, digest, reading, unseal
from tex.runtime.toolchain.system import check_runs_code, system

# The digests of released runtimes. Where there is no compiler they can stand in for this one, though Python then
# launches the kernels, and Ctrl-C may not end them.
_EARLIER = {
    "652d103fe655df07e46fbc8f2f6fa784e2033e290db84c5996031121cb278308",
    "e741fbf73bec5c14e57b309e18b0a7e2a40a7595b83588a357b51860bf443dec",
    "e018e8a4ae3676a37cf0356a6575515d3eed27c5133d9103516eb96584d6b38a",
}


def load_module(path: AnyPath, fmt: str = "") -> Module | Model | DeviceModule:
    """Load an exported `Module` or `Model`, or saved kernels for `import_module`.

    A library is code: load only those that you would run.

    Args:
        path: a library, an object, a .tar, or a file of kernels.
        fmt: accepted as in TVM. The content tells the format.
    """
    content = read(path := as_path(path))
    if is_truncated(content):
        raise bad_file(path, "its end is missing")
    descriptions = unseal(content, path)
    with reading(path):
        models, descriptions = [x for x in descriptions if "model" in x], [x for x in descriptions if "model" not in x]
        if "functions" not in descriptions[-1]:
            if b"\0" in content:  # source may be edited, so it has no checksum
                raise bad_file(path, "it is damaged")
            return DeviceModule.from_file(content, descriptions[-1], path)
        weights = find_weights(content, models[0], path) if models else None
        check_whole(content, path, has_line=any(x.get("checksum") == VERSION for x in descriptions))
        check_runs_code()
        if is_for_another_system(content):
            raise bad_file(path, "it is for another operating system", "export it on this machine")
        if machine := next((x["machine"] for x in descriptions if x["machine"] != platform.machine()), None):
            raise bad_file(path, f"it is for {machine}, and this is {platform.machine()}", "export it on this machine")
        image = LibraryImage(_as_library(content, path), any(x.get("takes_locks") for x in descriptions))
        if (runtimes := {x["runtime"] for x in descriptions}) == {digest(runtime_source())} or runtimes <= _EARLIER:
            offer_runtime(image.content)
        functions = [function for description in descriptions for function in description["functions"]]
        for function in functions:
            _check_processor(function["instruction_sets"], path)
        try:
            image.load()
        except ToolchainError as error:
            raise bad_file(path, error.why or error.what) from None
        module = Module(_function(function, image) for function in functions)
        return module if weights is None else Model(from_json(models[0]["model"]), module, array(weights))


def _as_library(content: bytes, path: Path) -> bytes:
    if is_archive(content):
        members = _members(content, path)
        for _, member in members:
            check_whole(member, path)
    elif is_object(content):
        members = [(".o", content)]
    else:
        return content
    with temporary_folder() as folder:
        files = {Path(folder, f"{number}{suffix}"): member for number, (suffix, member) in enumerate(members)}
        for file, member in files.items():
            write(file, member)
        link_files(library := folder / f"library{system().library_suffix}", list(files), is_shared=True)
        return read(library)


def _members(content: bytes, path: Path) -> list[tuple[str, bytes]]:
    """List what there is to link in an archive. Of its names, only the suffixes are used."""
    try:
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
            files = [(Path(x.name).suffix, archive.extractfile(x)) for x in archive if x.isfile()]
            return [(suffix, file.read()) for suffix, file in files if file and suffix != ".h"]
    except tarfile.TarError as error:
        raise bad_file(path, f"it is damaged ({error})") from None


def _check_processor(instruction_sets: list[str], path: Path) -> None:
    if (limit := os.environ.get("TEX_INSTRUCTION_SET")) and limit not in INSTRUCTION_SETS:
        fix = suggest(limit.lower(), INSTRUCTION_SETS)
        raise TargetError(f"TEX_INSTRUCTION_SET cannot be {limit!r}", fix=fix, kind="unknown-name")
    oldest, level = instruction_sets[0], native().tex_processor_level()
    if oldest in INSTRUCTION_SETS[level + 1 :]:
        raise TargetError(
            f"{path} needs a processor with {oldest}, and this one has only {INSTRUCTION_SETS[level]}",
            fix=f"export it with instruction_sets={[INSTRUCTION_SETS[level], *instruction_sets]}",
        )


def _function(description: dict[str, Any], image: LibraryImage) -> CompiledFunction:
    entry, kernels = EntryPoint(**description["entry"]), description["device_code"]
    reads = tuple((what, Span(*span)) for what, span in entry.checked_reads)
    advice = tuple((start, fix, at and Span(*at)) for start, fix, at in entry.advice)
    entry = entry._replace(
        parameters=tuple(entry.parameters), checked_reads=reads, packed_calls=tuple(entry.packed_calls), advice=advice
    )
    return (CheckedFunction if reads else CompiledFunction)(
        entry, image, kernels and DeviceModule.from_description(kernels)
    )
