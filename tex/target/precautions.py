"""What C source must begin with to get round a fault of GCC's.

GCC 12 vectorizes a load under a condition as a masked load. Where a loop has several of those from one array, as it
has once a short inner loop is unrolled, the result can be wrong. Vectorizing no conditions at all cures that, but can
be 40 times slower, so it is asked for only where such a group may arise. Explicit vectors are not affected.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from tex.tir.buffer import Buffer
from tex.tir.conditions import evaluated_children
from tex.tir.expr import TRUE, BufferLoad, Expr, Min
from tex.tir.node import find
from tex.tir.stmt import For, IfThenElse, Stmt, statements

NO_MASKED_LOADS = """\
#if defined(__GNUC__) && !defined(__clang__) /* it can vectorize neighbouring loads under conditions wrongly */
#pragma GCC optimize("no-tree-loop-if-convert", "wrapv", "no-strict-aliasing")
#endif"""
_MOST_UNROLLED = 32  # iterations; GCC's own limit is half that


def precautions(bodies: Iterable[Stmt]) -> str:
    loops = (x for body in bodies for x in statements(body) if isinstance(x, For))
    return NO_MASKED_LOADS * any(map(_may_group_masked_loads, loops))


def _may_group_masked_loads(loop: For) -> bool:
    if not all(_may_be_unrolled(x) for x in statements(loop.body) if isinstance(x, For)):
        return False
    counts = Counter[Buffer]()
    for load, copies in _conditional_loads(loop.body, is_conditional=False):
        counts[load.buffer] += copies
    return any(count > 1 for count in counts.values())


def _may_be_unrolled(loop: For) -> bool:
    length = getattr(loop.extent, "value", None)
    return length <= _MOST_UNROLLED if isinstance(length, int) else bool(find(loop.extent, Min))


def _conditional_loads(stmt: Stmt, is_conditional: bool) -> Iterator[tuple[BufferLoad, int]]:
    """The scalar ones, each with 2 if a loop repeats it, and otherwise 1."""
    stack = [(x, is_conditional) for x in stmt.children if isinstance(x, Expr)]
    seen: dict[tuple[int, bool], Expr] = {}
    while stack:
        x, is_under = stack.pop()
        if x.reads and (id(x), is_under) not in seen:
            seen[id(x), is_under] = x
            stack += [(child, is_under or needed is not TRUE) for child, needed in evaluated_children(x)]
    for (key, is_under), x in seen.items():
        if is_under and (key, False) not in seen and isinstance(x, BufferLoad) and x.dtype.lanes == 1:
            yield x, 1
    for part in (x for x in stmt.children if isinstance(x, Stmt)):
        for load, copies in _conditional_loads(part, is_conditional or isinstance(stmt, IfThenElse)):
            yield load, 2 if isinstance(stmt, For) else copies
