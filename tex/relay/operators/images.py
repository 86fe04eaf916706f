"""Operators that resize an image, or pad it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tex.errors import ExpressionError
from tex.relay.operator import Operator, from_topi, operator
from tex.te.tensor import Tensor
from tex.topi.ops import movement, padding
from tex.topi.ops.nn import resampling
from tex.topi.ops.operands import check_choice, several


def _resizing(directions: str, resize: Callable[..., Tensor]) -> Operator:
    def rule(
        data: Tensor,
        size: Any,
        roi: Any = None,
        layout: str = f"NC{directions}",
        method: str = "linear",
        coordinate_transformation_mode: str = "half_pixel",
        rounding_method: str = "",
        cubic_alpha: float = -0.5,
        cubic_exclude: int = 0,
        extrapolation_value: float = 0.0,
        out_dtype: str | None = None,
    ) -> Tensor:
        sampling = method, coordinate_transformation_mode, rounding_method, cubic_alpha, cubic_exclude
        return resize(data, roi, size, layout, *sampling, extrapolation_value, out_dtype)

    return operator(f"image.resize{len(directions)}d")(rule)


_resizing("W", resampling.resize1d)
_resizing("HW", resampling.resize2d)
_resizing("DHW", resampling.resize3d)
from_topi("image.resize", resampling.resize)


@operator("nn.upsampling")
def upsampling(
    data: Tensor,
    scale_h: float = 1,
    scale_w: float = 1,
    layout: str = "NCHW",
    method: str = "nearest_neighbor",
    align_corners: bool = False,
) -> Tensor:
    return resampling.upsampling(data, scale_h, scale_w, layout, method, align_corners)


@operator("nn.upsampling3d")
def upsampling3d(
    data: Tensor,
    scale_d: float = 1,
    scale_h: float = 1,
    scale_w: float = 1,
    layout: str = "NCDHW",
    method: str = "nearest_neighbor",
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    return resampling.upsampling3d(data, scale_d, scale_h, scale_w, layout, method, coordinate_transformation_mode)


def _sides(data: Tensor, pad_width: Any) -> tuple[list[int], list[int]]:
    pairs = [several(x) for x in several(pad_width)]
    if list(map(len, pairs)) != [2] * data.ndim:
        raise ExpressionError(
            f"pad_width must be {data.ndim} pairs of (before, after), not {pad_width}",
            fix="give (0, 0) for each dimension that gets no padding",
            kind="bad-shape",
        )
    return [before for before, _ in pairs], [after for _, after in pairs]


@operator("nn.pad")
def pad(data: Tensor, pad_width: Any, pad_value: Any = 0, pad_mode: str = "constant") -> Tensor:
    check_choice("pad_mode", pad_mode, ["constant", "edge", "reflect"])
    before, after = _sides(data, pad_width)
    if pad_mode == "reflect":
        return padding.mirror_pad(data, before, after, "REFLECT")
    if pad_mode == "edge":
        return padding.repeat_pad(data, before, after, "edge")
    return padding.pad(data, before, after, pad_value)


@operator("nn.mirror_pad")
def mirror_pad(data: Tensor, pad_width: Any, mode: str = "SYMMETRIC") -> Tensor:
    return padding.mirror_pad(data, *_sides(data, pad_width), mode)


@operator("nn.dilate")
def dilate(data: Tensor, strides: Any, dilation_value: float = 0.0) -> Tensor:
    return padding.dilate(data, strides, dilation_value)


from_topi("nn.depth_to_space", movement.depth_to_space)
from_topi("nn.space_to_depth", movement.space_to_depth)
