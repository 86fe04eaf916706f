"""Source for the pragma `import_llvm`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from tex.base.forks import temporary_folder
from tex.errors import ArgumentError
from tex.runtime.files import AnyPath, as_path, read, write
from tex.runtime.toolchain.linking import find_compiler, named_compiler

_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".h", ".hpp")


def create_llvm(
    inputs: AnyPath | Sequence[AnyPath],
    output: AnyPath | None = None,
    options: Sequence[str] | None = None,
    cc: str | None = None,
) -> str:
    """Make text for `import_llvm`, made from C++ or the paths of sources, and written to `output` too.

    tex has no LLVM underneath, so this is the C++ itself, to be compiled with the kernel. Only `options` other than
    `-O`, or a `cc`, run clang and give real IR.
    """
    text = "\n".join(map(_as_cpp, inputs if isinstance(inputs, list | tuple) else [inputs]))
    if cc or not all(option.startswith("-O") for option in options or ()):
        compiler = named_compiler(cc) if cc else find_compiler("llvm")
        with temporary_folder() as folder:
            source, result = Path(folder, "input.cc"), Path(folder, "output.ll")
            write(source, text)
            compiler.invoke(["-S", "-emit-llvm", "-fPIC", *(options or ()), str(source), "-o", str(result)])
            text = read(result).decode()
    if output is not None:
        write(as_path(output), text)
    return text


def _as_cpp(source: object) -> str:
    if isinstance(source, str) and ("\n" in source or not source.endswith(_SOURCE_SUFFIXES)):
        return source
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(
            f"create_llvm takes C++ text or the paths of sources, not {source!r}",
            fix="pass a string or a path, or a list of those",
        )
    path = as_path(source)
    text = read(path).decode(errors="replace")
    return f'#define restrict __restrict__\nextern "C" {{\n{text}\n}}\n' if path.suffix == ".c" else text
