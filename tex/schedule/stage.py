"""A stage: the loops of one operation, and the primitives that rearrange them.

Each primitive checks all that it needs before it changes anything, so one that fails leaves the stage as it was.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from tex.arith.facts import Facts
from tex.arith.simplify import simplify_index
from tex.errors import ScheduleError, Span, suggest, user_line
from tex.schedule.relations import Fuse, Relation, Split, ceil_div
from tex.te.declare import as_extent, new_axis
from tex.te.tensor import ComputeOp, Operation
from tex.tir.axis import AxisKind, IterVar, Range
from tex.tir.buffer import SCOPES
from tex.tir.expr import ONE, ZERO, AxisVar, Expr, ExprLike, IntImm, Mul, ThreadVar
from tex.tir.intrinsics import as_condition
from tex.tir.stmt import ForKind


class Step(NamedTuple):
    """One primitive in a stage's history."""

    primitive: str
    axes: tuple[IterVar, ...]  # those that it marked or replaced
    span: Span
    advice: str = ""  # for whoever uses a replaced axis afterwards


class Attachment(NamedTuple):
    stage: Stage
    axis: IterVar
    span: Span


def names(axes: Iterable[IterVar]) -> str:
    return ", ".join(axis.name for axis in axes)


def checked_scope(scope: object) -> str:
    if scope == "shared.dyn":  # tex decides by itself which shared memory is dynamic
        return "shared"
    if not isinstance(scope, str) or scope not in SCOPES:
        raise ScheduleError(
            f"unknown storage scope {scope!r}", at=user_line(), fix=suggest(scope, SCOPES), kind="unknown-name"
        )
    return scope


