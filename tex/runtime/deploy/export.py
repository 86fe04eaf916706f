"""Functions as files that need nothing of tex's.

All goes into one object: each function's code for each instruction set, its imports, the runtime, the glue of
c_interface.py, and a manifest. A shared library is that object, linked.
"""

from __future__ import annotations

import io
import platform
import tarfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from tex.base import cpuinfo
from tex.base.foreign_code import Import
from tex.base.forks import temporary_folder
from tex.errors import ArgumentError, suggest, warn
from tex.runtime.call.function import CompiledFunction
from tex.runtime.call.host_code import HostCode, Variant
from tex.runtime.call.library import INSTRUCTION_SETS, RUNTIME_FLAGS, may_take_locks, runtime_source
from tex.runtime.call.packed import check_stands_alone
from tex.runtime.deploy.c_interface import BANNER, Exported, glue, header_text
from tex.runtime.files import AnyPath, as_path, read, replacing, write
from tex.runtime.toolchain import checksums
from tex.runtime.toolchain.linking import compile_import, find_compiler, link_files
from tex.runtime.toolchain.manifest import digest, seal


def generated_code(function: CompiledFunction) -> HostCode:
    if not isinstance(function.code, HostCode):
        raise ArgumentError(
            f"{function.entry.name} was loaded from a library, so it has no source to show, save or export",
            fix="copy the library's file, or build the function again",
        )
    return function.code


def header(functions: Sequence[CompiledFunction]) -> str:
    if not any(function.entry.device == "cpu" for function in functions):
        raise ArgumentError(
            "only functions for the CPU have a C header",
            why="kernels are launched from Python",
            fix="use export_library, and load the result with tex.runtime.load_module",
        )
    return header_text([(function.entry, generated_code(function).prototype) for function in functions])


def object_file(
    functions: Sequence[CompiledFunction], instruction_sets: object, with_kernels: bool, addons: Sequence[Path] = ()
) -> bytes:
    """Compile functions and the runtime into one object, which will be linked with the `addons`."""
    for function in functions:
        check_stands_alone(function.entry.name, function.entry.packed_calls)
    compiler = find_compiler()
    variants = [_variants(function, instruction_sets) for function in functions]
    stamp = digest(repr([variants, [x.entry for x in functions]]))[:12]  # objects may be linked together
    jobs = [partial(compiler.object_file, runtime_source(), RUNTIME_FLAGS)]
    exported, descriptions = [], []
    imports: dict[Import, Sequence[str]] = {}
    for number, (function, own) in enumerate(zip(functions, variants, strict=True)):
        code, entry = generated_code(function), function.entry._replace(symbol=f"tex_{stamp}_{number}")
        symbols = {name: f"{entry.symbol}_{name}" for name in own}
        for name, (source, flags) in own.items():
            renamed = [*flags, f"-D{function.entry.symbol}={symbols[name]}", "-fvisibility=hidden"]
            jobs.append(partial(compiler.object_file, source, renamed))
        # An import defines its symbols once, so all variants share the one for the oldest processor.
        imports |= dict.fromkeys(code.imports, next(iter(own.values())).flags)
        exported.append(Exported(entry, code.prototype, symbols))
        kernels = function.device_code
        described = kernels.description() if kernels and (with_kernels or not kernels.kernels) else None
        descriptions.append({"entry": entry._asdict(), "instruction_sets": list(own), "device_code": described})
    jobs += (partial(compile_import, unit, flags) for unit, flags in imports.items())
    with ThreadPoolExecutor(cpuinfo.cores()) as pool:
        runtime, *objects = pool.map(lambda job: job(), jobs)
    manifest = {"machine": platform.machine(), "runtime": digest(runtime_source()), "checksum": checksums.VERSION}
    takes_locks = any(may_take_locks(read(path)) for path in (*objects, *addons))
    source = glue(exported, seal({**manifest, "takes_locks": takes_locks, "functions": descriptions}))
    source += f'const char tex_checksum_{stamp}[] = "{checksums.BLANK}";\n'
    objects += [runtime, compiler.object_file(source, ["-O1", "-fwrapv", "-w"])]
    # Two functions may mean different things by one name.
    return checksums.with_checksum(read(compiler.link_object(objects, may_repeat=len(functions) == 1)))


def _variants(function: CompiledFunction, wanted: object) -> dict[str, Variant]:
    """Get the code for each instruction set, oldest first.

    The default is the target's, or for a GPU's host the oldest.
    """
    code = generated_code(function)
    known = INSTRUCTION_SETS if code.instruction_set in INSTRUCTION_SETS else (code.instruction_set,)
    if wanted is None:
        wanted = known[0] if function.entry.device != "cpu" and code.regenerate else code.instruction_set
    names = list(wanted) if isinstance(wanted, list | tuple | set) and wanted else [wanted]
    if unknown := [name for name in names if name not in known]:
        what = f"{unknown[0]!r} is not an instruction set"
        raise ArgumentError(what, fix=suggest(unknown[0], known), kind="unknown-name")
    variants = {}
    for name in (name for name in known if name in names):
        if name == code.instruction_set:
            variants[name] = Variant(code.source, code.portable_flags)
        elif code.regenerate:
            variants[name] = code.regenerate(name)
        else:
            what = f"a copy of a module has code for {code.instruction_set} only"
            raise ArgumentError(what, fix="export the module that tex.build returned")
    return variants


def write_library(
    path: Path,
    functions: Sequence[CompiledFunction],
    instruction_sets: object,
    fcompile: Callable[..., object] | None,
    addons: Sequence[AnyPath],
    options: Mapping[str, Any],
    declarations: str | None = None,
) -> None:
    """Write a library or an archive. `declarations` is the header, if that is not to be the functions' own."""
    is_archive = path.suffix == ".tar" and not fcompile
    allowed = () if is_archive else ("options", "cc", "cwd")
    if unknown := [name for name in options if name not in allowed and not fcompile]:
        fix = suggest(unknown[0], ["instruction_sets", "fcompile", "addons", *allowed])
        raise ArgumentError(f"export_library has no parameter {unknown[0]!r} here", fix=fix, kind="unknown-name")
    others = list(map(as_path, addons))
    content = object_file(functions, instruction_sets, with_kernels=True, addons=others)
    if declarations is None:
        declarations = header(functions) if any(function.entry.device == "cpu" for function in functions) else ""
    if is_archive:
        members = {f"addon{number}{x.suffix}": read(x) for number, x in enumerate(others)}
        members |= {f"{path.stem}.h": declarations.encode()} if declarations else {}
        write(path, _archive({"lib0.o": content, **members}))
        return
    with temporary_folder() as folder:
        write(own := folder / "lib0.o", content)
        if fcompile:
            with replacing(path) as draft:
                fcompile(str(draft), [str(x) for x in (own, *others)], **options)
                checksums.fill_in(draft)
        else:
            link_files(path, [own, *others], is_shared=True, **options)
    if declarations:
        _write_header(path.with_suffix(".h"), declarations)


def _archive(members: Mapping[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", pax_headers={"comment": checksums.BLANK}) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return checksums.with_checksum(buffer.getvalue())


def _write_header(path: Path, text: str) -> None:
    """Write the header, unless a file of the user's own has its name."""
    if path.exists() and not (path.is_file() and read(path).startswith(BANNER.encode())):
        warn(f"{path} is not tex's, so the library's header was not written; use module.save to put it elsewhere")
    else:
        write(path, text)
