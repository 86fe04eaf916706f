"""The lanes of vectors that users write. tex makes its own vectors late, for each target by itself."""

from __future__ import annotations

from tex.tir.expr import Broadcast, Call, Cast, Expr, Ramp
from tex.tir.node import Node, rewrite


def lane_of(vector: Expr, lane: Expr) -> Expr:
    """The scalar that `vector` has in that lane."""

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
