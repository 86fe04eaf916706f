"""Make reads test their own indices, against the shape that their tensor was declared with.

    A[idx[i]]    =>    A[idx[i]] if 0 <= idx[i] < n or fault(0, idx[i]) else 0

All do with `checked=True`, and otherwise those that could not be decided although their index reads no data. The
simplifier then removes every test that it can prove, and `passes.record_faults` gives the rest their effect.
"""

from __future__ import annotations

from functools import cache

from tex.dtype import INT64
from tex.errors import Span
from tex.schedule.reads import Reads
from tex.te.tensor import Operation, read_tensor
from tex.tir.conditions import conjoin, is_inside
from tex.tir.expr import Expr, Fault, Index, Or, ProducerLoad, Select, const, fold, map_reads


class Checks:
    """What a program tests as it runs: all subscripts if `is_on`, or else the unproved; and its assertions."""

    def __init__(self, is_on: bool, reads: Reads) -> None:
        self.is_on, self._limits, self._unproved = is_on, reads.limits, cache(reads.unproved)
        self.sites: list[tuple[str, Span]] = []  # by the number of a Fault: what it means, and its line

    def site(self, what: str, at: Span) -> int:
        self.sites.append((what, at))
        return len(self.sites) - 1

    def guard(self, op: Operation, part: Expr, is_feeder: bool) -> Expr:
        """A part of the rule of `op`, with its tests.

        The feeder of a scan also computes rows that no step needs, so its plain subscripts may stray.
        """
        may_stray = is_feeder and not any(limit.reads for axis in op.reduce_axis for limit in axis.dom)
        tests_all = self.is_on and not may_stray
        unproved = () if tests_all else self._unproved(op)

        def tested(read: ProducerLoad) -> Expr:
            tensor, tests = read_tensor(read), []
            for dimension, (index, limit) in enumerate(zip(read.indices, self._limits(tensor), strict=True)):
                if tests_all or (self.is_on and index.reads) or (tensor, dimension, id(index)) in unproved:
                    what = f"{op.name} read {tensor.name} outside its shape {tensor.shape}: index {dimension} was"
                    tests.append(Or(is_inside([index], [limit]), Fault(self.site(what, op.span), Index(INT64, index))))
            return fold(Select(conjoin(tests), read, const(0, read.dtype)))

        return map_reads(part, tested) if self.is_on or unproved else part
