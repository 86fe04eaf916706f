"""Runs of stores, as unrolling leaves them, and the neighbouring accesses in them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import TypeVar

from tex.arith.poly import Poly
from tex.tir.expr import Call, Expr, Ramp
from tex.tir.stmt import BufferStore, For, ForKind, Prefetch, SeqStmt, Stmt, seq

T = TypeVar("T")


def map_runs(stmt: Stmt, f: Callable[[list[BufferStore]], Stmt]) -> Stmt:
    """Apply `f` to each longest run of plain stores that stand directly in `stmt`."""
    if not isinstance(stmt, SeqStmt):
        return stmt
    runs = groupby(stmt.seq, lambda x: isinstance(x, BufferStore) and not x.calls_out)
    return seq(f(list(run)) if are_stores else seq(run) for are_stores, run in runs)  # type: ignore[arg-type]


def tile_updates(loop: For, name: str) -> list[tuple[BufferStore, Call]]:
    """List the statements of a loop with their values, if it only updates the same sums, each by a call of `name`."""
    body = loop.body.seq if isinstance(loop.body, SeqStmt) else (loop.body,)
    parts = [x for x in body if not isinstance(x, Prefetch)]
    calls = ((x, x.value) for x in parts if isinstance(x, BufferStore) and isinstance(x.value, Call))
    updates = [(store, call) for store, call in calls if call.name == name]
    places = (x for store, _ in updates for x in (*store.indices, store.predicate) if x is not None)
    is_plain = loop.kind is ForKind.SERIAL and not any(loop.loop_var in x.variables for x in places)
    return updates if len(updates) == len(parts) and is_plain else []


def start_of(index: Expr) -> Poly:
    """Give the offset of an access, or of its first lane."""
    return Poly.of(index.base if isinstance(index, Ramp) else index)


def neighbours(
    items: Iterable[tuple[object, Poly, T]], count: int, least: int | None = None, step: int = 1
) -> Iterator[list[T]]:
    """Group `(key, offset, item)` into `count` items with one key and with offsets that rise by `step`.

    Where there are not so many, `least` will do.
    """
    families: dict[object, dict[int, T]] = {}
    for key, offset, item in items:
        families.setdefault((key, frozenset(offset.terms.items())), {}).setdefault(offset.constant, item)
    for family in families.values():
        for first in sorted(family):
            length = next((n for n in range(count) if first + n * step not in family), count)
            if length >= (least or count):
                yield [family.pop(first + n * step) for n in range(length)]
