"""The tensors that no input and no size has a part in. They are computed once, when the model is compiled."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from tex.autoschedule.common.graph import work
from tex.graph.model.sizes import sizes_in
from tex.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor
from tex.tir.expr import ProducerLoad

_MOST_GROWTH = 4  # beyond which a broadcast is cheaper to read through than to store


class Constants:
    """The placeholders that have `arrays`, and the tensors that are computed from those alone."""

    def __init__(self, arrays: Mapping[Tensor, np.ndarray]) -> None:
        self.arrays = dict(arrays)
        self._known: dict[Operation, bool] = {}

    def has(self, tensor: Tensor) -> bool:
        """Whether a tensor is constant. Each operation is visited once, however often this is asked."""
        waiting = [] if tensor.op in self._known else [tensor.op]
        while waiting:
            if producers := [x.op for x in waiting[-1].input_tensors if x.op not in self._known]:
                waiting += producers
            else:
                op = waiting.pop()
                self._known[op] = self._is_constant(op)
        return self._known[tensor.op]

    def _is_constant(self, op: Operation) -> bool:
        """Whether `op` is constant, once that is known of its producers. External code may vary from call to call."""
        if isinstance(op, PlaceholderOp):
            return op.output(0) in self.arrays
        is_pure = isinstance(op, ComputeOp) and not any(part.calls_out for part in op.body)
        return is_pure and all(self._known[x.op] for x in op.input_tensors) and not sizes_in([op])

    def is_stored(self, tensor: Tensor) -> bool:
        """Whether a tensor is a constant that kernels should take as an array."""
        if not self.has(tensor) or not isinstance(op := tensor.op, ComputeOp):
            return self.has(tensor)
        if _is_transpose(op):  # which a kernel reads through or packs, so that tied weights are stored once
            return False
        is_cheap = op.reduction is None and work(op.body) <= 1
        return not is_cheap or _size(tensor) <= _MOST_GROWTH * sum(map(_size, op.input_tensors))


def _is_transpose(op: ComputeOp) -> bool:
    read = op.body[0]
    return len(op.body) == 1 and isinstance(read, ProducerLoad) and {*read.indices} == {x.var for x in op.axis}


def _size(tensor: Tensor) -> int:
    return math.prod(map(int, tensor.shape))
