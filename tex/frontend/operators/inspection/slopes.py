"""Whether a gradient agrees with finite differences.

One step along a random direction tests all the elements at once. If that fails, halving the direction leads to one
element, which is wrong unless its gradient lies between the slopes on its two sides, as at a kink.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_MOST_KINKS = 8

Change = Callable[[np.ndarray, np.ndarray], float]  # of the loss, from one value of a tensor to another


class WrongSlope(NamedTuple):
    at: tuple[int, ...]
    slope: float


def find_wrong_slope(
    x: np.ndarray, gradient: np.ndarray, change: Change, step: float, tolerance: float
) -> WrongSlope | None:
    """Find an element whose gradient is not the loss's slope. `step` is a share of each element's magnitude."""
    rest = np.flatnonzero(np.isfinite(x))
    if not rest.size:
        return None
    typical = np.abs(x.flat[rest]).mean() or 1
    steps = step * np.where(x == 0, typical, np.abs(x)) * np.random.default_rng(0).choice([-1, 1], x.shape)
    usual = np.abs(gradient[np.isfinite(gradient)]).sum() / gradient.size

    def moved(places: np.ndarray, by: np.ndarray) -> np.ndarray:
        result = np.array(x)
        result.flat[places] += by
        return result

    def error(places: np.ndarray) -> float:
        own = steps.flat[places]
        found = change(moved(places, -own), moved(places, own)) / 2 - np.dot(gradient.flat[places], own)
        return float(np.nan_to_num(abs(found), nan=np.inf))

    def slopes(place: np.ndarray, by: np.ndarray) -> list[float]:
        return [change(x, moved(place, sign * by)) / (sign * by.item()) for sign in (-1, 1)]

    for _ in range(_MOST_KINKS):
        if not rest.size or error(rest) <= tolerance * usual * step * typical:
            return None
        place = rest
        while place.size > 1:
            place = max(np.array_split(place, 2), key=error)
        sides = [slopes(place, by) for by in (steps.flat[place], np.array([step * typical]))]
        claimed = gradient.flat[place].item()
        slack = tolerance * (usual + np.nan_to_num(abs(claimed), posinf=0))
        if np.isfinite(sides).all() and not any(min(own) - slack <= claimed <= max(own) + slack for own in sides):
            return WrongSlope(tuple(map(int, np.unravel_index(place.item(), x.shape))), float(np.mean(sides[0])))
        rest = rest[rest != place]
    return None
