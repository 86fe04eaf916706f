"""What all convolutions share: a filter that slides over a padded image, in any rank and any layout.

A layout has a letter for each dimension: N for the batch, C for channels, and D, H and W for the directions.
A filter has O and I, for its outputs and inputs, in the place of N and C.

`stride` and `dilation` are a number, or one for each direction. So is `padding`, which may also list the widths before
and then those after, or be "VALID" or "SAME". All of them may be symbolic.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tex.errors import ExpressionError
from tex.te.declare import compute, reduce_axis
from tex.te.tensor import Tensor
from tex.tir.api.reduction import sum
from tex.tir.axis import IterVar
from tex.tir.expr import ZERO, Expr
from tex.topi.ops.linear import times
from tex.topi.ops.operands import check_not_negative, get_const_tuple, per_direction, several, simplified
from tex.topi.ops.padding import pad

IndexByLetter = Mapping[str, Any]  # an index for each letter

_AXIS_NAMES = {"N": "n", "C": "f", "D": "z", "H": "y", "W": "x"}


def read(tensor: Tensor, layout: str, place: IndexByLetter) -> Expr:
    return tensor(*(place[letter] for letter in layout))


def each_direction(value: Any, what: str, rank: int, least: int = 1) -> list[Expr]:
    return per_direction(value, what, least, tuple(sorted({1, rank})))


def paddings(padding: Any, reach: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
    """Read a padding as the widths before and after.

    As in TVM, "SAME" ignores the stride, and an odd total has more in front.
    """
    rank = len(reach)
    if not isinstance(padding, str):
        widths = per_direction(padding, "the padding", 0, tuple(sorted({1, rank, 2 * rank})))
        return widths[:rank], widths[rank:]
    if padding.upper() == "SAME":
        return [x // 2 for x in reach], [(x - 1) // 2 for x in reach]
    if padding.upper() == "VALID":
        return [ZERO] * rank, [ZERO] * rank
    raise ExpressionError(f"unknown padding {padding!r}", fix='use numbers, "SAME" or "VALID"', kind="unknown-name")


def _pad_tuple(rank: int) -> Callable[[Any, Any], tuple[Any, ...]]:
    def get_pad_tuple(padding: Any, kernel: Any) -> tuple[Any, ...]:
        """Spell a padding out, as the widths before each direction and then those after.

        Args:
            padding: a number, one for each direction, those before and then those after, "VALID" or "SAME".
            kernel: how far the filter reaches in each direction.
        """
        before, after = paddings(padding, each_direction(several(kernel), "the kernel", rank))
        return get_const_tuple(before + after)

    return get_pad_tuple


get_pad_tuple1d, get_pad_tuple, get_pad_tuple3d = map(_pad_tuple, [1, 2, 3])


def window_counts(image: Tensor, padded: Sequence[Expr], reach: Sequence[Expr], strides: Sequence[Any]) -> list[Expr]:
    what = f"the filter reaches over {' × '.join(map(str, reach))}, which is more than {image.name} with its padding"
    return [
        simplified(check_not_negative(x - span, what) // step + 1)
        for x, span, step in zip(padded, reach, strides, strict=True)
    ]


class FilterWindows:
    """The places of a filter on an image. `kernel` has the filter's extent in each direction, by its letter.

    The padding is always a stage of its own, as in TVM, whose schedules begin by inlining it.
    """

    def __init__(
        self, image: Tensor, layout: str, kernel: Mapping[str, Expr], stride: Any, padding: Any, dilation: Any
    ) -> None:
        self.layout = layout
        self.reduce_axes = {
            letter: reduce_axis((0, extent), f"r{_AXIS_NAMES[letter]}") for letter, extent in kernel.items()
        }
        self.strides = each_direction(stride, "the stride", len(kernel))
        self.steps = each_direction(dilation, "the dilation", len(kernel))
        self.reach = [(extent - 1) * step + 1 for extent, step in zip(kernel.values(), self.steps, strict=True)]
        before, after = (dict(zip(kernel, side, strict=True)) for side in paddings(padding, self.reach))
        self.padded = pad(image, [before.get(x, 0) for x in layout], [after.get(x, 0) for x in layout], 0, "pad_temp")
        self.is_padded = any(a is not b for a, b in zip(image.shape, self.padded.shape, strict=True))
        extents = dict(zip(layout, self.padded.shape, strict=True))
        counts = window_counts(image, [extents[letter] for letter in kernel], self.reach, self.strides)
        self.extents = extents | dict(zip(kernel, counts, strict=True))

    def pixel(self, place: IndexByLetter, **channel: Any) -> Expr:
        """Read the element of a channel that the filter covers, in the window at `place`."""
        ways = zip(self.reduce_axes.items(), self.strides, self.steps, strict=True)
        moved = {letter: place[letter] * stride + axis * step for (letter, axis), stride, step in ways}
        return read(self.padded, self.layout, {**place, **moved, **channel})

    def total(
        self,
        name: str,
        channels: Mapping[str, Expr],
        summed: Mapping[str, IterVar],
        factors: Callable[[IndexByLetter], tuple[Expr, Expr]],
        dtype: object,
        **attrs: Any,
    ) -> Tensor:
        """Declare the sums of the product of two `factors`, in the image's layout but with these `channels`.

        It sums over the taps and the axes in `summed`, in the order of their letters in the layout.
        """
        axes = {**self.reduce_axes, **summed}

        def element(*indices: Expr) -> Expr:
            term = times(*factors(dict(zip(self.layout, indices, strict=True))), dtype or self.padded.dtype)
            return sum(term, axis=[axes[letter] for letter in self.layout if letter in axes])

        attrs |= {"strides": tuple(self.strides), "reach": self.reach, "is_padded": self.is_padded}
        names = [_AXIS_NAMES.get(letter, letter) for letter in self.layout]
        return compute({**self.extents, **channels}.values(), element, name, name, attrs=attrs, varargs_names=names)
