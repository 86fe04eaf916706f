"""From a command line to an exit status. Only the command that is chosen imports the compiler."""

from __future__ import annotations

import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress

from tex.base.lazy_imports import fetch
from tex.cli.arguments import Shown, UsageError, parse
from tex.cli.console import Console
from tex.errors import InternalError, TexError, TexWarning

_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141  # the last two as a shell reports those signals


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    console = Console(is_json="--json" in words)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", TexWarning)
            warnings.showwarning = lambda message, *_, **__: console.note(f"warning: {message}")
            return _run(words, console)
    except BrokenPipeError:
        with suppress(OSError):  # or Python complains when it flushes at its exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED


def _run(words: list[str], console: Console) -> int:
    try:
        flags = parse(words)
        fetch(f"tex.cli.{flags.command}")(flags, console)
    except Shown as shown:
        console.result(shown.text, {shown.subject: shown.text})
    except KeyboardInterrupt:
        console.result("", {"error": {"what": "interrupted", "why": "", "fix": "", "kind": None}})
        return _INTERRUPTED
    except BrokenPipeError:
        raise
    except Exception as error:
        console.error(_as_refusal(error))
        return _MISUSED if isinstance(error, UsageError) else _FAILED
    return 0


def _as_refusal(error: Exception) -> TexError:
    if isinstance(error, TexError):
        return error
    if isinstance(error, MemoryError):
        return TexError(
            "there is not enough memory",
            why=str(error),
            fix="use smaller shapes, or free some memory",
            kind="out-of-memory",
        )
    if isinstance(error, OSError):
        return TexError(str(error), fix="check the paths that you gave, their permissions, and the space on the disk")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return InternalError(repr(error), why=f"this is a fault in tex, at {frame.filename}:{frame.lineno}")
