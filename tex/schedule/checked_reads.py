"""For `checked=True`: make each read test its own indices, against the shape that its tensor was declared with.

    A[idx[i]]    =>    A[idx[i]] if 0 <= idx[i] < n or fault(0, idx[i]) else 0

The simplifier then removes every test that it can prove, and `passes.record_faults` gives the rest their effect.
"""

from __future__ import annotations

from tex.dtype import INT64
from tex.errors import Span
from tex.te.tensor import Operation, read_tensor
from tex.tir.conditions import conjoin, is_inside
from tex.tir.expr import Expr, Fault, Index, Or, ProducerLoad, Select, const
from tex.tir.node import Node, rewrite


class CheckedReads:
    def __init__(self) -> None:
        self.sites: list[tuple[str, Span]] = []  # by the number of a Fault: what it means, and the line of its rule

    def guard(self, op: Operation, root: Expr) -> Expr:
        """`root` is a part of the rule of `op`."""

        def site(read: ProducerLoad, dimension: int) -> int:
            tensor = read_tensor(read)
            what = f"{op.name} read {tensor.name} outside its shape {tensor.shape}: index {dimension} was"
            self.sites.append((what, op.span))
            return len(self.sites) - 1

        def rule(node: Node) -> Node:
            if not isinstance(node, ProducerLoad):
                return node
            tests = (
                Or(is_inside([index], [extent]), Fault(site(node, dimension), Index(INT64, index)))
                for dimension, (index, extent) in enumerate(zip(node.indices, read_tensor(node).shape, strict=True))
            )
            return Select(conjoin(tests), node, const(0, node.dtype))

        return rewrite(root, rule, lambda node: not node.reads)
