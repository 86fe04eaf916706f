"""Turn exact index arithmetic into machine arithmetic.

A[i // 4 * n]    =>    A[i / 4 * int64(n)]        for i >= 0

Floor division becomes C's own where the signs are known. Indices take 64 bits, unless `prefer_narrow` is set and
every step of every one is proved to fit 32. No Index node is left, and no simplification may follow.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tex.arith.facts import Facts, slack
from tex.arith.poly import Poly
from tex.dtype import INT32, INT64, DType
from tex.passes.common.context import map_in_context
from tex.tir import expr as e
from tex.tir.expr import Expr, Var
from tex.tir.node import N, Node, rewrite, walk
from tex.tir.queries.conditions import INDEX_STEPS, compare_indices, map_indices
from tex.tir.stmt import For, Stmt, statements


def lower_indices(stmt: Stmt, facts: Facts, prefer_narrow: bool) -> Stmt:
    ranges = _Ranges(prefer_narrow)
    stmt = ranges.visit(stmt, facts)
    dtype = INT32 if ranges.fit_32_bits else INT64
    loops = [x.loop_var for x in statements(stmt) if isinstance(x, For) and not x.level and x.loop_var.dtype != dtype]
    counters = {var: e.Var(var.name, dtype) for var in dict.fromkeys(loops)}
    return with_index_width(stmt, dtype, {var: e.Index(var.dtype, counter) for var, counter in counters.items()})


def _rewriting_steps(rule: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """Apply `rule` to each step of an index's own arithmetic, but not inside the values that it uses.

    The indices of unrolled statements differ only in their last step, so the others are remembered.
    """
    done: dict[Node, Expr] = {}

    def result(x: Expr) -> Expr:
        return done[x] if isinstance(x, INDEX_STEPS) else x

    def rewritten(index: Expr) -> Expr:
        for step in walk(index, lambda x: not isinstance(x, INDEX_STEPS) or x in done):
            done[step] = rule(step.map(result))  # type: ignore[arg-type]
        return result(index)

    return rewritten


def _with_data_alone(node: Node) -> Node:
    """Rewrite `K[i] + j < n` as `K[i] < n - j`, since the sum overflows for some 64-bit data.

    Several reads go to one side too. Where the other counts lanes, their mask is then one comparison of scalars.
    """
    if not isinstance(node, e.Compare) or not node.reads or (room := slack(node)) is None:
        return node
    data = [atom for atom in room.atoms if atom.reads and atom.dtype is INT64]
    if len(data) != 1:
        reads = [room.split(atom)[0] * Poly.atom(atom) for atom in room.atoms if atom.reads]
        whole = sum(reads, Poly.number(0))
        return compare_indices(e.GE, whole.expr(), (whole - room).expr()) if len(reads) > 1 else node
    sign, rest = room.split(data[0])
    if sign.value == 1:
        return compare_indices(e.GE, data[0], (-rest).expr())
    return compare_indices(e.LT, data[0], (rest + 1).expr()) if sign.value == -1 else node


class _Ranges:
    """A visitor that picks each division by the signs of its operands, and notes whether all indices fit 32 bits."""

    def __init__(self, fit_32_bits: bool) -> None:
        self.fit_32_bits = fit_32_bits
        self._steps: dict[Facts, Callable[[Expr], Expr]] = {}

    def visit(self, stmt: Stmt, facts: Facts) -> Stmt:
        def lowered(node: Node) -> Node:
            return map_indices(_with_data_alone(node), lambda index: steps(self._checked(index, facts)))

        def step(x: Expr) -> Expr:
            for operand in x.children:  # `key % 7` is small, but `key` may not be
                self._checked(operand, facts)  # type: ignore[arg-type]
            match self._checked(x, facts):
                case e.FloorDiv(a, b) | e.FloorMod(a, b) if is_at_least(a, 0) and is_at_least(b, 1):
                    return (e.PlainDiv if isinstance(x, e.FloorDiv) else e.PlainMod)(a, b)
            return x

        def is_at_least(x: Expr, least: int) -> bool:
            return facts.is_nonnegative(Poly.of(x) - least)

        steps = self._steps.setdefault(facts, _rewriting_steps(step))
        stmt = map_in_context(stmt, facts, self.visit)
        if isinstance(stmt, For) and stmt.min is not e.ZERO:  # so that the printer finds the loop's end
            stmt = stmt.replace(extent=e.Sub((Poly.of(stmt.min) + Poly.of(stmt.extent)).expr(), stmt.min))
        return rewrite(stmt, lowered, lambda node: isinstance(node, Stmt) and node is not stmt)

    def _checked(self, x: Expr, facts: Facts) -> Expr:
        self.fit_32_bits = self.fit_32_bits and all(map(INT32.holds, facts.interval(Poly.of(x))))
        return x


def with_index_width(root: N, dtype: DType, counters: Mapping[Var, Expr] | None = None) -> N:
    """Do all index arithmetic in `dtype`, with `counters` in the place of loop variables of another width."""

    def operand(x: Expr) -> Expr:
        return e.cast(x.value if isinstance(x, e.Index) else x, dtype)

    def step(x: Expr) -> Expr:
        if isinstance(x, e.Select):
            return e.Select(x.condition, operand(x.true_value), operand(x.false_value))
        return operand(x) if isinstance(x, e.Index) else x.map(operand)

    def finished(node: Node) -> Node:
        if isinstance(node, For) and isinstance(counter := node.children[0], e.Cast):
            return node.replace(loop_var=counter.value)  # the loop declares its variable; the cast is for its uses
        return e.cast(node.value, node.dtype) if isinstance(node, e.Index | e.Cast) else node

    def typed(node: Node) -> Node:
        if counters and isinstance(node, Var):
            return counters.get(node, node)
        return map_indices(node, lambda index: operand(steps(index)))

    steps = _rewriting_steps(step)
    return rewrite(rewrite(root, typed), finished)
