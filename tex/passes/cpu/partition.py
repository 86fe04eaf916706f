"""Give each loop an interior in which its guards, paddings and clamps have nothing to do.

for i in range(7):                       for i in range(6):
    for j in vectorized(8):                  for j in vectorized(8):
        if i * 8 + j < 50:         =>            B[i * 8 + j] = 0
            B[i * 8 + j] = 0             for i in range(6, 7):
                                             ...as before

A serial loop is cut into ranges. Where that cannot be done, or would copy much code, the loop chooses between two
bodies in each iteration. Borders are partitioned again, while the code stays small.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tex.arith.division import floor_div
from tex.arith.extremes import highest, lowest
from tex.arith.facts import Facts, opposite, slack
from tex.arith.poly import Poly
from tex.arith.simplify import maximum, minimum, nonnegative, simplify
from tex.passes.common.context import map_in_context
from tex.passes.common.unroll import expands, unrolled_size
from tex.passes.cpu.dot_products import most_terms_at_once
from tex.tir import expr as e
from tex.tir.expr import FALSE, TRUE, Expr, Var
from tex.tir.faults import is_rare
from tex.tir.node import Node, rewrite, walk
from tex.tir.queries.conditions import conjoin, conjuncts
from tex.tir.queries.memory import count_stores
from tex.tir.stmt import (
    Allocate,
    BufferStore,
    For,
    ForKind,
    IfThenElse,
    LetStmt,
    SeqStmt,
    Stmt,
    rewrite_statements,
    seq,
    statements,
)

_BUDGET = 512  # stores, after unrolling, that a border may hold and still be partitioned; each level has a quarter
_SMALL_BODY = 8  # stores that are cheap to write out three times
_LARGE_BODY = 24  # stores that are dear to write out twice
_LONG_RUN = 256  # stores under one guard, beside which its test costs nothing
_MOST_GROWTH, _MOST_NEW_LOOPS = 4, 96


class _Budget(NamedTuple):
    stores: int
    is_interior: bool = True  # of all enclosing loops, which is always worth its code


class _Rewrite(NamedTuple):
    """A way to simplify a body: wherever `slack` is not negative, `node` is the same as `simpler`."""

    node: Expr
    simpler: Expr
    slack: Poly
    can_wait: bool = False  # for an inner loop, so that it alone is not worth a second body


def partition_loops(stmt: Stmt, facts: Facts) -> Stmt:
    """Partition all loops.

    Where borders of borders multiply, and would take the C compiler minutes, leave them whole.
    """
    thorough = _partitioned(stmt, facts, _Budget(_BUDGET * most_terms_at_once(stmt)))
    is_modest = _count_loops(thorough) <= _MOST_NEW_LOOPS + _count_loops(stmt) * _MOST_GROWTH
    return thorough if is_modest else _partitioned(stmt, facts, _Budget(0))


def _count_loops(stmt: Stmt) -> int:
    return isinstance(stmt, For) + sum(_count_loops(x) for x in stmt.bodies)


def _partitioned(stmt: Stmt, facts: Facts, budget: _Budget) -> Stmt:
    if is_rare(stmt) or (isinstance(stmt, For) and stmt.kind is ForKind.VECTORIZED):
        return stmt  # the loops inside a vector must run alike in all lanes
    if not isinstance(stmt, For) or expands(stmt):
        return _descend(stmt, facts, budget)

    loop = stmt if stmt.kind is ForKind.PARALLEL else _without_idle_iterations(stmt, facts)
    inside, size = facts.within(loop.loop_var, loop.min, loop.extent), unrolled_size(loop.body)
    rewrites = _find_rewrites(loop, inside) if budget.is_interior or size <= budget.stores else []
    if (interior := _interior(rewrites, inside)) is FALSE:  # no iteration is clear of both ends, so cut off the last
        rewrites = _all_or_none(rewrites, [x for x in rewrites if (x.slack.slope(loop.loop_var) or 0) >= 0])
        interior = _interior(rewrites, inside)
    urgent = [x for x in rewrites if not x.can_wait]
    if interior is FALSE or not (urgent or (rewrites and interior is TRUE)):
        return _descend(loop, facts, budget)
    fast = _applied(loop.body, rewrites)
    if interior is TRUE:
        return _descend(loop.replace(body=fast), facts, budget)

    less, rows = _Budget(budget.stores // 4, is_interior=False), _open_rows(loop, rewrites, inside)
    if rows and size <= 2 * _LARGE_BODY and _is_one_pass(loop.body):  # beside which a row's test costs little
        return _descend(loop, facts, budget)
    border = loop.body if budget.is_interior or size <= _LARGE_BODY else _rolled(loop.body, rows)

    is_open = not interior.variables <= inside.loops.keys()  # so that no piece would have constant limits anyway

    def is_kept_single(part: Stmt) -> bool:
        return _is_mostly_untouched(part, urgent) or (is_open and any(map(_is_fallback, statements(part))))

    def chosen(part: Stmt, known: Facts) -> Stmt:
        """Choose between two bodies, for as little of `part` as the rewrites concern."""
        if _applied(part, urgent) is part or (is_open and _is_fallback(part)):
            return _partitioned(part, known, budget)
        if is_kept_single(part):
            return map_in_context(part, known, chosen)
        slow = _partitioned(_refuted(part, interior), known.assuming(opposite(interior)), less)
        return IfThenElse(interior, _partitioned(_applied(part, rewrites), known.assuming(interior), budget), slow)

    if is_kept_single(loop.body):
        return loop.replace(body=chosen(loop.body, inside))
    start, end = Poly.of(loop.min), Poly.of(loop.min) + Poly.of(loop.extent)
    slacks = [p for part in conjuncts(interior) if (p := slack(part)) is not None]
    begin, stop = _range_where(slacks, loop, facts)
    is_range = loop.kind is not ForKind.PARALLEL and all(p.slope(loop.loop_var) for p in slacks)
    if is_range and (size <= _SMALL_BODY or (begin - start).value == 0 or (end - stop).value == 0):
        pieces = [(start, begin, border, less), (begin, stop, fast, budget), (stop, end, border, less)]
        return seq(_descend(_over(loop, a, b, body), facts, n) for a, b, body, n in pieces if (b - a).value != 0)
    if not any(isinstance(part, For) for part in statements(loop.body)):
        return loop  # choosing a body would cost as much as the guard
    return loop.replace(body=chosen(loop.body, inside))


def _open_rows(loop: For, rewrites: list[_Rewrite], inside: Facts) -> set[Var]:
    """Find the unrolled loops over a tile's rows, if all that the rewrites spare is to test those against a size."""
    inner = [x for x in statements(loop.body) if isinstance(x, For)]
    tested = {var for x in rewrites for var in x.node.variables}
    is_open = all(x.slack.expr().variables - inside.loops.keys() for x in rewrites)
    if not is_open or any(x.kind is ForKind.VECTORIZED and x.loop_var in tested for x in inner):
        return set()
    stores = (y for x in inner if x.kind is ForKind.VECTORIZED for y in statements(x) if isinstance(y, BufferStore))
    return {x.loop_var for x in inner if expands(x)} & tested & {var for x in stores for var in x.indices[0].variables}


