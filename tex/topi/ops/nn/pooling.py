"""The maximum ("max") or the mean ("avg") of each window."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from tex.te.autodiff.backward import gradient
from tex.te.declare import compute, reduce_axis
from tex.te.declared_by import adapts_to_sizes
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import all, ceildiv
from tex.tir.api.reduction import Reducer, max, min, sum
from tex.tir.expr import ONE, ZERO, Expr, IntImm
from tex.topi.ops.nn.blocked import spatial_dimensions
from tex.topi.ops.operands import check_choice, check_not_negative, check_shape, clamp, per_direction, simplified
from tex.topi.ops.padding import pad_or_crop
from tex.topi.ops.statistics import averages
from tex.topi.ops.windows import each_direction
from tex.topi.tag import ELEMWISE


class Slide(NamedTuple):
    """How the window moves along one dimension. Positions count from the start of the padding."""

    extent: Expr
    taps: Expr
    stride: Expr
    dilation: Expr
    before: Expr
    after: Expr
    overhang: Expr  # how far past the padding a last window may go

    @property
    def room(self) -> Expr:
        return self.before + self.extent + self.after + self.overhang - (self.taps - 1) * self.dilation - 1

    @property
    def windows(self) -> Expr:
        return simplified(self.room // self.stride + 1)

    def taps_counted(self, window: Expr, counts_padding: bool) -> Any:
        start, end = window * self.stride, self.before + self.extent + (self.after if counts_padding else ZERO)
        first = ZERO if counts_padding else max(ceildiv(self.before - start, self.dilation), 0)
        return max(min(ceildiv(end - start, self.dilation), self.taps) - first, 1)

    def trimmed(self) -> Slide:
        """Drop the taps that meet the image in no window. The padding is then all that the others reach."""
        whole = self._replace(after=self.after + self.overhang, overhang=ZERO)
        if {type(x) for x in self} != {IntImm}:
            return whole
        last_start = (self.windows - 1) * self.stride
        end = clamp(ceildiv(self.before + self.extent, self.dilation), 1, self.taps)
        first = clamp(ceildiv(self.before - last_start, self.dilation), 0, end - 1)
        if end - first is self.taps:
            return whole
        after = last_start + (end - 1) * self.dilation + 1 - self.before - self.extent
        return whole._replace(taps=end - first, before=self.before - first * self.dilation, after=after)


def _pooling(letters: str) -> Callable[..., Tensor]:
    rank = len(letters)

    @adapts_to_sizes
    def pool(
        data: Tensor,
        kernel: Any,
        stride: Any,
        dilation: Any = 1,
        padding: Any = 0,
        pool_type: str = "",
        ceil_mode: bool = False,
        layout: str = f"NC{letters}",
        count_include_pad: bool = True,
    ) -> Tensor:
        """Take the maximum or the mean of each window that slides over an image.

        Args:
            data: the image.
            kernel: the window's extent: a number, or one for each direction.
            stride: the step between two windows, likewise.
            dilation: the step between two elements of a window, likewise.
            padding: a number, one for each direction, or the widths before and then those after.
            pool_type: "max" or "avg".
            ceil_mode: whether a last window may hang over the padding.
            layout: a letter for each dimension of the image, such as "NCHW" or "NCHW16c".
            count_include_pad: whether a mean counts the padding.
        """
        dimensions = spatial_dimensions(f"pool{rank}d", data, layout, letters)
        given = {"the kernel": kernel, "the stride": stride, "the dilation": dilation}
        sizes = [each_direction(value, what, rank) for what, value in given.items()]
        widths = per_direction(padding, "the padding", 0, tuple(sorted({1, rank, 2 * rank})))
        overhangs = [step - 1 if ceil_mode else ZERO for step in sizes[1]]
        slides = {
            dimension: Slide(data.shape[dimension], *(x[n] for x in (*sizes, widths, widths[rank:], overhangs)))
            for n, dimension in enumerate(dimensions)
        }
        check_choice("pool_type", pool_type, ["max", "avg"])
        return (
            reduce_windows(max, data, slides) if pool_type == "max" else window_means(data, slides, count_include_pad)
        )

    return pool


pool1d, pool2d, pool3d = map(_pooling, ["W", "HW", "DHW"])


def pool(
    data: Tensor,
    kernel: Any,
    stride: Any,
    padding: Any,
    pool_type: str,
    ceil_mode: bool = False,
    layout: str = "NCHW",
    count_include_pad: bool = True,
) -> Tensor:
    """Pool in two directions, with the parameters of TVM's earlier versions.

    Args:
        data: the image.
        kernel: the window's extent: a number, or one for each direction.
        stride: the step between two windows, likewise.
        padding: a number, one for each direction, or the widths before and then those after.
        pool_type: "max" or "avg".
        ceil_mode: whether a last window may hang over the padding.
        layout: a letter for each dimension of the image, such as "NCHW" or "NCHW16c".
        count_include_pad: whether a mean counts the padding.
    """
    return pool2d(data, kernel, stride, 1, padding, pool_type, ceil_mode, layout, count_include_pad)


def pool_grad(
    grads: Tensor,
    data: Tensor,
    kernel: Any,
    stride: Any,
    padding: Any,
    pool_type: str,
    ceil_mode: bool = False,
    count_include_pad: Any = True,
    layout: Any = "NCHW",
) -> Tensor:
    """Compute the gradient of `pool2d` with respect to its image. Of equal maxima, the first gets it all.

    Args:
        grads: the gradient of the pool's result.
        data: the image.
        kernel: the window's extent: a number, or one for each direction.
        stride: the step between two windows, likewise.
        padding: a number, one for each direction, or the widths before and then those after.
        pool_type: "max" or "avg".
        ceil_mode: whether a last window may hang over the padding.
        count_include_pad: whether a mean counts the padding.
        layout: a letter for each dimension of the image. It may come before `count_include_pad`, as it once did.
    """
    if isinstance(count_include_pad, str):
        layout, count_include_pad = count_include_pad, isinstance(layout, str) or layout
    pooled = pool(data, kernel, stride, padding, pool_type, ceil_mode, layout, count_include_pad)
    check_shape("pool_grad", grads, pooled.shape, "give it the shape of the pool's result")
    return gradient(pooled, data, grads)[0]


def global_pool(data: Tensor, pool_type: str, layout: str = "NCHW") -> Tensor:
    """Take the maximum or the mean of each channel's whole image.

    Args:
        data: the image.
        pool_type: "max" or "avg".
        layout: a letter for each dimension of the image, such as "NCHW" or "NCHW16c".
    """
    kernel = [data.shape[n] for n in spatial_dimensions("global_pool", data, layout, "HW")]
    return pool2d(data, kernel, 1, 1, 0, pool_type, layout=layout)


def reduce_windows(
    reducer: Reducer, data: Tensor, slides: Mapping[int, Slide], term: Callable[[Expr], Expr] = operator.pos
) -> Tensor:
    """Reduce `term` of each element over each window. The padding holds the reducer's identity."""
    before: list[Expr] = [ZERO] * data.ndim
    shape, after, trimmed = data.shape, before.copy(), {n: slide.trimmed() for n, slide in slides.items()}
    for n, slide in slides.items():
        check_not_negative(slide.room, f"the window is larger than {data.name} with its padding")
        shape[n], before[n], after[n] = slide.windows, trimmed[n].before, trimmed[n].after
    if any(width is not ZERO for x in slides.values() for width in (x.before, x.after, x.overhang)):
        data = pad_or_crop(data, before, after, reducer.fidentity(data.dtype), "pad_temp")
    axes = {n: reduce_axis((0, slide.taps), f"rv{n}") for n, slide in trimmed.items()}

    def element(*i: Expr) -> Expr:
        moved = {n: i[n] * slide.stride + axes[n] * slide.dilation for n, slide in slides.items()}
        return reducer(term(data(*(moved.get(n, index) for n, index in enumerate(i)))), axis=list(axes.values()))

    return compute(shape, element, f"pool_{reducer.name}", f"pool_{reducer.name}")


