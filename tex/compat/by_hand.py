"""A function that is made by hand, of parameters and a statement. To tex, that is one `te.extern`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tex.driver.lower import lower_schedule
from tex.errors import ArgumentError
from tex.schedule.schedule import create_schedule
from tex.te.declare import placeholder
from tex.te.opaque import ExternOp
from tex.te.tensor import Tensor
from tex.tir import function
from tex.tir.buffer import Buffer
from tex.tir.queries.memory import buffers_written
from tex.tir.stmt import as_stmt
from tex.tir.transform import PassContext


class _AnyFunction(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, function.PrimFunc)


class _FunctionByHand(metaclass=_AnyFunction):
    """TVM's constructor of a PrimFunc.

    `params` has buffers, scalars, and handles for which `buffer_map` has a buffer.
    """

    def __new__(
        cls,
        params: Sequence[Any],
        body: Any,
        ret_type: object = None,
        buffer_map: Mapping[Any, Buffer] | None = None,
        attrs: Mapping[str, Any] | None = None,
        span: object = None,
    ) -> Any:
        given = [(buffer_map or {}).get(param, param) for param in params]
        op, tensors = _as_extern([x for x in given if isinstance(x, Buffer)], body)
        args, binds = [tensors.get(x, x) for x in given], {tensor: x for x, tensor in tensors.items()}
        with PassContext():  # users' passes belong to `lower`
            made = lower_schedule(create_schedule(op), args, "main", binds)
        for key, value in (attrs or {}).items():
            made = made.with_attr(key, value)
        return made


if TYPE_CHECKING:
    PrimFunc = function.PrimFunc
else:
    PrimFunc = _FunctionByHand


def _as_extern(buffers: list[Buffer], body: Any) -> tuple[ExternOp, dict[Buffer, Tensor]]:
    if not buffers:
        raise ArgumentError("a function needs a buffer among its parameters", fix="declare one with tir.decl_buffer")
    stmt = as_stmt(body)
    written = buffers_written(stmt)
    outs = [x for x in buffers if x in written] or buffers
    inputs = {x: placeholder(x.shape, x.dtype, x.name) for x in buffers if x not in outs}
    op = ExternOp(outs[0].name, list(inputs.values()), list(inputs), outs, stmt)
    return op, inputs | dict(zip(outs, op.outputs, strict=True))
