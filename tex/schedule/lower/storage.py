"""The buffer of each tensor, and where in it each element is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tex.arith.facts import Facts
from tex.arith.poly import integer
from tex.arith.simplify import simplify_index
from tex.dtype import DType
from tex.schedule.gpu.products import as_operand, tile_of
from tex.schedule.layouts import StorageLayout
from tex.schedule.loops import Loops, Point
from tex.schedule.lower.bounds import Bounds
from tex.schedule.lower.placement import Placed, Placement
from tex.schedule.relations import ceil_div
from tex.schedule.scans.windows import Window
from tex.schedule.schedule import Schedule
from tex.schedule.stage import Stage
from tex.te.recurrence import ScanOp
from tex.te.tensor import Tensor, read_tensor
from tex.tir.axis import IterVar, Range
from tex.tir.buffer import Buffer, product, row_major
from tex.tir.expr import EQ, ONE, ZERO, Add, BufferLoad, Expr, FloorMod, Ramp, Select, Sub, map_reads
from tex.tir.gpu.layouts import ROW_BYTES, Fragments, Swizzled


@dataclass
class Arrangement:
    """The steps from a tensor's indices to those of its memory."""

    region: Sequence[Range]  # what the memory holds
    layout: StorageLayout | None = None
    alignments: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    is_paddable: bool = False  # whether alignments would pad the memory's own dimensions
    matrix: Sequence[int] = ()  # the dimensions that it keeps, in their order: of a tile for tensor cores, only two
    place_of_row: Callable[[Expr], Expr] | None = None  # in the window of a scan

    def apply(self, indices: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
        """Turn `indices`, which count from the start of the region, into those in memory, and give its shape too."""
        indices, shape = list(indices), [dom.extent for dom in self.region]
        if self.place_of_row is not None:
            indices[0] = self.place_of_row(indices[0])
        if self.matrix:
            return [indices[n] for n in self.matrix], [shape[n] for n in self.matrix]
        if self.layout is not None:
            return self.layout.place(indices, shape), self.layout.shape(shape)
        for dimension, (factor, offset) in sorted(self.alignments.items(), reverse=True):
            inner = slice(dimension + 1, None)
            stride, flat = product(shape[inner]), row_major(indices[inner], shape[inner])
            padded = Add(stride, FloorMod(Sub(integer(offset), stride), integer(factor)))
            indices[inner], shape[inner] = [flat], [simplify_index(padded, Facts())]
        return indices, shape


class Storage:
    """The buffers of a program. An argument has all of its own; a temporary holds just its stage's region."""

    def __init__(
        self,
        schedule: Schedule,
        program: Placement,
        bounds: Mapping[Placed, Bounds],
        arguments: Mapping[Tensor, Buffer],
    ) -> None:
        self.arguments, self.buffers = arguments, dict(arguments)
        self._arrangements = {x: Arrangement(_whole(x), schedule.layout_of(x)) for x in arguments}
        composites = program.composites
        self._homes = {
            x: home for root in composites if isinstance(root.op, ScanOp) for x, home in root.op.parts.items()
        }
        for root in composites:
            for tensor in root.origin_op.outputs:
                self._add(tensor, Arrangement(_whole(tensor)))
        for window in dict.fromkeys(x.window for x in bounds.values() if x.window):
            self._add_window(window)
        plain = {x for root in composites for x in root.op.input_tensors}  # external code knows of no other order
        for placed, known in bounds.items():
            region, layout = list(known.loops.region.values()), placed.stage.layout
            for tensor in placed.tensors:
                arrangement = Arrangement(region, matrix=_matrix_of(placed))
                if tensor not in plain:
                    arrangement.layout = layout and replace(layout, is_exact=False)
                    arrangement.alignments = placed.stage.alignments
                    arrangement.is_paddable = not (layout or arrangement.matrix or tensor.dtype.lane_shape)
                self._add(tensor, arrangement, placed)

    def _add(self, tensor: Tensor, arrangement: Arrangement, placed: Placed | None = None) -> None:
        if tensor not in self.arguments and tensor not in self._homes:
            _, shape = arrangement.apply([ZERO] * tensor.ndim)
            shape += map(integer, tensor.dtype.lane_shape)
            self.buffers[tensor] = _buffer(tensor, tuple(shape), placed, arrangement.is_paddable)
            self._arrangements[tensor] = arrangement

    def _add_window(self, window: Window) -> None:
        self._homes |= window.scan.parts
        for x, columns in window.columns.items():
            region, place_of_row = [Range(ZERO, integer(window.rows[x])), *columns], partial(window.place_of_row, x)
            self._add(x, Arrangement(region, matrix=window.order_of(x), place_of_row=place_of_row))
            self.buffers[x] = replace(self.buffers[x], scope=window.scope)

    def temporaries(self, stages: Iterable[Stage]) -> list[Buffer]:
        tensors = (tensor for stage in stages for tensor in stage.origin_op.outputs)
        return [self.buffers[x] for x in tensors if x not in self.arguments and x not in self._homes]

    def is_rearranged(self, tensor: Tensor) -> bool:
        return self._arrangements[self._homes.get(tensor, tensor)].layout is not None

    def element(self, tensor: Tensor, indices: Sequence[Expr]) -> BufferLoad:
        tensor = self._homes.get(tensor, tensor)
        buffer, arrangement = self.buffers[tensor], self._arrangements[tensor]
        starts = (dom.min for dom in arrangement.region)
        indices = [i if start is ZERO else Sub(i, self.lower(start)) for i, start in zip(indices, starts, strict=True)]
        indices, _ = arrangement.apply(indices)
        if buffer.broadcasts:
            indices = [Select(EQ(extent, ONE), ZERO, i) for i, extent in zip(indices, buffer.shape, strict=True)]
        return _element(buffer, indices, tensor.dtype)

    def lower(self, x: Expr) -> Expr:
        """Read buffers instead of tensors."""
        return map_reads(x, lambda read: self.element(read_tensor(read), read.indices))


class Arrays:
    """A local array for each tensor of a reduction, with the elements that one thread's reduce loops pass over."""

    def __init__(
        self, loops: Loops, tensors: Sequence[Tensor], dtypes: Sequence[DType], role: str, is_cold: bool = False
    ) -> None:
        self._axes, self._dtypes = loops.passed_axes, dtypes
        shape = [loops.extents[axis] for axis in self._axes]
        shapes = [(*shape, *map(integer, dtype.lane_shape)) for dtype in dtypes]
        self.buffers = [
            Buffer(f"{x.name}.{role}", dtype.element, own, "local", span=x.op.span, is_cold=is_cold)
            for x, dtype, own in zip(tensors, dtypes, shapes, strict=True)
        ]

    def at(self, point: Point) -> list[BufferLoad]:
        indices = [point.positions[axis] for axis in self._axes]
        return [_element(x, indices, dtype) for x, dtype in zip(self.buffers, self._dtypes, strict=True)]


def _matrix_of(placed: Placed) -> Sequence[int]:
    """Find the dimensions for the rows and the columns of a tile on tensor cores, or of its operand."""
    if placed.scope == "distributed":
        return [n for side in _sides_of(placed)[1] for n, axis in enumerate(placed.op.axis) if axis is side]
    found = as_operand(placed)
    return () if found is None else sorted((found[1].own, found[1].terms))


def _sides_of(placed: Placed) -> tuple[Fragments, Sequence[IterVar | None]]:
    """Find the layout of a distributed stage, and its axes for the rows and the columns."""
    if (own := placed.stage.tile_in_registers) is not None:
        return own.layout, own.spatial_sides
    return tile_of(placed).layout, tile_of(placed).loops[:2]


def _buffer(tensor: Tensor, shape: tuple[Expr, ...], placed: Placed | None, is_paddable: bool) -> Buffer:
    name, dtype, span = tensor.name, tensor.dtype.element, tensor.op.span
    if placed is None:
        return Buffer(name, dtype, shape, span=span)
    if placed.scope == "distributed":
        layout, sides = _sides_of(placed)
        return layout.buffer(name, dtype, [n for n, x in enumerate(sides) if x is not None], span)
    if placed.scope == "shared" and placed.stage.is_swizzled and shape:
        width = integer(ROW_BYTES // dtype.itemsize)
        shape = *shape[:-1], simplify_index(ceil_div(shape[-1], width) * width, Facts())
        return Swizzled(name, dtype, shape, "shared", span=span, slots=placed.slots)
    return Buffer(
        name, dtype, shape, placed.scope, span=span, slots=placed.slots, paddable_shape=shape if is_paddable else ()
    )


def _element(buffer: Buffer, indices: Sequence[Expr], dtype: DType) -> BufferLoad:
    return BufferLoad(buffer, (*indices, *(Ramp(ZERO, ONE, lanes) for lanes in dtype.lane_shape)))


def _whole(tensor: Tensor) -> list[Range]:
    return [Range(ZERO, extent) for extent in tensor.shape]
