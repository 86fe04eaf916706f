"""What a call must provide: the parameters, the sizes that follow from them, and what must hold of those."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from tex.arith.solve import solve
from tex.driver.parameters import Parameters
from tex.dtype import INT64
from tex.schedule.analysis.verdicts import split_requirements
from tex.schedule.schedule import Schedule
from tex.schedule.stage import Stage
from tex.te.opaque import OpaqueOp
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, Operation, Tensor
from tex.tir import expr as e
from tex.tir.buffer import Buffer
from tex.tir.expr import Expr, Var
from tex.tir.function import ArgumentExtent, ArgumentStride, Requirement
from tex.tir.node import find, walk
from tex.tir.queries.conditions import conjoin
from tex.tir.text import distinct_names

_LARGER = "pass larger sizes, or check the order of the arguments"


class Signature:
    """The sizes that a call works out, and what it must check. `known` has those and the variables that it gives."""

    def __init__(self, parameters: Parameters, schedule: Schedule) -> None:
        self._args = args = list(parameters)
        self._labels = dict(zip(args, distinct_names(arg.name for arg in args), strict=True))
        self._tensors = [arg for arg in args if isinstance(arg, Tensor)]
        self._buffers = {x: buffer for x, buffer in parameters.items() if isinstance(buffer, Buffer)}
        self._extents: list[tuple[Tensor, Expr, ArgumentExtent]] = []  # as declared, and as given; strides too
        for position, (arg, buffer) in enumerate(parameters.items()):
            if isinstance(arg, Tensor) and isinstance(buffer, Buffer):
                layout = schedule.layout_of(arg)
                own = () if buffer.broadcasts else arg.shape if layout is None else layout.shape(arg.shape)
                for dimension, extent in dict.fromkeys([*enumerate(buffer.shape), *enumerate(own)]):
                    actual = ArgumentExtent(f"{arg.name}.shape[{dimension}]", INT64, position, dimension)
                    self._extents.append((arg, extent, actual))
                for dimension, stride in enumerate(buffer.strides or ()):
                    actual = ArgumentStride(f"{arg.name}.strides[{dimension}]", INT64, position, dimension)
                    self._extents.append((arg, stride, actual))
        self.known = {arg for arg in args if isinstance(arg, Var)}
        self.sizes: dict[Var, Expr] = {}
        self._sources: dict[Var, Tensor] = {}
        self._solve_sizes()
        requirements = (*self._sizes_make_sense(schedule), *self._shapes_match(), *self._broadcasts_reach(schedule))
        first = {x.condition: x for x in reversed(requirements) if self.can_check(x)}
        self.requirements = tuple(x for x in requirements if first.get(x.condition) is x)

    def can_check(self, requirement: Requirement) -> bool:
        """Whether a call knows all that a requirement mentions."""
        parts = (x for x in (requirement.condition, *requirement.message) if isinstance(x, Expr))
        return all(var in self.known or isinstance(var, ArgumentExtent) for x in parts for var in x.variables)

    def _solve_sizes(self) -> None:
        """Solve the extents that are one variable; then any with a single unknown, for as long as there are such."""
        waiting = sorted(self._extents, key=lambda entry: not isinstance(entry[1], Var))
        while True:
            count = len(self.known)
            for tensor, extent, actual in waiting:
                if len(unknown := extent.variables - self.known) == 1:
                    (var,) = unknown
                    declared = extent.value if isinstance(extent, e.Cast) else extent
                    if (value := actual if declared is var else solve(extent, var, actual)) is not None:
                        self.sizes[var], self._sources[var] = value, tensor
                        self.known.add(var)
            if len(self.known) == count:
                return

    def _values_of(self, x: Expr) -> list[str | Expr]:
        """Quote the sizes in an expression for a message, as in " (n = 3 from A, pad = 1)"."""
        words: list[str | Expr] = []
        for var in (var for var in find(x, Var) if var.dtype.is_integer):
            source = f" from {self._labels[self._sources[var]]}" if var in self._sources else ""
            words += [", " if words else " (", f"{var.name} = ", var, source]
        return [*words, ")"] if words else []

    def _sizes_make_sense(self, schedule: Schedule) -> Iterator[Requirement]:
        for op in (*(tensor.op for tensor in self._tensors), *(stage.origin_op for stage in schedule.stages)):
            shape = [extent for tensor in op.outputs for extent in tensor.shape]
            for part in (part for extent in shape for part in walk(extent)):
                if isinstance(part, e.FloorDiv | e.FloorMod | e.Div | e.Mod) and part.b.variables:
                    what = f"the shape of {op.name} divides by {part.b}, which must be at least 1 but is "
                    yield Requirement(e.GE(part.b, e.ONE), (what, part.b), "pass a number of at least 1")
            for extent in (extent for extent in shape if extent.variables):
                what = f"{op.name} would have the negative extent {extent} = "
                yield Requirement(e.GE(extent, e.ZERO), (what, extent, *self._values_of(extent)), _LARGER)
            if isinstance(op, ScanOp) and (steps := op.scan_axis.dom.extent).variables:
                yield Requirement(
                    e.GE(steps, e.ZERO), (f"{op.name} has fewer rows than its init", *self._values_of(steps)), _LARGER
                )
        for stage in _stages_with_loops(schedule, [tensor.op for tensor in self._tensors]):
            yield from split_requirements(stage)
        for var in (x for x in (*self._args, *self.sizes) if isinstance(x, e.SizeVar)):
            yield Requirement(e.GE(var, e.ZERO), (f"{var.name} is a size, so it cannot be ", var), _LARGER)

    def _shapes_match(self) -> Iterator[Requirement]:
        for tensor, extent, actual in self._extents:
            if isinstance(extent, Var) and self.sizes.get(extent) is actual:
                continue
            declared = list(self._buffers[tensor].shape)
            if isinstance(actual, ArgumentStride):  # which means nothing where no step is ever taken
                idle = e.Or(e.EQ(declared[actual.dimension], e.ONE), e.Not(conjoin(e.NE(x, e.ZERO) for x in declared)))
                wanted = f"argument {self._labels[tensor]} must have in dimension {actual.dimension} a stride of "
                yield Requirement(e.Or(e.EQ(actual, extent), idle), (wanted, extent, " elements, but it has ", actual))
            else:
                shape = f"argument {self._labels[tensor]} must have shape {declared}"
                wanted = f"{shape}, so its dimension {actual.dimension} must be "
                yield Requirement(
                    e.EQ(actual, extent), (wanted, extent, *self._values_of(extent), ", but it is ", actual)
                )

    def _broadcasts_reach(self, schedule: Schedule) -> Iterator[Requirement]:
        """Require a broadcast buffer to cover its tensor, whose shape is all that users' statements know."""
        for op in (stage.op for stage in schedule.stages if isinstance(stage.op, OpaqueOp)):
            for tensor in (x for x in op.input_tensors if x in self._buffers and self._buffers[x].broadcasts):
                for number, (extent, own) in enumerate(zip(tensor.shape, self._buffers[tensor].shape, strict=True)):
                    if own is not extent:
                        what = f"{op.name} takes all of {self._labels[tensor]}, so its dimension {number} must be 1 or "
                        yield Requirement(
                            e.Or(e.EQ(own, e.ONE), e.GE(own, extent)), (what, extent, ", but it is ", own)
                        )


def _stages_with_loops(schedule: Schedule, arguments: Collection[Operation]) -> list[Stage]:
    """List the computes that run, and then the other stages. An inlined one runs if all of it is wanted."""
    others = [stage for stage in schedule.stages if not isinstance(stage.op, ComputeOp)]
    wholes = {*arguments, *schedule.outputs, *(x.op for stage in others for x in stage.op.input_tensors)}
    computes = (stage for stage in schedule.stages if isinstance(stage.op, ComputeOp))
    return [stage for stage in computes if not stage.is_inlined or stage.origin_op in wholes] + others
