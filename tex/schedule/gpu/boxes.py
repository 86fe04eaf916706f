"""A shared stage that is a box of a global tensor, as one statement for the copy engine.

for i, k in tile:
    S[i, k] = A[y + i, x + k] if y + i < m and x + k < n else 0    =>    S = copy_box(view(A, ...), corner=[y, x])

The engine is given a *view* of memory, with a dimension for each axis of the stage, and gives zeros outside it. So the
read must move by a fixed stride along each axis, and each of its guards must be a limit of one axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tex.arith.facts import Facts, slack
from tex.arith.poly import Poly
from tex.arith.simplify import maximum, minimum, normalize, simplify
from tex.dtype import INT64
from tex.errors import ScheduleError, Span
from tex.schedule.lower.bounds import Bounds
from tex.schedule.lower.placement import Placed
from tex.schedule.lower.storage import Storage
from tex.schedule.pieces import as_copy
from tex.te.tensor import ComputeOp, read_tensor
from tex.tir.expr import ONE, ZERO, Expr, Index, ProducerLoad, Select, fold
from tex.tir.gpu.instructions import CopyBox, whole
from tex.tir.gpu.layouts import CHUNK_BYTES, ROW_BYTES, SWIZZLE_BYTES, Swizzled
from tex.tir.queries.conditions import conjoin, conjuncts
from tex.tir.stmt import Stmt

_MOST_DIMENSIONS, _LONGEST_SIDE = 5, 256
_ROWS = SWIZZLE_BYTES // ROW_BYTES  # after which the swizzle repeats


class View(NamedTuple):
    """The elements that a stage copies. They begin at its element `first`, which is at `offset` in their tensor."""

    read: ProducerLoad
    first: list[Poly]
    offset: Poly
    shape: list[Expr]
    strides: list[Poly]
    is_aligned: bool  # for all sizes


def as_view(op: ComputeOp, offset_of: Callable[[ProducerLoad], Expr], facts: Facts) -> View | str:
    """Find the view that a stage copies, or say why the copy engine could not take it."""
    inside, own = facts.within_axes(op.axis), {axis.var for axis in op.axis}
    copy = as_copy(simplify(op.body[0], inside)) if len(op.body) == 1 and op.body[0].dtype.lanes == 1 else None
    if copy is None:
        return f"`{op.body[0]}` is not an element of a tensor, or else 0"
    if not 0 < len(op.axis) <= _MOST_DIMENSIONS:
        return f"it has {len(op.axis)} dimensions, and a box has 1 to {_MOST_DIMENSIONS}"
    (condition, read), lanes = copy, CHUNK_BYTES // op.body[0].dtype.itemsize
    guards, offset = conjuncts(condition), normalize(offset_of(read), inside)
    exists = conjoin(x for x in guards if not x.reads and x.variables.isdisjoint(own))
    guards = [x for x in guards if x.reads or not x.variables.isdisjoint(own)]
    first, shape, strides = [], [], []
    for axis in op.axis:
        begin, end = Poly.number(0), Poly.of(axis.dom.extent)
        for limit in [x for x in guards if not x.reads and x.variables & own == {axis.var}]:
            if (room := slack(limit)) is not None and (slope := room.slope(axis.var)) in (1, -1):
                rest = room.split(axis.var)[1]
                begin, end = (
                    (maximum(begin, -rest, facts), end) if slope > 0 else (begin, minimum(end, rest + 1, facts))
                )
                guards = [x for x in guards if x is not limit]
        stride, offset = offset.split(axis.var)
        offset += stride * begin
        if axis.dom.extent is ONE:
            stride = Poly.number(1 if axis is op.axis[-1] else lanes)
        if offset.mentions({axis.var}) or stride.mentions(own) or stride.value == 0 or not facts.is_nonnegative(stride):
            return f"`{read}` does not move forwards by a fixed stride along {axis.name}"
        first.append(begin)
        shape.append(fold(Select(exists, (end - begin).expr(), ZERO)))
        strides.append(stride)
    if guards:
        return f"it has zeros unless `{guards[0]}`, which is no limit of one axis"
    if any(x.expr().reads for x in (offset, *strides)):
        return f"the place of `{read}` depends on data"
    if strides[-1].value != 1:
        return f"`{read}` does not go through neighbours along {op.axis[-1].name}"
    rests = [normalize(x.expr() % lanes, facts).value for x in (offset, *strides[:-1])]
    if any(rests):
        return f"the rows of `{read}` do not all start at a multiple of {CHUNK_BYTES} bytes"
    return View(read, first, offset, shape, strides, None not in rests)


def copy_box(stage: Placed, bounds: Bounds, storage: Storage, facts: Facts, span: Span) -> Stmt:
    """Make the statement of a stage that asks for `bulk_copy`. `facts` is what the call guarantees."""

    def refusal(why: str, fix: str = "remove bulk_copy, and bind its loops to threads") -> ScheduleError:
        return ScheduleError(f"the copy engine cannot fill {stage.name}", at=span, why=why, fix=fix, kind="bad-box")

    def offset_of(read: ProducerLoad) -> Expr:
        element = storage.element(read_tensor(read), read.indices)
        return element.buffer.offset(element.indices)

    tile, region = storage.buffers[stage.tensors[0]], bounds.loops.region.values()
    if not isinstance(tile, Swizzled) or not bounds.kernel or stage.stage.layout or stage.stage.alignments:
        fix = "attach it in a kernel, outside its threads' loops, with no storage_align or transform_layout"
        raise refusal("it is not a plain shared stage of a kernel", fix)
    if isinstance(view := as_view(stage.op, offset_of, facts), str):
        raise refusal(view)
    source = storage.element(read_tensor(view.read), view.read.indices).buffer
    if stage.root.scan is not None or source.scope != "global" or read_tensor(view.read) in _made_in(stage.root):
        raise refusal(f"its kernel makes {source.name}, or is a step of a scan")
    box = [Poly.of(dom.extent).value or 0 for dom in region]
    if not _fits(box, tile):
        rows = f"a multiple of {_ROWS} rows, each of a multiple of {tile.panel_width} elements"
        why = f"its tile is {' × '.join(str(dom.extent) for dom in region)}"
        raise refusal(why, f"give it {rows}, and at most {_LONGEST_SIDE} in each dimension but the last")
    corner = [Poly.of(storage.lower(dom.min)) - x for dom, x in zip(region, view.first, strict=True)]
    if normalize(corner[-1].expr() % (CHUNK_BYTES // tile.dtype.itemsize), bounds.outside).value != 0:
        raise refusal(f"its rows start at {corner[-1].expr()}, which may be no multiple of {CHUNK_BYTES} bytes")
    numbers = [x.expr() for x in corner], [view.offset.expr()], view.shape, [x.expr() for x in view.strides]
    at, (offset,), shape, strides = (tuple(Index(INT64, x) for x in own) for own in numbers)
    return CopyBox(whole(tile, "w"), whole(source, "r"), offset, shape, strides, at, tuple(box))


def _fits(box: Sequence[int], tile: Swizzled) -> bool:
    *rows, width = box
    is_whole = math.prod(rows) % _ROWS == 0 and width % tile.panel_width == 0
    return is_whole and min(box) > 0 and max(rows) <= _LONGEST_SIDE


def _made_in(stage: Placed) -> set[object]:
    return {*stage.tensors, *(x for child in stage.children for x in _made_in(child))}
