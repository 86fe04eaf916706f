"""What tex raises and warns of, and how a diagnostic is drawn."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType, ModuleType
from typing import Literal, NamedTuple

_PACKAGE = os.path.dirname(__file__) + os.sep
# The last two stand between frames of tex.
_NOT_THE_USERS: tuple[str, ...] = (_PACKAGE, contextlib.__file__, functools.__file__)
_MOST_CALLS = 4  # of the user's, in a notebook's report

# Mistakes that are mended in the same way share a kind. These names are stable, and docs/errors.md explains each.
Kind = Literal[
    # Reductions
    "reduction-moved",
    "reduction-race",
    "stray-axis",
    "not-a-reduce-axis",
    "nested-reduction",
    "mixed-axis",
    "inlined-reduction",
    "bad-reduction",
    # Expressions and tensors
    "no-truth-value",
    "not-a-number",
    "index-count",
    "wrong-type",
    "bad-shape",
    "read-out-of-bounds",
    "index-out-of-bounds",
    "program-too-large",
    "unknown-name",
    "not-supported",
    "bad-scan",
    "undefined-name",
    "bad-expression",
    "bad-einstein",
    "no-gradient",
    # Schedules
    "axis-replaced",
    "foreign-axis",
    "not-in-schedule",
    "not-adjacent",
    "bad-attachment",
    "bad-sharing",
    "bad-chain",
    "partly-written",
    "dynamic-extent",
    "intrinsic-mismatch",
    "bad-layout",
    "bad-schedule",
    # Hybrid kernels
    "kernel-language",
    "assertion-failed",
    "data-race",
    "broken-dependence",
    "imperfect-nest",
    # Custom operators
    "bad-operator",
    "operator-failed",
    # Blocks and threads
    "unbound-stage",
    "bound-on-cpu",
    "thread-conflict",
    "wrong-scope",
    "divergent-barrier",
    "launch-limit",
    "bad-fragment",
    "bad-box",
    # Arguments
    "missing-argument",
    "undetermined-variable",
    "argument-mismatch",
    "bad-argument",
    "bad-file",
    "results-differ",
    # The machine
    "bad-target",
    "missing-compiler",
    "compiler-failed",
    "missing-extra",
    "tuning-failed",
    "device-unavailable",
    "out-of-memory",
    "internal",
]


def running_shell() -> object:
    """Return IPython's shell, or None outside one. Asking imports nothing."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


class Span(NamedTuple):
    """A line of the user's program."""

    filename: str
    line: int

    @property
    def cell(self) -> str:
        """The name of the notebook's cell, such as "Cell In[3]", if the file is one that IPython made up for a cell."""
        name_of = getattr(getattr(running_shell(), "compile", None), "format_code_name", None)
        return " ".join(name_of(self.filename) or ()) if name_of else ""

    def __str__(self) -> str:
        place = f"{self.cell}, line {self.line}" if self.cell else f"{self.filename}:{self.line}"
        text = linecache.getline(self.filename, self.line).strip()
        return f"{place}: {text}" if text else place


def _user_frame() -> tuple[FrameType, int]:
    """Return the innermost frame outside tex, and how far it is above the caller of this function."""
    frame, depth = sys._getframe(1), 0
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def skip_frames_of(*packages: ModuleType) -> None:
    """Keep a framework's lines out of reports: it calls its operators from deep inside itself."""
    global _NOT_THE_USERS
    _NOT_THE_USERS += tuple(os.path.dirname(str(package.__file__)) + os.sep for package in packages)


def user_line() -> Span:
    """Return the line of the user's program that led to the current call."""
    frame, _ = _user_frame()
    return Span(frame.f_code.co_filename, frame.f_lineno)


class TexError(RuntimeError):
    """A refusal, which says what is wrong, how to fix it, and where they are known, where and why.

    Its `kind` and its `fix` are those of its class, unless it is given more specific ones. One that has a kind quotes
    the user's current line, unless it is given another.
    """

    kind: Kind | None = None
    fix = ""

    def __init__(
        self, what: str, *, at: Span | None = None, why: str = "", fix: str = "", kind: Kind | None = None
    ) -> None:
        super().__init__(what)
        self.what, self.why, self.fix, self.kind = what, why, fix or self.fix, kind or self.kind
        self.at = at or (user_line() if self.kind else None)
        notes = {"at: ": self.at, "why:": why, "fix:": self.fix, "see:": self.kind and f"docs/errors.md#{self.kind}"}
        self._message = "\n".join([what, *(f"  {label} {note}" for label, note in notes.items() if note)])

    def __str__(self) -> str:
        return self._message

    def _render_traceback_(self) -> list[str]:
        """Give IPython the message and the user's own lines to show. A fault in tex keeps all its frames."""
        import traceback

        if self.kind == "internal":
            return [line.rstrip("\n") for line in traceback.format_exception(self)]
        name = next(x.__name__ for x in type(self).__mro__ if not x.__name__.startswith("_"))
        calls = [span for span in _user_lines(self) if span != self.at]
        lines = [*self._message.split("\n"), *(f"  via: {span}" for span in calls[-_MOST_CALLS:][::-1])]
        if self.__cause__ is not None and (own := _user_lines(self.__cause__)):
            lines.append(f"  from {type(self.__cause__).__name__} at {own[-1]}")
        first, *rest = ("".join(x if x.isprintable() else ascii(x)[1:-1] for x in line) for line in lines)
        return [f"\x1b[31m{name}\x1b[39m: {first}", *rest]


