"""Ask the cache, a line at a time, for the box of a buffer that a later iteration will read."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from tex.arith.extremes import highest, is_unbounded, lowest
from tex.arith.facts import Facts
from tex.arith.poly import Poly, integer
from tex.arith.simplify import maximum, minimum, normalize
from tex.dtype import INT32
from tex.schedule.relations import ceil_div
from tex.tir.buffer import Buffer, row_major
from tex.tir.expr import ONE, Add, BufferLoad, Expr, FloorDiv, FloorMod, Mul, Select, Var, const
from tex.tir.faults import passing, tests_in
from tex.tir.indices import with_values
from tex.tir.node import Node, find, rewrite
from tex.tir.queries.conditions import is_inside
from tex.tir.queries.memory import buffers_read, free_names
from tex.tir.stmt import NOTHING, For, Prefetch, Stmt, loop, seq

_LINE_BYTES = 64

_Box = list[tuple[Poly, Poly]]


def prefetch(buffer: Buffer, var: Var, distance: Expr, body: Stmt) -> Stmt:
    """Fetch what `body`, that of the loop over `var`, will read later."""
    known, facts = free_names(body), Facts()
    body = passing(body, set(tests_in(body)))
    boxes = [box for box in _boxes(buffer, body, facts) if all(_is_known(end, known) for span in box for end in span)]
    if len({tuple(end.expr() for span in box for end in span) for box in boxes}) > 1:  # gathered rows may be far apart
        boxes = [box for box in boxes if not any(end.expr().reads for span in box for end in span)]
    by_pace: dict[object, list[_Box]] = {}  # reads that move apart, as `A[i]` and `A[n - i]` do, get a box each
    for box in boxes if buffer in known else ():
        by_pace.setdefault(tuple(low.slope(var) for low, _ in box), []).append(box)
    return seq(_fetch(buffer, var, distance, own) for own in by_pace.values())


def _fetch(buffer: Buffer, var: Var, distance: Expr, boxes: list[_Box]) -> Stmt:
    facts = Facts()
    loops, indices = [], []
    for dimension, spans in enumerate(zip(*boxes, strict=True)):
        low = reduce(lambda a, b: minimum(a, b, facts), (low for low, _ in spans))
        high = reduce(lambda a, b: maximum(a, b, facts), (high for _, high in spans))
        step = integer(_LINE_BYTES // buffer.dtype.itemsize) if dimension == len(buffer.shape) - 1 else ONE
        if (width := (high - low + 1).expr()).reads or is_unbounded(width):
            return NOTHING
        loops.append((Var(f"{buffer.name}.ahead", INT32), ceil_div(width, step)))
        ahead = rewrite(with_values(low.expr(), {var: Add(var, distance)}), _read_on, lambda x: not x.reads)
        indices.append(Add(ahead, Mul(loops[-1][0], step)))
    stmt: Stmt = Prefetch(BufferLoad(buffer, tuple(indices)))
    for line, count in reversed(loops):
        stmt = loop(line, count, stmt)
    return stmt


def _is_known(end: Poly, known: dict[Buffer | Var, None]) -> bool:
    x = end.expr()
    return (x.reads or not is_unbounded(x)) and all(name in known for name in (*x.variables, *buffers_read(x)))


def _read_on(node: Node) -> Node:
    """Make an index that is data safe to read early. Past the end of its row, it is taken from the next."""
    if not isinstance(node, BufferLoad) or not node.indices:
        return node
    shape, flat = node.buffer.shape, row_major(node.indices, node.buffer.shape)
    inner = [reduce(Mul, shape[n + 1 :], ONE.as_expr()) for n in range(len(shape))]
    indices: list[Expr] = [FloorMod(FloorDiv(flat, size), extent) for size, extent in zip(inner, shape, strict=True)]
    indices[0] = FloorDiv(flat, inner[0])
    return Select(is_inside([flat], [node.buffer.size]), node.replace(indices=tuple(indices)), const(0, node.dtype))


def _boxes(buffer: Buffer, stmt: Stmt, facts: Facts) -> Iterator[_Box]:
    inside = facts.within(stmt.loop_var, stmt.min, stmt.extent) if isinstance(stmt, For) else facts
    for child in stmt.children:
        if isinstance(child, Stmt):
            yield from _boxes(buffer, child, inside)
            continue
        for load in (x for x in find(child, BufferLoad) if x.buffer is buffer):
            indices, running = [normalize(index, facts) for index in load.indices], facts.loops.keys()
            if not any(atom.reads and atom.variables & running for index in indices for atom in index.atoms):
                yield [(lowest(index, running, facts), highest(index, running, facts)) for index in indices]
