"""The disk cache of compiled code.

An entry is one file, named by a hash of all that went into it. It is made in a private folder and renamed into
place, so other processes see it whole or not at all, even if its maker is killed. A checksum beside it catches
what a rename cannot, such as a power cut or a full disk: a damaged entry is made again.
"""

from __future__ import annotations

import atexit
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from tex.base.forks import forks_postponed, temporary_folder
from tex.errors import ToolchainError, warn
from tex.runtime.toolchain.system import user_folder

FORMAT = "v1"
_ABANDONED_AFTER = 24 * 3600  # seconds; no compiler runs that long


def directory() -> Path:
    """Give the folder of the entries: under `TEX_CACHE_DIR`, or else in the user's cache folder."""
    chosen = os.environ.get("TEX_CACHE_DIR") or user_folder("cache")
    return _prepared(os.path.abspath(os.path.expanduser(chosen)))


@cache
@forks_postponed()  # tempfile takes a lock at its first use
def _prepared(root: str) -> Path:
    folder = Path(root, FORMAT)
    try:
        (folder / "work").mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warn(f"cannot use the compile cache in {root} ({error.strerror}); set TEX_CACHE_DIR to a writable folder")
        folder, owner = Path(tempfile.mkdtemp(prefix="tex-")), os.getpid()
        atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
        return folder
    for leftover in (folder / "work").iterdir():
        with suppress(OSError):
            if time.time() - leftover.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(leftover)
    return folder


def _files(key: Iterable[str], suffix: str) -> tuple[Path, Path]:
    """Name an entry and its checksum."""
    folder, name = directory(), hashlib.sha256(repr(list(key)).encode()).hexdigest()[:32]
    return folder / f"{name}{suffix}", folder / f"{name}.sum"


def _is_whole(entry: Path, checksum: Path) -> bool:
    with suppress(OSError):
        return checksum.read_bytes() == _digest(entry)
    return False


def found(key: Iterable[str], suffix: str) -> Path | None:
    """Give the file for `key`, if it has been made."""
    entry, checksum = _files(key, suffix)
    return entry if _is_whole(entry, checksum) else None


def cached(key: Iterable[str], suffix: str, make: Callable[[Path], object]) -> Path:
    """Give the file for `key`.

    If it is missing, `make(path)` writes it, and may use the folder around `path` freely.
    """
    entry, checksum = _files(key, suffix)
    if _is_whole(entry, checksum):
        return entry
    folder = entry.parent
    try:
        (folder / "work").mkdir(parents=True, exist_ok=True)
        with temporary_folder(folder / "work") as work:
            made, made_checksum = work / f"output{suffix}", work / "checksum"
            make(made)
            made_checksum.write_bytes(_digest(made))
            made.replace(entry)
            made_checksum.replace(checksum)
    except OSError as error:
        raise ToolchainError(
            f"cannot write to the compile cache in {folder}", why=str(error), fix="free some space or set TEX_CACHE_DIR"
        ) from None
    return entry


def entries() -> list[list[Path]]:
    """List the files of each entry, known by its checksum. Whatever else is in the folder is left out."""
    by_name: dict[str, list[Path]] = {}
    for path in directory().iterdir():
        if re.fullmatch(r"[0-9a-f]{32}\.\w+", path.name) and path.is_file():
            by_name.setdefault(path.stem, []).append(path)
    return [files for files in by_name.values() if any(x.suffix == ".sum" for x in files)]


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()
