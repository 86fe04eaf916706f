"""How an object of an early package shows itself in a notebook: like a face, it names its part of `tex.display`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, Self

from tex.face import fetch


def shown_by(drawer: str) -> Callable[[Any], str | None]:
    """A method such as `_repr_html_`. `drawer` is a "module:function" of `tex.display`, imported on first use."""
    return lambda self: fetch(f"tex.display.{drawer}")(self)


def is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def show(*things: object) -> None:
    """As a notebook shows the value that a cell ends with. In a script, it prints them."""
    if is_in_notebook():
        fetch("IPython.display:display")(*things)
    else:
        print(*things, sep="\n")


class Code(str):
    """Text that a notebook highlights. `language` is the name of a lexer in Pygments."""

    language: str

    def __new__(cls, text: str, language: str = "text") -> Self:
        code = super().__new__(cls, text)
        code.language = language
        return code

    _repr_html_ = shown_by("code:source_html")

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))
