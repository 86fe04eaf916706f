"""Tensor intrinsics: a small computation, and the statements that do it in one go."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from tex.errors import ExpressionError
from tex.te.tensor import ComputeOp, PlaceholderOp, Tensor
from tex.tir.api.declared_buffer import decl_buffer
from tex.tir.buffer import Buffer
from tex.tir.expr import Var
from tex.tir.gpu.wmma import uses_tensor_cores
from tex.tir.indices import as_list
from tex.tir.stmt import Stmt, as_stmt
from tex.tir.transform import PassContext


@dataclass(frozen=True, eq=False, repr=False)
class TensorIntrin:
    """What `te.decl_tensor_intrin` returns.

    `body` computes `op`. In a reduction, `reduce_init` clears the result and `reduce_update` adds to it.
    """

    name: str
    op: ComputeOp
    inputs: list[Tensor]
    buffers: list[Buffer]  # of the inputs, and then of the outputs
    body: Stmt | None
    reduce_init: Stmt | None
    reduce_update: Stmt | None

    @property
    def needs_a_warp(self) -> bool:
        return any(map(uses_tensor_cores, (self.body, self.reduce_init, self.reduce_update)))

    def __call__(self, *args: object, **named: object) -> NoReturn:
        fix = "write the rule element by element, and then call s[C].tensorize(axis, intrinsic)"
        raise ExpressionError(f"the intrinsic {self.name} cannot be called inside te.compute", fix=fix)

    def __repr__(self) -> str:
        return f"tensor_intrin({self.name}, {self.op})"


def decl_tensor_intrin(
    op: ComputeOp | Tensor,
    fcompute: Callable[..., Any],
    name: str = "tensor_intrin",
    binds: Mapping[Tensor, Buffer] | None = None,
    scalar_params: Sequence[Var] | None = None,
    default_buffer_params: Mapping[str, Any] | None = None,
) -> TensorIntrin:
    """Declare a small computation and the statements that do it in one go, for `tensorize`.

    Args:
        op: the computation: one `te.compute` on placeholders.
        fcompute: a function `(ins, outs)` of two lists of buffers. It returns a statement, or for a reduction
            `(body, reset, update)`.
        name: the name that printed programs, generated code and errors show.
        binds: for a tensor, a buffer that says what the statements assume of its strides. By default it is contiguous.
        scalar_params: variables that `fcompute` takes as a third argument.
        default_buffer_params: arguments of `tir.decl_buffer` for the tensors that `binds` leaves out.
    """
    rule = op.op if isinstance(op, Tensor) else op
    if not isinstance(rule, ComputeOp) or not all(isinstance(x.op, PlaceholderOp) for x in rule.input_tensors):
        raise ExpressionError(
            f"an intrinsic is declared by one te.compute on placeholders, not by {rule!r}",
            fix="describe one tile on small placeholders, and pass that tensor's op",
            kind="wrong-type",
        )
    defaults = {**PassContext.current().config.get("tex.buffer_defaults", {}), **(default_buffer_params or {})}
    tensors, given = [*rule.input_tensors, *rule.outputs], dict(binds or {})
    buffers = [given[x] if x in given else decl_buffer(x.shape, x.dtype, x.name, **defaults) for x in tensors]
    for tensor, buffer in zip(tensors, buffers, strict=True):
        if not isinstance(buffer, Buffer) or (len(buffer.shape), buffer.dtype) != (tensor.ndim, tensor.dtype):
            what = f"{tensor.name} of {name} is {tensor.dtype}{tensor.shape}, so it cannot be bound to {buffer!r}"
            raise ExpressionError(what, fix="bind it to tir.decl_buffer(T.shape, T.dtype)", kind="wrong-type")
    if not callable(fcompute):
        raise ExpressionError(
            f"{name} needs a function of (ins, outs), not {fcompute!r}",
            fix="pass lambda ins, outs: ...",
            kind="wrong-type",
        )
    ins, outs = buffers[: -rule.num_outputs], buffers[-rule.num_outputs :]
    wants_scalars = scalar_params and len(inspect.signature(fcompute).parameters) > 2
    result = fcompute(ins, outs, list(scalar_params or ())) if wants_scalars else fcompute(ins, outs)
    parts = [None if x is None else as_stmt(x) for x in as_list(result)]
    body, reset, update = [*parts, None, None, None][:3]
    if len(parts) > 3 or (body is None and update is None):
        raise ExpressionError(
            f"the function of {name} must return a statement, or (body, reset, update)",
            fix="return a call such as tir.call_extern(...), or ib.get()",
            kind="wrong-type",
        )
    return TensorIntrin(str(name), rule, rule.input_tensors, buffers, body, reset, update)