def _is_one_pass(body: Stmt) -> bool:
    """Whether it goes over a tile just once and along its rows, unlike a sum and a transposition."""
    loops = [x for x in statements(body) if isinstance(x, For)]
    indices = [Poly.of(x.indices[0]) for x in walk(body) if isinstance(x, e.BufferLoad | BufferStore)]
    lanes = (x.loop_var for x in loops if x.kind is ForKind.VECTORIZED)
    is_along = all(x.slope(lane) in (0, 1) for lane in lanes for x in indices)
    return is_along and not any(x.kind is ForKind.SERIAL for x in loops)


def _rolled(body: Stmt, rows: set[Var]) -> Stmt:
    """Keep some loops as loops. In the corner of two borders, copies would take longer to compile than they save."""

    def rule(x: Stmt) -> Stmt:
        return x.replace(kind=ForKind.SERIAL) if isinstance(x, For) and x.loop_var in rows else x

    return rewrite_statements(body, rule) if rows else body


def _is_mostly_untouched(stmt: Stmt, rewrites: list[_Rewrite]) -> bool:
    """Whether `stmt` is large, and the rewrites concern only a few of the stages in it."""
    wanted = {x.node for x in rewrites}

    def touched(part: Stmt) -> int:
        if isinstance(part, SeqStmt | Allocate) or (isinstance(part, For) and part.kind is ForKind.SERIAL):
            return sum(touched(x) for x in part.bodies)
        return _length(part) if any(isinstance(x, Expr) and x in wanted for x in walk(part)) else 0

    return (size := _length(stmt)) > _LARGE_BODY and 2 * touched(stmt) < size


