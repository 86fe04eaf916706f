"""Convolutions and pools, on images of shape [batch, channels, *directions]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tex.dtype import INT64
from tex.frontend.onnx.operators.reductions import largest, mean, norm
from tex.frontend.onnx.operators.signatures import Ints, Translator
from tex.frontend.onnx.values import in_single_precision, map_elements, require, shape_of, unsupported
from tex.te.declare import reduce_axis
from tex.te.tensor import Tensor
from tex.tir import reduction
from tex.tir.expr import Expr, const
from tex.tir.intrinsics import all, if_then_else, isnan, max_value
from tex.topi import convolution, pooling
from tex.topi.margins import dilate, pad, with_margins
from tex.topi.operands import check_choice, check_shape, declare, ravel_index
from tex.topi.tag import BROADCAST, INJECTIVE

_AUTO_PADS = "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"


class _Slide(NamedTuple):
    """How a window moves along one direction of an image."""

    extent: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def with_padding(self, total: int, auto_pad: str) -> _Slide:
        """An odd margin has more at the end for "SAME_UPPER", and otherwise more at the start."""
        less, more = max(total, 0) // 2, (max(total, 0) + 1) // 2
        before, after = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
        return self._replace(before=before, after=after)

    def overhang(self) -> int:
        """How far past the margin `ceil_mode` takes a last window. That must start before the end of the image."""
        room = self.before + self.extent + self.after - self.reach
        more = -room % self.stride
        return more if room + more < self.before + self.extent else 0


def _slides(x: Tensor, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str) -> list[_Slide]:
    check_choice("auto_pad", auto_pad, _AUTO_PADS)
    rank = x.ndim - 2
    if not 1 <= rank <= 3:
        raise unsupported(f"its image has {max(rank, 0)} directions, where tex has one, two or three")
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    fits = len(kernel) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank
    require(fits, f"its kernel, strides, dilations and pads do not all have {rank} direction(s)")
    require(min(*kernel, *strides, *dilations) > 0, "its kernel, strides and dilations must be positive")
    return list(map(_Slide, shape_of(x)[2:], kernel, strides, dilations, pads[:rank], pads[rank:]))


def _padded(slides: list[_Slide], auto_pad: str) -> list[_Slide]:
    """With "SAME_UPPER" or "SAME_LOWER", there is a window for every `stride` pixels."""
    if not auto_pad.startswith("SAME"):
        return slides
    return [x.with_padding(x.reach - 1 - (x.extent - 1) % x.stride, auto_pad) for x in slides]


def _with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return x
    check_shape("a convolution", bias, [x.shape[1]])
    return declare(x.shape, lambda *i: x(*i) + bias(i[1]), "T_bias_add", BROADCAST)


def _kernel(weights: Tensor, kernel_shape: Ints) -> Ints:
    kernel = shape_of(weights)[2:]
    require(list(kernel_shape or kernel) == kernel, f"weights of shape {weights.shape} have no {kernel_shape} kernel")
    return kernel


def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    slides = _padded(_slides(x, _kernel(weights, kernel_shape), strides, dilations, pads, auto_pad), auto_pad)
    _, _, strides, dilations, before, after = zip(*slides, strict=True)
    layout = "NC" + "DHW"[-len(slides) :]
    return _with_bias(convolution.conv(x, weights, strides, before + after, dilations, group, layout), bias)


def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    slides = _slides(x, _kernel(weights, kernel_shape), strides, dilations, pads, auto_pad)
    extras = output_padding or [0] * len(slides)
    whole = [(s.extent - 1) * s.stride + s.reach + more for s, more in zip(slides, extras, strict=True)]
    if output_shape or auto_pad.startswith("SAME"):
        sizes = list(output_shape[-len(slides) :]) or [s.extent * s.stride for s in slides]
        slides = [s.with_padding(n - size, auto_pad) for s, n, size in zip(slides, whole, sizes, strict=True)]
    else:
        sizes = [n - s.before - s.after for s, n in zip(slides, whole, strict=True)]
    channels = shape_of(x)[1]
    fits = group > 0 and channels == shape_of(weights)[0] and channels % group == 0
    require(fits, f"weights of shape {weights.shape} do not fit {x.shape} in {group} group(s)")
    return _with_bias(_by_phases(x, weights, group, slides, sizes), bias)


def _by_phases(x: Tensor, weights: Tensor, groups: int, slides: Sequence[_Slide], sizes: Ints) -> Tensor:
    """A transposed convolution that multiplies none of the zeros between the pixels of a dilated image.

    Pixel q × stride + r of the uncropped result is the sum over t of x[q - t] × weights[r + t × stride]. So each
    phase r is an ordinary convolution with a part of the filter, and the result interleaves them.
    """
    rank, strides = len(slides), [s.stride for s in slides]
    counts = [-(-s.reach // s.stride) for s in slides]  # of taps in a phase
    steps = [(s.before % s.stride + size - 1) // s.stride + 1 for s, size in zip(slides, sizes, strict=True)]
    before = [count - 1 - s.before // s.stride for s, count in zip(slides, counts, strict=True)]
    after = [n + count - 1 - low - s.extent for s, n, count, low in zip(slides, steps, counts, before, strict=True)]
    image = with_margins(x, [*map(const, [0, 0, *before])], [*map(const, [0, 0, *after])], 0, "pad_temp")
    rest = [-s.reach % s.stride for s in slides]
    spread = pad(dilate(weights, [1, 1, *(s.dilation for s in slides)]), [0] * x.ndim, [0, 0, *rest])
    channels, filters = shape_of(x)[1] // groups, shape_of(weights)[1]  # in each group
    rc, taps = reduce_axis((0, channels), "rc"), [reduce_axis((0, count), f"r{n}") for n, count in enumerate(counts)]

    def phase(n: Expr, f: Expr, *i: Expr) -> Any:
        channel, own = (rc, f) if groups == 1 else (f // filters * channels + rc, f % filters)
        pixel = (q + t for q, t in zip(i[rank:], taps, strict=True))
        tap = (r + (count - 1 - t) * s for r, t, count, s in zip(i[:rank], taps, counts, strides, strict=True))
        return reduction.sum(image(n, channel, *pixel) * spread(channel, own, *tap), axis=[rc, *taps])

    def interleaved(n: Expr, f: Expr, *i: Expr) -> Expr:
        places = [(index + s.before % s.stride, s.stride) for index, s in zip(i, slides, strict=True)]
        return phases(n, f, *(y % stride for y, stride in places), *(y // stride for y, stride in places))

    phases = declare([x.shape[0], filters * groups, *strides, *steps], phase, "T_conv_transpose_phases")
    return declare([x.shape[0], filters * groups, *sizes], interleaved, "T_conv_transpose", INJECTIVE)


def _pool(x: Tensor, slides: Sequence[_Slide], how: str, ceil_mode: int, counts_all: bool = False) -> Tensor:
    """A mean counts only the pixels of `x`, unless it `counts_all` the taps."""
    _, kernel, strides, dilations, before, _ = zip(*slides, strict=True)
    after = [s.after + s.overhang() * bool(ceil_mode) for s in slides]
    pool = [pooling.pool1d, pooling.pool2d, pooling.pool3d][len(slides) - 1]
    return pool(x, kernel, strides, dilations, [*before, *after], how, count_include_pad=counts_all)


def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    outputs: int,
) -> list[Tensor]:
    slides = _padded(_slides(x, kernel_shape, strides, dilations, pads, auto_pad), auto_pad)
    peaks = _pool(x, slides, "max", ceil_mode)
    return [peaks] if outputs == 1 else [peaks, _positions(x, slides, peaks, bool(storage_order))]


def _positions(x: Tensor, slides: Sequence[_Slide], peaks: Tensor, by_columns: bool) -> Tensor:
    """Where in the flattened image each window first has its peak."""
    taps = [reduce_axis((0, s.taps), f"r{n}") for n, s in enumerate(slides)]
    order = slice(None, None, -1 if by_columns else 1)

    def position(n: Expr, c: Expr, *i: Expr) -> Any:
        pixel = [y * s.stride + t * s.dilation - s.before for y, t, s in zip(i, taps, slides, strict=True)]
        inside = all(*(all(y >= 0, y < s.extent) for y, s in zip(pixel, slides, strict=True)))
        is_peak = x(n, c, *pixel).equal(peaks(n, c, *i)) | isnan(x(n, c, *pixel))
        place = ravel_index([n.astype(INT64), c, *pixel[order]], [*x.shape[:2], *x.shape[2:][order]])
        return reduction.min(if_then_else(all(inside, is_peak), place.astype(INT64), max_value(INT64)), axis=taps)

    return declare(peaks.shape, position, "T_pool_positions")


def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """`count_include_pad` counts the margins but, as in PyTorch, not what a last window has beyond them."""
    slides = _padded(_slides(x, kernel_shape, strides, dilations, pads, auto_pad), auto_pad)
    if not count_include_pad or not ceil_mode:
        return _pool(x, slides, "avg", ceil_mode, bool(count_include_pad))
    if any(s.overhang() and s.dilation > 1 for s in slides):
        why = "ONNX's evaluator counts the taps out there, ONNX Runtime does not, and PyTorch has no such pool"
        raise unsupported("a dilated window hangs over margins that count_include_pad counts", why=why)
    x = pad(x, [0, 0, *(s.before for s in slides)], [0, 0, *(s.after for s in slides)])
    return _pool(x, [s._replace(before=0, after=s.overhang()) for s in slides], "avg", 0)


def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    slides = _padded(_slides(x, kernel_shape, strides, dilations, pads, auto_pad), auto_pad)
    means = _pool(map_elements("power", lambda y: abs(y) ** p, x), slides, "avg", ceil_mode, counts_all=True)
    return map_elements("root", lambda y: (y * math.prod(kernel_shape)) ** (1 / p), means)


_SUMMING: dict[str, Translator] = {
    "AveragePool": average_pool,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "GlobalAveragePool": lambda x: mean(x, range(2, x.ndim), True),
    "GlobalLpPool": lambda x, *, p=2: norm(x, range(2, x.ndim), True, p),
    "LpPool": lp_pool,
}

OPERATORS = {name: in_single_precision(translator) for name, translator in _SUMMING.items()}
OPERATORS |= {"GlobalMaxPool": lambda x: largest(x, range(2, x.ndim), True), "MaxPool": max_pool}
