"""Put the rule of each inlined stage wherever its tensor is read."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from functools import cache
from typing import Any

from tex.arith.facts import Facts
from tex.arith.simplify import simplify_index
from tex.dtype import INT32, INT64
from tex.errors import too_large
from tex.schedule.stage import Stage
from tex.te.tensor import ComputeOp, Operation, read_tensor
from tex.tir.expr import Cast, Expr, FloorMod, ProducerLoad, map_reads
from tex.tir.indices import with_values
from tex.tir.node import Node, Recursion, descend, find

_MOST_NODES = 50_000

Prepare = Callable[[Operation, Expr], Expr]  # rewrites a part of an operation's rule, before inlining erases its reads


class Inliner:
    """An expander of reads, from the consumer down and each just once, so that chains and diamonds cost linear time."""

    def __init__(self, stages: Iterable[Stage], prepare: Prepare, also: Container[Stage] = ()) -> None:
        """Expand those of the `stages` that are inlined, and `also` these."""
        self._prepare = cache(prepare)
        self._rules = {x.origin_op: x.op for x in stages if (x.is_inlined or x in also) and isinstance(x.op, ComputeOp)}
        self._done: dict[Node, Node] = {}
        self._facts = Facts()

    def __call__(self, op: Operation, x: Expr) -> Expr:
        """Expand the inlined stages in a part of the rule of `op`."""
        x = self._prepare(op, x) if x.reads else x
        expanded = descend(self._expand(x)) if self._rules else x
        return x if expanded is x else _with_fuses_undone(op, expanded)

    def _expand(self, x: Node) -> Recursion[Node]:
        if x.reads and x not in self._done:
            parts = {}
            for child in x.children:
                parts[id(child)] = yield self._expand(child)
            result = x.map(lambda child: parts[id(child)])
            if isinstance(result, ProducerLoad) and read_tensor(result).op in self._rules:
                result = yield self._expand(self._body(result))
            self._done[x] = result
        return self._done[x] if x.reads else x

    def _body(self, read: ProducerLoad) -> Expr:
        if len(self._done) > _MOST_NODES:
            raise too_large(f"inlining makes an expression of more than {_MOST_NODES:,} distinct parts")
        tensor = read_tensor(read)
        op = self._rules[tensor.op]
        indices = (simplify_index(index, self._facts) for index in read.indices)
        rule = op.body[tensor.value_index]
        rule = self._prepare(op, rule) if rule.reads else rule
        body = with_values(rule, dict(zip((axis.var for axis in op.axis), indices, strict=True)))
        # The stored value would have wrapped. This cast keeps it so, even inside a subscript or a comparison.
        return Cast(body.dtype, body) if body.dtype in (INT32, INT64) else body


def _with_fuses_undone(op: Operation, x: Any) -> Expr:
    """Simplify the `f // n * n + f % n` that an inlined stage leaves between two that are stored alike.

    That is plainly `f` now. Once `f` is a sum of loops, each division is simplified in its own way, and it is not.
    """
    facts = Facts().within_axes(op.root_axes)

    def plain(read: ProducerLoad) -> Expr:
        return read.replace(indices=tuple(simplify_index(i, facts) if find(i, FloorMod) else i for i in read.indices))

    return map_reads(x, plain)  # type: ignore[no-any-return]
