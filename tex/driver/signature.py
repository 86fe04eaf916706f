"""What a call must provide: the parameters, the sizes that follow from them, and what must hold of those."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce

from tex.arith.facts import Facts
from tex.arith.poly import Poly
from tex.arith.solve import solve
from tex.dtype import FLOAT64, INT64
from tex.errors import ArgumentError, TexError, user_line
from tex.schedule.placement import Placed
from tex.schedule.relations import Split
from tex.schedule.schedule import Schedule
from tex.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, read_tensor, reads_in
from tex.tir import expr as e
from tex.tir.buffer import Buffer
from tex.tir.expr import Expr, Var
from tex.tir.function import ArgumentExtent, Requirement
from tex.tir.node import find, walk
from tex.tir.text import distinct_names

MOST_DIMENSIONS = 16  # of an argument, as in the runtime's abi.h
_MOST_BYTES = 1 << 62


def checked_arguments(schedule: Schedule, args: object) -> list[Tensor | Var]:
    """The arguments, each tensor as the one that its stage's readers know."""
    if not isinstance(args, list | tuple):
        what = f"args must be a list of the function's tensors and variables, not {args!r}"
        raise ArgumentError(what, at=user_line(), fix="list the inputs and the outputs, as in tex.build(s, [A, B, C])")
    checked: dict[Tensor | Var, None] = {}
    for arg in args:
        if not isinstance(arg, Tensor | Var):
            fix = "pass tensors from te.placeholder and te.compute, and variables from te.var"
            raise ArgumentError(f"{arg!r} cannot be an argument", at=user_line(), fix=fix)
        if isinstance(arg, Tensor) and not isinstance(arg.op, PlaceholderOp):
            arg = schedule[arg].origin_op.output(arg.value_index)
        if arg in checked:
            raise ArgumentError(f"{arg.name} is in args twice", at=user_line())
        if isinstance(arg, Tensor) and arg.ndim > MOST_DIMENSIONS:
            raise ArgumentError(f"{arg.name} has more than {MOST_DIMENSIONS} dimensions", at=arg.op.span)
        checked[arg] = None
    return list(checked)


def natural_arguments(schedule: Schedule) -> list[Tensor | Var]:
    """The inputs, each variable that is not an extent of an input or an output, and the outputs."""
    operations = [stage.origin_op for stage in schedule.stages]
    inputs = [op.output(0) for op in operations if isinstance(op, PlaceholderOp)]
    outputs = [tensor for op in schedule.outputs if isinstance(op, ComputeOp) for tensor in op.outputs]
    parts = [extent for op in operations for extent in op.shape]
    parts += [part for op in operations if isinstance(op, ComputeOp) for part in op.expressions]
    parts += [x.size for stage in schedule.stages for x in stage.relations if isinstance(x, Split)]
    extents = {extent for tensor in (*inputs, *outputs) for extent in tensor.shape}
    variables = {var: None for part in parts for var in find(part, Var) if not isinstance(var, e.AxisVar)}
    return [*inputs, *(var for var in variables if var not in extents), *outputs]


def as_buffer(tensor: Tensor) -> Buffer:
    return Buffer(tensor.name, tensor.dtype, tensor.op.shape, span=tensor.op.span)


