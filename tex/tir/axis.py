"""Axes: the loops of an operation, and those that a schedule derives from them."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple

from tex.dtype import DType, promote
from tex.errors import ExpressionError
from tex.tir.expr import AxisVar, Expr, Operand, Var, convert
from tex.tir.symbolic import Correcting

BLOCK_TAGS = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_TAGS = ("threadIdx.x", "threadIdx.y", "threadIdx.z")


class Range(NamedTuple):
    """The integers from `min` up to, but not including, `min + extent`."""

    min: Expr
    extent: Expr


class AxisKind(Enum):
    SPATIAL = "spatial"  # each iteration has its own output elements
    REDUCE = "reduce"  # the iterations are combined
    MIXED = "mixed"  # a spatial and a reduce axis fused
    ORDERED = "ordered"  # each iteration reads what earlier ones wrote
    THREAD = "thread"  # a hardware index, to which other axes are bound


class IterVar(Operand, Correcting):
    """A variable with the range that it runs over. In an expression it stands for the variable."""

    DataPar, ThreadIndex, CommReduce, Ordered, Opaque, Unrolled, Vectorized, Parallelized, Tensorized = range(9)

    def __init__(self, dom: Range, var: Var, kind: AxisKind | int, thread_tag: str = "", span: object = None) -> None:
        if not isinstance(kind, AxisKind):
            dom, var, kind = _as_in_tvm(dom, var, kind)
        self.dom, self.var, self.kind, self.thread_tag = dom, var, kind, thread_tag

    @property
    def name(self) -> str:
        return self.var.name

    @property
    def dtype(self) -> DType:
        return self.var.dtype

    @property
    def iter_type(self) -> int:
        """TVM's number for the kind of the axis."""
        numbers = {AxisKind.SPATIAL: self.DataPar, AxisKind.THREAD: self.ThreadIndex, AxisKind.ORDERED: self.Ordered}
        return numbers.get(self.kind, self.CommReduce)

    def as_expr(self) -> Expr:
        return self.var

    def same_as(self, other: object) -> bool:
        return self is other

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        if self.kind is AxisKind.THREAD:
            return f"thread_axis({self.thread_tag!r})"
        return f"{self.kind.value}_axis({self.name}, min={self.dom.min}, extent={self.dom.extent})"


def _as_in_tvm(dom: Any, var: Any, iter_type: int) -> tuple[Range, Var, AxisKind]:
    """Read the arguments of TVM's constructor: the two ends, a name, and the number of a kind."""
    kinds = {IterVar.DataPar: AxisKind.SPATIAL, IterVar.CommReduce: AxisKind.REDUCE, IterVar.Ordered: AxisKind.ORDERED}
    if iter_type not in kinds or not isinstance(dom, tuple | list) or len(dom) != 2:
        what = f"tex cannot make an axis of the kind {iter_type!r} over {dom!r}"
        raise ExpressionError(what, fix="use te.reduce_axis or te.thread_axis", kind="not-supported")
    if not isinstance(dom, Range):
        dom = Range(convert(dom[0]), convert(dom[1]) - dom[0])
    own = var if isinstance(var, Var) else new_axis(str(var), dom, kinds[iter_type]).var
    return dom, own, kinds[iter_type]


def new_axis(name: str, dom: Range, kind: AxisKind) -> IterVar:
    return IterVar(dom, AxisVar(name, promote(dom.min.dtype, dom.extent.dtype)), kind)
