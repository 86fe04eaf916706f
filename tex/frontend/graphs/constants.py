"""The tensors that no input has a part in. They are computed once, when the model is compiled."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tex.autoschedule.graph import work
from tex.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first

_MOST_GROWTH = 4  # beyond which a broadcast is cheaper to read through than to store


class Constants:
    def __init__(self, arrays: Mapping[Tensor, np.ndarray]) -> None:
        self.arrays = dict(arrays)
        self._known: dict[Operation, bool] = {}

    def has(self, tensor: Tensor) -> bool:
        """External code may give another result each time."""
        for op in producers_first([tensor.op]) if tensor.op not in self._known else ():
            if op not in self._known and isinstance(op, PlaceholderOp):
                self._known[op] = op.output(0) in self.arrays
            elif op not in self._known:
                is_pure = isinstance(op, ComputeOp) and not any(part.calls_out for part in op.body)
                self._known[op] = is_pure and all(self._known[x.op] for x in op.input_tensors)
        return self._known[tensor.op]

    def learn(self, ops: Sequence[Operation]) -> None:
        """All at once, from the outputs, which is quicker than one by one."""
        for op in reversed(ops):
            self.has(op.output(0))

    def is_stored(self, tensor: Tensor) -> bool:
        """Whether it is a constant that kernels should take as an array."""
        if not self.has(tensor) or not isinstance(op := tensor.op, ComputeOp):
            return self.has(tensor)
        is_cheap = op.reduction is None and work(op.body) <= 1
        return not is_cheap or _size(tensor) <= _MOST_GROWTH * sum(map(_size, op.input_tensors))


def _size(tensor: Tensor) -> int:
    return math.prod(map(int, tensor.shape))
