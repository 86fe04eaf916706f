"""The statements of a stage that works on a product's sums where they lie, in the registers of a block's threads.

for i in tile:                                    for half in unrolled(2):
    for j in tile:                       =>           for n in unrolled(16):
        M[i] = max(M[i], S[i, j])                         M[row] = max(M[row], S[row, column])
                                                      M[row] = max(M[row], shuffle(M[row], 1)); and again with 2

Each thread computes all of its elements, even those past an edge, which nothing uses. So no store to registers has a
guard. Each read of memory has its own, and a reduction takes its identity for a term that it leaves out.

A mask or an edge cuts few tiles. The others run a second copy of the statement, which tests nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tex.arith.extremes import is_unbounded, lowest
from tex.arith.facts import Facts, opposite, slack
from tex.arith.poly import Poly, integer
from tex.arith.simplify import simplify
from tex.dtype import FLOAT32, INT32
from tex.schedule.gpu.quick_math import with_quick_factors, with_quick_quotients
from tex.schedule.loops import Loops, Point
from tex.schedule.lower.long_sums import carry, carry_nothing, may_be_long, take_back
from tex.schedule.lower.placement import Placed
from tex.schedule.tensor_cores import RegisterTile, refusal
from tex.te.tensor import Tensor
from tex.tir import expr as e
from tex.tir.api.reduction import plain_reducer
from tex.tir.axis import AxisKind, IterVar
from tex.tir.buffer import Buffer
from tex.tir.expr import BufferLoad, Expr, Reduce, Rolled, Select, Var, const
from tex.tir.faults import has_faults
from tex.tir.gpu.instructions import DeviceFunction, shuffled
from tex.tir.gpu.layouts import COLUMNS, ROWS, Distributed, Fragments
from tex.tir.indices import with_values
from tex.tir.node import Node, find, rewrite
from tex.tir.queries.conditions import conjoin, conjuncts, is_inside
from tex.tir.stmt import NOTHING, BufferStore, ForKind, IfThenElse, LetStmt, Stmt, allocate, guard, loop, seq


class Scope(NamedTuple):
    """What the loop nest knows of a stage: its loops, what holds outside them, and its expressions at an iteration."""

    loops: Loops
    facts: Facts
    thread: Var
    value: Callable[[Expr, Point], Expr]
    outputs: Callable[[Point], list[BufferLoad]]
    stores_at: Callable[[Point], Expr]
    quickly: Callable[[Expr], Expr]  # gives a value the quick functions that the stage allows


class ThreadTile:
    """One thread's part of a tile, whose rows and columns are the loops `sides`. Either may be missing."""

    def __init__(self, scope: Scope, layout: Fragments, sides: Sequence[IterVar | None]) -> None:
        self.scope, self.layout, loops = scope, layout, scope.loops
        leaves = {n: leaf for n, leaf in enumerate(sides) if leaf is not None}
        self.places = {n: Var(leaf.name, INT32) for n, leaf in leaves.items()}
        self.point = loops.at(loops.variables | {leaves[n]: var for n, var in self.places.items()})
        self.positions = {loops.variables[leaves[n]]: var for n, var in self.places.items()}  # for the loops
        extents = {var: integer(layout.shape[n]) for n, var in self.places.items()}
        self._facts = loops.enter(scope.facts).within_extents(extents)
        self.limits = {n: e.LT(var, loops.extents[leaves[n]]) for n, var in self.places.items()}

    def element_of(self, buffer: Distributed) -> BufferLoad:
        return BufferLoad(buffer, tuple(self.places[n] for n in buffer.sides))

    def value(self, x: Expr) -> Expr:
        """Give an expression of the stage a value in every element of the tile, whether that exists or not."""

        def guarded(node: Node) -> Node:
            if isinstance(node, BufferLoad) and not isinstance(node.buffer, Distributed):
                return Select(is_inside(node.indices, node.buffer.shape), node, const(0, node.dtype))
            return node

        value = self.scope.quickly(self.scope.value(x, self.point))
        if has_faults(value) or value.calls_out:
            return Select(conjoin([*self.limits.values(), self.scope.stores_at(self.point)]), value, const(0, x.dtype))
        return rewrite(value, guarded, lambda node: not node.reads)

    def store(self, to: BufferLoad, value: Expr) -> Stmt:
        """Store each of the thread's elements, with no tests in a tile that needs none."""
        value = simplify(value, self._facts)
        usual = self._usual_conditions(value)
        careful = self.for_each(BufferStore(to.buffer, value, to.indices))
        if not usual:
            return careful

        def decided(node: Node) -> Node:
            if isinstance(node, Select):
                is_flipped, parts = conditions_of_a_value(node)
                rest = conjoin(x for x in parts if x not in usual)
                return e.fold(node.replace(condition=opposite(rest) if is_flipped else rest)) if parts else node
            return node

        quick = self.for_each(BufferStore(to.buffer, rewrite(value, decided), to.indices))
        return IfThenElse(conjoin(dict.fromkeys(usual.values())), quick, careful)

    def _usual_conditions(self, value: Expr) -> dict[Expr, Expr]:
        """Find the limits outside which a value is constant, each with the test that the whole tile is within."""
        parts = (x for choice in find(value, Select) for x in conditions_of_a_value(choice)[1])
        tests = {x: self.holds_throughout(x) for x in parts if not x.variables.isdisjoint(self.places.values())}
        return {x: test for x, test in tests.items() if test is not None}

    def holds_throughout(self, condition: Expr) -> Expr | None:
        """Find a test that implies a condition in all of the tile, if there is one."""
        if condition.reads or (room := slack(condition)) is None:
            return None
        least = lowest(room, set(self.places.values()), self._facts).expr()
        test = e.FALSE if is_unbounded(least) else simplify(e.LE(e.ZERO, least), self._facts)
        return None if test is e.FALSE else test

    def for_each(self, body: Stmt) -> Stmt:
        """Run a statement at each of the thread's elements."""
        digits = {x: Var(x.name, INT32) for x in self.layout.register_digits}
        element = self.layout.element(self.scope.thread, [*digits.values()])
        body = with_values(body, {var: element[n] for n, var in self.places.items()})
        for digit in (x for x in reversed(digits) if x.dimension in self.places):
            body = loop(digits[digit], integer(digit.extent), body, ForKind.UNROLLED)
        return body


