"""Whether two runs of one program gave the same results, but for the order of their sums."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tex.te.tensor import ComputeOp, Tensor, producers_first
from tex.tir.expr import Var
from tex.tune.samples import Sample, extent_at

_ROUNDINGS = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-23, "float64": 2**-52}
_LEAST = {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-4, "float64": 1e-11}
LOOSEST = 0.1  # a long sum of halves may be further off, but then agreeing means little


def find_difference(sample: Sample, got: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> str:
    """In words; empty if there is none. There is an array for each of the sample's results."""
    tolerance = tolerance_of(sample.results, sample.values)
    for x, ours, theirs in zip(sample.results, got, wanted, strict=True):
        if x.dtype.is_float:
            wrong, spared = differs(ours, theirs, tolerance), 0
        else:  # sums in another order may tip a few roundings or comparisons
            wrong, spared = np.asarray(ours != theirs), theirs.size // 1000 if tolerance else 0
        if wrong.sum() > spared:
            return first_of(wrong, x.name, ours, theirs)
    return ""


def differs(got: np.ndarray, wanted: np.ndarray, tolerance: float) -> np.ndarray:
    """A float may be off by that share of itself, and of a typical result: terms that cancel leave their errors."""
    if not {got.dtype.kind, wanted.dtype.kind} & {"f", "c"}:
        return np.asarray(got != wanted)
    sizes = np.unique(np.abs(wanted[np.isfinite(wanted)] * np.float64(1)))  # so that a mask's value counts once
    typical = min(sizes.mean(), 2 * np.quantile(sizes, 0.5, method="lower")) if sizes.size else 0
    share = tolerance if wanted.size >= 16 else max(tolerance, min(16 * tolerance, LOOSEST))  # few may all be small
    return np.asarray(~np.isclose(got, wanted, tolerance, share * typical, equal_nan=True))


def first_of(wrong: np.ndarray, name: str, got: np.ndarray, wanted: np.ndarray) -> str:
    """The first element that is marked as wrong, in words."""
    place = tuple(map(int, np.argwhere(wrong)[0])) if wrong.ndim else ()
    return f"{name}{list(place)} is {got[place]!s}, and should be {wanted[place]!s}"


def tolerance_of(results: Sequence[Tensor], values: Mapping[Var, float]) -> float:
    ops = producers_first(x.op for x in results)
    lengths = (
        math.prod(extent_at(axis.dom.extent, values) for axis in op.reduce_axis)
        for op in ops
        if isinstance(op, ComputeOp)
    )
    dtypes = {x.dtype.element for op in ops for x in op.outputs if x.dtype.is_float}
    return tolerance_for(dtypes, max(lengths, default=1))


def tolerance_for(dtypes: Iterable[str], terms: int) -> float:
    """Relative. The errors of a long sum wander; and if its terms have one sign, they also drift."""
    return max((_LEAST[x] + _ROUNDINGS[x] * (4 * math.sqrt(terms) + terms / 16) for x in dtypes), default=0)
