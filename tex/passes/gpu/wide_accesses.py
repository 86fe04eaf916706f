"""Move the neighbouring elements of a vectorized loop in one access, where their place is proved to be aligned.

for i in vectorized(4):                    copy(&a[0], &A[tx * 4], 4)
    B[tx * 4 + i] = A[tx * 4 + i] + 1  =>  for i in unrolled(4): b[i] = a[i] + 1
                                           copy(&B[tx * 4], &b[0], 4)

Arithmetic stays scalar, as it is on the hardware. If some lanes may be past an edge, that case keeps the plain loop.
"""

from __future__ import annotations

from collections import Counter

from tex.arith.facts import Facts, opposite, slack
from tex.arith.poly import Poly, integer
from tex.arith.simplify import normalize, simplify
from tex.dtype import INT32
from tex.passes.common.context import map_in_context
from tex.passes.common.simplify import simplify_statements
from tex.tir.buffer import Buffer
from tex.tir.expr import FALSE, TRUE, ZERO, BufferLoad, Expr, FloorMod, Index, IntImm, Select, Var
from tex.tir.external import Address
from tex.tir.gpu.instructions import Copy
from tex.tir.node import N, find, rewrite, substitute
from tex.tir.queries.conditions import conjoin, conjuncts, evaluated_children
from tex.tir.queries.memory import buffers_written
from tex.tir.stmt import (
    BufferStore,
    For,
    ForKind,
    IfThenElse,
    LetStmt,
    Stmt,
    allocate,
    guard,
    loop,
    parts_of,
    seq,
    statements,
)

_WIDEST_BYTES = 16
_LONGEST = 64  # elements
_MOST_READS = 16


def widen_accesses(stmt: Stmt, facts: Facts) -> Stmt:
    if not isinstance(stmt, For) or stmt.kind is not ForKind.VECTORIZED:
        return map_in_context(stmt, facts, widen_accesses)
    plain = stmt.replace(kind=ForKind.UNROLLED)
    condition: Expr = TRUE
    store = stmt.body
    while isinstance(store, IfThenElse) and store.else_case is None:
        condition, store = conjoin([condition, store.condition]), store.then_case
    if not _only_stores(store):
        return map_in_context(plain, facts, widen_accesses)
    if stmt.min is not ZERO or not isinstance(stmt.extent, IntImm) or not 1 < stmt.extent.value <= _LONGEST:
        return plain
    if store.calls_out or sum(x.buffer.scope != "local" for x in find(store, BufferLoad)) > _MOST_READS:
        return plain
    whole = simplify(_for_all_lanes(condition, stmt), facts)
    if whole is FALSE:
        return plain
    widener = _Widener(stmt, facts.assuming(whole))
    if (wide := widener.statement(store) if isinstance(store, BufferStore) else widener.several(store)) is None:
        return plain
    return wide if whole is TRUE else simplify_statements(IfThenElse(whole, wide, plain), facts)


def _only_stores(stmt: Stmt) -> bool:
    """Tell whether `stmt` is one store, or those of a tuple, whose values are named first."""
    while isinstance(stmt, LetStmt):
        stmt = stmt.body
    return all(isinstance(part, BufferStore) for part in parts_of(stmt))


def _for_all_lanes(condition: Expr, vector: For) -> Expr:
    """Find a condition that does not depend on the lane, and implies that `condition` holds in each."""
    lane, parts = vector.loop_var, []
    for part in conjuncts(condition):
        if lane in part.variables:
            if part.reads or (room := slack(part)) is None or (slope := room.slope(lane)) is None:
                return FALSE
            part = in_lane(part, lane, 0 if slope > 0 else int(vector.extent) - 1)
        parts.append(part)
    return conjoin(parts)


def in_lane(x: N, lane: Var, number: int) -> N:
    return substitute(x, {lane: Index(lane.dtype, integer(number))})


