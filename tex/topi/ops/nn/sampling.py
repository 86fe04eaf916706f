"""Reading an image at the points of a grid. The pixels and their weights are found once, for all channels."""

from __future__ import annotations

from functools import reduce
from operator import add
from typing import Any, NamedTuple

from tex.dtype import INT32
from tex.te.declare import compute
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import all, floor, if_then_else, isnan, nearbyint
from tex.tir.expr import Expr, Max, Min, binary, const
from tex.topi.ops.nn.resampling import Filter, weighed
from tex.topi.ops.operands import check_choice, check_rank, check_shape, clamp, real_type, unless_empty, working_type

_FILTERS = {"nearest": None, "bilinear": Filter(None, False), "bicubic": Filter(-0.75, False)}
_FARTHEST = 2.0**24  # of a coordinate, beyond which a float32 tells no places in the image apart
_MARGIN = 3  # pixels outside the image, from which no filter reaches it


class _Direction(NamedTuple):
    """One direction of an image, which goes on past its edges as `padding` says."""

    extent: Expr
    padding: str
    is_aligned: bool

    @property
    def period(self) -> Expr:
        """The pixels after which the image and its reflection repeat."""
        return binary(Max, 2 * (self.extent - self.is_aligned), 1)

    def position(self, coordinate: Expr) -> Expr:
        """Turn a coordinate into a position in pixels. One that is far away becomes a near one that reads the same."""
        x = clamp(if_then_else(isnan(coordinate), -1, coordinate), -_FARTHEST, _FARTHEST)
        extent, period = self.extent.astype(x.dtype), self.period.astype(x.dtype)
        x = (x + 1) / 2 * (extent - 1) if self.is_aligned else ((x + 1) * extent - 1) / 2
        if self.padding == "reflection":
            return clamp(x - nearbyint(x / period) * period, -period, period)
        return clamp(x, -_MARGIN, extent + _MARGIN)

    def pixel(self, place: Expr) -> Expr:
        """Find the pixel that a place repeats, or -1 if it is a zero."""
        if self.padding == "reflection":
            return binary(Min, place % self.period, (self.is_aligned - 1 - place) % self.period)
        if self.padding == "border":
            return clamp(place, 0, self.extent - 1)
        return if_then_else(place < self.extent, binary(Max, place, -1), -1)


def grid_sample(
    data: Tensor,
    grid: Tensor,
    method: str = "bilinear",
    layout: str = "NCHW",
    padding_mode: str = "zeros",
    align_corners: Any = True,
) -> Tensor:
    """Read an image at given points. Coordinates run from -1 to 1 across it, and NaN counts as -1.

    Args:
        data: the image.
        grid: [N, a coordinate for each direction, the result's directions...]. That along W comes first.
        method: "nearest", "bilinear" or "bicubic", in any number of directions.
        layout: "NCW", "NCHW" or "NCDHW".
        padding_mode: what lies outside the image: "zeros", its "border", or its "reflection".
        align_corners: whether -1 and 1 are the centres of the outermost pixels, rather than their outer edges.
    """
    check_choice("layout", layout, ["NCW", "NCHW", "NCDHW"])
    check_choice("method", method, _FILTERS)
    check_choice("padding_mode", padding_mode, ["zeros", "border", "reflection"])
    for x in data, grid:
        check_rank("grid_sample", x, f"[{', '.join(layout)}]")
    (batch, channels, *extents), points, kernel = data.shape, grid.shape[2:], _FILTERS[method]
    check_shape("grid_sample", grid, [batch, len(extents), *points])
    dtype, own = working_type("grid_sample", grid), data.dtype if kernel is None else real_type(data.dtype)
    taps = kernel.taps if kernel else 1

    def taps_along(d: int) -> tuple[Tensor, Tensor | None]:
        """Declare the pixel that each tap of each point reads in one direction, and its weight."""
        direction, shape = _Direction(extents[d], padding_mode, bool(align_corners)), [batch, taps, *points]
        x = compute(
            [batch, *points],
            lambda n, *p: direction.position(grid(n, len(extents) - 1 - d, *p).astype(dtype)),
            "T_position",
        )

        def pixel(n: Expr, tap: Expr, *p: Expr) -> Expr:
            near = floor(x(n, *p)).astype(INT32) + kernel.step(tap) if kernel else nearbyint(x(n, *p)).astype(INT32)
            return direction.pixel(near)

        def weight(n: Expr, tap: Expr, *p: Expr) -> Expr:
            assert kernel is not None
            return kernel.weight_at(x(n, *p) - floor(x(n, *p)), tap).astype(own)

        return compute(shape, pixel, "T_pixel"), compute(shape, weight, "T_weight") if kernel else None

    def element(n: Expr, c: Expr, *p: Expr) -> Expr:
        def mixed(*chosen: Expr) -> Expr:
            """Interpolate in the directions that follow those whose pixels are chosen."""
            if len(chosen) == len(extents):
                value = data(n, c, *(clamp(i, 0, extent - 1) for i, extent in zip(chosen, extents, strict=True)))
                is_inside = all(True, *(i >= 0 for i in chosen if padding_mode == "zeros"))
                return if_then_else(is_inside, value.astype(own), const(0, own))
            pixels, weights = tables[len(chosen)]
            samples = [mixed(*chosen, pixels(n, tap, *p)) for tap in range(taps)]
            return reduce(add, (weighed(x, weights(n, tap, *p)) if weights else x for tap, x in enumerate(samples)))

        return unless_empty(data, mixed()).astype(data.dtype)

    tables = [taps_along(d) for d in range(len(extents))]
    return compute([batch, channels, *points], element, "grid_sample", "grid_sample")