def _is_fallback(stmt: Stmt) -> bool:
    """Whether it is a whole nest that rarely runs, of which a copy would be all cost."""
    return is_rare(stmt) and sum(isinstance(x, For) and x.kind is ForKind.SERIAL for x in statements(stmt)) > 2


def _length(stmt: Stmt) -> int:
    """Count the stores that `stmt` unrolls to. One with many reads counts as several."""
    if isinstance(stmt, BufferStore):
        return 1 + sum(isinstance(x, e.BufferLoad) for x in walk(stmt.value, lambda x: not x.reads)) // 4
    inside = sum(map(_length, stmt.bodies))
    return inside * int(stmt.extent) if isinstance(stmt, For) and expands(stmt) else inside


def _interior(rewrites: list[_Rewrite], inside: Facts) -> Expr:
    return simplify(conjoin(dict.fromkeys(nonnegative(x.slack, inside) for x in rewrites)), inside)


def _all_or_none(rewrites: list[_Rewrite], rejected: list[_Rewrite]) -> list[_Rewrite]:
    """Drop the rewrites of each node that has a rejected one, since a node is replaced everywhere."""
    kept = {x.node for x in rejected}
    return [x for x in rewrites if x.node not in kept]


def _descend(stmt: Stmt, facts: Facts, budget: _Budget) -> Stmt:
    return map_in_context(stmt, facts, lambda part, known: _partitioned(part, known, budget))


def _over(loop: For, begin: Poly, end: Poly, body: Stmt) -> For:
    return loop.replace(min=begin.expr(), extent=(end - begin).expr(), body=body)


def _range_where(slacks: list[Poly], loop: For, facts: Facts) -> tuple[Poly, Poly]:
    """Find the iterations in which each linear one of `slacks` is at least 0."""
    begin = Poly.of(loop.min)
    stop = end = begin + Poly.of(loop.extent)
    for p in slacks:
        if slope := p.slope(loop.loop_var):
            steps = floor_div(p.split(loop.loop_var)[1], Poly.number(abs(slope)), facts)
            if slope > 0:
                begin = maximum(begin, minimum(-steps, end, facts), facts)
            else:
                stop = minimum(stop, steps + 1, facts)
    # An empty loop may have a negative extent; none of the pieces may then reach outside it.
    return begin, end if stop is end else maximum(stop, minimum(begin, end, facts), facts)


def _with_facts(stmt: Stmt, facts: Facts, around: tuple[For, ...] = ()) -> Iterator[tuple[Stmt, Facts, Sequence[For]]]:
    yield stmt, facts, around
    if isinstance(stmt, For):
        facts, around = facts.within(stmt.loop_var, stmt.min, stmt.extent), (*around, stmt)
    for body in () if is_rare(stmt) else stmt.bodies:
        yield from _with_facts(body, facts, around)


def _is_known_outside(p: Poly, body: Stmt) -> bool:
    named = {stmt.var for stmt in statements(body) if isinstance(stmt, LetStmt)}
    return not p.mentions(named) and not any(atom.reads for atom in p.atoms)


def _without_idle_iterations(loop: For, facts: Facts) -> For:
    """Skip the iterations in which a guard that covers the whole body is sure to fail."""
    inside = facts.within(loop.loop_var, loop.min, loop.extent)

    def needed(stmt: Stmt, known: Facts) -> dict[Expr, Poly]:
        match stmt:
            case For(var, start, extent, _, body):
                return needed(body, known.within(var, start, extent))
            case Allocate(body=body):
                return needed(body, known)
            case SeqStmt(parts) if parts:
                first, *others = (needed(part, known) for part in parts)
                return {x: p for x, p in first.items() if all(x in y and (y[x] - p).value == 0 for y in others)}
            case IfThenElse(condition, body, None):
                running = known.loops.keys() - inside.loops.keys()
                slacks = {x: slack(x) for x in conjuncts(condition) if loop.loop_var in x.variables}
                return {x: highest(p, running, known) for x, p in slacks.items() if p is not None} | needed(body, known)
        return {}

    slacks = [p for p in needed(loop.body, inside).values() if _is_known_outside(p, loop.body)]
    slacks = [p for p in slacks if not inside.is_nonnegative(p)]
    return _over(loop, *_range_where(slacks, loop, facts), loop.body) if slacks else loop


