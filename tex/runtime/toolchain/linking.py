"""Which C and C++ compilers to use, and how they link imported code and users' files."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Literal

from tex.base.extras import install_line
from tex.base.foreign_code import Import
from tex.errors import ToolchainError
from tex.runtime.files import AnyPath, as_path, replacing
from tex.runtime.toolchain import checksums
from tex.runtime.toolchain.compilers import Compiler, run, stamp_of
from tex.runtime.toolchain.system import check_runs_code, system
from tex.runtime.toolchain.zig import Zig, find_zig, identify_zig, is_zig, may_need_cxx_library

Language = Literal["c", "c++", "llvm"]

# For each language: the variables that may name its compiler, the usual commands, and the suffix of its sources.
_LANGUAGES = {
    "c": (("TEX_CC", "CC"), ("cc", "gcc", "clang"), ".c"),
    "c++": (("TEX_CXX", "CXX"), ("c++", "g++", "clang++"), ".cpp"),
    "llvm": (("TEX_CLANG",), ("clang",), ".ll"),
}


def find_compiler(language: Language = "c") -> Compiler:
    """Find the compiler that the environment names; or the first usual one on the PATH that runs; or the extra's."""
    check_runs_code()
    variables, usual, suffix = _LANGUAGES[language]
    for variable in variables:
        if setting := os.environ.get(variable, "").strip():
            return _identify(_command(variable, setting), suffix)
    faults = []
    for path in filter(None, map(shutil.which, usual)):
        if isinstance(found := _try(path, suffix, stamp_of([path])), Compiler):
            return found
        faults.append(found)
    if zig := find_zig():
        return _identify((zig, "c++" if language == "c++" else "cc"), suffix)
    what = f"no {language.upper()} compiler was found (looked for {', '.join(usual)})"
    line = system().compiler_line
    if language == "llvm":
        what, line = "imported LLVM IR needs clang, which was not found", line.replace("build-essential", "clang")
    fix = f"`{install_line('cc')}` brings one; or install the system's (`{line}`), or name one in {variables[0]}"
    raise ToolchainError(what, why="\n".join(faults), fix=fix, kind="missing-compiler")


def compile_import(unit: Import, flags: Sequence[str]) -> Path:
    """Compile imported code, with the optimization and the instruction set of the generated code's `flags`."""
    kept = [flag for flag in flags if flag.startswith(("-O", "-m"))]
    compiler = find_compiler(unit.language)
    try:
        return compiler.object_file(unit.text, [*kept, "-w", "-fvisibility=hidden"])
    except ToolchainError as error:
        what = f"the imported {unit.language.upper()} does not compile"
        raise ToolchainError(what, why=error.why or error.what, fix=error.fix, kind=error.kind) from None


def link_units(units: Sequence[str], flags: Sequence[str], imports: Sequence[Import]) -> Path:
    """Make a library of generated code and its imports. The units are compiled side by side."""
    with ThreadPoolExecutor(len(units)) as pool:
        objects = list(pool.map(partial(find_compiler().object_file, flags=flags), units))
    objects += (compile_import(x, flags) for x in dict.fromkeys(imports))
    return find_compiler("c++" if any(unit.language == "c++" for unit in imports) else "c").link_library(objects)


def link_files(
    output: AnyPath,
    inputs: AnyPath | Sequence[AnyPath],
    is_shared: bool,
    options: str | Sequence[str] | None = None,
    cc: str | None = None,
    cwd: AnyPath | None = None,
) -> None:
    """Compile and link users' files. The C++ library is linked if there is one, since any object may need it."""
    paths = [as_path(x, cwd or "") for x in (inputs if isinstance(inputs, list | tuple) else [inputs])]
    output, flags = as_path(output, cwd or ""), ["-shared", "-fPIC"] if is_shared else []
    libraries = [*(["-Wl,--as-needed"] if system().is_elf else []), "-pthread", "-lm", "-ldl"]
    compiler = named_compiler(cc) if cc else find_compiler()
    with suppress(ToolchainError, OSError):
        if not isinstance(for_cxx := find_compiler("c++"), Zig):
            libraries.append(system().cxx_library)
        elif not cc and may_need_cxx_library(paths):  # which only zig can find
            compiler = for_cxx
    if is_shared and not system().is_elf:  # or programs would look for it where its draft was
        flags += ["-install_name", str(output)]
    words = shlex.split(options) if isinstance(options, str) else map(str, options or ())
    with replacing(output) as draft:
        arguments = [*flags, "-o", str(draft), *map(str, paths), *words, *libraries]
        compiler.invoke(arguments, as_path(cwd) if cwd else None)
        if is_shared:
            checksums.fill_in(draft)


def named_compiler(command: str) -> Compiler:
    check_runs_code()
    return _identify(_command("cc", os.fspath(command)), ".c")


def _command(variable: str, setting: str) -> tuple[str, ...]:
    try:
        program, *options = [setting] if os.path.isfile(setting) else shlex.split(setting)
    except ValueError as error:
        raise ToolchainError(
            f"cannot read {variable}={setting!r}",
            why=str(error),
            fix=f"close the quotes in {variable}, or unset it",
            kind="missing-compiler",
        ) from None
    if not (path := shutil.which(program)):
        what = f"{variable} names the compiler {program!r}, which was not found"
        raise ToolchainError(what, fix="mend or unset it", kind="missing-compiler")
    return os.path.abspath(path), *options


@cache
def _try(path: str, source_suffix: str, stamp: str) -> Compiler | str:
    """Identify a compiler, or say why it does not run: macOS has a `cc` that only offers to install one."""
    try:
        return _identify((path,), source_suffix)
    except ToolchainError as error:
        return f"{error.what}: {error.why.strip()}"


def _identify(command: tuple[str, ...], source_suffix: str) -> Compiler:
    return _ask_version(command, source_suffix, stamp_of(command))


@cache
def _ask_version(command: tuple[str, ...], source_suffix: str, stamp: str) -> Compiler:
    if is_zig(command):
        return identify_zig(command, source_suffix)
    return Compiler(command, run([*command, "--version"]), source_suffix)
