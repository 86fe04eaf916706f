"""The loops of one operation, and the primitives that split, fuse and reorder them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from numbers import Real
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.simplify import simplify_index
from tex.errors import ScheduleError, Span, stage_in_code, user_line
from tex.schedule.relations import Fuse, Relation, Split, ceil_div
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, Operation, PlaceholderOp
from tex.tir.axis import AxisKind, IterVar, Range, new_axis
from tex.tir.expr import ONE, ZERO, AxisVar, Expr, ExprLike, IntImm, Mul, ThreadVar
from tex.tir.indices import as_extent


class AppliedPrimitive(NamedTuple):
    """One primitive in a stage's history."""

    primitive: str
    axes: tuple[IterVar, ...]  # those that it marked or replaced
    span: Span
    advice: str = ""  # for whoever uses a replaced axis afterwards


def names(axes: Iterable[IterVar]) -> str:
    return ", ".join(axis.name for axis in axes)


class Leaves:
    """The loops of one operation, which start as its axes.

    `relations` says how they derive from those, and `history` at which lines.
    """

    def __init__(self, op: Operation) -> None:
        self.origin_op = op  # what other stages read, whatever replaces `op`
        self.history: list[AppliedPrimitive] = []
        self.restart(op)

    def restart(self, op: Operation) -> None:
        """Compute `op` from now on, with its own axes for loops."""
        self.op = op
        self._leaves = op.root_axes
        self.relations: list[Relation] = []

    @property
    def name(self) -> str:
        return self.origin_op.name

    @property
    def leaf_iter_vars(self) -> list[IterVar]:
        """The loops that the stage has now, outermost first."""
        return list(self._leaves)

    @property
    def all_iter_vars(self) -> list[IterVar]:
        """Every loop that the stage has had. `op.axis` and `op.reduce_axis` are those that it started from."""
        return self.op.root_axes + [axis for relation in self.relations for axis in relation.results]

    # Reshaping loops

    def split(
        self,
        parent: IterVar,
        factor: ExprLike | None = None,
        nparts: ExprLike | None = None,
        disable_predication: bool = False,
    ) -> tuple[IterVar, IterVar]:
        """Make two loops of one, and return the outer and the inner.

        Give `factor` or `nparts`. Neither need divide the extent.

        Args:
            parent: the loop.
            factor: the extent of the inner loop.
            nparts: the extent of the outer loop.
            disable_predication: accepted as in TVM. A guard is left out exactly where it is proved needless.
        """
        self.place_of(parent, "split")
        if (factor is None) == (nparts is None):
            raise ScheduleError(
                f"split of {parent.name} needs exactly one of factor and nparts",
                fix="give the inner extent as factor=, or the outer as nparts=",
            )
        size = self._split_size(parent, nparts if factor is None else factor)
        return self._split(parent, size, (f"{parent.name}.outer", f"{parent.name}.inner"), by_parts=factor is None)

    def _split(
        self, parent: IterVar, size: Expr, parts: Sequence[str], by_parts: bool = False
    ) -> tuple[IterVar, IterVar]:
        rest = simplify_index(ceil_div(parent.dom.extent, size), Facts())
        outer = new_axis(parts[0], Range(ZERO, size if by_parts else rest), parent.kind)
        inner = new_axis(parts[1], Range(ZERO, rest if by_parts else size), parent.kind)
        self._replace(self.place_of(parent, "split"), Split(parent, outer, inner, size, by_parts), "split")
        return outer, inner

    def _split_size(self, parent: IterVar, value: object) -> Expr:
        what = f"the size of a split of {parent.name}"
        if isinstance(value, Real) and value % 1:  # a shape truncates, as in TVM, but here it is a slip
            raise ScheduleError(f"{what} must be a whole number, not {value}", fix="divide with //", kind="wrong-type")
        size = as_extent(value, what)
        varies = size.reads or any(isinstance(var, AxisVar | ThreadVar) for var in size.variables)
        if varies or (isinstance(size, IntImm) and size.value < 1):
            raise ScheduleError(
                f"cannot split {parent.name} of {self.name} by {size}",
                why="the size must be at least 1, and known before the kernel runs",
                fix="give a positive number, or a te.var",
            )
        return size

    def fuse(self, *args: IterVar) -> IterVar:
        """Make one loop of adjacent ones, and return it.

        Args:
            args: the loops. With none, the stage gets an outermost loop of one iteration.
        """
        places = sorted(self.places_of(args, "fuse"))
        if not places:
            only = new_axis("singleton", Range(ZERO, ONE), AxisKind.SPATIAL)
            self._replace(0, Fuse((), only), "fuse")
            return only
        span = self._leaves[places[0] : places[-1] + 1]
        if len(span) != len(places):
            raise ScheduleError(
                f"cannot fuse {names(args)} of {self.name}, which are not adjacent",
                why=f"its loops are {names(self._leaves)}",
                fix=f"call reorder first, to move {names(x for x in span if x not in set(args))} out from between them",
                kind="not-adjacent",
            )

        def fuse_pair(outer: IterVar, inner: IterVar) -> IterVar:
            extent = simplify_index(Mul(outer.dom.extent, inner.dom.extent), Facts())
            kind = outer.kind if outer.kind is inner.kind else AxisKind.MIXED
            fused = new_axis(f"{outer.name}.{inner.name}.fused", Range(ZERO, extent), kind)
            self._replace(places[0], Fuse((outer, inner), fused), "fuse")
            return fused

        return reduce(fuse_pair, span)

    def reorder(self, *args: IterVar) -> None:
        """Put some loops in a new order, in the places that they hold between them.

        Args:
            args: the loops, outermost first.
        """
        places = self.places_of(args, "reorder")
        if places != sorted(places):
            self._check_is_unordered(args[0], "reorder")
        for place, axis in zip(sorted(places), args, strict=True):
            self._leaves[place] = axis

    def tile(
        self, x_parent: IterVar, y_parent: IterVar, x_factor: ExprLike, y_factor: ExprLike
    ) -> tuple[IterVar, IterVar, IterVar, IterVar]:
        """Split two loops, and order the four as they are returned: x.outer, y.outer, x.inner, y.inner.

        Args:
            x_parent: the first loop.
            y_parent: the second loop.
            x_factor: the extent of x.inner.
            y_factor: the extent of y.inner.
        """
        self.places_of((x_parent, y_parent), "tile")
        self._check_is_unordered(x_parent, "tile")
        x_size, y_size = self._split_size(x_parent, x_factor), self._split_size(y_parent, y_factor)
        (x_outer, x_inner), (y_outer, y_inner) = self.split(x_parent, x_size), self.split(y_parent, y_size)
        self.reorder(x_outer, y_outer, x_inner, y_inner)
        return x_outer, y_outer, x_inner, y_inner

    def _replace(self, place: int, relation: Relation, primitive: str) -> None:
        self._leaves[place : place + len(relation.sources)] = relation.results
        self.relations.append(relation)
        self._retire(relation.sources, relation.results, primitive)

    def _retire(self, axes: Sequence[IterVar], heirs: Sequence[IterVar], primitive: str) -> None:
        """Note in the history that `axes` are loops no longer."""
        self.history.append(
            AppliedPrimitive(primitive, tuple(axes), user_line(), f"use what {primitive} returned: {names(heirs)}")
        )

    # Finding loops

    def place_of(self, axis: object, action: str, at: Span | None = None) -> int:
        """Find where a loop stands among the leaves. If it is none of them, the error says what became of it."""
        if not isinstance(self.op, ScanOp):
            self._check_has_loops(action)
        for place, leaf in enumerate(self._leaves):
            if leaf is axis:
                return place
        was_a_loop = at is not None  # when the line `at` named it
        at, loops = at or user_line(), f"the loops of {self.name} are {names(self._leaves) or 'none'}"
        if not isinstance(axis, IterVar):
            is_several = isinstance(axis, list | tuple)
            fix = (
                "pass axes one by one, as in *axes"
                if is_several
                else f"take one from {stage_in_code(self.name)}.op.axis"
            )
            raise ScheduleError(f"cannot {action} {axis!r}, which is not an axis", at=at, fix=f"{fix}; {loops}")
        what = f"cannot {action} {axis.name}, which is not a loop of {self.name}"
        if (step := self.last_step(axis)) is not None:
            why = f"{step.primitive} replaced it, at {step.span}"
            fix = f"{step.advice}; {loops}"
            if was_a_loop and step.primitive == "cache_write":
                fix = f"call cache_write before scheduling {self.name}, and make a second cache from the first"
            if step.span == at and at.cell:
                fix += ". If this cell ran before, create the schedule in it too: primitives change a schedule in place"
            raise ScheduleError(what, at=at, why=why, fix=fix, kind="axis-replaced")
        why = "it belongs to another stage"
        if any(leaf.name == axis.name for leaf in self._leaves):
            why += f", and only shares its name with a loop of {self.name}"
        raise ScheduleError(
            what, at=at, why=why, fix=f"{loops}, from {stage_in_code(self.name)}.op.axis", kind="foreign-axis"
        )

    def last_step(self, axis: IterVar) -> AppliedPrimitive | None:
        return next((step for step in reversed(self.history) if any(x is axis for x in step.axes)), None)

    def places_of(self, axes: tuple[IterVar, ...], action: str) -> list[int]:
        places = [self.place_of(axis, action) for axis in axes]
        if len(set(places)) < len(places):
            raise ScheduleError(
                f"cannot {action} {names(axes)} of {self.name}: one is given twice", fix="name each loop once"
            )
        return places

    def _check_has_loops(self, action: str) -> None:
        if not isinstance(self.op, ComputeOp):
            nature = "an input and has no loops" if isinstance(self.op, PlaceholderOp) else "not made by te.compute"
            raise ScheduleError(
                f"{action} does not apply to {self.name}, which is {nature}",
                fix=f"schedule a copy of it, made with s.cache_read({self.name}, scope, readers)",
            )

    def _check_is_unordered(self, axis: IterVar, action: str) -> None:
        if axis.kind is AxisKind.ORDERED:
            raise ScheduleError(
                f"cannot {action} {axis.name}, which counts the steps of {self.name}",
                why="each step reads what the one before it wrote",
                fix="schedule the loops of the update, other than its first",
                kind="bad-scan",
            )