def aligned_width(access: BufferLoad, lane: Var, count: int, facts: Facts) -> int:
    """Count the elements that can move at once, of an access that `count` lanes make."""
    (index,), size = access.indices, access.buffer.dtype.itemsize
    step, start = Poly.of(index).split(lane)
    if access.buffer.scope == "local" or step.value != 1 or start.mentions({lane}):
        return 1
    for width in (n // size for n in (_WIDEST_BYTES, 8, 4) if n > size and count % (n // size) == 0):
        if normalize(FloorMod(start.expr(), integer(width)), facts).value == 0:
            return width
    return 1


class _Widener:
    def __init__(self, vector: For, facts: Facts) -> None:
        self.vector, self.lane, self.count, self.facts = vector, vector.loop_var, int(vector.extent), facts

    def statement(self, store: BufferStore) -> Stmt | None:
        """Widen the accesses of a store, or return None if none gains."""
        target, value = BufferLoad(store.buffer, store.indices), store.value
        if any(x.buffer is store.buffer and x is not target for x in find(store, BufferLoad)):
            return None  # a lane may read what an earlier one stored
        if target in set(find(value, BufferLoad)) and self._width(target) == 1:
            return None if store.buffer.scope != "local" else self._through_registers(store, target)
        if isinstance(value, Select) and not value.false_value.reads and type(value.true_value) is BufferLoad:
            return self._padded(store, value) or self._through_registers(store, target)
        return self._direct(target, value) or self._through_registers(store, target)

    def several(self, stores: Stmt) -> Stmt | None:
        """Widen the reads of a tuple's stores, or return None if none gains."""
        written = buffers_written(stores)
        values = (x.value for x in statements(stores) if isinstance(x, LetStmt | BufferStore))
        reads = (entry for value in values for entry in self._reads(value).items())
        held = {x: self._registers(x) for x, when in reads if when is TRUE and x.buffer not in written}
        named = {x.var for x in statements(stores) if isinstance(x, LetStmt)}
        held = {x: lanes for x, lanes in held.items() if self._width(x) > 1 and named.isdisjoint(x.variables)}
        before = [self._copies(lanes, x, self._width(x)) for x, lanes in held.items()]
        compute = self._each_lane(rewrite(stores, lambda x: held.get(x, x) if isinstance(x, BufferLoad) else x))
        return allocate([x.buffer for x in held.values()], seq([*before, compute])) if held else None

    def _width(self, access: BufferLoad) -> int:
        return aligned_width(access, self.lane, self.count, self.facts)

    def _copies(self, to: BufferLoad, source: BufferLoad, width: int) -> Stmt:
        piece = Var(f"{self.lane.name}.piece", INT32)
        first = {self.lane: Index(self.lane.dtype, piece * width if width < self.count else ZERO)}
        start, read = (Address(x.buffer, substitute(x, first).indices, None, y) for x, y in ((to, "w"), (source, "r")))
        copy: Stmt = Copy(start, read, width)
        copy = loop(piece, integer(self.count // width), copy, ForKind.UNROLLED) if width < self.count else copy
        return simplify_statements(copy, self.facts)

    def _direct(self, target: BufferLoad, value: Expr) -> Stmt | None:
        if type(value) is BufferLoad and (width := min(self._width(target), self._width(value))) > 1:
            return self._copies(target, value, width)
        return None

    def _padded(self, store: BufferStore, choice: Select) -> Stmt | None:
        inside = simplify(_for_all_lanes(choice.condition, self.vector), self.facts)
        copy = self._direct(BufferLoad(store.buffer, store.indices), choice.true_value)
        if inside is FALSE or copy is None:
            return None
        if self.lane in choice.condition.variables:
            return IfThenElse(inside, copy, self._each_lane(store))
        fill = store.replace(value=choice.false_value)
        return IfThenElse(inside, copy, _Widener(self.vector, self.facts.assuming(opposite(inside))).statement(fill))

    def _each_lane(self, store: Stmt) -> Stmt:
        return self.vector.replace(kind=ForKind.UNROLLED, body=store)

    def _registers(self, access: BufferLoad) -> BufferLoad:
        lanes = Buffer(f"{access.buffer.name}.lanes", access.dtype, (integer(self.count),), "local")
        return BufferLoad(lanes, (self.lane,))

    def _reads(self, value: Expr) -> dict[BufferLoad, Expr]:
        """Find the reads that all lanes make or none, each with its condition. One under several is left out."""
        uses = Counter(child for x in find(value, Expr) for child in x.children if child.reads)
        conditions: dict[Expr, Expr] = {}
        waiting: list[tuple[Expr, Expr, bool]] = [(value, TRUE, True)]
        while waiting:
            x, condition, has_one_path = waiting.pop()
            if x in conditions or not (condition is TRUE or has_one_path):
                continue
            conditions[x] = condition
            for child, needed in () if type(x) is BufferLoad else reversed(list(evaluated_children(x))):
                if child.reads and self.lane not in needed.variables and not needed.reads:
                    waiting.append((child, conjoin([condition, needed]), has_one_path and uses[child] == 1))
        return {x: condition for x, condition in conditions.items() if type(x) is BufferLoad}

    def _through_registers(self, store: BufferStore, target: BufferLoad) -> Stmt | None:
        wanted = {x: condition for x, condition in self._reads(store.value).items() if self._width(x) > 1}
        held = {x: self._registers(x) for x in wanted}
        before = [guard(wanted[x], self._copies(held[x], x, self._width(x))) for x in held]
        value = rewrite(store.value, lambda x: held.get(x, x), lambda x: not x.reads)
        arrays, after = [x.buffer for x in held.values()], []
        if (width := self._width(target)) > 1:
            result = self._registers(target)
            arrays.append(result.buffer)
            target, after = result, [self._copies(target, result, width)]
        compute = self._each_lane(BufferStore(target.buffer, value, target.indices))
        return allocate(arrays, seq([*before, compute, *after])) if arrays else None
