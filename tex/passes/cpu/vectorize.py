"""Replace each vectorized loop with statements on vectors. Conditions that differ between lanes become masks.

for lane in vectorized(4):
    if lane < n:                  =>     if 0 < n:
        B[i + lane] = A[lane] * x            B[ramp(i, 1, 4), where=m] = A[ramp(0, 1, 4), where=m] * broadcast(x, 4)
"""

from __future__ import annotations

from collections import ChainMap
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.dtype import BOOL, HALVES, INT32, INT64
from tex.passes.common.context import map_in_context
from tex.passes.cpu.bit_fields import unpacked
from tex.tir import expr as e
from tex.tir.expr import TRUE, Broadcast, Expr, Ramp, Var, const, fold
from tex.tir.faults import unlikely
from tex.tir.node import Node, Recursion, descend, rewrite
from tex.tir.queries.conditions import conjoin, conjuncts
from tex.tir.queries.memory import buffers_read, buffers_written
from tex.tir.stmt import BufferStore, For, ForKind, IfThenElse, LetStmt, Stmt, guard, map_bodies, seq
from tex.tir.vectors import first_lanes

_FAR = const(1 << 62, INT64)


def vectorize_loops(stmt: Stmt, facts: Facts) -> Stmt:
    if isinstance(stmt, For) and stmt.kind is ForKind.VECTORIZED:
        return _Vectorizer(stmt, facts).statement(stmt.body, _Lanes(None, TRUE, ChainMap()))
    return map_in_context(stmt, facts, vectorize_loops)


class _Lanes(NamedTuple):
    """The lanes that are active."""

    mask: Expr | None
    some: Expr  # that at least one is; without that, even a scalar must not be read
    done: ChainMap[Expr, Expr]  # the expressions translated for these lanes, or for more of them


