"""The constants that kernels decode as they read them, such as dequantized weights.

A kernel that waits for memory is quicker on the bytes than on the floats that are made of them. So it is when it picks
rows from a table, or multiplies only a few rows by it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from tex.arith.hints import guess_size
from tex.autoschedule.common.graph import estimate, work
from tex.graph.model.constants import Constants
from tex.graph.model.rebuilding import readers_of
from tex.te.contraction import as_contraction
from tex.te.tensor import ComputeOp, Operation, Tensor, read_tensor, reads_in
from tex.tir.expr import Expr

_LEAST_BYTES = 1 << 20  # of floats that are worth saving
_MOST_SOURCE = 0.6  # of those bytes
_MOST_WORK = 16  # operations for each element
_FEW_ROWS = 8


def find_decoded(ops: Sequence[Operation], results: Collection[Operation], constants: Constants) -> set[Operation]:
    """Find the constants that are cheap to make from much less memory, and that all their readers take sparingly."""
    readers = readers_of(ops)

    def source_bytes(x: Tensor) -> int:
        return _bytes(x) if constants.is_stored(x) else sum(map(source_bytes, x.op.input_tensors))

    def is_decodable(op: Operation) -> bool:
        if not isinstance(op, ComputeOp) or op.reduction is not None or not constants.has(x := op.output(0)):
            return False
        is_large = _bytes(x) >= _LEAST_BYTES and work(op.body) <= _MOST_WORK
        return is_large and sum(map(source_bytes, op.input_tensors)) <= _MOST_SOURCE * _bytes(x)

    def is_read_sparingly(op: Operation) -> bool:
        return op not in results and all(
            not constants.is_stored(x.output(0)) and is_read_sparingly(x)
            if constants.has(x.output(0))
            else _takes_sparingly(x, op)
            for x in readers[op]
        )

    return {op for op in ops if is_decodable(op) and is_read_sparingly(op)}


def _bytes(x: Tensor) -> int:
    return guess_size(x.shape) * x.dtype.itemsize


def _takes_sparingly(op: Operation, table: Operation) -> bool:
    def has_table(part: Expr) -> bool:
        return any(read_tensor(x).op is table for x in reads_in(part))

    if not isinstance(op, ComputeOp):
        return False
    if op.reduction is None:
        reads = (x for part in op.body for x in reads_in(part) if read_tensor(x).op is table)
        return all(any(index.reads for index in x.indices) for x in reads)
    if (product := as_contraction(op)) is None or len(product.k) > 1:
        return False
    rows = product.m if has_table(product.right) else product.n
    return math.prod(map(estimate, rows)) <= _FEW_ROWS
