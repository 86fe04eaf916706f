"""The compiler of the `cc` extra. `zig cc` is Clang with a linker and C libraries, but with defaults of its own.

It builds its support libraries at the first link, which takes seconds, and again for each other processor and level of
optimization. So tex compiles and links in two steps, and always links with the same settings.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from tex.base.forks import temporary_folder
from tex.errors import warn
from tex.runtime.toolchain.cache import cached, directory
from tex.runtime.toolchain.compilers import Compiler, run
from tex.runtime.toolchain.system import system

# Its own would be this very processor, debugging information, UBSan at -O0, and no assertions at any other level.
_DEFAULTS = ("-O2", "-mcpu=baseline", "-g0", "-fno-sanitize=undefined", "-UNDEBUG")
_CXX_SUFFIXES = (".cc", ".cpp", ".cxx", ".c++", ".C")
_CXX_SYMBOLS = re.compile(rb"_Z(N?K?St|n[wa]|d[la]|T[VI])|__cxa_(?!atexit|finalize)|__gxx_|__dynamic_cast")


def find_zig() -> str | None:
    """Find the program in the package ziglang, if that is installed."""
    package = PathFinder.find_spec("ziglang")
    return shutil.which("zig", path=os.path.dirname(package.origin)) if package and package.origin else None


def is_zig(command: Sequence[str]) -> bool:
    """Whether a command runs zig, as `zig cc` and `python -m ziglang c++` do."""
    return _driver_position(command) is not None


def _driver_position(command: Sequence[str]) -> int | None:
    places = (n for n in range(1, len(command)) if command[n] in ("cc", "c++"))
    return next((n for n in places if Path(command[n - 1]).stem in ("zig", "ziglang", "python-zig")), None)


def may_need_cxx_library(files: Iterable[Path]) -> bool:
    """Whether files may need the C++ library. It errs towards yes, which costs the time for zig to build it."""
    return any(x.suffix in _CXX_SUFFIXES or (x.is_file() and _CXX_SYMBOLS.search(x.read_bytes())) for x in files)


def identify_zig(command: tuple[str, ...], source_suffix: str) -> Zig:
    return Zig(command, _run([*command, "--version"]), source_suffix)


def _libraries() -> Path:
    """Give the folder where zig keeps the libraries that it has built."""
    return Path(os.environ.get("ZIG_GLOBAL_CACHE_DIR") or directory() / "zig")


def _run(command: Sequence[str], folder: Path | None = None) -> str:
    """Run zig with a scratch folder for its copies of what it makes, and for the empty a.o that --version may leave."""
    with temporary_folder() as scratch:
        caches = {"ZIG_GLOBAL_CACHE_DIR": str(_libraries()), "ZIG_LOCAL_CACHE_DIR": str(scratch)}
        return run(command, folder or scratch, os.environ | caches)


class Zig(Compiler):
    def invoke(self, arguments: Sequence[str], folder: Path | None = None) -> None:
        tool, driver, options = self._parts()
        if "-c" not in arguments and "-S" not in arguments:
            files = (Path(folder or "", x) for x in arguments if Path(x).suffix in (".o", ".a", *_CXX_SUFFIXES))
            driver = "c++" if "-r" not in arguments and may_need_cxx_library(files) else "cc"
            if driver == "c++" and not any(_libraries().glob("o/*/libc++.a")):
                warn("zig is building its C++ library, which takes a minute or two, this once")
        frames = ["-fomit-frame-pointer"] if system().is_elf else []  # Apple's rules keep it
        _run([*tool, driver, *_DEFAULTS, *frames, *_translated([*options, *arguments])], folder or Path.cwd())

    def shared_library(self, source: str, flags: Sequence[str]) -> Path:
        libraries = [x for x in flags if x.startswith(("-l", "-L", "-Wl,", "-pthread", "-fopenmp"))]
        own = self.object_file(source, flags)
        return self._link([own], ["-shared", "-lm", *libraries], system().library_suffix)

    def link_library(self, objects: Sequence[Path]) -> Path:
        if not system().is_elf:
            return super().link_library(objects)
        joined = self.link_object(objects, may_repeat=True)
        return self._link([joined], ["-shared", "-lm", "-Wl,-Bsymbolic"], system().library_suffix)

    def link_object(self, objects: Sequence[Path], may_repeat: bool) -> Path:
        """Join objects. `zig cc` refuses the option for repeated definitions, so its linker is then run directly."""
        if not (may_repeat and system().is_elf):
            return super().link_object(objects, may_repeat=False)
        command = [*self._parts()[0], "ld.lld", "-r", "--allow-multiple-definition", *map(str, objects)]
        return cached([*self.identity, *command], ".o", lambda output: _run([*command, "-o", str(output)]))

    def _parts(self) -> tuple[Sequence[str], str, Sequence[str]]:
        """Split the command around its "cc" or "c++"."""
        position = _driver_position(self.command) or 1
        return self.command[:position], self.command[position], self.command[position + 1 :]


def _translated(arguments: Iterable[str]) -> Iterator[str]:
    for argument in arguments:
        if argument.startswith("-march="):  # in its names of processors, a hyphen would take a feature away
            yield "-mcpu=" + argument.removeprefix("-march=").replace("-", "_")
        elif argument.startswith("-mtune="):  # it would take that for the processor, and lose this one's features
            continue
        elif re.fullmatch("-O[0-3]", argument):  # it would make -O3 into -O2
            yield from ("-Xclang", argument)
        elif argument not in ("-lstdc++", "-lc++", "-lgcc", "-nodefaultlibs"):  # `invoke` decides on those
            yield argument
