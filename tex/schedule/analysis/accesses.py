"""The reads and writes of a loop nest, each with the iterations that make it.

What a buffer holds may change from one statement to the next. So in subscripts and conditions, a read of a buffer that
the nest writes is replaced by an unknown of its own, which depends on the enclosing loops.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

from tex.arith.facts import Facts, opposite
from tex.arith.isl.examples import Search, at_point, find_point, has_no_point
from tex.arith.isl.failures import Points
from tex.arith.poly import Poly
from tex.dtype import BOOL, INT64
from tex.tir import expr as e
from tex.tir.buffer import Buffer
from tex.tir.expr import FALSE, TRUE, BufferLoad, Expr, Var
from tex.tir.node import Node, rewrite, substitute, walk
from tex.tir.queries.conditions import compare_indices, conjoin, conjuncts, disjoin, evaluated_children
from tex.tir.queries.memory import buffers_written
from tex.tir.stmt import Allocate, BufferStore, For, IfThenElse, LetStmt, Stmt

Path = tuple[tuple[Stmt, int], ...]  # from the root down: each statement, and which of its children comes next

UNKNOWN = BufferLoad(Buffer("unknown", BOOL, ()), ())  # a condition that no example confirms

_MOST_VISITS = 2_000  # of one expression's nodes, past which the conditions inside it count as unknown


@dataclass(frozen=True, eq=False)
class Access:
    """One read or write of a buffer, with the loops and the conditions around it."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr | None  # what is written; None for a read
    path: Path
    loops: tuple[For, ...]  # those around it, with their limits in the terms of this access
    conditions: tuple[Expr, ...]  # other than the loops' limits

    @property
    def variables(self) -> list[Var]:
        return [loop.loop_var for loop in self.loops]

    @property
    def domain(self) -> list[Expr]:
        """The conditions under which the access is made."""
        positions = [(e.Sub(loop.loop_var, loop.min), loop.extent) for loop in self.loops]
        limits = (x for at, extent in positions for x in (less_or_equal(e.ZERO, at), compare_indices(e.LT, at, extent)))
        return [*limits, *self.conditions]

    @property
    def place(self) -> tuple[int, ...]:
        """A key that sorts accesses as the text does, with a statement's write after its reads."""
        return tuple(child for _, child in self.path)

    @property
    def statement(self) -> Stmt:
        return self.path[-1][0]

    @property
    def placing_variables(self) -> set[Var]:
        """Those that decide the element, through a subscript itself or through the limits of a loop."""
        moving = {var for index in self.indices for var in index.variables}
        for loop in (x for x in reversed(self.loops) if x.loop_var in moving):
            moving |= loop.min.variables | loop.extent.variables
        return moving

    @property
    def is_placed_by_data(self) -> bool:
        """Whether data decides the element, in either way."""
        moving = self.placing_variables
        limits = (limit for x in self.loops if x.loop_var in moving for limit in (x.min, x.extent))
        return any(x.reads for x in (*self.indices, *limits))

    @property
    def is_scattered(self) -> bool:
        """Whether data decides the element, or a clamp or a choice does, as at the edges of a mirrored image."""
        bends = (x for index in self.indices for x in walk(index) if isinstance(x, e.Min | e.Max | e.Select))
        return self.is_placed_by_data or any(not x.variables.isdisjoint(self.variables) for x in bends)

    @property
    def verb(self) -> str:
        return "reads" if self.value is None else "writes"

    def loops_above(self, level: int) -> int:
        """Count its loops among the first `level` statements of its path."""
        return sum(
            isinstance(stmt, For) and isinstance(stmt.children[child], Stmt) for stmt, child in self.path[:level]
        )

    def allocation_depth(self) -> int:
        """Count its loops that have a buffer of their own in each iteration."""
        for level, (stmt, _) in enumerate(self.path):
            if isinstance(stmt, Allocate) and self.buffer in stmt.buffers:
                return self.loops_above(level)
        return 0

    def again(self, shared: int) -> Access:
        """Make the same access in another iteration of all but its first `shared` loops."""
        fresh: dict[Var, Expr] = {var: var.replace() for var in self.variables[shared:]}
        loops = (loop.map(lambda x: x if isinstance(x, Stmt) else substitute(x, fresh)) for loop in self.loops)
        return replace(
            self,
            indices=tuple(substitute(x, fresh) for x in self.indices),
            value=None if self.value is None else substitute(self.value, fresh),
            loops=tuple(loops),
            conditions=tuple(substitute(x, fresh) for x in self.conditions),
        )

    def element(self, example: Mapping[Var, int]) -> str:
        """Write the element that an example touches, such as c[0, 3]. A scalar is just its name."""
        indices = ", ".join(value_at(x, example) for x in self.indices)
        return f"{self.buffer.name}[{indices}]" if indices else self.buffer.name


