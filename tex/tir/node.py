"""Immutable nodes, and the traversals that every pass shares.

A node class is a list of annotated fields. Programs can be deep (a sum of 5,000 terms) and shared (30 inlined
diamonds), so the traversals keep their own stack and visit each node once.
"""

from __future__ import annotations

import inspect
import operator
import os
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import singledispatch
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast, dataclass_transform
from weakref import ref

from tex.errors import ExpressionError

if TYPE_CHECKING:
    from tex.tir.expr import Expr, Var

N = TypeVar("N", bound="Node")
T = TypeVar("T")

_interned: dict[tuple[object, ...], ref[Node]] = {}
_LEAST_ROOM = 1 << 14
_room = _LEAST_ROOM  # for entries, until the dead ones are dropped
_interning = threading.RLock()  # two threads that build one expression must get one object
if hasattr(os, "register_at_fork"):  # a fork must not hold it, as it may wait for an import that builds expressions
    os.register_at_fork(after_in_child=_interning._at_fork_reinit)  # type: ignore[attr-defined]
_NO_VARIABLES: frozenset[Var] = frozenset()


def _fingerprint(value: Any) -> object:
    """Key a field: numbers and text by value (0.0 is not -0.0), and all else by identity: the node keeps it alive."""
    kind = type(value)
    if kind is int or kind is str:
        return value
    if kind is tuple:
        return tuple(map(id, value))
    return repr(value) if kind is float else id(value)


def _intern(key: tuple[object, ...], node: N) -> N:
    with _interning:
        if (entry := _interned.get(key)) and (known := entry()) is not None:
            return cast("N", known)
        _interned[key] = ref(node)
        if len(_interned) > _room:
            _forget_the_dead()
    return node


def _forget_the_dead() -> None:
    """Drop the entries of dead nodes, all at once: a callback for each would cost as much as making it."""
    global _room
    for key, entry in _interned.copy().items():
        if entry() is None and _interned.get(key) is entry:
            del _interned[key]
    _room = max(_LEAST_ROOM, 3 * len(_interned))


@dataclass_transform(eq_default=False, frozen_default=True)
class _Record:
    """A class whose annotations become fields. A metaclass would make every `isinstance` and `match` slow."""

    __match_args__: ClassVar[tuple[str, ...]] = ()
    hints: ClassVar[tuple[str, ...]] = ()  # each field's annotation, as written
    _fingerprint: ClassVar[Callable[[object], object]]

    def __init_subclass__(cls) -> None:
        own = {field: hint for field, hint in inspect.get_annotations(cls).items() if not hint.startswith("ClassVar")}
        type.__setattr__(cls, "__match_args__", (*cls.__match_args__, *own))
        cls.hints = (*cls.hints, *own.values())
        cls._fingerprint = id if {"Expr", "DType"}.issuperset(cls.hints) else _fingerprint


class Node(_Record):
    """An expression or a statement. Its children are the fields that hold a node or a tuple of nodes."""

    interned: ClassVar[bool] = False  # whether each distinct node is built only once

    if TYPE_CHECKING:  # set once, by `_summarize`

        @property
        def children(self) -> tuple[Node, ...]: ...
        @property
        def variables(self) -> frozenset[Var]:
            """Every variable mentioned below. Its order is arbitrary, so use it only to test membership."""

        @property
        def reads(self) -> bool:
            """Whether anything below reads a tensor or a buffer, or may have effects."""

        @property
        def calls_out(self) -> bool:
            """Whether anything below calls external code, or makes a pointer for it."""

    else:

        def __new__(cls, *values: object, **named: object) -> Self:
            if len(values) != len(cls.hints):
                values = cls._completed(values, named)
            if cls.interned:
                key = cls, *map(cls._fingerprint, values)
                if (entry := _interned.get(key)) and (known := entry()) is not None:
                    return known
            if (converted := cls._converted(*values)) is not None:
                return cls(*converted)
            node = object.__new__(cls)
            node.__dict__.update(zip(cls.__match_args__, values))  # noqa: B905  (the keyword is slow)
            node._summarize(values)
            return _intern(key, node) if cls.interned else node

    @classmethod
    def _completed(cls, values: tuple[object, ...], named: Mapping[str, object]) -> tuple[object, ...]:
        """Find a value for each field: given by position, by name, or by default."""
        fields: tuple[str, ...] = cls.__match_args__
        if len(values) > len(fields):
            return cls._without_extras(values)
        for field in fields[len(values) :]:
            if field not in named and not hasattr(cls, field):
                raise ExpressionError(f"{cls.__name__} needs its {field}", fix=f"give its {', '.join(fields)}")
            values += (named[field] if field in named else getattr(cls, field),)
        return values

    @classmethod
    def _without_extras(cls, values: tuple[object, ...]) -> tuple[object, ...]:
        """Drop the optional fields that TVM's nodes end in, such as a span."""
        fields: tuple[str, ...] = cls.__match_args__
        if any(extra is not None and extra != {} for extra in values[len(fields) :]):
            raise ExpressionError(f"{cls.__name__} has {len(fields)} fields", fix=f"give its {', '.join(fields)}")
        return values[: len(fields)]

    @classmethod
    def _converted(cls, *values: Any) -> tuple[object, ...] | None:
        """Give the fields their proper types, if a user wrote `Select(c, 1, 0)` or `IntImm("int32", 1)`."""
        return None

    def _summarize(self, values: tuple[Any, ...]) -> None:
        children: tuple[Node, ...] = ()
        for value in values:
            if isinstance(value, Node):
                children += (value,)
            elif type(value) is tuple and value and isinstance(value[0], Node):
                children += value
        variables, reads, calls_out = _NO_VARIABLES, False, False
        for child in children:
            if not child.variables <= variables:
                variables = child.variables | variables if variables else child.variables
            reads, calls_out = reads or child.reads, calls_out or child.calls_out
        own = self.__dict__
        own["children"], own["variables"], own["reads"], own["calls_out"] = children, variables, reads, calls_out

    def fields(self) -> list[Any]:
        return [*map(self.__dict__.__getitem__, self.__match_args__)]

    def map(self, f: Callable[[Any], Node]) -> Self:
        """Apply `f` to each child, in order. The result is this very node if nothing changed."""
        return self.with_children([*map(f, self.children)])

    def with_children(self, new: Sequence[Node]) -> Self:
        if all(map(operator.is_, new, self.children)):
            return self
        return self._rebuilt(new)

    def _rebuilt(self, children: Sequence[Node]) -> Self:
        supply, values = iter(children), self.fields()
        for place, value in enumerate(values):
            if isinstance(value, Node):
                values[place] = next(supply)
            elif type(value) is tuple and value and isinstance(value[0], Node):
                values[place] = tuple(islice(supply, len(value)))
        return type(self)(*values)

    def replace(self, **changes: object) -> Self:
        return type(self)(*map(changes.get, self.__match_args__, self.fields()))

    def same_as(self, other: object) -> bool:
        return self is other

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed")

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), tuple(self.fields())  # so that copies are interned too

    def __repr__(self) -> str:
        return show(self)


