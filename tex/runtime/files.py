"""Users' files. A path stays a path whatever it is called, and a file is replaced whole or not at all."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tex.base.forks import temporary_folder
from tex.errors import ArgumentError

AnyPath = str | os.PathLike[str]


def as_path(path: object, folder: AnyPath = "") -> Path:
    """Make a path absolute, so that no command takes it for an option."""
    if not isinstance(path, str | os.PathLike) or not (name := os.fsdecode(path)) or "\0" in name:
        raise ArgumentError(f"{path!r} is not the path of a file", fix="pass a string or a pathlib.Path")
    return Path(folder, name).absolute()


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ArgumentError(
            f"cannot read {path}", why=error.strerror or str(error), fix="check the path and its permissions"
        ) from None


def as_text(content: bytes, errors: str = "replace") -> str:
    """Decode UTF-8 or UTF-16, with or without a byte-order mark.

    Under "surrogateescape", `write` restores other bytes.
    """
    try:
        return content.decode(json.detect_encoding(content), errors)
    except UnicodeDecodeError as error:
        raise ArgumentError("the text is damaged", why=str(error), fix="save it as UTF-8", kind="bad-file") from None


def read_text(path: Path, errors: str = "replace") -> str:
    """Read a text, whatever its encoding and its ends of lines."""
    return as_text(read(path), errors).replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a file to write, which then takes the place of `path`. A process that has loaded the old one keeps it."""
    try:
        with temporary_folder(path.parent, prefix=".tex-") as folder:
            yield (draft := Path(folder, path.name))
            draft.replace(path)
    except OSError as error:
        raise ArgumentError(
            f"cannot write {path}",
            why=error.strerror or str(error),
            fix="choose a folder that exists, and that you may write to",
        ) from None


def write(path: Path, content: str | bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content.encode(errors="surrogateescape") if isinstance(content, str) else content)


def existing_file(name: str) -> Path:
    if not (path := as_path(name)).is_file():
        raise ArgumentError(
            f"there is no file {path}", fix="check the path, which is relative to the working folder", kind="bad-file"
        )
    return path