class Stage:
    """`s[T]`. Its loops, `leaf_iter_vars`, start as the axes of `op`."""

    def __init__(self, op: Operation, scope: str = "") -> None:
        self.origin_op = op  # what other stages read, whatever replaces `op`
        self.scope = scope
        self.is_inlined = False
        self.attachment: Attachment | None = None
        self.store_predicate: Expr | None = None
        self.history: list[Step] = []
        self.restart(op)

    def restart(self, op: Operation) -> None:
        """Compute `op` from now on, with its own axes for loops."""
        self.op = op
        self._leaves = op.axis + op.reduce_axis if isinstance(op, ComputeOp) else []
        self.relations: list[Relation] = []
        self.marks: dict[IterVar, ForKind] = {}
        self.bindings: dict[IterVar, IterVar] = {}

    @property
    def name(self) -> str:
        return self.origin_op.name

    @property
    def leaf_iter_vars(self) -> list[IterVar]:
        return list(self._leaves)

    @property
    def all_iter_vars(self) -> list[IterVar]:
        roots = self.op.axis + self.op.reduce_axis if isinstance(self.op, ComputeOp) else []
        return roots + [axis for relation in self.relations for axis in relation.results]

    def same_as(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"stage({self.name}, loops=[{names(self._leaves)}])"

    # Reshaping loops

    def split(
        self, parent: IterVar, factor: ExprLike | None = None, nparts: ExprLike | None = None
    ) -> tuple[IterVar, IterVar]:
        """Make two loops of one: the inner has `factor` iterations, or the outer has `nparts`. Neither need divide."""
        place = self.place_of(parent, "split")
        if (factor is None) == (nparts is None):
            raise ScheduleError(f"split of {parent.name} needs exactly one of factor and nparts", at=user_line())
        size = self._split_size(parent, nparts if factor is None else factor)
        rest = simplify_index(ceil_div(parent.dom.extent, size), Facts())
        outer = new_axis(f"{parent.name}.outer", Range(ZERO, size if factor is None else rest), parent.kind)
        inner = new_axis(f"{parent.name}.inner", Range(ZERO, rest if factor is None else size), parent.kind)
        self._replace(place, Split(parent, outer, inner, size, by_parts=factor is None), "split")
        return outer, inner

    def _split_size(self, parent: IterVar, value: object) -> Expr:
        size = as_extent(value, f"the size of a split of {parent.name}")
        varies = size.reads or any(isinstance(var, AxisVar | ThreadVar) for var in size.variables)
        if varies or (isinstance(size, IntImm) and size.value < 1):
            raise ScheduleError(
                f"cannot split {parent.name} of {self.name} by {size}",
                at=user_line(),
                why="the size must be at least 1, and known before the kernel runs",
            )
        return size

    def fuse(self, *args: IterVar) -> IterVar:
        """Make one loop of adjacent ones. With none, add an outermost loop of one iteration."""
        places = sorted(self._places_of(args, "fuse"))
        if not places:
            only = new_axis("singleton", Range(ZERO, ONE), AxisKind.SPATIAL)
            self._replace(0, Fuse((), only), "fuse")
            return only
        span = self._leaves[places[0] : places[-1] + 1]
        if len(span) != len(places):
            raise ScheduleError(
                f"cannot fuse {names(args)} of {self.name}, which are not adjacent",
                at=user_line(),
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
        """Put these loops in this order, in the places that they hold between them."""
        for place, axis in zip(sorted(self._places_of(args, "reorder")), args, strict=True):
            self._leaves[place] = axis

    def tile(
        self, x_parent: IterVar, y_parent: IterVar, x_factor: ExprLike, y_factor: ExprLike
    ) -> tuple[IterVar, IterVar, IterVar, IterVar]:
        """Split two loops, and order the four as they are returned: x.outer, y.outer, x.inner, y.inner."""
        self._places_of((x_parent, y_parent), "tile")
        x_size, y_size = self._split_size(x_parent, x_factor), self._split_size(y_parent, y_factor)
        (x_outer, x_inner), (y_outer, y_inner) = self.split(x_parent, x_size), self.split(y_parent, y_size)
        self.reorder(x_outer, y_outer, x_inner, y_inner)
        return x_outer, y_outer, x_inner, y_inner

    def _replace(self, place: int, relation: Relation, primitive: str) -> None:
        self._leaves[place : place + len(relation.sources)] = relation.results
        self.relations.append(relation)
        for axis in relation.sources:
            self.marks.pop(axis, None)
            self.bindings.pop(axis, None)
        advice = f"use what {primitive} returned: {names(relation.results)}"
        self.history.append(Step(primitive, relation.sources, user_line(), advice))

    # Saying how a loop runs

    def unroll(self, var: IterVar) -> None:
        """Write the loop's body out once for each iteration."""
        self._mark(var, ForKind.UNROLLED, "unroll")

    def vectorize(self, var: IterVar) -> None:
        """Run the loop's iterations as the lanes of vectors. Its extent may be anything."""
        self._mark(var, ForKind.VECTORIZED, "vectorize")

    def parallel(self, var: IterVar) -> None:
        """Share the loop's iterations among the CPU's threads."""
        self._mark(var, ForKind.PARALLEL, "parallel")

    def _mark(self, axis: IterVar, kind: ForKind, primitive: str) -> None:
        self.place_of(axis, "parallelize" if kind is ForKind.PARALLEL else primitive)
        self.marks[axis] = kind
        self.history.append(Step(primitive, (axis,), user_line()))

    def bind(self, ivar: IterVar, thread_ivar: IterVar) -> None:
        """Give each iteration of a loop to its own block, thread or virtual thread."""
        self.place_of(ivar, "bind")
        if not isinstance(thread_ivar, IterVar) or thread_ivar.kind is not AxisKind.THREAD:
            raise ScheduleError(
                f"cannot bind {ivar.name} of {self.name} to {thread_ivar!r}, which is not a thread axis",
                at=user_line(),
                fix='make one with te.thread_axis("threadIdx.x")',
            )
        for other, thread in self.bindings.items():
            if other is not ivar and thread_key(thread) == thread_key(thread_ivar):
                raise ScheduleError(
                    f"cannot bind {ivar.name} of {self.name} to {thread.thread_tag}, which already runs {other.name}",
                    at=user_line(),
                    why="one index cannot take two values at once",
                    fix="fuse the two loops and bind the result, or bind this one to another thread axis",
                    kind="thread-conflict",
                )
        self.bindings[ivar] = thread_ivar
        self.history.append(Step("bind", (ivar,), user_line()))

    # Saying where the stage runs

    def compute_at(self, parent: Stage, scope: IterVar) -> None:
        """Compute, inside loop `scope` of `parent`, just the region that one iteration of that loop reads."""
        self._check_has_loops("compute_at")
        if not isinstance(parent, Stage) or parent is self:
            raise ScheduleError(
                f"compute_at needs another stage to put {self.name} in, not {parent!r}",
                at=user_line(),
                fix="write s[producer].compute_at(s[consumer], axis)",
                kind="bad-attachment",
            )
        parent.place_of(scope, f"compute {self.name} at")
        self.is_inlined, self.attachment = False, Attachment(parent, scope, user_line())

    def compute_inline(self) -> None:
        """Store nothing: put the rule itself wherever the tensor is read."""
        if isinstance(self.op, ComputeOp) and self.op.reduction is not None:
            raise ScheduleError(
                f"cannot inline {self.name}, which is a reduction",
                at=user_line(),
                why="a reduction needs loops of its own, and a place to accumulate",
                fix=f"use s[{self.name}].compute_at(s[consumer], axis) with the consumer's innermost axis",
                kind="inlined-reduction",
            )
        self.is_inlined, self.attachment = True, None

    def compute_root(self) -> None:
        """Compute the whole tensor before its consumers start. This is the default."""
        self.is_inlined, self.attachment = False, None

    def set_scope(self, scope: str) -> None:
        """Keep the result in "global", "shared" or "local" memory."""
        self.scope = checked_scope(scope)

    def set_store_predicate(self, predicate: ExprLike) -> None:
        """Store only where `predicate` holds, such as in one of the threads that share a reduction."""
        self._check_has_loops("set_store_predicate")
        condition = as_condition(predicate)
        if condition.reads:
            raise ScheduleError(
                f"the store predicate of {self.name} reads a tensor",
                at=user_line(),
                fix="choose between values with te.if_then_else in the rule; a predicate only chooses among threads",
            )
        self.store_predicate = condition

    # Finding loops

    def place_of(self, axis: object, action: str, at: Span | None = None) -> int:
        """Where a loop stands among the leaves. If it is none of them, the error says what became of it."""
        self._check_has_loops(action)
        for place, leaf in enumerate(self._leaves):
            if leaf is axis:
                return place
        at, loops = at or user_line(), f"the loops of {self.name} are {names(self._leaves) or 'none'}"
        if not isinstance(axis, IterVar):
            is_several = isinstance(axis, list | tuple)
            fix = "pass axes one by one, as in *axes" if is_several else f"take one from s[{self.name}].op.axis"
            raise ScheduleError(f"cannot {action} {axis!r}, which is not an axis", at=at, fix=f"{fix}; {loops}")
        what = f"cannot {action} {axis.name}, which is not a loop of {self.name}"
        if (step := self.last_step(axis)) is not None:
            why = f"{step.primitive} replaced it, at {step.span}"
            raise ScheduleError(what, at=at, why=why, fix=f"{step.advice}; {loops}", kind="axis-replaced")
        has_namesake = any(leaf.name == axis.name for leaf in self._leaves)
        why = "it belongs to another stage" + f", and only shares its name with a loop of {self.name}" * has_namesake
        raise ScheduleError(what, at=at, why=why, fix=f"{loops}, from s[{self.name}].op.axis", kind="foreign-axis")

    def last_step(self, axis: IterVar) -> Step | None:
        return next((step for step in reversed(self.history) if any(x is axis for x in step.axes)), None)

    def _places_of(self, axes: tuple[IterVar, ...], action: str) -> list[int]:
        places = [self.place_of(axis, action) for axis in axes]
        if len(set(places)) < len(places):
            raise ScheduleError(f"cannot {action} {names(axes)} of {self.name}: one is given twice", at=user_line())
        return places

    def _check_has_loops(self, action: str) -> None:
        if not isinstance(self.op, ComputeOp):
            raise ScheduleError(
                f"{action} does not apply to {self.name}, which is an input and has no loops",
                at=user_line(),
                fix=f"schedule a copy of it, made with s.cache_read({self.name}, scope, readers)",
            )


def thread_key(thread: IterVar) -> object:
    """What tells two thread axes apart: one tag is one hardware index, but each virtual thread is its own."""
    return thread.thread_tag if "Idx" in thread.thread_tag else id(thread.var)
