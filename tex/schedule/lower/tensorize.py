"""Match a stage's innermost loops with an intrinsic, and call it on the memory that they would have touched.

    c[i] += a[k] * b[i, k]                                 the intrinsic
    C[x, 16 * yo + i] += A[x, k] * B[16 * yo + i, k]       the stage, with the intrinsic's axes for its inner loops

The two must be one expression, in which each read of the stage is a fixed window onto a buffer.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tex.arith.facts import opposite
from tex.arith.isl.failures import Points, find_failure, never_fails
from tex.arith.poly import Poly
from tex.arith.simplify import normalize, simplify
from tex.errors import ScheduleError
from tex.schedule.leaves import names
from tex.schedule.lower.bounds import Bounds
from tex.schedule.lower.placement import Placed
from tex.schedule.lower.stand_ins import Unknowns
from tex.schedule.relations import AxisMap, ancestors, derive_positions, descendants
from tex.te.tensor import Tensor, read_tensor
from tex.tir import expr as e
from tex.tir.api.declared_buffer import BufferWindow, rebind
from tex.tir.axis import AxisKind, IterVar
from tex.tir.buffer import Buffer
from tex.tir.expr import ONE, TRUE, ZERO, BufferLoad, Expr, ProducerLoad, Var
from tex.tir.function import Requirement
from tex.tir.indices import with_values
from tex.tir.node import Node, find, substitute
from tex.tir.queries.conditions import conjoin, conjuncts
from tex.tir.queries.memory import buffers_exposed
from tex.tir.stmt import Stmt

_COMMUTATIVE = e.Add | e.Mul | e.Min | e.Max | e.BitAnd | e.BitOr | e.BitXor | e.EQ | e.NE


class _Window(NamedTuple):
    """A part of a buffer, whose index `k` is `origin[k]`, plus `steps[k][d]` for each step in dimension `d`."""

    buffer: Buffer
    origin: list[Poly]
    steps: list[list[Poly]]

    def at(self, indices: Sequence[Poly]) -> list[Poly]:
        rows = zip(self.origin, self.steps, strict=True)
        return [sum((step * index for step, index in zip(row, indices, strict=True)), start) for start, row in rows]

    def place(self, indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(index.expr() for index in self.at([*map(Poly.of, indices)]))


class IntrinsicTile:
    """The loops that an intrinsic replaces, from `place` inwards. `positions` has them in terms of its axes."""

    def __init__(self, stage: Placed, bounds: Bounds, place: int) -> None:
        self._stage, self._loops, self.place = stage, bounds.loops, place
        self._leaves = self._loops.leaves[place:]
        self.outer = {leaf: self._loops.variables[leaf] for leaf in self._loops.leaves[:place]}
        self.intrinsic = stage.stage.intrinsics[self._leaves[0]]
        self._check_is_plain(bounds)
        facts = bounds.outside.within_extents(self._loops.thread_extents)
        self._unknowns = Unknowns(self._loops.enter(facts, place))
        self.positions: AxisMap = {}
        op = self.intrinsic.op
        self._axes = {axis.var for axis in op.root_axes}
        self._pair(op.axis, AxisKind.SPATIAL)
        self._pair(op.reduce_axis, AxisKind.REDUCE)
        self.positions = derive_positions(self._loops.relations, self.positions, self._loops.extents)
        self._windows: dict[Tensor, _Window] = {}
        self.requirements: list[Requirement] = []

    def refusal(self, why: str, fix: str) -> ScheduleError:
        step = self._stage.stage.last_step(self._leaves[0])
        what = f"cannot tensorize {self._leaves[0].name} of {self._stage.name} with {self.intrinsic.name}"
        return ScheduleError(what, at=step and step.span, why=why, fix=fix, kind="intrinsic-mismatch")

    def _check_is_plain(self, bounds: Bounds) -> None:
        loops = self._loops
        for leaf in loops.leaves:
            if leaf in loops.threads and (leaf in set(self._leaves) or leaf.kind is not AxisKind.SPATIAL):
                raise self.refusal(
                    f"{leaf.name} is bound to {loops.threads[leaf].tag}", "bind only spatial loops further out"
                )
            if leaf.kind is AxisKind.MIXED:
                raise self.refusal(
                    f"{leaf.name} is part spatial and part reduction", "leave the reduce axes out of the fuse"
                )
        if child := next((x for x in self._stage.children if x.depth > self.place), None):
            raise self.refusal(f"{child.name} is computed inside those loops", f"compute {child.name} further out")
        if loops.dynamic:
            raise self.refusal(
                f"the extent of {names(loops.dynamic)} is read from a tensor", "tensorize only loops of a fixed length"
            )

    # Loops

    def _whole_axes(self, axes: Sequence[IterVar]) -> Iterator[IterVar]:
        """Yield the largest axes that lie wholly inside the tile, in the order of the operation's dimensions."""
        relations, inner = self._loops.relations, set(self._leaves)
        held = ancestors(relations, (leaf for leaf in self._loops.leaves if leaf not in inner))
        for axis in axes:
            if axis not in held:
                yield axis
            else:
                yield from self._whole_axes([x for r in relations if axis in set(r.sources) for x in r.results])

    def _pair(self, wanted: Sequence[IterVar], kind: AxisKind) -> None:
        """Pair loops with the intrinsic's axes.

        Those of one iteration need no partner, and neighbours may pair as if fused.
        """
        extents, unknowns = self._loops.extents, self._unknowns
        own = [x for x in dict.fromkeys(self._whole_axes(self._stage.op.root_axes)) if x.kind is kind]
        own = [x for x in own if not any(x in descendants(self._loops.relations, [y]) for y in own if y is not x)]
        self.positions |= {x: ZERO for x in (*own, *self._leaves) if extents[x] is ONE}
        waiting = [x for x in own if extents[x] is not ONE]
        found = f"the {kind.value} loops there are {', '.join(f'{x.name} of {extents[x]}' for x in waiting) or 'none'}"
        misfit = self.refusal(
            f"{found}, and the intrinsic has {', '.join(f'{x.name} of {x.dom.extent}' for x in wanted) or 'none'}",
            "split the loops to the intrinsic's sizes, move those parts innermost, and tensorize the first",
        )
        for place, axis in enumerate(wanted, 1):
            parts, size = list[IterVar](), Poly.number(1)
            may_idle = axis.dom.extent is ONE or len(waiting) <= sum(x.dom.extent is not ONE for x in wanted[place:])
            while waiting and not ((parts or may_idle) and unknowns.agree(axis.dom.extent, size)):
                parts.append(waiting.pop(0))
                size *= Poly.of(extents[parts[-1]])
            if not unknowns.agree(axis.dom.extent, size):
                raise misfit
            start = substitute(axis.dom.min, unknowns.values)
            unknowns.facts = unknowns.facts.within(axis.var, start, size.expr())
            position: Expr = e.Sub(axis.var, start)
            for part in reversed(parts):
                self.positions[part] = position if part is parts[0] else e.FloorMod(position, extents[part])
                position = e.FloorDiv(position, extents[part])
        if waiting:
            raise misfit

    # Expressions

    def match(self, targets: Sequence[BufferLoad], terms: Sequence[Expr]) -> None:
        """Refuse `terms` that differ from the intrinsic's.

        An iteration stores them in `targets`, or adds them to those.
        """
        op, facts = self.intrinsic.op, self._unknowns.facts
        own = [simplify(x, facts) for x in (*targets, *terms)]
        wanted = [*(x(*op.axis) for x in op.outputs), *(op.body if op.reduction is None else op.reduction.source)]
        if not (len(own) == len(wanted) and self._reduces_alike() and all(map(self._matches, wanted, own))):
            sides = (_shown(wanted, op.reduction), _shown(own, self._stage.op.reduction))
            raise self.refusal(
                f"they compute different things\n         intrinsic: {sides[0]}\n         stage:     {sides[1]}",
                "declare the intrinsic with the same operations and dtypes, each read stepping as the stage's does",
            )

    def _reduces_alike(self) -> bool:
        own, wanted = self._stage.op.reduction, self.intrinsic.op.reduction
        if own is None or wanted is None:
            return own is wanted
        a, b = own.combiner, wanted.combiner
        pairs = zip((*a.combine(b.lhs, b.rhs), *a.identity_element), b.result + b.identity_element, strict=True)
        return wanted.condition is TRUE and not wanted.init and all(x is y for x, y in pairs)

    def _matches(self, wanted: Expr, own: Expr) -> bool:
        values = self._unknowns.values
        if wanted.dtype is not own.dtype:
            return False
        if isinstance(wanted, ProducerLoad):
            return isinstance(own, BufferLoad) and self._is_window(wanted, own)
        if isinstance(wanted, Var) and wanted not in self._axes and wanted not in values:
            values[wanted] = own
            return self._axes.isdisjoint(own.variables)
        if not wanted.reads and wanted.variables <= self._axes | values.keys():
            return simplify(substitute(wanted, values), self._unknowns.facts) is own
        labels = [[x for x in y.fields() if not isinstance(x, Node | tuple)] for y in (wanted, own)]
        if type(wanted) is not type(own) or labels[0] != labels[1] or len(wanted.children) != len(own.children):
            return False
        for parts in (own.children, own.children[::-1]) if isinstance(own, _COMMUTATIVE) else (own.children,):
            saved = dict(values), dict(self._windows)
            if all(map(self._matches, wanted.children, parts)):  # type: ignore[arg-type]
                return True
            self._unknowns.values, self._windows = values, _ = saved
        return False

    def _is_window(self, wanted: ProducerLoad, own: BufferLoad) -> bool:
        inner, outer = (
            [normalize(x, self._unknowns.facts) for x in y.indices]
            for y in (substitute(wanted, self._unknowns.values), own)
        )
        if (tensor := read_tensor(wanted)) not in self._windows:
            columns = [self._steps(dimension, inner, outer) for dimension in range(len(inner))]
            window = _Window(
                own.buffer, [Poly.number(0)] * len(outer), [[x[k] for x in columns] for k in range(len(outer))]
            )
            self._windows[tensor] = window._replace(
                origin=[a - b for a, b in zip(outer, window.at(inner), strict=True)]
            )
        window = self._windows[tensor]
        is_fixed = not any(x.mentions(self._axes) for x in (*window.origin, *(x for row in window.steps for x in row)))
        return (
            window.buffer is own.buffer
            and is_fixed
            and all((a - b).value == 0 for a, b in zip(window.at(inner), outer, strict=True))
        )

    def _steps(self, dimension: int, inner: list[Poly], outer: list[Poly]) -> list[Poly]:
        """Find how each of `outer` moves with `inner[dimension]`. If no axis tells, the last dimensions correspond."""
        for var in (x for x in inner[dimension].atoms if isinstance(x, Var) and x in self._axes):
            rate = inner[dimension].split(var)[0].value
            if rate and sum(index.mentions({var}) for index in inner) == 1:
                return [index.split(var)[0].exact_div(rate) for index in outer]
        return [Poly.number(len(outer) - k == len(inner) - dimension) for k in range(len(outer))]

    # Statements

    def uniform(self, condition: Expr) -> Expr:
        """Make a guard for the whole tile. It must hold for all of the tile or for none, which the sizes may decide."""
        facts, parts = self._unknowns.facts, []
        ranges = [
            x
            for var, (first, last, _) in facts.loops.items()
            for x in (e.GE(var, first.expr()), e.LE(var, last.expr()))
        ]
        corner = {var: facts.loops[var].first.expr() for var in self._axes}
        # `facts` take for granted that the thread has work, which the parts outside the tile must still ask.
        own = (x if self._axes.isdisjoint(x.variables) else simplify(x, facts) for x in conjuncts(condition))
        for part in conjuncts(conjoin(own)):
            parts.append(first := with_values(part, corner))
            tile = Points([*facts.loops], ranges)
            agrees = Points([], [e.Or(e.And(part, first), e.And(opposite(part), opposite(first)))])
            if part is first or never_fails(tile, agrees, facts):
                continue
            why = f"some tiles are partial: only those of their elements exist for which {part}"
            failure = find_failure(tile, agrees, facts)
            if failure is None or failure.example is not None or not failure.when.variables.isdisjoint(facts.loops):
                raise self.refusal(why, "pad the tensors to whole tiles, or choose a size that divides the loops")
            sizes = [word for var in find(failure.when, Var) for word in (f", {var.name} = ", var)]
            what = f"{self._stage.name} is tensorized with {self.intrinsic.name}, which needs whole tiles"
            self.requirements.append(
                Requirement(opposite(failure.when), (what, *sizes), "pad the arrays to whole tiles")
            )
        return conjoin(parts)

    def call(self, statement: Stmt) -> Stmt:
        """Put one of the intrinsic's statements on this tile."""
        intrinsic, exposed, views = self.intrinsic, buffers_exposed(statement), {}
        for tensor, stand_in in zip([*intrinsic.inputs, *intrinsic.op.outputs], intrinsic.buffers, strict=True):
            window = self._windows[tensor]
            views[stand_in] = view = BufferWindow(window.buffer, window.place, tensor.op is not intrinsic.op)
            if why := self._unknowns.disagreement(stand_in, view, stand_in in exposed):
                fix = "declare that stride as a te.var in binds, and pass it on; or copy the operand with cache_read"
                raise self.refusal(why, fix)
        return rebind(statement, views, self._unknowns.values)


def _shown(parts: Sequence[Expr], reduction: e.Reduce | None) -> str:
    targets, terms = (", ".join(map(str, x)) for x in (parts[: len(parts) // 2], parts[len(parts) // 2 :]))
    return f"{targets} = {terms}" if reduction is None else f"{targets} = {reduction.combiner.name}({terms})"
