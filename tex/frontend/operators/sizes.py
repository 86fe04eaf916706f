"""Which dimensions of an operator's tensors vary: those that the user names, and those that have changed."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from tex.errors import ArgumentError
from tex.frontend.operators.calls import CallSpec, Forms, TensorSpec
from tex.target.target import Target
from tex.tir.indices import as_list

Dimension = tuple[int, int]  # the place of a tensor in a call, and of a dimension in that
Dynamic = bool | Mapping[str | int, int | Sequence[int]] | None

MULTIPLE = 16  # a size that it has always divided is taken for a multiple, which spares the loops their tails
_REMEMBERED = 16  # calls


def sizes_of(specs: Sequence[TensorSpec]) -> dict[Dimension, Any]:
    return {(t, d): n for t, x in enumerate(specs) for d, n in enumerate(x.shape)}


def check_dynamic(dynamic: Any) -> None:
    if dynamic is None or isinstance(dynamic, bool):
        return
    if not isinstance(dynamic, Mapping) or not all(type(n) is int for x in dynamic.values() for n in as_list(x)):
        fix = 'give True, False, or the dimensions of each argument by its name or its place, as in {"x": [0, 2]}'
        raise ArgumentError(f"dynamic cannot be {dynamic!r}", fix=fix, kind="wrong-type")


class VaryingSizes:
    """The shapes of the latest calls that have the same constants. `names` are those of the first arguments."""

    def __init__(self, dynamic: Dynamic, forms: Forms, names: Sequence[str]) -> None:
        self._dynamic, self._forms, self._names = dynamic, forms, names
        self._seen: dict[tuple[int, ...], deque[list[tuple[int, ...]]]] = {}  # by the tensors' numbers of dimensions
        self.is_told = dynamic is not None
        self.has_open_floats = dynamic is not False

    def note(self, specs: Sequence[TensorSpec]) -> None:
        seen, shapes = self._seen_like(specs), [x.shape for x in specs]
        self._named(specs)
        if shapes not in seen:
            seen.append(shapes)

    def groups(self, specs: Sequence[TensorSpec], may_follow_changes: bool) -> dict[tuple[Dimension, ...], int]:
        """Group the varying dimensions that have always been equal, and give each group a number that divides it."""
        named, groups = self._named(specs), dict[tuple[int, ...], list[Dimension]]()
        for dimension in sizes_of(specs):
            groups.setdefault(self._history(specs, dimension), []).append(dimension)
        follows = may_follow_changes and self._dynamic is not False
        varying = {}
        for sizes, group in groups.items():
            has_changed = len(set(sizes)) > 1
            if own := [x for x in group if x in named or (follows and has_changed)]:
                varying[tuple(own)] = MULTIPLE if has_changed and not any(n % MULTIPLE for n in sizes) else 1
        return varying

    def groupings(
        self, specs: Sequence[TensorSpec], symbols: Mapping[Dimension, Hashable], may_join: bool
    ) -> list[list[tuple[Dimension, ...]]]:
        """List ways to make variables of the dimensions for which a framework has symbols, the most general first.

        A definition may need those that are equal to be one, and one that equals a constant to be that constant.
        """
        sizes, history = sizes_of(specs), partial(self._history, specs)
        constants = {n for x, n in sizes.items() if x not in symbols}

        def grouped(key: Callable[[Dimension], Hashable], without: Collection[int] = ()) -> list[tuple[Dimension, ...]]:
            own = {x: key(x) for x in symbols if sizes[x] not in (0, 1, *without)}
            return [tuple(x for x in own if own[x] == each) for each in dict.fromkeys(own.values())]

        ways = [grouped(history if may_join else symbols.get), grouped(sizes.get), grouped(sizes.get, constants)]
        return [x for n, x in enumerate(ways) if x and x not in ways[:n]]

    def _history(self, specs: Sequence[TensorSpec], dimension: Dimension) -> tuple[int, ...]:
        """List a dimension's size in this call and in the latest ones."""
        t, d = dimension
        return specs[t].shape[d], *(shapes[t][d] for shapes in self._seen_like(specs))

    def _seen_like(self, specs: Sequence[TensorSpec]) -> deque[list[tuple[int, ...]]]:
        return self._seen.setdefault(tuple(len(x.shape) for x in specs), deque(maxlen=_REMEMBERED))

    def _named(self, specs: Sequence[TensorSpec]) -> Collection[Dimension]:
        if not isinstance(self._dynamic, Mapping):
            return sizes_of(specs) if self._dynamic else []
        places = iter(range(len(specs)))
        args, named = CallSpec(self._forms, tuple(specs), Target("c")).arguments([], lambda *_: _Place(next(places)))
        arguments: dict[Any, Any] = dict(enumerate(args)) | dict(zip(self._names, args, strict=False)) | named
        found = []
        for name, dimensions in self._dynamic.items():
            if name not in arguments and name not in self._names:
                what = f"dynamic names {name!r}, which is no argument"
                raise ArgumentError(
                    what, fix=f"name one of {', '.join(map(repr, arguments))}", kind="argument-mismatch"
                )
            for t, d in (
                (t, d) for t in as_list(arguments.get(name)) for d in as_list(dimensions) if type(t) is _Place
            ):
                if not -(count := len(specs[t].shape)) <= d < count:
                    what = f"dynamic names dimension {d} of {name!r}, which has {count}"
                    raise ArgumentError(what, fix="count the dimensions from 0", kind="argument-mismatch")
                found.append((int(t), d % count))
        return found


class _Place(int):
    """That of a tensor among a call's tensors."""