class Signature:
    def __init__(self, args: Sequence[Tensor | Var], schedule: Schedule, stages: Sequence[Placed]) -> None:
        self._args, self._stages = args, stages
        self._labels = dict(zip(args, distinct_names(arg.name for arg in args), strict=True))
        self._tensors = [arg for arg in args if isinstance(arg, Tensor)]
        self._extents = [
            (arg, extent, ArgumentExtent(f"{arg.name}.shape[{dimension}]", INT64, position, dimension))
            for position, arg in enumerate(args)
            if isinstance(arg, Tensor)
            for dimension, extent in enumerate(arg.shape)
        ]
        self._known = {arg for arg in args if isinstance(arg, Var)}
        self.sizes: dict[Var, Expr] = {}
        self._sources: dict[Var, Tensor] = {}
        self._solve_sizes()
        operations = [*(tensor.op for tensor in self._tensors), *(stage.origin_op for stage in schedule.stages)]
        requirements = (*self._sizes_make_sense(operations), *self._shapes_match(), *self._temporaries_fit())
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
            for part in (part for extent in op.shape for part in walk(extent)):
                if isinstance(part, e.FloorDiv | e.FloorMod | e.Div | e.Mod) and part.b.variables:
                    what = f"the shape of {op.name} divides by {part.b}, which must be at least 1 but is "
                    yield Requirement(e.GE(part.b, e.ONE), (what, part.b))
            for extent in (extent for extent in op.shape if extent.variables):
                what = f"{op.name} would have the negative extent {extent} = "
                yield Requirement(e.GE(extent, e.ZERO), (what, extent, *self._values_of(extent)))
        for stage in self._stages:
            for split in (x for x in stage.stage.relations if isinstance(x, Split) and x.size.variables):
                what = f"{split.parent.name} of {stage.name} is split by {split.size}, which must be at least 1 but is "
                yield Requirement(e.GE(split.size, e.ONE), (what, split.size))
        for var in (x for x in (*self._args, *self.sizes) if isinstance(x, e.SizeVar)):
            yield Requirement(e.GE(var, e.ZERO), (f"{var.name} is a size, so it cannot be ", var))

    def _shapes_match(self) -> Iterator[Requirement]:
        for tensor, extent, actual in self._extents:
            if not (isinstance(extent, Var) and self.sizes.get(extent) is actual):
                shape = f"argument {self._labels[tensor]} must have shape {tensor.shape}"
                wanted = f"{shape}, so its dimension {actual.dimension} must be "
                yield Requirement(
                    e.EQ(actual, extent), (wanted, extent, *self._values_of(extent), ", but it is ", actual)
                )

    def _temporaries_fit(self) -> Iterator[Requirement]:
        """A count of bytes that overflowed would ask for too little memory, so this one is made in floats."""
        for stage in (stage for stage in self._stages if stage.parent is None):
            for tensor in (tensor for tensor in stage.tensors if tensor not in self._labels):
                most = _MOST_BYTES // tensor.dtype.itemsize
                if math.prod(Facts().interval(Poly.of(extent))[1] for extent in tensor.shape) > most:
                    extents: list[Expr] = [e.Cast(FLOAT64, e.Index(INT64, extent)) for extent in tensor.shape]
                    what = f"{tensor.name}, of shape {tensor.shape}, would not fit in any memory"
                    yield Requirement(e.LE(reduce(e.Mul, extents), e.const(most, FLOAT64)), (what,))

    def find_problems(self) -> Iterator[TexError]:
        """What the program uses, and no argument provides."""
        for stage in self._stages:
            parts = [*stage.op.body, *(limit for dom in stage.reductions.values() for limit in dom)]
            for tensor in (read_tensor(read) for part in parts for read in reads_in(part)):
                if isinstance(tensor.op, PlaceholderOp) and tensor not in self._tensors:
                    what = f"{stage.name} reads {tensor.name}, which is not in args"
                    yield ArgumentError(what, at=user_line(), fix=f"add {tensor.name} to args", kind="missing-argument")
            sizes = [x.size for x in stage.stage.relations if isinstance(x, Split)]
            own = {axis.var for axis in (*stage.op.axis, *stage.op.reduce_axis)}
            yield from self._unknown_variables(stage.op, [*parts, *stage.op.shape, *sizes], own)
            if (predicate := stage.stage.store_predicate) is not None:
                own = {axis.var for axis in stage.stage.all_iter_vars} | set(find(predicate, e.ThreadVar))
                yield from self._unknown_variables(stage.op, [predicate], own)
        for tensor in self._tensors:
            yield from self._unknown_variables(tensor.op, tensor.shape, set())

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


def find_in_place_pairs(stages: Sequence[Placed], buffers: dict[Tensor, Buffer]) -> dict[Buffer, Buffer]:
    """The inputs that may be the same array as an output: those that reach just that one, element by element.

    Each element of the input is then last needed by the very store that overwrites it, whatever the schedule.
    """
    readers: dict[Tensor, dict[Placed, bool]] = {}  # and whether they read only their own position
    for stage in stages:
        own = tuple(axis.var for axis in stage.op.axis)
        limits = [limit for dom in stage.reductions.values() for limit in dom]
        for read in (read for part in (*stage.op.body, *limits) for read in reads_in(part)):
            is_own = len(own) == len(read.indices) and all(a is b for a, b in zip(own, read.indices, strict=False))
            entry = readers.setdefault(read_tensor(read), {})
            entry[stage] = entry.get(stage, True) and is_own and _is_pointwise(stage.op)
    sinks: dict[Tensor, set[Tensor | None]] = {}  # the arguments that a tensor reaches; None if not element by element

    def reached(tensor: Tensor) -> set[Tensor | None]:
        return {
            x
            for stage, is_own in readers.get(tensor, {}).items()
            for x in (sinks[stage.tensors[0]] if is_own else [None])
        }

    for stage in reversed(stages):
        tensor = stage.tensors[0]
        sinks[tensor] = reached(tensor) if tensor not in buffers else {tensor if stage.parent is None else None}
    inputs = (tensor for tensor in buffers if isinstance(tensor.op, PlaceholderOp))
    outputs = {tensor: found.pop() for tensor in inputs if len(found := reached(tensor)) == 1}
    return {buffers[x]: buffers[y] for x, y in outputs.items() if y is not None and y.dtype is x.dtype}


def _is_pointwise(op: ComputeOp) -> bool:
    return op.reduction is None and op.num_outputs == 1
