"""What the user asks for: by a flag, or else by one of Antares' variables, however it was typed or pasted."""

from __future__ import annotations

import os
import re
import select
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from tex.autoschedule.common.choices import Config
from tex.base.cached_property import cached_property
from tex.cli.backends import NamedTarget, default_backend, find_backend
from tex.cli.listing import parse_config
from tex.errors import ArgumentError, suggest, warn
from tex.frontend.einstein.program import EinsteinProgram, einstein
from tex.frontend.einstein.text import brief, plain
from tex.frontend.einstein.wrapper import is_wrapper
from tex.runtime.files import as_path, as_text, read_text

_DEMONSTRATION = '- einstein_v2("sum[I] = a[I] + b[I]", {"a": "float32[524288]", "b": "float32[524288]"})'
_STRATEGIES = {
    **dict.fromkeys(["xgboost", "xgb", "ansor", "chameleon", "learned"], "learned"),
    **dict.fromkeys(["opevo", "ga", "genetic"], "genetic"),
    **dict.fromkeys(["gridsearch", "grid"], "grid"),
    "random": "random",
}
_NO, _YES = ("", "0", "no", "false", "off"), ("1", "yes", "true", "on")
_PORT, _LAST_PORT = 8880, 65535
_PIPE_WAIT = 2  # seconds. A pipe that is silent for longer was inherited, and not meant for tex


def unquoted(text: str, variable: str) -> str:
    """Strip the spaces, the quotes and the `NAME=` that come along when a line of shell is copied."""
    text = re.sub(rf"(?i)\A(?:export\s+|set\s+)?{variable}\s*=\s*", "", plain(text))
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def whole_number(text: str, name: str, most: int = 10**9) -> int:
    """Read a count as people type it. Empty text is 0."""
    digits = re.fullmatch(r"\+?(\d{0,12}|\d{1,3}(?:[,_]\d{3}){1,3})", text, re.ASCII)
    if digits is None or (number := int(re.sub("[,_]", "", digits[1]) or 0)) > most:
        raise ArgumentError(
            f"{name} must be a whole number from 0 to {most}, not {brief(text)!r}",
            fix=f"correct {name}, or leave it out for its default",
        )
    return number


class Settings:
    """The settings of a command. Each is read when first needed, so a variable that has no use cannot stop it."""

    def __init__(self, flags: Namespace) -> None:
        self._flags = vars(flags)
        self.seed: int = self._flags.get("seed", 0)

    def _text(self, flag: str, variable: str) -> str:
        given = self._flags.get(flag)
        return unquoted(os.environ.get(variable, "") if given is None else given, variable)

    @cached_property
    def program(self) -> EinsteinProgram:
        lines = [x for x in self._expression().splitlines() if not re.match(r"\s*#(?!#\s*@)", x)]
        text, inputs = unquoted("\n".join(lines), "COMPUTE_V1"), _inputs(self._flags["input"] or [])
        if inputs and is_wrapper(text):
            raise ArgumentError("the wrapper form carries its own inputs", fix="leave out --input")
        return einstein(text, inputs, self._flags["extra_output"] or ())

    def _expression(self) -> str:
        given: str | None = self._flags["expression"]
        if given is None:
            if text := self._text("expression", "COMPUTE_V1") or (_read_stdin() if _is_piped() else "").strip():
                return text
            warn("there is no expression and no COMPUTE_V1, so this is a demonstration")
            return _DEMONSTRATION
        if given == "-":
            return _read_stdin()
        is_file = os.path.isfile(given) or not re.search(r"[\[(]|\A\s*\Z", given)
        return read_text(as_path(given), "surrogateescape") if is_file else given

    @cached_property
    def backend(self) -> NamedTarget:
        return find_backend(name) if (name := self._text("backend", "BACKEND")) else default_backend()

    @cached_property
    def config(self) -> Config | None:
        return parse_config(text) if (text := self._text("config", "CONFIG")) else None

    @property
    def steps(self) -> int:
        return whole_number(self._text("step", "STEP"), "STEP")

    @property
    def has_steps(self) -> bool:
        return bool(self._text("step", "STEP"))

    @property
    def tunes(self) -> bool:
        """Whether to tune. A config overrides the steps, unless only those are a flag."""
        flag_decides = self._flags["step"] is not None and self._flags["config"] is None
        return (flag_decides or self.config is None) and self.steps > 0

    @property
    def strategy(self) -> str:
        name = self._text("tuner", "TUNER") or "learned"
        if (word := re.sub(r"[\s_-]|tuner$", "", name.lower())) not in _STRATEGIES:
            raise ArgumentError(
                f"there is no tuner {brief(name)!r}", fix=suggest(word, _STRATEGIES), kind="unknown-name"
            )
        return _STRATEGIES[word]

    @property
    def log(self) -> Path | None:
        """The log of trials. A path may hold any character, so only quotes and spaces around the variable go."""
        name = self._flags["record"] or os.environ.get("RECORD", "").strip().strip("'\"\u2018\u2019\u201c\u201d")
        return as_path(os.path.expanduser(name)) if name else None

    @property
    def commits(self) -> bool:
        return self.forces or self._text("commit", "COMMIT").lower() not in _NO

    @property
    def forces(self) -> bool:
        return bool(self._flags.get("force")) or self._text("commit", "COMMIT").lower() == "force"

    @property
    def checks(self) -> bool:
        if (word := self._text("check", "CHECK").lower()) not in (*_NO, *_YES):
            raise ArgumentError(f"CHECK must be 1 or 0, not {brief(word)!r}", fix="set CHECK=1, or leave it out")
        return word in _YES

    @property
    def port(self) -> int:
        return whole_number(text, "the port", _LAST_PORT) if (text := self._text("port", "HTTP_PORT")) else _PORT


def _inputs(declarations: list[str]) -> dict[str, str]:
    inputs: dict[str, str] = {}
    for text in map(plain, declarations):
        if not (found := re.fullmatch(r"(\w+)\s*[=:]\s*(.+)", text)):
            raise ArgumentError(f"cannot read the input {brief(text)!r}", fix='write --input "x=float32[4, 7]"')
        if found[1] in inputs:
            raise ArgumentError(f"the input {found[1]} is given twice", fix="give one --input for each name")
        inputs[found[1]] = found[2]
    return inputs


def _is_piped() -> bool:
    with suppress(OSError, ValueError):
        return bool(sys.stdin and not sys.stdin.isatty() and select.select([sys.stdin], [], [], _PIPE_WAIT)[0])
    return False


def _read_stdin() -> str:
    return as_text(sys.stdin.buffer.read(), "surrogateescape") if sys.stdin else ""
