"""Whether two runs of one program gave the same results, but for the order of their sums.

Floats may differ by a tolerance, and integers not at all. But a last bit can tip a comparison or a rounding, and terms
can cancel. So an element that differs has one excuse: that the program itself gives such values there, when its
inputs are nudged by about a rounding error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tex.dtype import HALVES
from tex.te.opaque import OpaqueOp
from tex.te.tensor import ComputeOp, Tensor, producers_first
from tex.tir import expr as e
from tex.tir.node import walk
from tex.tune.measure.samples import Sample, extent_at

_ROUNDINGS = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-23, "float64": 2**-52}
_LEAST = {"float16": 2**-9, "bfloat16": 2**-6, "float32": 1e-4, "float64": 1e-11}
_LONGEST_CHAIN = 1 << 16  # tex sums more terms than that in parts
_LOOSEST = 0.25  # under which zeros still fail
_NUDGES = 4  # each in both directions
_MOST_SAMPLED = 1 << 16


class Spread(NamedTuple):
    """The least and the greatest that each element of a result was."""

    low: np.ndarray
    high: np.ndarray

    def widened(self, slack: Any) -> Spread:
        """Widen by `slack`, and more where an element is only rounding errors, whose ends a few runs do not find."""
        with np.errstate(invalid="ignore"):
            margin = 4 * np.nan_to_num(self.high - self.low, posinf=0)
            slack = slack + margin * (np.abs(self.high + self.low) <= margin)
        return Spread(self.low - slack, self.high + slack)


Spreads = Callable[[], Sequence[Spread]]  # one for each result, or none if that is unknown. It is seldom needed


def find_difference(
    sample: Sample,
    got: Sequence[np.ndarray],
    wanted: Sequence[np.ndarray],
    spreads: Spreads = list,
    narrow: bool = False,
) -> str:
    """Describe the first wrong element among the arrays of a sample's results, if there is one."""
    tolerance = tolerance_of(sample.results, sample.values, narrow)
    found = (
        difference(x.name, got[place], wanted[place], tolerance, spreads, place)
        for place, x in enumerate(sample.results)
    )
    return next(filter(None, found), "")


def difference(
    name: str, got: np.ndarray, wanted: np.ndarray, tolerance: float, spreads: Spreads, place: int, noise: float = 0
) -> str:
    """Describe the first wrong element of the result in that place, if there is one.

    A float may be off by that share of itself, and of a typical result, and by the `noise`: terms that cancel
    leave their errors.
    """
    if not (wrong := np.asarray(got != wanted)).any():
        return ""
    slack: Any = 0
    if are_floats := bool({got.dtype.kind, wanted.dtype.kind} & {"f", "c"}):
        slack = tolerance * (np.where(np.isfinite(wanted), np.abs(wanted * np.float64(1)), 0) + typical(wanted)) + noise
        with np.errstate(invalid="ignore"):
            wrong &= ~(np.abs(got * np.float64(1) - wanted) <= slack) & ~(np.isnan(got) & np.isnan(wanted))
    if wrong.any() and (known := spreads()) and known[place].low.shape == wrong.shape:
        low, high = known[place].widened(slack) if are_floats else known[place]
        wrong &= ~((low <= got) & (got <= high) & (low <= wanted) & (wanted <= high))
    if not wrong.any():
        return ""
    at = tuple(map(int, np.argwhere(wrong)[0])) if wrong.ndim else ()
    return f"{name}{list(at)} is {got[at]!s}, and should be {wanted[at]!s}"


def typical(values: np.ndarray) -> float:
    some = values if values.size <= _MOST_SAMPLED else np.random.default_rng(0).choice(values.ravel(), _MOST_SAMPLED)
    sizes = np.unique(np.abs(some[np.isfinite(some)] * np.float64(1)))  # so that a mask's value counts once
    return min(sizes.mean(), 2 * np.quantile(sizes, 0.5, method="lower")) if sizes.size else 0


def spreads_of(
    run: Callable[[list[Any]], list[np.ndarray]], inputs: Sequence[tuple[Any, str]], tolerance: float
) -> list[Spread]:
    """Find how far the results of `run` move when its inputs are nudged. An exact program has no spreads."""
    if not tolerance or not any(dtype in _ROUNDINGS for _, dtype in inputs):
        return []
    random, spreads = np.random.default_rng(1), [Spread(x, x) for x in run([x for x, _ in inputs])]
    for _ in range(_NUDGES):
        steps = [
            random.choice([-1, 1], np.shape(x)) * max(_ROUNDINGS[dtype], tolerance / 8) if dtype in _ROUNDINGS else None
            for x, dtype in inputs
        ]
        for sign in (-1, 1):
            nudged = [x if step is None else x * (1 + sign * step) for (x, _), step in zip(inputs, steps, strict=True)]
            pairs = zip(spreads, run(nudged), strict=True)
            spreads = [Spread(np.fmin(low, x), np.fmax(high, x)) for (low, high), x in pairs]
    return spreads


def tolerance_of(results: Sequence[Tensor], values: Mapping[e.Var, float], narrow: bool = False) -> float:
    """Choose a program's tolerance, which is 0 if it rounds nothing. With `narrow`, an intrinsic sums in halves."""
    ops = producers_first(x.op for x in results)
    computes = [op for op in ops if isinstance(op, ComputeOp)]
    terms = max((math.prod(extent_at(x.dom.extent, values) for x in op.reduce_axis) for op in computes), default=1)
    combined = (part for op in computes if op.reduction is not None for part in op.reduction.combiner.result)
    nodes = (node for part in [*(part for op in computes for part in op.body), *combined] for node in walk(part))
    dtypes = {x.dtype for x in nodes if isinstance(x, e.Add | e.Sub | e.Mul | e.Div | e.Call | e.Cast)}
    dtypes |= {x.dtype for op in ops if isinstance(op, OpaqueOp) for x in (*op.inputs, *op.outputs)}
    return tolerance_for({x.element for x in dtypes}, terms, narrow)


def tolerance_for(dtypes: Iterable[str], terms: int, narrow: bool = False) -> float:
    """Choose a relative tolerance for a sum, whose errors wander, and also drift if its terms have one sign."""

    def of(dtype: str) -> float:
        if dtype in HALVES:  # which are summed in float32, and rounded once
            return min(_LEAST[dtype] + (_ROUNDINGS[dtype] * math.sqrt(terms) if narrow else 0), _LOOSEST)
        chain = min(terms, _LONGEST_CHAIN)
        return _LEAST[dtype] + _ROUNDINGS[dtype] * (4 * math.sqrt(chain) + chain / 16)

    return max((of(x) for x in dtypes if x in _ROUNDINGS), default=0)