class _Vectorizer:
    def __init__(self, loop: For, facts: Facts) -> None:
        self.lane, self.lanes, self.facts = loop.loop_var, int(loop.extent), facts
        self.in_lane = facts.within(loop.loop_var, loop.min, loop.extent)
        dtype = loop.loop_var.dtype
        self.vectors: dict[Var, Expr] = {loop.loop_var: Ramp(const(0, dtype), const(1, dtype), self.lanes)}

    def _varies(self, x: Expr) -> bool:
        return not x.variables.isdisjoint(self.vectors)

    def _wide(self, x: Expr) -> Expr:
        return x if x.dtype.lanes > 1 else Broadcast(x, self.lanes)

    def _narrowed(self, active: _Lanes, condition: Expr) -> _Lanes:
        mask = condition if active.mask is None else _both(active.mask, condition)
        return _Lanes(mask, _any_lane(mask, self.facts), active.done.new_child())

    def statement(self, stmt: Stmt, active: _Lanes) -> Stmt:
        def translated(x: Expr) -> Expr:
            return descend(self.expression(x, active._replace(done=ChainMap())))

        match stmt:
            case BufferStore(buffer, value, (index,)):
                return BufferStore(buffer, self._wide(translated(value)), (self._wide(translated(index)),), active.mask)
            case IfThenElse(e.Call(_, "unlikely", (rare,))) if self._varies(rare):
                some = self._narrowed(active, self._wide(translated(rewrite(rare, _by_signs)))).some
                return map_bodies(stmt.replace(condition=unlikely(some)), lambda part: self.statement(part, active))
            case IfThenElse(condition) if self._varies(condition) and _changes_its_condition(stmt):
                chosen = Var("chosen", BOOL)  # each store would otherwise evaluate its mask anew
                return self.statement(LetStmt(chosen, condition, stmt.replace(condition=chosen)), active)
            case IfThenElse(condition, then_case, else_case) if self._varies(condition):
                parts = conjuncts(condition)
                uniform = [x for x in parts if not (self._varies(x) or x.reads or else_case is not None)]
                mask = translated(conjoin(x for x in parts if x not in set(uniform)))
                branches = [(mask, then_case)] + ([] if else_case is None else [(e.Not(mask), else_case)])
                return guard(conjoin(uniform), seq(self._masked(body, active, x) for x, body in branches))
            case LetStmt(var, value, body):
                self.vectors[var] = name = Var(var.name, var.dtype.with_lanes(self.lanes))
                return LetStmt(name, self._wide(translated(value)), self.statement(body, active))
        return map_bodies(stmt, lambda part: self.statement(part, active))

    def _masked(self, body: Stmt, active: _Lanes, condition: Expr) -> Stmt:
        fewer = self._narrowed(active, condition)
        return guard(fewer.some, self.statement(body, fewer._replace(some=TRUE)))

    def expression(self, x: Expr, active: _Lanes) -> Recursion[Expr]:
        if not self._varies(x):
            return fold(e.Select(active.some, x, _zero(x))) if x.reads else x
        if x not in active.done:
            active.done[x] = yield self._translate(x, active)
        return active.done[x]

    def _translate(self, x: Expr, active: _Lanes) -> Recursion[Expr]:
        is_whole = active.mask is None and active.some is TRUE and x.variables & self.vectors.keys() == {self.lane}
        if is_whole and x.reads and (fields := unpacked(x, self.lane, self.lanes)) is not None:
            return fields
        match x:
            case Var():
                return self.vectors[x]
            case e.BufferLoad(buffer, (index,)):
                return e.BufferLoad(buffer, ((yield self.expression(index, active)),), active.mask)
            case e.PlainDiv(a, e.IntImm(_, b)) | e.PlainMod(a, e.IntImm(_, b)) if self._divides_narrowly(a, b):
                narrow = type(x)(e.Cast(INT32, a), const(b, INT32))
                return (yield self.expression(e.Cast(INT64, narrow), active))  # type: ignore[no-any-return]
            case e.Compare(a, b) if a.dtype is INT64 and x.reads and _narrow(a).dtype is _narrow(b).dtype is INT32:
                return (yield self.expression(type(x)(_narrow(a), _narrow(b)), active))  # type: ignore[no-any-return]
            case e.Select(condition, yes, no):
                condition = yield self.expression(condition, active)
                yes = yield self._branch(yes, condition, active)
                no = yield self._branch(no, e.negate(condition), active)
                return e.Select(condition, self._wide(yes), self._wide(no))
            case e.And(a, b) | e.Or(a, b):
                a = yield self.expression(a, active)
                b = yield self._branch(b, a if isinstance(x, e.And) else e.Not(a), active)
                if a.dtype is BOOL:  # a scalar still decides whether `b` is evaluated
                    settled = self._wide(const(isinstance(x, e.Or), BOOL))
                    return e.Select(a, b, settled) if isinstance(x, e.And) else e.Select(a, settled, b)
                return (_both if isinstance(x, e.And) else e.Or)(a, self._wide(b))
        parts = []
        for child in x.children:
            parts.append((yield self.expression(child, active)))  # type: ignore[arg-type]
        if (affine := _affine(x, parts)) is not None:
            return affine
        wide = tuple(map(self._wide, parts))
        match x:
            case e.Cast(dtype):
                return e.Cast(dtype.with_lanes(self.lanes), wide[0])
            case e.Call(dtype, name):
                return e.Call(dtype.with_lanes(self.lanes), name, wide)
            case e.PlainDiv() | e.PlainMod() if not isinstance(wide[1], Broadcast):  # an idle lane may hold a zero
                return (e.Div if isinstance(x, e.PlainDiv) else e.Mod)(*wide)
        return type(x)(*wide)

    def _divides_narrowly(self, a: Expr, b: int) -> bool:
        """Whether a division of int64 fits 32 bits, up to which machines can divide vectors by a constant."""
        return a.dtype is INT64 and all(map(INT32.holds, (b, *self.in_lane.interval(Poly.of(a)))))

    def _branch(self, x: Expr, condition: Expr, active: _Lanes) -> Recursion[Expr]:
        if not x.reads:
            return self.expression(x, active)
        if condition.dtype is BOOL:
            return self.expression(x, active._replace(done=active.done.new_child()))
        return self.expression(x, self._narrowed(active, condition))


