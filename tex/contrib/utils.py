"""Temporary folders."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from pathlib import Path

from tex.errors import ArgumentError
from tex.runtime.files import AnyPath


class TempDirectory:
    """A new folder, removed with this object or when the process ends. A `custom_path` must not exist yet."""

    def __init__(self, custom_path: AnyPath | None = None, keep_for_debug: bool | None = None) -> None:
        try:
            if custom_path:
                os.mkdir(custom_path)
            self.temp_dir = os.path.abspath(custom_path or tempfile.mkdtemp(prefix="tex-"))
        except OSError as error:
            raise ArgumentError(
                "cannot make a temporary folder",
                why=str(error),
                fix="choose a path that is new, in a folder that you may write to",
            ) from None
        self.remove = weakref.finalize(self, _remove, self.temp_dir, os.getpid())
        if keep_for_debug:
            self.remove.detach()

    @property
    def path(self) -> Path:
        return Path(self.temp_dir)

    def __truediv__(self, name: AnyPath) -> Path:
        return self.path / name

    def relpath(self, name: AnyPath) -> str:
        """Return the whole path of a file in the folder."""
        return os.path.join(self.temp_dir, name)

    def listdir(self) -> list[str]:
        return sorted(os.listdir(self.temp_dir))


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # not the child of a fork
        shutil.rmtree(folder, ignore_errors=True)


tempdir = TempDirectory
which = shutil.which