def conditions_of_a_value(choice: Select) -> tuple[bool, list[Expr]]:
    """List the conditions without which a choice is a constant, and tell whether they negate the choice's own."""
    if isinstance(choice.false_value, e.Const):
        return False, conjuncts(choice.condition)
    return True, _denied(choice.condition) if isinstance(choice.true_value, e.Const) else []


def _denied(condition: Expr) -> list[Expr]:
    return [*_denied(condition.a), *_denied(condition.b)] if isinstance(condition, e.Or) else [opposite(condition)]


def across_lanes(total: BufferLoad, combine: Callable[[Expr, Expr], Expr], width: int) -> Stmt:
    """Give each of `width` neighbouring lanes the combination of their values."""
    other = Var(f"{total.buffer.name}.other", total.dtype)
    step = BufferStore(total.buffer, combine(total, other), total.indices)
    return seq(LetStmt(other, shuffled("shfl_xor", total, 1 << n, width), step) for n in range(width.bit_length() - 1))


def correction_of(stage: Placed, loops: Loops) -> Expr | None:
    """Find what a rolled reduction is multiplied by before each tile, if anything."""
    if not isinstance(whole := stage.op.reduction, Rolled) or isinstance(whole.correction, e.Const):
        return None
    return with_values(whole.correction, {loops.leaves[0].var: loops.variables[loops.leaves[0]]})


class InRegisters:
    """A stage's `step` inside its first `end` loops, its `correction`, and what stands `around` its reduce loops."""

    def __init__(self, stage: Placed, scope: Scope) -> None:
        assert stage.stage.tile_in_registers is not None
        self._stage, self._scope, self._own = stage, scope, stage.stage.tile_in_registers
        self.end = len(scope.loops.leaves) - sum(x is not None for x in self._own.sides)
        _check(stage, scope, self._own, self.end)
        self._terms = ThreadTile(scope, self._own.layout, self._own.sides)
        self._results = ThreadTile(scope, self._own.layout, self._own.spatial_sides)
        self._result = scope.outputs(self._results.point)[0]
        self._before: Stmt = NOTHING
        self._after: Stmt = NOTHING
        self.correction: Stmt = NOTHING
        self._arrays: list[Distributed] = []
        whole = stage.op.reduction
        self.step = self._elementwise() if whole is None else self._reduction(whole)

    def around(self, steps: Stmt) -> Stmt:
        return allocate(self._arrays, seq([self._before, steps, self._after]))

    def _elementwise(self) -> Stmt:
        tile, to = self._results, self._result
        if isinstance(to.buffer, Distributed):
            return tile.store(to, tile.value(self._stage.op.body[0]))
        digits = tile.layout.digits_of_thread(self._scope.thread).items()
        is_first = [e.EQ(value, e.ZERO) for digit, value in digits if digit.dimension not in tile.places]
        stores = conjoin([*is_first, *tile.limits.values(), self._scope.stores_at(tile.point)])
        value = self._scope.value(self._stage.op.body[0], tile.point)
        return tile.for_each(guard(stores, BufferStore(to.buffer, value, to.indices)))

    def _reduction(self, whole: Reduce) -> Stmt:
        """Each of the four threads that have a row reduces its own columns. They meet once, after the last tile."""
        terms, results, total, (identity,) = self._terms, self._results, self._result, whole.combiner.identity_element
        is_partial, kind = len(terms.places) > len(results.places), plain_reducer(whole.combiner)

        def combined(a: Expr, b: Expr) -> Expr:
            if kind is e.Add or a.dtype is not FLOAT32:
                return whole.combiner.combine([a], [b])[0]
            return DeviceFunction(FLOAT32, "max" if kind is e.Max else "min", (a, b))

        init = [results.value(x) for x in whole.init]
        self._before = results.store(total, init[0] if init and not is_partial else identity)
        exists = [terms.limits[COLUMNS]] if is_partial else []
        guards = conjoin([*exists, *map(terms.value, [*terms.point.guards, whole.condition])])
        running, term = self._scope.outputs(terms.point)[0], terms.value(whole.source[0])
        step = terms.store(running, combined(running, Select(guards, term, identity)))
        sums = [total]
        if kind is e.Add and self._is_long():
            assert isinstance(total.buffer, Distributed)
            self._arrays.append(total.buffer.another("carried"))
            sums.append(results.element_of(self._arrays[0]))
            self._before = seq([self._before, results.for_each(carry_nothing(*sums))])
            step, self._after = seq([step, results.for_each(carry(*sums))]), results.for_each(take_back(*sums))
        if (factor := correction_of(self._stage, self._scope.loops)) is not None:
            self.correction = seq(results.store(x, x * results.value(factor)) for x in sums)
        if is_partial:
            with_init = (results.store(total, combined(x, total)) for x in init)
            self._after = seq([self._after, results.for_each(across_lanes(total, combined, 4)), *with_init])
        return step

    def _is_long(self) -> bool:
        """Tell whether one thread may add too many terms in a row."""
        loops, share = self._scope.loops, self._own.layout.shape[COLUMNS] // 4
        chain = [loops.extents[x] for x in loops.leaves[: self.end] if x.kind is AxisKind.REDUCE]
        return (
            self._stage.stage.sums_in_blocks and self._result.dtype is FLOAT32 and may_be_long([*chain, integer(share)])
        )


