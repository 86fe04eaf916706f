"""The maximum ("max") or the mean ("avg") of each window.

`padding` lists the margins before, and then those after. With `ceil_mode`, a last window may hang over the margin.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tex.errors import ExpressionError, suggest
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.expr import ONE, ZERO, Expr, IntImm
from tex.tir.intrinsics import ceildiv, min_value, truncdiv
from tex.tir.reduction import max, min, sum
from tex.topi.margins import pad
from tex.topi.operands import check_rank, per_direction
from tex.topi.tag import ELEMWISE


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
        if not isinstance(layout, str) or sorted(layout) != sorted(f"NC{letters}"):
            raise ExpressionError(f"the layout must have the letters NC{letters}, not {layout!r}", kind="unknown-name")
        check_rank(f"pool{rank}d", data, f"[{', '.join(layout)}]")
        given = {"the kernel": kernel, "the stride": stride, "the dilation": dilation}
        sizes = [per_direction(value, what, 1, tuple(sorted({1, rank}))) for what, value in given.items()]
        margins = per_direction(padding, "the padding", 0, tuple(sorted({1, rank, 2 * rank})))
        slides = {
            dimension: _Slide(data.shape[dimension], *(x[n] for x in (*sizes, margins, margins[rank:])))
            for n, dimension in enumerate(map(layout.index, letters))
        }
        return _pool(data, slides, pool_type, ceil_mode, count_include_pad)

    return pool


pool1d, pool2d, pool3d = map(_pooling, ["W", "HW", "DHW"])


def global_pool(data: Tensor, pool_type: str, layout: str = "NCHW") -> Tensor:
    """One window over the whole image."""
    check_rank("global_pool", data, "[N, C, H, W]")
    kernel = [
        extent for letter in "HW" for name, extent in zip(str(layout), data.shape, strict=False) if name == letter
    ]
    return pool2d(data, kernel, 1, 1, 0, pool_type, layout=layout)


def _pool(data: Tensor, slides: dict[int, _Slide], how: str, ceil_mode: bool, counts_margins: bool) -> Tensor:
    if how not in ("max", "avg"):
        raise ExpressionError(f"unknown pool_type {how!r}", fix=suggest(how, ["max", "avg"]), kind="unknown-name")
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
        return data(*(moved.get(n, index) for n, index in enumerate(indices)))

    reducer = max if how == "max" else sum
    name = f"pool_{reducer.name}"
    pooled: Tensor = compute(shape, lambda *i: reducer(tap(*i), axis=list(taps.values())), name, name)

    def mean(*i: Expr) -> Expr:
        count = math.prod((slide.taps_counted(i[n], counts_margins) for n, slide in slides.items()), start=ONE)
        return truncdiv(pooled(*i), count).astype(data.dtype)

    return pooled if how == "max" else compute(shape, mean, "pool_avg", ELEMWISE)