def value_at(index: Expr, example: Mapping[Var, int]) -> str:
    value = at_point(e.Index(INT64, index), example)
    return str(value.value if isinstance(value, e.IntImm) else value)


def find_accesses(root: Stmt) -> list[Access]:
    """List the accesses of a statement, in the order of the text."""
    written = buffers_written(root)

    def visit(
        stmt: Stmt, path: Path, loops: tuple[For, ...], conditions: tuple[Expr, ...], named: Mapping[Var, Expr]
    ) -> Iterator[Access]:
        unknowns: dict[Node, Node] = {}

        def frozen(node: Node) -> Node:
            if not isinstance(node, BufferLoad) or node.buffer not in written:
                return node
            return unknowns.setdefault(node, BufferLoad(replace(node.buffer), tuple(x.loop_var for x in loops)))

        def known(x: Expr) -> Expr:
            return substitute(rewrite(x, frozen, lambda node: not node.reads), named)

        for place, child in enumerate(stmt.children):
            here = (*path, (stmt, place))
            if isinstance(child, Expr):
                for read, tests in _reads(child):
                    inside = (*conditions, *map(known, tests))
                    yield Access(read.buffer, tuple(map(known, read.indices)), None, here, loops, inside)
            elif isinstance(stmt, For):
                loop = stmt.replace(min=known(stmt.min), extent=known(stmt.extent))
                yield from visit(stmt.body, here, (*loops, loop), conditions, named)
            elif isinstance(stmt, LetStmt):
                yield from visit(stmt.body, here, loops, conditions, {**named, stmt.var: known(stmt.value)})
            elif isinstance(stmt, IfThenElse) and isinstance(child, Stmt):
                test = known(stmt.condition if place == 1 else opposite(stmt.condition))
                yield from visit(child, here, loops, (*conditions, test), named)
            elif isinstance(child, Stmt):
                yield from visit(child, here, loops, conditions, named)
        if isinstance(stmt, BufferStore):
            here = (*path, (stmt, len(stmt.children)))
            yield Access(stmt.buffer, tuple(map(known, stmt.indices)), known(stmt.value), here, loops, conditions)

    return list(visit(root, (), (), (), {}))


def _reads(root: Expr) -> Iterator[tuple[BufferLoad, tuple[Expr, ...]]]:
    """Yield each read, once for each list of conditions under which it is evaluated."""
    unknown = (UNKNOWN,)
    stack: list[tuple[Expr, tuple[Expr, ...]]] = [(root, ())]
    seen: dict[tuple[int, int], object] = {}  # holds the conditions, so that their ids stay theirs
    while stack:
        x, tests = visit = stack.pop()
        if x.reads and seen.setdefault((id(x), id(tests)), visit) is visit:
            if isinstance(x, BufferLoad):
                yield x, tests
            for child, test in reversed(evaluated_children(x)):
                test = opposite(test.a) if isinstance(test, e.Not) else test
                stack.append(
                    (child, unknown if len(seen) > _MOST_VISITS else tests if test is TRUE else (*tests, test))
                )


# Two accesses


def rival_pairs(accesses: Iterable[Access]) -> Iterator[tuple[Access, Access]]:
    """Yield the pairs on one buffer of which at least one writes, the writer first. A write is its own rival too."""
    by_buffer: dict[Buffer, list[Access]] = {}
    for access in accesses:
        by_buffer.setdefault(access.buffer, []).append(access)
    for group in by_buffer.values():
        writes = [x for x in group if x.value is not None]
        yield from combinations_with_replacement(writes, 2)
        yield from ((write, read) for write in writes for read in group if read.value is None)


