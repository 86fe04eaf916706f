"""The line by which a file of tex's describes itself:

    tex-manifest <format> <SHA-256 of the JSON> <JSON>

A library holds one as a C string for each object that went into it, and saved kernels end with one as a comment. It is
found by reading the file, so nothing of a file runs until it is known to be ours and whole.

The format covers the JSON and the ABI: native/abi.h, and the runtime's public functions, which all libraries in a
process share. After any change to those, raise it and go on reading the older ones. Only a field that has a
default may be added without that.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tex.errors import ArgumentError

FORMAT = 1

_LINE = re.compile(rb"tex-manifest (\d{1,9}) ([^\0\r\n]*)")


def digest(content: str | bytes | memoryview) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


def seal(description: object) -> str:
    text = json.dumps(description, separators=(",", ":"))
    return f"tex-manifest {FORMAT} {digest(text)} {text}"


def unseal(content: bytes, path: Path) -> list[Any]:
    """Read the descriptions in a file, of which there must be at least one."""
    if not (lines := _LINE.findall(content)):
        raise bad_file(path, "it was not written by tex, or its end is missing")
    descriptions = []
    for number, rest in dict.fromkeys(lines):
        checksum, _, text = rest.partition(b" ")
        if int(number) > FORMAT:
            why = f"it has format {int(number)}, and this release of tex reads those up to {FORMAT}"
            raise bad_file(path, why, "upgrade tex, or export it again with this release")
        if checksum != digest(text).encode():
            raise bad_file(path, "it is damaged")
        with reading(path):
            descriptions.append(json.loads(text))
    return descriptions


def bad_file(path: Path, why: str, fix: str = "write it again with export_library or save") -> ArgumentError:
    return ArgumentError(f"cannot load {path}", why=why, fix=fix, kind="bad-file")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame the file for the errors of code that takes a description at its word."""
    try:
        yield
    except (LookupError, TypeError, ValueError) as error:
        raise bad_file(path, f"its description makes no sense ({error!r})") from None