def quick_functions(stage: Placed, buffers: Mapping[Tensor, Buffer]) -> Callable[[Expr], Expr]:
    """Make the function that carries out a stage's `quick_math` on each of its values."""
    stages = stage.stage.schedule.stages if stage.stage.is_quick else ()
    sums = {buffers.get(x.origin_op.output(0)) for x in stages if x.tile_on_tensor_cores is not None}

    def quickly(value: Expr) -> Expr:
        value = with_quick_quotients(value, lambda x: isinstance(x, BufferLoad) and x.buffer in sums) if sums else value
        return with_quick_factors(value) if stage.stage.has_quick_factors else value

    return quickly


def _check(stage: Placed, scope: Scope, tile: RegisterTile, end: int) -> None:
    loops, whole, (rows, columns) = scope.loops, stage.op.reduction, tile.sides
    sizes = {leaf: size for leaf, size in zip(tile.sides, tile.layout.shape, strict=True) if leaf is not None}
    is_held = stage.scope == "distributed"

    def check(holds: bool, why: str, fix: str) -> None:
        if not holds:
            raise refusal(stage.name, why, fix, tile.span)

    is_innermost = set(loops.leaves[end:]) == set(sizes) and all(x.depth <= end for x in stage.children)
    check(is_innermost, "its rows and columns must be its innermost loops, with no stage attached", "reorder them")
    is_single = len(stage.op.body) == 1 and stage.op.body[0].dtype.lanes == 1
    check(is_single, "it has several results, or vectors", "give each number a stage of its own")
    is_free = not any(x.level != "blockIdx" for x in loops.threads.values()) and not stage.stage.intrinsics
    check(is_free, "it binds threads, or is tensorized", "leave its loops to in_registers")
    check(not is_held or not stage.is_result, "it is an argument", "call s.cache_write, and hold that in registers")
    for leaf in (x for x in loops.leaves if x in sizes or (is_held and x.kind is not AxisKind.REDUCE)):
        fits = scope.facts.proves_less(Poly.of(loops.extents[leaf]), Poly.number(sizes.get(leaf, 1) + 1))
        why = f"a block needs {loops.extents[leaf]} of {leaf.name}, and the tile has {sizes.get(leaf, 1)}"
        check(fits, why, "attach it where its reader takes one tile")
    own = set(stage.op.axis)
    is_plain = not is_held or all(x in own for x in tile.spatial_sides if x is not None)
    check(is_plain, "its rows or its columns are split or fused", "give two of its axes")
    if whole is not None:
        check(is_held, "it is a reduction that is stored in memory", "call s.cache_write, and hold that in registers")
        is_usual = plain_reducer(whole.combiner) is not None and whole.dtype is stage.tensors[0].dtype
        check(is_usual, "it is no sum, maximum or minimum in its own type", "call s.cache_write with wide=True")
        check(rows is None or rows.kind is AxisKind.SPATIAL, "it reduces the rows", "transpose the product")
        is_across = columns is not None and columns.kind is AxisKind.REDUCE and tile.layout.warps[COLUMNS] > 1
        check(not is_across, "each row is in several warps", f"use warps such as ({tile.layout.warps[ROWS]}, 1)")
