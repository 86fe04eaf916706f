"""What reads add to their tensor's gradient where data chooses the elements, or the indices cannot be inverted.

Y[i] = X[pick[i]]      =>      dX = 0;  for i in range(n): dX[pick[i]] += dY[i]
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tex.errors import user_line
from tex.te.autodiff.derivatives import Flow
from tex.te.declare import new_axis
from tex.te.hybrid.nodes import Located, fill
from tex.te.hybrid.op import HybridOp
from tex.te.opaque import on_buffers
from tex.te.tensor import Tensor, read_tensor, reads_in
from tex.tir.axis import AxisKind, IterVar, Range
from tex.tir.buffer import Buffer
from tex.tir.expr import BufferLoad, Expr, Var
from tex.tir.indices import with_values
from tex.tir.stmt import BufferStore, For, ForKind, Stmt, guard, seq


def scattered(
    updates: Sequence[tuple[Sequence[Expr], Flow]], domains: Mapping[Var, Range], shape: Sequence[Expr], name: str
) -> Tensor:
    """Each update has the indices of an element, and what to add to it, at each point of the `domains`."""
    result, axes = Buffer(name, updates[0][1].value.dtype, tuple(shape)), dict[Var, IterVar]()
    values: dict[Var, Expr] = {}
    for var, dom in domains.items():
        axis = new_axis(var.name, Range(*(with_values(limit, values) for limit in dom)), AxisKind.SPATIAL)
        axes[axis.var], values[var] = axis, axis.var
    stores = (
        guard(flow.guard, BufferStore(result, BufferLoad(result, tuple(indices)) + flow.value, tuple(indices)))
        for indices, flow in updates
    )
    body: Stmt = with_values(seq(stores), values)
    for var, axis in reversed(axes.items()):
        body = For(var, *axis.dom, ForKind.SERIAL, body)
    kernel = Located(user_line(), seq([fill(result), body]))
    inputs = {x: Buffer(x.name, x.dtype, tuple(x.shape)) for x in map(read_tensor, reads_in(kernel))}
    buffers = {buffer: tensor for tensor, buffer in inputs.items()}
    return HybridOp(name, buffers, [result], on_buffers(kernel, inputs, name), axes, ()).output(0)
