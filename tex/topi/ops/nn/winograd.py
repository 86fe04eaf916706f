"""Winograd's convolution F(m × m, 3 × 3), for tiles of m = 2 or 4.

`te/winograd.py` has the formulas. With α = m + 2, P tiles in the batch, C channels and F filters, the stages are:

    data_pad [N, H, W, C] ─► data_tiles ─► data_pack_half ─► data_pack [α, α, P, C] ─┐
    kernel_taps [3, 3, C, F] ─► kernel_pack_half ─► kernel_pack [α, α, C, F] ────────┴► bgemm [α, α, P, F]
    bgemm ─► inverse_half ─► inverse [m, m, P, F] ─► conv2d_winograd [N, F, H, W]

A transform is applied down the columns and then along the rows. Its stages choose a formula by one of their first two
indices, so unrolling those leaves straight-line arithmetic on vectors of channels.
"""

from __future__ import annotations

from typing import Any

from tex.dtype import DType
from tex.errors import ExpressionError
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.te.winograd import TILES_OF_TWO, Transform, Transforms, tiles_of_four
from tex.tir.api.intrinsics import all, ceildiv, choose, if_then_else
from tex.tir.api.reduction import sum
from tex.tir.expr import ONE, Expr, const
from tex.topi.ops.nn.convolution import check_channels
from tex.topi.ops.operands import (
    check_rank,
    check_shape,
    unravel_index,
    whole_number,
    without_rewritten_layouts,
    working_type,
)
from tex.topi.ops.windows import each_direction, paddings, window_counts
from tex.topi.tag import INJECTIVE

_TRANSFORMS = {2: TILES_OF_TWO, 4: tiles_of_four(1, 2)}


def _transforms(tile_size: Any) -> Transforms:
    if whole_number(tile_size, "tile_size") not in _TRANSFORMS:
        raise ExpressionError(
            f"Winograd's tiles are of size 2 or 4, not {tile_size}",
            fix="pass tile_size=2 or tile_size=4",
            kind="bad-shape",
        )
    return _TRANSFORMS[int(tile_size)]


def _transformed(x: Tensor, transform: Transform, name: str) -> Tensor:
    """Declare m x Mᵀ, over the first two of four dimensions."""
    old = range(int(x.shape[0]))
    new = len(transform(*(const(0, x.dtype) for _ in old)))

    def down(eps: Expr, nu: Expr, p: Expr, c: Expr) -> Expr:
        return choose(eps, transform(*(x[row, nu, p, c] for row in old)))

    def across(eps: Expr, nu: Expr, p: Expr, c: Expr) -> Expr:
        return choose(nu, transform(*(half[eps, column, p, c] for column in old)))

    half = compute((new, *x.shape[1:]), down, f"{name}_half", INJECTIVE)
    return compute((new, new, *x.shape[2:]), across, name, INJECTIVE)


def _check_kernel(operator: str, kernel: Tensor) -> None:
    check_rank(operator, kernel, "[filters, channels, 3, 3]")
    check_shape(operator, kernel, [*kernel.shape[:2], 3, 3], "use conv2d_nchw for filters of other sizes")


def conv2d_winograd_weight_transform(kernel: Tensor, tile_size: int) -> Tensor:
    """Transform filters for Winograd's convolution: G g Gᵀ, as [α, α, filters, channels].

    As in TVM, `conv2d_winograd_nchw` takes them with the last two dimensions swapped.

    Args:
        kernel: [filters, channels, 3, 3].
        tile_size: the side of a tile of the result, 2 or 4. Larger tiles multiply less and round more.
    """
    _check_kernel("conv2d_winograd_weight_transform", kernel)
    dtype = working_type("conv2d_winograd_weight_transform", kernel)
    taps = compute(
        (3, 3, *kernel.shape[:2]), lambda y, x, f, c: kernel[f, c, y, x].astype(dtype), "kernel_taps", INJECTIVE
    )
    return _transformed(taps, _transforms(tile_size).kernel, "transform_weight")


