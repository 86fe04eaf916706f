"""The window of a carried scan: which columns and how many rows it holds, and where each row is.

A state that is updated in place has one row. Otherwise the rows take turns, as `row % count`; but a thread of a GPU
moves its rows up before each step, since registers have no addresses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from tex.arith.extremes import invariant_bound
from tex.arith.facts import Facts
from tex.arith.poly import Poly, integer
from tex.arith.simplify import maximum, minimum, normalize
from tex.dtype import INT32
from tex.schedule.loops import Loops
from tex.schedule.lower.placement import Placed
from tex.schedule.relations import ancestors
from tex.schedule.scans.carried import Carried
from tex.schedule.scans.columns import find_columns
from tex.te.tensor import Tensor
from tex.tir.axis import Range
from tex.tir.buffer import Buffer
from tex.tir.expr import GE, LT, ONE, ZERO, BufferLoad, Expr, FloorMod, ProducerLoad, Var
from tex.tir.queries.conditions import compare_indices, conjoin
from tex.tir.stmt import ForKind, Stmt, loop, seq, store_all

_MOST_ROWS = 64

Box = list[tuple[Poly, Poly]]
Boxes = Callable[[Placed, Sequence[ProducerLoad], Facts], Iterator[Box]]  # what some reads cover, from outside


class Window:
    """The memory of a carried scan. It is `around` the steps, and `inside` is what holds in one."""

    def __init__(self, carried: Carried, host: Loops, around: Facts, inside: Facts, boxes: Boxes) -> None:
        self.carried, self.scan, self.around, self.inside, self._boxes = carried, carried.scan, around, inside, boxes
        part = carried.parts[0]
        self.first, self.last = part.depth - len(carried.loops), part.depth - 1  # the places of the loops over steps
        self.scope = part.scope
        self.step: Expr = host.variables[host.leaves[self.first]]
        for leaf in host.leaves[self.first + 1 : part.depth]:
            self.step = self.step * host.extents[leaf] + host.variables[leaf]
        self.columns: dict[Tensor, list[Range]] = {}  # of each result, for all dimensions but the first
        self.rows: dict[Tensor, int] = {}
        self._moves_rows = False

    def fit_columns(self, fit: Callable[[Poly, Poly, Range, Facts], Range]) -> None:
        """Take what the readers need of each column, and all of any other dimension."""
        scan, facts = self.scan, self.around
        rules = {x.stage.origin_op: x.op for x in self.carried.stages if x.tensors[0] not in scan.init}
        boxes = [
            (scan.update[home.value_index].op, box)
            for reader, read, home in self.carried.accesses()
            if read.producer is home
            for box in self._boxes(reader, [read], facts)
        ]
        self.columns = {x: [Range(ZERO, extent) for extent in x.shape[1:]] for x in scan.outputs}
        for column in find_columns([scan], rules):
            if not (spans := [box[column[op]] for op, box in boxes if op in column]):
                continue
            low = reduce(lambda a, b: minimum(a, b, facts), (low for low, _ in spans))
            high = reduce(lambda a, b: maximum(a, b, facts), (high for _, high in spans))
            for x, update in zip(scan.outputs, scan.update, strict=True):
                if (n := column.get(update.op)) is not None:
                    self.columns[x][n - 1] = fit(low, high, self.columns[x][n - 1], facts)

    def region_of(self, part: Placed) -> list[Range]:
        return [Range(self.step, ONE), *self.columns[self.scan.parts[part.tensors[0]]]]

    def runs(self, stage: Placed) -> Expr:
        """Make the condition that this step is one for an init, or else for a stage of the cell."""
        first = self.scan.scan_axis.dom.min
        if stage.tensors[0] in self.scan.init:
            return compare_indices(LT, self.step, first)
        return conjoin([compare_indices(GE, self.step, first), compare_indices(LT, self.step, self.scan.shape[0])])

    def count_rows(self, is_kernel: bool) -> None:
        """Find how far back the reads go, once all stages have bounds; and refuse any that may leave the window."""
        self.rows = dict.fromkeys(self.scan.outputs, 1)
        for reader, read, home in self.carried.accesses():
            (((low, high), *columns),) = self._boxes(reader, [read], self.inside)
            lag = invariant_bound(normalize((Poly.of(self.step) - low).expr(), self.inside), self.inside).value
            is_late = lag is None or lag >= _MOST_ROWS
            if is_late or not self.inside.is_nonnegative(normalize(self.step - high.expr(), self.inside)):
                why = f"{reader.name} reads {read}, which is not the row of that iteration or one just before it"
                if read.producer is not home:
                    raise self.carried.refusal(why, "leave the scan at the root, where it keeps all its rows")
                raise self.carried.refusal(why, f"carry it along what s[{reader.name}].follow({home.op.name}) returns")
            if not all(map(self._holds, columns, self.columns[home], home.shape[1:])) or not self._may_read(
                reader, read, home
            ):
                why = f"{reader.name} reads {read}, but each {self._owner} has only its own columns"
                raise self.carried.refusal(why, "give the scan and the stages of its cell one scope")
            if not self._is_overwritten(reader, read, home):
                self.rows[home] = max(self.rows[home], (lag or 0) + 1)
        self._moves_rows = is_kernel and self.scope == "local"

    @property
    def _owner(self) -> str:
        return "thread" if self.scope == "local" else "block"

    def _holds(self, span: tuple[Poly, Poly], held: Range, size: Expr) -> bool:
        """Tell whether a span is inside the window. What lies outside the tensor itself is never read."""
        start, facts = Poly.of(held.min), self.inside
        end = start + Poly.of(held.extent)
        is_above = facts.is_nonnegative(-start) or facts.is_nonnegative(span[0] - start)
        return is_above and (facts.is_nonnegative(end - Poly.of(size)) or facts.proves_less(span[1], end))

    def _may_read(self, reader: Placed, read: ProducerLoad, home: Tensor) -> bool:
        """Tell whether each thread that makes a read has filled the window. The readers of results decide which do."""
        return read.producer is home or self.scope != "local" or reader.scope == "local"

    def _is_overwritten(self, reader: Placed, read: ProducerLoad, home: Tensor) -> bool:
        """Tell whether an update reads just the element that it is about to replace."""
        op, state = reader.op, self.scan.state_placeholder[home.value_index]
        if read.producer is not state or self.scan.update[home.value_index] not in reader.tensors or op.reduce_axis:
            return False
        moves = [normalize(index - axis.var, Facts()).value for index, axis in zip(read.indices, op.axis, strict=True)]
        return moves == [-1] + [0] * (len(moves) - 1)

    def order_of(self, home: Tensor) -> list[int]:
        """List the dimensions as they lie in memory: the rows, and then the columns as the update's loops pass them."""
        update = next(x for x in self.carried.parts if self.scan.update[home.value_index] in x.tensors)
        passed = [ancestors(update.stage.relations, [leaf]) for leaf in update.stage.leaf_iter_vars]
        depths = [max(n for n, axes in enumerate(passed) if axis in axes) for axis in update.op.axis]
        return [0, *sorted(range(1, home.ndim), key=depths.__getitem__)]

    def place_of_row(self, home: Tensor, row: Expr) -> Expr:
        count = self.rows[home]
        return (
            ZERO if count == 1 else row - self.step + (count - 1) if self._moves_rows else FloorMod(row, integer(count))
        )

    def moving_rows(self, buffers: Sequence[Buffer]) -> Stmt:
        """Make what starts each step, given the buffer of each result."""
        return seq(
            _moved_up(x) for x, count in zip(buffers, self.rows.values(), strict=True) if count > 1 and self._moves_rows
        )


def _moved_up(buffer: Buffer) -> Stmt:
    row, *columns = variables = [Var(f"i{n}", INT32) for n in range(len(buffer.shape))]
    body = store_all([BufferLoad(buffer, (row, *columns))], [BufferLoad(buffer, (row + 1, *columns))])
    for var, extent in zip(variables[::-1], [buffer.shape[0] - 1, *buffer.shape[1:]][::-1], strict=True):
        body = loop(var, extent, body, ForKind.SERIAL if extent.variables else ForKind.UNROLLED)
    return body
