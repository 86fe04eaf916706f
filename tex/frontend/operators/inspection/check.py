"""`op.check`: the kernels that a call runs, beside its formula in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from tex.errors import TexError
from tex.frontend.operators.graphs import OperatorGraph, Places, SizedGraph, floats_among
from tex.frontend.operators.inspection.doubles import in_float64
from tex.frontend.operators.inspection.examples import Example, Pass
from tex.frontend.operators.inspection.slopes import find_wrong_slope
from tex.graph.saving import reading_saved
from tex.runtime.ndarray import empty
from tex.te.declare import placeholder
from tex.te.stops import stops_gradient
from tex.te.tensor import Tensor, producers_first
from tex.tir.expr import Var
from tex.tir.text import distinct_names
from tex.tune.measure.checks import written
from tex.tune.measure.samples import Sample, extent_at, values_of
from tex.tune.measure.tolerance import Spread, difference, spreads_of, tolerance_for, tolerance_of, typical

# Of the largest gradient's tolerance. Another may be a small difference of terms as large, as behind a sharp softmax.
_NOISE = 1 / 16
_OF_A_KERNEL = "look at its schedule, its intrinsics, and any step of the formula that loses its digits in this dtype"


class Agreement(NamedTuple):
    """How near a tensor is to the formula's: its largest `error`, as a share of the element plus a typical one."""

    name: str
    error: float
    tolerance: float


class CheckReport(NamedTuple):
    name: str
    agreements: list[Agreement]
    remarks: list[str]

    def __repr__(self) -> str:
        width = max(len(x.name) for x in self.agreements)
        lines = [f"{x.name:{width}}  error {x.error:.1e}, tolerance {x.tolerance:.1e}" for x in self.agreements]
        return "\n  ".join([f"{self.name} agrees with its formula in float64", *lines, *self.remarks])


class Formula:
    """A graph in float64, with no schedule if that is quick enough, at the sizes of a call."""

    def __init__(self, inputs: Sequence[Tensor | Var], outputs: Sequence[Tensor], call: SizedGraph) -> None:
        wide, results = in_float64(inputs, outputs)
        self._tensors, values = [x for x in wide if isinstance(x, Tensor)], call.variables
        values |= {new: values[old] for old, new in zip(inputs, wide, strict=True) if isinstance(old, Var)}
        shapes = {x: tuple(extent_at(n, values) for n in x.shape) for x in (*self._tensors, *results)}
        self._sample = Sample("", [*wide, *results], shapes, values, {})
        self.tolerance, self.own_tolerance = tolerance_of(outputs, values), tolerance_of(results, values)

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._sample.run(dict(zip(self._tensors, arrays, strict=True)))


def check(example: Example) -> CheckReport:
    """Check the results, and the gradients that are wanted. If none is, check all that there are."""
    name, forward = example.function.options.name, example.forward()
    plain = example.function.plain(example.specs, example.device)
    graph, inputs = plain.graph, [*map(values_of, forward.arrays)]
    names = distinct_names(x.name for x in graph.outputs)
    results = partial(_compare, name, names, graph, Formula(graph.inputs, graph.outputs, plain), inputs)
    report = CheckReport(name, results(forward), [])
    if not (wanted := example.wanted or floats_among(example.specs)) or not example.used:
        return report
    try:
        gradient = graph.gradient(wanted, example.used, example.function.declaring)
    except TexError as error:
        if example.wanted or error.kind != "no-gradient":
            raise
        return report._replace(remarks=[f"it has no gradient: {error.what}"])
    results(saving := example.forward(wanted))
    backward = example.backward(wanted, saving)
    given = [*map(values_of, backward.arrays[: len(gradient.tensors)])]
    names = [f"the gradient of {graph.tensors[n].name}" for n in wanted]
    formula = Formula(gradient.inputs, gradient.outputs, plain)
    report.agreements.extend(_compare(name, names, gradient, formula, given, backward, are_gradients=True))
    if graph.has_bprops:
        _check_slopes(name, plain, formula, given, wanted)
        report.remarks.append("its bprop agrees with finite differences")
    return report


