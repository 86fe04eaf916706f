"""The cell of a scan as the scheduler sees it: its stages, the axis of each that counts the steps, and its columns."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from tex.arith.facts import Facts
from tex.arith.hints import guess, guess_size
from tex.arith.poly import Poly
from tex.arith.simplify import normalize
from tex.autoschedule.common.graph import Stored, TensorAccess, unplaced_stages, work
from tex.autoschedule.common.plan import Plan
from tex.dtype import INT32
from tex.schedule.analysis.scans import cell_of
from tex.schedule.scans.columns import find_columns
from tex.te.fallbacks import is_fallback
from tex.te.recurrence import ScanOp
from tex.te.tensor import Operation, Tensor
from tex.tir.axis import IterVar
from tex.tir.expr import Var
from tex.tir.indices import with_values

MOST_LAG = 8  # rows that a step or a reader looks back
_EXPANSION = 4  # by which a stage is larger than all that it reads, so that storing it costs more than computing it
_COPY_WORK = 4  # operations, as in a shifted copy that is padded with zeros
_MOST_WORK = 200  # operations in a rule that is inlined


@dataclass(eq=False)
class Column:
    """A column, with its axis in each stage that has it. `size` is None if that is symbolic."""

    axes: dict[Operation, IterVar]
    size: int | None
    var: Var = field(default_factory=lambda: Var("column", INT32))  # which stands for all those axes

    @property
    def extent(self) -> int:
        return guess(next(iter(self.axes.values())).dom.extent) if self.size is None else self.size


@dataclass(eq=False)
class Cell:
    """A scan that can be carried. `stages` has its inits and all that need its state, producers first."""

    scan: ScanOp
    stages: list[Stored]
    times: dict[Operation, IterVar]
    lag: int = 1  # how many rows its steps look back

    @property
    def tensor(self) -> Tensor:
        return self.scan.output(0)

    @property
    def stepping(self) -> list[Stored]:
        return [x for x in self.stages if x.tensor not in self.scan.init]

    @property
    def updates(self) -> list[Stored]:
        return [x for x in self.stages if x.tensor in self.scan.update]

    @property
    def length(self) -> int:
        return guess(self.scan.scan_axis.dom.extent)

    @property
    def work(self) -> int:
        """Roughly how many operations one step takes."""
        return sum(x.steps * (1 + work(x.expressions)) for x in self.stepping if not is_fallback(x.op))

    @property
    def nbytes(self) -> int:
        return sum(size_of(x) * x.dtype.itemsize for x in self.scan.outputs)

    @property
    def expands(self) -> bool:
        """Whether its states are so much larger than its operands that storing them costs more than a second run."""
        operands = (x.tensor for stage in self.stepping for x in self.operands(stage))
        return all(size_of(x) * _EXPANSION <= max(map(size_of, self.scan.outputs)) for x in operands)

    def operands(self, stage: Stored) -> list[TensorAccess]:
        """List what a stage reads of the memory outside the steps."""
        own = {self.scan, *(x.op for x in self.scan.parts), *(x.origin for x in self.stages)}
        return [x for x in stage.accesses if x.tensor.op not in own]

    def single_operands(self, stage: Stored) -> list[TensorAccess]:
        """List those that are the stage's only read of their tensor, so that a small cache can serve them."""
        accesses = [] if is_fallback(stage.op) else self.operands(stage)
        return [x for x in accesses if sum(y.tensor is x.tensor for y in accesses) == 1]

    def columns(self, readers: Sequence[Stored] = (), others: Sequence[Cell] = ()) -> list[Column]:
        """Find the columns that are longer than 1, and that the `readers` and the `others` leave unmixed."""
        cells = [self, *others]
        rules = {x.origin: x.expanded for x in (*(x for cell in cells for x in cell.stepping), *readers)}
        found = []
        for places in find_columns([x.scan for x in cells], rules, [x.origin for x in readers]):
            axes = {op: rules[op].root_axes[n] for op, n in places.items()}
            for first, update in (x for cell in cells for x in zip(cell.scan.init, cell.scan.update, strict=True)):
                axes |= {first.op: first.op.axis[places[update.op]]} if update.op in places else {}
            found.append(Column(axes, Poly.of(next(iter(axes.values())).dom.extent).value))
        return [x for x in found if x.size != 1]

    def inner_axes(self, stage: Stored, columns: Collection[Column]) -> list[IterVar]:
        """List the spatial axes of a stage that are neither its steps nor any of these columns."""
        outer = {self.times[stage.origin], *(x.axes.get(stage.origin) for x in columns)}
        return [x for x in stage.op.axis if x not in outer]

    def size_of(self, stage: Stored, columns: Collection[Column]) -> int | None:
        """Count the elements that a stage has in one step of one of each of these columns, unless that is symbolic."""
        sizes = [Poly.of(x.dom.extent).value for x in self.inner_axes(stage, columns)]
        return None if None in sizes else math.prod(x or 0 for x in sizes) * stage.op.num_outputs

    def bytes_kept(self, columns: Collection[Column]) -> float:
        """Bound the memory that one of each of these columns needs while it takes its steps."""
        sizes = ((self.size_of(x, columns), x.bits // 8) for x in self.stepping)
        return sum(math.inf if size is None else size * width for size, width in sizes) * (self.lag + 1)


def size_of(tensor: Tensor) -> int:
    return guess_size(tensor.shape)


def find_cell(plan: Plan, scan: ScanOp, stages: Sequence[Stored]) -> Cell | None:
    """Describe a scan, if its steps look back just a few rows, and nothing else needs its parts."""
    members = {x.origin_op for x in cell_of(scan, plan.schedule.stages)}
    own = [x for x in stages if x.origin in members]
    inits = [x for x in own if x.tensor in scan.init]
    if any(x.readers for x in inits) or not {x.op for x in scan.input_tensors} <= {x.origin for x in own}:
        return None
    if any(x.calls_out or not x.is_regular or any(y.dtype.lanes > 1 for y in x.op.outputs) for x in own):
        return None
    if (found := _times(scan, [x for x in own if x not in inits])) is None or not all(map(size_of, scan.outputs)):
        return None
    times, lag = found
    cell = Cell(scan, own, times | {x.origin: x.op.axis[0] for x in inits}, lag)
    return cell if cell.length > lag + 1 else None  # or else the rows of one step would be all that a stage has


def _times(scan: ScanOp, stages: Sequence[Stored]) -> tuple[dict[Operation, IterVar], int] | None:
    """Find the axis that the step moves in each stage, and how far back the states are read."""
    step, lag = Poly.atom(Var("step", INT32)), 0
    rows = {x.op: {step.expr(): step} for x in scan.update}
    times, rules = {x.op: x.op.axis[0] for x in scan.update}, {x.origin: x.op for x in stages}
    for stage in reversed(stages):
        if stage.origin not in times or len(rows[stage.origin]) > MOST_LAG:
            return None
        time, own = times[stage.origin].var, {x.var for x in stage.op.root_axes}
        for access in (x for x in stage.accesses if x.tensor.op in rules or x.tensor in scan.parts):
            moving = [n for n, index in enumerate(access.indices) if index.mentions({time})]
            index = access.indices[moving[0]] if len(moving) == 1 else None
            if index is None or index.slope(time) not in (1, -1) or index.mentions(own - {time}) or index.expr().reads:
                return None
            read = [normalize(with_values(index.expr(), {time: x}), Facts()) for x in rows[stage.origin]]
            if access.tensor in scan.parts:
                lags = [(step - x).value for x in read]
                if moving != [0] or any(x not in range(MOST_LAG + 1) for x in lags):
                    return None
                lag = max(lag, *(x or 0 for x in lags))
            elif times.setdefault(op := access.tensor.op, rules[op].axis[moving[0]]) is not rules[op].axis[moving[0]]:
                return None
            else:
                rows.setdefault(op, {}).update({x.expr(): x for x in read})
    return times, lag


def inline_large_stages(plan: Plan, scan: ScanOp) -> None:
    """Inline the elementwise stages next to a scan that are as large as its states, which are then never stored."""
    while large := list(_large_stages(scan, unplaced_stages(plan))):
        for stage in large:
            plan[stage.tensor].compute_inline()


def _large_stages(scan: ScanOp, stages: Sequence[Stored]) -> Iterator[Stored]:
    def reads_it(stage: Stored) -> bool:
        return any(x.tensor.op is scan for x in stage.accesses)

    def is_copy(stage: Stored) -> bool:
        """A transpose is none. Storing that is what lets vectors run."""
        return [x.stride(stage.op.axis[-1]) for x in stage.accesses] == [1] and work(stage.expressions) <= _COPY_WORK

    def is_cheap_source(x: Tensor, stage: Stored) -> bool:
        return size_of(x) <= 2 * stage.steps if isinstance(x.op, ScanOp) else size_of(x) * _EXPANSION <= stage.steps

    for stage in stages:
        is_free = stage.op.reduction is None and not stage.is_result and not stage.calls_out and stage.is_whole
        if not is_free or work(stage.expressions) * len(stage.readers) > _MOST_WORK:
            continue
        is_large = 2 * stage.steps >= max(map(size_of, scan.outputs))
        is_large &= all(x.steps <= 2 * stage.steps for x in stage.readers)
        if reads_it(stage):  # a small one, such as the gradient of the init, would hold back the readers after it
            yield from [stage] if is_large or all(map(reads_it, stage.readers)) else []
        elif is_large and (is_copy(stage) or all(is_cheap_source(x.tensor, stage) for x in stage.accesses)):
            yield from [stage] if any(not x.is_whole or reads_it(x) for x in stage.readers) else []
