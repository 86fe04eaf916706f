"""Checking a gradient against finite differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np


def check_numerical_grads(
    function: Callable[..., Any],
    input_values: Any,
    grad_values: Any,
    function_value: float | None = None,
    delta: float = 1e-3,
    atol: float = 1e-2,
    rtol: float = 0.1,
) -> None:
    """Assert that gradients agree with finite differences. At a kink, the slope of either side will do.

    Args:
        function: takes NumPy arrays, and gives one number.
        input_values: its arguments, in a list or in a dict by name.
        grad_values: the gradient of each argument, likewise. Those that are left out are not checked.
        function_value: the function's value there, if it is known.
        delta: the step of the differences.
        atol: the distance that is allowed between the two gradients, for each square root of their size.
        rtol: the further distance that is allowed, as a share of the numerical gradient's length.
    """
    is_named = isinstance(input_values, Mapping)
    inputs = dict(input_values if is_named else enumerate(input_values))

    def value(changed: Mapping[Any, Any]) -> float:
        given = {**inputs, **changed}
        return float(np.asarray(function(**given) if is_named else function(*given.values())).item())

    here = value({}) if function_value is None else float(function_value)

    def slopes(name: Any, place: tuple[int, ...]) -> Iterator[float]:
        """Yield estimates of one partial derivative, of which the later need more values of the function."""

        def secant(step: float) -> float:
            moved = np.array(inputs[name], np.result_type(np.asarray(inputs[name]), 0.0))
            start = float(moved[place])
            moved[place] += step
            taken = float(moved[place]) - start  # the step as it was rounded
            return (value({name: moved}) - here) / taken if taken else math.nan

        yield (right := secant(delta))
        yield (left := secant(-delta))
        yield (central := (left + right) / 2)
        yield (4 * (secant(delta / 2) + secant(-delta / 2)) / 2 - central) / 3

    for name, given in grad_values.items() if isinstance(grad_values, Mapping) else enumerate(grad_values):
        claimed, shape = np.asarray(given, float), np.shape(inputs[name])
        if claimed.shape != shape:
            raise AssertionError(f"the gradient of input {name!r} has the shape {claimed.shape}, and not {shape}")
        allowed = (atol + rtol * abs(claimed)) / 2
        nearest = [_nearest(slopes(name, place), claimed[place], allowed[place]) for place in np.ndindex(shape)]
        numerical = np.reshape(nearest, shape)
        if not (np.isfinite(numerical).all() and np.isfinite(claimed).all()):
            raise ValueError(f"a gradient of input {name!r} is not finite, or delta is too small to change the input")
        distance = np.linalg.norm(numerical - claimed)
        if distance > atol * math.sqrt(claimed.size) + rtol * np.linalg.norm(numerical):
            raise AssertionError(
                f"the gradient of input {name!r} is {distance:.3g} away from its finite differences\n"
                f"given:     {claimed}\nnumerical: {numerical}"
            )


def _nearest(estimates: Iterator[float], wanted: Any, near_enough: Any) -> float:
    best = math.inf
    for estimate in estimates:
        best = min(best, estimate, key=lambda x: abs(x - wanted))
        if abs(best - wanted) <= near_enough:
            break
    return best
