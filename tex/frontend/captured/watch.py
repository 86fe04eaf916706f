"""A watch on all that some functions may read: globals, cells, defaults, attributes and items, through all they call.

It errs towards "changed". A read in a branch that never runs counts too, and a watch that cannot see never holds.
"""

from __future__ import annotations

import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import resolve_name
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tex.frontend.captured.paths import Lookup, paths_in
from tex.frontend.captured.snapshots import CODE, Snapshot, Unwatchable

Read = Callable[[], Any]

_LIBRARIES = {*sys.stdlib_module_names, "tex", "numpy", "torch", "tensorflow", "keras"} - {"os"}  # for `getenv`
_SEEING_ALL = "globals", "eval", "exec"
_IMMUTABLE = {type(None), bool, int, float, complex, str, bytes, range}
_MOST_READS = 4096  # beyond which it is quicker to run a definition again
_MOST_ITEMS = 32  # of a list that is compared item by item
_MISSING = object()


class Watch:
    """The values that some functions read. Those that are used whole are compared by state, the rest by identity."""

    def __init__(self, sources: Sequence[object]) -> None:
        self._reads: list[Read] = []
        self._values: list[object] = []  # that those gave
        self._wholes: list[Read] = []
        self._places: set[tuple[int | None, object]] = set()  # the owner's identity, or None for a global; the key
        self._seen: dict[tuple[int, int], object] = {}
        self._state: Snapshot | None = None
        self.is_blind = False
        self.words: set[str] = set()  # the names and the texts in the user's code
        try:
            for source in sources:
                self._use(source, partial(lambda x: x, source))
            self._state = Snapshot([read() for read in self._wholes]) if self._wholes else None
        except (Unwatchable, RecursionError):
            self.is_blind, self._reads, self._values, self._wholes, self._seen = True, [], [], [], {}

    def holds(self) -> bool:
        """Whether nothing has changed, for certain."""
        try:
            return (
                not self.is_blind
                and all(map(operator.is_, map(operator.call, self._reads), self._values))
                and (self._state is None or Snapshot([read() for read in self._wholes]).content == self._state.content)
            )
        except Exception:  # what was there is gone, or can no longer be seen
            return False

    @property
    def objects(self) -> list[object]:
        """The objects that it looks at, or into."""
        return [*self._values, *(x for _, x in ({} if self._state is None else self._state.memo.copy()).values())]

    def would_see(self, owners: Collection[int], keys: Collection[str]) -> bool:
        """Whether it may matter if the objects with these identities change, and if any with these names are set."""
        wholes = {} if self._state is None else self._state.memo.copy()
        return any(x in wholes for x in owners) or any(
            key in keys if owner is None else owner in owners and (key is None or key in keys)
            for owner, key in self._places
        )

    def _pin(self, read: Read) -> Any:
        if len(self._reads) > _MOST_READS:
            raise Unwatchable
        self._reads.append(read)
        self._values.append(read())
        return self._values[-1]

    def _follow(self, read: Read, steps: Sequence[Lookup]) -> None:
        try:
            value = read()
        except Exception:  # a branch that never runs may name what is not there
            self._pin(partial(_or_missing, read))
            return
        if value is not read():  # a property may make it anew
            self._use_whole(read)
        elif not steps or type(value) in _IMMUTABLE:
            self._use(self._pin(read), read)
        else:
            self._step(self._pin(read), steps[0], steps[1:])

    def _step(self, owner: Any, step: Lookup, rest: Sequence[Lookup]) -> None:
        if step.kind == "item":
            self._places.add((id(owner), None))
            is_added = isinstance(owner, defaultdict) and step.key not in owner
            self._follow(partial(dict.get if is_added else operator.getitem, owner, step.key), rest)
            return
        self._places.add((None if isinstance(owner, ModuleType) else id(owner), step.key))
        value = _or_missing(read := partial(getattr, owner, step.key))
        if isinstance(owner, ModuleType) and _is_library(owner.__name__) and callable(value) and not rest:
            self._pin(read)
        elif isinstance(value, MethodType) and value.__self__ is _or_missing(lambda: read().__self__) and not rest:
            for part in "__func__", "__self__":
                self._pin(partial(operator.attrgetter(f"{step.key}.{part}"), owner))
            self._use(value, read)
        else:
            self._follow(read, rest)

    def _use(self, value: Any, read: Read) -> None:
        """Watch a value that may be used in any way."""
        if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType) and _is_users(value.__func__):
            self._enter(value.__func__, value.__self__)
        elif isinstance(value, CODE):
            self._enter(value)
        elif type(value) in _IMMUTABLE or value is _MISSING or not self._is_new(value):
            return
        elif type(value) in (list, tuple) and len(value) <= _MOST_ITEMS:
            self._pin(value.__len__)
            self._places.add((id(value), None))
            for place in range(len(value)):
                self._follow(partial(value.__getitem__, place), ())
        else:
            self._use_whole(read)

    def _use_whole(self, read: Read) -> None:
        self._wholes.append(read)
        for code in (x for x in Snapshot(read()).named if isinstance(x, CODE)):
            self._enter(code)

    def _is_new(self, value: object, owner: object = _MISSING) -> bool:
        is_new = (key := (id(value), id(owner))) not in self._seen
        self._seen[key] = value, owner
        return is_new

    def _enter(self, code: Any, owner: object = _MISSING) -> None:
        """Watch a function, perhaps as a method of `owner`; or all the members of a class or a module."""
        if not self._is_new(code, owner):
            return
        self.words.add(getattr(code, "__name__", ""))  # which the user may have imported under another
        if isinstance(code, FunctionType):
            self._enter_function(code, owner)
            return
        for space in code.__mro__ if isinstance(code, type) else [code]:
            if not _is_library(space.__module__ if isinstance(space, type) else space.__name__):
                self._follow(partial(len, members := vars(space)), ())
                for name in [x for x in members if _is_member(x, members[x])]:
                    self._places.add((None, name))
                    self._follow(partial(members.get, name), ())

    def _enter_function(self, function: FunctionType, owner: object) -> None:
        """Watch what a function reads. Of a library's, only the cells count: a decorator keeps the user's there."""
        code, cells = function.__code__, function.__closure__ or ()
        self._places |= {(id(cell), "cell_contents") for cell in cells}
        reads = (partial(getattr, cell, "cell_contents") for cell in cells)
        own: dict[str, Read] = dict(zip(code.co_freevars, reads, strict=True))
        if not _is_users(function):
            for read in own.values():
                self._follow(read, ())
            return
        self.words.update(_words_in(code))
        if owner is not _MISSING and code.co_argcount:
            own[code.co_varnames[0]] = lambda: owner
        elif owner is not _MISSING:
            self._use(owner, lambda: owner)
        self._pin(partial(getattr, function, "__code__"))  # which a notebook's autoreload replaces
        for name in (x for x in ("__defaults__", "__kwdefaults__", "__dict__") if getattr(function, x)):
            self._follow(partial(getattr, function, name), ())
        for scope, name, steps in paths_in(code):
            if scope == "global":
                if name in _SEEING_ALL:
                    raise Unwatchable
                self._places.add((None, name))
                self._follow(partial(function.__globals__.get, name, _MISSING), steps)
            elif scope == "module":
                with suppress(ImportError):
                    whole = resolve_name(name, function.__globals__.get("__package__"))
                    for module in {whole, whole.partition(".")[0]}:
                        self._follow(partial(sys.modules.get, module), ())
            elif name in own:
                self._follow(own[name], steps)


def _words_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for x in code.co_consts:
        yield from _words_in(x) if isinstance(x, CodeType) else [x] if isinstance(x, str) else ()


def _or_missing(read: Read) -> Any:
    try:
        return read()
    except Exception:
        return _MISSING


def _is_library(module: object) -> bool:
    """Whether a module's functions depend on their arguments alone, as far as a definition is concerned."""
    return str(module).partition(".")[0] in _LIBRARIES


def _is_users(function: FunctionType) -> bool:
    return not _is_library(function.__globals__.get("__name__"))


def _is_member(name: str, value: object) -> bool:
    """Whether the user defined a member of a class or a module, which Python did not merely note there."""
    return callable(value) or not (name.startswith("__") or name == "_abc_impl")
