"""Ask the cache, a line at a time, for the box of a buffer that a later iteration will read."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from tex.arith.extremes import highest, is_unbounded, lowest
from tex.arith.facts import Facts
from tex.arith.poly import Poly, integer
from tex.arith.simplify import maximum, minimum, normalize
from tex.dtype import INT32
from tex.schedule.hints import Lookahead
from tex.schedule.relations import ceil_div
from tex.tir.axis import Range
from tex.tir.buffer import Buffer, row_major
from tex.tir.expr import ONE, ZERO, Add, BufferLoad, Expr, FloorDiv, FloorMod, Max, Min, Mul, Select, Var, const
from tex.tir.faults import passing, tests_in
from tex.tir.indices import with_values
from tex.tir.node import Node, find, rewrite
from tex.tir.queries.conditions import is_inside
from tex.tir.queries.memory import buffers_read, free_names
from tex.tir.stmt import For, ForKind, Prefetch, Stmt, loop, map_bodies, seq

_LINE_BYTES = 64

_Box = list[tuple[Poly, Poly]]


def with_prefetch(buffer: Buffer, var: Var, hint: Lookahead, body: Stmt) -> Stmt:
    """Make `body`, that of the loop over `var`, fetch what it will read later."""
    boxes = _boxes_ahead(buffer, var, hint.distance, body)
    if not hint.is_spread:
        return seq([*(_at_once(buffer, box) for box in boxes), body])
    for box in boxes:
        first, last = (row_major(ends, buffer.shape) for ends in zip(*((x, x + n - 1) for x, n in box), strict=True))
        body = _spread(buffer, [x for x, _ in box], last - first + 1, body, ZERO, ONE, Facts())
    return body


def _boxes_ahead(buffer: Buffer, var: Var, distance: Expr, body: Stmt) -> list[list[Range]]:
    known, facts = free_names(body), Facts()
    body = passing(body, set(tests_in(body)))
    boxes = [box for box in _boxes(buffer, body, facts) if all(_is_known(end, known) for span in box for end in span)]
    if len({tuple(end.expr() for span in box for end in span) for box in boxes}) > 1:  # gathered rows may be far apart
        boxes = [box for box in boxes if not any(end.expr().reads for span in box for end in span)]
    by_pace: dict[object, list[_Box]] = {}  # reads that move apart, as `A[i]` and `A[n - i]` do, get a box each
    for box in boxes if buffer in known else ():
        by_pace.setdefault(tuple(low.slope(var) for low, _ in box), []).append(box)
    return [moved for own in by_pace.values() if (moved := _moved(var, distance, own)) is not None]


def _moved(var: Var, distance: Expr, boxes: list[_Box]) -> list[Range] | None:
    """Join boxes, and move them ahead. One whose size is unknown gives None."""
    facts, ranges = Facts(), []
    for spans in zip(*boxes, strict=True):
        low = reduce(lambda a, b: minimum(a, b, facts), (low for low, _ in spans))
        high = reduce(lambda a, b: maximum(a, b, facts), (high for _, high in spans))
        if (width := (high - low + 1).expr()).reads or is_unbounded(width):
            return None
        ahead = rewrite(with_values(low.expr(), {var: Add(var, distance)}), _read_on, lambda x: not x.reads)
        ranges.append(Range(ahead, width))
    return ranges


def _at_once(buffer: Buffer, box: list[Range]) -> Stmt:
    steps = [ONE if n < len(box) - 1 else _line(buffer) for n in range(len(box))]
    lines = [Var(f"{buffer.name}.ahead", INT32) for _ in box]
    indices = (Add(x.min, Mul(line, step)) for x, line, step in zip(box, lines, steps, strict=True))
    stmt: Stmt = Prefetch(BufferLoad(buffer, tuple(indices)))
    for x, line, step in reversed([*zip(box, lines, steps, strict=True)]):
        stmt = loop(line, ceil_div(x.extent, step), stmt)
    return stmt


def _spread(buffer: Buffer, start: list[Expr], size: Expr, stmt: Stmt, step: Expr, steps: Expr, facts: Facts) -> Stmt:
    """Fetch `size` elements evenly, at most a line in each step of the innermost serial loop that reads the buffer.

    `stmt` is that `step` of so many `steps`.
    """
    if buffer not in buffers_read(stmt):
        return stmt
    if not isinstance(stmt, For):
        return map_bodies(stmt, lambda x: _spread(buffer, start, size, x, step, steps, facts))
    count = highest(normalize(stmt.extent, facts), facts.loops.keys(), facts).expr()
    if stmt.kind is not ForKind.SERIAL or count.reads or is_unbounded(count):
        return stmt
    step, steps = step * count + (stmt.loop_var - stmt.min), steps * count
    body = _spread(buffer, start, size, stmt.body, step, steps, facts.within(stmt.loop_var, stmt.min, stmt.extent))
    if start and count is not ONE and not any(x.element.buffer is buffer for x in find(body, Prefetch)):
        stride = Min(ceil_div(size, Max(steps, ONE)), _line(buffer))
        body = seq([Prefetch(BufferLoad(buffer, (*start[:-1], start[-1] + step * stride))), body])
    return stmt.replace(body=body)


def _line(buffer: Buffer) -> Expr:
    return integer(_LINE_BYTES // buffer.dtype.itemsize)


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
