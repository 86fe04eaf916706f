"""Convolutions in one to three directions, in any layout. `channels` and `kernel_size` can shape the weight."""

from __future__ import annotations

from typing import Any

from tex.errors import ExpressionError
from tex.relay.operator import Operator, Weight, fitted, operator, shape_of
from tex.relay.operators.movement import layout_transform
from tex.te.tensor import Tensor
from tex.tir.indices import as_index
from tex.topi.ops.movement import reshape
from tex.topi.ops.nn.blocked import parse_layout
from tex.topi.ops.nn.convolution import convolve
from tex.topi.ops.nn.transposed import transposed
from tex.topi.ops.operands import check_layout, share, whole_number
from tex.topi.ops.windows import each_direction

_in_layout = layout_transform.rule


def _unblocked(tensor: Any, layout: str) -> tuple[Any, str]:
    """Take the blocks out of a tensor's layout, since the graph chooses blocks of its own."""
    plain = "".join(filter(str.isupper, parse_layout(layout)[0]))
    return (_in_layout(tensor, layout, plain), plain) if isinstance(tensor, Tensor) else (tensor, layout)


def _kernel(weight: Weight, layout: str, wanted: dict[str, Any], size: Any, directions: str, dtype: str) -> Tensor:
    """Fit a weight to a convolution. `wanted` has the extents O and I, or None for one that only the weight knows."""
    sizes = [None] * len(directions) if size is None else each_direction(size, "kernel_size", len(directions))
    wanted = wanted | dict(zip(directions, sizes, strict=True))
    if sorted(layout) != sorted(wanted):
        raise ExpressionError(
            f"kernel_layout must have the letters OI{directions}, not {layout!r}",
            fix=f'write each letter once, as in "OI{directions}"',
            kind="bad-shape",
        )
    return fitted(weight, [wanted[letter] for letter in layout], dtype, "channels and kernel_size")


def _each_group(channels: Any, groups: int) -> Any:
    groups = whole_number(groups, "groups")
    if channels is None:
        return None
    return share(as_index(channels, "channels"), groups, f"{channels} channels do not make {groups} groups")


def _with_one_input(weight: Tensor, layout: str, directions: str) -> Tensor:
    """Reshape a depthwise filter of [channels, multiplier, ...] to [channels × multiplier, 1, ...]."""
    usual = _in_layout(weight, layout, f"OI{directions}")
    channels, multiplier, *size = shape_of(usual)
    result: Tensor = _in_layout(reshape(usual, [channels * multiplier, 1, *size]), f"OI{directions}", layout)
    return result


def _convolution(directions: str) -> Operator:
    rank = len(directions)
    name = f"nn.conv{rank}d"

    def rule(
        data: Tensor,
        weight: Weight,
        strides: Any = (1,) * rank,
        padding: Any = (0,) * rank,
        dilation: Any = (1,) * rank,
        groups: int = 1,
        channels: int | None = None,
        kernel_size: Any = None,
        data_layout: str = f"NC{directions}",
        kernel_layout: str = f"OI{directions}",
        out_layout: str = "",
        out_dtype: str = "",
    ) -> Any:
        (image, layout), (weight, own) = _unblocked(data, data_layout), _unblocked(weight, kernel_layout)
        inputs = int(check_layout(name, image, layout, f"NC{directions}")["C"])
        if isinstance(weight, Tensor):
            extents = check_layout(name, weight, own, f"OI{directions}")
            if 1 < groups == inputs == int(extents["O"]) and int(extents["I"]) > 1:
                weight = _with_one_input(weight, own, directions)
        kernel = _kernel(
            weight, own, {"O": channels, "I": _each_group(inputs, groups)}, kernel_size, directions, data.dtype
        )
        result = convolve(directions, image, kernel, strides, padding, dilation, groups, layout, own, out_dtype)
        return _in_layout(result, layout, out_layout or data_layout)

    return operator(name)(rule)


def _transposed_convolution(directions: str) -> Operator:
    rank, usual = len(directions), f"NC{directions}"
    name = f"nn.conv{rank}d_transpose"

    def rule(
        data: Tensor,
        weight: Weight,
        strides: Any = (1,) * rank,
        padding: Any = (0,) * rank,
        dilation: Any = (1,) * rank,
        groups: int = 1,
        channels: int | None = None,
        kernel_size: Any = None,
        data_layout: str = usual,
        kernel_layout: str = f"IO{directions}",
        out_layout: str = "",
        output_padding: Any = (0,) * rank,
        out_dtype: str = "",
    ) -> Any:
        """Apply a transposed convolution.

        Until TVM 0.8, O in `kernel_layout` meant the inputs. A weight that fits only in that way is read so.
        """
        image, (weight, own) = _in_layout(data, data_layout, usual), _unblocked(weight, kernel_layout)
        inputs = check_layout(name, image, usual, usual)["C"]
        if isinstance(weight, Tensor):
            extents = check_layout(name, weight, own, f"IO{directions}")
            if int(extents["I"]) != int(inputs) == int(extents["O"]):
                own = own.translate(str.maketrans("IO", "OI"))
        kernel = _kernel(
            weight, own, {"I": inputs, "O": _each_group(channels, groups)}, kernel_size, directions, data.dtype
        )
        kernel = _in_layout(kernel, own, f"IO{directions}")
        result = transposed(directions, image, kernel, strides, padding, out_dtype, output_padding, groups, dilation)
        return _in_layout(result, usual, out_layout or data_layout)

    return operator(name)(rule)


conv1d, conv2d, conv3d = map(_convolution, ["W", "HW", "DHW"])
conv1d_transpose, conv2d_transpose, conv3d_transpose = map(_transposed_convolution, ["W", "HW", "DHW"])
