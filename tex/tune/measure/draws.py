"""Random inputs that a program can take, and that show its mistakes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tex.dtype import HALVES
from tex.te.hybrid.op import HybridOp
from tex.te.opaque import ExternOp, OpaqueOp
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, Operation, Tensor, producers_first, read_tensor, reads_in
from tex.tir import expr as e
from tex.tir.node import walk
from tex.tir.stmt import For, LetStmt, While, statements

Arrays = dict[Tensor, np.ndarray]

_TOTAL = ("exp", "fabs", "tanh", "erf", "sigmoid", "sin", "cos")  # functions that take any float
_PARTIAL = e.Div, e.Mod, e.FloorDiv, e.FloorMod, e.ShiftLeft, e.ShiftRight  # in their second operand
_MOST_BOUNDS = 8  # that are tried for an index


class RandomInputs:
    """A source of inputs for the graph that has these `results`. `size_of` gives the value of an extent."""

    def __init__(self, results: Sequence[Tensor], size_of: Callable[[e.Expr], int]) -> None:
        self._random, ops = np.random.default_rng(0), producers_first(x.op for x in results)
        computes = [op for op in ops if isinstance(op, ComputeOp)]
        opaque = [op for op in ops if isinstance(op, OpaqueOp)]
        nodes = [node for op in computes for part in op.body for node in walk(part)]
        self._are_positive = any(
            (isinstance(x, e.Call) and x.name not in _TOTAL) or (isinstance(x, _PARTIAL) and x.b.reads) for x in nodes
        )
        may_overflow = any(isinstance(x, e.Call) or (isinstance(x, e.Expr) and x.dtype in HALVES) for x in nodes)
        self._are_small = self._are_positive or may_overflow

        reads = [read for op in computes for part in op.body for read in reads_in(part)]
        places = [x for read in reads for x in zip(read.indices, read_tensor(read).shape, strict=True) if x[0].reads]
        limits = [x for op in computes for axis in op.reduce_axis for x in axis.dom]
        kernels = [op for op in opaque if isinstance(op, HybridOp) and _has_limits_from_data(op)]
        self._limits = _feeding([*_read_by(limits), *(x for op in kernels for x in op.input_tensors)])
        self._subscripts = _feeding(_read_by(index for index, _ in places))
        self._unchecked = _feeding(x for op in opaque if not _tests_its_indices(op) for x in op.input_tensors)
        self._in_kernels = _feeding(x for op in opaque for x in op.input_tensors)
        extents = [extent for _, extent in places]
        if self._limits or opaque:
            extents += [extent for op in ops for x in op.outputs for extent in x.shape]
        self._extents = {*map(size_of, extents)}
        self._terms = _recurrent_weights(ops, size_of)

    def is_index(self, x: Tensor) -> bool:
        """Tell whether a tensor may decide which elements are touched."""
        return x in self._subscripts or x in self._limits or (x in self._in_kernels and not x.dtype.is_float)

    def of(self, shapes: Mapping[Tensor, tuple[int, ...]], given: Arrays, runs: Callable[[Arrays], bool]) -> Arrays:
        """Draw an array for each of the `shapes`. `runs` says whether all indices stay inside their tensors.

        What an index may be depends on all that is done to it. So it starts as a constant, and then takes the widest
        range with which the program still runs.
        """
        arrays = {x: given[x] if x in given else self._values(x, shape) for x, shape in shapes.items()}
        indices = [x for x in shapes if x not in given and self.is_index(x)]
        whole = [x for x in indices if not x.dtype.is_float]
        arrays |= {x: np.zeros(shapes[x], int) for x in whole}
        if not (tried := [x for x in indices if x not in self._unchecked]):
            return arrays
        starts = [arrays, *(arrays | {x: np.full(shapes[x], start) for x in tried} for start in (0, 1))]
        if (found := next(filter(runs, starts), None)) is None:
            return arrays
        for x in (x for x in tried if x in whole and found[x].size):
            start = int(found[x].flat[0])
            wider = (found | {x: self._indices(x, shapes[x], start, end)} for end in self._ends(x, start))
            found = next(filter(runs, wider), found)
        return found

    def _values(self, x: Tensor, shape: tuple[int, ...]) -> np.ndarray:
        """Draw data of both signs, which shows a missing term, and over whole bytes.

        Roots and divisions get positives.
        """
        if x.dtype.is_float:
            return self._random.uniform(0.05 if self._are_positive else -1, 1, shape) / self._terms.get(x, 1)
        least, most = map(int, x.dtype.element.limits)
        small = self._random.integers(int(self._are_positive and most > 1), min(most + 1, 5), shape)
        if self._are_small:
            return small
        wide = self._random.integers(start := max(least, -128), min(most + 1, start + 256), shape)
        return np.where(self._random.random(shape) < 0.5, small, wide)

    def _ends(self, x: Tensor, start: int) -> list[int]:
        most = int(x.dtype.element.limits[1]) + 1
        ends = {min(n, most) for n in self._extents if n > start + 1}
        shorter = {min(ends, default=0) >> n for n in (1, 3, 5)}
        return [n for n in [*sorted(ends)[::-1][:_MOST_BOUNDS], *sorted(shorter)[::-1]] if n > start + 1]

    def _indices(self, x: Tensor, shape: tuple[int, ...], start: int, end: int) -> np.ndarray:
        """Draw indices that differ if they can, so that it does not matter which store wins.

        The limits of loops rise.
        """
        count, span = math.prod(shape), end - start
        indices = start + self._random.choice(max(count, span), count, replace=False) % span
        return (np.sort(indices) if x in self._limits else indices).reshape(shape)


def _recurrent_weights(ops: Sequence[Operation], size_of: Callable[[e.Expr], int]) -> dict[Tensor, int]:
    """Find the tensors that a sum applies to a scan's state, with its number of terms.

    Their values are divided by that, or each step would magnify the rounding errors of the one before.
    """
    varying = {x.op for op in ops if isinstance(op, ScanOp) for x in op.state_placeholder}
    terms: dict[Tensor, int] = {}
    for op in (op for op in ops if isinstance(op, ComputeOp) and any(x.op in varying for x in op.input_tensors)):
        varying.add(op)
        if (count := math.prod(size_of(k.dom.extent) for k in op.reduce_axis)) > 1:
            terms |= dict.fromkeys(_feeding(x for x in op.input_tensors if x.op not in varying), count)
    return terms


def _read_by(parts: Iterable[e.Expr]) -> list[Tensor]:
    return [read_tensor(read) for part in parts for read in reads_in(part)]


def _feeding(tensors: Iterable[Tensor]) -> set[Tensor]:
    return {x for op in producers_first(x.op for x in tensors) for x in op.outputs}


def _tests_its_indices(op: OpaqueOp) -> bool:
    """Tell whether an operation tests its indices as it runs, and ends whatever they are."""
    return not isinstance(op, ExternOp) and not any(isinstance(x, While) for x in statements(op.body))


def _has_limits_from_data(op: HybridOp) -> bool:
    named = {x.var for x in statements(op.body) if isinstance(x, LetStmt)}
    extents = (x.extent for x in statements(op.body) if isinstance(x, For))
    return any(x.reads or not named.isdisjoint(x.variables) for x in extents)
