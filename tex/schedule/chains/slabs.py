"""The stages that `in_slabs` adds, so that a large intermediate is stored only some rows at a time.

S[i, j] = sum(X[i, d] * W[j, d])              for slab, on the host:
G[i, d] = sum(exp(S[i, j]) * W[j, d])    =>       S.slab[i, j] = sum(X[slab * 256 + i, d] * W[j, d])
                                                  G.slab[i, d] = sum(exp(S.slab[i, j]) * W[j, d])
                                                  G[slab * 256 + i, d] = G.slab[i, d]

The new stages are ordinary ones of a slab's size, in whose rules the slab's number is a variable. So any schedule
suits them. The last slab starts early rather than pass the end. Nothing here changes a schedule.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tex.arith.facts import Facts
from tex.arith.simplify import simplify_index
from tex.dtype import INT32
from tex.errors import ScheduleError
from tex.schedule.matrices import seeing_through
from tex.schedule.stage import Stage
from tex.te.autodiff.stages import stage_over
from tex.te.tensor import ComputeOp, Operation, Tensor, read_tensor
from tex.tir.axis import IterVar
from tex.tir.expr import ZERO, AxisVar, Expr, Max, Min, ProducerLoad, const, map_reads
from tex.tir.indices import with_values


class Slabs:
    """The operations that are `made`, producers first, and the `rest` of the stage, which gathers the last of them."""

    def __init__(
        self, stage: Stage, axis: IterVar, size: int, through: Collection[Stage], every: Sequence[Stage]
    ) -> None:
        assert isinstance(stage.op, ComputeOp)
        self._through, self._inlined = {x.origin_op: x for x in through}, [x for x in every if x.is_inlined]
        self._rows, self._size, self.number = axis.dom.extent, size, AxisVar("slab", INT32)
        self._extent = simplify_index(Min(self._rows, const(size)), Facts())
        self._slabs: dict[tuple[Stage, int], Tensor] = {}
        self.made: list[Operation] = []
        place = next(n for n, x in enumerate(stage.op.axis) if x is axis)
        indices = [x.var - self._start(x.var // size) if x is axis else x.var for x in stage.op.axis]
        element = self._slab_of(stage, place)(*indices)
        self.rest = stage.op.with_body([element.astype(stage.origin_op.output(0).dtype)])

    def _start(self, number: Expr) -> Expr:
        return Max(Min(number * self._size, self._rows - self._extent), ZERO)

    def _slab_of(self, stage: Stage, place: int) -> Tensor:
        """Declare the rows of a stage that one slab has, along its dimension `place`."""
        if (stage, place) not in self._slabs:
            if not isinstance(stage.op, ComputeOp) or stage.op.num_outputs > 1:
                raise _refusal(stage, "it is no te.compute with one result")
            op = seeing_through(stage.op, self._inlined)
            row = op.axis[place].var
            own = AxisVar(row.name, row.dtype)

            def in_slab(read: ProducerLoad) -> Expr:
                if (source := self._through.get(read_tensor(read).op)) is None:
                    return read
                places = [n for n, x in enumerate(read.indices) if row in x.variables]
                if (
                    len(places) != 1
                    or read.indices[places[0]] is not row
                    or read_tensor(read).shape[places[0]] is not self._rows
                ):
                    raise _refusal(
                        source, f"`{read}` does not take one of its rows for each {row.name} of {stage.name}"
                    )
                indices = (own if x is row else x for x in read.indices)
                return self._slab_of(source, places[0])(*indices).astype(read.dtype)

            body = with_values(map_reads(op.body[0], in_slab), {row: self._start(self.number) + own})
            extents = {own if x.var is row else x.var: self._extent if x.var is row else x.dom.extent for x in op.axis}
            (self._slabs[stage, place],) = (made,) = stage_over(extents, [body], f"{stage.name}.slab", op.attrs)
            made.op.span = op.span
            self.made.append(made.op)
        return self._slabs[stage, place]


def _refusal(stage: Stage, why: str) -> ScheduleError:
    return ScheduleError(f"cannot compute {stage.name} in slabs", why=why, fix="leave it out", kind="bad-schedule")
