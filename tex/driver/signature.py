"""What a call must provide: the parameters, the sizes that follow from them, and what must hold of those."""

from __future__ import annotations

from collections.abc import Iterator

from tex.arith.solve import solve
from tex.driver.parameters import Parameters, free_inputs
from tex.dtype import INT64
from tex.errors import ArgumentError, TexError, user_line
from tex.schedule.placement import Program
from tex.schedule.relations import Split
from tex.schedule.schedule import Schedule
from tex.te.recurrence import ScanOp
from tex.te.tensor import Operation, Tensor, read_tensor, reads_in
from tex.tir import expr as e
from tex.tir.buffer import Buffer
from tex.tir.conditions import conjoin
from tex.tir.expr import Expr, Var
from tex.tir.function import ArgumentExtent, ArgumentStride, Requirement
from tex.tir.node import find, walk
from tex.tir.text import distinct_names


class Signature:
    def __init__(self, parameters: Parameters, schedule: Schedule, program: Program) -> None:
        args = list(parameters)
        self._args, self._stages, self._program = args, program.stages, program
        self._inputs = set(free_inputs(schedule))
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
        self._known = {arg for arg in args if isinstance(arg, Var)}
        self.sizes: dict[Var, Expr] = {}
        self._sources: dict[Var, Tensor] = {}
        self._solve_sizes()
        operations = [*(tensor.op for tensor in self._tensors), *(stage.origin_op for stage in schedule.stages)]
        requirements = (*self._sizes_make_sense(operations), *self._shapes_match())
        first = {x.condition: x for x in reversed(requirements) if self.can_check(x)}
        self.requirements = tuple(x for x in requirements if first.get(x.condition) is x)

    def can_check(self, requirement: Requirement) -> bool:
        """Whether a call knows all that it mentions."""
        parts = (x for x in (requirement.condition, *requirement.message) if isinstance(x, Expr))
        return all(var in self._known or isinstance(var, ArgumentExtent) for x in parts for var in x.variables)

    def _solve_sizes(self) -> None:
        """Extents that are one variable first; then any with a single unknown, for as long as there are such."""
        waiting = sorted(self._extents, key=lambda entry: not isinstance(entry[1], Var))
        while True:
            count = len(self._known)
            for tensor, extent, actual in waiting:
                if len(unknown := extent.variables - self._known) == 1:
                    (var,) = unknown
                    declared = extent.value if isinstance(extent, e.Cast) else extent
                    if (value := actual if declared is var else solve(extent, var, actual)) is not None:
                        self.sizes[var], self._sources[var] = value, tensor
                        self._known.add(var)
            if len(self._known) == count:
                return

    def _values_of(self, x: Expr) -> list[str | Expr]:
        """Such as " (n = 3 from A, pad = 1)"."""
        words: list[str | Expr] = []
        for var in (var for var in find(x, Var) if var.dtype.is_integer):
            source = f" from {self._labels[self._sources[var]]}" if var in self._sources else ""
            words += [", " if words else " (", f"{var.name} = ", var, source]
        return [*words, ")"] if words else []

    def _sizes_make_sense(self, operations: list[Operation]) -> Iterator[Requirement]:
        for op in operations:
            shape = [extent for tensor in op.outputs for extent in tensor.shape]
            for part in (part for extent in shape for part in walk(extent)):
                if isinstance(part, e.FloorDiv | e.FloorMod | e.Div | e.Mod) and part.b.variables:
                    what = f"the shape of {op.name} divides by {part.b}, which must be at least 1 but is "
                    yield Requirement(e.GE(part.b, e.ONE), (what, part.b))
            for extent in (extent for extent in shape if extent.variables):
                what = f"{op.name} would have the negative extent {extent} = "
                yield Requirement(e.GE(extent, e.ZERO), (what, extent, *self._values_of(extent)))
            if isinstance(op, ScanOp) and (steps := op.scan_axis.dom.extent).variables:
                yield Requirement(
                    e.GE(steps, e.ZERO), (f"{op.name} has fewer rows than its init", *self._values_of(steps))
                )
        for stage in (*(x.stage for x in self._stages), *self._program.composites):
            for split in (x for x in stage.relations if isinstance(x, Split) and x.size.variables):
                what = f"{split.parent.name} of {stage.name} is split by {split.size}, which must be at least 1 but is "
                yield Requirement(e.GE(split.size, e.ONE), (what, split.size))
        for var in (x for x in (*self._args, *self.sizes) if isinstance(x, e.SizeVar)):
            yield Requirement(e.GE(var, e.ZERO), (f"{var.name} is a size, so it cannot be ", var))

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

    def find_problems(self) -> Iterator[TexError]:
        """What the program uses, and no argument provides."""
        for stage in self._stages:
            parts = [*stage.op.body, *(limit for dom in stage.reductions.values() for limit in dom)]
            yield from self._missing_inputs(
                stage.name, [read_tensor(read) for part in parts for read in reads_in(part)]
            )
            sizes = [x.size for x in stage.stage.relations if isinstance(x, Split)]
            own = {axis.var for axis in (*stage.op.axis, *stage.op.reduce_axis)}
            own |= {stage.root.scan.scan_axis.var} if stage.root.scan else set()
            yield from self._unknown_variables(stage.op, [*parts, *stage.op.shape, *sizes], own)
            if (predicate := stage.stage.store_predicate) is not None:
                own = {axis.var for axis in stage.stage.all_iter_vars} | set(find(predicate, e.ThreadVar))
                yield from self._unknown_variables(stage.op, [predicate], own)
        for composite in self._program.composites:
            yield from self._missing_inputs(composite.name, composite.op.input_tensors)
        for tensor in (*self._tensors, *(x for stage in self._program.composites for x in stage.origin_op.outputs)):
            yield from self._unknown_variables(tensor.op, tensor.shape, set())

    def _missing_inputs(self, reader: str, tensors: list[Tensor]) -> Iterator[TexError]:
        for tensor in (tensor for tensor in tensors if tensor in self._inputs and tensor not in self._labels):
            what = f"{reader} reads {tensor.name}, which is not in args"
            yield ArgumentError(what, at=user_line(), fix=f"add {tensor.name} to args", kind="missing-argument")

    def _unknown_variables(self, op: Operation, parts: list[Expr], own: set[Var]) -> Iterator[TexError]:
        for part in (part for part in parts if not part.variables <= own | self._known):
            for var in (var for var in find(part, Var) if var not in own and var not in self._known):
                yield ArgumentError(
                    f"{op.name} uses {var.name}, which no argument determines",
                    at=op.span,
                    fix="use only the stage's own axes here"
                    if isinstance(var, e.AxisVar | e.ThreadVar)
                    else f"add {var.name} to args, and pass its value in the call",
                    kind="undetermined-variable",
                )