@singledispatch
def show(node: object) -> str:
    """Print a node. `tex.tir.text`, which knows every kind, registers how."""
    return object.__repr__(node)


def are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    """Compare by identity, as `==` on expressions builds one. Lists of ids would not do: a freed node's is reused."""
    return len(first) == len(second) and all(map(operator.is_, first, second))


def walk(root: Node, skip: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Visit each distinct node once, children first and left to right, but not the subtrees that `skip` picks."""
    if skip is not None and skip(root):
        return
    seen, node, rest, stack = {id(root)}, root, iter(root.children), []
    while True:
        for child in rest:
            if (key := id(child)) not in seen:
                seen.add(key)
                if skip is None or not skip(child):
                    if child.children:
                        stack.append((node, rest))
                        node, rest = child, iter(child.children)
                        break
                    yield child
        else:
            yield node
            if not stack:
                return
            node, rest = stack.pop()


def find(root: Node, kind: type[N]) -> list[N]:
    """List the distinct nodes of one class, in the order of `walk`."""
    return [node for node in walk(root) if isinstance(node, kind)]


def rewrite(root: N, rule: Callable[[Any], Node], skip: Callable[[Node], bool] | None = None) -> N:
    """Apply `rule` to each node, after its children. The subtrees that `skip` picks stay as they are."""
    return rewrite_originals(root, lambda _, node: rule(node), skip)


def rewrite_originals(root: N, rule: Callable[[Any, Any], Node], skip: Callable[[Node], bool] | None = None) -> N:
    """Rewrite with a rule that takes each node as it was, and then as it is with its new children."""
    if skip is not None and skip(root):
        return root
    done: dict[int, Node] = {}
    node: Node = root
    rest, new, stack = iter(root.children), list[Node](), []
    while True:
        for child in rest:
            if (result := done.get(id(child))) is None:
                if skip is not None and skip(child):
                    result = child
                elif child.children:
                    stack.append((node, rest, new))
                    node, rest, new = child, iter(child.children), []
                    break
                else:
                    result = done[id(child)] = rule(child, child)
            new.append(result)
        else:
            result = done[id(node)] = rule(node, node.with_children(new))
            if not stack:
                return cast("N", result)
            node, rest, new = stack.pop()
            new.append(result)


def substitute(root: N, values: Mapping[Var, Expr]) -> N:
    """Replace variables, all at once."""
    wanted = frozenset(values)
    return rewrite_originals(root, values.get, lambda node: wanted.isdisjoint(node.variables))


Recursion = Generator[Any, Any, T]


def descend(call: Recursion[T]) -> T:
    """Run a recursive function on a stack of its own. It is a generator that writes `(yield f(x))` for `f(x)`.

    This serves the few traversals that carry something down the tree, which `rewrite` cannot.
    """
    stack: list[Recursion[Any]] = [call]
    result = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as returned:
            stack.pop()
            result = returned.value
    return cast("T", result)