def window_means(data: Tensor, slides: Mapping[int, Slide], counts_padding: bool) -> Tensor:
    """Declare the mean of each window. What hangs over the padding is never counted."""
    most = math.prod((slide.taps for slide in slides.values()), start=ONE)
    average = averages(partial(reduce_windows, sum, data, slides), data.dtype, most)

    def mean(*i: Expr) -> Expr:
        count = math.prod((slide.taps_counted(i[n], counts_padding) for n, slide in slides.items()), start=ONE)
        return average(i, count).astype(data.dtype)

    shape = [slides[n].windows if n in slides else x for n, x in enumerate(data.shape)]
    return compute(shape, mean, "pool_avg", ELEMWISE)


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
    @adapts_to_sizes
    def adaptive_pool(data: Tensor, output_size: Any, pool_type: str, layout: str = f"NC{letters}") -> Tensor:
        """Take the maximum or the mean of windows that are chosen to give the result a size.

        Args:
            data: the image.
            output_size: that size: a number, or one for each direction.
            pool_type: "max" or "avg".
            layout: a letter for each dimension of the image, such as "NCHW" or "NCHW16c".
        """
        dimensions = spatial_dimensions("adaptive_pool", data, layout, letters)
        check_choice("pool_type", pool_type, ["max", "avg"])
        counts = each_direction(output_size, "output_size", len(letters))
        bins = {n: _Bins(data.shape[n], count) for n, count in zip(dimensions, counts, strict=True)}
        axes = {n: reduce_axis((0, x.longest), f"rv{n}") for n, x in bins.items()}
        shape = [bins[n].windows if n in bins else extent for n, extent in enumerate(data.shape)]

        def reduced(reducer: Reducer, term: Callable[[Expr], Expr]) -> Tensor:
            def element(*i: Expr) -> Expr:
                value = data(*(bins[n].start(index) + axes[n] if n in bins else index for n, index in enumerate(i)))
                inside = all(True, *(axes[n] < x.length(i[n]) for n, x in bins.items() if not x.is_even))
                return reducer(term(value), axis=list(axes.values()), where=inside)

            return compute(shape, element, f"adaptive_pool_{reducer.name}", f"adaptive_pool_{reducer.name}")

        def mean(*i: Expr) -> Expr:
            return average(i, math.prod((x.length(i[n]) for n, x in bins.items()), start=ONE)).astype(data.dtype)

        if pool_type == "max":
            return reduced(max, operator.pos)
        average = averages(partial(reduced, sum), data.dtype, math.prod((x.longest for x in bins.values()), start=ONE))
        return compute(shape, mean, "adaptive_pool_avg", ELEMWISE)

    return adaptive_pool


adaptive_pool1d, adaptive_pool, adaptive_pool3d = map(_adaptive_pooling, ["W", "HW", "DHW"])
