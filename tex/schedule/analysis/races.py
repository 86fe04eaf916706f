"""Whether the iterations of a loop may run at once.

Two of them race if one writes an element that the other reads or writes. They do not if each has its own copy of the
buffer, if both write the same value, or if they are threads of one block and a barrier stands between the two accesses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.schedule.analysis.accesses import UNKNOWN, Access, are_equal, find_accesses, find_clash, fork, rival_pairs
from tex.tir import expr as e
from tex.tir.buffer import Buffer
from tex.tir.expr import Expr, Var
from tex.tir.queries.conditions import conjoin, disjoin
from tex.tir.queries.kernels import has_barrier
from tex.tir.stmt import Barrier, For, ForKind, IfThenElse, Stmt

_MOST_QUESTIONS = 2_000  # about one loop


class Race(NamedTuple):
    """A counterexample if `is_certain`, and otherwise a pair of accesses that could not be decided."""

    loop: For
    buffer: Buffer
    is_certain: bool
    why: str  # such as "i=0 and i=1 both write c[0]"
    accesses: Sequence[Access] = ()  # all that the loop makes of the buffer


def is_concurrent(loop: For) -> bool:
    return loop.kind in (ForKind.PARALLEL, ForKind.VECTORIZED, ForKind.THREAD_BINDING)


def find_races(stmt: Stmt, facts: Facts, is_checked: Callable[[For], bool] = is_concurrent) -> Iterator[Race]:
    """Yield a race for each checked loop and each buffer that is not proved safe, outer loops first.

    One size is enough.
    """
    inside: dict[tuple[int, ...], list[Access]] = {}  # by the place of the loop
    for access in find_accesses(stmt):
        for level, (outer, child) in enumerate(access.path):
            if isinstance(outer, For) and outer.children[child] is outer.body and is_checked(outer):
                inside.setdefault(access.place[:level], []).append(access)
    for place, accesses in inside.items():
        by_buffer: dict[Buffer, list[Access]] = {}
        for access in accesses:
            by_buffer.setdefault(access.buffer, []).append(access)
        races = (
            _race_in(own, len(place), facts) for own in by_buffer.values() if any(x.value is not None for x in own)
        )
        yield from sorted(filter(None, races), key=lambda race: not race.is_certain)


def has_copies(buffer: Buffer, loop: For) -> bool:
    """Tell whether the hardware gives each iteration its own copy of a buffer, wherever it is allocated."""
    return (buffer.scope, loop.level) in (("local", "blockIdx"), ("local", "threadIdx"), ("shared", "blockIdx"))


def _race_in(accesses: Sequence[Access], level: int, facts: Facts) -> Race | None:
    loop, depth = accesses[0].path[level][0], accesses[0].loops_above(level)
    assert isinstance(loop, For)

    def is_private(access: Access) -> bool:
        is_for_all = access.buffer.scope == "shared" and loop.level in ("threadIdx", "vthread")
        return has_copies(access.buffer, loop) or (access.allocation_depth() > depth and not is_for_all)

    common = [access for access in accesses if not is_private(access)]
    others = {access: access.again(depth) for access in common}
    has_barriers = loop.level in ("threadIdx", "vthread") and has_barrier(loop)
    undecided, questions = None, 0
    for a, b in ((write, others[rival]) for write, rival in rival_pairs(common)):
        if _keep_apart(a, b, depth) or (undecided and (_data_decides(a, b) or a.is_scattered)):
            continue
        doubt = Race(loop, a.buffer, False, f"two iterations may touch the same element of {a.buffer.name}", common)
        if (questions := questions + 1) > _MOST_QUESTIONS:
            return doubt
        at_once = _are_unordered(a, b, level + 1, facts) if has_barriers else e.TRUE
        found = find_clash(a, b, [e.NE(a.variables[depth], b.variables[depth]), at_once], facts)
        if found.example is not None:
            return Race(loop, a.buffer, True, _describe(a, b, depth, found.example), common)
        undecided = undecided or (None if found.is_empty else doubt)
    return undecided


def _keep_apart(a: Access, b: Access, depth: int) -> bool:
    """Tell, without isl, whether some subscript is the loop's own variable or differs by a constant, as is usual."""
    step = Poly.of(a.variables[depth]) - Poly.of(b.variables[depth])
    gaps = (Poly.of(x) - Poly.of(y) for x, y in zip(a.indices, b.indices, strict=True))
    return any(gap.value or (gap - step).value == 0 for gap in gaps)


