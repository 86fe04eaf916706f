"""Fetching the files that TVM's tutorials use."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from tex.errors import TexError
from tex.runtime.files import AnyPath, as_path, replacing

__all__ = ["download", "download_testdata"]

_TIMEOUT = 60  # seconds of silence


def download(url: str, path: AnyPath, overwrite: bool = False, size_compare: bool = False, retries: int = 3) -> None:
    """Fetch a file, unless it is there already. It appears only once it is whole.

    Args:
        url: where it is.
        path: where to put it.
        overwrite: whether a file that is there is fetched again.
        size_compare: accepted as in TVM, with no effect.
        retries: how often to try.
    """
    if (file := as_path(path)).is_file() and not overwrite:
        return
    for left in reversed(range(max(retries, 1))):
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with urlopen(url, timeout=_TIMEOUT) as source, replacing(file) as draft, draft.open("wb") as copy:
                shutil.copyfileobj(source, copy)
                if (size := source.headers.get("Content-Length")) and int(size) != copy.tell():
                    raise ValueError(f"only {copy.tell()} of its {size} bytes came")
            return
        except (OSError, ValueError, HTTPException, TexError) as error:
            if not left:
                fix = f"check the address and the connection, or put the file at {file} yourself"
                raise TexError(f"cannot download {url}", why=str(error), fix=fix, kind="bad-file") from None


def download_testdata(
    url: str, relpath: str, module: str | Sequence[str] | None = None, overwrite: bool = False
) -> str:
    """Fetch a file into the folder that TVM uses, `TEST_DATA_ROOT_PATH` or `~/.tvm_test_data`, and return its path.

    Args:
        url: where it is.
        relpath: its name there.
        module: a folder inside that one, or the parts of its path.
        overwrite: whether a file that is there is fetched again.
    """
    root = os.environ.get("TEST_DATA_ROOT_PATH") or Path.home() / ".tvm_test_data"
    download(url, path := Path(root, *([module] if isinstance(module, str) else module or ()), relpath), overwrite)
    return str(path)
