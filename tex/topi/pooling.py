"""The maximum ("max") or the mean ("avg") of each window.

`padding` lists the margins before, and then those after. With `ceil_mode`, a last window may hang over the margin.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tex.dtype import FLOAT32, INT32
from tex.errors import ExpressionError
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.expr import ONE, ZERO, Expr, IntImm
from tex.tir.intrinsics import all, ceildiv, min_value, truncdiv
from tex.tir.reduction import max, min, sum
from tex.topi.blocked import spatial_dimensions
from tex.topi.margins import pad
from tex.topi.operands import check_choice, declare, per_direction
from tex.topi.tag import ELEMWISE
from tex.topi.windows import each_direction


class _Slide(NamedTuple):
    """How the window moves along one dimension. Positions count from the start of the margin."""

    extent: Expr
    taps: Expr
    stride: Expr
    dilation: Expr
    before: Expr
    after: Expr

    def room(self, overhang: Expr) -> Expr:
        return self.before + self.extent + self.after + overhang - (self.taps - 1) * self.dilation - 1

    def taps_counted(self, window: Expr, with_margins: bool) -> Any:
        start, end = window * self.stride, self.before + self.extent + (self.after if with_margins else ZERO)
        first = ZERO if with_margins else max(ceildiv(self.before - start, self.dilation), 0)
        return max(min(ceildiv(end - start, self.dilation), self.taps) - first, 1)


def _pooling(letters: str) -> Callable[..., Tensor]:
    rank = len(letters)

    def pool(
        data: Tensor,
        kernel: Any,
        stride: Any,
        dilation: Any,
        padding: Any,
        pool_type: str,
        ceil_mode: bool = False,
        layout: str = f"NC{letters}",
        count_include_pad: bool = True,
    ) -> Tensor:
        dimensions = spatial_dimensions(f"pool{rank}d", data, layout, letters)
        given = {"the kernel": kernel, "the stride": stride, "the dilation": dilation}
        sizes = [each_direction(value, what, rank) for what, value in given.items()]
        margins = per_direction(padding, "the padding", 0, tuple(sorted({1, rank, 2 * rank})))
        slides = {
            dimension: _Slide(data.shape[dimension], *(x[n] for x in (*sizes, margins, margins[rank:])))
            for n, dimension in enumerate(dimensions)
        }
        return _pool(data, slides, pool_type, ceil_mode, count_include_pad)

    return pool


pool1d, pool2d, pool3d = map(_pooling, ["W", "HW", "DHW"])


def global_pool(data: Tensor, pool_type: str, layout: str = "NCHW") -> Tensor:
    """One window over the whole image."""
    kernel = [data.shape[n] for n in spatial_dimensions("global_pool", data, layout, "HW")]
    return pool2d(data, kernel, 1, 1, 0, pool_type, layout=layout)


def _pool(data: Tensor, slides: dict[int, _Slide], how: str, ceil_mode: bool, counts_margins: bool) -> Tensor:
    check_choice("pool_type", how, ["max", "avg"])
    before: list[Expr] = [ZERO] * data.ndim
    shape, after = data.shape, before.copy()
    for n, slide in slides.items():
        overhang = slide.stride - 1 if ceil_mode else ZERO
        if isinstance(room := slide.room(overhang), IntImm) and room.value < 0:
            raise ExpressionError(f"the window is larger than {data.name} with its padding", kind="bad-shape")
        shape[n], before[n], after[n] = room // slide.stride + 1, slide.before, slide.after + overhang
    if any(margin is not ZERO for margin in before + after):
        data = pad(data, before, after, min_value(data.dtype) if how == "max" else 0, "pad_temp")
    taps = {n: reduce_axis((0, slide.taps), f"rv{n}") for n, slide in slides.items()}

    def tap(*indices: Expr) -> Expr:
        moved = {n: indices[n] * slide.stride + taps[n] * slide.dilation for n, slide in slides.items()}
        value = data(*(moved.get(n, index) for n, index in enumerate(indices)))
        return value if how == "max" else _widened(value)

    reducer = max if how == "max" else sum
    name = f"pool_{reducer.name}"
    pooled: Tensor = compute(shape, lambda *i: reducer(tap(*i), axis=list(taps.values())), name, name)

    def mean(*i: Expr) -> Expr:
        count = math.prod((slide.taps_counted(i[n], counts_margins) for n, slide in slides.items()), start=ONE)
        return truncdiv(pooled(*i), count).astype(data.dtype)

    return pooled if how == "max" else compute(shape, mean, "pool_avg", ELEMWISE)


class _Bins(NamedTuple):
    """A dimension, cut into windows that are as even as can be. Neighbours may share an element."""

    extent: Expr
    windows: Expr

    def start(self, window: Expr) -> Expr:
        return window * (self.extent // self.windows) if self.is_even else window * self.extent // self.windows

    def length(self, window: Expr) -> Expr:
        if self.is_even:
            return self.extent // self.windows
        return ceildiv((window + 1) * self.extent, self.windows) - self.start(window)

    @property
    def is_even(self) -> bool:
        return self.extent % self.windows is ZERO

    @property
    def longest(self) -> Expr:
        return self.extent // self.windows if self.is_even else ceildiv(self.extent + self.windows - 1, self.windows)


def _adaptive_pooling(letters: str) -> Callable[..., Tensor]:
    def adaptive_pool(data: Tensor, output_size: Any, pool_type: str, layout: str = f"NC{letters}") -> Tensor:
        """The windows are chosen so that the result has `output_size`."""
        dimensions = spatial_dimensions("adaptive_pool", data, layout, letters)
        check_choice("pool_type", pool_type, ["max", "avg"])
        counts = each_direction(output_size, "output_size", len(letters))
        bins = {n: _Bins(data.shape[n], count) for n, count in zip(dimensions, counts, strict=True)}
        taps = {n: reduce_axis((0, x.longest), f"rv{n}") for n, x in bins.items()}
        reducer = max if pool_type == "max" else sum

        def element(*i: Expr) -> Any:
            value = data(*(bins[n].start(index) + taps[n] if n in bins else index for n, index in enumerate(i)))
            inside = all(True, *(taps[n] < x.length(i[n]) for n, x in bins.items() if not x.is_even))
            return reducer(_widened(value) if reducer is sum else value, axis=list(taps.values()), where=inside)

        def mean(*i: Expr) -> Expr:
            count = math.prod((x.length(i[n]) for n, x in bins.items()), start=ONE)
            return truncdiv(pooled(*i), count).astype(data.dtype)

        shape = [bins[n].windows if n in bins else extent for n, extent in enumerate(data.shape)]
        pooled = declare(shape, element, f"adaptive_pool_{reducer.name}", f"adaptive_pool_{reducer.name}")
        return pooled if reducer is max else declare(shape, mean, "adaptive_pool_avg", ELEMWISE)

    return adaptive_pool


adaptive_pool1d, adaptive_pool, adaptive_pool3d = map(_adaptive_pooling, ["W", "HW", "DHW"])


def _widened(x: Expr) -> Expr:
    """A term of a mean, in a type of at least 32 bits, where the sum has room."""
    return x if x.dtype.bits >= 32 else x.astype(FLOAT32 if x.dtype.is_float else INT32)
