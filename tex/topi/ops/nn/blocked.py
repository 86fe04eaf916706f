"""Blocked layouts, in which a vector's worth of channels lies together, and the operators that work in them.

In a layout such as "NCHW16c", a capital is a dimension, and "16c" is blocks of 16 of C, which then counts the blocks.
"""

from __future__ import annotations

import re
from typing import Any

from tex.dtype import DType, as_dtype
from tex.errors import ExpressionError
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.api.intrinsics import all, ceildiv, if_then_else
from tex.tir.api.reduction import sum
from tex.tir.expr import ZERO, Expr, const
from tex.topi.ops.linear import check_depths, times, with_bias
from tex.topi.ops.nn.convolution import check_channels
from tex.topi.ops.operands import check_layout, check_rank, check_shape, check_tensor, share, whole_number
from tex.topi.ops.windows import FilterWindows, IndexByLetter
from tex.topi.tag import INJECTIVE

_PANEL = 16  # outputs in a panel of `dense_pack`: the widest vector of float32


def parse_layout(layout: Any) -> tuple[str, dict[str, int]]:
    """Read the letter of each dimension, and the size of the blocks of each capital that has them."""
    if isinstance(layout, str) and re.fullmatch(r"([A-Z]|[1-9][0-9]{0,8}[a-z])*", layout):
        letters = re.sub("[0-9]", "", layout)
        if len(set(letters)) == len(letters) and set(letters.upper()) <= set(letters):
            return letters, {x.upper(): int(size) for size, x in re.findall("([0-9]+)([a-z])", layout)}
    fix = 'give each dimension its own capital, and blocks of it a size and the small letter, as in "NCHW16c"'
    raise ExpressionError(f"{layout!r} is not a layout", fix=fix, kind="unknown-name")


def extents_in(operator: str, tensor: Tensor, layout: Any, capitals: str) -> dict[str, Expr]:
    """Check a tensor against a layout that may have blocks, and return the extent of each letter."""
    letters, blocks = parse_layout(layout)
    extents = check_layout(operator, tensor, letters, capitals + "".join(blocks).lower())
    wanted = [blocks[x.upper()] if x.islower() else extent for x, extent in extents.items()]
    check_shape(f"{operator} from {layout}", tensor, wanted)
    return extents


def spatial_dimensions(operator: str, image: Tensor, layout: Any, directions: str) -> list[int]:
    """Find where the directions are in an image, whose batch and channels may be in blocks."""
    letters = list(extents_in(operator, image, layout, f"NC{directions}"))
    if set(directions.lower()) & set(letters):
        raise ExpressionError(
            f"{operator} takes blocks only of N and C, unlike {layout!r}",
            fix="convert it with topi.layout_transform first",
            kind="bad-shape",
        )
    return list(map(letters.index, directions))


def layout_transform(array: Tensor, src_layout: str, dst_layout: str) -> Tensor:
    """Put the same elements in another layout.

    A last block that they do not fill is completed with zeros.

    Args:
        array: the tensor.
        src_layout: its layout, such as "NCHW".
        dst_layout: that of the result, such as "NCHW16c".
    """
    (old, old_blocks), (new, new_blocks) = parse_layout(src_layout), parse_layout(dst_layout)
    capitals = "".join(filter(str.isupper, new))
    extents = extents_in("layout_transform", array, src_layout, capitals)
    whole = {x: extents[x] * old_blocks.get(x, 1) for x in capitals}

    def element(*indices: Expr) -> Expr:
        at = dict(zip(new, indices, strict=True))
        plain = {x: at[x] * new_blocks.get(x, 1) + at.get(x.lower(), 0) for x in capitals}
        inside = [plain[x] < whole[x] for x, size in new_blocks.items() if whole[x] % size is not ZERO]
        value = array(
            *(
                plain[x] // old_blocks.get(x, 1) if x.isupper() else plain[x.upper()] % old_blocks[x.upper()]
                for x in old
            )
        )
        return if_then_else(all(True, *inside), value, const(0, array.dtype))

    shape = [ceildiv(whole[x], new_blocks.get(x, 1)) if x.isupper() else new_blocks[x.upper()] for x in new]
    return compute(shape, element, "T_layout_trans", INJECTIVE)


