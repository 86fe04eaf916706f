"""From `args` and `binds`, or from inputs and outputs, to a function's parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tex.dtype import HANDLE
from tex.errors import ArgumentError, user_line
from tex.schedule.relations import Split
from tex.schedule.schedule import Schedule
from tex.te.declare import as_tensor
from tex.te.opaque import OpaqueOp
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, PlaceholderOp, Tensor, strides_of
from tex.tir.buffer import Buffer
from tex.tir.expr import AxisVar, Var, const
from tex.tir.indices import as_list
from tex.tir.node import find
from tex.tir.queries.memory import free_names

MOST_DIMENSIONS = 16  # of an argument, as in the runtime's abi.h

Parameters = dict[Tensor | Var, Buffer | Var]


def find_parameters(schedule: Schedule, args: object, binds: object) -> Parameters:
    """Map `args` to buffers and scalars. Each tensor is the one that its stage's readers know."""
    if not isinstance(args, list | tuple):
        what = f"args must be a list of the function's tensors and variables, not {args!r}"
        raise ArgumentError(what, at=user_line(), fix="list the inputs and the outputs, as in tex.build(s, [A, B, C])")
    declared = {} if binds is None else binds
    if not isinstance(declared, Mapping) or not all(
        isinstance(x, Tensor) and isinstance(y, Buffer) for x, y in declared.items()
    ):
        raise ArgumentError(
            f"binds must map tensors to buffers from tir.decl_buffer, not {binds!r}",
            fix="write binds={A: tir.decl_buffer(A.shape, A.dtype)}",
        )
    owners = {buffer: tensor for tensor, buffer in declared.items()}
    parameters: Parameters = {}
    for given in args:
        arg = owners.get(given, given) if isinstance(given, Buffer) else given
        if not isinstance(arg, Tensor | Var) or arg.dtype is HANDLE:
            fix = (
                "pass tensors from te.placeholder and te.compute, variables from te.var, and buffers that are in binds"
            )
            raise ArgumentError(f"{arg!r} cannot be an argument", at=user_line(), fix=fix)
        buffer = declared.get(arg)
        if isinstance(arg, Tensor) and not isinstance(arg.op, PlaceholderOp):
            arg = schedule[arg].origin_op.output(arg.value_index)
        if arg in parameters:
            raise ArgumentError(f"{arg.name} is in args twice", at=user_line(), fix="list it once")
        parameters[arg] = arg if isinstance(arg, Var) else as_buffer(arg, schedule, buffer)
    return parameters


def as_buffer(tensor: Tensor, schedule: Schedule, declared: Buffer | None = None) -> Buffer:
    layout = schedule.layout_of(tensor)
    shape = tuple(tensor.shape if layout is None else layout.shape(tensor.shape))
    shape += tuple(map(const, tensor.dtype.lane_shape))
    if len(shape) > MOST_DIMENSIONS:
        raise ArgumentError(
            f"{tensor.name} has more than {MOST_DIMENSIONS} dimensions",
            at=tensor.op.span,
            fix="merge some of its dimensions",
        )
    if declared is None:
        return Buffer(tensor.name, tensor.dtype.element, shape, strides=strides_of(tensor), span=tensor.op.span)
    if (declared.dtype, len(declared.shape)) != (tensor.dtype, len(shape)):
        raise ArgumentError(
            f"{tensor.name} is {tensor.dtype}{list(shape)}, so it cannot be bound to {declared}",
            fix="declare the buffer with the tensor's dtype and number of dimensions",
            kind="bad-layout",
        )
    if declared.broadcasts and (layout is not None or not isinstance(tensor.op, PlaceholderOp)):
        raise ArgumentError(
            f"{tensor.name} cannot be broadcast: only an input in its own layout can",
            fix='leave out buffer_type="auto_broadcast" for it',
            kind="bad-layout",
        )
    return Buffer(
        tensor.name, tensor.dtype, declared.shape, "global", declared.strides, tensor.op.span, declared.broadcasts
    )


def free_inputs(schedule: Schedule) -> list[Tensor]:
    """List a schedule's placeholders, but for the states of scans."""
    operations = [stage.origin_op for stage in schedule.stages]
    states = {x.op for op in operations if isinstance(op, ScanOp) for x in op.state_placeholder}
    return [op.output(0) for op in operations if isinstance(op, PlaceholderOp) and op not in states]


def natural_arguments(schedule: Schedule) -> list[Tensor | Var]:
    """List the inputs, each variable that is not an extent of an input or an output, and the outputs."""
    operations, inputs = [stage.origin_op for stage in schedule.stages], free_inputs(schedule)
    outputs = [tensor for op in schedule.outputs if not isinstance(op, PlaceholderOp) for tensor in op.outputs]
    parts = [extent for op in operations for tensor in op.outputs for extent in tensor.shape]
    parts += [part for op in operations if isinstance(op, ComputeOp) for part in op.expressions]
    parts += [x for op in operations if isinstance(op, OpaqueOp) for x in free_names(op.body) if isinstance(x, Var)]
    parts += [x.size for stage in schedule.stages for x in stage.relations if isinstance(x, Split)]
    extents = {extent for tensor in (*inputs, *outputs) for extent in tensor.shape}
    variables = {var: None for part in parts for var in find(part, Var) if not isinstance(var, AxisVar)}
    return [*inputs, *(var for var in variables if var not in extents), *outputs]


def checked_graph(inputs: Any, outputs: Any) -> tuple[list[Tensor | Var], list[Tensor]]:
    """Check a graph's inputs and outputs, each one tensor or several, and return them as lists."""
    given, results = as_list(inputs), [as_tensor(x) for x in as_list(outputs)]
    if names := [x.name for x in given if isinstance(x, Tensor) and not isinstance(x.op, PlaceholderOp)]:
        raise ArgumentError(f"the input {names[0]} is computed", fix="list the placeholders that it is computed from")
    if not results or not all(isinstance(x, Tensor) and not isinstance(x.op, PlaceholderOp) for x in results):
        raise ArgumentError(
            f"the outputs must be one or more computed tensors, not {outputs!r}",
            fix="pass what te.compute or an operator returns; to copy an input, use topi.identity",
        )
    return given, results
