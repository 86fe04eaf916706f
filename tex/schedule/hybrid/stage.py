"""The stage of a kernel. Its loops form *bands*: perfect nests, within which they may be fused and reordered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tex.errors import ScheduleError, Span, user_line
from tex.schedule.leaves import names
from tex.schedule.relations import ancestors
from tex.schedule.stage import Stage
from tex.te.hybrid.nodes import Located
from tex.te.hybrid.op import HybridOp
from tex.te.tensor import ComputeOp, Operation, Tensor
from tex.tir.axis import IterVar
from tex.tir.expr import Expr, ExprLike
from tex.tir.stmt import For, ForKind, IfThenElse, statements

_NOT_FOR_KERNELS = ("compute_at", "compute_inline", "set_store_predicate", "double_buffer", "tensorize")


class Band(NamedTuple):
    loops: list[For]
    guards: list[Expr]  # of the `if`s between them, which read nothing and so may move inwards


def band_from(first: For) -> Band:
    band, inner, pending = Band([first], []), first.body, list[Expr]()
    while True:
        match inner:
            case Located(_, body):
                inner = body
            case IfThenElse(condition, body, None) if not condition.reads:
                inner, pending = body, [*pending, condition]
            case For(kind=kind, body=body) if kind is not ForKind.THREAD_BINDING:
                band.loops.append(inner)
                band.guards.extend(pending)
                inner, pending = body, []
            case _:
                return band


class HybridStage(Stage):
    op: HybridOp

    def restart(self, op: Operation) -> None:
        super().restart(op)
        self.reordered: dict[IterVar | None, Span] = {}  # by the first axis of a band
        self._heads: dict[IterVar, IterVar] = {}
        axes = {axis.var: axis for axis in self.op.loops}
        for axis, loop in self.op.loops.items():
            if axis not in self._heads:
                self._heads |= {axes[inner.loop_var]: axis for inner in band_from(loop).loops}
            if loop.kind is not ForKind.SERIAL:
                self.marks[axis] = loop.kind

    def band_of(self, leaf: IterVar) -> IterVar | None:
        """Find the first axis of a leaf's band, or None for the loop of one iteration that `fuse()` puts around all."""
        return next((self._heads[axis] for axis in ancestors(self.relations, [leaf]) if axis in self._heads), None)

    def inline(self, *producers: Tensor | Stage) -> None:
        """Compute these tensors where the kernel reads them, directly or through each other.

        A stage stands for its tensor with the rule that it has now, such as that which `cache_write` left it.
        """
        rules: dict[Tensor, Operation] = {}
        for x in producers:
            if not isinstance(x, Tensor | Stage) or not isinstance(x.op, ComputeOp) or x.op.reduction is not None:
                why = "only a tensor from te.compute that is no reduction has a rule for each element"
                raise ScheduleError(
                    f"cannot inline {getattr(x, 'name', x)} into {self.name}", why=why, fix="leave it at the root"
                )
            rules |= dict.fromkeys(x.origin_op.outputs if isinstance(x, Stage) else [x], x.op)
        self.op = self.op.with_inlined(rules)

    def fuse(self, *args: IterVar) -> IterVar:
        self._check_one_band("fuse", args, [(args[0], other) for other in args[1:]])
        return super().fuse(*args)

    def reorder(self, *args: IterVar) -> None:
        leaves = [self._leaves[place] for place in sorted(self.places_of(args, "reorder"))]
        moves = [(old, new) for old, new in zip(leaves, args, strict=True) if old is not new]
        self._check_one_band("reorder", args, moves)
        super().reorder(*args)
        self.reordered |= {self.band_of(old): user_line() for old, _ in moves}

    def tile(
        self, x_parent: IterVar, y_parent: IterVar, x_factor: ExprLike, y_factor: ExprLike
    ) -> tuple[IterVar, IterVar, IterVar, IterVar]:
        self._check_one_band("tile", (x_parent, y_parent), [(x_parent, y_parent)])
        return super().tile(x_parent, y_parent, x_factor, y_factor)

    def _are_nested(self, a: IterVar, b: IterVar) -> bool:
        """Tell whether two loops are of one band. Those of two bands may be nested too, which lowering finds out."""
        return a is not b and self.band_of(a) is self.band_of(b)

    def _check_one_band(self, action: str, axes: tuple[IterVar, ...], pairs: Sequence[tuple[IterVar, IterVar]]) -> None:
        self.places_of(axes, action)
        for pair in pairs:
            if self.band_of(pair[0]) is not self.band_of(pair[1]):
                outer, inner = sorted(pair, key=lambda axis: self.place_of(axis, action))
                raise ScheduleError(
                    f"cannot {action} {names(axes)} of {self.name}, as {names((outer, inner))} are not a perfect nest",
                    why=self._what_parts(outer, inner),
                    fix="give the statements between them a nest of their own, or schedule each loop by itself",
                    kind="imperfect-nest",
                )

    def _what_parts(self, outer: IterVar, inner: IterVar) -> str:
        first, second = (self.op.loops.get(self.band_of(axis)) for axis in (outer, inner))  # type: ignore[arg-type]
        if first is None or second not in statements(first):
            return f"{inner.name} is not directly inside {outer.name}"
        body = band_from(first).loops[-1].body
        lines = (x for x in statements(body) if isinstance(x, Located) and x not in statements(second))
        stray = next((x for x in lines if x.body is not second), None)
        where = f", at {stray.span}" if stray else ""
        return f"{outer.name} has more in it than the loop over {inner.name}{where}"

    def _check_has_loops(self, action: str) -> None:
        if action in _NOT_FOR_KERNELS:
            raise ScheduleError(
                f"{action} does not apply to {self.name}, which is a hybrid kernel",
                why="a kernel runs at the root, with the statements that its source has",
                fix="split, fuse, reorder, mark or bind its loops; or write this step with te.compute",
            )
