"""A compiled model's plan: its arrays, the memory that they share, and the calls of its kernels in order."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from tex.dtype import as_dtype
from tex.errors import ArgumentError, DeviceError
from tex.runtime.deploy.extents import Extent, evaluate, shape_text

ALIGNMENT = 64

Shape = tuple[int, ...]


def fingerprint(array: Any, dtype: str) -> str:
    """Digest an array as read in `dtype`, whose name comes first. Values that it cannot hold match nothing."""
    with np.errstate(all="ignore"):
        read = (given := np.asarray(array)).astype(dtype, order="C", copy=False)
    is_kept = read.dtype.kind not in "biu" or np.array_equal(read, given)
    return f"{dtype} {zlib.crc32(read.reshape(-1).view('uint8').data):x}" if is_kept else ""


def sizes_text(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())


class Value(NamedTuple):
    """An array of a model. An extent that varies is the name of a size, or a formula of sizes."""

    name: str
    shape: tuple[Extent, ...]
    dtype: str
    storage: int | None = None  # of one that lives only between two kernels; others that live apart have it too

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"

    @property
    def is_static(self) -> bool:
        return all(isinstance(x, int) for x in self.shape)

    @property
    def nbytes(self) -> int:
        """The size of a static array, rounded up so that another can follow it."""
        return -(-math.prod(self.shape_at({})) * as_dtype(self.dtype).itemsize // ALIGNMENT) * ALIGNMENT

    def shape_at(self, sizes: Mapping[str, int]) -> Shape:
        """Work out the shape, and refuse one that no array can have."""
        shape = tuple([x if type(x) is int else evaluate(x, sizes) for x in self.shape])
        if shape and min(shape) < 0:
            raise ArgumentError(
                f"with {sizes_text(sizes)}, {self.name} would have the shape {shape}",
                why=f"its shape is {shape_text(self.shape)}",
                fix="pass larger inputs",
                kind="argument-mismatch",
            )
        if math.prod(filter(None, shape)) >> 59:  # so that its bytes and its strides fit 64 bits
            what = f"{self.name} would have the shape {shape}, which no memory can hold"
            raise DeviceError(what, why=sizes_text(sizes), fix="pass smaller inputs", kind="out-of-memory")
        return shape

    def check_admits(self, shape: Shape) -> None:
        """Refuse a shape for this input, if no sizes would give it."""
        pairs = zip(self.shape, shape, strict=False)
        if len(shape) != len(self.shape) or any(type(own) is int and own != given for own, given in pairs):
            what = f"the input {self.name} has the shape {shape_text(self.shape)}, but it is given {shape}"
            raise ArgumentError(
                what, fix="reshape the array, or compile the model for its shape", kind="argument-mismatch"
            )


class KernelCall(NamedTuple):
    """A step of a model. Its function takes the `sizes` as scalars, and then the `args`, whose results come last."""

    function: str
    args: tuple[int, ...]
    sizes: tuple[str, ...]
    name: str  # for people


class SizeRequirement(NamedTuple):
    """A condition on the sizes, which is not 0 in any call that a model accepts."""

    condition: Extent
    text: str
    why: str


class ModelProgram(NamedTuple):
    """A model's arrays, and the calls of its kernels. An array goes by its place in `values`."""

    name: str
    device: str
    values: list[Value]
    inputs: list[int]
    params: list[int]  # the constants, as the kernels take them
    outputs: list[int]
    steps: list[KernelCall]
    folded: dict[str, str]  # the fingerprint of each constant that the parameters were made from
    requirements: tuple[SizeRequirement, ...] = ()

    @property
    def sizes(self) -> list[str]:
        """The names of the sizes that vary. Each is by itself an extent of an input."""
        return list({x: None for n in self.inputs for x in self.values[n].shape if isinstance(x, str)})

    @property
    def weight_offsets(self) -> dict[int, int]:
        """Where each parameter starts in the one block of weights, for Python and for C alike."""
        offsets = accumulate((self.values[n].nbytes for n in self.params), initial=0)
        return dict(zip(self.params, offsets, strict=False))

    @property
    def results(self) -> list[list[int]]:
        """The values that each step computes."""
        known, results = {*self.inputs, *self.params}, []
        for step in self.steps:
            results.append([n for n in step.args if n not in known])
            known.update(step.args)
        return results

    def solve(self, shapes: Sequence[Shape]) -> dict[str, int]:
        """Find the sizes from the shapes of the inputs, and refuse shapes that do not fit each other."""
        sizes, sources, varying = dict[str, int](), dict[str, str](), []
        for number, shape in zip(self.inputs, shapes, strict=True):
            (value := self.values[number]).check_admits(shape)
            for extent, given in zip(value.shape, shape, strict=True):
                if isinstance(extent, str) and extent not in sizes:
                    sizes[extent], sources[extent] = given, value.name
                elif type(extent) is not int:
                    varying.append((value, shape, extent, given))
        for value, shape, extent, given in varying:
            if (wanted := evaluate(extent, sizes)) != given:
                raise ArgumentError(
                    f"the input {value.name} has the shape {shape_text(value.shape)}, but it is given {shape}",
                    why=", ".join(f"{name} = {size} from {sources[name]}" for name, size in sizes.items()),
                    fix=f"make its extent {extent} equal {wanted}, or mend the other inputs",
                    kind="argument-mismatch",
                )
        for condition, text, why in self.requirements:
            if not evaluate(condition, sizes):
                what = f"the model needs {text}, but it is called with {sizes_text(sizes)}"
                raise ArgumentError(what, why=why, fix="pass inputs of other sizes", kind="argument-mismatch")
        return sizes
