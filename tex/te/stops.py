"""`te.stop_gradient`: a copy that gradients take for a constant. Every schedule starts with it inlined."""

from __future__ import annotations

from functools import cache
from typing import overload

from tex.te.declare import compute
from tex.te.tensor import Operation, Tensor, read_tensor
from tex.tir.expr import Expr, ExprLike, convert, map_reads


@overload
def stop_gradient(x: Tensor) -> Tensor: ...  # type: ignore[overload-overlap]
@overload
def stop_gradient(x: ExprLike) -> Expr: ...
def stop_gradient(x: Tensor | ExprLike) -> Tensor | Expr:
    """Return the same values, which every derivative takes for constants. It costs nothing when the program runs.

    Args:
        x: a tensor, or an expression inside a rule.
    """
    if isinstance(x, Tensor):
        return compute(x.shape, x, f"{x.name}.stopped", attrs={"stops_gradient": True})
    stopped = cache(stop_gradient)
    return map_reads(
        convert(x), lambda read: stopped(read_tensor(read))(*read.indices) if read.dtype.is_float else read
    )


def stops_gradient(op: Operation) -> bool:
    return op.attrs.get("stops_gradient") is True
