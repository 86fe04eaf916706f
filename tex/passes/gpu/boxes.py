"""Hand boxes to the copy engine, and wait for them. An *mbarrier* counts the bytes of each slot as they land.

                            open_mbarriers(M)
                            expect_bytes(M[0], 16384); start_box(S[0], A.map, [y, x], M[0])
S = copy_box(...)     =>    barrier()
                            wait_for_boxes(M[0], 0)
                            barrier(); close_mbarriers(M)

That is for a box that nothing fetches ahead. `pipelines.py` spreads the same statements over the steps of a loop.
Where that loop runs in each round of another, its first boxes start as soon as the round before has used its last.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import takewhile

from tex.arith.poly import integer
from tex.dtype import HANDLE, INT32, INT64, UINT64
from tex.passes.common.lower_indices import with_index_width
from tex.tir.buffer import Buffer
from tex.tir.expr import LT, ZERO, Expr, Index, Var
from tex.tir.external import Address
from tex.tir.gpu.instructions import (
    CloseMbarriers,
    CopyBox,
    ExpectBytes,
    OpenMbarriers,
    StartBox,
    TensorMap,
    WaitForBoxes,
    whole,
)
from tex.tir.gpu.layouts import ROW_BYTES
from tex.tir.node import rewrite_originals, substitute
from tex.tir.queries.kernels import steps_of
from tex.tir.stmt import NOTHING, Barrier, For, ForKind, Stmt, guard, is_expr, loop, seq, statements


class Boxes:
    """The boxes of one step, with an mbarrier for each of their slots."""

    def __init__(self, copies: Sequence[CopyBox], slots: int) -> None:
        self._copies, self._slots, self._maps = copies, slots, [*map(_map_of, copies)]
        self.mbarriers = Buffer(f"{copies[0].to.buffer.name}.full", UINT64, (integer(slots),), "shared")
        self.opening: Stmt = OpenMbarriers(whole(self.mbarriers, "w"), slots)
        self.closing = CloseMbarriers(whole(self.mbarriers, "w"), slots)

    def start(self, step: Expr) -> Stmt:
        """Start the boxes of a step, which counts from 0. No thread may still wait for their slot, or read it."""
        nbytes, full = sum(math.prod(x.box) * x.to.buffer.dtype.itemsize for x in self._copies), self._mbarrier(step)
        return seq(
            [ExpectBytes(full, nbytes), *(_by_panels(*x, full) for x in zip(self._copies, self._maps, strict=True))]
        )

    def wait(self, step: Expr) -> Stmt:
        return WaitForBoxes(self._mbarrier(step), Index(INT32, step // self._slots % 2))

    @property
    def starting(self) -> Stmt:
        """The first half of a copy that has a single slot."""
        return seq([self.opening, self.start(ZERO)])

    @property
    def landing(self) -> Stmt:
        return seq([Barrier((self.mbarriers,)), self.wait(ZERO), Barrier((self.mbarriers,)), self.closing])

    def _mbarrier(self, step: Expr) -> Address:
        return Address(self.mbarriers, (step % self._slots,))


def start_a_round_early(rounds: For) -> Stmt:
    """Move the opening of a pipeline, with its first boxes, to just after its closing in the round before.

    That is safe because a kernel writes nothing that its boxes read, and only the pipeline's loop reads their slots.
    """
    parts, var = steps_of(rounds.body), rounds.loop_var
    openings, closings = ([x for x in parts if isinstance(x, kind)] for kind in (OpenMbarriers, CloseMbarriers))
    if rounds.kind is not ForKind.SERIAL or len(openings) != 1:
        return rounds
    lead = [*openings, *takewhile(_only_starts_boxes, parts[parts.index(openings[0]) + 1 :])]
    if len(lead) == 1:
        return rounds

    def lead_of(number: Expr) -> Stmt:
        return guard(LT(number, rounds.end), substitute(seq(lead), {var: Index(var.dtype, number)}))

    changes = dict.fromkeys(lead, NOTHING) | {closings[0]: seq([closings[0], lead_of(var + 1)])}
    return seq([lead_of(rounds.min), rewrite_originals(rounds, changes.get, is_expr)])


def _only_starts_boxes(stmt: Stmt) -> bool:
    return all(isinstance(x, ExpectBytes | StartBox) for x in statements(stmt) if not x.bodies)


def _map_of(copy: CopyBox) -> TensorMap:
    source = copy.source.buffer
    panel = *copy.box[:-1], ROW_BYTES // source.dtype.itemsize
    view = with_index_width(copy, INT64)
    return TensorMap(f"{source.name}.map", HANDLE, source, view.offset, view.shape, view.strides, panel)


def _by_panels(copy: CopyBox, tensor: TensorMap, full: Address) -> Stmt:
    panel, (*row, column), width = Var("panel", INT32), copy.corner, tensor.box[-1]
    to = copy.to.replace(indices=(copy.to.indices[0] + panel * math.prod(tensor.box),))
    start = StartBox(to, tensor, (*row, Index(INT64, column + panel * width)), full)
    return loop(panel, integer(copy.box[-1] // width), start, ForKind.UNROLLED)
