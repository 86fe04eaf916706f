"""Make reads test their own indices, against the shape that their tensor was declared with.

    A[idx[i]]    =>    A[idx[i]] if 0 <= idx[i] < n or fault(0, idx[i]) else 0

All do with `checked=True`, and otherwise those that could not be decided although their index reads no data. The
simplifier then removes every test that it can prove, and `passes.record_faults` gives the rest their effect.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from tex.dtype import INT64
from tex.errors import Span
from tex.te.tensor import Operation, Tensor, read_tensor
from tex.tir.conditions import conjoin, is_inside
from tex.tir.expr import Expr, Fault, Index, Or, ProducerLoad, Select, const, fold
from tex.tir.node import Node, rewrite

Limits = Mapping[tuple[Tensor, int, int], Expr]  # by a tensor, its dimension, and the id of an index there


class Checks:
    """What a program tests as it runs: all subscripts if `is_on`, or else the `unproved`; and its assertions."""

    def __init__(self, is_on: bool, feeders: Collection[Operation] = ()) -> None:
        """The `feeders` of a scan also compute rows that no step needs, so their plain subscripts may stray."""
        self.is_on, self._feeders = is_on, feeders
        self.unproved: Callable[[Operation], Limits] = lambda _: {}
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
            tensor, tests = read_tensor(node), []
            for dimension, (index, extent) in enumerate(zip(node.indices, tensor.shape, strict=True)):
                is_tested = self.is_on and (index.reads or not may_stray)
                limit = unproved.get((tensor, dimension, id(index)), extent if is_tested else None)
                if limit is not None:
                    tests.append(Or(is_inside([index], [limit]), Fault(site(node, dimension), Index(INT64, index))))
            return fold(Select(conjoin(tests), node, const(0, node.dtype)))

        unproved = self.unproved(op)
        may_stray = op in self._feeders and not any(limit.reads for axis in op.reduce_axis for limit in axis.dom)
        return rewrite(root, rule, lambda node: not node.reads) if self.is_on or unproved else root