def _data_decides(a: Access, b: Access) -> bool:
    """Whether they meet only for some data, so that asking would hardly turn a doubt into an example."""
    return any(x is not y and (x.reads or y.reads) for x, y in zip(a.indices, b.indices, strict=True))


def _describe(a: Access, b: Access, depth: int, example: Mapping[Var, int]) -> str:
    first, second = (f"{x.variables[depth].name}={example[x.variables[depth]]}" for x in (a, b))
    if b.value is None:
        clash = f"{first} writes {a.element(example)}, which {second} reads"
    else:
        clash = f"{first} and {second} both write {a.element(example)}"
    inner = {*a.variables[depth:], *b.variables[depth:]}
    given = ", ".join(f"{var.name}={value}" for var, value in example.items() if var not in inner)
    return f"{clash}, when {given}" if given else clash


# Barriers


def _synchronizes(stmt: object, facts: Facts) -> bool:
    """Tell whether a statement is sure to pass a barrier."""
    if not isinstance(stmt, Stmt) or isinstance(stmt, IfThenElse):
        return False
    if isinstance(stmt, For) and not facts.is_nonnegative(Poly.of(stmt.extent) - 1):
        return False
    return isinstance(stmt, Barrier) or any(_synchronizes(child, facts) for child in stmt.children)


def _are_unordered(a: Access, b: Access, top: int, facts: Facts) -> Expr:
    """Make the condition that no barrier comes between two accesses, from level `top` of their paths down."""

    def clear(parts: Sequence[object]) -> Expr:
        if any(_synchronizes(part, facts) for part in parts):
            return e.FALSE
        return UNKNOWN if any(isinstance(part, Stmt) and has_barrier(part) for part in parts) else e.TRUE

    def is_at_edge(x: Access, level: int, at_end: bool) -> Expr:
        """Make the condition that no barrier follows `x`, or precedes it, in the statement at `level`."""
        conditions = []
        for step, (stmt, child) in enumerate(x.path[level:], level):
            if isinstance(stmt, For) and stmt.children[child] is stmt.body:
                var, start, extent = x.loops[x.loops_above(step)].fields()[:3]
                edge = e.Sub(e.Add(start, extent), e.ONE) if at_end else start
                conditions.append(disjoin([are_equal([var], [edge]), clear([stmt.body])]))
            elif not isinstance(stmt, IfThenElse):
                conditions.append(clear(stmt.children[child + 1 :] if at_end else stmt.children[:child]))
        return conjoin(conditions)

    def meet(early: Access, late: Access, level: int) -> Expr:
        return conjoin([is_at_edge(early, level + 1, at_end=True), is_at_edge(late, level + 1, at_end=False)])

    parting, cases, same = fork(a, b), [], e.TRUE.as_expr()
    for level, (stmt, child) in enumerate(a.path[top:parting], top):
        if isinstance(stmt, For) and stmt.children[child] is stmt.body:
            depth = a.loops_above(level)
            for early, late in ((a, b), (b, a)):
                x, y = early.variables[depth], late.variables[depth]
                is_near = disjoin([e.EQ(e.Add(x, e.ONE), y), clear([stmt.body])])
                cases.append(conjoin([same, e.LT(x, y), is_near, meet(early, late, level)]))
            same = conjoin([same, e.EQ(a.variables[depth], b.variables[depth])])
    if parting < len(a.path):
        early, late = sorted((a, b), key=lambda x: x.place)
        between = early.path[parting][0].children[early.place[parting] + 1 : late.place[parting]]
        same = conjoin([same, clear(between), meet(early, late, parting)])
    return disjoin([*cases, same])
