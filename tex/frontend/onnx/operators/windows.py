"""Convolutions and pools, on images of shape [batch, channels, *directions]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tex.dtype import INT64
from tex.frontend.onnx.operators.signatures import Ints, Translator, Window
from tex.frontend.onnx.sizes import Size, larger, size, smaller
from tex.frontend.onnx.values import fixed, in_single_precision, map_elements, require, shape_of, unsupported
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.api import reduction
from tex.tir.api.intrinsics import all, if_then_else, isnan, max_value
from tex.tir.expr import Expr, convert
from tex.topi.ops.elementwise import raised
from tex.topi.ops.linear import bias_add
from tex.topi.ops.nn import convolution
from tex.topi.ops.nn.pooling import Slide, reduce_windows, window_means
from tex.topi.ops.nn.transposed import TransposedAxis, transposed_convolution
from tex.topi.ops.operands import check_choice, ravel_index, unravel_index


class _Slide(NamedTuple):
    """How a window moves along one direction of an image."""

    extent: Size
    taps: int
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def with_padding(self, total: Size, auto_pad: str) -> _Slide:
        """Divide the padding. If it is odd, "SAME_UPPER" puts more at the end, and the others more at the start."""
        less, more = size(larger(total, 0) // 2), size((larger(total, 0) + 1) // 2)
        before, after = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
        return self._replace(before=before, after=after)

    def overhang(self) -> Size:
        """How far past the padding `ceil_mode` takes a last window. That must start before the end of the image."""
        room = self.before + self.extent + self.after - self.reach
        more = -room % self.stride
        starts_inside = smaller(larger(self.reach - self.after - more, 0), 1)
        return size(more * starts_inside)


def _slides(x: Tensor, window: Window) -> list[_Slide]:
    check_choice("auto_pad", window.auto_pad, ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    rank = x.ndim - 2
    if not 1 <= rank <= 3:
        raise unsupported(f"its image has {max(rank, 0)} directions, where tex has one, two or three")
    kernel, strides, dilations = window.kernel_shape, window.strides or [1] * rank, window.dilations or [1] * rank
    pads = window.pads if window.pads and window.auto_pad == "NOTSET" else [0] * 2 * rank
    fits = len(kernel) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank
    require(fits, f"its kernel, strides, dilations and pads do not all have {rank} direction(s)")
    require(min(*kernel, *strides, *dilations) > 0, "its kernel, strides and dilations must be positive")
    return list(map(_Slide, shape_of(x)[2:], kernel, strides, dilations, pads[:rank], pads[rank:]))


def _padded_slides(x: Tensor, window: Window) -> list[_Slide]:
    """Pad for "SAME_UPPER" or "SAME_LOWER", with which there is a window for every `stride` pixels."""
    slides = _slides(x, window)
    if not window.auto_pad.startswith("SAME"):
        return slides
    return [s.with_padding(s.reach - 1 - (s.extent - 1) % s.stride, window.auto_pad) for s in slides]


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else bias_add("a convolution", x, bias, 1, x.dtype)


def _with_kernel(window: Window, weights: Tensor) -> Window:
    kernel, stated = fixed(weights.shape[2:], "the shape of its kernel"), window.kernel_shape
    require(list(stated or kernel) == kernel, f"weights of shape {weights.shape} have no {stated} kernel")
    return window._replace(kernel_shape=kernel)


def slides_of(x: Tensor, weights: Tensor, window: Window) -> list[_Slide]:
    return _padded_slides(x, _with_kernel(window, weights))


def conv(x: Tensor, weights: Tensor, bias: Tensor | None = None, *, window: Window, group: int = 1) -> Tensor:
    slides = slides_of(x, weights, window)
    _, _, strides, dilations, before, after = zip(*slides, strict=True)
    layout = "NC" + "DHW"[-len(slides) :]
    return with_bias(convolution.conv(x, weights, strides, before + after, dilations, group, layout), bias)


def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    window: Window,
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
) -> Tensor:
    slides, auto_pad = _slides(x, _with_kernel(window, weights)), window.auto_pad
    extras = output_padding or [0] * len(slides)
    whole = [(s.extent - 1) * s.stride + s.reach + more for s, more in zip(slides, extras, strict=True)]
    if output_shape or auto_pad.startswith("SAME"):
        sizes: list[Size] = list(output_shape[-len(slides) :]) or [s.extent * s.stride for s in slides]
        slides = [s.with_padding(n - own, auto_pad) for s, n, own in zip(slides, whole, sizes, strict=True)]
    else:
        sizes = [n - s.before - s.after for s, n in zip(slides, whole, strict=True)]
    numbers = [(s.stride, s.dilation, s.before, size(n)) for s, n in zip(slides, sizes, strict=True)]
    axes = [TransposedAxis(*map(convert, own)) for own in numbers]
    return with_bias(transposed_convolution(x, weights, axes, group), bias)


def _in_topi(slides: Sequence[_Slide], ceil_mode: int) -> dict[int, Slide]:
    for s in slides:
        require(smaller(s.before, s.after) >= 0, "its pads must not be negative")
    return {n: Slide(*map(convert, (*s, s.overhang() if ceil_mode else 0))) for n, s in enumerate(slides, 2)}


def max_pool(x: Tensor, *, window: Window, storage_order: int = 0, outputs: int) -> list[Tensor]:
    slides = _padded_slides(x, window)
    peaks = reduce_windows(reduction.max, x, _in_topi(slides, window.ceil_mode))
    return [peaks] if outputs == 1 else [peaks, _positions(x, slides, peaks, bool(storage_order))]


def _positions(x: Tensor, slides: Sequence[_Slide], peaks: Tensor, by_columns: bool) -> Tensor:
    """Find where in the flattened image each window first has its peak."""
    taps = [reduce_axis((0, s.taps), f"r{n}") for n, s in enumerate(slides)]

    def first(n: Expr, c: Expr, *i: Expr) -> Any:
        pixel = [y * s.stride + t * s.dilation - s.before for y, t, s in zip(i, taps, slides, strict=True)]
        inside = all(*(all(y >= 0, y < s.extent) for y, s in zip(pixel, slides, strict=True)))
        is_peak = x(n, c, *pixel).equal(peaks(n, c, *i)) | isnan(x(n, c, *pixel))
        place = ravel_index([n.astype(INT64), c, *pixel], x.shape)
        return reduction.min(if_then_else(all(inside, is_peak), place.astype(INT64), max_value(INT64)), axis=taps)

    def in_columns(place: Expr) -> Expr:
        n, c, *pixel = unravel_index(place, x.shape)
        return ravel_index([n, c, *pixel[::-1]], [*x.shape[:2], *x.shape[:1:-1]])

    places = compute(peaks.shape, first, "T_pool_positions")
    return map_elements("by_columns", in_columns, places) if by_columns else places


def average_pool(x: Tensor, *, window: Window, count_include_pad: int = 0) -> Tensor:
    """Average each window. As in PyTorch, `count_include_pad` counts nothing that a last one has beyond the padding."""
    slides = _padded_slides(x, window)
    if count_include_pad and window.ceil_mode and any(s.dilation > 1 and s.overhang() != 0 for s in slides):
        why = "ONNX's evaluator counts the taps out there, ONNX Runtime does not, and PyTorch has no such pool"
        raise unsupported("a dilated window hangs over padding that count_include_pad counts", why=why)
    return window_means(x, _in_topi(slides, window.ceil_mode), bool(count_include_pad))


def lp_pool(x: Tensor, *, window: Window, p: int = 2) -> Tensor:
    totals = reduce_windows(
        reduction.sum, x, _in_topi(_padded_slides(x, window), window.ceil_mode), lambda y: raised(abs(y), p)
    )
    return map_elements("root", lambda y: raised(y, 1 / p), totals)


OPERATORS: dict[str, Translator] = {
    "AveragePool": average_pool,
    "ConvTranspose": in_single_precision(conv_transpose),
    "LpPool": in_single_precision(lp_pool),
    "MaxPool": max_pool,
}
