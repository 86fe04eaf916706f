"""Whether contenders computed the same, but for rounding."""

from __future__ import annotations

from collections.abc import Mapping

from tex.errors import TexError
from tex.timing.contenders import Contender
from tex.timing.problem import Problem
from tex.tune.tolerance import LOOSEST, differs, first_of, tolerance_for, tolerance_of

_TERMS = 4096  # that a sum is taken to have, where no declaration says


def check_agreement(contenders: Mapping[str, Contender], problem: Problem, rtol: float | None) -> None:
    """Each of them has results, which must be whole, and near to those of the first."""
    first, reference = next(iter(contenders.items()))
    names = [x.name for x in problem.results] if len(problem.results) == len(reference.results) else []
    labels = names or ["result"] * len(reference.results)
    for name, contender in contenders.items():
        if why := _find_fault(contender, reference, labels, problem, rtol):
            what = f"{name!r} does not agree with {first!r}" if contender is not reference else f"{name!r} is wrong"
            fix = "mend the one that is wrong; rtol= allows for rounding, and check=False times them as they are"
            raise TexError(what, why=why, fix=fix, kind="results-differ")


def _find_fault(ours: Contender, theirs: Contender, labels: list[str], problem: Problem, rtol: float | None) -> str:
    if len(ours.results) != len(theirs.results):
        return f"it gives {len(ours.results)} result(s), and not {len(theirs.results)}"
    if ours.unwritten is not None:
        return f"it never writes {labels[ours.unwritten[0]]}{list(ours.unwritten[1])}"
    for label, got, wanted in zip(labels, ours.results, theirs.results, strict=True):
        if got.values.shape != wanted.values.shape:
            return f"its {label} has the shape {got.values.shape}, and not {wanted.values.shape}"
        tolerance = _tolerance(problem, [got.dtype, wanted.dtype]) if rtol is None else rtol
        if (wrong := differs(got.values, wanted.values, tolerance)).any():
            return first_of(wrong, label, got.values, wanted.values)
    return ""


def _tolerance(problem: Problem, dtypes: list[str]) -> float:
    """A library sums halves in float32, so those are rounded just once."""
    floats = [x for x in dtypes if x in ("float16", "bfloat16", "float32", "float64")]
    own = (tolerance_for([x], 1 if problem.results or x.endswith("16") else _TERMS) for x in floats)
    return min(max([tolerance_of(problem.results, problem.sizes), *own]), LOOSEST)
