"""That a reordered band still makes each pair of clashing accesses in the order of the source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tex.arith.facts import Facts
from tex.schedule.accesses import Access, are_equal, find_clash, is_earlier, rival_pairs, value_at
from tex.schedule.hybrid.loops import Rearranged
from tex.tir import expr as e
from tex.tir.axis import AxisKind, IterVar
from tex.tir.expr import BufferLoad, Expr, Var
from tex.tir.memory import buffers_read
from tex.tir.node import substitute
from tex.tir.stmt import BufferStore


def find_swap(band: Rearranged, accesses: Sequence[Access], facts: Facts) -> tuple[bool, str] | None:
    """None if the order is proved to be kept. Otherwise whether it is sure not to be, and why."""
    inside = [x for x in accesses if band.variables[0] in set(x.variables)]
    if not inside:
        return None
    depth = next(place for place, var in enumerate(inside[0].variables) if var is band.variables[0])
    loops, doubt = slice(depth, depth + len(band.variables)), None
    for a, b in _ordered_pairs([x for x in inside if x.allocation_depth() <= depth], depth):
        first, second = (_values(band, x, loops) for x in (a, b))
        swapped = [
            is_earlier([*first.values()], [*second.values()]),
            is_earlier(b.variables[loops], a.variables[loops]),
        ]
        if a.place[:-1] == b.place[:-1] and _accumulates(a):  # which `reduce` allows to be done in any order
            fixed = [axis for axis in first if axis.kind is not AxisKind.REDUCE]
            swapped.append(e.negate(are_equal([first[x] for x in fixed], [second[x] for x in fixed])))
        found = find_clash(a, b, swapped, facts)
        if (example := found.example) is not None:
            early, late = (_iteration(x, example) for x in (first, second))
            return True, f"{early} {a.verb} {a.element(example)} before {late} {b.verb} it, and this order swaps them"
        if not found.is_empty:
            doubt = False, f"two iterations that it swaps may touch the same element of {a.buffer.name}"
    return doubt


def _ordered_pairs(accesses: Sequence[Access], depth: int) -> Iterator[tuple[Access, Access]]:
    for a, b in rival_pairs(accesses):
        yield a, b.again(depth)
        if a is not b:
            yield b, a.again(depth)


def _values(band: Rearranged, access: Access, loops: slice) -> dict[IterVar, Expr]:
    own = dict(zip(band.variables, access.variables[loops], strict=True))
    return {axis: substitute(value, own) for axis, value in band.values.items()}


def _iteration(values: Mapping[IterVar, Expr], example: Mapping[Var, int]) -> str:
    return f"({', '.join(f'{axis.name}={value_at(x, example)}' for axis, x in values.items())})"


def _accumulates(access: Access) -> bool:
    """Whether its statement is `x = x + term` or the like."""
    store = access.path[-1][0]
    if not isinstance(store, BufferStore) or not isinstance(store.value, e.Add | e.Sub | e.Mul | e.Min | e.Max):
        return False
    total, (a, b) = BufferLoad(store.buffer, store.indices), (store.value.a, store.value.b)
    term = b if a is total else a if b is total and not isinstance(store.value, e.Sub) else total
    return store.buffer not in buffers_read(term)
