"""Whether two pieces of IR are the same but for the names of what they declare."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tex.errors import TexError
from tex.relay import expr as relay
from tex.relay.ty import Type
from tex.tir.axis import IterVar
from tex.tir.buffer import Buffer
from tex.tir.expr import CommReducer, Const, Let, Reduce, Var
from tex.tir.function import PrimFunc
from tex.tir.node import Node
from tex.tir.stmt import Allocate, For, LetStmt


class _Differ(TexError, ValueError):
    """A failed comparison, which is also the ValueError that TVM raises."""


def structural_equal(lhs: object, rhs: object, map_free_vars: bool = False) -> bool:
    """Tell whether two pieces of IR are the same but for the names of what they declare.

    Variables that neither side declares must be the very same, unless `map_free_vars` lets them pair up too.
    """
    return _first_difference(lhs, rhs, map_free_vars) is None


def assert_structural_equal(lhs: object, rhs: object, map_free_vars: bool = False) -> None:
    if (pair := _first_difference(lhs, rhs, map_free_vars)) is not None:
        raise _Differ(
            f"the two sides differ: one has `{pair[0]!r}` where the other has `{pair[1]!r}`",
            fix="print both sides to compare them; if only their variables differ, pass map_free_vars=True",
        )


def _first_difference(lhs: object, rhs: object, all_may_pair: bool) -> tuple[object, object] | None:
    declared: set[int] = set()
    partners: tuple[dict[int, object], dict[int, object]] = {}, {}
    seen: dict[tuple[int, int], object] = {}  # it keeps the pairs alive, so that no id is used again
    stack: list[tuple[Any, Any]] = [(lhs, rhs)]
    while stack:
        a, b = pair = stack.pop()
        if seen.setdefault((id(a), id(b)), pair) is not pair:
            continue
        all_may_pair |= isinstance(a, PrimFunc)  # which has no free variables
        declared.update(map(id, _declarations(a)))
        if isinstance(a, Var | Buffer | relay.Var):
            may_pair = a is b or all_may_pair or id(a) in declared
            if not may_pair or partners[0].setdefault(id(a), b) is not b or partners[1].setdefault(id(b), a) is not a:
                return pair
        (label, parts), (other_label, other_parts) = _split(a), _split(b)
        if label != other_label or len(parts) != len(other_parts):
            return pair
        stack += reversed(list(zip(parts, other_parts, strict=True)))
    return None


def _declarations(x: object) -> tuple[object, ...]:
    match x:
        case For(var) | LetStmt(var):
            return (var,)
        case Let(names) | Allocate(names):
            return names
        case relay.Function(params=params):
            return tuple(params)
        case Reduce(combiner, _, axes):
            return *combiner.lhs, *combiner.rhs, *(axis.var for axis in axes)
    return ()


def _split(x: Any) -> tuple[object, list[Any]]:
    """Split a piece of IR into what must be equal as it stands, and the parts to compare in turn.

    Names and source positions are neither.
    """
    match x:
        case Var():
            return (Var, x.dtype, getattr(x, "tag", "")), []
        case Const(dtype, value):
            return (Const, dtype, repr(value)), []
        case Node():
            return type(x), x.fields()
        case Buffer():
            return (Buffer, x.dtype, x.scope), [x.shape, x.strides]
        case IterVar():
            return (IterVar, x.kind), [x.var, x.dom]
        case CommReducer():
            return CommReducer, [x.lhs, x.rhs, x.result, x.identity_element]
        case PrimFunc():
            return PrimFunc, [x.params, x.body]
        case relay.Var() | relay.Constant():
            data = x.data.numpy().tobytes() if isinstance(x, relay.Constant) else None
            return (x.known_type, data), []
        case relay.Expr():
            return (type(x), *(getattr(x, part, None) for part in ("op", "attrs", "index"))), list(x.parts)
        case Mapping():
            return (Mapping, frozenset(x)), [x[key] for key in sorted(x, key=str)]
        case list() | tuple():
            return list, list(x)
    return (x if isinstance(x, str | int | float | Type) else (object, id(x))), []