@without_rewritten_layouts
def conv2d_winograd_nchw(
    data: Tensor,
    weight: Tensor,
    strides: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    out_dtype: str | None = None,
    pre_computed: bool = False,
    *,
    tile_size: int = 4,
) -> Tensor:
    """Convolve floats with 3 × 3 filters by Winograd's algorithm.

    Args:
        data: [batch, channels, height, width].
        weight: [filters, channels, 3, 3].
        strides: must be 1.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: must be 1.
        out_dtype: the type of the result, by default that of `data`.
        pre_computed: whether `weight` is already transformed, as [α, α, channels, filters]. It then gives the tile
            size.
        tile_size: the side of a tile of the result, 2 or 4. Larger tiles multiply less and round more.
    """
    name = "conv2d_winograd_nchw"
    check_rank(name, data, "[batch, channels, height, width]")
    dtype = working_type(name, data)
    if any(
        x is not ONE for x in each_direction(strides, "the stride", 2) + each_direction(dilation, "the dilation", 2)
    ):
        raise ExpressionError(f"{name} needs a stride and a dilation of 1", fix="use conv2d_nchw", kind="bad-shape")
    if pre_computed:
        check_rank(name, weight, "[α, α, channels, filters]")
        check_shape(name, weight, [weight.shape[0], weight.shape[0], *weight.shape[2:]])
        kernel_pack, tile_size = weight, whole_number(weight.shape[0], "α") - 2
    else:
        _check_kernel(name, weight)
        shape = 3, 3, weight.shape[1], weight.shape[0]
        taps = compute(shape, lambda y, x, c, f: weight[f, c, y, x].astype(dtype), "kernel_taps", INJECTIVE)
        kernel_pack = _transformed(taps, _transforms(tile_size).kernel, "kernel_pack")
    m, transforms = tile_size, _transforms(tile_size)
    (batch, channels, height, width), filters = data.shape, kernel_pack.shape[3]
    check_channels(data, channels, weight, kernel_pack.shape[2])

    reach = [const(3)] * 2
    (top, left), (bottom, right) = paddings(padding, reach)
    rows, columns = window_counts(data, [top + height + bottom, left + width + right], reach, [1, 1])
    down, across = ceildiv(rows, m), ceildiv(columns, m)
    image = _channels_last(data, top, left, down * m + 2, across * m + 2, dtype)

    def patch(eps: Expr, nu: Expr, p: Expr, c: Expr) -> Expr:
        n, y, x = unravel_index(p, [batch, down, across])
        return image(n, y * m + eps, x * m + nu, c)

    patches = compute((m + 2, m + 2, batch * down * across, channels), patch, "data_tiles", INJECTIVE)
    data_pack = _transformed(patches, transforms.data, "data_pack")
    rc = reduce_axis((0, channels), "rc")
    products = compute(
        (*data_pack.shape[:3], filters),
        lambda eps, nu, p, f: sum(data_pack[eps, nu, p, rc] * kernel_pack[eps, nu, rc, f].astype(dtype), axis=rc),
        "bgemm",
    )
    tiles = _transformed(products, transforms.inverse, "inverse")

    def pixel(n: Expr, f: Expr, y: Expr, x: Expr) -> Expr:
        return tiles(y % m, x % m, (n * down + y // m) * across + x // m, f).astype(out_dtype or data.dtype)

    return compute((batch, filters, rows, columns), pixel, "conv2d_winograd", name)


def _channels_last(data: Tensor, top: Expr, left: Expr, rows: Expr, columns: Expr, dtype: DType) -> Tensor:
    """Copy `data` in NHWC, at (top, left) in an image of zeros that is whole tiles large."""
    batch, channels, height, width = data.shape

    def element(n: Expr, y: Expr, x: Expr, c: Expr) -> Expr:
        inside = all(y >= top, y < top + height, x >= left, x < left + width)
        return if_then_else(inside, data(n, c, y - top, x - left).astype(dtype), const(0, dtype))

    return compute((batch, rows, columns, channels), element, "data_pad", f"{INJECTIVE},pad")


@without_rewritten_layouts
def conv2d_winograd_nchw_without_weight_transform(
    data: Tensor, weight: Tensor, strides: Any, padding: Any, dilation: Any = 1, out_dtype: str | None = None
) -> Tensor:
    """Convolve by Winograd's algorithm, with filters that are already transformed.

    Args:
        data: [batch, channels, height, width].
        weight: [α, α, channels, filters].
        strides: must be 1.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: must be 1.
        out_dtype: the type of the result, by default that of `data`.
    """
    return conv2d_winograd_nchw(data, weight, strides, padding, dilation, out_dtype, pre_computed=True)
