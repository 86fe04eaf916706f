"""The system's C and C++ compilers, behind the compile cache."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from tex import cpuinfo
from tex.errors import ToolchainError
from tex.imports import Import
from tex.runtime.cache import cached
from tex.runtime.files import AnyPath, as_path, replacing

Language = Literal["c", "c++", "llvm"]

# For each language: the variables that may name its compiler, the usual commands, and the suffix of its sources.
_LANGUAGES = {
    "c": (("TEX_CC", "CC"), ("cc", "gcc", "clang"), ".c"),
    "c++": (("TEX_CXX", "CXX"), ("c++", "g++", "clang++"), ".cpp"),
    "llvm": (("TEX_CLANG",), ("clang",), ".ll"),
}

# Two imports of one function may both define a symbol, as when a schedule gives a pragma again. As in TVM, one holds.
REPEATED_DEFINITIONS = ["-Wl,--allow-multiple-definition"] * (sys.platform == "linux")


def run(command: Sequence[str], folder: Path | None = None) -> str:
    """Run a compiler and return what it printed."""
    try:
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise ToolchainError(f"cannot run {command[0]}", why=str(error), kind="missing-compiler") from None
    if done.returncode:
        raise ToolchainError(
            f"{shlex.join(command)} failed with status {done.returncode}", why=(done.stderr or done.stdout)[:4000]
        )
    return done.stdout + done.stderr


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str
    source_suffix: str

    def shared_library(self, source: str, flags: Sequence[str]) -> Path:
        return self._compile(source, [*flags, "-fPIC", "-shared", "-lm", "-ldl"], ".so")

    def object_file(self, source: str, flags: Sequence[str]) -> Path:
        return self._compile(source, [*flags, "-fPIC", "-c"], ".o")

    def link(self, objects: Sequence[Path], flags: Sequence[str], suffix: str = ".so") -> Path:
        """`objects` are entries of the cache, so their names stand for their contents."""
        arguments = [*map(str, objects), *flags]
        return cached(
            [*self.command, self.version, *arguments],
            suffix,
            lambda output: run([*self.command, "-o", output.name, *arguments], output.parent),
        )

    def assembly(self, source: str, flags: Sequence[str]) -> str:
        return self._compile(source, [*flags, "-fPIC", "-S"], ".s").read_text()

    def _compile(self, source: str, flags: Sequence[str], suffix: str) -> Path:
        def make(output: Path) -> None:
            name = "source" + self.source_suffix
            output.with_name(name).write_text(source, "utf-8")
            self._run([name, "-o", output.name, *flags], output.parent)
            if not output.exists():
                raise ToolchainError(f"{self.command[0]} wrote no output", fix="name a C compiler in TEX_CC")

        return cached([source, *self.command, self.version, *flags, cpuinfo.fingerprint()], suffix, make)

    def _run(self, arguments: Sequence[str], folder: Path) -> None:
        try:
            run([*self.command, *arguments], folder)
        except ToolchainError as error:
            if re.search("error.*_Float16", error.why):
                raise ToolchainError(
                    f"{self.command[0]} has no float16 on this processor",
                    why=f"{self.version.splitlines()[0]} lacks the type _Float16",
                    fix="name GCC 12, Clang 15 or a later compiler in TEX_CC, or use float32",
                ) from None
            if "internal compiler error" not in error.why:
                raise
            # GCC 12 can crash in its vectorizer, which code with explicit vectors has little need of.
            run([*self.command, *arguments, "-O2", "-fno-tree-vectorize"], folder)


def find_compiler(language: Language = "c") -> Compiler:
    """The compiler that the environment names, or else the first usual one on the PATH."""
    variables, usual, suffix = _LANGUAGES[language]
    for variable in variables:
        if setting := os.environ.get(variable, "").strip():
            return _identify(_command(variable, setting), suffix)
    for program in usual:
        if path := shutil.which(program):
            return _identify((path,), suffix)
    if language == "llvm":
        fix = "install it (`apt install clang`) or name it in TEX_CLANG; or import C or C++ instead"
        raise ToolchainError("imported LLVM IR needs clang, which was not found", fix=fix, kind="missing-compiler")
    raise ToolchainError(
        f"no {language.upper()} compiler was found (looked for {', '.join(usual)})",
        fix=f"install one (`apt install build-essential`, `xcode-select --install`), or name it in {variables[0]}",
        kind="missing-compiler",
    )


def compile_import(unit: Import, flags: Sequence[str]) -> Path:
    """`flags` are those of the generated code. An import keeps their optimization and their instruction set."""
    kept = [flag for flag in flags if flag.startswith(("-O", "-m"))]
    compiler = find_compiler(unit.language)
    try:
        return compiler.object_file(unit.text, [*kept, "-w", "-fvisibility=hidden"])
    except ToolchainError as error:
        what = f"the imported {unit.language.upper()} does not compile"
        raise ToolchainError(what, why=error.why or error.what, fix=error.fix, kind=error.kind) from None


def linker_for(imports: Sequence[Import]) -> Compiler:
    return find_compiler("c++" if any(unit.language == "c++" for unit in imports) else "c")


def link_with_imports(source: str, flags: Sequence[str], imports: Sequence[Import]) -> Path:
    """A library of generated code and its imports, whose functions win over any of the same name in the process."""
    objects = [find_compiler().object_file(source, flags), *(compile_import(x, flags) for x in dict.fromkeys(imports))]
    own_symbols_first = ["-Wl,-Bsymbolic"] * (sys.platform == "linux")
    return linker_for(imports).link(objects, ["-shared", "-lm", *own_symbols_first, *REPEATED_DEFINITIONS])


def link_files(
    output: AnyPath,
    inputs: AnyPath | Sequence[AnyPath],
    flags: Sequence[str],
    options: str | Sequence[str] | None = None,
    cc: str | None = None,
    cwd: AnyPath | None = None,
) -> None:
    """Compile and link users' files. The C++ library is linked if there is one, since any object may need it."""
    paths = [as_path(x, cwd or "") for x in (inputs if isinstance(inputs, list | tuple) else [inputs])]
    libraries = ["-pthread", "-lm", "-ldl"]
    compiler = named_compiler(cc) if cc else find_compiler()
    with suppress(ToolchainError):
        libraries += ["-lstdc++" if sys.platform == "linux" else "-lc++"] * bool(find_compiler("c++"))
    if sys.platform == "linux":
        libraries.insert(0, "-Wl,--as-needed")
    words = shlex.split(options) if isinstance(options, str) else map(str, options or ())
    with replacing(as_path(output, cwd or "")) as draft:
        command = [*compiler.command, *flags, "-o", str(draft), *map(str, paths), *words, *libraries]
        run(command, as_path(cwd) if cwd else None)


def named_compiler(command: str) -> Compiler:
    return _identify(_command("cc", os.fspath(command)), ".c")


def _command(variable: str, setting: str) -> tuple[str, ...]:
    try:
        program, *options = [setting] if os.path.isfile(setting) else shlex.split(setting)
    except ValueError as error:
        raise ToolchainError(f"cannot read {variable}={setting!r}", why=str(error), kind="missing-compiler") from None
    if not (path := shutil.which(program)):
        raise ToolchainError(
            f"{variable} names the compiler {program!r}, which was not found",
            fix="mend or unset it",
            kind="missing-compiler",
        )
    return os.path.abspath(path), *options


@cache
def _identify(command: tuple[str, ...], source_suffix: str) -> Compiler:
    return Compiler(command, run([*command, "--version"]), source_suffix)