def _user_lines(error: BaseException) -> list[Span]:
    """List the user's lines that an error passed through, outermost first. The shell's own frames are left out."""
    spans, step = [], error.__traceback__
    while step is not None:
        frame = step.tb_frame
        is_the_shells = str(frame.f_globals.get("__name__")).partition(".")[0] in ("IPython", "timeit")
        if not is_the_shells and not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            spans.append(Span(frame.f_code.co_filename, step.tb_lineno))
        step = step.tb_next
    return list(dict.fromkeys(spans))


class ExpressionError(TexError):
    """An expression or a tensor is declared wrongly."""

    kind: Kind | None = "bad-expression"


class EinsteinError(ExpressionError):
    """The text or the inputs given to `tex.einstein` are wrong."""

    kind = "bad-einstein"


class OperatorError(TexError):
    """A custom operator is defined wrongly, or its own code reports a failure."""

    kind = "bad-operator"


class ScheduleError(TexError):
    """A schedule cannot compute what was declared."""

    kind = "bad-schedule"


class ArgumentError(TexError):
    """The arguments given to `build`, to a built function or to an array do not fit."""

    kind: Kind | None = "bad-argument"


class AliasingError(ArgumentError):
    """An output of a call shares its memory with another argument."""

    kind = "argument-mismatch"


class TargetError(TexError):
    """A target is unknown, or lacks what a program needs."""

    kind = "bad-target"


class ToolchainError(TexError):
    """A compiler is missing, or it failed."""

    kind = "compiler-failed"


class DeviceError(TexError):
    """A device or its driver is missing, or it failed."""

    kind: Kind | None = "device-unavailable"


class InternalError(TexError):
    """A fault in tex itself."""

    kind = "internal"
    fix = "report it, with the program that led to it"


class TexWarning(UserWarning):
    """A warning that something ran, though perhaps not as its author meant."""


class _NoAttribute(TexError, AttributeError):
    """A misspelt attribute, which is also the AttributeError that `hasattr` expects."""

    kind = "unknown-name"


def no_attribute(owner: object, name: str, advice: Callable[[str], str] = lambda _: "") -> AttributeError:
    """Make the refusal of a misspelt method.

    Protocols probe for private names all the time, so those get a quick one.
    """
    what = f"this {type(owner).__name__} has no attribute {name!r}"
    if name.startswith("_"):
        return AttributeError(what)
    return _NoAttribute(what, fix=advice(name) or suggest(name, (x for x in dir(owner) if not x.startswith("_"))))


def too_large(why: str, fix: str = "give some of its parts a stage of their own at the root") -> TexError:
    """Make the refusal of a program that is past one of the compiler's limits."""
    return TexError("the program is too large to compile", why=why, fix=fix, kind="program-too-large")


@contextmanager
def limited_depth() -> Iterator[None]:
    """Refuse a program whose loops or subscripts nest more deeply than Python's stack allows."""
    try:
        yield
    except RecursionError:
        raise too_large("its loops or its subscripts are nested too deeply") from None


_warnings_given = ContextVar("warnings_given", default=0)
warnings_given = _warnings_given.get


def warn(message: str) -> None:
    """Warn at the user's line."""
    _warnings_given.set(warnings_given() + 1)
    _, depth = _user_frame()
    warnings.warn(message, TexWarning, stacklevel=depth + 1)


def stage_in_code(name: str) -> str:
    """Write a stage as advice that can be pasted. A name such as A.shared is no variable's, so it goes in quotes."""
    return f"s[{name}]" if name.isidentifier() else f's["{name}"]'


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """Offer the choice that is nearest to a misspelt word, or give an empty text if none is near."""
    import difflib

    nearest = difflib.get_close_matches(str(word), choices, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else ""


def suggest(word: object, choices: Iterable[str]) -> str:
    """Word the fix for a misspelt word: the nearest choice, or all of them if none is near."""
    choices = list(choices)
    return did_you_mean(word, choices) or f"use one of {', '.join(choices)}"
