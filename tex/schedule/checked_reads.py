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


class Checks:
    """What a program tests as it runs: its subscripts if `is_on`, and in any case its assertions about data."""

    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on
        self.sites: list[tuple[str, Span]] = []  # by the number of a Fault: what it means, and its line

    def site(self, what: str, at: Span) -> int:
        self.sites.append((what, at))
        return len(self.sites) - 1

    def guard(self, op: Operation, root: Expr) -> Expr:
        """`root` is a part of the rule of `op`."""

        def site(read: ProducerLoad, dimension: int) -> int:
            tensor = read_tensor(read)
            what = f"{op.name} read {tensor.name} outside its shape {tensor.shape}: index {dimension} was"
            return self.site(what, op.span)

        def rule(node: Node) -> Node:
            if not isinstance(node, ProducerLoad):
                return node
            tests = (
                Or(is_inside([index], [extent]), Fault(site(node, dimension), Index(INT64, index)))
                for dimension, (index, extent) in enumerate(zip(node.indices, read_tensor(node).shape, strict=True))
            )
            return Select(conjoin(tests), node, const(0, node.dtype))

        return rewrite(root, rule, lambda node: not node.reads) if self.is_on else root
