"""`op.check`: the kernels that a call runs, beside its formula in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tex.base.cached_property import cached_property
from tex.errors import TexError
from tex.frontend.operators.graphs import OperatorGraph, Places, SizedGraph, floats_among
from tex.frontend.operators.inspection.doubles import in_float64
from tex.frontend.operators.inspection.examples import Example, Pass
from tex.frontend.operators.inspection.slopes import find_wrong_slope
from tex.graph.saving import reading_saved
from tex.runtime.ndarray import empty
from tex.target.target import Target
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
_OF_NANS = (
    "NaN comes from 0 / 0, 0 * inf, inf - inf, or a log, a root or a power of a negative number, or from the inputs",
    "in a gradient it is often the infinite slope of a root or a power at 0: write te.sqrt(x + 1e-12)",
)


class Agreement(NamedTuple):
    """How near a tensor is to the formula's: its largest `error`, as a share of the element plus a typical one.

    That leaves out the `nans` and the `infinities`, which the formula has too, among its `size` elements.
    """

    name: str
    error: float
    tolerance: float
    nans: int
    infinities: int
    size: int

    def __str__(self) -> str:
        counts = {"NaN": self.nans, "infinite": self.infinities}
        parts = [f"{n:,} of {self.size:,} elements are {what}" for what, n in counts.items() if n]
        if not parts or self.nans + self.infinities < self.size:
            parts.insert(0, f"error {self.error:.1e}, tolerance {self.tolerance:.1e}")
        return "; ".join(parts)


class CheckReport(NamedTuple):
    name: str
    agreements: list[Agreement]
    remarks: list[str]

    def __repr__(self) -> str:
        width = max(len(x.name) for x in self.agreements)
        lines = [f"{x.name:{width}}  {x}" for x in self.agreements]
        if any(x.error > x.tolerance for x in self.agreements):
            lines.append("errors above the tolerance are where terms cancel or a last bit tips a choice")
        title = f"{self.name} agrees with its formula in float64"
        if any(x.nans for x in self.agreements):
            title, lines = f"{title}, but the formula itself gives NaN", [*lines, *_OF_NANS]
        return "\n  ".join([title, *lines, *self.remarks])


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
    results = _Expected(
        name, distinct_names(x.name for x in graph.outputs), graph, plain, inputs, forward.kernel.target
    )
    report = CheckReport(name, results.of_pass(forward), [])
    if example.strided:
        results.compare(example.strided((), []))
    if not (wanted := example.wanted or floats_among(example.specs)) or not example.used:
        return report
    try:
        gradient = graph.gradient(wanted, example.used, example.function.declaring)
    except TexError as error:
        if example.wanted or error.kind != "no-gradient":
            raise
        return report._replace(remarks=[f"it has no gradient: {error.what}"])
    results.of_pass(saving := example.forward(wanted))
    backward = example.backward(wanted, saving)
    given = [*map(values_of, backward.arrays[: len(gradient.tensors)])]
    names = [f"the gradient of {graph.tensors[n].name}" for n in wanted]
    grads = _Expected(name, names, gradient, plain, given, forward.kernel.target)
    grads.noise = _NOISE * grads.tolerance * max(map(typical, grads.exact))
    report.agreements.extend(grads.of_pass(backward))
    if example.strided:
        grads.compare(example.strided(wanted, given[len(inputs) :]))
    if graph.has_bprops:
        _check_slopes(name, plain, grads, given, wanted)
        report.remarks.append("its bprop agrees with finite differences")
    return report


class _Expected:
    """The `exact` values of the outputs of one of an operator's graphs, which have these `names`."""

    noise = 0.0  # that any element may have, beside its tolerance

    def __init__(
        self, owner: str, names: list[str], graph: OperatorGraph, call: SizedGraph, inputs: list[Any], target: Target
    ) -> None:
        self._owner, self._names, self._graph, self._inputs = owner, names, graph, inputs
        self._formula = Formula(graph.inputs, graph.outputs, call)
        self.exact, self.tolerance = self._formula(inputs), self._formula.tolerance
        if self.tolerance and target.attrs.get("tf32"):  # which has the digits of a float16
            self.tolerance = max(self.tolerance, tolerance_for(["float16"], 1))

    def of_pass(self, own: Pass) -> list[Agreement]:
        """Run a pass, and compare its first results."""
        results, gap = written(own.results[: len(self._names)], own.run, values_of)
        if gap is not None:
            what = f"{self._owner} never writes {self._names[gap[0]]}{gap[1]}"
            raise TexError(what, fix=_OF_A_KERNEL, kind="results-differ")
        return self.compare(results)

    def compare(self, results: Sequence[np.ndarray]) -> list[Agreement]:
        agreements, wanted = [], map(_within_range, self.exact, self._graph.outputs)
        for place, (name, got, right) in enumerate(zip(self._names, results, wanted, strict=True)):
            got = np.broadcast_to(got, right.shape)
            if what := difference(name, got, right, self.tolerance, lambda: self._spreads, place, self.noise):
                why = f"the formula of {self._owner} gives that in float64, and the tolerance is {self.tolerance:.1e}"
                raise TexError(what, why=why, fix=_OF_A_KERNEL, kind="results-differ")
            nans, infinities = (int(test(right).sum()) for test in (np.isnan, np.isinf))
            agreements.append(Agreement(name, _largest_error(got, right), self.tolerance, nans, infinities, right.size))
        return agreements

    @cached_property
    def _spreads(self) -> list[Spread]:
        inputs = [(x, y.dtype) for x, y in zip(self._inputs, self._graph.tensors, strict=True)]
        with suppress(TexError):  # as when a nudge takes an index outside
            return spreads_of(self._formula, inputs, self.tolerance)
        return []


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


def _check_slopes(name: str, call: SizedGraph, gradient: _Expected, given: list[np.ndarray], wanted: Places) -> None:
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

    for place, grad in zip(wanted, gradient.exact, strict=True):
        x, tolerance = inputs[place].astype("float64"), max(gradient.tolerance, 10 * step)
        if wrong := find_wrong_slope(x, grad, partial(change, place), step, tolerance):
            element = f"the gradient of {graph.tensors[place].name}{list(wrong.at)}"
            raise TexError(
                f"{element} is {grad[wrong.at]:.6g}, and should be {wrong.slope:.6g}",
                why=f"that is the slope of {name} by finite differences, for a random gradient of its result",
                fix="correct the bprop: it returns the gradient of each input, given that of the output",
                kind="results-differ",
            )
