"""Vectors: the lanes of those that users write, and the nodes that only the last passes for a CPU make."""

from __future__ import annotations

from tex.dtype import BOOL, INT32, DType
from tex.tir.expr import Broadcast, BufferLoad, Call, Cast, Expr, IntImm, Ramp
from tex.tir.node import Node, rewrite


def per_word(dtype: DType) -> int:
    """Count the elements that fill 32 bits."""
    return max(4 // dtype.element.itemsize, 1)


class WordLoad(BufferLoad):
    """The four bytes from an element on, as one int32."""

    def _infer_dtype(self) -> DType:
        return INT32.with_lanes(self.indices[0].dtype.lanes)


class FieldLoad(BufferLoad):
    """The `span` bits from an element on, in an int32 for each of the `starts`, whose lowest byte begins there."""

    starts: tuple[int, ...] = ()
    span: int = 0

    def _infer_dtype(self) -> DType:
        return INT32.with_lanes(len(self.starts))


def first_lanes(count: Expr, lanes: int) -> Expr:
    """Return the mask of the lanes below `count`, which may be any number."""
    return Call(BOOL.with_lanes(lanes), "first_lanes", (count,))


def active_lanes(mask: Expr | None, lanes: int) -> int | None:
    """Count the lanes that a mask lets through, if those are known and come first."""
    match mask:
        case None:
            return lanes
        case Call(_, "first_lanes", (IntImm(_, count),)):
            return min(max(count, 0), lanes)
    return None


def lane_of(vector: Expr, lane: Expr) -> Expr:
    """Return the scalar that `vector` has in that lane."""

    def rule(node: Node) -> Node:
        match node:
            case Ramp(base, stride):
                return base + lane * stride
            case Broadcast(value):
                return value
            case Cast(dtype) | Call(dtype):
                return node.replace(dtype=dtype.element)
        return node

    return rewrite(vector, rule)
