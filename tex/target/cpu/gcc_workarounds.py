"""What C source must begin with to get round four faults of GCC's.

GCC 12 vectorizes a load under a condition as a masked load. Where a loop has several of those from one array, as it
has once a short inner loop is unrolled, the result can be wrong. Vectorizing no conditions at all cures that, but can
be 40 times slower, so it is asked for only where such a group may arise.

It also vectorizes a sum or a maximum of truth values that is written out, or unrolled, as if each true one were -1.
Explicit vectors are not affected by either.

Its time and memory for choosing induction variables grow exponentially with the depth of a nest of loops.

It lets the arrays of different blocks share their place on the stack, and can then miss that a pointer into one, which
it has itself moved out of a loop, is still in use.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from tex.dtype import BOOL
from tex.tir.buffer import Buffer
from tex.tir.expr import TRUE, Add, Bitwise, Blend, BufferLoad, Cast, Const, Expr, Max, Min, Select, Sub
from tex.tir.faults import is_rare
from tex.tir.node import find
from tex.tir.queries.conditions import evaluated_children
from tex.tir.stmt import Allocate, BufferStore, For, IfThenElse, Stmt, statements

# Before GCC 12, this pragma also forgets the flags of the command line.
_WITHOUT = """\
#if defined(__GNUC__) && !defined(__clang__) /* these optimizations can go wrong here */
#pragma GCC optimize({}"wrapv", "no-strict-aliasing", "fp-contract=off")
#endif"""
_MOST_UNROLLED = 32  # iterations; GCC's own limit is half that
_DEEPEST_NEST = 20  # loops


def gcc_workarounds(bodies: Sequence[Stmt]) -> str:
    loops = (x for body in bodies for x in statements(body) if isinstance(x, For))
    options = ['"no-tree-loop-if-convert", '] if any(map(_may_group_masked_loads, loops)) else []
    options += ['"no-tree-slp-vectorize", '] if any(map(_counts_truth_values, bodies)) else []
    options += ['"no-ivopts", '] if any(_depth(body) > _DEEPEST_NEST for body in bodies) else []
    options += ['"stack-reuse=none", '] if any(map(_has_arrays_in_several_blocks, bodies)) else []
    return _WITHOUT.format("".join(options)) if options else ""


def _has_arrays_in_several_blocks(body: Stmt) -> bool:
    blocks = (x for x in statements(body) if isinstance(x, Allocate))
    return sum(any(x.scope == "local" for x in block.buffers) for block in blocks) > 1


def _depth(stmt: Stmt) -> int:
    deepest, stack = 0, [(stmt, 0)]
    while stack:
        part, depth = stack.pop()
        deepest = max(deepest, depth)
        stack += [(x, depth + isinstance(part, For)) for x in part.bodies]
    return deepest


def _counts_truth_values(body: Stmt) -> bool:
    """Whether `body` makes integers of conditions, and also combines integers that it reads."""
    scalars = [x for x in find(body, Expr) if x.reads and x.dtype.is_integer and x.dtype.lanes == 1]
    combines = any(isinstance(x, Add | Sub | Min | Max | Bitwise) and x.a.reads and x.b.reads for x in scalars)
    return combines and any(map(_is_truth_value, scalars))


def _is_truth_value(x: Expr) -> bool:
    match x:
        case Cast(_, value):
            return value.dtype is BOOL
        case Select(_, Const(), Const()) | Blend(_, Const(), Const()):
            return True
    return False


def _may_group_masked_loads(loop: For) -> bool:
    if not all(_may_be_unrolled(x) for x in statements(loop.body) if isinstance(x, For)):
        return False
    if any(map(_stops_the_vectorizer, statements(loop.body))):
        return False
    counts = Counter[Buffer]()
    for load, copies in _conditional_loads(loop.body, is_conditional=False):
        counts[load.buffer] += copies
    return any(count > 1 for count in counts.values())


def _stops_the_vectorizer(stmt: Stmt) -> bool:
    """Whether a statement has vectors already or may write down a fault, so that GCC leaves its loop alone."""
    return is_rare(stmt) or (isinstance(stmt, BufferStore) and stmt.value.dtype.lanes > 1)


def _may_be_unrolled(loop: For) -> bool:
    length = getattr(loop.extent, "value", None)
    return length <= _MOST_UNROLLED if isinstance(length, int) else bool(find(loop.extent, Min))


def _conditional_loads(stmt: Stmt, is_conditional: bool) -> Iterator[tuple[BufferLoad, int]]:
    """List the scalar loads under a condition, each with 2 if a loop repeats it, and otherwise 1."""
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