def fork(a: Access, b: Access) -> int:
    """Count the statements that the paths of two accesses share before they part."""
    return next((level for level, (x, y) in enumerate(zip(a.place, b.place, strict=False)) if x != y), len(a.path))


def less_or_equal(a: Expr, b: Expr) -> Expr:
    return compare_indices(e.LE, a, b)


def are_equal(first: Sequence[Expr], second: Sequence[Expr]) -> Expr:
    return conjoin(compare_indices(e.EQ, a, b) for a, b in zip(first, second, strict=True) if a is not b)


def is_earlier(first: Sequence[Expr], second: Sequence[Expr]) -> Expr:
    """Make the condition that `first` comes before `second` in lexical order, which is that of nested loops."""
    return disjoin(
        conjoin([are_equal(first[:place], second[:place]), compare_indices(e.LT, a, b)])
        for place, (a, b) in enumerate(zip(first, second, strict=True))
        if a is not b
    )


def precedes(a: Access, b: Access) -> Expr:
    """Make the condition that `a` comes before `b` when all loops run in order."""
    common = a.loops_above(fork(a, b))
    first, second = a.variables[:common], b.variables[:common]
    return disjoin([is_earlier(first, second), are_equal(first, second) if a.place < b.place else FALSE])


def find_clash(a: Access, b: Access, when: Sequence[Expr], facts: Facts) -> Search:
    """Look for iterations in which both touch one element, and their order matters: two writes of one value commute."""
    if any((Poly.of(x) - Poly.of(y)).value for x, y in zip(a.indices, b.indices, strict=True)):
        return Search(True)
    differ = TRUE if a.value is None or b.value is None else _may_differ(a.value, b.value)
    conditions = [*a.domain, *b.domain, are_equal(a.indices, b.indices), *when, differ]
    if any(condition is FALSE for condition in conditions):
        return Search(True)
    # If data chooses whether one of the two is made, the clash is as real as that branch. If it chooses for both, the
    # two choices may exclude each other, as in `if a[i] == key`.
    first, second = ({x for whole in access.conditions for x in conjuncts(whole) if x.reads} for access in (a, b))
    granted = set() if first and second else (first | second) - {UNKNOWN}
    parts = {x: None for whole in conditions for x in conjuncts(whole) if x not in granted}
    points = Points([*dict.fromkeys([*a.variables, *b.variables])], [*parts])
    # Clamped subscripts split a set into more cases than isl is given time for, and the others often prove it empty.
    plain = [x for x in parts if not x.reads and not any(isinstance(node, e.Min | e.Max) for node in walk(x))]
    has_clamps = any(not x.reads for x in parts.keys() - set(plain))
    if has_clamps and has_no_point(points._replace(conditions=plain), facts):
        return Search(True)
    return find_point(points, facts)


def _may_differ(a: Expr, b: Expr) -> Expr:
    """Make the condition that two values may differ: in their form, or in a variable or a subscript."""

    def parts(root: Expr) -> tuple[list[object], list[Expr]]:
        form: list[object] = []
        indices: list[Expr] = []
        numbers: dict[int, int] = {}
        for node in walk(root, lambda x: isinstance(x, BufferLoad | e.Index | Var)):
            numbers[id(node)] = len(numbers)
            form += [type(node), *(x for x in node.fields() if not isinstance(x, Node | tuple))]
            for child in node.children:
                form.append(numbers.get(id(child), child.buffer if isinstance(child, BufferLoad) else None))
                if id(child) not in numbers:
                    indices += child.indices if isinstance(child, BufferLoad) else [child]  # type: ignore[list-item]
        return form, indices

    (form, first), (other, second) = (parts(e.Call(BOOL, "", (x,))) for x in (a, b))
    are_indices = all(x is y or x.dtype.is_integer for x, y in zip(first, second, strict=False))
    return e.negate(are_equal(first, second)) if form == other and are_indices else TRUE