def _compare(
    name: str,
    names: Sequence[str],
    graph: OperatorGraph,
    formula: Formula,
    inputs: Sequence[np.ndarray],
    own: Pass,
    are_gradients: bool = False,
) -> list[Agreement]:
    """Run a pass, whose first results are to be those of the formula."""
    results, gap = written(own.results[: len(names)], own.run, values_of)
    if gap is not None:
        raise TexError(f"{name} never writes {names[gap[0]]}{gap[1]}", fix=_OF_A_KERNEL, kind="results-differ")
    tolerance = formula.tolerance
    if tolerance and own.kernel.target.attrs.get("tf32"):  # which has the digits of a float16
        tolerance = max(tolerance, tolerance_for(["float16"], 1))

    @cache
    def spreads() -> list[Spread]:
        with suppress(TexError):  # as when a nudge takes an index outside
            return spreads_of(formula, [(x, y.dtype) for x, y in zip(inputs, graph.tensors, strict=True)], tolerance)
        return []

    agreements, every = [], formula(inputs)
    noise = _NOISE * tolerance * max(map(typical, every)) if are_gradients else 0
    for place, (label, got, exact) in enumerate(zip(names, results, every, strict=True)):
        wanted = _within_range(exact, graph.outputs[place])
        got = np.broadcast_to(got, wanted.shape)
        if what := difference(label, got, wanted, tolerance, spreads, place, noise):
            why = f"that is what the formula of {name} gives in float64, and the tolerance is {tolerance:.1e}"
            raise TexError(what, why=why, fix=_OF_A_KERNEL, kind="results-differ")
        agreements.append(Agreement(label, _largest_error(got, wanted), tolerance))
    return agreements


def _within_range(exact: np.ndarray, like: Tensor) -> np.ndarray:
    """Round the values that are too large or too small for a tensor's dtype to hold with all its digits."""
    if not like.dtype.is_float:
        return exact
    with np.errstate(over="ignore"):
        rounded = values_of(empty(exact.shape, like.dtype).copyfrom(exact))
    return np.where(np.isinf(rounded) | (np.abs(rounded) < np.finfo(rounded.dtype).tiny), rounded, exact)


def _largest_error(got: np.ndarray, wanted: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        errors = np.abs(got * np.float64(1) - wanted) / (np.abs(wanted * np.float64(1)) + typical(wanted))
    return float(np.max(errors, initial=0, where=np.isfinite(errors)))


def _check_slopes(name: str, call: SizedGraph, gradient: Formula, given: list[np.ndarray], wanted: Places) -> None:
    """Compare the gradients with finite differences, in which what `stop_gradient` holds stays as it is."""
    graph = call.graph
    inputs, heads = given[: len(graph.tensors)], given[len(graph.tensors) :]
    outputs = [graph.outputs[n] for n in floats_among(graph.outputs)]
    stopped = [op.output(0) for op in producers_first(x.op for x in outputs) if stops_gradient(op)]
    held = {x: placeholder(x.shape, x.dtype, x.name) for x in stopped}
    constants = Formula(graph.inputs, stopped, call)(inputs) if stopped else []
    formula = Formula([*graph.inputs, *held.values()], reading_saved(outputs, held), call)
    step = math.sqrt(max(formula.own_tolerance, tolerance_for(["float64"], 1))) / 2

    def change(place: int, *ends: np.ndarray) -> float:
        before, after = (formula([*inputs[:place], x, *inputs[place + 1 :], *constants]) for x in ends)
        with np.errstate(invalid="ignore"):
            moves = zip(heads, before, after, strict=True)
            return float(sum(np.sum(head * (b - a), where=(a != b) & ((a == a) | (b == b))) for head, a, b in moves))

    for place, grad in zip(wanted, gradient(given), strict=True):
        x, tolerance = inputs[place].astype("float64"), max(gradient.tolerance, 10 * step)
        if wrong := find_wrong_slope(x, grad, partial(change, place), step, tolerance):
            element = f"the gradient of {graph.tensors[place].name}{list(wrong.at)}"
            raise TexError(
                f"{element} is {grad[wrong.at]:.6g}, and should be {wrong.slope:.6g}",
                why=f"that is the slope of {name} by finite differences, for a random gradient of its result",
                fix="correct the bprop: it returns the gradient of each input, given that of the output",
                kind="results-differ",
            )
