"""A kernel's text and the names that it captures. The text is only ever parsed."""

from __future__ import annotations

import ast
import builtins
import contextlib
import inspect
import linecache
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import FunctionType
from typing import Any

from tex.base.cached_property import cached_property
from tex.errors import ArgumentError, ExpressionError, Span

_USE_THE_LANGUAGE = "write it with what docs/hybrid.md#the-language lists"


def not_in_language(what: str, *, why: str = "", fix: str = _USE_THE_LANGUAGE) -> ExpressionError:
    return ExpressionError(what, why=why, fix=fix, kind="kernel-language")


class Source:
    def __init__(self, function: Callable[..., Any], marks_are_hints: bool) -> None:
        if not isinstance(function, FunctionType) or function.__name__ == "<lambda>":
            raise not_in_language(f"a kernel is a function made with def, not {function!r}")
        self.function, self.name, self.marks_are_hints = function, function.__name__, marks_are_hints
        self.filename = function.__code__.co_filename
        linecache.checkcache(self.filename)
        self._lines = linecache.getlines(self.filename, function.__globals__)  # now, as the file may be edited later

    @cached_property
    def definition(self) -> ast.FunctionDef:
        code = self.function.__code__
        for node in _definitions("".join(self._lines)):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            if node.name == code.co_name and first == code.co_firstlineno:
                return node
        raise not_in_language(
            f"the source of {self.name} cannot be found",
            why=f"a kernel is compiled from its text, and {self.filename} does not hold it",
            fix="define it in a file or in a notebook cell",
        )

    def span(self, node: ast.stmt) -> Span:
        return Span(self.filename, node.lineno)

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
        """Return the value of each parameter."""
        signature = inspect.signature(self.function, follow_wrapped=False)  # with the defaults that it has now
        if any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in signature.parameters.values()):
            raise not_in_language(f"{self.name} takes *args or **kwargs", fix="name each parameter, or pass a list")
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(
                f"cannot call {self.name}{signature}: {error}", fix="pass one value for each of its parameters"
            ) from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def is_local(self, name: str) -> bool:
        return name in self.function.__code__.co_varnames

    def captured(self) -> dict[str, Any]:
        """Return what the function's free names stand for now."""
        names = vars(builtins) | self.function.__globals__
        for name, cell in zip(self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is still empty
                names[name] = cell.cell_contents
        return names


def hides_language(value: object) -> bool:
    """Tell whether a user's value takes a name from the language.

    A user's constant or kernel named `grid` keeps its meaning, but `from math import exp` changes nothing.
    """
    return isinstance(value, Source) or not callable(value)


@lru_cache(maxsize=8)
def _definitions(text: str) -> list[ast.FunctionDef]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it compiled the file
            return [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef)]
    except SyntaxError:
        return []