def _changes_its_condition(choice: IfThenElse) -> bool:
    return not buffers_written(choice).keys().isdisjoint(buffers_read(choice.condition))


def _narrow(x: Expr) -> Expr:
    """Give the int32 that `x` was widened from, or else `x`."""
    if isinstance(x, e.IntImm) and INT32.holds(x.value):
        return const(x.value, INT32)
    return x.value if isinstance(x, e.Cast) and x.value.dtype is INT32 else x


def _zero(x: Expr) -> Expr:
    return e.Cast(x.dtype, const(0.0)) if x.dtype in HALVES else const(0, x.dtype)


def _affine(x: Expr, parts: list[Expr]) -> Expr | None:
    """Apply an operation to ramps and scalars, if that has a better form than lane by lane."""
    if not all(isinstance(part, Ramp) or part.dtype.lanes == 1 for part in parts):
        return None
    lanes = max(part.dtype.lanes for part in parts)
    bases = [part.base if isinstance(part, Ramp) else part for part in parts]
    strides = [part.stride if isinstance(part, Ramp) else _zero(part) for part in parts]
    match x:
        case e.Add() | e.Sub():
            return Ramp(fold(type(x)(*bases)), fold(type(x)(*strides)), lanes)
        case e.Mul() if min(part.dtype.lanes for part in parts) == 1:
            factors = [stride if isinstance(part, Ramp) else part for part, stride in zip(parts, strides, strict=True)]
            return Ramp(fold(e.Mul(*bases)), fold(e.Mul(*factors)), lanes)
        case e.Cast(dtype, value) if dtype.is_integer and dtype.bits <= value.dtype.bits:
            return Ramp(e.cast(bases[0], dtype), e.cast(strides[0], dtype), lanes)
        case e.LT(a) | e.GE(a) if a.dtype is INT64 and not any(isinstance(y, Ramp) and y.reads for y in parts):
            bases = [e.Max(e.Min(y, _FAR), -_FAR) if y.reads else y for y in bases]  # or the difference could wrap
            slope, room = fold(e.Sub(*strides)), fold(e.Sub(bases[1], bases[0]))
            if isinstance(slope, e.IntImm) and slope.value:  # a < b where slope * lane < room
                rises, step = slope.value > 0, const(abs(slope.value), INT64)
                count = (room + step - 1) // step if rises and slope.value > 1 else room if rises else -room // step + 1
                first = first_lanes(count, lanes)
                return first if rises == isinstance(x, e.LT) else e.Not(first)
    return None


def _both(a: Expr, b: Expr) -> Expr:
    match a, b:
        case e.Call(dtype, "first_lanes", (m,)), e.Call(_, "first_lanes", (n,)) if m.dtype is n.dtype:
            return first_lanes(fold(e.Min(m, n)), dtype.lanes)
    return e.And(a, b)


def _any_lane(mask: Expr, facts: Facts) -> Expr:
    match mask:
        case e.Call(_, "first_lanes", (count,)):
            return TRUE if facts.is_nonnegative(Poly.of(count) - 1) else count > 0
        case e.Not(e.Call(dtype, "first_lanes", (count,))):
            return count < dtype.lanes
    return e.Call(BOOL, "any", (mask,))


def _by_signs(node: Node) -> Node:
    """Test both ends of an index with one comparison, and in 32 bits if it was read in those."""
    match node:
        case e.Not(e.And(e.GE(x, e.IntImm(_, 0)), e.LT(y, size))) if x is y and x.dtype is INT64 and not size.reads:
            last = size - 1
            if isinstance(x, e.Cast) and x.value.dtype is INT32:
                x, last = x.value, e.cast(e.binary(e.Min, e.binary(e.Max, last, -1), INT32.limits[1]), INT32)
            return e.LT(e.BitOr(x, last - x), e.const(0, x.dtype))
    return node
