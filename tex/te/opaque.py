"""Operations that are given as statements, rather than as a rule for each element."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, overload

from tex.errors import ExpressionError
from tex.te.declare import checked_labels
from tex.te.tensor import Operation, Tensor, read_tensor
from tex.tir.api.declared_buffer import decl_buffer
from tex.tir.buffer import Buffer
from tex.tir.expr import BufferLoad, ExprLike, Operand, ProducerLoad
from tex.tir.indices import as_list
from tex.tir.node import Node, rewrite
from tex.tir.stmt import Stmt, as_stmt


class OpaqueOp(Operation):
    """An operation whose `body` reads and writes stand-in buffers, one for each input and output.

    It needs its inputs whole.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[Tensor],
        input_buffers: Sequence[Buffer],
        output_buffers: Sequence[Buffer],
        body: Stmt,
        tag: str = "",
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(name, [(buffer.shape, buffer.dtype) for buffer in output_buffers], tag, attrs)
        self.inputs, self.input_buffers, self.output_buffers = list(inputs), list(input_buffers), list(output_buffers)
        self._body = body

    @property
    def input_tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(self.inputs))

    @property
    def body(self) -> Any:
        return self._body

    def redirected(self, old: Tensor, new: Tensor) -> Self:
        """Make a copy that reads `new` where this one reads `old`."""
        other = copy.copy(self)
        other.inputs = [new if tensor is old else tensor for tensor in self.inputs]
        return other

    def __repr__(self) -> str:
        kind = type(self).__name__.removesuffix("Op").lower()
        return f"{kind}({self.name}, inputs=[{', '.join(x.name for x in self.inputs)}])"


class ExternOp(OpaqueOp):
    """The operation that `te.extern` declares, whose statements are taken on trust."""


@overload
def extern(shape: ExprLike | Sequence[ExprLike], inputs: Sequence[Tensor], *more: Any, **named: Any) -> Tensor: ...
@overload
def extern(shape: Sequence[Sequence[ExprLike]], inputs: Sequence[Tensor], *more: Any, **named: Any) -> list[Tensor]: ...
def extern(
    shape: Any,
    inputs: Sequence[Tensor],
    fcompute: Callable[[list[Any], list[Any]], Any],
    name: str = "extern",
    dtype: Any = None,
    in_buffers: Any = None,
    out_buffers: Any = None,
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Tensor | list[Tensor]:
    """Declare a tensor that statements fill, such as a call of C or those of an `ir_builder`.

    Args:
        shape: the shape of the result. A list of shapes gives a list of tensors.
        inputs: the tensors that the statements read.
        fcompute: a function `(ins, outs)` of two lists of buffers, which returns the call or the statement.
        name: the name that printed programs, generated code and errors show.
        dtype: the type of the result, or a list of them. By default it is that of the inputs.
        in_buffers: buffers from `tir.decl_buffer` that say how the inputs lie in memory.
        out_buffers: the same for the results.
        tag: a label by which a schedule function can recognise the operation.
        attrs: notes on the operation, as a dict. "import_c" has C code that it needs.
    """
    name = str(name)
    if not isinstance(inputs, list | tuple) or not all(isinstance(x, Tensor) for x in inputs):
        raise ExpressionError(
            f"the inputs of {name} must be a list of tensors, not {inputs!r}",
            fix="write a single input as [A]",
            kind="wrong-type",
        )
    if not callable(fcompute):
        raise ExpressionError(
            f"{name} needs a function of (ins, outs), not {fcompute!r}",
            fix="pass lambda ins, outs: ...",
            kind="wrong-type",
        )
    is_several = (
        isinstance(shape, list | tuple)
        and shape
        and isinstance(shape[0], Iterable)
        and not isinstance(shape[0], Operand)
    )
    shapes = list(shape) if is_several else [shape]
    ins = _given(in_buffers, len(inputs), "in_buffers") or [decl_buffer(x.shape, x.dtype, x.name) for x in inputs]
    outs = _given(out_buffers, len(shapes), "out_buffers") or [
        decl_buffer(*layout, name) for layout in zip(shapes, _dtypes(dtype, inputs, len(shapes), name), strict=True)
    ]
    body = on_buffers(as_stmt(fcompute(list(ins), list(outs))), dict(zip(inputs, ins, strict=True)), name)
    op = ExternOp(name, inputs, ins, outs, body, *checked_labels(name, tag, attrs))
    return op.outputs[0] if op.num_outputs == 1 else list(op.outputs)


def on_buffers(body: Stmt, buffers: Mapping[Tensor, Buffer], name: str) -> Stmt:
    """Turn the reads of input tensors in `body` into reads of their buffers."""

    def rule(node: Node) -> Node:
        if not isinstance(node, ProducerLoad):
            return node
        if (tensor := read_tensor(node)) not in buffers:
            raise ExpressionError(f"{name} reads the tensor {tensor.name} itself", fix="list it among the inputs")
        return BufferLoad(buffers[tensor], node.indices)

    return rewrite(body, rule)


def _given(buffers: Any, count: int, what: str) -> list[Buffer]:
    listed = [] if buffers is None else as_list(buffers)
    if buffers is not None and (len(listed) != count or not all(isinstance(x, Buffer) for x in listed)):
        raise ExpressionError(
            f"{what} must be {count} buffer(s) from tir.decl_buffer",
            fix="give one for each tensor, or leave them out",
            kind="wrong-type",
        )
    return listed


def _dtypes(dtype: Any, inputs: Sequence[Tensor], count: int, name: str) -> list[Any]:
    if dtype is None:
        if len(found := {x.dtype for x in inputs}) != 1:
            raise ExpressionError(f"the inputs of {name} do not settle its dtype", fix="give dtype=", kind="wrong-type")
        dtype = found.pop()
    dtypes = list(dtype) if isinstance(dtype, list | tuple) else [dtype] * count
    if len(dtypes) != count:
        raise ExpressionError(
            f"{name} has {count} shape(s), but {len(dtypes)} dtype(s)",
            fix="give one dtype for all, or one for each shape",
            kind="wrong-type",
        )
    return dtypes
