"""From text to tokens. The signs `+=!` and `+=.` are two tokens each, since `x >=.5` compares."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from tex.frontend.einstein.text import Spot

_TOKEN = re.compile(
    r"""
      (?P<space>  (?: \\? \s )+ )
    | (?P<number> 0[xX][0-9a-fA-F]+
                | (?: \d* \.\d+ | \d+ \.? ) [eE][-+]?\d+
                | \d* \.\d+ | \d+ \. (?![A-Za-z_]) | \d+ )  # the dot of 2.cast(...) is a symbol
    | (?P<name>   [A-Za-z_]\w* )
    | (?P<string> `[^`\n]*` | '[^'\n]*' | "[^"\n]*" )
    | (?P<symbol> \*\* | // | << | >> | [-+*&|<>=!:]= | [-+*/%&|~<>=!.,:;()\[\]] )
    """,
    re.VERBOSE | re.ASCII,
)
_ADVICE = dict.fromkeys("`'\"", "end the string with the same mark") | {
    "^": "use .call(`pow`, exponent) for a power",
    "#": "remove the comment; only the wrapper form takes those",
    "{": 'fill in the value: an f-string starts with f"',
}


class Token(NamedTuple):
    kind: str  # a group of the pattern, or "end"
    text: str
    at: Spot

    def __str__(self) -> str:
        return "the end of the text" if self.kind == "end" else f"'{self.at}'"


def tokenize(text: str) -> Iterator[Token]:
    position = 0
    while position < len(text):
        if (found := _TOKEN.match(text, position)) is None:
            fix = _ADVICE.get(odd := text[position], "remove it; names are made of ASCII letters, digits and _")
            raise Spot(text, position, position + 1).error(f"the character {odd!r} has no meaning here", fix)
        if found.lastgroup != "space":
            yield Token(str(found.lastgroup), found[0], Spot(text, position, found.end()))
        position = found.end()
    yield Token("end", "", Spot(text, position, position))