def _find_rewrites(loop: For, inside: Facts) -> list[_Rewrite]:
    """Find what an iteration could be spared, with each slack at its worst over the inner loops."""
    var, rewrites, rejected = loop.loop_var, [], []
    for stmt, facts, around in _with_facts(loop.body, inside):
        running = facts.loops.keys() - inside.loops.keys()
        roots = [x for x in stmt.children if isinstance(x, Expr) and var in x.variables]
        found = [x for root in roots for x in _rewrites_in(root, facts)]
        if isinstance(stmt, IfThenElse) and count_stores(stmt) < _LONG_RUN:
            found += _deciding(stmt.condition, True)
        for candidate in (x for x in found if var in x.node.variables):
            worst = lowest(candidate.slack, running, facts)
            if _is_known_outside(worst, loop.body) and worst.mentions({var}) and not inside.is_nonnegative(-worst - 1):
                can_wait = any(_cuts_it_off(x, candidate.slack, var, facts) for x in around)
                rewrites.append(candidate._replace(slack=worst, can_wait=can_wait))
            else:
                rejected.append(candidate)
    return _all_or_none(rewrites, rejected)


def _cuts_it_off(inner: For, room: Poly, outer: Var, facts: Facts) -> bool:
    """Whether a tail at an unknown size is best left to a loop over a lower digit of the same index.

    That loop has a whole and a ragged body anyway, so cutting the outer one would only write the whole one twice.
    """
    step, stride = (-(room.slope(x) or 0) for x in (inner.loop_var, outer))
    if inner.kind is not ForKind.SERIAL or not 0 < step < stride or room.expr().variables <= facts.loops.keys():
        return False
    if isinstance(inner.extent, e.IntImm):  # the C compiler gains by knowing it, if it must make the vectors
        is_long = any(isinstance(x, For) and x.kind is not ForKind.UNROLLED for x in statements(inner.body))
        return is_long and step * inner.extent.value <= stride
    return True


def _rewrites_in(root: Expr, facts: Facts) -> Iterator[_Rewrite]:
    """Find the rewrites that make a padded read a plain one, or take the clamps off an index."""
    for node in walk(root):
        if isinstance(node, e.Select):
            yield from _deciding(node.condition, node.true_value.reads or not node.false_value.reads)
        elif isinstance(node, e.BufferLoad):
            for atom in (atom for index in node.indices for atom in Poly.of(index).atoms):
                clamps = []
                while isinstance(atom, e.Min | e.Max) and facts.loops.keys().isdisjoint(atom.b.variables):
                    clamps.append(atom)
                    atom = atom.a
                for clamp in clamps:
                    room = Poly.of(atom) - Poly.of(clamp.b)
                    yield _Rewrite(clamps[0], atom, room if isinstance(clamp, e.Max) else -room)


def _deciding(condition: Expr, wanted: bool) -> list[_Rewrite]:
    match condition:
        case e.And(a, b) | e.Or(a, b) if wanted == isinstance(condition, e.And):
            return _deciding(a, wanted) + _deciding(b, wanted)
        case e.Not(a):
            return _deciding(a, not wanted)
    p = slack(condition)
    return [] if p is None else [_Rewrite(condition, TRUE if wanted else FALSE, p if wanted else -p - 1)]


def _refuted(body: Stmt, condition: Expr) -> Stmt:
    """Simplify `body` for where a conjunction fails, which `Facts` cannot know: a padded row there reads nothing."""
    parts = set(conjuncts(condition))

    def rule(node: Node) -> Node:
        return node.false_value if isinstance(node, e.Select) and parts.issubset(conjuncts(node.condition)) else node

    return rewrite(body, rule, lambda x: not condition.variables <= x.variables)


def _applied(body: Stmt, rewrites: list[_Rewrite]) -> Stmt:
    decided = {x.node: x.simpler for x in rewrites}
    variables = {node.variables for node in decided}

    def rule(node: Node) -> Node:
        if isinstance(node, IfThenElse) and node.condition is TRUE:
            return node.then_case
        return decided.get(node, e.fold(node)) if isinstance(node, Expr) else node

    return rewrite(body, rule, lambda x: not any(wanted <= x.variables for wanted in variables))
