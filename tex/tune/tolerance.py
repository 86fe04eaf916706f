"""Whether two schedules of one program gave the same results, but for the order of their sums."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tex.te.tensor import ComputeOp, Tensor, producers_first
from tex.tir.expr import Var
from tex.tune.samples import Sample, extent_at

_ROUNDINGS = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-23, "float64": 2**-52}
_LEAST = {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-4, "float64": 1e-11}


def find_difference(sample: Sample, got: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> str:
    """In words; empty if there is none. There is an array for each of the sample's results."""
    tolerance = tolerance_of(sample.results, sample.values)
    arrays = zip(sample.results, got, wanted, strict=True)
    return next(filter(None, (difference_between(x.name, ours, theirs, tolerance) for x, ours, theirs in arrays)), "")


def difference_between(
    name: str, ours: np.ndarray, theirs: np.ndarray, tolerance: float, loosest: float = math.inf
) -> str:
    """A few results may all be small by chance, and their errors not; so their margin is wider, up to `loosest`."""
    if {ours.dtype.kind, theirs.dtype.kind} & {"f", "c"}:
        sizes = np.abs(theirs[np.isfinite(theirs)] * np.float64(1))
        share = tolerance if sizes.size >= 16 else max(tolerance, min(16 * tolerance, loosest))
        margin = share * float(sizes.mean()) if sizes.size else 0
        wrong, spared = ~np.isclose(ours, theirs, tolerance, margin, equal_nan=True), 0
    else:  # sums in another order may tip a few roundings or comparisons
        wrong, spared = np.asarray(ours != theirs), theirs.size // 1000 if tolerance else 0
    if wrong.sum() <= spared:
        return ""
    place = tuple(map(int, np.argwhere(wrong)[0])) if wrong.ndim else ()
    return f"{name}{list(place)} is {ours[place]!s}, and should be {theirs[place]!s}"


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
