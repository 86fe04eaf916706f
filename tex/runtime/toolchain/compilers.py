"""A compiler that takes GCC's options, behind the compile cache."""

from __future__ import annotations

import os
import re
import shlex
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from tex.base import cpuinfo
from tex.base.forks import forks_postponed, temporary_folder
from tex.errors import ToolchainError
from tex.runtime.toolchain.cache import cached
from tex.runtime.toolchain.headers import SEARCH_VARIABLES, may_read_users_files
from tex.runtime.toolchain.system import system

# Two imports of one function may both define a symbol, as when a schedule gives a pragma again. As in TVM, one holds.
REPEATED_DEFINITIONS = "-Wl,--allow-multiple-definition"
_VARIABLES = *SEARCH_VARIABLES, "LIBRARY_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX", "SDKROOT"  # that compilers read
_READ_BY_ASSEMBLER = re.compile(r"\.(?:incbin|include)\b")


def run(command: Sequence[str], folder: Path | None = None, environment: Mapping[str, str] | None = None) -> str:
    """Run a compiler and return what it printed."""
    try:
        with forks_postponed():  # a child would keep the compiler's ends of the pipes open
            process = Popen(
                command, cwd=folder, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, errors="replace"
            )
    except OSError as error:
        raise ToolchainError(
            f"cannot run {command[0]}",
            why=str(error),
            fix="run `tex doctor`, and set TEX_CC or TEX_CXX to a compiler that runs",
            kind="missing-compiler",
        ) from None
    with process:
        try:
            output, complaints = process.communicate()
        except BaseException:  # such as Ctrl-C
            process.kill()
            raise
    if process.returncode:
        what = f"{shlex.join(command)} failed with status {process.returncode}"
        raise ToolchainError(
            what,
            why=(complaints or output)[:4000],
            fix="mend any code or options of yours that it names; if there are none, report a fault in tex",
        )
    return output + complaints


def stamp_of(command: Sequence[str]) -> str:
    """Make a text that changes with a command's program, and with any other file that it names."""
    parts = (part for word in command for part in (word, *re.split("[@=,]", word)[1:]))
    files = (os.stat(part) for part in parts if os.path.isabs(part) and os.path.isfile(part))
    return repr([(file.st_size, file.st_mtime_ns) for file in files])


class _EditedMeanwhile(Exception):
    pass


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str
    source_suffix: str

    @property
    def identity(self) -> list[str]:
        """All that tells this compiler from another, or from what it was before."""
        settings = (os.environ.get(variable, "") for variable in _VARIABLES)
        return [*self.command, self.version, stamp_of(self.command), *settings]

    def invoke(self, arguments: Sequence[str], folder: Path | None = None) -> None:
        """Run the compiler, without the cache."""
        run([*self.command, *arguments], folder)

    def shared_library(self, source: str, flags: Sequence[str]) -> Path:
        return self._compile(source, [*flags, "-fPIC", "-shared", "-lm", "-ldl"], system().library_suffix)

    def object_file(self, source: str, flags: Sequence[str]) -> Path:
        return self._compile(source, [*flags, "-fPIC", "-c"], ".o")

    def assembly(self, source: str, flags: Sequence[str]) -> str:
        return self._compile(source, [*flags, "-fPIC", "-S"], ".s").read_text("utf-8", "replace")

    def link_library(self, objects: Sequence[Path]) -> Path:
        """Link a library whose own functions win over any of the same name in the process, as Mach-O's always do."""
        elf_flags = ["-Wl,-Bsymbolic", REPEATED_DEFINITIONS] if system().is_elf else []
        return self._link(objects, ["-shared", "-lm", *elf_flags], system().library_suffix)

    def link_object(self, objects: Sequence[Path], may_repeat: bool) -> Path:
        repeats = [REPEATED_DEFINITIONS] if may_repeat and system().is_elf else []
        return self._link(objects, ["-r", "-nostdlib", *repeats], ".o")

    def _link(self, objects: Sequence[Path], flags: Sequence[str], suffix: str) -> Path:
        """Link objects that are entries of the cache, so that their names stand for their contents."""
        arguments = [*map(str, objects), *flags]
        key = [*self.identity, *arguments]
        return cached(key, suffix, lambda output: self.invoke(["-o", output.name, *arguments], output.parent))

    def _compile(self, source: str, flags: Sequence[str], suffix: str) -> Path:
        key, make = [source, *self.identity, *flags, cpuinfo.fingerprint()], partial(self._make, source, flags)
        if self.source_suffix == ".ll" or not may_read_users_files(source, [*self.command, *flags]):
            return cached(key, suffix, make)
        text = self._preprocessed(source, flags)

        def make_of_that_text(output: Path) -> None:
            make(output)
            if self._preprocessed(source, flags) != text:
                raise _EditedMeanwhile

        if not _READ_BY_ASSEMBLER.search(text):
            with suppress(_EditedMeanwhile):
                return cached([*key, text], suffix, make_of_that_text)
        return cached([str(uuid.uuid4())], suffix, make)

    def _preprocessed(self, source: str, flags: Sequence[str]) -> str:
        """Expand the source, with every header as the compiler finds it now."""
        with temporary_folder() as folder:
            self._make(source, [*flags, "-E", "-P"], output := folder / "output.i")
            return output.read_text("latin-1")

    def _make(self, source: str, flags: Sequence[str], output: Path) -> None:
        name = "source" + self.source_suffix
        output.with_name(name).write_text(source, "utf-8")
        self._invoke_with_retry([name, "-o", output.name, *flags], output.parent)
        if not output.exists():
            raise ToolchainError(f"{self.command[0]} wrote no output", fix="name a C compiler in TEX_CC")

    def _invoke_with_retry(self, arguments: Sequence[str], folder: Path) -> None:
        try:
            self.invoke(arguments, folder)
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
            self.invoke([*arguments, "-O2", "-fno-tree-vectorize"], folder)