def conv2d_NCHWc(
    data: Tensor,
    kernel: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    layout: str | None = None,
    out_layout: str | None = None,
    out_dtype: str | None = "float32",
) -> Tensor:
    """Convolve an image whose channels are in blocks, into one of [N, F / o, H, W, o].

    Each step multiplies one input by a vector of `o` weights, whatever the stride. The shapes give the sizes of the
    blocks and the number of groups.

    Args:
        data: [N, C / i, H, W, i].
        kernel: [F / o, C / i / groups, rows, columns, i, o].
        stride: the step between two windows: a number, or one for each direction.
        padding: the zeros around the image: a number, one for each direction, those before and then those after,
            "VALID" or "SAME".
        dilation: the step between two taps of the filter: a number, or one for each direction.
        layout: accepted as in TVM, and not read.
        out_layout: likewise.
        out_dtype: the type of the sums and of the result. None means that of the image.
    """
    name = "conv2d_NCHWc"
    check_rank(name, data, "[N, C / i, H, W, i]")
    check_rank(name, kernel, "[F / o, C / i, rows, columns, i, o]")
    filter_blocks, blocks, rows, columns, block, filter_block = kernel.shape
    check_shape(name, data, [*data.shape[:4], block], f"give {data.name} and {kernel.name} blocks of one size")
    groups = 1 if data.shape[1] is blocks else max(whole_number(data.shape[1] // blocks, "the number of groups", 0), 1)
    check_channels(data, data.shape[1] * block, kernel, blocks * block, groups)
    per_group = share(filter_blocks, groups, f"the {filter_blocks} blocks of {kernel.name} do not make {groups} groups")
    windows = FilterWindows(data, "NCHWc", {"H": rows, "W": columns}, stride, padding, dilation)
    outer, inner = reduce_axis((0, blocks), "rco"), reduce_axis((0, block), "rci")

    def factors(at: IndexByLetter) -> tuple[Expr, Expr]:
        pixel = windows.pixel(at, C=outer if groups == 1 else at["C"] // per_group * blocks + outer, c=inner)
        return pixel, kernel(at["C"], outer, *windows.reduce_axes.values(), inner, at["c"])

    return windows.total(name, {"C": filter_blocks, "c": filter_block}, {"C": outer, "c": inner}, factors, out_dtype)


def unpack_NCHWc_to_nchw(packed_out: Tensor, out_dtype: str | None = None) -> Tensor:
    """Join the blocks of an image's channels again.

    Args:
        packed_out: [N, C / c, H, W, c].
        out_dtype: the type of the result, by default the same.
    """
    check_rank("unpack_NCHWc_to_nchw", packed_out, "[N, C / c, H, W, c]")
    batch, blocks, height, width, block = packed_out.shape
    return compute(
        (batch, blocks * block, height, width),
        lambda n, c, y, x: packed_out[n, c // block, y, x, c % block].astype(out_dtype or packed_out.dtype),
        "output_unpack",
        INJECTIVE,
    )


def dense_pack(data: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: str | None = None) -> Tensor:
    """Apply a fully connected layer whose weights are in panels, each of which is read from end to end.

    Args:
        data: [batch, inputs].
        weight: [outputs / n, inputs, n]; or [outputs, inputs], which is packed first.
        bias: a vector that is added to each row of the result.
        out_dtype: the type of the sums and of the result, by default that of `data`.
    """
    check_rank("dense_pack", data, "[batch, inputs]")
    check_tensor("dense_pack", weight)
    panels = layout_transform(weight, "NC", f"NC{_PANEL}n") if weight.ndim == 2 else weight
    check_rank("dense_pack", panels, "[outputs / n, inputs, n]")
    (batch, depth), (count, other_depth, width) = data.shape, panels.shape
    check_depths(data, weight, depth, other_depth)
    k, outputs = reduce_axis((0, depth), "k"), weight.shape[0] if weight.ndim == 2 else count * width

    def product(dtype: DType) -> Tensor:
        sums = compute(
            (batch, count, width),
            lambda i, panel, j: sum(times(data[i, k], panels[panel, k, j], dtype), axis=k),
            "T_dense_pack",
            "dense_pack",
        )
        return compute((batch, outputs), lambda i, j: sums[i, j // width, j % width], "T_dense_unpack", INJECTIVE)

    return with_bias("dense_pack", product, bias, as_dtype(out_dtype or data.dtype))
